"""Examples in many files, each of which is checked, and fetched if need be, when it is needed."""

import bisect
import concurrent.futures
import contextlib
import functools
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np

from determined_llm.data.tokens import cache_entries
from determined_llm.data.tokens.order import WINDOW_SHARDS
from determined_llm.data.tokens.origins import Origin
from determined_llm.data.tokens.store import Part, Store
from determined_llm.rendering.example import Example
from determined_llm.storage import checksums, paths
from determined_llm.storage.paths import AnyPath, RemotePath
from determined_llm.utils.errors import Damage


class Shard(NamedTuple):
    file: str
    """Relative to its prepared folder."""
    examples: int
    checksum: str


class ShardedPart:
    """As `Part`. Nothing here grows with the number of examples."""

    def __init__(
        self, folder: AnyPath, shards: list[Shard], sizes: dict[str, Any], cache: Path
    ) -> None:
        self._folder, self._shards, self._sizes, self._cache = folder, shards, sizes, cache
        self.shard_sizes = [shard.examples for shard in shards]
        self._starts = [0, *itertools.accumulate(self.shard_sizes)]
        self._open: dict[int, Store] = {}
        self._asked_ahead: int | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_open": {}}

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Example:
        number = self._shard_of(index)
        return self._store(number)[index - self._starts[number]]

    def _shard_of(self, index: int) -> int:
        return bisect.bisect_right(self._starts, index) - 1

    def _store(self, number: int) -> Store:
        store = self._open.pop(number, None) or self._opened(number)
        self._open[number] = store  # So they stand in the order of their last use.
        for stale in list(self._open)[: -2 * WINDOW_SHARDS]:
            self._open.pop(stale, None)
        return store

    def _opened(self, number: int) -> Store:
        return open_shard(self._folder, self._shards[number], self._cache)

    def fetch(self, indices: Iterable[int], coming_shard: int) -> None:
        """Open these examples' shards side by side, and start on one that is needed later."""
        if missing := sorted(set(map(self._shard_of, indices)) - self._open.keys()):
            missing = missing[:WINDOW_SHARDS]
            self._open.update(zip(missing, paths.in_parallel(self._opened, missing), strict=True))
        is_new = coming_shard != self._asked_ahead and coming_shard not in self._open
        if is_new and isinstance(self._folder, RemotePath):
            self._asked_ahead = coming_shard
            # A failure here is met again, and raised, when the shard is needed.
            _background(os.getpid()).submit(self._opened, coming_shard)

    def sizes(self) -> dict[str, Any]:
        return self._sizes

    @property
    def lengths(self) -> np.ndarray:
        return np.concatenate([part.lengths for part in self.parts()])

    def parts(self) -> Iterator[Part]:
        """Each shard in turn. So this, and all that uses it, reads the whole source."""
        return (Part(self._store(number)) for number in range(len(self._shards)))

    def origins(self) -> Iterator[Origin]:
        return (origin for part in self.parts() for origin in part.origins())

    def examples(self) -> Iterator[tuple[Origin, Example]]:
        return (example for part in self.parts() for example in part.examples())

    def prompt_keys(self) -> np.ndarray | None:
        keys = [part.prompt_keys() for part in self.parts()]
        known = [each for each in keys if each is not None]
        return np.concatenate(known) if len(known) == len(keys) else None


@functools.cache
def _background(process: int) -> concurrent.futures.ThreadPoolExecutor:
    """A forked child has none of its parent's threads."""
    return concurrent.futures.ThreadPoolExecutor(2)


def open_shard(folder: AnyPath, shard: Shard, cache: Path) -> Store:
    path = folder / shard.file
    if isinstance(path, RemotePath):
        with cache_entries.naming_cache(cache, f"Cannot keep {path}"):
            store = _fetched(path, shard.checksum, cache)
    else:
        store = _if_sound(path, shard.checksum)
    if store is None:
        raise Damage(
            f"{folder} is damaged: {shard.file} is missing or does not match its checksum. "
            "Restore it, or delete the folder and prepare it again."
        )
    return store


def _if_sound(path: Path, checksum: str) -> Store | None:
    with contextlib.suppress(FileNotFoundError):
        return Store(path) if checksums.hash_file(path) == checksum else None
    return None


def _fetched(source: RemotePath, checksum: str, cache: Path) -> Store | None:
    folder, limit = cache / cache_entries.SHARDS, cache_entries.shard_limit()
    folder.mkdir(parents=True, exist_ok=True)
    # Shards share a few locks and unfinished names, so that those never pile up.
    copy, partial = folder / f"{checksum}.arrow", folder / f".{checksum[:2]}.partial"
    with filelock.FileLock(partial.with_suffix(".lock")):
        with contextlib.suppress(OSError):
            os.utime(copy)
        if store := _if_sound(copy, checksum):
            return store
        source.download(partial)
        store = _if_sound(partial, checksum)  # Mapped before another process can evict it.
        if store:
            partial.replace(copy)
        else:
            partial.unlink()
    cache_entries.prune(cache_entries.list_entries(cache, ("shard",)), limit)
    return store
