"""Streams rows from CSV and TSV files ("tables"). Cells stay strings, with no type inference."""

import csv
import itertools
from collections.abc import Iterator
from typing import NamedTuple, TextIO

from determined_llm.batch.writers import unguard_formula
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
        """The cells that are not blank, which would be the column names if this is the header."""
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows a delimiter. If so in the header, all rows skip such spaces."""
        return any(cell.startswith(" ") and cell.strip() for cell in self.cells[1:])


class _TableRecord(NamedTuple):
    """The cells of the header or of one row, which may span several lines."""

    cells: list[str]
    where: str
    joins_lines: bool
    """Whether the record spans lines that each look like a row."""


def read_table(
    stream: TextIO, name: str, is_header: IsHeader, usual_delimiter: str
) -> Iterator[Row]:
    """Yield the rows of the CSV or TSV file `name`, after finding its header and its delimiter.

    `is_header` recognises the header among the first 30 lines, and titles above it are skipped.
    `usual_delimiter` is the one that the file's ending suggests, and wins a tie. A row with the
    wrong number of cells is yielded with a `problem`. Quotes that do not pair up raise `UserError`.
    """
    csv.field_size_limit(rows.MAX_ROW_CHARACTERS)
    lines = (line.removeprefix("\ufeff") for line in rows.read_lines(stream, name))
    top = _read_top(lines)
    header_line = _find_header(top, is_header, usual_delimiter)
    if header_line is None:
        return
    lines_above = header_line.number - 1
    # If no header was recognised, skip this check. The caller reports the missing columns.
    if is_header(header_line.names):
        _check_titles(top[:lines_above], header_line, name, usual_delimiter)
    records = _read_records(itertools.chain(top[lines_above:], lines), header_line, name)
    first = next(records)
    header = _checked_header(first.cells, first.where)
    is_guarded = inferred.has_escaped_formulas(header)
    for cells, where, joins_lines in records:
        if [cell.strip() for cell in cells] == header:
            warn_once(f"{name}: lines that repeat the header are skipped.")
        elif any(map(str.strip, cells)):
            texts = list(map(unguard_formula, cells)) if is_guarded else cells
            row = _row(header, texts, where, header_line.delimiter)
            yield row._replace(joins_lines=joins_lines)


def _read_top(lines: Iterator[str]) -> list[str]:
    """Take the lines among which the header may be."""
    top = []
    for line in itertools.islice(lines, _LINES_ABOVE_HEADER):
        top.append(line)
        if len(line) > _HEADER_CHARACTERS:  # No title is this long.
            break
    return top


def _split(text: str, number: int, usual_delimiter: str) -> list[_Line]:
    """Split one line by each possible delimiter. The split with the most cells comes first."""
    prefix = text[:_HEADER_CHARACTERS].rstrip("\r\n")
    lines = []
    for delimiter in dict.fromkeys(usual_delimiter + _DELIMITERS):
        cells = next(csv.reader([prefix], delimiter=delimiter))
        lines.append(_Line(number, delimiter, [cell.strip('"') for cell in cells]))
    return sorted(lines, key=lambda line: -len(line.cells))


def _find_header(top: list[str], is_header: IsHeader, usual_delimiter: str) -> _Line | None:
    """Return the first line that is most like a header, or None if all lines are blank."""

    def rank(line: _Line) -> tuple[bool, bool]:
        names = [name.strip('"') for name in line.names]
        # A title may be one word such as "Text", so a line of several names wins.
        return is_header(names), len(names) > 1

    candidates = []
    for number, text in enumerate(top, 1):
        splits = _split(text, number, usual_delimiter)
        if splits[0].names:
            candidates.append(max(splits, key=rank))
    return max(candidates, key=rank, default=None)


def _check_titles(above: list[str], header: _Line, name: str, usual_delimiter: str) -> None:
    """Warn of the lines above the header, or refuse them if they look like an earlier table."""
    lines = [_split(text, number, usual_delimiter)[0] for number, text in enumerate(above, 1)]
    titles = [line for line in lines if line.names and not line.names[0].startswith("sep=")]
    like_rows = [
        line
        for line in titles
        if len(line.names) >= len(header.names) and (header.is_spaced or not line.is_spaced)
    ]
    touches_header = any(line.number == header.number - 1 for line in like_rows)
    if touches_header or sum(len(line.names) > 1 for line in like_rows) > 1:
        raise UserError(
            f"{name}: it is ambiguous whether line {like_rows[0].number} "
            f"({', '.join(like_rows[0].names):.80}) or line {header.number} "
            f"({', '.join(header.names):.80}) is the header. If the first, name its columns, as "
            "in `columns: {prompt: COLUMN}`. If the second, delete the lines above it."
        )
    if titles:
        warn_once(f"{name}: line {header.number} is the header. The lines above it are skipped.")


def _read_records(lines: Iterator[str], header: _Line, name: str) -> Iterator[_TableRecord]:
    """Yield the header and then each row. `lines` begins at the header's line."""
    taken: list[str] = []  # The lines that the reader has used for the current record.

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
        joins_lines = len(taken) > 1 and _look_like_rows(taken, header)
        yield _TableRecord(cells, where, joins_lines)


def _look_like_rows(joined: list[str], header: _Line) -> bool:
    """Return whether one record's lines each look like a row, as between two stray quotes."""
    delimiter = header.delimiter
    width = len(header.cells)
    lines = [_Line(0, delimiter, text.split(delimiter)) for text in joined if text.strip()]
    if width == 1 or not all(len(line.cells) == width for line in lines):
        return False
    if delimiter == "\t":  # Many programs write TSV with no quoting at all.
        # A line with an empty first cell is taken for tab-indented code, not for a row.
        return all(line.cells[0].strip() for line in lines)
    # Count the lines that look like prose, which has a space after its commas and may end a line
    # with a comma.
    like_prose = sum(
        len(line.names) == 1 or (line.is_spaced and not header.is_spaced) for line in lines
    )
    return like_prose < len(lines) / 2


def describe_joined_lines(where: str) -> str:
    """Return the message that refuses the row at `where`, whose `joins_lines` is set."""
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
    # Columns after the last named one come from trailing delimiters, and must be blank.
    width = max(number for number, name in enumerate(header, 1) if name) if any(header) else 0
    if len(cells) < width or any(map(str.strip, cells[width:])):
        problem = (
            f"{where}: {len(cells)} cell(s) under {width} column(s) ({', '.join(header):.200}). "
            f"Give every column a cell, and quote cells that hold {delimiter!r} or a line break. "
            f"The row begins with {cells[0][:20]!r}."
        )
        return Row(where, {}, problem=problem)
    pairs = list(zip(header[:width], cells, strict=False))
    fields = {name: cell for name, cell in pairs if name}
    if len(fields) == width:
        return Row(where, fields)
    # As pandas names a column without a heading, such as its own index.
    saved = {name or f"Unnamed: {index}": cell for index, (name, cell) in enumerate(pairs)}
    return Row(where, fields, as_saved=saved | fields)
