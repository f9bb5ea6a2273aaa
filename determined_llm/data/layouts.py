"""Recognises which column plays which role, and turns a row into text, a chat or tokens."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Collection, Mapping
from typing import Any

from determined_llm.data import messages as chat
from determined_llm.data.messages import Message, as_text, decoded
from determined_llm.data.prompts import PromptTemplate
from determined_llm.data.rows import Row, normal_name
from determined_llm.utils.errors import UserError, near_match

IGNORE = -100
LOSS_MASKS = (
    "completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask", "loss_mask",
    "label_mask",
)  # fmt: skip
_NAMES = {
    "input_ids": ("input_ids",),
    "labels": ("labels",),
    "attention_mask": ("attention_mask",),
    **{name: (name,) for name in LOSS_MASKS},
    "messages": ("messages", "conversations", "conversation"),
    "tools": ("tools", "functions"),
    "prompt": ("prompt", "instruction", "question"),
    "context": ("context", "input"),
    "completion": ("completion", "response", "output", "answer"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "text": ("text",),
}
_BESIDE_NO_TEMPLATE = ("input_ids", "messages", "context", "text", "history", "tools")
_AROUND_PROMPT = ("context", "system", "history", "tools")
# Each layout's required and optional roles. The first that fits wins.
_LAYOUTS = {
    "tokenized": (("input_ids",), ("labels", "attention_mask", *LOSS_MASKS)),
    "preference": (("chosen", "rejected"), ("prompt", "messages", *_AROUND_PROMPT)),
    "messages": (("messages",), ("system", "tools", "completion")),
    "prompt and completion": (("prompt", "completion"), _AROUND_PROMPT),
    "input and output": (("context", "completion"), ("system",)),
    "text": (("text",), ()),
}
# The role that each layout learns from, and how to say so.
_LEARNED = {
    "tokenized": ("input_ids", "the labelled tokens of {} are learned"),
    "preference": ("chosen", "the reply in {} is the one to learn"),
    "messages": ("messages", "the assistant's turns in {} are learned"),
    "prompt and completion": ("completion", "{} is learned"),
    "input and output": ("completion", "{} is learned"),
    "text": ("text", "all of {} is learned"),
}
# For inference, a reply is optional.
_PROMPT_LAYOUTS = _LAYOUTS | {
    "prompt and completion": (("prompt",), ("completion", *_AROUND_PROMPT)),
    "input and output": (("context",), ("completion", "system")),
}
# Columns that describe a text, and are not what a model should answer to it.
ID_COLUMN = r"(?!.*(label|class|categor|target|intent|topic|answer))(.*_)?(id|idx|index|uuid|key)"
_METADATA = re.compile(rf"{ID_COLUMN}|(.*_)?url|source|meta(data)?|timestamp|unnamed:_\d+|")
# A column that is first filled later than this holds no answers, and `check` would not see it.
_ROWS_THAT_SHOW_A_TABLE = 100
_HH_TURN = re.compile(r"\n\n(Human|Assistant):")


@dataclasses.dataclass
class Text:
    text: str


@dataclasses.dataclass
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None


@dataclasses.dataclass
class Tokens:
    input_ids: list[int]
    labels: list[int]


@dataclasses.dataclass
class Pair:
    chosen: Chat
    rejected: Chat | None


Record = Text | Chat | Tokens | Pair


class Layouts:
    """Reads the rows of one source, and counts the layouts and the unused columns it met.

    With `text_alone`, a `text` row is refused if it has other columns that may hold an answer.
    """

    def __init__(
        self,
        columns: Mapping[Any, str] | None,
        prefer_text: bool,
        for_prompts: bool = False,
        text_alone: bool = False,
        template: PromptTemplate | None = None,
    ) -> None:
        self._template = template
        self._layouts = _PROMPT_LAYOUTS if for_prompts else _LAYOUTS
        self._text_alone = text_alone
        self._columns = dict(columns or {})
        self._extras = {role: self._columns.pop(role, role) for role in ("label", "margin")}
        self._order = sorted(_LAYOUTS, key=lambda name: not (prefer_text and name == "text"))
        self._matches: dict[tuple[str, ...], tuple[str, dict[str, list[str]]] | None] = {}
        self.counts: collections.Counter[str] = collections.Counter()
        self.unused_columns: set[str] = set()
        self._learned_columns: dict[str, set[str]] = collections.defaultdict(set)

    @classmethod
    def for_training(
        cls, columns: Mapping[Any, str] | None, rows: str | None, prompt_template: str | None = None
    ) -> "Layouts":
        """`rows` is what they become, as in the table of tasks."""
        template = (
            None
            if prompt_template is None
            else PromptTemplate(prompt_template, "data.prompt_template")
        )
        return cls(columns, rows == "text", rows == "prompts", rows == "replies", template)

    def is_header(self, names: Collection[str]) -> bool:
        return self._match(tuple(names)) is not None

    def _match(self, names: tuple[str, ...]) -> tuple[str, dict[str, list[str]]] | None:
        if names not in self._matches:
            if len(self._matches) > 1000:
                self._matches.clear()
            self._matches[names] = self._find_layout(names)
        return self._matches[names]

    def _find_layout(self, names: tuple[str, ...]) -> tuple[str, dict[str, list[str]]] | None:
        taken = {normal_name(column) for column in self._columns.values()}
        found: dict[str, list[str]] = {}
        if self._template:  # It is given all the columns that it names.
            taken |= self._template.columns
            found = {role: [] for role in _BESIDE_NO_TEMPLATE}
            found["prompt"] = [
                name for name in names if normal_name(name) in self._template.columns
            ]
            if not self._template.columns <= set(map(normal_name, names)):
                return None
        for role, usual in _NAMES.items():
            if role in found:
                continue
            if self._columns.get(role) in names:
                found[role] = [self._columns[role]]
                continue
            accepted = (
                {normal_name(self._columns[role])} if role in self._columns else set(usual) - taken
            )
            found[role] = [name for name in names if normal_name(name) in accepted]
        for layout in self._order:
            required, optional = self._layouts[layout]
            uses_mapped = self._columns.keys() <= {*required, *optional}
            if uses_mapped and all(found[role] for role in (*required, *self._columns)):
                return layout, {role: found[role] for role in required + optional if found[role]}
        return None

    def record(self, row: Row, as_pair: bool = False) -> Record | None:
        """None for a row that holds nothing."""
        if row.problem:
            raise UserError(row.problem)
        filled = tuple(name for name, value in row.fields.items() if value is not None)
        # Arrow gives each row the columns of all rows, so the empty ones count last.
        match = self._match(filled) or self._match(tuple(row.fields))
        if not filled:
            return None
        if match is None:
            raise self._unrecognised(row)
        layout, columns = match
        self.counts[layout] += 1
        self._learned_columns[layout].update(columns.get(_LEARNED[layout][0], ()))
        self.unused_columns.update(set(filled).difference(*columns.values()))
        cells = {role: self._cell(row, role, names) for role, names in columns.items()}
        record = _build(layout, cells)
        is_early = self.counts.total() <= _ROWS_THAT_SHOW_A_TABLE
        if isinstance(record, Text) and self._text_alone and is_early and not as_pair:
            self._check_text_is_alone(row)
        if not as_pair:
            return record
        if layout != "preference":
            raise UserError(
                f"{row.where}: this task needs a `chosen` and a `rejected` reply, and this row "
                f"is read as {layout}. Map your columns in `data.columns`, or use `task: sft`."
            )
        rejected = _build(layout, cells | {"chosen": cells["rejected"]})
        if not isinstance(record, Chat):
            return None
        return Pair(record, rejected if isinstance(rejected, Chat) else None)

    def _cell(self, row: Row, role: str, names: list[str]) -> "_Cell":
        if role != "prompt" or not self._template:
            return _only_cell(row, role, names)
        is_empty = all(row.fields[name] in (None, "") for name in names)
        return _Cell(None if is_empty else _Filled(self._template.fill(row)), row.where)

    def is_bad_example(self, row: Row) -> bool:
        """Whether it has `label: false`, by which KTO's data marks a reply to avoid."""
        names = [name for name in self._unused(row) if normal_name(name) == "label"]
        return any(str(row.fields[name]).strip().lower() == "false" for name in names)

    def extra(self, row: Row, role: str) -> object:
        """The value of a role that no layout has, or None."""
        names = [n for n in row.fields if normal_name(n) == normal_name(self._extras[role])]
        if not names and self._extras[role] != role:
            raise UserError(f"{row.where}: no column `{self._extras[role]}` for `columns.{role}`.")
        self.unused_columns.difference_update(names)
        return _only_cell(row, role, names).value if names else None

    def prompt_columns(self, row: Row) -> list[str]:
        roles = self._roles(row)
        return [*roles.get("prompt", ()), *roles.get("messages", ())]

    def _check_text_is_alone(self, row: Row) -> None:
        others = [name for name in self._unused(row) if not _METADATA.fullmatch(normal_name(name))]
        if not others or "text" in self._columns:
            return
        text = next(name for name in row.fields if normal_name(name) == "text")
        raise UserError(
            f"{row.where}: `sft` would learn to write the column `{text}`, and would not use "
            f"{', '.join(f'`{name:.40}`' for name in others)}. To learn an answer to it, write "
            f"`columns: {{prompt: {text}, completion: {others[-1]:.40}}}` under `data`, or give "
            f"`init` `--column prompt={text} --column completion={others[-1]:.40}`. To learn the "
            f"text itself, write `columns: {{text: {text}}}`."
        )

    def _roles(self, row: Row) -> dict[str, list[str]]:
        filled = tuple(name for name, value in row.fields.items() if value is not None)
        match = self._match(filled) or self._match(tuple(row.fields))
        return match[1] if match else {}

    def _unused(self, row: Row) -> list[str]:
        used = {name for names in self._roles(row).values() for name in names}
        return [
            name for name, value in row.fields.items() if value is not None and name not in used
        ]

    def describe(self) -> list[str]:
        """Say what is learned from the rows that were read so far."""
        if self._layouts is _PROMPT_LAYOUTS:
            return ["rows are read as prompts, and the rewards get their other columns"]
        lines = []
        for layout, columns in self._learned_columns.items():
            named = " and ".join(f"`{name}`" for name in sorted(columns))
            lines.append(f"rows are read as {layout}, and {_LEARNED[layout][1].format(named)}")
        if self.unused_columns:
            lines.append(f"columns not used: {', '.join(sorted(self.unused_columns))}")
        return lines

    def completion(self, row: Row) -> str | None:
        """The reply of a row whose prompt comes from a template."""
        accepted = (
            [self._columns["completion"]] if "completion" in self._columns else _NAMES["completion"]
        )
        names = [name for name in row.fields if normal_name(name) in map(normal_name, accepted)]
        return _only_cell(row, "completion", names).text if names else None

    def _unrecognised(self, row: Row) -> UserError:
        found = f"{row.where}: found the columns {', '.join(f'`{n:.40}`' for n in row.fields)}"
        present = set(map(normal_name, row.fields))
        if self._template:
            self._template.fill(row)  # It names a column that is missing.
        for role, column in self._columns.items():
            if normal_name(column) not in present:
                return UserError(
                    f"{found}, but not `{column}`, which `columns.{role}` names."
                    + (near_match(column, row.fields) or " Correct `columns`.")
                )
        return UserError(
            f"{found}, which make no known layout. Add the missing column, or map yours to roles "
            "such as prompt, completion, messages or text: write `columns: {prompt: COLUMN, "
            "completion: COLUMN}` under the job's `data` or `input`, or give `init`, `infer` or "
            "`evaluate` a `--column ROLE=COLUMN` for each."
        )


