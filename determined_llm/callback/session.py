"""One call of `trainer.train()`: resume, report, checkpoint and pause."""

import contextlib
import dataclasses
import shutil
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from transformers import Trainer

from determined_llm.callback import resuming, upstream
from determined_llm.callback.metrics import StepMetrics
from determined_llm.console import log
from determined_llm.errors import UserError
from determined_llm.records import CheckpointRecord
from determined_llm.runtime.trial import Checkpoint, Trial

_UNFINISHED_MARK = ".unfinished"


class Paused(SystemExit):
    """Ends the process with status 0, skipping whatever the script does after train()."""

    def __init__(self) -> None:
        super().__init__(0)


@dataclasses.dataclass
class JobHooks:
    """What a job adds to its checkpoints."""

    settings: Mapping[str, Any]
    add_files: Callable[[Path, bool], None]
    """Called on every rank with the folder, and with whether training is over."""


class Session:
    def __init__(
        self, trainer: Trainer, trial: Trial, start: Checkpoint | None, job: JobHooks | None = None
    ) -> None:
        self.trainer = trainer
        self.trial = trial
        self.job = job
        self._start = start
        self._resumed = start.record if start else None
        self._settings = resuming.fixed_settings(trainer, job.settings if job else None)
        self.latest = start.name if start and self._resumed else None
        self.best: str | None = None
        self.metrics = StepMetrics(
            trial, trainer.args.device, self._resumed.tokens if self._resumed else 0
        )
        self._output_dir = Path(trainer.args.output_dir)
        self._step_open = False
        self._epoch_ended = False
        self._save_wanted = False
        self._saved_state_is_current = False
        self._validated_step = -1

    def run(self, train: Callable[..., Any], resume_from_checkpoint: Any, **kwargs: Any) -> Any:
        trainer, resumed = self.trainer, self._resumed
        self._remove_unfinished_saves()
        finished = False
        if self._start and resumed:
            where = self.trial.describe(self._start.name)
            resuming.refuse_changes(resumed.settings, self._settings, where)
            resume_from_checkpoint = str(self._start.path)
            finished = resumed.finished and resumed.length == resuming.asked_length(trainer.args)
            if finished:
                log.info("This run finished at step %d. There is nothing to train.", resumed.step)
            else:
                log.info("Resuming at step %d from checkpoint %s.", resumed.step, where)
        elif self._start:
            log.info("Starting at step 0 from the weights of checkpoint %s.", self._start.name)
            resuming.warm_start(trainer, self._start)
        self.trial.begin(resumed.step if resumed else None)

        with contextlib.ExitStack() as overrides:
            overrides.enter_context(upstream.around_housekeeping(trainer, self._housekeeping))
            overrides.enter_context(self._counting_tokens())
            if finished:
                overrides.enter_context(upstream.without_steps(trainer))
            if resumed and trainer.args.eval_on_start:
                trainer.args.eval_on_start = False
                overrides.callback(setattr, trainer.args, "eval_on_start", True)
            self._overrides = overrides
            output = train(resume_from_checkpoint=resume_from_checkpoint, **kwargs)
        return self._with_past_loss(output) if finished else output

    def _counting_tokens(self) -> contextlib.AbstractContextManager[None]:
        original = self.trainer.training_step

        def training_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            self.metrics.count_tokens(inputs)
            return original(model, inputs, *args, **kwargs)

        return upstream.overriding(self.trainer, "training_step", training_step)

    def _with_past_loss(self, output: Any) -> Any:
        losses = [row["loss"] for row in self.trainer.state.log_history if "loss" in row]
        loss = statistics.fmean(losses or [0.0])
        return output._replace(training_loss=loss, metrics=output.metrics | {"train_loss": loss})

    # Events, passed on by the callback.

    def train_began(self) -> None:
        trainer, state = self.trainer, self.trainer.state
        if self._resumed:
            if self._resumed.step > state.max_steps:
                raise UserError(
                    f"This run is at step {self._resumed.step} already, past its new length of "
                    f"{state.max_steps} steps. Make it longer, or start a new run."
                )
            if self._resumed.step == state.max_steps:
                self._overrides.enter_context(upstream.without_steps(trainer))
            # The restored state holds the old intervals, which would override the arguments.
            state.compute_steps(trainer.args, state.max_steps)
            upstream.restore_loss_window(
                trainer, self._resumed.unlogged_loss, self._resumed.last_logged_step
            )
            is_best = state.best_global_step == self._resumed.step
            self.best = self.latest if is_best else self._resumed.best
            if trainer.args.load_best_model_at_end:
                self._point_at_best()
        self.metrics.start_clock()

    def epoch_began(self) -> None:
        self._report(with_training=False)  # The evaluation before the first step.
        self.metrics.start_clock()

    def step_ended(self) -> None:
        self.metrics.stop_clock()
        self._step_open, self._epoch_ended = True, False

    def epoch_ended(self) -> None:
        self._epoch_ended = True

    def evaluated(self, metrics: Mapping[str, Any]) -> None:
        self.metrics.add_validation(metrics)
        self._validated_step = self.trainer.state.global_step
        self._saved_state_is_current = False

    def saved(self) -> None:
        self._save_wanted = self._saved_state_is_current = True

    # The end of a step.

    def _housekeeping(self, log_evaluate_save: Callable[[], None]) -> None:
        trainer = self.trainer
        if not self._step_open:
            return self._after_unforeseen_epoch_end(log_evaluate_save)
        if self._epoch_ended and trainer.control.should_log:
            self._saved_state_is_current = False
        self._marked(log_evaluate_save)
        control, state = trainer.control, trainer.state
        over = control.should_training_stop
        epoch_ends = over or control.should_epoch_stop or float(state.epoch).is_integer()
        if epoch_ends and not self._epoch_ended:
            return  # The epoch's own log, evaluation and save belong to this step too.

        if over:
            self._complete_last_step(log_evaluate_save)
        pause = self.trial.should_pause() and not over
        is_best = state.best_global_step == state.global_step
        if over or pause or (is_best and trainer.args.load_best_model_at_end):
            self._save_wanted = True
        # Reported first, so that no checkpoint is ahead of the metrics.
        self._report(upstream.loss_window(trainer)[1] == state.global_step)
        if self.trial.ranks.is_chief:
            self.trial.report_progress(1.0 if over else state.global_step / state.max_steps)
        if self._save_wanted:
            self._checkpoint(log_evaluate_save, finished=over)
        self._unfinished_mark().unlink(missing_ok=True)
        self._step_open = self._save_wanted = self._saved_state_is_current = False
        if pause:
            log.info(
                "Paused at step %d of %d, with a checkpoint.", state.global_step, state.max_steps
            )
            self.trial.confirm_pause()
            raise Paused
        if over and self.best and trainer.args.load_best_model_at_end:
            self._point_at_best()
        self.metrics.start_clock()

    def _after_unforeseen_epoch_end(self, log_evaluate_save: Callable[[], None]) -> None:
        """A stream without a length ran dry after its last step was reported."""
        state = self.trainer.state
        if self._resumed and state.global_step == self._resumed.step:
            return
        self.trainer.control.should_log = False  # The next log covers these steps.
        if self._validated_step == state.global_step:
            self.trainer.control.should_evaluate = False
        self._marked(log_evaluate_save)
        self._report(with_training=False)
        if self._save_wanted:
            self._checkpoint(log_evaluate_save, finished=False)
        self._unfinished_mark().unlink(missing_ok=True)
        self._save_wanted = self._saved_state_is_current = False

    def _complete_last_step(self, log_evaluate_save: Callable[[], None]) -> None:
        """Determined's clean-up ranks a checkpoint by the validation at its very step."""
        trainer, step = self.trainer, self.trainer.state.global_step
        if upstream.loss_window(trainer)[1] != step:
            trainer.control.should_log = True
            self._saved_state_is_current = False
        can_validate = trainer.eval_dataset is not None
        trainer.control.should_evaluate = can_validate and self._validated_step != step
        self._marked(log_evaluate_save)
        metric = self.trial.searcher.get("metric")
        if not can_validate and metric in self.metrics.training:
            self.metrics.add_validation({metric: self.metrics.training[metric]})

    def _report(self, with_training: bool) -> None:
        model = self.trainer.accelerator.unwrap_model(self.trainer.model)
        predicts_tokens = getattr(model, "get_output_embeddings", lambda: None)() is not None
        # A preference loss is no cross-entropy, so its exponent means nothing.
        plain_loss = not hasattr(self.trainer, "ref_model")
        self.metrics.report(self.trainer.state, with_training, predicts_tokens and plain_loss)

    # Checkpoints. The Trainer writes where it always does, so other callbacks find its files.

    def _staged(self) -> Path:
        return self._output_dir / f"checkpoint-{self.trainer.state.global_step}"

    def _unfinished_mark(self) -> Path:
        return self._staged().with_suffix(_UNFINISHED_MARK)

    def _marked(self, log_evaluate_save: Callable[[], None]) -> None:
        if self.trainer.control.should_save or self.trainer.control.should_evaluate:
            self._output_dir.mkdir(parents=True, exist_ok=True)
            self._unfinished_mark().touch()
        log_evaluate_save()

    def _remove_unfinished_saves(self) -> None:
        """The mark tells what a killed run left from checkpoints that are the user's own."""
        if self.trial.ranks.local_rank == 0:
            for mark in self._output_dir.glob(f"checkpoint-*{_UNFINISHED_MARK}"):
                shutil.rmtree(mark.with_suffix(""), ignore_errors=True)
                mark.unlink(missing_ok=True)

    def _checkpoint(self, log_evaluate_save: Callable[[], None], finished: bool) -> None:
        trainer, state = self.trainer, self.trainer.state
        if not self._saved_state_is_current:
            trainer.control.should_save = True
            self._marked(log_evaluate_save)
        if self.job:
            self.job.add_files(self._staged(), finished)
        loss, last_logged_step = upstream.loss_window(trainer)
        is_best = state.best_global_step == state.global_step
        record = CheckpointRecord(
            step=state.global_step,
            owner=self.trial.owner,
            finished=finished,
            settings=self._settings,
            length=resuming.asked_length(trainer.args),
            tokens=self.metrics.total_tokens(),
            unlogged_loss=statistics.fmean(self.trial.allgather(loss)),
            last_logged_step=last_logged_step,
            previous=self.latest,
            best=None if is_best else self.best,
        )
        self.latest = self.trial.commit(self._staged(), record, trainer.args.save_total_limit)
        if is_best:
            self.best = self.latest
        state.best_model_checkpoint = None
        if self.best and not self.trial.ephemeral:
            state.best_model_checkpoint = self.trial.describe(self.best)

    def _point_at_best(self) -> None:
        if self.best is None:
            return
        path = self.trial.fetch(self.best)
        record = CheckpointRecord.read(path)
        if damage := record.damage(path) if record else "its record is missing":
            where = self.trial.describe(self.best)
            raise UserError(f"The best checkpoint, {where}, is damaged: {damage}. Restore it.")
        self.trainer.state.best_model_checkpoint = str(path)
