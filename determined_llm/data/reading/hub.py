"""A data set on the Hub: streamed file by file, or downloaded whole."""

import contextlib
import copy
import dataclasses
import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from determined_llm.config.data_settings import Source
from determined_llm.records.run_folder import read_stored, write_stored
from determined_llm.utils import outages
from determined_llm.utils.errors import Outage, UserError

_STREAMED_SPLIT = re.compile(r"(?P<name>[\w.]+)(\[0?:(?P<rows>\d+)\])?")


@contextlib.contextmanager
def _asking(source: Source, key: str) -> Iterator[None]:
    import datasets

    try:
        yield
    except Exception as error:  # Its HTTP client's errors share no base with its own.
        known = OSError | ValueError | pa.ArrowException | datasets.exceptions.DatasetsError
        if isinstance(error, UserError) or not (
            isinstance(error, known) or outages.find_outage(error)
        ):
            raise
        problem = (
            f"{key}: {source.path} is not a file or folder, and the Hub did not supply it: "
            f"{' '.join(str(error).split()):.400}"
        )
        remedy = "Check the name, `subset`, `split` and HF_TOKEN."
        raise outages.explain(error, problem, remedy) from None


def _call(function: Any, source: Source, **options: object) -> Any:
    given = {"revision": source.revision, "data_files": source.files} | options
    return outages.retry(functools.partial(function, source.path, source.subset, **given))


def download(source: Source, key: str, split: str) -> tuple[Any, list[Path]]:
    import datasets

    with _asking(source, key):
        dataset = _call(datasets.load_dataset, source, split=split)
    return dataset, [Path(part["filename"]) for part in dataset.cache_files]


@dataclasses.dataclass
class HubFiles:
    """Some files of a split. Their addresses hold the commit."""

    source: Source
    key: str
    split: str
    urls: list[str]
    rows: int | None
    """Only so many are read."""
    builder: Any = None

    @property
    def name(self) -> str:
        """For messages."""
        return f"{self.source.path}, {self.urls[0].partition('@')[2].partition('/')[2]}"

    def pieces(self) -> list["HubFiles"]:
        """Those that can be read apart."""
        groups = [self.urls] if self.rows is not None else [[url] for url in self.urls]
        return [dataclasses.replace(self, urls=urls) for urls in groups]

    def tables(self) -> Iterator[pa.Table]:
        import datasets

        left = self.rows
        with _asking(self.source, self.key):
            whole = self.builder or _call(datasets.load_dataset_builder, self.source)
            for url in self.urls:
                builder = copy.copy(whole)
                builder.config, builder.info = copy.copy(whole.config), copy.deepcopy(whole.info)
                builder.config.data_files = {self.split: [url]}
                for table in (
                    builder.as_streaming_dataset(self.split).with_format("arrow").iter(256)
                ):
                    yield table.slice(0, left)
                    if left is not None and (left := left - len(table)) <= 0:
                        return


def find_files(source: Source, key: str, split: str, cache: Path) -> HubFiles | None:
    """None for a split that only a whole download can give, such as `train[:10%]`.

    Without the Hub they are those of the last time, whose tokens may be in the cache.
    """
    import datasets

    if not (asked := _STREAMED_SPLIT.fullmatch(split)) or asked["name"] == "all":
        return None
    name, rows = asked["name"], None if asked["rows"] is None else int(asked["rows"])
    request = json.dumps([source.path, source.subset, source.revision, source.files, name])
    note = cache / "digests" / f"{xxhash.xxh3_128_hexdigest(request.encode())}.json"
    try:
        with _asking(source, key):
            builder = _call(datasets.load_dataset_builder, source)
    except Outage:
        if not note.is_file():
            raise
        return HubFiles(source, key, name, read_stored(note)["urls"], rows)
    if not (splits := builder.config.data_files):  # It is a copy that was downloaded whole.
        return (
            HubFiles(source, key, name, read_stored(note)["urls"], rows) if note.is_file() else None
        )
    if name not in splits:
        choices = [str(each) for each in splits]
        raise UserError(
            f"{key}: {source.path} has no split `{name}`. Set `split` to one of {choices}."
        )
    with contextlib.suppress(OSError):
        write_stored(note, {"urls": list(splits[name])})
    return HubFiles(source, key, name, list(splits[name]), rows, builder)
