"""Why a row is dropped. Users read these words in the list of dropped rows, so they are fixed."""

from typing import NamedTuple

COPY = "copy"
NEAR_COPY = "near copy"
LEAK = "leak"
EMPTY = "empty"
REPEATS = "repeats"
CUT = "cut"
FILTERED = "filtered"
UNREADABLE = "unreadable"


class Objection(NamedTuple):
    """Why one row is dropped. The fields are those of `batch.parts.DroppedRow`."""

    reason: str
    like: int | str | None = None
    """The index of the input row that it copies, or the place of the excluded row that it leaks."""
    detail: str | None = None
