"""Adapts requests to llama.cpp's `llama-server`, so that it samples as the local engine does."""

import functools
import urllib.parse
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from determined_llm.inference.engines.programs.base import Program, UnansweredError, json_in
from determined_llm.inference.requests import Request
from determined_llm.rendering.messages import Message, split_reasoning, with_reasoning
from determined_llm.rendering.records import Chat
from determined_llm.rendering.templates import QUESTION, REPLY, SAID, TEMPLATE_ERRORS

WHOLE_CONTEXT = 2**20
"""The `repeat_last_n` with which a repetition penalty sees all tokens, and not the last 64."""

# These values switch off each sampler, whatever the server's flags or the model's file say.
_NEUTRAL = {
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "typical_p": 1.0,
    "top_n_sigma": -1.0,
    "repeat_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "dry_multiplier": 0.0,
    "xtc_probability": 0.0,
    "dynatemp_range": 0.0,
    "mirostat": 0,
}
# By default the temperature comes last, so that `top_p` and `min_p` would keep other tokens.
_SAMPLERS = (
    "penalties", "dry", "temperature", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc",
)  # fmt: skip
_THOUGHT = "detllmThought"


class LlamaCppProgram(Program):
    """llama.cpp's server."""

    # It refuses an `n` above its number of slots, and counts the tokens of only one sample.
    gives_one_sample = True
    omits_stop_logprobs = True

    def check(self, request: Request) -> None:
        """Raise `UnappliedError` for an argument that the chat template does not read."""
        self._check_template_arguments(request)

    def translate(self, request: Request, body: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """Add llama.cpp's own keys. Those of a batch request stay as they are."""
        added: dict[str, Any] = _NEUTRAL | {"samplers": _SAMPLERS}
        if request.settings.repetition_penalty != 1:
            added["repeat_last_n"] = WHOLE_CONTEXT
        body = added | body

        arguments = body.get("chat_template_kwargs") or {}
        if "enable_thinking" in arguments:  # `models/gguf_template.py` says why exports need this.
            forced = {"force_thinking": arguments["enable_thinking"]}
            body["chat_template_kwargs"] = forced | arguments

        match body.get("tool_choice"):
            case {"function": {"name": name}}:  # The server would take this for `auto`.
                offered = body.get("tools") or []
                body["tools"] = [tool for tool in offered if tool["function"]["name"] == name]
                body["tool_choice"] = "required"
                if not body["tools"]:
                    raise UnansweredError(f"`tool_choice` names {name}, which the row lacks.")

        if not isinstance(request.prompt, Chat):
            # Only the route for chats reads `response_format`.
            schema = schema_in(body.pop("response_format", None))
            if schema is not None:
                body["json_schema"] = schema
        elif not request.body:
            body["messages"] = [self._with_own_reasoning_key(turn) for turn in body["messages"]]
        return super().translate(request, body)

    def as_openai(self, request: Request, reply: dict[str, Any]) -> dict[str, Any]:
        """Return the reply. Raise `UnansweredError` if it lacks some of its log-probabilities."""
        if request.settings.logprobs and not request.body:
            listed = (reply["choices"][0].get("logprobs") or {}).get("content") or []
            if len(listed) < reply["usage"]["completion_tokens"]:
                raise UnansweredError(
                    "llama.cpp gives no log-probability for a token that is part of a character. "
                    "Remove `logprobs`, or use the local engine."
                )
        return reply

    def _prompt_of(self, chat: Chat, arguments: dict[str, Any]) -> object:
        """Return the text of the chat's prompt, or None if the server refuses the request."""
        _, body = self._translated_probe(chat, arguments)
        response = self._connection.fetch(f"{self._connection.root}/apply-template", body)
        return json_in(response).get("prompt")

    def _properties(self) -> dict[str, Any]:
        """Return what the server tells of its model, which is nothing if it lacks that route."""
        query = urllib.parse.urlencode({"model": self._connection.model})
        return json_in(self._connection.fetch(f"{self._connection.root}/props?{query}", None))

    def _probe_pictures(self, request: Request) -> str | None:
        """Ask the server first, since it refuses a picture with the status of a crash."""
        match self._properties():
            case {"modalities": {"vision": False}}:
                return "was started without a vision tower (`--mmproj`)"
        return super()._probe_pictures(request)

    def _with_own_reasoning_key(self, turn: Message) -> Message:
        """Move `<think>` text out of an earlier reply, where the local engine does so."""
        if turn["role"] != "assistant":
            return turn
        reasoning = turn.get("reasoning_content") or turn.get("reasoning")
        if reasoning:  # The server reads only the first of these keys.
            return turn | {"reasoning_content": reasoning}
        reasoning, answer = split_reasoning(turn["content"])
        if answer == turn["content"] or not self._needs_reasoning_field:
            return turn
        turn = turn | {"content": answer}
        return turn | {"reasoning_content": reasoning} if reasoning else turn

    @functools.cached_property
    def _needs_reasoning_field(self) -> bool:
        """Whether the server's template writes reasoning, but does not find it in a content."""
        template = self._properties().get("chat_template")
        if not template:
            raise UnansweredError(
                "the server does not show its chat template at /props, so it may misread the "
                "`<think>` text of an earlier reply. Move that text to `reasoning_content`."
            )

        def render(reply: Message) -> str:
            chats: Any = [[QUESTION, reply]]
            try:
                texts, _ = render_jinja_template(
                    chats, chat_template=template, bos_token="", eos_token=""
                )
            except TEMPLATE_ERRORS:
                return ""
            return str(texts[0])

        reasoned = render(with_reasoning(REPLY, _THOUGHT))
        inline = render(REPLY | {"content": f"<think>{_THOUGHT}</think>{SAID}"})
        reads_inline = reasoned.count("</think>") == inline.count("</think>") == 1
        return _THOUGHT in reasoned and not reads_inline


def schema_in(response_format: object) -> dict[str, Any] | None:
    """Return the JSON Schema that a body's `response_format` asks for, or None for free text."""
    match response_format:
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
        case None | {"type": "text"}:
            return None
    raise UnansweredError("`response_format` needs `json_schema.schema`, or `json_object`.")
