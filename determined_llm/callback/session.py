"""One call of `trainer.train()`: resume, report, checkpoint and pause."""

import contextlib
import dataclasses
import functools
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path

from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import TrainOutput

from determined_llm.callback import divergence, resharding, resuming, upstream
from determined_llm.callback.metrics import StepMetrics
from determined_llm.callback.saving import Checkpoints, Ranking
from determined_llm.callback.schedule import NewSchedule
from determined_llm.callback.searching import RungTracker
from determined_llm.config.resume import recorded_changes, refuse_resume
from determined_llm.records.run_folder import Metrics
from determined_llm.runtime.local import GROUP_NAME
from determined_llm.runtime.trial import Checkpoint, EndedEarly, Trial
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError

Housekeeping = Callable[[], None]
"""The Trainer's "log, evaluate, save", each done if its flag in `trainer.control` is set."""


class Diverged(UserError):
    """A step or a validation met values that are not finite. All ranks must raise it together."""


@dataclasses.dataclass
class JobHooks:
    """What a job adds to its checkpoints."""

    settings: Mapping[str, object]
    add_files: Callable[[Path, bool], None]
    """Called on every rank with the folder, and with whether training is over."""
    tokens_in: Callable[[int], int] | None
    """The first so many steps, where that is known beforehand."""
    has_perplexity: bool
    ranking: Ranking | None = None  # OLD: remove the three defaults
    check_result: Callable[[], None] | None = None
    load_weights: Callable[[Path], bool] | None = None


