"""Turns what the Trainer saves into whole checkpoints, and keeps track of the best one.

The Trainer writes where it always does, so that other callbacks find its files.
"""

import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from transformers import Trainer

from determined_llm.callback import resuming, upstream
from determined_llm.records.report import write_report
from determined_llm.records.run_folder import CheckpointRecord, RunFolder
from determined_llm.runtime.trial import Trial
from determined_llm.utils.errors import Damage

_UNFINISHED_MARK = ".unfinished"


class Checkpoints:
    def __init__(self, trainer: Trainer, trial: Trial, settings: dict[str, object]) -> None:
        self.latest: str | None = None
        self.best: str | None = None
        self._trainer = trainer
        self._trial = trial
        self._settings = settings
        self._output_dir = Path(trainer.args.output_dir)
        self._last_saved = time.monotonic()

    def older_than(self, minutes: float) -> bool:
        """Collective, since the ranks' clocks differ."""
        return any(self._trial.allgather(time.monotonic() - self._last_saved >= minutes * 60))

    @property
    def staged(self) -> Path:
        return self._output_dir / f"checkpoint-{self._trainer.state.global_step}"

    def marking(self, log_evaluate_save: Callable[[], None]) -> Callable[[], None]:
        """A mark tells what a killed run left from checkpoints that are the user's own."""

        def marked() -> None:
            control = self._trainer.control
            saves_best = control.should_evaluate and self._trainer.args.save_strategy == "best"
            if control.should_save or saves_best:
                self._trial.settle()  # The Trainer's clean-up could remove what is going up.
                self._output_dir.mkdir(parents=True, exist_ok=True)
                self.staged.with_suffix(_UNFINISHED_MARK).touch()
            log_evaluate_save()

        return marked

    def unmark(self) -> None:
        self.staged.with_suffix(_UNFINISHED_MARK).unlink(missing_ok=True)

    def remove_unfinished(self) -> None:
        if self._trial.ranks.local_rank == 0:
            for mark in self._output_dir.glob(f"checkpoint-*{_UNFINISHED_MARK}"):
                shutil.rmtree(mark.with_suffix(""), ignore_errors=True)
                mark.unlink(missing_ok=True)

    def commit(self, tokens: int, finished: bool) -> None:
        """Collective."""
        trainer, trial, state = self._trainer, self._trial, self._trainer.state
        loss, last_logged_step = upstream.loss_window(trainer)
        is_best = state.best_global_step == state.global_step
        record = CheckpointRecord(
            step=state.global_step,
            owner=trial.owner,
            finished=finished,
            settings=self._settings,
            length=resuming.asked_length(trainer.args),
            tokens=tokens,
            unlogged_loss=statistics.fmean(trial.allgather(loss)),
            last_logged_step=last_logged_step,
            previous=self.latest,
            best=None if is_best else self.best,
            keeps_best=trainer.args.load_best_model_at_end,
        )
        if trial.ranks.is_chief:
            report = write_report(RunFolder(trial.workdir))
            if trial.ephemeral:
                shutil.copy(report, self.staged)
        self._last_saved = time.monotonic()
        self.latest = trial.commit(self.staged, record, trainer.args.save_total_limit)
        if is_best:
            self.best = self.latest
        on_disk = self.best and not trial.ephemeral
        state.best_model_checkpoint = trial.describe(str(self.best)) if on_disk else None

    def offer_best(self) -> None:
        """Collective. Put the best checkpoint where `load_best_model_at_end` will look."""
        if self.best is None or not self._trainer.args.load_best_model_at_end:
            return
        path = self._trial.fetch(self.best)
        record = CheckpointRecord.read(path)
        if damage := record.damage(path) if record else "its record is missing":
            where = self._trial.describe(self.best)
            raise Damage(f"The best checkpoint, {where}, is damaged: {damage}. Restore it.")
        self._trainer.state.best_model_checkpoint = str(path)
