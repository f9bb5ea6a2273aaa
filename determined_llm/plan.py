"""Resolves a job's precision, batch sizes, padding and parallelism for given hardware.

`detllm check`, the memory estimate and `detllm run` all start from a `Plan`. Making one reads no
model or data, starts no process group, and needs no other rank. It makes only the checks that
depend on the hardware, since `config/` has made the others. A trial is one run of a job, and a slot
is one device with its process. Example:

    plan = make_plan(job, Hardware.of_cluster(slots=8))
    plan.precision.mixed  # "bf16"
    plan.batch.per_step  # 64, unless the job sets a batch size
    plan.dims.data  # 8
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from accelerate import PartialState

from determined_llm.config.job import Job
from determined_llm.config.parallel import ParallelDims
from determined_llm.config.trainer_arguments import trainer_arguments, unused_settings
from determined_llm.config.training import ONEBIT_ADAM, recomputes_activations
from determined_llm.data.tokens.order import epoch_counts
from determined_llm.data.tokens.prepared import PreparedData
from determined_llm.models.traits import ModelTraits
from determined_llm.runtime.hardware import Hardware
from determined_llm.utils.console import log
from determined_llm.utils.errors import Outage, UserError, raise_problems

__all__ = ["BatchSizes", "Hardware", "Plan", "Precision", "make_plan", "without_gpu_settings"]

_FP8_CAPABILITY = (8, 9)
_FLASH_CAPABILITY = (8, 0)
_UPSTREAM_BATCH_SIZE = 8
_UPSTREAM_EPOCHS = 3
# The default token limits of a micro-batch. Above about 1,024, a CPU uses more memory but is no
# faster.
_MICRO_BATCH_TOKENS_ON_CPU = 1024
_MICRO_BATCH_TOKENS_ELSEWHERE = 8192
_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_UNQUANTIZED_EXPERTS = (
    "bitsandbytes quantizes linear layers only, so the experts, which are most of this model, stay "
    "unquantized."
)


class Precision(NamedTuple):
    """The dtypes of a job's weights and computation."""

    mixed: str | None
    """`bf16` or `fp16` if matrices are multiplied in that type, and None for no mixed precision."""
    weights: torch.dtype
    """The type that the weights are loaded in."""

    @property
    def products(self) -> torch.dtype:
        """Return the dtype of matrix multiplications: the autocast dtype, or else the weights'."""
        return _HALF_TYPES[self.mixed] if self.mixed else self.weights


