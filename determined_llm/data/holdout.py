"""Validation rows are those with the smallest content keys.

So the split survives reordering and new seeds, and copies of a row stay on one side.
"""

import numpy as np

_USUAL_SHARE = 0.05
_USUAL_MOST = 200


def wanted_rows(rows: int, share: float | None) -> int:
    return round(rows * share if share else min(rows * _USUAL_SHARE, _USUAL_MOST))


def first_kept_key(unique: np.ndarray, copies: np.ndarray, wanted: int) -> int:
    """`unique` is sorted. At least one key is held out and one kept, if there are two."""
    taken = int(np.searchsorted(np.cumsum(copies), wanted, side="right"))
    return int(unique[min(max(taken, 1), len(unique) - 1)])


def held_out(keys: np.ndarray, share: float | None) -> np.ndarray:
    unique, copies = np.unique(keys, return_counts=True)
    return np.asarray(keys < first_kept_key(unique, copies, wanted_rows(len(keys), share)))
