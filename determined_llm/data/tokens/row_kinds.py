"""Defines how a data row becomes a training example, with one `RowKind` per training method.

A task names its kind in `TaskSpec.rows`, and `row_kind` returns the kind of that name. The
encoder asks it about each row, in this order:

    kind = row_kind("pairs")
    layouts = kind.layouts(columns=None)             # Once for a source.
    read = kind.read(row, layouts)                   # Columns to a record, here a `Pair`.
    kind.reason_to_drop(read)                        # None, or why the row is not learned.
    fields = kind.fields(row, read, layouts)         # What the method needs besides tokens.
    rendered = kind.render([read.record.chosen, read.record.rejected], renderer, row.where)

Kinds hold no state, so any rank or worker may call them. This module imports neither torch nor
transformers, because `detllm init` uses it.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from determined_llm.data.reading import leaderboard
from determined_llm.data.reading.layouts import Layouts, ReadRow
from determined_llm.data.reading.prompts import PromptTemplate
from determined_llm.data.reading.rows import Row
from determined_llm.data.tokens import method_rows, pairs
from determined_llm.rendering.example import Example
from determined_llm.rendering.records import IGNORE, Chat, MarkedText, Pair, Record, Text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from determined_llm.rendering.renderer import Renderer

# How much of a plain text serves as its prompt, when the model is asked to continue it.
_TEXT_PROMPT_TOKENS = 24

Shorten = Callable[[str], str] | None
"""Truncates a huge text to a prefix that still exceeds `max_length`. See `Renderer.mark`."""


@dataclasses.dataclass
class RenderedChats:
    """The sequences that one row's chat, or pair of chats, gives."""

    sequences: list[MarkedText] | list[Example]
    """Marked texts still have to be tokenized, which the encoder does for many rows at once."""
    remarks: set[str] = dataclasses.field(default_factory=set)
    """Things to report to the user, such as "lost_text". `accounts` has their messages."""
    shared_prompt: list[int] | None = None
    """The tokens of the turns that a pair's chats share, if they diverge before the last turn."""


class HeldOutQuestion(NamedTuple):
    """A prompt to generate from during training, and the tokens of the data's reply to it."""

    prompt: Example
    reply: list[int]
    fields: Mapping[str, Any] = {}
    """What was stored of the row besides its tokens, such as `tools` and `reference_calls`."""


