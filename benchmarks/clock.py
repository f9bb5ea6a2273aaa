"""Times the work inside a benchmarked process, in the same way for the product and its peers.

The work of a training run lasts from the Trainer's `on_train_begin` to its last `on_step_end`.
The work of generation lasts from a loaded model to its last answer. Loading, tokenizing and saving
are outside the work for everyone, and are reported as part of the whole job.
"""

import signal
import time
from collections.abc import Callable
from typing import Any


class Clock:
    """The stopwatch of one process."""

    def __init__(self) -> None:
        self.marks: list[float] = []
        """The seconds from the start to each `mark`, such as to the end of each step."""
        self.limit: float | None = None
        """If set, SIGALRM ends the process once its work has taken so many seconds."""
        self.has_trainer = False
        """Whether the work is training. An engine that samples for it then marks nothing."""
        self._started: float | None = None

    def start(self) -> None:
        """Start the clock, unless it is running already."""
        if self._started is None:
            self._started = _now()
            signal.setitimer(signal.ITIMER_REAL, self.limit or 0)

    def mark(self) -> None:
        """Count all the time since the start as work."""
        assert self._started is not None
        self.marks.append(_now() - self._started)

    def stop(self) -> None:
        """Lift the time limit, since the work is done."""
        signal.setitimer(signal.ITIMER_REAL, 0)


CLOCK = Clock()


def _now() -> float:
    import torch

    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_trainers() -> None:
    """Give every `Trainer` of this process, ours and TRL's alike, a callback that runs `CLOCK`."""
    import transformers.trainer

    class Timing(transformers.TrainerCallback):
        def on_init_end(self, *_: object, **__: object) -> None:
            CLOCK.has_trainer = True

        def on_train_begin(self, *_: object, **__: object) -> None:
            CLOCK.start()

        def on_step_end(self, _: object, state: Any, *__: object, **___: object) -> None:
            CLOCK.mark()
            if state.global_step >= state.max_steps:
                CLOCK.stop()

    transformers.trainer.DEFAULT_CALLBACKS.append(Timing)


def time_our_engine() -> None:
    """Run `CLOCK` from the local engine's first request to the end of its last pass."""
    from determined_llm.inference.engines.local.scheduler import LocalEngine

    submit: Callable = LocalEngine.submit
    poll: Callable = LocalEngine.poll

    def timed_submit(*arguments: Any) -> None:
        if not CLOCK.has_trainer:
            CLOCK.start()
        submit(*arguments)

    def timed_poll(engine: LocalEngine) -> list:
        answers = poll(engine)
        if answers and not CLOCK.has_trainer:
            CLOCK.mark()
        return answers

    LocalEngine.submit = timed_submit
    LocalEngine.poll = timed_poll
