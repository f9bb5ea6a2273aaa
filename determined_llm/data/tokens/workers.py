"""Spreads the work on shards over a machine's cores and a trial's ranks, and shows its progress."""

import concurrent.futures
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import psutil

from determined_llm.runtime.trial import EndedEarly, Trial
from determined_llm.utils.console import log
from determined_llm.utils.errors import Outage

S = TypeVar("S")
T = TypeVar("T")

_SECONDS_IN_A_ROUND = 1.0
_SECONDS_BETWEEN_LINES = 10.0
_work: Callable[[Any], Any]
"""Forked workers inherit it, so that the tokenizer and the lists of files are not pickled."""


class Workers:
    """Without a trial, this process and its children do all of the work."""

    def __init__(self, trial: Trial | None = None) -> None:
        self._trial = trial
        self._rank, self._ranks = (trial.ranks.rank, trial.ranks.size) if trial else (0, 1)
        self.is_chief = self._rank == 0
        self._cores = max(1, _count_cores() // (trial.ranks.local_size if trial else 1))
        self.count = sum(self.allgather(self._cores))
        self._context = multiprocessing.get_context("fork")
        self._is_stopped = self._context.RawValue("b", False)
        self._done = self._context.Array("d", 4)

    def allgather(self, value: T) -> list[T]:
        return self._trial.allgather(value) if self._trial else [value]

    def check(self) -> None:
        """For a worker to call often."""
        if self._is_stopped.value:
            raise concurrent.futures.CancelledError

    def advance(self, share: float, shards: int = 0, kept: int = 0, tokens: int = 0) -> None:
        with self._done.get_lock():
            for index, amount in enumerate((share, shards, kept, tokens)):
                self._done[index] += amount

    def map(self, work: Callable[[S], T], items: Sequence[S], verb: str = "") -> list[T]:
        """Collective. Every rank gets all the results, unless the trial is paused."""
        global _work
        _work, mine = work, items[self._rank :: self._ranks]
        self._done[:] = [0.0] * len(self._done)
        with self._pool(min(self._cores, len(mine))) as pool:
            try:
                futures = [pool.submit(_call, item) for item in mine]
                is_over = self._wait(futures, verb)
            except concurrent.futures.BrokenExecutor:
                raise Outage(
                    "A process that was tokenizing died. Finished shards are kept. If memory ran "
                    "out, set RAYON_NUM_THREADS to use fewer cores, and run again."
                ) from None
            finally:
                self._is_stopped.value = True
                pool.shutdown(cancel_futures=True)
                self._is_stopped.value = False
        if self._trial and not is_over:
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
        """Returns False for a pause."""
        trial, shown_at = self._trial, time.monotonic()
        while True:
            ended, running = concurrent.futures.wait(
                futures, _SECONDS_IN_A_ROUND, concurrent.futures.FIRST_EXCEPTION
            )
            for future in ended:
                future.result()
            states = self.allgather([len(running), *self._done[:]])
            left, share, shards, kept, tokens = map(sum, zip(*states, strict=True))
            if (
                verb
                and share
                and (not left or time.monotonic() - shown_at > _SECONDS_BETWEEN_LINES)
            ):
                shown_at = time.monotonic()
                earlier = f", of which {kept:,.0f} were finished before" if kept else ""
                counts = f"{tokens:,.0f} tokens in {shards:,.0f} shards{earlier}"
                log.info("%s %.0f%%%s", verb, 100 * share, f": {counts}." if shards else ".")
                if trial and self.is_chief and shards:
                    trial.report_progress(min(share, 1.0))
            if not left or (trial and trial.should_pause()):
                return not left


def _count_cores() -> int:
    """The variable is the tokenizers library's own."""
    if (given := os.environ.get("RAYON_NUM_THREADS", "")).isdecimal() and int(given):
        return int(given)
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


def _call(item: object) -> object:
    return _work(item)


def _become_worker() -> None:
    """Leave signals to the parent, and never outlive it."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.setpgrp()
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
