"""Stores the folders that the Trainer saves as checkpoints, and tracks the best checkpoint.

The Trainer writes to `output_dir/checkpoint-STEP` as usual, so that other callbacks find its files.
We call that the staged folder. To commit it is to hand it to the trial, which stores it with a
`CheckpointRecord`: the step, settings and other state that a resume needs.

A "job" is a run that this library builds from a config, as opposed to a user's own script.
"""

import shutil
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from transformers import Trainer

from determined_llm.callback import resuming, upstream
from determined_llm.models.dependents import SparedCheckpoints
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
    """Commits the checkpoints of one call of `train()`. The chief is rank 0.

    Args:
        trainer: The Trainer that writes the staged folders.
        trial: Where checkpoints are stored.
        settings: What each checkpoint records for a resume to compare.
        ranking: How a job's checkpoints are compared. A user's script has None, and leaves the
            best checkpoint to its Trainer.
    """

    def __init__(
        self,
        trainer: Trainer,
        trial: Trial,
        settings: dict[str, object],
        ranking: Ranking | None,
    ) -> None:
        self.latest: str | None = None
        """The trial's name for the run's newest checkpoint."""
        self.best: str | None = None
        """The trial's name for the checkpoint that the Trainer counts as its best."""
        self.compares_after = 0
        """Ranking ignores validations up to this step, because they used other validation data."""
        self._trainer = trainer
        self._trial = trial
        self._settings = settings
        self._ranking = ranking
        self._output_dir = Path(trainer.args.output_dir)
        self._spared = SparedCheckpoints(RunFolder(trial.workdir))
        self._last_saved = time.monotonic()

    def older_than(self, minutes: float) -> bool:
        """Return whether `minutes` have passed since the last commit, or else since construction.

        All ranks must call it. Their clocks differ, so all get True if the time is up on any rank.
        """
        is_older = time.monotonic() - self._last_saved >= minutes * 60
        return any(self._trial.allgather(is_older))

    @property
    def staged(self) -> Path:
        """The folder in which the Trainer saves the current step."""
        return self._output_dir / f"checkpoint-{self._trainer.state.global_step}"

    def marking(self, log_evaluate_save: Callable[[], None]) -> Callable[[], None]:
        """Return `log_evaluate_save`, wrapped to first mark the staged folder as unfinished.

        `log_evaluate_save` is the Trainer's end-of-step routine. If it may save, the wrapper
        creates the file `checkpoint-STEP.unfinished` beside the folder. This marker distinguishes
        the leftovers of a killed run from the user's own checkpoints.
        """

        def marked() -> None:
            control = self._trainer.control
            saves_best = control.should_evaluate and self._trainer.args.save_strategy == "best"
            if control.should_save or saves_best:
                # Wait for the previous upload, whose files the Trainer's rotation could delete.
                self._trial.settle()
                self._output_dir.mkdir(parents=True, exist_ok=True)
                self.staged.with_suffix(_UNFINISHED_MARK).touch()
            log_evaluate_save()

        return marked

    def unmark(self) -> None:
        """Delete the current step's `.unfinished` marker file, if it exists."""
        self.staged.with_suffix(_UNFINISHED_MARK).unlink(missing_ok=True)

    def remove_unfinished(self) -> None:
        """Delete the staged folders that are still marked. One rank on each machine does it."""
        if self._trial.ranks.local_rank == 0:
            for mark in self._output_dir.glob(f"checkpoint-*{_UNFINISHED_MARK}"):
                shutil.rmtree(mark.with_suffix(""), ignore_errors=True)
                mark.unlink(missing_ok=True)

    def commit(self, tokens: int, finished: bool) -> None:
        """Store the staged folder as the run's latest checkpoint. All ranks must call it.

        Args:
            tokens: How many tokens the run has trained on.
            finished: Whether this is the run's last step.
        """
        trainer = self._trainer
        trial = self._trial
        state = trainer.state
        is_best = state.best_global_step == state.global_step
        record = CheckpointRecord(
            step=state.global_step,
            owner=trial.owner,
            finished=finished,
            settings=self._settings,
            length=resuming.asked_length(trainer.args),
            tokens=tokens,
            unlogged_loss=statistics.fmean(trial.allgather(upstream.unlogged_loss(trainer))),
            last_logged_step=upstream.last_logged_step(trainer),
            previous=self.latest,
            best=None if is_best else self.best,
            keeps_best=trainer.args.load_best_model_at_end,
        )
        if trial.ranks.is_chief:
            if self._ranking and not (record.keeps_best or trial.ephemeral):
                # Name the best checkpoint, so that the run folder's clean-up does not delete it.
                record.best = self._best_earlier(self._ranking)
            with trial.history.thinned_folder() as thinned:
                report = write_report(thinned)
            if trial.ephemeral:  # On a cluster, only checkpoints outlast the container.
                shutil.copy(report, self.staged)
        self._last_saved = time.monotonic()
        with trial.waiting_at_most(None):
            keep = trainer.args.save_total_limit
            spared = []
            if keep and trial.ranks.is_chief and not trial.ephemeral:
                spared = self._spared.find(keep)
            self.latest = trial.commit(self.staged, record, keep, spared)
        if is_best:
            self.best = self.latest
        state.best_model_checkpoint = None
        if self.best and not trial.ephemeral:
            state.best_model_checkpoint = trial.describe(self.best)

    def _scores(self, metric: str, steps: Iterable[int]) -> dict[int, float]:
        """Return a validation metric at those of `steps` that have it, even before a resume."""
        values = {}
        for step, metrics in self._trial.history.validations_at(steps).items():
            if step > self.compares_after and isinstance(metrics.get(metric), int | float):
                values[step] = metrics[metric]
        return values

    def _best_earlier(self, ranking: Ranking) -> str | None:
        """Return the name of the best earlier checkpoint, or None if this step is as good.

        Only rank 0 may call it.
        """
        stored = self._trial.stored_checkpoints()
        now = self._trainer.state.global_step
        scores = self._scores(ranking.metric, [*stored, now])
        sign = 1 if ranking.smaller_is_better else -1
        steps = [step for step in scores if step <= now]
        best = min(steps, key=lambda step: (sign * scores[step], -step), default=now)
        return None if best == now else stored[best]

    def announce_best(self) -> None:
        """Log a job's best checkpoint, unless it is also the last. Rank 0 calls this at the end."""
        if self._ranking is None:
            return
        is_delivered = self._trainer.args.load_best_model_at_end
        best = self.best if is_delivered else self._best_earlier(self._ranking)
        if best is None or best == self.latest:
            return
        steps = {name: step for step, name in self._trial.stored_checkpoints().items()}
        last_step = self._trainer.state.global_step
        scores = self._scores(self._ranking.metric, [*steps.values(), last_step])
        if steps.get(best) not in scores or last_step not in scores:
            return
        if is_delivered:
            outcome = "The job delivers the best."
        else:
            outcome = "The job delivers the last. To use the best, name it as the model."
        log.info(
            "The best checkpoint is %s, with %s %.4f at step %d, and the last has %.4f. %s",
            self._trial.describe(best),
            self._ranking.metric,
            scores[steps[best]],
            steps[best],
            scores[last_step],
            outcome,
        )

    def offer_best(self) -> None:
        """Fetch the best checkpoint, and point the Trainer's `best_model_checkpoint` at it.

        This does nothing unless `load_best_model_at_end` is set and there is a best checkpoint. All
        ranks must call it. It raises `Damage` if the checkpoint's files or record are damaged.
        """
        if self.best is None or not self._trainer.args.load_best_model_at_end:
            return
        with self._trial.waiting_at_most(None):
            path = self._trial.fetch(self.best)
        record = CheckpointRecord.read(path)
        damage = record.damage(path) if record else "its record is missing"
        if damage:
            where = self._trial.describe(self.best)
            raise Damage(f"The best checkpoint, {where}, is damaged: {damage}. Restore it.")
        self._trainer.state.best_model_checkpoint = str(path)
