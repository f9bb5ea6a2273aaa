"""Converts a row to a record, by the layout that `matching` finds for its columns.

A *record* is a row's content in a standard form: a `Chat`, `Pair`, `Text` or `Tokens`. A *role* is
what a column means, such as `prompt` or `completion` (not the speaker of a chat turn). A column
gets its role from its name, or from the job's `columns` mapping. A *layout* is a data set format: a
set of roles that together make a record. Example:

    layouts = Layouts(columns={"prompt": "q"})
    read = layouts.read(Row("a.csv, row 2", {"q": "2 + 2?", "answer": "4", "id": 7}))
    read.record   # A Chat of two turns, by the layout "prompt and completion".
    read.roles    # {"prompt": ["q"], "completion": ["answer"]}
    read.unused   # ["id"]
"""

import collections
import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

from determined_llm.data.pictures import written
from determined_llm.data.pictures.rows import RowPictures
from determined_llm.data.reading import inferred, leaderboard, turns
from determined_llm.data.reading.columns import outer_names, with_nested_fields
from determined_llm.data.reading.matching import USUAL_NAMES, LayoutMatcher
from determined_llm.data.reading.prompts import PromptTemplate
from determined_llm.data.reading.roles import (
    Cell,
    FilledTemplate,
    RecordBuilder,
    repeats_prompt,
)
from determined_llm.data.reading.rows import Row, normal_name
from determined_llm.rendering.messages import Message
from determined_llm.rendering.records import Chat, Pair, Record, Text
from determined_llm.utils.errors import UserError, near_match

# For each layout: the role that the loss is computed on, and a sentence for the log.
_LEARNED = {
    "tokenized": ("input_ids", "the labelled tokens of {} are learned"),
    "preference": ("chosen", "the reply in {} is the one to learn"),
    "messages": ("messages", "the assistant's turns in {} are learned"),
    "prompt and completion": ("completion", "{} is learned"),
    "input and output": ("completion", "{} is learned"),
    "text": ("text", "all of {} is learned"),
    leaderboard.LAYOUT: ("completion", "the first allowed values in {} are learned"),
}
ID_COLUMN = r"(?!.*(label|class|categor|target|intent|topic|answer))(.*_)?(id|idx|index|uuid|key)"
"""A pattern for a column's name that identifies a row, such as `doc_id` but not `label_id`."""
# Columns that describe a text, and are not what a model should answer to it.
_METADATA = re.compile(rf"{ID_COLUMN}|(.*_)?url|source|meta(data)?|timestamp|unnamed:_\d+|")
# Only this many first rows are checked for an ignored answer column beside `text`. A column that is
# empty until later holds no answers, and `detllm check` would not see it.
_ROWS_CHECKED_FOR_ANSWERS = 100


@dataclasses.dataclass
class ReadRow:
    """One row, as its layout reads it."""

    row: Row
    """The row, with a column of its own for each nested field that the job names."""
    record: Record | None = None
    """None if the row holds nothing."""
    roles: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """The columns that went into the record, by role."""
    bare_prompt: str | None = None
    """With a prompt template: the cell values that were inserted, without the template's text."""
    is_from_leaderboard: bool = False
    """Whether the module `leaderboard` read the row."""

    @property
    def unused(self) -> list[str]:
        """The columns that have a value but did not go into the record."""
        used = {name for names in self.roles.values() for name in names}
        used.add(written.ROOT_COLUMN)
        filled = (name for name, value in self.row.fields.items() if value is not None)
        return [name for name in filled if name not in used]

    def unused_text(self, column: str) -> str | None:
        """Return an unused column's value, stripped and in lower case, or None if it is not unused.

        A column that is missing or null gives None too. `column` is in the form of `normal_name`.
        """
        for name in self.unused:
            if normal_name(name) == column:
                return str(self.row.fields[name]).strip().lower()
        return None

    @property
    def is_bad_example(self) -> bool:
        """Whether the row has `label: false`, with which KTO's data marks a reply to avoid."""
        return self.unused_text("label") == "false"

    @property
    def is_truncated(self) -> bool:
        """Whether the reply was truncated, which `infer` marks by `finish_reason: length`.

        It is false if the `completion` column is unused, as the reply then comes from elsewhere.
        """
        learns_another_column = self.unused_text("completion") is not None
        return self.unused_text("finish_reason") == "length" and not learns_another_column


