"""Input rows to requests, and answers to output rows."""

import itertools
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import pydantic

from determined_llm.config.job import Generation, Source
from determined_llm.data import messages
from determined_llm.data.layouts import Chat, Layouts, Text, Tokens, normal_name
from determined_llm.data.rows import Row
from determined_llm.data.sources import open_source
from determined_llm.inference.requests import Answer, Prompt, Request
from determined_llm.utils.errors import UserError, near_match

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_ROWS_TO_TRY = 100
_OWN_FIELDS = ("completion", "finish_reason", "prompt_tokens", "completion_tokens", "error")
_URLS = {"/v1/chat/completions": "messages", "/v1/completions": "prompt"}
_SETTINGS = {
    "max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens",
    "temperature": "temperature", "top_p": "top_p", "top_k": "top_k",
    "stop": "stop", "seed": "seed",
}  # fmt: skip
_WITHOUT_EFFECT = {
    "n": 1, "stream": False, "frequency_penalty": 0, "presence_penalty": 0, "logprobs": False,
    "tool_choice": "auto",
}  # fmt: skip
_READ_ELSEWHERE = ("model", "messages", "prompt", "tools", "user", "metadata", "store")


def is_batch_request(fields: Collection[str]) -> bool:
    return "custom_id" in fields and "body" in fields


