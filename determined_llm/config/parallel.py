"""How a job's slots share its work, and which backend does that."""

import dataclasses

from determined_llm.config.deepspeed_config import DeepSpeed
from determined_llm.config.job import Job
from determined_llm.config.training_options import ONEBIT_ADAM, freeze_step


@dataclasses.dataclass(frozen=True)
class ParallelDims:
    data: int
    """Groups of slots that get different examples."""
    tensor: int = 1
    """Slots in a group, each of which holds a part of every layer."""
    backend: str = "ddp:Parallelism"
    """`module:Class` in `parallel/`."""
    sequence = 1
    stage: int | None = None
    """ZeRO's: 1 shards the optimizer's state, 2 the gradients too, 3 the weights too."""
    offloaded: tuple[str, ...] = ()
    freeze_step: int | None = None
    """From which 1-bit Adam compresses."""

    @classmethod
    def of(cls, job: Job, slots: int) -> "ParallelDims":
        if zero := DeepSpeed.of(job):
            offloaded = tuple(filter(zero.offloads, ("optimizer", "param")))
            tensor = zero.tensor_parallel
            return cls(slots // tensor, tensor, "deepspeed:ZeRO", zero.stage, offloaded)
        if job.training.get("optim") == ONEBIT_ADAM:
            return cls(slots, backend="onebit:OneBit", freeze_step=freeze_step(job.training))
        return cls(1, tensor=slots) if job.engine.spec.splits_model else cls(slots)

    @property
    def shards_weights(self) -> bool:
        return self.stage == 3

    @property
    def splits_weights(self) -> bool:
        """Whether no rank can run the model alone."""
        return self.shards_weights or self.tensor > 1
