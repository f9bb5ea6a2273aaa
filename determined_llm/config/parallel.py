"""The config sections `parallel` and `deepspeed`, and their validation.

A slot is one device with its process (one rank). `ParallelDims.of` reads all the settings that
choose among DDP, FSDP2, 1-bit Adam and DeepSpeed, and returns the resulting layout.
"""

import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import pydantic

from determined_llm.config.engines import EngineConfig
from determined_llm.config.fields import Count, Section
from determined_llm.config.model import ModelConfig
from determined_llm.config.training import MUON, ONEBIT_ADAM, Padding, freeze_step, muon_options
from determined_llm.utils.errors import UserError, near_match, raise_problems
from determined_llm.utils.libraries import is_deferred, require
from determined_llm.utils.trees import flatten, merged

# These optimizers are known to work on DTensors, and their state can be resharded.
_OPTIMIZERS_FOR_FSDP = ("adamw_torch", "adamw_torch_fused", "sgd", MUON)
_DEEPSPEED = "hyperparameters.training.deepspeed"
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
# The config keys that a job accepts. Others are rejected, as DeepSpeed silently ignores unknown
# keys.
_DEEPSPEED_KEYS = {
    *_BATCH_KEYS, "gradient_clipping", "zero_optimization", "steps_per_print",
    "wall_clock_breakdown", "communication_data_type", "data_types.grad_accum_dtype",
    "tensor_parallel.autotp_size", "bf16.enabled", "fp16.enabled", "fp16.loss_scale",
    "fp16.loss_scale_window", "fp16.initial_scale_power", "fp16.hysteresis", "fp16.min_loss_scale",
    "zero_allow_untested_optimizer",
}  # fmt: skip
# Name prefixes of the elementwise optimizers. Only these work with ZeRO, which gives the optimizer
# flattened slices of the parameters.
_OPTIMIZERS_FOR_ZERO = (
    "adamw_torch", "adamw_8bit", "adamw_bnb", "lion_", "paged_", "sgd", "adagrad",
)  # fmt: skip


class Parallel(Section):
    """How the slots of a training job are grouped.

    Each size must divide the number of slots. None of them changes what is learned.
    """

    sequence: Count = 1
    """Each sequence is split over this many slots."""
    expert: Count = 1
    """With `training.fsdp`, the experts of a mixture of experts are spread over this many slots."""
    shard: Count | None = None
    """With `training.fsdp`, one copy of the weights is spread over this many slots. By default it
    is spread over all. With the number of slots in a node, each node holds one copy."""


class JobForParallelism(Protocol):
    """The parts of a `Job` that this module reads. `Job` documents them."""

    model: ModelConfig | None
    teacher: ModelConfig | None
    lora: dict[str, Any] | None
    training: dict[str, Any]
    deepspeed: dict[str, Any] | None
    parallel: Parallel
    engine: EngineConfig
    global_batch_size: int | None
    padding: Padding | None
    mlp_tile_tokens: int | None
    fp8: bool

    @property
    def has_reference(self) -> bool:
        """Whether the loss needs a reference model, which is the model before training."""


