"""Manages the cache's folder: copies of what lies in object storage, its size limit, and pruning.

Tokenized sources lie at the folder's top, whole folders from object storage in `downloads/`, and
single shards from there in `shards/`. `pictures/` has copies of the pictures that lie inside rows,
and `features/` what a frozen vision tower has made of each picture.
"""

import contextlib
import dataclasses
import fcntl
import functools
import math
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock

from determined_llm.data.tokens.digests import digest_of
from determined_llm.records.damage import find_damage
from determined_llm.storage import files
from determined_llm.storage.interface import StoredPath, copy_all, in_parallel
from determined_llm.utils.console import log, print_table
from determined_llm.utils.errors import Damage, UserError

SHARDS = "shards"
PICTURES = "pictures"
_SUBFOLDERS = {
    "tokens": "",
    "download": "downloads",
    "shard": SHARDS,
    "pictures": PICTURES,
    "features": "features",
}
_LISTED_TOGETHER = ("shard", "features")
_LIMIT_VARIABLE = "DETLLM_CACHE_GB"
_USUAL_LIMIT_GB = 20
# Only what bears such a name is ever removed, as the folder may hold a user's files too.
_ENTRY_NAME = re.compile(r"\.?[0-9a-f]{32}(\.arrow|\.partial|\.shards)?")


@dataclasses.dataclass
class CacheEntry:
    """A file or folder in the cache, which is kept or removed as a whole."""

    kind: str
    """`tokens`, `download`, `shard`, `pictures` or `features`."""
    path: Path
    size: int
    """The size in bytes."""
    last_used: float
    """When a job last used the entry, in seconds since 1970."""


def shard_limit() -> float:
    """Return the size limit in bytes for cached copies of shards: DETLLM_CACHE_GB, or 20 GB."""
    given = os.environ.get(_LIMIT_VARIABLE) or _USUAL_LIMIT_GB
    with contextlib.suppress(ValueError):
        if 0 < float(given) < math.inf:
            return float(given) * 1e9
    raise UserError(f"{_LIMIT_VARIABLE}: expected gigabytes, such as 20, got {given!r}.")


def list_entries(root: Path, kinds: tuple[str, ...] = tuple(_SUBFOLDERS)) -> list[CacheEntry]:
    """Return the entries of these kinds in the cache at `root`, the least recently used first."""
    entries = []
    for kind in kinds:
        for path in (root / _SUBFOLDERS[kind]).glob("*"):
            if not _ENTRY_NAME.fullmatch(path.name):
                continue
            with contextlib.suppress(FileNotFoundError):  # Another process has just removed it.
                status = path.stat()
                size = sum(files.file_sizes(path).values()) if path.is_dir() else status.st_size
                entries.append(CacheEntry(kind, path, size, status.st_mtime))
    return sorted(entries, key=lambda entry: entry.last_used)


def print_entries(root: Path) -> None:
    """Print the table of `detllm cache`, in which all shards share one line, as do features."""
    entries = list_entries(root)
    lines = [entry for entry in entries if entry.kind not in _LISTED_TOGETHER]
    for kind in _LISTED_TOGETHER:
        alike = [entry for entry in entries if entry.kind == kind]
        if alike:
            folder = root / _SUBFOLDERS[kind]
            size = sum(entry.size for entry in alike)
            title = f"{len(alike):,} {folder.name}"
            lines.append(CacheEntry(title, folder, size, alike[-1].last_used))
    table = [["kind", "GB", "last used", "where"]]
    for entry in lines:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        table.append([entry.kind, f"{entry.size / 1e9:.3f}", when, entry.path.name])
    if lines:
        print_table(table)
    print(f"{root} holds {sum(entry.size for entry in entries) / 1e9:.3f} GB.")


def prune(entries: list[CacheEntry], keep_bytes: float) -> list[CacheEntry]:
    """Delete entries in the given order until at most `keep_bytes` remain. Return those deleted.

    A folder is skipped if a running job is writing it, or has locked it with `hold`. So more than
    `keep_bytes` may remain.
    """
    excess = sum(entry.size for entry in entries) - keep_bytes
    removed = []
    for entry in entries:
        if excess > 0 and _remove_unless_held(entry.path):
            excess -= entry.size
            removed.append(entry)
    return removed


def _remove_unless_held(path: Path) -> bool:
    # A shard is always safe to delete: a job that has memory-mapped it can still read it.
    if not path.is_dir():
        path.unlink(missing_ok=True)
        return True
    digest = path.name.lstrip(".").partition(".")[0]
    writers_lock = filelock.FileLock(path.with_name(f"{digest}.lock"), timeout=0)
    try:
        with writers_lock, _descriptor_of(path) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # This fails if a job holds it.
            files.remove_folder(path)
    except (filelock.Timeout, BlockingIOError):
        return False
    return True


@contextlib.contextmanager
def _descriptor_of(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@functools.cache
def hold(folder: Path) -> None:
    """Mark an entry as just used, and lock it against `prune` until this process exits."""
    with contextlib.suppress(OSError):  # The cache may be read-only, or on a disk without locks.
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
        os.utime(folder)


@contextlib.contextmanager
def explaining_cache_errors(root: Path, what: str) -> Iterator[None]:
    """Turn a disk's error in the block into a `UserError` that names the cache, with a remedy.

    `what` opens the message, as in "Cannot keep s3://bucket/model".
    """
    try:
        yield
    except OSError as error:
        raise UserError(
            f"{what} in the cache {root}: {error}. Free space there, as with `detllm cache "
            "--prune`, or point `data.cache` or DETLLM_CACHE at another folder."
        ) from None


def downloaded(folder: StoredPath, named: Mapping[str, StoredPath], root: Path) -> Path:
    """Download some files of the remote `folder` into the cache at `root`, and return the copy.

    `named` maps each relative path in the copy to the remote file. All processes that share the
    cache reuse one download, until a remote file changes or the copy is damaged.
    """
    folder.refuse_unfinished()
    versions = in_parallel(lambda path: path.version(), named.values())
    entry = root / _SUBFOLDERS["download"] / digest_of([list(named), versions])
    with explaining_cache_errors(root, f"Cannot keep {folder}"):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(entry.with_suffix(".lock")):
            if not entry.is_dir() or find_damage(entry):
                _download(folder, named, entry)
            hold(entry)
    return entry


def _download(folder: StoredPath, named: Mapping[str, StoredPath], entry: Path) -> None:
    log.info("Downloading %s into %s", folder, entry)
    with files.building_folder(entry) as partial:
        copy_all(named, partial)
        damage = find_damage(partial)
        if damage:
            raise Damage(f"{folder} is damaged: {damage}. Restore it, or make it again.")
