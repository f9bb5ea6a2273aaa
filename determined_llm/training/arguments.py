"""Builds a job's `TrainingArguments`, with defaults that suit the hardware and the run."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainingArguments, get_scheduler
from transformers.integrations import get_reporting_integration_callbacks

from determined_llm.config.deepspeed_config import DeepSpeed
from determined_llm.config.job import Job
from determined_llm.config.searcher import Searcher
from determined_llm.config.training_options import ONEBIT_ADAM
from determined_llm.models import hardware
from determined_llm.parallel.onebit import OneBitAdam
from determined_llm.utils.errors import UserError, first_line, near_match

_PATH = "hyperparameters.training"
_UPSTREAM_BATCH_SIZE = 8
_ON_PLATEAU = ("reduce_lr_on_plateau", "greedy")
_WITHOUT_WARM_UP = ("constant", *_ON_PLATEAU)
_MOST_STEPS_BETWEEN_SAVES = 500
_ONEBIT_WARM_UP_SHARE = 0.2
_ADAM_OPTIONS = {"adam_beta1": "betas", "adam_beta2": "betas", "adam_epsilon": "eps"}
# Of an `evaluate` module's metrics, only the user knows the direction.
_GAINS = ("margins", "accuracies", "exact_match", "token_f1", "rouge1", "rouge2", "rougeL")
# Past about this size a CPU gains no speed, and only uses more memory.
_MICRO_BATCH_TOKENS_ON_CPU = 1024
_MICRO_BATCH_TOKENS_ELSEWHERE = 8192


@dataclasses.dataclass(frozen=True)
class BatchSizes:
    per_step: int
    max_examples: int
    max_eval_examples: int
    max_tokens: int


def usual_micro_batch_tokens(cpu: bool) -> int:
    return _MICRO_BATCH_TOKENS_ON_CPU if cpu else _MICRO_BATCH_TOKENS_ELSEWHERE


def batch_sizes(job: Job, slots: int, fixed_earlier: int | None) -> BatchSizes:
    per_device = job.training.get("per_device_train_batch_size")
    accumulation = job.training.get("gradient_accumulation_steps")
    derived = (per_device or _UPSTREAM_BATCH_SIZE) * (accumulation or 1) * slots
    per_step = job.global_batch_size or fixed_earlier or derived
    max_examples = per_device or math.ceil(per_step / slots / (accumulation or 1))
    return BatchSizes(
        per_step,
        max_examples,
        job.training.get("per_device_eval_batch_size") or max_examples,
        job.micro_batch_tokens or usual_micro_batch_tokens(hardware.on_cpu(job)),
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


def resolve_training(
    job: Job, steps: int, reported: dict[str, bool], ephemeral: bool
) -> dict[str, Any]:
    """The job's arguments over our defaults."""
    given = job.training
    if not reported:
        _refuse_evaluation(job)
    if ephemeral and given.get("save_total_limit"):
        raise UserError(
            f"{_PATH}.save_total_limit: a cluster keeps checkpoints by its own rule. "
            "Set `checkpoint_storage.save_trial_latest` instead."
        )
    interval = min(math.ceil(steps / 4), _MOST_STEPS_BETWEEN_SAVES)
    evaluates = bool(reported) and given.get("eval_strategy") != "no"
    values: dict[str, Any] = {
        "eval_strategy": "steps" if evaluates else "no",
        "eval_on_start": evaluates,
        "save_total_limit": None if ephemeral else 2,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,  # It would report a diverged loss as a healthy one.
        # Otherwise DDP regroups gradients after its first step, and a resume rounds differently.
        "ddp_find_unused_parameters": True,
        **hardware.precision_arguments(job),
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
    if given.get("metric_for_best_model") or keeps_best or _follows_metric(given):
        metric = values.setdefault("metric_for_best_model", "eval_loss")
        name = f"eval_{metric.removeprefix('eval_')}"
        if name not in (names := [name for name in reported if "perplexity" not in name]):
            raise UserError(f"{_PATH}.metric_for_best_model: expected one of {', '.join(names)}.")
        values.setdefault("greater_is_better", not reported[name])
        if given.get("lr_scheduler_type") in _ON_PLATEAU and values["greater_is_better"]:
            values["lr_scheduler_kwargs"] = {"mode": "max"} | given.get("lr_scheduler_kwargs", {})
    return values


def _follows_metric(given: dict[str, Any]) -> bool:
    return given.get("lr_scheduler_type") in _ON_PLATEAU or given.get("save_strategy") == "best"


def validation_metrics(job: Job, eval_sets: list[str], on_answers: list[str]) -> dict[str, bool]:
    """Each one's name, and whether smaller is better. An only set has an empty name."""
    if not eval_sets:
        return {}
    each = {"loss": True, "perplexity": True}
    if job.task == "dpo":
        each = {"loss": True, "rewards/margins": False, "rewards/accuracies": False}
    overall = (
        {"loss": True} | ({} if job.task == "dpo" else each) | dict.fromkeys(on_answers, False)
    )
    named = {f"{name}_{k}".lstrip("_"): v for name in eval_sets for k, v in each.items()}
    return {f"eval_{name}": smaller for name, smaller in (overall | named).items()}


def check_searcher_metric(searcher: Searcher, reported: dict[str, bool]) -> None:
    """A single trial without validation has nothing to rank, whatever the metric is called."""
    metric = searcher.metric
    if metric is None or not (reported or searcher.is_search):
        return
    reported = reported or {"loss": True, "perplexity": True}
    if metric not in reported:
        hint = near_match(metric, reported) or f" Use one of {', '.join(reported)}."
        raise UserError(f"searcher.metric: this job never reports {metric!r}.{hint}")
    if searcher.smaller_is_better and not reported[metric] and metric.endswith(_GAINS):
        raise UserError(
            f"searcher.smaller_is_better: a larger {metric} is better. Set it to false."
        )
    if reported[metric] and not searcher.smaller_is_better:
        raise UserError(f"searcher.smaller_is_better: a smaller {metric} is better. Remove it.")


def _refuse_evaluation(job: Job) -> None:
    names = (
        "eval_strategy",
        "eval_steps",
        "eval_on_start",
        "load_best_model_at_end",
        "metric_for_best_model",
    )
    asked = [f"training.{n}" for n in names if job.training.get(n) not in (None, False, "no")]
    asked += ["evaluation.metrics"] if job.evaluation.metrics else []
    if asked:
        raise UserError(
            f"hyperparameters.{asked[0]}: the job has no validation data. Add some, or remove it."
        )


def build_arguments(
    job: Job, values: dict[str, Any], workdir: Path, sizes: BatchSizes
) -> TrainingArguments:
    """This also starts the process group."""
    reporters = values.get("report_to") or []
    ours = {
        "output_dir": str(workdir),
        "per_device_train_batch_size": sizes.max_examples,
        "per_device_eval_batch_size": sizes.max_eval_examples,
        "gradient_accumulation_steps": 1,  # One batch is one step, and we accumulate inside it.
    }
    if job.uses_wandb:  # The Trainer's own reporter starts a new run at each resume.
        ours["report_to"] = [] if reporters == "wandb" else [r for r in reporters if r != "wandb"]
    if deepspeed := DeepSpeed.of(job):
        hardware.start_deepspeed()
        ours["deepspeed"] = deepspeed.complete()
    taken_over = {name for name in values if name.startswith("torch_compile")}
    if values.get("optim") == ONEBIT_ADAM:
        taken_over |= {"optim", "optim_args"}
    values = {name: value for name, value in values.items() if name not in taken_over}
    try:
        args = (
            _dpo_arguments(job, values | ours)
            if job.task == "dpo"
            else TrainingArguments(**values | ours)
        )
    except (ValueError, ImportError) as error:
        raise UserError(f"{_PATH}: {first_line(error)}") from None
    _try_optimizer_and_schedule(args, job.training)
    try:
        for reporter in get_reporting_integration_callbacks(args.report_to):
            reporter()
    except (ValueError, ImportError, RuntimeError) as error:
        raise UserError(f"{_PATH}.report_to: {first_line(error)}") from None
    return args


def _dpo_arguments(job: Job, values: dict[str, Any]) -> TrainingArguments:
    from trl import DPOConfig

    # TRL turns these on by default, where every other task leaves them off.
    as_in_other_tasks = {"bf16": False}
    if "gradient_checkpointing" not in values:
        as_in_other_tasks["activation_checkpointing"] = False
    return DPOConfig(**as_in_other_tasks | values | job.dpo)


def own_optimizer(
    job: Job, args: TrainingArguments, steps: int, slots: int
) -> tuple[type, dict[str, Any]] | None:
    if job.training.get("optim") != ONEBIT_ADAM:
        return None
    given = (job.training.get("optim_args") or "").replace(" ", "")
    found = re.fullmatch(r"freeze_step=([1-9]\d*)", given)
    if given and not found:
        raise UserError(f"{_PATH}.optim_args: {ONEBIT_ADAM} takes only `freeze_step=N`.")
    if slots == 1:
        raise UserError(f"{_PATH}.optim: one slot sends nothing to compress. Use more, or AdamW.")
    freeze_step = int(found[1]) if found else math.ceil(steps * _ONEBIT_WARM_UP_SHARE)
    _, options = Trainer.get_optimizer_cls_and_kwargs(args)
    return OneBitAdam, options | {"freeze_step": freeze_step}


def _try_optimizer_and_schedule(args: TrainingArguments, given: dict[str, Any]) -> None:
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
    for name, option in _ADAM_OPTIONS.items():
        if name in given and option not in options:
            raise UserError(f"{_PATH}.{name}: {args.optim.value} ignores it. Remove it.")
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
