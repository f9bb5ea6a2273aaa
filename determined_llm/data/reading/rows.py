"""What every reader yields, and the limits that all of them keep."""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, TextIO

from determined_llm.utils.errors import UserError

MAX_ROW_CHARACTERS = 32 * 2**20
MAX_NESTING = 64

IsHeader = Callable[[Collection[str]], bool]
"""Tells whether some column names make a layout that can be used."""


class Row(NamedTuple):
    where: str
    """The file and the line or row, for messages."""
    fields: dict[str, Any]
    problem: str | None = None
    """Why it could not be read, if the rows after it can."""
    as_saved: dict[str, Any] | None = None
    """All that the file holds for the row, where that is more than `fields`."""
    joins_lines: bool = False
    """Whether quotes made it of several lines of a table, each of which looks like a row."""


class TextPiece(NamedTuple):
    """Part of a plain text file, which is one document however long it is."""

    where: str
    text: str
    first: bool
    last: bool


def normal_name(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip().lower())


def too_large(where: str) -> UserError:
    return UserError(
        f"{where}: this row is longer than {MAX_ROW_CHARACTERS:,} characters. "
        "Look for an unclosed quote or bracket, or split the row."
    )


def too_deep(where: str) -> UserError:
    return UserError(f"{where}: this row nests deeper than {MAX_NESTING} levels. Flatten it.")


def read_lines(stream: TextIO, name: str) -> Iterator[str]:
    """As iterating does, but an endless line is refused before it fills the memory."""
    lines = iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 1), "")
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large(f"{name}, line {number}")
        yield line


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
