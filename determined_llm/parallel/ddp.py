"""Where weights live. This base class keeps a whole copy on each rank, under DDP."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import PreTrainedModel, Trainer, TrainingArguments

from determined_llm.callback.resharding import innermost
from determined_llm.config.job import Job
from determined_llm.config.parallel import ParallelDims


class Parallelism:
    """Every rank makes the same calls. A backend overrides what it does differently."""

    def __init__(self, job: Job, dims: ParallelDims) -> None:
        self.job, self.dims = job, dims

    def trainer_arguments(self) -> dict[str, object]:
        """Those that replace the job's."""
        return {}

    def optimizer(self, args: TrainingArguments, steps: int) -> tuple[type, dict] | None:
        """A class and its options, in place of the one that the arguments name."""
        return None

    def place(self, model: PreTrainedModel, device: torch.device) -> None:
        """Before the Trainer wraps the model."""
        if self.job.lora is not None:  # peft leaves `modules_to_save` as the base is.
            for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
                weight.data = weight.data.float()
        if not getattr(model, "is_quantized", False):  # That was loaded onto its device.
            model.to(device)

    def accumulate(self, trainer: Trainer, last: bool) -> contextlib.AbstractContextManager[None]:
        """Around one micro-batch's forward and backward pass."""
        if last:
            return contextlib.nullcontext()
        return trainer.accelerator.no_sync(trainer.model_wrapped)

    def stored(self, weight: torch.nn.Parameter) -> torch.Tensor:
        """The part of a weight that this rank keeps."""
        return weight

    @contextlib.contextmanager
    def swap_weights(
        self, trainer: Trainer, values: dict[torch.nn.Parameter, torch.Tensor]
    ) -> Iterator[None]:
        """Run the model on other values, each of the shape that `stored` gives."""
        own = [(part, part.data) for part in map(self.stored, values)]
        for (part, _), other in zip(own, values.values(), strict=True):
            part.data = other.to(part)
        try:
            yield
        finally:
            for part, data in own:
                part.data = data

    def save(self, trainer: Trainer, checkpoint: Path) -> None:
        """What the Trainer's own files lack."""

    def restore(self, trainer: Trainer, checkpoint: Path) -> None:
        """The inverse of `save`."""

    def describe(self, trainer: Trainer) -> dict[str, object]:
        """What is in force, read from the running wrapper and optimizer."""
        model, wrapped = trainer.model, trainer.model_wrapped
        optimizer = innermost(trainer.optimizer)
        bits = getattr(getattr(optimizer, "args", None), "optim_bits", None)
        groups = optimizer.param_groups
        return {
            "wrapper": None if wrapped is model else type(wrapped).__name__,
            "optimizer": type(optimizer).__name__ + (f" ({bits}-bit)" if bits else ""),
            "parameters": model.num_parameters(),
            "parameters_held": sum(self.stored(weight).numel() for weight in model.parameters()),
            "parameters_updated": sum(w.numel() for group in groups for w in group["params"]),
        }
