"""Keeps what a frozen tower has made of each picture, in memory or in the cache on disk."""

import collections
import contextlib
import os
import shutil
from pathlib import Path
from typing import Protocol

import safetensors.torch
import xxhash
from torch import Tensor

from determined_llm.data.tokens.cache_entries import list_entries, prune, shard_limit
from determined_llm.data.tokens.digests import digest_of
from determined_llm.rendering.pictures import Picture
from determined_llm.storage import files
from determined_llm.utils.console import log

Encoded = dict[str, Tensor]
"""A picture's features, and any small inputs from which its tokens' positions follow."""

_KIND = "features"
_MEMORY_BYTES = 2**25
_CHECKSUM_BYTES = 16
# Listing the folder is slow, so it is pruned only after each such share of its limit is written.
_SHARE_BETWEEN_PRUNINGS = 1 / 20


class FeatureStore(Protocol):
    """A bounded cache, from which the least recently used pictures go first."""

    def holds(self, picture: Picture) -> bool:
        """Say whether `get` is likely to find the picture."""

    def get(self, picture: Picture) -> Encoded | None:
        """Return the very values that `put` was given, on the CPU, or None if they are gone."""

    def put(self, picture: Picture, encoded: Encoded) -> None:
        """Keep a picture's features, if there is room."""


class FeaturesInMemory:
    """A `FeatureStore` for the last few pictures, as a chat's later turns need them."""

    def __init__(self) -> None:
        self._kept: collections.OrderedDict[Picture, Encoded] = collections.OrderedDict()
        self._bytes = 0

    def holds(self, picture: Picture) -> bool:
        """Say whether the picture is kept."""
        return picture in self._kept

    def get(self, picture: Picture) -> Encoded | None:
        """Return the picture's features, or None."""
        if picture in self._kept:
            self._kept.move_to_end(picture)
        return self._kept.get(picture)

    def put(self, picture: Picture, encoded: Encoded) -> None:
        """Keep a picture that is not kept yet, and drop the oldest ones beyond 32 MiB."""
        without_content = Picture(picture.digest, picture.width, picture.height)
        self._kept[without_content] = _on_cpu(encoded)
        self._bytes += _size_of(encoded)
        while self._bytes > _MEMORY_BYTES and len(self._kept) > 1:
            _, oldest = self._kept.popitem(last=False)
            self._bytes -= _size_of(oldest)


class FeaturesOnDisk:
    """A `FeatureStore` that all ranks and jobs with one cache folder share.

    Each picture has a file: a checksum, and then its tensors. A damaged file counts as missing. The
    files take at most DETLLM_CACHE_GB, and half of the disk's free space.

    Args:
        root: The cache's folder.
        tower_digest: A hash of everything but the picture that decides its features.
    """

    def __init__(self, root: Path, tower_digest: str) -> None:
        self._root = root
        self._tower_digest = tower_digest
        self._limit = shard_limit()
        self._bytes_until_pruning = 0.0
        self._has_warned = False

    def holds(self, picture: Picture) -> bool:
        """Say whether the picture has a file."""
        return os.access(self._path_of(picture), os.R_OK)

    def get(self, picture: Picture) -> Encoded | None:
        """Read the picture's features, and mark them as just used."""
        path = self._path_of(picture)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        tensors = content[_CHECKSUM_BYTES:]
        if content[:_CHECKSUM_BYTES] != xxhash.xxh3_128_digest(tensors):
            return None
        with contextlib.suppress(OSError):  # The cache may be read-only.
            os.utime(path)
        return safetensors.torch.load(tensors)

    def put(self, picture: Picture, encoded: Encoded) -> None:
        """Write the picture's features. If that fails, training goes on without them."""
        tensors = safetensors.torch.save(_on_cpu(encoded))
        try:
            with files.building_file(self._path_of(picture)) as partial:
                partial.write_bytes(xxhash.xxh3_128_digest(tensors) + tensors)
            self._bytes_until_pruning -= len(tensors)
            if self._bytes_until_pruning <= 0:
                self._prune()
        except OSError as error:
            if not self._has_warned:
                log.warning("Pictures' features cannot be kept in %s: %s", self._root, error)
            self._has_warned = True

    def _prune(self) -> None:
        entries = list_entries(self._root, (_KIND,))
        room = shutil.disk_usage(self._root).free + sum(entry.size for entry in entries)
        limit = min(self._limit, room / 2)
        self._bytes_until_pruning = limit * _SHARE_BETWEEN_PRUNINGS
        prune(entries, limit - self._bytes_until_pruning)

    def _path_of(self, picture: Picture) -> Path:
        return self._root / _KIND / digest_of([self._tower_digest, picture.digest])


def _on_cpu(encoded: Encoded) -> Encoded:
    return {name: tensor.cpu().contiguous() for name, tensor in encoded.items()}


def _size_of(encoded: Encoded) -> int:
    return sum(tensor.nbytes for tensor in encoded.values())
