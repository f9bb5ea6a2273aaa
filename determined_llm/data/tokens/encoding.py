"""Turns rows into examples: tokens, their labels, and an account of every row."""

import collections
import concurrent.futures
import dataclasses
import functools
import io
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import numpy as np
import tokenizers
import xxhash
from transformers import PreTrainedTokenizerBase

from determined_llm.config.data_settings import Source
from determined_llm.data.reading.layouts import Layouts, ReadRow
from determined_llm.data.reading.long_texts import shorten, text_pieces
from determined_llm.data.reading.rows import Row, TextPiece
from determined_llm.data.tokens.method_rows import (
    NEEDED_COLUMNS,
    last_reply_alone,
    method_fields,
    without_reply,
)
from determined_llm.data.tokens.origins import Origin, content_key, prompt_keys
from determined_llm.data.tokens.short_replies import ShortReplies
from determined_llm.rendering.chat import ChatFormat, Span, uses_tools
from determined_llm.rendering.example import Example
from determined_llm.rendering.messages import Message
from determined_llm.rendering.records import IGNORE, Chat, Pair, Record, Text, Tokens
from determined_llm.rendering.special_tokens import QUOTE, build_backend
from determined_llm.rendering.templates import adds_bos
from determined_llm.utils.errors import UserError

_LONGEST_DOCUMENT = 2**20
_BATCH_CHARACTERS = 2**19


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

    version: ClassVar[int] = 3
    """Raise this with any change that gives a row other tokens, other labels or another split."""

    @property
    def pairs(self) -> bool:
        return self.rows in ("pairs", "ranked")

    def build_encoder(self, source: Source) -> "Encoder":
        """Return an encoder for one source of training data."""
        rows = self.rows if self.chat else "text"
        layouts = Layouts.for_training(source.columns, rows, self.prompt_template)
        return Encoder(self, layouts, source.path)


