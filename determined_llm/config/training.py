"""The config sections `training` and `early_stopping`, and the validation of training settings.

`training` takes the names of transformers' `TrainingArguments`. `SUPPORTED` is an allow list, so a
new argument of transformers is rejected until it is known to work with our batching and loss.
Validation produces error messages for the user, called "problems". A slot is one device with its
process.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Protocol

from pydantic import Field

from determined_llm.config.fields import Count, Section, check_fields, unknown_field
from determined_llm.config.library_fields import field_names
from determined_llm.config.model import ModelConfig, trained_weights_problems
from determined_llm.config.tasks import TaskSpec

Padding = Literal["none", "longest", "max_length"]

# The arguments that affect logging, saving or speed, but not what is learned. A resumed run may
# change them.
INCIDENTAL = frozenset({
    "logging_strategy", "logging_steps", "logging_first_step", "logging_nan_inf_filter",
    "log_level", "log_level_replica", "log_on_each_node", "disable_tqdm", "skip_memory_metrics",
    "report_to", "run_name", "project",
    "eval_strategy", "eval_steps", "eval_delay", "eval_on_start", "per_device_eval_batch_size",
    "save_strategy", "save_steps", "save_total_limit",
    "activation_checkpointing", "activation_checkpointing_kwargs",
    "gradient_checkpointing", "gradient_checkpointing_kwargs",
    "dataloader_num_workers", "dataloader_prefetch_factor",
    "ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_broadcast_buffers", "ddp_backend",
    "ddp_timeout", "use_cpu", "torch_compile", "torch_compile_backend", "torch_compile_mode",
})  # fmt: skip

SUPPORTED = INCIDENTAL | {
    "per_device_train_batch_size", "gradient_accumulation_steps", "dataloader_drop_last",
    "num_train_epochs", "max_steps", "seed", "data_seed", "train_sampling_strategy",
    "learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps",
    "optim", "optim_args", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon",
    "max_grad_norm", "bf16", "fp16", "tf32", "full_determinism", "neftune_noise_alpha",
    "load_best_model_at_end", "metric_for_best_model", "greater_is_better", "deepspeed", "fsdp",
}  # fmt: skip

# The advice to show for some of the arguments that are not in `SUPPORTED`.
_REMEDIES = {
    "fsdp_config": "Jobs need only `fsdp: true`; `parallel` says how the slots are grouped.",
    "output_dir": "Use `detllm run --out`; on a cluster, results go to checkpoint storage.",
    "resume_from_checkpoint": "A run resumes by itself; `detllm run --resume` names another start.",
    "hub_token": "The config is logged. Put the token in the HF_TOKEN variable.",
    "auto_find_batch_size": "Lower `micro_batch_tokens` instead, which keeps the result.",
    "save_only_model": "A resume needs the optimizer; `model/` holds the weights alone.",
    "remove_unused_columns": "Unused columns never reach the model. Remove it.",
}
_COMMON_WRONG_NAMES = {
    "warmup_ratio": "`warmup_steps`; below 1 it is a share",
    "lr": "`learning_rate`",
    "epochs": "`num_train_epochs`",
    "batch_size": "`global_batch_size`, beside `training`",
}
_AT_LEAST = {
    "per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "save_total_limit": 1,
    "gradient_accumulation_steps": 1, "learning_rate": 0, "weight_decay": 0, "warmup_steps": 0,
    "adam_epsilon": 0, "adam_beta1": 0, "adam_beta2": 0, "seed": 0, "data_seed": 0,
    "dataloader_num_workers": 0, "max_grad_norm": 0, "neftune_noise_alpha": 0,
}  # fmt: skip
_ABOVE_ZERO = ("num_train_epochs", "logging_steps", "eval_steps", "save_steps")
_PATH = "hyperparameters.training"
_MUON_OPTION = re.compile(r"momentum=0(\.\d+)?|ns_steps=[1-9]\d?")

# These two values of `optim` name optimizers of ours, which transformers does not know.
ONEBIT_ADAM = "onebit_adam"
MUON = "muon"
ON_PLATEAU = ("reduce_lr_on_plateau", "greedy")
"""The schedules that change the learning rate when a validation metric stops improving."""


class EarlyStopping(Section):
    """End training once `training.metric_for_best_model` stops improving, and keep the best model.

    By default that metric is the validation loss, or for `grpo` the reward.
    """

    patience: Count
    """Stop after this many validations in a row without a better value."""
    threshold: float = Field(default=0.0, ge=0)
    """A value counts as better only if it beats the best so far by more than this."""


def check_arguments(given: Mapping[str, object]) -> tuple[dict[str, Any], list[str]]:
    """Validate the section `training` by itself, and return `(valid arguments, error messages)`.

    An argument with an unsupported name or an invalid value is left out of the result. Arguments
    that contradict each other get an error message, but stay in the result.
    """
    from transformers import TrainingArguments

    # Exempt our own optimizers and `fsdp` from the type check, which would reject their values.
    ours = {}
    if given.get("optim") in (ONEBIT_ADAM, MUON):
        ours["optim"] = given["optim"]
    if "fsdp" in given:  # transformers types it as text, and a job writes true or false.
        ours["fsdp"] = given["fsdp"]
    wrong_names = [name for name in given if name in _COMMON_WRONG_NAMES]
    theirs = {name: value for name, value in given.items() if name not in (*ours, *wrong_names)}
    well_typed, found = check_fields(theirs, TrainingArguments, _PATH)
    found += map(_right_name, wrong_names)

    usable = {}
    for name, value in (well_typed | ours).items():
        if problem := _value_problem(name, value):
            found.append(f"{_PATH}.{name}: {problem}")
        else:
            usable[name] = value
    return usable, [*found, *_contradictions(usable)]


def wrong_keys(given: Mapping[str, object]) -> Iterator[str]:
    """Yield the messages that `check_arguments` gives for wrong keys, without its slow import."""
    for name in given:
        if name in _COMMON_WRONG_NAMES:
            yield _right_name(name)
        elif name not in SUPPORTED and (known := field_names("TrainingArguments")):
            if name in known:
                yield f"{_PATH}.{name}: {_value_problem(name, None)}"
            else:
                yield unknown_field(name, known, "TrainingArguments", _PATH)


def _right_name(wrong_name: str) -> str:
    return f"{_PATH}.{wrong_name}: write {_COMMON_WRONG_NAMES[wrong_name]}."


def _value_problem(name: str, value: Any) -> str | None:
    """Return what is wrong with one argument whose type is right, or None."""
    if name not in SUPPORTED:
        remedy = _REMEDIES.get(name, "Remove it, or use DeterminedCallback in your own script.")
        return f"jobs do not support this argument. {remedy}"
    if value is None:
        return None
    if name == "fsdp" and not isinstance(value, bool):
        return f"expected true or false, got {value!r}. For hybrid sharding, add `parallel.shard`."
    if name in _AT_LEAST and value < _AT_LEAST[name]:
        return f"expected at least {_AT_LEAST[name]}, got {value}."
    if name in _ABOVE_ZERO and value <= 0:
        return f"expected more than 0, got {value}."
    if name in ("adam_beta1", "adam_beta2") and value >= 1:
        return f"expected less than 1, got {value}."
    if name == "max_steps" and value < 1 and value != -1:
        return f"expected at least 1, or -1 to count epochs, got {value}."
    if name == "torch_compile_backend":
        import torch

        backends = torch.compiler.list_backends(exclude_tags=())
        if value not in backends:
            return f"expected one of {', '.join(backends)}, got {value!r}."
    if name == "train_sampling_strategy" and value not in ("random", "sequential"):
        return f"expected random or sequential, got {value!r}. Steps have no padding to save."
    return None


def _contradictions(training: Mapping[str, object]) -> Iterator[str]:
    if training.get("bf16") and training.get("fp16"):
        yield f"{_PATH}: bf16 and fp16 are both true. Choose one."
    for kind in ("logging", "eval", "save"):
        strategy = training.get(f"{kind}_strategy", "steps")
        if strategy != "steps" and training.get(f"{kind}_steps"):
            yield (
                f"{_PATH}.{kind}_steps: it has no effect with `{kind}_strategy: {strategy}`. "
                "Remove one of the two."
            )
    for name in ("activation_checkpointing_kwargs", "gradient_checkpointing_kwargs"):
        if training.get(name) and not recomputes_activations(training):
            yield f"{_PATH}.{name}: it has no effect. Add `activation_checkpointing: true`."
    for name in ("torch_compile_backend", "torch_compile_mode"):
        if training.get(name) and not training.get("torch_compile"):
            yield f"{_PATH}.{name}: nothing is compiled. Add `torch_compile: true`."
    is_onebit = training.get("optim") == ONEBIT_ADAM
    if is_onebit and training.get("fp16"):
        yield f"{_PATH}.fp16: under 1-bit Adam, ranks would skip different steps. Use bf16."
    if is_onebit and training.get("optim_args") and not freeze_step(training):
        yield f"{_PATH}.optim_args: {ONEBIT_ADAM} takes only `freeze_step=N`."
    if training.get("optim") == MUON and muon_options(training) is None:
        yield f"{_PATH}.optim_args: {MUON} takes only `momentum=0.N` and `ns_steps=N`."
    schedule = training.get("lr_scheduler_type")
    if training.get("warmup_steps") and schedule in ("constant", *ON_PLATEAU):
        yield (
            f"{_PATH}.warmup_steps: the {schedule} schedule has no warm-up. Set it to 0, or use a "
            "schedule such as constant_with_warmup."
        )


def batch_size_problems(
    training: Mapping[str, Any], global_batch_size: object, slots: int
) -> Iterator[str]:
    """Yield an error message if `gradient_accumulation_steps` conflicts with `global_batch_size`.

    The global batch size must equal `per_device_train_batch_size * accumulation * slots`. If no
    per-device size is set, it must be divisible by `accumulation * slots`. Nothing is checked if
    the accumulation is unset, or if `global_batch_size`, which is not validated yet, is not an int.
    """
    accumulation = training.get("gradient_accumulation_steps")
    if not isinstance(global_batch_size, int) or accumulation is None:
        return
    per_device = training.get("per_device_train_batch_size")
    if per_device is None:
        fits = global_batch_size % (accumulation * slots) == 0
    else:
        fits = per_device * accumulation * slots == global_batch_size
    if not fits:
        yield (
            f"{_PATH}.gradient_accumulation_steps: {accumulation} micro-batches of "
            f"{per_device or 'equal size'} on {slots} slot(s) do not make global_batch_size "
            f"{global_batch_size}. Remove it: accumulation follows from the other sizes."
        )


class JobForTraining(Protocol):
    """The parts of a `Job` that `problems` reads. `Job` documents them."""

    task: str
    model: ModelConfig | None
    lora: dict[str, Any] | None
    training: dict[str, Any]
    padding: Padding | None
    fp8: bool
    early_stopping: EarlyStopping | None

    @property
    def spec(self) -> TaskSpec:
        """The description of the job's task, which is its entry in `TASKS`."""

    @property
    def has_reference(self) -> bool:
        """Whether the loss needs a reference model, which is the model before training."""


