"""Builds a job's `TrainingArguments`, with defaults that suit the hardware and the run."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainingArguments, get_scheduler
from transformers.integrations import get_reporting_integration_callbacks

from determined_llm.config.job import Job
from determined_llm.config.searcher import Searcher
from determined_llm.errors import UserError, first_line, near_match

_PATH = "hyperparameters.training"
_UPSTREAM_BATCH_SIZE = 8
_WITHOUT_WARM_UP = ("constant", "reduce_lr_on_plateau", "greedy")
_MOST_STEPS_BETWEEN_SAVES = 500
# Past about this size a CPU gains no speed, and only uses more memory.
_MICRO_BATCH_TOKENS_ON_CPU = 1024
_MICRO_BATCH_TOKENS_ELSEWHERE = 8192


@dataclasses.dataclass(frozen=True)
class BatchSizes:
    per_step: int
    most_examples: int
    most_eval_examples: int
    most_tokens: int


def on_cpu(job: Job) -> bool:
    return bool(job.training.get("use_cpu")) or not torch.accelerator.is_available()


def batch_sizes(job: Job, slots: int, fixed_earlier: int | None) -> BatchSizes:
    per_device = job.training.get("per_device_train_batch_size")
    accumulation = job.training.get("gradient_accumulation_steps")
    derived = (per_device or _UPSTREAM_BATCH_SIZE) * (accumulation or 1) * slots
    per_step = job.global_batch_size or fixed_earlier or derived
    most_examples = per_device or math.ceil(per_step / slots / (accumulation or 1))
    tokens = _MICRO_BATCH_TOKENS_ON_CPU if on_cpu(job) else _MICRO_BATCH_TOKENS_ELSEWHERE
    return BatchSizes(
        per_step,
        most_examples,
        job.training.get("per_device_eval_batch_size") or most_examples,
        job.micro_batch_tokens or tokens,
    )


def total_steps(job: Job, steps_per_epoch: int) -> int:
    if steps_per_epoch == 0:
        raise UserError(
            f"{_PATH}.dataloader_drop_last: the data is smaller than one step. "
            "Remove it, or lower global_batch_size."
        )
    if job.training.get("max_steps", -1) > 0:
        return int(job.training["max_steps"])
    epochs: float = job.training.get("num_train_epochs", 3)
    return math.ceil(epochs * steps_per_epoch)


def resolve_training(job: Job, steps: int, eval_sets: list[str], ephemeral: bool) -> dict[str, Any]:
    """The job's arguments over our defaults. `eval_sets` has an empty name for an only set."""
    given = job.training
    if not eval_sets:
        _refuse_evaluation(given)
    interval = min(math.ceil(steps / 4), _MOST_STEPS_BETWEEN_SAVES)
    evaluates = bool(eval_sets) and given.get("eval_strategy") != "no"
    values: dict[str, Any] = {
        "eval_strategy": "steps" if evaluates else "no",
        "eval_on_start": evaluates,
        "save_total_limit": None if ephemeral else 2,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,  # It would report a diverged loss as a healthy one.
        # Otherwise DDP regroups gradients after its first step, and a resume rounds differently.
        "ddp_find_unused_parameters": True,
        **_hardware_defaults(job),
    }
    keeps_best = given.get("load_best_model_at_end")
    if keeps_best and evaluates and given.get("save_strategy") == "epoch":
        values["eval_strategy"] = "epoch"
    if given.get("eval_strategy") == "epoch" and "save_steps" not in given:
        values["save_strategy"] = "epoch"
    values |= given
    if values["eval_strategy"] == "steps":
        values["eval_steps"] = given.get("eval_steps") or given.get("save_steps") or interval
    if values.get("save_strategy", "steps") == "steps":
        values.setdefault("save_steps", values.get("eval_steps") or interval)
    if values.get("metric_for_best_model") or keeps_best:
        metric = values.setdefault("metric_for_best_model", loss_names(eval_sets)[0])
        if f"eval_{metric.removeprefix('eval_')}" not in (names := loss_names(eval_sets)):
            raise UserError(f"{_PATH}.metric_for_best_model: expected one of {', '.join(names)}.")
    return values


def loss_names(eval_sets: list[str]) -> list[str]:
    named = [f"eval_{name}_loss" for name in eval_sets if name]
    return ["eval_loss", *named] if eval_sets else []


