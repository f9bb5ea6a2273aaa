"""Finds a source's files, or its Hub data set, and streams their rows."""

import bz2
import contextlib
import dataclasses
import functools
import glob
import gzip
import io
import json
import lzma
import math
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.utils import glob_translate

from determined_llm.config.data_settings import Source
from determined_llm.data.reading import hub as hub_rows
from determined_llm.data.reading import rows
from determined_llm.data.reading.json_rows import read_json
from determined_llm.data.reading.long_texts import text_pieces
from determined_llm.data.reading.rows import IsHeader, Row, TextPiece
from determined_llm.data.reading.sampling import sample, sample_groups
from determined_llm.data.reading.splits import splits_of
from determined_llm.data.reading.tables import describe_joined_lines, read_table
from determined_llm.storage import files
from determined_llm.storage import paths as objects
from determined_llm.storage.paths import AnyPath, RemotePath
from determined_llm.utils.console import log, warn_once
from determined_llm.utils.errors import UserError, first_line, near_match

_FORMATS = {
    ".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "tsv",
    ".parquet": "parquet", ".arrow": "arrow", ".feather": "arrow",
    ".txt": "text", ".text": "text", ".md": "text", ".raw": "text",
}  # fmt: skip
_COMPRESSIONS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    # Arrow's reader notices a file that was cut short. The zstandard package does not.
    ".zst": lambda raw: pa.input_stream(raw, compression="zstd"),
}
_BINARY_FORMATS = ("parquet", "arrow")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|changelog)(\.|$)", re.IGNORECASE)
_TOOLS_OWN = re.compile(r"\..*|_temporary|_delta_log|__\w+__|__MACOSX|dataset_infos?\.json")
_BY_BYTE_ORDER_MARK = ("utf-8-sig", "utf-16", "utf-32")
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")
_HUB_KEYS = ("subset", "revision", "files")
_BAD_BYTE = re.compile(r"[\udc80-\udcff]")
_UNREADABLE = (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException)

_ReadText = Callable[[TextIO, str], Iterator[Row | TextPiece]]


@dataclasses.dataclass
class OpenSource:
    source: Source
    paths: Sequence[AnyPath]
    hub_dataset: Any = None
    """One that was downloaded, into `paths`."""
    hub: hub_rows.HubFiles | None = None
    """One that is streamed."""
    splits: dict[AnyPath, str | None] = dataclasses.field(default_factory=dict)
    """All the files of a folder or pattern, each with the split that its name says."""

    @property
    def found(self) -> Sequence[AnyPath]:
        """Its files, with those of the other splits."""
        return list(self.splits) or self.paths

    def with_all_files(self) -> "OpenSource":
        return dataclasses.replace(self, paths=self.found)

    def has_other_split(self, split: str) -> bool:
        read = set(self.paths)
        return any(name == split and path not in read for path, name in self.splits.items())

    def read(self, is_header: IsHeader, skip_bad: bool = False) -> Iterator[Row | TextPiece | None]:
        """For training, where a bad row stops the job. None marks what `fraction` leaves out."""

        def sound_items() -> Iterator[Row | TextPiece]:
            for item in self._items(is_header, text_pieces):
                if isinstance(item, Row) and item.problem and not skip_bad:
                    raise UserError(item.problem)
                yield item

        return self._sample(sound_items)

    def rows(self, is_header: IsHeader, texts: bool = True) -> Iterator[Row]:
        """Bad rows too, within `fraction`. Each line of a text file is a prompt."""
        read_text = _prompt_lines if texts else lambda *_: iter(())
        for row in self._sample(lambda: self._items(is_header, read_text)):
            if isinstance(row, Row):
                if row.joins_lines and not self.source.multiline:
                    raise UserError(describe_joined_lines(row.where))
                yield row

    def _sample(
        self, items: Callable[[], Iterator[Row | TextPiece]]
    ) -> Iterator[Row | TextPiece | None]:
        if self.source.by is None:
            return sample(items(), self.source.fraction)
        return sample_groups(items, self.source.fraction, self.source.by)

    def whole_texts(self) -> Iterator[str]:
        """Each text file, with its line endings as they are."""
        for path in self.paths:
            if format_of(path) == "text":
                if self.source.fraction != 1:
                    raise UserError(f"{path} is scored as one document. Remove `fraction`.")
                with self._naming(path), _open_text(path, self.source.encoding, "") as stream:
                    text = stream.read(rows.MAX_ROW_CHARACTERS + 1)
                if len(text) > rows.MAX_ROW_CHARACTERS:
                    raise UserError(
                        f"{path} is scored as one document, and is longer than "
                        f"{rows.MAX_ROW_CHARACTERS:,} characters. Split it into several files."
                    )
                yield text

    def _items(self, is_header: IsHeader, read_text: _ReadText) -> Iterator[Row | TextPiece]:
        if self.hub:
            name = self.source.path if self.hub.rows is not None else self.hub.name
            yield from _arrow_rows(self.hub.tables(), name)
        if self.hub_dataset is not None:
            tables = self.hub_dataset.with_format("arrow").iter(256)
            yield from _arrow_rows(tables, self.source.path)
            return
        for path in self.paths:
            with self._naming(path):
                yield from _read_file(path, self.source.encoding, is_header, read_text)

    @contextlib.contextmanager
    def _naming(self, path: AnyPath) -> Iterator[None]:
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
    for number, line in enumerate(rows.read_lines(stream, name), 1):
        if line.strip():
            yield Row(f"{name}, line {number}", {"prompt": line.removesuffix("\n")})


