"""Turns rows into examples: tokens, their labels, and an account of every row."""

import collections
import concurrent.futures
import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import xxhash
from transformers import PreTrainedTokenizerBase

from determined_llm.data.chat import ChatFormat, Span, adds_bos, uses_tools
from determined_llm.data.layouts import Chat, Layouts, Pair, Text, Tokens
from determined_llm.data.rows import Row, TextPiece
from determined_llm.utils.errors import UserError

IGNORE = -100
_BATCH_CHARACTERS = 2**19


class Example(NamedTuple):
    input_ids: np.ndarray
    labels: np.ndarray
    """Unshifted, with IGNORE where masked. The first is never predicted."""


@dataclasses.dataclass(frozen=True)
class EncodingConfig:
    """All that decides which tokens a row becomes."""

    tokenizer: PreTrainedTokenizerBase
    chat: ChatFormat | None
    """None when pretraining."""
    max_length: int
    overlong: str
    pairs: bool = False


@dataclasses.dataclass
class _Rendered:
    where: str
    key: int
    text: str = ""
    spans: list[Span] | None = None
    tokens: Tokens | None = None
    in_blocks: bool = False
    first: bool = True
    last: bool = True
    rejected: "_Rendered | None" = None


def split_pair(pair: Example) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A pair is stored as prompt, chosen, prompt, rejected, with the replies labelled."""
    prompt, chosen, _, rejected = np.split(
        pair.input_ids, np.flatnonzero(np.diff(pair.labels == IGNORE)) + 1
    )
    return prompt, chosen, rejected


class Encoder:
    """Encodes one source. Each example comes with a key that depends on its content alone."""

    def __init__(self, recipe: EncodingConfig, layouts: Layouts) -> None:
        self._recipe = recipe
        self._layouts = layouts
        tokenizer = recipe.tokenizer
        self._backend = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._bos = tokenizer.bos_token_id if adds_bos(tokenizer) else None
        self._eos = tokenizer.eos_token_id
        self._vocabulary = len(tokenizer)
        # Some tokenizers put a space before every text, and so before every piece of a file.
        self._adds_space = self._ids("a") + self._ids("b") == self._ids("a b") != self._ids("ab")
        self._stream = np.empty(0, np.int32)
        self.counts: collections.Counter[str] = collections.Counter()
        self.first_dropped: dict[str, str] = {}

    def _ids(self, text: str) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def encode(self, items: Iterable[Row | TextPiece | None]) -> Iterator[tuple[int, Example]]:
        # The tokenizer works on all cores and frees the GIL, so the next batch is read meanwhile.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            pending: collections.deque[Any] = collections.deque()
            for batch in self._batches(items):
                pending.append((batch, thread.submit(self._tokenize, batch)))
                if len(pending) > 2:
                    yield from self._examples(*pending.popleft())
            while pending:
                yield from self._examples(*pending.popleft())
        if len(self._stream) > 1:
            yield _block(self._stream)

    def _batches(self, items: Iterable[Row | TextPiece | None]) -> Iterator[list[_Rendered]]:
        batch, size = [], 0
        for item in items:
            if isinstance(item, TextPiece):
                self.counts["text_characters"] += len(item.text)
            else:
                self.counts["rows"] += 1
            rendered = None if item is None else self._render(item)
            self.counts["not_sampled"] += item is None
            if rendered:
                batch.append(rendered)
                size += 64 + len(rendered.tokens.input_ids if rendered.tokens else rendered.text)
            if size >= _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        yield batch

    def _render(self, item: Row | TextPiece) -> _Rendered | None:
        if isinstance(item, TextPiece):
            if self._recipe.pairs:
                raise UserError(f"{item.where}: DPO needs rows with `chosen` and `rejected`.")
            text = item.text.removeprefix(" ") if self._adds_space and not item.first else item.text
            return _Rendered(item.where, 0, text, in_blocks=True, first=item.first, last=item.last)
        record, chat = self._layouts.record(item, self._recipe.pairs), self._recipe.chat
        if record is None:
            self._drop("empty", item.where)
            return None
        key = _content_key(record, item.where)
        if isinstance(record, Text):
            return _Rendered(item.where, key, record.text, in_blocks=chat is None)
        if isinstance(record, Tokens):
            self._check_tokens(record, item.where)
            cut = chat is None and record.labels[1:] == record.input_ids[1:]
            return _Rendered(item.where, key, tokens=record, in_blocks=cut)
        if chat is None:
            raise UserError(
                f"{item.where}: this row is a conversation, and pretraining reads plain text. "
                "Use `task: sft`, or name a column in `data.columns: {text: COLUMN}`."
            )
        conversation = record.chosen if isinstance(record, Pair) else record
        self.counts["with_tools"] += uses_tools(conversation)
        if not any(turn["role"] == "user" for turn in conversation.messages):
            self._drop("no_prompt", item.where)
            return None
        rendered = _Rendered(item.where, key, *chat.replies(conversation, item.where))
        if isinstance(record, Pair):
            if (
                record.rejected is None
                or record.rejected.messages[:-1] != conversation.messages[:-1]
            ):
                self._drop("no_pair", item.where)
                return None
            rendered.rejected = _Rendered(
                item.where, key, *chat.replies(record.rejected, item.where)
            )
        return rendered

    def _check_tokens(self, record: Tokens, where: str) -> None:
        labelled = (label for label in record.labels if label != IGNORE)
        for token in itertools.chain(record.input_ids, labelled):
            if not 0 <= token < self._vocabulary:
                raise UserError(
                    f"{where}: token {token} is outside this tokenizer's {self._vocabulary:,} "
                    "tokens. Tokenize the row with the model's own tokenizer."
                )

    def _tokenize(self, batch: list[_Rendered]) -> list[tokenizers.Encoding]:
        needs_offsets = any(rendered.spans for rendered in batch)
        encode = self._backend.encode_batch if needs_offsets else self._backend.encode_batch_fast
        return list(encode([rendered.text for rendered in batch], add_special_tokens=False))

    def _examples(
        self, batch: list[_Rendered], future: concurrent.futures.Future
    ) -> Iterator[tuple[int, Example]]:
        documents = [self._stream]
        for rendered, encoding in zip(batch, future.result(), strict=True):
            example = self._labelled(rendered, encoding)
            if rendered.in_blocks:
                documents.append(example.input_ids)
            elif rendered.rejected:
                if pair := self._pair(example, rendered.rejected):
                    yield rendered.key, pair
            elif fitted := self._fitted(example, rendered.where):
                yield rendered.key, fitted
        stream, size = np.concatenate(documents), self._recipe.max_length
        whole = len(stream) - len(stream) % size
        yield from map(_block, stream[:whole].reshape(-1, size))
        self._stream = stream[whole:]

    def _labelled(self, rendered: _Rendered, encoding: tokenizers.Encoding) -> Example:
        if rendered.tokens:
            ids, labels = rendered.tokens.input_ids, rendered.tokens.labels
            return Example(np.array(ids, np.int32), np.array(labels, np.int32))
        ids = encoding.ids
        if rendered.spans is None:
            if rendered.first and self._bos is not None and ids[:1] != [self._bos]:
                ids.insert(0, self._bos)
            if rendered.last and ids[-1:] != [self._eos]:
                ids.append(self._eos)
            tokens = np.array(ids, np.int32)
            return Example(tokens, tokens)
        tokens = np.array(ids, np.int32)
        learned = np.zeros(len(tokens), bool)
        starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
        for start, end in rendered.spans:
            learned |= (ends > start) & (starts < end)
        return Example(tokens, np.where(learned, tokens, IGNORE).astype(np.int32))

    def _fitted(self, example: Example, where: str) -> Example | None:
        limit, length = self._recipe.max_length, len(example.input_ids)
        if length > limit and self._recipe.overlong == "error":
            raise UserError(
                f"{where}: {length} tokens, and data.max_length is {limit}. Raise it, or set "
                "`data.overlong` to drop or truncate."
            )
        if length > limit and self._recipe.overlong == "drop":
            self._drop("overlong", where)
            return None
        if (example.labels[1:limit] == IGNORE).all():
            self._drop("no_labels", where)
            return None
        self.counts["truncated"] += length > limit
        return Example(example.input_ids[:limit], example.labels[:limit])

    def _pair(self, chosen: Example, rejected: _Rendered) -> Example | None:
        encoding = self._backend.encode(rejected.text, add_special_tokens=False)
        sides = [chosen, self._labelled(rejected, encoding)]
        if not all(self._fitted(side, rejected.where) for side in sides):
            return None
        learned = [np.flatnonzero(side.labels != IGNORE) for side in sides]
        replies = [side.input_ids[: at[-1] + 1] for side, at in zip(sides, learned, strict=True)]
        if np.array_equal(replies[0], replies[1]):
            self._drop("no_pair", rejected.where)
            return None
        self.counts["pairs"] += 1
        start = min(at[0] for at in learned)  # A token may straddle the prompt's end in one.
        labels = [np.where(np.arange(len(reply)) < start, IGNORE, reply) for reply in replies]
        return Example(np.concatenate(replies), np.concatenate(labels).astype(np.int32))

    def _drop(self, reason: str, where: str) -> None:
        self.counts[reason] += 1
        self.first_dropped.setdefault(reason, where)


def _block(tokens: np.ndarray) -> tuple[int, Example]:
    return xxhash.xxh3_64_intdigest(tokens.tobytes()), Example(tokens, tokens)


def _content_key(record: Text | Chat | Tokens | Pair, where: str) -> int:
    text = record.text if isinstance(record, Text) else _as_json(record)
    try:
        return xxhash.xxh3_64_intdigest(text.encode())
    except UnicodeEncodeError as error:
        raise UserError(
            f"{where}: {text[error.start]!r} is half a character, perhaps of an emoji. Remove it."
        ) from None


def _as_json(record: Chat | Tokens | Pair) -> str:
    return json.dumps(vars(record), ensure_ascii=False, sort_keys=True, default=str)
