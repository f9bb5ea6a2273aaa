"""A pipeline's stages, and how they depend on each other."""

import graphlib
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from pydantic import Field, model_validator

from determined_llm.config.fields import Names, Section
from determined_llm.config.trees import map_texts
from determined_llm.utils.errors import near_match

INHERITED = (
    "workspace", "project", "environment", "bind_mounts", "checkpoint_storage", "log_policies",
)  # fmt: skip
"""The sections that a stage takes from its pipeline."""

_OVERLAPS = {
    "rows_in_training": "were trained on",
    "rows_unchecked": "could not be compared with all that was trained on",
}
OVERLAP_METRICS = _OVERLAPS | {f"eval_{name}": meaning for name, meaning in _OVERLAPS.items()}
"""`evaluate` and validations report these unless they are 0. Each has what it says of the rows."""

# Only at the start of a value, so that "costs ${price}" in a prompt stays text.
_REFERENCE = re.compile(r"\$\{([^}]*)\}(/.*)?")


class Bounds(Section):
    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _can_hold(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("expected `min`, `max` or both")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("`min` is above `max`, so no value could pass")
        return self

    def objection(self, value: object) -> str | None:
        if not isinstance(value, int | float) or math.isnan(value):
            return "was not reported as a number"
        if self.min is not None and value < self.min:
            return f"is {value:.6g}, below the minimum of {self.min:g}"
        if self.max is not None and value > self.max:
            return f"is {value:.6g}, above the maximum of {self.max:g}"
        return None


class Stage(Section):
    """One experiment of a pipeline."""

    name: str = Field(pattern=r"^[A-Za-z0-9][\w-]*$")
    """Later stages name its result as `${NAME}`."""
    config: str = Field(min_length=1)
    """Its experiment file."""
    set: dict[str, Any] = {}
    """Values to change in that file, with keys as for `--config`."""
    after: Names = []
    """Stages to wait for, besides those whose results it uses."""
    require: dict[str, Bounds] = {}
    """`{metric: {min, max}}`. If a metric is outside, what depends on this stage does not run."""

    @property
    def needs(self) -> list[str]:
        used: list[str] = []
        self.settings(lambda name: used.append(name) or "")  # type: ignore[func-returns-value]
        return list(dict.fromkeys([*used, *self.after]))

    def settings(self, result_of: Callable[[str], str]) -> dict[str, Any]:
        """`set` with its references filled in. A master sorts the keys, so they are sorted here."""

        def filled(text: str) -> str:
            found = _REFERENCE.fullmatch(text)
            return result_of(found[1]) + (found[2] or "") if found else text

        return dict(sorted(map_texts(self.set, filled).items()))

    def objections(self, metrics: Mapping[str, object]) -> list[str]:
        """A gate also holds the rows behind its scores to be new to the model."""
        objections = []
        for name, bounds in self.require.items():
            is_count_of_none = name in OVERLAP_METRICS and name not in metrics
            if objection := bounds.objection(0 if is_count_of_none else metrics.get(name)):
                objections.append(f"{name} {objection}")
        for name, meaning in OVERLAP_METRICS.items():
            if self.require and metrics.get(name) and name not in self.require:
                objections.append(
                    f"{metrics[name]} of its rows {meaning} (to allow that, give `{name}` a bound)"
                )
        return objections


def referenced_stage(text: str) -> str | None:
    return found[1] if (found := _REFERENCE.fullmatch(text)) else None


def stage_conflicts(stages: list[Stage]) -> Iterator[str]:
    names = [stage.name for stage in stages]
    folded = [name.lower() for name in names]  # They name folders.
    for name in dict.fromkeys(name for name in folded if folded.count(name) > 1):
        yield f"hyperparameters.stages: two stages are called {name}. Rename one."
    for stage in stages:
        for name in (name for name in stage.needs if name not in names):
            hint = near_match(name, names) or f" The stages are {', '.join(names)}."
            yield f"Stage {stage.name}: there is no stage `{name}`.{hint}"
    try:
        graphlib.TopologicalSorter({stage.name: stage.needs for stage in stages}).prepare()
    except graphlib.CycleError as error:
        yield (
            f"hyperparameters.stages: {' waits for '.join(reversed(error.args[1]))}, so none can "
            "start. Remove a reference, or an `after`."
        )
