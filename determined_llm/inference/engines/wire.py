"""Converts to and from OpenAI's JSON: builds a request's HTTP body, and parses the response."""

import dataclasses
import math
import re
from typing import Any

from determined_llm.data.pictures.files import data_url
from determined_llm.data.reading.turns import decoded
from determined_llm.inference import tool_choice
from determined_llm.inference.requests import (
    Answer,
    Request,
    Sample,
    ServerReply,
    assistant_message,
)
from determined_llm.inference.samples import sample_of_server
from determined_llm.rendering.example import Example
from determined_llm.rendering.messages import (
    Message,
    as_openai,
    content_parts,
    split_generated,
    with_call_ids,
)
from determined_llm.rendering.pictures import Picture
from determined_llm.rendering.records import Chat

# A server's name for each key of `generation` that it can apply.
_WIRE_NAMES = {
    "max_new_tokens": "max_tokens",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "seed": "seed",
    "stop": "stop",
    "template_arguments": "chat_template_kwargs",
    "n": "n",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "logprobs": "logprobs",
    "json_schema": "response_format",
}
# The keys of a message that may hold its text or its pictures.
_CONTENT_KEYS = ("content", "value", "pictures", "image", "images")


class AbortedError(Exception):
    """The server ended an answer early, as vLLM does with status 200 when it shuts down."""


@dataclasses.dataclass
class Dialect:
    """The choices in a request on which servers disagree. They are learned from refusals."""

    length_key: str = "max_tokens"
    """The key that limits a chat's reply. OpenAI's reasoning models refuse this one, but other
    servers silently ignore the newer `max_completion_tokens`, so this one is tried first."""
    is_strict: bool = True
    """Whether a schema is marked `strict`. OpenAI enforces only such a schema, but then refuses
    some, such as one with an optional property."""
    takes_dots: bool = True
    """Whether a tool's name may hold a dot, as many on the Berkeley leaderboard do."""

    def learn_from(self, refusal: str) -> None:
        """Change any choice that the text of a server's refusal objects to."""
        if "max_completion_tokens" in refusal:
            self.length_key = "max_completion_tokens"
        if re.search(r"\b(response_format|strict)\b", refusal):
            self.is_strict = False
        if "function.name" in refusal and "pattern" in refusal:
            self.takes_dots = False


def endpoint_of(request: Request) -> str:
    """Return the part of the address, after the server's `url`, that takes this request."""
    is_chat = isinstance(request.prompt, Chat) or bool(request.pictures)
    return "chat/completions" if is_chat else "completions"


def body_of(request: Request, dialect: Dialect, max_pixels: int | None = None) -> dict[str, Any]:
    """Return the JSON to post for a request. The caller adds the model's name.

    Each picture is sent as its pixels, scaled down to `max_pixels`, however the row gave it.
    """
    body = _batch_body(request, dialect) if request.body else _row_body(request, dialect)
    if isinstance(request.prompt, Chat) and request.pictures:
        written = decoded(body["messages"], list, request.where)
        turns = request.prompt.messages[-len(written) :]  # The job's system turn may come first.
        pairs = zip(written, turns, strict=True)
        body["messages"] = [_with_pictures(sent, turn, max_pixels) for sent, turn in pairs]
    return body


def picture_part(picture: Picture, max_pixels: int | None) -> dict[str, Any]:
    """Return a picture as a part of a message's content."""
    return {"type": "image_url", "image_url": {"url": data_url(picture, max_pixels)}}


