"""Puts a plan, a model and data together as a Trainer."""

import datetime
import functools
import pkgutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers import Trainer, TrainingArguments
from transformers.integrations import get_reporting_integration_callbacks

from determined_llm.config.job import Job
from determined_llm.data.encoding import IGNORE
from determined_llm.data.prepared import PreparedData
from determined_llm.forward.fast_layers import speed_up
from determined_llm.models.adapters import unmatched_settings
from determined_llm.models.loading import ModelSpec, causal_lm_of
from determined_llm.models.vocabulary import untrained_tokens
from determined_llm.parallel.ddp import Parallelism
from determined_llm.plan import Plan
from determined_llm.runtime.launch import Ranks
from determined_llm.runtime.trial import Trial
from determined_llm.training.methods import Method
from determined_llm.training.steps import Steps
from determined_llm.training.trainer import StepTrainer
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError, first_line

_PATH = "hyperparameters.training"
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
    model = parallelism.load(
        lambda: spec.for_training(job, plan.precision.weights, args.device), args
    )
    if job.lora is not None and not spec.location.adapter:
        plan.refuse_unapplied(unmatched_settings(model, job))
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
    _warn_of_untrained_tokens(plan, trainer)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.remove_callback(transformers.ProgressCallback)
    return trainer


def _warn_of_untrained_tokens(plan: Plan, trainer: StepTrainer) -> None:
    """A frozen output layer cannot single such a token out, so the model would never stop."""
    model, tokenizer = trainer.model, trainer.processing_class
    head = model.get_output_embeddings()
    if head is None or any(weight.requires_grad for weight in head.parameters()):
        return
    sequences = [each for group in trainer.train_dataset[0].groups for each in group.sequences]
    learned = [sequence.labels[sequence.labels != IGNORE].tolist() for sequence in sequences]
    special = tokenizer.added_tokens_decoder.keys()
    untrained = set(untrained_tokens(model, sorted(special & set().union(*learned))))
    if plan.job.dataset.chat_template:  # The base was not tuned with it.
        own_ends = {tokenizer.eos_token_id, *np.ravel(model.generation_config.eos_token_id)}
        untrained |= (special & {tokens[-1] for tokens in learned if tokens}) - own_ends
    if untrained and trainer.is_world_process_zero():
        log.warning(
            "The base model seems never to have learned %s, and LoRA leaves its output layer "
            "frozen, so answers may never end. Add `lora.modules_to_save: [%s]`, or start from "
            "the model's instruct version.",
            " and ".join(tokenizer.convert_ids_to_tokens(sorted(untrained))),
            next(name for name, layer in causal_lm_of(model).named_modules() if layer is head),
        )