class Input:
    """`chat` says whether a plain prompt is a user's turn. A server gets `whole_bodies`."""

    def __init__(
        self, source: Source, settings: Generation, chat: bool, whole_bodies: bool
    ) -> None:
        self.opened = open_source(source, "hyperparameters.input", "test")
        self._settings, self._chat, self._whole_bodies = settings, chat, whole_bodies
        self._layouts = Layouts(source.columns, prefer_text=False, for_prompts=True)
        self._named = set(filter(None, _PLACEHOLDER.findall(settings.prompt_template or "")))
        self._holds_requests = False
        if settings.prompt_template is not None and not self._named:
            raise UserError(
                "hyperparameters.generation.prompt_template: it names no column. Write {column}."
            )

    def count(self, most: int | None = None) -> int:
        """Reads the whole input, so that a broken file or a wrong column fails before any work."""
        count, tried = 0, []
        for count, row in enumerate(itertools.islice(self._rows(), most), 1):
            if count <= _ROWS_TO_TRY:
                self._holds_requests |= is_batch_request(row.fields)
                tried.append(self._request(count - 1, row).problem)
        if all(tried) and not (tried and self._holds_requests):
            reason = tried[0] if tried else "It is empty."
            raise UserError(f"{self.opened.source.path} begins with no usable row. {reason}")
        return count

    def requests(self, wanted: Callable[[int], bool]) -> Iterator[Request]:
        return (self._request(n, row) for n, row in enumerate(self._rows()) if wanted(n))

    def _rows(self) -> Iterator[Row]:
        return self.opened.rows(self._is_header)

    def _is_header(self, names: Collection[str]) -> bool:
        if self._named:
            return set(map(normal_name, self._named)) <= set(map(normal_name, names))
        return is_batch_request(names) or self._layouts.is_header(names)

    def _request(self, number: int, row: Row) -> Request:
        request = Request(number, "", self._settings, row.fields, problem=row.problem)
        try:
            if is_batch_request(row.fields):
                self._read_body(request, row.where)
            elif not row.problem:
                request.prompt, request.reference = self._question(row)
        except UserError as error:
            request.problem = str(error)
        return request

    def _question(self, row: Row) -> tuple[Prompt, str | None]:
        if self._named:
            reference = self._layouts.completion(row)
            turn = {"role": "user", "content": self._filled(row)}
            return self._plain(Chat([turn])), reference
        record = self._layouts.record(row)
        if isinstance(record, Tokens):
            return record.input_ids, None
        if isinstance(record, Text):
            as_turn = Chat([{"role": "user", "content": record.text}])
            return (as_turn if self._settings.chat else record.text), None
        turns = list(record.messages) if isinstance(record, Chat) else []
        reference = turns.pop()["content"] if turns and turns[-1]["role"] == "assistant" else None
        if not isinstance(record, Chat) or not any(turn["role"] != "system" for turn in turns):
            raise UserError(f"{row.where}: the row has no prompt.")
        return self._plain(Chat(turns, record.tools)), reference or None

    def _plain(self, chat: Chat) -> Prompt:
        is_plain = len(chat.messages) == 1 and not chat.tools
        return str(chat.messages[0]["content"]) if is_plain and not self._chat else chat

    def _filled(self, row: Row) -> str:
        cells = {normal_name(name): value for name, value in row.fields.items()} | row.fields

        def fill(found: re.Match[str]) -> str:
            if found[1] is None:
                return found[0][0]
            name = found[1] if found[1] in cells else normal_name(found[1])
            if name not in cells:
                hint = near_match(found[1], row.fields)
                raise UserError(f"{row.where}: no column `{found[1]}` for the template.{hint}")
            return messages.as_text(cells[name], row.where)

        return _PLACEHOLDER.sub(fill, str(self._settings.prompt_template))

    def _read_body(self, request: Request, where: str) -> None:
        body = messages.decoded(request.fields["body"], dict, where)
        request.body = body = {key: value for key, value in body.items() if value is not None}
        if self._named:
            raise UserError(f"{where}: a batch request has its own prompt. Remove the template.")
        needed = _URLS.get(str(request.fields.get("url", "/v1/chat/completions")))
        if needed is None:
            raise UserError(f"{where}: `url` must be {' or '.join(_URLS)}.")
        if needed not in body:
            raise UserError(f"{where}: the body has no `{needed}`.")
        if needed == "prompt":
            request.prompt = messages.as_text(body["prompt"], where)
        else:
            turns = messages.conversation(body["messages"], where)
            request.prompt = Chat(turns, messages.tools(body.get("tools"), where))
        for key, value in body.items():
            applied = key in _SETTINGS or key in _READ_ELSEWHERE or self._whole_bodies
            if not applied and _WITHOUT_EFFECT.get(key) != value:
                raise UserError(
                    f"{where}: `{key}` cannot be applied here. Remove it, or use a server."
                )
        own = {_SETTINGS[key]: value for key, value in body.items() if key in _SETTINGS}
        try:
            request.settings = Generation.model_validate(self._settings.model_dump() | own)
        except pydantic.ValidationError as error:
            found = error.errors()[0]
            raise UserError(f"{where}: {found['loc'][0]}: {found['msg']}.") from None

    def output_row(self, answer: Answer, model: str) -> dict[str, Any]:
        fields = answer.request.fields
        if is_batch_request(fields) or (self._holds_requests and not fields):
            return _batch_response(answer, model)
        row = {f"input_{k}" if k in _OWN_FIELDS else k: value for k, value in fields.items()}
        if answer.error:
            return row | {"error": answer.error}
        if answer.tool_calls:
            row["tool_calls"] = answer.tool_calls
        return row | {
            "completion": answer.text,
            "finish_reason": answer.finish_reason,
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": answer.completion_tokens,
        }


def _batch_response(answer: Answer, model: str) -> dict[str, Any]:
    request = answer.request
    row = {"id": f"batch_req_{request.number}", "custom_id": request.fields.get("custom_id")}
    if answer.error:
        return row | {
            "response": None,
            "error": {"code": "invalid_request", "message": answer.error},
        }
    choice: dict[str, Any] = {"index": 0, "finish_reason": answer.finish_reason}
    is_chat = isinstance(request.prompt, Chat)
    choice |= (
        {"message": {"role": "assistant", "content": answer.text}}
        if is_chat
        else {"text": answer.text}
    )
    body = answer.raw or {
        "id": f"cmpl-{request.number}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": 0,  # So that a resumed job's output equals an unbroken one's.
        "model": model,
        "choices": [choice],
        "usage": {
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": answer.completion_tokens,
            "total_tokens": answer.prompt_tokens + answer.completion_tokens,
        },
    }
    response = {"status_code": 200, "request_id": f"req_{request.number}", "body": body}
    return row | {"response": response, "error": None}
