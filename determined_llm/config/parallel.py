"""How a job's slots share its work, and which backend does that."""

import dataclasses
from collections.abc import Iterator

from determined_llm.config.deepspeed_config import DeepSpeed
from determined_llm.config.job import Job
from determined_llm.config.training_options import MUON, ONEBIT_ADAM, freeze_step, muon_options

# Those that are known to work on distributed tensors, and whose state can be divided anew.
_FOR_FSDP = ("adamw_torch", "adamw_torch_fused", "sgd", MUON)


@dataclasses.dataclass(frozen=True)
class ParallelDims:
    data: int
    """Groups of slots that get different examples."""
    tensor: int = 1
    """Slots in a group, each of which holds a part of every layer."""
    backend: str = "ddp:Parallelism"
    """`module:Class` in `parallel/`."""
    stage: int | None = None
    """ZeRO's: 1 shards the optimizer's state, 2 the gradients too, 3 the weights too."""
    offloaded: tuple[str, ...] = ()
    freeze_step: int | None = None
    """From which 1-bit Adam compresses."""
    muon: dict[str, float] | None = None
    """Its options, if it is the optimizer."""
    sequence: int = 1
    """Slots in a group, each of which runs a part of every sequence."""
    shard: int | None = None
    """Under FSDP2, the slots that hold one copy of the weights between them."""
    expert: int = 1
    """Those of them that hold one copy of the experts."""

    @classmethod
    def of(cls, job: Job, slots: int) -> "ParallelDims":
        if zero := DeepSpeed.of(job):
            offloaded = tuple(filter(zero.offloads, ("optimizer", "param")))
            tensor = zero.tensor_parallel
            return cls(slots // tensor, tensor, "deepspeed:ZeRO", zero.stage, offloaded)
        if job.training.get("optim") == ONEBIT_ADAM:
            return cls(slots, backend="onebit:OneBit", freeze_step=freeze_step(job.training))
        if job.engine.spec.splits_model:
            return cls(1, tensor=slots)
        parallel = job.parallel
        muon = muon_options(job.training) if job.training.get("optim") == MUON else None
        dims = cls(max(slots // parallel.sequence, 1), sequence=parallel.sequence, muon=muon)
        if not job.training.get("fsdp"):
            return dims
        shard = parallel.shard or slots
        return dataclasses.replace(dims, backend="fsdp:FSDP", shard=shard, expert=parallel.expert)

    @property
    def shards_weights(self) -> bool:
        return self.stage == 3 or self.shard is not None

    @property
    def splits_weights(self) -> bool:
        """Whether no rank can run the model alone."""
        return self.shards_weights or self.tensor > 1

    def recorded_settings(self) -> dict[str, object]:
        """Return the parallel settings that a resume must not change, under their stored keys."""
        tensor = None if self.stage is None else self.tensor
        return {"ZeRO stage": self.stage, "autotp_size": tensor}

    def can_hold(self, quantization: str) -> bool:
        return not self.splits_weights or bool(self.shard and quantization in ("nf4", "fp4"))


def parallel_problems(job: Job, slots: int) -> list[str]:
    problems = [*_group_problems(job, slots), *(_fsdp_problems(job) if _uses_fsdp(job) else ())]
    return [f"hyperparameters.{problem}" for problem in problems]


def _uses_fsdp(job: Job) -> bool:
    return bool(job.training.get("fsdp"))


def _uses_deepspeed(job: Job) -> bool:
    return bool(job.training.get("deepspeed") or job.deepspeed)


def _group_problems(job: Job, slots: int) -> Iterator[str]:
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


def _fsdp_problems(job: Job) -> Iterator[str]:
    if _uses_deepspeed(job):
        yield "training.fsdp: DeepSpeed would shard the weights too. Remove one of the two."
    if (optimizer := job.training.get("optim", "adamw_torch")) not in _FOR_FSDP:
        yield f"training.optim: {optimizer} cannot be sharded. Use {', '.join(_FOR_FSDP)}."
    if job.model and job.model.quantization == "int8":
        yield "model.quantization: int8 weights cannot be sharded. Use nf4."
    if job.fp8:
        yield "fp8: it replaces layers that FSDP2 has sharded. Remove one of the two."
    for key in ("ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_broadcast_buffers"):
        if job.training.get(key) is not None:
            yield f"training.{key}: it has no effect under FSDP2. Remove it."
