"""Asks Ollama through its own API, and returns its replies in OpenAI's form.

Ollama's OpenAI-compatible routes drop most sampling keys, truncate a long prompt, and put plain
text into the chat template. No key of a request changes that.
"""

import ast
import itertools
import json
import re
from typing import Any

import requests as http

from determined_llm.inference.engines import wire
from determined_llm.inference.engines.programs.base import (
    Connection,
    Program,
    UnansweredError,
    UnappliedError,
    json_in,
)
from determined_llm.inference.engines.programs.llama_cpp import WHOLE_CONTEXT, schema_in
from determined_llm.inference.requests import Request
from determined_llm.rendering.messages import REASONING_KEYS, Message, with_call_ids
from determined_llm.rendering.pictures import MARKER
from determined_llm.rendering.records import Chat
from determined_llm.utils.errors import UserError

# The first version with the keys `truncate` and `shift`. A build from source calls itself 0.0.0.
_OLDEST_VERSION = (0, 12, 6)
# Ollama's name among `options` for each key of a body.
_OPTIONS = {
    "max_tokens": "num_predict",
    "max_completion_tokens": "num_predict",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "seed": "seed",
    "repeat_penalty": "repeat_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
}
# These values replace Ollama's defaults and the model's own. OpenAI's default temperature is 1.
_NEUTRAL = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "typical_p": 1.0,
    "repeat_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
# These keys of a body are translated one by one, or do not affect the answer.
_OTHER_KEYS = {
    "model", "messages", "prompt", "tools", "stop", "stream", "response_format", "logprobs",
    "top_logprobs", "repetition_penalty", "chat_template_kwargs", "reasoning_effort", "n", "user",
    "metadata", "store",
}  # fmt: skip
_ERROR_OF_A_ROW = re.compile(r'\{"error": ?"(template: |error parsing tool call)')
_SAVED_STOP = re.compile(r'^stop +(".*")$', re.MULTILINE)
# Ollama puts a turn's next picture where its text has this mark, and then numbers the marks.
_PICTURE_MARK = "[img]"
_ANY_PICTURE_MARK = re.compile(r"\[img(-\d+)?\]")


