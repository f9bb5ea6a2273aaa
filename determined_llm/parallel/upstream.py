"""Every private name that sharding uses. A test watches them."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

from torch.distributed.fsdp import FSDPModule
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Trainer, modeling_utils
from transformers.integrations import deepspeed

from determined_llm.parallel.ddp import Parallelism

__all__ = ["TorchDispatchMode"]


class ParallelTrainer(Trainer):
    """A Trainer that lets a `Parallelism` take part in wrapping, saving and restoring.

    All ranks must call each of its methods.
    """

    def __init__(self, parallelism: Parallelism, **kwargs: object) -> None:
        self.parallelism = parallelism
        super().__init__(**kwargs)

    def load_shards(self, checkpoint: Path) -> bool:
        """Load the weights from a checkpoint's shards, or return False if this job writes none.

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
    return bool(operation._schema.is_mutable)  # type: ignore[attr-defined]


@contextlib.contextmanager
def loading_weight_by_weight() -> Iterator[None]:
    """Left alone, transformers reads ahead, maps whole files and reserves room for all weights."""
    opened = modeling_utils.safe_open
    with (
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        mock.patch.multiple(
            modeling_utils,
            safe_open=lambda *args, **options: opened(*args, **options | {"backend": "pread"}),
            caching_allocator_warmup=lambda *_: None,
        ),
        # Under ZeRO-3 it would load all files on the first rank.
        mock.patch.object(deepspeed, "_hf_deepspeed_config_weak_ref", None),
    ):
        yield


def wrap_within(
    trainer: Trainer, context: Callable[[], contextlib.AbstractContextManager[None]]
) -> None:
    """The Trainer makes its optimizer and its wrapper inside `context`."""
    prepare = trainer._prepare_for_training

    @functools.wraps(prepare)
    def within(*args: object, **kwargs: object) -> object:
        with context():
            return prepare(*args, **kwargs)

    trainer._prepare_for_training = within


def keep_state_through(
    trainer: Trainer,
    save: Callable[[Path], None],
    load_weights: Callable[[Path], None],
    load_optimizer: Callable[[Path], None],
) -> None:
    """In place of the Trainer's own files for a resume."""
    trainer._save_optimizer_and_scheduler = lambda folder: save(Path(folder))
    trainer._load_from_checkpoint = lambda folder: load_weights(Path(folder))
    trainer._load_best_model = lambda: load_weights(Path(trainer.state.best_model_checkpoint))
    trainer._load_optimizer_and_scheduler = lambda folder: load_optimizer(Path(folder))


def make_root(model: FSDPModule) -> None:
    """Else that would be whichever block is called first."""
    model._get_fsdp_state()._lazy_init()


def forget_passes(unit: FSDPModule) -> None:
    """A backward pass prefetches by the order of all passes before it, so ranks must share that.

    `reset_iter_state` does this from torch 2.13 on.
    """
    group = unit._get_fsdp_state()._fsdp_param_group
    if group is not None:
        group.comm_ctx.post_forward_order.clear()
        group._post_forward_indices.clear()
