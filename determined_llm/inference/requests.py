"""What engines take and give."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from determined_llm.config.inference_settings import Generation
from determined_llm.rendering.records import Chat

Prompt = Chat | str | list[int]


@dataclasses.dataclass
class Request:
    number: int
    """The row's place in the input, from 0."""
    prompt: Prompt
    settings: Generation
    fields: dict[str, Any] = dataclasses.field(default_factory=dict)
    reference: str | None = None
    """The answer that the row itself holds."""
    reference_calls: list[dict[str, Any]] | None = dataclasses.field(default=None, kw_only=True)
    """The tool calls of that answer."""
    problem: str | None = None
    """Why the row cannot be answered."""
    body: dict[str, Any] = dataclasses.field(default_factory=dict)
    """That of a batch request."""
    templated: bool = False
    """Whether a prompt of tokens ends where a chat template's reply begins."""
    rejected: Chat | None = None
    """For a reward model, the other side of a pair."""
    seed: int | None = None
    """For its random numbers. By default it follows from the settings' seed and `number`."""
    wants_entropy: bool = False
    listener: Callable[[str | None, str], None] | None = None
    """The local engine gives it the reasoning and the answer so far, after each token."""

    @property
    def where(self) -> str:
        return f"row {self.number + 1}"

    @property
    def choices(self) -> tuple[str, ...]:
        listed = self.settings.choices or []
        assert isinstance(listed, list), "`inference/settings.py` reads any other form"
        return tuple(listed)

    @property
    def wants_reply(self) -> bool:
        """Whether the answer is an assistant's turn, and not the continuation of a text."""
        return self.templated or isinstance(self.prompt, Chat)

    @property
    def row_seed(self) -> int:
        if self.seed is not None:
            return self.seed
        if "seed" in self.body:
            return self.settings.seed
        return (self.settings.seed * 1_000_003 + self.number) % 2**31


@dataclasses.dataclass
class Answer:
    request: Request
    text: str = ""
    finish_reason: str = "stop"
    prompt_tokens: int = 0
    completion_tokens: int = 0
    error: str | None = None
    tokens: list[int] | None = None
    """From the local engine: all that it generated, with any token that ended the answer."""
    raw: dict[str, Any] | None = None
    """A server's whole reply."""
    tool_calls: Any = None
    reasoning: str | None = None
    """What the model thought first. `text` is then the answer alone."""
    status: int | None = None
    """The HTTP status with which a server refused the row. `raw` then holds its reply."""
    logprob: float | None = None
    entropy: float = 0.0
    """If it was asked for: the sum over its tokens, at the temperature."""
    token_logprobs: list[tuple[str, float]] | None = None
    probabilities: dict[str, float] | None = None
    """Each choice's share."""
    scores: list[float] | None = None
    """A reward model's, of the prompt and of any rejected side."""
    samples: "list[Answer] | None" = None
    """All of them, if several were asked for. This answer is then the first."""

    @property
    def is_cut(self) -> bool:
        """Whether it ran out of tokens."""
        return self.finish_reason == "length"

    @property
    def is_cut_in_reasoning(self) -> bool:
        return self.is_cut and bool(self.reasoning) and not self.text


class Engine(Protocol):
    paths: dict[str, tuple[object, str | None]]
    """The ways that it took, each with the reason if that is not the fastest."""

    def answers(self, requests: Iterator[Request]) -> Iterator[list[Answer]]:
        """Takes requests as it has room, and yields those it finished, often and in any order."""