def format_of(path: AnyPath) -> str | None:
    name = path.stem if path.suffix.lower() in _COMPRESSIONS else path.name
    return _FORMATS.get(Path(name).suffix.lower())


def is_on_hub(name: str) -> bool:
    path = Path(name)
    return bool(_HUB_NAME.fullmatch(name)) and not (
        format_of(path) or name[0] == "." or path.exists()
    )


def open_source(
    source: Source, key: str, default_split: str, streams_for: Path | None = None
) -> OpenSource:
    """`key` is the source's place in the config.

    With a cache in `streams_for`, a Hub data set is streamed and not downloaded.
    """
    path = objects.path_of(source.path)
    paths: Sequence[AnyPath]
    if source.by is not None and source.fraction == 1:
        raise UserError(f"{key}.by: it has no effect without `fraction`. Remove it.")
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
    elif isinstance(path, RemotePath):
        paths = _find_in_bucket(path)
    elif path.is_dir():
        paths = _find_in_folder(path)
    elif glob.has_magic(str(path)):
        paths = _find_by_pattern(path)
    elif is_on_hub(source.path):
        _check_encoding(source, key, has_text_files=False)
        return _open_hub(source, key, source.split or default_split, streams_for)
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
        raise UserError(f"{key}.{unused[0]}: it has no effect on files. Remove it.")
    splits = _name_splits(paths)
    paths = _choose_split(source, key, default_split, splits)
    has_text_files = any(format_of(path) not in _BINARY_FORMATS for path in paths)
    _check_encoding(source, key, has_text_files)
    if source.multiline and not any(format_of(path) in ("csv", "tsv") for path in paths):
        raise UserError(f"{key}.multiline: it has an effect only on CSV and TSV. Remove it.")
    return OpenSource(source, paths, splits=splits)


def _name_splits(paths: Sequence[AnyPath]) -> dict[AnyPath, str | None]:
    names = [PurePosixPath(str(path)) for path in paths]
    top = os.path.commonpath([name.parent for name in names])
    below_top = [str(name.relative_to(top)) for name in names]
    return dict(zip(paths, splits_of(below_top), strict=True))


