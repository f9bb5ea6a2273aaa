"""Turns hyperparameters into a `Job`, or into one error that lists every problem."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pydantic

from determined_llm.config import training_options
from determined_llm.config.conflicts import conflicts
from determined_llm.config.explaining import explain
from determined_llm.config.job import Data, Job
from determined_llm.config.upstream_fields import check_fields
from determined_llm.utils.errors import near_match, raise_problems
from determined_llm.utils.extras import require

_TRAINING_KEYS = {
    "lora", "training", "global_batch_size", "micro_batch_tokens", "padding", "fp8", "deepspeed",
    "save_minutes", "samples", "evaluation", "generation",
}  # fmt: skip
_DPO_KEYS = (
    "beta", "loss_type", "loss_weights", "label_smoothing", "f_divergence_type",
    "f_alpha_divergence_coef", "ld_alpha", "use_weighting", "discopop_tau", "disable_dropout",
)  # fmt: skip
_TRIAL_CLASS_KEYS = {
    "min_checkpoint_period": "save_steps",
    "min_validation_period": "eval_steps",
    "perform_initial_validation": "eval_on_start",
}
# Each task's required and optional keys.
_KEYS_BY_TASK = {
    "sft": (("model", "data"), _TRAINING_KEYS),
    "pretrain": (("model", "data"), _TRAINING_KEYS - {"evaluation", "generation"}),
    "dpo": (("model", "data"), _TRAINING_KEYS - {"padding"} | {"dpo"}),
    "prepare": (("model", "data"), {"prepare_for", "output"}),
    "tokenizer": (("tokenizer", "data"), {"output"}),
    "infer": (("model", "input"), {"generation", "engine", "output"}),
    "evaluate": (("model",), {"input", "evaluation", "generation", "engine", "output"}),
    "export": (("model",), {"export", "output"}),
}


def validate_job(
    hparams: Mapping[str, Any],
    experiment: Mapping[str, Any],
    slots: int,
    found_earlier: Iterable[str] = (),
) -> Job:
    values = dict(hparams)
    problems = [*found_earlier, *_misplaced_keys(experiment)]
    if isinstance(values.get("training"), dict):
        values["training"], found = training_options.check(values["training"])
        problems += found
        problems += training_options.batch_conflicts(
            values["training"], values.get("global_batch_size"), slots
        )
    if isinstance(values.get("lora"), dict):
        values["lora"], found = _check_lora(values["lora"])
        problems += found
    if isinstance(values.get("dpo"), dict):
        values["dpo"], found = _check_dpo(values["dpo"])
        problems += found
    problems += _keys_for_task(values)
    if (
        values.get("output")
        and (experiment.get("searcher") or {}).get("name", "single") != "single"
    ):
        problems.append("hyperparameters.output: all trials would write there. Remove it.")
    try:
        job = Job.model_validate(values)
    except pydantic.ValidationError as error:
        problems = [*explain(error, Job, ["hyperparameters"]), *problems]
    else:
        problems += conflicts(job, slots)
    raise_problems(problems)
    return job


def _misplaced_keys(experiment: Mapping[str, Any]) -> Iterator[str]:
    if (experiment.get("searcher") or {}).get("max_length"):
        yield "searcher.max_length: Determined does not apply it. Set `training.max_steps`."
    for key, argument in _TRIAL_CLASS_KEYS.items():
        value = experiment.get(key)
        if any(value.values()) if isinstance(value, dict) else value:
            yield f"{key}: only Determined's Trial classes read it. Set `training.{argument}`."
    # Determined's own `data` section is free-form, so a forgotten prefix would pass unseen.
    for key in experiment.get("data") or {}:
        if key in Data.model_fields:
            yield (
                f"data.{key}: this is Determined's own `data` section, which the job does not "
                f"read. Write hyperparameters.data.{key}."
            )


def _check_lora(values: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    from peft import LoraConfig

    checked, problems = check_fields(values, LoraConfig, "hyperparameters.lora")
    if checked.get("r", 1) < 1:
        problems.append(f"hyperparameters.lora.r: expected at least 1, got {checked['r']}.")
    if not 0 <= checked.get("lora_dropout", 0) < 1:
        problems.append("hyperparameters.lora.lora_dropout: expected a share from 0 to below 1.")
    for name in ("inference_mode", "peft_type", "task_type", "base_model_name_or_path"):
        if checked.get(name) and checked[name] not in ("CAUSAL_LM", "LORA"):
            problems.append(f"hyperparameters.lora.{name}: the job sets this. Remove it.")
    return checked, problems


def _check_dpo(values: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    require("trl", "hyperparameters.dpo")
    from trl import DPOConfig

    if isinstance(values.get("loss_type"), str):
        values = values | {"loss_type": [values["loss_type"]]}
    known = {key: value for key, value in values.items() if key in _DPO_KEYS}
    checked, problems = check_fields(known, DPOConfig, "hyperparameters.dpo")
    for key in values.keys() - known.keys():
        hint = near_match(str(key), _DPO_KEYS) or f" The keys here are {', '.join(_DPO_KEYS)}."
        problems.append(f"hyperparameters.dpo.{key}: unknown key.{hint}")
    if checked.get("beta", 1) <= 0:
        problems.append(f"hyperparameters.dpo.beta: expected more than 0, got {checked['beta']}.")
    return checked, problems


def _keys_for_task(values: Mapping[str, object]) -> Iterator[str]:
    task = values.get("task")
    if not isinstance(task, str) or task not in _KEYS_BY_TASK:
        return
    required, optional = _KEYS_BY_TASK[task]
    for key, value in values.items():
        if key in Job.model_fields.keys() - {"task", *required, *optional} and value is not None:
            yield f"hyperparameters.{key}: task {task} does not use it. Remove it."
    for key in required:
        if values.get(key) is None:
            yield f"hyperparameters.{key}: task {task} needs it. Add it."
