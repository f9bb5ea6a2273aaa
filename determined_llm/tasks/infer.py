"""The task `infer`: every input row is answered exactly once, into one file."""

import itertools
from typing import Any

from determined_llm.data.reading.sources import without_unused_encoding
from determined_llm.inference.answering import answering, describe, identity, open_input
from determined_llm.inference.inputs import Input
from determined_llm.inference.ledger import Ledger, begun_version
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.requests import Answer
from determined_llm.inference.served_ledger import ledger_for
from determined_llm.inference.sharding import Sharding
from determined_llm.plan import Plan
from determined_llm.runtime.storage import OutputStore
from determined_llm.runtime.trial import Trial
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError


def run(plan: Plan, trial: Trial) -> None:
    job = plan.job
    store, name = OutputStore.of_file(trial, job.output, "answers.jsonl")
    model = InferenceModel.of_job(plan, trial)
    version = begun_version(store, name)
    rows = _open_first_releases_input(model) if version == 1 else open_input(model)
    reading = rows.survey()
    total = reading.rows
    describe(model, reading)
    if version is None:  # Else it goes on as it began.
        reading.check(needs_answers=False)
    ledger = ledger_for(model, store, name, identity(model, rows))
    if version == 1:
        Sharding.of(model).by_chief(lambda: _drop_misplaced_rows(ledger, rows))
    summary = _answer_some(model, rows, ledger, total)
    if summary["rows"] != total:  # An earlier release lost some rows of broken files.
        raise UserError(
            f"{ledger.where} holds {summary['rows']:,} rows, and the input has {total:,}. "
            "Move it away, and run again."
        )
    if trial.ranks.is_chief:
        trial.report("validation", total, summary)
        store.deliver(name)
        trial.report_progress(1.0)
        counts = "{rows:,} rows, of which {errors:,} failed; {tokens:,} new tokens".format(
            **summary
        )
        log.info("Finished: %s. The answers are in %s", counts, ledger.where)


def _open_first_releases_input(model: InferenceModel) -> Input:
    given = model.job.input
    assert given is not None
    rows = open_input(model, without_unused_encoding(given, "test"))
    rows.opened.source.encoding = given.encoding  # The ledger knows its job by that too.
    return rows


def _drop_misplaced_rows(ledger: Ledger, rows: Input) -> None:
    """The first release read some files into other rows, and left reasoning in its answers."""
    requests = rows.requests(lambda _: True)
    for record in ledger.unfinished():
        request = next((each for each in requests if each.number >= record["row"]), None)
        has_reasoning = "</think>" in str(record["out"].get("completion"))
        if has_reasoning or not (request and _echoes(record["out"], request.fields)):
            log.info("The rows that an earlier release stored do not fit today's, and run again.")
            ledger.discard()
            return


def _echoes(output: dict[str, Any], fields: dict[str, Any]) -> bool:
    """An output row repeats its input's fields, though one that has our names gets another."""
    return all(value in output.values() for name, value in fields.items() if name in output)


def _answer_some(model: InferenceModel, rows: Input, ledger: Ledger, total: int) -> dict[str, int]:
    """Collective. Return the summary. If every row fails, keep nothing and raise."""
    errors: list[str] = []

    def output(answer: Answer) -> object:
        if answer.error and not errors:
            errors.append(answer.error)
        return rows.output_row(answer, str(model.job.base_model.name))

    while True:
        sharding = Sharding.of(model)
        summary = sharding.complete(ledger, total, answering(model, rows, output))
        if summary["errors"] < summary["rows"] or not summary["rows"]:
            return summary
        sharding.by_chief(ledger.discard)  # So that the same command asks the rows again.
        # Without an error of this start's, they were all stored by an earlier one.
        if first := next(itertools.chain(*model.trial.allgather(errors)), None):
            raise UserError(f"Every row failed, so there is no output. The first: {first}")
