"""What a row becomes once its columns are understood: text, a chat, tokens, or a pair of chats."""

import dataclasses
from typing import Any

from determined_llm.rendering.messages import Message

IGNORE = -100
"""The label of a token that is not learned."""


@dataclasses.dataclass
class Text:
    text: str


@dataclasses.dataclass
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None


@dataclasses.dataclass
class Tokens:
    input_ids: list[int]
    labels: list[int]


@dataclasses.dataclass
class Pair:
    chosen: Chat
    rejected: Chat | None


Record = Text | Chat | Tokens | Pair
