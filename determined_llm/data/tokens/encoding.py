"""Tokenizes the rows of one source into examples, and counts what happened to each row.

    encoder = EncodingConfig(tokenizer, renderer, 2048, "drop").build_encoder(source)
    for origin, example in encoder.encode(rows):
        ...
    encoder.account()   # {"counts": {"rows": 1000, "overlong": 3}, ...}

A row is first rendered to text, then tokenized in a batch with others, and then fitted to
`max_length`. `row_kinds` holds all that differs between the kinds of training.
"""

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
from transformers import PreTrainedTokenizerBase

from determined_llm.config.data import Source
from determined_llm.data.pictures import files
from determined_llm.data.pictures.read_ahead import with_pictures_read
from determined_llm.data.reading.layouts import Layouts, ReadRow
from determined_llm.data.reading.long_texts import shorten, text_pieces
from determined_llm.data.reading.rows import Row, TextPiece
from determined_llm.data.tokens.blocks import BlockPacker
from determined_llm.data.tokens.origins import Origin, content_key, prompt_keys
from determined_llm.data.tokens.pairs import answers_one_prompt
from determined_llm.data.tokens.row_kinds import RowKind, row_kind
from determined_llm.data.tokens.short_replies import ShortReplies
from determined_llm.rendering.example import Example
from determined_llm.rendering.messages import Message, with_pictures
from determined_llm.rendering.processor import PictureProcessor
from determined_llm.rendering.records import IGNORE, Chat, MarkedText, Pair, Text, Tokens
from determined_llm.rendering.renderer import Renderer
from determined_llm.rendering.tokenizing import BatchTokenizer
from determined_llm.utils.errors import UserError

# A longer document, in characters, is tokenized in pieces.
_LONGEST_DOCUMENT = 2**20
_BATCH_CHARACTERS = 2**19
# What each row adds to a batch's size besides its text, so that tiny rows fill a batch too.
_ROW_OVERHEAD = 64
_BATCHES_AHEAD = 2


@dataclasses.dataclass(frozen=True)
class EncodingConfig:
    """The tokenizer and the settings that determine a row's tokens. Also called the "recipe"."""

    tokenizer: PreTrainedTokenizerBase
    renderer: Renderer | None
    """None when pretraining, which takes no chats and packs its documents into blocks."""
    max_length: int
    overlong: str
    """What happens to a row with more than `max_length` tokens: "drop", "truncate" or "error"."""
    rows: str = "replies"
    """The name of the kind of rows, as in `TaskSpec.rows`."""
    prompt_template: str | None = None
    """The job's `data.prompt_template`, which makes a prompt from a row's columns."""

    version: ClassVar[int] = 3
    """Increment this with any code change that alters a row's tokens, labels or split."""

    @property
    def kind(self) -> RowKind:
        """What a row becomes. Without a renderer it can only be text."""
        return row_kind(self.rows if self.renderer else "text")

    @property
    def pictures(self) -> PictureProcessor | None:
        """The processor for the rows' pictures, or None if rows with pictures are refused."""
        return self.renderer.pictures if self.renderer else None

    def build_encoder(self, source: Source) -> "Encoder":
        """Return an encoder for one source of training data."""
        layouts = self.kind.layouts(source.columns, self.prompt_template)
        return Encoder(self, layouts, source.path)


_Untokenized = MarkedText | TextPiece | Example
"""One sequence of a row: a rendered chat, plain text, or an example that has its tokens already."""


def _with_stored_pictures(chat: Chat) -> Chat:
    return Chat(with_pictures(chat.messages, map(files.stored, chat.pictures)), chat.tools)


def _text_of(sequence: _Untokenized) -> str:
    return "" if isinstance(sequence, Example) else sequence.text


@dataclasses.dataclass(slots=True)
class _RenderedRow:
    """A row, or a piece of a long document, that waits for the tokenizer."""

    where: str
    origin: Origin
    sequences: list[_Untokenized]
    """There are several for a pair, and for a chat whose replies cannot share one."""
    in_blocks: bool = False
    """Whether its tokens join the stream that is cut into blocks."""
    remarks: Iterable[str] = ()
    fields: dict[str, object] | None = None
    shared_prompt: list[int] | None = None


_Encodings = list[tokenizers.Encoding]