class Layouts:
    """Reads the rows of one source, and counts the layouts and the unused columns it met.

    `columns` is the job's mapping from roles to column names. `template` makes the prompt from a
    row's columns. The flags are:

    - `prefer_text`: a row with a `text` column is a document, whatever else it has.
    - `for_prompts`: a reply is optional.
    - `text_alone`: a `text` row is refused if it has other columns that may hold an answer.
    - `prefer_prompt`: a `prompt` column wins over a `messages` column.
    """

    def __init__(
        self,
        columns: Mapping[Any, str] | None,
        prefer_text: bool = False,
        for_prompts: bool = False,
        text_alone: bool = False,
        template: PromptTemplate | None = None,
        prefer_prompt: bool = False,
    ) -> None:
        self._template = template
        self._for_prompts = for_prompts
        self._text_alone = text_alone
        self.columns = dict(columns or {})
        """The job's mapping from roles to columns."""
        self._columns = dict(self.columns)
        self._dotted_names = [name for name in written.named_columns(columns) if "." in name]
        # `label` and `margin` belong to no layout, so keep them apart. The method `extra` reads
        # them.
        self._extras = {role: self._columns.pop(role, role) for role in ("label", "margin")}
        self._picture_column = self._columns.pop("image", None)
        # A model may have saved `prompt: question`, which must not hide a leaderboard's row.
        names_others = not set(self._columns.values()) <= set(leaderboard.COLUMNS.values())
        self._may_read_leaderboard = not (template or names_others)
        self._prefer_text = prefer_text
        self._matcher = LayoutMatcher(
            self._columns,
            self._picture_column,
            template,
            for_prompts=for_prompts,
            prefer_text=prefer_text,
            prefer_prompt=prefer_prompt,
        )
        self.counts: collections.Counter[str] = collections.Counter()
        """How many rows were read by each layout."""
        self.unused_columns: set[str] = set()
        """The columns that had a value in some row, and did not go into its record."""
        self._learned_columns: dict[str, set[str]] = collections.defaultdict(set)

    def is_header(self, names: Collection[str]) -> bool:
        """Return whether these column names make a layout, as a table's first line should."""
        if set(leaderboard.COLUMNS.values()) <= set(names):
            return True
        return self._matcher.match((*names, *outer_names(self._dotted_names, names))) is not None

    def record(self, row: Row, as_pair: bool = False, opens: bool = True) -> Record | None:
        """Return only the record that `read` makes, which is None for a row that holds nothing."""
        return self.read(row, as_pair, opens).record

    def read(self, given: Row, as_pair: bool = False, opens: bool = True) -> ReadRow:
        """Convert a row to a record, and update `counts` and `unused_columns`.

        A preference row gives its chosen `Chat`, or with `as_pair` a `Pair` of both chats. The
        record is None for an empty row, and for a row that `infer` failed to answer.

        The row's pictures are read and checked. With `opens=False` they stay `WrittenPicture`s,
        which is quick, but the chat cannot be rendered.

        Raise `UserError` if the row is unreadable, fits no layout, is ambiguous or has a bad
        picture, or if `as_pair` is set and the row is not a preference row.
        """
        if given.problem:
            raise UserError(given.problem)
        row = with_nested_fields(given, self._dotted_names)
        filled = tuple(name for name, value in row.fields.items() if value is not None)
        if not filled:
            return ReadRow(row)
        if self._may_read_leaderboard and not as_pair and leaderboard.is_row(row):
            pictures = RowPictures(row, self._picture_column, opens)
            return self._with_pictures(self._read_leaderboard_row(row), pictures)
        # Match on the non-null columns first, and only then on all columns, because Arrow gives
        # each row the columns of all rows.
        match = self._matcher.match(filled) or self._matcher.match(tuple(row.fields))
        if (
            match is None
            and row.fields.get("error")
            and self._matcher.match((*filled, "completion"))
        ):
            return ReadRow(row)  # `infer` could not answer it.
        if match is None:
            raise self._unrecognised(row)
        layout, columns = match
        self.counts[layout] += 1
        learned_role, _ = _LEARNED[layout]
        self._learned_columns[layout].update(columns.get(learned_role, ()))
        # In a corpus, a document's link to a picture on the web only describes it, as its URL does.
        has_links = self._prefer_text and layout == "text" and written.has_only_links(row)
        pictures = RowPictures(row, written.NO_COLUMN if has_links else self._picture_column, opens)
        if "prompt" in columns or "context" in columns:
            pictures.refuse_as_text([*columns.get("prompt", ()), *columns.get("context", ())])
        if self._template:
            with_markers = pictures.row_with_markers(self._template.names)
            read = self._build(with_markers, layout, columns, as_pair)
            read.row = row
            read.bare_prompt = self._template.bare(with_markers)
        else:
            read = self._build(row, layout, columns, as_pair)
        if layout == "messages" and isinstance(read.record, Chat):
            self._refuse_conflicts_with_chat(read, read.record)
        read = self._with_pictures(read, pictures)
        is_early = self.counts.total() <= _ROWS_CHECKED_FOR_ANSWERS
        if isinstance(read.record, Text) and self._text_alone and is_early:
            self._check_text_is_alone(read)
        return read

    def _read_leaderboard_row(self, row: Row) -> ReadRow:
        roles = {role: [name] for role, name in leaderboard.COLUMNS.items() if name in row.fields}
        chat = leaderboard.chat_of(row, as_reference=self._for_prompts)
        read = ReadRow(row, chat, roles, is_from_leaderboard=True)
        self.counts[leaderboard.LAYOUT] += 1
        self._learned_columns[leaderboard.LAYOUT].add(leaderboard.COLUMNS["completion"])
        return read

    def _with_pictures(self, read: ReadRow, pictures: RowPictures) -> ReadRow:
        """Put the row's pictures into its record, and note the columns that are still unused."""
        if read.record is not None:
            read.record = pictures.in_record(read.record)
        if pictures.columns:
            read.roles = read.roles | {"image": pictures.columns}
        unused = read.unused
        self.unused_columns.update(unused)
        pictures.refuse_unused(unused)
        return read

    def templated_turn(
        self,
        given: Row,
        template: PromptTemplate,
        unused: Collection[str],
        opens: bool = True,
        *,
        is_typed: bool = False,
    ) -> tuple[Message, list[str]]:
        """Return the user's turn that a template makes of a row, with the row's pictures in it.

        `unused` are the columns that nothing else reads. Those that hold no pictures are returned
        too. `opens` and the errors are as for `read`. A person's text, with `is_typed`, may be the
        name of a picture.
        """
        pictures = RowPictures(
            with_nested_fields(given, self._dotted_names), self._picture_column, opens
        )
        if not is_typed:
            pictures.refuse_as_text(n for n in given.fields if normal_name(n) in template.columns)
        text = template.fill(pictures.row_with_markers(template.names, beside=given))
        (turn,) = pictures.in_turns([{"role": "user", "content": text}])
        used = {*pictures.columns, *outer_names(pictures.columns, given.fields).values()}
        still_unused = [name for name in unused if name not in used]
        pictures.refuse_unused(still_unused)
        return turn, still_unused

    def _build(
        self, row: Row, layout: str, columns: dict[str, list[str]], as_pair: bool
    ) -> ReadRow:
        if as_pair and layout != "preference":
            raise UserError(
                f"{row.where}: this task needs a `chosen` and a `rejected` reply, and this row "
                f"is read as {layout}. Map your columns in `data.columns`, or use `task: sft`."
            )
        cells = {role: self._cell(row, role, names) for role, names in columns.items()}
        may_be_from_infer = columns.get("completion") == ["completion"]
        takes_last_reply = self._for_prompts or "completion" in self._columns
        if may_be_from_infer and inferred.is_episode(row.fields) and not takes_last_reply:
            raise UserError(
                f"{row.where}: `completion` is only an episode's last reply, without the calls in "
                "`transcript`. Write rows of `messages` (the prompt and the transcript) and "
                "`tools`. To learn the last reply alone, set `columns: {completion: completion}`."
            )
        parts = inferred.reply_parts(row.fields) if may_be_from_infer else {}
        if parts:
            reply = {"role": "assistant", "content": row.fields["completion"], **parts}
            cells["completion"] = Cell([reply], row.where)
            columns = columns | {"completion": ["completion", *parts]}
        named = set(self._columns)
        if self._template:
            named.add("prompt")
        builder = RecordBuilder(
            layout,
            cells,
            named,
            for_prompts=self._for_prompts,
            may_share_prompt=layout == "preference" and not _has_stray_prose(row, columns),
        )
        record = builder.build()
        if as_pair and isinstance(record, Chat):
            rejected = builder.build("rejected")
            record = Pair(record, rejected if isinstance(rejected, Chat) else None)
        unused = builder.unused_roles() if record else []
        for role in unused:
            if role in self._columns and role not in ("rejected", "completion"):
                raise UserError(
                    f"{cells[role].where}: `columns.{role}` names it, but the row's prompt is a "
                    "whole chat, which has no place for it. Remove that, or put it in the chat."
                )
        used = {role: names for role, names in columns.items() if role not in unused}
        return ReadRow(row, record, used)

    def _cell(self, row: Row, role: str, names: list[str]) -> Cell:
        if role != "prompt" or not self._template:
            return _with_chat_decoded(_only_cell(row, role, names), role)
        is_empty = all(row.fields[name] in (None, "") for name in names)
        return Cell(None if is_empty else FilledTemplate(self._template.fill(row)), row.where)

    def _refuse_conflicts_with_chat(self, read: ReadRow, chat: Chat) -> None:
        """Refuse a `prompt` or `completion` that differs from the chat, as either may be meant."""
        if "messages" in self._columns:
            return
        chat_column = read.roles["messages"][0]
        for name in read.unused:
            role = normal_name(name)
            cell = Cell(read.row.fields[name], read.row.where)
            if cell.is_empty:
                continue
            if role == "prompt":
                conflicts = not repeats_prompt(chat.messages, cell)
            else:
                is_learned = role == "completion" and not self._for_prompts
                conflicts = is_learned and role not in self._columns and not _is_reply(cell, chat)
            if conflicts:
                raise UserError(
                    f"{read.row.where}: it is ambiguous whether `{name}` or `{chat_column}` holds "
                    f"the {role}, as they differ. Choose with `columns: {{{role}: {name}}}` or "
                    f"`columns: {{messages: {chat_column}}}`."
                )

    def extra(self, read: ReadRow, role: str) -> object:
        """Return the row's value for `role`, which is "label" or "margin", or None if it has none.

        The column is removed from `unused_columns`. Raise `UserError` if the job maps the role to a
        column of another name, and the row lacks that column.
        """
        row = read.row
        column = self._extras[role]
        names = [name for name in row.fields if normal_name(name) == normal_name(column)]
        if not names and column != role:
            raise UserError(f"{row.where}: no column `{column}` for `columns.{role}`.")
        self.unused_columns.difference_update(names)
        return _only_cell(row, role, names).value if names else None

    def _check_text_is_alone(self, read: ReadRow) -> None:
        """Refuse a `text` row with other columns, since the user may mean to learn one of them."""
        others = [name for name in read.unused if not _METADATA.fullmatch(normal_name(name))]
        if not others or "text" in self._columns:
            return
        text = read.roles["text"][0]
        usual = [name for name in others if normal_name(name) in USUAL_NAMES["completion"]]
        answer = (usual or others)[-1]
        raise UserError(
            f"{read.row.where}: `sft` would learn to write the column `{text}`, and would not use "
            f"{', '.join(f'`{name:.40}`' for name in others)}. To learn an answer to it, write "
            f"`columns: {{prompt: {text}, completion: {answer:.40}}}` under `data`, or give "
            f"`init` `--column prompt={text} --column completion={answer:.40}`. To learn the "
            f"text itself, write `columns: {{text: {text}}}`."
        )

    def describe(self) -> list[str]:
        """Return lines for the log that say what is learned from the rows read so far."""
        lines = []
        if self._for_prompts:
            lines.append("rows are read as prompts, and any rewards get their other columns")
        else:
            for layout, columns in self._learned_columns.items():
                _, sentence = _LEARNED[layout]
                named = " and ".join(f"`{name}`" for name in sorted(columns))
                lines.append(f"rows are read as {layout}, and {sentence.format(named)}")
        if self.unused_columns:
            lines.append(f"columns not used: {', '.join(sorted(self.unused_columns))}")
        return lines

    def completion_columns(self, row: Row) -> list[str]:
        """Return the columns that hold the reply, for a row whose prompt comes from a template."""
        accepted = USUAL_NAMES["completion"]
        column = self._columns.get("completion")
        if column:
            accepted = (normal_name(column),)
        names = [name for name in row.fields if normal_name(name) in accepted]
        return names or list(outer_names(accepted, row.fields).values())

    def completion(self, given: Row) -> str | None:
        """Return the text in the row's `completion_columns`, or None if it has no such column."""
        row = with_nested_fields(given, self._dotted_names)
        names = self.completion_columns(row)
        return _only_cell(row, "completion", names).text if names else None

    def _unrecognised(self, row: Row) -> UserError:
        """Return the error to raise for a row that fits no layout."""
        found = f"{row.where}: found the columns {', '.join(f'`{n:.40}`' for n in row.fields)}"
        present = set(map(normal_name, row.fields))
        if self._template:
            self._template.fill(row)  # This raises if the template needs a missing column.
        for role, column in self._columns.items():
            if normal_name(column) not in present:
                return UserError(
                    f"{found}, but not `{column}`, which `columns.{role}` names."
                    + (near_match(column, row.fields) or " Correct `columns`.")
                )
        return UserError(
            f"{found}, which make no known layout. Add the missing column, or map yours to roles "
            "such as prompt, completion, messages or text: write `columns: {prompt: COLUMN, "
            "completion: COLUMN}` under the job's `data` or `input`, or give `init`, `infer`, "
            "`evaluate` or `curate` a `--column ROLE=COLUMN` for each."
        )


