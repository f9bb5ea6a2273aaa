"""Builds a job's `TrainingArguments` values, and makes the checks that depend on its data.

Several functions take `reported`, the result of `Job.validation_metrics`. It maps the name of each
metric that validation will report to True if smaller is better. It is empty if the job has no
validation data.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from determined_llm.config.job import Job
from determined_llm.config.model import unapplied_lora_settings
from determined_llm.config.search import Searcher
from determined_llm.config.training import ON_PLATEAU, follows_a_metric
from determined_llm.utils.errors import UserError, near_match

FIXED_DEFAULTS = {
    "logging_steps": 1,
    "logging_nan_inf_filter": False,  # It would report a diverged loss as a healthy one.
    # This stops DDP from rebuilding its gradient buckets after the first step, which would make a
    # resumed run round differently from an uninterrupted one.
    "ddp_find_unused_parameters": True,
}
"""Our defaults that differ from those of transformers, and do not depend on the job."""

_PATH = "hyperparameters.training"
_MAX_STEPS_BETWEEN_SAVES = 500
# The metrics for which larger is known to be better. The direction of a custom metric is unknown.
_LARGER_IS_BETTER = (
    "margins", "margin", "accuracies", "accuracy", "reward", "exact_match", "numeric_match",
    "math", "token_f1", "macro_f1", "json_valid", "rouge1", "rouge2", "rougeL",
)  # fmt: skip
_EVAL_STEPS_BY_EPOCH = (
    f"{_PATH}.eval_steps: it has no effect, as keeping the best model with `save_strategy: epoch` "
    "validates once in an epoch. Remove it."
)
_NEED_VALIDATION = (
    "eval_strategy", "eval_steps", "eval_on_start", "load_best_model_at_end",
    "metric_for_best_model",
)  # fmt: skip
_DERIVED_IF_NULL = ("metric_for_best_model", "greater_is_better", "lr_scheduler_kwargs")


def trainer_arguments(
    job: Job,
    steps: int,
    reported: Mapping[str, bool],
    *,
    on_cluster: bool,
    hardware_defaults: Mapping[str, object],
    refuse_unapplied: Callable[[Iterable[str]], None],
) -> dict[str, object]:
    """Return the keyword arguments for `TrainingArguments`: our defaults, then `job.training`.

    `steps` is the total number of optimizer steps. By default the job evaluates and saves every
    `min(ceil(steps / 4), 500)` steps. `hardware_defaults` holds defaults such as `bf16` or
    `use_cpu`.

    Settings that cannot work raise UserError. For settings that merely have no effect, the error
    messages are passed to `refuse_unapplied`, which may raise or only warn.
    """
    given = _given_arguments(job)
    if not reported:
        _refuse_settings_that_need_validation(job)
    if on_cluster and given.get("save_total_limit"):
        raise UserError(
            f"{_PATH}.save_total_limit: a cluster keeps checkpoints by its own rule. "
            "Set `checkpoint_storage.save_trial_latest` instead."
        )
    refuse_unapplied(without_effect(job, validates=bool(reported)))

    evaluates = bool(reported) and given.get("eval_strategy") != "no"
    values: dict[str, Any] = {
        "eval_strategy": "steps" if evaluates else "no",
        "eval_on_start": evaluates,
        "save_total_limit": None if on_cluster else 2,
        **FIXED_DEFAULTS,
        **job.spec.training,
        **hardware_defaults,
    }
    # To keep the best model while saving every epoch, evaluate every epoch too: checkpoints and
    # evaluations must fall on the same steps.
    keeps_best = given.get("load_best_model_at_end")
    if keeps_best and evaluates and given.get("save_strategy") == "epoch":
        values["eval_strategy"] = "epoch"
        if given.get("eval_steps") and "eval_strategy" not in given:
            refuse_unapplied([_EVAL_STEPS_BY_EPOCH])
    if given.get("eval_strategy") == "epoch" and "save_steps" not in given:
        values["save_strategy"] = "epoch"
    values |= given

    interval = min(math.ceil(steps / 4), _MAX_STEPS_BETWEEN_SAVES)
    if values["eval_strategy"] == "steps":
        values["eval_steps"] = given.get("eval_steps") or given.get("save_steps") or interval
    if values.get("save_strategy", "steps") == "steps":
        values.setdefault("save_steps", values.get("eval_steps") or interval)
    if follows_a_metric(given):
        values |= _arguments_for_best_metric(job, given, reported)
    return values


def _given_arguments(job: Job) -> dict[str, Any]:
    """Return the job's `training`, with the arguments that `early_stopping` implies."""
    given = {
        name: value
        for name, value in job.training.items()
        if value is not None or name not in _DERIVED_IF_NULL
    }
    if not job.early_stopping:
        return given
    return {"load_best_model_at_end": True, "metric_for_best_model": _first_metric(job)} | given


def _first_metric(job: Job) -> str:
    """Return the task's default `metric_for_best_model`, such as `eval_loss`."""
    return f"eval_{next(iter(job.metrics))}"


def _refuse_settings_that_need_validation(job: Job) -> None:
    keys = [
        f"training.{name}"
        for name in _NEED_VALIDATION
        if job.training.get(name) not in (None, False, "no")
    ]
    if job.early_stopping:
        keys.append("early_stopping")
    if job.evaluation.metrics:
        keys.append("evaluation.metrics")
    if keys:
        raise UserError(
            f"hyperparameters.{keys[0]}: the job has no validation data. Add some, or remove it."
        )