class OllamaProgram(Program):
    """Ollama. `saved_stops` are the stop texts of the model's `Modelfile`.

    `has_vision` says whether Ollama lists vision among the model's capabilities.
    """

    gives_one_sample = True

    def __init__(self, connection: Connection, saved_stops: list[str], *, has_vision: bool) -> None:
        super().__init__(connection)
        self._saved_stops = saved_stops
        self._has_vision = has_vision

    @classmethod
    def find(cls, connection: Connection) -> "OllamaProgram | None":
        """Return the program if the server is an Ollama that has the model, and otherwise None."""
        if connection.root == connection.url:
            return None
        version = json_in(connection.fetch(f"{connection.root}/api/version", None)).get("version")
        if not version:
            return None
        shown = json_in(
            connection.fetch(f"{connection.root}/api/show", {"model": connection.model})
        )
        if "modelfile" not in shown:
            return None
        numbers = tuple(map(int, re.findall(r"\d+", str(version))[:3]))
        if (0, 0, 0) < numbers < _OLDEST_VERSION:
            raise UserError(
                f"hyperparameters.engine.url: Ollama {version} silently truncates long prompts. "
                f"Upgrade it to {'.'.join(map(str, _OLDEST_VERSION))} or later."
            )
        # The texts are Go's string literals, which Python reads alike.
        literals = _SAVED_STOP.findall(shown.get("parameters") or "")
        stops = [ast.literal_eval(literal) for literal in literals]
        return cls(connection, stops, has_vision="vision" in (shown.get("capabilities") or ()))

    def why_no_pictures(self, request: Request) -> str | None:
        """Go by the model's capabilities. One without vision would get a mark as text."""
        return None if self._has_vision else "has no vision tower for this model"

    def check(self, request: Request) -> None:
        """Raise `UnappliedError` for a setting that Ollama does not apply to this model."""
        settings = request.settings
        if settings.logprobs and not request.body:
            raise UnappliedError("logprobs", "leaves out the token that ends an answer")
        if settings.tool_choice != "auto":
            raise UnappliedError("tool_choice", "ignores it")
        if settings.repetition_penalty != 1:  # Before 0.30, one of its two runners has none.
            self._check_penalty(request)
        self._check_template_arguments(request)

    def translate(self, request: Request, body: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """Return the request for `/api/chat`, or for `/api/generate` if it is no chat."""
        for key in sorted(body.keys() - _OPTIONS.keys() - _OTHER_KEYS):
            if (key, body[key]) not in (("tool_choice", "auto"), ("parallel_tool_calls", True)):
                raise UnansweredError(f"Ollama does not apply `{key}`. Remove it.")
        sent: dict[str, Any] = {
            "model": body["model"],
            "options": self._options(request, body),
            "stream": False,
            # Otherwise tokens are dropped from a prompt or an answer that exceeds the context.
            "truncate": False,
            "shift": False,
        }
        schema = schema_in(body.get("response_format"))
        if schema is not None:
            sent["format"] = schema
        if request.settings.logprobs:
            sent["logprobs"] = True
            # For a plain prompt, `logprobs` is the number of alternatives to list.
            is_count = type(body["logprobs"]) is int
            sent["top_logprobs"] = body["logprobs"] if is_count else body.get("top_logprobs", 0)

        prompt = request.prompt
        if isinstance(prompt, Chat):
            _refuse_if_rewritten(prompt)
            sent["messages"] = _messages(prompt)
            if request.pictures:
                _add_pictures(sent["messages"], body["messages"])
            sent["tools"] = prompt.tools
            sent["think"] = _think(body)
            return f"{self._connection.root}/api/chat", sent
        if not isinstance(prompt, str):
            raise UnansweredError("Ollama takes no token ids. Give the prompt as `text`.")
        if not prompt:
            raise UnansweredError("the prompt is empty.")
        sent |= {"prompt": prompt, "raw": True, "think": False}
        return f"{self._connection.root}/api/generate", sent

    def as_openai(self, request: Request, reply: dict[str, Any]) -> dict[str, Any]:
        """Return a reply as Ollama's OpenAI-compatible routes would give it."""
        if not reply["done"]:
            raise UnansweredError("Ollama gave up the answer, as it does when a token repeats.")
        choice: dict[str, Any] = {"index": 0, "finish_reason": reply["done_reason"]}
        is_chat = isinstance(request.prompt, Chat)
        if is_chat:
            choice["message"] = _openai_message(reply["message"])
            if "tool_calls" in choice["message"] and choice["finish_reason"] == "stop":
                choice["finish_reason"] = "tool_calls"
        else:
            choice["text"] = reply["response"]
        if request.settings.logprobs:
            choice["logprobs"] = {"content": reply.get("logprobs", [])}
        usage = {
            "prompt_tokens": reply.get("prompt_eval_count", 0),
            "completion_tokens": reply.get("eval_count", 0),
        }
        return {
            "id": f"cmpl-{request.number}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": 0,
            "model": reply["model"],
            "choices": [choice],
            "usage": usage | {"total_tokens": sum(usage.values())},
        }

    def is_row_at_fault(self, response: http.Response) -> bool:
        """Also count a chat that the template refuses, and a malformed call, despite their 500."""
        is_refused = bool(_ERROR_OF_A_ROW.match(response.text))
        return is_refused or super().is_row_at_fault(response)

    def _options(self, request: Request, body: dict[str, Any]) -> dict[str, Any]:
        options: dict[str, Any] = _NEUTRAL | {
            name: body[key] for key, name in _OPTIONS.items() if key in body
        }
        if options["repeat_penalty"] != 1:
            options["repeat_last_n"] = WHOLE_CONTEXT
        # A request's stop texts replace the model's own, without which a reply may never end.
        options["stop"] = [*self._saved_stops, *request.settings.stop]
        return options

    def _prompt_of(self, chat: Chat, arguments: dict[str, Any]) -> object:
        """Return the text of the chat's prompt, or None if the server refuses the request."""
        url, sent = self._translated_probe(chat, arguments)
        reply = json_in(self._connection.fetch(url, sent | {"_debug_render_only": True}))
        # A version that ignores this key answers the chat, and so shows the prompt's length.
        return reply.get("_debug_info") or reply.get("prompt_eval_count")


def _think(body: dict[str, Any]) -> bool | str | None:
    """Return Ollama's one argument for templates: whether or how hard to think. None is unset."""
    arguments = body.get("chat_template_kwargs") or {}
    effort = body.get("reasoning_effort") or arguments.get("reasoning_effort")
    if effort == "none" or arguments.get("enable_thinking") is False:
        return False
    think: bool | str | None = effort or arguments.get("enable_thinking")
    return think


def _refuse_if_rewritten(chat: Chat) -> None:
    """Raise `UnansweredError` for a chat whose prompt in Ollama may differ from its template's."""
    for first, second in itertools.pairwise(chat.messages):
        if first["role"] == second["role"] != "tool":
            raise UnansweredError(
                f"Ollama would join the two `{first['role']}` turns that follow each other. Join "
                "them yourself, or use llama.cpp's server."
            )
    for turn in chat.messages:
        if turn["role"] == "assistant" and "</think>" in (turn["content"] or ""):
            raise UnansweredError(
                "Ollama keeps the `<think>` text of an earlier reply, which the model's template "
                "may drop. Move that text to `reasoning_content`, or use llama.cpp's server."
            )


def _messages(chat: Chat) -> list[dict[str, Any]]:
    """Return a chat's turns in Ollama's form."""
    messages = []
    tool_names: dict[str, str] = {}
    for turn in with_call_ids(chat.messages):
        message: dict[str, Any] = {"role": turn["role"], "content": turn["content"]}
        if reasoning := _reasoning_in(turn):
            message["thinking"] = reasoning
        if calls := turn.get("tool_calls"):
            message["tool_calls"] = calls
            tool_names |= {call["id"]: call["function"]["name"] for call in calls}
        if turn["role"] == "tool":
            call_id = turn.get("tool_call_id", "")
            message["tool_call_id"] = call_id
            message["tool_name"] = turn.get("name") or tool_names.get(call_id, "")
        messages.append(message)
    return messages


def _add_pictures(messages: list[dict[str, Any]], written: list[dict[str, Any]]) -> None:
    """Move the pictures of a body's `written` messages into Ollama's, each to its own place."""
    parts = (part for message in written for part in wire.picture_parts_in(message))
    for message in messages:
        text = message["content"]
        if _ANY_PICTURE_MARK.search(text):
            raise UnansweredError(f"Ollama would take `{_PICTURE_MARK}` for a picture. Reword it.")
        urls = [part["image_url"]["url"] for part in itertools.islice(parts, text.count(MARKER))]
        if not urls:
            continue
        message["images"] = [url.partition(",")[2] for url in urls]
        after_leading = text.lstrip(MARKER)
        if MARKER in after_leading:
            message["content"] = text.replace(MARKER, _PICTURE_MARK)
        else:  # Pictures without a mark come first.
            message["content"] = after_leading


def _reasoning_in(turn: Message) -> object:
    return next(filter(None, map(turn.get, REASONING_KEYS)), None)


def _openai_message(sent: dict[str, Any]) -> dict[str, Any]:
    """Return Ollama's reply to a chat in OpenAI's form."""
    message = {"role": "assistant", "content": sent["content"]}
    if sent.get("thinking"):
        message["reasoning"] = sent["thinking"]
    calls = []
    for call in sent.get("tool_calls") or ():
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        function = {"name": call["function"]["name"], "arguments": arguments}
        calls.append({"id": call.get("id"), "type": "function", "function": function})
    return message | {"tool_calls": calls} if calls else message