class Encoder:
    """Encodes the rows of one source. `layouts` converts each row's columns to a chat or a text.

    Row locations are recorded without the source's `path`. The result is cached by content, so an
    identical file at another path may share the cache entry.
    """

    def __init__(self, recipe: EncodingConfig, layouts: Layouts, path: str = "") -> None:
        self._recipe = recipe
        self._kind = recipe.kind
        self._path = path
        self.layouts = layouts
        if recipe.renderer:
            self._tokenizer = recipe.renderer.batch_tokenizer
        else:
            self._tokenizer = BatchTokenizer(recipe.tokenizer)
        self._vocabulary_size = len(recipe.tokenizer)
        self._blocks = BlockPacker(recipe.max_length)
        self.counts: collections.Counter[str] = collections.Counter()
        """How many rows were read, dropped or remarked on, by the keys that `accounts` explains."""
        self.first_dropped: dict[str, str] = {}
        """The place of the first row that each reason or remark applied to."""
        self._longest = 0
        self._systems: set[str] = set()
        self._replies = ShortReplies()

    def encode(self, items: Iterable[Row | TextPiece | None]) -> Iterator[tuple[Origin, Example]]:
        """Yield `(origin, example)` for the items in order. The origin identifies the source rows.

        An item is a row, a piece of a text file, or None for a row that sampling left out. A row
        may give no example or several. Documents that are packed into blocks are yielded as the
        blocks fill, so they may come after later rows. An invalid row raises `UserError`.
        """
        if self._recipe.pictures:
            items = with_pictures_read(items, self.layouts.columns)
        # The tokenizer works on all cores and frees the GIL, so the next batch is read meanwhile.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            pending: collections.deque[Any] = collections.deque()
            for batch in self._batches(items):
                first_sequences = [row.sequences[0] for row in batch]
                pending.append((batch, thread.submit(self._tokenize, first_sequences)))
                if len(pending) > _BATCHES_AHEAD:
                    oldest, encodings = pending.popleft()
                    yield from self._examples(oldest, encodings.result())
            while pending:
                oldest, encodings = pending.popleft()
                yield from self._examples(oldest, encodings.result())
        yield from self._blocks.take_last()

    def account(self) -> dict[str, Any]:
        """Return JSON statistics of the rows so far, such as how many were dropped and why."""
        renderer = self._recipe.renderer
        has_chats = bool(self.layouts.counts.keys() - {"text", "tokenized"})
        template_changes = []
        if renderer and has_chats:
            template_changes = renderer.template_changes(with_tools=self.counts["with_tools"] > 0)
        account: dict[str, Any] = {
            "counts": {name: count for name, count in self.counts.items() if count > 0},
            "layouts": dict(self.layouts.counts),
            "unused_columns": sorted(self.layouts.unused_columns),
            "first_dropped": dict(self.first_dropped),
            "template_changes": template_changes,
            "systems": sorted(self._systems),
            "short_replies": self._replies.prompts,
            "longest": self._longest,
        }
        if self.counts["pictures"] and self._recipe.pictures:
            account["processor"] = self._recipe.pictures.token_digest
        return account

    def _note(self, what: str, where: str) -> None:
        """Count a reason for dropping a row, or a remark on a row that is kept."""
        self.counts[what] += 1
        self.first_dropped.setdefault(what, self._place(where))

    def _place(self, where: str) -> str:
        return where.removeprefix(f"{self._path}, ")

    # From rows to text.

    def _batches(self, items: Iterable[Row | TextPiece | None]) -> Iterator[list[_RenderedRow]]:
        batch = []
        size = 0
        for item in items:
            rendered = self._render(item)
            if rendered is None:
                continue
            for piece in self._bound_length(rendered):
                batch.append(piece)
                first = piece.sequences[0]
                size += _ROW_OVERHEAD
                size += len(first.input_ids if isinstance(first, Example) else first.text)
                if size >= _BATCH_CHARACTERS:
                    yield batch
                    batch = []
                    size = 0
        yield batch

    def _render(self, item: Row | TextPiece | None) -> _RenderedRow | None:
        """Count an item and render it. Return None if it gives no example."""
        if isinstance(item, TextPiece):
            self.counts["text_characters"] += len(item.text)
            rendered: _RenderedRow | None = self._render_piece(item)
        else:
            self.counts["rows"] += 1
            rendered = None if item is None else self._render_row(item)
        self.counts["not_sampled"] += item is None
        return rendered

    def _render_piece(self, piece: TextPiece) -> _RenderedRow:
        if self._kind.needed_columns:
            raise UserError(
                f"{piece.where}: this task needs rows with {self._kind.needed_columns}."
            )
        file_name = piece.where.rpartition("/")[2]
        origin = Origin(0, prompt_keys(Text(piece.text)), places=(file_name,))
        # Remove the leading space of a later piece, because this tokenizer adds one itself.
        if self._tokenizer.adds_space and not piece.first:
            piece = piece._replace(text=piece.text.removeprefix(" "))
        return _RenderedRow(piece.where, origin, [piece], in_blocks=True)

    def _render_row(self, row: Row) -> _RenderedRow | None:
        where = row.where
        # A model that reads only text refuses a picture, whatever its file holds.
        read = self._kind.read(row, self.layouts, opens=self._recipe.pictures is not None)
        record = read.record
        if row.joins_lines:
            self._note("joined_lines", where)
        if record is None:
            self._note("empty", where)
            return None
        reason = self._kind.reason_to_drop(read)
        if reason:
            self._note(reason, where)
            return None
        origin = Origin(
            content=content_key(record, where),
            prompts=prompt_keys(self._kind.learned_part(record), read.bare_prompt),
            places=(self._place(where),),
        )
        if isinstance(record, Chat | Pair):
            return self._render_chats(row, read, record, origin)
        if self._kind.needed_columns:
            raise UserError(
                f"{where}: this task needs {self._kind.needed_columns}. "
                "Map yours in `data.columns`."
            )
        is_pretraining = self._recipe.renderer is None
        if isinstance(record, Text):
            document = TextPiece(text=record.text, where=where, first=True, last=True)
            return _RenderedRow(where, origin, [document], in_blocks=is_pretraining)
        self._check_tokens(record, where)
        example = Example(np.array(record.input_ids, np.int32), np.array(record.labels, np.int32))
        in_blocks = is_pretraining and record.labels[1:] == record.input_ids[1:]
        return _RenderedRow(where, origin, [example], in_blocks=in_blocks)

    def _render_chats(
        self, row: Row, read: ReadRow, record: Chat | Pair, origin: Origin
    ) -> _RenderedRow | None:
        where = row.where
        renderer = self._recipe.renderer
        if renderer is None:
            raise UserError(
                f"{where}: this row is a conversation, and pretraining reads plain text. "
                "Use `task: sft`, or name a column in `data.columns: {text: COLUMN}`."
            )
        chats = record.chats if isinstance(record, Pair) else [record]
        self.counts["with_tools"] += chats[0].uses_tools
        if not any(turn["role"] == "user" for turn in chats[0].messages):
            self._note("no_prompt", where)
            return None
        if isinstance(record, Pair) and not answers_one_prompt(record):
            self._note("no_pair", where)
            return None
        self._track_system_and_reply(chats[0].messages, origin)
        if chats[0].pictures or chats[-1].pictures:  # Rows wait in batches, but their bytes do not.
            chats = [_with_stored_pictures(chat) for chat in chats]
        fields = self._kind.fields(row, read, self.layouts)
        shorten_text = functools.partial(self._shorten, where=where)
        rendered = self._kind.render(chats, renderer, where, shorten_text)
        return _RenderedRow(
            where,
            origin,
            list(rendered.sequences),
            remarks=rendered.remarks,
            fields=fields,
            shared_prompt=rendered.shared_prompt,
        )

    def _track_system_and_reply(self, turns: list[Message], origin: Origin) -> None:
        """Note whether all rows share a system turn, and whether their replies are a few labels."""
        if len(self._systems) < 2:
            is_plain_system = turns[0]["role"] == "system" and "pictures" not in turns[0]
            self._systems.add(turns[0]["content"] if is_plain_system else "")
        reply = turns[-1]["content"] if turns[-1]["role"] == "assistant" else ""
        self._replies.add(reply, prompts=[origin.last_loose_key])

    def _check_tokens(self, record: Tokens, where: str) -> None:
        labelled = (label for label in record.labels if label != IGNORE)
        for token in itertools.chain(record.input_ids, labelled):
            if not 0 <= token < self._vocabulary_size:
                raise UserError(
                    f"{where}: token {token} is outside this tokenizer's "
                    f"{self._vocabulary_size:,} tokens. Tokenize the row with the model's own "
                    "tokenizer."
                )

    def _bound_length(self, row: _RenderedRow) -> Iterable[_RenderedRow]:
        """Keep huge texts from being tokenized in one call.

        A very long document for packing is split into pieces. Any other huge text is truncated to a
        prefix that still exceeds `max_length`.
        """
        if row.in_blocks:
            document = row.sequences[0]
            is_whole = isinstance(document, TextPiece) and document.first and document.last
            text = _text_of(document)
            if is_whole and len(text) > _LONGEST_DOCUMENT:
                stream = io.StringIO(text, newline="")
                return map(self._render_piece, text_pieces(stream, row.where))
            return [row]
        for index, sequence in enumerate(row.sequences):
            text = _text_of(sequence)
            prefix = self._shorten(text, row.where)
            is_truncated = len(prefix) < len(text)
            self.counts["measured_in_part"] += is_truncated
            if is_truncated and not isinstance(sequence, Example):
                row.sequences[index] = sequence._replace(text=prefix)
        return [row]

    def _shorten(self, text: str, where: str) -> str:
        return shorten(text, self._recipe.max_length, self._tokenizer.encode, where)

    # From text to examples.

    def _tokenize(self, sequences: list[_Untokenized]) -> _Encodings:
        texts = [_text_of(each) for each in sequences]
        has_spans = any(isinstance(each, MarkedText) and each.spans for each in sequences)
        return self._tokenizer.encode_batch(texts, with_offsets=has_spans)

    def _label(self, sequence: _Untokenized, encoding: tokenizers.Encoding) -> Example:
        if isinstance(sequence, Example):
            return sequence
        if isinstance(sequence, MarkedText):
            return self._tokenizer.chat_example(sequence, encoding)
        return self._tokenizer.document_example(
            sequence.text, encoding, is_first=sequence.first, is_last=sequence.last
        )

    def _examples(
        self, batch: list[_RenderedRow], encodings: _Encodings
    ) -> Iterator[tuple[Origin, Example]]:
        """Yield the examples of a batch, given the encoding of each row's first sequence."""
        for row, encoding in zip(batch, encodings, strict=True):
            examples = [self._label(row.sequences[0], encoding)]
            if row.in_blocks:
                self._blocks.add(examples[0].input_ids, row.origin)
                continue
            others = row.sequences[1:]
            if others:
                examples += map(self._label, others, self._tokenize(others))
            for example in self._keep(row, examples):
                self._count_pictures(example)
                yield row.origin, example
        yield from self._blocks.take_full()

    def _count_pictures(self, example: Example) -> None:
        for item in example.media:
            self.counts["pictures"] += 1
            self.counts["picture_tokens"] += item.end - item.start

    def _keep(self, row: _RenderedRow, examples: list[Example]) -> list[Example]:
        """Return the examples to store for a row, with its fields, or none if it is dropped."""
        if self._kind.is_pair:
            kept = self._fit_pair(examples, row)
        else:
            kept = self._fit(examples, row.where)
        if not kept:
            return []
        for remark in row.remarks:
            self._note(remark, row.where)
        if not row.fields:
            return kept
        if "is_good" in row.fields:
            self.counts["good" if row.fields["is_good"] else "bad"] += 1
        fields = json.dumps(row.fields, default=str)
        return [example._replace(fields=fields) for example in kept]

    def _fit(self, examples: list[Example], where: str) -> list[Example]:
        """Apply `data.max_length` to the examples of one row, which is kept or dropped whole."""
        limit = self._recipe.max_length
        length = max(len(example.input_ids) for example in examples)
        self._longest = max(self._longest, length)
        if length > limit and self._recipe.overlong == "error":
            raise UserError(
                f"{where}: {length} tokens or more, and data.max_length is {limit}. Raise it, or "
                "set `data.overlong` to drop or truncate."
            )
        if length > limit and self._recipe.overlong == "drop":
            self._note("overlong", where)
            self.counts["overlong_with_pictures"] += any(example.media for example in examples)
            return []
        kept = []
        for example in examples:
            fitted = example.prefix(limit)
            if (fitted.labels[1:] != IGNORE).any() or not self._kind.needs_labels:
                kept.append(fitted)
        if not kept:
            self._note("no_labels", where)
        self.counts["truncated"] += bool(kept) and length > limit
        return kept

    def _fit_pair(self, sides: list[Example], row: _RenderedRow) -> list[Example]:
        """Return the pair as one example, or nothing if a side does not fit or they are equal."""
        self._longest = max(self._longest, *(len(side.input_ids) for side in sides))
        if not all(self._fit([side], row.where) for side in sides):
            return []
        pair = self._kind.join(sides, row.shared_prompt)
        if pair is None:
            self._note("no_pair", row.where)
            return []
        self.counts["pairs"] += 1
        return [pair]
