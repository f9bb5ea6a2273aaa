"""The task `evaluate`: a model's scores, beside another's if asked."""

import filecmp
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from determined_llm.config.job import Job, ModelConfig
from determined_llm.data.digests import source_identity
from determined_llm.data.encoding import Example
from determined_llm.inference import perplexity
from determined_llm.inference.ledger import Batches, Ledger
from determined_llm.inference.metrics import Metrics
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.requests import Answer
from determined_llm.inference.rows import Input, describe_documents
from determined_llm.inference.sharding import Sharding, Work
from determined_llm.models.configs import fitting_length
from determined_llm.models.location import resolve
from determined_llm.plan import Plan
from determined_llm.records.job_file import read_job_file
from determined_llm.records.run_folder import SCORES_FILE
from determined_llm.runtime.storage import OutputStore
from determined_llm.runtime.trial import Trial
from determined_llm.tasks import infer
from determined_llm.utils import files
from determined_llm.utils.console import log, print_table
from determined_llm.utils.errors import UserError


def run(plan: Plan, trial: Trial) -> None:
    job = plan.job
    store, metrics = OutputStore(trial, job.output, "scores"), Metrics(job.evaluation.metrics)
    check_searcher_metric(job, trial.searcher.metric, metrics)
    models = {"": job.base_model}
    if job.evaluation.against:
        models["against_"] = _other_model(job, InferenceModel(plan, trial, job.base_model))
    if trial.ranks.is_chief and job.input and not job.engine.spec.is_remote:
        _warn_of_training_data(str(job.base_model.name), Path(job.input.path))
    sharding = Sharding(trial, plan.dims.splits_weights)
    scores, *others = [
        _Scoring(InferenceModel(plan, trial, settings), sharding, store, prefix).scores(metrics)
        for prefix, settings in models.items()
    ]
    if not trial.ranks.is_chief:
        return
    result: dict[str, Any] = {"model": job.base_model.name} | scores
    if others:
        result["against"] = {"model": models["against_"].name} | others[0]
    with store.writing(SCORES_FILE) as path:
        files.write_json(path, result)
    files.write_json(trial.workdir / SCORES_FILE, result)
    if trial.searcher.metric not in (None, "none", *scores):  # Only lm-eval knows its names.
        raise UserError(f"searcher.metric: expected one of {', '.join(scores)}.")
    trial.report("validation", sharding.rows_before, scores)
    trial.report_progress(1.0)
    if "searcher" in trial.config:  # The shortcut has none, and prints the file itself.
        show(result, as_json=False)
        log.info("Finished. The scores are in %s/%s", store.where, SCORES_FILE)


def _scores_perplexity(job: Job) -> bool:
    return bool(job.input) and not (job.engine.spec.is_remote or job.generation.prompt_template)


def check_searcher_metric(job: Job, metric: str | None, metrics: Metrics) -> None:
    names = ["perplexity", "loss", "bits_per_byte", "tokens"] if _scores_perplexity(job) else []
    names += [*metrics.names, "rows", "errors"] if metrics.names else []
    if metric not in (None, "none", *names) and not (job.evaluation.lm_eval and "/" in str(metric)):
        names += ["TASK/METRIC"] if job.evaluation.lm_eval else []
        raise UserError(f"searcher.metric: expected one of {', '.join(names)}.")


