"""Finds the slips in an experiment, which are its wrong keys and its missing files.

The commands call this before they import torch and transformers, which takes seconds. So this
module imports nothing slow, not even numpy or pyarrow, and a test holds it to that. It reports only
what is certain, and leaves all else to the full validation that follows.
"""

import glob
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from determined_llm.config.experiment import WORKER, Experiment
from determined_llm.config.job import Job
from determined_llm.config.named_inputs import NamedInput, named_code, named_inputs
from determined_llm.config.parallel import DeepSpeed
from determined_llm.config.validation import examine_keys
from determined_llm.data.reading.endings import is_on_hub, refuse_missing
from determined_llm.models import names
from determined_llm.storage.paths import is_url, path_of
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError, raise_problems
from determined_llm.utils.own_functions import find_function_file, refuse_missing_class_file

Slip = tuple[str, ...]
"""The error messages about one mistake."""


def find_slips(
    experiment: Experiment, *, local: bool, in_check: bool = False, with_files: bool = True
) -> list[Slip]:
    """Return the experiment's slips. For a search, these are the slips that all its trials share.

    Args:
        local: Whether it will run on this machine. If not, a file may be on a cluster's mount.
        in_check: Whether `detllm check` asks. A model may then be yet to come from another file.
        with_files: Whether to look for the files too.
    """
    slips: list[Slip] = [(problem,) for problem in experiment.problems]
    try:
        runs_worker = (experiment.command == WORKER) if local else experiment.runs_worker
        points = experiment.points() if runs_worker else []
    except UserError:  # The full validation reports it.
        return slips

    def slips_of(point: dict[str, Any]) -> list[Slip]:
        job, problems = examine_keys(point, experiment.config)
        found: list[Slip] = [(problem,) for problem in problems]
        if job and with_files:
            found += _missing_files(experiment, job, local=local, in_check=in_check)
        return found

    shared = slips_of(points[0]) if points else []
    for point in points[1:]:
        if shared:
            here = slips_of(point)
            shared = [slip for slip in shared if slip in here]
    return list(dict.fromkeys([*slips, *shared]))


def start_run(experiment: Experiment, *, resumes: bool = False) -> None:
    """Raise `UserError` for the slips of a local run, or else log the job's first line.

    If it `resumes`, files are left to the run, as a checkpoint may know where its model has gone.
    """
    slips = find_slips(experiment, local=True, with_files=not resumes)
    raise_problems(_messages(slips))
    log.info("Starting %s.", experiment.name)


def start_check(experiment: Experiment, *, local: bool) -> None:
    """Raise `UserError` for a lone slip. Log several, as the check then goes on to find all.

    One slip is most likely a typing error in a sound file, and its author should not have to wait.
    """
    slips = find_slips(experiment, local=local, in_check=True)
    if len(slips) == 1:
        raise_problems(_messages(slips))
    if slips:
        listed = "".join(f"\n  {message}" for message in _messages(slips))
        log.info("Found so far:%s", listed)
    log.info("Checking the values, the model and the data of %s.", experiment.path)


def _messages(slips: list[Slip]) -> list[str]:
    return list(itertools.chain.from_iterable(slips))


def _missing_files(
    experiment: Experiment, job: Job, *, local: bool, in_check: bool
) -> Iterator[Slip]:
    for named in named_inputs(job):
        if is_url(named.name) or names.is_on_master(named.name):
            continue
        path = Path(str(path_of(named.name)))
        if not local and experiment.is_mounted(path):
            continue
        if in_check and named.kind == "model" and experiment_that_makes(named.name):
            continue
        try:
            if not path.exists():
                _refuse_if_needed(job, named, path)
        except UserError as error:
            is_unreachable = not local and path.is_absolute()
            yield (*error.problems, unmounted(named)) if is_unreachable else tuple(error.problems)
        except OSError:  # The path cannot be looked at, which the code that reads it explains.
            continue


def _refuse_if_needed(job: Job, named: NamedInput, path: Path) -> None:
    """Raise `UserError` for an input that is not on the disk, unless its name means no path."""
    key = named.key.removeprefix("hyperparameters.")
    code = named_code(job).get(key)
    if named.kind == "rows":
        if not (is_on_hub(named.name) or glob.has_magic(named.name)):
            refuse_missing(named.key, path)
    elif named.kind == "model":
        try:
            names.resolve(named.name)  # It returns the name of a model on the Hub as it is.
        except UserError as error:
            raise UserError(f"{named.key.removesuffix('.name')}: {error}") from None
    elif code and path.suffix == ".py":
        if key.startswith("model."):
            refuse_missing_class_file(path, named.key)
        # The messages about metrics name the list, and not the item.
        find_function_file(code, re.sub(r"(?<=\.metrics)\.\d+$", "", named.key))
    elif key == "training.deepspeed":
        DeepSpeed.of(job)
    elif key.endswith((".choices", ".json_schema", ".chat_template")):
        refuse_missing(named.key, path)


def unmounted(named: NamedInput) -> str:
    """Return the error message for an absolute path that a cluster's container will not see."""
    return (
        f"{named.key}: {named.name} is on no mount, so a container will not see it. "
        "Add it to `bind_mounts`, or move it into this folder."
    )


def experiment_that_makes(path: str) -> Path | None:
    """If `path` is `runs/NAME` and does not exist yet, find an experiment file of that `name`."""
    found = re.fullmatch(r"runs/([\w.-]+)", path)
    if not found or Path(path).exists():
        return None
    for file in itertools.chain(Path().glob("*.yaml"), Path().glob("*/*.yaml")):
        if f"name: {found[1]}" in file.read_text(errors="replace").splitlines():
            return file
    return None