class BatchSizes(NamedTuple):
    """The global batch size, and the limits on the micro-batches that a step is split into."""

    per_step: int
    """The examples in one optimizer step, over all slots."""
    max_examples: int
    """The most examples in one micro-batch of training."""
    max_eval_examples: int
    """The most examples in one micro-batch of validation."""
    max_tokens: int
    """The token limit of one micro-batch on one slot. A longer example is run by itself."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """The decisions that follow from a job and its hardware alone. Create one with `make_plan`.

    A "flat pass" is a padding-free forward pass, in which the examples of a micro-batch are
    concatenated. Whether a model supports that is tested after it is loaded, so the plan only says
    what to try. A "block" is one transformer layer.
    """

    job: Job
    hardware: Hardware
    dims: ParallelDims
    precision: Precision
    batch: BatchSizes
    padding: str | None
    """`none`, `longest` or `max_length`. None means a flat pass if the model allows it."""
    attention_kernels: tuple[str, ...]
    """The attention kernels to try in a flat pass, in this order."""
    compile_options: dict[str, str] | None
    """The options for `torch.compile` if the job asks for compiled blocks, and otherwise None."""
    fuses_by_default: bool
    """Whether to compile the blocks and the loss even if the job does not ask for it, provided that
    a test on the loaded model shows the same results."""
    optimizer: str
    """The optimizer's name, as in `training.optim`."""
    recomputes_activations: bool
    """Whether activation checkpointing is on."""
    offloads_activations: bool
    """Whether the activations that checkpointing keeps are moved to host memory."""
    is_resumed: bool
    """Whether the run resumes from a checkpoint."""

    @property
    def device(self) -> torch.device:
        """Return this rank's device. Use it only after the `TrainingArguments` have been built."""
        return torch.device("cpu") if self.hardware.is_cpu else PartialState().device

    def autocast(self) -> torch.autocast:
        """Return the autocast context. It is disabled without mixed precision, and on XLA."""
        enabled = bool(self.precision.mixed) and not self.hardware.is_xla
        return torch.autocast(self.device.type, self.precision.products, enabled=enabled)

    def refuse_unapplied(self, problems: Iterable[str]) -> None:
        """Raise UserError for `problems`, or only log them as warnings if the run is resumed.

        `problems` are error messages about settings that have no effect. An earlier release may
        have accepted those settings when the run began, and a resume is not allowed to change them.
        """
        if not self.is_resumed:
            raise_problems(list(problems))
        for problem in problems:
            log.warning("%s", problem.removesuffix(" Remove it."))

    @property
    def max_steps(self) -> int:
        """Return `training.max_steps`, or 0 if the number of epochs sets the run's length."""
        return max(self.job.training.get("max_steps", 0), 0)

    def total_steps(self, data: PreparedData) -> int:
        """Return the number of optimizer steps in the whole run on this data.

        Raise UserError if `dataloader_drop_last` would leave an epoch without a step.
        """
        training = self.job.training
        sizes = [len(source.part) for source in data.train]
        weights = [source.weight for source in data.train]
        examples = sum(epoch_counts(sizes, weights))
        rounded = math.floor if training.get("dataloader_drop_last") else math.ceil
        batches_per_epoch = rounded(examples / self.batch.per_step)
        if not batches_per_epoch:
            raise UserError(
                "hyperparameters.training.dataloader_drop_last: the data is smaller than one step. "
                "Remove it, or lower global_batch_size."
            )
        if self.max_steps:
            if "num_train_epochs" in training:
                log.info("training.max_steps sets the length, in place of num_train_epochs.")
            return self.max_steps
        steps_per_epoch = batches_per_epoch * self.job.method_settings.step_repeats
        return math.ceil(training.get("num_train_epochs", _UPSTREAM_EPOCHS) * steps_per_epoch)

    def warnings(self, traits: ModelTraits) -> list[str]:
        """Return warnings about ignored or surprising settings, for a model with these traits."""
        job = self.job
        found = list(unused_settings(job))
        if traits.has_experts and job.base_model.quantization:
            found.append(_UNQUANTIZED_EXPERTS)
        losses = []
        if traits.router_weight(job.spec):
            losses.append("The router loss of a mixture of experts")
        if job.method_settings.loss_over_micro_batch:
            losses.append(job.method_settings.loss_over_micro_batch)
        for loss in losses:
            found.append(
                f"{loss} is taken over each micro-batch, so the result depends on the number of "
                "slots and on `micro_batch_tokens`."
            )
        return found

    def trainer_arguments(
        self, steps: int, reported: dict[str, bool], on_cluster: bool
    ) -> dict[str, object]:
        """Return the keyword arguments for `TrainingArguments`: defaults, then `job.training`.

        `steps` is from `total_steps`, and `reported` from `Job.validation_metrics`. Settings that
        do not suit the job's validation data, or a cluster, raise UserError.
        """
        hardware_defaults = {}
        if self.hardware.is_cpu:
            hardware_defaults["use_cpu"] = True
        if self.precision.mixed:
            hardware_defaults[self.precision.mixed] = True
        return trainer_arguments(
            self.job,
            steps,
            reported,
            on_cluster=on_cluster,
            hardware_defaults=hardware_defaults,
            refuse_unapplied=self.refuse_unapplied,
        )