class Session:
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
        ranking = (job.ranking or Ranking(*trainer.main_metric())) if job else None
        self.checkpoints = Checkpoints(trainer, trial, self._settings, ranking)
        self.checkpoints.latest = start.name if start and self._resumed else None
        tokens = self._resumed.tokens if self._resumed else 0
        searcher = trial.searcher
        perplexity = job.has_perplexity if job else _takes_cross_entropy(trainer)
        perplexity &= not _adds_router_loss(trainer.model)
        perplexity |= str(searcher.metric).endswith("perplexity")  # Then the user vouches for it.
        self.metrics = StepMetrics(trial, trainer.args.device, tokens, perplexity)
        self._search = (
            RungTracker(searcher, self.metrics.total_tokens) if searcher.is_search else None
        )
        self._overrides = contextlib.ExitStack()
        self._step_open = False
        self._epoch_ended = False
        self._save_wanted = False
        self._saved_state_is_current = False
        self._validated_step = -1
        self._checked_step = -1
        self._new_schedule = NewSchedule(trainer)

    def run(self, train: Callable, resume_from_checkpoint: object, **kwargs: object) -> TrainOutput:
        trainer, resumed = self.trainer, self._resumed
        self.checkpoints.remove_unfinished()
        finished = False
        if self._start and resumed:
            where = self.trial.describe(self._start.name)
            refuse_resume(recorded_changes(resumed.settings, self._settings), where)
            if resume_from_checkpoint not in (None, False, True):
                log.warning(
                    "The run has gone on since %s, so that is not used.", resume_from_checkpoint
                )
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

        with self._overrides as overrides:
            overrides.enter_context(upstream.around_housekeeping(trainer, self._housekeeping))
            overrides.enter_context(upstream.around_saving(trainer, self._save_if_sound))
            overrides.enter_context(self.trial.waiting_at_most(trainer.args.ddp_timeout))
            if resumed:
                overrides.enter_context(self._new_schedule.remembering())
            overrides.enter_context(self._counting_tokens())
            load = functools.partial(resuming.load_renamed, trainer)
            overrides.enter_context(upstream.loading_through(trainer, load))
            if trainer.is_deepspeed_enabled:
                overrides.enter_context(resharding.on_any_slots(trainer, self.trial))
            if finished:
                overrides.enter_context(upstream.without_steps(trainer))
            overrides.callback(setattr, trainer.args, "eval_on_start", trainer.args.eval_on_start)
            if resumed:
                trainer.args.eval_on_start = False
            elif self._search and trainer.eval_dataset is not None:
                trainer.args.eval_on_start = True  # It shows whether the searcher's metric exists.
            try:
                output = train(resume_from_checkpoint=resume_from_checkpoint, **kwargs)
            except Diverged as error:
                if not self._step_open:  # The step under way has not been counted.
                    trainer.state.global_step += 1
                self._report(with_training=False, diverged=str(error))
                raise
        if self.trial.ranks.is_chief:
            self.checkpoints.announce_best()
        return self._with_past_loss(output) if finished else output

    def _counting_tokens(self) -> contextlib.AbstractContextManager[None]:
        original = self.trainer.training_step

        def training_step(model: object, inputs: object, *args: object, **kwargs: object) -> object:
            self.metrics.count_tokens(inputs)
            return original(model, inputs, *args, **kwargs)

        return upstream.overriding(self.trainer, "training_step", training_step)

    def _with_past_loss(self, output: TrainOutput) -> TrainOutput:
        losses = [row["loss"] for row in self.trainer.state.log_history if "loss" in row]
        loss = statistics.fmean(losses or [0.0])
        return output._replace(training_loss=loss, metrics=output.metrics | {"train_loss": loss})

    # Events, passed on by the callback.

    def train_began(self) -> None:
        trainer, state = self.trainer, self.trainer.state
        if trainer.args.ddp_timeout != TrainingArguments.ddp_timeout:
            upstream.limit_collectives(trainer.args.ddp_timeout, except_named=GROUP_NAME)
        if self._resumed:
            if self._resumed.step > state.max_steps:
                raise UserError(
                    f"This run is at step {self._resumed.step} already, past its new length of "
                    f"{state.max_steps} steps. Make it longer, or start a new run."
                )
            if self._resumed.step == state.max_steps:
                self._overrides.enter_context(upstream.without_steps(trainer))
            if self._start and resuming.planned_steps(self._start) != state.max_steps:
                self._new_schedule.catch_up()
            # The restored state holds the old intervals, which would override the arguments.
            state.compute_steps(trainer.args, state.max_steps)
            upstream.restore_loss_window(
                trainer, self._resumed.unlogged_loss, self._resumed.last_logged_step
            )
            is_best = state.best_global_step == self._resumed.step
            self.checkpoints.best = self.checkpoints.latest if is_best else self._resumed.best
            self.checkpoints.offer_best()
        if self._search:
            count = self.job and self.trial.searcher.time_metric == "tokens" and self.job.tokens_in
            planned = count(state.max_steps) if count else None
            self._search.check_length(trainer.args, state.max_steps, planned)
            self._search.reaches_rung(state)  # Those before a resume were judged already.
        self.metrics.start_clock()

    def epoch_began(self) -> None:
        self._report(with_training=False)  # The evaluation before the first step.
        self.metrics.start_clock()

    def step_ended(self) -> None:
        self.metrics.stop_clock()
        self._step_open, self._epoch_ended = True, False

    def epoch_ended(self) -> None:
        self._epoch_ended = True

    def evaluated(self, metrics: Mapping[str, object]) -> None:
        self.metrics.add_validation(metrics)
        self._validated_step = self.trainer.state.global_step
        self._saved_state_is_current = False

    def saved(self) -> None:
        self._save_wanted = self._saved_state_is_current = True

    # The end of a step.

    def _housekeeping(self, housekeeping: Housekeeping) -> None:
        housekeeping = self.checkpoints.marking(housekeeping)
        control, state = self.trainer.control, self.trainer.state
        if not self._step_open:
            return self._after_unforeseen_epoch_end(housekeeping)
        if self._epoch_ended and control.should_log:
            self._saved_state_is_current = False
        housekeeping()
        control = self.trainer.control
        stops = control.should_training_stop or control.should_epoch_stop
        # At an epoch's end, the epoch's own log, evaluation and save belong to this step too.
        if self._epoch_ended or not (stops or float(state.epoch).is_integer()):
            self._close_step(housekeeping)

    def _close_step(self, housekeeping: Housekeeping) -> None:
        trainer, trial, state = self.trainer, self.trial, self.trainer.state
        on_rung = bool(self._search and self._search.reaches_rung(state))
        if trainer.control.should_training_stop or on_rung:
            self._validate(housekeeping)
        over = trainer.control.should_training_stop
        pause = trial.should_pause() and not over
        is_due = self._save_minutes and self.checkpoints.older_than(self._save_minutes)
        if over or pause or is_due or self.metrics.validation:
            self._end_if_unsound()  # A save may follow the report, which must hold the verdict.
        # Reported first, so that no checkpoint is ahead of the metrics.
        stopped = self._report(self._has_logged_step(), over)
        if over and self.job:
            # Before the checkpoint that marks the run as finished.
            (self.job.check_result or trainer.method.check_result)()
        if trial.ranks.is_chief:
            trial.report_progress(1.0 if over else state.global_step / state.max_steps)
        is_best = state.best_global_step == state.global_step
        ends = over or pause or stopped
        if ends or is_due or (is_best and trainer.args.load_best_model_at_end):
            self._save_wanted = True
        self._save_if_wanted(housekeeping, finished=over)
        if ends:
            trial.settle()
        self._step_open = False

        where = f"at step {state.global_step} of {state.max_steps}, with a checkpoint"
        if over:
            self.checkpoints.offer_best()
        elif stopped:
            log.info("The searcher stopped this trial %s.", where)
            trial.note_ending("stopped")
            raise EndedEarly
        elif pause:
            log.info("Paused %s.", where)
            trial.confirm_pause()
            raise EndedEarly
        self.metrics.start_clock()

    def _after_unforeseen_epoch_end(self, housekeeping: Housekeeping) -> None:
        """A stream without a length ran dry after its last step was reported."""
        state = self.trainer.state
        if self._resumed and state.global_step == self._resumed.step:
            return
        self.trainer.control.should_log = False  # The next log covers these steps.
        if self._validated_step == state.global_step:
            self.trainer.control.should_evaluate = False
        housekeeping()
        self._report(with_training=False)
        self._save_if_wanted(housekeeping, finished=False)

    def _validate(self, housekeeping: Housekeeping) -> None:
        """Rungs, and Determined's clean-up of checkpoints, need a validation at the very step."""
        trainer, step = self.trainer, self.trainer.state.global_step
        if upstream.loss_window(trainer)[1] != step:
            trainer.control.should_log = True
            self._saved_state_is_current = False
        can_evaluate = trainer.eval_dataset is not None
        trainer.control.should_evaluate = can_evaluate and self._validated_step != step
        housekeeping()
        if not can_evaluate and (
            self._search or self.trial.searcher.metric in self.metrics.training
        ):
            self.metrics.add_validation(self.metrics.training)

    def _has_logged_step(self) -> bool:
        return bool(upstream.loss_window(self.trainer)[1] == self.trainer.state.global_step)

    def _save_if_sound(self, save: Callable[[], None]) -> None:
        self._end_if_unsound()
        save()
        with self.trial.waiting_at_most(None):  # The chief may write for long, and alone.
            self.trial.allgather(None)

    def _end_if_unsound(self) -> None:
        """Collective. The logs may be far apart, so this looks at the weights themselves."""
        trainer = self.trainer
        if self._checked_step == trainer.state.global_step:
            return
        self._checked_step = trainer.state.global_step
        unlogged = {"loss": upstream.loss_window(trainer)[0]}
        found = self._diverged_metric(unlogged) or divergence.in_weights(trainer.model)
        found = next(filter(None, self.trial.allgather(found)), None)
        if found := self._diverged_metric(self.metrics.training) or found:
            self._report(self._has_logged_step(), diverged=found)

    def _diverged_metric(self, training: Metrics) -> str | None:
        if not (self._search or self.job):  # A script that runs alone may log what it likes.
            return None
        metric, fp16 = self.trial.searcher.metric, self.trainer.args.fp16
        return divergence.in_metrics(training, self.metrics.validation, metric, fp16)

    def _report(self, with_training: bool, last: bool = False, diverged: str | None = None) -> bool:
        """Collective. Returns whether the searcher stops the trial here."""
        metrics, trial, state = self.metrics, self.trial, self.trainer.state
        training = metrics.training if with_training else {}
        diverged = diverged or self._diverged_metric(training)
        validation = metrics.validation
        if self._search and (validation or diverged):
            self._search.complete(validation, state, last, bool(diverged))
        metrics.report(state, with_training)
        if diverged:
            self._end_diverged(f"Training diverged at step {state.global_step}: {diverged}.")
        if not self._search or not validation:
            return False
        return trial.allgather(trial.ranks.is_chief and trial.is_stopped(validation))[0]

    def _end_diverged(self, message: str) -> None:
        self.trial.settle()
        self.trial.allgather(None)  # No rank is writing what is removed next.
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
        self._save_wanted = self._saved_state_is_current = False


def _adds_router_loss(model: object) -> bool:
    return bool(getattr(getattr(model, "config", None), "output_router_logits", False))


def _takes_cross_entropy(trainer: Trainer) -> bool:
    """The exponent of any other loss means nothing."""
    predicts_tokens = getattr(trainer.model, "get_output_embeddings", lambda: None)() is not None
    owner = getattr(trainer.compute_loss, "__qualname__", "").removesuffix(".compute_loss")
    is_plain = owner == "Trainer" or (owner == "SFTTrainer" and "nll" in trainer.args.loss_type)
    is_changed = trainer.compute_loss_func or trainer.args.label_smoothing_factor
    return predicts_tokens and is_plain and not is_changed
