"""Reads an experiment's state and results from a master, and pauses or continues experiments.

The "master" is Determined's central server. An experiment has one trial (one run of a job), or
several if it is a hyperparameter search. The "searcher" is the section of the experiment config
that names the search method and the metric to optimize.
"""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterator
from typing import Any

from determined.common import api
from determined.common.api import bindings

from determined_llm.config.search import Searcher
from determined_llm.config.tasks import TASKS
from determined_llm.records.results import TrialResult, winner
from determined_llm.records.run_folder import WORST_SCORE, Metrics
from determined_llm.runtime import upstream
from determined_llm.runtime.master import connect
from determined_llm.utils import outages
from determined_llm.utils.errors import UserError
from determined_llm.utils.trees import parse_yaml

ACTIVE = ("ACTIVE", "QUEUED", "PULLING", "STARTING", "RUNNING")
"""An experiment in one of these states runs, or waits for its turn."""
BROKEN_OFF = ("ERROR", "CANCELED")
"""An experiment in one of these states has ended without completing."""


@dataclasses.dataclass(frozen=True)
class Delivery:
    """The checkpoint that holds, or points to, an experiment's result."""

    trial: int
    """The id of the trial that saved the checkpoint."""
    uuid: str
    metadata: dict[str, Any]
    """The checkpoint's metadata on the master."""
    is_stored: bool
    """Whether its files are still in checkpoint storage."""

    @property
    def output(self) -> dict[str, Any]:
        """The location of the result of a task that does not train, or {} for a trained model.

        `path` is the location inside a container, and `where` is the location as the user sees it.
        `copied` says whether this checkpoint holds a copy of the result's files.
        """
        return dict(self.metadata.get("result") or {})


class RemoteExperiment:
    """A read-only view of the experiment whose id is `number`.

    Requests go through `session`. Without one, the object logs in to the master that the `det`
    command is set up for. It raises `UserError` if the master has no such experiment.

    The state, trials and checkpoints are each fetched once. Make a new object to see changes.
    """

    def __init__(self, number: int, session: api.Session | None = None) -> None:
        self.number = number
        self.session = session or upstream.client_session(connect())
        try:
            reply = bindings.get_GetExperiment(self.session, experimentId=number)
        except api.errors.NotFoundException:
            raise UserError(f"The master has no experiment {number}. Check the id.") from None
        self.details = reply.experiment
        self._searcher = (reply.config or {}).get("searcher") or {}
        self.state = str(self.details.state.name)

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The experiment config as it was submitted, with the searcher that the master applies."""
        config = parse_yaml(self.details.originalConfig, f"experiment {self.number}")
        # Take the master's searcher, since a config template may have given any of its keys. The
        # master applies a template, but does not write it into the submitted text.
        applied = {key: value for key, value in self._searcher.items() if value is not None}
        config["searcher"] = (config.get("searcher") or {}) | applied
        return dict(config)

    @property
    def is_search(self) -> bool:
        """Whether the experiment searches hyperparameters, and is not one single trial."""
        return Searcher.parse(self.config["searcher"]).is_search

    @property
    def makes(self) -> str:
        """The kind of result that the task makes: `model`, `data`, `file`, `scores` or `stages`.

        An experiment that names none of our tasks, because its entrypoint is the user's own
        training script, is assumed to make a `model`.
        """
        task = TASKS.get(str((self.config.get("hyperparameters") or {}).get("task")))
        return task.makes if task else "model"

    @functools.cached_property
    def trials(self) -> list[bindings.trialv1Trial]:
        """The experiment's trials, as the master describes them."""
        return list(bindings.get_GetExperimentTrials(self.session, experimentId=self.number).trials)

    @functools.cached_property
    def _checkpoints(self) -> dict[int, list[bindings.v1Checkpoint]]:
        """The checkpoints by the id of their trial, oldest first."""
        by_trial = {}
        for trial in self.trials:
            saved = bindings.get_GetTrialCheckpoints(self.session, id=trial.id).checkpoints
            by_trial[trial.id] = sorted(saved, key=lambda each: each.metadata["steps_completed"])
        return by_trial

    def results(self) -> list[TrialResult]:
        """Return each trial's hyperparameters, outcome, steps and score."""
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
        else:
            # The trial exited cleanly before the end of training, which the master calls completed
            # too. Count it as stopped if the searcher does ASHA early stopping and there is a
            # checkpoint, since a stopped trial saves before it exits. Otherwise count it as failed.
            uses_early_stopping = bool(Searcher.parse(self.config["searcher"]).rung_counts())
            outcome = "stopped" if saved and uses_early_stopping else "failed"
        return TrialResult(trial.id, trial.hparams, outcome, trial.totalBatchesProcessed, score)

    def _score(self, trial: bindings.trialv1Trial, is_finished: bool) -> float | None:
        """Return the searcher's metric for the trial's resulting model, or None if it has none.

        This is the last validation's value, unless a finished trial keeps an earlier, better
        checkpoint. Then it is the value at that checkpoint's step.
        """
        validation = trial.latestValidation.metrics.avgMetrics if trial.latestValidation else {}
        delivered = self.result_checkpoint(trial.id)
        if is_finished and delivered and delivered.uuid != self._checkpoints[trial.id][-1].uuid:
            by_step = dict(self.metrics(trial.id, "validation"))
            validation = by_step.get(delivered.metadata["steps_completed"], {})
        score = validation.get(self.config["searcher"]["metric"])
        return score if isinstance(score, int | float) else None

    def metrics(self, trial: int, group: str) -> list[tuple[int, Metrics]]:
        """Return a trial's (step, metrics) pairs in a group such as `training`, sorted by step."""
        key = "validation_metrics" if group == "validation" else "avg_metrics"
        rows = []
        for page in bindings.get_GetMetrics(self.session, trialIds=[trial], group=group):
            rows += [(row.totalBatches, row.metrics[key]) for row in page.metrics]
        return sorted(rows, key=lambda row: row[0])

    def result_checkpoint(self, trial: int) -> Delivery | None:
        """Return the checkpoint that is the trial's result so far, or None if it has saved none.

        This is not always the newest checkpoint. If the job keeps its best model, the newest
        checkpoint's metadata may name an earlier one as `best`, and then that one is returned.
        """
        saved = self._checkpoints[trial]
        if not saved:
            return None
        best = (each for each in saved if each.uuid == saved[-1].metadata.get("best"))
        kept = next(best, saved[-1])
        is_stored = kept.state == bindings.checkpointv1State.COMPLETED
        return Delivery(trial, kept.uuid, kept.metadata, is_stored)

    def delivery(self) -> Delivery:
        """Return the checkpoint with the experiment's result. For a search, use the best trial.

        Raise `UserError` if there is no such checkpoint, or if a single trial has not trained to
        its end.
        """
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
        if found := self.result_checkpoint(trial):
            return found
        raise UserError(
            f"Experiment {self.number} stored no checkpoint. Use the folder that is named at the "
            "end of its log."
        )


