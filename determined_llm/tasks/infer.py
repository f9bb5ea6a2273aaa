"""The task `infer`: every input row is answered exactly once, into one file."""

from collections.abc import Callable
from typing import Any

from determined_llm.data.digests import source_identity
from determined_llm.inference.ledger import Batches, Ledger
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.requests import Answer
from determined_llm.inference.rows import Input
from determined_llm.inference.sharding import Sharding, Work
from determined_llm.plan import Plan
from determined_llm.runtime.storage import OutputStore
from determined_llm.runtime.trial import Trial
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError


def run(plan: Plan, trial: Trial) -> None:
    job = plan.job
    store, name = OutputStore.of_file(trial, job.output, "answers.jsonl")
    model = InferenceModel(plan, trial, job.base_model)
    rows = open_input(model)
    reading = rows.survey()
    total = reading.rows
    log.info("%s", reading.describe())
    if not (store.has(name) or store.has(f"{name}.parts/rows")):  # Else it goes on as it began.
        reading.check(needs_answers=False)
    ledger = Ledger(store, name, identity(model, rows))
    work = answering(model, rows, lambda answer: rows.output_row(answer, str(job.base_model.name)))
    summary = Sharding(trial, plan.dims.splits_weights).complete(ledger, total, work)
    if summary["rows"] != total:  # An earlier release lost some rows of broken files.
        raise UserError(
            f"{ledger.where} holds {summary['rows']:,} rows, and the input has {total:,}. "
            "Move it away, and run again."
        )
    if trial.ranks.is_chief:
        trial.report("validation", total, summary)
        trial.report_progress(1.0)
        counts = "{rows:,} rows, of which {errors:,} failed; {tokens:,} new tokens".format(
            **summary
        )
        log.info("Finished: %s. The answers are in %s", counts, ledger.where)


def open_input(model: InferenceModel) -> Input:
    job = model.job
    assert job.input is not None
    return Input(job.input, job.generation, model.takes_chat(), model.is_served)


def identity(model: InferenceModel, rows: Input) -> dict[str, Any]:
    """All that the answers depend on."""
    return {
        "input": source_identity(rows.opened),
        "model": model.identity(),
        "generation": model.job.generation.model_dump(),
    }


def answering(model: InferenceModel, rows: Input, output: Callable[[Answer], object]) -> Work:
    def work(wanted: Callable[[int], bool]) -> Batches:
        for answers in model.open_engine().answers(rows.requests(wanted)):
            yield [
                {
                    "row": answer.request.number,
                    "out": output(answer),
                    "tokens": answer.completion_tokens,
                    "failed": bool(answer.error),
                }
                for answer in answers
            ]

    return work
