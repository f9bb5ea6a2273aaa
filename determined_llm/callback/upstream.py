"""Holds all of this package's uses of private APIs of the Trainer, DeepSpeed and torch.

A test checks those private names. Methods are replaced on the Trainer instance rather than in a
subclass, because the callback must work with Trainers that users build themselves.
"""

import contextlib
import datetime
import functools
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch.distributed.distributed_c10d import _set_pg_timeout, _world
from transformers import Trainer, TrainerCallback

CallWrapper = Callable[[Callable[[], None]], None]
"""Runs in place of a method. It is given the original call, with its arguments bound."""


@contextlib.contextmanager
def overriding(owner: object, name: str, function: Callable[..., object]) -> Iterator[None]:
    """Replace a method of one instance, or a function of a module, within this block."""
    previous = vars(owner).get(name)
    setattr(owner, name, function)
    try:
        yield
    finally:
        if previous is None:  # The method came from the class.
            delattr(owner, name)
        else:
            setattr(owner, name, previous)


def trainer_being_built(callback: TrainerCallback) -> Trainer | None:
    """Return the Trainer whose constructor is sending `on_init_end` to `callback`, or None.

    The Trainer is found by walking up the call stack, because no event passes it. Waiting for the
    first event of `train()` would be too late to resume: by then the Trainer has already read its
    checkpoint and set its position in the data.
    """
    frame = inspect.currentframe()
    while frame:
        caller = frame.f_locals.get("self")
        if isinstance(caller, Trainer) and callback in caller.callback_handler.callbacks:
            return caller
        frame = frame.f_back
    return None


def _around(
    trainer: Trainer, name: str, wrapper: CallWrapper
) -> contextlib.AbstractContextManager[None]:
    original = getattr(trainer, name)

    def wrapped(*args: object, **kwargs: object) -> None:
        wrapper(functools.partial(original, *args, **kwargs))

    return overriding(trainer, name, wrapped)


def around_housekeeping(
    trainer: Trainer, wrapper: CallWrapper
) -> contextlib.AbstractContextManager[None]:
    """Route the Trainer's "log, evaluate, save" through `wrapper`, within this block.

    That runs after each step and each epoch. No event follows it, and it is the only moment at
    which a step is wholly done.
    """
    return _around(trainer, "_maybe_log_save_evaluate", wrapper)


def around_saving(
    trainer: Trainer, wrapper: CallWrapper
) -> contextlib.AbstractContextManager[None]:
    """Route the writing of each checkpoint, which also removes older ones, through `wrapper`."""
    return _around(trainer, "_save_checkpoint", wrapper)


@contextlib.contextmanager
def loading_through(trainer: Trainer, load: Callable[[Path], bool]) -> Iterator[None]:
    """Within this block, call `load(path)` when the Trainer would load a checkpoint's weights.

    That happens on a resume and for `load_best_model_at_end`. If `load` returns False, the Trainer
    loads the weights itself. This is the only place that replaces the Trainer's weight loading.
    """
    original_resumed = trainer._load_from_checkpoint
    original_best = trainer._load_best_model

    def load_resumed(path: str, *args: object) -> None:
        if not load(Path(path)):
            original_resumed(path, *args)

    def load_best() -> None:
        if not load(Path(trainer.state.best_model_checkpoint)):
            original_best()

    with (
        overriding(trainer, "_load_from_checkpoint", load_resumed),
        overriding(trainer, "_load_best_model", load_best),
    ):
        yield


def load_weights(trainer: Trainer, checkpoint: Path) -> None:
    """Load a checkpoint's weights as the Trainer does for a resume, and none of its other state."""
    trainer._load_from_checkpoint(str(checkpoint))


def without_steps(trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    """Return a context in which `train()` restores its checkpoint and takes no training step.

    Without it, the Trainer would take one more step when it resumes a finished run.
    """

    def stop(*args: object, **kwargs: object) -> None:
        trainer.control.should_training_stop = True

    return overriding(trainer, "_run_epoch", stop)


def unlogged_loss(trainer: Trainer) -> float:
    """Return this rank's training loss, summed over the steps since the Trainer last logged."""
    return float(trainer._tr_loss)


def last_logged_step(trainer: Trainer) -> int:
    """Return the step at which the Trainer last logged, or at which this `train()` began."""
    return int(trainer._globalstep_last_logged)


def restore_unlogged_loss(trainer: Trainer, loss: float, logged_step: int) -> None:
    """Restore the loss that had been accumulated, but not logged, when a checkpoint was saved.

    `loss` is the sum over the steps after `logged_step`. The next logged loss then averages over
    the same steps as it would have without the interruption.
    """
    trainer._tr_loss.fill_(loss)
    trainer._total_loss_scalar -= loss  # The mean that `train()` returns covers only its own steps.
    trainer._globalstep_last_logged = logged_step


def refresh_batch_size(trainer: Trainer) -> None:
    """Make the Trainer read its batch size from its arguments again, after those have changed."""
    trainer._train_batch_size = trainer.args.train_batch_size


def validate_arguments(trainer: Trainer) -> None:
    """Rerun the constructor checks of the arguments and the Trainer, which may raise ValueError."""
    trainer.args._validate_args()
    trainer._validate_args()


def limit_collectives(seconds: float, except_named: str) -> None:
    """Set the timeout of all process groups, except one whose `group_desc` is `except_named`.

    This is needed because DeepSpeed and FSDP2 create their groups without the user's timeout.
    """
    for group in _world.pg_map:
        if group.group_desc != except_named:
            _set_pg_timeout(datetime.timedelta(seconds=seconds), group)


@contextlib.contextmanager
def loading_universal(engine: Any) -> Iterator[None]:
    """Make a DeepSpeed engine expect the universal format, which any number of ranks can load."""
    engine._config.load_universal_checkpoint = True
    try:
        yield
    finally:
        engine._config.load_universal_checkpoint = False
