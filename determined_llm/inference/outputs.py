"""Turns answers into output rows: input fields plus the answer, or OpenAI batch responses."""

import math
from collections.abc import Mapping
from typing import Any

from determined_llm.data.pictures.written import ROOT_COLUMN
from determined_llm.data.reading.inferred import REPLY_PARTS
from determined_llm.inference.requests import Answer, Request, Sample
from determined_llm.rendering.records import Chat

# These names are reserved for an answer's fields. An input field with such a name is renamed even
# if this answer lacks that field, so that it is never mistaken for model output.
_OWN_FIELDS = (
    "completion", "finish_reason", "prompt_tokens", "completion_tokens", "error", *REPLY_PARTS,
    "probabilities", "logprob", "completions", "finish_reasons", "logprobs", "all_tool_calls",
    "malformed_call",
)  # fmt: skip


def own_fields(answer: Answer) -> dict[str, Any]:
    """Return the fields that an answer adds to its row: an error, scores, or a completion.

    `completion`, `finish_reason` and the other singular fields describe the first sample. If there
    are several samples, the lists `completions`, `finish_reasons`, and any `logprobs` and
    `all_tool_calls` are added.
    """
    if answer.error:
        return {"error": answer.error}
    if answer.scores:
        return dict(zip(("score", "rejected_score"), answer.scores, strict=False))
    first = answer.first
    fields = _reasoning_and_calls(first) | {
        "completion": first.text,
        "finish_reason": first.finish_reason,
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.completion_tokens,
    }
    if first.has_malformed_call:
        fields["malformed_call"] = True
    if first.probabilities is not None:
        fields["probabilities"] = first.probabilities
    if first.logprob is not None:
        fields["logprob"] = first.logprob
    if len(answer.samples) > 1:
        fields["completions"] = [sample.text for sample in answer.samples]
        fields["finish_reasons"] = [sample.finish_reason for sample in answer.samples]
        logprobs = [sample.logprob for sample in answer.samples if sample.logprob is not None]
        if logprobs:
            fields["logprobs"] = logprobs
        if any(sample.tool_calls for sample in answer.samples):
            fields["all_tool_calls"] = [sample.tool_calls or [] for sample in answer.samples]
    return fields


def with_picture_folder(request: Request) -> dict[str, Any]:
    """Return a request's input fields for an output that may lie in another folder.

    Relative paths of pictures stay as written, and `image_root` lets a later job find their files.
    """
    if request.picture_folder is None:
        return request.fields
    return request.fields | {ROOT_COLUMN: request.picture_folder}


def beside(fields: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Return an output row: an input row's `fields`, followed by the answer's `own` fields.

    An input field with a reserved name gets the prefix `input_`: for example, `completion` becomes
    `input_completion`. If `own` holds a reward model's score, only the input fields that are also
    in `own` are renamed. NaN in an input field becomes None.
    """
    is_scored = "score" in own
    row = {}
    for name, value in fields.items():
        if name in own or (name in _OWN_FIELDS and not is_scored):
            while name in fields:
                name = f"input_{name}"
        row[name] = _replace_nan(value)
    return row | dict(own)


def _replace_nan(value: object) -> object:
    """Replace each NaN by None. Parquet may hold NaN, and JSON may not."""
    if isinstance(value, dict):
        return {key: _replace_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_nan(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def _reasoning_and_calls(sample: Sample) -> dict[str, Any]:
    """Return the fields `reasoning` and `tool_calls`, each only if the sample has it."""
    fields: dict[str, Any] = {}
    if sample.reasoning is not None:
        fields["reasoning"] = sample.reasoning
    if sample.tool_calls:
        fields["tool_calls"] = sample.tool_calls
    return fields


def batch_response(answer: Answer, model: str) -> dict[str, Any]:
    """Return an answer as a line of OpenAI's batch output. `model` is the name to report.

    A server's reply is passed through unchanged. For a local answer, an equivalent body is built.
    """
    request = answer.request
    reply = answer.server_reply
    if reply:
        status, body = reply
    else:
        status = 200
        body = _completion_body(answer, model)
    response = {"status_code": status, "request_id": f"req_{request.number}", "body": body}
    error = {"code": "invalid_request", "message": answer.error} if answer.error else None
    return {
        "id": f"batch_req_{request.number}",
        "custom_id": request.fields.get("custom_id"),
        "response": None if error and not reply else response,
        "error": error,
    }


def _completion_body(answer: Answer, model: str) -> dict[str, Any]:
    """Return the body that OpenAI's API would give for a local answer."""
    is_chat = isinstance(answer.request.prompt, Chat)
    write_choice = _chat_choice if is_chat else _text_choice
    return {
        "id": f"cmpl-{answer.request.number}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": 0,  # No timestamp, so that resuming a job does not change its output.
        "model": model,
        "choices": [
            {"index": index} | write_choice(sample)
            for index, sample in enumerate(answer.samples or [answer.first])
        ],
        "usage": {
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": answer.completion_tokens,
            "total_tokens": answer.prompt_tokens + answer.completion_tokens,
        },
    }


def _chat_choice(sample: Sample) -> dict[str, Any]:
    content = None if sample.tool_calls and not sample.text else sample.text
    message = {"role": "assistant", "content": content} | _reasoning_and_calls(sample)
    choice: dict[str, Any] = {"finish_reason": sample.finish_reason, "message": message}
    if sample.token_logprobs:
        tokens: list[object] = [
            {"token": token, "logprob": logprob, "bytes": None, "top_logprobs": []}
            for token, logprob in sample.token_logprobs
        ]
        choice["logprobs"] = {"content": tokens}
    return choice


def _text_choice(sample: Sample) -> dict[str, Any]:
    choice: dict[str, Any] = {"finish_reason": sample.finish_reason, "text": sample.text}
    if sample.token_logprobs:
        choice["logprobs"] = {
            "tokens": [token for token, _ in sample.token_logprobs],
            "token_logprobs": [logprob for _, logprob in sample.token_logprobs],
        }
    return choice