@dataclasses.dataclass(frozen=True)
class ParallelDims:
    """How a job's slots are grouped, and which backend runs them.

    For example, 8 slots with `parallel.sequence: 2` give `data=4, sequence=2`.
    """

    data: int
    """The data-parallel size: the number of groups of slots that each get different examples."""
    tensor: int = 1
    """The tensor-parallel size: the number of slots that each hold a part of every layer."""
    backend: str = "ddp:Parallelism"
    """The class that distributes the model, as `module:Class` in `parallel/`."""
    stage: int | None = None
    """DeepSpeed's ZeRO stage, or None without DeepSpeed.

    0 shards nothing, 1 the optimizer's state, 2 the gradients too, and 3 the weights too."""
    offloaded: tuple[str, ...] = ()
    """What DeepSpeed keeps in host memory: `optimizer`, `param`, both or neither."""
    freeze_step: int | None = None
    """The step from which 1-bit Adam compresses its communication, or None if the job sets none."""
    muon: dict[str, float] | None = None
    """Muon's options if Muon is the optimizer, and otherwise None."""
    sequence: int = 1
    """The sequence-parallel size: the number of slots that each run a part of every sequence."""
    shard: int | None = None
    """The number of slots that FSDP2 shards one copy of the weights over, or None without FSDP2."""
    expert: int = 1
    """The expert-parallel size: the number of slots that one copy of the experts is spread over."""

    @classmethod
    def of(cls, job: JobForParallelism, slots: int) -> "ParallelDims":
        """Return how the job's settings group the given number of slots."""
        if deepspeed := DeepSpeed.of(job):
            return cls(
                data=slots // deepspeed.tensor_parallel,
                tensor=deepspeed.tensor_parallel,
                backend="deepspeed:ZeRO",
                stage=deepspeed.stage,
                offloaded=tuple(filter(deepspeed.offloads, ("optimizer", "param"))),
            )
        optimizer = job.training.get("optim")
        if optimizer == ONEBIT_ADAM:
            return cls(data=slots, backend="onebit:OneBit", freeze_step=freeze_step(job.training))
        if job.engine.spec.splits_model:
            return cls(data=1, tensor=slots)
        parallel = job.parallel
        dims = cls(
            data=max(slots // parallel.sequence, 1),
            sequence=parallel.sequence,
            muon=muon_options(job.training) if optimizer == MUON else None,
        )
        if not _uses_fsdp(job):
            return dims
        shard = parallel.shard or slots
        return dataclasses.replace(dims, backend="fsdp:FSDP", shard=shard, expert=parallel.expert)

    @property
    def shards_weights(self) -> bool:
        """Return whether ZeRO-3 or FSDP2 stores the weights in shards, and gathers them for use."""
        return self.stage == 3 or self.shard is not None

    @property
    def splits_weights(self) -> bool:
        """Return whether the weights are sharded or tensor-parallel, so no rank can run alone."""
        return self.shards_weights or self.tensor > 1

    def recorded_settings(self) -> dict[str, object]:
        """Return the parallel settings that a resume must not change, under their stored keys."""
        tensor = None if self.stage is None else self.tensor
        return {"ZeRO stage": self.stage, "autotp_size": tensor}

    def can_hold(self, quantization: str) -> bool:
        """Return whether this layout supports the quantization `nf4`, `fp4` or `int8`.

        If every rank holds the whole model, all three work. FSDP2 supports only the 4-bit types.
        ZeRO-3 and tensor parallelism support none.
        """
        return not self.splits_weights or bool(self.shard and quantization in ("nf4", "fp4"))


def problems(job: JobForParallelism, slots: int) -> list[str]:
    """Validate `parallel` and the FSDP2 settings, and return an error message for each mistake.

    DeepSpeed's config is validated separately, by `DeepSpeed.check`.
    """
    found = list(_group_problems(job, slots))
    if _uses_fsdp(job):
        found += _fsdp_problems(job)
    return [f"hyperparameters.{problem}" for problem in found]


def _uses_fsdp(job: JobForParallelism) -> bool:
    return bool(job.training.get("fsdp"))


def _uses_deepspeed(job: JobForParallelism) -> bool:
    return bool(job.training.get("deepspeed") or job.deepspeed)


def _group_problems(job: JobForParallelism, slots: int) -> Iterator[str]:
    parallel = job.parallel
    sizes = parallel.model_dump(exclude_defaults=True)
    for key, size in sizes.items():
        if key != "sequence" and not _uses_fsdp(job):
            yield f"parallel.{key}: it needs FSDP2. Add `training.fsdp: true`."
        elif slots % size:
            yield f"parallel.{key}: {size} does not divide {slots} slot(s). Change one."
    if parallel.shard and parallel.shard % parallel.expert:
        yield f"parallel.expert: it must divide `parallel.shard`, {parallel.shard}. Change one."
    if "sequence" in sizes and (_uses_deepspeed(job) or job.training.get("optim") == ONEBIT_ADAM):
        yield "parallel.sequence: it works with DDP or FSDP2, not DeepSpeed or 1-bit Adam."
    if job.teacher and job.teacher.quantization == "int8" and _uses_fsdp(job):
        yield "teacher.quantization: int8 weights cannot be sharded. Use nf4."
    if "sequence" in sizes and job.padding not in (None, "none"):
        yield "parallel.sequence: it splits unpadded batches. Remove it, or `padding`."
    if job.mlp_tile_tokens and ("expert" in sizes or _uses_deepspeed(job)):
        yield (
            "mlp_tile_tokens: under DeepSpeed or `parallel.expert`, ranks with more tiles would "
            "wait for the others. Remove it."
        )
    if "expert" in sizes and job.training.get("fp16"):
        yield "parallel.expert: fp16's loss scale cannot span spread experts. Use bf16."


def _fsdp_problems(job: JobForParallelism) -> Iterator[str]:
    if _uses_deepspeed(job):
        yield "training.fsdp: DeepSpeed would shard the weights too. Remove one of the two."
    optimizer = job.training.get("optim", "adamw_torch")
    if optimizer not in _OPTIMIZERS_FOR_FSDP:
        usable = ", ".join(_OPTIMIZERS_FOR_FSDP)
        yield f"training.optim: {optimizer} cannot be sharded. Use {usable}."
    if job.model and job.model.quantization == "int8":
        yield "model.quantization: int8 weights cannot be sharded. Use nf4."
    if job.fp8:
        yield "fp8: it replaces layers that FSDP2 has sharded. Remove one of the two."
    for key in ("ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_broadcast_buffers"):
        if job.training.get(key) is not None:
            yield f"training.{key}: it has no effect under FSDP2. Remove it."


class DeepSpeed:
    """A job's DeepSpeed config: `training.deepspeed`, overridden by the section `deepspeed`.

    `training.deepspeed` is a mapping, or the path of a JSON file. The constructor reads that file,
    and raises UserError if it cannot. `values` is the merged config, `stage` the ZeRO stage, and
    `tensor_parallel` the tensor-parallel size.
    """

    def __init__(self, job: JobForParallelism) -> None:
        self._job = job
        given = job.training.get("deepspeed") or {}
        # Error messages begin with the place where the user has to look.
        self._source = given if isinstance(given, str) else _DEEPSPEED
        base = _read_deepspeed_file(given) if isinstance(given, str) else given
        self.values = merged(base, job.deepspeed or {})
        self._flat = flatten(self.values)
        self.stage = self._flat.get("zero_optimization.stage", 0)
        self.tensor_parallel = self._flat.get("tensor_parallel.autotp_size", 1)

    @classmethod
    def of(cls, job: JobForParallelism) -> "DeepSpeed | None":
        """Return the job's DeepSpeed config, or None if the job does not train with DeepSpeed."""
        return cls(job) if _uses_deepspeed(job) else None

    def offloads(self, what: str) -> bool:
        """Return whether `what`, which is `optimizer` or `param`, is moved off the device."""
        return self._offload_device(what) != "none"

    def _offload_device(self, what: str) -> object:
        return self._flat.get(f"zero_optimization.offload_{what}.device", "none")

    def complete(self) -> dict[str, Any]:
        """Return the config for the Trainer: the user's values, with ours where a job needs them.

        The Trainer fills in each `auto` from its arguments.
        """
        ours = {
            # Leave the total out. DeepSpeed derives it, and counts a tensor-parallel group once.
            "train_batch_size": None,
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": "auto",
            "gradient_clipping": "auto",
            "bf16": {"enabled": "auto"},
            "fp16": {"enabled": "auto"},
            # Keep the job's optimizer. Otherwise offloading replaces it with DeepSpeed's CPU
            # optimizer, which must be compiled first.
            "zero_force_ds_cpu_optimizer": False,
            # Gather the weights on saving. Otherwise a ZeRO-3 checkpoint holds only shards.
            "zero_optimization": {
                "stage": self.stage,
                "stage3_gather_16bit_weights_on_model_save": True,
            },
        }
        config = merged(self.values, ours)
        return {key: value for key, value in config.items() if value is not None}

    def check(self, slots: int) -> None:
        """Raise UserError if DeepSpeed is missing, or the config is malformed or unsuitable.

        If the job sets `use_cpu`, this also sets the environment variable `DS_ACCELERATOR`, unless
        it is already set.
        """
        require("deepspeed", _DEEPSPEED)
        if is_deferred("deepspeed"):  # A pipeline's driver leaves these checks to the stage.
            return
        if self._job.training.get("use_cpu"):  # DeepSpeed reads this once, on import.
            os.environ.setdefault("DS_ACCELERATOR", "cpu")
        # The later checks rely on a config that is well formed.
        raise_problems([f"{self._source}: {text}" for text in self._form_problems()])
        found = [*self._values_that_the_job_sets(), *self._unsupported_combinations(slots)]
        raise_problems([f"{self._source}: {text}" for text in found])

    def _form_problems(self) -> Iterator[str]:
        """Yield an error message for each unsupported key or malformed value in the config."""
        from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

        for section in sorted({"optimizer", "scheduler"} & self.values.keys()):
            yield f"{section}: it would replace the one under `training`. Remove it."
        sections = {*_DEEPSPEED_KEYS, "optimizer", "scheduler"}
        for key in self._flat:
            if key not in _DEEPSPEED_KEYS and key.partition(".")[0] not in sections:
                hint = near_match(key, _DEEPSPEED_KEYS) or " Remove it."
                yield f"{key}: not applied by jobs.{hint}"
        if type(self.tensor_parallel) is not int or self.tensor_parallel < 1:
            yield f"tensor_parallel.autotp_size: expected 1 or more, got {self.tensor_parallel!r}."
        zero = self.values.get("zero_optimization", {})
        if type(self.stage) is not int or not isinstance(zero, dict):
            yield "zero_optimization: expected a mapping with a `stage` of 0, 1, 2 or 3."
            return
        try:
            DeepSpeedZeroConfig(**zero)
        except pydantic.ValidationError as error:
            for found in error.errors():
                key = ".".join(["zero_optimization", *map(str, found["loc"])])
                yield f"{key}: {found['msg']}, got {found['input']!r}. Correct it."

    def _values_that_the_job_sets(self) -> Iterator[str]:
        """Yield a problem for each value in the config that differs from the job's own."""
        for key, (job_key, job_value) in self._counterparts_in_the_job().items():
            if self._flat.get(key, "auto") not in ("auto", job_value):
                yield f"{key}: {self._flat[key]!r} conflicts with the job. Set `{job_key}` alone."
        if self._flat.get("zero_optimization.stage3_gather_16bit_weights_on_model_save") is False:
            yield "stage3_gather_16bit_weights_on_model_save: results need it. Remove the key."

    def _counterparts_in_the_job(self) -> dict[str, tuple[str, object]]:
        """Map each DeepSpeed key that duplicates a job setting to that setting's key and value."""

        def in_training(name: str, default: object = None) -> tuple[str, object]:
            return f"training.{name}", self._job.training.get(name, default)

        return {
            "train_batch_size": ("global_batch_size", self._job.global_batch_size),
            "train_micro_batch_size_per_gpu": in_training("per_device_train_batch_size"),
            "gradient_accumulation_steps": in_training("gradient_accumulation_steps"),
            "gradient_clipping": in_training("max_grad_norm", default=1.0),
            "bf16.enabled": in_training("bf16"),
            "fp16.enabled": in_training("fp16", default=False),
        }

    def _unsupported_combinations(self, slots: int) -> Iterator[str]:
        job = self._job
        is_tensor_parallel = self.tensor_parallel > 1
        optimizer = job.training.get("optim", "adamw_torch")
        needs_elementwise = self.stage or is_tensor_parallel or optimizer == MUON
        if optimizer == ONEBIT_ADAM:
            yield "1-bit Adam needs the whole momentum on each rank, and ZeRO splits it. Keep one."
        elif needs_elementwise and not optimizer.startswith(_OPTIMIZERS_FOR_ZERO):
            yield f"{optimizer} needs whole matrices, and would get slices. Use AdamW or Lion."
        if self.offloads("optimizer") and ("8bit" in optimizer or "paged" in optimizer):
            yield f"offload_optimizer holds fp32 state, which {optimizer} lacks. Keep one."
        for what, first_stage in (("optimizer", 1), ("param", 3)):
            if self.offloads(what) and self.stage < first_stage:
                yield f"offload_{what} does nothing in stage {self.stage}. Use stage {first_stage}."
            if self._offload_device(what) == "nvme":
                yield f"offload_{what}.device: state on NVMe is not checkpointed. Use cpu."
        if slots % self.tensor_parallel:
            yield f"autotp_size {self.tensor_parallel} does not divide {slots} slot(s). Change one."
        if is_tensor_parallel and (self.stage == 3 or job.lora is not None or job.has_reference):
            yield (
                "tensor parallelism works neither with ZeRO-3 nor with LoRA or a reference model, "
                "as in DPO. Remove one."
            )
        need_whole_weights = {
            "`model.quantization`": job.model and job.model.quantization,
            "an int8 `teacher`": job.teacher and job.teacher.quantization == "int8",
            "`training.torch_compile`": job.training.get("torch_compile"),
        }
        for name, is_used in need_whole_weights.items():
            if is_used and (is_tensor_parallel or self.stage == 3):
                yield f"{name} needs whole weights on each rank. Use ZeRO-2."
        overridden = {"fp8": job.fp8, "model.dtype": job.model and job.model.dtype}
        for name, is_used in overridden.items():
            if is_used:
                yield f"DeepSpeed would override `{name}`. Use `training.bf16` or `fp16`."


def _read_deepspeed_file(name: str) -> dict[str, Any]:
    try:
        values = json.loads(Path(name).read_bytes())
    except OSError as error:
        raise UserError(
            f"{_DEEPSPEED}: cannot read {name}: {error.strerror}. Check the path."
        ) from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name}: not valid JSON ({error}). Correct it.") from None
    if not isinstance(values, dict) or not values:
        raise UserError(f"{name}: expected a JSON object with DeepSpeed's settings.")
    return values