def picture_parts_in(message: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the parts of a message's content that have an `image_url`, in order."""
    content = message.get("content")
    parts = content if isinstance(content, list) else []
    return [part for part in parts if isinstance(part, dict) and part.get("image_url")]


def _with_pictures(sent: dict[str, Any], turn: Message, max_pixels: int | None) -> dict[str, Any]:
    """Return a body's message with the text and the pixels of `turn`, which was read from it."""
    if not turn.get("pictures"):
        return sent
    content = content_parts(turn, lambda picture: picture_part(picture, max_pixels))
    others = {key: value for key, value in sent.items() if key.lower() not in _CONTENT_KEYS}
    message = others | {"content": content}
    for given, part in zip(picture_parts_in(sent), picture_parts_in(message), strict=False):
        match given:
            case {"image_url": {"detail": str(detail)}}:
                part["image_url"]["detail"] = detail
    return message


def _row_body(request: Request, dialect: Dialect) -> dict[str, Any]:
    """Return the body for an ordinary row, from its prompt and the job's settings."""
    keys = set(_WIRE_NAMES)
    if not request.settings.temperature:
        keys -= {"top_p", "seed"}
    body = _wire_settings(request, keys, dialect) | {"stream": False}
    prompt = request.prompt
    if isinstance(prompt, Example):
        prompt = prompt.input_ids.tolist()
    if not isinstance(prompt, Chat):
        return body | {"prompt": prompt}
    body["messages"] = [as_openai(turn) for turn in with_call_ids(prompt.messages)]
    if prompt.tools:
        body["tools"] = prompt.tools
    return body | _wire_tool_choice(request)


def _batch_body(request: Request, dialect: Dialect) -> dict[str, Any]:
    """Return the body from a row in OpenAI's batch format, plus job settings that it lacks."""
    added = _wire_settings(request, request.settings.model_fields_set, dialect)
    if request.body.keys() & {"max_tokens", "max_completion_tokens"}:
        added.pop("max_tokens", None)
        added.pop("max_completion_tokens", None)
    body = added | _wire_tool_choice(request) | request.body
    system = request.settings.system
    turns = body.get("messages")
    if system is not None and isinstance(turns, list):
        has_system = turns[0].get("role") in ("system", "developer")
        if not has_system:
            body["messages"] = [{"role": "system", "content": system}, *turns]
    if body.get("stream"):  # A batch's result holds whole replies.
        body["stream"] = False
        body.pop("stream_options", None)
    return body


def _wire_tool_choice(request: Request) -> dict[str, Any]:
    """Return the key `tool_choice` if it matters. Servers refuse it in a request without tools."""
    choice = request.settings.tool_choice
    if choice == "auto" or not isinstance(request.prompt, Chat) or not request.prompt.tools:
        return {}
    return {"tool_choice": tool_choice.to_openai(choice)}


def _wire_settings(request: Request, keys: set[str], dialect: Dialect) -> dict[str, Any]:
    """Return the settings among `keys` that have a value, under a server's names for them."""
    values = request.settings.model_dump(include=keys & _WIRE_NAMES.keys())
    if "seed" in values:
        values["seed"] = request.row_seed
    schema = values.get("json_schema")
    if schema is not None:
        named = {"name": "answer", "schema": schema}
        if dialect.is_strict:
            named["strict"] = True
        values["json_schema"] = {"type": "json_schema", "json_schema": named}
    if values.get("logprobs") and not isinstance(request.prompt, Chat):
        values["logprobs"] = 1  # For a plain prompt, it is the number of alternatives to list.
    wire = {_WIRE_NAMES[key]: value for key, value in values.items() if value not in (None, [])}
    # Send both names: vLLM reads `repetition_penalty`, and llama.cpp reads `repeat_penalty`.
    if "repetition_penalty" in wire:
        wire["repeat_penalty"] = wire["repetition_penalty"]
    if "max_tokens" in wire and isinstance(request.prompt, Chat):
        wire[dialect.length_key] = wire.pop("max_tokens")
    return wire


def choices_in(reply: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the `choices` of a reply with status 200. Raise `AbortedError` if one was aborted."""
    choices: list[dict[str, Any]] = reply["choices"]
    if not choices:
        raise ValueError("the reply has no choices")
    if any(choice.get("finish_reason") == "abort" for choice in choices):
        raise AbortedError
    return choices


def answer_in(request: Request, reply: dict[str, Any]) -> Answer:
    """Read a server's successful reply.

    A reply of another shape raises ValueError, LookupError, TypeError or AttributeError.
    """
    samples = [_sample_in(request, choice) for choice in choices_in(reply)]
    usage = reply.get("usage") or {}
    return Answer(
        request,
        samples,
        prompt_tokens=int(usage.get("prompt_tokens") or 0),
        completion_tokens=int(usage.get("completion_tokens") or 0),
        server_reply=ServerReply(200, reply),
    )


def _sample_in(request: Request, choice: dict[str, Any]) -> Sample:
    """Read one entry of a reply's `choices`."""
    if isinstance(request.prompt, Chat):
        message = _message_in(choice["message"] or {})
    else:
        message = assistant_message(choice["text"] or "")
    turns = len(request.prompt.messages) if isinstance(request.prompt, Chat) else 0
    source = [request.number, turns, choice.get("index")]
    sample = sample_of_server(message, choice.get("finish_reason") or "stop", source)
    scored = choice.get("logprobs")
    if request.settings.logprobs and scored:
        sample.logprob = math.fsum(value for value in token_logprobs_in(scored) if value)
    return sample


def token_logprobs_in(scored: dict[str, Any]) -> list[float]:
    """Return each token's log-probability, from the `logprobs` of a reply's choice."""
    # The completions API lists the values in `token_logprobs`, and the chat API in `content`.
    return scored.get("token_logprobs") or [token["logprob"] for token in scored["content"] or ()]


def _message_in(sent: dict[str, Any]) -> Message:
    """Parse a server's message. Reasoning may be in a key of its own, or in tags in the content."""
    # A reply that holds only tool calls or reasoning has no content.
    text = sent.get("content") or ""
    if isinstance(text, list):
        text = "".join(part.get("text", "") for part in text)
    reasoning = sent.get("reasoning") or sent.get("reasoning_content")
    if not reasoning:
        reasoning, text = split_generated(text)
    return assistant_message(text, reasoning, sent.get("tool_calls"))