def show(result: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return print(json.dumps(result))
    columns = [result, *filter(None, [result.get("against")])]
    table = [["", *(column["model"] for column in columns)]]
    for name in [name for name in result if name not in ("model", "against")]:
        values = (column.get(name, "") for column in columns)
        table.append([name, *(f"{v:.4f}" if isinstance(v, float) else str(v) for v in values)])
    print_table(table)


def _warn_of_training_data(model: str, scored: Path) -> None:
    trained = read_job_file(Path(resolve(model))).get("data", {}).get("train", [])
    for path in (Path(source["path"]) for source in trained):
        if path.is_file() and scored.is_file() and filecmp.cmp(path, scored):
            log.warning(
                "%s was trained on the rows of %s, so these scores flatter it. Score other rows, "
                "or see the held-out results in its report.",
                model,
                scored,
            )


def _other_model(job: Job, model: InferenceModel) -> ModelConfig:
    other: dict[str, Any] = {"name": job.evaluation.against, "revision": None, "config": {}}
    if other["name"] == "base":
        if model.is_served:
            raise UserError("hyperparameters.evaluation.against: name the served base model.")
        trained = read_job_file(Path(resolve(str(job.base_model.name))))
        began = trained.get("hyperparameters", {}).get("model", {})
        location = model.spec.location
        if location.adapter and not began:
            began = {"name": location.weights, "revision": location.options["revision"]}
        if "name" not in began:
            raise UserError(
                f"hyperparameters.evaluation.against: {job.base_model.name} names no base. "
                "Name the other model."
            )
        other |= {"name": began["name"], "revision": began.get("revision")}
    return job.base_model.model_copy(update=other)


class _Scoring:
    def __init__(
        self, model: InferenceModel, sharding: Sharding, store: OutputStore, prefix: str
    ) -> None:
        self._model, self._sharding, self._store, self._prefix = model, sharding, store, prefix
        self._job, self._settings = model.job, model.job.evaluation

    def scores(self, metrics: Metrics) -> dict[str, float]:
        scores: dict[str, float] = {}
        questions = self._open_questions() if self._settings.metrics else None
        if _scores_perplexity(self._job):
            scores |= self._perplexity()
        if questions:
            scores |= self._on_answers(metrics, *questions)
        if self._settings.lm_eval:
            from determined_llm.inference import harness

            tasks, limit = self._settings.lm_eval, self._settings.rows
            scores |= harness.score(self._model, tasks, limit, self._complete)
        return scores

    def _complete(self, stage: str, identity: dict[str, Any], total: int, work: Work) -> list[Any]:
        identity = identity | {"model": self._model.identity(), "rows": total}
        log.info("Scoring %s: %s.", self._model.settings.name, stage.replace("_", " "))
        ledger = Ledger(self._store, f"{self._prefix}{stage}.jsonl", identity)
        self._sharding.complete(ledger, total, work)
        return self._sharding.by_chief(ledger.results)

    def _perplexity(self) -> dict[str, float]:
        assert self._job.input is not None
        model, tokenizer = self._model, self._model.spec.tokenizer
        size = fitting_length("evaluation.window", self._settings.window, model.spec.config)
        stride = self._settings.stride or size
        if stride > size:
            raise UserError(
                f"hyperparameters.evaluation.stride: {stride} would skip text between windows of "
                f"{size}. Use {size} or less."
            )
        documents = perplexity.Documents(self._job.input, tokenizer, self._settings.rows)

        def windows() -> Iterator[Example]:
            return (w for document in documents for w in perplexity.windows(document, size, stride))

        def work(wanted: Callable[[int], bool]) -> Batches:
            mine = (item for item in enumerate(windows()) if wanted(item[0]))
            return perplexity.score(model.weights, tokenizer, mine)

        if self._settings.rows and next(documents.opened.whole_texts(), None) is not None:
            raise UserError("hyperparameters.evaluation.rows: a text file has none. Remove it.")
        if not self._settings.metrics:  # Else the questions have been described.
            log.info("%s", describe_documents(documents.opened, self._settings.rows))
        total = sum(1 for _ in windows())
        if not total:
            raise UserError(
                f"{self._job.input.path} has no text or reply to score. Check its columns."
            )
        identity = {"input": source_identity(documents.opened), "window": size, "stride": stride}
        return perplexity.summarize(self._complete("windows", identity, total, work))

    def _open_questions(self) -> tuple[Input, int]:
        """The rows to answer, and how many. A missing answer is refused before any scoring."""
        rows = infer.open_input(self._model)
        reading = rows.survey(self._settings.rows)
        log.info("%s", reading.describe())
        reading.check(needs_answers=True)
        return rows, reading.rows

    def _on_answers(self, metrics: Metrics, rows: Input, total: int) -> dict[str, float]:
        def output(answer: Answer) -> dict[str, Any]:
            row: dict[str, object] = {
                "answer": None if answer.error else answer.text,
                "reference": answer.request.reference,
                "error": answer.error,
            }
            row |= {"cut": True} if answer.is_cut_in_reasoning else {}
            return row if answer.reasoning is None else row | {"reasoning": answer.reasoning}

        work = infer.answering(self._model, rows, output)
        results = self._complete("answers", infer.identity(self._model, rows), total, work)
        errors = [row["error"] for row in results if row["error"]]
        if len(errors) == total:
            raise UserError(f"Every row failed, so there is no score. The first: {errors[0]}")
        if errors and self._sharding.trial.ranks.is_chief:
            share = f"{len(errors):,} of {total:,} rows"
            log.warning("%s failed, and have no answer to score. The first: %s", share, errors[0])
        if (cut := sum("cut" in row for row in results)) and self._sharding.trial.ranks.is_chief:
            log.warning(
                "In %d rows the reasoning left no room for an answer, so they count as errors. "
                "Raise `generation.max_new_tokens`.",
                cut,
            )
        # Parts that an earlier release stored hold an empty answer for a failure.
        answers = [None if row["error"] or "cut" in row else row["answer"] for row in results]
        references = [row["reference"] or "" for row in results]
        return metrics(answers, references) | {"rows": total, "errors": len(errors) + cut}
