"""Records where an example came from, and hashes ("keys") that identify its row in other data.

The validation split and the train/test overlap check compare these keys, and they are saved with
trained models. So the way in which they are computed must not change.

A prompt has two keys, and neither depends on letter case or spacing. The *loose* key hashes only
the user turns before the reply. The *exact* key hashes all the turns before the reply. A *place* is
a row's location in its file, such as "line 7". A *block* is a pretraining example that is packed
from several documents. Every key also covers the content of the pictures that it is about.
"""

import itertools
import json
from collections.abc import Iterator
from typing import NamedTuple

import xxhash

from determined_llm.data.reading.rows import fold
from determined_llm.rendering.messages import Message, check_characters
from determined_llm.rendering.pictures import MARKER, WRITTEN_MARKER
from determined_llm.rendering.records import IGNORE, Chat, Pair, Record, Text, Tokens

# A longer document is hashed without normalizing case and spacing. Normalizing it would slow
# pretraining, and duplicates of long documents are mostly exact.
_LONGEST_FOLDED_DOCUMENT = 4096


class PromptKeys(NamedTuple):
    """The two keys of one prompt, with the place of the row that asks it."""

    place: str
    loose: int
    exact: int


class Origin(NamedTuple):
    """What is stored beside an example's tokens to say which rows it came from."""

    content: int
    """The key of the row's whole content, or of a block's tokens."""
    prompts: tuple[int, ...] = ()
    """The loose key and then the exact key of each prompt whose reply is learned."""
    places: tuple[str, ...] = ()
    """The row's place in its file. A block has one for each document that begins in it."""

    @property
    def last_loose_key(self) -> int:
        """The loose key of the last prompt."""
        return self.prompts[-2]

    def questions(self, last_alone: bool = False) -> Iterator[PromptKeys]:
        """Return the keys of each prompt in a chat, or of each document in a block.

        With `last_alone`, a chat gives only its last prompt. That is the one that a model is asked
        to answer, while a loss covers all of the chat's learned replies.
        """
        keys = self.prompts
        if len(self.places) == 1 and not last_alone:
            return map(PromptKeys, itertools.repeat(self.places[0]), keys[::2], keys[1::2])
        keys = keys[len(keys) - 2 * len(self.places) :]
        return map(PromptKeys, self.places, keys[::2], keys[1::2])


def content_key(record: Record, where: str) -> int:
    """Return the hash of a row's whole content, for `Origin.content`.

    Raise `UserError` if the text has a lone Unicode surrogate. `where` is the row's location.
    """
    text = record.text if isinstance(record, Text) else _as_json(record)
    check_characters(text, where)
    # Check a pair's chats separately, because `text` has their `repr`, which escapes surrogates.
    if isinstance(record, Pair):
        for chat in record.chats:
            check_characters(_as_json(chat), where)
    return xxhash.xxh3_64_intdigest(text.encode())


def _as_json(record: Chat | Tokens | Pair) -> str:
    # Not `dataclasses.asdict`, which would copy every turn and spell a pair's chats otherwise.
    # A picture is spelled by its `repr`, which has its digest and not its address.
    return json.dumps(vars(record), ensure_ascii=False, sort_keys=True, default=str)


def prompt_keys(record: Record, bare_prompt: str | None = None) -> tuple[int, ...]:
    """Return `Origin.prompts`: a flat tuple `(loose, exact, loose, exact, ...)`.

    A chat gives two keys for its last prompt, and for the prompt of each earlier reply that is
    trained on. A pair uses its chosen chat. A document is its own prompt. The prompt of a tokenized
    row is the tokens before its first label, or the whole row if it has no such prefix.

    `bare_prompt` is the text that the row inserted into a prompt template. If given, the loose key
    hashes it in place of the user turns.
    """
    if isinstance(record, Text):
        is_long = len(record.text) > _LONGEST_FOLDED_DOCUMENT
        key = _hash(record.text if is_long else fold(record.text))
        return key, key
    if isinstance(record, Tokens):
        learned = (index for index, label in enumerate(record.labels) if index and label != IGNORE)
        start = next(learned, 0)
        key = _hash(str(record.input_ids[:start] if start > 1 else record.input_ids))
        return key, key
    chat = record.chosen if isinstance(record, Pair) else record
    return _chat_keys(chat.messages, bare_prompt)


def _chat_keys(turns: list[Message], bare_prompt: str | None) -> tuple[int, ...]:
    loose = _RunningKey()
    exact = _RunningKey()
    has_pictures = any("pictures" in turn for turn in turns)
    bare_words = (bare_prompt or "").replace(WRITTEN_MARKER, " ") if has_pictures else bare_prompt
    loose.add(bare_words or "")
    keys = []
    for start, end in itertools.pairwise([0, *_reply_positions(turns)]):
        for turn in turns[start:end]:
            exact.add(_content_and_calls(turn))
            if turn["role"] == "user" and bare_prompt is None:
                loose.add(_words_of(turn))
            for picture in turn.get("pictures", ()):
                exact.add(picture.digest)
                loose.add(picture.digest)
        keys += [loose.key(), exact.key()]
    return tuple(keys)


class _RunningKey:
    """The key of the texts so far, as if they were joined by spaces. Each is hashed only once."""

    def __init__(self) -> None:
        self._digest = xxhash.xxh3_64()
        self._separator = ""

    def add(self, text: str) -> None:
        folded = fold(text)
        if folded:
            self._digest.update(f"{self._separator}{folded}".encode(errors="surrogatepass"))
            self._separator = " "

    def key(self) -> int:
        return self._digest.intdigest()


def _reply_positions(turns: list[Message]) -> list[int]:
    """Return the indices of the earlier replies that are learned, and of the last or next reply."""
    last = len(turns) - 1 if turns[-1]["role"] == "assistant" else len(turns)
    positions = []
    for index in range(1, last):  # No prompt leads to a first turn.
        turn = turns[index]
        if turn["role"] == "assistant" and turn.get("weight") != 0 and turn.get("train", True):
            positions.append(index)
    return [*positions, last]


def _words_of(turn: Message) -> str:
    return turn["content"].replace(MARKER, " ") if "pictures" in turn else turn["content"]


def _content_and_calls(turn: Message) -> str:
    calls = [call["function"] for call in turn.get("tool_calls", ())]
    return f"{turn['content']} {calls}" if calls else _words_of(turn)


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))
