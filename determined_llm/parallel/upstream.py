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

__all__ = ["TorchDispatchMode"]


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
