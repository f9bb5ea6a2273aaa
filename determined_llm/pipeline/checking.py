"""Finds a pipeline's mistakes before its first stage starts.

A pipeline is a list of experiments, called stages. A stage's `set` overrides settings of its
experiment file, and `${NAME}` there refers to the result of the stage NAME. A stage's `require`
sets bounds that its metrics must meet.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from determined_llm.config.experiment import Experiment
from determined_llm.config.job import Job
from determined_llm.config.named_inputs import named_inputs
from determined_llm.config.stages import OVERLAP_METRICS, Stage, referenced_stage
from determined_llm.config.validation import examine_job
from determined_llm.evaluation.metrics import MetricSet
from determined_llm.pipeline.stages import jobs_of, stage_experiment
from determined_llm.preflight.check import Findings, check
from determined_llm.preflight.needs import modules_to_load_code
from determined_llm.tasks.evaluate import score_names
from determined_llm.utils.errors import UserError, near_match, raise_problems
from determined_llm.utils.libraries import is_deferred


def check_pipeline(pipeline: Experiment, local: bool, device_gb: float | None) -> Findings:
    """Return what `detllm check` finds in the pipeline's own file, and then in each stage.

    If `local` is set, checks that matter only on a cluster are skipped. `device_gb` is the memory
    of one device in GB. If it is given, a stage that does not fit is a problem.
    """
    found = check(pipeline, local, None)
    job = None
    with found.catching():
        job, _ = examine_job(pipeline.points()[0], pipeline.config, 1)
    review = Review(pipeline, job.stages if job else [], on_cluster=not local)
    found.problems += review.problems
    for name, experiment in review.experiments.items():
        stage_findings = check(experiment, local, device_gb)
        # Drop what was reported for the pipeline already, since a stage inherits its settings.
        notes = [note for note in stage_findings.notes if note not in found.notes]
        problems = [problem for problem in stage_findings.problems if problem not in found.problems]
        found.notes += [f"Stage {name}: {note}" for note in notes]
        found.problems += [f"Stage {name}: {problem}" for problem in problems]
    return Findings(list(dict.fromkeys(found.problems)), found.notes)


class Review:
    """Finds the problems of a pipeline that show without reading any model or data.

    The constructor runs the checks, at every launch of a pipeline and in `detllm check`. `problems`
    then holds the messages, and `experiments` maps each stage's name to its experiment. Each
    experiment's `awaited` maps the inputs that do not exist yet to the stages that will make them.
    """

    def __init__(self, pipeline: Experiment, stages: list[Stage], on_cluster: bool) -> None:
        self.problems = list(_driver_problems(pipeline, on_cluster))
        self.experiments: dict[str, Experiment] = {}
        self._stages = {stage.name: stage for stage in stages}
        self._jobs: dict[str, list[Job]] = {}
        for stage in stages:
            with self._collecting_problems_of(stage):
                experiment = stage_experiment(stage, pipeline.config)
                if not experiment.is_pipeline:
                    self.experiments[stage.name] = experiment
                self._jobs[stage.name] = jobs_of(experiment)
        for stage in stages:
            for job in self._jobs.get(stage.name, []):
                with self._collecting_problems_of(stage):
                    raise_problems(
                        [*self._input_problems(stage, job), *_require_problems(stage, job)]
                    )
                if on_cluster:
                    with self._collecting_problems_of(stage):
                        raise_problems(list(_unmounted_inputs(pipeline, job)))
        self.problems = list(dict.fromkeys([*self.problems, *self._shared_outputs()]))

    @contextlib.contextmanager
    def _collecting_problems_of(self, stage: Stage) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.problems += [f"Stage {stage.name}: {problem}" for problem in error.problems]

    def _input_problems(self, stage: Stage, job: Job) -> Iterator[str]:
        """Note which of the job's inputs other stages make, and yield the mistakes in those."""
        stage_by_output = {jobs[0].output: name for name, jobs in self._jobs.items() if jobs}
        for key, name, kind in named_inputs(job):
            maker = referenced_stage(name) or stage_by_output.get(name)
            if not maker:
                continue
            self.experiments[stage.name].awaited[name] = maker
            if referenced_stage(name) and repr(name) not in repr(stage.set):
                yield f"{key}: {name} is filled in only under the stage's `set`. Move it there."
            elif maker in self._stages and maker not in self._ancestors(stage):
                yield f"{key}: the stage {maker} makes {name}. Write `${{{maker}}}` under `set`."

            # Skip the type check for a name such as `${NAME}/file`, since that file may be of any
            # kind.
            if not name.endswith("}"):
                continue
            wanted = "model" if kind == "model" else "rows"
            fitting = {"model"} if kind == "model" else {"data", "file"}
            if any(made.spec.makes not in fitting for made in self._jobs.get(maker, [])):
                yield f"{key}: the stage {maker} makes no {wanted}. Name another stage."

    def _ancestors(self, stage: Stage) -> set[str]:
        """Return the names of all stages that run before this one, directly or through others."""
        found = set()
        waiting = list(stage.needs)
        while waiting:
            name = waiting.pop()
            if name in self._stages and name not in found:
                found.add(name)
                waiting += self._stages[name].needs
        return found

    def _shared_outputs(self) -> Iterator[str]:
        writers: dict[str, str] = {}
        for name, jobs in self._jobs.items():
            output = jobs[0].output if jobs else None
            if not output:
                continue
            first = writers.setdefault(output, name)
            if first != name:
                yield f"Stage {name}: the stage {first} writes {output} too. Name another."


