"""A result file in the making: finished rows are stored in parts, and merged in input order."""
# OLD: remove

import contextlib
import heapq
import itertools
import json
import shutil
import tempfile
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from determined_llm.config.trees import differences
from determined_llm.data.tokens.digests import digest_of
from determined_llm.inference.formats import write_rows
from determined_llm.records.run_folder import read_stored, write_stored
from determined_llm.runtime.storage import OutputStore
from determined_llm.storage import checksums
from determined_llm.utils.console import log
from determined_llm.utils.errors import Damage, UserError
from determined_llm.utils.strict_json import TypedNumber

Record = dict[str, Any]
"""`row`, its number; `out`, what is written for it; `tokens`; and `failed`."""
Batches = Generator[list[Record], None, None]
_CHECKSUM_PREFIX = "xxh3_"
_ROWS_VERSION = 2
_NEW_COMMIT = " If a Hub model has a new commit, set `model.revision` to the earlier one."


class Ledger:
    """Beside NAME lies NAME.parts/, with `job.json` and, until the end, `rows/`."""

    def __init__(self, place: OutputStore, name: str, job: dict[str, Any]) -> None:
        self._place, self._name = place, name
        self._job = json.loads(json.dumps(job))
        self._manifest, self._rows = f"{name}.parts/job.json", f"{name}.parts/rows"
        # In each part's name, so that two jobs which start on one output are never mixed.
        self._mark = digest_of(self._job)[:12]
        self._version = _ROWS_VERSION
        self.where = f"{place.where}/{name}"

    def open(self) -> dict[str, int] | None:
        """Chief only. Returns the summary of a job that has finished."""
        stored, has_result = self._stored(), self._place.has(self._name)
        if stored is None and has_result:
            raise UserError(f"{self.where} exists, and would be lost. Move it away.")
        if has_result or self._place.has(self._rows):
            earlier = (stored or {}).get("job", {})
            if changes := differences(earlier, self._job):
                listed = "; ".join(changes.values())
                raise UserError(
                    f"{self.where} was begun by a different job: {listed:.600}. "
                    f"Undo that, name another output, or delete it and {self._name}.parts."
                    + (_NEW_COMMIT if "model.files (digest)" in changes else "")
                )
            self._version = (stored or {}).get("rows_version", 1)
            if self._version < _ROWS_VERSION:
                log.warning(
                    "%s keeps rows from an earlier release, which gave some chats other "
                    "prompts than today's. Name another output to have them done again.",
                    self.where,
                )
        if stored and has_result and "summary" in stored:
            if "result" in stored and stored["result"] != self._hash_result():
                raise Damage(
                    f"{self.where} is damaged, or was edited after it was written. Move it away, "
                    "and the same command writes it again."
                )
            self._place.remove(self._rows)
            return dict(stored["summary"])
        self._note()
        return None

    def _stored(self) -> dict[str, Any] | None:
        with self._place.reading(self._manifest) as path:
            try:
                return read_stored(path) if path.exists() else None
            except Damage:
                problem = f"{self._place.where}/{self._manifest} is damaged"
        if self._place.has(self._name):
            raise Damage(f"{problem}. Move {self.where} away, and run again.")
        log.warning("%s. It is written again.", problem)
        # The parts bear their job's mark, so none is mistaken.
        return {"job": self._job, "rows_version": _ROWS_VERSION}

    def _note(self, **more: object) -> None:
        more["rows_version"] = self._version
        with self._place.writing(self._manifest) as path:
            write_stored(path, {"job": self._job, **more})

    def _hash_result(self) -> str:
        with self._place.reading(self._name) as path:
            return checksums.hash_file(path) if path.is_file() else ""

    def add(self, records: list[Record]) -> None:
        if not records:
            return
        records.sort(key=lambda record: record["row"])
        with tempfile.TemporaryDirectory() as scratch:
            part = Path(scratch, "part.jsonl")
            write_rows(part, records)
            checksum = _CHECKSUM_PREFIX + checksums.hash_file(part)
            name = f"{self._rows}/{records[0]['row']:012d}-{self._mark}-{checksum}.jsonl"
            with self._place.writing(name) as path:
                shutil.copyfile(part, path)

    def _parts(self, folder: Path) -> list[Path]:
        return sorted(folder.glob(f"[0-9]*-{self._mark}-*.jsonl"))

    def done(self, total: int) -> np.ndarray:
        flags = np.zeros(total, bool)
        with self._place.reading(self._rows) as folder:
            for part in self._parts(folder):
                if _is_damaged(part):
                    log.warning("%s of %s is damaged. Its rows run again.", part.name, self.where)
                flags[[record["row"] for record in _read(part)]] = True
        return flags

    def unfinished(self) -> Iterator[Record]:
        """The stored rows of a result that is not written yet, once each and in order."""
        if self._place.has(self._name):
            return
        with self._place.reading(self._rows) as folder:
            records = _in_order(self._parts(folder))
            for _, copies in itertools.groupby(records, key=lambda record: record["row"]):
                yield next(copies)

    def finish(self, total: int) -> dict[str, int]:
        """Chief only."""
        if (self._stored() or {}).get("job") != self._job:
            raise UserError(f"Another job has begun to write {self.where}. Name another output.")
        summary = {"rows": 0, "errors": 0, "tokens": 0}

        def outputs(records: Iterable[Record]) -> Iterator[Any]:
            for record in records:
                if record["row"] == summary["rows"]:  # Not one that a dying rank wrote again.
                    summary["rows"] += 1
                    summary["errors"] += record.get("failed", False)
                    summary["tokens"] += record.get("tokens", 0)
                    yield record["out"]
            if summary["rows"] != total:
                raise UserError(
                    f"Row {summary['rows'] + 1} is missing from {self.where}.parts. Put the output "
                    "where all nodes see it, and run again."
                )

        with self._place.reading(self._rows) as folder, self._place.writing(self._name) as path:
            write_rows(path, outputs(_in_order(self._parts(folder))))
            checksum = checksums.hash_file(path)
            # Ours may be there already, if a kill came before it was noted.
            if self._place.has(self._name) and self._hash_result() != checksum:
                raise UserError(
                    f"{self.where} exists, and would be lost. Move it away, and the same command "
                    "writes the finished rows."
                )
        self._note(summary=summary, result=checksum)
        self._place.remove(self._rows)
        return summary

    def results(self) -> list[Any]:
        with self._place.reading(self._name) as path, path.open(encoding="utf-8") as stream:
            return [json.loads(line, parse_float=TypedNumber) for line in stream]

    def discard(self) -> None:
        if self._place.has(self._name):
            (self._place.path / self._name).unlink()
        self._place.remove(f"{self._name}.parts")
        self._version = _ROWS_VERSION

    def rewrite(self, rows: Iterable[object]) -> None:
        """Chief only. Replaces a finished result with the same rows, which have gained fields."""
        stored = self._stored() or {}
        self._version = stored.get("rows_version", 1)
        self._note(
            summary=stored["summary"]
        )  # Without a checksum, a kill leaves either file sound.
        with self._place.writing(self._name) as path:
            write_rows(path, rows)
            checksum = checksums.hash_file(path)
        self._note(summary=stored["summary"], result=checksum)


