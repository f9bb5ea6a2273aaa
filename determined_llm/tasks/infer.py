"""The task `infer`: every input row is answered exactly once, into one file."""

from pathlib import Path
from typing import Any

from determined_llm.batch.ledger import Ledger, Summary, begun_version
from determined_llm.batch.sharing import by_chief, map_rows
from determined_llm.data.pictures.written import ROOT_COLUMN
from determined_llm.data.reading.sources import without_unused_encoding
from determined_llm.inference.agents.answers import EpisodeAnswer, answer_fields
from determined_llm.inference.answering import answering, describe, identity, open_input
from determined_llm.inference.inputs import Input
from determined_llm.inference.ledgers import ledger_for, redo_unread_calls, sharing_for
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.outputs import beside, own_fields, with_picture_folder
from determined_llm.inference.requests import Answer
from determined_llm.plan import Plan
from determined_llm.runtime.output_store import OutputStore
from determined_llm.runtime.trial import Trial
from determined_llm.storage.paths import is_url
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError


def run(plan: Plan, trial: Trial) -> None:
    """Answer the rows that the output still lacks, and deliver the output. All ranks must call it.

    Finished rows are stored next to the output as they come, in a *ledger* (see `batch/ledger.py`).
    If the job is interrupted, its next launch resumes from there.
    """
    store, name = OutputStore.of_file(trial, plan.job.output, "answers.jsonl")
    model = InferenceModel.of_job(plan, trial)
    # This is the format version of the rows that are already stored, or None if there are none.
    version = begun_version(store, name)
    is_of_first_release = version == 1
    rows = _open_first_releases_input(model) if is_of_first_release else open_input(model)
    reading = rows.survey()
    describe(model, reading)
    # Reject an ambiguous input only for a new job. A resumed job keeps reading it as before.
    if version is None:
        reading.check(needs_answers=False)

    ledger = ledger_for(model, store, name, identity(model, rows))
    if is_of_first_release:
        by_chief(trial, lambda: _drop_misplaced_rows(ledger, rows))
    by_chief(trial, lambda: redo_unread_calls(model, rows, store, name, ledger))
    summary = _answer_rows(model, rows, ledger, reading.rows, store)
    if summary.rows != reading.rows:  # An earlier release lost some rows of broken files.
        raise UserError(
            f"{ledger.where} holds {summary.rows:,} rows, and the input has {reading.rows:,}. "
            "Move it away, and run again."
        )

    if trial.ranks.is_chief:
        trial.report("validation", reading.rows, summary.counts())
        store.deliver(name)
        trial.report_progress(1.0)
        counts = (
            f"{summary.rows:,} rows, of which {summary.errors:,} failed; "
            f"{summary.tokens:,} new tokens"
        )
        if summary.malformed_calls:
            counts += f"; {summary.malformed_calls:,} malformed tool call(s)"
        log.info("Finished: %s. The answers are in %s", counts, ledger.where)


def _answer_rows(
    model: InferenceModel, rows: Input, ledger: Ledger, total: int, store: OutputStore
) -> Summary:
    """Answer the rows that the ledger lacks, and return the summary. All ranks must call it.

    If every row failed, discard the output and raise UserError. If all of those failures came from
    an earlier launch, try the rows again first.
    """
    trial = model.trial
    first_error: str | None = None

    def output(answer: Answer) -> object:
        nonlocal first_error
        first_error = first_error or answer.error
        request = answer.request
        folder = request.picture_folder
        if folder and (ROOT_COLUMN in request.fields or not _is_same_folder(folder, store)):
            request.fields = with_picture_folder(request)
        if isinstance(answer, EpisodeAnswer):
            return beside(request.fields, own_fields(answer) | answer_fields(answer))
        return rows.output_row(answer, str(model.job.base_model.name))

    work = answering(model, rows, output)
    while True:
        summary = map_rows(trial, ledger, total, work, sharing=sharing_for(model))
        if summary.errors < summary.rows or not summary.rows:
            return summary
        by_chief(trial, ledger.discard)  # Discard the failures, so that a rerun retries them.
        errors = [error for error in trial.allgather(first_error) if error]
        if errors:
            raise UserError(f"Every row failed, so there is no output. The first: {errors[0]}")
        # No rank saw an error, so all the failures came from an earlier launch. Retry the rows.


def _is_same_folder(folder: str, store: OutputStore) -> bool:
    if store.folder is None:
        return folder == str(store.path)
    return not is_url(folder) and Path(folder).resolve() == store.folder.resolve()


def _open_first_releases_input(model: InferenceModel) -> Input:
    """Open the input of a job that the first release began, ignoring an unused `encoding`.

    That release accepted an `encoding` that had no effect, which `open_input` would reject.
    """
    given = model.job.input
    assert given is not None
    rows = open_input(model, without_unused_encoding(given, "test"))
    # Restore the setting, because it is part of the job description that the ledger compares.
    rows.opened.source.encoding = given.encoding
    return rows


def _drop_misplaced_rows(ledger: Ledger, rows: Input) -> None:
    """Discard everything that the first release stored, if any stored row cannot be reused.

    That release split some files into rows differently, and left reasoning in its completions. So a
    stored row is reusable only if it matches the input row with its index and has no reasoning.
    """
    requests = rows.requests(lambda _: True)
    for result in ledger.unfinished():
        (output,) = result.outputs
        request = next((each for each in requests if each.number >= result.row), None)
        has_reasoning = "</think>" in str(output.get("completion"))
        if has_reasoning or request is None or not _echoes(output, request.fields):
            log.info("The rows that an earlier release stored do not fit today's, and run again.")
            ledger.discard()
            return


def _echoes(output: dict[str, Any], fields: dict[str, Any]) -> bool:
    """Return whether an output row repeats these input fields, though some may be renamed."""
    return all(value in output.values() for name, value in fields.items() if name in output)
