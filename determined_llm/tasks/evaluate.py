"""The task `evaluate`: scores a model, and optionally compares it with a second model.

The second model is named by `evaluation.against`, and is scored on the same input rows. In this
module, `ours` is the scoring of the job's model, and `theirs` is the scoring of the second model.
"""

import dataclasses
from pathlib import Path
from typing import Any

from determined_llm.config.job import Job
from determined_llm.config.model import ModelConfig
from determined_llm.data.pictures.thumbnails import Thumbnails
from determined_llm.data.reading.formats import format_of
from determined_llm.data.reading.prompts import SavedPrompt
from determined_llm.data.reading.sources import is_on_hub, open_source
from determined_llm.evaluation import call_matching
from determined_llm.evaluation.intervals import difference
from determined_llm.evaluation.metrics import MetricSet
from determined_llm.evaluation.scoring import Scoring
from determined_llm.evaluation.stages import StageRunner
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.settings import with_template_settings_of
from determined_llm.models.bases import other_model
from determined_llm.plan import Plan
from determined_llm.records.report import write_scores_report
from determined_llm.records.run_folder import (
    AGAINST_PREFIX,
    SCORED_JOB_FILE,
    SCORES_FILE,
    SCORES_PAGE,
    SHOWN_ANSWERS_FILE,
)
from determined_llm.records.scores import print_scores
from determined_llm.rendering.messages import as_written
from determined_llm.rendering.records import Chat
from determined_llm.runtime.scores_store import SUMMARIES, ScoresStore
from determined_llm.runtime.trial import Trial
from determined_llm.storage import files
from determined_llm.utils import strict_json
from determined_llm.utils.console import log, shortened
from determined_llm.utils.errors import UserError

_SHOWN_ROWS = 2000
_SHOWN_CHARACTERS = 1000
_SAMPLE_MARGIN = 20  # Room for a sample's number, and for the mark of a shortened text.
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
    check_searcher_metric(
        job, trial.searcher.metric, metrics, is_reward_model=model.is_reward_model
    )
    check_worst(job, model.is_reward_model)
    other_settings = _find_other_model(job, model)  # A wrong name is refused before any work.

    stages = StageRunner(model, store)
    ours = Scoring(stages)
    ours.run(metrics)
    theirs = None
    if other_settings:
        model.release()
        other = _open_other_model(plan, model, other_settings)
        stages = StageRunner(other, store, prefix=AGAINST_PREFIX, rows_before=stages.rows_done)
        theirs = Scoring(stages)
        theirs.run(metrics)
    if not trial.ranks.is_chief:
        return

    result = _result(job.base_model, ours)
    if other_settings and theirs:
        result["against"] = _result(other_settings, theirs) | _comparison(ours, theirs)
    result = strict_json.only_finite(result)
    store.remove_outdated(still_valid=ours.kept_files + (theirs.kept_files if theirs else []))
    _write(job, result, _shown_answers(ours, theirs), store, trial.workdir)
    scores = ours.scored.as_dict()
    # Check the searcher's metric again, now against the actual scores. The check at the top cannot
    # cover lm-eval's scores, because their names are known only after lm-eval has run.
    if trial.searcher.metric not in (None, "none", *scores):
        raise UserError(f"searcher.metric: expected one of {', '.join(scores)}.")
    their_scores = theirs.scored.as_dict() if theirs else {}
    against = {f"{AGAINST_PREFIX}{name}": value for name, value in their_scores.items()}
    trial.report("validation", stages.rows_done, scores | against)
    # Record where the summaries and finished row files are, for pipelines and `detllm fetch`.
    store.deliver(only=[*SUMMARIES, *store.finished_files(), *store.own_loss_files()])
    trial.report_progress(1.0)
    # The command `detllm evaluate` runs without a `searcher` section, and prints the scores itself.
    runs_as_experiment = "searcher" in trial.config
    if runs_as_experiment:
        print_scores(result)
        log.info("Finished. The scores are in %s/%s", store.where, SCORES_FILE)


