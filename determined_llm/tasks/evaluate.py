"""The task `evaluate`: a model's scores, beside another's if asked."""

import dataclasses
from pathlib import Path
from typing import Any

from determined_llm.config.job import Job, ModelConfig
from determined_llm.data.reading.prompts import SavedPrompt
from determined_llm.evaluation.intervals import difference
from determined_llm.evaluation.metrics import Metrics
from determined_llm.evaluation.scoring import Scoring
from determined_llm.inference.model import InferenceModel
from determined_llm.models.bases import other_model
from determined_llm.plan import Plan
from determined_llm.records.report import write_scores_report
from determined_llm.records.run_folder import (
    SCORED_JOB_FILE,
    SCORES_FILE,
    SCORES_PAGE,
    SHOWN_ANSWERS_FILE,
)
from determined_llm.records.scores import print_scores
from determined_llm.rendering.records import Chat
from determined_llm.runtime.scores_store import SUMMARIES, ScoresStore
from determined_llm.runtime.trial import Trial
from determined_llm.storage import files
from determined_llm.utils import strict_json
from determined_llm.utils.console import log, shortened
from determined_llm.utils.errors import UserError

_SHOWN_ROWS = 2000
# A server's address may hold a secret.
_NOT_COMPARED: dict[str, Any] = {
    "output": True,
    "model": True,
    "engine": {"url"},
    "evaluation": {"judge": {"engine": {"url"}}},
}


def run(plan: Plan, trial: Trial) -> None:
    job = plan.job
    store, metrics = ScoresStore(trial, job.output), Metrics(job.evaluation.metrics)
    model = _asked(plan, trial, job.base_model)
    check_searcher_metric(job, trial.searcher.metric, metrics, model.gives_scores)
    other = None
    if job.evaluation.against:
        spec = None if model.is_served else model.spec
        other = other_model(
            job.base_model, spec, job.evaluation.against, "hyperparameters.evaluation.against"
        )
    last = ours = Scoring(model, store, "", rows_before=0)
    ours.run(metrics)
    theirs = None
    if other:
        model.release()
        second = InferenceModel(model.plan, trial, other)  # It is asked with the same prompts.
        is_tuned = job.evaluation.against != "base" and not model.is_served
        if is_tuned and SavedPrompt.of(second.spec.tokenizer) != SavedPrompt():
            second = _asked(plan, trial, other)  # Unless it has its own.
        last = theirs = Scoring(second, store, "against_", ours.sharding.rows_before)
        theirs.run(metrics)
    if not trial.ranks.is_chief:
        return
    result, scores = _result(job.base_model, ours), ours.scored.values()
    if other and theirs:
        result["against"] = _result(other, theirs) | _paired(ours, theirs)
    result = strict_json.only_finite(result)
    _write(job, result, _shown(ours, theirs), store, trial.workdir)
    if trial.searcher.metric not in (None, "none", *scores):  # Only lm-eval knows its names.
        raise UserError(f"searcher.metric: expected one of {', '.join(scores)}.")
    trial.report("validation", last.sharding.rows_before, scores)
    store.deliver(only=[*SUMMARIES, *store.finished_files()])
    trial.report_progress(1.0)
    if "searcher" in trial.config:  # The shortcut has none, and prints the file itself.
        print_scores(result)
        log.info("Finished. The scores are in %s/%s", store.where, SCORES_FILE)


def _asked(plan: Plan, trial: Trial, settings: ModelConfig) -> InferenceModel:
    """A template that the model brings along changes nothing about what is scored."""
    scored = plan.job.evaluation.model_copy(update={"perplexity": plan.job.scores_perplexity})
    job = plan.job.model_copy(update={"model": settings})
    model = InferenceModel.of_job(dataclasses.replace(plan, job=job), trial)
    model.job.evaluation = scored
    return model


def _result(model: ModelConfig, scoring: Scoring) -> dict[str, Any]:
    scored = scoring.scored
    intervals = {name: score.interval() for name, score in scored.scores.items()}
    tables = {"tables": scored.tables} if scored.tables else {}
    trained = {"trained_rows": scoring.trained_rows} if scoring.trained_rows else {}
    return {"model": model.name, **scored.values(), "intervals": intervals, **tables, **trained}


def _paired(ours: Scoring, theirs: Scoring) -> dict[str, Any]:
    """Our scores less theirs."""
    paired: dict[str, Any] = {"differences": {}}
    for name, score in ours.scored.scores.items():
        if (other := theirs.scored.scores.get(name)) and (gap := difference(score, other)):
            paired["differences"][name] = {"difference": gap.value} | gap.interval()
    pairs = list(zip(ours.answers, theirs.answers, strict=False))
    if pairs and pairs[0][0]["score"] is not None:
        paired["better"] = [row["row"] for row, other in pairs if row["score"] > other["score"]]
        paired["worse"] = [row["row"] for row, other in pairs if row["score"] < other["score"]]
    return paired


def _shown(ours: Scoring, theirs: Scoring | None) -> list[dict[str, Any]]:
    """For the report. If there are too many, the worst."""
    rows = []
    for row in sorted(ours.answers, key=lambda row: row["score"] or 0)[:_SHOWN_ROWS]:
        prompt = ours.prompts[row["row"] - 1]
        asked = (
            "\n".join(t["content"] for t in prompt.messages if t["role"] != "system")
            if isinstance(prompt, Chat)
            else prompt
        )
        texts = {
            "prompt": asked,
            "completion": row["error"] or row["completion"],
            "reference": row["reference"],
        }
        shown = {"row": row["row"], "score": row["score"]}
        if other := theirs and theirs.answers and theirs.answers[row["row"] - 1]:
            texts["against"], shown["against_score"] = (
                other["error"] or other["completion"],
                other["score"],
            )
        rows.append(
            shown | {name: shortened(str(text or ""), 1000) for name, text in texts.items()}
        )
    return sorted(rows, key=lambda row: row["row"])


def _write(
    job: Job, result: dict[str, Any], shown: list[dict[str, Any]], store: ScoresStore, workdir: Path
) -> None:
    """All three files are filled before one replaces an earlier evaluation's."""
    settings = job.model_dump(exclude_defaults=True, exclude=_NOT_COMPARED)
    with (
        store.writing(SCORES_FILE) as scores_file,
        store.writing(SCORES_PAGE) as page,
        store.writing(SCORED_JOB_FILE) as job_file,
    ):
        files.write_json(scores_file, result)
        write_scores_report(page, result, shown)
        files.write_json(job_file, settings)  # For `detllm compare`.
    files.write_json(workdir / SCORES_FILE, result)
    files.write_json(workdir / SHOWN_ANSWERS_FILE, shown)


def score_names(job: Job, metrics: Metrics, of_pairs: bool) -> list[str]:
    """Without those of lm-eval, which only it knows."""
    names = ["perplexity", "loss", "bits_per_byte", "tokens"] if job.scores_perplexity else []
    names = ["accuracy", "margin"] if of_pairs else names + metrics.names
    names += ["judge"] if job.evaluation.judge else []
    names += ["cut"] if job.generates and not of_pairs else []
    return names + (["rows", "errors"] if job.generates or of_pairs else [])


def check_searcher_metric(job: Job, metric: str | None, metrics: Metrics, of_pairs: bool) -> None:
    names = score_names(job, metrics, of_pairs)
    if metric not in (None, "none", *names) and not (job.evaluation.lm_eval and "/" in str(metric)):
        names += ["TASK/METRIC"] if job.evaluation.lm_eval else []
        raise UserError(f"searcher.metric: expected one of {', '.join(names)}.")
