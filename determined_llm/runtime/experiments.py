"""Reads an experiment's state and results from a master."""

import dataclasses
import functools
from typing import Any

from determined.common import api
from determined.common.api import bindings

from determined_llm.config.searcher import Searcher
from determined_llm.config.tasks import TASKS
from determined_llm.config.trees import parse_yaml
from determined_llm.records.results import TrialResult, winner
from determined_llm.records.run_folder import WORST_SCORE, Metrics
from determined_llm.runtime import upstream
from determined_llm.runtime.master import connect
from determined_llm.utils.errors import UserError


@dataclasses.dataclass(frozen=True)
class Delivery:
    """The checkpoint that holds, or points to, an experiment's result."""

    trial: int
    uuid: str
    metadata: dict[str, Any]
    is_stored: bool

    @property
    def output(self) -> dict[str, Any]:
        """Of a task that does not train: `path`, `where`, and whether it was `copied` here."""
        return dict(self.metadata.get("result") or {})


class RemoteExperiment:
    """As it was when first asked about."""

    def __init__(self, number: int, session: api.Session | None = None) -> None:
        self.number = number
        self.session = session or upstream.client_session(connect())
        try:
            self.details = bindings.get_GetExperiment(self.session, experimentId=number).experiment
        except api.errors.NotFoundException:
            raise UserError(f"The master has no experiment {number}. Check the id.") from None
        self.state = str(self.details.state.name)

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """As it was submitted."""
        config = parse_yaml(self.details.originalConfig, f"experiment {self.number}")
        # The stored config has the defaults of a template, which the submitted text lacks.
        config["searcher"] = {"metric": self.details.searcherMetric} | config.get("searcher", {})
        return dict(config)

    @property
    def is_search(self) -> bool:
        return Searcher.parse(self.config["searcher"]).is_search

    @property
    def makes(self) -> str:
        """As in `TaskSpec`. A user's own script makes a model."""
        task = TASKS.get(str((self.config.get("hyperparameters") or {}).get("task")))
        return task.makes if task else "model"

    @functools.cached_property
    def trials(self) -> list[bindings.trialv1Trial]:
        return list(bindings.get_GetExperimentTrials(self.session, experimentId=self.number).trials)

    @functools.cached_property
    def _checkpoints(self) -> dict[int, list[bindings.v1Checkpoint]]:
        """Each trial's, oldest first."""
        return {
            trial.id: sorted(
                bindings.get_GetTrialCheckpoints(self.session, id=trial.id).checkpoints,
                key=lambda each: each.metadata["steps_completed"],
            )
            for trial in self.trials
        }

    def results(self) -> list[TrialResult]:
        return [self._result(trial) for trial in self.trials]

    def _result(self, trial: bindings.trialv1Trial) -> TrialResult:
        saved = self._checkpoints[trial.id]
        is_finished = bool(saved and saved[-1].metadata.get("finished"))
        score = self._score(trial, is_finished)
        if trial.state in (bindings.trialv1State.ERROR, bindings.trialv1State.CANCELED):
            outcome = "failed"
        elif trial.state != bindings.trialv1State.COMPLETED:
            outcome = "unfinished"
        elif score is not None and abs(score) >= WORST_SCORE:
            outcome = "diverged"
        elif is_finished:
            outcome = "completed"
        else:  # The master calls any clean exit completed. A trial that is stopped saves first.
            can_stop = Searcher.parse(self.config["searcher"]).rung_counts()
            outcome = "stopped" if saved and can_stop else "failed"
        return TrialResult(trial.id, trial.hparams, outcome, trial.totalBatchesProcessed, score)

    def _score(self, trial: bindings.trialv1Trial, is_finished: bool) -> float | None:
        """Return the searcher's metric for the model that the trial delivers."""
        validation = trial.latestValidation.metrics.avgMetrics if trial.latestValidation else {}
        delivered = self.latest(trial.id)
        if is_finished and delivered and delivered.uuid != self._checkpoints[trial.id][-1].uuid:
            by_step = dict(self.metrics(trial.id, "validation"))
            validation = by_step.get(delivered.metadata["steps_completed"], {})
        score = validation.get(self.config["searcher"]["metric"])
        return score if isinstance(score, int | float) else None

    def metrics(self, trial: int, group: str) -> list[tuple[int, Metrics]]:
        key = "validation_metrics" if group == "validation" else "avg_metrics"
        pages = bindings.get_GetMetrics(self.session, trialIds=[trial], group=group)
        rows = [(row.totalBatches, row.metrics[key]) for page in pages for row in page.metrics]
        return sorted(rows, key=lambda row: row[0])

    def latest(self, trial: int) -> Delivery | None:
        """Its last checkpoint, or its best if the job keeps that."""
        if not (saved := self._checkpoints[trial]):
            return None
        best = (each for each in saved if each.uuid == saved[-1].metadata.get("best"))
        kept = next(best, saved[-1])
        is_stored = kept.state == bindings.checkpointv1State.COMPLETED
        return Delivery(trial, kept.uuid, kept.metadata, is_stored)

    def delivery(self) -> Delivery:
        if self.is_search:
            trial = winner(self.results(), Searcher.parse(self.config["searcher"])).number
        elif self.state == "COMPLETED":
            trial = self.trials[0].id
            saved = self._checkpoints[trial]
            if saved and saved[-1].metadata.get("finished") is False:
                raise UserError(
                    f"Experiment {self.number} exited before it had trained to its end. See its "
                    "log, or name a checkpoint's UUID."
                )
        else:
            raise UserError(
                f"Experiment {self.number} has not completed: it is {self.state.lower()}. Wait for "
                "it, or name a checkpoint's UUID."
            )
        if found := self.latest(trial):
            return found
        raise UserError(
            f"Experiment {self.number} stored no checkpoint. Use the folder that ends its log."
        )


def model_of(number: int) -> str:
    """A checkpoint's UUID, or the place of an export that has no copy in one."""
    experiment = RemoteExperiment(number)
    if experiment.makes != "model":
        raise UserError(
            f"Experiment {number} made no model. Name one that trains or exports, or "
            "`registry:MODEL`."
        )
    found = experiment.delivery()
    if found.output and not (found.output["copied"] and found.is_stored):
        return str(found.output["path"])
    if not found.is_stored:
        raise UserError(f"The checkpoint of trial {found.trial} was deleted. Name another's UUID.")
    return found.uuid
