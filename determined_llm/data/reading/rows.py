"""The types that all file readers yield, and the size limits that they enforce."""

import functools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, TextIO

from determined_llm.rendering.pictures import Picture
from determined_llm.utils.errors import UserError

MAX_ROW_CHARACTERS = 32 * 2**20
MAX_NESTING = 64

IsHeader = Callable[[Collection[str]], bool]
"""A function that tells whether some column names are ones that the job can use.

Readers ask it to find a table's header, and to find the list of rows in a JSON document.
"""


class Row(NamedTuple):
    """One row of a file, as named values, before anything is known of their meaning."""

    where: str
    """The file and the line or row, for messages, as in `chats.jsonl, line 7`."""
    fields: dict[str, Any]
    problem: str | None = None
    """The error message, if this row is unreadable. Readers set it if they can go on reading."""
    as_saved: dict[str, Any] | None = None
    """The row exactly as stored, if `fields` may omit something, such as an unnamed CSV column."""
    joins_lines: bool = False
    """Whether a CSV or TSV row spans several lines that each look like a row of their own.

    That usually means that stray quotes have merged separate rows.
    """
    file: str | None = None
    """The absolute path or the URL of the row's file, at whose folder relative paths start.

    If the row names such a folder itself, it is that folder with a slash at its end.
    """
    source: str | None = None
    """The JSON text of a `Source` that reads this row's file again, from any working folder."""
    pictures: Mapping[str | bytes, Picture] | None = None
    """Those of the row's pictures that have been read already, by the values that give them."""


class TextPiece(NamedTuple):
    """Part of a plain text file. The file is one document, however long it is."""

    where: str
    text: str
    first: bool
    """Whether the document begins with this piece."""
    last: bool
    """Whether the document ends with this piece."""


RowOrText = Row | TextPiece


@functools.lru_cache(1024)  # Every row has the same few names.
def normal_name(column: str) -> str:
    """Return the form in which column names are compared: `User Name` becomes `user_name`."""
    return re.sub(r"[\s-]+", "_", column.strip().lower())


def fold(text: str) -> str:
    """Normalize a text for duplicate detection: Unicode NFC, case folding, and single spaces."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def too_large(where: str) -> UserError:
    """Build the error to raise for a row of over `MAX_ROW_CHARACTERS`."""
    return UserError(
        f"{where}: this row is longer than {MAX_ROW_CHARACTERS:,} characters. "
        "Look for an unclosed quote or bracket, or split the row."
    )


def too_deep(where: str) -> UserError:
    """Build the error to raise for a row that nests deeper than `MAX_NESTING`."""
    return UserError(f"{where}: this row nests deeper than {MAX_NESTING} levels. Flatten it.")


def read_lines(stream: TextIO, name: str) -> Iterator[str]:
    """Yield the stream's lines, and raise `UserError` at one longer than `MAX_ROW_CHARACTERS`.

    Such a line is never read whole, so it cannot exhaust memory. `name` is for the message.
    """
    lines = iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 1), "")
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large(f"{name}, line {number}")
        yield line


def check_nesting(value: Any, where: str) -> None:
    """Refuse a dict or list that holds dicts and lists more than `MAX_NESTING` levels deep."""
    level = [value]
    for _ in range(MAX_NESTING):
        next_level = []
        for parent in level:
            children = parent.values() if isinstance(parent, dict) else parent
            for child in children:
                if isinstance(child, dict | list):
                    next_level.append(child)
        if not next_level:
            return
        level = next_level
    raise too_deep(where)
