"""What an engine takes and gives: a `Request` goes in, and an `Answer` of `Sample`s comes out."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from determined_llm.config.inference import Generation
from determined_llm.rendering.example import Example
from determined_llm.rendering.messages import Message, Tool, ToolCall, from_openai
from determined_llm.rendering.pictures import Picture
from determined_llm.rendering.records import Chat
from determined_llm.utils.errors import UserError

Prompt = Chat | str | list[int] | Example
"""A chat to reply to, or text or token ids to continue. An `Example` is tokens plus any media."""

NOT_FINITE = "the model's logits are not finite."
"""An engine ends a request's error with these words if the model gave NaN or infinity.

The engine does not raise, because other ranks may be waiting for it. Its caller ends the job.
"""


class CacheHold:
    """Asks an engine to keep the KV cache of finished replies, because later turns may follow.

    Give one hold to all the requests of a conversation, and release it when the conversation ends.
    The weights must not change until then. An engine without a cache of its own ignores the hold.
    """

    def __init__(self) -> None:
        self.is_released = False
        self._on_release: list[Callable[[], None]] = []

    def on_release(self, free: Callable[[], None]) -> None:
        """Register an engine's function that frees what the engine keeps for this hold."""
        self._on_release.append(free)

    def release(self) -> None:
        """Free the cache. Call this on the thread that polls the engine. It may be repeated."""
        self.is_released = True
        while self._on_release:
            self._on_release.pop()()


@dataclasses.dataclass
class Request:
    """One prompt for an engine to answer, with the caller's data about its input row (record)."""

    number: int
    """The row's index in the input, counted from 0."""
    prompt: Prompt
    settings: Generation
    fields: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The columns of the input row. No engine reads them."""
    reference: str | None = None
    """The expected answer from the input row, to compare with the model's answer."""
    reference_calls: list[ToolCall] | None = dataclasses.field(default=None, kw_only=True)
    """The tool calls of the reference answer. An empty list says that no call is right."""
    tools: list[Tool] | None = dataclasses.field(default=None, kw_only=True)
    """The tools that a `templated` prompt offers. A chat holds its own: see `offered_tools`."""
    problem: str | None = None
    """Why the row cannot be answered. An engine gives this text back as the answer's error."""
    body: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The HTTP body that the row holds, if the row is in OpenAI's format for batch requests."""
    templated: bool = False
    """Whether a token prompt is a rendered chat, which ends where the assistant's reply begins."""
    rejected: Chat | None = None
    """The worse conversation of a pair, which a reward model scores as well as the prompt."""
    seed: int | None = None
    """The seed for sampling. By default it follows from the settings' seed and `number`."""
    wants_entropy: bool = False
    """Whether to fill in `Sample.entropy`. Requests that run together must agree on this, and
    must then have one temperature."""
    listener: Callable[[str | None, str], None] | None = None
    """The local engine calls this after each token, with the reasoning and the text so far."""
    hold: CacheHold | None = dataclasses.field(default=None, kw_only=True)
    """Set if a later turn may follow, whose request has the same hold and reuses the KV cache."""
    picture_folder: str | None = dataclasses.field(default=None, kw_only=True)
    """The folder at which the row's relative paths of pictures start, if it has any."""

    @property
    def where(self) -> str:
        """Return the row's name in an error message, such as "row 3"."""
        return f"row {self.number + 1}"

    @property
    def choices(self) -> tuple[str, ...]:
        """Return the texts that the answer must be one of, or `()` if it is unrestricted."""
        listed = self.settings.choices or []
        assert isinstance(listed, list), "`inference/settings.py` reads any other form"
        return tuple(listed)

    @property
    def pictures(self) -> list[Picture]:
        """Return the pictures in the prompt, in order."""
        if isinstance(self.prompt, Chat):
            return self.prompt.pictures
        if isinstance(self.prompt, Example):
            return [media.picture for media in self.prompt.media]
        return []

    @property
    def offered_tools(self) -> list[Tool] | None:
        """Return the tools that the model may call, or None if its reply is not read for calls.

        The list is empty if the row defines no tools, but its reference calls one.
        """
        if isinstance(self.prompt, Chat) and self.prompt.tools:
            return self.prompt.tools
        if self.tools is None and self.reference_calls:
            return []
        return self.tools

    @property
    def wants_reply(self) -> bool:
        """Return whether the answer is an assistant's turn, and not the continuation of a text."""
        return self.templated or isinstance(self.prompt, Chat)

    @property
    def row_seed(self) -> int:
        """Return the seed to sample with.

        This is `seed` if it is set, or else the seed in the row's HTTP body if it has one.
        Otherwise it is derived from the job's seed and `number`, so that each row gets a different
        one.
        """
        if self.seed is not None:
            return self.seed
        if "seed" in self.body:
            return self.settings.seed
        return (self.settings.seed * 1_000_003 + self.number) % 2**31


