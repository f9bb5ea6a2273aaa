"""The engine that asks an OpenAI-compatible server.

This module sends requests, retries them and classifies failures. `wire` handles their JSON,
and `programs` adapts it to the program that the server runs.
A *row* is the input record that a request came from. An `Outage` is an error that ends the job, but
after which the same job can be run again and resume.
"""

import concurrent.futures
import dataclasses
import functools
import json
import os
import threading
import time
from typing import Any

import pydantic_core
import requests as http
import urllib3

from determined_llm.config.engines import EngineConfig
from determined_llm.inference import tool_choice
from determined_llm.inference.engines import Optimization, mending, programs, tool_names, wire
from determined_llm.inference.engines.programs.base import (
    Connection,
    Program,
    UnansweredError,
    UnappliedError,
)
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.requests import Answer, Request, ServerReply
from determined_llm.inference.schemas import follows
from determined_llm.utils.errors import Outage, UserError
from determined_llm.utils.outages import BUSY_STATUSES

_CONCURRENCY = 16
_SECONDS_TO_CONNECT = 10
_SECONDS_TO_ANSWER = 1800
_SECONDS_IN_A_POLL = 0.5
_LONGEST_BACKOFF = 60
_LONGEST_RETRY_AFTER = 900
# If the last attempt ends with one of these statuses, the server is up but fails on this row.
# Status 200 counts here only if the body was not a valid answer.
_CRASHED_ON_ROW = (200, 500)
_RESUME = "Finished rows are kept, and the same command sends the others."


class _RowCrashes(Outage):
    """The server failed on every try of one row. It may still answer other rows."""


