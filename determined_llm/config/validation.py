"""Turns hyperparameters into a `Job`, or into one error that lists every problem.

A "problem" is an error message that names the key, says what is wrong and suggests a fix. Checks
that depend on the hardware run later, in `plan.py`, and checks that depend on the data in
`trainer_arguments.py`. A slot is one device with its process.
"""

import copy
import re
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pydantic

from determined_llm.config import (
    agent,
    curate,
    data,
    engines,
    inference,
    model,
    parallel,
    rejection,
    stages,
    training,
)
from determined_llm.config.fields import section_in
from determined_llm.config.home import expand_home
from determined_llm.config.job import Job, without_deepspeed
from determined_llm.config.named_inputs import named_inputs
from determined_llm.config.tasks import TASKS
from determined_llm.storage.paths import path_of
from determined_llm.utils.errors import UserError, near_match, raise_problems
from determined_llm.utils.libraries import require

_KEYS_ABOUT_WEIGHTS = ("dtype", "quantization", "attention", "own_class", "modules")
# Maps keys that only Determined's Trial classes read to the `TrainingArguments` to use instead.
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
    """Return the `Job` for one trial's hyperparameters, or raise a UserError with all problems.

    `experiment` is the content of the whole experiment file, or `{}` if there is none. `slots` is
    the trial's number of slots. `found_earlier` holds problems that the caller has already found.
    They are listed first, and cause the error even if the job is valid.
    """
    job, problems = examine_job(hparams, experiment, slots)
    raise_problems([*found_earlier, *problems])
    assert job is not None
    return job


def examine_job(
    hparams: Mapping[str, Any], experiment: Mapping[str, Any], slots: int
) -> tuple[Job | None, list[str]]:
    """Validate like `validate_job`, but return `(job, problems)` instead of raising.

    Malformed keys are dropped from the returned job, so that `detllm check` can go on to find more
    mistakes. The job is None if `task` is missing or invalid.
    """
    values = copy.deepcopy(dict(hparams))
    problems = list(_ignored_experiment_keys(experiment))
    if isinstance(values.get("training"), dict):
        values["training"], found = training.check_arguments(values["training"])
        problems += found
        step_size = values.get("global_batch_size")
        problems += training.batch_size_problems(values["training"], step_size, slots)
    if isinstance(values.get("lora"), dict):
        is_reward_model = values.get("task") == "reward"
        values["lora"], found = model.check_lora(values["lora"], is_reward_model)
        problems += found
    job, problems = _well_formed_job(values, experiment, problems)
    if job is None:
        return None, problems

    problems += conflicts(job)
    problems += parallel.problems(job, slots)
    try:
        if deepspeed := parallel.DeepSpeed.of(job):
            deepspeed.check(slots)
    except UserError as error:
        job = without_deepspeed(job)
        problems += error.problems
    return job, problems


def examine_keys(
    hparams: Mapping[str, Any], experiment: Mapping[str, Any]
) -> tuple[Job | None, list[str]]:
    """Do the part of `examine_job` that imports no library, which finds every wrong key.

    The values under `training` and `lora` are not checked, so use the job only to see which files
    it names.
    """
    values = copy.deepcopy(dict(hparams))
    problems = list(_ignored_experiment_keys(experiment))
    if isinstance(values.get("training"), dict):
        problems += training.wrong_keys(values["training"])
        values["training"] = {str(key): value for key, value in values["training"].items()}
    if isinstance(values.get("lora"), dict):
        problems += model.wrong_lora_keys(values["lora"])
        values["lora"] = {}
    return _well_formed_job(values, experiment, problems)


def _well_formed_job(
    values: dict[str, Any], experiment: Mapping[str, Any], found_earlier: list[str]
) -> tuple[Job | None, list[str]]:
    """Return the job without its malformed keys, and the problems with its keys and their types."""
    problems = list(found_earlier)
    problems += _missing_and_unused_keys(values)
    is_search = (experiment.get("searcher") or {}).get("name", "single") != "single"
    if values.get("output") and is_search:
        problems.append("hyperparameters.output: all trials would write there. Remove it.")

    try:
        job: Job | None = Job.model_validate(values)
    except pydantic.ValidationError as error:
        problems = [*explain(error, Job, ["hyperparameters"]), *problems]
        job = _without_malformed_keys(values)
    if job:
        expand_home(job)
    return job, problems