def score_names(job: Job, metrics: MetricSet, is_reward_model: bool) -> list[str]:
    """Return the names of the scores and counts that an `evaluate` job will report.

    The names follow from the job's settings, so they are known before it runs. The scores of
    lm-eval (lm-evaluation-harness) are not included, since their names are known only afterwards.

    `metrics` holds the job's `evaluation.metrics`. `is_reward_model` is true for a reward model,
    which is scored on (chosen, rejected) pairs of replies and not with `metrics`.
    """
    names = []
    if is_reward_model:
        names += ["accuracy", "margin"]
    else:
        if job.scores_perplexity:
            names += ["perplexity", "loss", "bits_per_byte", "tokens"]
        names += metrics.names + metrics.sampled_names(job.generation.n)
    if job.has_environment:
        names.append("reward")
    if job.evaluation.judge:
        names.append("judge")
    if job.generates and not is_reward_model:
        names.append("cut")  # The number of replies that were truncated at the token limit.
    if job.generates or is_reward_model:
        names += ["rows", "errors"]
    return names


def check_searcher_metric(
    job: Job, metric: str | None, metrics: MetricSet, is_reward_model: bool
) -> None:
    """Raise UserError if the job will not report `metric`, which the searcher ranks trials by.

    None and "none" mean that there is no such metric, and are accepted. If the job runs lm-eval,
    any name that contains "/" is accepted too. The other arguments are as for `score_names`.
    """
    names = score_names(job, metrics, is_reward_model)
    if metric in (None, "none", *names):
        return
    if job.evaluation.lm_eval:
        if "/" in str(metric):
            return
        names.append("TASK/METRIC")
    raise UserError(f"searcher.metric: expected one of {', '.join(names)}.")


def check_worst(job: Job, is_reward_model: bool) -> None:
    """Raise UserError if the job sets `evaluation.worst`, and will have no rows' losses to rank."""
    if not (job.evaluation.worst and job.input):
        return
    key = "hyperparameters.evaluation.worst"
    if is_reward_model:
        raise UserError(f"{key}: a reward model has no loss on tokens. Remove it.")
    if is_on_hub(job.input.path):
        return
    for path in open_source(job.input, "hyperparameters.input", "test").paths:
        if format_of(path) == "text":
            raise UserError(f"{key}: {path} is one document, and has no rows. Remove it.")


def _with_saved_prompt(plan: Plan, trial: Trial, settings: ModelConfig) -> InferenceModel:
    """Return the model that `settings` names, prompted in the way that it was trained.

    A model trained with this package saves its system prompt, prompt template and column names.
    They fill in whatever the job leaves unset, in the returned model's copy of the job.
    """
    job = plan.job.model_copy(update={"model": settings})
    model = InferenceModel.of_job(dataclasses.replace(plan, job=job), trial)
    # Decide whether to score perplexity from the job as the user wrote it. A prompt template in the
    # job can turn perplexity off by default, but a template that was filled in from the model must
    # not have that effect.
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
    """Return the model to compare with the `first` model, and decide how it is prompted.

    By default it gets the same prompts as `first`. It uses its own saved prompt instead if it has
    one, `evaluation.against` is not "base", and the models are not behind a server.
    """
    other = InferenceModel(first.plan, first.trial, settings)
    if first.is_served:
        return other
    has_own_prompt = SavedPrompt.of(other.spec.tokenizer) != SavedPrompt()
    if plan.job.evaluation.against != "base" and has_own_prompt:
        return _with_saved_prompt(plan, first.trial, settings)
    job = with_template_settings_of(first.spec, first.job, other.spec)
    return InferenceModel(dataclasses.replace(first.plan, job=job), first.trial, settings)