def _only_cell(row: Row, role: str, names: list[str]) -> Cell:
    """Return the value of a role that several columns may play. They must not disagree."""
    cells = [Cell(row.fields[name], f"{row.where}, field `{name}`") for name in names]
    filled = [cell for cell in cells if not cell.is_empty] or cells[:1]
    if any(cell.value != filled[0].value for cell in filled[1:]):
        raise UserError(
            f"{row.where}: the fields {' and '.join(f'`{name}`' for name in names)} could each "
            f"be the {role}. Choose with `data.columns: {{{role}: {names[0]}}}`."
        )
    return filled[0]


def _with_chat_decoded(cell: Cell, role: str) -> Cell:
    """Decode a cell that holds a chat as JSON text, as in a CSV file.

    A completion is decoded only if it begins with an assistant turn. Otherwise it stays text.
    """
    speaker = turns.first_speaker(cell.value)
    is_prompt_or_side = role in ("prompt", "chosen", "rejected") and speaker is not None
    if is_prompt_or_side or (role == "completion" and speaker == "assistant"):
        return Cell(turns.decoded(cell.value, list, cell.where), cell.where)
    return cell


def _is_reply(cell: Cell, chat: Chat) -> bool:
    """Return whether the cell is a copy of the chat's last reply."""
    last = chat.messages[-1:]
    if isinstance(cell.value, str):
        return bool(cell.value.strip() == last[0]["content"].strip())
    return repeats_prompt(last, cell)


def _has_stray_prose(row: Row, columns: dict[str, list[str]]) -> bool:
    """Return whether a column with no role holds words, which may be an unrecognised prompt."""
    with_role = {name for names in columns.values() for name in names}
    return any(
        isinstance(value, str) and len(value.split(maxsplit=1)) > 1
        for name, value in row.fields.items()
        if name not in with_role and not _METADATA.fullmatch(normal_name(name))
    )
