"""The outcome of a search, wherever it ran: its trials ranked, and the winner as a single trial."""

import copy
import dataclasses
import functools
import math
import operator
from pathlib import Path
from typing import Any

from determined_llm.config.search_space import SearchSpace, as_constants
from determined_llm.config.searcher import Searcher
from determined_llm.config.secrets import SECRET_KEYS, secret_variable
from determined_llm.config.trees import to_yaml
from determined_llm.records.run_folder import RunFolder
from determined_llm.storage import files
from determined_llm.utils.console import log, print_table
from determined_llm.utils.errors import UserError

BEST_FILE = "best.yaml"
_OUTCOMES = ("completed", "stopped", "unfinished", "diverged", "failed")


@dataclasses.dataclass
class TrialResult:
    number: int
    hparams: dict[str, Any]
    outcome: str
    steps: int = 0
    score: float | None = None
    """The searcher's metric for the model that the trial delivers, if that is a number."""

    @classmethod
    def read(cls, number: int, folder: RunFolder, metric: str | None) -> "TrialResult":
        rows, state = folder.read_metrics(), folder.state()
        delivered = folder.delivered_step()
        validations = [r for r in rows if r["group"] == "validation" and r["step"] <= delivered]
        scores = [row["metrics"].get(metric) for row in validations]
        return cls(
            number,
            state.get("hparams", {}),
            state.get("outcome", "unfinished"),
            max((row["step"] for row in rows), default=0),
            scores[-1] if scores and isinstance(scores[-1], int | float) else None,
        )


def value_at(hparams: dict[str, Any], path: tuple[str, ...]) -> Any:
    return functools.reduce(operator.getitem, path, hparams)


def ranked(results: list[TrialResult], searcher: Searcher) -> list[TrialResult]:
    """Scores taken at different steps do not compare, so completed trials come first."""

    def place(result: TrialResult) -> tuple[int, int, float]:
        steps = result.steps if result.outcome == "stopped" else 0
        loss = math.inf if result.score is None else searcher.loss(result.score)
        return _OUTCOMES.index(result.outcome), -steps, loss

    return sorted(results, key=place)


def _is_running(results: list[TrialResult]) -> bool:
    return not results or any(result.outcome == "unfinished" for result in results)


def winner(results: list[TrialResult], searcher: Searcher) -> TrialResult:
    best = next(iter(ranked(results, searcher)), None)
    if all(result.outcome != "completed" for result in results) and _is_running(results):
        raise UserError("No trial has completed yet. Wait for one, or resume the search.")
    if best is None or best.outcome != "completed" or best.score is None:
        raise UserError(
            f"No trial has completed with a value of {searcher.metric}. See their logs."
        )
    if _is_running(results):
        log.warning("The search has not ended, so trial %d is only the best so far.", best.number)
    return best


def ranking_table(config: dict[str, Any], results: list[TrialResult]) -> list[list[str]]:
    searcher = Searcher.parse(config["searcher"])
    paths = list(SearchSpace.parse(config.get("hyperparameters") or {}).ranges)
    table = [["trial", "outcome", "steps", str(searcher.metric), *map(".".join, paths)]]
    for result in ranked(results, searcher):
        score = "" if result.score is None or result.outcome == "diverged" else result.score
        values = (value_at(result.hparams, path) for path in paths)
        cells = [result.number, result.outcome, result.steps, score, *values]
        table.append([f"{c:.5g}" if isinstance(c, float) else str(c) for c in cells])
    return table


def conclude(config: dict[str, Any], results: list[TrialResult], best_file: Path) -> TrialResult:
    """Print the ranking, and write the winner's experiment file."""
    searcher = Searcher.parse(config["searcher"])
    print_table(ranking_table(config, results))
    best = winner(results, searcher)
    kept = ("metric", "smaller_is_better", "source_trial_id", "source_checkpoint_uuid")
    single = copy.deepcopy(config) | {
        "name": f"{config.get('name', 'search')}-best",
        "searcher": {"name": "single"} | {k: v for k, v in config["searcher"].items() if k in kept},
    }
    if "task" in best.hparams:  # It seeded the search, and a single job refuses it.
        single.pop("reproducibility", None)
    _remove_secrets(single, "hyperparameters")
    files.write_text(best_file, to_yaml(single | {"hyperparameters": as_constants(best.hparams)}))
    log.info("Trial %d is the best. %s runs it alone.", best.number, best_file)
    return best


def _remove_secrets(node: dict[str, Any], skip: str | None = None) -> None:
    for key, value in list(node.items()):
        secrets = []
        if key in SECRET_KEYS:
            secrets = [key]
            del node[key]
        elif isinstance(value, dict) and key != skip:
            _remove_secrets(value)
        elif isinstance(value, list):
            secrets = list(filter(None, map(secret_variable, value)))
            node[key] = [item for item in value if not secret_variable(item)]
            for item in node[key]:
                if isinstance(item, dict):
                    _remove_secrets(item)
        for name in secrets:
            log.warning("%s is left out of %s, as it may be a secret.", name, BEST_FILE)
