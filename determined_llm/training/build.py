"""Builds the Trainer and its arguments from a model, data and a `Plan`.

The plan is the job's configuration resolved for the hardware: batch sizes, precision, parallelism.
"""

import datetime
import functools
import pkgutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import Trainer, TrainingArguments
from transformers.integrations import get_reporting_integration_callbacks

from determined_llm.config.job import Job
from determined_llm.data.tokens.prepared import PreparedData
from determined_llm.forward.cpu_layers import speed_up
from determined_llm.inference.model import InferenceModel
from determined_llm.models.adapters import unmatched_settings
from determined_llm.models.configs import position_limit
from determined_llm.models.loading import ModelSpec, causal_lm_of
from determined_llm.models.multimodal import freeze_holders
from determined_llm.models.tied_factors import tie_factors
from determined_llm.models.token_rows import gather_rows_with_tables, rows_of
from determined_llm.models.vocabulary import TaughtTokens
from determined_llm.parallel.ddp import Parallelism
from determined_llm.plan import Plan
from determined_llm.runtime.launch import Ranks
from determined_llm.runtime.trial import Trial
from determined_llm.training.inputs import Inputs
from determined_llm.training.methods import Method
from determined_llm.training.optimizations import choose_runner
from determined_llm.training.policy import Policy
from determined_llm.training.steps import Step, Steps
from determined_llm.training.taught_tokens import taught_tokens
from determined_llm.training.trainer import StepTrainer
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError, first_line

_KEY = "hyperparameters.training"
_NAMED_TOKENS = 5
_ADAM_OPTIONS = {"adam_beta1": "betas", "adam_beta2": "betas", "adam_epsilon": "eps"}


def open_parallelism(plan: Plan) -> Parallelism:
    """Return the backend, such as DDP or FSDP2, that the plan has chosen."""
    kind = pkgutil.resolve_name(f"determined_llm.parallel.{plan.dims.backend}")
    return kind(plan.job, plan.dims)


def method_of(job: Job) -> type[Method]:
    """Return the class that computes the job's loss."""
    return pkgutil.resolve_name(f"determined_llm.training.methods.{job.method}")


def build_arguments(plan: Plan, values: dict[str, Any], workdir: Path) -> TrainingArguments:
    """Return the `TrainingArguments`, or raise `UserError` if they are invalid or unusable.

    `values` comes from `plan.trainer_arguments`. This also starts the process group, so all ranks
    must call it.
    """
    # We compile the blocks ourselves, and the Trainer must not compile the whole model.
    values = {name: value for name, value in values.items() if not name.startswith("torch_compile")}
    values |= {
        "output_dir": str(workdir),
        "per_device_train_batch_size": plan.batch.max_examples,
        "per_device_eval_batch_size": plan.batch.max_eval_examples,
        "gradient_accumulation_steps": 1,  # One batch is one step, and we accumulate inside it.
        **open_parallelism(plan).trainer_arguments(),
    }
    # Remove the Trainer's W&B reporter, which would start a new W&B run at each resume.
    # `progress.mirroring_to_wandb` reports instead.
    if plan.job.wandb_names:
        given = values["report_to"]
        reporters = [given] if given == "wandb" else given
        values["report_to"] = [name for name in reporters if name != "wandb"]
    if plan.hardware.is_cpu and "ddp_timeout" in values and Ranks.from_launcher().size > 1:
        # Start the process group here, because on CPUs the Trainer would ignore `ddp_timeout`.
        timeout = datetime.timedelta(seconds=values["ddp_timeout"])
        torch.distributed.init_process_group("gloo", timeout=timeout)
    try:
        args = TrainingArguments(**values)
    except (ValueError, ImportError) as error:
        raise UserError(f"{_KEY}: {first_line(error)}") from None
    _try_optimizer_and_schedule(args, values)
    try:
        for reporter in get_reporting_integration_callbacks(args.report_to):
            reporter()
    except (ValueError, ImportError, RuntimeError) as error:
        raise UserError(f"{_KEY}.report_to: {first_line(error)}") from None
    return args


def _try_optimizer_and_schedule(args: TrainingArguments, given: Iterable[str]) -> None:
    """Build the optimizer and scheduler on a dummy weight, to fail before the model is loaded.

    `given` holds the names of the training arguments that were set.
    """
    optim = args.optim.value
    schedule = args.lr_scheduler_type.value
    extra = args.lr_scheduler_kwargs
    try:
        kind, options = Trainer.get_optimizer_cls_and_kwargs(args)
        optimizer = kind([torch.nn.Parameter(torch.zeros(2, 2))], **options)
    except (ValueError, ImportError, TypeError, KeyError) as error:
        raise UserError(f"{_KEY}.optim: cannot use {optim}: {first_line(error)}") from None
    for option in filter(None, (args.optim_args or "").replace(" ", "").split(",")):
        if option.partition("=")[0] not in options:
            raise UserError(f"{_KEY}.optim_args: {optim} ignores `{option}`. Remove it.")
    for name, option in _ADAM_OPTIONS.items():
        if name in given and option not in options:
            raise UserError(f"{_KEY}.{name}: {optim} ignores it. Remove it.")
    try:
        if extra and schedule in ("constant", "constant_with_warmup"):
            raise ValueError("it takes none")
        transformers.get_scheduler(
            schedule,
            optimizer,
            num_warmup_steps=1,
            num_training_steps=10**9,
            scheduler_specific_kwargs=extra,
        )
    except (ValueError, TypeError) as error:
        reason = first_line(error)
        raise UserError(f"{_KEY}.lr_scheduler_kwargs: wrong for {schedule}: {reason}") from None


