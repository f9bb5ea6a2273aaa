"""The result of one input row, and the files in which a ledger keeps such results.

A *part* is a JSON Lines file with one line for each finished row. Its name holds its first row, a
mark of its job, and its checksum. The list of dropped rows has a line for each `DroppedRow`.
"""

import contextlib
import dataclasses
import heapq
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from determined_llm.batch.writers import write_rows
from determined_llm.storage import checksums
from determined_llm.utils.strict_json import TypedNumber

_CHECKSUM_PREFIX = "xxh3_"
DECODER = json.JSONDecoder(parse_float=TypedNumber)


@dataclasses.dataclass(frozen=True)
class RowResult:
    """The result of processing one input row."""

    row: int
    """The input row's index, from 0."""
    outputs: Sequence[Any]
    """The rows to write into the result, as JSON values. CSV and Parquet need dicts."""
    reason: str | None = None
    """Why the row was dropped. It must be given exactly when `outputs` is empty."""
    tokens: int = 0
    """The tokens that the work produced or scored, for the summary and the reported speed."""
    failed: bool = False
    """Whether the summary counts the row as an error. Its outputs are written all the same."""
    malformed_calls: int = 0
    """The number of the row's replies that hold a tool call which cannot be read."""
    like: int | str | None = None
    """What a dropped row resembles: the index of an input row, or a row's place in another file."""
    detail: str | None = None
    """More about the `reason`, such as an error message."""

    def __post_init__(self) -> None:
        if bool(self.outputs) == bool(self.reason):
            raise ValueError(f"Row {self.row} needs either outputs or a reason for having none.")


class DroppedRow(NamedTuple):
    """An input row that gave no output: its number from 0, and what its `RowResult` says."""

    row: int
    reason: str
    like: int | str | None = None
    detail: str | None = None


def write_part(path: Path, results: Sequence[RowResult], job_mark: str) -> str:
    """Write rows that are in order to `path`, and return the name to store that part under."""
    write_rows(path, map(_to_line, results))
    checksum = _CHECKSUM_PREFIX + checksums.hash_file(path)
    return f"{results[0].row:012d}-{job_mark}-{checksum}.jsonl"


def merge_parts(parts: list[Path]) -> Iterator[RowResult]:
    """Yield the rows of `parts` in order, once each. `parts` must be sorted by name.

    A row can be in two parts if a dying rank stored it after the job had been relaunched.
    """
    for _, copies in itertools.groupby(_in_order(parts), key=lambda result: result.row):
        yield next(copies)


def _in_order(parts: list[Path]) -> Iterator[RowResult]:
    """Yield the rows of all parts in row order, including duplicates.

    Parts are named by their first row, so only parts with overlapping ranges are in memory at once.
    """
    waiting: list[tuple[int, int, RowResult]] = []
    arrivals = itertools.count()  # It breaks the tie between copies of one row.
    for part in parts:
        first_row = int(part.name.partition("-")[0])
        while waiting and waiting[0][2].row < first_row:
            yield heapq.heappop(waiting)[2]
        for result in read_part(part):
            heapq.heappush(waiting, (result.row, next(arrivals), result))
    while waiting:
        yield heapq.heappop(waiting)[2]


def is_damaged(part: Path) -> bool:
    """Return whether a part fails the checksum in its name. A part without one always passes."""
    _, has_checksum, checksum = part.stem.rpartition(_CHECKSUM_PREFIX)
    return bool(has_checksum) and checksums.hash_file(part) != checksum


def read_part(part: Path) -> list[RowResult]:
    """Return the rows of a part, or an empty list if it fails its checksum.

    A part from an earlier release has no checksum, and is read up to its first invalid line.
    """
    if is_damaged(part):
        return []
    results = []
    with contextlib.suppress(ValueError), part.open("rb") as stream:
        for line in stream:
            results.append(_from_line(DECODER.decode(line.decode())))
    return results


def _to_line(result: RowResult) -> dict[str, Any]:
    """Return a part's line. A single output is stored as `out`, which every release reads."""
    line: dict[str, Any] = {"row": result.row}
    if len(result.outputs) == 1:
        line["out"] = result.outputs[0]
    else:
        line["outputs"] = list(result.outputs)
        line |= dropped_line(result)
    if result.malformed_calls:
        line["malformed_calls"] = result.malformed_calls
    return line | {"tokens": result.tokens, "failed": result.failed}


def dropped_line(result: RowResult) -> dict[str, Any]:
    line = {"row": result.row, "reason": result.reason, "like": result.like}
    return line | {"detail": result.detail} if result.detail else line


def lists_dropped_rows(path: Path) -> bool:
    """Return whether each line of a file has the fields of a `DroppedRow`, and no others."""
    try:
        with path.open(encoding="utf-8") as stream:
            for line in stream:
                DroppedRow(**json.loads(line))
    except (ValueError, TypeError, IsADirectoryError):
        return False
    return True


def _from_line(line: dict[str, Any]) -> RowResult:
    return RowResult(
        row=line["row"],
        outputs=[line["out"]] if "out" in line else line["outputs"],
        reason=line.get("reason"),
        tokens=line.get("tokens", 0),
        failed=line.get("failed", False),
        malformed_calls=line.get("malformed_calls", 0),
        like=line.get("like"),
        detail=line.get("detail"),
    )
