"""Finds the rows that may be near copies, by the bands of their MinHash signatures.

A *bucket* is the rows that have the same value in one band. A row is compared with only a few rows
of its buckets, however large they are, so the work grows in proportion to the rows.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from determined_llm.curation.shingles import BANDS

_MOST_CANDIDATES = 3
_MOST_PEERS = 16
_INDEX_BITS = np.uint64(32)
_INDEX_MASK = np.uint64(2**32 - 1)


class Suspect(NamedTuple):
    """A row that shares a bucket with an earlier row. Rows are indices into `Buckets.rows`."""

    row: int
    candidates: list[int]
    """The earlier rows to compare it with, the likeliest first."""
    starts: np.ndarray
    """Where its bucket starts in each band's sorted entries."""
    sizes: np.ndarray
    """The number of rows in each of its buckets."""


class Buckets:
    """An index of the rows that share a bucket with another row.

    `numbers` are the rows' rising numbers in the input, and `bands` has shape `(rows, BANDS)`.
    """

    def __init__(self, numbers: np.ndarray, bands: np.ndarray) -> None:
        shares_bucket = np.zeros(len(numbers), bool)
        for band in range(BANDS):
            entries = _sorted_entries(bands[:, band])
            values = entries >> _INDEX_BITS
            repeated = np.flatnonzero(values[1:] == values[:-1])
            shares_bucket[entries[repeated] & _INDEX_MASK] = True
            shares_bucket[entries[repeated + 1] & _INDEX_MASK] = True
        self.rows: np.ndarray = numbers[shares_bucket]
        """The input's numbers of the rows in the index."""
        self._bands = bands[shares_bucket]
        self._entries = [_sorted_entries(self._bands[:, band]) for band in range(BANDS)]

    def suspects(self, start: int, end: int) -> Iterator[Suspect]:
        """Yield those of `rows[start:end]` that share a bucket with an earlier row."""
        bands = self._bands[start:end]
        lowest = bands.astype(np.uint64) << _INDEX_BITS
        starts = np.empty(bands.shape, np.int64)
        ends = np.empty(bands.shape, np.int64)
        firsts = np.empty(bands.shape, np.int64)
        for band, entries in enumerate(self._entries):
            starts[:, band] = np.searchsorted(entries, lowest[:, band])
            ends[:, band] = np.searchsorted(entries, lowest[:, band] | _INDEX_MASK, "right")
            firsts[:, band] = entries[starts[:, band]] & _INDEX_MASK
        # The more bands two rows share, the more alike they are. Ties go to the earlier row.
        shared_bands = (self._bands[firsts] == bands[:, None, :]).sum(axis=2)
        order = np.lexsort((firsts, -shared_bands))
        ranked = np.take_along_axis(firsts, order, axis=1).tolist()
        sizes = ends - starts
        for index, rows in enumerate(ranked):
            row = start + index
            candidates = [other for other in dict.fromkeys(rows) if other != row]
            if candidates:
                yield Suspect(row, candidates[:_MOST_CANDIDATES], starts[index], sizes[index])

    def peers(self, suspect: Suspect) -> tuple[int, ...]:
        """Return a sample of the rows that resemble a suspect, taken from its largest buckets.

        The rows of one large bucket thus get the same sample.
        """
        peers: dict[int, None] = {}
        for band in np.argsort(-suspect.sizes, kind="stable").tolist():
            size = int(suspect.sizes[band])
            if size == 1 or len(peers) >= _MOST_PEERS:
                break
            count = min(size, _MOST_PEERS)
            spread = suspect.starts[band] + np.arange(count) * size // count
            peers |= dict.fromkeys((self._entries[band][spread] & _INDEX_MASK).tolist())
        return tuple(sorted(list(peers)[:_MOST_PEERS]))


def _sorted_entries(values: np.ndarray) -> np.ndarray:
    """Return a uint64 for each value, with the value above its index, sorted by both."""
    entries = values.astype(np.uint64) << _INDEX_BITS
    entries |= np.arange(len(values), dtype=np.uint64)
    entries.sort()
    return entries
