"""Divides a dataset's rows among the ranks, and stores the result of each row exactly once.

A *row* is one input record, identified by its index. Results go to a *ledger*, which saves finished
rows in small files called *parts* and merges them into the result file at the end (see
`ledger.py`). If the job is paused or killed, its next launch does only the rows that the ledger
lacks.

Ranks work at their own pace. After each *round* of about two seconds, they synchronize to report
progress and to check whether the trial was asked to pause. The *chief* is rank 0.
"""

import contextlib
import enum
import time
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

import numpy as np

from determined_llm.batch.ledger import Ledger, Summary
from determined_llm.batch.parts import RowResult
from determined_llm.runtime.trial import EndedEarly, Trial
from determined_llm.utils.console import log
from determined_llm.utils.errors import Outage, UserError

T = TypeVar("T")
Wanted = Callable[[int], bool]
"""A predicate on a row index, which is true if this rank must process that row."""
Batches = Generator[list[RowResult], None, None]
"""Finished rows, a few at a time and in any order. A list may be empty."""
Work = Callable[[Wanted], Batches]
"""A generator function that does the wanted rows.

It should yield at least every few seconds, since a pause is noticed only between two yields.
"""

_SECONDS_IN_A_ROUND = 2.0
# The minimum interval between progress lines in the log.
_SECONDS_BETWEEN_LINES = 10
# Rows that are not stored yet are lost if the process is killed. So a rank writes a part once the
# time since its last part reaches 5% of its running time or 60 seconds, or once 2000 rows are
# waiting. This limits the lost work without creating many small files.
_UNSTORED_SHARE = 0.05
_MOST_SECONDS_UNSTORED = 60
_MOST_ROWS_UNSTORED = 2000


class Sharing(enum.Enum):
    """How the ranks divide the rows."""

    BY_ROW = enum.auto()
    """Row N belongs to rank N modulo the number of ranks."""
    IN_STEP = enum.auto()
    """All ranks work on every row together, and must yield the same batches."""
    CHIEF_ALONE = enum.auto()
    """The chief does every row, with work that uses all the job's GPUs. The other ranks wait."""


def map_rows(
    trial: Trial,
    ledger: Ledger,
    total: int,
    work: Work,
    *,
    sharing: Sharing = Sharing.BY_ROW,
    rows_before: int = 0,
    unit: str = "rows",
) -> Summary:
    """Run `work` on the rows from 0 to `total - 1` that `ledger` lacks, and write the result file.

    All ranks must call this function, and all get the summary. Each rank calls `work` at most once,
    and no rank does if all rows are already done. An earlier launch of the job may have used a
    different number of ranks.

    If the trial is paused, the finished rows are stored and `EndedEarly` is raised, which ends the
    process. If `work` raises an `Outage`, the other ranks first finish their rows, and then all
    ranks raise it. With `Sharing.IN_STEP`, it is raised at once.

    Progress metrics use the number of finished rows as their step. A job that calls this function
    several times passes the sum of the earlier totals as `rows_before`, so that the steps keep
    rising. `unit` is what the log calls the rows.

    Example: keep only the rows that have a long text.

        def work(wanted: Wanted) -> Batches:
            for number in filter(wanted, range(len(rows))):
                if len(rows[number]["text"]) >= 20:
                    yield [RowResult(number, [rows[number]])]
                else:
                    yield [RowResult(number, [], reason="too short")]

        store, name = OutputStore.of_file(trial, "kept.jsonl", "kept.jsonl")
        ledger = Ledger(store, name, job={"input": digest_of(rows), "shortest": 20})
        summary = map_rows(trial, ledger, len(rows), work)
        dropped = list(ledger.dropped())
    """
    # `open` returns a summary only if an earlier launch has already written the whole result.
    summary = by_chief(trial, ledger.open)
    if summary is not None:
        return summary
    # Send the flags to the other ranks as one bit per row.
    packed = by_chief(trial, lambda: np.packbits(ledger.done(total)))
    is_done = np.unpackbits(packed, count=total)
    done = int(is_done.sum())
    if done:
        log.info("Resuming: %s of %s %s are done.", f"{done:,}", f"{total:,}", unit)
    if done < total:
        trial.begin(rows_before + done)
        meter = _Meter(trial, rows_before, done, total, unit)
        batches = work(_rows_of_this_rank(trial, sharing, is_done))
        _run_rounds(trial, sharing, batches, ledger, meter)
    return by_chief(trial, lambda: ledger.finish(total))


def by_chief(trial: Trial, call: Callable[[], T]) -> T:
    """Run `call` on the chief alone, and return its value on every rank.

    All ranks must call it. If `call` raises a `UserError`, every rank raises it.
    """
    value: T | None = None
    failure: UserError | None = None
    if trial.ranks.is_chief:
        try:
            value = call()
        except UserError as error:
            failure = error
    value, failure = trial.allgather((value, failure))[0]
    if failure is not None:
        raise failure
    return value  # type: ignore[return-value]  # This is the chief's result of `call`.


