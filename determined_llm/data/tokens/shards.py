"""Writes and opens shards, the files of examples in a prepared folder.

A shard is checked against its checksum only when it is opened. One in object storage is first
copied into the cache.
"""

import bisect
import concurrent.futures
import contextlib
import functools
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import filelock
import numpy as np

from determined_llm.data.tokens import cache_entries
from determined_llm.data.tokens.order import WINDOW_SHARDS
from determined_llm.data.tokens.origins import Origin
from determined_llm.data.tokens.store import ExampleStore, Part, write_arrow
from determined_llm.rendering.example import Example
from determined_llm.storage import checksums
from determined_llm.storage.interface import StoredPath, in_parallel
from determined_llm.utils.errors import Damage

_MOST_OPEN_SHARDS = 2 * WINDOW_SHARDS


class Shard(NamedTuple):
    """A shard as the manifest lists it."""

    file: str
    """The shard's path inside its prepared folder."""
    examples: int
    checksum: str


class WrittenShard(TypedDict):
    """What `write_shard` reports of a shard. It is stored as JSON while the work goes on."""

    file: str
    examples: int
    checksum: str
    """The checksum of the file's bytes."""
    digest: str
    """The digest of the examples, which does not depend on how they are stored."""
    labelled: int
    """The number of tokens to learn."""
    lengths: list[tuple[int, int]]
    """Each length, and how many examples have it."""


def as_listed(written: WrittenShard) -> Shard:
    """Return what the manifest keeps of a shard that was written."""
    return Shard(written["file"], written["examples"], written["checksum"])


def write_shard(
    folder: StoredPath, file: str, examples: Iterable[tuple[Origin, Example]]
) -> tuple[WrittenShard, ExampleStore]:
    """Write the examples to `folder / file`, whole or not at all.

    Return a description of the shard, and its examples. Those are opened before any upload, so
    reading them costs no download.
    """
    with (folder / file).writing() as path:
        digest = write_arrow(path, examples)
        store = ExampleStore(path)
        lengths, counts = np.unique(store.column("length"), return_counts=True)
        written: WrittenShard = {
            "file": file,
            "examples": len(store),
            "checksum": checksums.hash_file(path),
            "digest": digest,
            "labelled": int(store.column("labelled").sum()),
            "lengths": list(zip(lengths.tolist(), counts.tolist(), strict=True)),
        }
    return written, store


def open_shard(folder: StoredPath, shard: Shard, cache: Path) -> ExampleStore:
    """Return a shard's examples, or raise `Damage` if it is missing or has another checksum.

    A shard in object storage is read from its copy in the `cache` folder, which is made if need be.
    """
    path = folder / shard.file
    if path.on_disk:
        store = _open_if_intact(path.on_disk, shard.checksum)
    else:
        with cache_entries.explaining_cache_errors(cache, f"Cannot keep {path}"):
            store = _open_cached_copy(path, shard.checksum, cache)
    if store is None:
        raise Damage(
            f"{folder} is damaged: {shard.file} is missing or does not match its checksum. "
            "Restore it, or delete the folder and prepare it again."
        )
    return store


def _open_if_intact(path: Path, checksum: str) -> ExampleStore | None:
    with contextlib.suppress(FileNotFoundError):
        if checksums.hash_file(path) == checksum:
            return ExampleStore(path)
    return None


def _open_cached_copy(source: StoredPath, checksum: str, cache: Path) -> ExampleStore | None:
    folder = cache / cache_entries.SHARDS
    limit = cache_entries.shard_limit()
    folder.mkdir(parents=True, exist_ok=True)
    copy = folder / f"{checksum}.arrow"
    # Name the lock and the temporary file by two digits of the checksum, so that only a bounded
    # number of such files can accumulate.
    partial = folder / f".{checksum[:2]}.partial"
    with filelock.FileLock(partial.with_suffix(".lock")):
        with contextlib.suppress(OSError):
            os.utime(copy)  # Pruning removes the copies with the oldest dates.
        store = _open_if_intact(copy, checksum)
        if store is not None:
            return store
        source.copy_to(partial)
        store = _open_if_intact(partial, checksum)  # Mapped before another process can evict it.
        if store is None:
            partial.unlink()
        else:
            partial.replace(copy)
    cache_entries.prune(cache_entries.list_entries(cache, kinds=("shard",)), limit)
    return store


