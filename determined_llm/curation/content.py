"""Splits a row into the parts by which it is compared with other rows."""

import json
from collections.abc import Mapping
from typing import NamedTuple

import xxhash

from determined_llm.data.reading.layouts import ReadRow
from determined_llm.data.reading.rows import fold
from determined_llm.rendering.messages import (
    REASONING_KEYS,
    Message,
    check_characters,
    split_reasoning,
)
from determined_llm.rendering.records import Chat, Pair, Text, Tokens

_FRAME_ENCODER = json.JSONEncoder(ensure_ascii=False, sort_keys=True, default=str)


class RowContent(NamedTuple):
    """What counts of a row when copies are looked for. The texts are folded by `rows.fold`."""

    frame: int
    """A hash of all that must be equal even in near copies: the system prompt, the speakers, the
    tools and their calls, the pictures, the other columns, and a prompt's reference."""
    body: str
    """A document's text, or all that is said in a chat before its last reply, with a line for each
    turn. With a prompt template, it has a line for each cell that fills the template."""
    replies: tuple[str, ...]
    """The texts that are each compared on their own: the last reply first, then its reasoning, and
    a pair's rejected reply."""
    is_document: bool

    @property
    def parts(self) -> tuple[str, ...]:
        """All the texts."""
        return (self.body, *self.replies)

    @property
    def whole(self) -> str:
        """All the texts as one, by which the similarity of two rows is measured."""
        return " ".join(self.parts)

    def key(self) -> int:
        """Return a 64-bit hash, which exact copies share."""
        return xxhash.xxh3_64_intdigest("\t".join(self.parts).encode(), seed=self.frame)


def content_of(read: ReadRow, columns: Mapping[str, int], reference: Message | None) -> RowContent:
    """Return the content of a row that has a record.

    `columns` has the digests of the other columns that count. `reference` is the reply that was
    taken off a row to make it a prompt.

    Raise `UserError` if the text holds half a character, which training would refuse.
    """
    record = read.record
    assert record is not None
    frame: list[object] = []
    replies: list[str] = []
    if isinstance(record, Text):
        body = fold(record.text)
    elif isinstance(record, Tokens):
        body = " ".join(map(str, record.input_ids))
        frame.append([] if record.labels == record.input_ids else record.labels)
    else:
        chat = record.chosen if isinstance(record, Pair) else record
        body = "\n".join(_template_cells(read) or map(_said_in, _prompt_turns(chat)))
        frame += [chat.tools, *map(_frame_of, chat.messages)]
        replies += _reply_texts(chat)
        if isinstance(record, Pair) and record.rejected:
            rejected = record.rejected
            frame.append(_frame_of(rejected.messages[-1]))
            if rejected.messages[:-1] != chat.messages[:-1]:
                frame.append(rejected.messages[:-1])
            replies += _reply_texts(rejected)

    is_document = isinstance(record, Text | Tokens)
    if columns:
        frame.append(columns)
    if reference:
        frame += [_said_in(reference), _frame_of(reference)]
    frame_text = f"{is_document} {len(replies)} {_FRAME_ENCODER.encode(frame) if frame else ''}"
    for text in (frame_text, body, *replies):
        check_characters(text, read.row.where)
    frame_hash = xxhash.xxh3_64_intdigest(frame_text.encode())
    return RowContent(frame_hash, body, tuple(replies), is_document)


def _template_cells(read: ReadRow) -> list[str]:
    """Return the texts that a row puts into a prompt template, or `[]` if there is no template."""
    if read.bare_prompt is None:
        return []
    names = set(read.roles.get("prompt", ())) - set(read.roles.get("image", ()))
    return [fold(str(read.row.fields[name])) for name in sorted(names)]


def _prompt_turns(chat: Chat) -> list[Message]:
    """Return the turns before the last reply, without the system's, which belong to the frame."""
    has_reply = chat.messages[-1]["role"] == "assistant"
    turns = chat.messages[:-1] if has_reply else chat.messages
    return [turn for turn in turns if turn["role"] != "system"]


def _reply_texts(chat: Chat) -> list[str]:
    """Return the last reply's answer and any reasoning, or `[]` if the chat is only a prompt."""
    reply = chat.messages[-1]
    if reply["role"] != "assistant":
        return []
    inline_reasoning, answer = split_reasoning(reply["content"])
    reasoning = inline_reasoning or _reasoning_of(reply)
    return [fold(answer), fold(reasoning)] if reasoning else [fold(answer)]


def _reasoning_of(turn: Message) -> str:
    return next((str(turn.get(key)) for key in REASONING_KEYS if turn.get(key)), "")


def _said_in(turn: Message) -> str:
    return fold(f"{_reasoning_of(turn)} {turn['content']}")


def _frame_of(turn: Message) -> list[object]:
    frame: list[object] = [turn["role"], turn.get("weight", 1), turn.get("train", True)]
    if turn["role"] == "system":
        frame.append(fold(turn["content"]))
    frame += [call["function"] for call in turn.get("tool_calls", ())]  # A call's id is arbitrary.
    frame += [picture.digest for picture in turn.get("pictures", ())]
    return frame