def _arguments_for_best_metric(
    job: Job, given: Mapping[str, Any], reported: Mapping[str, bool]
) -> dict[str, object]:
    """Return `metric_for_best_model`, `greater_is_better` and, if needed, the scheduler's mode."""
    key = f"{_PATH}.metric_for_best_model"
    metric = given.get("metric_for_best_model", _first_metric(job))
    full_name = f"eval_{metric.removeprefix('eval_')}"
    usable = [name for name in reported if "perplexity" not in name]
    if full_name not in usable:
        raise UserError(f"{key}: expected one of {', '.join(usable)}.")
    _refuse_policy_loss(job, key, full_name)
    greater_is_better = given.get("greater_is_better", not reported[full_name])
    arguments = {"metric_for_best_model": metric, "greater_is_better": greater_is_better}
    if given.get("lr_scheduler_type") in ON_PLATEAU and greater_is_better:
        arguments["lr_scheduler_kwargs"] = {"mode": "max"} | _scheduler_options(given)
    return arguments


def _scheduler_options(given: Mapping[str, Any]) -> dict[str, object]:
    """Return `lr_scheduler_kwargs` as a mapping. The Trainer also takes them as JSON text."""
    options = given.get("lr_scheduler_kwargs", {})
    try:
        return dict(json.loads(options) if isinstance(options, str) else options)
    except (ValueError, TypeError):
        raise UserError(
            f"{_PATH}.lr_scheduler_kwargs: expected a mapping, got {options!r}. Write one, such "
            "as `{patience: 2}`."
        ) from None


def check_training_metric(job: Job, searcher: Searcher, reported: Mapping[str, bool]) -> None:
    """Raise UserError if the searcher's metric is never reported, or has the wrong direction.

    `searcher` is Determined's section that names the metric by which trials are ranked. If there is
    no validation data, a single trial is not checked, since it has nothing to rank, and a search
    must use a training metric. A search also may not rank by GRPO's loss.
    """
    metric = searcher.metric
    if metric is None or not (reported or searcher.is_search):
        return
    reported = reported or job.metrics
    if metric not in reported:
        hint = near_match(metric, reported) or f" Use one of {', '.join(reported)}."
        raise UserError(f"searcher.metric: this job never reports {metric!r}.{hint}")
    if searcher.is_search:
        _refuse_policy_loss(job, "searcher.metric", metric)
    larger_is_better_suffixes = (*_LARGER_IS_BETTER, *(f"rewards/{name}" for name in job.rewards))
    smaller_is_better = reported[metric]
    if (
        searcher.smaller_is_better
        and not smaller_is_better
        and metric.endswith(larger_is_better_suffixes)
    ):
        raise UserError(
            f"searcher.smaller_is_better: a larger {metric} is better. Set it to false."
        )
    if smaller_is_better and not searcher.smaller_is_better:
        raise UserError(f"searcher.smaller_is_better: a smaller {metric} is better. Remove it.")


def _refuse_policy_loss(job: Job, key: str, metric: str) -> None:
    """Raise UserError if `metric` is GRPO's loss.

    That loss cannot rank models, because each model computes it on its own samples.
    """
    if "reward" in job.spec.metrics and metric.endswith("loss"):
        raise UserError(f"{key}: GRPO's loss says nothing of a model. Use eval_reward.")


def without_effect(job: Job, validates: bool) -> Iterator[str]:
    """Yield an error message for each key that the Trainer or peft would silently ignore.

    `validates` says whether the job has validation data.
    """
    given = {key: value for key, value in job.training.items() if value is not None}
    evaluates = validates and given.get("eval_strategy") != "no"
    reasons = {}
    if given.get("eval_delay") and not evaluates:
        reasons["eval_delay"] = "without validations during training"
    if "per_device_eval_batch_size" in given and not validates:
        reasons["per_device_eval_batch_size"] = "without validation data"
    if "greater_is_better" in given and not (follows_a_metric(given) or job.early_stopping):
        reasons["greater_is_better"] = "without `metric_for_best_model`"
    if "data_seed" in given and given.get("train_sampling_strategy") == "sequential":
        reasons["data_seed"] = "on data that is not shuffled"
    if "run_name" in given and given.get("report_to", "none") in ("none", [], ["none"]):
        reasons["run_name"] = "without `report_to`"
    for key, reason in reasons.items():
        yield f"{_PATH}.{key}: it has no effect {reason}. Remove it."
    if job.lora:
        revision = job.model.revision if job.model else None
        is_padded = job.padding not in (None, "none")
        yield from unapplied_lora_settings(job.lora, revision, is_padded)


def unused_settings(job: Job) -> Iterator[str]:
    """Yield a warning for each setting that the job's loss does not read.

    These are not errors, since a hyperparameter search may keep them while it varies the loss.
    """
    yield from job.method_settings.unused_settings()
    if job.disables_dropout and (job.lora or {}).get("lora_dropout"):
        yield (
            "hyperparameters.lora.lora_dropout has no effect without "
            f"`{job.task}.disable_dropout: false`."
        )
