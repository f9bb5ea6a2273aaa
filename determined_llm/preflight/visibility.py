"""Opens the models that `check` can see from this machine, and notes what it has to pass over.

A model or file is out of sight if it lies on a master, in object storage that we may not read, or
on a cluster's mount, or if another job has yet to make it. That is no mistake in the job.
"""

import contextlib
import glob
import itertools
import os
import re
from pathlib import Path

from determined_llm.config.experiment import Experiment
from determined_llm.config.job import Job
from determined_llm.config.model import ModelConfig
from determined_llm.models import names
from determined_llm.models.loading import ModelSpec
from determined_llm.storage.buckets import is_out_of_reach
from determined_llm.storage.paths import is_url
from determined_llm.utils.errors import UserError


class Visibility:
    """Tells which of an experiment's models and files can be checked here, and opens the models.

    A line for each that is passed over is added to `notes`. With `local`, the job will run on this
    machine, so nothing is expected to appear on a mount later.
    """

    def __init__(self, experiment: Experiment, notes: list[str], *, local: bool) -> None:
        self._experiment = experiment
        self._notes = notes
        self._local = local
        # The points of a search mostly share their model, so each outcome is kept.
        self._specs: dict[tuple[str, bool], ModelSpec | None] = {}
        self._failures: dict[tuple[str, bool], UserError] = {}

    def open_model(self, job: Job) -> ModelSpec | None:
        """Return the job's model without weights, or raise `UserError` if it cannot be opened.

        Return None if the model is out of sight, if only a server knows it, or if the job has none.
        """
        model = job.model
        if not model or not job.engine.spec.knows_model or not (model.name or model.tokenizer):
            return None
        key = (model.model_dump_json(), job.data_task.gives_scores)
        if key not in self._specs and key not in self._failures:
            try:
                self._specs[key] = self._load(job)
            except UserError as error:
                self._failures[key] = _naming_its_key(error)
        if key in self._failures:
            raise self._failures[key]
        return self._specs[key]

    def open_frozen_model(self, settings: ModelConfig) -> ModelSpec | None:
        """Do as `open_model`, for a teacher or a reward model that runs beside the job's model."""
        return self.open_model(Job(task="infer", model=settings))

    def model_if_sound(self, job: Job) -> ModelSpec | None:
        """Do as `open_model`, but return None in place of an error, which another check reports."""
        with contextlib.suppress(UserError):
            return self.open_model(job)
        return None

    def is_model_out_of_sight(self, job: Job) -> bool:
        """Whether the job loads a model that is not known to be faulty, but cannot be seen here."""
        if not (job.model and job.engine.spec.knows_model):
            return False
        try:
            return self.open_model(job) is None
        except UserError:
            return False

    def can_find_other_model(self, name: str) -> bool:
        """Whether the model that `evaluation.against` names should be found from this machine."""
        if names.is_on_master(name) or is_url(name) or _experiment_that_makes(name):
            return False
        return not self.is_elsewhere(name)

    def is_elsewhere(self, name: str) -> bool:
        """Whether a file or model is out of sight, in which case a note says why.

        That is so if a pipeline's stage has yet to make it, or its bucket or mount is out of reach.
        """
        stage = self._experiment.awaited.get(name)
        if stage:
            reason = f"the stage {stage} makes it"
        elif is_out_of_reach(name):
            reason = "no credentials for it are set here"
        elif self._is_on_unseen_mount(name):
            reason = "this machine does not see that mount"
        else:
            return False
        self._notes.append(f"{name} is not checked, as {reason}.")
        return True

    def _is_on_unseen_mount(self, name: str) -> bool:
        if self._local or not self._experiment.is_mounted(Path(name)):
            return False
        return not glob.glob(name)  # noqa: PTH207 - the pattern is absolute

    def _load(self, job: Job) -> ModelSpec | None:
        model = job.base_model
        if any(self._is_passed_over(name) for name in (model.name, model.tokenizer) if name):
            return None
        if job.spec.takes_tokenizer and names.is_tokenizer_alone(str(model.name)):
            return None
        return ModelSpec.for_job(job)

    def _is_passed_over(self, name: str) -> bool:
        """Whether a model's or a tokenizer's files go unchecked, in which case a note says why."""
        is_awaited = self._experiment.awaited.get(name)
        if not is_awaited and (names.is_on_master(name) or is_url(name)):
            if os.environ.get("DET_MASTER"):
                names.checkpoint_behind(name)  # It raises if the master has no such checkpoint.
            self._notes.append(f"The files of {name} are not checked, as that would fetch them.")
            return True
        if self.is_elsewhere(name):
            return True
        maker = _experiment_that_makes(name)
        if maker:
            self._notes.append(f"{name} is not checked, as it does not exist yet. Run {maker}.")
        return maker is not None


def _naming_its_key(error: UserError) -> UserError:
    """Return `error` with `hyperparameters.model` before it, unless it names its keys itself."""
    has_key = str(error).startswith("hyperparameters") or len(error.problems) > 1
    return error if has_key else UserError(f"hyperparameters.model: {error}")


def _experiment_that_makes(path: str) -> Path | None:
    """If `path` is `runs/NAME` and does not exist yet, find an experiment file of that `name`."""
    found = re.fullmatch(r"runs/([\w.-]+)", path)
    if not found or Path(path).exists():
        return None
    for file in itertools.chain(Path().glob("*.yaml"), Path().glob("*/*.yaml")):
        if f"name: {found[1]}" in file.read_text(errors="replace").splitlines():
            return file
    return None
