"""Holds the repeat of a run to what the first run resolved, unless the user has changed that.

`content` is the content of the first run's `job.yaml`, and `resolved` is its `hyperparameters`.
"""

import functools
from pathlib import Path
from typing import Any

from determined_llm.config.experiment import Experiment, set_value
from determined_llm.models import names
from determined_llm.records.inventory import holds_run
from determined_llm.records.job_file import ADAPTER_DIGEST, BASE_DIGEST, read_job_file
from determined_llm.records.run_folder import RunFolder
from determined_llm.storage.buckets import use_checkpoint_storage
from determined_llm.storage.paths import is_url
from determined_llm.utils.errors import UserError
from determined_llm.utils.trees import flatten, map_texts

MODEL_KEYS = {"model", "model.name", "model.revision"}
_BATCH_KEYS = {
    "global_batch_size", "training.per_device_train_batch_size",
    "training.gradient_accumulation_steps",
}  # fmt: skip


def edited_keys(job: dict[str, Any], content: dict[str, Any]) -> set[str]:
    """Return the keys of the model and the batch that `job` sets otherwise than they were resolved.

    Those were edited under `given`.
    """
    resolved = flatten(content.get("hyperparameters") or {})
    settings = flatten(job)
    if isinstance(settings.get("model"), str):
        settings["model.name"] = settings.pop("model")
    keys = settings.keys() & (MODEL_KEYS | _BATCH_KEYS)
    return {key for key in keys if resolved and settings[key] != resolved.get(key)}


def pin_step_size(experiment: Experiment, content: dict[str, Any], changed: set[str]) -> None:
    """Set the first run's size of a step, which by default grows with the slots."""
    step_size = (content.get("hyperparameters") or {}).get("global_batch_size")
    if step_size and not changed & _BATCH_KEYS:
        set_value(experiment.config, "global_batch_size", step_size)


def pin_hub_commit(experiment: Experiment, content: dict[str, Any]) -> None:
    """Set the commit that the first run read, if its model is on the Hub."""
    if commit := (content.get("hub_commits") or {}).get(_model_name(content)):
        set_value(experiment.config, "model.revision", commit)


def pin_weights(
    experiment: Experiment, content: dict[str, Any], run: RunFolder | None, out: Path | None
) -> None:
    """Name the weights that the first run began with, if its model's name now stands for others.

    Raise `UserError` if they are gone. The current folder must be the first run's working folder.
    `out` is the flag `--out`.
    """
    job = experiment.section("hyperparameters")
    # A search's own file has no digest, and each of its trials may have begun with another model.
    trials = run.trials().values() if run else ()
    started = [(content, run), *((read_job_file(trial.root), trial) for trial in trials)]
    by_name = {_model_name(each): (each, folder) for each, folder in started}
    repeat = RunFolder(out or experiment.default_folder)
    if repeat.has_trained():  # It goes on as it began, and a resume checks the base by itself.
        by_name.pop(_model_name(read_job_file(repeat.root)), None)

    def pinned(name: str) -> str:
        return _original_of(name, experiment, *by_name[name]) if name in by_name else name

    if "model" in job:
        job["model"] = map_texts(job["model"], functools.cache(pinned))


def _model_name(content: dict[str, Any]) -> str | None:
    return (content.get("hyperparameters") or {}).get("model", {}).get("name")


def _original_of(
    name: str, experiment: Experiment, content: dict[str, Any], run: RunFolder | None
) -> str:
    """Return `name`, or the folder to which the weights that it stood for were set aside."""
    from determined_llm.models import originals  # It imports pyarrow, which is slow.

    digest = content.get(ADAPTER_DIGEST) or content.get(BASE_DIGEST)
    is_start = originals.digest_matcher(digest) if digest else None
    if run and BASE_DIGEST not in content:  # An earlier release kept a digest in checkpoints only.
        is_start = originals.start_matcher([run.model, *run.saved_checkpoints().values()][-1])
    if is_start is None:
        return name
    place = _place_of(name, experiment)
    original = originals.find_original(place, is_start)
    if original is None and place.exists():
        raise UserError(
            f"{name} has changed since that run began with it, so the run would not be repeated. "
            f"Restore it, or add `--config model.name={name}` to train on it as it is now."
        )
    return name if original in (None, place) else str(original)


def _place_of(name: str, experiment: Experiment) -> Path:
    """Return the folder that a model's name stands for. It need not exist any more."""
    use_checkpoint_storage(experiment.config)
    try:
        return Path(names.resolve(name))
    except UserError:
        if is_url(name) or names.is_on_master(name):
            raise
    # It is gone or damaged, or its run is being made longer.
    place = Path(name).expanduser().resolve()
    return RunFolder(place).winner().model if holds_run(place) else place
