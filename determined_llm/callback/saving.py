"""Turns what the Trainer saves into whole checkpoints, and keeps track of the best one.

The Trainer writes where it always does, so that other callbacks find its files.
"""

import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from transformers import Trainer

from determined_llm.callback import resuming, upstream
from determined_llm.records.report import write_report
from determined_llm.records.run_folder import CheckpointRecord, RunFolder
from determined_llm.runtime.trial import Trial
from determined_llm.utils.console import log
from determined_llm.utils.errors import Damage

_UNFINISHED_MARK = ".unfinished"


class Ranking(NamedTuple):
    """The validation metric by which a job's checkpoints are compared."""

    metric: str
    smaller_is_better: bool


class Checkpoints:
    def __init__(
        self,
        trainer: Trainer,
        trial: Trial,
        settings: dict[str, object],
        ranking: Ranking | None,
    ) -> None:
        """A script has no `ranking`, and leaves the best checkpoint to its Trainer."""
        self._ranking = ranking
        self.latest: str | None = None
        self.best: str | None = None
        self.compares_after = 0
        """Validations up to this step were on other rows, and rank no checkpoint."""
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
            if self._ranking and not (record.keeps_best or trial.ephemeral):
                record.best = self._best_earlier()  # The run folder's clean-up spares it.
            report = write_report(RunFolder(trial.workdir))
            if trial.ephemeral:
                shutil.copy(report, self.staged)
        self._last_saved = time.monotonic()
        with trial.waiting_at_most(None):
            self.latest = trial.commit(self.staged, record, trainer.args.save_total_limit)
        if is_best:
            self.best = self.latest
        on_disk = self.best and not trial.ephemeral
        state.best_model_checkpoint = trial.describe(str(self.best)) if on_disk else None

    def _scores(self) -> dict[int, float]:
        """Return the ranking's metric by step. The metrics outlast a resume, so this does too."""
        assert self._ranking is not None
        rows = RunFolder(self._trial.workdir).read_metrics()
        metric = self._ranking.metric
        values = {r["step"]: r["metrics"].get(metric) for r in rows if r["group"] == "validation"}
        comparable = {step: value for step, value in values.items() if step > self.compares_after}
        return {step: value for step, value in comparable.items() if isinstance(value, int | float)}

    def _best_earlier(self) -> str | None:
        """Chief only. Name the best stored checkpoint, unless this step's is as good."""
        assert self._ranking is not None
        stored, scores = self._trial.stored_checkpoints(), self._scores()
        now, sign = self._trainer.state.global_step, 1 if self._ranking.smaller_is_better else -1
        steps = [step for step in scores if step == now or (step < now and step in stored)]
        best = min(steps, key=lambda step: (sign * scores[step], -step), default=now)
        return None if best == now else stored[best]

    def announce_best(self) -> None:
        """Chief only. At a job's end, name the best checkpoint if it is not the last."""
        if self._ranking is None:
            return
        is_delivered = self._trainer.args.load_best_model_at_end
        best = self.best if is_delivered else self._best_earlier()
        steps = {name: step for step, name in self._trial.stored_checkpoints().items()}
        scores, last = self._scores(), self._trainer.state.global_step
        if best is None or best == self.latest or not {steps.get(best), last} <= scores.keys():
            return
        use = "The job delivers the last. To use the best, name it as the model."
        log.info(
            "The best checkpoint is %s, with %s %.4f at step %d, and the last has %.4f. %s",
            self._trial.describe(best),
            self._ranking.metric,
            scores[steps[best]],
            steps[best],
            scores[last],
            "The job delivers the best." if is_delivered else use,
        )

    def offer_best(self) -> None:
        """Collective. Put the best checkpoint where `load_best_model_at_end` will look."""
        if self.best is None or not self._trainer.args.load_best_model_at_end:
            return
        with self._trial.waiting_at_most(None):
            path = self._trial.fetch(self.best)
        record = CheckpointRecord.read(path)
        if damage := record.damage(path) if record else "its record is missing":
            where = self._trial.describe(self.best)
            raise Damage(f"The best checkpoint, {where}, is damaged: {damage}. Restore it.")
        self._trainer.state.best_model_checkpoint = str(path)