def _choose_split(
    source: Source, key: str, default_split: str, splits: dict[AnyPath, str | None]
) -> list[AnyPath]:
    """A file whose name says no split is for training."""
    named, wanted = set(filter(None, splits.values())), source.split or default_split
    if source.split and not named:
        raise UserError(f"{key}.split: it has no effect on files not named for one. Remove it.")
    if wanted == "all" or not (source.split or _needs_choice(source, wanted, splits)):
        return list(splits)
    chosen = [path for path, split in splits.items() if (split or "train") == wanted]
    if not chosen:
        raise UserError(
            f"{key}: {source.path} has no `{wanted}` files. Set `split` to one of "
            f"{', '.join(sorted(named))}, or to `all`."
        )
    if len(chosen) < len(splits):
        names = ", ".join(path.name for path in chosen[:5]) + (", ..." if len(chosen) > 5 else "")
        _say_once(f"Of the {len(splits):,} files in {source.path}, `{wanted}` is {names}.")
    return chosen


def _needs_choice(source: Source, wanted: str, splits: dict[AnyPath, str | None]) -> bool:
    kinds = set(splits.values())
    if kinds <= {None, wanted}:
        return False
    if wanted != "train":
        return len(kinds) > 1
    # A file or a pattern that leads to one split alone was chosen by the user.
    return len(kinds) > 1 or objects.path_of(source.path).is_dir()


@functools.cache
def _say_once(message: str) -> None:
    log.info("%s", message)


def without_unused_encoding(source: Source, split: str) -> Source:
    """For a job that the first release began. It took that key on any source, and we refuse it."""
    if not source.encoding:
        return source
    plain = source.model_copy(update={"encoding": None})
    paths = [] if is_on_hub(source.path) else open_source(plain, "encoding", split).paths
    return plain if all(format_of(path) in _BINARY_FORMATS for path in paths) else source


def _check_encoding(source: Source, key: str, has_text_files: bool) -> None:
    if not source.encoding:
        return
    if not has_text_files:
        raise UserError(
            f"{key}.encoding: it has no effect on Parquet, Arrow or a Hub data set. Remove it."
        )
    try:
        io.TextIOWrapper(io.BytesIO(), source.encoding)
    except LookupError:
        raise UserError(f"{key}.encoding: unknown. Use a name such as cp1252.") from None


def _find_in_folder(root: Path) -> list[Path]:
    """Links are followed, but no folder is entered twice."""
    found, skipped, entered = [], [], {root.resolve()}

    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")

    for parent, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        listed, folders[:] = sorted(folders), []
        for folder in (Path(parent, name) for name in listed):
            if _TOOLS_OWN.fullmatch(folder.name) or folder.resolve() in entered:
                skipped.append(folder)
            else:
                entered.add(folder.resolve())
                folders.append(folder.name)
        for path in (Path(parent, name) for name in names):
            if not _is_data(path):
                skipped.append(path)
            elif path.is_file():
                found.append(path)
            else:
                raise UserError(f"{path} is a broken link, or not a file. Mend or remove it.")
    _name_skipped(root, [path.relative_to(root) for path in skipped])
    return sorted(found)


def _is_data(path: AnyPath) -> bool:
    if _TOOLS_OWN.fullmatch(path.name):
        return False
    if _ABOUT_THE_DATA.match(path.name):
        return format_of(path) not in (None, "text")
    return bool(format_of(path)) or not path.name.startswith("_")  # As Spark's _SUCCESS.


def _find_by_pattern(pattern: Path) -> list[Path]:
    names = glob.glob(str(pattern), recursive=True)  # noqa: PTH207 - may be absolute
    matches = sorted(map(Path, names))
    by_place: dict[Path, Path] = {}
    for path in filter(Path.is_file, matches):  # A linked folder may show a file again.
        by_place.setdefault(path.parent.resolve() / path.name, path)
    found = list(by_place.values())
    used = {place for path in found for place in (path, *path.parents)}
    _name_skipped(pattern, [path for path in matches if path not in used])
    return found