def _driver_problems(pipeline: Experiment, on_cluster: bool) -> Iterator[str]:
    if not pipeline.is_single:
        yield "searcher.name: a pipeline runs once. Write `single`, and search in a stage."
    if pipeline.section("searcher").get("metric") not in (None, "none", "stages"):
        yield "searcher.metric: a pipeline reports `stages`. Write that."
    if pipeline.slots > 1 or (on_cluster and pipeline.needs_slots):
        yield "resources.slots_per_trial: each stage has slots of its own. Write 0 here."


def _unmounted_inputs(pipeline: Experiment, job: Job) -> Iterator[str]:
    for key, name, _ in named_inputs(job):
        if Path(name).is_absolute() and not pipeline.is_mounted(Path(name)):
            yield (
                f"{key}: the pipeline looks at {name} to see whether it has changed. Add its mount "
                "to the pipeline's own `bind_mounts`."
            )


def _require_problems(stage: Stage, job: Job) -> Iterator[str]:
    """Yield a problem for each metric under the stage's `require` that its job never reports."""
    # A driver that cannot load the stage's metrics learns their names once the stage has run.
    if not stage.require or any(map(is_deferred, modules_to_load_code(job))):
        return
    names = _metric_names(job)
    prefix = "eval_" if job.spec.method else ""
    if job.spec.method or job.spec.makes == "scores":
        names += [name for name in OVERLAP_METRICS if name.startswith(f"{prefix}rows_")]
    for name in stage.require:
        may_be_from_lm_eval = job.evaluation.lm_eval and "/" in name
        if name not in names and not may_be_from_lm_eval:
            known = f" Use one of {', '.join(names)}." if names else " It reports none."
            hint = near_match(name, names) or known
            yield f"require.{name}: the stage never reports that metric.{hint}"


def _metric_names(job: Job) -> list[str]:
    metrics = MetricSet(job.evaluation.metrics, in_training=bool(job.spec.method))
    if job.spec.method:
        return list(job.validation_metrics(job.expected_eval_sets, metrics.names))
    # Accept the score names both with and without pair ranking, since only the model itself shows
    # whether it ranks pairs.
    if job.spec.makes == "scores":
        may_rank = not (job.generates or job.evaluation.lm_eval)
        names = score_names(job, metrics, False) + score_names(job, metrics, may_rank)
        return list(dict.fromkeys(names))
    return list(job.spec.metrics)
