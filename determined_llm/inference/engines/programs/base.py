"""What the engine must know of a server's program, and probes of the settings that it applies.

A *probe* is a small request whose answer shows whether the server applies a setting. A *body* is a
request's JSON in OpenAI's form, as `wire.body_of` writes it.
"""

import io
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import requests as http
from PIL import Image

from determined_llm.config.inference import Generation
from determined_llm.data.pictures.files import picture_of
from determined_llm.inference.engines import wire
from determined_llm.inference.requests import Answer, Request
from determined_llm.rendering.messages import Message, with_reasoning
from determined_llm.rendering.pictures import MARKER
from determined_llm.rendering.records import Chat
from determined_llm.rendering.templates import QUESTION, REPLY

_PROBE_PROMPT = "Write a list of random words: lamp, river, blue, lamp, river, blue, lamp,"
_PROBE_TOKENS = 24
# Some arguments of a template act only on the reasoning of an earlier reply.
_PROBE_CHAT = Chat([QUESTION, with_reasoning(REPLY, "Hm."), QUESTION])
# A template may take only a few values for an argument, as for `reasoning_effort`.
_OTHER_VALUES = ("low", "high", "a text of quite another length")
_COLOUR_QUESTION = "Name the colour of this picture in one word."
_PROBE_PICTURE_SIZE = (224, 224)


class Connection(NamedTuple):
    """The ways in which a `Program` reaches its server. Both functions retry during an outage."""

    url: str
    """The job's `engine.url`, which usually ends with `/v1`."""
    model: str
    fetch: Callable[[str, dict[str, Any] | None], http.Response]
    """Posts JSON to an address, or gets the address if there is no JSON."""
    ask: Callable[[Request], Answer]
    """Sends a request, without checking its settings first."""

    @property
    def root(self) -> str:
        """Return the address below which a program has its own routes."""
        return self.url.removesuffix("/v1")