def _name_skipped(source: AnyPath, skipped: list[Path]) -> None:
    if skipped:
        # Hidden files come last, as they are the least likely to be missed.
        names = sorted(map(str, skipped), key=lambda name: (Path(name).name[:1] == ".", name))
        more = f" and {len(names) - 20:,} more" if len(names) > 20 else ""
        warn_once(f"{source}: skipped {', '.join(names[:20])}{more}.")


def _find_in_bucket(place: RemotePath) -> list[RemotePath]:
    """By the rules for a folder or a pattern on a disk."""
    parts = place.key.parts
    fixed = next((n for n, part in enumerate(parts) if glob.has_magic(part)), len(parts))
    root, pattern = RemotePath(place.scheme, PurePosixPath(*parts[:fixed])), "/".join(parts[fixed:])
    objects.refuse_unfinished(root)
    listed = root.files(recursive=not pattern or "/" in pattern or "**" in pattern)
    if pattern:
        matches = re.compile(glob_translate(pattern)).match
        return [path for name, path in listed.items() if matches(name) and "/." not in f"/{name}"]
    found, skipped = [], []
    for name, path in listed.items():
        if _is_data(path) and not any(map(_TOOLS_OWN.fullmatch, name.split("/"))):
            found.append(path)
        else:
            skipped.append(Path(name))
    _name_skipped(root, skipped)
    return found


def _open_hub(source: Source, key: str, split: str, streams_for: Path | None) -> OpenSource:
    if streams_for and (found := hub_rows.find_files(source, key, split, streams_for)):
        return OpenSource(source, [], hub=found)
    dataset, paths = hub_rows.download(source, key, split)
    return OpenSource(source, paths, hub_dataset=dataset)


def _read_file(
    path: AnyPath, encoding: str | None, is_header: IsHeader, read_text: _ReadText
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


def _open_bytes(path: AnyPath) -> Any:
    if path.suffix.lower() not in _COMPRESSIONS:
        return path.open("rb")
    # Given a path, they close the file with their stream.
    return _COMPRESSIONS[path.suffix.lower()](path if isinstance(path, Path) else path.open("rb"))


def _decode(
    path: AnyPath, encoding: str | None, newline: str | None = None, errors: str = "strict"
) -> TextIO:
    with _open_bytes(path) as raw:
        marked = json.detect_encoding(raw.read(4))
    if marked in _BY_BYTE_ORDER_MARK:  # Its other answers are guesses.
        encoding = marked
    return io.TextIOWrapper(_open_bytes(path), encoding or "utf-8", errors, newline)


def _open_text(path: AnyPath, encoding: str | None, newline: str | None = None) -> TextIO:
    with _decode(path, encoding) as stream:
        if "\0" in stream.read(4):  # Valid in any encoding, and yet not text.
            raise UnicodeError("it begins with NUL characters")
    return _decode(path, encoding, newline)


def _undecodable(path: AnyPath, encoding: str | None, error: UnicodeError) -> UserError:
    line = _find_bad_line(path, encoding) if isinstance(error, UnicodeDecodeError) else None
    return UserError(
        f"{path}{f', line {line}' if line else ''}: not {encoding or 'UTF-8'} text "
        f"({getattr(error, 'reason', error)}). Save it as UTF-8, or name its encoding, as in "
        f"`{{path: {path}, encoding: cp1252}}`."
    )


def _find_bad_line(path: AnyPath, encoding: str | None) -> int | None:
    line = 1
    with (
        contextlib.suppress(UnicodeError, *_UNREADABLE),
        _decode(path, encoding, errors="surrogateescape") as stream,
    ):
        while text := stream.read(2**12):
            if found := _BAD_BYTE.search(text):
                return line + text.count("\n", 0, found.start())
            line += text.count("\n")
    return None


def _arrow_batches(path: AnyPath) -> Iterator[pa.RecordBatch]:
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
                cells = {key: _without_gaps(value) for key, value in fields.items()}
                yield Row(where, cells, as_saved=fields)


def _without_gaps(value: object) -> Any:
    """Arrow gives an object a null for each key that only other rows have."""
    if isinstance(value, dict):
        return {key: _without_gaps(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_gaps(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value
