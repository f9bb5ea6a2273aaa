"""The task `curate`: each input row is kept, in its order, or is listed with a reason."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from determined_llm.batch.ledger import Ledger, RowResult, Summary
from determined_llm.batch.sharing import Batches, Wanted, by_chief, map_rows
from determined_llm.config.curate import DEFAULT_OUTPUT, dropped_name
from determined_llm.config.job import Job
from determined_llm.curation import reasons
from determined_llm.curation.places import refuse_output_among_inputs
from determined_llm.curation.screening import Screen, Verdicts, screening_folder
from determined_llm.runtime.output_store import OutputStore
from determined_llm.runtime.trial import Trial
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError

if TYPE_CHECKING:
    from determined_llm.plan import Plan

_ROWS_IN_BATCH = 64


def run(plan: "Plan", trial: Trial) -> None:
    """Curate with a model that writes the replies. All ranks must call it."""
    raise UserError("hyperparameters.model: task curate does not use it. Remove it.")


def run_without_model(job: Job, trial: Trial) -> None:
    """Write the rows that pass the job's checks, and list the others. All ranks must call it.

    Work is stored next to the output as it is done, so an interrupted job resumes from there.
    """
    refuse_output_among_inputs(job)
    store, name = OutputStore.of_file(trial, job.output, DEFAULT_OUTPUT)
    screen = Screen(job)
    ledger = Ledger(store, name, by_chief(trial, screen.identity))
    ledger.list_dropped_in(dropped_name(name))
    summary = by_chief(trial, ledger.open)
    if summary is None:
        verdicts = screen.run(trial, store, name)

        def work(wanted: Wanted) -> Batches:
            yield from _in_batches(verdicts.dropped(wanted))
            yield from _in_batches(_kept_rows(screen, verdicts, wanted, store))

        summary = map_rows(trial, ledger, verdicts.total, work, rows_before=verdicts.steps)
    if trial.ranks.is_chief:
        _deliver(trial, store, name, ledger, summary)


def _kept_rows(
    screen: Screen, verdicts: Verdicts, wanted: Wanted, store: OutputStore
) -> Iterator[RowResult]:
    for number, row in enumerate(screen.input.rows()):
        if wanted(number) and verdicts.is_kept(number):
            yield RowResult(number, [screen.input.to_write(row, store.path)])


def _in_batches(results: Iterable[RowResult]) -> Batches:
    remaining = iter(results)
    while batch := list(itertools.islice(remaining, _ROWS_IN_BATCH)):
        yield batch


def _deliver(trial: Trial, store: OutputStore, name: str, ledger: Ledger, summary: Summary) -> None:
    """Report a finished output, and say what was dropped. Only the chief calls it."""
    store.remove(screening_folder(name))
    counts: collections.Counter[str] = collections.Counter()
    for dropped in ledger.dropped():
        if dropped.reason == reasons.UNREADABLE and not counts[dropped.reason]:
            log.warning("The first row that could not be read: %s", dropped.detail)
        counts[dropped.reason] += 1
    metrics = {"outputs": summary.outputs, "dropped": summary.dropped} | summary.counts()
    trial.report("validation", summary.rows, metrics)
    store.deliver(name)
    trial.report_progress(1.0)
    kept = summary.rows - summary.dropped
    log.info(
        "Finished: %s of %s rows are kept in %s", f"{kept:,}", f"{summary.rows:,}", ledger.where
    )
    if counts:
        listed = ", ".join(f"{count:,} {reason}" for reason, count in counts.most_common())
        log.info("Dropped: %s. They are listed in %s/%s", listed, store.where, dropped_name(name))
    if not kept:
        log.warning("Every row was dropped, so the output is empty.")
