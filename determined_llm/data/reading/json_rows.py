"""Streams objects from JSON: one to a line, pretty-printed one after another, or in an array."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from determined_llm.data.reading import rows
from determined_llm.data.reading.rows import IsHeader, Row
from determined_llm.utils.console import warn_once
from determined_llm.utils.errors import Outage, UserError
from determined_llm.utils.strict_json import TypedNumber

_READ_CHARACTERS = 2**18
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")  # Joined files keep their byte-order marks.
_JSON_LINES = re.compile(r"\.(jsonl|ndjson)(\.\w+)?$", re.IGNORECASE)
_LONGEST_LITERAL = len("-Infinity") + 3


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, Any]:
    """Make an object of its fields, and refuse a name that has two different values."""
    value = dict(pairs)
    if len(value) < len(pairs):
        for key, item in pairs:
            if item is not value[key] and item != value[key]:
                raise ValueError(f"the field `{key}` appears twice with different values")
    return value


def _constant(name: str) -> float | None:
    return None if name == "NaN" else float(name)  # pandas writes an empty cell as NaN.


_DECODER = json.JSONDecoder(
    parse_float=TypedNumber, parse_constant=_constant, object_pairs_hook=_without_repeats
)


class _Scanner:
    """Moves through a JSON file, holding only a window of its text, and counts lines on the way."""

    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream = stream
        self._name = name
        self._text = ""
        self._position = 0
        self.line = 1
        self.column = 0

    @property
    def where(self) -> str:
        return f"{self._name}, line {self.line}"

    def _read_more(self) -> bool:
        rest = self._text[self._position :]
        more = self._stream.read(max(_READ_CHARACTERS, len(rest)))
        if more:
            self._text = rest + more
            self._position = 0
        return bool(more)

    def _move_to(self, position: int) -> None:
        breaks = self._text.count("\n", self._position, position)
        if breaks:
            self.line += breaks
            self.column = position - self._text.rindex("\n", self._position, position) - 1
        else:
            self.column += position - self._position
        self._position = position

    def peek(self) -> str:
        """Move past white space, and return the next character, or "" at the file's end."""
        while True:
            space = _BETWEEN_VALUES.match(self._text, self._position)
            assert space is not None
            self._move_to(space.end())
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def skip(self, character: str) -> bool:
        """Move past `character` if it comes next, and return whether it did."""
        if self.peek() != character:
            return False
        self._move_to(self._position + 1)
        return True

    def skip_line(self) -> str:
        """Move to the line's end, and return its last character that is not white space."""
        last = ""
        start = self.column
        while True:
            end = self._text.find("\n", self._position)
            end = len(self._text) if end < 0 else end
            last = self._text[self._position : end].rstrip()[-1:] or last
            self._move_to(end)
            # Give up on a line that never ends.
            if self.column - start > 4 * rows.MAX_ROW_CHARACTERS:
                raise rows.too_large(self.where)
            if end < len(self._text) or not self._read_more():
                return last

    def skip_broken_row(self) -> int:
        """Move past a row that is not valid JSON, and return the number of its last line."""
        indent = self.column
        last_line = self.line
        if self.skip_line() not in ("{", "[", ","):
            return last_line
        # The row is pretty-printed. Keep skipping lines that are indented more than its first line,
        # or that begin with a quote or a closing bracket.
        while (first := self.peek()) and (self.column > indent or first in '"}]'):
            last_line = self.line
            self.skip_line()
        return last_line

    def value(self) -> Any:
        """Decode the next value and move past it. If it is invalid, raise and stay before it."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                if len(self._text) - self._position > rows.MAX_ROW_CHARACTERS:
                    raise rows.too_large(self.where) from None
                is_at_windows_end = error.pos > len(self._text) - _LONGEST_LITERAL
                may_go_on = is_at_windows_end or error.msg.startswith("Unterminated")
                if may_go_on and self._read_more():
                    continue
                raise UserError(self._describe_invalid(error)) from None
            except RecursionError:
                raise rows.too_deep(self.where) from None
            except ValueError as error:
                raise UserError(f"{self.where}: {error}. Correct the row.") from None
            if end - self._position > rows.MAX_ROW_CHARACTERS:
                raise rows.too_large(self.where)
            self._move_to(end)
            return value

    def _describe_invalid(self, error: json.JSONDecodeError) -> str:
        line = self.line + self._text.count("\n", self._position, error.pos)
        later = f", seen on line {line}" if line != self.line else ""
        prefix = self._text[self._position : self._position + 20].partition("\n")[0]
        return (
            f"{self.where}: not valid JSON ({error.msg.removesuffix(' at')}{later}). "
            f"Correct or remove the row that begins with {prefix!r}."
        )


def read_json(stream: TextIO, name: str, is_header: IsHeader) -> Iterator[Row]:
    """Yield the rows of the JSON or JSON Lines file `name`, without holding all of its text.

    The file holds objects one after another, arrays of objects, or an object that wraps its rows,
    as in `{"data": [...]}`. `is_header` tells by an object's field names whether it is a row.

    An array of `role`/`content` objects is one conversation, and gives one row with `messages`. An
    invalid top-level object is yielded as a row with no fields and its error in `problem`. An
    invalid object inside an array raises `UserError`.
    """
    scanner = _Scanner(stream, name)
    may_be_whole_file = not _JSON_LINES.search(name)
    while scanner.peek():
        if scanner.skip("["):
            yield from _array(scanner, is_header)
            scanner.skip(",")
        else:
            row = _row_or_problem(scanner)
            scanner.skip(",")
            is_whole_file = may_be_whole_file and not scanner.peek()
            yield from _unwrap(row, is_header, name, is_whole_file)
        may_be_whole_file = False


def _row_or_problem(scanner: _Scanner) -> Row:
    where = scanner.where
    first_line = scanner.line
    try:
        value = scanner.value()
    except Outage:
        raise
    except UserError as error:
        last_line = scanner.skip_broken_row()
        extent = f" It is taken to end on line {last_line}." if last_line > first_line else ""
        return Row(where, {}, problem=f"{error}{extent}")
    try:
        return _checked_row(value, where)
    except UserError as error:
        # Skip the rest of the line, which may be prose that merely begins with a number.
        if not isinstance(value, dict):
            scanner.skip_line()
        return Row(where, {}, problem=str(error))


def _unwrap(row: Row, is_header: IsHeader, name: str, is_whole_file: bool) -> Iterator[Row]:
    """Yield the rows inside an object like `{"data": [rows]}`, or else the object itself.

    An object with further fields is unwrapped only if it is the whole file.
    """
    keys = [key for key, value in row.fields.items() if _holds_rows(value, is_header)]
    if len(keys) != 1 or is_header(row.fields) or not (is_whole_file or len(row.fields) == 1):
        yield row
        return
    if len(row.fields) > 1:
        warn_once(f"{name}: the rows are those in `{keys[0]}`. The fields beside it are not read.")
    for number, fields in enumerate(row.fields[keys[0]], 1):
        yield Row(f"{row.where}, row {number}", fields)


def _array(scanner: _Scanner, is_header: IsHeader) -> Iterator[Row]:
    """Yield the rows of an array whose `[` has been read. An array of chat turns is one row."""
    start = scanner.where
    number = 0
    turns = []
    turn_characters = 0
    while not scanner.skip("]"):
        if not scanner.peek():
            raise UserError(f"{start}: the array is never closed. Was the file cut short?")
        number += 1
        where = f"{scanner.where} (row {number})"
        row = _checked_row(scanner.value(), where)
        if {"role", "content"} <= row.fields.keys() and not is_header(row.fields):
            turns.append(row.fields)  # The array is one conversation.
            turn_characters += len(str(row.fields))
            if turn_characters > rows.MAX_ROW_CHARACTERS:
                raise rows.too_large(start)
        else:
            yield row
        scanner.skip(",")
    if turns:
        yield Row(start, {"messages": turns})


def _checked_row(value: object, where: str) -> Row:
    if not isinstance(value, dict):
        raise UserError(f"{where}: expected an object with named fields, got {value!r:.60}.")
    rows.check_nesting(value, where)
    return Row(where, value)


def _holds_rows(value: object, is_header: IsHeader) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(item, dict) for item in value)
        and is_header(value[0])
    )
