"""Writes a stream of rows as JSON Lines, CSV or Parquet, in constant memory."""

import base64
import csv
import decimal
import itertools
import json
import math
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from determined_llm.data.reading.inferred import guard_formula
from determined_llm.utils.strict_json import TypedNumber

_ROWS_IN_A_GROUP = 4096
_NOT_ARROWS = (pa.ArrowException, OverflowError, UnicodeError)
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


def to_json(value: object) -> str:
    """As `json.dumps` does, but a number that was read from JSON is written as it was."""
    if isinstance(value, dict):
        fields = (f"{to_json(str(key))}: {to_json(item)}" for key, item in value.items())
        return f"{{{', '.join(fields)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(to_json, value))}]"
    if isinstance(value, TypedNumber | _LongNumber):
        return value.text
    if isinstance(value, float) and math.isinf(value):  # JSON has no word for it.
        return "1e999" if value > 0 else "-1e999"
    if isinstance(value, float) and math.isnan(value):
        return "null"
    if isinstance(value, bytes):
        return _ENCODER.encode(base64.b64encode(value).decode())
    return _ENCODER.encode(value)


def write_rows(path: Path, rows: Iterable[object]) -> None:
    if path.suffix == ".parquet":
        return _write_parquet(path, rows)
    if path.suffix == ".csv":
        return _write_csv(path, rows)
    # Half a character is written as its JSON escape.
    with path.open("w", encoding="utf-8", errors="backslashreplace") as stream:
        for row in rows:
            stream.write(to_json(row) + "\n")


def _write_csv(path: Path, rows: Iterable[object]) -> None:
    """With the mark by which Excel knows UTF-8. Lists and objects become JSON text."""
    with tempfile.TemporaryDirectory() as scratch:
        write_rows(lines := Path(scratch, "rows.jsonl"), rows)
        names = list(dict.fromkeys(name for columns in _groups(lines) for name in columns))
        with path.open("w", encoding="utf-8-sig", newline="") as stream:
            writer = csv.writer(stream)
            writer.writerow(map(_as_cell, names))
            for columns in _groups(lines):
                absent = [None] * len(next(iter(columns.values())))
                cells = (map(_as_cell, columns.get(name, absent)) for name in names)
                writer.writerows(zip(*cells, strict=True))


def _as_cell(value: object) -> str:
    return guard_formula(_as_text(value) or "")


def _write_parquet(path: Path, rows: Iterable[object]) -> None:
    """In passes, as the schema comes first. A column of mixed types is written as JSON text."""
    with tempfile.TemporaryDirectory() as scratch:
        lines = Path(scratch, "rows.jsonl")
        write_rows(lines, rows)
        types: dict[str, pa.DataType | None] = {}
        for columns in _groups(lines):
            for name, values in columns.items():
                types[name] = _widened(types.get(name, pa.null()), values)
        for columns in _groups(lines):  # A type may have widened past what earlier values fit.
            for name, values in columns.items():
                types[name] = types[name] if _fits(values, types[name]) else None
        schema = pa.schema(
            {name: pa.string() if kind is None else kind for name, kind in types.items()}
        )
        with pq.ParquetWriter(path, schema) as writer:
            for columns in _groups(lines):
                absent = [None] * len(next(iter(columns.values())))
                cells = {
                    name: columns.get(name, absent)
                    if kind is not None
                    else list(map(_as_text, columns.get(name, absent)))
                    for name, kind in types.items()
                }
                writer.write_table(pa.table(cells, schema))


class _LongNumber:
    """One that a float would round. Arrow cannot hold it, so its column becomes text."""

    def __init__(self, text: str) -> None:
        self.text = text


def _parse_number(text: str) -> TypedNumber | _LongNumber:
    number = TypedNumber(text)
    try:
        exact = decimal.Decimal(text)
    except decimal.InvalidOperation:  # An exponent past even its range.
        return _LongNumber(text)
    digits = len(exact.as_tuple().digits)
    spellings = (repr(float(number)), f"{number:.{digits - 1}e}")
    return number if exact in map(decimal.Decimal, spellings) else _LongNumber(text)


def _groups(lines: Path) -> Iterator[dict[str, list[Any]]]:
    decoder = json.JSONDecoder(parse_float=_parse_number)
    with lines.open(encoding="utf-8") as stream:
        while rows := list(map(decoder.decode, itertools.islice(stream, _ROWS_IN_A_GROUP))):
            names = dict.fromkeys(name for row in rows for name in row)
            yield {name: [row.get(name) for row in rows] for name in names}


def _widened(kind: pa.DataType | None, values: list[object]) -> pa.DataType | None:
    if kind is None:
        return None
    try:
        schemas = [pa.schema({"": each}) for each in (kind, pa.array(values).type)]
        widened = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except _NOT_ARROWS:
        return None
    return None if "struct<>" in str(widened) else widened  # Parquet has no empty object.


def _fits(values: list[object], kind: pa.DataType | None) -> bool:
    try:
        pa.array(values, kind)
    except _NOT_ARROWS:
        return False
    # Among decimals, Arrow would store `true` as 1.0.
    return kind != pa.float64() or not any(isinstance(value, bool) for value in values)


def _as_text(value: object) -> str | None:
    if value is None:
        return None
    text = value if isinstance(value, str) else to_json(value)
    return text.encode(errors="backslashreplace").decode()
