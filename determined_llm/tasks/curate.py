"""The task `curate`: each input row is kept, in its order, or is listed with a reason.

With a `model`, a row is a prompt, and what is kept of it are the model's best answers to it.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from determined_llm.batch.ledger import Ledger, Summary
from determined_llm.batch.parts import RowResult
from determined_llm.batch.sharing import Batches, Wanted, by_chief, map_rows
from determined_llm.config.curate import DEFAULT_OUTPUT, dropped_name, report_name
from determined_llm.config.job import Job
from determined_llm.curation import reasons
from determined_llm.curation.examples import report_of
from determined_llm.curation.places import refuse_output_among_inputs
from determined_llm.curation.screening import Screen, Verdicts, screening_folder
from determined_llm.records.curation import CurationReport, curation_status
from determined_llm.records.report import set_aside_if_edited, write_curation_report
from determined_llm.records.run_folder import CURATION_FILE
from determined_llm.runtime.output_store import OutputStore
from determined_llm.runtime.trial import Trial
from determined_llm.storage import files
from determined_llm.utils.console import log

if TYPE_CHECKING:
    from determined_llm.plan import Plan

_ROWS_IN_BATCH = 64


def run(plan: "Plan", trial: Trial) -> None:
    """Curate with a model that writes the replies. All ranks must call it.

    The rows are screened first, so that the model answers no row that would be dropped anyway.
    """
    from determined_llm.curation.sampling import RejectionSampler  # It imports torch.

    refuse_output_among_inputs(plan.job)
    store, name = OutputStore.of_file(trial, plan.job.output, DEFAULT_OUTPUT)
    sampler = RejectionSampler(plan, trial, store, name)
    screen = Screen(sampler.job)
    ledger = sampler.output_ledger(by_chief(trial, screen.identity))
    ledger.list_dropped_in(dropped_name(name), screen.input.number_in_source)
    summary = by_chief(trial, ledger.open)
    if summary is None:
        verdicts = screen.run(trial, store, name)
        steps = sampler.sample(verdicts.kept(), rows_before=verdicts.steps)

        def work(wanted: Wanted) -> Batches:
            yield from _in_batches(verdicts.dropped(wanted))
            yield from _in_batches(sampler.outcomes(wanted))

        summary = map_rows(trial, ledger, verdicts.total, work, rows_before=steps)
    if trial.ranks.is_chief:
        report = report_of(screen, ledger, summary, sampler.answer_counts())
        _deliver(trial, store, name, report, summary)


def run_without_model(job: Job, trial: Trial) -> None:
    """Write the rows that pass the job's checks, and list the others. All ranks must call it.

    Work is stored next to the output as it is done, so an interrupted job resumes from there.
    """
    refuse_output_among_inputs(job)
    store, name = OutputStore.of_file(trial, job.output, DEFAULT_OUTPUT)
    screen = Screen(job)
    ledger = Ledger(store, name, by_chief(trial, screen.identity))
    ledger.list_dropped_in(dropped_name(name), screen.input.number_in_source)
    summary = by_chief(trial, ledger.open)
    if summary is None:
        verdicts = screen.run(trial, store, name)

        def work(wanted: Wanted) -> Batches:
            yield from _in_batches(verdicts.dropped(wanted))
            yield from _in_batches(_kept_rows(screen, verdicts, wanted, store))

        summary = map_rows(trial, ledger, verdicts.total, work, rows_before=verdicts.steps)
    if trial.ranks.is_chief:
        _deliver(trial, store, name, report_of(screen, ledger, summary, answers={}), summary)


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


def _deliver(
    trial: Trial, store: OutputStore, name: str, report: CurationReport, summary: Summary
) -> None:
    """Write a finished output's page, and report its counts. Only the chief calls it."""
    store.remove(screening_folder(name))
    page = report_name(name)
    if store.folder:
        set_aside_if_edited(store.folder / page)
    with store.writing(page) as path:
        write_curation_report(path, report)
    files.write_json(trial.workdir / CURATION_FILE, report)
    metrics = {"outputs": summary.outputs, "dropped": summary.dropped} | summary.counts()
    trial.report("validation", summary.rows, metrics)
    store.deliver(name, beside=[dropped_name(name), page])
    trial.report_progress(1.0)
    _log_counts(report, f"{store.where}/{dropped_name(name)}")
    log.info("The report is %s/%s", store.where, page)


def _log_counts(report: CurationReport, dropped_file: str) -> None:
    if unreadable := report["examples"].get(reasons.UNREADABLE):
        log.warning("The first row that could not be read: %s", unreadable[0][0].get("note"))
    log.info("Finished: %s", curation_status(report))
    if report["answers"]:
        log.info("The model's answers: %s.", _listed(report["answers"]))
    if report["dropped"]:
        log.info("Dropped: %s. They are listed in %s", _listed(report["dropped"]), dropped_file)
    if not report["outputs"]:
        log.warning("Every row was dropped, so the output is empty.")


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())
