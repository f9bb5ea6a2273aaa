"""Opens a source, which is one entry of a job's `data` or `input`, and streams its rows.

opened = open_source(Source(path="chats/"), "hyperparameters.data.train", "train")
for row in opened.rows(layouts.is_header):
    print(row.where, row.fields)
"""

import dataclasses
import functools
import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from determined_llm.config.data import Source
from determined_llm.data.pictures import written
from determined_llm.data.reading import formats
from determined_llm.data.reading.endings import FORMATS, is_on_hub, refuse_missing
from determined_llm.data.reading.finding import find_files
from determined_llm.data.reading.hub import HubFiles, download_split, find_hub_files
from determined_llm.data.reading.long_texts import text_pieces
from determined_llm.data.reading.rows import IsHeader, Row, RowOrText, read_lines
from determined_llm.data.reading.sampling import sample, sample_groups
from determined_llm.data.reading.splits import splits_of_files
from determined_llm.data.reading.tables import describe_joined_lines
from determined_llm.storage import files
from determined_llm.storage.interface import StoredPath
from determined_llm.storage.paths import path_of
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError

_HUB_KEYS = ("subset", "revision", "files")
_KEYS_THAT_FIND_ROWS = {"path", "split", "encoding", "columns", *_HUB_KEYS}


@dataclasses.dataclass
class OpenSource:
    """A source whose files have been found. Each call that reads it starts from the beginning."""

    source: Source
    paths: Sequence[StoredPath]
    """The files to read, in order."""
    hub_dataset: Any = None
    """The `datasets.Dataset`, if the source was downloaded from the Hub. `paths` are its files."""
    hub: HubFiles | None = None
    """The files on the Hub, if the source is streamed from there. `paths` is then empty."""
    splits: dict[StoredPath, str | None] = dataclasses.field(default_factory=dict)
    """All the files of a folder or pattern, each with the split that its name says, if any."""
    hub_split: str | None = None
    """The split that is read of a data set on the Hub, such as `train[:100]`."""

    @property
    def found(self) -> Sequence[StoredPath]:
        """All the files that the source's path leads to, with those of the other splits."""
        return list(self.splits) or self.paths

    def with_all_files(self) -> "OpenSource":
        """Return a copy that reads the files of all splits, as earlier releases did."""
        return dataclasses.replace(self, paths=self.found)

    def has_other_split(self, split: str) -> bool:
        """Return whether the source has files named for `split` that are not among `paths`."""
        read = set(self.paths)
        return any(name == split and path not in read for path, name in self.splits.items())

    def read(self, is_header: IsHeader, skip_bad: bool = False) -> Iterator[RowOrText | None]:
        """Yield the source as training reads it: `Row`s, and `TextPiece`s for plain text files.

        None is yielded in place of each item that the source's `fraction` leaves out. An unreadable
        row raises `UserError`. With `skip_bad` it is yielded instead, with no fields and with its
        error in `problem`. `is_header` tells whether some column names are usable by the job.
        """

        def checked_items() -> Iterator[RowOrText]:
            for item in self._items(is_header, text_pieces):
                if isinstance(item, Row) and item.problem and not skip_bad:
                    raise UserError(item.problem)
                yield item

        return self._sample(checked_items)

    def rows(self, is_header: IsHeader, texts: bool = True) -> Iterator[Row]:
        """Yield the source as inference reads it: only the rows within its `fraction`.

        An unreadable row is yielded too, with its `problem`. Each line of a text file becomes a
        row with a `prompt`. With `texts=False`, text files give no rows.
        """
        for row in self.rows_with_gaps(is_header, texts):
            if isinstance(row, Row):
                if row.joins_lines and not self.source.multiline:
                    raise UserError(describe_joined_lines(row.where))
                yield row

    def rows_with_gaps(self, is_header: IsHeader, texts: bool = True) -> Iterator[RowOrText | None]:
        """Yield the rows of `rows`, and None in place of each that `fraction` leaves out."""
        read_text = _prompt_lines if texts else _no_rows
        return self._sample(lambda: self._items(is_header, read_text))

    def all_rows(self, is_header: IsHeader) -> Iterator[Row]:
        """Yield every row, whatever the source's `fraction`. Plain text files give none."""
        return (row for row in self._items(is_header, _no_rows) if isinstance(row, Row))

    def whole_texts(self) -> Iterator[str]:
        """Yield the content of each plain text file, with its line endings as they are."""
        for path in self.paths:
            if formats.format_of(path) == "text":
                if self.source.fraction != 1:
                    raise UserError(f"{path} is scored as one document. Remove `fraction`.")
                yield formats.read_whole_text(path, self.source.encoding)

    def _sample(self, read: Callable[[], Iterator[RowOrText]]) -> Iterator[RowOrText | None]:
        if self.source.by is None:
            return sample(read(), self.source.fraction)
        return sample_groups(read, self.source.fraction, self.source.by)

    def _items(self, is_header: IsHeader, read_text: formats.ReadText) -> Iterator[RowOrText]:
        if self.hub:
            name = self.source.path if self.hub.most_rows is not None else self.hub.name
            rows = formats.arrow_rows(self.hub.tables(), name)
            yield from self._located(rows, None, {"split": self.hub_split})
        elif self.hub_dataset is not None:
            tables = self.hub_dataset.with_format("arrow").iter(256)
            rows = formats.arrow_rows(tables, self.source.path)
            yield from self._located(rows, None, {"split": self.hub_split})
        else:
            for path in self.paths:
                items = formats.read_file(path, self.source.encoding, is_header, read_text)
                file = os.path.abspath(path.on_disk) if path.on_disk else str(path)  # noqa: PTH100
                encoding = None if formats.is_binary(path) else self.source.encoding
                alone = {"path": file, "split": None, "encoding": encoding}
                yield from self._located(items, file, alone)

    def _located(
        self, items: Iterable[RowOrText], file: str | None, changes: dict[str, Any]
    ) -> Iterator[RowOrText]:
        """Give each row its `file`, and as its `source` this one with these changes."""
        narrowed = self.source.model_copy(update=changes)
        source = narrowed.model_dump_json(include=_KEYS_THAT_FIND_ROWS, exclude_none=True)
        for item in items:
            if isinstance(item, Row):
                root = item.fields.get(written.ROOT_COLUMN)
                has_root = isinstance(root, str) and root
                start = f"{written.address_of(str(root), file).rstrip('/')}/" if has_root else file
                item = item._replace(file=start, source=source)
            yield item


