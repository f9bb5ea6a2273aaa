"""Reads an experiment's results from a master."""

import typing
from typing import Any

from determined.common import api
from determined.common.api import bindings

from determined_llm.config.job import TRAINING_TASKS, Task
from determined_llm.config.searcher import Searcher
from determined_llm.config.trees import parse_yaml
from determined_llm.records.results import TrialResult, winner
from determined_llm.records.run_folder import WORST_SCORE
from determined_llm.runtime import upstream
from determined_llm.runtime.master import connect
from determined_llm.utils.errors import UserError


def read_experiment(number: int) -> tuple[dict[str, Any], list[TrialResult], dict[int, str]]:
    """Its config as submitted, its trials, and each trial's last stored checkpoint."""
    session = upstream.client_session(connect())
    try:
        experiment = bindings.get_GetExperiment(session, experimentId=number).experiment
    except api.errors.NotFoundException:
        raise UserError(f"The master has no experiment {number}. Check the id.") from None
    config = parse_yaml(experiment.originalConfig, f"experiment {number}")
    # The stored config has the defaults of a template, which the submitted text lacks.
    config["searcher"] = {"metric": experiment.searcherMetric} | config.get("searcher", {})
    results, checkpoints = [], {}
    for trial in bindings.get_GetExperimentTrials(session, experimentId=number).trials:
        saved = bindings.get_GetTrialCheckpoints(session, id=trial.id).checkpoints
        last = max(saved, key=lambda each: each.metadata["steps_completed"], default=None)
        if last and last.state == bindings.checkpointv1State.COMPLETED:
            checkpoints[trial.id] = last.uuid
        finished = bool(last and last.metadata.get("finished"))
        results.append(_result(trial, config["searcher"]["metric"], finished))
    return config, results, checkpoints


def _result(trial: bindings.trialv1Trial, metric: str, finished: bool) -> TrialResult:
    validation = trial.latestValidation
    score = validation.metrics.avgMetrics.get(metric) if validation else None
    score = score if isinstance(score, int | float) else None
    if trial.state in (bindings.trialv1State.ERROR, bindings.trialv1State.CANCELED):
        outcome = "failed"
    elif trial.state != bindings.trialv1State.COMPLETED:
        outcome = "unfinished"
    elif score is not None and abs(score) >= WORST_SCORE:
        outcome = "diverged"
    else:
        outcome = "completed" if finished else "stopped"
    return TrialResult(trial.id, trial.hparams, outcome, trial.totalBatchesProcessed, score)


def best_checkpoint(number: int) -> str:
    config, results, checkpoints = read_experiment(number)
    task = results[0].hparams.get("task") if results else None
    if task in typing.get_args(Task) and task not in TRAINING_TASKS:
        raise UserError(
            f"Experiment {number} ran the task {task}, which makes no checkpoint. Name a training "
            "experiment, `registry:MODEL`, or the folder that ends its log."
        )
    best = winner(results, Searcher.parse(config["searcher"])).number
    if best not in checkpoints:
        raise UserError(f"The last checkpoint of trial {best} was deleted. Name another's UUID.")
    return checkpoints[best]
