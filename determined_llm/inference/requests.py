"""What engines take and give."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Protocol

from determined_llm.config.job import Generation
from determined_llm.data.layouts import Chat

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
    problem: str | None = None
    """Why the row cannot be answered."""
    body: dict[str, Any] = dataclasses.field(default_factory=dict)
    """That of a batch request."""

    @property
    def seed(self) -> int:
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
    raw: dict[str, Any] | None = None
    """A server's whole reply."""
    tool_calls: Any = None


class Engine(Protocol):
    def answers(self, requests: Iterator[Request]) -> Iterator[list[Answer]]:
        """Takes requests as it has room, and yields those it finished, often and in any order."""
