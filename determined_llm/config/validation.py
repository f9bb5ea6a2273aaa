"""Turns hyperparameters into a `Job`, or into one error that lists every problem."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pydantic

from determined_llm.config import training_options
from determined_llm.config.conflicts import conflicts
from determined_llm.config.data_settings import Data
from determined_llm.config.deepspeed_config import DeepSpeed, without_deepspeed
from determined_llm.config.explaining import explain
from determined_llm.config.job import Job
from determined_llm.config.parallel import parallel_problems
from determined_llm.config.tasks import TASKS
from determined_llm.config.upstream_fields import check_fields
from determined_llm.utils.errors import UserError, raise_problems

_OF_WEIGHTS = ("dtype", "quantization", "attention", "own_class", "modules")
_TRIAL_CLASS_KEYS = {
    "min_checkpoint_period": "save_steps",
    "min_validation_period": "eval_steps",
    "perform_initial_validation": "eval_on_start",
}


def validate_job(
    hparams: Mapping[str, Any],
    experiment: Mapping[str, Any],
    slots: int,
    found_earlier: Iterable[str] = (),
) -> Job:
    job, problems = examine_job(hparams, experiment, slots)
    raise_problems([*found_earlier, *problems])
    assert job is not None
    return job


def examine_job(
    hparams: Mapping[str, Any], experiment: Mapping[str, Any], slots: int
) -> tuple[Job | None, list[str]]:
    """The job without its faulty keys, so that `check` can look further, and the problems."""
    values = copy.deepcopy(dict(hparams))
    problems = list(_misplaced_keys(experiment))
    if isinstance(values.get("training"), dict):
        values["training"], found = training_options.check(values["training"])
        problems += found
        problems += training_options.batch_conflicts(
            values["training"], values.get("global_batch_size"), slots
        )
    if isinstance(values.get("lora"), dict):
        values["lora"], found = _check_lora(values["lora"], values.get("task") == "reward")
        problems += found
    problems += _keys_for_task(values)
    is_search = (experiment.get("searcher") or {}).get("name", "single") != "single"
    if values.get("output") and is_search:
        problems.append("hyperparameters.output: all trials would write there. Remove it.")
    try:
        job: Job | None = Job.model_validate(values)
    except pydantic.ValidationError as error:
        problems = [*explain(error, Job, ["hyperparameters"]), *problems]
        job = _salvage(values)
    if job is None:
        return None, problems
    problems += conflicts(job) + parallel_problems(job, slots)
    try:
        if deepspeed := DeepSpeed.of(job):
            deepspeed.check(slots)
    except UserError as error:
        job = without_deepspeed(job)
        problems += error.problems
    return job, problems


def _salvage(values: dict) -> Job | None:
    """Remove the innermost key of each mistake, until what is left is valid."""
    while "task" in values:
        try:
            return Job.model_validate(values)
        except pydantic.ValidationError as error:
            key, *inner = error.errors()[0]["loc"]
            node, inner = values, [part for part in inner if part != ""]  # An only source's name.
            while inner and isinstance(node[key], dict) and inner[0] in node[key]:
                node, key = node[key], inner.pop(0)
            del node[key]
    return None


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


def _check_lora(values: dict[str, Any], gives_scores: bool) -> tuple[dict[str, Any], list[str]]:
    from peft import LoraConfig

    values = dict(values)
    replicates = values.pop("layer_replication", None)
    # peft's own type for these has a placeholder where the number stands.
    is_fast_pissa = re.fullmatch(r"pissa_niter_\d+", str(values.get("init_lora_weights")))
    start = {"init_lora_weights": values.pop("init_lora_weights")} if is_fast_pissa else {}
    checked, problems = check_fields(values, LoraConfig, "hyperparameters.lora")
    checked |= start
    if checked.get("init_lora_weights") == "pissa_niter_[number of iters]":
        problems.append("hyperparameters.lora.init_lora_weights: write a number: pissa_niter_4.")
    if replicates:
        problems.append(
            "hyperparameters.lora.layer_replication: copied layers share their weights, so the "
            "adapter could not be merged into them. Remove it."
        )
    if checked.get("loftq_config"):
        checked["loftq_config"], found = _check_loftq(checked["loftq_config"])
        problems += found
    if checked.get("r", 1) < 1:
        problems.append(f"hyperparameters.lora.r: expected at least 1, got {checked['r']}.")
    if not 0 <= checked.get("lora_dropout", 0) < 1:
        problems.append("hyperparameters.lora.lora_dropout: expected a share from 0 to below 1.")
    ours = ("LORA", "SEQ_CLS" if gives_scores else "CAUSAL_LM")
    for name in ("inference_mode", "peft_type", "task_type", "base_model_name_or_path"):
        if checked.get(name) and checked[name] not in ours:
            problems.append(f"hyperparameters.lora.{name}: the job sets this. Remove it.")
    return checked, problems


def _check_loftq(values: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """peft fills in no defaults for a mapping, and looks at the values only with the weights."""
    from peft import LoftQConfig

    path = "hyperparameters.lora.loftq_config"
    checked, problems = check_fields(values, LoftQConfig, path)
    checked = vars(LoftQConfig(**checked))
    if checked["loftq_bits"] not in (4, 8) or checked["loftq_iter"] < 1:
        problems.append(f"{path}: expected `loftq_bits` of 4 or 8, and `loftq_iter` of 1 or more.")
    return checked, problems


def _keys_for_task(values: Mapping[str, object]) -> Iterator[str]:
    task = values.get("task")
    if not isinstance(task, str) or task not in TASKS:
        return
    required, optional = TASKS[task].required, TASKS[task].optional
    for key, value in values.items():
        if key in Job.model_fields.keys() - {"task", *required, *optional} and value is not None:
            yield f"hyperparameters.{key}: task {task} does not use it. Remove it."
    if task == "prepare" and isinstance(model := values.get("model"), dict):
        for key in filter(model.get, _OF_WEIGHTS):
            yield f"hyperparameters.model.{key}: task prepare loads no weights. Remove it."
    for key in required:
        if values.get(key) is None or (key in ("rewards", "stages") and not values[key]):
            yield f"hyperparameters.{key}: task {task} needs it. Add it."
