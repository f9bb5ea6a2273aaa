"""Reads a data set on the Hugging Face Hub: streamed file by file, or downloaded whole."""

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

from determined_llm.config.data import Source
from determined_llm.storage.checksums import read_stored, write_stored
from determined_llm.utils import outages
from determined_llm.utils.errors import Outage, UserError

_STREAMED_SPLIT = re.compile(r"(?P<name>[\w.]+)(\[0?:(?P<rows>\d+)\])?")


@contextlib.contextmanager
def _explaining_failures(source: Source, key: str) -> Iterator[None]:
    """Turn a failure of `datasets` into an outage or a user's error that names the source."""
    import datasets

    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The errors of its HTTP client share no base with its own.
        known = OSError | ValueError | pa.ArrowException | datasets.exceptions.DatasetsError
        if not (isinstance(error, known) or outages.find_outage(error)):
            raise
        problem = (
            f"{key}: {source.path} is not a file or folder, and the Hub did not supply it: "
            f"{' '.join(str(error).split()):.400}"
        )
        remedy = "Check the name, `subset`, `split` and HF_TOKEN."
        raise outages.explain(error, problem, remedy) from None


def _load(loader: Any, source: Source, **options: object) -> Any:
    """Call `load_dataset` or `load_dataset_builder` for a source, and retry during an outage."""
    given = {"revision": source.revision, "data_files": source.files} | options
    return outages.retry(functools.partial(loader, source.path, source.subset, **given))


def download_split(source: Source, key: str, split: str) -> tuple[Any, list[Path]]:
    """Download a split, and return the `datasets.Dataset` and the paths of its local cache files.

    `key` is the source's key in the job config, for error messages.
    """
    import datasets

    with _explaining_failures(source, key):
        dataset = _load(datasets.load_dataset, source, split=split)
    return dataset, [Path(part["filename"]) for part in dataset.cache_files]


@dataclasses.dataclass
class HubFiles:
    """Some or all files of one split on the Hub, which are streamed when they are read."""

    source: Source
    key: str
    """The source's key in the job config, for error messages."""
    split: str
    urls: list[str]
    """The files' URLs. Each contains the commit hash, so it also identifies the file's content."""
    most_rows: int | None
    """The N of `train[:N]`, or None if all rows are read."""
    builder: Any = None
    """The `datasets` builder. It is None if the addresses came from the cache."""

    @property
    def name(self) -> str:
        """The data set's name and the first file's path in it, for messages."""
        after_repository = self.urls[0].partition("@")[2]  # COMMIT/PATH
        return f"{self.source.path}, {after_repository.partition('/')[2]}"

    def pieces(self) -> list["HubFiles"]:
        """Split into one `HubFiles` per file, so that workers can read the files independently.

        If `most_rows` is set, all files stay together, since the limit counts rows across files.
        """
        groups = [self.urls] if self.most_rows is not None else [[url] for url in self.urls]
        return [dataclasses.replace(self, urls=urls) for urls in groups]

    def tables(self) -> Iterator[pa.Table]:
        """Stream the files' rows as small Arrow tables, and stop after `most_rows` rows."""
        import datasets

        rows_left = self.most_rows
        with _explaining_failures(self.source, self.key):
            builder = self.builder or _load(datasets.load_dataset_builder, self.source)
            for url in self.urls:
                for table in self._stream_file(builder, url):
                    yield table.slice(0, rows_left)
                    if rows_left is not None:
                        rows_left -= len(table)
                        if rows_left <= 0:
                            return

    def _stream_file(self, builder: Any, url: str) -> Iterator[pa.Table]:
        narrowed = copy.copy(builder)
        narrowed.config = copy.copy(builder.config)
        narrowed.info = copy.deepcopy(builder.info)
        narrowed.config.data_files = {self.split: [url]}
        yield from narrowed.as_streaming_dataset(self.split).with_format("arrow").iter(256)


def find_hub_files(source: Source, key: str, split: str, cache: Path) -> HubFiles | None:
    """List a split's files for streaming, or return None if the split must be downloaded.

    Only a plain split name or `name[:N]` can be streamed, and not, for example, `train[:10%]`. The
    list of URLs is saved in the `cache` folder. If the Hub is unreachable, the saved list is
    returned, since the tokenized data of those files may be cached too. With no saved list,
    `Outage` is raised. An unknown split raises `UserError`.
    """
    import datasets

    asked = _STREAMED_SPLIT.fullmatch(split)
    if not asked or asked["name"] == "all":
        return None
    name = asked["name"]
    most_rows = None if asked["rows"] is None else int(asked["rows"])
    request = json.dumps([source.path, source.subset, source.revision, source.files, name])
    saved_list = cache / "digests" / f"{xxhash.xxh3_128_hexdigest(request.encode())}.json"

    def saved_files() -> HubFiles:
        return HubFiles(source, key, name, read_stored(saved_list)["urls"], most_rows)

    try:
        with _explaining_failures(source, key):
            builder = _load(datasets.load_dataset_builder, source)
    except Outage:
        if not saved_list.is_file():
            raise
        return saved_files()
    urls_by_split = builder.config.data_files
    if not urls_by_split:  # `datasets` has fallen back on a copy that was downloaded whole.
        return saved_files() if saved_list.is_file() else None
    if name not in urls_by_split:
        choices = [str(each) for each in urls_by_split]
        raise UserError(
            f"{key}: {source.path} has no split `{name}`. Set `split` to one of {choices}."
        )
    urls = list(urls_by_split[name])
    with contextlib.suppress(OSError):
        write_stored(saved_list, {"urls": urls})
    return HubFiles(source, key, name, urls, most_rows, builder)
