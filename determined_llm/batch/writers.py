"""Writes a stream of rows as JSON Lines, CSV or Parquet, in constant memory.

CSV and Parquet need to know all columns before the first row is written. For those formats, the
rows first go to a temporary JSON Lines file, which is then read several times.
"""

import base64
import csv
import decimal
import itertools
import json
import math
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from determined_llm.utils.strict_json import TypedNumber

_ROWS_IN_A_GROUP = 4096
_ARROW_REFUSALS = (pa.ArrowException, OverflowError, UnicodeError)
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)
# This matches text that a spreadsheet would run as a formula, but not a plain signed number. It
# also matches such text after leading apostrophes, so that `unguard_formula` can always tell that
# the first apostrophe was added by `guard_formula`.
_FORMULA = re.compile(r"'*(?![-+]?[\d.]+([eE][-+]?\d+)?\Z)(\s*[=+@-]|[\t\r])")


def write_rows(path: Path, rows: Iterable[object]) -> None:
    """Write `rows` as Parquet or CSV if `path` has that suffix, and otherwise as JSON Lines.

    For Parquet and CSV each row must be a dict. A column that a row lacks is left empty.
    """
    if path.suffix not in (".parquet", ".csv"):
        _write_json_lines(path, rows)
        return
    with tempfile.TemporaryDirectory() as scratch:
        lines = Path(scratch, "rows.jsonl")
        _write_json_lines(lines, rows)
        if path.suffix == ".csv":
            _convert_to_csv(lines, path)
        else:
            _convert_to_parquet(lines, path)


def to_json(value: object) -> str:
    """Return `value` as JSON text, in which a number that was read from JSON keeps its spelling.

    NaN becomes null, infinity becomes 1e999, and bytes become base64 text.
    """
    if isinstance(value, dict):
        fields = (f"{to_json(str(key))}: {to_json(item)}" for key, item in value.items())
        return f"{{{', '.join(fields)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(to_json, value))}]"
    if isinstance(value, TypedNumber | _LongNumber):
        return value.text
    if isinstance(value, float) and math.isinf(value):  # JSON has no literal for infinity.
        return "1e999" if value > 0 else "-1e999"
    if isinstance(value, float) and math.isnan(value):
        return "null"
    if isinstance(value, bytes):
        return _ENCODER.encode(base64.b64encode(value).decode())
    return _ENCODER.encode(value)


def guard_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would run it as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def unguard_formula(cell: str) -> str:
    """Return the text from which `guard_formula` made `cell`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _write_json_lines(path: Path, rows: Iterable[object]) -> None:
    # Half of a surrogate pair, which UTF-8 cannot hold, is written as its JSON escape.
    with path.open("w", encoding="utf-8", errors="backslashreplace") as stream:
        for row in rows:
            stream.write(to_json(row) + "\n")


def _convert_to_csv(lines: Path, path: Path) -> None:
    """Convert a JSON Lines file to CSV. Lists and objects become JSON text.

    The file starts with a byte order mark, which Excel needs to recognize UTF-8.
    """
    names: dict[str, None] = {}
    for rows in _read_groups(lines):
        names |= _column_names(rows)
    with path.open("w", encoding="utf-8-sig", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(map(_as_cell, names))
        for rows in _read_groups(lines):
            for row in rows:
                writer.writerow(_as_cell(row.get(name)) for name in names)


def _convert_to_parquet(lines: Path, path: Path) -> None:
    """Convert a JSON Lines file to Parquet. A column with no common Arrow type becomes text."""
    types = _column_types(lines)
    schema = pa.schema(
        {name: pa.string() if kind is None else kind for name, kind in types.items()}
    )
    with pq.ParquetWriter(path, schema) as writer:
        for rows in _read_groups(lines):
            columns = {}
            for name, kind in types.items():
                values = _column(rows, name)
                columns[name] = list(map(_as_text, values)) if kind is None else values
            writer.write_table(pa.table(columns, schema))


def _column_types(lines: Path) -> dict[str, pa.DataType | None]:
    """Return the Arrow type that holds all values of each column, or None where none does."""
    types: dict[str, pa.DataType | None] = {}
    for rows in _read_groups(lines):
        for name in _column_names(rows):
            types[name] = _widened(types.get(name, pa.null()), _column(rows, name))
    # Check all values again, since a widened type may not fit the earlier ones. For example,
    # float64 cannot hold every int64.
    for rows in _read_groups(lines):
        for name in _column_names(rows):
            if not _fits(_column(rows, name), types[name]):
                types[name] = None
    return types


def _widened(kind: pa.DataType | None, values: list[object]) -> pa.DataType | None:
    """Return a type that covers both `kind` and `values`, or None if there is none."""
    if kind is None:
        return None
    try:
        schemas = [pa.schema({"": each}) for each in (kind, pa.array(values).type)]
        widened = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except _ARROW_REFUSALS:
        return None
    return None if "struct<>" in str(widened) else widened  # Parquet has no empty object.


def _fits(values: list[object], kind: pa.DataType | None) -> bool:
    try:
        pa.array(values, kind)
    except _ARROW_REFUSALS:
        return False
    # Reject booleans in a float column, where Arrow would silently store `true` as 1.0.
    return kind != pa.float64() or not any(isinstance(value, bool) for value in values)


class _LongNumber:
    """A decimal that a float would round. Arrow cannot hold it, so its column becomes text."""

    def __init__(self, text: str) -> None:
        self.text = text


def _parse_decimal(text: str) -> TypedNumber | _LongNumber:
    number = TypedNumber(text)
    try:
        exact = decimal.Decimal(text)
    except decimal.InvalidOperation:  # The exponent is past even a Decimal's range.
        return _LongNumber(text)
    digits = len(exact.as_tuple().digits)
    spellings = (repr(float(number)), f"{number:.{digits - 1}e}")
    is_kept_by_float = exact in map(decimal.Decimal, spellings)
    return number if is_kept_by_float else _LongNumber(text)


def _read_groups(lines: Path) -> Iterator[list[dict[str, Any]]]:
    """Yield the rows of a JSON Lines file, a few thousand at a time."""
    decoder = json.JSONDecoder(parse_float=_parse_decimal)
    with lines.open(encoding="utf-8") as stream:
        while rows := list(map(decoder.decode, itertools.islice(stream, _ROWS_IN_A_GROUP))):
            yield rows


def _column_names(rows: list[dict[str, Any]]) -> dict[str, None]:
    """Return the rows' keys as an ordered set, in the order in which they first appear."""
    return dict.fromkeys(itertools.chain.from_iterable(rows))


def _column(rows: list[dict[str, Any]], name: str) -> list[Any]:
    return [row.get(name) for row in rows]


def _as_cell(value: object) -> str:
    return guard_formula(_as_text(value) or "")


def _as_text(value: object) -> str | None:
    if value is None:
        return None
    text = value if isinstance(value, str) else to_json(value)
    return text.encode(errors="backslashreplace").decode()
