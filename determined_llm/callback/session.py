"""One call of `trainer.train()`: resume, report, checkpoint and pause.

After each step the Trainer does its housekeeping: it logs, evaluates and saves, as far as each is
due. The session then closes the step. It reports the metrics, then commits a checkpoint, and only
then confirms a pause. In that order, a kill at any moment loses no metric.

Every rank has a session, and all go through the same calls. The chief, rank 0, alone reports.

A "job" is a run that this library builds from a config. A "script" is a user's own code with its
own Trainer. The "searcher" is Determined's hyperparameter search, and a "rung" is a point in
training at which the searcher compares trials and may stop this one.
"""

import contextlib
import dataclasses
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path

from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import TrainOutput

from determined_llm.callback import divergence, resharding, resuming, upstream, weights
from determined_llm.callback.metrics import StepMetrics, adds_router_loss, takes_cross_entropy
from determined_llm.callback.saving import Checkpoints, Ranking
from determined_llm.callback.searching import RungTracker
from determined_llm.config.resume import recorded_changes, refuse_resume
from determined_llm.records.report import write_report
from determined_llm.records.run_folder import CheckpointRecord, Metrics, RunFolder
from determined_llm.runtime.local import GROUP_NAME
from determined_llm.runtime.trial import Checkpoint, EndedEarly, Trial
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError

_LOG_ENTRIES_OF_A_JOB = 100

Housekeeping = Callable[[], None]
"""The Trainer's "log, evaluate, save", each done if its flag in `trainer.control` is set."""


class Diverged(UserError):
    """A step or a validation met values that are not finite. All ranks must raise it together."""


@dataclasses.dataclass
class JobHooks:
    """The settings and callbacks that a job gives its session. A user's script has none."""

    settings: Mapping[str, object]
    """The job's settings that a resume may not change."""
    add_files: Callable[[Path, bool], None]
    """`add_files(folder, is_finished)` adds the job's files to a checkpoint. All ranks call it."""
    tokens_in: Callable[[int], int] | None
    """`tokens_in(n)` counts the tokens in the first n steps. None if not known in advance."""
    has_perplexity: bool
    """Whether the loss is a cross-entropy, so that `exp(loss)` is a perplexity."""
    ranking: Ranking
    """The validation metric that decides which checkpoint is the best."""
    check_result: Callable[[], None]
    """Raises if the run must not count as finished. All ranks call it after the last step."""
    load_weights: Callable[[Path], bool]
    """Loads a checkpoint's weights on all ranks, or returns False to leave that to the session."""


