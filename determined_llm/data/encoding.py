"""Turns rows into examples: tokens, their labels, and an account of every row."""

import collections
import concurrent.futures
import dataclasses
import functools
import io
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tokenizers
import xxhash
from transformers import PreTrainedTokenizerBase

from determined_llm.data.chat import ChatFormat, Span, check_characters, uses_tools
from determined_llm.data.layouts import IGNORE, Chat, Layouts, Pair, Record, Text, Tokens
from determined_llm.data.long_texts import shorten, text_pieces
from determined_llm.data.messages import Message
from determined_llm.data.method_rows import (
    NEEDED_COLUMNS,
    last_reply_alone,
    method_fields,
    without_reply,
)
from determined_llm.data.rows import Row, TextPiece
from determined_llm.data.special_tokens import QUOTE, build_backend
from determined_llm.data.templates import adds_bos
from determined_llm.utils.errors import UserError

_LONGEST_DOCUMENT = 2**20
_BATCH_CHARACTERS = 2**19
_MOST_LABELS, _LONGEST_LABEL = 1000, 100


class Example(NamedTuple):
    input_ids: np.ndarray
    labels: np.ndarray
    """Unshifted, with IGNORE where masked. The first is never predicted."""
    fields: str | None = None
    """As JSON, what else a method needs of the row."""


@dataclasses.dataclass(frozen=True)
class EncodingConfig:
    """All that decides which tokens a row becomes."""

    tokenizer: PreTrainedTokenizerBase
    chat: ChatFormat | None
    """None when pretraining."""
    max_length: int
    overlong: str
    rows: str = "replies"
    """What they become, as in the table of tasks."""
    prompt_template: str | None = None

    version: ClassVar[int] = 2
    """Raise this with any change that gives a row other tokens or labels."""

    @property
    def pairs(self) -> bool:
        return self.rows in ("pairs", "ranked")

    def build_encoder(self, columns: Mapping[Any, str] | None) -> "Encoder":
        """Return an encoder for one source of training data."""
        rows = self.rows if self.chat else "text"
        return Encoder(self, Layouts.for_training(columns, rows, self.prompt_template))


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
    others: "list[_Rendered]" = dataclasses.field(default_factory=list)
    """A pair's rejected side, or a conversation's further sequences."""
    remarks: set[str] = dataclasses.field(default_factory=set)
    fields: dict[str, object] | None = None


