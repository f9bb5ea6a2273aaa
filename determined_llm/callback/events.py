"""The callback that users add: it takes over `train()` and passes events to the session."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path

from transformers import Trainer, TrainerCallback

from determined_llm.callback.hparams import apply_hyperparameters
from determined_llm.callback.session import Session
from determined_llm.records.run_folder import Metrics
from determined_llm.runtime.launch import Ranks, trial_hyperparameters
from determined_llm.runtime.opening import open_trial, refusing_for_good
from determined_llm.utils.errors import UserError


class SessionEvents(TrainerCallback):
    """Feeds the Trainer's events to the session, while there is one."""

    def __init__(self, session: Session | None = None) -> None:
        self._session = session

    def on_train_begin(self, *_: object, **__: object) -> None:
        if self._session is None:
            raise UserError(
                "DeterminedCallback was added too late to resume or to pause. Pass it in "
                "`Trainer(callbacks=[...])`, or call `DeterminedCallback().attach(trainer)`."
            )
        self._session.train_began()

    def on_epoch_begin(self, *_: object, **__: object) -> None:
        if self._session:
            self._session.epoch_began()

    def on_step_end(self, *_: object, **__: object) -> None:
        if self._session:
            self._session.step_ended()

    def on_epoch_end(self, *_: object, **__: object) -> None:
        if self._session:
            self._session.epoch_ended()

    def on_log(self, *_: object, logs: Metrics | None = None, **__: object) -> None:
        # Evaluations and the closing summary are logged too, each with its runtime.
        if self._session and logs:
            if "loss" in logs or not any(name.endswith("_runtime") for name in logs):
                self._session.metrics.add_training(logs)
            elif "train_loss" not in logs:
                self._session.metrics.add_validation(logs)

    def on_evaluate(self, *_: object, metrics: Metrics, **__: object) -> None:
        if self._session:
            self._session.evaluated(metrics)

    def on_save(self, *_: object, **__: object) -> None:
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
        """Serve a Trainer that already exists."""
        callbacks = trainer.callback_handler.callbacks
        if self not in callbacks:
            trainer.add_callback(self)
        if sum(isinstance(callback, DeterminedCallback) for callback in callbacks) > 1:
            raise UserError("This Trainer has two DeterminedCallbacks. Keep one.")
        if getattr(trainer.train, "_callback", None) is self:
            return self
        with refusing_for_good():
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
        # No event carries the Trainer, and a resume must begin before the first event of train().
        frame = inspect.currentframe()
        while frame:
            owner = frame.f_locals.get("self")
            if isinstance(owner, Trainer) and self in owner.callback_handler.callbacks:
                self.attach(owner)
                return
            frame = frame.f_back

    def _train(self, trainer: Trainer, train: Callable, resume: object, kwargs: dict) -> object:
        if kwargs.get("trial") is not None:
            raise UserError(
                "Trainer.hyperparameter_search() runs many trials in one process, and the "
                "callback serves one. Describe the search in the experiment's `searcher`."
            )
        with refusing_for_good(), open_trial(Path(trainer.args.output_dir)) as trial:
            start = trial.starting_point()
            self._session = Session(trainer, trial, start, save_minutes=self._save_minutes)
            try:
                return self._session.run(train, resume, **kwargs)
            finally:
                self._session = None


def check_trainer(trainer: Trainer) -> None:
    args, ranks = trainer.args, Ranks.from_launcher()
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
