"""Makes a `Sample` of a reply, with its tool calls in the same form on every engine."""

import json
from typing import Any

import xxhash

from determined_llm.inference.requests import Sample
from determined_llm.rendering.messages import Message, as_openai, from_openai
from determined_llm.rendering.renderer import Reply

_ID_LENGTH = 9  # Mistral's templates demand ids of nine letters and digits.


def sample_of(reply: Reply, finish_reason: str, source: object) -> Sample:
    """Return the sample for a reply that was read from tokens.

    `source` is a JSON value that tells this reply from others, such as the tokens up to its end.
    The ids of the calls are a hash of it, so a resumed job gives the same ones.
    """
    message = reply.message
    is_truncated = finish_reason == "length"
    if message.get("tool_calls"):
        message = as_openai(_with_ids(message, source))
        finish_reason = finish_reason if is_truncated else "tool_calls"
    # A reply that ends at a stop text is read as unfinished, but nothing truncated it.
    has_unread_call = reply.has_malformed_call or reply.has_unfinished_call
    return Sample(
        message,
        finish_reason,
        has_malformed_call=has_unread_call and not is_truncated,
        has_unfinished_call=has_unread_call and is_truncated,
    )


def sample_of_server(message: Message, finish_reason: str, source: object) -> Sample:
    """Return the sample for a message whose calls a server has read. See `sample_of`.

    Servers pass on arguments that are no JSON. Such calls are added to the text, as JSON.
    """
    calls: Any = message.pop("tool_calls", None)
    if finish_reason == "tool_calls":
        finish_reason = "stop"
    if not calls:
        return Sample(message, finish_reason)
    try:
        reply = Reply(from_openai(message | {"tool_calls": calls}))
    except (ValueError, LookupError, TypeError, RecursionError):
        text = f"{message['content']}\n{json.dumps(calls)}".lstrip()
        reply = Reply(message | {"content": text}, has_malformed_call=True)
    return sample_of(reply, finish_reason, source)


def _with_ids(message: Message, source: object) -> Message:
    """Return a copy of the message in which each call has an id. A server's own ids are kept."""
    encoded = json.dumps(source).encode()
    calls = []
    for index, call in enumerate(message["tool_calls"]):
        made_up = xxhash.xxh3_64_hexdigest(encoded, seed=index)[:_ID_LENGTH]
        call_id = call.get("id") or made_up
        calls.append({"id": call_id, "type": "function", "function": call["function"]})
    return message | {"tool_calls": calls}
