"""Lets a DeepSpeed engine load a ZeRO checkpoint that another number of ranks wrote."""

import argparse
import contextlib
import io
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer

from determined_llm.callback import upstream
from determined_llm.runtime.trial import Trial
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError

_TAG = "universal"


def on_any_slots(trainer: Trainer, trial: Trial) -> contextlib.AbstractContextManager[None]:
    """The Trainer makes the engine and loads into it in one go, so this hooks in between."""
    prepare = trainer.accelerator.prepare

    def preparing(*objects: object, **options: object) -> Any:
        prepared = prepare(*objects, **options)
        engine = prepared[0] if isinstance(prepared, tuple) else prepared
        if hasattr(engine, "zero_optimization_stage") and engine.zero_optimization_stage():
            engine.load_checkpoint = _Loader(engine, trial)
        return prepared

    return upstream.overriding(trainer.accelerator, "prepare", preparing)


def innermost(optimizer: object) -> Any:
    """The optimizer that does the arithmetic, inside accelerate's and DeepSpeed's wrappers."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


class _Loader:
    def __init__(self, engine: Any, trial: Trial) -> None:
        self._engine, self._trial, self._load = engine, trial, engine.load_checkpoint

    def __call__(self, checkpoint: str, **options: Any) -> Any:
        trial, engine = self._trial, self._engine
        shards = list(Path(checkpoint).glob("global_step*/*optim_states.pt"))
        if len(shards) in (0, trial.ranks.size):
            return self._load(checkpoint, **options)
        optimizer = innermost(engine.optimizer)
        if not isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
            raise UserError(
                f"The checkpoint was written on {len(shards)} slot(s), and DeepSpeed can divide "
                f"only plain Adam's state anew, not {type(optimizer).__name__}'s. Resume on "
                f"{len(shards)}, or start from its weights with `model.name`."
            )
        log.info("Converting the checkpoint from %d slot(s) to %d.", len(shards), trial.ranks.size)
        scratch = trial.workdir / f".resharded-{trial.ranks.node}"
        if trial.ranks.local_rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)
            _convert(shards[0].parent, scratch / _TAG)
        with trial.waiting_at_most(None):
            trial.allgather(None)
        decays = [group["weight_decay"] for group in optimizer.param_groups]
        with upstream.loading_universal(engine):
            loaded = self._load(str(scratch), tag=_TAG, **options)
        # Under ZeRO-3 all groups get the first one's decay, and one counter that each advances.
        for group, decay in zip(optimizer.param_groups, decays, strict=True):
            group["weight_decay"] = decay
        for state in optimizer.state.values():
            state["step"] = torch.as_tensor(state["step"]).clone()
        trial.allgather(None)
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
