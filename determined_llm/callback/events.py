"""Defines `DeterminedCallback`, which users add to their own transformers Trainer.

The callback wraps `trainer.train()` and forwards the Trainer's events to a `Session`, which does
the reporting, checkpointing and pausing.
"""

import functools
from collections.abc import Callable
from pathlib import Path

from transformers import Trainer, TrainerCallback

from determined_llm.callback.hparams import apply_hyperparameters
from determined_llm.callback.session import Session
from determined_llm.callback.upstream import trainer_being_built
from determined_llm.records.run_folder import Metrics
from determined_llm.runtime.launch import Ranks, trial_hyperparameters
from determined_llm.runtime.opening import handling_job_errors, open_trial
from determined_llm.utils.errors import UserError


class SessionEvents(TrainerCallback):
    """Passes the Trainer's events to a `Session`, which serves one call of `train()`.

    Events are ignored while there is no session, as in an `evaluate()` outside of `train()`.
    """

    def __init__(self, session: Session | None = None) -> None:
        self._session = session

    def on_train_begin(self, *_: object, **__: object) -> None:
        """Refuse to train without a session, since that run could neither pause nor resume."""
        if self._session is None:
            raise UserError(
                "DeterminedCallback was added too late to resume or to pause. Pass it in "
                "`Trainer(callbacks=[...])`, or call `DeterminedCallback().attach(trainer)`."
            )
        self._session.train_began()

    def on_epoch_begin(self, *_: object, **__: object) -> None:
        """Tell the session that an epoch's first step is next."""
        if self._session:
            self._session.epoch_began()

    def on_step_end(self, *_: object, **__: object) -> None:
        """Tell the session that the optimizer has stepped. The step's log and save come later."""
        if self._session:
            self._session.step_ended()

    def on_epoch_end(self, *_: object, **__: object) -> None:
        """Tell the session that the latest step ended an epoch."""
        if self._session:
            self._session.epoch_ended()

    def on_log(self, *_: object, logs: Metrics | None = None, **__: object) -> None:
        """Keep what the Trainer logs for the step's report, as training or as validation."""
        if not (self._session and logs):
            return
        # The Trainer also sends evaluation results and its end-of-training summary to `on_log`.
        # Both have a key that ends in `_runtime`, and a training step's log has none.
        has_runtime = any(name.endswith("_runtime") for name in logs)
        if "loss" in logs or not has_runtime:
            self._session.metrics.add_training(logs)
        elif "train_loss" not in logs:  # The closing summary is not reported.
            self._session.metrics.add_validation(logs)

    def on_evaluate(self, *_: object, metrics: Metrics, **__: object) -> None:
        """Give the session the results of a validation."""
        if self._session:
            self._session.evaluated(metrics)

    def on_save(self, *_: object, **__: object) -> None:
        """Tell the session that the Trainer has written a checkpoint's files."""
        if self._session:
            self._session.saved()


class DeterminedCallback(SessionEvents):
    """Reports metrics, checkpoints, resumes, pauses and applies a trial's hyperparameters.

    Pass it in `Trainer(callbacks=[DeterminedCallback()])` and call `trainer.train()`. Off a
    cluster it writes a run folder at `args.output_dir`, and pauses on Ctrl-C or SIGTERM.
    With `save_minutes`, it also saves a checkpoint whenever the last one is that old.
    """

    def __init__(self, save_minutes: float | None = None) -> None:
        super().__init__()
        if save_minutes is not None and not save_minutes > 0:
            raise UserError(f"save_minutes: expected more than 0, got {save_minutes}.")
        self._save_minutes = save_minutes

    def attach(self, trainer: Trainer) -> "DeterminedCallback":
        """Add this callback to a Trainer that already exists, and return the callback.

        This applies the trial's hyperparameters, and wraps `trainer.train`. A second call for the
        same Trainer does nothing.
        """
        callbacks = trainer.callback_handler.callbacks
        if self not in callbacks:
            trainer.add_callback(self)
        if sum(isinstance(callback, DeterminedCallback) for callback in callbacks) > 1:
            raise UserError("This Trainer has two DeterminedCallbacks. Keep one.")
        if getattr(trainer.train, "_callback", None) is self:
            return self
        with handling_job_errors():  # On a cluster, a UserError ends the trial without restarts.
            check_trainer(trainer)
            apply_hyperparameters(trainer, trial_hyperparameters())
        original = trainer.train

        @functools.wraps(original)
        def train(resume_from_checkpoint: object = None, *args: object, **kwargs: object) -> object:
            kwargs.update(zip(("trial", "ignore_keys_for_eval"), args, strict=False))
            return self._train(trainer, original, resume_from_checkpoint, kwargs)

        train._callback = self  # type: ignore[attr-defined]
        trainer.train = train
        return self

    def on_init_end(self, *_: object, **__: object) -> None:
        """Attach to the Trainer that is being built with this callback in its `callbacks`."""
        trainer = trainer_being_built(self)
        if trainer is not None:
            self.attach(trainer)

    def _train(self, trainer: Trainer, train: Callable, resume: object, kwargs: dict) -> object:
        """Run the Trainer's original `train` inside a new session, and return its result."""
        if kwargs.get("trial") is not None:
            raise UserError(
                "Trainer.hyperparameter_search() runs many trials in one process, and the "
                "callback serves one. Describe the search in the experiment's `searcher`."
            )
        with handling_job_errors(), open_trial(Path(trainer.args.output_dir)) as trial:
            start = trial.starting_point()
            self._session = Session(trainer, trial, start, save_minutes=self._save_minutes)
            try:
                return self._session.run(train, resume, **kwargs)
            finally:
                self._session = None


def check_trainer(trainer: Trainer) -> None:
    """Raise `UserError` if the Trainer's setup cannot work with the callback.

    That is the case if the Trainer's rank or world size differs from the launcher's, or if
    `save_only_model` or `enable_jit_checkpoint` is set.
    """
    args = trainer.args
    ranks = Ranks.from_launcher()
    if (args.process_index, args.world_size) != (ranks.rank, ranks.size):
        raise UserError(
            f"The launcher started this process as rank {ranks.rank} of {ranks.size}, but the "
            f"Trainer acts as rank {args.process_index} of {args.world_size}, so the processes "
            "would each train alone. On CPUs, pass use_cpu=True to TrainingArguments."
        )
    if args.save_only_model:
        raise UserError("With save_only_model, a resume would restart the optimizer. Remove it.")
    if args.enable_jit_checkpoint:
        raise UserError("The callback saves on a signal by itself. Remove enable_jit_checkpoint.")
