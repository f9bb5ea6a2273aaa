"""Reports training progress: a progress bar on a terminal, log lines, and Weights & Biases."""

import contextlib
import re
import sys
import time
from collections.abc import Iterator, Mapping

from rich import progress
from rich.console import Console
from transformers import TrainerCallback, TrainerState, TrainingArguments

from determined_llm.callback.metrics import Mirror
from determined_llm.config.job import Job
from determined_llm.records.run_folder import TIMINGS
from determined_llm.runtime.trial import EndedEarly, Trial
from determined_llm.storage import files
from determined_llm.utils import outages
from determined_llm.utils.console import log
from determined_llm.utils.errors import Outage, first_line

_SECONDS_BETWEEN_LINES = 10
_LINE_WIDTH = 100 - len("detllm: ")
# W&B's client retries by itself for 90 seconds, and then tells the cause only as text.
_OUTAGE = re.compile(r"while retrying|deadline exceeded|timed out|(HTTP|error) (429|5\d\d)", re.I)


class TrainingProgress(TrainerCallback):
    """Shows the loss in a bar on a terminal, or else in a line every few seconds."""

    def __init__(self) -> None:
        self._bar: progress.Progress | None = None
        self._line_due = 0.0

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, *_: object, **__: object
    ) -> None:
        """Start the bar, on rank 0 and only on a terminal."""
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
        """Advance the progress bar."""
        if self._bar:
            self._bar.update(self._task, completed=state.global_step)

    def on_log(
        self, _: object, state: TrainerState, *__: object, logs: Mapping[str, float], **___: object
    ) -> None:
        """Show the training loss, the learning rate and any reward."""
        if "loss" not in logs:
            return
        text = f"loss {logs['loss']:.4f}, learning rate {logs['learning_rate']:.2e}"
        if "reward" in logs:
            text += f", reward {logs['reward']:.4f}"
        if self._bar:
            self._bar.update(self._task, description=text)
        elif time.monotonic() >= self._line_due or state.global_step == state.max_steps:
            self._line_due = time.monotonic() + _SECONDS_BETWEEN_LINES
            log.info("step %d/%d: %s", state.global_step, state.max_steps, text)

    def on_evaluate(
        self,
        _: object,
        state: TrainerState,
        *__: object,
        metrics: Mapping[str, float],
        **___: object,
    ) -> None:
        """Log a validation's metrics, except timings and the bounds of confidence intervals."""
        shown = [
            f"{name} {value:,}" if isinstance(value, int) else f"{name} {value:.4f}"
            for name, value in metrics.items()
            if name.startswith("eval_") and not name.endswith((*TIMINGS, "_low", "_high"))
        ]
        for line in _in_lines(f"step {state.global_step}: ", shown):
            log.info("%s", line)

    def close(self) -> None:
        """Stop the progress bar, which restores the terminal."""
        if self._bar:
            self._bar.stop()


def _in_lines(prefix: str, items: list[str]) -> list[str]:
    """Join the items with commas, wrapped to the log's width, with `prefix` on each line."""
    lines: list[str] = []
    for item in items:
        if lines and len(f"{lines[-1]}, {item}") <= _LINE_WIDTH:
            lines[-1] += f", {item}"
        else:
            lines.append(prefix + item)
    return lines


@contextlib.contextmanager
def mirroring_to_wandb(job: Job, trial: Trial) -> Iterator[Mirror | None]:
    """Start a W&B run, and yield a function `mirror(step, reports)` that logs metrics to it.

    `reports` maps a group, such as "validation", to its metrics. The context yields None unless
    this is rank 0 of a job that reports to W&B. A trial (one training run) keeps the same W&B run
    across resumes, and steps that were already logged are skipped. An error inside the context
    marks the W&B run as failed.

    If W&B fails to start, this raises an error for the user, which is an `Outage` if the service
    seems temporarily unavailable.
    """
    if not (job.wandb_names and trial.ranks.is_chief):
        yield None
        return
    import wandb

    try:
        run = wandb.init(
            id=trial.lasting_id(),
            resume="allow",
            project=job.wandb_names["project"],
            name=job.wandb_names["name"] or trial.config.get("name"),
            config=trial.hparams,
            dir=trial.workdir,
        )
    except wandb.Error as error:
        problem = f"hyperparameters.training.report_to: W&B did not start: {first_line(error)}"
        if _OUTAGE.search(str(error)):
            raise Outage(
                f"{problem} It is busy or away. Run again once it is back, or set "
                "WANDB_MODE=offline."
            ) from None
        raise outages.explain(error, problem, "Set WANDB_API_KEY, or WANDB_MODE=offline.") from None
    # Find the first step that is not logged yet, since a killed job repeats the steps after its
    # last checkpoint. In offline mode no server knows that step, so a local file records it.
    next_step_file = trial.workdir / "wandb" / "next_step.json"
    next_step = max(run.step, files.read_json(next_step_file) if next_step_file.exists() else 0)

    def mirror(step: int, reports: Mapping[str, Mapping[str, float]]) -> None:
        if step < next_step:
            return
        row: dict[str, float] = {}
        for group, metrics in reports.items():
            row |= {f"{group}/{name}": value for name, value in metrics.items()}
        if run.offline:
            files.write_json(next_step_file, step + 1)
        run.log(row, step=step, commit=True)

    exit_code = 1
    try:
        yield mirror
        exit_code = 0
    except EndedEarly:  # A pause, or a searcher's stop, is no failure.
        exit_code = 0
        raise
    finally:
        run.finish(exit_code)
