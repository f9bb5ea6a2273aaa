"""The config section `stages` of a pipeline, and the dependencies between stages.

A pipeline runs several experiments, each of which is a stage. A stage uses an earlier stage's
result through a reference: `${NAME}` or `${NAME}/some/file`.
"""

import graphlib
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from pydantic import Field, model_validator

from determined_llm.config.fields import Names, Section
from determined_llm.utils.errors import near_match
from determined_llm.utils.trees import map_texts

INHERITED = (
    "workspace", "project", "environment", "bind_mounts", "checkpoint_storage", "log_policies",
)  # fmt: skip
"""The sections that a stage takes from its pipeline's experiment."""

_OVERLAPS = {
    "rows_in_training": "were trained on",
    "rows_unchecked": "could not be compared with all that was trained on",
}
OVERLAP_METRICS = _OVERLAPS | {f"eval_{name}": meaning for name, meaning in _OVERLAPS.items()}
"""The metrics that count evaluation rows which may have leaked from the training data.

Each name maps to the phrase that describes those rows in an error message. `evaluate` and
validation during training report such a count only if it is above 0."""

# A reference counts only at the start of a value, so that "costs ${price}" in a prompt stays text.
_REFERENCE = re.compile(r"\$\{(?P<stage>[^}]*)\}(?P<subpath>/.*)?")


class MetricBounds(Section):
    """The range that one metric of a stage must lie in. Give `min`, `max` or both."""

    min: float | None = None
    """The metric must be at least this."""
    max: float | None = None
    """The metric must be at most this."""

    @model_validator(mode="after")
    def _can_hold(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("expected `min`, `max` or both")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("`min` is above `max`, so no value could pass")
        return self

    def objection(self, value: object) -> str | None:
        """Return why `value` fails the bounds, or None if it is a number within them.

        The phrase is meant to follow the metric's name. Example: "is 0.5, below the minimum of
        0.7".
        """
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
    """The stage's name. Later stages refer to its result as `${NAME}`."""
    config: str = Field(min_length=1)
    """The stage runs this experiment file."""
    set: dict[str, Any] = {}
    """These values replace those in the experiment file. The keys are as for `--config`."""
    after: Names = []
    """The stage waits for these stages, besides those whose results it uses."""
    require: dict[str, MetricBounds] = {}
    """Each entry `METRIC: {min: A, max: B}` is a condition on this stage's result. If one fails,
    the stages that depend on this one do not run."""

    @property
    def needs(self) -> list[str]:
        """Return the names of the stages that must finish first: those in `set`, then `after`."""
        return list(dict.fromkeys([*self.uses, *self.after]))

    @property
    def uses(self) -> list[str]:
        """Return the name in each reference `${NAME}` under `set`."""
        referenced: list[str] = []

        def note(stage_name: str) -> str:
            referenced.append(stage_name)
            return ""

        self.settings(note)
        return referenced

    def settings(self, result_of: Callable[[str], str]) -> dict[str, Any]:
        """Return the overrides in `set`, with each reference `${NAME}` replaced by its result.

        `result_of(NAME)` returns the location of that stage's result. The keys are sorted, because
        Determined's master sorts them, and a local run should apply them in the same order.
        """

        def filled(text: str) -> str:
            reference = _REFERENCE.fullmatch(text)
            if not reference:
                return text
            return result_of(reference["stage"]) + (reference["subpath"] or "")

        return dict(sorted(map_texts(self.set, filled).items()))

    def objections(self, metrics: Mapping[str, object]) -> list[str]:
        """Check the stage's final metrics against `require`, and describe each failure.

        An empty list means that the stage passes. If `require` is not empty, a nonzero count in
        `OVERLAP_METRICS` is a failure too, unless `require` sets its own bounds for that count.
        """
        objections = []
        for name, bounds in self.require.items():
            unreported = 0 if name in OVERLAP_METRICS else None
            if objection := bounds.objection(metrics.get(name, unreported)):
                objections.append(f"{name} {objection}")
        for name, meaning in OVERLAP_METRICS.items():
            if self.require and metrics.get(name) and name not in self.require:
                objections.append(
                    f"{metrics[name]} of its rows {meaning} (to allow that, give `{name}` a bound)"
                )
        return objections


def referenced_stage(text: str) -> str | None:
    """Return NAME if the text is `${NAME}` or `${NAME}/some/file`, and otherwise None."""
    reference = _REFERENCE.fullmatch(text)
    return reference["stage"] if reference else None


def problems(stages: list[Stage]) -> Iterator[str]:
    """Yield an error message for each duplicate or unknown stage name, and for a cycle."""
    names = [stage.name for stage in stages]
    # Compare in lower case: stage names become folder names, and some file systems ignore case.
    for name, count in Counter(name.lower() for name in names).items():
        if count > 1:
            yield f"hyperparameters.stages: two stages are called {name}. Rename one."
    for stage in stages:
        for needed in stage.needs:
            if needed not in names:
                hint = near_match(needed, names) or f" The stages are {', '.join(names)}."
                yield f"Stage {stage.name}: there is no stage `{needed}`.{hint}"
    try:
        graphlib.TopologicalSorter({stage.name: stage.needs for stage in stages}).prepare()
    except graphlib.CycleError as error:
        cycle = " waits for ".join(reversed(error.args[1]))
        yield (
            f"hyperparameters.stages: {cycle}, so none can start. "
            "Remove a reference, or an `after`."
        )
