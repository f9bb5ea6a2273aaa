"""Determined's rule for stopping trials, for searches on one machine."""

from pathlib import Path

import filelock

from determined_llm.config.searcher import Searcher
from determined_llm.records.run_folder import read_stored, write_stored


def is_stopped(
    ledger: Path, searcher: Searcher, bracket: int, trial: str, time: int, value: float
) -> bool:
    """Enter a validation in the ledger that the search's trials share, and judge it.

    A trial goes on from a rung if it is among the best 1/divisor seen there so far. A verdict is
    kept, so a trial that repeats steps after a kill meets the same one.
    """
    rungs = searcher.rungs(searcher.rung_counts()[bracket])
    with filelock.FileLock(ledger.with_suffix(".lock")):
        entries = read_stored(ledger) if ledger.exists() else {}
        stopped = False
        for index, rung_time in enumerate(rungs):
            if stopped or time < rung_time:
                break
            seen = entries.setdefault(f"bracket {bracket}, rung {index}", {})
            if trial not in seen:
                better = sum(entry["loss"] < searcher.loss(value) for entry in seen.values())
                places = max(int((len(seen) + 1) / searcher.divisor), 1)
                is_top = index == len(rungs) - 1
                seen[trial] = {"loss": searcher.loss(value), "stopped": is_top or better >= places}
            stopped = seen[trial]["stopped"]
        write_stored(ledger, entries)
    return stopped
