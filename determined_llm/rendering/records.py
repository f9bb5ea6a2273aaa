"""The standard forms of a data row (`Record`), and of a rendered chat (`MarkedChat`).

A token or span is "learned" if the loss is computed on it.

The validation split depends on a hash of each record. That hash covers the field names, and for a
`Pair` the `repr` of its chats. Renaming `Chat` or a field would therefore move rows between
training and validation.
"""

import dataclasses
from typing import Any, NamedTuple

from determined_llm.rendering.messages import Message, pictures_in
from determined_llm.rendering.pictures import Picture

IGNORE = -100
"""The label of a token that is not learned."""


@dataclasses.dataclass
class Text:
    """A plain document, all of which is learned."""

    text: str


@dataclasses.dataclass
class Chat:
    """A conversation, with the JSON schemas of the tools that the assistant may call."""

    messages: list[Message]
    tools: list[Any] | None = None

    @property
    def uses_tools(self) -> bool:
        """Whether the chat offers a tool, calls one, or holds a tool's result."""
        if self.tools:
            return True
        return any(turn.get("tool_calls") or turn["role"] == "tool" for turn in self.messages)

    @property
    def pictures(self) -> list[Picture]:
        """The pictures of all the turns, in order."""
        return pictures_in(self.messages)


@dataclasses.dataclass
class Tokens:
    """A row that the user has tokenized. A label is the token's id, or IGNORE."""

    input_ids: list[int]
    labels: list[int]


@dataclasses.dataclass
class Pair:
    """Two whole chats that share a prompt, of which the first has the better reply."""

    chosen: Chat
    rejected: Chat | None
    """None if the row's rejected reply is empty."""

    @property
    def chats(self) -> list[Chat]:
        """The chosen chat, and then the rejected one if there is one."""
        return [self.chosen] if self.rejected is None else [self.chosen, self.rejected]


Record = Text | Chat | Tokens | Pair

Span = tuple[int, int]
"""The start and the end of a part of a text, in characters."""


class MarkedText(NamedTuple):
    """The text of one example, as the chat template wrote it."""

    text: str
    spans: list[Span]
    """The parts of the text that are learned, in order."""
    pictures: tuple[Picture, ...] = ()
    """All the pictures of the chat. The text has the placeholders of the first few, or of all."""


class MarkedChat(NamedTuple):
    """The texts of all the examples that one chat gives."""

    sequences: list[MarkedText]
    remarks: set[str]
    """Things to report to the user, such as "lost_text". `tokens.accounts` has their messages."""