def conflicts(job: Job) -> list[str]:
    """Return the problems of a well-formed job that do not depend on its number of slots.

    These are conflicting settings, invalid bucket URLs and missing optional libraries.
    """
    problems = list(inference.problems(job))
    problems += engines.problems(job.engine, "hyperparameters.engine", job.model)
    if judge := job.evaluation.judge:
        problems += engines.problems(judge.engine, "hyperparameters.evaluation.judge.engine")
    problems += job.method_settings.problems()
    problems += agent.problems(job)
    problems += _image_problems(job)
    if job.curates:
        problems += curate.problems(job.curate, job.output)
        problems += rejection.problems(job)
    if job.teacher:
        problems += model.teacher_problems(job.teacher)
    problems += stages.problems(job.stages)
    if job.data:
        problems += data.problems(job.data, job.task, job.data_task)
    if job.model:
        problems += model.problems(job.model, job.task, job.data_task)
    problems += training.problems(job)
    try:
        _check_bucket_addresses(job)
        _require_optional_libraries(job)
    except UserError as error:
        problems += error.problems
    return problems


def _image_problems(job: Job) -> Iterator[str]:
    """Yield a problem for each key of `images` that the job could not apply."""
    given = job.images.model_fields_set
    if "train" in given and not job.data_task.method:
        yield f"hyperparameters.images.train: task {job.task} does not train. Remove it."
    if given and not job.needs_plan:
        yield "hyperparameters.images: only a `model` uses it. Remove it."
    if given and job.task == "prepare" and job.data_task.reads_plain_text:
        yield "hyperparameters.images: pretraining reads only text. Remove it."


def _check_bucket_addresses(job: Job) -> None:
    """Raise UserError for a bucket URL with credentials in it, before it is logged or saved."""
    names = [job.output or "", *(named.name for named in named_inputs(job))]
    for name in names:
        if re.match("(s3|gs|az)://", name):
            path_of(name)  # It raises UserError for such an address.


def _require_optional_libraries(job: Job) -> None:
    optimizer = job.training.get("optim", "")
    in_bitsandbytes = optimizer.startswith(("lion", "paged", "adamw_8bit", "adamw_bnb"))
    needs = [
        ("bitsandbytes", "model.quantization", job.model and job.model.quantization),
        ("bitsandbytes", "teacher.quantization", job.teacher and job.teacher.quantization),
        ("bitsandbytes", "training.optim", in_bitsandbytes),
        ("deepspeed", "engine.name", job.engine.name == "deepspeed"),
        ("dvc", "export.dvc", job.export.dvc),
        ("sentencepiece", "export.gguf", job.export.gguf),
        ("lm_eval", "evaluation.lm_eval", job.evaluation.lm_eval),
        ("torchao", "fp8", job.fp8),
        ("wandb", "training.report_to", job.wandb_names),
    ]
    for library, key, is_used in needs:
        if is_used:
            require(library, f"hyperparameters.{key}")


def _without_malformed_keys(values: dict[str, Any]) -> Job | None:
    """Delete invalid keys from `values`, in place, until it validates, and return that job.

    Each round deletes the innermost key of pydantic's first error. Return None once `task` is gone.
    """
    while "task" in values:
        try:
            return Job.model_validate(values)
        except pydantic.ValidationError as error:
            key, *inner_keys = error.errors()[0]["loc"]
            # Skip "", the name given to a single unnamed source. It appears in the error's
            # location, but is not a key in `values`.
            inner_keys = [part for part in inner_keys if part != ""]
            mapping: dict[Any, Any] = values
            for inner_key in inner_keys:
                if not isinstance(mapping[key], dict) or inner_key not in mapping[key]:
                    break
                mapping = mapping[key]
                key = inner_key
            del mapping[key]
    return None


