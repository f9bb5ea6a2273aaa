"""The outcome of a search, wherever it ran: its trials ranked, and the winner as a single trial."""

import copy
import dataclasses
import functools
import operator
import re
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from determined_llm import files
from determined_llm.config.search_space import SearchSpace, as_constants
from determined_llm.config.searcher import Searcher
from determined_llm.config.trees import to_yaml
from determined_llm.console import log
from determined_llm.errors import UserError

BEST_FILE = "best.yaml"
_OUTCOMES = ("completed", "stopped", "unfinished", "diverged", "failed")
_SECRET_KEYS = (
    "access_key",
    "secret_key",
    "connection_string",
    "credential",
    "registry_auth",
    "secrets",
)
_SECRET_NAME = re.compile(
    r"token(?!iz)(?!_path)|key|secret|pass|credential|connection_string", re.I
)


@dataclasses.dataclass
class TrialResult:
    number: int
    hparams: dict[str, Any]
    outcome: str
    steps: int = 0
    score: float | None = None
    """The searcher's metric at the last validation."""


def ranked(results: list[TrialResult], searcher: Searcher) -> list[TrialResult]:
    """Scores taken at different steps do not compare, so completed trials come first."""

    def place(result: TrialResult) -> tuple[int, int, float]:
        steps = result.steps if result.outcome == "stopped" else 0
        return _OUTCOMES.index(result.outcome), -steps, searcher.loss(result.score or 0)

    return sorted(results, key=place)


def winner(results: list[TrialResult], searcher: Searcher) -> TrialResult:
    best = next(iter(ranked(results, searcher)), None)
    if best is None or best.outcome != "completed" or best.score is None:
        raise UserError(
            f"No trial has completed with a value of {searcher.metric}. See their logs."
        )
    return best


def conclude(config: dict[str, Any], results: list[TrialResult], best_file: Path) -> TrialResult:
    """Print the ranking, and write the winner's experiment file."""
    searcher = Searcher.parse(config["searcher"])
    paths = list(SearchSpace.parse(config.get("hyperparameters") or {}).ranges)
    table = Table(
        "trial", "outcome", "steps", str(searcher.metric), *map(".".join, paths), box=None
    )
    for result in ranked(results, searcher):
        score = result.score if result.outcome != "diverged" else None
        values = [functools.reduce(operator.getitem, path, result.hparams) for path in paths]
        cells = [
            result.number,
            result.outcome,
            result.steps,
            "" if score is None else score,
            *values,
        ]
        table.add_row(*(f"{c:.5g}" if isinstance(c, float) else str(c) for c in cells))
    Console(width=400, markup=False, emoji=False).print(table)

    best = winner(results, searcher)
    kept = ("metric", "smaller_is_better", "source_trial_id", "source_checkpoint_uuid")
    single = copy.deepcopy(config) | {
        "name": f"{config.get('name', 'search')}-best",
        "searcher": {"name": "single"} | {k: v for k, v in config["searcher"].items() if k in kept},
    }
    _remove_secrets(single, "hyperparameters")
    files.write_text(best_file, to_yaml(single | {"hyperparameters": as_constants(best.hparams)}))
    log.info("Trial %d is the best. %s runs it alone.", best.number, best_file)
    return best


def _remove_secrets(node: dict[str, Any], skip: str | None = None) -> None:
    for key, value in list(node.items()):
        secrets = []
        if key in _SECRET_KEYS:
            secrets = [key]
            del node[key]
        elif isinstance(value, dict) and key != skip:
            _remove_secrets(value)
        elif isinstance(value, list):
            secrets = list(filter(None, map(_secret_variable, value)))
            node[key] = [item for item in value if not _secret_variable(item)]
            for item in node[key]:
                if isinstance(item, dict):
                    _remove_secrets(item)
        for name in secrets:
            log.warning("%s is left out of %s, as it may be a secret.", name, BEST_FILE)


def _secret_variable(item: Any) -> str | None:
    """The name in `NAME=value`, or in a pod's `{name, value}`, if it looks like a secret."""
    if isinstance(item, dict):
        item = f"{item.get('name')}={item['value']}" if "value" in item else ""
    name, equals, value = str(item).partition("=")
    has_login = re.search(r"://[^/]*@", value)
    return name if equals and (_SECRET_NAME.search(name) or has_login) else None
