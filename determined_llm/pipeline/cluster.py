"""Runs a pipeline on a Determined cluster, with one experiment for each stage.

The pipeline's own experiment is the "driver". It submits the stages to the master, Determined's
central server. Each stage's experiment is labelled with a digest of its "identity", which is all
that its result depends on. A later launch finds the experiment by that label, and reuses it.
"""

import math
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from determined_llm.config.experiment import Experiment, experiment_of
from determined_llm.config.retention import least_counts
from determined_llm.config.search import Searcher
from determined_llm.config.stages import INHERITED, Stage
from determined_llm.data.tokens.digests import digest_of
from determined_llm.pipeline.checking import Review
from determined_llm.pipeline.driver import Driver, Runner
from determined_llm.pipeline.inheritance import handed_down
from determined_llm.pipeline.stages import jobs_of, stage_experiment
from determined_llm.records.report import write_pipeline_report
from determined_llm.records.results import searched_values
from determined_llm.records.stages import StageRecord
from determined_llm.runtime import experiments, master
from determined_llm.runtime.experiments import Delivery, RemoteExperiment
from determined_llm.runtime.launch import cluster_info
from determined_llm.runtime.master import submit
from determined_llm.runtime.trial import Trial
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError, raise_problems

_POLL_SECONDS = 2
_STAGE_LABEL = "stage-"
_PLACEMENT = ("entrypoint", "resources", "environment", "bind_mounts", "max_restarts")
"""The sections of a stage's experiment that may change when the master continues it."""


def run_pipeline(stages: list[Stage], trial: Trial) -> None:
    """Run the stages as experiments, from within the pipeline's own `trial`, which has no slots."""
    driver = RemoteExperiment(cluster_info().trial.experiment_id)
    # Review the sections that are in force, since a template or the master may supply a mount.
    in_force = {section: trial.config.get(section) for section in (*INHERITED, "resources")}
    pipeline = experiment_of(driver.config | in_force, Path("pipeline"), ())
    raise_problems(Review(pipeline, stages, on_cluster=True).problems)
    inherited = handed_down(driver.config, trial.config, _pool_defaults(driver, trial))
    raise_problems(list(_masters_objections(stages, inherited, driver)))
    trial.begin(None)
    used = {name for stage in stages for name in stage.uses}
    runner = _ClusterRunner(driver, pipeline.name, trial, used)
    metrics = Driver(stages, inherited, runner).run()
    if metrics is None:
        trial.confirm_pause()
        return
    trial.report("validation", len(stages), metrics)
    log.info("Finished. Get the results with: detllm fetch experiment:%d --to DIR", driver.number)


def _pool_defaults(driver: RemoteExperiment, trial: Trial) -> dict[str, Any]:
    """Return the part of the driver's config that it has from its resource pool."""
    defaults = experiments.pool_defaults(driver)
    if defaults is not None:
        return defaults
    # Assume that the pod spec is the pool's. It is the one default that differs for tasks with
    # slots, and it could keep a stage off the machines with GPUs.
    environment = trial.config.get("environment") or {}
    return {"environment": {"pod_spec": environment.get("pod_spec")}}


def _masters_objections(
    stages: list[Stage], inherited: dict[str, Any], driver: RemoteExperiment
) -> Iterator[str]:
    """Have the master judge each stage that has unknown keys, and yield its objections."""
    for stage in stages:
        experiment = stage_experiment(stage, inherited)
        if not experiment.unknown_keys:
            continue
        objection = master.masters_objection(experiment.config, _project(experiment, driver))
        if objection:
            hints = " ".join(experiment.near_misses)
            yield f"Stage {stage.name}: The master refuses it: {objection} {hints}".rstrip()


def _project(experiment: Experiment, driver: RemoteExperiment) -> int | None:
    """Return the id of the driver's project, or None if the stage's experiment names a project."""
    return None if experiment.config.get("project") else driver.details.projectId


