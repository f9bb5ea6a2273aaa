"""`StoredPath`: one interface to a file or folder, whether it lies on a disk or in a bucket."""

import abc
import concurrent.futures
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, Literal, Self, TypeVar

from determined_llm.utils.errors import UserError

S = TypeVar("S")
T = TypeVar("T")

UNFINISHED = "detllm_unfinished"
"""The name of the file that marks a folder in object storage until all its files are there."""
_REQUESTS_AT_ONCE = 16


class StoredPath(abc.ABC):
    """A file or folder on a disk (`LocalPath`) or in object storage (`RemotePath`).

    `paths.path_of` makes a path of the right kind from a name. The path need not exist. `str(path)`
    gives the name back. Any rank may call any method, and no method waits for other ranks. Example:

        folder = path_of("s3://bucket/day")  # or path_of("out/day")
        with (folder / "rows.jsonl").writing() as file:
            file.write_text("{}")
        sizes = {name: path.size() for name, path in folder.files().items()}

    A disk that fails raises `OSError`. Object storage raises `UserError` for a wrong name or
    login, and `Outage` for a failure that may be temporary.
    """

    # These members behave as those of `pathlib.Path` do.

    @abc.abstractmethod
    def __truediv__(self, name: str) -> Self:
        """Return the path of `name` inside this folder."""

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """The last part of the path, as in `rows.jsonl.gz`."""

    @property
    @abc.abstractmethod
    def stem(self) -> str:
        """The name without its last suffix, as in `rows.jsonl`."""

    @property
    @abc.abstractmethod
    def suffix(self) -> str:
        """The last suffix of the name, as in `.gz`."""

    @abc.abstractmethod
    def is_file(self) -> bool:
        """Return whether a file lies at this path."""

    @abc.abstractmethod
    def is_dir(self) -> bool:
        """Return whether a folder lies at this path."""

    @abc.abstractmethod
    def exists(self) -> bool:
        """Return whether a file or folder lies here. In a bucket, an empty folder is absent."""

    @abc.abstractmethod
    def open(self, mode: Literal["rb"]) -> BinaryIO:
        """Open the file for reading. The stream can seek, and fetches only what is read."""

    @abc.abstractmethod
    def read_text(self, encoding: str) -> str:
        """Return the whole file as text."""

    @abc.abstractmethod
    def unlink(self) -> None:
        """Delete the file, which should exist."""

    # These members have no counterpart in `pathlib.Path`.

    @property
    @abc.abstractmethod
    def on_disk(self) -> Path | None:
        """This path as a plain `Path`, or None if it lies in object storage.

        Use it for what only a disk can do, such as mapping a file into memory or following links.
        """

    @abc.abstractmethod
    def lacks_bucket(self) -> bool:
        """Return True only if object storage says that this path's bucket does not exist."""

    @abc.abstractmethod
    def size(self) -> int:
        """Return the file's size in bytes."""

    @abc.abstractmethod
    def modified_at(self) -> float:
        """Return when the file was last written, in seconds since 1970."""

    @abc.abstractmethod
    def version(self) -> list[object]:
        """Return JSON values that change whenever the file's content does, without reading it."""

    @abc.abstractmethod
    def is_intact(self, checksum: str) -> bool:
        """Return whether the file exists, and on a disk whether it has this checksum.

        In object storage the checksum is ignored. The service checks its own files, and reading
        them back would cost a download.
        """

    @abc.abstractmethod
    def files(self, recursive: bool = True) -> Mapping[str, Self]:
        """Return the files below this folder by relative path, in sorted order.

        A folder that does not exist has no files. Without `recursive`, subfolders are left out.
        """

    @abc.abstractmethod
    def split_at_pattern(self) -> tuple[Self, str]:
        """Return the folder before the first part that has a wildcard, and the rest of the path.

        Example: `data/2026-*/*.csv` gives `data` and `2026-*/*.csv`. Without a wildcard, the rest
        is empty.
        """

    @abc.abstractmethod
    def reading(self) -> AbstractContextManager[Path]:
        """Return a context that yields a local path: the original, or a temporary download.

        If nothing lies at this path, the block gets a path that does not exist.
        """

    @abc.abstractmethod
    def copy_to(self, target: Path) -> None:
        """Copy this file to `target`, creating its folders. Use a hard link if possible."""

    @abc.abstractmethod
    def upload(self, source: Path) -> None:
        """Store a copy of the local file `source` at this path, whole or not at all."""

    @abc.abstractmethod
    def writing(self) -> AbstractContextManager[Path]:
        """Return a context that yields a local path to write to, and then stores that file here.

        The file appears whole, or not at all if the block fails or the process is killed.
        """

    @abc.abstractmethod
    def writing_alone(self) -> AbstractContextManager[None]:
        """Lock this output for a block, or raise `UserError` if another process holds the lock.

        Object storage has no locks, so there the lock binds only the processes of this machine.
        """

    @abc.abstractmethod
    def remove_folder(self) -> None:
        """Delete this folder with all its files, if it exists."""

    # A folder that several processes fill, possibly over several attempts, takes these three steps:
    #
    #     work = target.work_folder("shards")
    #     work.mark_unfinished(kind="prepared data")
    #     ...  # Write the files into `work`.
    #     work.publish_as(target)

    @abc.abstractmethod
    def work_folder(self, purpose: str) -> Self:
        """Return the folder in which the files of this folder are written until all are there.

        On a disk that is the hidden sibling `.NAME.PURPOSE`. Object storage cannot rename a folder,
        so there it is this folder itself.
        """

    @abc.abstractmethod
    def mark_unfinished(self, **about: object) -> None:
        """Mark this work folder as incomplete, with the file `UNFINISHED`, which holds `about`.

        A work folder on a disk needs no mark and gets none, since its name is hidden.
        """

    @abc.abstractmethod
    def publish_as(self, target: "StoredPath") -> None:
        """Make this work folder visible to readers as `target`.

        This path must be `target.work_folder(...)`, or `target` itself. On a disk, the work folder
        is renamed and replaces any earlier `target`. In object storage, its `UNFINISHED` mark is
        deleted.
        """

    def refuse_unfinished(self) -> None:
        """Raise `UserError` if this folder is marked as unfinished. Readers call it first."""
        if (self / UNFINISHED).is_file():
            raise UserError(f"{self} is not whole yet. Wait for its job, or run that job again.")


def in_parallel(
    call: Callable[[S], T], items: Iterable[S], at_once: int = _REQUESTS_AT_ONCE
) -> list[T]:
    """Return `call(item)` for each item, in order. The calls run on up to `at_once` threads."""
    with concurrent.futures.ThreadPoolExecutor(at_once) as threads:
        return list(threads.map(call, items))


def copy_all(files: Mapping[str, StoredPath], folder: Path) -> None:
    """Copy `files` into `folder`, several at once. Each key is a copy's path inside `folder`."""
    for name, path in files.items():
        if ".." in name.split("/"):
            raise UserError(f"{path} would lie outside its folder. Remove it.")
    in_parallel(lambda name: files[name].copy_to(folder / name), files)
