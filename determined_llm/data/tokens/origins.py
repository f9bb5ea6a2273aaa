"""Where an example came from, and the keys by which its row is known in other data.

A prompt has two keys, and neither depends on letter case or spacing. The loose one is of the user's
words alone. The exact one is of all the turns before the reply.
"""

import itertools
import json
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import xxhash

from determined_llm.rendering.chat import check_characters
from determined_llm.rendering.messages import Message
from determined_llm.rendering.records import IGNORE, Chat, Pair, Record, Text, Tokens

# Folding a longer document would slow pretraining, and its copies are mostly exact.
_LONGEST_FOLDED_DOCUMENT = 4096


class Question(NamedTuple):
    """What one row asks."""

    place: str
    loose: int
    exact: int


class Origin(NamedTuple):
    """What is stored beside an example's tokens."""

    content: int
    """The key of the row's whole content, or of a block's tokens."""
    prompts: tuple[int, ...] = ()
    """The loose key and then the exact key of each prompt whose reply is learned."""
    places: tuple[str, ...] = ()
    """The row's place in its file. A block has one for each document that begins in it."""

    @property
    def last_words(self) -> int:
        """The loose key of the last prompt."""
        return self.prompts[-2]

    def questions(self, last_alone: bool = False) -> Iterator[Question]:
        """A loss is of all a chat's learned replies. An answer is only to its last prompt."""
        if len(self.places) == 1 and not last_alone:
            return map(Question, itertools.repeat(self.places[0]), *_by_kind(self.prompts))
        keys = self.prompts[len(self.prompts) - 2 * len(self.places) :]
        return map(Question, self.places, *_by_kind(keys))


def _by_kind(keys: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the loose keys and the exact keys."""
    return keys[::2], keys[1::2]


def content_key(record: Record, where: str) -> int:
    text = record.text if isinstance(record, Text) else _as_json(record)
    check_characters(text, where)
    if isinstance(record, Pair):  # Its key holds the chats' `repr`, which escapes such halves.
        for side in filter(None, [record.chosen, record.rejected]):
            check_characters(_as_json(side), where)
    return xxhash.xxh3_64_intdigest(text.encode())


def _as_json(record: Chat | Tokens | Pair) -> str:
    return json.dumps(vars(record), ensure_ascii=False, sort_keys=True, default=str)


def prompt_keys(record: Record, bare_prompt: str | None = None) -> tuple[int, ...]:
    """Return `Origin.prompts`. `bare_prompt` is what the row put into a prompt template."""
    if isinstance(record, Text):
        is_long = len(record.text) > _LONGEST_FOLDED_DOCUMENT
        key = _hash(record.text if is_long else fold(record.text))
        return key, key
    if isinstance(record, Tokens):
        learned = (n for n, label in enumerate(record.labels) if n and label != IGNORE)
        start = next(learned, 0)
        key = _hash(str(record.input_ids[:start] if start > 1 else record.input_ids))
        return key, key
    turns = (record.chosen if isinstance(record, Pair) else record).messages
    loose, exact = _RunningKey(), _RunningKey()
    loose.add(bare_prompt or "")
    keys = []
    for start, end in itertools.pairwise([0, *_reply_positions(turns)]):
        for turn in turns[start:end]:
            exact.add(_said(turn))
            if turn["role"] == "user" and bare_prompt is None:
                loose.add(turn["content"])
        keys += [loose.key(), exact.key()]
    return tuple(keys)


class _RunningKey:
    """The key of the texts so far, as if they were joined by spaces. Each is hashed only once."""

    def __init__(self) -> None:
        self._digest, self._separator = xxhash.xxh3_64(), ""

    def add(self, text: str) -> None:
        if folded := fold(text):
            self._digest.update(f"{self._separator}{folded}".encode(errors="surrogatepass"))
            self._separator = " "

    def key(self) -> int:
        return self._digest.intdigest()


def _reply_positions(turns: list[Message]) -> list[int]:
    """Those of the earlier replies that are learned, and that of the last reply or the next."""
    last = len(turns) - 1 if turns[-1]["role"] == "assistant" else len(turns)
    earlier = [
        number
        for number, turn in enumerate(turns[:last])
        if turn["role"] == "assistant" and turn.get("weight") != 0 and turn.get("train", True)
    ]
    return [*filter(None, earlier), last]


def _said(turn: Message) -> str:
    calls = [call["function"] for call in turn.get("tool_calls", ())]
    return f"{turn['content']} {calls}" if calls else str(turn["content"])


def fold(text: str) -> str:
    """Remove what differs between copies of a text: case, spacing, and how accents are encoded."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))