def model_of(number: int) -> str:
    """Return the UUID of the checkpoint with the model that the experiment `number` made.

    If the model is an export and no stored checkpoint holds a copy of it, return the export's path
    or URL instead. Raise `UserError` if the experiment has made no model, or if the model's
    checkpoint was deleted.
    """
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


def pool_defaults(experiment: RemoteExperiment) -> dict[str, Any] | None:
    """Return the config sections that a task without slots gets in the experiment's resource pool.

    Return None if the master does not say. Nothing is started.
    """
    # Ask for the preview of a notebook's config, since only admins may read the master's own.
    resources = {"slots": 0, "resource_pool": experiment.details.resourcePool or ""}
    request = bindings.v1LaunchNotebookRequest(
        preview=True, config={"resources": resources}, workspaceId=experiment.details.workspaceId
    )
    with _unless_refused():
        return dict(bindings.post_LaunchNotebook(experiment.session, body=request).config)
    return None


def add_label(experiment: RemoteExperiment, label: str) -> None:
    """Give the experiment a label, by which `labelled` finds it."""
    bindings.put_PutExperimentLabel(experiment.session, experimentId=experiment.number, label=label)


def labelled(like: RemoteExperiment, label: str) -> list[bindings.v1Experiment]:
    """Return the experiments with this label, oldest first, but no deleted ones.

    Only experiments with the same owner as the experiment `like` are returned.
    """
    listed = bindings.get_GetExperiments(
        like.session, labels=[label], users=[like.details.username], limit=-1
    )
    kept = (each for each in listed.experiments if not each.state.name.startswith("DELET"))
    return sorted(kept, key=lambda each: each.id)


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    """Ignore the master's refusal of a request, but raise if the master is busy or unreachable.

    A refusal is expected if the experiment's state has changed since it was read. The caller sees
    the new state when it next polls.
    """
    try:
        yield
    except api.errors.BadRequestException as error:
        if outages.find_outage(error):
            raise


def activate(session: api.Session, number: int) -> None:
    """Resume a paused experiment. A refusal by the master is ignored."""
    with _unless_refused():
        bindings.post_ActivateExperiment(session, id=number)


def pause(session: api.Session, number: int) -> None:
    """Ask an experiment to save its state and pause. A refusal by the master is ignored."""
    with _unless_refused():
        bindings.post_PauseExperiment(session, id=number)


def cancel(session: api.Session, number: int) -> None:
    """End an experiment early. A refusal by the master is ignored."""
    with _unless_refused():
        bindings.post_CancelExperiment(session, id=number)


def continue_(experiment: RemoteExperiment, changes: dict[str, Any]) -> bool:
    """Continue an ended experiment with `changes` to its config. Return False if that is refused.

    The master refuses to continue an ASHA (early stopping) search. It can continue another kind of
    search, but only if `changes` is empty.
    """
    request = bindings.v1ContinueExperimentRequest(
        id=experiment.number, overrideConfig=json.dumps(changes, ensure_ascii=False)
    )
    with _unless_refused():
        bindings.post_ContinueExperiment(experiment.session, body=request)
        return True
    return False