class ServerEngine:
    """An `Engine` that sends each request from a thread, `engine.batch_size` at a time.

    A row on which the server keeps crashing gets no answer, unless `engine.server_errors` is
    `record`. The other rows go on, and `poll` raises an `Outage` once none of them is left. It
    raises earlier if more rows crash consecutively than can run at a time.
    """

    default_concurrency = _CONCURRENCY

    def __init__(self, settings: EngineConfig, model: InferenceModel) -> None:
        self.optimizations: dict[str, Optimization] = {}
        self._settings = settings
        self._model_name = str(model.settings.name)
        self._url = str(settings.url).rstrip("/")
        self._key = _api_key(settings)
        self._concurrency = settings.batch_size or self.default_concurrency
        self._max_pixels = model.images.max_pixels
        self._dialect = wire.Dialect()
        self._known_program: Program | None = None
        self._program_lock = threading.Lock()

        self._session = http.Session()  # The threads share one pool of open connections.
        pool = http.adapters.HTTPAdapter(pool_maxsize=self._concurrency)
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, pool)
        self._threads = concurrent.futures.ThreadPoolExecutor(self._concurrency)
        self._running: set[concurrent.futures.Future[Answer]] = set()
        self._closed = threading.Event()

        self._has_answered = False
        self._quiet_until = 0.0  # No request is sent before this moment of `time.monotonic`.
        self._crashes: list[_RowCrashes] = []
        self._consecutive_crashes = 0
        self._fault: BaseException | None = None  # The next poll raises it.

    def has_room(self) -> bool:
        """Return whether a thread is free, and the job is not about to fail."""
        is_failing = self._fault is not None or self._is_broken()
        return len(self._running) < self._concurrency and not is_failing

    def submit(self, request: Request) -> None:
        """Send a request as soon as a thread is free."""
        self._running.add(self._threads.submit(self._answer, request))

    def poll(self) -> list[Answer]:
        """Wait up to half a second for answers, and return those that have come.

        A failure is raised by the poll after the one that met it, so that the caller first gets
        the answers that came with it.
        """
        if self._fault is not None:
            raise self._fault
        if self._crashes and (self._is_broken() or not self._running):
            raise Outage(
                f"{self._url} kept failing on {len(self._crashes)} row(s), such as "
                f"{self._crashes[0]} {_RESUME} If the rows are at fault, set "
                "`engine.server_errors: record`."
            )
        done, self._running = concurrent.futures.wait(
            self._running, _SECONDS_IN_A_POLL, concurrent.futures.FIRST_COMPLETED
        )
        answers = []
        for future in done:
            error = future.exception()
            if error is None:
                answers.append(future.result())
                self._consecutive_crashes = 0
            elif isinstance(error, _RowCrashes):
                self._crashes.append(error)
                self._consecutive_crashes += 1
            elif self._fault is None:
                self._fault = error
        return answers

    def close(self) -> None:
        """End all waits between tries, and send nothing more. Replies under way are dropped."""
        self._closed.set()
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._session.close()

    def _is_broken(self) -> bool:
        """Return whether so many rows crashed consecutively that the server must be at fault."""
        return self._consecutive_crashes > self._concurrency

    @property
    def _program(self) -> Program:
        """The server's program. The first thread that needs it asks the server."""
        with self._program_lock:
            if self._known_program is None:
                self._known_program = programs.recognize(self._connection())
            return self._known_program

    def _connection(self) -> Connection:
        return Connection(self._url, self._model_name, self._fetch, self._ask)

    def _answer(self, request: Request) -> Answer:
        """Answer a request with all its settings applied. This runs in a thread.

        A setting that the server would not apply fails a batch request that holds it, and
        otherwise ends the job.
        """
        if request.problem:
            return Answer(request, error=request.problem)
        try:
            tool_choice.forced_tools(request)
        except UserError as error:  # The row lacks the tool, which is no reason to end the job.
            return Answer(request, error=str(error))
        program = self._program
        if request.pictures and (reason := program.why_no_pictures(request)):
            raise UserError(
                f"hyperparameters.engine.url: {request.where} has a picture, and {self._url} "
                f"{reason}. Serve a model that reads pictures, or use the local engine."
            )
        ask = functools.partial(
            mending.stopping_in_content,
            ask=self._ask,
            omits_stop_logprobs=program.omits_stop_logprobs,
        )
        try:
            program.check(request)
        except UnansweredError as error:
            return Answer(request, error=f"{request.where}: {error}")
        except UnappliedError as error:
            problem = f"{self._url} {error}. Remove it, or use another engine."
            if not _is_from_body(request, error.key):
                raise UserError(f"hyperparameters.generation.{error.key}: {problem}") from None
            return Answer(request, error=f"{request.where}: `{error.key}`: {problem}")
        answer = (
            mending.sample_by_sample(request, ask) if program.gives_one_sample else ask(request)
        )
        if not request.body and not answer.error:  # A batch request's reply is handed on as it is.
            flaw = _flaw_in(answer)
            if flaw:
                return Answer(request, error=f"{request.where}: {flaw}")
        return dataclasses.replace(answer, request=request)

    def _fetch(self, url: str, body: dict[str, Any] | None) -> http.Response:
        """Post `body` to one of the program's own routes, or get the route if there is no body."""
        tries = self._settings.retries + 1
        for attempt in range(tries):
            self._wait(min(2**attempt - 1, _LONGEST_BACKOFF))
            try:
                response = self._send(url, body)
            except http.RequestException as error:
                failure = type(error).__name__
                continue
            if response.status_code == 401 and self._known_program:
                raise self._misconfigured(response)
            # Servers answer with 500 or 501 if a template fails, or if they lack the route.
            if response.status_code not in BUSY_STATUSES - {500, 501}:
                return response
            failure = self._quote(response)
            self._note_retry_after(response)
        raise Outage(f"{self._url} failed {tries} times ({failure}). {_RESUME}")

    def _ask(self, request: Request) -> Answer:
        """Send one request until it has an answer or no try is left."""
        tries = self._settings.retries + 1
        for attempt in range(tries):
            self._wait(min(2**attempt - 1, _LONGEST_BACKOFF))
            try:
                response = self._post(request)
                answer = self._read(request, response)
            except http.RequestException as error:
                status = None
                failure = type(error).__name__
                continue
            except wire.AbortedError:
                status = None
                failure = "it aborted the answer"
                continue
            except UnansweredError as error:
                return Answer(request, error=f"{request.where}: {error}")
            if answer:
                return answer
            status = response.status_code
            failure = self._quote(response)
            self._note_retry_after(response)
        if status not in _CRASHED_ON_ROW:
            raise Outage(f"{self._url} failed {tries} times ({failure}). {_RESUME}")
        refusal = self._refusal(request, response)
        if self._settings.server_errors == "record":
            return refusal
        raise _RowCrashes(refusal.error)

    def _wait(self, seconds: float) -> None:
        """Sleep for `seconds`, or until a `Retry-After` delay has passed if that is later.

        Raises `Outage` as soon as the engine is closed.
        """
        earliest = time.monotonic() + seconds
        while not self._closed.is_set():
            left = max(earliest, self._quiet_until) - time.monotonic()
            if left <= 0:
                return
            self._closed.wait(left)
        raise Outage("The job has ended.")

    def _note_retry_after(self, response: http.Response) -> None:
        """Make all threads honour a `Retry-After` header, since a rate limit holds for all rows."""
        try:
            seconds = urllib3.Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
        except urllib3.exceptions.InvalidHeader:
            return
        if seconds > _LONGEST_RETRY_AFTER:
            raise Outage(f"{self._url} asks for a wait of {seconds / 60:.0f} minutes. {_RESUME}")
        self._quiet_until = max(self._quiet_until, time.monotonic() + seconds)

    def _post(self, request: Request) -> http.Response:
        """Send a request. If a refusal shows that the server wants another form, send that."""
        body = self._body_or_row_error(request)
        while True:
            response = self._send(*self._program.translate(request, body))
            if not self._program.is_row_at_fault(response):
                return response
            self._dialect.learn_from(response.text)
            adapted = self._body_or_row_error(request)
            if adapted == body:
                return response
            body = adapted

    def _send(self, url: str, body: dict[str, Any] | None) -> http.Response:
        return self._session.request(
            "GET" if body is None else "POST",
            url,
            json=body,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=(_SECONDS_TO_CONNECT, _SECONDS_TO_ANSWER),
        )

    def _body_or_row_error(self, request: Request) -> dict[str, Any]:
        """Return `_body_of`. A picture that has gone bad since its row was read fails that row."""
        try:
            return self._body_of(request)
        except UserError as error:
            if isinstance(error, Outage) or not request.pictures:
                raise
            raise UnansweredError(str(error)) from None

    def _body_of(self, request: Request) -> dict[str, Any]:
        body = wire.body_of(request, self._dialect, self._max_pixels)
        body["model"] = self._model_name
        return body if self._dialect.takes_dots else tool_names.without_dots(request, body)

    def _answer_in(self, request: Request, reply: dict[str, Any]) -> Answer:
        """Read a successful reply, and raise as `wire.answer_in` does."""
        reply = self._program.as_openai(request, reply)
        if not self._dialect.takes_dots:
            reply = tool_names.with_dots(request, reply)
        return wire.answer_in(request, reply)

    def _read(self, request: Request, response: http.Response) -> Answer | None:
        """Return the answer in a response, or None if the request is worth sending again."""
        if self._program.is_row_at_fault(response):
            return self._refusal(request, response)
        if response.status_code in BUSY_STATUSES:
            return None
        if not response.ok:
            raise self._misconfigured(response)
        try:
            answer = self._answer_in(request, response.json())
        except UserError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError):
            # Some gateways report an error in the body of a response with status 200.
            if self._has_answered or '"error"' in response.text:
                return None
            raise UserError(
                f"{self._url} does not answer as OpenAI's API does. Check `engine.url`."
            ) from None
        self._has_answered = True
        if not request.body:
            self._refuse_ignored_settings(answer)
        return answer

    def _misconfigured(self, response: http.Response) -> UserError:
        return UserError(
            f"{self._url}: {self._quote(response)} Check `engine.url`, "
            "`engine.key_variable` and the model's name."
        )

    def _refuse_ignored_settings(self, answer: Answer) -> None:
        """Raise UserError if the server ignored `n` or `logprobs`.

        Servers silently ignore settings that they do not support.
        """
        settings = answer.request.settings
        if len(answer.samples) != settings.n:
            key = "n"
        elif settings.logprobs and any(s.text and s.logprob is None for s in answer.samples):
            key = "logprobs"
        else:
            return
        raise UserError(f"hyperparameters.generation.{key}: {self._url} ignores it. Remove it.")

    def _refusal(self, request: Request, response: http.Response) -> Answer:
        """Return the failed answer for a response in which the server refuses the row."""
        text = self._without_key(response.text)
        try:
            body = json.loads(text)
        except ValueError:
            body = None
        if not isinstance(body, dict):
            body = {"error": {"message": text}}
        elif isinstance(body.get("error"), str):
            body = body | {"error": {"message": body["error"]}}
        return Answer(
            request,
            error=f"{request.where}: {self._quote(response)}",
            server_reply=ServerReply(response.status_code, body),
        )

    def _quote(self, response: http.Response) -> str:
        text = " ".join(self._without_key(response.text).split())
        return f"the server said {response.status_code}: {text:.300}"

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def _api_key(settings: EngineConfig) -> str:
    """Return the key in the variable that the job names, or "" if the job names none."""
    if not settings.key_variable:
        return ""
    key = os.environ.get(settings.key_variable, "").strip()
    if not key:
        raise UserError("hyperparameters.engine.key_variable: that variable is not set.")
    return key


