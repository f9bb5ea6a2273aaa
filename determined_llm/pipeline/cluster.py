"""A pipeline on a cluster. Each stage is an experiment, which a label ties to its identity."""

import re
import time
from pathlib import Path
from typing import Any

from determined_llm.config.experiment import Experiment, experiment_of
from determined_llm.config.stages import Stage
from determined_llm.data.tokens.digests import digest_of
from determined_llm.pipeline.checking import Review
from determined_llm.pipeline.driver import Driver, Runner
from determined_llm.records.report import write_pipeline_report
from determined_llm.records.stages import StageRecord
from determined_llm.runtime import master, steering
from determined_llm.runtime.experiments import Delivery, RemoteExperiment
from determined_llm.runtime.launch import cluster_info
from determined_llm.runtime.submitting import submit
from determined_llm.runtime.trial import Trial
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError, raise_problems

_SECONDS_BETWEEN_LOOKS = 2
_STAGE_LABEL = "stage-"
_PLACEMENT = ("entrypoint", "resources", "environment", "bind_mounts", "max_restarts")
"""What a stage that is continued can take anew."""


def run_pipeline(stages: list[Stage], trial: Trial) -> None:
    own = RemoteExperiment(cluster_info().trial.experiment_id)
    pipeline = experiment_of(own.config, Path("pipeline"), ())  # Without the master's defaults.
    raise_problems(Review(pipeline, stages, on_cluster=True).problems)
    trial.begin(None)
    metrics = Driver(stages, pipeline.config, _OnMaster(own, pipeline.name, trial)).run()
    if metrics is None:
        return trial.confirm_pause()
    trial.report("validation", len(stages), metrics)
    log.info("Finished. Get the results with: detllm fetch experiment:%d --to DIR", own.number)


class _OnMaster(Runner):
    def __init__(self, own: RemoteExperiment, name: str, trial: Trial) -> None:
        self._own, self._name, self._trial = own, name, trial
        self._label = "pipeline-" + re.sub(r"[^\w.-]+", "-", name)
        self._slots: dict[str, int] = {}
        steering.add_label(own, self._label)
        for other in steering.labelled(own, self._label):
            is_stage = any(label.startswith(_STAGE_LABEL) for label in other.labels or ())
            if other.id != own.number and other.state.name in steering.ACTIVE and not is_stage:
                raise UserError(
                    f"Experiment {other.id} is running the pipeline {name} already. Wait for it, "
                    "cancel it, or give this one another `name`."
                )

    def _read(self, number: int) -> RemoteExperiment:
        return RemoteExperiment(number, self._own.session)

    def start(self, record: StageRecord, experiment: Experiment, known_by: dict[str, Any]) -> None:
        label = _STAGE_LABEL + digest_of([self._name, record.name, known_by])[:16]
        labels = [*(experiment.config.get("labels") or ()), self._label, label]
        config = experiment.config | {"name": f"{self._name}/{record.name}", "labels": labels}
        found = steering.labelled(self._own, label)
        if (
            found
            and not self._is_overwritten(found[-1].id, config)
            and self._takes_up(found[-1].id, config)
        ):
            number = found[-1].id
        else:
            project = None if config.get("project") else self._own.details.projectId
            number = submit(config, master.download_upload(self._own.number), project)
        record.run, record.log = str(number), f"experiment {number} in the Web UI"
        self._slots[record.name] = experiment.slots if experiment.needs_slots else 0

    def _is_overwritten(self, number: int, config: dict[str, Any]) -> bool:
        """An `output` that the user names holds what the stage's latest experiment wrote."""
        if not config.get("hyperparameters", {}).get("output"):
            return False
        others = steering.labelled(self._own, self._label)
        return any(each.name == config["name"] and each.id > number for each in others)

    def _takes_up(self, number: int, config: dict[str, Any]) -> bool:
        """Have an earlier experiment go on. False if a new one must take its place."""
        while (earlier := self._read(number)).state.startswith("STOPPING"):
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        if earlier.state == "COMPLETED":
            found = _delivery(earlier)
            return not found or found.is_stored or "path" in found.output
        placement = {key: config[key] for key in _PLACEMENT if config.get(key) is not None}
        if earlier.state in steering.BROKEN_OFF:
            # One that did no work is begun anew, since the mistake may have been in its upload.
            if not any(trial.totalBatchesProcessed for trial in earlier.trials):
                return False
            if not earlier.is_search:
                return steering.continue_(earlier, placement)
            if not steering.continue_(earlier, {}):
                return False
        if changed := [key for key in placement if placement[key] != earlier.config.get(key)]:
            log.warning(
                "Experiment %d was created with another `%s`. A search keeps that. Any other job "
                "takes the new one once you cancel it and submit the pipeline again.",
                number,
                changed[0],
            )
        if earlier.state == "PAUSED":
            steering.activate(earlier.session, number)
        return True

    def update(self, record: StageRecord) -> None:
        experiment = self._read(int(record.run))
        seconds = sum(trial.wallClockTime or 0 for trial in experiment.trials)
        record.slot_hours = seconds * self._slots[record.name] / 3600
        if experiment.state in steering.BROKEN_OFF:
            record.state = "failed"
            record.problem = (
                "it was cancelled." if experiment.state == "CANCELED" else "it ended in an error."
            )
        elif experiment.state == "COMPLETED":
            _read_result(experiment, record)
        else:
            record.state = "paused" if experiment.state == "PAUSED" else "running"

    def wait(self, records: list[StageRecord]) -> bool:
        if not self._trial.should_pause():
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            return True
        state, session = self._read(self._own.number).state, self._own.session
        for record in (each for each in records if each.run and not each.has_ended):
            if state == "PAUSED":
                steering.pause(session, int(record.run))
                record.state = "paused"
            elif state not in steering.ACTIVE:  # Else only the driver is preempted.
                steering.cancel(session, int(record.run))
                record.state, record.problem = "failed", "it was cancelled with the pipeline."
        return False

    def publish(self, stages: list[dict[str, Any]]) -> None:
        with self._trial.storing({"stages": stages}) as folder:
            write_pipeline_report(folder / "report.html", self._name, stages)
        finished = sum(stage["state"] == "finished" for stage in stages)
        self._trial.report_progress(finished / len(stages))


def _delivery(experiment: RemoteExperiment) -> Delivery | None:
    """A script may store nothing."""
    return (
        experiment.delivery()
        if experiment.is_search
        else experiment.latest(experiment.trials[0].id)
    )


def _read_result(experiment: RemoteExperiment, record: StageRecord) -> None:
    trial, step = experiment.trials[0].id, None
    if found := _delivery(experiment):
        record.result = found.output.get("path", found.uuid)
        record.where = f"experiment:{experiment.number}"
        trial, step = found.trial, None if found.output else found.metadata["steps_completed"]
    rows = experiment.metrics(trial, "validation")
    record.metrics = next((m for at, m in reversed(rows) if step is None or at <= step), {})
    record.state = "finished"
