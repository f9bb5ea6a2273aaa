"""Ranks the trials of a hyperparameter search, and writes an experiment file for the best.

A trial is one run with one set of hyperparameters, on this machine or on a cluster. The "searcher"
is the section of the experiment config that names the metric to optimize.
"""

import copy
import dataclasses
import functools
import math
import operator
from pathlib import Path
from typing import Any

from determined_llm.config.search import Searcher, SearchSpace, as_constants
from determined_llm.records.run_folder import RunFolder
from determined_llm.storage import files
from determined_llm.utils.console import log, print_table
from determined_llm.utils.errors import UserError
from determined_llm.utils.secrets import SECRET_KEYS, secret_variable
from determined_llm.utils.trees import to_yaml

BEST_FILE = "best.yaml"
_OUTCOMES = ("completed", "stopped", "unfinished", "diverged", "failed")
"""The outcomes of a trial, from best to worst. `stopped` means that ASHA ended it early."""
_KEPT_SEARCHER_KEYS = ("metric", "smaller_is_better", "source_trial_id", "source_checkpoint_uuid")


@dataclasses.dataclass
class TrialResult:
    """The status and score of one trial of a search, whether it runs locally or on a cluster."""

    number: int
    hparams: dict[str, Any]
    outcome: str
    """One of completed, stopped, unfinished, diverged and failed."""
    steps: int = 0
    score: float | None = None
    """The searcher's metric for the trial's resulting model, or None if there is no number."""

    @classmethod
    def read(cls, number: int, folder: RunFolder, metric: str | None) -> "TrialResult":
        """Read a local trial's result from its run folder. `metric` names the score."""
        rows = folder.read_metrics()
        delivered_step = folder.delivered_step()
        score = None
        for row in rows:
            if row["group"] == "validation" and row["step"] <= delivered_step:
                score = row["metrics"].get(metric)
        state = folder.state()
        return cls(
            number,
            hparams=state.get("hparams", {}),
            outcome=state.get("outcome", "unfinished"),
            steps=max((row["step"] for row in rows), default=0),
            score=score if isinstance(score, int | float) else None,
        )


def searched_settings(config: dict[str, Any]) -> dict[str, tuple[str, ...]]:
    """Map each searched setting's dotted name to its key path, as in `{"a.b": ("a", "b")}`."""
    space = SearchSpace.parse(config.get("hyperparameters") or {})
    return {".".join(keys): keys for keys in space.ranges}


def searched_values(config: dict[str, Any], hparams: dict[str, Any]) -> dict[str, Any]:
    """Return one trial's value of each setting that the experiment searches, by dotted name."""
    return {
        name: functools.reduce(operator.getitem, keys, hparams)
        for name, keys in searched_settings(config).items()
    }


def show_value(value: object) -> str:
    """Return a score or a setting's value as text, with five significant digits for a float."""
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def ranked(results: list[TrialResult], searcher: Searcher) -> list[TrialResult]:
    """Return the trials from the best to the worst.

    Trials are sorted by outcome (completed, stopped, unfinished, diverged, failed), and then by
    score. Stopped trials are sorted by their steps, most first, before their score, because scores
    from different steps are not comparable.
    """

    def sort_key(result: TrialResult) -> tuple[int, int, float]:
        steps = result.steps if result.outcome == "stopped" else 0
        loss = math.inf if result.score is None else searcher.loss(result.score)
        return _OUTCOMES.index(result.outcome), -steps, loss

    return sorted(results, key=sort_key)


def winner(results: list[TrialResult], searcher: Searcher) -> TrialResult:
    """Return the completed trial with the best score, or raise `UserError` if there is none."""
    is_running = not results or any(result.outcome == "unfinished" for result in results)
    completed = [result for result in ranked(results, searcher) if result.outcome == "completed"]
    if not completed and is_running:
        raise UserError("No trial has completed yet. Wait for one, or resume the search.")
    if not completed or completed[0].score is None:
        raise UserError(
            f"No trial has completed with a value of {searcher.metric}. See their logs."
        )
    best = completed[0]
    if is_running:
        log.warning("The search has not ended, so trial %d is only the best so far.", best.number)
    return best


def ranking_table(config: dict[str, Any], results: list[TrialResult]) -> list[list[str]]:
    """Return a header and a row for each trial, the best first, with its searched values."""
    searcher = Searcher.parse(config["searcher"])
    table = [["trial", "outcome", "steps", str(searcher.metric), *searched_settings(config)]]
    for result in ranked(results, searcher):
        has_score = result.score is not None and result.outcome != "diverged"
        score = result.score if has_score else ""
        values = searched_values(config, result.hparams).values()
        cells = [result.number, result.outcome, result.steps, score, *values]
        table.append([show_value(cell) for cell in cells])
    return table


def conclude(config: dict[str, Any], results: list[TrialResult], best_file: Path) -> TrialResult:
    """Print the ranking, write `best_file`, and return the best trial's result.

    `best_file` is an experiment file that runs the best hyperparameters as a single trial, with
    secrets removed outside `hyperparameters`. Raise `UserError` if no trial has completed with a
    score.
    """
    print_table(ranking_table(config, results))
    best = winner(results, Searcher.parse(config["searcher"]))

    single = copy.deepcopy(config)
    single["name"] = f"{config.get('name', 'search')}-best"
    single["searcher"] = {"name": "single"}
    for key, value in config["searcher"].items():
        if key in _KEPT_SEARCHER_KEYS:
            single["searcher"][key] = value
    # Drop `reproducibility`. It seeded the search, and a single job's validation rejects it.
    if "task" in best.hparams:
        single.pop("reproducibility", None)
    _remove_secrets(single, except_under="hyperparameters")
    single["hyperparameters"] = as_constants(best.hparams)

    files.write_text(best_file, to_yaml(single))
    log.info("Trial %d is the best. %s runs it alone.", best.number, best_file)
    return best


def _remove_secrets(section: dict[str, Any], except_under: str | None = None) -> None:
    """Remove secret keys and `NAME=secret` variables in place, with a warning for each."""
    for key, value in list(section.items()):
        removed = []
        if key in SECRET_KEYS:
            removed.append(key)
            del section[key]
        elif isinstance(value, dict) and key != except_under:
            _remove_secrets(value)
        elif isinstance(value, list):
            section[key] = []
            for item in value:
                if variable := secret_variable(item):
                    removed.append(variable)
                    continue
                if isinstance(item, dict):
                    _remove_secrets(item)
                section[key].append(item)
        for name in removed:
            log.warning("%s is left out of %s, as it may be a secret.", name, BEST_FILE)
