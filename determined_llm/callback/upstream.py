"""Every private name of the Trainer's or DeepSpeed's that we use. A test watches them."""

import contextlib
import datetime
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch.distributed.distributed_c10d import _set_pg_timeout, _world
from transformers import Trainer


@contextlib.contextmanager
def overriding(owner: object, name: str, method: Callable[..., object]) -> Iterator[None]:
    """Replace a method on this one instance."""
    own = vars(owner).get(name)
    setattr(owner, name, method)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


def around_housekeeping(
    trainer: Trainer, wrapper: Callable[[Callable[[], None]], None]
) -> contextlib.AbstractContextManager[None]:
    """Route the Trainer's "log, evaluate, save" through `wrapper`.

    It runs after each step and each epoch. No event follows it, and it is the only moment at which
    a step is wholly done.
    """
    original = trainer._maybe_log_save_evaluate

    def housekeeping(*args: object, **kwargs: object) -> None:
        wrapper(lambda: original(*args, **kwargs))

    return overriding(trainer, "_maybe_log_save_evaluate", housekeeping)


def around_saving(
    trainer: Trainer, wrapper: Callable[[Callable[[], None]], None]
) -> contextlib.AbstractContextManager[None]:
    """Route the writing of each checkpoint, which also removes older ones, through `wrapper`."""
    original = trainer._save_checkpoint

    def save(*args: object, **kwargs: object) -> None:
        wrapper(lambda: original(*args, **kwargs))

    return overriding(trainer, "_save_checkpoint", save)


def limit_collectives(seconds: float, except_named: str) -> None:
    """Give every process group this timeout. DeepSpeed and FSDP2 make theirs without it."""
    for group in _world.pg_map:
        if group.group_desc != except_named:
            _set_pg_timeout(datetime.timedelta(seconds=seconds), group)


def without_steps(trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    """Let train() restore a checkpoint and end. Left alone, it would take one more step."""

    def stop(*args: object, **kwargs: object) -> None:
        trainer.control.should_training_stop = True

    return overriding(trainer, "_run_epoch", stop)


def loss_window(trainer: Trainer) -> tuple[float, int]:
    """This rank's loss summed since the last log, and the step of that log."""
    return float(trainer._tr_loss), trainer._globalstep_last_logged


def restore_loss_window(trainer: Trainer, loss: float, last_logged_step: int) -> None:
    trainer._tr_loss.fill_(loss)
    trainer._total_loss_scalar -= loss  # The session's mean loss covers its own steps only.
    trainer._globalstep_last_logged = last_logged_step


def refresh_batch_size(trainer: Trainer) -> None:
    trainer._train_batch_size = trainer.args.train_batch_size


def validate_arguments(trainer: Trainer) -> None:
    trainer.args._validate_args()
    trainer._validate_args()


def load_weights(trainer: Trainer, checkpoint: Path) -> None:
    trainer._load_from_checkpoint(str(checkpoint))


@contextlib.contextmanager
def loading_universal(engine: Any) -> Iterator[None]:
    engine._config.load_universal_checkpoint = True
    try:
        yield
    finally:
        engine._config.load_universal_checkpoint = False


@contextlib.contextmanager
def loading_through(trainer: Trainer, load: Callable[[Path], bool]) -> Iterator[None]:
    """Offer `load` each checkpoint first. If it returns false, the Trainer loads the weights."""
    resume, best = trainer._load_from_checkpoint, trainer._load_best_model

    def load_resumed(path: str, *args: object) -> None:
        if not load(Path(path)):
            resume(path, *args)

    def load_best() -> None:
        if not load(Path(trainer.state.best_model_checkpoint)):
            best()

    with (
        overriding(trainer, "_load_from_checkpoint", load_resumed),
        overriding(trainer, "_load_best_model", load_best),
    ):
        yield