def make_plan(job: Job, hardware: Hardware, step_size: int | None = None) -> Plan:
    """Return the plan of a validated job, or raise UserError if it cannot run on the hardware.

    Pass `step_size` only when resuming. It is the global batch size that the run had before, and is
    kept even if the number of slots has changed, unless the job sets `global_batch_size`.

    A job that would run its model on CPUs because torch cannot use the GPUs here is refused. On a
    cluster the error is an `Outage`, which is retried.
    """
    training = job.training
    if job.uses_cpu:
        hardware = Hardware(hardware.slots)
    _refuse_unusable_gpus(job, hardware)
    dims = ParallelDims.of(job, hardware.slots)
    mixed = _mixed_precision(job, hardware)
    can_flash = bool(mixed) and hardware.cuda_capability >= _FLASH_CAPABILITY
    problems = _hardware_problems(job, hardware, can_flash)
    raise_problems([f"hyperparameters.{problem}" for problem in problems])

    batch = _batch_sizes(job, hardware, dims, step_size)
    if problem := job.method_settings.step_size_problem(batch.per_step):
        raise UserError(problem)

    may_compile = training.get("torch_compile", True)
    checkpointing_options = (
        training.get("activation_checkpointing_kwargs")
        or training.get("gradient_checkpointing_kwargs")
        or {}
    )
    return Plan(
        job=job,
        hardware=hardware,
        dims=dims,
        precision=Precision(mixed, _weights_type(job, dims, mixed)),
        batch=batch,
        padding=_padding(job, hardware, dims),
        attention_kernels=_attention_kernels(job, hardware, can_flash),
        compile_options=_compile_options(job),
        fuses_by_default=hardware.is_cuda and may_compile and dims.stage is None,
        optimizer=training.get("optim", "adamw_torch_fused"),
        recomputes_activations=recomputes_activations(training),
        offloads_activations=bool(checkpointing_options.get("offload")),
        is_resumed=step_size is not None,
    )


def _refuse_unusable_gpus(job: Job, hardware: Hardware) -> None:
    """Raise if there are GPUs for this job, but it would run its model on CPUs."""
    gpus = hardware.unusable_gpus
    if gpus is None:
        return
    engine = job.engine.spec if "engine" in job.spec.optional else None
    if gpus.are_assigned and (job.spec.method or (engine and engine.reads_model_files)):
        # The cluster retries an outage, and another agent (node) may have a working driver.
        raise Outage(
            f"This trial holds {gpus.number} GPUs here, which torch cannot use. {gpus.advice} Or "
            "use a resource pool of CPUs."
        )
    # A server that the job starts may have its own torch, which can use the GPUs.
    if job.spec.method or (engine and not engine.is_remote):
        setting = "`training.use_cpu: true` or " if job.spec.method else ""
        raise UserError(
            f"This machine has a GPU that torch cannot use. {gpus.advice} To run on the CPU "
            f'instead, set {setting}CUDA_VISIBLE_DEVICES="".'
        )


def _mixed_precision(job: Job, hardware: Hardware) -> str | None:
    """Return "fp16", "bf16" or None. The default is bf16 if available, else fp16 on CUDA."""
    training = job.training
    fp16_by_default = hardware.is_cuda and not hardware.has_bf16 and "bf16" not in training
    if training.get("fp16", fp16_by_default):
        return "fp16"
    if training.get("bf16", hardware.has_bf16):
        return "bf16"
    return None


def _weights_type(job: Job, dims: ParallelDims, mixed: str | None) -> torch.dtype:
    if job.model and job.model.dtype:
        return getattr(torch, job.model.dtype)
    # Weights that are trained stay in fp32, since small updates vanish in half precision.
    is_frozen = job.lora is not None or not job.spec.method
    if mixed and (is_frozen or dims.stage is not None):  # ZeRO keeps its own fp32 copy.
        return _HALF_TYPES[mixed]
    return torch.float32


