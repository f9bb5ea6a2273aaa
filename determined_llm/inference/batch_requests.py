"""Reads rows in OpenAI's format for batches, each of which holds the body of an HTTP request.

Example:
    {"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": [...], "max_tokens": 9}}

A server gets such a body as it is, except that its pictures are checked and encoded anew. For the
local engine, every key of the body must be one that the engine can apply.
"""

from collections.abc import Collection
from typing import Any

import pydantic

from determined_llm.config.inference import Generation
from determined_llm.data.pictures.rows import RowPictures
from determined_llm.data.reading import turns
from determined_llm.data.reading.rows import Row
from determined_llm.inference import tool_choice
from determined_llm.inference.schemas import grammar_of, read_schema
from determined_llm.rendering.messages import as_text
from determined_llm.rendering.records import Chat
from determined_llm.utils.errors import UserError

_CHAT_URL = "/v1/chat/completions"
_PROMPT_KEYS = {_CHAT_URL: "messages", "/v1/completions": "prompt"}
# The key of `generation` that each key of a body sets.
_SETTINGS = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "stop": "stop",
    "seed": "seed",
    "chat_template_kwargs": "template_arguments",
    "n": "n",
    "logprobs": "logprobs",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
}
# The local engine cannot apply these keys, and accepts each with the value that changes nothing.
_NEUTRAL_VALUES = {
    "stream": False,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "top_logprobs": 0,
    "parallel_tool_calls": True,
}
# These keys are not generation settings. They are read separately, or do not affect the answer.
_OTHER_KEYS = (
    "model", "messages", "prompt", "tools", "user", "metadata", "store", "response_format",
    "tool_choice",
)  # fmt: skip


def is_batch_request(columns: Collection[str]) -> bool:
    """Return whether a row with these columns is a batch request."""
    return "custom_id" in columns and "body" in columns


def body_in(fields: dict[str, Any], where: str) -> dict[str, Any]:
    """Return a batch request's body, without the keys whose value is null.

    Throughout this module, `where` is the row's location, which begins any UserError's message.
    """
    body = turns.decoded(fields["body"], dict, where)
    return {key: value for key, value in body.items() if value is not None}


def prompt_in(row: Row, body: dict[str, Any], *, opens: bool = True) -> Chat | str:
    """Return the chat or the plain prompt in a body, whichever the row's `url` calls for.

    Without `opens`, the chat's pictures are not read, and it cannot be rendered or sent.
    """
    where = row.where
    key = _PROMPT_KEYS.get(str(row.fields.get("url", _CHAT_URL)))
    if key is None:
        raise UserError(f"{where}: `url` must be {' or '.join(_PROMPT_KEYS)}.")
    if key not in body:
        raise UserError(f"{where}: the body has no `{key}`.")
    if key == "prompt":
        return as_text(body["prompt"], where)
    messages = turns.conversation(body["messages"], where)
    messages = RowPictures(row._replace(fields={}), None, opens).in_turns(messages)
    return Chat(messages, turns.tools(body.get("tools"), where))


def local_overrides(body: dict[str, Any], where: str) -> dict[str, Any]:
    """Return the `generation` settings that a body overrides, for the local engine.

    Raises UserError if the body asks for something that only a server can do.
    """
    for key, value in body.items():
        is_known = key in _SETTINGS or key in _OTHER_KEYS
        if not is_known and _NEUTRAL_VALUES.get(key) != value:
            raise UserError(f"{where}: `{key}` cannot be applied here. Remove it, or use a server.")
    overrides = _settings_in(body)
    if _counts_alternatives(overrides) and overrides["logprobs"] == 0:
        overrides["logprobs"] = True
    if "response_format" in body:
        overrides["json_schema"] = _schema_in(body["response_format"], where)
    if "tool_choice" in body:
        overrides["tool_choice"] = tool_choice.from_openai(body["tool_choice"], where)
    return overrides


def server_overrides(body: dict[str, Any]) -> dict[str, Any]:
    """Return the `generation` settings that a body overrides. Other keys are left to the server."""
    overrides = _settings_in(body)
    if _counts_alternatives(overrides):
        overrides["logprobs"] = True
    if "tool_choice" in body:  # It replaces the job's choice, and the server applies it.
        overrides["tool_choice"] = "auto"
    return overrides


def _settings_in(body: dict[str, Any]) -> dict[str, Any]:
    return {_SETTINGS[key]: value for key, value in body.items() if key in _SETTINGS}


def _counts_alternatives(overrides: dict[str, Any]) -> bool:
    """Return whether `logprobs` is an integer and not a flag.

    In the completions API, it is the number of alternative tokens to list.
    """
    return type(overrides.get("logprobs")) is int


def with_overrides(settings: Generation, overrides: dict[str, Any], where: str) -> Generation:
    """Return the job's settings with a batch request's overrides. Raise UserError if invalid."""
    if settings.choices:
        raise UserError(f"{where}: a batch request has no `choices`. Remove them from the job.")
    try:
        return Generation.model_validate(settings.model_dump(exclude_unset=True) | overrides)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{where}: {first['loc'][0]}: {first['msg']}.") from None


def with_bare_schema(body: dict[str, Any], where: str) -> dict[str, Any]:
    """Return the body with `response_format.json_schema.schema` unwrapped to a bare JSON Schema.

    That key may hold a wrapper around the schema, such as a tool definition. A server would read
    the wrapper as a schema that allows anything. Raises UserError if the schema is invalid or
    constrains nothing.
    """
    wanted: Any = body.get("response_format")
    match wanted:
        case {"type": "json_schema", "json_schema": {"schema": dict(given)} as named}:
            schema = read_schema(given, f"{where}, `response_format`")
            return body | {"response_format": wanted | {"json_schema": named | {"schema": schema}}}
    return body


def _schema_in(response_format: Any, where: str) -> dict[str, Any] | None:
    """Return the schema that the local engine is to enforce, or None for free text."""
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(given)}}:
            schema = read_schema(given, f"{where}, `response_format`")
            grammar_of(schema, f"{where}, `response_format`")  # It refuses what cannot be enforced.
            return schema
    raise UserError(f"{where}: `response_format` needs `json_schema.schema`, or `json_object`.")