class UnappliedError(Exception):
    """The server would not apply the `generation` setting `key`. The message says why."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(reason)
        self.key = key


class UnansweredError(Exception):
    """The server cannot answer this row, and a retry would not help. The message says why."""


def json_in(response: http.Response) -> dict[str, Any]:
    """Return the JSON object in a successful response, and an empty one for any other response."""
    try:
        found = response.json() if response.ok else None
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}


def _colour_chat(colour: str | None) -> Chat:
    """Return a question about a picture of one colour. With None, the picture is left out."""
    turn: Message = {"role": "user", "content": _COLOUR_QUESTION}
    if colour:
        file = io.BytesIO()
        Image.new("RGB", _PROBE_PICTURE_SIZE, colour).save(file, "png")
        turn["content"] = MARKER + _COLOUR_QUESTION
        turn["pictures"] = [picture_of(file.getvalue(), "the probe")]
    return Chat([turn])


class Program:
    """A server that applies a body as it is. Subclasses adapt this. Any thread may call it."""

    gives_one_sample = False
    """Whether each of a row's `n` samples needs a request of its own."""
    omits_stop_logprobs = False
    """Whether a reply lacks the log-probabilities of the tokens that hold a stop text."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()
        self._reasons_by_probe: dict[str, str | None] = {}

    def check(self, request: Request) -> None:
        """Raise `UnappliedError` if the server would not apply one of the request's settings."""

    def why_no_pictures(self, request: Request) -> str | None:
        """Return why the model would not see this request's pictures, or None if it would."""
        return self._reason("pictures", lambda: self._probe_pictures(request))

    def translate(self, request: Request, body: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """Return the address and the JSON to post for a body. This may raise `UnansweredError`."""
        return f"{self._connection.url}/{wire.endpoint_of(request)}", body

    def as_openai(self, request: Request, reply: dict[str, Any]) -> dict[str, Any]:
        """Return a successful reply in OpenAI's form. This may raise `UnansweredError`."""
        return reply

    def is_row_at_fault(self, response: http.Response) -> bool:
        """Return whether a response refuses the request itself, so that a retry would not help."""
        return response.status_code in (400, 413, 422)

    def _require(self, key: str, probe: Callable[[], str | None], value: object = None) -> None:
        """Raise `UnappliedError` if `probe` gives a reason. It runs once for a key and a value."""
        reason = self._reason(f"{key}={value!r}", probe)
        if reason:
            raise UnappliedError(key, reason)

    def _reason(self, name: str, probe: Callable[[], str | None]) -> str | None:
        """Return what the probe of this name gives. It runs only the first time."""
        with self._lock:
            if name not in self._reasons_by_probe:
                self._reasons_by_probe[name] = probe()
            return self._reasons_by_probe[name]

    def _probe_pictures(self, request: Request) -> str | None:
        """Return a reason to refuse pictures, unless one makes a prompt longer.

        If the server counts no tokens, two pictures must get different answers instead.
        """
        # Some models refuse a temperature of 0, or a short limit, and the job's own suit them.
        own = request.settings.model_dump(include={"max_new_tokens", "temperature"})

        def ask(colour: str | None) -> Answer:
            return self._connection.ask(Request(0, _colour_chat(colour), Generation(**own)))

        red = ask("red")
        if red.error:
            return f"refuses a request with one ({red.error.partition(': ')[2]})"
        if red.prompt_tokens:
            is_seen = red.prompt_tokens > ask(None).prompt_tokens
        else:
            is_seen = red.first.text != ask("blue").first.text
        return None if is_seen else "ignores pictures"

    def _check_template_arguments(self, request: Request) -> None:
        """Raise `UnappliedError` unless each of the request's arguments can change a prompt."""
        chat = request.prompt
        arguments = request.settings.template_arguments
        if not isinstance(chat, Chat) or not arguments:
            return
        for name, value in arguments.items():

            def probe(name: str = name) -> str | None:
                chats = [Chat([QUESTION]), _PROBE_CHAT, chat]
                if any(self._changes_prompt(each, arguments, name) for each in chats):
                    return None
                return "does not pass it to the chat template, or the template does not read it"

            self._require(f"template_arguments.{name}", probe, value)

    def _changes_prompt(self, chat: Chat, arguments: dict[str, Any], name: str) -> bool:
        """Return whether the chat's prompt changes with the argument `name`."""
        given = self._prompt_of(chat, arguments)
        if given is None:
            return False
        value = arguments[name]
        other_values = [not value] if isinstance(value, bool) else _OTHER_VALUES
        variants = [arguments | {name: other} for other in other_values]
        variants.append({key: each for key, each in arguments.items() if key != name})
        return any(self._prompt_of(chat, variant) not in (None, given) for variant in variants)

    def _prompt_of(self, chat: Chat, arguments: dict[str, Any]) -> object:
        """Return what the server shows of a chat's prompt, or None if it refuses the request.

        OpenAI's API shows only the number of tokens.
        """
        settings = Generation(max_new_tokens=1, template_arguments=arguments or None)
        answer = self._connection.ask(Request(0, chat, settings))
        return None if answer.error else answer.prompt_tokens

    def _translated_probe(
        self, chat: Chat, arguments: dict[str, Any]
    ) -> tuple[str, dict[str, Any]]:
        """Return what `translate` gives for a chat with these template arguments."""
        settings = Generation(max_new_tokens=1, template_arguments=arguments or None)
        request = Request(0, chat, settings)
        body = wire.body_of(request, wire.Dialect()) | {"model": self._connection.model}
        return self.translate(request, body)

    def _check_penalty(self, request: Request) -> None:
        """Raise `UnappliedError` unless extreme repetition penalties give different answers."""

        def probe() -> str | None:
            variants = [{"repetition_penalty": penalty} for penalty in (0.01, 2)]
            return self._compare_answers(request, variants, must_differ=True)

        self._require("repetition_penalty", probe)

    def _check_truncation(self, request: Request, key: str) -> None:
        """Raise `UnappliedError` unless `top_k` or `min_p` at 1 makes the seed irrelevant."""

        def probe() -> str | None:
            variants = [{key: 1, "temperature": 2, "seed": seed} for seed in range(3)]
            return self._compare_answers(request, variants, must_differ=False)

        self._require(key, probe)

    def _compare_answers(
        self, request: Request, variants: list[dict[str, Any]], *, must_differ: bool
    ) -> str | None:
        """Send a probe with each of these settings, and return a reason to refuse them, or None.

        Either all answers must differ, or at least two must agree. One may stray, since a server's
        rounding depends on its batch. The probe is a chat if `request` is one.
        """
        is_chat = isinstance(request.prompt, Chat)
        prompt = Chat([{"role": "user", "content": _PROBE_PROMPT}]) if is_chat else _PROBE_PROMPT
        distinct = set()
        for variant in variants:
            settings = Generation(max_new_tokens=_PROBE_TOKENS, **variant)
            probe = Request(0, prompt, settings)
            answer = self._connection.ask(probe)
            if answer.error:
                failure = answer.error.removeprefix(f"{probe.where}: ")
                return f"refuses a request with it ({failure})"
            distinct.add((answer.first.reasoning, answer.first.text))
        all_differ = len(distinct) == len(variants)
        return None if all_differ == must_differ else "ignores it"
