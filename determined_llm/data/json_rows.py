"""Streams objects from JSON: one to a line, pretty-printed one after another, or in an array."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from determined_llm.data import rows
from determined_llm.data.rows import IsHeader, Row
from determined_llm.utils.errors import UserError

_READ_CHARACTERS = 2**18
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")  # Joined files keep their byte-order marks.
_NEXT_ROW = re.compile(r"\n(?=[^\s}\]])")
_LONGEST_LITERAL = len("-Infinity") + 3


class TypedNumber(float):
    """A JSON decimal that remembers how it was written, so that 1.50 stays 1.50 as text."""

    text: str

    def __new__(cls, text: str) -> "TypedNumber":
        number = super().__new__(cls, text)
        number.text = text
        return number


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, Any]:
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
    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream = stream
        self._name = name
        self._text = ""
        self._position = 0
        self._line = 1

    @property
    def where(self) -> str:
        return f"{self._name}, line {self._line}"

    def _read_more(self) -> bool:
        rest = self._text[self._position :]
        more = self._stream.read(max(_READ_CHARACTERS, len(rest)))
        if more:
            self._text, self._position = rest + more, 0
        return bool(more)

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            space = _BETWEEN_VALUES.match(self._text, self._position)
            assert space is not None
            self._move_to(space.end())
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def skip_row(self) -> None:
        """To the next line that is not the inside or the end of a pretty-printed object."""
        while not (found := _NEXT_ROW.search(self._text, self._position)):
            self._move_to(max(self._position, len(self._text) - 1))
            if not self._read_more():
                return self._move_to(len(self._text))
        self._move_to(found.end())

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                if len(self._text) - self._position > rows.MAX_ROW_CHARACTERS:
                    raise rows.too_large(self.where) from None
                cut_short = error.pos > len(self._text) - _LONGEST_LITERAL
                if (cut_short or error.msg.startswith("Unterminated")) and self._read_more():
                    continue
                line = self._line + self._text.count("\n", self._position, error.pos)
                later = f", seen on line {line}" if line != self._line else ""
                raise UserError(
                    f"{self.where}: not valid JSON ({error.msg.removesuffix(' at')}{later}). "
                    "Correct or remove the row."
                ) from None
            except RecursionError:
                raise rows.too_deep(self.where) from None
            except ValueError as error:
                raise UserError(f"{self.where}: {error}. Correct the row.") from None
            if end - self._position > rows.MAX_ROW_CHARACTERS:
                raise rows.too_large(self.where)
            self._move_to(end)
            return value


def read_json(stream: TextIO, name: str, is_header: IsHeader) -> Iterator[Row]:
    scanner = _Scanner(stream, name)
    while scanner.peek():
        if scanner.skip("["):
            yield from _array(scanner)
        else:
            where = scanner.where
            try:
                row = _row(scanner)
            except UserError as error:
                yield Row(where, {}, str(error))
                scanner.skip_row()
                continue
            lists = [value for value in row.fields.values() if _holds_rows(value, is_header)]
            if len(lists) == 1 and not is_header(row.fields):  # {"data": [rows]}
                for number, fields in enumerate(lists[0], 1):
                    yield Row(f"{row.where}, row {number}", fields)
            else:
                yield row
        scanner.skip(",")


def _array(scanner: _Scanner) -> Iterator[Row]:
    start, number, turns = scanner.where, 0, []
    while not scanner.skip("]"):
        if not scanner.peek():
            raise UserError(f"{start}: the array is never closed. Was the file cut short?")
        number += 1
        row = _row(scanner, f" (row {number})")
        if {"role", "content"} <= row.fields.keys():  # The array is one conversation.
            turns.append(row.fields)
        else:
            yield row
        scanner.skip(",")
    if turns:
        yield Row(start, {"messages": turns})


def _row(scanner: _Scanner, suffix: str = "") -> Row:
    where = scanner.where + suffix
    value = scanner.value()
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