def _prompt_lines(stream: TextIO, name: str) -> Iterator[Row]:
    for number, line in enumerate(read_lines(stream, name), 1):
        if line.strip():
            yield Row(f"{name}, line {number}", {"prompt": line.removesuffix("\n")})


def _no_rows(stream: TextIO, name: str) -> Iterator[Row]:
    return iter(())


def open_source(
    source: Source, key: str, default_split: str, stream_cache: Path | None = None
) -> OpenSource:
    """Find a source's files. Raise `UserError` if none exist, or if a setting has no effect.

    `key` is the source's key in the job config, for messages. `default_split` is read if the data
    has splits and the source does not set `split`.

    By default a Hub data set is downloaded. To stream it where possible, pass the cache folder as
    `stream_cache`. The data set's list of files is then saved in that folder.
    """
    path: StoredPath = path_of(source.path)
    if source.by is not None and source.fraction == 1:
        raise UserError(f"{key}.by: it has no effect without `fraction`. Remove it.")
    if (path / "dataset_dict.json").is_file():
        path = _saved_split(path, source.split or default_split, key)
        source = source.model_copy(update={"split": None})
    found = find_files(path)
    if found is not None:
        _check_formats(found, path, key)
        return _open_files(source, key, default_split, found)
    if is_on_hub(source.path):
        return _open_hub(source, key, source.split or default_split, stream_cache)
    refuse_missing(key, path)


def _saved_split(folder: StoredPath, split: str, key: str) -> StoredPath:
    """Return one split's folder in a folder that `DatasetDict.save_to_disk` wrote."""
    splits = files.read_json(folder / "dataset_dict.json")["splits"]
    if split not in splits:
        raise UserError(f"{key}: {folder} has no split `{split}`. Set `split` to one of {splits}.")
    return folder / split


def _check_formats(found: Sequence[StoredPath], place: StoredPath, key: str) -> None:
    endings = ", ".join(FORMATS)
    if not found:
        raise UserError(f"{key}: {place} holds no data file. Known endings: {endings}.")
    for path in found:
        if not formats.format_of(path):
            raise UserError(
                f"{key}: cannot tell the format of {path}. Save it with one of these endings: "
                f"{endings}, alone or before {', '.join(formats.COMPRESSIONS)}."
            )


def _open_files(
    source: Source, key: str, default_split: str, found: Sequence[StoredPath]
) -> OpenSource:
    for name in _HUB_KEYS:
        if getattr(source, name):
            raise UserError(f"{key}.{name}: it has no effect on files. Remove it.")
    splits = splits_of_files(found)
    chosen = _choose_split(source, key, default_split, splits)
    _check_encoding(source, key, has_text_files=not all(map(formats.is_binary, chosen)))
    if source.multiline and not any(formats.format_of(path) in ("csv", "tsv") for path in chosen):
        raise UserError(f"{key}.multiline: it has an effect only on CSV and TSV. Remove it.")
    return OpenSource(source, chosen, splits=splits)


def _open_hub(source: Source, key: str, split: str, stream_cache: Path | None) -> OpenSource:
    _check_encoding(source, key, has_text_files=False)
    streamed = find_hub_files(source, key, split, stream_cache) if stream_cache else None
    if streamed:
        return OpenSource(source, [], hub=streamed, hub_split=split)
    dataset, downloaded = download_split(source, key, split)
    paths = [path_of(path) for path in downloaded]
    return OpenSource(source, paths, hub_dataset=dataset, hub_split=split)


def _choose_split(
    source: Source, key: str, default_split: str, splits: dict[StoredPath, str | None]
) -> list[StoredPath]:
    """Return the files of the wanted split. A file whose name says no split is for training."""
    named = set(filter(None, splits.values()))
    wanted = source.split or default_split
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


def _needs_choice(source: Source, wanted: str, splits: dict[StoredPath, str | None]) -> bool:
    """Return whether a source that names no split has files that must be left out."""
    kinds = set(splits.values())
    if kinds <= {None, wanted}:
        return False
    if wanted != "train":
        return len(kinds) > 1
    # A file or a pattern that leads to one split alone was chosen by the user.
    return len(kinds) > 1 or path_of(source.path).is_dir()


@functools.cache
def _say_once(message: str) -> None:
    log.info("%s", message)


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


def without_unused_encoding(source: Source, split: str) -> Source:
    """Return the source with `encoding` unset if it has no text files, and otherwise unchanged.

    `open_source` rejects an `encoding` that has no effect, but the first release accepted it on any
    source. Removing it lets a job that was started by that release resume.
    """
    if not source.encoding:
        return source
    plain = source.model_copy(update={"encoding": None})
    if is_on_hub(source.path):
        return plain
    opened = open_source(plain, "encoding", split)
    return plain if all(map(formats.is_binary, opened.paths)) else source
