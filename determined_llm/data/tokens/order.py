"""Decides which examples each epoch holds, and their order, from the seed and the epoch alone.

A *source* is one of the data sets that a job mixes, and a *shard* is one file of its tokenized
examples. Usually `epoch_order` shuffles all examples at once. If a source `is_large`,
`WindowedOrder` is used instead, which never builds a permutation of the whole corpus.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

WINDOW_SHARDS = 16
"""How many shards of one source are open, and shuffled together, at most."""


def epoch_counts(sizes: Sequence[int], weights: Sequence[float | None]) -> list[int]:
    """Return how many examples of each source an epoch holds, given the sources' sizes.

    Without weights that is each source once. With weights, the epoch is as long as the sources of
    nonzero weight together, and is divided in proportion to the weights.
    """
    if None in weights:
        return list(sizes)
    shares = np.array(weights, float)
    total = sum(size for size, share in zip(sizes, shares, strict=True) if share)
    ends = np.round(np.cumsum(shares) / shares.sum() * total).astype(int)
    return [int(count) for count in np.diff(ends, prepend=0)]


def epoch_order(
    sizes: Sequence[int], counts: Sequence[int], epoch: int, seed: int, shuffle: bool
) -> np.ndarray:
    """Return an epoch's examples in order, as indices into the sources laid end to end.

    `sizes` are the sources' numbers of examples, and `counts` come from `epoch_counts`.
    """
    offsets = np.cumsum([0, *sizes])
    drawn = [
        offsets[source] + _draw(size, count, epoch, [seed, source], shuffle)
        for source, (size, count) in enumerate(zip(sizes, counts, strict=True))
    ]
    order = np.concatenate(drawn)
    if not shuffle:
        return order
    # Shuffle as the transformers Trainer does, so that a job with one source sees its examples in
    # the same order as a plain Trainer script.
    generator = torch.Generator().manual_seed(seed + epoch)
    return np.asarray(order[torch.randperm(len(order), generator=generator).numpy()])


def _draw(size: int, count: int, epoch: int, seed: list[int], shuffle: bool) -> np.ndarray:
    """Return the `count` examples that one source of `size` examples gives to an epoch.

    The source goes on where the last epoch left it, and repeats only once all of it was seen.
    """
    if count in (0, size):
        return np.arange(count)
    first_pass, start = divmod(epoch * count, size)
    last_pass = ((epoch + 1) * count - 1) // size
    passes = [
        _permutation(size, [*seed, number], shuffle) for number in range(first_pass, last_pass + 1)
    ]
    return np.concatenate(passes)[start : start + count]


def _permutation(size: int, seed: list[int], shuffle: bool) -> np.ndarray:
    return np.random.default_rng(seed).permutation(size) if shuffle else np.arange(size)


def is_large(shard_sizes: Iterable[Sequence[int]]) -> bool:
    """Return whether any source has too many shards to shuffle whole, given their shards' sizes."""
    return any(len(sizes) > WINDOW_SHARDS for sizes in shard_sizes)


class DrawnExample(NamedTuple):
    """The example at one position of an epoch."""

    source: int
    row: int
    """The example's index in its source."""
    coming_shard: int
    """The index of a shard of that source to prefetch, because it will be needed soon."""


class WindowedOrder:
    """The order of examples for sources that are too large to shuffle whole.

    The sources are interleaved evenly. Each pass over a source shuffles its shards, takes them a
    *window* of up to 16 at a time, and shuffles the examples within the window. Any position in any
    epoch can be looked up without replaying earlier ones. Without `shuffle`, the sources follow one
    another, each in its stored order.

    `shard_sizes[source][shard]` is the number of examples in a shard. `counts[source]` is how many
    examples the source contributes to an epoch.
    """

    def __init__(
        self, shard_sizes: Sequence[Sequence[int]], counts: Sequence[int], seed: int, shuffle: bool
    ) -> None:
        self._sources = [
            _SourceOrder(sizes, [seed, source], shuffle) for source, sizes in enumerate(shard_sizes)
        ]
        self._counts = counts
        self._shuffle = shuffle

    def find(self, epoch: int, place: int) -> DrawnExample:
        """Return the example at position `place`, counted from 0, of an epoch."""
        # Source 0 takes `count` of the epoch's positions, source 1 takes its count of those that
        # remain, and so on. `place` is renumbered to count only the remaining positions.
        places_left = sum(self._counts)
        for source, count in enumerate(self._counts):
            # These count the source's places before `place`, and up to and including it.
            if self._shuffle:
                before = place * count // places_left
                through = (place + 1) * count // places_left
            else:
                before = min(place, count)
                through = min(place + 1, count)
            if through > before:
                row, coming_shard = self._sources[source].find(epoch * count + before)
                return DrawnExample(source, row, coming_shard)
            place -= before
            places_left -= count
        raise IndexError(place)


class _SourceOrder:
    """The endless order of one source's examples, pass after pass. It holds one window's order."""

    def __init__(self, shard_sizes: Sequence[int], seed: list[int], shuffle: bool) -> None:
        self._shard_sizes = np.array(shard_sizes, np.int64)
        self._seed = seed
        self._shuffle = shuffle
        self._shard_starts = np.cumsum([0, *shard_sizes])
        # Windows are of even size, so that the last is not one shard alone.
        windows = math.ceil(len(shard_sizes) / WINDOW_SHARDS)
        self._window_edges = np.arange(windows + 1) * len(shard_sizes) // windows
        self._draws = range(0)  # The draws that the current window serves.

    def find(self, draw: int) -> tuple[int, int]:
        """Return the example that is drawn after `draw` others, and a shard of the next window."""
        if draw not in self._draws:
            self._enter_window(draw)
        place = draw - self._draws.start
        # Step through the next window's shards in proportion to the progress through this window,
        # so that prefetching is spread out.
        coming = self._coming_shards[place * len(self._coming_shards) // len(self._draws)]
        return int(self._rows[place]), int(coming)

    def _enter_window(self, draw: int) -> None:
        pass_number, place = divmod(draw, int(self._shard_starts[-1]))
        shards = _permutation(len(self._shard_sizes), [*self._seed, pass_number, 0], self._shuffle)
        window_starts = np.cumsum([0, *self._shard_sizes[shards]])[self._window_edges]
        window = int(np.searchsorted(window_starts, place, side="right")) - 1
        windows = np.split(shards, self._window_edges[1:-1])
        starts = self._shard_starts
        rows = np.concatenate([np.arange(starts[n], starts[n + 1]) for n in windows[window]])
        seed = [*self._seed, pass_number, 1 + window]
        self._rows = rows[_permutation(len(rows), seed, self._shuffle)]
        is_last = window == len(windows) - 1
        # After the last window there is nothing to fetch, so a shard that is open is named.
        self._coming_shards = windows[window][:1] if is_last else windows[window + 1]
        first_draw = draw - place + int(window_starts[window])
        self._draws = range(first_draw, first_draw + len(rows))
