"""Streams rows from CSV and TSV. Every cell is text, as it was typed."""

import csv
import itertools
from collections.abc import Iterator
from typing import NamedTuple, TextIO

from determined_llm.data import rows
from determined_llm.data.rows import IsHeader, Row
from determined_llm.utils.console import warn_once
from determined_llm.utils.errors import UserError

_LINES_ABOVE_HEADER = 30
_HEADER_CHARACTERS = 10_000
_DELIMITERS = ",;\t|"


class _Line(NamedTuple):
    """One of a file's first lines, as one delimiter splits it."""

    number: int
    delimiter: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def is_spaced(self) -> bool:
        """As in "a, b". In a header, this shows that the space belongs to the separator."""
        return any(cell.startswith(" ") and cell.strip() for cell in self.cells[1:])


def read_table(stream: TextIO, name: str, is_header: IsHeader, usual: str) -> Iterator[Row]:
    """`usual` is the delimiter that the file's ending suggests."""
    csv.field_size_limit(rows.MAX_ROW_CHARACTERS)
    lines = (line.removeprefix("\ufeff") for line in rows.read_lines(stream, name))
    top = _read_top(lines)
    first = _find_header(top, is_header, usual)
    if first is None:
        return
    if is_header(first.names):  # Else the caller names the columns that it misses.
        _check_titles(top[: first.number - 1], first, name, usual)
    rest = itertools.chain(top[first.number - 1 :], lines)
    records = _read_records(rest, first, name, first.is_spaced, checks_joins=True)
    header = _checked_header(*next(records))
    for cells, where in records:
        if [cell.strip() for cell in cells] == header:
            warn_once(f"{name}: lines that repeat the header are skipped.")
        elif any(map(str.strip, cells)):
            yield _row(header, cells, where, first.delimiter)


def read_table_as_version_1(
    stream: TextIO, name: str, is_header: IsHeader, usual: str
) -> Iterator[Row]:
    """For runs that the first release paused, which need its rows, faults included."""

    def split(number: int, text: str) -> _Line:
        opening = text[:_HEADER_CHARACTERS]
        splits = (
            _Line(number, delimiter, [cell.strip(' "\n') for cell in opening.split(delimiter)])
            for delimiter in usual + _DELIMITERS
        )
        return max(splits, key=lambda line: len(line.cells))

    csv.field_size_limit(rows.MAX_ROW_CHARACTERS)
    lines = rows.read_lines(stream, name)
    top = list(itertools.islice(lines, _LINES_ABOVE_HEADER))
    named = [line for line in itertools.starmap(split, enumerate(top, 1)) if line.names]
    first = max(named, key=lambda line: (is_header(line.names), len(line.names) > 1), default=None)
    if first is None:
        return
    is_spaced = f"{first.delimiter} " in top[first.number - 1].strip()
    rest = itertools.chain(top[first.number - 1 :], lines)
    records = _read_records(rest, first, name, is_spaced, checks_joins=False)
    header = _checked_header(*next(records))
    for cells, where in records:
        if any(map(str.strip, cells)) and [cell.strip() for cell in cells] != header:
            yield _row(header, cells, where, first.delimiter)


def _read_top(lines: Iterator[str]) -> list[str]:
    top = []
    for line in itertools.islice(lines, _LINES_ABOVE_HEADER):
        top.append(line)
        if len(line) > _HEADER_CHARACTERS:  # No title is this long.
            break
    return top


def _split(text: str, number: int, usual: str) -> list[_Line]:
    """By each delimiter, with the most cells first."""
    opening = text[:_HEADER_CHARACTERS].rstrip("\r\n")
    lines = []
    for delimiter in dict.fromkeys(usual + _DELIMITERS):
        cells = next(csv.reader([opening], delimiter=delimiter))
        lines.append(_Line(number, delimiter, [cell.strip('"') for cell in cells]))
    return sorted(lines, key=lambda line: -len(line.cells))


def _find_header(top: list[str], is_header: IsHeader, usual: str) -> _Line | None:
    def rank(line: _Line) -> tuple[bool, bool]:
        names = [name.strip('"') for name in line.names]
        # A title may be one word such as "Text", so a line of several names wins.
        return is_header(names), len(names) > 1

    candidates = []
    for number, text in enumerate(top, 1):
        splits = _split(text, number, usual)
        if splits[0].names:
            candidates.append(max(splits, key=rank))
    return max(candidates, key=rank, default=None)


