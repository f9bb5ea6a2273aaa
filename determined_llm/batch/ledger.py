"""The ledger stores a job's finished rows, so that the job can resume after being killed.

A *row* is one input record, identified by its index. Finished rows are stored in small files called
*parts*. Parts do not belong to a rank, so a job can resume with any number of ranks. When every row
is done, the parts are merged in input order into the result. For a result NAME, the files are:

    NAME                       the result, which appears at the end
    NAME.parts/job.json        the manifest: the job, and at the end the summary and checksums
    NAME.parts/rows/*.jsonl    the parts, which are removed at the end
    NAME.parts/dropped.jsonl   the rows that gave no output, unless `list_dropped_in` names a file

The chief is rank 0. `sharing.map_rows` calls a ledger's methods in the right order.
"""

import contextlib
import dataclasses
import json
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from determined_llm.batch.parts import (
    DECODER,
    DroppedRow,
    RowResult,
    dropped_line,
    is_damaged,
    lists_dropped_rows,
    merge_parts,
    read_part,
    write_part,
)
from determined_llm.batch.writers import write_rows
from determined_llm.runtime.output_store import OutputStore
from determined_llm.storage import checksums
from determined_llm.storage.checksums import read_stored, write_stored
from determined_llm.utils.console import log
from determined_llm.utils.errors import Damage, UserError
from determined_llm.utils.trees import differences

ROWS_VERSION = 3
"""The version of the rules by which this release produces rows. The manifest stores it."""


@dataclasses.dataclass
class Summary:
    """The totals of a finished result."""

    rows: int = 0
    """The number of input rows."""
    errors: int = 0
    """The number of input rows that were marked as failed."""
    tokens: int = 0
    outputs: int = 0
    """The number of rows in the result file."""
    dropped: int = 0
    """The number of input rows that gave no output."""
    malformed_calls: int = 0
    """The number of replies that hold a tool call which cannot be read."""

    def counts(self) -> dict[str, int]:
        """Return the totals as a dict.

        `outputs` and `dropped` are left out if every input row gave exactly one output row, and
        `malformed_calls` if there were none.
        """
        counts = dataclasses.asdict(self)
        if self.outputs == self.rows and not self.dropped:
            del counts["outputs"], counts["dropped"]
        if not self.malformed_calls:
            del counts["malformed_calls"]
        return counts

    @classmethod
    def from_counts(cls, counts: Mapping[str, int]) -> "Summary":
        """Rebuild a summary from the dict that `counts()` returned."""
        return cls(**{"outputs": counts["rows"], **counts})


