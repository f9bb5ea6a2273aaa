"""Starts each stage once those that it needs have passed. A `Runner` says where it runs."""

import abc
import dataclasses
from typing import Any

from determined_llm.config.experiment import Experiment
from determined_llm.config.stages import Stage
from determined_llm.pipeline.stages import identity, stage_experiment
from determined_llm.records.run_folder import Metrics
from determined_llm.records.stages import StageRecord, stage_table
from determined_llm.utils.console import log, print_table
from determined_llm.utils.errors import Outage, Stopped, UserError


class Runner(abc.ABC):
    """It keeps no list of its own. A stage's run is found by its identity, also after a kill."""

    def has_room(self) -> bool:
        return True

    @abc.abstractmethod
    def start(self, record: StageRecord, experiment: Experiment, known_by: dict[str, Any]) -> None:
        """Find the run with this identity and see that it goes on, or begin one."""

    @abc.abstractmethod
    def update(self, record: StageRecord) -> None:
        """Fill in how its run stands."""

    @abc.abstractmethod
    def wait(self, records: list[StageRecord]) -> bool:
        """Let the running stages work for a moment. False once they are paused with us."""

    @abc.abstractmethod
    def publish(self, stages: list[dict[str, Any]]) -> None:
        """Store the records, for the report."""


class Driver:
    def __init__(self, stages: list[Stage], config: dict[str, Any], runner: Runner) -> None:
        self._stages, self._config, self._runner = stages, config, runner
        self._records = {stage.name: StageRecord(stage.name, stage.needs) for stage in stages}

    def run(self) -> Metrics | None:
        """The stages' metrics, or None after a pause. Raises `Stopped` unless all have passed."""
        records, goes_on = list(self._records.values()), True
        while goes_on and not all(record.has_ended for record in records):
            before = [record.state for record in records]
            for stage in self._stages:
                self._advance(stage, self._records[stage.name])
            if before == [record.state for record in records]:
                goes_on = self._runner.wait(records)
            if before != [record.state for record in records]:
                self._runner.publish(list(map(dataclasses.asdict, records)))
        print_table(stage_table(records))
        if not goes_on:
            return None
        if problems := [_describe(record) for record in records if record.problem]:
            blocked = ", ".join(record.name for record in records if record.state == "blocked")
            raise Stopped(" ".join(problems) + (f" Not run: {blocked}." if blocked else ""))
        of_stages = {f"{r.name}/{name}": v for r in records for name, v in r.metrics.items()}
        return {"stages": len(records)} | of_stages

    def _advance(self, stage: Stage, record: StageRecord) -> None:
        needed = [self._records[name] for name in stage.needs]
        if any(each.stops_others for each in needed):
            record.state = "blocked"
        if record.has_ended or any(each.state != "finished" for each in needed):
            return
        is_new = record.state == "waiting"
        if is_new and not self._runner.has_room():
            return
        try:
            if is_new:
                self._start(stage, record, needed)
            self._runner.update(record)
        except Outage:
            raise
        except UserError as error:
            record.state, record.problem = "failed", " ".join(str(error).split())
        if record.state == "finished" and (objections := stage.objections(record.metrics)):
            record.state, record.problem = "rejected", f"{' and '.join(objections)}."
        if record.problem:
            log.warning("%s", _describe(record))
        elif record.state == "finished":
            log.info("Stage %s has finished%s.", stage.name, " already" * is_new)
        elif is_new:
            log.info("Stage %s is running. Its log is at %s", stage.name, record.log)

    def _start(self, stage: Stage, record: StageRecord, needed: list[StageRecord]) -> None:
        runs = {each.name: each.run for each in needed}
        known_by = identity(stage_experiment(stage, self._config), runs)
        experiment = stage_experiment(stage, self._config, self._result_of)
        self._runner.start(record, experiment, known_by)

    def _result_of(self, name: str) -> str:
        if not self._records[name].result:
            raise UserError(f"The stage {name} stored no result. Wait for it with `after` instead.")
        return self._records[name].result


def _describe(record: StageRecord) -> str:
    what = "did not meet its `require`" if record.state == "rejected" else "failed"
    where = f" Its log is at {record.log}." if record.log else ""
    return f"Stage {record.name} {what}: {record.problem}{where}"
