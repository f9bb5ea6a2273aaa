"""Finds a source's files, or its Hub data set, and streams their rows."""

import bz2
import codecs
import contextlib
import dataclasses
import glob
import gzip
import io
import lzma
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from determined_llm.config.job import Source
from determined_llm.data import rows
from determined_llm.data.json_rows import read_json
from determined_llm.data.rows import IsHeader, Row, TextPiece, sample
from determined_llm.data.table_rows import read_table
from determined_llm.utils import files
from determined_llm.utils.errors import UserError, first_line, near_match

_FORMATS = {
    ".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "tsv",
    ".parquet": "parquet", ".arrow": "arrow", ".feather": "arrow",
    ".txt": "text", ".text": "text", ".md": "text", ".raw": "text",
}  # fmt: skip
_COMPRESSIONS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    # Arrow's reader notices a file that was cut short. The zstandard package does not.
    ".zst": lambda path: pa.input_stream(str(path), compression="zstd"),
}
_NOT_DATA = re.compile(r"(readme|licen[cs]e|changelog)(\.|$)|dataset_infos?\.json", re.IGNORECASE)
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")
_HUB_KEYS = ("subset", "split", "revision", "files")
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16", codecs.BOM_UTF8: "utf-8-sig",
}  # fmt: skip
_UNREADABLE = (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException)

_ReadText = Callable[[TextIO, str], Iterator[Row | TextPiece]]
_PIECE_CHARACTERS = 8192
# Tokenizers start a new token at such a space, so cutting there changes no token.
_LAST_WORD_GAP = re.compile(r".*\S(?= \S)", re.DOTALL)
_LAST_LINE_START = re.compile(r".*\S\n(?=\S)", re.DOTALL)


@dataclasses.dataclass
class OpenSource:
    source: Source
    paths: list[Path]
    hub_dataset: Any = None

    def read(self, is_header: IsHeader) -> Iterator[Row | TextPiece]:
        """For training, where a bad row stops the job."""
        for item in self._items(is_header, text_pieces):
            if isinstance(item, Row) and item.problem:
                raise UserError(item.problem)
            yield item

    def rows(self, is_header: IsHeader, texts: bool = True) -> Iterator[Row]:
        """Bad rows too, within `fraction`. Each line of a text file is a prompt."""
        items = self._items(is_header, _prompt_lines if texts else lambda *_: iter(()))
        return (row for row in sample(items, self.source.fraction) if isinstance(row, Row))

    def whole_texts(self) -> Iterator[str]:
        """Each text file, with its line endings as they are."""
        for path in self.paths:
            if format_of(path) == "text":
                if self.source.fraction != 1:
                    raise UserError(f"{path} is scored as one document. Remove `fraction`.")
                with self._naming(path), _open_text(path, self.source.encoding, "") as stream:
                    yield stream.read()

    def _items(self, is_header: IsHeader, read_text: _ReadText) -> Iterator[Row | TextPiece]:
        if self.hub_dataset is not None:
            tables = self.hub_dataset.with_format("arrow").iter(256)
            yield from _arrow_rows(tables, self.source.path)
            return
        for path in self.paths:
            with self._naming(path):
                yield from _read_file(path, self.source.encoding, is_header, read_text)

    @contextlib.contextmanager
    def _naming(self, path: Path) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            raise _undecodable(path, self.source.encoding, error) from None
        except _UNREADABLE as error:
            raise UserError(
                f"{path}: cannot be read as {format_of(path)} ({first_line(error)}). "
                "Check that it is whole and that its ending is right."
            ) from None


def _prompt_lines(stream: TextIO, name: str) -> Iterator[Row]:
    for number, line in enumerate(stream, 1):
        if line.strip():
            yield Row(f"{name}, line {number}", {"prompt": line.removesuffix("\n")})


def format_of(path: Path) -> str | None:
    name = path.stem if path.suffix.lower() in _COMPRESSIONS else path.name
    return _FORMATS.get(Path(name).suffix.lower())


def is_on_hub(name: str) -> bool:
    path = Path(name)
    return bool(_HUB_NAME.fullmatch(name)) and not (
        format_of(path) or name[0] == "." or path.exists()
    )


def open_source(source: Source, key: str, default_split: str) -> OpenSource:
    """`key` is the source's place in the config, for messages."""
    path = Path(source.path).expanduser()
    if (path / "dataset_dict.json").is_file():
        splits = files.read_json(path / "dataset_dict.json")["splits"]
        split = source.split or default_split
        if split not in splits:
            raise UserError(
                f"{key}: {path} has no split `{split}`. Set `split` to one of {splits}."
            )
        path, source = path / split, source.model_copy(update={"split": None})
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        paths = [
            path / part["filename"] for part in files.read_json(path / "state.json")["_data_files"]
        ]
    elif path.is_file():
        paths = [path]
    elif path.is_dir():
        paths = _data_files(path.rglob("*"), path)
    elif glob.has_magic(str(path)):
        matches = glob.glob(str(path), recursive=True)  # noqa: PTH207 - may be absolute
        paths = sorted(Path(match) for match in matches if Path(match).is_file())
    elif is_on_hub(source.path):
        return _open_hub(source, key, default_split)
    else:
        siblings = map(str, path.parent.iterdir()) if path.parent.is_dir() else ()
        hint = near_match(str(path), siblings) or f" Relative paths start at {Path.cwd()}."
        raise UserError(f"{key}: there is no file or folder {path}.{hint}")

    if not paths:
        raise UserError(f"{key}: {path} holds no data file. Known endings: {', '.join(_FORMATS)}.")
    if unknown := [path for path in paths if not format_of(path)]:
        raise UserError(
            f"{key}: cannot tell the format of {unknown[0]}. Save it with one of these endings: "
            f"{', '.join(_FORMATS)}, alone or before {', '.join(_COMPRESSIONS)}."
        )
    if unused := [name for name in _HUB_KEYS if getattr(source, name)]:
        raise UserError(f"{key}.{unused[0]}: it has no effect on local files. Remove it.")
    if source.encoding:
        try:
            codecs.lookup(source.encoding)
        except LookupError:
            raise UserError(f"{key}.encoding: unknown. Use a name such as cp1252.") from None
    return OpenSource(source, paths)