def begun_version(place: OutputStore, name: str) -> int | None:
    """That of the rules by which the result was begun. None if no row of it is stored."""
    if not (place.has(name) or place.has(f"{name}.parts/rows")):
        return None
    # `Ledger.open` tells of a file that is missing or damaged.
    with place.reading(f"{name}.parts/job.json") as path, contextlib.suppress(Damage):
        if path.exists():
            return int(read_stored(path).get("rows_version", 1))
    return _ROWS_VERSION


def _is_damaged(part: Path) -> bool:
    _, has_checksum, checksum = part.stem.rpartition(_CHECKSUM_PREFIX)
    return bool(has_checksum) and checksums.hash_file(part) != checksum


def _read(part: Path) -> list[Record]:
    """A damaged part has no rows. An older one, without a checksum, has those before the damage."""
    if _is_damaged(part):
        return []
    records = []
    with contextlib.suppress(ValueError), part.open("rb") as stream:
        for line in stream:
            records.append(json.loads(line, parse_float=TypedNumber))
    return records


def _in_order(parts: list[Path]) -> Iterator[Record]:
    """Parts are named by their first row, so only those that overlap are held at once."""
    held: list[tuple[int, int, Record]] = []
    for index, part in enumerate(parts):
        while held and held[0][0] < int(part.name.partition("-")[0]):
            yield heapq.heappop(held)[2]
        for record in _read(part):
            heapq.heappush(held, (record["row"], index, record))
    while held:
        yield heapq.heappop(held)[2]


def refuse_other_subject(place: OutputStore, name: str, subject: dict[str, Any]) -> None:
    """Refuse a result whose job differs in these keys, even if this job would not touch it."""
    with place.reading(f"{name}.parts/job.json") as path:
        try:
            earlier = read_stored(path)["job"] if path.is_file() else {}
        except Damage:  # The job that needs it tells of that.
            return
    subject = json.loads(json.dumps(subject))
    if other := [key for key in subject if earlier.get(key, subject[key]) != subject[key]]:
        raise UserError(
            f"{place.where}/{name} is of another {other[0]}, and would be taken for this job's. "
            f"Name another output, or delete it and {name}.parts."
        )