class Ledger:
    """Keeps the finished rows of the result file `name` in `store`.

    `job` holds, as JSON values, everything that the rows depend on. Rows that were stored for a
    different `job` are refused. The suffix of `name` chooses the result's format.
    """

    def __init__(self, store: OutputStore, name: str, job: dict[str, Any]) -> None:
        self._store = store
        self._name = name
        self._job = _as_stored(job)
        self._manifest_file = f"{name}.parts/job.json"
        self._parts_folder = f"{name}.parts/rows"
        self._dropped_file = f"{name}.parts/dropped.jsonl"
        self._always_lists_dropped = False
        self._listed_number: Callable[[int], int] = int
        self._advised_sections: Collection[str] = ()
        self._advice = ""
        # Each part's name contains this hash of the job, so that the parts of two jobs that write
        # to the same output are never mixed.
        job_text = json.dumps(self._job, sort_keys=True)
        self._job_mark = xxhash.xxh3_128_hexdigest(job_text.encode())[:12]
        self._version = ROWS_VERSION
        self.where = f"{store.where}/{name}"
        """The result's path or URL, as messages show it."""

    def list_dropped_in(self, name: str, listed_number: Callable[[int], int]) -> None:
        """Keep the list of dropped rows in the store's file `name`, even if it is empty.

        `listed_number` turns a row's index into the number that the list gives it. Call this
        before `open`.
        """
        self._dropped_file = name
        self._listed_number = listed_number
        self._always_lists_dropped = True

    def advise_if_only(self, sections: Collection[str], advice: str) -> None:
        """Have `open` add `advice` when it refuses a job that differs only in these entries."""
        self._advised_sections = sections
        self._advice = advice

    def open(self) -> Summary | None:
        """Begin or resume the job. Return its summary if it has already finished, else None.

        Raises UserError if a different job left a result or parts under this name, and `Damage` if
        a finished result fails its checksum. Only the chief calls it.
        """
        manifest = self._read_manifest()
        has_result = self._store.has(self._name)
        if has_result and not manifest:
            raise UserError(f"{self.where} exists, and would be lost. Move it away.")
        if has_result or self._store.has(self._parts_folder):
            self._refuse_other_job(manifest.get("job", {}))
            self._version = manifest.get("rows_version", 1)
        if has_result and "summary" in manifest:
            self._refuse_damaged_result(manifest)
            self._store.remove(self._parts_folder)
            return Summary.from_counts(manifest["summary"])
        if self._always_lists_dropped:
            self._refuse_foreign_list()
        self._write_manifest()
        return None

    def add(self, results: Iterable[RowResult]) -> None:
        """Store finished rows as one part. Any rank may call it, with rows in any order."""
        results = sorted(results, key=lambda result: result.row)
        if not results:
            return
        with tempfile.TemporaryDirectory() as scratch:
            part = Path(scratch, "part.jsonl")
            name = write_part(part, results, self._job_mark)
            with self._store.writing(f"{self._parts_folder}/{name}") as path:
                shutil.copyfile(part, path)

    def done(self, total: int) -> np.ndarray:
        """Return `total` booleans, which are true for the rows that an undamaged part holds."""
        is_done = np.zeros(total, bool)
        with self._store.reading(self._parts_folder) as folder:
            for part in self._parts_in(folder):
                if is_damaged(part):
                    log.warning("%s of %s is damaged. Its rows run again.", part.name, self.where)
                is_done[[result.row for result in read_part(part)]] = True
        return is_done

    def unfinished(self) -> Iterator[RowResult]:
        """Yield the results that an unfinished job has stored so far, once each and in row order.

        Yield nothing if the result file already exists.
        """
        if self._store.has(self._name):
            return
        with self._store.reading(self._parts_folder) as folder:
            yield from merge_parts(self._parts_in(folder))

    def finish(self, total: int) -> Summary:
        """Merge the parts into the result, and remove them. Only the chief calls it.

        It raises `UserError` unless the parts hold every row from 0 to `total - 1`.
        """
        if self._read_manifest().get("job") != self._job:
            raise UserError(f"Another job has begun to write {self.where}. Name another output.")
        summary = Summary()
        with self._store.reading(self._parts_folder) as folder:
            parts = self._parts_in(folder)
            outputs = self._counted_outputs(parts, total, summary)
            file_checksums = {"result": self._write_result(outputs)}
            if summary.dropped or self._always_lists_dropped:
                file_checksums["dropped"] = self._write_dropped(parts)
        self._write_manifest(summary=summary.counts(), **file_checksums)
        self._store.remove(self._parts_folder)
        return summary

    def results(self) -> list[Any]:
        """Return the rows of a finished result, which must be a JSON Lines file."""
        return list(self.stream_results())

    def stream_results(self) -> Iterator[Any]:
        """Yield the rows of `results` one at a time."""
        with self._store.reading(self._name) as path, path.open(encoding="utf-8") as stream:
            yield from map(DECODER.decode, stream)

    def dropped(self) -> Iterator[DroppedRow]:
        """Yield the input rows of a finished job that gave no output, in input order."""
        if not self._read_manifest()["summary"].get("dropped"):
            return
        with self._store.reading(self._dropped_file) as path, path.open(encoding="utf-8") as stream:
            for line in stream:
                yield DroppedRow(**json.loads(line))

    def discard(self) -> None:
        """Delete the result and its parts, so that all rows run again. Only the chief calls it."""
        if self._store.has(self._name):
            (self._store.path / self._name).unlink()
        self._store.remove(f"{self._name}.parts")
        self._version = ROWS_VERSION

    def adopt_rows(self) -> None:
        """Record that this job's unfinished rows follow today's rules. Only the chief calls it."""
        if self._read_manifest().get("job") == self._job:
            self._version = ROWS_VERSION
            self._write_manifest()

    def rewrite(self, rows: Iterable[object]) -> None:
        """Replace a finished result with `rows`, which must be the same rows with added fields.

        The summary is kept. Only the chief calls it.
        """
        manifest = self._read_manifest()
        self._version = manifest.get("rows_version", 1)
        unchanged = {key: manifest[key] for key in ("summary", "dropped") if key in manifest}
        # First remove the result's checksum from the manifest. If the process is then killed, the
        # old file and the new file are both accepted.
        self._write_manifest(**unchanged)
        with self._store.writing(self._name) as path:
            write_rows(path, rows)
            checksum = checksums.hash_file(path)
        self._write_manifest(**unchanged, result=checksum)

    def _read_manifest(self) -> dict[str, Any]:
        """Return the manifest, which is empty if no job has begun."""
        with self._store.reading(self._manifest_file) as path:
            try:
                return read_stored(path) if path.exists() else {}
            except Damage:
                problem = f"{self._store.where}/{self._manifest_file} is damaged"
        if self._store.has(self._name):
            raise Damage(f"{problem}. Move {self.where} away, and run again.")
        log.warning("%s. It is written again.", problem)
        # Assume that the manifest was this job's. That is safe, because parts are selected by the
        # job hash in their names, so another job's parts are never read.
        return {"job": self._job, "rows_version": ROWS_VERSION}

    def _write_manifest(self, **entries: object) -> None:
        with self._store.writing(self._manifest_file) as path:
            write_stored(path, {"job": self._job, **entries, "rows_version": self._version})

    def _refuse_other_job(self, earlier_job: dict[str, Any]) -> None:
        changes = differences(earlier_job, self._job)
        if changes:
            listed = "; ".join(changes.values())
            advice = self._advice_on(changes)
            if all(key.partition(".")[0] in self._advised_sections for key in changes):
                advice += f" {self._advice}"
            raise UserError(
                f"{self.where} was begun by a different job: {listed:.600}. "
                f"Undo that, name another output, or delete it and {self._name}.parts.{advice}"
            )

    def _advice_on(self, changed_keys: Iterable[str]) -> str:
        """Return advice to append to the error about a different job. Subclasses override this."""
        return ""

    def _refuse_damaged_result(self, manifest: dict[str, Any]) -> None:
        if "result" in manifest and manifest["result"] != self._checksum_of(self._name):
            raise Damage(
                f"{self.where} is damaged, or was edited after it was written. Move it away, "
                "and the same command writes it again."
            )
        if "dropped" in manifest and manifest["dropped"] != self._checksum_of(self._dropped_file):
            raise Damage(
                f"{self._store.where}/{self._dropped_file} is damaged. Move it and {self.where} "
                "away, and the same command writes both again."
            )

    def _refuse_foreign_list(self) -> None:
        """Raise `UserError` if the list of dropped rows would replace a file of another kind."""
        with self._store.reading(self._dropped_file) as path:
            if path.exists() and not lists_dropped_rows(path):
                raise UserError(
                    f"{self._store.where}/{self._dropped_file} exists, and would be lost. Move it "
                    "away, or name another output."
                )

    def _checksum_of(self, name: str) -> str:
        with self._store.reading(name) as path:
            return checksums.hash_file(path) if path.is_file() else ""

    def _parts_in(self, folder: Path) -> list[Path]:
        """Return this job's parts, in the order of their first rows."""
        return sorted(folder.glob(f"[0-9]*-{self._job_mark}-*.jsonl"))

    def _counted_outputs(self, parts: list[Path], total: int, summary: Summary) -> Iterator[Any]:
        """Yield the outputs of all rows in order, and add each row to `summary` on the way."""
        for result in merge_parts(parts):
            if result.row != summary.rows:
                break
            summary.rows += 1
            summary.errors += result.failed
            summary.malformed_calls += result.malformed_calls
            summary.tokens += result.tokens
            summary.outputs += len(result.outputs)
            summary.dropped += not result.outputs
            yield from result.outputs
        if summary.rows != total:
            raise UserError(
                f"Row {summary.rows + 1} is missing from {self.where}.parts. Put the output "
                "where all nodes see it, and run again."
            )

    def _write_result(self, outputs: Iterable[object]) -> str:
        """Write the result, and return its checksum."""
        with self._store.writing(self._name) as path:
            write_rows(path, outputs)
            checksum = checksums.hash_file(path)
            # Accept an existing result only if it is identical. An earlier launch may have been
            # killed after writing the result but before updating the manifest.
            if self._store.has(self._name) and self._checksum_of(self._name) != checksum:
                raise UserError(
                    f"{self.where} exists, and would be lost. Move it away, and the same command "
                    "writes the finished rows."
                )
        return checksum

    def _write_dropped(self, parts: list[Path]) -> str:
        """Write the list of dropped rows, and return its checksum."""
        dropped = (result for result in merge_parts(parts) if not result.outputs)
        with self._store.writing(self._dropped_file) as path:
            write_rows(path, map(self._listed_line, dropped))
            return checksums.hash_file(path)

    def _listed_line(self, result: RowResult) -> dict[str, Any]:
        line = dropped_line(result)
        line["row"] = self._listed_number(result.row)
        if isinstance(result.like, int):
            line["like"] = self._listed_number(result.like)
        return line