def storage_that_keeps_result(experiment: Experiment) -> dict[str, Any]:
    """Return a stage's `checkpoint_storage`, changed so that the master's clean-up keeps its model.

    The clean-up runs as soon as the stage ends, and does not know that a later stage needs it.
    """
    least = least_counts(jobs_of(experiment), Searcher.parse(experiment.section("searcher")))
    storage = experiment.section("checkpoint_storage")
    return storage | {key: max(storage.get(key) or 0, count) for key, count in least.items()}


class _ClusterRunner(Runner):
    """Runs each stage as an experiment.

    `driver` is the experiment of the pipeline itself, and `used` names the stages whose results
    other stages read.
    """

    def __init__(self, driver: RemoteExperiment, name: str, trial: Trial, used: set[str]) -> None:
        self._used = used
        self._driver = driver
        self._name = name
        self._trial = trial
        self._pipeline_label = "pipeline-" + re.sub(r"[^\w.-]+", "-", name)
        self._experiments: dict[str, Experiment] = {}
        experiments.add_label(driver, self._pipeline_label)
        for other in experiments.labelled(driver, self._pipeline_label):
            is_stage = any(label.startswith(_STAGE_LABEL) for label in other.labels or ())
            if (
                other.id != driver.number
                and other.state.name in experiments.ACTIVE
                and not is_stage
            ):
                raise UserError(
                    f"Experiment {other.id} is running the pipeline {name} already. Wait for it, "
                    "cancel it, or give this one another `name`."
                )

    def _read(self, number: int) -> RemoteExperiment:
        return RemoteExperiment(number, self._driver.session)

    def start(self, record: StageRecord, experiment: Experiment, identity: dict[str, Any]) -> None:
        stage_label = _STAGE_LABEL + digest_of([self._name, record.name, identity])[:16]
        labels = [*(experiment.config.get("labels") or ()), self._pipeline_label, stage_label]
        config = experiment.config | {"name": f"{self._name}/{record.name}", "labels": labels}
        if record.name in self._used:
            storage = storage_that_keeps_result(experiment)
            _log_raised_counts(record.name, experiment, storage)
            config["checkpoint_storage"] = storage
        number = self._continue_earlier(stage_label, config)
        if number is None:
            project = _project(experiment, self._driver)
            number = submit(config, master.download_experiment_files(self._driver.number), project)
        record.run = str(number)
        record.log = f"experiment {number} in the Web UI"
        self._experiments[record.name] = experiment

    def _continue_earlier(self, stage_label: str, config: dict[str, Any]) -> int | None:
        """Reuse the newest experiment with this label and return its id, or return None."""
        found = experiments.labelled(self._driver, stage_label)
        if not found:
            return None
        number = found[-1].id
        if self._is_overwritten(number, config) or not self._try_to_continue(number, config):
            return None
        return number

    def _is_overwritten(self, number: int, config: dict[str, Any]) -> bool:
        """Return whether a later experiment of this stage wrote to the same named `output`."""
        if not config.get("hyperparameters", {}).get("output"):
            return False
        others = experiments.labelled(self._driver, self._pipeline_label)
        return any(other.name == config["name"] and other.id > number for other in others)

    def _try_to_continue(self, number: int, config: dict[str, Any]) -> bool:
        """Resume or reuse an earlier experiment. Return False if a new one must take its place."""
        earlier = self._read(number)
        while earlier.state.startswith("STOPPING"):
            time.sleep(_POLL_SECONDS)
            earlier = self._read(number)
        if earlier.state == "COMPLETED":  # Reuse it unless its result was deleted.
            delivery = _delivery(earlier)
            return not delivery or delivery.is_stored or "path" in delivery.output

        placement = {key: config[key] for key in _PLACEMENT if config.get(key) is not None}
        if earlier.state in experiments.BROKEN_OFF:
            # Replace an experiment that ran no steps, since the mistake may be in its uploaded
            # files.
            if not any(trial.totalBatchesProcessed for trial in earlier.trials):
                return False
            if not earlier.is_search:
                return experiments.continue_(earlier, placement)
            if not experiments.continue_(earlier, {}):
                return False
        changed = [key for key in placement if placement[key] != earlier.config.get(key)]
        if changed:
            log.warning(
                "Experiment %d was created with another `%s`. A search keeps that. Any other job "
                "takes the new one once you cancel it and submit the pipeline again.",
                number,
                changed[0],
            )
        if earlier.state == "PAUSED":
            experiments.activate(earlier.session, number)
        return True

    def update(self, record: StageRecord) -> None:
        experiment = self._read(int(record.run))
        submitted = self._experiments[record.name]
        slots = submitted.slots if submitted.needs_slots else 0
        seconds = sum(trial.wallClockTime or 0 for trial in experiment.trials)
        record.slot_hours = seconds * slots / 3600
        if experiment.state in experiments.BROKEN_OFF:
            was_cancelled = experiment.state == "CANCELED"
            record.state = "failed"
            record.problem = "it was cancelled." if was_cancelled else "it ended in an error."
        elif experiment.state == "COMPLETED":
            _read_result(experiment, record)
        elif experiment.state == "PAUSED":
            record.state = "paused"
        else:
            record.state = "running"

    def wait(self, records: list[StageRecord]) -> bool:
        if not self._trial.should_pause():
            time.sleep(_POLL_SECONDS)
            return True
        driver_state = self._read(self._driver.number).state
        session = self._driver.session
        for record in records:
            if not record.run or record.has_ended:
                continue
            if driver_state == "PAUSED":
                experiments.pause(session, int(record.run))
                record.state = "paused"
            # Cancel the stage if the pipeline is ending. If the driver is still active, it was only
            # preempted, and its stages keep running.
            elif driver_state not in experiments.ACTIVE:
                experiments.cancel(session, int(record.run))
                record.state = "failed"
                record.problem = "it was cancelled with the pipeline."
        return False

    def publish(self, stages: list[dict[str, Any]]) -> None:
        with self._trial.storing({"stages": stages}) as folder:
            write_pipeline_report(folder / "report.html", self._name, stages)
        finished = sum(stage["state"] == "finished" for stage in stages)
        self._trial.report_progress(finished / len(stages))


