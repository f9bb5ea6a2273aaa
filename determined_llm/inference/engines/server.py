"""The engine that asks an OpenAI-compatible server."""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import json
import math
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

import requests as http
import urllib3

from determined_llm.config import job
from determined_llm.inference.requests import Answer, Request
from determined_llm.inference.schemas import follows
from determined_llm.rendering.messages import as_openai, split_generated
from determined_llm.rendering.records import Chat
from determined_llm.utils.errors import Outage, UserError
from determined_llm.utils.outages import BUSY_STATUSES

_CONCURRENCY = 16
_SECONDS_TO_CONNECT, _SECONDS_TO_ANSWER = 10, 1800
_LONGEST_PAUSE, _LONGEST_ASKED_PAUSE = 60, 900
_ROW_AT_FAULT = (400, 413, 422)
_WIRE_NAMES = {
    "max_new_tokens": "max_tokens", "temperature": "temperature", "top_p": "top_p",
    "top_k": "top_k", "seed": "seed", "stop": "stop", "template_arguments": "chat_template_kwargs",
    "n": "n", "min_p": "min_p", "repetition_penalty": "repetition_penalty", "logprobs": "logprobs",
    "json_schema": "response_format",
}  # fmt: skip
_RESUME = "Finished rows are kept, and the same command sends the others."


class _RowCrashes(Outage):
    """The server failed on every try of one row. It may still answer other rows."""


class ServerEngine:
    concurrency = _CONCURRENCY

    def __init__(self, settings: job.EngineConfig, model: str) -> None:
        self._settings, self._model, self._key = settings, model, ""
        self._has_answered, self._closed = False, threading.Event()
        self._quiet_until = 0.0
        self.paths: dict[str, tuple[object, str | None]] = {}
        self._url = str(settings.url).rstrip("/")
        self._session = http.Session()  # Its threads share one pool of open connections.
        pool = http.adapters.HTTPAdapter(pool_maxsize=settings.batch_size or self.concurrency)
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, pool)
        if settings.key_variable:
            self._key = os.environ.get(settings.key_variable, "").strip()
            if not self._key:
                raise UserError("hyperparameters.engine.key_variable: that variable is not set.")

    def answers(self, requests: Iterator[Request]) -> Iterator[list[Answer]]:
        most = self._settings.batch_size or self.concurrency
        threads = concurrent.futures.ThreadPoolExecutor(most)
        running: set[concurrent.futures.Future[Answer]] = set()
        crashes: list[_RowCrashes] = []
        in_a_row = 0
        try:
            # Once more rows crash in a row than run at a time, it is the server that is broken.
            while in_a_row <= most:
                more = itertools.islice(requests, most - len(running))
                running |= {threads.submit(self._answer, request) for request in more}
                if not running:
                    break
                done, running = concurrent.futures.wait(running, 0.5, "FIRST_COMPLETED")
                yield [future.result() for future in done if not future.exception()]
                for future in done:
                    try:
                        future.result()
                        in_a_row = 0
                    except _RowCrashes as crash:
                        crashes.append(crash)
                        in_a_row += 1
        finally:
            self._closed.set()
            threads.shutdown(wait=False, cancel_futures=True)
            self._session.close()
        if crashes:
            raise Outage(
                f"{self._url} kept failing on {len(crashes)} row(s), such as {crashes[0]} "
                f"{_RESUME} If the rows are at fault, set `engine.server_errors: record`."
            )

    def _answer(self, request: Request) -> Answer:
        if request.problem:
            return Answer(request, error=request.problem)
        for attempt in range(self._settings.retries + 1):
            self._wait(min(2**attempt - 1, _LONGEST_PAUSE))
            try:
                response = self._post(request)
            except http.RequestException as error:
                status, failure = None, type(error).__name__
                continue
            if answer := self._read(request, response):
                return answer
            status, failure = response.status_code, self._said(response)
            self._note_retry_after(response)
        if status not in (200, 500):
            raise Outage(f"{self._url} failed {attempt + 1} times ({failure}). {_RESUME}")
        refusal = self._refusal(request, response)
        if self._settings.server_errors == "record":
            return refusal
        raise _RowCrashes(refusal.error)

    def _wait(self, seconds: float) -> None:
        """A pause of the job ends the wait."""
        earliest = time.monotonic() + seconds
        while not self._closed.is_set():
            left = max(earliest, self._quiet_until) - time.monotonic()
            if left <= 0:
                return
            self._closed.wait(left)
        raise Outage("The job has ended.")

    def _note_retry_after(self, response: http.Response) -> None:
        """It holds for every row, as a rate limit does."""
        with contextlib.suppress(urllib3.exceptions.InvalidHeader):
            seconds = urllib3.Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
            if seconds > _LONGEST_ASKED_PAUSE:
                raise Outage(
                    f"{self._url} asks for a wait of {seconds / 60:.0f} minutes. {_RESUME}"
                )
            self._quiet_until = max(self._quiet_until, time.monotonic() + seconds)

    def _post(self, request: Request) -> http.Response:
        path = "chat/completions" if isinstance(request.prompt, Chat) else "completions"
        body = _batch_body(request) if request.body else _row_body(request)
        return self._session.post(
            f"{self._url}/{path}",
            json=self._complete(body),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=(_SECONDS_TO_CONNECT, _SECONDS_TO_ANSWER),
        )

    def _complete(self, body: dict[str, Any]) -> dict[str, Any]:
        return body | {"model": self._model}

    def _read(self, request: Request, response: http.Response) -> Answer | None:
        """Return None if the request is worth sending again."""
        if response.status_code in BUSY_STATUSES:
            return None
        if response.status_code in _ROW_AT_FAULT:
            return self._refusal(request, response)
        if not response.ok:
            raise UserError(
                f"{self._url}: {self._said(response)} Check `engine.url`, "
                "`engine.key_variable` and the model's name."
            )
        try:
            answer = _parse_reply(request, response.json())
        except (ValueError, LookupError, TypeError, AttributeError):
            if self._has_answered or '"error"' in response.text:  # Gateways report errors so.
                return None
            raise UserError(
                f"{self._url} does not answer as OpenAI's API does. Check `engine.url`."
            ) from None
        self._has_answered = True
        return self._checked(answer)

    def _checked(self, answer: Answer) -> Answer:
        """Servers pass over what they do not know, without a word."""
        settings, samples = answer.request.settings, answer.samples or [answer]
        if answer.request.body:  # Its reply is handed on as it is.
            return answer
        unscored = settings.logprobs and any(s.logprob is None and s.text for s in samples)
        if key := "n" if len(samples) != settings.n else "logprobs" if unscored else None:
            raise UserError(f"hyperparameters.generation.{key}: {self._url} ignores it. Remove it.")
        if isinstance(schema := settings.json_schema, dict):
            finished = (sample.text for sample in samples if sample.finish_reason != "length")
            if not all(follows(schema, text) for text in finished):
                problem = f"{answer.request.where}: the server's answer does not follow the schema."
                return Answer(answer.request, error=problem)
        return answer

    def _refusal(self, request: Request, response: http.Response) -> Answer:
        text = self._without_key(response.text)
        try:
            reply = json.loads(text)
        except ValueError:
            reply = None
        return Answer(
            request,
            error=f"row {request.number + 1}: {self._said(response)}",
            status=response.status_code,
            raw=reply if isinstance(reply, dict) else {"error": {"message": text}},
        )

    def _said(self, response: http.Response) -> str:
        text = " ".join(self._without_key(response.text).split())
        return f"the server said {response.status_code}: {text:.300}"

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def _wire_settings(request: Request, names: set[str]) -> dict[str, Any]:
    """Those of the named settings that have a value, under a server's names for them."""
    values = request.settings.model_dump(include=names & _WIRE_NAMES.keys())
    if "seed" in values:
        values["seed"] = request.row_seed
    if (schema := values.get("json_schema")) is not None:
        values["json_schema"] = {
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": schema},
        }
    if values.get("logprobs") and not isinstance(request.prompt, Chat):
        values["logprobs"] = 1
    wire = {_WIRE_NAMES[name]: value for name, value in values.items() if value not in (None, [])}
    if "repetition_penalty" in wire:  # That is vLLM's name, and this is llama.cpp's.
        wire["repeat_penalty"] = wire["repetition_penalty"]
    return wire


