"""Every private name of the Trainer, transformers or torch that `parallel/` uses.

A test checks that these names still exist. `ParallelTrainer` is here because it overrides private
methods.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from safetensors import safe_open
from torch.distributed.fsdp import FSDPModule
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Trainer, modeling_utils

from determined_llm.callback.upstream import overriding
from determined_llm.parallel.ddp import Parallelism

__all__ = ["TorchDispatchMode"]

_NO_READ_AHEAD = "HF_DEACTIVATE_ASYNC_LOAD"


class ParallelTrainer(Trainer):
    """A Trainer that lets a `Parallelism` take part in wrapping, saving and restoring.

    All ranks must call each of its methods.
    """

    def __init__(self, parallelism: Parallelism, **kwargs: object) -> None:
        self.parallelism = parallelism
        super().__init__(**kwargs)

    def load_shards(self, checkpoint: Path) -> bool:
        """Load the weights from a sharded checkpoint, and return True.

        If the backend does not use sharded checkpoints, load nothing and return False.

        A job passes this method to the callback's session, which decides how weights are loaded.
        """
        state = self.parallelism.sharded_state(self)
        if state is None:
            return False
        state.load_weights(checkpoint)
        return True

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write a Hugging Face folder, one file at a time if no rank can hold the whole model."""
        if self.parallelism.saves_file_by_file:
            self.parallelism.save_model(self, Path(output_dir or self.args.output_dir))
        else:
            super().save_model(output_dir, _internal_call)

    def create_scheduler(self, *args: object, **kwargs: object) -> object:
        """Build the learning-rate scheduler, once the parallelism has prepared the optimizer."""
        self.parallelism.before_scheduler(self)
        return super().create_scheduler(*args, **kwargs)

    def _prepare_for_training(self, *args: object, **kwargs: object) -> object:
        with self.parallelism.wrapping():
            return super()._prepare_for_training(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        state = self.parallelism.sharded_state(self)
        if state is None:
            super()._save_optimizer_and_scheduler(output_dir)
        else:
            state.save(Path(output_dir))

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        state = self.parallelism.sharded_state(self)
        if state is None:
            super()._load_optimizer_and_scheduler(checkpoint)
        else:
            state.load_optimizer(Path(checkpoint))


def mutates(operation: Callable[..., object]) -> bool:
    """Say whether an ATen operation, as a dispatch mode gets it, writes to any of its arguments."""
    return bool(operation._schema.is_mutable)  # type: ignore[attr-defined]


@contextlib.contextmanager
def loading_weight_by_weight() -> Iterator[None]:
    """Make `from_pretrained` hold only the weight that it is reading, within this block.

    By default, it prefetches weights, memory-maps whole files, and preallocates GPU memory for all
    weights. Only prefetching has a switch, so the other two are patched. `disable_mmap` does not
    help, because it reads whole files into memory.
    """

    def open_unmapped(*args: object, **options: object) -> object:
        return safe_open(*args, **options | {"backend": "pread"})  # type: ignore[arg-type]

    previous = os.environ.get(_NO_READ_AHEAD)
    os.environ[_NO_READ_AHEAD] = "1"
    try:
        with (
            overriding(modeling_utils, "safe_open", open_unmapped),
            overriding(modeling_utils, "caching_allocator_warmup", lambda *_: None),
        ):
            yield
    finally:
        if previous is None:
            del os.environ[_NO_READ_AHEAD]
        else:
            os.environ[_NO_READ_AHEAD] = previous


def make_root(model: FSDPModule) -> None:
    """Make `model` FSDP2's root unit, which would otherwise be whichever block is called first."""
    model._get_fsdp_state()._lazy_init()


def forget_passes(unit: FSDPModule) -> None:
    """Clear the record of a unit's forward passes, after the ranks have run different ones.

    FSDP2's backward pass prefetches in the order of the recorded forward passes, so all ranks must
    have the same record. From torch 2.13 on, `reset_iter_state` does the same as this function.
    """
    group = unit._get_fsdp_state()._fsdp_param_group
    if group is not None:
        group.comm_ctx.post_forward_order.clear()
        group._post_forward_indices.clear()