class RowKind:
    """The base kind: it accepts any row, and trains on a chat's replies or on a whole text.

    "Learned" below means that the loss is computed on it. A *record* is a row's content in a
    standard form: a `Chat`, `Pair`, `Text` or `Tokens`.
    """

    needed_columns: ClassVar[str | None] = None
    """The columns that a row must have, as an error names them. None if plain text will do."""
    is_pair: ClassVar[bool] = False
    """Whether a row holds a chosen and a rejected chat, which `join` makes into one example."""
    needs_labels: ClassVar[bool] = True
    """Whether an example in which no token is learned is dropped."""
    description: ClassVar[dict[str, object]] = {}
    """The entries that name this kind in prepared folders and cache keys. They must not change."""
    _layout_options: ClassVar[dict[str, bool]] = {}

    def layouts(
        self, columns: Mapping[Any, str] | None, prompt_template: str | None = None
    ) -> Layouts:
        """Return the reader of one source, given the job's `columns` and `prompt_template`."""
        template = None
        if prompt_template is not None:
            template = PromptTemplate(prompt_template, "data.prompt_template")
        return Layouts(columns, template=template, **self._layout_options)

    def read(self, row: Row, layouts: Layouts, opens: bool = True) -> ReadRow:
        """Return the row as a record, with the columns that went into it. See `Layouts.read`."""
        return layouts.read(row, as_pair=self.is_pair, opens=opens)

    def reason_to_drop(self, read: ReadRow) -> str | None:
        """Return "bad_example" for `label: false`, "cut" for a truncated reply, or None to keep."""
        return "bad_example" if read.is_bad_example else _cut_reply(read)

    def learned_part(self, record: Record) -> Record:
        """Return the record with `weight: 0` on the replies that this kind never learns."""
        return record

    def fields(self, row: Row, read: ReadRow, layouts: Layouts) -> dict[str, object] | None:
        """Return the training method's extra data, such as KTO's label, for `Example.fields`.

        `row` is the row as stored in the file, and `read` is the result of `self.read` for it.
        Return None if there is no extra data.
        """
        chat = read.record.chosen if isinstance(read.record, Pair) else read.record
        return self._chat_fields(row, read, layouts, chat) if isinstance(chat, Chat) else None

    def _chat_fields(
        self, row: Row, read: ReadRow, layouts: Layouts, chat: Chat
    ) -> dict[str, object] | None:
        return None

    def render(
        self, chats: list[Chat], renderer: "Renderer", where: str, shorten: Shorten = None
    ) -> RenderedChats:
        """Render a row's one chat, or its chosen and its rejected chat. `where` is its place."""
        sequences: list[MarkedText] = []
        remarks: set[str] = set()
        for chat in chats:
            marked = renderer.mark(chat, where, shorten)
            sequences += marked.sequences
            remarks |= marked.remarks
        return RenderedChats(sequences, remarks)

    def join(self, sides: list[Example], shared_prompt: list[int] | None) -> Example | None:
        """Return a pair's tokenized sides as the one stored example, or None if they are equal."""
        return pairs.join_sides(sides, shared_prompt)

    def question(
        self, example: Example, tokenizer: "PreTrainedTokenizerBase"
    ) -> HeldOutQuestion | None:
        """Split a stored example into a prompt and its last reply, for sample generations.

        A subclass may return None if the reply is not one that the model should imitate.
        """
        learned = np.flatnonzero(example.labels != IGNORE)
        begins_reply = np.diff(learned, prepend=-2) > 1
        start = learned[begins_reply][-1]
        if start == 0:  # Plain text has no prompt, so its first tokens serve as one.
            start = min(_TEXT_PROMPT_TOKENS, len(learned) // 2)
        reply = example.input_ids[start : learned[-1] + 1]
        return HeldOutQuestion(_prompt_before(example, start), reply.tolist(), example.row_fields())


class ReplyRows(RowKind):
    """For supervised tuning: the assistant's turns of a chat are learned, or all of a text."""

    _layout_options: ClassVar[dict[str, bool]] = {"text_alone": True}

    def _chat_fields(
        self, row: Row, read: ReadRow, layouts: Layouts, chat: Chat
    ) -> dict[str, object] | None:
        """Keep the calls that a leaderboard's row allows, as its tokens hold only one of them."""
        if not read.is_from_leaderboard:
            return None
        reference = leaderboard.chat_of(read.row, as_reference=True)
        return {"tools": chat.tools, "reference_calls": reference.messages[-1].get("tool_calls")}


class TextRows(RowKind):
    """For pretraining: documents, which the encoder packs into blocks."""

    _layout_options: ClassVar[dict[str, bool]] = {"prefer_text": True}

    def reason_to_drop(self, read: ReadRow) -> str | None:
        """Never drop a document, since its `label` is a class and not a quality rating."""
        return None if isinstance(read.record, Text) else super().reason_to_drop(read)


class _TwoChatRows(RowKind):
    """What the two kinds share whose rows hold a chosen and a rejected chat."""

    needed_columns = "`chosen` and `rejected`"
    is_pair = True

    def reason_to_drop(self, read: ReadRow) -> str | None:
        """Drop a truncated reply. Ignore any `label`, since a pair states its own preference."""
        return _cut_reply(read)


class PairRows(_TwoChatRows):
    """For DPO: a chosen and a rejected reply to one prompt, with both replies labelled."""

    description: ClassVar[dict[str, object]] = {"pairs": True}

    def render(
        self, chats: list[Chat], renderer: "Renderer", where: str, shorten: Shorten = None
    ) -> RenderedChats:
        """Render both chats, and their shared turns if they diverge before their last turn."""
        rendered = super().render(chats, renderer, where, shorten)
        chosen, rejected = chats
        prompt = pairs.shared_prompt_if_diverging(chosen, rejected, where)
        if prompt is not None:
            rendered.shared_prompt = renderer.prompt(prompt, where).input_ids.tolist()
        return rendered

    def question(self, example: Example, tokenizer: "PreTrainedTokenizerBase") -> HeldOutQuestion:
        """Return the pair's prompt and its chosen reply."""
        prompt, chosen, _ = pairs.split_pair(example)
        return HeldOutQuestion(_prompt_before(example, len(prompt)), chosen.tolist())


class RankedRows(_TwoChatRows):
    """For a reward model: two whole chats, each labelled at the token where its score is read."""

    description: ClassVar[dict[str, object]] = {"rows": "ranked"}

    def _chat_fields(
        self, row: Row, read: ReadRow, layouts: Layouts, chat: Chat
    ) -> dict[str, object] | None:
        margin = method_rows.read_margin(layouts.extra(read, "margin"), row.where)
        return {"margin": margin} if margin else None

    def render(
        self, chats: list[Chat], renderer: "Renderer", where: str, shorten: Shorten = None
    ) -> RenderedChats:
        """Tokenize both chats as a reward model reads them."""
        return RenderedChats([renderer.scored(chat, where) for chat in chats])

    def join(self, sides: list[Example], shared_prompt: list[int] | None) -> Example | None:
        """Return the two sides end to end with their own labels, or None if they are equal."""
        joined = super().join(sides, shared_prompt)
        if joined is None:
            return None
        return joined._replace(labels=np.concatenate([side.labels for side in sides]))


class LabelledRows(RowKind):
    """For KTO: a chat whose last reply is labelled good or bad. Only that reply is learned."""

    needed_columns = "a `prompt`, a `completion` and a `label`"
    description: ClassVar[dict[str, object]] = {"rows": "labelled"}

    def reason_to_drop(self, read: ReadRow) -> str | None:
        """Drop a reply that was cut off. A reply that is labelled bad is learned from too."""
        return _cut_reply(read)

    def learned_part(self, record: Record) -> Record:
        """Return a chat in which only the last reply counts."""
        return _last_reply_alone(record) if isinstance(record, Chat) else record

    def _chat_fields(
        self, row: Row, read: ReadRow, layouts: Layouts, chat: Chat
    ) -> dict[str, object]:
        return {"is_good": method_rows.read_label(layouts.extra(read, "label"), row.where)}

    def render(
        self, chats: list[Chat], renderer: "Renderer", where: str, shorten: Shorten = None
    ) -> RenderedChats:
        """Render the chat with only its last reply marked."""
        return super().render([_last_reply_alone(chats[0])], renderer, where, shorten)

    def question(
        self, example: Example, tokenizer: "PreTrainedTokenizerBase"
    ) -> HeldOutQuestion | None:
        """Return the prompt and the reply, or None if the reply is labelled bad."""
        is_good = example.row_fields().get("is_good", True)
        return super().question(example, tokenizer) if is_good else None


class PromptRows(RowKind):
    """A prompt that the model answers itself, as in GRPO. The row's columns go to any rewards."""

    needed_columns = "a `prompt`"
    needs_labels = False
    description: ClassVar[dict[str, object]] = {"rows": "prompts"}
    # As in TRL, `prompt` wins over `messages`.
    _layout_options: ClassVar[dict[str, bool]] = {"for_prompts": True, "prefer_prompt": True}

    def reason_to_drop(self, read: ReadRow) -> None:
        """Never drop a row for what it says of its reply, which is not learned."""
        return None

    def learned_part(self, record: Record) -> Record:
        """Return a chat in which only the last reply counts."""
        return _last_reply_alone(record) if isinstance(record, Chat) else record

    def _chat_fields(
        self, row: Row, read: ReadRow, layouts: Layouts, chat: Chat
    ) -> dict[str, object]:
        return method_rows.fields_for_rewards(row, read, layouts, chat)

    def render(
        self, chats: list[Chat], renderer: "Renderer", where: str, shorten: Shorten = None
    ) -> RenderedChats:
        """Tokenize the chat up to where its last reply, or the next one, begins."""
        return RenderedChats([renderer.prompt(method_rows.without_reply(chats[0]), where)])

    def question(self, example: Example, tokenizer: "PreTrainedTokenizerBase") -> HeldOutQuestion:
        """Return the prompt, and the tokens of the reference answer, which may be empty."""
        fields = example.row_fields()
        reply = tokenizer.encode(fields["reference"] or "", add_special_tokens=False)
        return HeldOutQuestion(example, reply, fields)


_KINDS: dict[str | None, RowKind] = {
    None: RowKind(),
    "replies": ReplyRows(),
    "text": TextRows(),
    "pairs": PairRows(),
    "ranked": RankedRows(),
    "labelled": LabelledRows(),
    "prompts": PromptRows(),
}


def row_kind(name: str | None) -> RowKind:
    """Return the kind that `TaskSpec.rows` names. A task that does not train names None."""
    return _KINDS[name]


def _cut_reply(read: ReadRow) -> str | None:
    """Return the reason "cut" if the row says that its reply ran out of tokens."""
    return "cut" if isinstance(read.record, Chat | Pair) and read.is_truncated else None


def _last_reply_alone(chat: Chat) -> Chat:
    *earlier, last = chat.messages
    unlearned = [turn | {"weight": 0} for turn in earlier]
    return Chat([*unlearned, last], chat.tools)


def _prompt_before(example: Example, end: int) -> Example:
    media = tuple(item for item in example.media if item.start < end)
    return Example.of_prompt(example.input_ids[:end])._replace(media=media)