def _check_titles(above: list[str], header: _Line, name: str, usual: str) -> None:
    """Lines above the header are skipped, unless they look like a table that began earlier."""
    lines = [_split(text, number, usual)[0] for number, text in enumerate(above, 1)]
    titles = [line for line in lines if line.names and not line.names[0].startswith("sep=")]
    like_rows = [
        line
        for line in titles
        if len(line.names) >= len(header.names) and (header.is_spaced or not line.is_spaced)
    ]
    touches = any(line.number == header.number - 1 for line in like_rows)
    if touches or sum(len(line.names) > 1 for line in like_rows) > 1:
        raise UserError(
            f"{name}: it is ambiguous whether line {like_rows[0].number} "
            f"({', '.join(like_rows[0].names):.80}) or line {header.number} "
            f"({', '.join(header.names):.80}) is the header. If the first, name its columns, as "
            "in `columns: {prompt: COLUMN}`. If the second, delete the lines above it."
        )
    if titles:
        warn_once(f"{name}: line {header.number} is the header. The lines above it are skipped.")


def _read_records(
    lines: Iterator[str], header: _Line, name: str, is_spaced: bool, checks_joins: bool
) -> Iterator[tuple[list[str], str]]:
    """The cells of the header and of each row, with their place."""
    taken: list[str] = []

    def take() -> Iterator[str]:
        size = 0
        for line in lines:
            size = size + len(line) if taken else len(line)
            if size > rows.MAX_ROW_CHARACTERS:
                raise rows.too_large(where)
            taken.append(line)
            yield line

    reader = csv.reader(take(), delimiter=header.delimiter, skipinitialspace=is_spaced, strict=True)
    while True:
        where = f"{name}, line {header.number + reader.line_num}"
        taken.clear()
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UserError(
                f"{where}: the quotes do not pair up ({error}). Put the whole cell in double "
                "quotes, and double each quote inside it."
            ) from None
        if cells is None:
            return
        if checks_joins and len(taken) > 1:
            _check_joined_lines(taken, header, name, where)
        yield cells, where


def _check_joined_lines(joined: list[str], header: _Line, name: str, where: str) -> None:
    """Two stray quotes make one row of all the lines between them."""
    lines = [
        _Line(0, header.delimiter, text.split(header.delimiter)) for text in joined if text.strip()
    ]
    width = len(header.cells)
    if width == 1 or not all(len(line.cells) == width for line in lines):
        return
    if any(not line.cells[0].strip() for line in lines):
        return  # As in indented code.
    remedy = "If the quote is part of the text, put its cell in quotes and double the quote."
    if header.delimiter == "\t":  # Many programs write TSV with no quoting at all.
        raise UserError(
            f"{where}: it is ambiguous whether a quote joins {len(joined)} lines into one row, as "
            f"each is a whole row too. {remedy} Otherwise save the file as CSV or JSON Lines."
        )
    is_prose = not header.is_spaced and any(line.is_spaced for line in lines)
    if not is_prose and all(len(line.names) > 1 for line in lines):
        joins = f"a quote joins {len(joined)} lines into one row, though each looks like a row"
        warn_once(f"{where}: {joins}. {remedy}", topic=f"{name}: quotes")


def _checked_header(cells: list[str], where: str) -> list[str]:
    header = [cell.strip() for cell in cells]
    seen = set()
    for name in filter(None, header):
        if name in seen:
            raise UserError(f"{where}: the column `{name:.40}` appears twice. Rename one.")
        seen.add(name)
    return header


def _row(header: list[str], cells: list[str], where: str, delimiter: str) -> Row:
    named = max(index for index, name in enumerate(header) if name) + 1 if any(header) else 0
    if len(cells) < named or any(map(str.strip, cells[named:])):
        problem = (
            f"{where}: {len(cells)} cell(s) under {named} column(s) ({', '.join(header):.200}). "
            f"Give every column a cell, and quote cells that hold {delimiter!r} or a line break. "
            f"The row begins with {cells[0][:20]!r}."
        )
        return Row(where, {}, problem)
    pairs = list(zip(header[:named], cells, strict=False))
    fields = {name: cell for name, cell in pairs if name}
    if len(fields) == named:
        return Row(where, fields)
    # As pandas names a column without a heading, such as its own index.
    saved = {name or f"Unnamed: {index}": cell for index, (name, cell) in enumerate(pairs)}
    return Row(where, fields, as_saved=saved | fields)
