"""Gathers what the report of a `curate` job shows: the counts, and a few rows for each reason.

Its size does not grow with the input. `records.curation` describes the result.
"""

import collections
import difflib
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from determined_llm.batch.ledger import Ledger, Summary
from determined_llm.batch.parts import DroppedRow
from determined_llm.batch.writers import to_json
from determined_llm.curation.rows import CurateInput
from determined_llm.curation.screening import Screen
from determined_llm.data.pictures.thumbnails import Thumbnails
from determined_llm.data.reading.rows import Row
from determined_llm.data.reading.turns import conversation
from determined_llm.inference.trajectories import turn_lines
from determined_llm.records.curation import CurationReport, ShownRow
from determined_llm.rendering.messages import Message, as_written, pictures_in
from determined_llm.rendering.records import Chat, Pair, Record, Text
from determined_llm.utils.console import shortened
from determined_llm.utils.errors import UserError

_EXAMPLES = 8
_LINE_CHARACTERS = 400
_ROW_CHARACTERS = 1600
# Scripts without spaces are compared by their characters, and others by their words.
_WORD = re.compile(r"[a-zA-Z0-9]+|.", re.DOTALL)


def report_of(
    screen: Screen, ledger: Ledger, summary: Summary, answers: Mapping[str, int]
) -> CurationReport:
    """Return the report of the finished output that `ledger` holds.

    `answers` says how many of a model's answers met each fate, and is empty without a model. The
    input is read only as far as the last example.
    """
    counts: collections.Counter[str] = collections.Counter()
    firsts: dict[str, list[DroppedRow]] = collections.defaultdict(list)
    for dropped in ledger.dropped():
        counts[dropped.reason] += 1
        if len(firsts[dropped.reason]) < _EXAMPLES:
            firsts[dropped.reason].append(dropped)

    chosen = list(itertools.chain(*firsts.values()))
    shower = _RowShower(screen, chosen)
    written = itertools.islice(ledger.stream_results(), _EXAMPLES if answers else 0)
    return {
        "output": ledger.where,
        "rows": summary.rows,
        "outputs": summary.outputs,
        "dropped": dict(counts.most_common()),
        "answers": dict(answers),
        "examples": {
            reason: [shower.example(dropped) for dropped in firsts[reason]]
            for reason, _ in counts.most_common()
        },
        "written": [_shown_output(fields) for fields in written],
    }


class _RowShower:
    """Finds these dropped rows and the rows that they resemble, and turns them into text."""

    def __init__(self, screen: Screen, dropped: Sequence[DroppedRow]) -> None:
        self._input = screen.input
        self._thumbnails = Thumbnails()
        numbers = {each.row for each in dropped}
        numbers |= {each.like for each in dropped if isinstance(each.like, int)}
        self._rows: dict[int | str, Row] = dict(_rows_at(screen.input, numbers))
        places = {each.like for each in dropped if isinstance(each.like, str)}
        for place, fields in screen.excluded.rows_at(places).items() if places else ():
            self._rows[place] = Row(place, fields)

    def example(self, dropped: DroppedRow) -> list[ShownRow]:
        """Return the dropped row, and beside it any row that it resembles."""
        shown = [self._show(dropped.row)]
        if dropped.detail:
            shown[0]["note"] = shortened(dropped.detail, _LINE_CHARACTERS)
        if dropped.like is not None:
            shown.append(self._show(dropped.like))
            _mark_differences(*shown)
        return shown

    def _show(self, key: int | str) -> ShownRow:
        row = self._rows.get(key)
        if row is None:
            return {"title": str(key), "pieces": []}
        try:
            record = self._input.read(row).record
        except UserError:
            record = None
        lines = _lines_of(record) or [to_json(row.fields)]
        title = f"row {key} ({row.where})" if isinstance(key, int) else key
        shown: ShownRow = {"title": title, "pieces": [(_bounded(lines), False)]}
        chat = record.chosen if isinstance(record, Pair) else record
        if isinstance(chat, Chat) and (pictures := pictures_in(chat.messages)):
            shown["thumbnails"] = self._thumbnails.field(pictures)["thumbnails"]
        return shown


def _rows_at(source: CurateInput, numbers: Collection[int]) -> Iterator[tuple[int | str, Row]]:
    """Yield the rows that have these numbers in the list of dropped rows."""
    last = max(numbers, default=-1)
    for index, row in enumerate(source.rows()):
        number = source.number_in_source(index)
        if number > last:
            return
        if number in numbers:
            yield number, row


def _lines_of(record: Record | None) -> list[str]:
    """Return a record for people to read, or no line if it holds no text."""
    if isinstance(record, Text):
        return record.text.splitlines()
    if isinstance(record, Pair):
        rejected = record.rejected.messages[-1:] if record.rejected else []
        return [*_lines_of(record.chosen), *(f"rejected {line}" for line in _turn_lines(rejected))]
    return _turn_lines(record.messages) if isinstance(record, Chat) else []


def _turn_lines(turns: Iterable[Message]) -> list[str]:
    return [line for turn in turns for line in turn_lines(as_written(turn))]


def _bounded(lines: Iterable[str]) -> str:
    """Shorten each line, so that a long system prompt cannot hide the rest, and then the whole."""
    text = "\n".join(shortened(line, _LINE_CHARACTERS) for line in lines)
    return shortened(text, _ROW_CHARACTERS).encode(errors="backslashreplace").decode()


def _shown_output(fields: dict[str, Any]) -> list[ShownRow]:
    """Return a row that rejection sampling wrote: its chat, or its prompt and its two answers."""
    shown: list[ShownRow] = []
    for key in ("messages", "prompt", "chosen", "rejected"):
        if key in fields:
            reward = fields.get("reward" if key == "messages" else f"{key}_reward")
            title = key if reward is None else f"{key}, with the reward {reward:.4g}"
            lines = _turn_lines(conversation(fields[key], key))
            shown.append({"title": title, "pieces": [(_bounded(lines), False)]})
    return shown


def _mark_differences(first: ShownRow, second: ShownRow) -> None:
    """Cut both rows' texts into pieces, and flag those that the other row lacks."""
    if not (first["pieces"] and second["pieces"]):
        return
    ours = _WORD.findall(first["pieces"][0][0])
    theirs = _WORD.findall(second["pieces"][0][0])
    first["pieces"] = []
    second["pieces"] = []
    steps = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes()
    for kind, our_start, our_end, their_start, their_end in steps:
        first["pieces"].append(("".join(ours[our_start:our_end]), kind != "equal"))
        second["pieces"].append(("".join(theirs[their_start:their_end]), kind != "equal"))