def _rows_of_this_rank(trial: Trial, sharing: Sharing, is_done: np.ndarray) -> Wanted:
    is_divided = sharing is Sharing.BY_ROW
    workers = trial.ranks.size if is_divided else 1
    worker = trial.ranks.rank if is_divided else 0
    return lambda row: row < len(is_done) and row % workers == worker and not is_done[row]


class _RankProgress(NamedTuple):
    """What a rank tells the others after a round. The counts cover only the current launch."""

    is_finished: bool
    rows: int
    tokens: int


def _run_rounds(
    trial: Trial, sharing: Sharing, batches: Batches, ledger: Ledger, meter: "_Meter"
) -> None:
    """Store what `batches` yields, until every rank has finished or the trial is paused."""
    if sharing is Sharing.CHIEF_ALONE and not trial.ranks.is_chief:
        batches.close()
    buffer = _PartBuffer(ledger)
    outage: Outage | None = None
    with contextlib.closing(buffer), contextlib.closing(batches):
        while True:
            try:
                is_finished = outage is not None or _run_round(trial, sharing, batches, buffer)
            except Outage as error:
                if sharing is Sharing.IN_STEP:
                    raise
                # Stop this rank's work but raise later, so that other ranks can finish their rows.
                outage = error
                is_finished = True
            progress = trial.allgather(_RankProgress(is_finished, buffer.rows, buffer.tokens))
            meter.show(progress)
            are_all_finished = all(rank.is_finished for rank in progress)
            if are_all_finished or trial.should_pause():
                break
    outages = trial.allgather(outage)  # After this, every rank has stored its last part.
    if not are_all_finished:
        log.info("Paused. The finished rows are kept.")
        trial.confirm_pause()
        raise EndedEarly
    for failure in outages:
        if failure is not None:
            raise failure


def _run_round(trial: Trial, sharing: Sharing, batches: Batches, buffer: "_PartBuffer") -> bool:
    """Take batches for the length of a round. Return whether this rank has no more."""
    is_in_step = sharing is Sharing.IN_STEP
    end = time.monotonic() + _SECONDS_IN_A_ROUND
    for results in batches:
        if trial.ranks.is_chief or not is_in_step:
            buffer.add(results)
        is_over = time.monotonic() >= end
        if is_in_step:  # All must stop after the same batch, so the chief's clock decides.
            is_over = trial.allgather(is_over)[0]
        if is_over:
            return False
    buffer.store()
    return True


class _PartBuffer:
    """Collects this rank's finished rows, and now and then stores them in the ledger as a part."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._unstored: list[RowResult] = []
        self._began_at = time.monotonic()
        self._stored_at = self._began_at
        self.rows = 0
        self.tokens = 0

    def add(self, results: list[RowResult]) -> None:
        self._unstored += results
        self.rows += len(results)
        self.tokens += sum(result.tokens for result in results)
        now = time.monotonic()
        longest_wait = min((now - self._began_at) * _UNSTORED_SHARE, _MOST_SECONDS_UNSTORED)
        if len(self._unstored) >= _MOST_ROWS_UNSTORED or now - self._stored_at >= longest_wait:
            self.store()

    def store(self) -> None:
        results = self._unstored
        self._unstored = []
        self._stored_at = time.monotonic()
        self._ledger.add(results)

    def close(self) -> None:
        self.store()


class _Meter:
    """Reports the job's progress and speed to the trial, and now and then to the log."""

    def __init__(
        self, trial: Trial, rows_before: int, done_at_start: int, total: int, unit: str
    ) -> None:
        self._trial = trial
        self._unit = unit
        self._rows_before = rows_before
        self._done_at_start = done_at_start
        self._total = total
        self._began_at = time.monotonic()
        self._reported_rows = 0
        self._next_line_at = 0.0

    def show(self, progress: list[_RankProgress]) -> None:
        rows = sum(rank.rows for rank in progress)
        if not self._trial.ranks.is_chief or rows == self._reported_rows:
            return
        self._reported_rows = rows
        now = time.monotonic()
        seconds = now - self._began_at
        tokens = sum(rank.tokens for rank in progress)
        done = self._done_at_start + rows
        speeds = {"rows_per_second": rows / seconds, "tokens_per_second": tokens / seconds}
        self._trial.report("inference", self._rows_before + done, {"rows": done} | speeds)
        self._trial.report_progress(done / self._total)
        if now >= self._next_line_at or done == self._total:
            self._next_line_at = now + _SECONDS_BETWEEN_LINES
            noun = self._unit.split()[0]
            line = f"{done:,}/{self._total:,} {self._unit}, {rows / seconds:.1f} {noun}/s"
            log.info("%s", f"{line}, {tokens / seconds:.0f} tokens/s" if tokens else line)