@dataclasses.dataclass
class _Rendered:
    where: str
    origin: Origin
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
    shared_prompt: list[int] | None = None
    """The tokens before a pair's chats part, if they do so before their last turn."""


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
    """Encodes one source. Each example comes with its origin.

    Places are noted without the source's `path`, as another file may share the cache's entry.
    """

    def __init__(self, recipe: EncodingConfig, layouts: Layouts, path: str = "") -> None:
        self._recipe = recipe
        self._path = path
        self.layouts = layouts
        tokenizer = recipe.tokenizer
        self._backend = build_backend(tokenizer.backend_tokenizer.to_str())
        self._bos = tokenizer.bos_token_id if adds_bos(tokenizer) else None
        self._eos = tokenizer.eos_token_id
        self._vocabulary = len(tokenizer)
        # Some tokenizers put a space before every text, and so before every piece of a file.
        self._adds_space = self._ids("a") + self._ids("b") == self._ids("a b") != self._ids("ab")
        self._blocks = _Blocks(recipe.max_length)
        self._longest = 0
        self.counts: collections.Counter[str] = collections.Counter()
        self.first_dropped: dict[str, str] = {}
        self._systems: set[str] = set()
        self._replies = ShortReplies()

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
            "short_replies": self._replies.prompts,
            "longest": self._longest,
        }

    def _watch(self, turns: list[Message], origin: Origin) -> None:
        """Note whether all rows share a system turn, and whether their replies are a few labels."""
        if len(self._systems) < 2:
            self._systems.add(turns[0]["content"] if turns[0]["role"] == "system" else "")
        reply = turns[-1]["content"] if turns[-1]["role"] == "assistant" else ""
        self._replies.add(reply, prompts=[origin.last_words])

    def _place(self, where: str) -> str:
        return where.removeprefix(f"{self._path}, ")

    def _ids(self, text: str) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def encode(self, items: Iterable[Row | TextPiece | None]) -> Iterator[tuple[Origin, Example]]:
        # The tokenizer works on all cores and frees the GIL, so the next batch is read meanwhile.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            pending: collections.deque[Any] = collections.deque()
            for batch in self._batches(items):
                pending.append((batch, thread.submit(self._tokenize, batch)))
                if len(pending) > 2:
                    yield from self._examples(*pending.popleft())
            while pending:
                yield from self._examples(*pending.popleft())
        yield from self._blocks.take_last()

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
                opening = self._shorten(side.text, side.where)
                self.counts["measured_in_part"] += len(opening) < len(side.text)
                side.text = opening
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
            origin = Origin(0, prompt_keys(Text(item.text)), (item.where.rpartition("/")[2],))
            return _Rendered(
                item.where, origin, text, in_blocks=True, first=item.first, last=item.last
            )
        read, chat = self.layouts.read(item, self._recipe.pairs), self._recipe.chat
        record = read.record
        if item.joins_lines:
            self._note("joined_lines", item.where)
        if record is None:
            self._note("empty", item.where)
            return None
        if reason := self._reason_to_drop(read, record):
            self._note(reason, item.where)
            return None
        learns_last = self._recipe.rows in ("prompts", "labelled")
        asked = last_reply_alone(record) if learns_last and isinstance(record, Chat) else record
        keys = content_key(record, item.where), prompt_keys(asked, read.bare_prompt)
        origin = Origin(*keys, places=(self._place(item.where),))
        if isinstance(record, Text | Tokens) and (needed := NEEDED_COLUMNS.get(self._recipe.rows)):
            raise UserError(f"{item.where}: this task needs {needed}. Map yours in `data.columns`.")
        if isinstance(record, Text):
            return _Rendered(item.where, origin, record.text, in_blocks=chat is None)
        if isinstance(record, Tokens):
            self._check_tokens(record, item.where)
            in_blocks = chat is None and record.labels[1:] == record.input_ids[1:]
            return _Rendered(item.where, origin, tokens=record, in_blocks=in_blocks)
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
        if isinstance(record, Pair) and not _is_pair(record):
            self._note("no_pair", item.where)
            return None
        self._watch(conversation.messages, origin)
        sides = [record.chosen, record.rejected] if isinstance(record, Pair) else [record]
        fields = method_fields(self._recipe.rows, self.layouts, item, read, conversation)
        first, *others = self._render_chats(chat, list(filter(None, sides)), item.where, origin)
        rendered = dataclasses.replace(first, others=others, fields=fields)
        if isinstance(record, Pair) and self._recipe.rows == "pairs":
            shared = _shared_turns(record)
            if any(len(side.messages) > len(shared) + 1 for side in filter(None, sides)):
                _refuse_marks_after_parting(record, len(shared), item.where)
                prompt = Chat(shared, conversation.tools)
                rendered.shared_prompt = chat.encode_prompt(prompt, item.where)
        return rendered

    def _render_chats(
        self, chat: ChatFormat, sides: list[Chat], where: str, origin: Origin
    ) -> list[_Rendered]:
        rows = self._recipe.rows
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
            return [_Rendered(where, origin, *sequence, remarks=remarks) for sequence in sequences]
        return [_Rendered(where, origin, tokens=tokens) for tokens in whole]

    def _reason_to_drop(self, read: ReadRow, record: Record) -> str | None:
        """A row may mark its own reply as one that must not be learned."""
        if self._learns_whole(record) and read.is_bad_example:
            return "bad_example"
        learns_reply = isinstance(record, Chat | Pair) and self._recipe.rows != "prompts"
        return "cut" if learns_reply and read.is_cut else None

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
    ) -> Iterator[tuple[Origin, Example]]:
        pairs = self._recipe.pairs
        for rendered, encoding in zip(batch, future.result(), strict=True):
            sides = [self._labelled(rendered, encoding)]
            if rendered.in_blocks:
                self._blocks.add(sides[0].input_ids, rendered.origin)
                continue
            sides += map(self._labelled, rendered.others, self._tokenize_others(rendered))
            kept = self._pair(sides, rendered) if pairs else self._fit(sides, rendered.where)
            for remark in rendered.remarks if kept else ():
                self._note(remark, rendered.where)
            if kept and rendered.fields:
                if "is_good" in rendered.fields:
                    self.counts["good" if rendered.fields["is_good"] else "bad"] += 1
                fields = json.dumps(rendered.fields, default=str)
                kept = [example._replace(fields=fields) for example in kept]
            yield from ((rendered.origin, example) for example in kept)
        yield from self._blocks.take_full()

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
        self._longest = max(self._longest, length)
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

    def _pair(self, sides: list[Example], rendered: _Rendered) -> list[Example]:
        where = rendered.where
        self._longest = max(self._longest, *(len(side.input_ids) for side in sides))
        if not all(self._fit([side], where) for side in sides):
            return []
        learned = [np.flatnonzero(side.labels != IGNORE) for side in sides]
        replies = [side.input_ids[: at[-1] + 1] for side, at in zip(sides, learned, strict=True)]
        if np.array_equal(replies[0], replies[1]):
            self._note("no_pair", where)
            return []
        self.counts["pairs"] += 1
        start = min(at[0] for at in learned)  # A token may straddle the prompt's end in one.
        if rendered.shared_prompt:  # As in TRL, all that follows it counts as the reply.
            start = _shared_length([rendered.shared_prompt, *replies])
        labels = [np.where(np.arange(len(reply)) < start, IGNORE, reply) for reply in replies]
        if self._recipe.rows == "ranked":
            labels = [side.labels for side in sides]
        return [Example(np.concatenate(replies), np.concatenate(labels).astype(np.int32))]

    def _note(self, what: str, where: str) -> None:
        self.counts[what] += 1
        self.first_dropped.setdefault(what, self._place(where))


