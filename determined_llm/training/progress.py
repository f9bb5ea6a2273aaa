"""Shows how training goes: a bar on a terminal, and plain lines in a log."""

import sys
import time

from rich import progress
from rich.console import Console
from transformers import TrainerCallback, TrainerState, TrainingArguments

from determined_llm.records.run_folder import TIMINGS, Metrics
from determined_llm.utils.console import log

_SECONDS_BETWEEN_LINES = 10


class Progress(TrainerCallback):
    def __init__(self) -> None:
        self._bar: progress.Progress | None = None
        self._line_due = 0.0

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, *_: object, **__: object
    ) -> None:
        if state.is_world_process_zero and sys.stderr.isatty() and not args.disable_tqdm:
            self._bar = progress.Progress(
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(),
                "{task.description}",
                console=Console(stderr=True),
                refresh_per_second=2,
            )
            self._task = self._bar.add_task("", total=state.max_steps, completed=state.global_step)
            self._bar.start()

    def on_step_end(self, _: object, state: TrainerState, *__: object, **___: object) -> None:
        if self._bar:
            self._bar.update(self._task, completed=state.global_step)

    def on_log(
        self, _: object, state: TrainerState, *__: object, logs: Metrics, **___: object
    ) -> None:
        if "loss" not in logs:
            return
        text = f"loss {logs['loss']:.4f}, learning rate {logs['learning_rate']:.2e}"
        text += f", reward {logs['reward']:.4f}" if "reward" in logs else ""
        if self._bar:
            self._bar.update(self._task, description=text)
        elif time.monotonic() >= self._line_due or state.global_step == state.max_steps:
            self._line_due = time.monotonic() + _SECONDS_BETWEEN_LINES
            log.info("step %d/%d: %s", state.global_step, state.max_steps, text)

    def on_evaluate(
        self, _: object, state: TrainerState, *__: object, metrics: Metrics, **___: object
    ) -> None:
        shown = [
            f"{name} {value:.4f}"
            for name, value in metrics.items()
            if name.startswith("eval_") and not name.endswith((*TIMINGS, "_low", "_high"))
        ]
        log.info("step %d: %s", state.global_step, ", ".join(shown))

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
