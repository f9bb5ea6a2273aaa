"""Runs a pipeline's stages in dependency order, through a `Runner` that says where they run.

A stage is one experiment of the pipeline, and its "record" is a `StageRecord` with its status. Its
"identity" is a dict of all that its result depends on. Its `require` setting holds bounds that its
metrics must meet before dependent stages may start.
"""

import abc
import dataclasses
from typing import Any

from determined_llm.config.experiment import Experiment
from determined_llm.config.stages import Stage
from determined_llm.pipeline.stages import identity, stage_experiment
from determined_llm.records.run_folder import Metrics
from determined_llm.records.scores import print_tables
from determined_llm.records.stages import StageRecord, stage_tables
from determined_llm.utils.console import log
from determined_llm.utils.errors import Outage, Stopped, UserError


class Runner(abc.ABC):
    """Runs a pipeline's stages in one kind of place: on this machine, or on a cluster.

    A runner keeps no list of what it started. It finds a stage's run by the stage's identity, so
    a pipeline that was killed finds its runs again. For one stage, the driver does this:

        runner.start(record, experiment, identity)
        runner.update(record)
        while record.state == "running" and runner.wait(records):
            runner.update(record)
    """

    def has_room(self) -> bool:
        """Return whether another stage may start now."""
        return True

    @abc.abstractmethod
    def start(self, record: StageRecord, experiment: Experiment, identity: dict[str, Any]) -> None:
        """Resume the run with this identity, or begin one, and set the record's `run` and `log`.

        `identity` holds all that the stage's result depends on. If the run has finished already, it
        is reused and not started again.
        """

    @abc.abstractmethod
    def update(self, record: StageRecord) -> None:
        """Write the present state of the stage's run into the record, with any result."""

    @abc.abstractmethod
    def wait(self, records: list[StageRecord]) -> bool:
        """Let the running stages work for a moment. Return False if the pipeline is pausing."""

    @abc.abstractmethod
    def publish(self, stages: list[dict[str, Any]]) -> None:
        """Store the fields of each stage's record, and write the report from them."""


class Driver:
    """Takes a pipeline's stages through their states. `config` is its experiment config."""

    def __init__(self, stages: list[Stage], config: dict[str, Any], runner: Runner) -> None:
        self._stages = stages
        self._config = config
        self._runner = runner
        self._records = {stage.name: StageRecord(stage.name, stage.needs) for stage in stages}

    def run(self) -> Metrics | None:
        """Run the stages until all have ended, and print their states and scores.

        Return their metrics under keys of the form `STAGE/METRIC`, with the number of stages under
        `stages`. Return None after a pause. Raise `Stopped` if a stage failed or did not meet its
        `require`.
        """
        records = list(self._records.values())
        is_paused = False
        while not is_paused and not all(record.has_ended for record in records):
            before = self._states()
            for stage in self._stages:
                self._advance(stage, self._records[stage.name])
            if self._states() == before:
                is_paused = not self._runner.wait(records)
            if self._states() != before:  # Waiting may change them too.
                self._runner.publish([dataclasses.asdict(record) for record in records])
        print_tables(stage_tables(records))
        if is_paused:
            return None
        _raise_if_stopped(records)

        metrics: Metrics = {"stages": len(records)}
        for record in records:
            for name, value in record.metrics.items():
                metrics[f"{record.name}/{name}"] = value
        return metrics

    def _states(self) -> list[str]:
        return [record.state for record in self._records.values()]

    def _advance(self, stage: Stage, record: StageRecord) -> None:
        """Start the stage if its turn has come, and bring its record up to date."""
        needed = [self._records[name] for name in stage.needs]
        if any(earlier.stops_others for earlier in needed):
            record.state = "blocked"
        if record.has_ended or any(earlier.state != "finished" for earlier in needed):
            return
        is_starting = record.state == "waiting"
        if is_starting and not self._runner.has_room():
            return

        try:
            if is_starting:
                self._start(stage, record, needed)
            self._runner.update(record)
        except Outage:  # Do not fail the stage, since an outage is not its fault.
            raise
        except UserError as error:
            record.state = "failed"
            record.problem = " ".join(str(error).split())
        if record.state == "finished" and (objections := stage.objections(record.metrics)):
            record.state = "rejected"
            record.problem = f"{' and '.join(objections)}."

        if record.problem:
            log.warning("%s", _describe_problem(record))
        elif record.state == "finished" and is_starting:
            log.info("Stage %s has finished already.", stage.name)
        elif record.state == "finished":
            log.info("Stage %s has finished.", stage.name)
        elif is_starting:
            log.info("Stage %s is running. Its log is at %s", stage.name, record.log)

    def _start(self, stage: Stage, record: StageRecord, needed: list[StageRecord]) -> None:
        earlier_runs = {earlier.name: earlier.run for earlier in needed}
        as_written = stage_experiment(stage, self._config)
        stage_identity = identity(as_written, earlier_runs)
        filled_in = stage_experiment(stage, self._config, self._result_of)
        self._runner.start(record, filled_in, stage_identity)

    def _result_of(self, name: str) -> str:
        if not self._records[name].result:
            raise UserError(f"The stage {name} stored no result. Wait for it with `after` instead.")
        return self._records[name].result


def _raise_if_stopped(records: list[StageRecord]) -> None:
    sentences = [_describe_problem(record) for record in records if record.problem]
    if not sentences:
        return
    blocked = [record.name for record in records if record.state == "blocked"]
    if blocked:
        sentences.append(f"Not run: {', '.join(blocked)}.")
    raise Stopped(" ".join(sentences))


def _describe_problem(record: StageRecord) -> str:
    verb = "did not meet its `require`" if record.state == "rejected" else "failed"
    sentence = f"Stage {record.name} {verb}: {record.problem}"
    return f"{sentence} Its log is at {record.log}." if record.log else sentence