def problems(job: JobForTraining) -> Iterator[str]:
    """Yield an error message for each training setting that conflicts with the rest of the job.

    Nothing is yielded if the job does not train, or has no `model`.
    """
    model = job.model
    training = job.training
    if not model or not job.spec.method:
        return
    uses_lora = job.lora is not None
    yield from trained_weights_problems(model, uses_lora)
    if model.dtype == "bfloat16" and training.get("fp16"):
        yield (
            "hyperparameters.model.dtype: fp16's loss scale cannot act on bfloat16. "
            "Remove one of the two."
        )
    if job.fp8 and (uses_lora or job.has_reference or training.get("fp16")):
        yield (
            "hyperparameters.fp8: it works with neither LoRA, fp16 nor a reference model, as in "
            "DPO. Remove one."
        )
    if job.padding == "none" and model.attention == "eager":
        yield "hyperparameters.padding: eager attention needs padding. Remove one of the two."
    if model.attention == "flash" and job.padding not in (None, "none"):
        yield (
            "hyperparameters.model.attention: flash serves unpadded batches, and these are padded. "
            "Use sdpa."
        )
    supports_neftune = job.spec.reads_replies or job.spec.reads_plain_text
    if training.get("neftune_noise_alpha") and not supports_neftune:
        yield f"{_PATH}.neftune_noise_alpha: task {job.task} has none. Remove it."
    if job.early_stopping and training.get("eval_strategy") == "no":
        yield "hyperparameters.early_stopping: nothing is validated. Remove it, or `eval_strategy`."
    if "project" in training and not reports_to_wandb(training):
        yield f"{_PATH}.project: only W&B reads it. Add `report_to: wandb`."