def _log_raised_counts(name: str, experiment: Experiment, storage: dict[str, Any]) -> None:
    for key, given in experiment.section("checkpoint_storage").items():
        if storage[key] != given:
            message = (
                "Stage %s gets `checkpoint_storage.%s: %d`, as a later stage needs its result."
            )
            log.info(message, name, key, storage[key])


def _delivery(experiment: RemoteExperiment) -> Delivery | None:
    """Return the checkpoint with the result, or None, as when a user's script saved none."""
    if experiment.is_search:
        return experiment.delivery()
    return experiment.result_checkpoint(experiment.trials[0].id)


def _read_result(experiment: RemoteExperiment, record: StageRecord) -> None:
    """Fill a completed experiment's result and metrics into its stage's record."""
    trial_id = experiment.trials[0].id
    model_step = math.inf
    delivery = _delivery(experiment)
    if delivery:
        record.result = delivery.output.get("path", delivery.uuid)
        record.where = f"experiment:{experiment.number}"
        trial_id = delivery.trial
        # Take the metrics at the checkpoint's step. A run that keeps its best model may have later
        # validations too.
        if not delivery.output:
            model_step = delivery.metadata["steps_completed"]
    if experiment.is_search:
        best = next(trial for trial in experiment.trials if trial.id == trial_id)
        record.winning_values = searched_values(experiment.config, best.hparams)
    record.metrics = {}
    for step, metrics in experiment.metrics(trial_id, "validation"):
        if step <= model_step:
            record.metrics = metrics
    record.state = "finished"
