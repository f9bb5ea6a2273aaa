"""Puts a plan, a model and data together as a Trainer."""

import datetime
import functools
import pkgutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import Trainer, TrainingArguments
from transformers.integrations import get_reporting_integration_callbacks

from determined_llm.config.job import Job
from determined_llm.data.tokens.prepared import PreparedData
from determined_llm.forward.cpu_layers import speed_up
from determined_llm.models.adapters import unmatched_settings
from determined_llm.models.loading import ModelSpec
from determined_llm.models.tied_factors import tie_factors
from determined_llm.models.token_rows import gather_rows_with_tables, rows_of
from determined_llm.models.vocabulary import TaughtTokens
from determined_llm.parallel.ddp import Parallelism
from determined_llm.plan import Plan
from determined_llm.runtime.launch import Ranks
from determined_llm.runtime.trial import Trial
from determined_llm.training.methods import Method
from determined_llm.training.steps import Steps
from determined_llm.training.taught_tokens import taught_tokens
from determined_llm.training.trainer import StepTrainer
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError, first_line

_PATH = "hyperparameters.training"
_NAMED_TOKENS = 5
_ADAM_OPTIONS = {"adam_beta1": "betas", "adam_beta2": "betas", "adam_epsilon": "eps"}


def open_parallelism(plan: Plan) -> Parallelism:
    kind = pkgutil.resolve_name(f"determined_llm.parallel.{plan.dims.backend}")
    return kind(plan.job, plan.dims)


def method_of(job: Job) -> type[Method]:
    return pkgutil.resolve_name(f"determined_llm.training.methods.{job.method}")


def build_arguments(plan: Plan, values: dict[str, Any], workdir: Path) -> TrainingArguments:
    """From `plan.trainer_arguments`. This also starts the process group."""
    values = {name: v for name, v in values.items() if not name.startswith("torch_compile")} | {
        "output_dir": str(workdir),
        "per_device_train_batch_size": plan.batch.max_examples,
        "per_device_eval_batch_size": plan.batch.max_eval_examples,
        "gradient_accumulation_steps": 1,  # One batch is one step, and we accumulate inside it.
        **open_parallelism(plan).trainer_arguments(),
    }
    if plan.job.wandb_names:  # The Trainer's own reporter starts a new run at each resume.
        given = values["report_to"]
        values["report_to"] = [] if given == "wandb" else [r for r in given if r != "wandb"]
    if plan.hardware.is_cpu and "ddp_timeout" in values and Ranks.from_launcher().size > 1:
        # On CPUs the Trainer would start the group without it.
        timeout = datetime.timedelta(seconds=values["ddp_timeout"])
        torch.distributed.init_process_group("gloo", timeout=timeout)
    try:
        args = TrainingArguments(**values)
    except (ValueError, ImportError) as error:
        raise UserError(f"{_PATH}: {first_line(error)}") from None
    _try_optimizer_and_schedule(args, values)
    try:
        for reporter in get_reporting_integration_callbacks(args.report_to):
            reporter()
    except (ValueError, ImportError, RuntimeError) as error:
        raise UserError(f"{_PATH}.report_to: {first_line(error)}") from None
    return args


def _try_optimizer_and_schedule(args: TrainingArguments, given: Iterable[str]) -> None:
    """On one dummy weight, so that a missing library or a wrong option shows before the model."""
    optim, schedule = args.optim.value, args.lr_scheduler_type.value
    extra = args.lr_scheduler_kwargs
    try:
        kind, options = Trainer.get_optimizer_cls_and_kwargs(args)
        optimizer = kind([torch.nn.Parameter(torch.zeros(2, 2))], **options)
    except (ValueError, ImportError, TypeError, KeyError) as error:
        raise UserError(f"{_PATH}.optim: cannot use {optim}: {first_line(error)}") from None
    for option in filter(None, (args.optim_args or "").replace(" ", "").split(",")):
        if option.partition("=")[0] not in options:
            raise UserError(f"{_PATH}.optim_args: {optim} ignores `{option}`. Remove it.")
    for name, option in _ADAM_OPTIONS.items():
        if name in given and option not in options:
            raise UserError(f"{_PATH}.{name}: {optim} ignores it. Remove it.")
    try:
        if extra and schedule in ("constant", "constant_with_warmup"):
            raise ValueError("it takes none")
        transformers.get_scheduler(schedule, optimizer, 1, 10**9, extra)
    except (ValueError, TypeError) as error:
        reason = first_line(error)
        raise UserError(f"{_PATH}.lr_scheduler_kwargs: wrong for {schedule}: {reason}") from None


def build_trainer(
    plan: Plan, trial: Trial, args: TrainingArguments, spec: ModelSpec, data: PreparedData
) -> StepTrainer:
    """Collective. Call `choose_forward` before the first pass."""
    job, dims, parallelism = plan.job, plan.dims, open_parallelism(plan)
    if args.n_gpu > 1:
        raise UserError(
            f"One process sees {args.n_gpu} GPUs. Start it with `detllm run` or Determined's "
            "torch_distributed launcher, or set CUDA_VISIBLE_DEVICES."
        )
    spec.check_trainable(job, dims)
    transformers.set_seed(args.seed)  # New weights, such as an adapter's, depend on it.
    taught = TaughtTokens() if job.lora is None else taught_tokens(job, spec.tokenizer, data)
    model = parallelism.load(
        lambda: spec.for_training(job, plan.precision.weights, args.device, taught), args
    )
    if job.lora is not None:
        _prepare_adapter(plan, trial, spec, model)
    if not dims.splits_weights and plan.compile_options is None:
        trial.note_path("fast_layers", *speed_up(model))

    method = method_of(job)
    in_steps = functools.partial(Steps, method.group)
    eval_size = plan.batch.max_eval_examples * dims.data
    eval_size = plan.batch.per_step if method.needs_whole_steps else eval_size
    eval_sets = {source.name: in_steps([source], eval_size) for source in data.validation}
    trainer = StepTrainer(
        parallelism,
        model=model,
        args=args,
        processing_class=spec.tokenizer,
        train_dataset=in_steps(data.train, plan.batch.per_step, args, job.grpo.num_iterations),
        eval_dataset=eval_sets.get("") or eval_sets or None,
    )
    parallelism.attach(trainer)
    trainer.method = method(job, trainer)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.remove_callback(transformers.ProgressCallback)
    return trainer


def _prepare_adapter(
    plan: Plan, trial: Trial, spec: ModelSpec, model: transformers.PreTrainedModel
) -> None:
    """Finish an adapter whose weights are where they will be trained."""
    if not spec.location.adapter:
        plan.refuse_unapplied(unmatched_settings(model, plan.job))
    if not plan.dims.splits_weights:
        tie_factors(model, spec.resumed_from or spec.location.adapter)
    gather_rows_with_tables(model)
    if rows := rows_of(model.get_output_embeddings()):
        trial.note_path("trained_tokens", len(rows.tokens))
        if trial.ranks.is_chief:
            first = spec.tokenizer.convert_ids_to_tokens(rows.tokens[:_NAMED_TOKENS])
            more = " and others" if len(rows.tokens) > _NAMED_TOKENS else ""
            log.info("The adapter also trains the rows of %s%s.", ", ".join(map(str, first)), more)
