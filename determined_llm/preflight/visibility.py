"""Opens the models that `detllm check` can access from this machine, and notes what it skips.

A model or file is "unavailable" if it is in a bucket without credentials here, on a mount that only
the cluster has, or not produced yet by another job. A model is also unavailable if it would have to
be downloaded from Determined or from object storage. None of this is a mistake in the job.
"""

import contextlib
import glob
import os
from pathlib import Path

from determined_llm.config.experiment import Experiment
from determined_llm.config.job import Job
from determined_llm.config.model import ModelConfig
from determined_llm.models import names
from determined_llm.models.loading import ModelSpec
from determined_llm.preflight.slips import experiment_that_makes
from determined_llm.storage.buckets import is_out_of_reach
from determined_llm.storage.paths import is_url
from determined_llm.utils.errors import UserError


class Visibility:
    """Decides which of an experiment's models and files can be checked, and opens the models.

    A message is appended to `notes` for each one that is skipped. If `local` is true, the job will
    run on this machine, so a missing path is not excused by being on a mount.
    """

    def __init__(self, experiment: Experiment, notes: list[str], *, local: bool) -> None:
        self._experiment = experiment
        self._notes = notes
        self._local = local
        # Cache each result or error, since the jobs of a search mostly share their model.
        self._specs: dict[tuple[str, bool], ModelSpec | None] = {}
        self._failures: dict[tuple[str, bool], UserError] = {}

    def open_model(self, job: Job) -> ModelSpec | None:
        """Return the `ModelSpec` (config and tokenizer, no weights) of the job's model.

        Return None if the model is unavailable, if only an external server loads it, or if the job
        names no model or only a tokenizer to export. Raise `UserError` if opening it fails.
        """
        model = job.model
        if (
            not model
            or not job.engine.spec.reads_model_files
            or not (model.name or model.tokenizer)
        ):
            return None
        key = (job.model_dump_json(include={"model", "images"}), job.data_task.is_reward_model)
        if key not in self._specs and key not in self._failures:
            try:
                self._specs[key] = self._load(job)
            except UserError as error:
                self._failures[key] = _with_model_key(error)
        if key in self._failures:
            raise self._failures[key]
        return self._specs[key]

    def open_frozen_model(self, settings: ModelConfig) -> ModelSpec | None:
        """Open a teacher or a reward model, with the same results and errors as `open_model`."""
        return self.open_model(Job(task="infer", model=settings))

    def open_model_or_none(self, job: Job) -> ModelSpec | None:
        """Call `open_model`, but return None on a `UserError`, which another check reports."""
        with contextlib.suppress(UserError):
            return self.open_model(job)
        return None

    def is_model_unavailable(self, job: Job) -> bool:
        """Return whether the job loads a model that is skipped here. A broken model gives False."""
        if not (job.model and job.engine.spec.reads_model_files):
            return False
        try:
            return self.open_model(job) is None
        except UserError:
            return False

    def can_find_other_model(self, name: str) -> bool:
        """Return whether the model that `evaluation.against` names can be looked up here."""
        if names.is_on_master(name) or is_url(name) or experiment_that_makes(name):
            return False
        return not self.is_unavailable(name)

    def is_unavailable(self, name: str) -> bool:
        """Return whether a file or model is unavailable, and if so add a note that says why.

        This covers three cases: a pipeline's stage has yet to produce it, there are no credentials
        for its bucket, or it is on a mount that this machine lacks.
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
        if any(self._is_skipped(name) for name in (model.name, model.tokenizer) if name):
            return None
        if job.spec.takes_tokenizer and names.is_tokenizer_alone(str(model.name)):
            return None
        return ModelSpec.for_job(job)

    def _is_skipped(self, name: str) -> bool:
        """Return whether a model or tokenizer is not checked, and if so add a note saying why."""
        is_awaited = self._experiment.awaited.get(name)
        if not is_awaited and (names.is_on_master(name) or is_url(name)):
            if os.environ.get("DET_MASTER"):
                names.checkpoint_behind(name)  # It raises if the master has no such checkpoint.
            self._notes.append(f"The files of {name} are not checked, as that would fetch them.")
            return True
        if self.is_unavailable(name):
            return True
        maker = experiment_that_makes(name)
        if maker:
            self._notes.append(f"{name} is not checked, as it does not exist yet. Run {maker}.")
        return maker is not None


def _with_model_key(error: UserError) -> UserError:
    """Prefix the message with `hyperparameters.model`, unless it has a key or several errors."""
    has_key = str(error).startswith("hyperparameters") or len(error.problems) > 1
    return error if has_key else UserError(f"hyperparameters.model: {error}")