def build_trainer(
    plan: Plan,
    trial: Trial,
    args: TrainingArguments,
    inputs: Inputs,
    *,
    steps: int,
    count_flops: Callable[[Step], float],
    further_scores: Callable[[Policy], dict[str, float]],
) -> StepTrainer:
    """Load the model, and return a trainer for a run of `steps` steps. All ranks must call it.

    `StepTrainer` describes `count_flops` and `further_scores`.
    """
    if args.n_gpu > 1:
        raise UserError(
            f"One process sees {args.n_gpu} GPUs. Start it with `detllm run` or Determined's "
            "torch_distributed launcher, or set CUDA_VISIBLE_DEVICES."
        )
    job = plan.job
    spec = inputs.model
    parallelism = open_parallelism(plan)
    parallelism.has_pictures = inputs.data.has_pictures()
    model = _load_model(plan, trial, args, inputs, parallelism)
    method = method_of(job)
    max_length = inputs.max_length + job.method_settings.added_tokens
    max_length = min(max_length, position_limit(spec.config) or max_length)
    repeats = job.method_settings.step_repeats
    trainer = StepTrainer(
        InferenceModel.of_weights(plan, trial, spec, model),
        parallelism,
        method,
        max_length=max_length,
        choose_runner=functools.partial(
            choose_runner,
            plan,
            trial,
            model,
            args,
            max_length=max_length,
            split_group=method.split,
            has_pictures=inputs.data.has_pictures(),
        ),
        count_flops=count_flops,
        further_scores=further_scores,
        args=args,
        processing_class=spec.tokenizer,
        train_dataset=Steps(method.group, inputs.data.train, plan.batch.per_step, args, repeats),
        eval_dataset=_validation_steps(plan, method, inputs.data),
        optimizer_cls_and_kwargs=parallelism.optimizer(args, steps),
    )
    # `TrainingProgress` takes the place of both.
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.remove_callback(transformers.ProgressCallback)
    return trainer


def _validation_steps(
    plan: Plan, method: type[Method], data: PreparedData
) -> Steps | dict[str, Steps] | None:
    """Return the Trainer's `eval_dataset`: one set, a dict of sets by name, or None."""
    if method.needs_whole_steps:
        size = plan.batch.per_step
    else:
        size = plan.batch.max_eval_examples * plan.dims.data
    by_name = {source.name: Steps(method.group, [source], size) for source in data.validation}
    return by_name.get("") or by_name or None  # A single validation set has the name "".


def _load_model(
    plan: Plan, trial: Trial, args: TrainingArguments, inputs: Inputs, parallelism: Parallelism
) -> transformers.PreTrainedModel:
    """Return the model to train, with any adapter, and with its weights where they will live."""
    job = plan.job
    spec = inputs.model
    spec.check_trainable(job, plan.dims)
    transformers.set_seed(args.seed)  # New weights, such as an adapter's, depend on it.
    taught = TaughtTokens() if job.lora is None else taught_tokens(job, spec, inputs.data)
    model = parallelism.load(
        lambda: spec.for_training(job, plan.precision.weights, args.device, taught), args
    )
    if inputs.data.has_pictures() and job.images.train == "none":
        freeze_holders(causal_lm_of(model))
    if job.lora is not None:
        _prepare_adapter(plan, trial, spec, model)
    if not plan.dims.splits_weights and plan.compile_options is None:
        trial.note_choice("fast_layers", *speed_up(model))
    return model


def _prepare_adapter(
    plan: Plan, trial: Trial, spec: ModelSpec, model: transformers.PreTrainedModel
) -> None:
    """Finish setting up the LoRA adapter, after the weights have been placed or sharded."""
    if not spec.location.adapter:
        plan.refuse_unapplied(unmatched_settings(model, plan.job))
    if not plan.dims.splits_weights:
        tie_factors(model, spec.resumed_from or spec.location.adapter)
    gather_rows_with_tables(model)
    if rows := rows_of(model.get_output_embeddings()):
        trial.note_choice("trained_tokens", len(rows.tokens))
        if trial.ranks.is_chief:
            first = spec.tokenizer.convert_ids_to_tokens(rows.tokens[:_NAMED_TOKENS])
            more = " and others" if len(rows.tokens) > _NAMED_TOKENS else ""
            log.info("The adapter also trains the rows of %s%s.", ", ".join(map(str, first)), more)
