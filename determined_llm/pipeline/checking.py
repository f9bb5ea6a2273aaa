"""Finds a pipeline's mistakes before its first stage starts."""

from collections.abc import Iterator
from pathlib import Path

from determined_llm.config.experiment import Experiment
from determined_llm.config.job import Job
from determined_llm.config.paths import named_inputs
from determined_llm.config.stages import OVERLAP_METRICS, Stage, referenced_stage
from determined_llm.config.validation import examine_job
from determined_llm.evaluation.metrics import Metrics
from determined_llm.pipeline.stages import jobs_of, naming, stage_experiment
from determined_llm.preflight.check import Findings, check
from determined_llm.tasks.evaluate import score_names
from determined_llm.utils.errors import near_match, raise_problems


def check_pipeline(pipeline: Experiment, local: bool, device_gb: float | None) -> Findings:
    """`detllm check`: the driver's own file, then each stage as if it were checked alone."""
    found = check(pipeline, local, None)
    job = None
    with found.catching():
        job, _ = examine_job(pipeline.points()[0], pipeline.config, 1)
    review = Review(pipeline, job.stages if job else [], on_cluster=not local)
    found.problems += review.problems
    for name, experiment in review.experiments.items():
        own = check(experiment, local, device_gb)
        found.notes += [f"Stage {name}: {n}" for n in own.notes if n not in found.notes]
        found.problems += [f"Stage {name}: {p}" for p in own.problems if p not in found.problems]
    return Findings(list(dict.fromkeys(found.problems)), found.notes)


class Review:
    """What shows without reading any model or data. A driver makes it too, at each start."""

    def __init__(self, pipeline: Experiment, stages: list[Stage], on_cluster: bool) -> None:
        self.problems = list(_driver_problems(pipeline, on_cluster))
        self.experiments: dict[str, Experiment] = {}
        self._stages = {stage.name: stage for stage in stages}
        self._jobs: dict[str, list[Job]] = {}
        for stage in stages:
            with naming(stage, self.problems):
                experiment = stage_experiment(stage, pipeline.config)
                if not experiment.is_pipeline:
                    self.experiments[stage.name] = experiment
                self._jobs[stage.name] = jobs_of(experiment)
        for stage in stages:
            for job in self._jobs.get(stage.name, []):
                with naming(stage, self.problems):
                    raise_problems([*self._input_problems(stage, job), *_gate_problems(stage, job)])
                with naming(stage, self.problems):
                    raise_problems(list(_unseen(pipeline, job)) if on_cluster else [])
        self.problems = list(dict.fromkeys([*self.problems, *self._shared_outputs()]))

    def _input_problems(self, stage: Stage, job: Job) -> Iterator[str]:
        outputs = {jobs[0].output: name for name, jobs in self._jobs.items() if jobs}
        for key, name, kind in named_inputs(job):
            if not (maker := referenced_stage(name) or outputs.get(name)):
                continue
            self.experiments[stage.name].awaited[name] = maker
            if referenced_stage(name) and repr(name) not in repr(stage.set):
                yield f"{key}: {name} is filled in only under the stage's `set`. Move it there."
            elif maker in self._stages and maker not in self._ancestors(stage):
                yield f"{key}: the stage {maker} makes {name}. Write `${{{maker}}}` under `set`."
            for made in {each.spec.makes for each in self._jobs.get(maker, [])}:
                is_whole = name.endswith("}")
                if is_whole and made not in (("model",) if kind == "model" else ("data", "file")):
                    wanted = "model" if kind == "model" else "rows"
                    yield f"{key}: the stage {maker} makes no {wanted}. Name another stage."

    def _ancestors(self, stage: Stage) -> set[str]:
        found, waiting = set(), list(stage.needs)
        while waiting:
            if (name := waiting.pop()) in self._stages and name not in found:
                found.add(name)
                waiting += self._stages[name].needs
        return found

    def _shared_outputs(self) -> Iterator[str]:
        first: dict[str, str] = {}
        for name, jobs in self._jobs.items():
            output = jobs[0].output if jobs else None
            if output and first.setdefault(output, name) != name:
                yield f"Stage {name}: the stage {first[output]} writes {output} too. Name another."


def _driver_problems(pipeline: Experiment, on_cluster: bool) -> Iterator[str]:
    if not pipeline.is_single:
        yield "searcher.name: a pipeline runs once. Write `single`, and search in a stage."
    if pipeline.section("searcher").get("metric") not in (None, "none", "stages"):
        yield "searcher.metric: a pipeline reports `stages`. Write that."
    if pipeline.slots > 1 or (on_cluster and pipeline.needs_slots):
        yield "resources.slots_per_trial: each stage has slots of its own. Write 0 here."


def _unseen(pipeline: Experiment, job: Job) -> Iterator[str]:
    for key, name, _ in named_inputs(job):
        if Path(name).is_absolute() and not pipeline.is_mounted(Path(name)):
            yield (
                f"{key}: the pipeline looks at {name} to see whether it has changed. Add its mount "
                "to the pipeline's own `bind_mounts`."
            )


def _gate_problems(stage: Stage, job: Job) -> Iterator[str]:
    names = _metric_names(job) if stage.require else []
    prefix = "eval_" if job.spec.method else ""
    if job.spec.method or job.spec.makes == "scores":
        names += [name for name in OVERLAP_METRICS if name.startswith(f"{prefix}rows_")]
    for name in stage.require:
        if name not in names and not (job.evaluation.lm_eval and "/" in name):
            known = f" Use one of {', '.join(names)}." if names else " It reports none."
            hint = near_match(name, names) or known
            yield f"require.{name}: the stage never reports that metric.{hint}"


def _metric_names(job: Job) -> list[str]:
    metrics = Metrics(job.evaluation.metrics, in_training=bool(job.spec.method))
    if job.spec.method:
        return list(job.validation_metrics(job.expected_eval_sets, metrics.names))
    if job.spec.makes == "scores":  # Only the model shows whether it is one that ranks pairs.
        may_rank = not (job.generates or job.evaluation.lm_eval)
        names = score_names(job, metrics, False) + score_names(job, metrics, may_rank)
        return list(dict.fromkeys(names))
    return list(job.metrics)