class Session:
    """Runs a Trainer once as part of a trial. `events.SessionEvents` must pass it the events.

    Args:
        trainer: A Trainer that has not begun to train.
        trial: Where the reports and checkpoints go, and where a pause comes from.
        start: The checkpoint to begin from. The run resumes from it if it has a `record`, and
            otherwise takes only its weights.
        job: What a job adds. It is None for a user's script.
        save_minutes: Save a checkpoint whenever the last one is this old.
    """

    def __init__(
        self,
        trainer: Trainer,
        trial: Trial,
        start: Checkpoint | None,
        job: JobHooks | None = None,
        save_minutes: float | None = None,
    ) -> None:
        self.trainer = trainer
        self.trial = trial
        self.job = job
        self._start = start
        self._save_minutes = save_minutes
        self._resumed = start.record if start else None
        self._settings = resuming.fixed_settings(trainer, job.settings if job else None)
        self.checkpoints = Checkpoints(trainer, trial, self._settings, job.ranking if job else None)
        self.checkpoints.latest = start.name if start and self._resumed else None
        tokens = self._resumed.tokens if self._resumed else 0
        self.metrics = StepMetrics(trial, trainer.args.device, tokens, self._has_perplexity())
        self._search: RungTracker | None = None
        if trial.searcher.is_search:
            self._search = RungTracker(trial.searcher, self.metrics.total_tokens)
        self._new_schedule = resuming.NewSchedule(trainer)
        self._overrides = contextlib.ExitStack()
        """Undoes all changes to the Trainer when `run` ends."""
        self._step_open = False
        """Whether the optimizer has taken a step that is not closed yet."""
        self._epoch_ended = False
        self._save_wanted = False
        self._saved_state_is_current = False
        """Whether the Trainer has saved this step, and has not logged or evaluated since."""
        self._validated_step = -1
        self._checked_step = -1
        """The last step at which the weights were checked for values that are not finite."""

    def _has_perplexity(self) -> bool:
        if str(self.trial.searcher.metric).endswith("perplexity"):  # The user asked for it.
            return True
        is_cross_entropy = (
            self.job.has_perplexity if self.job else takes_cross_entropy(self.trainer)
        )
        return is_cross_entropy and not adds_router_loss(self.trainer.model)

    def run(self, train: Callable, resume_from_checkpoint: object, **kwargs: object) -> TrainOutput:
        """Call the Trainer's own `train` with `kwargs`, and return its result.

        `resume_from_checkpoint` is passed on only if the run has no checkpoint to resume from.

        Raises:
            EndedEarly: The trial was paused or stopped, or diverged in a search. This is a
                `SystemExit`, so the caller's later code never sees a half-trained model.
            UserError: The run cannot be resumed with these settings, or it diverged.
        """
        start = self._start
        resumed = self._resumed
        self.checkpoints.remove_unfinished()
        is_finished = False
        if start and resumed:
            is_finished = self._check_resume(start, resumed, resume_from_checkpoint)
            resume_from_checkpoint = str(start.path)
        elif start:
            log.info("Starting at step 0 from the weights of checkpoint %s.", start.name)
            weights.warm_start(self.trainer, start)
        self.trial.begin(resumed.step if resumed else None)

        with self._overrides:
            self._take_over_trainer(is_finished)
            try:
                output = train(resume_from_checkpoint=resume_from_checkpoint, **kwargs)
            except Diverged as error:
                if not self._step_open:  # The step under way has not been counted.
                    self.trainer.state.global_step += 1
                # This reports the divergence, and raises UserError or, in a search, EndedEarly.
                self._report(with_training=False, diverged=str(error))
                raise
        if self.trial.ranks.is_chief:
            self.checkpoints.announce_best()
            if not (self.job or self.trial.ephemeral):  # A job writes it when it delivers.
                write_report(RunFolder(self.trial.workdir))
        return self._with_past_loss(output) if is_finished else output

    def _check_resume(self, start: Checkpoint, record: CheckpointRecord, asked: object) -> bool:
        """Refuse changed settings, announce the resume, and return whether the run is finished."""
        where = self.trial.describe(start.name)
        refuse_resume(recorded_changes(record.settings, self._settings), where)
        if asked not in (None, False, True):
            log.warning("The run has gone on since %s, so that is not used.", asked)
        if record.finished and record.length == resuming.asked_length(self.trainer.args):
            log.info("This run finished at step %d. There is nothing to train.", record.step)
            return True
        log.info("Resuming at step %d from checkpoint %s.", record.step, where)
        return False

    def _take_over_trainer(self, is_finished: bool) -> None:
        """Make the changes to the Trainer that last until `run` ends."""
        trainer = self.trainer
        args = trainer.args
        enter = self._overrides.enter_context
        enter(upstream.around_housekeeping(trainer, self._housekeeping))
        enter(upstream.around_saving(trainer, self._save_unless_diverged))
        enter(self.trial.waiting_at_most(args.ddp_timeout))
        if self._resumed:
            enter(self._new_schedule.remembering())
        enter(self._counting_tokens())
        enter(upstream.loading_through(trainer, self._load_weights))
        if trainer.is_deepspeed_enabled:
            enter(resharding.loading_any_world_size(trainer, self.trial))
        if is_finished:
            enter(upstream.without_steps(trainer))
        self._overrides.callback(setattr, args, "eval_on_start", args.eval_on_start)
        if self._resumed:
            args.eval_on_start = False
        elif self._search and trainer.eval_dataset is not None:
            args.eval_on_start = True  # It shows early whether the searcher's metric exists.

    def _load_weights(self, checkpoint: Path) -> bool:
        """Load weights that the Trainer cannot, and return whether they were loaded here."""
        if self.job and self.job.load_weights(checkpoint):
            return True
        return weights.load_renamed(self.trainer, checkpoint)

    def _counting_tokens(self) -> contextlib.AbstractContextManager[None]:
        """Return a context that counts tokens in `training_step`, as no event carries a batch."""
        original = self.trainer.training_step

        def training_step(model: object, inputs: object, *args: object, **kwargs: object) -> object:
            self.metrics.count_tokens(inputs)
            return original(model, inputs, *args, **kwargs)

        return upstream.overriding(self.trainer, "training_step", training_step)

    def _with_past_loss(self, output: TrainOutput) -> TrainOutput:
        """Return `output` with the finished run's mean logged loss, as this call took no step."""
        losses = [row["loss"] for row in self.trainer.state.log_history if "loss" in row]
        loss = statistics.fmean(losses or [0.0])
        return output._replace(training_loss=loss, metrics=output.metrics | {"train_loss": loss})

    # Events, passed on by the callback.

    def train_began(self) -> None:
        """Finish setting up, now that the Trainer has its length and has loaded any checkpoint."""
        args = self.trainer.args
        state = self.trainer.state
        if args.ddp_timeout != TrainingArguments.ddp_timeout:
            upstream.limit_collectives(args.ddp_timeout, except_named=GROUP_NAME)
        if self._start and self._resumed:
            self._finish_resuming(self._start, self._resumed)
        if self._search:
            planned_tokens = None
            if self.trial.searcher.time_metric == "tokens" and self.job and self.job.tokens_in:
                planned_tokens = self.job.tokens_in(state.max_steps)
            self._search.check_length(args, state.max_steps, planned_tokens)
            self._search.reaches_rung(state)  # Skip the rungs that were passed before a resume.
        self.metrics.start_clock()

    def _finish_resuming(self, start: Checkpoint, record: CheckpointRecord) -> None:
        trainer = self.trainer
        state = trainer.state
        if record.step > state.max_steps:
            raise UserError(
                f"This run is at step {record.step} already, past its new length of "
                f"{state.max_steps} steps. Make it longer, or start a new run."
            )
        if record.step == state.max_steps:
            self._overrides.enter_context(upstream.without_steps(trainer))
        if resuming.planned_steps(start) != state.max_steps:
            self._new_schedule.catch_up()
        # Recompute the log, eval and save intervals. The restored ones would override the args.
        state.compute_steps(trainer.args, state.max_steps)
        upstream.restore_unlogged_loss(trainer, record.unlogged_loss, record.last_logged_step)
        is_best = state.best_global_step == record.step
        self.checkpoints.best = self.checkpoints.latest if is_best else record.best
        self.checkpoints.offer_best()

    def epoch_began(self) -> None:
        """Report any validation that ran before the first step, and start timing the next step."""
        self._report(with_training=False)
        self.metrics.start_clock()

    def step_ended(self) -> None:
        """Note that the optimizer has taken a step, which is closed after its housekeeping."""
        self.metrics.stop_clock()
        self._step_open = True
        self._epoch_ended = False
        # The Trainer writes its whole log into every checkpoint. A job has `metrics.jsonl` instead,
        # while a script may read the log after a resume.
        if self.job:
            del self.trainer.state.log_history[:-_LOG_ENTRIES_OF_A_JOB]

    def epoch_ended(self) -> None:
        """Note that the next housekeeping is the epoch's, and so the last of the latest step."""
        self._epoch_ended = True

    def evaluated(self, metrics: Mapping[str, object]) -> None:
        """Keep a validation's results for this step's report."""
        self.metrics.add_validation(metrics)
        self._validated_step = self.trainer.state.global_step
        self._saved_state_is_current = False

    def saved(self) -> None:
        """Note that the Trainer has saved this step, so that closing it commits a checkpoint."""
        self._save_wanted = True
        self._saved_state_is_current = True

    # The end of a step.

    def _housekeeping(self, original: Housekeeping) -> None:
        """Run the Trainer's log, evaluate and save, and then close the step.

        After an epoch's last step the Trainer runs its housekeeping twice, once for the step and
        once for the epoch. That step is closed only after the second call.
        """
        housekeeping = self.checkpoints.marking(original)
        trainer = self.trainer
        if not self._step_open:
            self._after_unforeseen_epoch_end(housekeeping)
            return
        if self._epoch_ended and trainer.control.should_log:
            self._saved_state_is_current = False
        housekeeping()
        stops = trainer.control.should_training_stop or trainer.control.should_epoch_stop
        # At an epoch's end, the epoch's own log, evaluation and save belong to this step too.
        if self._epoch_ended or not (stops or float(trainer.state.epoch).is_integer()):
            self._close_step(housekeeping)

    def _close_step(self, housekeeping: Housekeeping) -> None:
        """Report the step, commit a checkpoint if one is due, and end the run if it must end."""
        trainer = self.trainer
        trial = self.trial
        state = trainer.state
        on_rung = bool(self._search and self._search.reaches_rung(state))
        if trainer.control.should_training_stop or on_rung:
            self._validate(housekeeping)
        is_over = trainer.control.should_training_stop
        pauses = trial.should_pause() and not is_over
        is_due = self._save_minutes and self.checkpoints.older_than(self._save_minutes)
        if is_over or pauses or is_due or self.metrics.validation:
            # Check now: a save may follow the report, and the report must show any divergence.
            self._end_if_diverged()
        # Reported first, so that no checkpoint is ahead of the metrics.
        is_stopped = self._report(with_training=self._has_logged_step(), last=is_over)
        if is_over and self.job:
            self.job.check_result()  # Before the checkpoint that marks the run as finished.
        if trial.ranks.is_chief:
            trial.report_progress(1.0 if is_over else state.global_step / state.max_steps)
        is_best = state.best_global_step == state.global_step
        ends = is_over or pauses or is_stopped
        if ends or is_due or (is_best and trainer.args.load_best_model_at_end):
            self._save_wanted = True
        self._save_if_wanted(housekeeping, finished=is_over)
        if ends:
            trial.settle()
        self._step_open = False

        where = f"at step {state.global_step} of {state.max_steps}, with a checkpoint"
        if is_over:
            self.checkpoints.offer_best()
        elif is_stopped:
            log.info("The searcher stopped this trial %s.", where)
            trial.note_ending("stopped")
            raise EndedEarly
        elif pauses:
            log.info("Paused %s.", where)
            trial.confirm_pause()
            raise EndedEarly
        self.metrics.start_clock()

    def _after_unforeseen_epoch_end(self, housekeeping: Housekeeping) -> None:
        """Run the epoch's housekeeping if a streamed data set ended after a step was closed."""
        step = self.trainer.state.global_step
        if self._resumed and step == self._resumed.step:
            return
        self.trainer.control.should_log = False  # The next log covers these steps.
        if self._validated_step == step:
            self.trainer.control.should_evaluate = False
        housekeeping()
        self._report(with_training=False)
        self._save_if_wanted(housekeeping, finished=False)

    def _validate(self, housekeeping: Housekeeping) -> None:
        """Log and validate this step, if the Trainer has not.

        A searcher's rungs, and Determined's checkpoint clean-up, need a validation at exactly this
        step. Without validation data, the training metrics are reported as the validation if this
        is a search or they hold the searcher's metric.
        """
        trainer = self.trainer
        if not self._has_logged_step():
            trainer.control.should_log = True
            self._saved_state_is_current = False
        can_evaluate = trainer.eval_dataset is not None
        is_validated = self._validated_step == trainer.state.global_step
        trainer.control.should_evaluate = can_evaluate and not is_validated
        housekeeping()
        if can_evaluate:
            return
        if self._search or self.trial.searcher.metric in self.metrics.training:
            self.metrics.add_validation(self.metrics.training)

    def _has_logged_step(self) -> bool:
        return bool(upstream.last_logged_step(self.trainer) == self.trainer.state.global_step)

    def _save_unless_diverged(self, save: Callable[[], None]) -> None:
        self._end_if_diverged()
        save()
        with self.trial.waiting_at_most(None):  # No timeout: rank 0 may write for a long time.
            self.trial.allgather(None)

    def _end_if_diverged(self) -> None:
        """End the run if a loss or a weight on any rank is not finite. All ranks must call it.

        The logs may be far apart, so this looks at the weights themselves.
        """
        trainer = self.trainer
        if self._checked_step == trainer.state.global_step:
            return
        self._checked_step = trainer.state.global_step
        unlogged = {"loss": upstream.unlogged_loss(trainer)}
        found_here = self._diverged_metric(unlogged) or divergence.in_weights(trainer.model)
        found_anywhere = next(filter(None, self.trial.allgather(found_here)), None)
        found = self._diverged_metric(self.metrics.training) or found_anywhere
        if found:
            self._report(with_training=self._has_logged_step(), diverged=found)

    def _diverged_metric(self, training: Metrics) -> str | None:
        if not (self._search or self.job):  # A script outside a search may log NaN freely.
            return None
        metric = self.trial.searcher.metric
        fp16 = self.trainer.args.fp16
        return divergence.in_metrics(training, self.metrics.validation, metric, fp16=fp16)

    def _report(self, with_training: bool, last: bool = False, diverged: str | None = None) -> bool:
        """Report this step, and return whether the searcher stops the trial here.

        All ranks must call it. If the run has `diverged`, or a metric shows that, it ends the run.
        """
        trial = self.trial
        state = self.trainer.state
        training = self.metrics.training if with_training else {}
        diverged = diverged or self._diverged_metric(training)
        validation = self.metrics.validation
        if self._search and (validation or diverged):
            self._search.complete(validation, state, last=last, diverged=bool(diverged))
        self.metrics.report(state, with_training)
        if diverged:
            self._end_diverged(f"Training diverged at step {state.global_step}: {diverged}.")
        if not self._search or not validation:
            return False
        is_stopped = trial.ranks.is_chief and trial.is_stopped(validation)
        return trial.allgather(is_stopped)[0]  # The chief's answer.

    def _end_diverged(self, message: str) -> None:
        self.trial.settle()
        self.trial.allgather(None)  # Barrier: all ranks stop writing before folders are deleted.
        self.checkpoints.remove_unfinished()
        if not self._search:
            raise UserError(f"{message} Lower training.learning_rate, or lengthen the warm-up.")
        log.info("%s The trial ends with the worst score, and the search goes on.", message)
        self.trial.note_ending("diverged")
        raise EndedEarly

    def _save_if_wanted(self, housekeeping: Housekeeping, finished: bool) -> None:
        if self._save_wanted:
            if not self._saved_state_is_current:
                self.trainer.control.should_save = True
                housekeeping()
            if self.job:
                self.job.add_files(self.checkpoints.staged, finished)
            self.checkpoints.commit(self.metrics.total_tokens(), finished)
        self.checkpoints.unmark()
        self._save_wanted = False
        self._saved_state_is_current = False
