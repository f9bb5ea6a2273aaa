"""Shares numbered rows out over the ranks, until each is in the ledger exactly once."""
# OLD: remove

import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from determined_llm.inference.ledger import Batches, Ledger, Record
from determined_llm.inference.model import InferenceModel
from determined_llm.runtime.trial import EndedEarly, Trial
from determined_llm.utils.console import log
from determined_llm.utils.errors import Outage, UserError

T = TypeVar("T")
Work = Callable[[Callable[[int], bool]], Batches]
"""Does the rows for which its argument is true. Yields what it has finished, and does so often."""

_SECONDS_IN_A_ROUND = 2.0
_SECONDS_BETWEEN_LINES = 10
# A kill costs at most a twentieth of the time worked, or a minute, and parts stay few.
_UNSTORED_SHARE = 0.05
_MOST_SECONDS_UNSTORED = 60
_MOST_ROWS_UNSTORED = 2000


@dataclasses.dataclass
class Sharding:
    trial: Trial
    in_step: bool
    """Whether all ranks work on each row together."""
    chief_alone: bool = False
    """Whether one rank's engine uses all the slots."""
    rows_before: int = 0
    """Those of a job's earlier stages, so that the steps of its metrics keep rising."""

    @classmethod
    def of(cls, model: InferenceModel, rows_before: int = 0) -> "Sharding":
        in_step, alone = model.plan.dims.splits_weights, model.job.engine.tensor_parallel
        return cls(model.trial, in_step, alone, rows_before)

    def complete(self, ledger: Ledger, total: int, work: Work) -> dict[str, int]:
        """Collective. Returns the summary, or pauses."""
        summary = self.by_chief(ledger.open)
        if summary is None:
            done = np.unpackbits(
                self.by_chief(lambda: np.packbits(ledger.done(total))), count=total
            )
            if done.any():
                log.info("Resuming: %s of %s rows are done.", f"{done.sum():,}", f"{total:,}")
            if not done.all():
                self._work(ledger, done, work)
            summary = self.by_chief(lambda: ledger.finish(total))
        self.rows_before += total
        return summary

    def by_chief(self, call: Callable[[], T]) -> T:
        result: T | UserError | None = None
        if self.trial.ranks.is_chief:
            try:
                result = call()
            except UserError as error:
                result = error
        result = self.trial.allgather(result)[0]
        if isinstance(result, UserError):
            raise result
        return result  # type: ignore[return-value]

    def _work(self, ledger: Ledger, done: np.ndarray, work: Work) -> None:
        trial, ranks = self.trial, self.trial.ranks
        workers, me = (1, 0) if self.in_step or self.chief_alone else (ranks.size, ranks.rank)
        meter = _Meter(trial, self.rows_before, int(done.sum()), len(done))
        batches = work(lambda row: row < len(done) and row % workers == me and not done[row])
        if self.chief_alone and not ranks.is_chief:
            batches.close()
        outage: Outage | None = None
        with contextlib.closing(_Unstored(ledger)) as unstored, contextlib.closing(batches):
            while True:
                try:
                    finished = outage is not None or self._round(batches, unstored)
                except Outage as error:
                    if self.in_step:
                        raise
                    finished, outage = True, error  # Other ranks may yet finish their rows.
                states = trial.allgather((finished, unstored.rows, unstored.tokens))
                meter.show(sum(state[1] for state in states), sum(state[2] for state in states))
                over = all(state[0] for state in states)
                if over or trial.should_pause():
                    break
        failures = trial.allgather(outage)  # Every rank has now stored its last part.
        if over and (failure := next(filter(None, failures), None)):
            raise failure
        if not over:
            log.info("Paused. The finished rows are kept.")
            trial.confirm_pause()
            raise EndedEarly

    def _round(self, batches: Batches, unstored: "_Unstored") -> bool:
        """Ranks work at their own pace, and meet now and then. Returns whether this one is done."""
        end = time.monotonic() + _SECONDS_IN_A_ROUND
        for records in batches:
            if self.trial.ranks.is_chief or not self.in_step:
                unstored.add(records)
            is_due = time.monotonic() >= end
            if self.trial.allgather(is_due)[0] if self.in_step else is_due:
                return False
        unstored.close()
        return True


class _Unstored:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._records: list[Record] = []
        self._began = self._stored_at = time.monotonic()
        self.rows = self.tokens = 0

    def add(self, records: list[Record]) -> None:
        self._records += records
        self.rows += len(records)
        self.tokens += sum(record.get("tokens", 0) for record in records)
        now = time.monotonic()
        patience = min((now - self._began) * _UNSTORED_SHARE, _MOST_SECONDS_UNSTORED)
        if len(self._records) >= _MOST_ROWS_UNSTORED or now - self._stored_at >= patience:
            self.close()

    def close(self) -> None:
        records, self._records, self._stored_at = self._records, [], time.monotonic()
        self._ledger.add(records)


class _Meter:
    def __init__(self, trial: Trial, offset: int, done: int, total: int) -> None:
        self._trial, self._offset, self._done, self._total = trial, offset, done, total
        self._began = time.monotonic()
        self._shown, self._line_due = 0, 0.0
        trial.begin(offset + done)

    def show(self, rows: int, tokens: int) -> None:
        if not self._trial.ranks.is_chief or rows == self._shown:
            return
        self._shown, now, done = rows, time.monotonic(), self._done + rows
        seconds = now - self._began
        speeds = {"rows_per_second": rows / seconds, "tokens_per_second": tokens / seconds}
        self._trial.report("inference", self._offset + done, {"rows": done} | speeds)
        self._trial.report_progress(done / self._total)
        if now >= self._line_due or done == self._total:
            self._line_due = now + _SECONDS_BETWEEN_LINES
            counts = f"{done:,}/{self._total:,}"
            log.info("%s rows, %.1f rows/s, %.0f tokens/s", counts, *speeds.values())