def _offsets(encoding: tokenizers.Encoding) -> np.ndarray:
    return np.array(encoding.offsets, np.int64).reshape(-1, 2)


def overlaps(offsets: np.ndarray, spans: list[Span]) -> np.ndarray:
    """Mark the tokens that have a character in a span. `offsets` has shape `(tokens, 2)`."""
    marked = np.zeros(len(offsets), bool)
    for start, end in spans:
        marked |= (offsets[:, 1] > start) & (offsets[:, 0] < end)
    return marked


def _shared_length(sequences: list[Any]) -> int:
    """How many tokens they all begin with."""
    columns = zip(*sequences, strict=False)
    return len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns)))


def _shared_turns(pair: Pair) -> list[Message]:
    """The turns with which both chats begin, before their last."""
    assert pair.rejected is not None
    both = zip(pair.chosen.messages[:-1], pair.rejected.messages[:-1], strict=False)
    return [turn for turn, _ in itertools.takewhile(lambda turns: _say_the_same(*turns), both)]


def _say_the_same(first: Message, second: Message) -> bool:
    return first | {"train": False} == second | {"train": False}


def _refuse_marks_after_parting(pair: Pair, shared: int, where: str) -> None:
    assert pair.rejected is not None
    for turn in (*pair.chosen.messages[shared:], *pair.rejected.messages[shared:]):
        if turn["role"] == "assistant" and "train" in turn:
            raise UserError(
                f"{where}: a reply is marked not to be learned, but the two chats have parted by "
                "then, and all that follows is compared. Remove the mark, or the row."
            )


def _is_pair(pair: Pair) -> bool:
    """Whether the chats answer one prompt."""
    if pair.rejected is None:
        return False
    return any(turn["role"] == "user" for turn in _shared_turns(pair))


class _Blocks:
    """Joins documents end to end, and cuts them into blocks of one size."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._documents: list[np.ndarray] = []
        self._origins: collections.deque[tuple[int, Origin]] = collections.deque()
        """Each waiting document's, with the position of its first token."""
        self._added = self._taken = 0

    def add(self, tokens: np.ndarray, origin: Origin) -> None:
        self._documents.append(tokens)
        self._origins.append((self._added, origin))
        self._added += len(tokens)

    def take_full(self) -> Iterator[tuple[Origin, Example]]:
        if not self._documents:
            return
        stream = np.concatenate(self._documents)
        whole = len(stream) - len(stream) % self._size
        self._documents = [stream[whole:]]
        yield from map(self._block, stream[:whole].reshape(-1, self._size))

    def take_last(self) -> Iterator[tuple[Origin, Example]]:
        """A single token gives nothing to predict."""
        if self._added - self._taken > 1:
            yield self._block(np.concatenate(self._documents))

    def _block(self, tokens: np.ndarray) -> tuple[Origin, Example]:
        self._taken += len(tokens)
        begun = []
        while self._origins and self._origins[0][0] < self._taken:
            begun.append(self._origins.popleft()[1])
        origin = Origin(
            content=xxhash.xxh3_64_intdigest(tokens.tobytes()),
            prompts=tuple(key for each in begun for key in each.prompts),
            places=tuple(place for each in begun for place in each.places),
        )
        return origin, Example(tokens, tokens)
