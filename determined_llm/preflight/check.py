"""`detllm check`: every problem that shows without weights, all at once."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator

from determined_llm.config.experiment import WORKER, Experiment
from determined_llm.config.search import Searcher, SearchSpace
from determined_llm.config.validation import examine_job
from determined_llm.preflight import cluster, contents
from determined_llm.runtime.submitting import masters_objection
from determined_llm.storage import buckets
from determined_llm.utils.errors import UserError


@dataclasses.dataclass
class Findings:
    problems: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.problems += error.problems


def check(experiment: Experiment, local: bool, device_gb: float | None) -> Findings:
    """With `local`, for this machine and not for a cluster."""
    buckets.use_checkpoint_storage(experiment.config)
    with contextlib.nullcontext() if local else buckets.with_named_credentials_only():
        return _check(experiment, local, device_gb)


def _check(experiment: Experiment, local: bool, device_gb: float | None) -> Findings:
    found = Findings(list(experiment.problems))
    searcher, jobs = Searcher(), []
    with found.catching():
        searcher = Searcher.parse(experiment.section("searcher"))
        searcher.check_complete()
    with found.catching():
        experiment.environment("cuda")
    with found.catching():
        if searcher.name == "grid" or searcher.max_trials:
            found.notes.append(f"The search has {_count_trials(experiment, searcher):,} trials.")
    with found.catching():
        points = experiment.points()
        is_job = (experiment.command == WORKER) if local else experiment.runs_worker
        if is_job:
            for point in points:
                job, problems = examine_job(point, experiment.config, experiment.slots)
                found.problems += problems
                jobs += [job] if job else []

    inspector = contents.Inspector(found.notes, searcher, experiment, local)
    for step in itertools.chain.from_iterable(map(inspector.steps, jobs)):
        with found.catching():
            step()
    if largest := max(inspector.estimates, key=lambda each: each.gigabytes, default=None):
        with found.catching():
            found.notes.append(largest.on(device_gb).verdict(device_gb))

    if not local:
        found.problems += cluster.problems(experiment, jobs)
        if os.environ.get("DET_MASTER") and not experiment.problems:
            with found.catching():
                if objection := masters_objection(experiment.config):
                    raise UserError(f"The master refuses it: {objection}")
                found.notes.append("The master accepts the sections outside `hyperparameters`.")
        else:
            found.notes.append("No master was asked. Set DET_MASTER to ask one.")
    return Findings(list(dict.fromkeys(found.problems)), list(dict.fromkeys(found.notes)))


def _count_trials(experiment: Experiment, searcher: Searcher) -> int:
    space = SearchSpace.parse(experiment.section("hyperparameters"), searcher.name == "grid")
    return space.count_trials(searcher.max_trials)