def begun_version(store: OutputStore, name: str) -> int | None:
    """Return the `ROWS_VERSION` under which the result `name` was begun.

    Return None if neither the result nor any part of it is stored.
    """
    if not (store.has(name) or store.has(f"{name}.parts/rows")):
        return None
    # Ignore a missing or damaged manifest here. `Ledger.open` deals with it.
    with store.reading(f"{name}.parts/job.json") as path, contextlib.suppress(Damage):
        if path.exists():
            return int(read_stored(path).get("rows_version", 1))
    return ROWS_VERSION


def refuse_other_subject(store: OutputStore, name: str, subject: dict[str, Any]) -> None:
    """Raise UserError if the stored result `name` is about something other than `subject`.

    `subject` holds entries of a job description, such as its model. Only the keys that the stored
    job also has are compared. Call this for a result that the current job does not write, but that
    would remain in its output folder and be mistaken for its own.
    """
    with store.reading(f"{name}.parts/job.json") as path:
        try:
            earlier_job = read_stored(path)["job"] if path.is_file() else {}
        except Damage:  # Only a job that opens this ledger reports the damage.
            return
    for key, value in _as_stored(subject).items():
        if key in earlier_job and earlier_job[key] != value:
            raise UserError(
                f"{store.where}/{name} is of another {key}, and would be taken for this job's. "
                f"Name another output, or delete it and {name}.parts."
            )


def _as_stored(job: dict[str, Any]) -> dict[str, Any]:
    """Return `job` after a JSON round trip, so that it compares equal to a stored copy."""
    return dict(json.loads(json.dumps(job)))
