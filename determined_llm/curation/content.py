"""Splits a row into the parts by which it is compared with other rows."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import xxhash

from determined_llm.data.reading.layouts import ID_COLUMN, ReadRow
from determined_llm.data.reading.rows import fold, normal_name
from determined_llm.rendering.messages import (
    REASONING_KEYS,
    Message,
    check_characters,
    split_reasoning,
)
from determined_llm.rendering.records import Chat, Pair, Text, Tokens

# These columns say where a row came from, so two copies may differ in them.
_ORIGIN_COLUMN = re.compile(
    rf"{ID_COLUMN}|(.*_)?(url|source|date|time|timestamp)|meta(data)?|unnamed:_\d+|"
)
# These hold a question's options, which count however short they are.
_CHOICE_COLUMN = re.compile(r"[a-j]|(choice|option|ending|candidate)(s|_?[a-j]|_?\d+)")
_PROSE = re.compile(r"[^\W\d]\s+[^\W\d]|[^\W\d\0-\x7f]")  # Two words, or a letter outside ASCII.
_FRAME_ENCODER = json.JSONEncoder(ensure_ascii=False, sort_keys=True, default=str)


class RowContent(NamedTuple):
    """What counts of a row when copies are looked for. The texts are folded by `rows.fold`."""

    frame: int
    """A hash of all that must be equal even in near copies: the system prompt, the speakers, the
    tools and their calls, the pictures, the label, and a question's options."""
    body: str
    """A document's text, or all that is said in a chat before its last reply."""
    replies: tuple[str, ...]
    """The texts that are each compared on their own: the last reply first, then its reasoning, a
    pair's rejected reply, and the prose in columns that have no role."""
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


def content_of(read: ReadRow) -> RowContent:
    """Return the content of a row that has a record.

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
        body = "\n".join(map(_said_in, _prompt_turns(chat)))
        frame += [chat.tools, *map(_frame_of, chat.messages)]
        replies += _reply_texts(chat)
        if isinstance(record, Pair) and record.rejected:
            rejected = record.rejected
            frame.append(_frame_of(rejected.messages[-1]))
            if rejected.messages[:-1] != chat.messages[:-1]:
                frame.append(rejected.messages[:-1])
            replies += _reply_texts(rejected)

    is_document = isinstance(record, Text | Tokens)
    # The other columns of a prompt are for rewards or a template, so each may be what matters.
    is_prompt = not (is_document or replies)
    for name, value in _other_columns(read):
        is_choice = not is_document and _CHOICE_COLUMN.fullmatch(name)
        if is_prompt or is_choice or name == "label":
            frame.append([name, fold(str(value))])
        elif prose := " ".join(_prose_in(value)):
            replies.append(fold(prose))
    frame_text = f"{is_document} {len(replies)} {_FRAME_ENCODER.encode(frame) if frame else ''}"
    for text in (frame_text, body, *replies):
        check_characters(text, read.row.where)
    frame_hash = xxhash.xxh3_64_intdigest(frame_text.encode())
    return RowContent(frame_hash, body, tuple(replies), is_document)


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


def _prose_in(value: object) -> Iterator[str]:
    """Yield the texts of more than a word that a column holds, also inside lists and objects."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _prose_in(item)
    elif isinstance(value, str) and _PROSE.search(value):
        yield value


def _other_columns(read: ReadRow) -> list[tuple[str, Any]]:
    """Return the names and values of the columns that have no role, and do not name an origin."""
    named = [(normal_name(name), read.row.fields[name]) for name in read.unused]
    others = [(name, value) for name, value in named if not _ORIGIN_COLUMN.fullmatch(name)]
    return sorted(others, key=lambda column: column[0])