def check_searcher_metric(searcher: Searcher, eval_sets: list[str]) -> None:
    """A single trial without validation has nothing to rank, whatever the metric is called."""
    losses = loss_names(eval_sets) or ["loss"]
    reported = losses + [name.removesuffix("loss") + "perplexity" for name in losses]
    metric = searcher.metric
    if metric is None or not (eval_sets or searcher.is_search):
        return
    if metric not in reported:
        hint = near_match(metric, reported) or f" Use one of {', '.join(reported)}."
        raise UserError(f"searcher.metric: this job never reports {metric!r}.{hint}")
    if not searcher.smaller_is_better:
        raise UserError(f"searcher.smaller_is_better: a smaller {metric} is better. Remove it.")


def _refuse_evaluation(given: dict[str, Any]) -> None:
    names = ("eval_strategy", "eval_on_start", "load_best_model_at_end", "metric_for_best_model")
    for name in names:
        if given.get(name) not in (None, False, "no"):
            raise UserError(
                f"{_PATH}.{name}: the job has no validation data. Add some, or remove it."
            )


def _hardware_defaults(job: Job) -> dict[str, Any]:
    given = job.training
    if on_cpu(job):
        if given.get("fp16") or given.get("tf32"):
            name = "fp16" if given.get("fp16") else "tf32"
            raise UserError(
                f"{_PATH}.{name}: it needs a GPU, and this job runs on CPUs. Remove it."
            )
        if given.get("use_cpu") is False:
            raise UserError(f"{_PATH}.use_cpu: it is false, and no accelerator is visible here.")
        if str(given.get("optim")).startswith("paged"):
            raise UserError(f"{_PATH}.optim: nothing is paged on a CPU. Drop the `paged_` prefix.")
        return {"use_cpu": True}
    device = torch.get_device_module(torch.accelerator.current_accelerator())
    supported = getattr(device, "is_bf16_supported", lambda **_: False)(including_emulation=False)
    return {"bf16": supported and not given.get("fp16")}


def build_arguments(values: dict[str, Any], workdir: Path, sizes: BatchSizes) -> TrainingArguments:
    """This also starts the process group."""
    ours = {
        "output_dir": str(workdir),
        "per_device_train_batch_size": sizes.most_examples,
        "per_device_eval_batch_size": sizes.most_eval_examples,
        "gradient_accumulation_steps": 1,  # One batch is one step, and we accumulate inside it.
    }
    try:
        args = TrainingArguments(**values | ours)
    except (ValueError, ImportError) as error:
        raise UserError(f"{_PATH}: {first_line(error)}") from None
    _try_optimizer_and_schedule(args)
    try:
        for reporter in get_reporting_integration_callbacks(args.report_to):
            reporter()
    except (ValueError, ImportError, RuntimeError) as error:
        raise UserError(f"{_PATH}.report_to: {first_line(error)}") from None
    return args


def _try_optimizer_and_schedule(args: TrainingArguments) -> None:
    """On one dummy weight, so that a missing library or a wrong option shows before the model."""
    try:
        kind, options = Trainer.get_optimizer_cls_and_kwargs(args)
        optimizer = kind([torch.nn.Parameter(torch.zeros(2, 2))], **options)
    except (ValueError, ImportError, TypeError, KeyError) as error:
        raise UserError(
            f"{_PATH}.optim: cannot use {args.optim.value}: {first_line(error)}"
        ) from None
    for option in filter(None, (args.optim_args or "").replace(" ", "").split(",")):
        if option.partition("=")[0] not in options:
            raise UserError(
                f"{_PATH}.optim_args: {args.optim.value} ignores `{option}`. Remove it."
            )
    extra = args.lr_scheduler_kwargs
    try:
        if extra and args.lr_scheduler_type in ("constant", "constant_with_warmup"):
            raise ValueError("it takes none")
        get_scheduler(args.lr_scheduler_type, optimizer, 1, 10**9, extra)
    except (ValueError, TypeError) as error:
        name = args.lr_scheduler_type.value
        raise UserError(
            f"{_PATH}.lr_scheduler_kwargs: wrong for {name}: {first_line(error)}"
        ) from None
    if args.warmup_steps and args.lr_scheduler_type in _WITHOUT_WARM_UP:
        raise UserError(
            f"{_PATH}.warmup_steps: the {args.lr_scheduler_type.value} schedule has no warm-up. "
            "Set it to 0, or use a schedule such as constant_with_warmup."
        )