def _result(model: ModelConfig, scoring: Scoring) -> dict[str, Any]:
    """Return one model's entries in `scores.json`."""
    scored = scoring.scored
    result: dict[str, Any] = {"model": model.name, **scored.as_dict()}
    result["intervals"] = {name: score.interval() for name, score in scored.scores.items()}
    if scored.tables:
        result["tables"] = scored.tables
    if scoring.trained_rows:
        result["trained_rows"] = scoring.trained_rows
    return result


def _comparison(ours: Scoring, theirs: Scoring) -> dict[str, Any]:
    """Return the entries of `scores.json` that compare the two models.

    `differences` holds our value minus theirs for each score that can be compared, with a
    confidence interval. If answers were scored one by one, `better` and `worse` list the row
    numbers (from 1) on which our model scored higher and lower.
    """
    differences = {}
    for name, our_score in ours.scored.scores.items():
        their_score = theirs.scored.scores.get(name)
        delta = difference(our_score, their_score) if their_score else None
        if delta:
            differences[name] = {"difference": delta.value} | delta.interval()
    comparison: dict[str, Any] = {"differences": differences}
    if ours.answers and theirs.answers and ours.answers[0]["score"] is not None:
        pairs = list(zip(ours.answers, theirs.answers, strict=False))
        comparison["better"] = [our["row"] for our, their in pairs if our["score"] > their["score"]]
        comparison["worse"] = [our["row"] for our, their in pairs if our["score"] < their["score"]]
    return comparison


def _shown_answers(ours: Scoring, theirs: Scoring | None) -> list[dict[str, Any]]:
    """Return the answers for `scores.html`, in input order and with long texts shortened.

    If there are more than `_SHOWN_ROWS` answers, only that many of the lowest-scoring are kept.
    """
    worst_first = sorted(ours.answers, key=lambda row: row["score"] or 0)
    thumbnails = Thumbnails()  # Its room goes to the worst rows.
    shown_rows = []
    for row in worst_first[:_SHOWN_ROWS]:
        index = row["row"] - 1
        shown = {"row": row["row"], "score": row["score"]}
        texts = {
            "prompt": _without_system_turns(ours.prompts[index]),
            "completion": _shown_completion(row),
            "reference": _shown_reference(row),
        }
        if theirs and theirs.answers:
            their_row = theirs.answers[index]
            shown["against_score"] = their_row["score"]
            texts["against"] = _shown_completion(their_row)
        for name, text in texts.items():
            shown[name] = shortened(str(text or ""), _SHOWN_CHARACTERS)
        prompt = ours.prompts[index]
        if isinstance(prompt, Chat):
            shown |= thumbnails.field(prompt.pictures)
        shown_rows.append(shown)
    return sorted(shown_rows, key=lambda row: row["row"])


def _shown_completion(row: dict[str, Any]) -> str:
    """Return a row's error, its answer with any tool calls, or the start of each of its samples."""
    if row["error"]:
        return str(row["error"])
    if "samples" not in row:
        return _with_calls(row["completion"], row.get("tool_calls"))
    room = max(_SHOWN_CHARACTERS // len(row["samples"]) - _SAMPLE_MARGIN, _SAMPLE_MARGIN)
    lines = []
    for number, sample in enumerate(row["samples"], 1):
        text = _with_calls(sample["answer"], sample.get("tool_calls"))
        lines.append(f"{number}. {shortened(text, room)}")
    return "\n".join(lines)


def _shown_reference(row: dict[str, Any]) -> str:
    calls = row.get("reference_calls")
    return "(no call)" if calls == [] else _with_calls(row["reference"], calls)


def _with_calls(text: str | None, calls: call_matching.Calls) -> str:
    return "\n".join(filter(None, [text, call_matching.as_text(calls)]))


def _without_system_turns(prompt: object) -> object:
    if not isinstance(prompt, Chat):
        return prompt
    turns = [as_written(turn) for turn in prompt.messages if turn["role"] != "system"]
    return "\n".join(turn["content"] for turn in turns)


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