def _row_body(request: Request) -> dict[str, Any]:
    names = set(_WIRE_NAMES)
    if not request.settings.temperature:
        names -= {"top_p", "seed"}
    body = _wire_settings(request, names) | {"stream": False}
    prompt = request.prompt
    if not isinstance(prompt, Chat):
        return body | {"prompt": prompt}
    body["messages"] = [as_openai(turn) for turn in prompt.messages]
    return body | ({"tools": prompt.tools} if prompt.tools else {})


def _batch_body(request: Request) -> dict[str, Any]:
    """The request as it was written. It gains only settings that the job sets and it lacks."""
    added = _wire_settings(request, request.settings.model_fields_set)
    if "max_completion_tokens" in request.body:
        added.pop("max_tokens", None)
    body = added | request.body
    system, turns = request.settings.system, body.get("messages")
    if (
        system is not None
        and isinstance(turns, list)
        and turns[0].get("role") not in ("system", "developer")
    ):
        body["messages"] = [{"role": "system", "content": system}, *turns]
    if body.get("stream"):  # A batch's result holds whole replies.
        body["stream"] = False
        body.pop("stream_options", None)
    return body


def _parse_reply(request: Request, reply: dict[str, Any]) -> Answer:
    samples, usage = (
        [_parse_choice(request, each) for each in reply["choices"]],
        reply.get("usage") or {},
    )
    return dataclasses.replace(
        samples[0],
        prompt_tokens=int(usage.get("prompt_tokens") or 0),
        completion_tokens=int(usage.get("completion_tokens") or 0),
        raw=reply,
        samples=samples if len(samples) > 1 else None,
    )


def _parse_choice(request: Request, choice: dict[str, Any]) -> Answer:
    answer = Answer(request, finish_reason=choice.get("finish_reason") or "stop")
    if scored := request.settings.logprobs and choice.get("logprobs"):
        values = scored.get("token_logprobs") or [
            each["logprob"] for each in scored["content"] or ()
        ]
        answer.logprob = math.fsum(filter(None, values))
    if not isinstance(request.prompt, Chat):
        answer.text = choice["text"] or ""
        return answer
    message = choice["message"] or {}
    content = message.get("content") or ""  # A reply of tool calls or of reasoning alone has none.
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    answer.tool_calls = message.get("tool_calls")
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        answer.reasoning, answer.text = reasoning, content
    else:
        answer.reasoning, answer.text = split_generated(content)
    return answer