def _is_from_body(request: Request, key: str) -> bool:
    """Return whether a batch request's own body holds this key of `generation`."""
    is_argument = key.startswith("template_arguments.")
    return ("chat_template_kwargs" if is_argument else key) in request.body


def _flaw_in(answer: Answer) -> str | None:
    """Return how an answer fails `logprobs`, `tool_choice` or `json_schema`, or else None."""
    settings = answer.request.settings
    if settings.logprobs and any(sample.logprob is None for sample in answer.samples):
        return "the server gave no log-probability for an answer without text."
    if not all(tool_choice.is_followed(answer.request, sample) for sample in answer.samples):
        return "the server's answer does not follow `tool_choice`."
    schema = settings.json_schema
    if isinstance(schema, dict):
        for sample in answer.samples:
            text = sample.text
            if not (_begins_json(text) if sample.is_truncated else follows(schema, text)):
                return "the server's answer does not follow the schema."
    return None


def _begins_json(text: str) -> bool:
    """Return whether a truncated text may be the beginning of JSON, perhaps in a code block."""
    text = text.lstrip()
    if "```json".startswith(text):
        return True
    try:
        pydantic_core.from_json(text.removeprefix("```json"), allow_partial=True)
    except ValueError as error:
        return str(error).startswith("EOF while parsing")
    return True