class _Filled(str):
    """A template's result is one user turn, whatever it looks like."""


@dataclasses.dataclass
class _Cell:
    value: Any
    where: str

    @property
    def text(self) -> str:
        return as_text(self.value, self.where)

    @property
    def is_empty(self) -> bool:
        return self.value is None or self.value == "" or self.value == []


_ABSENT = _Cell(None, "")


def _only_cell(row: Row, role: str, names: list[str]) -> _Cell:
    cells = [_Cell(row.fields[name], f"{row.where}, field `{name}`") for name in names]
    filled = [cell for cell in cells if not cell.is_empty] or cells[:1]
    if any(cell.value != filled[0].value for cell in filled[1:]):
        raise UserError(
            f"{row.where}: the fields {' and '.join(f'`{name}`' for name in names)} could each "
            f"be the {role}. Choose with `data.columns: {{{role}: {names[0]}}}`."
        )
    return filled[0]


def _build(layout: str, given: dict[str, _Cell]) -> Record | None:
    cells = collections.defaultdict(lambda: _ABSENT, given)
    if layout == "text":
        text = cells["text"].text
        return Text(text) if text.strip() else None
    if layout == "tokenized":
        masks = [cells[name] for name in LOSS_MASKS if not cells[name].is_empty]
        return _tokens(cells["input_ids"], cells["labels"], cells["attention_mask"], masks)
    turns = _prompt_turns(cells)
    # Supervised training learns from the preferred reply of a pair.
    reply = cells["chosen"] if layout == "preference" else cells["completion"]
    if layout == "preference":
        turns = _with_preferred(turns, reply)
    elif layout != "messages" or (turns and turns[-1]["role"] != "assistant"):
        turns = _with_reply(turns, reply)
    if not any(turn["content"].strip() or turn.get("tool_calls") for turn in turns):
        return None
    if not cells["system"].is_empty:
        system = {"role": "system", "content": cells["system"].text}
        if turns[0]["role"] == "system" and turns[0] != system:
            raise UserError(f"{cells['system'].where}: the chat has another system turn. Keep one.")
        turns = turns if turns[0] == system else [system, *turns]
    return Chat(turns, chat.tools(cells["tools"].value, cells["tools"].where))