def reports_to_wandb(training: Mapping[str, Any]) -> bool:
    """Return whether `report_to` in the section `training` names Weights & Biases."""
    reporters = training.get("report_to") or []
    return "wandb" in ([reporters] if isinstance(reporters, str) else reporters)


def recomputes_activations(training: Mapping[str, object]) -> bool:
    """Return whether `training` turns activation checkpointing on, under either of its names."""
    return bool(training.get("activation_checkpointing") or training.get("gradient_checkpointing"))


def follows_a_metric(training: Mapping[str, object]) -> bool:
    """Return whether `training` needs `metric_for_best_model` to compare evaluations.

    It does if it tracks or saves the best model, or uses a learning-rate schedule in `ON_PLATEAU`.
    """
    keeps_best = training.get("metric_for_best_model") or training.get("load_best_model_at_end")
    on_plateau = training.get("lr_scheduler_type") in ON_PLATEAU
    return bool(keeps_best) or on_plateau or training.get("save_strategy") == "best"


def freeze_step(training: Mapping[str, object]) -> int | None:
    """Return N from `optim_args: freeze_step=N`, or None. 1-bit Adam compresses from that step."""
    text = str(training.get("optim_args")).replace(" ", "")
    found = re.fullmatch(r"freeze_step=(\d+)", text)
    return int(found[1]) if found else None


def muon_options(training: Mapping[str, object]) -> dict[str, float] | None:
    """Parse Muon's options from `optim_args`, such as `"momentum=0.9, ns_steps=5"`.

    Both options are optional, so the result is `{}` without `optim_args`. Return None if the text
    is malformed.
    """
    text = str(training.get("optim_args") or "").replace(" ", "")
    options: dict[str, float] = {}
    for option in filter(None, text.split(",")):
        if not _MUON_OPTION.fullmatch(option):
            return None
        name, value = option.split("=")
        options[name] = int(value) if name == "ns_steps" else float(value)
    return options
