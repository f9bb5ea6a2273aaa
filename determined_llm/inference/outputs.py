"""Answers as output rows: beside their input's fields, or as OpenAI's batch responses."""

import math
from collections.abc import Mapping
from typing import Any

from determined_llm.data.reading.inferred import REPLY_PARTS
from determined_llm.inference.requests import Answer
from determined_llm.rendering.records import Chat

# Not every answer has each of these, but none may be taken for the answer's own.
_OWN_FIELDS = (
    "completion", "finish_reason", "prompt_tokens", "completion_tokens", "error", *REPLY_PARTS,
    "probabilities", "logprob", "completions", "finish_reasons", "logprobs",
)  # fmt: skip


def own_fields(answer: Answer) -> dict[str, Any]:
    if answer.error:
        return {"error": answer.error}
    if answer.scores:
        return dict(zip(("score", "rejected_score"), answer.scores, strict=False))
    samples = answer.samples or []
    optional = {
        "probabilities": answer.probabilities,
        "logprob": answer.logprob,
        "completions": [sample.text for sample in samples] or None,
        "finish_reasons": [sample.finish_reason for sample in samples] or None,
        "logprobs": [s.logprob for s in samples if s.logprob is not None] or None,
    }
    return _list_extras(answer) | {
        "completion": answer.text,
        "finish_reason": answer.finish_reason,
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.completion_tokens,
        **{name: value for name, value in optional.items() if value is not None},
    }


def beside(fields: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """An input's field that bears one of our names gets `input_` before it."""
    row = {}
    for name, value in fields.items():
        if name in own or (name in _OWN_FIELDS and "score" not in own):
            while name in fields:
                name = f"input_{name}"
        row[name] = _replace_nan(value)
    return row | dict(own)


def _replace_nan(value: object) -> object:
    """Parquet may hold NaN, and JSON may not."""
    if isinstance(value, dict):
        return {key: _replace_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_replace_nan, value))
    return None if isinstance(value, float) and math.isnan(value) else value


def _list_extras(answer: Answer) -> dict[str, Any]:
    """What only some answers have."""
    extras = {"reasoning": answer.reasoning, "tool_calls": answer.tool_calls or None}
    return {name: value for name, value in extras.items() if value is not None}


def batch_response(answer: Answer, model: str) -> dict[str, Any]:
    request = answer.request
    row = {"id": f"batch_req_{request.number}", "custom_id": request.fields.get("custom_id")}
    response = {"status_code": answer.status or 200, "request_id": f"req_{request.number}"}
    if answer.error:
        return row | {
            "response": response | {"body": answer.raw} if answer.status else None,
            "error": {"code": "invalid_request", "message": answer.error},
        }
    is_chat, samples = isinstance(request.prompt, Chat), answer.samples or [answer]
    body = answer.raw or {
        "id": f"cmpl-{request.number}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": 0,  # So that a resumed job's output equals an unbroken one's.
        "model": model,
        "choices": [{"index": n} | _choice(each, is_chat) for n, each in enumerate(samples)],
        "usage": {
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": answer.completion_tokens,
            "total_tokens": answer.prompt_tokens + answer.completion_tokens,
        },
    }
    return row | {"response": response | {"body": body}, "error": None}


def _choice(answer: Answer, is_chat: bool) -> dict[str, Any]:
    choice: dict[str, Any] = {"finish_reason": answer.finish_reason}
    if is_chat:
        choice["message"] = {"role": "assistant", "content": answer.text} | _list_extras(answer)
    else:
        choice["text"] = answer.text
    if (pairs := answer.token_logprobs) and is_chat:
        listed: list[object] = [
            {"token": t, "logprob": value, "bytes": None, "top_logprobs": []} for t, value in pairs
        ]
        choice["logprobs"] = {"content": listed}
    elif pairs:
        tokens, values = map(list, zip(*pairs, strict=True))
        choice["logprobs"] = {"tokens": tokens, "token_logprobs": values}
    return choice
