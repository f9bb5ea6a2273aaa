"""Puts a resumed run whose length has changed on the learning-rate schedule of its new length."""

import contextlib
import copy
import warnings
from typing import Any

from transformers import Trainer
from transformers.optimization import GreedyLR, ReduceLROnPlateau

from determined_llm.callback import upstream


class NewSchedule:
    """Remembers the scheduler as it was built, before a checkpoint's state overwrites it.

    That state holds the old schedule's next rate, and of some schedulers the old length too.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._scheduler: Any = None

    def remembering(self) -> contextlib.AbstractContextManager[None]:
        """The Trainer must build its scheduler within this block."""
        create = self._trainer.create_scheduler

        def create_scheduler(*args: object, **kwargs: object) -> object:
            created = create(*args, **kwargs)
            self._remember(getattr(created, "scheduler", created))  # accelerate may wrap it.
            return created

        return upstream.overriding(self._trainer, "create_scheduler", create_scheduler)

    def _remember(self, scheduler: Any) -> None:
        follows_a_metric = isinstance(scheduler, ReduceLROnPlateau | GreedyLR)
        if follows_a_metric or _position(scheduler) is None:
            return
        self._scheduler = scheduler
        self._first_state = copy.deepcopy(scheduler.state_dict())
        self._first_rates = copy.deepcopy([g["lr"] for g in scheduler.optimizer.param_groups])

    def catch_up(self) -> None:
        """Start the schedule again, and step it to where the checkpoint's had come."""
        if (scheduler := self._scheduler) is None:
            return
        reached = _position(scheduler)
        scheduler.load_state_dict(self._first_state)
        for group, rate in zip(scheduler.optimizer.param_groups, self._first_rates, strict=True):
            group["lr"] = rate
        with warnings.catch_warnings(action="ignore"):  # torch misses the optimizer's steps.
            for _ in range(_position(scheduler), reached):
                scheduler.step()


def _position(scheduler: object) -> Any:
    """Return its count of steps, under torch's name or DeepSpeed's, or None if it has none."""
    return getattr(scheduler, "last_epoch", getattr(scheduler, "last_batch_iteration", None))
