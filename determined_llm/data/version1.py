"""The first release's labelling, faults included, for the runs that it paused.

A checkpoint holds only a fingerprint of its tokens and labels, and a run must end on the examples
that it began with. New runs never come here. Do not correct anything in this file.
"""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import tokenizers
from transformers import PreTrainedTokenizerBase

from determined_llm.data.chat import ChatFormat, Rendering, Sequence, Span, naming_row
from determined_llm.data.encoding import Encoder, EncodingConfig, overlaps
from determined_llm.data.layouts import LOSS_MASKS, Chat, Layouts, Pair, Record
from determined_llm.data.messages import Message
from determined_llm.data.rows import Row, normal_name
from determined_llm.data.templates import (
    CALLED,
    OFFERED,
    QUESTION,
    REPLY,
    SAID,
    TOOLS,
    TOOLS_AS_TEXT,
    calling_turn,
)

_UNREAD_IN_TURNS = ("train", "reasoning")


@dataclasses.dataclass(frozen=True)
class Version1Config(EncodingConfig):
    version: ClassVar[int] = 1

    @classmethod
    def like(cls, recipe: EncodingConfig) -> "Version1Config":
        chat = _ChatFormat(recipe.tokenizer, recipe.chat.template) if recipe.chat else None
        return cls(recipe.tokenizer, chat, recipe.max_length, recipe.overlong, recipe.rows)

    def build_encoder(self, columns: Mapping[Any, str] | None) -> Encoder:
        return _Encoder(self, Layouts(columns, prefer_text=self.chat is None))


class _ChatFormat(ChatFormat):
    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: str) -> None:
        super().__init__(tokenizer, template)
        self._closing = self._template.render(template, [QUESTION, REPLY]).partition(SAID)[2]
        added = [t for t in tokenizer.get_added_vocab() if t.strip() and t in self._closing]
        self._end = min(added, key=lambda t: (self._closing.index(t), -len(t)), default=None)
        if self._end:
            self._closing = "".join(self._closing.partition(self._end)[:2])
        self.stop_tokens = [self._end or tokenizer.eos_token]
        probe = self._template.try_render(template, [QUESTION, calling_turn(1)], TOOLS)
        has_tools = CALLED in probe and OFFERED in probe
        self.template_for_tools = template if has_tools else TOOLS_AS_TEXT + template

    def template_changes(self, with_tools: bool) -> list[str]:
        return []

    def render(self, chat: Chat, where: str, shorten: Callable[[str], str]) -> Rendering:
        with naming_row(where):
            text = self._render(chat, chat.messages)
            spans = [
                self._find_span(chat, index, text)
                for index, turn in enumerate(chat.messages)
                if index > 0 and turn["role"] == "assistant" and turn.get("weight") != 0
                if turn["content"].strip() or turn.get("tool_calls")
            ]
        if spans and self._end is None:
            start, end = spans[-1]
            text = text[:end] + self._tokenizer.eos_token
            spans[-1] = (start, len(text))
        return Rendering([Sequence(text, spans)], set())

    def _find_span(self, chat: Chat, index: int, text: str) -> Span:
        turns = chat.messages
        prompt = self._render(chat, turns[:index], to_reply=True)
        through = self._render(chat, turns[: index + 1])
        if self._end:
            found = through.rfind(self._end, len(prompt))
            through = through[: found + len(self._end)] if found >= 0 else through.rstrip()
        if through.startswith(prompt) and text.startswith(through):
            return len(prompt), len(through)
        marked = self._render(chat, [*turns[:index], REPLY, *turns[index + 1 :]])
        before, _, after = marked.partition(SAID)
        start = len(prompt) if text.startswith(prompt) else _shared_length(before, text)
        after = after.removeprefix(self._closing)
        return start, len(text) - _shared_length(after[::-1], text[::-1])


class _Encoder(Encoder):
    def __init__(self, recipe: EncodingConfig, layouts: Layouts) -> None:
        super().__init__(recipe, layouts)
        self._backend.post_processor = recipe.tokenizer.backend_tokenizer.post_processor

    def _read(self, row: Row) -> Record | None:
        fields = {k: v for k, v in row.fields.items() if normal_name(k) not in LOSS_MASKS}
        record = self.layouts.record(row._replace(fields=fields), self._recipe.pairs)
        if record is None:
            self._note("empty", row.where)
        for side in (record.chosen, record.rejected) if isinstance(record, Pair) else (record,):
            if isinstance(side, Chat):
                side.messages = list(map(_as_read_then, side.messages))
        return record

    def _spells_end(self, text: str) -> bool:
        return False

    def _label_spans(
        self, text: str, spans: list[Span], encoding: tokenizers.Encoding
    ) -> tuple[np.ndarray, np.ndarray]:
        offsets = np.array(encoding.offsets).reshape(-1, 2)
        return np.array(encoding.ids, np.int32), overlaps(offsets, spans)


def _as_read_then(turn: Message) -> Message:
    return {key: value for key, value in turn.items() if key not in _UNREAD_IN_TURNS}


def _shared_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 - text, not paths
