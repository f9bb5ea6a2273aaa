"""Turns hyperparameters into a `Job`, or into one error that lists every problem."""

import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pydantic

from determined_llm.config import training_options
from determined_llm.config.job import TRAINING_TASKS, ColumnRole, Data, Job, Source
from determined_llm.config.upstream_fields import check_fields
from determined_llm.errors import near_match, raise_problems

_TRAINING_KEYS = {"model", "lora", "training", "global_batch_size", "micro_batch_tokens", "samples"}
_TRIAL_CLASS_KEYS = {
    "min_checkpoint_period": "save_steps",
    "min_validation_period": "eval_steps",
    "perform_initial_validation": "eval_on_start",
}
_KEYS_BY_TASK = {
    **dict.fromkeys(TRAINING_TASKS, _TRAINING_KEYS),
    "prepare": {"model", "prepare_for", "output"},
    "tokenizer": {"tokenizer", "output"},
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
    problems += _keys_for_task(values)
    try:
        job = Job.model_validate(values)
    except pydantic.ValidationError as error:
        problems = [*map(_explain, error.errors()), *problems]
    else:
        problems += [*_data_conflicts(job), *_model_conflicts(job)]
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


def _keys_for_task(values: Mapping[str, Any]) -> Iterator[str]:
    task = values.get("task")
    if not isinstance(task, str) or task not in _KEYS_BY_TASK:
        return
    for key in values:
        if key in Job.model_fields and key not in {"task", "data", *_KEYS_BY_TASK[task]}:
            yield f"hyperparameters.{key}: task {task} does not use it. Remove it."
    required = "tokenizer" if task == "tokenizer" else "model"
    if values.get(required) is None:
        yield f"hyperparameters.{required}: task {task} needs it. Add it."


def _model_conflicts(job: Job) -> Iterator[str]:
    if job.model is None:
        return
    for key in job.model.config if job.lora is not None else ():
        if "drop" not in key:  # Dropout acts only while training.
            yield (
                f"hyperparameters.model.config.{key}: an adapter is loaded on the base's own "
                "config, so this would be lost. Remove it, or train without `lora`."
            )
    if job.model.dtype == "float16" and job.lora is None and job.task in TRAINING_TASKS:
        yield (
            "hyperparameters.model.dtype: float16 weights cannot be trained. Remove it; "
            "`training.fp16` computes in half precision."
        )


def _data_conflicts(job: Job) -> Iterator[str]:
    data, path = job.data, "hyperparameters.data"
    weights = [source.weight for source in data.train.values()]
    if None in weights and any(weight is not None for weight in weights):
        yield f"{path}.train: only some sources have a `weight`. Give one to all, or to none."
    if all(weight == 0 for weight in weights):
        yield f"{path}.train: every weight is 0. Give some source a positive weight."
    if any(source.weight is not None for source in (data.validation or {}).values()):
        yield f"{path}.validation: validation sets are scored whole. Remove `weight`."
    if data.validation and data.holdout:
        yield f"{path}.holdout: there is a `validation` source already. Remove one of the two."
    if job.task == "tokenizer":
        for key in sorted(data.model_fields_set - {"train", "columns"}):
            yield f"{path}.{key}: task tokenizer does not use it. Remove it."
        if any(weights):
            yield f"{path}.train: task tokenizer reads sources whole. Use `fraction`, not `weight`."
    if "pretrain" in (job.task, job.prepare_for):
        for key in sorted(data.model_fields_set & {"overlong", "chat_template"}):
            yield f"{path}.{key}: pretraining cuts plain text into blocks. Remove it."


def _explain(error: Any) -> str:
    location = [str(part) for part in error["loc"] if part not in ("", "[key]")]
    path = ".".join(["hyperparameters", *location])
    if error["type"] == "extra_forbidden":
        keys = _keys_at(error["loc"][:-1])
        hint = near_match(location[-1], keys) or f" The keys here are {', '.join(keys)}."
        if len(location) == 1 and location[0] in training_options.SUPPORTED:
            hint = " Move it under `training`."
        return f"{path}: unknown key.{hint}"
    if error["type"] == "missing":
        return f"{path}: required. Add it."
    if error["loc"][-1] == "[key]" and "columns" in location:
        roles = typing.get_args(ColumnRole)
        return f"{path}: unknown role. Write `role: your column`, with one of {', '.join(roles)}."
    message = error["msg"].replace("Input should be", "expected").removeprefix("Value error, ")
    if error["type"] == "model_type":
        message = "expected a mapping"
    hint = ""
    if error["type"] == "literal_error":
        hint = near_match(str(error["input"]), error["ctx"]["expected"].split("'")[1::2])
    return f"{path}: {message}, got {error['input']!r}.{hint}"


def _keys_at(location: tuple[Any, ...]) -> list[str]:
    if not location:
        return list(Job.model_fields)
    if location[0] == "data" and len(location) > 1:
        return list(Source.model_fields)
    annotation: Any = Job.model_fields[location[0]].annotation
    section = next(iter(typing.get_args(annotation)), annotation)
    return list(section.model_fields)
