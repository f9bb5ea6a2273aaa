"""FSDP2: each rank keeps a slice of every weight, and a block is gathered only while it runs."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, Trainer, TrainingArguments

from determined_llm.parallel import upstream
from determined_llm.parallel.checkpoints import ShardedState
from determined_llm.parallel.ddp import Parallelism, leave_unwrapped
from determined_llm.parallel.sharding import load_sharded


class FSDP(Parallelism):
    """Shards the weights, gradients and optimizer state. All ranks must call each method."""

    def trainer_arguments(self) -> dict[str, object]:
        """Turn the Trainer's own FSDP off, since `load` shards the model.

        The Trainer's FSDP would load unsharded weights, and on CPUs it silently falls back to DDP.
        """
        return super().trainer_arguments() | {"fsdp": None}

    def load(self, make: Callable[[], PreTrainedModel], args: TrainingArguments) -> PreTrainedModel:
        """Return the model that `make` builds, sharded, without any rank having held it whole."""

        def prepared() -> PreTrainedModel:
            model = make()
            self._train_in_one_type(model)
            # Count before sharding, which hides that 4-bit weights are packed.
            self._parameter_count = model.num_parameters()
            return model

        self.model = load_sharded(
            prepared, args, self.dims, expert_ranks=self.dims.expert, has_pictures=self.has_pictures
        )
        return self.model

    def _train_in_one_type(self, model: PreTrainedModel) -> None:
        """Cast all trainable weights to one dtype, as FSDP2 requires. Under LoRA that is fp32.

        Some model families load a few weights in fp32, whatever the dtype of the others.
        """
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        dtype = trained[0].dtype if self.job.lora is None else torch.float32
        for weight in trained:
            if weight.dtype != dtype:
                weight.data = weight.data.to(dtype)

    def load_frozen(
        self, make: Callable[[], PreTrainedModel], args: TrainingArguments
    ) -> PreTrainedModel:
        """Return a further model that is not trained, sharded over the same ranks."""
        return load_sharded(make, args, self.dims, has_pictures=self.has_pictures)

    def attach(self, trainer: Trainer) -> None:
        """Keep the Trainer from wrapping the sharded model in DDP."""
        leave_unwrapped(trainer)

    def accumulate(self, trainer: Trainer, last: bool) -> contextlib.AbstractContextManager[None]:
        """Reduce-scatter gradients in every pass, but all-reduce over replicas only if `last`."""
        trainer.model.set_requires_all_reduce(last)
        return contextlib.nullcontext()

    def stored(self, weight: nn.Parameter) -> torch.Tensor:
        """Return this rank's shard of a weight, as a plain tensor that shares its memory."""
        return weight.to_local().detach() if isinstance(weight, DTensor) else weight

    @contextlib.contextmanager
    def swap_weights(
        self, trainer: Trainer, values: dict[nn.Parameter, torch.Tensor]
    ) -> Iterator[None]:
        """Exchange the contents of some shards with `values` within this block, and then back."""

        # Copy in place, because FSDP2 gathers from its own views of the shards.
        def exchange() -> None:
            _reshard(trainer.model)
            for weight, value in values.items():
                current = self.stored(weight).clone()
                self.stored(weight).copy_(value)
                value.copy_(current)

        exchange()
        try:
            yield
        finally:
            exchange()

    @contextlib.contextmanager
    def gathered(self, trainer: Trainer) -> Iterator[bool]:
        """Gather all weights on each rank within this block, and yield True.

        Under expert parallelism the experts cannot be gathered, so it gathers nothing and yields
        False.
        """
        if self.dims.expert > 1:
            yield False
            return
        units = _units(trainer.model)
        blocks = units[1:]  # The first is the model itself, which stays gathered after a pass.
        for unit in units:
            unit.unshard()
        for block in blocks:
            block.set_reshard_after_forward(False, recurse=False)
        yield True
        for block in blocks:
            block.set_reshard_after_forward(True, recurse=False)
        for unit in units:
            unit.reshard()
            upstream.forget_passes(unit)

    @property
    def saves_file_by_file(self) -> bool:
        """Always true, since no rank holds the whole model."""
        return True

    def whole(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        """Return a weight's full values, gathered from all of its shards."""
        return weight.full_tensor() if isinstance(weight, DTensor) else weight

    def save_model(self, trainer: Trainer, folder: Path) -> None:
        """Write a Hugging Face folder that names the model's real class, not FSDP2's subclass."""
        model = trainer.model
        sharded_class = type(model)
        _reshard(model)
        # Restore the original class while saving, because transformers finds a model's custom code
        # through its class.
        model.__class__ = sharded_class.__bases__[-1]
        try:
            super().save_model(trainer, folder)
        finally:
            model.__class__ = sharded_class

    def sharded_state(self, trainer: Trainer) -> ShardedState:
        """Return the object that checkpoints the shards. Under LoRA it omits frozen weights."""
        _reshard(trainer.model)
        names = {}  # By weight, so that tied weights are stored once, under their last name.
        for name, weight in trainer.model.state_dict(keep_vars=True).items():
            if weight.requires_grad or self.job.lora is None:
                names[weight] = name
        return ShardedState(trainer, {name: weight for weight, name in names.items()})

    def describe(self, trainer: Trainer) -> dict[str, object]:
        """Return the facts for the run's record, with the numbers of shards and replicas."""
        _reshard(trainer.model)
        mesh = next(trainer.model.parameters()).device_mesh
        shards = mesh["shard"].size()
        return super().describe(trainer) | {
            "wrapper": "FSDP2",
            "parameters": self._parameter_count,
            "shards": shards,
            "replicas": mesh.size() // shards,
            "expert_parallel": self.dims.expert,
        }


def _units(model: nn.Module) -> list[FSDPModule]:
    """Return the modules whose weights FSDP2 gathers together, beginning with the model itself."""
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def _reshard(model: nn.Module) -> None:
    """Free all gathered weights. Those outside the blocks stay gathered after a no-grad pass."""
    for unit in _units(model):
        unit.reshard()