def _prompt_turns(cells: Mapping[str, _Cell]) -> list[Message]:
    if not cells["messages"].is_empty:
        return chat.conversation(cells["messages"].value, cells["messages"].where)
    prompt, history = cells["prompt"], cells["history"]
    is_filled = isinstance(prompt.value, _Filled)
    if chat.is_conversation(prompt.value) and not is_filled:
        return chat.conversation(prompt.value, prompt.where)
    if _HH_TURN.match(prompt.text) and not is_filled:
        return _transcript(prompt.text)
    turns: list[Message] = []
    for pair in [] if history.is_empty else decoded(history.value, list, history.where):
        if not isinstance(pair, list) or len(pair) != 2:
            raise UserError(f"{history.where}: expected [prompt, reply] pairs, got {pair!r:.60}.")
        turns += [
            {"role": role, "content": as_text(text, history.where)}
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    parts = [text for text in (prompt.text, cells["context"].text) if text.strip()]
    return [*turns, {"role": "user", "content": "\n\n".join(parts)}] if parts else turns


def _with_reply(turns: list[Message], reply: _Cell) -> list[Message]:
    if chat.is_conversation(reply.value):
        # Only the completion is learned, even where the prompt holds earlier replies.
        context = [{**turn, "weight": 0} for turn in turns]
        return context + chat.conversation(reply.value, reply.where)
    return [*turns, {"role": "assistant", "content": reply.text}]


def _with_preferred(turns: list[Message], chosen: _Cell) -> list[Message]:
    if chat.is_conversation(chosen.value) or isinstance(chosen.value, dict):
        value = chosen.value if isinstance(chosen.value, list) else [chosen.value]
        reply = chat.conversation(value, chosen.where)
    elif _HH_TURN.match(chosen.text):
        reply = _transcript(chosen.text) or [{"role": "assistant", "content": ""}]
    else:
        reply = [{"role": "assistant", "content": chosen.text.strip()}]
    repeats_prompt = reply[0]["role"] != "assistant"
    *context, last = reply if repeats_prompt else turns + reply
    return [*({**turn, "weight": 0} for turn in context), last]


def _transcript(text: str) -> list[Message]:
    """Anthropic's "Human: ... Assistant: ..." form."""
    pieces = _HH_TURN.split(text)[1:]
    return [
        {"role": "user" if speaker == "Human" else "assistant", "content": said.strip()}
        for speaker, said in zip(pieces[::2], pieces[1::2], strict=True)
        if said.strip()
    ]


def _tokens(ids: _Cell, labels: _Cell, attention: _Cell, loss_masks: list[_Cell]) -> Tokens | None:
    if ids.is_empty:
        return None
    length = len(decoded(ids.value, list, ids.where))

    def numbers(cell: _Cell) -> list[int]:
        values = decoded(cell.value, list, cell.where)
        if len(values) != length or not all(type(value) is int for value in values):
            raise UserError(f"{cell.where}: expected {length} whole numbers, one for each token.")
        return values

    tokens, targets = numbers(ids), numbers(ids if labels.is_empty else labels)
    for cell in loss_masks:
        mask = decoded(cell.value, list, cell.where)
        if len(mask) != length or not all(value in (0, 1) for value in mask):
            raise UserError(f"{cell.where}: expected {length} zeros and ones, one for each token.")
        targets = [target if on else IGNORE for target, on in zip(targets, mask, strict=True)]
    real = [True] * length if attention.is_empty else numbers(attention)
    return Tokens(list(itertools.compress(tokens, real)), list(itertools.compress(targets, real)))
