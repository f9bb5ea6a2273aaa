"""What every reader yields, and the limits that all of them keep."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from determined_llm.errors import UserError

MAX_ROW_CHARACTERS = 32 * 2**20
MAX_NESTING = 64

IsHeader = Callable[[Collection[str]], bool]
"""Tells whether some column names make a layout that can be used."""


class Row(NamedTuple):
    where: str
    """The file and the line or row, for messages."""
    fields: dict[str, Any]


class TextPiece(NamedTuple):
    """Part of a plain text file, which is one document however long it is."""

    where: str
    text: str
    first: bool
    last: bool


def too_large(where: str) -> UserError:
    return UserError(
        f"{where}: this row is longer than {MAX_ROW_CHARACTERS:,} characters. "
        "Look for an unclosed quote or bracket, or split the row."
    )


def too_deep(where: str) -> UserError:
    return UserError(f"{where}: this row nests deeper than {MAX_NESTING} levels. Flatten it.")


def check_nesting(value: Any, where: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return
    raise too_deep(where)
