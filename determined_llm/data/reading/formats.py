"""Opens one data file: detects its format by extension, decompresses it, and picks a reader."""

import bz2
import codecs
import contextlib
import gzip
import io
import json
import lzma
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from determined_llm.data.reading import rows
from determined_llm.data.reading.endings import format_of
from determined_llm.data.reading.json_rows import read_json
from determined_llm.data.reading.rows import IsHeader, Row, RowOrText
from determined_llm.data.reading.tables import read_table
from determined_llm.storage.interface import StoredPath
from determined_llm.utils.errors import UserError, first_line

COMPRESSIONS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    # Use Arrow's zstd reader, which detects a truncated file. The zstandard package does not.
    ".zst": lambda raw: pa.input_stream(raw, compression="zstd"),
}
_BINARY_FORMATS = ("parquet", "arrow")
_BY_BYTE_ORDER_MARK = ("utf-8-sig", "utf-16", "utf-32")
_UNREADABLE = (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException)
_PREFIX_BYTES = 256
_BATCH_ROWS = 256
_BATCH_BYTES = 2**24
_READ_BYTES = 2**20

ReadText = Callable[[TextIO, str], Iterator[RowOrText]]
"""A function that reads a plain text file, given the open file and its name."""


def is_binary(path: StoredPath) -> bool:
    """Return whether a file is Parquet or Arrow, to which no text encoding applies."""
    return format_of(path) in _BINARY_FORMATS


def read_file(
    path: StoredPath, encoding: str | None, is_header: IsHeader, read_text: ReadText
) -> Iterator[RowOrText]:
    """Yield a file's rows, or for a plain text file the items that `read_text` yields.

    `encoding` is the text encoding that the user set, or None for UTF-8. A byte-order mark
    overrides it. `is_header` tells whether some column names are usable by the job, which the CSV
    and JSON readers need to find the rows. Raise `UserError` if the file cannot be read.
    """
    kind = format_of(path)
    name = str(path)
    with _naming_file(path, encoding):
        if kind == "parquet":
            with _open_bytes(path) as raw:
                yield from arrow_rows(_parquet_batches(raw), name)
        elif kind == "arrow":
            yield from arrow_rows(_arrow_batches(path), name)
        else:
            with _open_text(path, encoding) as stream:
                if kind == "json":
                    yield from read_json(stream, name, is_header)
                elif kind == "text":
                    yield from read_text(stream, name)
                else:
                    yield from read_table(stream, name, is_header, "\t" if kind == "tsv" else ",")


def read_whole_text(path: StoredPath, encoding: str | None) -> str:
    """Return a text file that is scored as one document, with its line endings as they are.

    Raise `UserError` if the file is unreadable or longer than `rows.MAX_ROW_CHARACTERS`.
    """
    with _naming_file(path, encoding), _open_text(path, encoding, newline="") as stream:
        text = stream.read(rows.MAX_ROW_CHARACTERS + 1)
    if len(text) > rows.MAX_ROW_CHARACTERS:
        raise UserError(
            f"{path} is scored as one document, and is longer than "
            f"{rows.MAX_ROW_CHARACTERS:,} characters. Split it into several files."
        )
    return text


@contextlib.contextmanager
def _naming_file(path: StoredPath, encoding: str | None) -> Iterator[None]:
    """Turn a library's failure to read the file into an error that names it, with a remedy."""
    try:
        yield
    except UnicodeError as error:
        raise UserError(
            f"{path}: not {encoding or 'UTF-8'} text ({getattr(error, 'reason', error)}). Save it "
            f"as UTF-8, or name its encoding, as in `{{path: {path}, encoding: cp1252}}`."
        ) from None
    except _UNREADABLE as error:
        raise UserError(
            f"{path}: cannot be read as {format_of(path)} ({first_line(error)}). "
            "Check that it is whole and that its ending is right."
        ) from None


@contextlib.contextmanager
def _open_bytes(path: StoredPath) -> Iterator[Any]:
    decompress = COMPRESSIONS.get(path.suffix.lower(), contextlib.nullcontext)
    with path.open("rb") as raw, decompress(raw) as stream:
        yield stream


@contextlib.contextmanager
def _open_text(
    path: StoredPath, encoding: str | None, newline: str | None = None
) -> Iterator[TextIO]:
    with _open_bytes(path) as raw:
        prefix = raw.read(_PREFIX_BYTES)
    detected = json.detect_encoding(prefix)
    if detected in _BY_BYTE_ORDER_MARK:  # Trust only a byte-order mark. Other results are guesses.
        encoding = detected
    codec = codecs.lookup(encoding or "utf-8").name
    # Reject zero bytes explicitly. UTF-16 without a byte-order mark is often valid UTF-8, so
    # decoding alone would not fail.
    if 0 in prefix and not codec.startswith(("utf-16", "utf-32")):
        raise UnicodeError("it has zero bytes, as utf-16-le does")
    with _open_bytes(path) as raw, io.TextIOWrapper(raw, codec, newline=newline) as stream:
        yield stream


def _parquet_batches(raw: Any) -> Iterator[pa.RecordBatch]:
    """Yield a Parquet file's rows in batches that are small even if the rows hold pictures."""
    file = pq.ParquetFile(raw, buffer_size=_READ_BYTES, pre_buffer=False)
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        rows_at_once = _rows_at_once(group.num_rows, group.total_byte_size)
        yield from file.iter_batches(rows_at_once, row_groups=[number])


def _rows_at_once(count: int, size: int) -> int:
    """Return how many rows to convert at a time, if `count` of them take `size` bytes."""
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES * count // max(size, 1)))


def _arrow_batches(path: StoredPath) -> Iterator[pa.RecordBatch]:
    """Yield the batches of either kind of Arrow file: one with a footer, or a stream."""
    with _open_bytes(path) as raw:
        is_file_format = raw.read(6) == b"ARROW1"
    with _open_bytes(path) as raw:
        if is_file_format:
            reader = pa.ipc.open_file(raw)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pa.ipc.open_stream(raw)


def arrow_rows(batches: Iterable[pa.Table | pa.RecordBatch], name: str) -> Iterator[Row]:
    """Yield the rows of Arrow tables, numbered from 1. `name` is their source, for messages.

    In `Row.fields`, NaN becomes None and null keys of nested objects are removed. `Row.as_saved`
    has the original values. A row with too much text raises `UserError`.
    """
    number = 0
    for batch in batches:
        step = _rows_at_once(len(batch), batch.nbytes)
        for start in range(0, len(batch), step):
            for fields in batch.slice(start, step).to_pylist():
                number += 1
                where = f"{name}, row {number}"
                sizes = (len(value) for value in fields.values() if isinstance(value, str))
                if sum(sizes) > rows.MAX_ROW_CHARACTERS:
                    raise rows.too_large(where)
                cells = {key: _without_null_fields(value) for key, value in fields.items()}
                yield Row(where, cells, as_saved=fields)


def _without_null_fields(value: object) -> Any:
    """Drop the null that Arrow gives an object for each key that only other rows have.

    NaN, which pandas writes for an empty cell, becomes None.
    """
    if isinstance(value, dict):
        return {key: _without_null_fields(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_null_fields(item) for item in value]
    if isinstance(value, float) and math.isnan(value):
        return None
    return value
