"""Writes a stream of rows as JSON Lines or Parquet, in constant memory."""

import itertools
import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

_ROWS_IN_A_GROUP = 4096
_NOT_ARROWS = (pa.ArrowException, OverflowError, UnicodeError)


def write_rows(path: Path, rows: Iterable[object]) -> None:
    if path.suffix == ".parquet":
        return _write_parquet(path, rows)
    # Half a character is written as its JSON escape.
    with path.open("w", encoding="utf-8", errors="backslashreplace") as stream:
        for row in rows:
            stream.write(json.dumps(row, ensure_ascii=False, default=str) + "\n")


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


def _groups(lines: Path) -> Iterator[dict[str, list[Any]]]:
    with lines.open(encoding="utf-8") as stream:
        while rows := [json.loads(line) for line in itertools.islice(stream, _ROWS_IN_A_GROUP)]:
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
    return True


def _as_text(value: object) -> str | None:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    return None if value is None else json.dumps(value)
