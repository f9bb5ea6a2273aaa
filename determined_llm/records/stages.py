"""What is known of each stage of a pipeline, and the stages as a table and a graph."""

import dataclasses
import functools
from typing import Any, Literal

from determined_llm.records.scores import score_cells

State = Literal["waiting", "running", "paused", "finished", "failed", "rejected", "blocked"]
"""A stage is `rejected` by its `require`, and `blocked` by a stage that it depends on."""
BOX_WIDTH, BOX_HEIGHT = 150, 48
_COLUMN, _ROW = 196, 68


@dataclasses.dataclass
class StageRecord:
    name: str
    needs: list[str]
    state: State = "waiting"
    run: str = ""
    """Changes whenever the stage is run anew. On a cluster it is the experiment's id."""
    result: str = ""
    """As a later stage names it."""
    where: str = ""
    """As the user finds it."""
    log: str = ""
    problem: str = ""
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    slot_hours: float = 0.0

    @property
    def stops_others(self) -> bool:
        return self.state in ("failed", "rejected", "blocked")

    @property
    def has_ended(self) -> bool:
        return self.state == "finished" or self.stops_others


def stage_table(stages: list[StageRecord]) -> list[list[str]]:
    rows = [[each.name, each.state, f"{each.slot_hours:.3f}", each.where] for each in stages]
    return [["stage", "state", "slot-hours", "result"], *rows]


def stage_tables(stages: list[StageRecord]) -> dict[str, list[list[str]]]:
    problems = [[each.name, each.problem, each.log] for each in stages if each.problem]
    scores = [
        [each.name, name, cell]
        for each in stages
        for name, cell in score_cells(each.metrics).items()
        if name not in ("epoch", "batches")
    ]
    return {
        "Problems": [["stage", "problem", "log"], *problems],
        "Stages": stage_table(stages),
        "Metrics": [["stage", "metric", "value"], *scores],
    }


def stage_graph(stages: list[StageRecord]) -> dict[str, Any]:
    """Each stage stands one column after the last one that it needs."""
    needs = {stage.name: stage.needs for stage in stages}

    @functools.cache
    def column(name: str) -> int:
        return max((column(each) + 1 for each in needs[name]), default=0)

    places: dict[str, tuple[int, int]] = {}
    for name in needs:
        row = sum(column(other) == column(name) for other in places)
        places[name] = column(name) * _COLUMN, row * _ROW
    return {
        "boxes": [(stage, *places[stage.name]) for stage in stages],
        "arrows": [(*places[each], *places[name]) for name in needs for each in needs[name]],
        "box": (BOX_WIDTH, BOX_HEIGHT),
        "width": max(x for x, _ in places.values()) + BOX_WIDTH,
        "height": max(y for _, y in places.values()) + BOX_HEIGHT,
    }
