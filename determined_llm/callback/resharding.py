"""Lets DeepSpeed resume from a ZeRO checkpoint that was saved with a different world size.

Such a checkpoint is first converted to DeepSpeed's universal format, which loads at any world size.
A "slot" is Determined's term for one device, and so for one rank.
"""

import argparse
import contextlib
import functools
import io
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer

from determined_llm.callback import upstream
from determined_llm.runtime.trial import Trial
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError

_TAG = "universal"


def loading_any_world_size(
    trainer: Trainer, trial: Trial
) -> contextlib.AbstractContextManager[None]:
    """Return a context in which the Trainer's ZeRO engine loads checkpoints of any world size.

    The context wraps `accelerator.prepare`, and replaces `load_checkpoint` on the engine that it
    returns. No callback event could do that, because the Trainer creates the engine and loads the
    checkpoint with no event in between.
    """
    original = trainer.accelerator.prepare

    def prepare(*objects: object, **options: object) -> Any:
        prepared = original(*objects, **options)
        engine = prepared[0] if isinstance(prepared, tuple) else prepared
        if hasattr(engine, "zero_optimization_stage") and engine.zero_optimization_stage():
            engine.load_checkpoint = functools.partial(_load, engine, engine.load_checkpoint, trial)
        return prepared

    return upstream.overriding(trainer.accelerator, "prepare", prepare)


def inner_optimizer(optimizer: object) -> Any:
    """Return the optimizer that does the arithmetic, inside accelerate's or DeepSpeed's wrapper."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def _load(engine: Any, original: Callable, trial: Trial, checkpoint: str, **options: Any) -> Any:
    """Call the `original` `load_checkpoint`, converting first if the world size has changed.

    All ranks must call it. A conversion raises `UserError` unless the optimizer is torch's Adam or
    AdamW.
    """
    shards = list(Path(checkpoint).glob("global_step*/*optim_states.pt"))
    if len(shards) in (0, trial.ranks.size):
        return original(checkpoint, **options)
    optimizer = inner_optimizer(engine.optimizer)
    if not isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
        raise UserError(
            f"The checkpoint was written on {len(shards)} slot(s), and DeepSpeed can divide "
            f"only plain Adam's state anew, not {type(optimizer).__name__}'s. Resume on "
            f"{len(shards)}, or start from its weights with `model.name`."
        )
    log.info("Converting the checkpoint from %d slot(s) to %d.", len(shards), trial.ranks.size)
    scratch = trial.workdir / f".resharded-{trial.ranks.node}"  # Each machine converts for itself.
    if trial.ranks.local_rank == 0:
        shutil.rmtree(scratch, ignore_errors=True)
        _convert(shards[0].parent, scratch / _TAG)
    with trial.waiting_at_most(None):
        trial.allgather(None)  # All ranks wait for the conversion, however long it takes.
    decays = [group["weight_decay"] for group in optimizer.param_groups]
    with upstream.loading_universal(engine):
        loaded = original(str(scratch), tag=_TAG, **options)
    # Restore each group's weight decay, and give each optimizer state its own step counter. Under
    # ZeRO-3, loading gives all groups the first group's decay, and one shared step tensor that
    # every group would increment.
    for group, decay in zip(optimizer.param_groups, decays, strict=True):
        group["weight_decay"] = decay
    for state in optimizer.state.values():
        state["step"] = torch.as_tensor(state["step"]).clone()
    trial.allgather(None)  # Barrier: all ranks finish reading before `scratch` is deleted.
    if trial.ranks.local_rank == 0:
        shutil.rmtree(scratch)
    return loaded


def _convert(source: Path, target: Path) -> None:
    from deepspeed.checkpoint import ds_to_universal

    arguments = argparse.Namespace(
        input_folder=str(source),
        output_folder=str(target),
        num_extract_workers=1,
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=True,
    )
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        ds_to_universal.main(arguments)
