"""The entry point of `detllm check`, which runs every check that needs no model weights.

The checks continue after a failure, so the user sees all mistakes at once. "The master" is
Determined's server, and a "point" is one concrete set of hyperparameters from a search.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterator

from determined_llm.config.experiment import WORKER, Experiment
from determined_llm.config.job import Job
from determined_llm.config.search import Searcher, SearchSpace
from determined_llm.config.validation import examine_job
from determined_llm.preflight import cluster, contents
from determined_llm.preflight.memory import describe_fit
from determined_llm.runtime.master import masters_objection
from determined_llm.storage import buckets
from determined_llm.utils.errors import UserError


@dataclasses.dataclass
class Findings:
    """What a check has found, as sentences for the user."""

    problems: list[str] = dataclasses.field(default_factory=list)
    """The mistakes, any of which makes the check fail."""
    notes: list[str] = dataclasses.field(default_factory=list)
    """What else is worth knowing, such as the memory estimate or what could not be checked."""

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        """Add a `UserError` from the block to `problems`, and go on after the block."""
        try:
            yield
        except UserError as error:
            self.problems += error.problems


def check(experiment: Experiment, local: bool, device_gb: float | None) -> Findings:
    """Check an experiment, and return its error messages and notes, without duplicates.

    Args:
        local: Whether the experiment will run on this machine. If false, it is checked for a
            cluster, assuming that the current folder is uploaded with it.
        device_gb: The memory of each device in GB. If given, a job that does not fit is an error.
    """
    buckets.use_checkpoint_storage(experiment.config)
    found = Findings(problems=list(experiment.problems))
    with contextlib.nullcontext() if local else buckets.with_named_credentials_only():
        searcher = _check_determined_sections(experiment, found)
        jobs = _validated_jobs(experiment, found, local=local)
        inspector = contents.Inspector(found.notes, searcher, experiment, local=local)
        for job in jobs:
            for step in inspector.steps(job):
                with found.catching():
                    step()
        if inspector.estimates:
            largest = max(inspector.estimates, key=lambda estimate: estimate.gigabytes)
            with found.catching():
                found.notes.append(describe_fit(largest, device_gb))
        if not local:
            found.problems += cluster.problems(experiment, jobs)
            _ask_master(experiment, found)
    return Findings(list(dict.fromkeys(found.problems)), list(dict.fromkeys(found.notes)))


def _check_determined_sections(experiment: Experiment, found: Findings) -> Searcher:
    """Check `searcher` and `environment`. Return the searcher, or a default if it is unreadable."""
    searcher = Searcher()
    with found.catching():
        searcher = Searcher.parse(experiment.section("searcher"))
        searcher.check_complete()
    with found.catching():
        experiment.environment("cuda")
    is_grid = searcher.name == "grid"
    if is_grid or searcher.max_trials:
        with found.catching():
            space = SearchSpace.parse(experiment.section("hyperparameters"), is_grid)
            trials = space.count_trials(searcher.max_trials)
            found.notes.append(f"The search has {trials:,} trials.")
    return searcher


def _validated_jobs(experiment: Experiment, found: Findings, *, local: bool) -> list[Job]:
    """Validate each of `experiment.points()`, add the errors to `found`, and return the jobs.

    A job is returned even if it has errors, as long as its task is valid. The list is empty if the
    entrypoint is a user's script.
    """
    jobs = []
    with found.catching():
        points = experiment.points()
        runs_worker = (experiment.command == WORKER) if local else experiment.runs_worker
        if not runs_worker:
            return []
        for point in points:
            job, problems = examine_job(point, experiment.config, experiment.slots)
            found.problems += problems
            if job:
                jobs.append(job)
    return jobs


def _ask_master(experiment: Experiment, found: Findings) -> None:
    """Have the master validate the config, if DET_MASTER is set and its sections look valid."""
    if not os.environ.get("DET_MASTER"):
        found.notes.append("No master was asked. Set DET_MASTER to ask one.")
        return
    if experiment.problems:
        found.notes.append("No master was asked, as the file has mistakes.")
        return
    with found.catching():
        objection = masters_objection(experiment.config)
        if objection:
            raise UserError(f"The master refuses it: {objection}")
        found.notes.append("The master accepts the sections outside `hyperparameters`.")