def _data_files(paths: Iterable[Path], root: Path) -> list[Path]:
    return [
        path
        for path in sorted(paths)
        if path.is_file()
        and not _NOT_DATA.match(path.name)
        and not any(part.startswith((".", "_")) for part in path.relative_to(root).parts)
    ]


def _open_hub(source: Source, key: str, default_split: str) -> OpenSource:
    import datasets

    try:
        dataset = datasets.load_dataset(
            source.path,
            source.subset,
            split=source.split or default_split,
            revision=source.revision,
            data_files=source.files,
        )
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise UserError(
            f"{key}: {source.path} is not a file or folder, and the Hub did not supply it: "
            f"{' '.join(str(error).split()):.400} Check the name, `subset`, `split` and HF_TOKEN."
        ) from None
    paths = [Path(part["filename"]) for part in dataset.cache_files]
    return OpenSource(source, paths, hub_dataset=dataset)


def _read_file(
    path: Path, encoding: str | None, is_header: IsHeader, read_text: _ReadText
) -> Iterator[Row | TextPiece]:
    kind, name = format_of(path), str(path)
    if kind == "parquet":
        with _open_bytes(path) as raw:
            yield from _arrow_rows(pq.ParquetFile(raw).iter_batches(256), name)
    elif kind == "arrow":
        yield from _arrow_rows(_arrow_batches(path), name)
    else:
        with _open_text(path, encoding) as stream:
            if kind == "json":
                yield from read_json(stream, name, is_header)
            elif kind == "text":
                yield from read_text(stream, name)
            else:
                yield from read_table(stream, name, is_header, "\t" if kind == "tsv" else ",")


def _open_bytes(path: Path) -> Any:
    return _COMPRESSIONS.get(path.suffix.lower(), lambda path: path.open("rb"))(path)


@contextlib.contextmanager
def _open_text(path: Path, encoding: str | None, newline: str | None = None) -> Iterator[TextIO]:
    with _open_bytes(path) as raw:
        head = raw.read(4)
    marked = next((name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)
    if not marked and not encoding and b"\0" in head:
        raise UnicodeError("it begins with NUL bytes, as UTF-16 without a byte-order mark does")
    with _open_bytes(path) as raw:
        yield io.TextIOWrapper(raw, marked or encoding or "utf-8", newline=newline)


def _undecodable(path: Path, encoding: str | None, error: UnicodeError) -> UserError:
    where = str(path)
    if isinstance(error, UnicodeDecodeError) and error.encoding == "utf-8":
        with _open_bytes(path) as raw:
            lines = enumerate(io.TextIOWrapper(raw, "utf-8", errors="replace"), 1)
            where += next((f", line {number}" for number, line in lines if "\ufffd" in line), "")
    return UserError(
        f"{where}: not {encoding or 'UTF-8'} text ({getattr(error, 'reason', error)}). Save it as "
        f"UTF-8, or name its encoding, as in `train: {{path: {path}, encoding: cp1252}}`."
    )


def _arrow_batches(path: Path) -> Iterator[pa.RecordBatch]:
    with _open_bytes(path) as raw:
        is_file_format = raw.read(6) == b"ARROW1"
    with _open_bytes(path) as raw:
        if is_file_format:
            reader = pa.ipc.open_file(raw)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pa.ipc.open_stream(raw)


def _arrow_rows(batches: Iterable[pa.Table | pa.RecordBatch], name: str) -> Iterator[Row]:
    number = 0
    for batch in batches:
        for start in range(0, len(batch), 256):
            for fields in batch.slice(start, 256).to_pylist():
                number += 1
                where = f"{name}, row {number}"
                sizes = (len(value) for value in fields.values() if isinstance(value, str))
                if sum(sizes) > rows.MAX_ROW_CHARACTERS:
                    raise rows.too_large(where)
                yield Row(where, {key: _without_gaps(value) for key, value in fields.items()})


def _without_gaps(value: object) -> Any:
    """Arrow gives an object a null for each key that only other rows have."""
    if isinstance(value, dict):
        return {key: _without_gaps(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_gaps(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def text_pieces(stream: TextIO, name: str, size: int = _PIECE_CHARACTERS) -> Iterator[TextPiece]:
    text, first = stream.read(size), True
    while text:
        more = stream.read(size)
        cut = len(text)
        if more:
            gap = _LAST_WORD_GAP.match(text) or _LAST_LINE_START.match(text)
            if gap is None and len(text) < 16 * size:
                text += more
                continue
            cut = gap.end() if gap else cut
        yield TextPiece(name, text[:cut], first, last=not more)
        text, first = text[cut:] + more, False
