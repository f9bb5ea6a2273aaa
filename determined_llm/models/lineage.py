"""Tracks which prompts a model was trained on, in its own run and in all runs before it.

Each checkpoint and model folder holds hashes of those prompts, called keys, in one file. A test set
can thus be checked for contamination on any machine, even if the training files are gone.
"""

import dataclasses
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePath

import numpy as np
from transformers import PreTrainedTokenizerBase

from determined_llm.config.data import Source
from determined_llm.config.job import Job
from determined_llm.data.reading.layouts import ReadRow
from determined_llm.data.reading.prompts import SavedPrompt
from determined_llm.data.reading.sources import is_on_hub, open_source
from determined_llm.data.tokens.origins import Origin
from determined_llm.data.tokens.overlap import TrainedPrompts, read_origins
from determined_llm.data.tokens.row_kinds import row_kind
from determined_llm.data.tokens.short_replies import ShortReplies
from determined_llm.data.tokens.uses import is_prepared
from determined_llm.models.location import Location
from determined_llm.models.names import ADAPTER_CONFIG, resolve
from determined_llm.records import places
from determined_llm.records.job_file import read_job_file
from determined_llm.records.run_folder import PROMPTS_FILE
from determined_llm.rendering.records import Chat
from determined_llm.storage import files
from determined_llm.storage.paths import path_of
from determined_llm.utils.console import log
from determined_llm.utils.errors import Outage, UserError

_MOST_BYTES_TO_READ = 5e8


def save_prompts(trained: TrainedPrompts, folder: Path) -> None:
    """Write the keys of the trained prompts into a model's or checkpoint's folder."""
    unlisted = np.array(sorted(trained.unlisted), str)
    np.savez(folder / PROMPTS_FILE, keys=trained.keys, unlisted=unlisted)


def copy_prompts(location: Location, folder: Path) -> None:
    """Give an export's folder the trained prompts of the model that it is made from."""
    source = Path(location.adapter or location.weights, PROMPTS_FILE)
    if source.is_file():
        shutil.copyfile(source, folder / PROMPTS_FILE)
    else:
        save_prompts(trained_prompts(location), folder)


def trained_prompts(location: Location) -> TrainedPrompts:
    """Return the prompts that this model was trained on, or an empty set if they are unknown.

    They are unknown for a model that this library did not train.
    """
    if not location.weights:
        return TrainedPrompts()
    return prompts_in(Path(location.adapter or location.weights))


def prompts_in(model: Path, seen: frozenset[Path] = frozenset()) -> TrainedPrompts:
    """Return the prompts that the model or checkpoint in this folder was trained on.

    If the folder has no file of keys, the training files in its `job.yaml` are read again, and so
    are those of the models that it began with. Sources that cannot be read are named in `unlisted`.
    `seen` holds the folders visited so far, and stops the recursion if the models form a cycle.
    """
    if (model / PROMPTS_FILE).is_file():
        with np.load(model / PROMPTS_FILE) as stored:
            return TrainedPrompts(stored["keys"], frozenset(stored["unlisted"].tolist()))
    if "an export" in places.kinds_of(model):  # An old export, or its keys file was removed.
        return TrainedPrompts(unlisted=frozenset([f"the data of the export {model.name}"]))
    job = None if model in seen else _job_of(model)
    if job is None:
        return TrainedPrompts()
    trained = TrainedPrompts()
    for source in job.dataset.train.values():
        try:
            keys = [key for origin, _ in _read_again(model, job, source) for key in origin.prompts]
            trained |= TrainedPrompts(np.array(keys, np.uint64))
        except _Unreadable:
            trained |= TrainedPrompts(unlisted=frozenset([PurePath(source.path).name]))
    for parent in _parents(model, job):
        trained |= prompts_in(parent, seen | {model})
    return trained


def _parents(model: Path, job: Job) -> Iterator[Path]:
    """Yield the folders of the models that this one was trained from."""
    if (model / ADAPTER_CONFIG).is_file():
        yield Path(files.read_json(model / ADAPTER_CONFIG)["base_model_name_or_path"])
    try:
        if job.base_model.name:
            yield Path(resolve(job.base_model.name))
    except Outage:
        raise
    except UserError as error:
        log.info("What %s was trained on is not known: %s", job.base_model.name, error)


def drop_private_labels(tokenizer: PreTrainedTokenizerBase, loaded_from: str) -> None:
    """Remove class labels that could leak training data from a tokenizer, in place.

    Call it before saving the tokenizer again. `loaded_from` is the folder of its model.

    A tokenizer stores its model's class labels for `--classify`. Unless they are flagged
    `labels_may_travel` (safe to share), they may include a training reply that occurred only once.
    Unflagged labels are kept and flagged if the training job was a classifier, or if each label is
    the reply to at least two training prompts. Otherwise all labels are removed.
    """
    saved, model = SavedPrompt.of(tokenizer), Path(loaded_from)
    if saved.labels_may_travel or not saved.labels:
        return
    job = _job_of(model)
    if job and (job.is_classifier or _all_recur(saved.labels, model, job)):
        dataclasses.replace(saved, labels_may_travel=True).store_in(tokenizer)
        return
    dataclasses.replace(saved, labels=None).store_in(tokenizer)
    log.info(
        "The %d replies that an earlier release saved as labels are left out, since some may be "
        "private. To classify, list the labels in `generation.choices` or `--choices`.",
        len(saved.labels),
    )


def _all_recur(labels: list[str], model: Path, job: Job) -> bool:
    """Return whether the training rows can be read, and give each label to two or more prompts."""
    replies = ShortReplies()
    try:
        for source in job.dataset.train.values():
            for origin, read in _read_again(model, job, source):
                if read and isinstance(read.record, Chat):
                    replies.add(read.record.messages[-1]["content"], [origin.last_loose_key])
    except _Unreadable:
        return False
    return all(len((replies.prompts or {}).get(label, ())) > 1 for label in labels)


class _Unreadable(Exception):
    """The rows that a model was trained on cannot be read again here."""


def _job_of(model: Path) -> Job | None:
    """Return the parts of the model's training job that its rows depend on, if we trained it."""
    resolved = read_job_file(model).get("hyperparameters", {}) if model.is_dir() else {}
    if "data" not in resolved:
        return None
    wanted = ("task", "model", "data", "evaluation", "generation")
    return Job.model_validate({key: resolved[key] for key in wanted if key in resolved})


def _read_again(model: Path, job: Job, source: Source) -> Iterator[tuple[Origin, ReadRow | None]]:
    """Yield the rows of one training source, or raise `_Unreadable` if they are not all there."""
    data = job.dataset
    described = read_job_file(model).get("data", {}).get("train", [])
    counts = {each["path"]: each.get("counts", {}) for each in described}.get(source.path, {})
    try:
        if is_on_hub(source.path) or is_prepared(source):
            raise _Unreadable
        # Earlier releases trained on all of a folder's files.
        opened = open_source(source, "data.train", "train").with_all_files()
        if sum(path_of(path).size() for path in opened.paths) > _MOST_BYTES_TO_READ:
            raise _Unreadable
        layouts = row_kind(job.rows).layouts(source.columns or data.columns, data.prompt_template)
        items = 0
        for item in read_origins(opened, layouts):
            items += 1
            yield item
    except Outage:
        raise
    except UserError:
        raise _Unreadable from None
    if items < counts.get("rows", 0) - counts.get("not_sampled", 0):  # Rows have been removed.
        raise _Unreadable
