"""Spreads the work on shards over a machine's cores and a trial's ranks, and shows its progress."""

import concurrent.futures
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import psutil

from determined_llm.data.reading.rows import Row, RowOrText
from determined_llm.runtime.trial import EndedEarly, Trial
from determined_llm.utils.console import log
from determined_llm.utils.errors import Outage

S = TypeVar("S")
T = TypeVar("T")

_SECONDS_IN_A_ROUND = 1.0
_SECONDS_BEFORE_A_LINE = 2.0
_SECONDS_BETWEEN_LINES = 10.0
_work: Callable[[Any], Any]
"""Forked workers inherit this, so that the tokenizer and the lists of files are not pickled."""


class _WorkDone(NamedTuple):
    """The totals of `Workers.advance` and `Workers.count_read`."""

    share: float = 0
    shards: float = 0
    finished_before: float = 0
    tokens: float = 0
    rows_read: float = 0
    characters_read: float = 0


class Workers:
    """A process for each core of each rank of a trial. All ranks must construct it together.

    Without a trial, this process and its children do all of the work. `count` is the number of
    workers on all ranks together, and `is_chief` is true on rank 0.

    A *trial* is one Determined run, which may span several processes (ranks) and machines.
    """

    def __init__(self, trial: Trial | None = None) -> None:
        self._trial = trial
        self._rank = trial.ranks.rank if trial else 0
        self._ranks = trial.ranks.size if trial else 1
        ranks_on_machine = trial.ranks.local_size if trial else 1
        self._cores = max(1, _count_cores() // ranks_on_machine)
        self.is_chief = self._rank == 0
        self.count = sum(self.allgather(self._cores))
        self._context = multiprocessing.get_context("fork")
        self._is_stopped = self._context.RawValue("b", False)
        self._done = self._context.Array("d", _WorkDone())
        self._works_inline = False
        self._next_line_at = 0.0

    def allgather(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks. All ranks must call it."""
        return self._trial.allgather(value) if self._trial else [value]

    def check(self) -> None:
        """Raise `CancelledError` if the work must stop because of a pause or a failure."""
        if self._is_stopped.value:
            raise concurrent.futures.CancelledError

    def advance(
        self, share: float, shards: int = 0, finished_before: int = 0, tokens: int = 0
    ) -> None:
        """Add a worker's progress to the totals of the running `map` call.

        `share` is the fraction of all the work that was just done, from 0 to 1. `finished_before`
        is how many of the `shards` an earlier attempt had already written.
        """
        self._add(_WorkDone(share, shards, finished_before, tokens))

    def count_read(self, item: RowOrText) -> None:
        """Count a row or a piece of text that is being tokenized. A shard may take minutes."""
        if isinstance(item, Row):
            self._add(_WorkDone(rows_read=1))
        else:
            self._add(_WorkDone(characters_read=len(item.text)))
        if self._works_inline and self._is_line_due():
            _show_read(_WorkDone(*self._done[:]))

    def _add(self, done: _WorkDone) -> None:
        with self._done.get_lock():
            for index, amount in enumerate(done):
                if amount:
                    self._done[index] += amount

    def _is_line_due(self) -> bool:
        now = time.monotonic()
        if now < self._next_line_at:
            return False
        self._next_line_at = now + _SECONDS_BETWEEN_LINES
        return True

    def map(self, work: Callable[[S], T], items: Sequence[S], verb: str = "") -> list[T]:
        """Return `work(item)` for each item, in order, on every rank. All ranks must call it.

        Progress is logged after `verb`, as in "Tokenized 40%", and not at all without one. If the
        trial is paused, the work stops, the pause is confirmed, and `EndedEarly` is raised.
        """
        self._done[:] = _WorkDone()
        self._next_line_at = time.monotonic() + _SECONDS_BEFORE_A_LINE
        self._works_inline = len(items) == 1 and not verb and self._trial is None
        if self._works_inline:  # There is nothing to watch.
            return [work(items[0])]
        global _work
        _work = work
        mine = items[self._rank :: self._ranks]
        with self._pool(min(self._cores, len(mine))) as pool:
            try:
                futures = [pool.submit(_call, item) for item in mine]
                is_finished = self._wait(futures, verb)
            except concurrent.futures.BrokenExecutor:
                raise Outage(
                    "A process that was tokenizing died. Finished shards are kept. If memory ran "
                    "out, set RAYON_NUM_THREADS to use fewer cores, and run again."
                ) from None
            finally:
                self._is_stopped.value = True
                pool.shutdown(cancel_futures=True)
                self._is_stopped.value = False
        if self._trial and not is_finished:
            log.info("Paused. The finished shards are kept.")
            self._trial.confirm_pause()
            raise EndedEarly
        by_rank: list[list[Any]] = self.allgather([future.result() for future in futures])
        return [by_rank[n % self._ranks][n // self._ranks] for n in range(len(items))]

    def _pool(self, size: int) -> concurrent.futures.Executor:
        if size <= 1:  # The tokenizer's own threads then use the cores.
            return concurrent.futures.ThreadPoolExecutor(1)
        return concurrent.futures.ProcessPoolExecutor(size, self._context, _become_worker)

    def _wait(self, futures: list[concurrent.futures.Future], verb: str) -> bool:
        """Return True once all ranks' work is done, or False as soon as the trial is to pause."""
        while True:
            ended, running = concurrent.futures.wait(
                futures, _SECONDS_IN_A_ROUND, concurrent.futures.FIRST_EXCEPTION
            )
            for future in ended:
                future.result()  # This raises a worker's error.
            by_rank = self.allgather([len(running), *self._done[:]])
            unfinished, *totals = map(sum, zip(*by_rank, strict=True))
            done = _WorkDone(*totals)
            if not unfinished or self._is_line_due():
                if verb and done.share:
                    self._show(verb, done)
                if unfinished:
                    _show_read(done)
            if not unfinished:
                return True
            if self._trial and self._trial.should_pause():
                return False

    def _show(self, verb: str, done: _WorkDone) -> None:
        line = f"{verb} {done.share:.0%}"
        if done.shards:
            line += f": {done.tokens:,.0f} tokens in {done.shards:,.0f} shards"
        if done.finished_before:
            line += f", of which {done.finished_before:,.0f} were finished before"
        log.info("%s.", line)
        if self._trial and self.is_chief and done.shards:
            self._trial.report_progress(min(done.share, 1.0))


def _show_read(done: _WorkDone) -> None:
    counts = {"rows": done.rows_read, "characters of text": done.characters_read}
    read = [f"{count:,.0f} {name}" for name, count in counts.items() if count]
    if read:
        log.info("Read %s so far.", " and ".join(read))


def _count_cores() -> int:
    given = os.environ.get("RAYON_NUM_THREADS", "")  # The tokenizers library obeys it too.
    if given.isdecimal() and int(given):
        return int(given)
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


def _call(item: object) -> object:
    return _work(item)


def _become_worker() -> None:
    """Leave signals to the parent, and never outlive it."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if "torch" in sys.modules:  # Picture processors use it, and its threads may hang after a fork.
        sys.modules["torch"].set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.setpgrp()
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
