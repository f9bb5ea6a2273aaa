"""Which examples each epoch holds, and in what order. It depends on the seed and epoch alone."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

WINDOW_SHARDS = 16
"""Of a source, so many are open and shuffled together."""


def epoch_counts(sizes: Sequence[int], weights: Sequence[float | None]) -> list[int]:
    """How many examples of each source an epoch holds. It is as long as the sources together."""
    if None in weights:
        return list(sizes)
    shares = np.array(weights, float)
    total = sum(size for size, share in zip(sizes, shares, strict=True) if share)
    ends = np.round(np.cumsum(shares) / shares.sum() * total).astype(int)
    return [int(count) for count in np.diff(ends, prepend=0)]


def epoch_order(
    sizes: Sequence[int], counts: Sequence[int], epoch: int, seed: int, shuffle: bool
) -> np.ndarray:
    """Indices into the sources laid end to end."""
    offsets = np.cumsum([0, *sizes])
    order = np.concatenate(
        [
            offsets[source] + _draw(size, count, epoch, [seed, source], shuffle)
            for source, (size, count) in enumerate(zip(sizes, counts, strict=True))
        ]
    )
    if not shuffle:
        return order
    # The Trainer's own shuffle, so that one source is seen in the order that a plain script sees.
    generator = torch.Generator().manual_seed(seed + epoch)
    return np.asarray(order[torch.randperm(len(order), generator=generator).numpy()])


def _draw(size: int, count: int, epoch: int, seed: list[int], shuffle: bool) -> np.ndarray:
    """A source goes on where the last epoch left it, and repeats only once all of it was seen."""
    if count in (0, size):
        return np.arange(count)
    start = epoch * count
    passes = [
        np.random.default_rng([*seed, number]).permutation(size) if shuffle else np.arange(size)
        for number in range(start // size, (start + count - 1) // size + 1)
    ]
    return np.concatenate(passes)[start % size : start % size + count]


def is_large(shard_sizes: Iterable[Sequence[int]]) -> bool:
    """Whether some source is too large to shuffle whole."""
    return any(len(sizes) > WINDOW_SHARDS for sizes in shard_sizes)


class WindowedOrder:
    """For sources too large to shuffle whole. Any place in any epoch is found as quickly.

    The sources take turns evenly. Each pass over a source shuffles its shards, takes them a
    window at a time, and shuffles the examples within the window.
    """

    def __init__(
        self, shard_sizes: Sequence[Sequence[int]], counts: Sequence[int], seed: int, shuffle: bool
    ) -> None:
        self._sources = [
            _Source(sizes, [seed, source], shuffle) for source, sizes in enumerate(shard_sizes)
        ]
        self._counts, self._shuffle = counts, shuffle

    def find(self, epoch: int, place: int) -> tuple[int, int, int]:
        """The source, the example's index in it, and a shard of it that is needed later."""
        left = sum(self._counts)
        for source, count in enumerate(self._counts):
            # How many of the places before this one, and up to it, are this source's.
            before, through = min(place, count), min(place + 1, count)
            if self._shuffle:
                before, through = place * count // left, (place + 1) * count // left
            if through > before:
                return source, *self._sources[source].find(epoch * count + before)
            place, left = place - before, left - count
        raise IndexError(place)


class _Source:
    def __init__(self, sizes: Sequence[int], seed: list[int], shuffle: bool) -> None:
        self._sizes, self._seed, self._shuffle = np.array(sizes, np.int64), seed, shuffle
        self._starts = np.cumsum([0, *sizes])
        # Windows of even size, so that the last is not one shard alone.
        windows = -(-len(sizes) // WINDOW_SHARDS)
        self._edges = np.arange(windows + 1) * len(sizes) // windows
        self._held: range = range(0)

    def find(self, drawn: int) -> tuple[int, int]:
        if drawn not in self._held:
            self._enter_window(drawn)
        place = drawn - self._held.start
        coming = self._coming[place * len(self._coming) // len(self._held)]
        return int(self._indices[place]), int(coming)

    def _enter_window(self, drawn: int) -> None:
        number, place = divmod(drawn, int(self._starts[-1]))
        shards = self._permuted(len(self._sizes), number, 0)
        starts = np.cumsum([0, *self._sizes[shards]])[self._edges]
        window = int(np.searchsorted(starts, place, side="right")) - 1
        own, *later = np.split(shards, self._edges[window:][:3])[1:]
        indices = np.concatenate([np.arange(*self._starts[s : s + 2]) for s in own])
        self._indices = indices[self._permuted(len(indices), number, 1 + window)]
        self._coming = later[0] if len(later[0]) else own[:1]
        first = drawn - place + int(starts[window])
        self._held = range(first, first + len(indices))

    def _permuted(self, size: int, *entropy: int) -> np.ndarray:
        if not self._shuffle:
            return np.arange(size)
        return np.random.default_rng([*self._seed, *entropy]).permutation(size)
