"""The task `evaluate`: scores a model, and a second one on the same rows if `against` names it."""

import dataclasses
from pathlib import Path
from typing import Any

from determined_llm.config.job import Job
from determined_llm.config.model import ModelConfig
from determined_llm.data.reading.prompts import SavedPrompt
from determined_llm.evaluation.intervals import difference
from determined_llm.evaluation.metrics import MetricSet
from determined_llm.evaluation.scoring import Scoring
from determined_llm.evaluation.stages import StageRunner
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
_SHOWN_CHARACTERS = 1000
# These are left out of the stored job, which `detllm compare` reads. A URL may hold a secret.
_NOT_COMPARED: dict[str, Any] = {
    "output": True,
    "model": True,
    "engine": {"url"},
    "evaluation": {"judge": {"engine": {"url"}}},
}


def run(plan: Plan, trial: Trial) -> None:
    """Score the job's models, then write and report the scores. All ranks must call it."""
    job = plan.job
    store = ScoresStore(trial, job.output)
    metrics = MetricSet(job.evaluation.metrics)
    model = _with_saved_prompt(plan, trial, job.base_model)
    check_searcher_metric(job, trial.searcher.metric, metrics, of_pairs=model.gives_scores)
    other_settings = _find_other_model(job, model)  # A wrong name is refused before any work.

    stages = StageRunner(model, store)
    ours = Scoring(stages)
    ours.run(metrics)
    theirs = None
    if other_settings:
        model.release()
        other = _open_other_model(plan, model, other_settings)
        stages = StageRunner(other, store, prefix="against_", rows_before=stages.rows_done)
        theirs = Scoring(stages)
        theirs.run(metrics)
    if not trial.ranks.is_chief:
        return

    result = _result(job.base_model, ours)
    if other_settings and theirs:
        result["against"] = _result(other_settings, theirs) | _comparison(ours, theirs)
    result = strict_json.only_finite(result)
    _write(job, result, _shown_answers(ours, theirs), store, trial.workdir)
    scores = ours.scored.values()
    if trial.searcher.metric not in (None, "none", *scores):  # Only lm-eval knows its names.
        raise UserError(f"searcher.metric: expected one of {', '.join(scores)}.")
    trial.report("validation", stages.rows_done, scores)
    store.deliver(only=[*SUMMARIES, *store.finished_files()])
    trial.report_progress(1.0)
    if "searcher" in trial.config:  # `detllm evaluate` has none, and prints the scores itself.
        print_scores(result)
        log.info("Finished. The scores are in %s/%s", store.where, SCORES_FILE)


def score_names(job: Job, metrics: MetricSet, of_pairs: bool) -> list[str]:
    """Return the names of the scores that an `evaluate` job reports, apart from lm-eval's.

    `of_pairs` says that the model is a reward model, which is scored on pairs of replies.
    """
    names = []
    if of_pairs:
        names += ["accuracy", "margin"]
    else:
        if job.scores_perplexity:
            names += ["perplexity", "loss", "bits_per_byte", "tokens"]
        names += metrics.names
    if job.evaluation.judge:
        names.append("judge")
    if job.generates and not of_pairs:
        names.append("cut")
    if job.generates or of_pairs:
        names += ["rows", "errors"]
    return names


def check_searcher_metric(job: Job, metric: str | None, metrics: MetricSet, of_pairs: bool) -> None:
    """Refuse the searcher's `metric` unless it is among `score_names`, or may be lm-eval's."""
    names = score_names(job, metrics, of_pairs)
    if metric in (None, "none", *names):
        return
    if job.evaluation.lm_eval:
        if "/" in str(metric):
            return
        names.append("TASK/METRIC")
    raise UserError(f"searcher.metric: expected one of {', '.join(names)}.")


def _with_saved_prompt(plan: Plan, trial: Trial, settings: ModelConfig) -> InferenceModel:
    """Return the model, with a job that is completed by the prompt which it saved in training."""
    job = plan.job.model_copy(update={"model": settings})
    model = InferenceModel.of_job(dataclasses.replace(plan, job=job), trial)
    # A prompt template in the job turns perplexity off by default. A saved one must not.
    as_written = {"perplexity": plan.job.scores_perplexity}
    model.job.evaluation = plan.job.evaluation.model_copy(update=as_written)
    return model


