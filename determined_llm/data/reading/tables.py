"""Streams rows from CSV and TSV. Every cell is text, as it was typed."""

import csv
import itertools
from collections.abc import Iterator
from typing import NamedTuple, TextIO

from determined_llm.data.reading import inferred, rows
from determined_llm.data.reading.rows import IsHeader, Row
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
    records = _read_records(rest, first, name)
    cells, where, _ = next(records)
    header = _checked_header(cells, where)
    is_guarded = inferred.guards_formulas(header)
    for cells, where, joins_lines in records:
        if [cell.strip() for cell in cells] == header:
            warn_once(f"{name}: lines that repeat the header are skipped.")
        elif any(map(str.strip, cells)):
            texts = list(map(inferred.unguard_formula, cells)) if is_guarded else cells
            yield _row(header, texts, where, first.delimiter)._replace(joins_lines=joins_lines)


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
    lines: Iterator[str], header: _Line, name: str
) -> Iterator[tuple[list[str], str, bool]]:
    """Yields the cells of the header and of each row, their place, and `Row.joins_lines`."""
    taken: list[str] = []

    def take() -> Iterator[str]:
        size = 0
        for line in lines:
            size = size + len(line) if taken else len(line)
            if size > rows.MAX_ROW_CHARACTERS:
                raise rows.too_large(where)
            taken.append(line)
            yield line

    reader = csv.reader(
        take(), delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True
    )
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
        yield cells, where, len(taken) > 1 and _look_like_rows(taken, header)


def _look_like_rows(joined: list[str], header: _Line) -> bool:
    """Two stray quotes make one row of all the lines between them."""
    delimiter, width = header.delimiter, len(header.cells)
    lines = [_Line(0, delimiter, text.split(delimiter)) for text in joined if text.strip()]
    if width == 1 or not all(len(line.cells) == width for line in lines):
        return False
    if delimiter == "\t":  # Many programs write TSV with no quoting at all.
        return all(line.cells[0].strip() for line in lines)  # Code is indented with tabs.
    # Prose has a space after its commas, and may end a line with one.
    like_prose = sum(
        len(line.names) == 1 or (line.is_spaced and not header.is_spaced) for line in lines
    )
    return like_prose < len(lines) / 2


def describe_joined_lines(where: str) -> str:
    return (
        f"{where}: a quote joins several lines into one row, though each looks like a row. If the "
        "quote is part of the text, put its cell in quotes and double the quote. If the cell does "
        "hold those lines, give the source `multiline: true`."
    )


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
