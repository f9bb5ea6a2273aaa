"""Gives each checkpoint the run's metrics so far, at a cost that does not grow with their number.

The "history" is `metrics.jsonl` and the list of resumes. A checkpoint holds a short history whole.
Of a long one it holds a "thinned" copy, with a bounded number of evenly spaced rows, and its record
holds the size and the checksum of the whole. A run folder then also has a "spare" copy of the
metrics, to which each checkpoint adds only the new rows. A damaged file is restored from that.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from determined_llm.records.run_folder import (
    THINNED_FILE,
    CheckpointRecord,
    Metrics,
    RunFolder,
    parse_metrics_line,
)
from determined_llm.storage import checksums, files
from determined_llm.utils import outages
from determined_llm.utils.console import log

SPARE_METRICS_FILE = ".metrics.spare"
MOST_SPACED_ROWS = 200
"""A thinned copy has up to this many evenly spaced rows of each group."""


class _MetricsLine(NamedTuple):
    """A line of `metrics.jsonl`. Lines sort by `offset`, their place in the file."""

    offset: int
    step: int
    text: bytes


class _SpacedLines:
    """Keeps the last of one group's lines, and the first in each span of `span` steps."""

    def __init__(self) -> None:
        self.span = 1
        self._spaced: list[_MetricsLine] = []
        self._last: list[_MetricsLine] = []

    def add(self, line: _MetricsLine) -> None:
        self._last = [line]
        if self._spaced and self._spaced[-1].step // self.span == line.step // self.span:
            return
        self._spaced.append(line)
        while len(self._spaced) > MOST_SPACED_ROWS:
            self.span *= 2
            first_by_span: dict[int, _MetricsLine] = {}
            for each in self._spaced:
                first_by_span.setdefault(each.step // self.span, each)
            self._spaced = list(first_by_span.values())

    def lines(self) -> list[_MetricsLine]:
        return self._spaced + self._last


class History:
    """Follows the `metrics.jsonl` of `folder` as it grows, and reads each of its lines only once.

    `keeps_spare` says whether the folder outlasts the process, so that a spare copy is of use.
    """

    def __init__(self, folder: RunFolder, keeps_spare: bool) -> None:
        self._folder = folder
        self._spare = folder.root / SPARE_METRICS_FILE if keeps_spare else None
        self._forget()

    def _forget(self) -> None:
        self._bytes_read = 0
        self._bytes_in_spare = 0
        self._checksum = xxhash.xxh3_128()
        self._groups: dict[str, _SpacedLines] = {}
        self._validations: dict[int, Metrics] = {}
        # For each validation metric, the lines with its lowest (sign 1) and highest (-1) value.
        self._extremes: dict[tuple[str, int], tuple[float, _MetricsLine]] = {}

    def go_on_from(self, resumed_step: int | None) -> None:
        """Drop the metrics after `resumed_step`, which will come again. None drops them all."""
        self._folder.truncate_history(-1 if resumed_step is None else resumed_step)
        self._forget()
        self._read_new_lines()
        self._update_spare()

    def validations_at(self, steps: Iterable[int]) -> dict[int, Metrics]:
        """Return the validation metrics of those of `steps` that have some."""
        self._read_new_lines()
        return {step: self._validations[step] for step in steps if step in self._validations}

    def first_and_last_validation(self) -> list[dict[str, Any]]:
        """Return the metrics of those two, each with its `step`, or [] if there is none yet."""
        self._read_new_lines()
        if not self._validations:
            return []
        steps = [next(iter(self._validations)), next(reversed(self._validations))]
        return [{"step": step} | self._validations[step] for step in steps]

    def save(self, checkpoint: Path, record: CheckpointRecord) -> None:
        """Put the history into a checkpoint's folder. For a long one, `record` is changed too."""
        self._read_new_lines()
        copies = RunFolder(checkpoint)
        _copy_if_there(self._folder.resumes, copies.resumes)
        if not self._is_long():
            _copy_if_there(self._folder.metrics, copies.metrics)
            return
        (checkpoint / THINNED_FILE).parent.mkdir(exist_ok=True)
        (checkpoint / THINNED_FILE).write_bytes(self._thinned())
        self._update_spare()
        record.metrics_so_far = (self._bytes_read, self._checksum.hexdigest())

    @contextlib.contextmanager
    def thinned_folder(self) -> Iterator[RunFolder]:
        """Yield the run's folder, as if its metrics were those that a checkpoint would hold."""
        self._read_new_lines()
        if not self._is_long():
            yield self._folder
            return
        with tempfile.TemporaryDirectory() as scratch:
            folder = RunFolder(self._folder.root)
            folder.metrics = Path(scratch, folder.metrics.name)
            folder.metrics.write_bytes(self._thinned())
            yield folder

    def _is_long(self) -> bool:
        return any(group.span > 1 for group in self._groups.values())

    def _thinned(self) -> bytes:
        lines = {line for _, line in self._extremes.values()}
        for group in self._groups.values():
            lines.update(group.lines())
        return b"".join(line.text for line in sorted(lines))

    def _read_new_lines(self) -> None:
        if not self._folder.metrics.exists():
            return
        with self._folder.metrics.open("rb") as stream:
            stream.seek(self._bytes_read)
            for text in stream:
                if not text.endswith(b"\n"):  # A kill has truncated it.
                    break
                if row := parse_metrics_line(text):
                    self._add(row, _MetricsLine(self._bytes_read, row["step"], text))
                self._checksum.update(text)
                self._bytes_read += len(text)

    def _add(self, row: dict[str, Any], line: _MetricsLine) -> None:
        self._groups.setdefault(row["group"], _SpacedLines()).add(line)
        if row["group"] != "validation":
            return
        self._validations[line.step] = row["metrics"]
        # The best validation must outlast a resume on a cluster, whichever metric decides.
        for name, value in row["metrics"].items():
            for sign in (1, -1) if isinstance(value, int | float) else ():
                extreme = self._extremes.get((name, sign))
                if extreme is None or sign * value <= extreme[0]:
                    self._extremes[name, sign] = (sign * value, line)

    def _update_spare(self) -> None:
        """Make the spare copy of a long history hold all the lines that were read."""
        if self._spare is None or not self._is_long():
            return
        with self._folder.metrics.open("rb") as stream:
            stream.seek(self._bytes_in_spare)
            new_lines = stream.read(self._bytes_read - self._bytes_in_spare)
        if self._bytes_in_spare == 0:
            with files.building_file(self._spare) as partial:
                partial.write_bytes(new_lines)
        else:
            with outages.writing_to(self._spare), self._spare.open("ab") as spare:
                spare.write(new_lines)
                spare.flush()
                os.fsync(spare.fileno())
        self._bytes_in_spare = self._bytes_read


def _copy_if_there(source: Path, target: Path) -> None:
    if source.exists():
        shutil.copyfile(source, target)


def restore_history(folder: RunFolder, checkpoint: Path) -> None:
    """Give a new, empty `folder` the history that a checkpoint holds, whole or thinned."""
    copies = RunFolder(checkpoint)
    _copy_if_there(copies.resumes, folder.resumes)
    _copy_if_there(copies.metrics, folder.metrics)
    _copy_if_there(checkpoint / THINNED_FILE, folder.metrics)


def mend_metrics(folder: RunFolder, checkpoint: Path) -> None:
    """Restore the folder's `metrics.jsonl` if it is missing or damaged.

    The file only grows, so it is undamaged if it begins as it did when `checkpoint` was saved.
    Nothing happens if the checkpoint has no checksum of that, or no copy matches its checksum.
    """
    record = CheckpointRecord.read(checkpoint)
    if record is None:
        return
    if record.metrics_so_far:
        _mend_long_metrics(folder, checkpoint, record, *record.metrics_so_far)
        return
    saved = _verified_copy(checkpoint, record, folder.metrics.name)
    if saved is not None and not _content_of(folder.metrics).startswith(saved):
        _restore(folder, saved, checkpoint)


def _mend_long_metrics(
    folder: RunFolder, checkpoint: Path, record: CheckpointRecord, size: int, checksum: str
) -> None:
    # After `--resume`, the checkpoint may be another run's, which has a spare of its own.
    spares = [run / SPARE_METRICS_FILE for run in (folder.root, checkpoint.parent.parent)]
    for source in (folder.metrics, *spares):
        start = _content_of(source)[:size]
        if xxhash.xxh3_128_hexdigest(start) == checksum:
            if source != folder.metrics:
                _restore(folder, start, source)
            return
    thinned = _verified_copy(checkpoint, record, THINNED_FILE)
    if thinned is not None and not _content_of(folder.metrics).startswith(thinned):
        log.warning("No whole copy of the metrics up to step %d is left.", record.step)
        _restore(folder, thinned, checkpoint / THINNED_FILE)


def _verified_copy(checkpoint: Path, record: CheckpointRecord, name: str) -> bytes | None:
    if name not in record.checksums:
        return None
    if checksums.find_damage(checkpoint, {name: record.checksums[name]}):
        return None
    return (checkpoint / name).read_bytes()


def _content_of(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _restore(folder: RunFolder, content: bytes, source: Path) -> None:
    if folder.metrics.exists():
        log.warning("%s is damaged. It is restored from %s.", folder.metrics, source)
    files.write_text(folder.metrics, content.decode())
