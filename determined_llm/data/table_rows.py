"""Streams rows from CSV and TSV. Every cell is text, as it was typed."""

import csv
import itertools
from collections.abc import Iterator
from typing import TextIO

from determined_llm.data import rows
from determined_llm.data.rows import IsHeader, Row
from determined_llm.utils.errors import UserError

_LINES_ABOVE_HEADER = 30
_DELIMITERS = ",;\t|"


def read_table(stream: TextIO, name: str, is_header: IsHeader, usual: str) -> Iterator[Row]:
    csv.field_size_limit(rows.MAX_ROW_CHARACTERS)
    lines = iter(lambda: stream.readline(rows.MAX_ROW_CHARACTERS + 1), "")
    top = list(itertools.islice(lines, _LINES_ABOVE_HEADER))
    if not any(line.strip() for line in top):
        return
    skipped, delimiter = _find_header(top, is_header, usual)
    # "a, b" in the header shows that the space belongs to the separator.
    spaced = f"{delimiter} " in top[skipped].strip()
    reader = csv.reader(
        itertools.chain(top[skipped:], lines),
        delimiter=delimiter,
        skipinitialspace=spaced,
        strict=True,
    )
    header: list[str] | None = None
    while True:
        where = f"{name}, line {skipped + reader.line_num + 1}"
        cells = _next_cells(reader, where)
        if cells is None:
            return
        if header is None:
            header = _checked_header(cells, where)
        elif any(map(str.strip, cells)) and [cell.strip() for cell in cells] != header:
            yield _row(header, cells, where, delimiter)


def _find_header(top: list[str], is_header: IsHeader, usual: str) -> tuple[int, str]:
    """The header's line and the delimiter. Lines above it are titles."""
    candidates = []
    for number, line in enumerate(top):
        splits = {
            delimiter: [cell.strip(' "\n') for cell in line[:10_000].split(delimiter)]
            for delimiter in usual + _DELIMITERS
        }
        delimiter = max(splits, key=lambda delimiter: len(splits[delimiter]))
        names = [name for name in splits[delimiter] if name]
        if names:
            candidates.append((is_header(names), len(names) > 1, -number, delimiter))
    # A title may be one word such as "Text", so a line of several names wins.
    _, _, negated_number, delimiter = max(candidates, default=(False, False, 0, usual))
    return -negated_number, delimiter


def _next_cells(reader: Iterator[list[str]], where: str) -> list[str] | None:
    try:
        return next(reader, None)
    except csv.Error as error:
        if "field limit" in str(error):
            raise rows.too_large(where) from None
        raise UserError(
            f"{where}: the quotes do not pair up ({error}). Put the whole cell in double quotes, "
            "and double each quote inside it."
        ) from None


def _checked_header(cells: list[str], where: str) -> list[str]:
    header = [cell.strip() for cell in cells]
    for name in filter(None, header):
        if header.count(name) > 1:
            raise UserError(f"{where}: the column `{name}` appears twice. Rename one.")
    return header


def _row(header: list[str], cells: list[str], where: str, delimiter: str) -> Row:
    named = max(index for index, name in enumerate(header) if name) + 1 if any(header) else 0
    if len(cells) < named or any(map(str.strip, cells[named:])):
        problem = (
            f"{where}: {len(cells)} cell(s) under {named} column(s) ({', '.join(header)}). Give "
            f"every column a cell, and quote cells that hold {delimiter!r} or a line break."
        )
        return Row(where, {}, problem)
    return Row(where, {name: cell for name, cell in zip(header, cells, strict=False) if name})