def split_pair(pair: Example) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A pair is stored as prompt, chosen, prompt, rejected, with the replies labelled."""
    prompt, chosen, _, rejected = np.split(
        pair.input_ids, np.flatnonzero(np.diff(pair.labels == IGNORE)) + 1
    )
    return prompt, chosen, rejected


def pair_sides(pair: Example) -> list[Example]:
    prompt, chosen, _ = split_pair(pair)
    halves = (
        np.split(array, [len(prompt) + len(chosen)]) for array in (pair.input_ids, pair.labels)
    )
    return list(map(Example, *halves))


class Encoder:
    """Encodes one source. Each example comes with a key that depends on its content alone."""

    def __init__(self, recipe: EncodingConfig, layouts: Layouts) -> None:
        self._recipe = recipe
        self.layouts = layouts
        tokenizer = recipe.tokenizer
        self._backend = build_backend(tokenizer.backend_tokenizer.to_str())
        self._bos = tokenizer.bos_token_id if adds_bos(tokenizer) else None
        self._eos = tokenizer.eos_token_id
        self._vocabulary = len(tokenizer)
        # Some tokenizers put a space before every text, and so before every piece of a file.
        self._adds_space = self._ids("a") + self._ids("b") == self._ids("a b") != self._ids("ab")
        self._stream = np.empty(0, np.int32)
        self.counts: collections.Counter[str] = collections.Counter()
        self.first_dropped: dict[str, str] = {}
        self._systems: set[str] = set()
        self._replies: set[str] = set()

    def account(self) -> dict[str, Any]:
        """Say what became of the rows so far."""
        chat, has_chats = self._recipe.chat, self.layouts.counts.keys() - {"text", "tokenized"}
        with_tools = self.counts["with_tools"] > 0
        return {
            "counts": dict(+self.counts),
            "layouts": dict(self.layouts.counts),
            "unused_columns": sorted(self.layouts.unused_columns),
            "first_dropped": dict(self.first_dropped),
            "template_changes": chat.template_changes(with_tools) if chat and has_chats else [],
            "systems": sorted(self._systems),
            "replies": sorted(self._replies),
        }

    def _watch(self, turns: list[Message]) -> None:
        """Whether all rows share a system turn, and whether their replies are a few labels.

        An empty text among them says no.
        """
        if len(self._systems) < 2:
            self._systems.add(turns[0]["content"] if turns[0]["role"] == "system" else "")
        reply = turns[-1]["content"] if turns[-1]["role"] == "assistant" else ""
        if len(reply) > _LONGEST_LABEL or len(self._replies) > _MOST_LABELS or "" in self._replies:
            self._replies = {""}
        elif reply.strip():
            self._replies.add(reply.strip())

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
            for piece in self._bound(rendered) if rendered else ():
                batch.append(piece)
                size += 64 + len(piece.tokens.input_ids if piece.tokens else piece.text)
                if size >= _BATCH_CHARACTERS:
                    yield batch
                    batch, size = [], 0
        yield batch

    def _bound(self, rendered: _Rendered) -> Iterator[_Rendered]:
        """A very long text is cut into pieces, or to an opening that is overlong already."""
        if not rendered.in_blocks:
            for side in (rendered, *rendered.others):
                side.text = self._shorten(side.text, side.where)
        elif len(rendered.text) > _LONGEST_DOCUMENT and rendered.first and rendered.last:
            pieces = text_pieces(io.StringIO(rendered.text, newline=""), rendered.where)
            yield from filter(None, map(self._render, pieces))
            return
        yield rendered

    def _shorten(self, text: str, where: str) -> str:
        return shorten(text, self._recipe.max_length, self._ids, where)

    def _render(self, item: Row | TextPiece) -> _Rendered | None:
        if isinstance(item, TextPiece):
            if needed := NEEDED_COLUMNS.get(self._recipe.rows):
                raise UserError(f"{item.where}: this task needs rows with {needed}.")
            text = item.text.removeprefix(" ") if self._adds_space and not item.first else item.text
            return _Rendered(item.where, 0, text, in_blocks=True, first=item.first, last=item.last)
        record, chat = self._read(item), self._recipe.chat
        if record is None:
            return None
        key = _content_key(record, item.where)
        if isinstance(record, Text | Tokens) and (needed := NEEDED_COLUMNS.get(self._recipe.rows)):
            raise UserError(f"{item.where}: this task needs {needed}. Map yours in `data.columns`.")
        if isinstance(record, Text):
            return _Rendered(item.where, key, record.text, in_blocks=chat is None)
        if isinstance(record, Tokens):
            self._check_tokens(record, item.where)
            in_blocks = chat is None and record.labels[1:] == record.input_ids[1:]
            return _Rendered(item.where, key, tokens=record, in_blocks=in_blocks)
        if chat is None:
            raise UserError(
                f"{item.where}: this row is a conversation, and pretraining reads plain text. "
                "Use `task: sft`, or name a column in `data.columns: {text: COLUMN}`."
            )
        conversation = record.chosen if isinstance(record, Pair) else record
        self.counts["with_tools"] += uses_tools(conversation)
        if not any(turn["role"] == "user" for turn in conversation.messages):
            self._note("no_prompt", item.where)
            return None
        if isinstance(record, Pair) and (
            record.rejected is None or record.rejected.messages[:-1] != conversation.messages[:-1]
        ):
            self._note("no_pair", item.where)
            return None
        self._watch(conversation.messages)
        sides = [record.chosen, record.rejected] if isinstance(record, Pair) else [record]
        first, *others = self._render_chats(chat, list(filter(None, sides)), item, key)
        return dataclasses.replace(first, others=others)

    def _render_chats(
        self, chat: ChatFormat, sides: list[Chat], row: Row, key: int
    ) -> list[_Rendered]:
        where, rows = row.where, self._recipe.rows
        fields = method_fields(rows, self.layouts, row, sides[0])
        if rows == "prompts":
            prompt = without_reply(sides[0])
            whole = [Tokens(ids := chat.encode_prompt(prompt, where), [IGNORE] * len(ids))]
        elif rows == "ranked":  # The score is read at the last token.
            each = (chat.encode_whole(side, where) for side in sides)
            whole = [Tokens(ids, [IGNORE] * (len(ids) - 1) + ids[-1:]) for ids in each]
        else:
            sides = [last_reply_alone(side) for side in sides] if rows == "labelled" else sides
            cut = functools.partial(self._shorten, where=where)
            renderings = [chat.render(side, where, cut) for side in sides]
            remarks = {remark for each in renderings for remark in each.remarks}
            sequences = (sequence for each in renderings for sequence in each.sequences)
            return [_Rendered(where, key, *s, remarks=remarks, fields=fields) for s in sequences]
        return [_Rendered(where, key, tokens=tokens, fields=fields) for tokens in whole]

    def _read(self, row: Row) -> Record | None:
        """Return None for a row that is dropped."""
        record = self.layouts.record(row, self._recipe.pairs)
        if record is None:
            self._note("empty", row.where)
        elif self._learns_whole(record) and self.layouts.is_bad_example(row):
            self._note("bad_example", row.where)
            return None
        return record

    def _learns_whole(self, record: Record) -> bool:
        """A pair holds its own preference, and in pretraining a label is a text's class."""
        if self._recipe.rows in NEEDED_COLUMNS:
            return False
        return bool(self._recipe.chat) if isinstance(record, Text) else not isinstance(record, Pair)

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

    def _tokenize_others(self, rendered: _Rendered) -> list[tokenizers.Encoding]:
        return self._tokenize(rendered.others) if rendered.others else []

    def _examples(
        self, batch: list[_Rendered], future: concurrent.futures.Future
    ) -> Iterator[tuple[int, Example]]:
        documents, pairs = [self._stream], self._recipe.pairs
        for rendered, encoding in zip(batch, future.result(), strict=True):
            sides = [self._labelled(rendered, encoding)]
            if rendered.in_blocks:
                documents.append(sides[0].input_ids)
                continue
            sides += map(self._labelled, rendered.others, self._tokenize_others(rendered))
            kept = self._pair(sides, rendered.where) if pairs else self._fit(sides, rendered.where)
            for remark in rendered.remarks if kept else ():
                self._note(remark, rendered.where)
            if kept and rendered.fields:
                if "is_good" in rendered.fields:
                    self.counts["good" if rendered.fields["is_good"] else "bad"] += 1
                fields = json.dumps(rendered.fields, default=str)
                kept = [example._replace(fields=fields) for example in kept]
            yield from ((rendered.key, example) for example in kept)
        stream, size = np.concatenate(documents), self._recipe.max_length
        whole = len(stream) - len(stream) % size
        yield from map(_block, stream[:whole].reshape(-1, size))
        self._stream = stream[whole:]

    def _labelled(self, rendered: _Rendered, encoding: tokenizers.Encoding) -> Example:
        if rendered.tokens:
            ids, labels = rendered.tokens.input_ids, rendered.tokens.labels
            return Example(np.array(ids, np.int32), np.array(labels, np.int32))
        if rendered.spans is not None:
            tokens, learned = self._label_spans(rendered.text, rendered.spans, encoding)
            return Example(tokens, np.where(learned, tokens, IGNORE).astype(np.int32))
        ids = encoding.ids
        if rendered.first and self._bos is not None and ids[:1] != [self._bos]:
            ids.insert(0, self._bos)
        if rendered.last and ids[-1:] != [self._eos] and not self._spells_end(rendered.text):
            ids.append(self._eos)
        tokens = np.array(ids, np.int32)
        return Example(tokens, tokens)

    def _spells_end(self, text: str) -> bool:
        """Text that a chat template rendered often has a newline after its end token."""
        return text.rstrip().endswith(self._recipe.tokenizer.eos_token)

    def _label_spans(
        self, text: str, spans: list[Span], encoding: tokenizers.Encoding
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens, and which of them are learned."""
        backend = self._backend
        if self._recipe.chat and QUOTE in text:
            backend = self._recipe.chat.quoter.backend
            encoding = backend.encode(text, add_special_tokens=False)
        ids, offsets = encoding.ids, _offsets(encoding)
        starts, ends = offsets.T
        # At inference a prompt is tokenized alone, so no token holds both its end and the reply.
        if cuts := [start for start, _ in spans if ((starts < start) & (start < ends)).any()]:
            edges = list(itertools.pairwise([0, *cuts, len(text)]))
            pieces = backend.encode_batch([text[a:b] for a, b in edges], add_special_tokens=False)
            apart = [token for piece in pieces for token in piece.ids]
            # Some tokenizers put a space before each piece, which would change the text.
            if backend.decode(apart, False) == backend.decode(ids, False):
                shifted = (_offsets(piece) + a for piece, (a, _) in zip(pieces, edges, strict=True))
                ids, offsets = apart, np.concatenate(list(shifted))
        return np.array(ids, np.int32), overlaps(offsets, spans)

    def _fit(self, examples: list[Example], where: str) -> list[Example]:
        """Apply `data.max_length` to the examples of one row, which is kept or dropped whole."""
        limit, length = self._recipe.max_length, max(len(e.input_ids) for e in examples)
        if length > limit and self._recipe.overlong == "error":
            raise UserError(
                f"{where}: {length} tokens or more, and data.max_length is {limit}. Raise it, or "
                "set `data.overlong` to drop or truncate."
            )
        if length > limit and self._recipe.overlong == "drop":
            self._note("overlong", where)
            return []
        kept = [
            Example(example.input_ids[:limit], example.labels[:limit])
            for example in examples
            if (example.labels[1:limit] != IGNORE).any() or self._recipe.rows == "prompts"
        ]
        if not kept:
            self._note("no_labels", where)
        self.counts["truncated"] += bool(kept) and length > limit
        return kept

    def _pair(self, sides: list[Example], where: str) -> list[Example]:
        if not all(self._fit([side], where) for side in sides):
            return []
        learned = [np.flatnonzero(side.labels != IGNORE) for side in sides]
        replies = [side.input_ids[: at[-1] + 1] for side, at in zip(sides, learned, strict=True)]
        if np.array_equal(replies[0], replies[1]):
            self._note("no_pair", where)
            return []
        self.counts["pairs"] += 1
        start = min(at[0] for at in learned)  # A token may straddle the prompt's end in one.
        labels = [np.where(np.arange(len(reply)) < start, IGNORE, reply) for reply in replies]
        if self._recipe.rows == "ranked":
            labels = [side.labels for side in sides]
        return [Example(np.concatenate(replies), np.concatenate(labels).astype(np.int32))]

    def _note(self, what: str, where: str) -> None:
        self.counts[what] += 1
        self.first_dropped.setdefault(what, where)


def _offsets(encoding: tokenizers.Encoding) -> np.ndarray:
    return np.array(encoding.offsets, np.int64).reshape(-1, 2)


def overlaps(offsets: np.ndarray, spans: list[Span]) -> np.ndarray:
    """Mark the tokens that have a character in a span. `offsets` has shape `(tokens, 2)`."""
    marked = np.zeros(len(offsets), bool)
    for start, end in spans:
        marked |= (offsets[:, 1] > start) & (offsets[:, 0] < end)
    return marked


def _block(tokens: np.ndarray) -> tuple[int, Example]:
    return xxhash.xxh3_64_intdigest(tokens.tobytes()), Example(tokens, tokens)


def _content_key(record: Record, where: str) -> int:
    text = record.text if isinstance(record, Text) else _as_json(record)
    check_characters(text, where)
    if isinstance(record, Pair):  # Its key holds the chats' `repr`, which escapes such halves.
        for side in filter(None, [record.chosen, record.rejected]):
            check_characters(_as_json(side), where)
    return xxhash.xxh3_64_intdigest(text.encode())


def _as_json(record: Chat | Tokens | Pair) -> str:
    return json.dumps(vars(record), ensure_ascii=False, sort_keys=True, default=str)