class ShardedPart:
    """One source's examples in a prepared folder, indexed as if its shards lay end to end.

    It has the reading methods of `store.Part`. Only the shards last used stay open, so its memory
    does not grow with the number of examples. `sizes` is the manifest's description of the
    examples, and `cache` is the folder for copies of shards in object storage.
    """

    def __init__(
        self, folder: StoredPath, shards: list[Shard], sizes: dict[str, Any], cache: Path
    ) -> None:
        self._folder = folder
        self._shards = shards
        self._sizes = sizes
        self._cache = cache
        self.shard_sizes = [shard.examples for shard in shards]
        self._starts = [0, *itertools.accumulate(self.shard_sizes)]
        self._open_stores: dict[int, ExampleStore] = {}
        self._prefetched: int | None = None

    def __getstate__(self) -> dict[str, object]:
        # Do not pickle open shards. A DataLoader worker reopens them, since their cached copies may
        # have been evicted.
        return self.__dict__ | {"_open_stores": {}}

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Example:
        number = self._shard_of(index)
        return self._store(number)[index - self._starts[number]]

    def _shard_of(self, index: int) -> int:
        return bisect.bisect_right(self._starts, index) - 1

    def _store(self, number: int) -> ExampleStore:
        store = self._open_stores.pop(number, None)
        if store is None:
            store = self._open(number)
        self._open_stores[number] = store  # Reinsert, to keep the dict in LRU order.
        for stale in list(self._open_stores)[:-_MOST_OPEN_SHARDS]:
            self._open_stores.pop(stale, None)
        return store

    def _open(self, number: int) -> ExampleStore:
        return open_shard(self._folder, self._shards[number], self._cache)

    def fetch(self, indices: Iterable[int], coming_shard: int) -> None:
        """Open the shards of the examples at `indices`, several at once, ahead of their reading.

        In object storage, also begin to download shard number `coming_shard` in the background.
        """
        needed = set(map(self._shard_of, indices))
        missing = sorted(needed - self._open_stores.keys())[:WINDOW_SHARDS]
        if missing:
            self._open_stores.update(zip(missing, in_parallel(self._open, missing), strict=True))
        is_new = coming_shard != self._prefetched and coming_shard not in self._open_stores
        if is_new and self._folder.on_disk is None:
            self._prefetched = coming_shard
            # A failure here is met again, and raised, when the shard is needed.
            _background_threads(os.getpid()).submit(self._open, coming_shard)

    def sizes(self) -> dict[str, Any]:
        """Return the numbers of examples and tokens, and their lengths, without opening a shard."""
        return self._sizes

    @property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each example."""
        return np.concatenate([part.lengths for part in self.parts()])

    def parts(self) -> Iterator[Part]:
        """Yield each shard in turn. This opens them all, as do `lengths` and the methods below."""
        return (Part(self._store(number)) for number in range(len(self._shards)))

    def origins(self) -> Iterator[Origin]:
        """Yield what is stored beside each example: its keys, and its place in its source."""
        for part in self.parts():
            yield from part.origins()

    def examples(self) -> Iterator[tuple[Origin, Example]]:
        """Yield each example with its origin, as `write_shard` takes them."""
        for part in self.parts():
            yield from part.examples()

    def prompt_keys(self) -> np.ndarray | None:
        """Return the hashes of all the examples' prompts, or None if their format has none.

        Like `parts`, this opens every shard.
        """
        keys = []
        for part in self.parts():
            of_shard = part.prompt_keys()
            if of_shard is None:
                return None
            keys.append(of_shard)
        return np.concatenate(keys)


@functools.cache
def _background_threads(process_id: int) -> concurrent.futures.ThreadPoolExecutor:
    """Return one pool for each process, since a forked child has none of its parent's threads."""
    return concurrent.futures.ThreadPoolExecutor(2)
