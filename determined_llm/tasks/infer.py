"""The task `infer`: every input row is answered exactly once, into one file."""

from typing import Any

from determined_llm.batch.ledger import Ledger, Summary, begun_version
from determined_llm.batch.sharing import by_chief, map_rows
from determined_llm.data.reading.sources import without_unused_encoding
from determined_llm.inference.answering import answering, describe, identity, open_input
from determined_llm.inference.inputs import Input
from determined_llm.inference.ledgers import ledger_for, sharing_for
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.requests import Answer
from determined_llm.plan import Plan
from determined_llm.runtime.output_store import OutputStore
from determined_llm.runtime.trial import Trial
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError


def run(plan: Plan, trial: Trial) -> None:
    """Answer the rows that the output still lacks, and deliver the output. All ranks must call it.

    Finished rows are kept in a ledger beside the output, from which a later start goes on.
    """
    store, name = OutputStore.of_file(trial, plan.job.output, "answers.jsonl")
    model = InferenceModel.of_job(plan, trial)
    version = begun_version(store, name)
    is_of_first_release = version == 1
    rows = _open_first_releases_input(model) if is_of_first_release else open_input(model)
    reading = rows.survey()
    describe(model, reading)
    if version is None:  # A job that has begun goes on as it began.
        reading.check(needs_answers=False)

    ledger = ledger_for(model, store, name, identity(model, rows))
    if is_of_first_release:
        by_chief(trial, lambda: _drop_misplaced_rows(ledger, rows))
    summary = _answer_rows(model, rows, ledger, reading.rows)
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
        log.info("Finished: %s. The answers are in %s", counts, ledger.where)


def _answer_rows(model: InferenceModel, rows: Input, ledger: Ledger, total: int) -> Summary:
    """Complete the ledger, on all ranks. If every row fails, keep nothing and raise UserError."""
    trial = model.trial
    first_error: str | None = None

    def output(answer: Answer) -> object:
        nonlocal first_error
        first_error = first_error or answer.error
        return rows.output_row(answer, str(model.job.base_model.name))

    work = answering(model, rows, output)
    while True:
        summary = map_rows(trial, ledger, total, work, sharing=sharing_for(model))
        if summary.errors < summary.rows or not summary.rows:
            return summary
        by_chief(trial, ledger.discard)  # So that the same command asks the rows again.
        errors = [error for error in trial.allgather(first_error) if error]
        if errors:
            raise UserError(f"Every row failed, so there is no output. The first: {errors[0]}")
        # An earlier start stored all those failures, so this start asks the rows again.


def _open_first_releases_input(model: InferenceModel) -> Input:
    """Open an input that may have an `encoding` without effect, which today would be refused."""
    given = model.job.input
    assert given is not None
    rows = open_input(model, without_unused_encoding(given, "test"))
    rows.opened.source.encoding = given.encoding  # It is part of the job that the ledger recorded.
    return rows


def _drop_misplaced_rows(ledger: Ledger, rows: Input) -> None:
    """Discard all that the first release stored, if any of it does not fit today's rows.

    That release read some files into other rows, and left reasoning in its answers.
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