def _batch_sizes(
    job: Job, hardware: Hardware, dims: ParallelDims, earlier_step_size: int | None
) -> BatchSizes:
    per_device = job.training.get("per_device_train_batch_size")
    per_device_eval = job.training.get("per_device_eval_batch_size")
    micro_batches = job.training.get("gradient_accumulation_steps", 1) * hardware.slots
    default_step_size = (per_device or _UPSTREAM_BATCH_SIZE) * micro_batches
    per_step = job.global_batch_size or earlier_step_size or default_step_size
    # Scale the limits by the sequence-parallel size, since such a group of slots runs one joint
    # micro-batch with the examples of all its members.
    max_examples = (per_device or math.ceil(per_step / micro_batches)) * dims.sequence
    max_eval_examples = per_device_eval * dims.sequence if per_device_eval else max_examples

    tokens = _MICRO_BATCH_TOKENS_ON_CPU if hardware.is_cpu else _MICRO_BATCH_TOKENS_ELSEWHERE
    return BatchSizes(per_step, max_examples, max_eval_examples, job.micro_batch_tokens or tokens)


def _padding(job: Job, hardware: Hardware, dims: ParallelDims) -> str | None:
    if job.padding:
        return job.padding
    attention = job.model.attention if job.model else None
    if attention == "flash" or dims.sequence > 1:
        return "none"
    if hardware.is_xla:  # XLA compiles again for each new shape.
        return "max_length"
    return "longest" if attention == "eager" else None


def _attention_kernels(job: Job, hardware: Hardware, can_flash: bool) -> tuple[str, ...]:
    """Return the kernels to try. `varlen` is flash attention over examples of different lengths."""
    if job.model and job.model.attention:
        return ("varlen",) if job.model.attention == "flash" else ()
    if can_flash:
        return ("varlen", "flex")
    # On an older card, FlexAttention uses no tensor cores, while SDPA on each example does.
    return ("flex",) if hardware.cuda_capability >= _FLASH_CAPABILITY else ()


def _compile_options(job: Job) -> dict[str, str] | None:
    if not job.training.get("torch_compile"):
        return None
    options = {}
    for name in ("backend", "mode"):
        if value := job.training.get(f"torch_compile_{name}"):
            options[name] = value
    return options


def _hardware_problems(job: Job, hardware: Hardware, can_flash: bool) -> Iterator[str]:
    training = job.training
    if job.fp8 and hardware.cuda_capability < _FP8_CAPABILITY:
        yield "fp8: it needs a GPU of compute capability 8.9 or more (Ada, Hopper). Remove it."
    if job.model and job.model.attention == "flash" and not can_flash:
        yield (
            "model.attention: flash needs bf16 or fp16 on a GPU of compute capability 8.0 or "
            "more. Remove it."
        )
    if training.get("optim") == ONEBIT_ADAM and hardware.slots == 1:
        yield "training.optim: one slot sends nothing to compress. Use more, or AdamW."
    if not hardware.is_cpu:
        if training.get("bf16") and not hardware.has_bf16:
            yield "training.bf16: this device lacks it. Use `fp16: true`."
        return
    for name in filter(training.get, ("fp16", "tf32")):
        yield f"training.{name}: it needs a GPU, and this job runs on CPUs. Remove it."
    if training.get("use_cpu") is False:
        yield "training.use_cpu: it is false, and no accelerator is visible here."
    if training.get("optim", "").startswith("paged"):
        yield "training.optim: nothing is paged on a CPU. Drop the `paged_` prefix."


def without_gpu_settings(job: Job) -> Job:
    """Return a copy of the job that is forced onto CPUs, without the settings that need a GPU.

    This lets a job that is meant for a cluster be checked on a machine without GPUs.
    """
    needs_gpu = ("fp16", "bf16", "tf32", "ddp_backend")
    training = {name: value for name, value in job.training.items() if name not in needs_gpu}
    training["use_cpu"] = True
    if optimizer := job.training.get("optim"):
        training["optim"] = optimizer.removeprefix("paged_").replace("adamw_32bit", "adamw_torch")
    model = job.model
    if model and model.attention == "flash":
        model = model.model_copy(update={"attention": None})
    return job.model_copy(update={"training": training, "fp8": False, "model": model})
