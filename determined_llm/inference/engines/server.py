"""The engine that asks an OpenAI-compatible server."""

import concurrent.futures
import itertools
import os
import threading
from collections.abc import Iterator
from typing import Any

import requests as http

from determined_llm.config import job
from determined_llm.data.layouts import Chat
from determined_llm.data.messages import as_openai
from determined_llm.inference.requests import Answer, Request
from determined_llm.utils.errors import Outage, UserError

_CONCURRENCY = 16
_SECONDS_TO_CONNECT, _SECONDS_TO_ANSWER = 10, 1800
_LONGEST_PAUSE = 60
_ROW_AT_FAULT = (400, 413, 422)
_JOB_AT_FAULT = (401, 403, 404, 405)


class ServerEngine:
    def __init__(self, settings: job.EngineConfig, model: str) -> None:
        self._settings, self._model, self._key = settings, model, ""
        self._has_answered, self._closed = False, threading.Event()
        self._url = str(settings.url).rstrip("/")
        if settings.key_variable:
            self._key = os.environ.get(settings.key_variable, "").strip()
            if not self._key:
                raise UserError("hyperparameters.engine.key_variable: that variable is not set.")

    def answers(self, requests: Iterator[Request]) -> Iterator[list[Answer]]:
        most = self._settings.batch_size or _CONCURRENCY
        threads = concurrent.futures.ThreadPoolExecutor(most)
        running: set[concurrent.futures.Future[Answer]] = set()
        try:
            while True:
                more = itertools.islice(requests, most - len(running))
                running |= {threads.submit(self._answer, request) for request in more}
                if not running:
                    return
                done, running = concurrent.futures.wait(running, 0.5, "FIRST_COMPLETED")
                yield [future.result() for future in done if not future.exception()]
                for future in done:
                    future.result()
        finally:
            self._closed.set()
            threads.shutdown(wait=False, cancel_futures=True)

    def _answer(self, request: Request) -> Answer:
        if request.problem:
            return Answer(request, error=request.problem)
        is_chat = isinstance(request.prompt, Chat)
        response = self._post("chat/completions" if is_chat else "completions", self._body(request))
        if not response.ok:
            return Answer(request, error=f"row {request.number + 1}: {self._said(response)}")
        try:
            reply = response.json()
            choice, usage = reply["choices"][0], reply.get("usage") or {}
            text = (choice["message"]["content"] if is_chat else choice["text"]) or ""
        except (ValueError, LookupError, TypeError):
            raise UserError(
                f"{self._url} does not answer as OpenAI's API does. Check `engine.url`."
            ) from None
        counts = (usage.get("prompt_tokens", 0), usage.get("completion_tokens", 0))
        return Answer(
            request,
            text,
            choice.get("finish_reason") or "stop",
            *counts,
            raw=reply,
            tool_calls=choice.get("message", {}).get("tool_calls"),
        )

    def _body(self, request: Request) -> dict[str, Any]:
        settings, prompt = request.settings, request.prompt
        body: dict[str, Any] = {
            "max_tokens": settings.max_new_tokens,
            "temperature": settings.temperature,
        }
        if settings.temperature:
            body |= {"top_p": settings.top_p, "seed": request.seed}
        body |= {key: value for key in ("top_k", "stop") if (value := getattr(settings, key))}
        if request.body:
            body = request.body | body
            body.pop("max_completion_tokens", None)
        elif isinstance(prompt, Chat):
            body["messages"] = [as_openai(turn) for turn in prompt.messages]
            body |= {"tools": prompt.tools} if prompt.tools else {}
        else:
            body["prompt"] = prompt
        return body | {"model": self._model, "stream": False}

    def _post(self, path: str, body: dict[str, Any]) -> http.Response:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        timeout = (_SECONDS_TO_CONNECT, _SECONDS_TO_ANSWER)
        for attempt in range(self._settings.retries + 1):
            if self._closed.wait(min(2**attempt - 1, _LONGEST_PAUSE)):
                raise Outage("The job has ended.")
            try:
                response = http.post(
                    f"{self._url}/{path}", json=body, headers=headers, timeout=timeout
                )
            except http.RequestException as error:
                failure = type(error).__name__
                continue
            if response.status_code in _JOB_AT_FAULT:
                raise UserError(
                    f"{self._url}: {self._said(response)} Check `engine.url`, "
                    "`engine.key_variable` and the model's name."
                )
            is_last = attempt == self._settings.retries
            # Else one row that a sound server fails on would stop every resume.
            crashes = is_last and response.status_code == 500 and self._has_answered
            self._has_answered |= response.ok
            if response.ok or response.status_code in _ROW_AT_FAULT or crashes:
                return response
            failure = self._said(response)
        raise Outage(
            f"{self._url} failed {attempt + 1} times ({failure}). Finished rows are kept. "
            "Run again once the server is back."
        )

    def _said(self, response: http.Response) -> str:
        text = response.text.replace(self._key, "[key]") if self._key else response.text
        return f"the server said {response.status_code}: {' '.join(text.split()):.300}"
