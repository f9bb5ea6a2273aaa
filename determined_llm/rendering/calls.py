"""Reads the tool calls in a generated reply, as the inverse of what the chat template writes."""

import re
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from determined_llm.rendering.call_patterns import response_template
from determined_llm.rendering.call_syntax import TAG, CallSyntax, find_syntax, sample_turn
from determined_llm.rendering.call_values import value_in
from determined_llm.rendering.conversations import ConversationWriter
from determined_llm.rendering.messages import Message, ToolCall, checked_call
from determined_llm.rendering.records import Chat
from determined_llm.rendering.replies import ReplyFormat
from determined_llm.rendering.special_tokens import any_of
from determined_llm.rendering.templates import CALLED, QUESTION, TOOLS
from determined_llm.rendering.tool_schemas import parameters_by_tool, types_of
from determined_llm.utils.errors import UserError

_PARSER_ERRORS = (ValueError, LookupError, TypeError, RecursionError)
_SAMPLE_ARGUMENTS = {"a": "Some text.", "b": [1.5, "c"], "d": True}


class CallsAndText(NamedTuple):
    """The tool calls in a reply, and the text beside them."""

    text: str
    calls: list[ToolCall]
    """The list is empty if a call cannot be read. `text` then keeps the markup of all calls."""


class CallReader:
    """Reads calls in the syntax of one chat template, which it finds by rendering samples."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        reply_format: ReplyFormat,
        writer: ConversationWriter,
    ) -> None:
        self._tokenizer = tokenizer
        self._format = reply_format
        self._writer = writer
        added_tokens = tokenizer.added_tokens_decoder.values()
        self._special = any_of([token.content for token in added_tokens if token.special])
        own_template = getattr(tokenizer, "response_template", None) or {}
        self._has_own_template = "tool_calls" in own_template.get("fields", ())
        self.syntax = find_syntax(self.write_answer)
        """How the template writes calls, or None if it does so in a way that cannot be read."""
        self.markers: list[str] = []
        """The texts that occur only in calls. There are none if a call is bare JSON."""
        if self.syntax:
            self._template = load_response_template(
                response_template(self.syntax, reply_format.header_end)
            )
            self.markers = self._find_markers(self.syntax)
            if not self._reads_sample():
                self.syntax = None

    @property
    def can_read(self) -> bool:
        """Whether calls can be read, by the template's syntax or the tokenizer's own rules."""
        return self.syntax is not None or self._has_own_template

    def read(
        self, prompt: np.ndarray, reply: list[int], tools: list[Any], finished: bool
    ) -> CallsAndText | None:
        """Return the calls in a reply, or None if it does not even begin one.

        The arguments are as for `ReplyFormat.read`. `tools` gives the types of arguments, for
        templates that write a string and a number alike.
        """
        answer = self._format.raw_answer(prompt, reply, finished)
        found = self._read_answer(answer, tools) if self.syntax else None
        if found is None and self._has_own_template:
            # A model's makers may know of ways to write a call that its chat template never uses.
            return self._read_with_own_template(prompt, reply, tools, answer)
        return found

    def _read_answer(self, answer: str, tools: list[Any]) -> CallsAndText | None:
        if not self._begins_call(answer):
            return None
        try:
            # The parser misses an empty closing pattern at the very end of a text.
            parsed = parse_response(answer + "\n", self._template, prefix="")
            schemas = parameters_by_tool(tools)
            calls = [self._call_in(each, schemas) for each in parsed["tool_calls"]]
        except _PARSER_ERRORS:
            return CallsAndText(answer.strip(), [])
        texts = parsed.get("texts", [])
        if any(self._begins_call(text) for text in texts):
            return CallsAndText(answer.strip(), [])
        return CallsAndText(self._text_in(texts), calls)

    def _begins_call(self, text: str) -> bool:
        assert self.syntax is not None
        envelope = self.syntax.envelope
        if self.markers or envelope is None:
            return any(marker in text for marker in self.markers)
        # Without any markup, only its keys tell a call from an answer in JSON.
        keys = (envelope.name_key, envelope.arguments_key)
        is_object = self._special.sub("", text).lstrip(" \n;,").startswith("{")
        return is_object and all(re.search(rf'"{re.escape(key)}"\s*:', text) for key in keys)

    def _call_in(self, parsed: dict[str, Any], schemas: dict[str, dict[str, Any]]) -> ToolCall:
        """Return the call in one entry of the parser's `tool_calls`."""
        assert self.syntax is not None
        envelope = self.syntax.envelope
        pairs = self.syntax.pairs
        body = parsed["arguments"]
        if envelope:
            return checked_call(body[envelope.name_key], body[envelope.arguments_key])
        if pairs is None:
            return checked_call(parsed["name"], body)
        schema = schemas.get(parsed["name"], {})
        properties = schema.get("properties")
        arguments = {}
        for key, text in body.items():
            described = properties.get(key.strip()) if isinstance(properties, dict) else None
            arguments[key.strip()] = value_in(text, pairs, types_of(described, schema))
        return checked_call(parsed["name"], arguments)

    def _text_in(self, texts: list[str]) -> str:
        """Return what the model said, given all that stands outside its calls."""
        header_end = self._format.header_end
        if header_end:
            messages = [message for text in texts for message in text.split(header_end)[1:]]
            texts = [self._special.split(message)[0] for message in messages]
        said = [self._special.sub("", text).strip() for text in texts]
        return "\n".join(text for text in said if text)

    def _read_with_own_template(
        self, prompt: np.ndarray, reply: list[int], tools: list[Any], answer: str
    ) -> CallsAndText | None:
        try:
            parsed: Any = self._tokenizer.parse_response(reply, prefix=prompt.tolist(), tools=tools)
            functions = [call["function"] for call in parsed.get("tool_calls") or ()]
            calls = [checked_call(each["name"], each["arguments"]) for each in functions]
        except _PARSER_ERRORS:
            return None if self.syntax else CallsAndText(answer.strip(), [])
        return CallsAndText(parsed.get("content") or "", calls) if calls else None

    def write_answer(self, turn: Message) -> str:
        """Return what training would teach for a reply, without its reasoning and stop token."""
        try:
            marked = self._writer.mark(Chat([QUESTION, turn], TOOLS), "", None)
            text, spans, _ = marked.sequences[-1]
        except UserError:
            return ""
        start, end = spans[-1]
        reply = text[start:end].removesuffix(self._format.call_ending.token)
        return self._format.after_reasoning(text[:start], reply, finished=True)

    def _find_markers(self, syntax: CallSyntax) -> list[str]:
        pieces = f"{syntax.first}{CALLED}{syntax.end}".split(CALLED)
        tags = [tag for piece in pieces for tag in TAG.findall(piece)]
        markers = [tag for tag in tags if tag not in self._format.markup_without_calls]
        # gpt-oss has no tag for calls, and names the tool after `to=functions.`.
        before_name = TAG.split(pieces[0])[-1].strip()
        return list(dict.fromkeys(markers)) or ([before_name] if before_name else [])

    def _reads_sample(self) -> bool:
        """Return whether a sample call, with values of several types, is read as it was written."""
        found = self._read_answer(self.write_answer(sample_turn(_SAMPLE_ARGUMENTS)), [])
        return found == CallsAndText("", [checked_call(CALLED, _SAMPLE_ARGUMENTS)])
