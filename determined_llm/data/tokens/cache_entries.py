"""The cache's folder: copies of what lies in object storage, its size limit, and pruning."""

import contextlib
import dataclasses
import fcntl
import functools
import math
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from determined_llm.data.tokens.digests import digest_of
from determined_llm.records.listing import find_damage
from determined_llm.storage import files, paths
from determined_llm.storage.paths import RemotePath
from determined_llm.utils.console import log, print_table
from determined_llm.utils.errors import Damage, UserError

SHARDS = "shards"
_LIMIT_VARIABLE, _USUAL_LIMIT_GB = "DETLLM_CACHE_GB", 20
# Only what bears such a name is ever removed, as the folder may hold a user's files too.
_ENTRY = re.compile(r"\.?(?P<digest>[0-9a-f]{32})(\.arrow|\.partial|\.shards)?")
_KINDS = {"tokens": "", "download": "downloads", "shard": SHARDS}


@dataclasses.dataclass
class Entry:
    kind: str
    path: Path
    size: int
    last_used: float


def shard_limit() -> float:
    """In bytes."""
    given = os.environ.get(_LIMIT_VARIABLE) or _USUAL_LIMIT_GB
    with contextlib.suppress(ValueError):
        if 0 < float(given) < math.inf:
            return float(given) * 1e9
    raise UserError(f"{_LIMIT_VARIABLE}: expected gigabytes, such as 20, got {given!r}.")


def list_entries(root: Path, kinds: tuple[str, ...] = tuple(_KINDS)) -> list[Entry]:
    """The longest unused first."""
    entries = []
    for kind in kinds:
        for path in (root / _KINDS[kind]).glob("*"):
            with contextlib.suppress(FileNotFoundError):  # Another process has just removed it.
                if _ENTRY.fullmatch(path.name):
                    status = path.stat()
                    size = sum(files.file_sizes(path).values()) if path.is_dir() else status.st_size
                    entries.append(Entry(kind, path, size, status.st_mtime))
    return sorted(entries, key=lambda entry: entry.last_used)


def print_entries(root: Path) -> None:
    entries, table = list_entries(root), [["kind", "GB", "last used", "where"]]
    shards = [entry for entry in entries if entry.kind == "shard"]
    listed = [entry for entry in entries if entry.kind != "shard"]
    if shards:
        size = sum(shard.size for shard in shards)
        listed.append(Entry(f"{len(shards):,} shards", root / SHARDS, size, shards[-1].last_used))
    for entry in listed:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        table.append([entry.kind, f"{entry.size / 1e9:.3f}", when, entry.path.name])
    if listed:
        print_table(table)
    print(f"{root} holds {sum(entry.size for entry in entries) / 1e9:.3f} GB.")


def prune(entries: list[Entry], keep_bytes: float) -> list[Entry]:
    """Remove the first ones until the rest fit, but none that a job holds. Returns them."""
    excess, removed = sum(entry.size for entry in entries) - keep_bytes, []
    for entry in entries:
        if excess > 0 and _remove(entry.path):
            excess -= entry.size
            removed.append(entry)
    return removed


def _remove(path: Path) -> bool:
    if not path.is_dir():  # A job that has mapped a shard goes on reading it.
        path.unlink(missing_ok=True)
        return True
    digest = path.name.lstrip(".").partition(".")[0]
    try:
        with filelock.FileLock(path.with_name(f"{digest}.lock"), timeout=0), _opened(path) as held:
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            files.remove_folder(path)
    except (filelock.Timeout, BlockingIOError):
        return False
    return True


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@functools.cache
def hold(folder: Path) -> None:
    """Mark an entry as just used, and keep pruning away from it while this process lives."""
    with contextlib.suppress(OSError):  # The cache may be read-only, or on a disk without locks.
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
        os.utime(folder)


@contextlib.contextmanager
def naming_cache(root: Path, what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"{what} in the cache {root}: {error}. Free space there, as with `detllm cache "
            "--prune`, or point `data.cache` or DETLLM_CACHE at another folder."
        ) from None


def downloaded(folder: RemotePath, named: dict[str, RemotePath], root: Path) -> Path:
    """A copy of these files of a folder. One download serves all who share the cache."""
    paths.refuse_unfinished(folder)
    versions = paths.in_parallel(RemotePath.version, named.values())
    entry = root / _KINDS["download"] / digest_of([list(named), versions])
    with naming_cache(root, f"Cannot keep {folder}"):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(entry.with_suffix(".lock")):
            if not entry.is_dir() or find_damage(entry):
                log.info("Downloading %s into %s", folder, entry)
                with files.building_folder(entry) as partial:
                    paths.download_all(named, partial)
                    if damage := find_damage(partial):
                        raise Damage(
                            f"{folder} is damaged: {damage}. Restore it, or make it again."
                        )
            hold(entry)
    return entry
