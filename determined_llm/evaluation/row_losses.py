"""Adds up the losses of perplexity's windows by data row, and lists the rows with the highest.

A row may give several examples, and an example several windows. A row's number is its place among
the rows of the user's files, counted from 1.
"""

import collections
import heapq
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from determined_llm.data.reading.layouts import Layouts
from determined_llm.data.reading.rows import Row
from determined_llm.evaluation import call_matching
from determined_llm.rendering.messages import Message, as_written
from determined_llm.rendering.records import IGNORE, Chat, Record, Text, Tokens
from determined_llm.utils.console import shortened

_SHOWN_CHARACTERS = 1000


class RowLoss(NamedTuple):
    """One line of `losses.jsonl`."""

    row: int
    loss: float
    """The mean loss of the row's scored tokens, in nats."""
    tokens: int


def losses_by_row(
    row_of_window: Sequence[int | None], windows: Sequence[dict[str, float]]
) -> list[RowLoss]:
    """Return the loss of each row that has a window, in the rows' order.

    `windows` holds each window's summed `loss` and its `tokens`. `row_of_window` holds the number
    of each window's row, or None for a window of a text file.
    """
    losses: dict[int, float] = collections.defaultdict(float)
    tokens: dict[int, int] = collections.defaultdict(int)
    for row, window in zip(row_of_window, windows, strict=True):
        if row is not None:
            losses[row] += window["loss"]
            tokens[row] += int(window["tokens"])
    return [RowLoss(row, loss / tokens[row], tokens[row]) for row, loss in losses.items()]


def worst_table(
    losses: Sequence[RowLoss],
    count: int,
    rows: Iterable[tuple[int, Row]],
    layouts: Layouts,
    tokenizer: PreTrainedTokenizerBase,
) -> list[list[object]]:
    """Return a header and the `count` rows with the highest loss, the highest first.

    `rows` are the input's rows with their numbers, which `layouts` reads. `tokenizer` spells the
    rows that came as tokens.
    """
    worst = heapq.nlargest(count, losses, key=lambda each: each.loss)
    wanted = {each.row for each in worst}
    row_by_number = {number: row for number, row in rows if number in wanted}
    table: list[list[object]] = [["row", "place", "loss", "tokens", "prompt", "reply"]]
    for each in worst:
        row = row_by_number[each.row]
        texts = _prompt_and_reply(layouts.read(row).record, tokenizer)
        shown = [shortened(text, _SHOWN_CHARACTERS) for text in texts]
        table.append([each.row, row.where, each.loss, each.tokens, *shown])
    return table


def _prompt_and_reply(record: Record | None, tokenizer: PreTrainedTokenizerBase) -> tuple[str, str]:
    """Return a scored row's two texts. A document has no prompt, and stands as the reply."""
    if isinstance(record, Text):
        return "", record.text
    if isinstance(record, Tokens):
        start = next(index for index, label in enumerate(record.labels) if label != IGNORE)
        prompt = tokenizer.decode(record.input_ids[:start])
        return str(prompt), str(tokenizer.decode(record.input_ids[start:]))
    assert isinstance(record, Chat)
    turns = [as_written(turn) for turn in record.messages if turn["role"] != "system"]
    if len(turns) == 2:
        return _text_of(turns[0]), _text_of(turns[1])
    # Every reply of a longer chat counts, so all is shown from its first reply on.
    first_reply = next(index for index, turn in enumerate(turns) if turn["role"] == "assistant")
    lines = [f"{turn['role']}: {_text_of(turn)}" for turn in turns]
    return "\n".join(lines[:first_reply]), "\n".join(lines[first_reply:])


def _text_of(turn: Message) -> str:
    return "\n".join(filter(None, [turn["content"], call_matching.as_text(turn.get("tool_calls"))]))
