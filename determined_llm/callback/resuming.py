"""Adds two things to the Trainer's own resume: a check of settings, and a change of length.

`fixed_settings` collects the settings that must be the same as when the checkpoint was saved.
`NewSchedule` corrects the learning rate if the run is resumed with another total number of steps.
"""

import contextlib
import copy
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import datasets
import xxhash
from transformers import Trainer, TrainerState, TrainingArguments
from transformers.optimization import GreedyLR, ReduceLROnPlateau
from transformers.trainer import TRAINER_STATE_NAME

from determined_llm.callback import upstream
from determined_llm.config.resume import FIXED_ARGUMENTS
from determined_llm.runtime.trial import Checkpoint

_TRAINING_ROWS_COMPARED = 32
_VALIDATION_ROWS_COMPARED = 2000


def fixed_settings(trainer: Trainer, job_settings: Mapping[str, object] | None) -> dict[str, Any]:
    """Return, as JSON values, the settings that a checkpoint records and a resume may not change.

    A job (a run that this library builds from a config) describes its model and data in
    `job_settings`. For a user's own script, `job_settings` is None, and the model and data are
    described by inspecting the Trainer.
    """
    settings = {name: getattr(trainer.args, name) for name in FIXED_ARGUMENTS}
    if job_settings is None:
        settings.update(_script_settings(trainer))
    else:
        # Drop `bf16`, whose default depends on the hardware. The job's config is compared instead.
        del settings["bf16"]
        settings.update(job_settings)
    return dict(json.loads(json.dumps(settings, default=str)))


def _script_settings(trainer: Trainer) -> dict[str, object]:
    # Record the batch size, because the Trainer finds its position in the data by counting batches.
    settings = {"examples_per_step": trainer.get_total_train_batch_size(trainer.args)}
    training = trainer.train_dataset
    if hasattr(training, "__len__"):
        settings["training_examples"] = len(training)
    settings["training data (sample)"] = _sample_digest(training, _TRAINING_ROWS_COMPARED)
    validation = trainer.eval_dataset
    validation_sets = validation.values() if isinstance(validation, dict) else [validation]
    settings["validation data (sample)"] = [
        _sample_digest(dataset, _VALIDATION_ROWS_COMPARED) for dataset in validation_sets
    ]
    name = getattr(trainer.model, "name_or_path", "")
    # Do not record a local folder's path: it may be a download with a new name at each launch.
    settings["model"] = None if Path(name).is_dir() else name
    return settings


def _sample_digest(dataset: Any, about: int) -> str | None:
    """Hash the `input_ids` of roughly `about` evenly spaced examples.

    Return None unless the data set is a `datasets.Dataset` with that column, or a list of dicts.
    Other data sets are not read, because reading them might advance the RNG state.
    """
    if isinstance(dataset, datasets.Dataset) and "input_ids" in dataset.column_names:
        dataset = dataset.with_format(None).select_columns("input_ids")
    elif not (isinstance(dataset, list) and dataset and isinstance(dataset[0], Mapping)):
        return None
    stride = max(1, len(dataset) // about)
    tokens = [dataset[index].get("input_ids") for index in range(0, len(dataset), stride)]
    return xxhash.xxh3_64_hexdigest(repr(tokens).encode())


def asked_length(args: TrainingArguments) -> dict[str, float]:
    """Return the argument that decides how long the run is, such as `{"max_steps": 100}`."""
    if args.max_steps > 0:
        return {"max_steps": args.max_steps}
    return {"num_train_epochs": args.num_train_epochs}


def planned_steps(checkpoint: Checkpoint) -> int:
    """Return the length in steps that the run had when it saved the checkpoint."""
    return int(TrainerState.load_from_json(checkpoint.path / TRAINER_STATE_NAME).max_steps)


class NewSchedule:
    """Rebuilds the learning-rate schedule of a run that is resumed with a different length.

    Loading a checkpoint overwrites the scheduler with the old schedule's next learning rate and,
    for some schedulers, the old length. To undo that, run `train()` inside `remembering()`, which
    saves the new scheduler's initial state, and call `catch_up()` once the checkpoint is loaded.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._scheduler: Any = None

    def remembering(self) -> contextlib.AbstractContextManager[None]:
        """Return a context that records the scheduler which the Trainer builds within it."""
        original = self._trainer.create_scheduler

        def create_scheduler(*args: object, **kwargs: object) -> object:
            created = original(*args, **kwargs)
            self._remember(getattr(created, "scheduler", created))  # accelerate may wrap it.
            return created

        return upstream.overriding(self._trainer, "create_scheduler", create_scheduler)

    def _remember(self, scheduler: Any) -> None:
        follows_a_metric = isinstance(scheduler, ReduceLROnPlateau | GreedyLR)
        if follows_a_metric or _steps_taken(scheduler) is None:
            return
        self._scheduler = scheduler
        self._first_state = copy.deepcopy(scheduler.state_dict())
        rates = [group["lr"] for group in scheduler.optimizer.param_groups]
        self._first_rates = copy.deepcopy(rates)  # A rate may be a tensor.

    def catch_up(self) -> None:
        """Reset the scheduler to its initial state, and step it up to the checkpoint's step.

        A scheduler that reacts to a metric, or has no step counter, keeps the checkpoint's state.
        """
        scheduler = self._scheduler
        if scheduler is None:
            return
        reached = _steps_taken(scheduler)
        scheduler.load_state_dict(self._first_state)
        for group, rate in zip(scheduler.optimizer.param_groups, self._first_rates, strict=True):
            group["lr"] = rate
        # Silence torch's warning that the scheduler is stepped before the optimizer.
        with warnings.catch_warnings(action="ignore"):
            for _ in range(_steps_taken(scheduler), reached):
                scheduler.step()


def _steps_taken(scheduler: object) -> Any:
    """Return a scheduler's count of steps, under torch's name or DeepSpeed's, or else None."""
    return getattr(scheduler, "last_epoch", getattr(scheduler, "last_batch_iteration", None))