def _find_other_model(job: Job, model: InferenceModel) -> ModelConfig | None:
    """Return the settings of the model that `evaluation.against` names, if it names one."""
    if not job.evaluation.against:
        return None
    spec = None if model.is_served else model.spec
    key = "hyperparameters.evaluation.against"
    return other_model(job.base_model, spec, job.evaluation.against, key)


def _open_other_model(plan: Plan, first: InferenceModel, settings: ModelConfig) -> InferenceModel:
    """It gets the `first` model's prompts, unless it is not the base and has saved its own."""
    other = InferenceModel(first.plan, first.trial, settings)
    may_have_own_prompt = plan.job.evaluation.against != "base" and not first.is_served
    if may_have_own_prompt and SavedPrompt.of(other.spec.tokenizer) != SavedPrompt():
        return _with_saved_prompt(plan, first.trial, settings)
    return other


def _result(model: ModelConfig, scoring: Scoring) -> dict[str, Any]:
    """Return one model's entries in `scores.json`."""
    scored = scoring.scored
    result: dict[str, Any] = {"model": model.name, **scored.values()}
    result["intervals"] = {name: score.interval() for name, score in scored.scores.items()}
    if scored.tables:
        result["tables"] = scored.tables
    if scoring.trained_rows:
        result["trained_rows"] = scoring.trained_rows
    return result


def _comparison(ours: Scoring, theirs: Scoring) -> dict[str, Any]:
    """Return our scores less theirs, and the numbers of the rows that got better and worse."""
    differences = {}
    for name, our_score in ours.scored.scores.items():
        their_score = theirs.scored.scores.get(name)
        gap = difference(our_score, their_score) if their_score else None
        if gap:
            differences[name] = {"difference": gap.value} | gap.interval()
    comparison: dict[str, Any] = {"differences": differences}
    if ours.answers and theirs.answers and ours.answers[0]["score"] is not None:
        pairs = list(zip(ours.answers, theirs.answers, strict=False))
        comparison["better"] = [our["row"] for our, their in pairs if our["score"] > their["score"]]
        comparison["worse"] = [our["row"] for our, their in pairs if our["score"] < their["score"]]
    return comparison


def _shown_answers(ours: Scoring, theirs: Scoring | None) -> list[dict[str, Any]]:
    """Return the answers for `scores.html`, in input order. Of too many, the worst are shown."""
    worst_first = sorted(ours.answers, key=lambda row: row["score"] or 0)
    shown_rows = []
    for row in sorted(worst_first[:_SHOWN_ROWS], key=lambda row: row["row"]):
        index = row["row"] - 1
        shown = {"row": row["row"], "score": row["score"]}
        texts = {
            "prompt": _without_system_turns(ours.prompts[index]),
            "completion": row["error"] or row["completion"],
            "reference": row["reference"],
        }
        if theirs and theirs.answers:
            their_row = theirs.answers[index]
            shown["against_score"] = their_row["score"]
            texts["against"] = their_row["error"] or their_row["completion"]
        for name, text in texts.items():
            shown[name] = shortened(str(text or ""), _SHOWN_CHARACTERS)
        shown_rows.append(shown)
    return shown_rows


def _without_system_turns(prompt: object) -> object:
    if not isinstance(prompt, Chat):
        return prompt
    return "\n".join(turn["content"] for turn in prompt.messages if turn["role"] != "system")


def _write(
    job: Job, result: dict[str, Any], shown: list[dict[str, Any]], store: ScoresStore, workdir: Path
) -> None:
    """Write the scores into `store`, and copies for the run's report into `workdir`."""
    settings = job.model_dump(exclude_defaults=True, exclude=_NOT_COMPARED)
    # All three files are filled before any of them replaces an earlier evaluation's.
    with (
        store.writing(SCORES_FILE) as scores_file,
        store.writing(SCORES_PAGE) as page,
        store.writing(SCORED_JOB_FILE) as job_file,
    ):
        files.write_json(scores_file, result)
        write_scores_report(page, result, shown)
        files.write_json(job_file, settings)
    files.write_json(workdir / SCORES_FILE, result)
    files.write_json(workdir / SHOWN_ANSWERS_FILE, shown)
