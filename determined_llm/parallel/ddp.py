"""Where weights live. This base class keeps a whole copy on each rank, under DDP."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from transformers import PreTrainedModel, Trainer, TrainingArguments

from determined_llm.callback.resharding import innermost
from determined_llm.config.job import Job
from determined_llm.config.parallel import ParallelDims
from determined_llm.parallel import muon, saving
from determined_llm.parallel.checkpoints import ShardedState

AS_ADAMW: dict[str, object] = {"optim": "adamw_torch_fused", "optim_args": None}
"""The Trainer's arguments for an optimizer of ours, which starts from AdamW's options."""


class Parallelism:
    """Every rank makes the same calls. A backend overrides what it does differently."""

    model: PreTrainedModel
    """The one in training, once it is loaded."""

    def __init__(self, job: Job, dims: ParallelDims) -> None:
        self.job, self.dims = job, dims

    def trainer_arguments(self) -> dict[str, object]:
        """Those that replace the job's."""
        return {} if self.dims.muon is None else AS_ADAMW

    def optimizer(self, args: TrainingArguments, steps: int) -> tuple[type, dict] | None:
        """A class and its options, in place of the one that the arguments name."""
        if self.dims.muon is None:
            return None
        _, options = Trainer.get_optimizer_cls_and_kwargs(args)
        options |= {"fused": False}  # A fused one would be left to undo fp16's loss scale.
        matrices = muon.hidden_matrices(self.model)
        return muon.Muon, options | {"matrices": matrices, "muon": self.dims.muon}

    def load(self, make: Callable[[], PreTrainedModel], args: TrainingArguments) -> PreTrainedModel:
        """The model to train. `make` builds it as for one slot."""
        self.model = make()
        if self.job.lora is not None:  # peft leaves `modules_to_save` as the base is.
            for weight in filter(lambda weight: weight.requires_grad, self.model.parameters()):
                weight.data = weight.data.float()
        return on_device(self.model, args.device)

    def load_frozen(
        self, make: Callable[[], PreTrainedModel], args: TrainingArguments
    ) -> PreTrainedModel:
        """A second model. Where `dims.shards_weights`, all ranks must run it equally often."""
        return on_device(make(), args.device)

    def attach(self, trainer: Trainer) -> None:
        """To a new Trainer, before it wraps the model."""
        if trainer.args.world_size == 1:  # A launcher would get it DDP, with a copy of gradients.
            leave_unwrapped(trainer)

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

    @contextlib.contextmanager
    def gathered(self, trainer: Trainer) -> Iterator[bool]:
        """Gives whether each rank may now run the model alone, without gradients, as it likes.

        If not, all ranks must run the same passes. Gathering takes the room of a whole model.
        """
        yield not self.dims.splits_weights

    def whole(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        """The values of one of the model's weights."""
        return weight

    def save_model(self, trainer: Trainer, folder: Path) -> None:
        """Without any rank holding it whole, as the Trainer's own would."""
        saving.save_model(trainer.model, folder, self.whole, trainer.args.should_save)
        if trainer.args.should_save:
            trainer.processing_class.save_pretrained(folder)

    @property
    def saves_file_by_file(self) -> bool:
        return False

    def sharded_state(self, trainer: Trainer) -> ShardedState | None:
        return None

    def wrapping(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def before_scheduler(self, trainer: Trainer) -> None:
        """Prepare the wrapped optimizer for the building of its learning-rate scheduler."""

    def _save_file_by_file(self, trainer: Trainer) -> None:
        trainer.save_model = lambda folder, **_: self.save_model(trainer, Path(folder))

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
            "parameters_updated": sum(self.stored(w).numel() for g in groups for w in g["params"]),
        }


def on_device(model: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    is_there = getattr(model, "is_quantized", False)  # It was loaded onto its device.
    return model if is_there else model.to(device)


def leave_unwrapped(trainer: Trainer) -> None:
    """accelerate then adds mixed precision alone."""
    prepare = trainer.accelerator.prepare_model
    trainer.accelerator.prepare_model = functools.partial(prepare, evaluation_mode=True)
