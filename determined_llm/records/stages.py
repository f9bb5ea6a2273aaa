"""What is known of each stage of a pipeline, and the stages as tables and as a graph.

A pipeline is a list of experiments, called stages, that use each other's results.
"""

import dataclasses
import functools
from typing import Any, Literal

from determined_llm.records.results import show_value
from determined_llm.records.run_folder import AGAINST_PREFIX
from determined_llm.records.scores import POSITION_METRICS, Table, score_cells

State = Literal["waiting", "running", "paused", "finished", "failed", "rejected", "blocked"]
"""A stage is `rejected` if its metrics miss the bounds in its `require` setting. It is `blocked` if
a stage that it depends on has failed, was rejected or is blocked."""

# The graph's measures, in pixels.
_BOX_WIDTH = 150
_BOX_HEIGHT = 48
_COLUMN_WIDTH = 196
_ROW_HEIGHT = 68


@dataclasses.dataclass
class StageRecord:
    """The status of one stage of a pipeline. The pipeline stores these records for its report."""

    name: str
    needs: list[str]
    """The names of the stages that must finish before this one starts."""
    state: State = "waiting"
    run: str = ""
    """The id of the stage's run, which is new whenever the stage runs anew."""
    result: str = ""
    """The path or checkpoint UUID that `${NAME}` stands for in later stages."""
    where: str = ""
    """The result's place as it is shown to the user, such as `experiment:12`."""
    log: str = ""
    """Where the user finds the stage's log."""
    problem: str = ""
    """Why the stage failed or was rejected."""
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The metrics of the validation that belongs to the stage's result."""
    winning_values: dict[str, Any] = dataclasses.field(default_factory=dict)
    """If the stage is a search, the best trial's value of each searched setting."""
    slot_hours: float = 0.0
    """The hours that the stage has run, multiplied by its slots (usually GPUs)."""

    @property
    def stops_others(self) -> bool:
        """Whether the stages that depend on this one cannot run."""
        return self.state in ("failed", "rejected", "blocked")

    @property
    def has_ended(self) -> bool:
        """Whether the stage will do no more until the pipeline is launched again."""
        return self.state == "finished" or self.stops_others


def stage_tables(stages: list[StageRecord]) -> dict[str, Table]:
    """Return, by title, the tables of the stages' states, winning values and scores."""
    states = [["stage", "state", "slot-hours", "result"]]
    winners = [["stage", "setting", "value"]]
    scores = [["stage", "metric", "value", "against"]]
    for stage in stages:
        states.append([stage.name, stage.state, f"{stage.slot_hours:.3f}", stage.where])
        for setting, value in stage.winning_values.items():
            winners.append([stage.name, setting, show_value(value)])
        scores += _score_rows(stage)
    if not any(row[-1] for row in scores[1:]):
        scores = [row[:-1] for row in scores]
    return {"Stages": states, "Winning values": winners, "Scores": scores}


def _score_rows(stage: StageRecord) -> Table:
    """Return a row for each of a stage's scores, with that of the model it was scored against."""
    cells = score_cells(stage.metrics)
    hidden = {AGAINST_PREFIX + metric for metric in cells}
    if "epoch" in stage.metrics:  # It has trained.
        hidden.update(POSITION_METRICS)
    return [
        [stage.name, metric, text, cells.get(AGAINST_PREFIX + metric, "")]
        for metric, text in cells.items()
        if metric not in hidden
    ]


def problem_table(stages: list[StageRecord]) -> Table:
    """Return a table of the stages that failed or were rejected, with the reason and the log."""
    rows = [[stage.name, stage.problem, stage.log] for stage in stages if stage.problem]
    return [["stage", "problem", "log"], *rows]


def stage_graph(stages: list[StageRecord]) -> dict[str, Any]:
    """Lay the stages out as the boxes and arrows that `report.html` draws.

    Each stage stands one column to the right of the last stage that it needs.
    """
    needs = {stage.name: stage.needs for stage in stages}

    @functools.cache
    def column_of(name: str) -> int:
        return max((column_of(needed) + 1 for needed in needs[name]), default=0)

    corners: dict[str, tuple[int, int]] = {}
    for name in needs:
        column = column_of(name)
        row = sum(column_of(placed) == column for placed in corners)
        corners[name] = (column * _COLUMN_WIDTH, row * _ROW_HEIGHT)

    arrows = []
    for stage in stages:
        for needed in stage.needs:
            arrows.append((*corners[needed], *corners[stage.name]))
    return {
        "boxes": [(stage, *corners[stage.name]) for stage in stages],
        "arrows": arrows,
        "box": (_BOX_WIDTH, _BOX_HEIGHT),
        "width": max(x for x, _ in corners.values()) + _BOX_WIDTH,
        "height": max(y for _, y in corners.values()) + _BOX_HEIGHT,
    }