def assistant_message(
    text: str, reasoning: str | None = None, tool_calls: list[ToolCall] | None = None
) -> Message:
    """Return an assistant's turn. It has reasoning and tool calls only where they are given."""
    message: Message = {"role": "assistant", "content": text}
    if reasoning is not None:
        message["reasoning_content"] = reasoning
    if tool_calls is not None:
        message["tool_calls"] = tool_calls
    return message


@dataclasses.dataclass
class Sample:
    """One reply that a model wrote or chose. A request asks for `settings.n` of them."""

    message: Message
    """The reply as an assistant's turn. The continuation of a raw text is its `content` too."""
    finish_reason: str = "stop"
    """OpenAI's word for why the reply ended. It is "length" if the tokens ran out, and otherwise
    "tool_calls" if the reply has any."""
    tokens: list[int] | None = None
    """The generated tokens, with any token that ended the reply. Not every server gives them."""
    logprob: float | None = None
    """The log-probability of the whole reply, if `settings.logprobs` asks for it."""
    token_logprobs: list[tuple[str, float]] | None = None
    """Each token's text and log-probability, if there are `tokens` and `logprobs` is set."""
    entropy: float = 0.0
    """The sum of the tokens' entropies at the temperature, if the request `wants_entropy`."""
    probabilities: dict[str, float] | None = None
    """Each choice's share of the probability, if the reply was picked among `settings.choices`."""
    has_malformed_call: bool = False
    """Whether the reply holds a call that cannot be read. It then has no `tool_calls` at all, and
    its text keeps them as they were written."""
    has_unfinished_call: bool = False
    """Whether the same holds for a reply that was truncated, which is not counted as malformed."""

    @property
    def turn(self) -> Message:
        """Return the reply as a turn of a `Chat`, in which a call's arguments are a dictionary."""
        return from_openai(self.message)

    @property
    def text(self) -> str:
        """Return what the model said, without its reasoning."""
        return self.message["content"]

    @property
    def reasoning(self) -> str | None:
        """Return what the model thought before it answered, if anything."""
        return self.message.get("reasoning_content")

    @property
    def tool_calls(self) -> list[ToolCall] | None:
        """Return the tool calls in OpenAI's form, with ids and arguments as JSON text, or None."""
        return self.message.get("tool_calls")

    @property
    def is_truncated(self) -> bool:
        """Return whether the reply was truncated at the token limit."""
        return self.finish_reason == "length"

    @property
    def is_truncated_in_reasoning(self) -> bool:
        """Return whether the reply was truncated while the model was still reasoning."""
        return self.is_truncated and bool(self.reasoning) and not self.text


class ServerReply(NamedTuple):
    """A server's HTTP response, which is copied unchanged into the output of a batch request."""

    status: int
    body: dict[str, Any]


@dataclasses.dataclass
class Answer:
    """An engine's result for one request: samples, or a reward model's scores, or an error."""

    request: Request
    samples: list[Sample] = dataclasses.field(default_factory=list)
    prompt_tokens: int = 0
    completion_tokens: int = 0
    """The number of tokens in all the samples together."""
    scores: list[float] | None = None
    """A reward model's score of the prompt, and then of `request.rejected` if there is one."""
    error: str | None = None
    """The error message if the request failed. It begins by naming the row."""
    server_reply: ServerReply | None = None

    @property
    def malformed_calls(self) -> int:
        """Return the number of samples that hold a malformed tool call."""
        return sum(sample.has_malformed_call for sample in self.samples)

    @property
    def first(self) -> Sample:
        """Return the first sample, or an empty one if the request failed or was only scored."""
        return self.samples[0] if self.samples else Sample(assistant_message(""))


def broken_model(problem: str) -> UserError:
    """Return the error that ends a job whose model gave logits that are not finite."""
    return UserError(
        f"{problem} Its weights are damaged or diverged, or they overflow in this precision. Use "
        "an earlier checkpoint, or set `model.dtype: float32`."
    )


def is_broken(answer: Answer) -> bool:
    """Return whether the answer failed because the model's logits were not finite."""
    return bool(answer.error and answer.error.endswith(NOT_FINITE))


def refuse_broken(answer: Answer) -> None:
    """Raise UserError if the logits were not finite, which is the model's fault, not the row's."""
    if is_broken(answer):
        raise broken_model(f"Cannot answer {answer.error}")