def _ignored_experiment_keys(experiment: Mapping[str, Any]) -> Iterator[str]:
    """Yield a problem for each key outside `hyperparameters` that a job would silently ignore."""
    if (experiment.get("searcher") or {}).get("max_length"):
        yield "searcher.max_length: Determined does not apply it. Set `training.max_steps`."
    for key, argument in _TRIAL_CLASS_KEYS.items():
        value = experiment.get(key)
        is_set = any(value.values()) if isinstance(value, dict) else value
        if is_set:
            yield f"{key}: only Determined's Trial classes read it. Set `training.{argument}`."
    # Catch our `data` keys at the top level. Determined's own `data` section accepts any key, so
    # the mistake would otherwise go unnoticed.
    for key in experiment.get("data") or {}:
        if key in data.Data.model_fields:
            yield (
                f"data.{key}: this is Determined's own `data` section, which the job does not "
                f"read. Write hyperparameters.data.{key}."
            )


def _missing_and_unused_keys(values: Mapping[str, object]) -> Iterator[str]:
    """Yield a problem for each key that the task requires and lacks, or has and does not use."""
    task = values.get("task")
    if not isinstance(task, str) or task not in TASKS:
        return
    spec = TASKS[task]
    unused = Job.model_fields.keys() - {"task", *spec.required, *spec.optional}
    for key, value in values.items():
        if key in unused and value is not None:
            yield f"hyperparameters.{key}: task {task} does not use it. Remove it."
    model_values = values.get("model")
    if task == "prepare" and isinstance(model_values, dict):
        for key in filter(model_values.get, _KEYS_ABOUT_WEIGHTS):
            yield f"hyperparameters.model.{key}: task prepare loads no weights. Remove it."
    agent_values = values.get("agent")
    has_environment = isinstance(agent_values, dict) and agent_values.get("environment")
    for key in spec.required:
        if key == "rewards" and has_environment:  # The environment may give the only reward.
            continue
        if values.get(key) is None or (key in ("rewards", "stages") and not values[key]):
            yield f"hyperparameters.{key}: task {task} needs it. Add it."


def explain(error: pydantic.ValidationError, root: type, prefix: list[str]) -> list[str]:
    """Return one problem for each error in a pydantic `ValidationError`.

    `root` is the section class that was validated, and `prefix` holds the keys that lead to that
    section in the file: `["hyperparameters"]` for a job, and `[]` for the whole file.
    """
    return [_sentence_for(finding, root, prefix) for finding in error.errors()]


def _sentence_for(finding: Any, root: type, prefix: list[str]) -> str:
    location = [str(part) for part in finding["loc"] if part not in ("", "[key]")]
    path = ".".join([*prefix, *location])
    kind = finding["type"]
    if kind == "extra_forbidden":
        return f"{path}: unknown key.{_hint_for_unknown_key(root, prefix, location)}"
    if kind == "missing":
        return f"{path}: required. Add it."
    if finding["loc"][-1] == "[key]" and "columns" in location:
        roles = ", ".join(typing.get_args(data.ColumnRole))
        return f"{path}: unknown role. Write `role: your column`, with one of {roles}."

    message = finding["msg"].replace("Input should be", "expected").removeprefix("Value error, ")
    hint = ""
    if kind == "model_type":
        message = "expected a mapping"
    elif kind == "string_pattern_mismatch":
        is_path = finding["ctx"]["pattern"] == "^/"
        message = f"expected {'an absolute path' if is_path else 'a name of letters and digits'}"
    elif kind == "literal_error":
        choices = finding["ctx"]["expected"].split("'")[1::2]  # It reads "'a', 'b' or 'c'".
        hint = near_match(str(finding["input"]), choices)
    return f"{path}: {message}, got {finding['input']!r}.{hint}"


def _hint_for_unknown_key(root: Any, prefix: list[str], location: list[str]) -> str:
    *parents, key = location
    # For a key at the job's top level, suggest the sections that have such a key.
    if prefix and not parents:
        owning_sections = _sections_with_key(root, key)
        if owning_sections:
            return f" Move it under {' or '.join(f'`{name}`' for name in owning_sections)}."
    section = root
    for parent in parents:
        if field := section.model_fields.get(parent):  # Else it is an index, or a source's name.
            section = section_in(field.annotation) or section
    keys = list(section.model_fields)
    return near_match(key, keys) or f" The keys here are {', '.join(keys)}."


def _sections_with_key(job_class: Any, key: str) -> list[str]:
    names = []
    for name, field in job_class.model_fields.items():
        section = section_in(field.annotation)
        if section and key in section.model_fields:
            names.append(name)
    if key in training.SUPPORTED:
        names.append("training")
    return names
