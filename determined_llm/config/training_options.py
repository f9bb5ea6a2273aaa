"""Which `TrainingArguments` a job honours.

This is an allow list, so that an argument which upstream adds is refused until it is known to work
with our own batching and loss.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from determined_llm.config.upstream_fields import check_fields

# These change what is logged or stored, or how fast, but not what is learned.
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

_REMEDIES = {
    "fsdp_config": "Jobs need only `fsdp: true`; `parallel` says how the slots are grouped.",
    "output_dir": "Use `detllm run --out`; on a cluster, results go to checkpoint storage.",
    "resume_from_checkpoint": "A run resumes by itself; `detllm run --resume` names another start.",
    "hub_token": "The config is logged. Put the token in the HF_TOKEN variable.",
    "auto_find_batch_size": "Lower `micro_batch_tokens` instead, which keeps the result.",
    "save_only_model": "A resume needs the optimizer; `model/` holds the weights alone.",
    "remove_unused_columns": "Unused columns never reach the model. Remove it.",
}
_USUAL_SLIPS = {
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
ONEBIT_ADAM, MUON = "onebit_adam", "muon"
ON_PLATEAU = ("reduce_lr_on_plateau", "greedy")


def check(values: Mapping[str, object]) -> tuple[dict[str, Any], list[str]]:
    """The usable arguments, and a problem for each of the others."""
    from transformers import TrainingArguments

    ours = {"optim": values["optim"]} if values.get("optim") in (ONEBIT_ADAM, MUON) else {}
    ours |= {"fsdp": values["fsdp"]} if "fsdp" in values else {}  # Upstream types it as text.
    slips = [name for name in values if name in _USUAL_SLIPS]
    theirs = {name: value for name, value in values.items() if name not in (*ours, *slips)}
    checked, problems = check_fields(theirs, TrainingArguments, _PATH)
    checked |= ours
    problems += [f"{_PATH}.{name}: write {_USUAL_SLIPS[name]}." for name in slips]
    for name, value in list(checked.items()):
        if problem := _problem(name, value):
            problems.append(f"{_PATH}.{name}: {problem}")
            del checked[name]
    return checked, [*problems, *_contradictions(checked)]


def _problem(name: str, value: Any) -> str | None:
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

        if value not in (backends := torch.compiler.list_backends(exclude_tags=())):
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
    keeps_all = not (
        training.get("activation_checkpointing") or training.get("gradient_checkpointing")
    )
    for name in ("activation_checkpointing_kwargs", "gradient_checkpointing_kwargs"):
        if training.get(name) and keeps_all:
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


def follows_a_metric(training: Mapping[str, object]) -> bool:
    """Whether anything compares one validation with another."""
    named = training.get("metric_for_best_model") or training.get("load_best_model_at_end")
    on_plateau = training.get("lr_scheduler_type") in ON_PLATEAU
    return bool(named) or on_plateau or training.get("save_strategy") == "best"


def freeze_step(training: Mapping[str, object]) -> int | None:
    found = re.fullmatch(r"freeze_step=(\d+)", str(training.get("optim_args")).replace(" ", ""))
    return int(found[1]) if found else None


def muon_options(training: Mapping[str, object]) -> dict[str, float] | None:
    """None if they are malformed."""
    given = str(training.get("optim_args") or "").replace(" ", "").split(",")
    pairs = [text.split("=") for text in given if text]
    if all(re.fullmatch(r"(momentum=0(\.\d+)?|ns_steps=[1-9]\d?)?", text) for text in given):
        return {name: (int if name == "ns_steps" else float)(value) for name, value in pairs}
    return None


def batch_conflicts(training: Mapping[str, Any], global_batch_size: Any, slots: int) -> list[str]:
    accumulation = training.get("gradient_accumulation_steps")
    if not isinstance(global_batch_size, int) or accumulation is None:
        return []
    per_device = training.get("per_device_train_batch_size")
    if per_device is None and global_batch_size % (accumulation * slots) == 0:
        return []
    if per_device is not None and per_device * accumulation * slots == global_batch_size:
        return []
    return [
        f"{_PATH}.gradient_accumulation_steps: {accumulation} micro-batches of "
        f"{per_device or 'equal size'} on {slots} slot(s) do not make global_batch_size "
        f"{global_batch_size}. Remove it: accumulation follows from the other sizes."
    ]
