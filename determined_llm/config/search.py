"""Hyperparameter search spaces and searchers, with the same semantics as in Determined.

`SearchSpace` is the section `hyperparameters`, in which any value may be a range such as
`{type: log, base: 10, minval: -5, maxval: -3}`. A point is one trial's hyperparameters, with a
value in place of each range. `Searcher` is the section `searcher`, which says how points are chosen
and when trials are stopped early. "The master" is Determined's server.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

import pydantic
from pydantic import Field

from determined_llm.config.fields import Section
from determined_llm.utils.errors import UserError, near_match, raise_problems

KeyPath = tuple[str, ...]
"""The keys that lead to a nested value, such as `("training", "learning_rate")`."""
MAX_TRIALS = 100_000

_ASHA_KEYS = {
    "max_trials", "max_concurrent_trials", "time_metric", "max_time", "divisor", "stop_once",
}  # fmt: skip
_COMMON_KEYS = {
    "name", "metric", "smaller_is_better", "source_trial_id", "source_checkpoint_uuid",
    "max_length",
}  # fmt: skip
_KEYS_BY_SEARCHER = {
    "single": set(),
    "random": {"max_trials", "max_concurrent_trials"},
    "grid": {"max_concurrent_trials"},
    "async_halving": _ASHA_KEYS | {"num_rungs"},
    "adaptive_asha": _ASHA_KEYS | {"mode", "max_rungs", "bracket_rungs"},
}
TIME_METRICS = ("batches", "epochs", "epoch", "tokens")


class Const(Section):
    """A fixed value. This form is needed only for a mapping that has the key `type` itself."""

    type: Literal["const"]
    val: Any


class Categorical(Section):
    """A range that lists its values."""

    type: Literal["categorical"]
    vals: list[Any] = Field(min_length=1)

    @property
    def grid_size(self) -> int:
        """Return how many values a grid search tries."""
        return len(self.vals)

    def extremes(self) -> list[Any]:
        """Return the values to validate before the search runs, which are all of `vals`."""
        return self.vals

    def grid(self) -> list[Any]:
        """Return the values that a grid search tries."""
        return self.vals


class Double(Section):
    """A range of real numbers. A grid search tries `count` of them."""

    type: Literal["double"]
    minval: float
    maxval: float
    count: int | None = Field(default=None, ge=1)

    @pydantic.model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.minval >= self.maxval:
            raise ValueError("minval must be below maxval")
        return self

    def value(self, position: float) -> float:
        """Return the trial's value for a position in the range. Subclasses transform it."""
        return position

    @property
    def grid_size(self) -> int:
        """Return how many values a grid search tries."""
        return self.count or 1

    def extremes(self) -> list[Any]:
        """Return the values to validate before the search runs: both ends of the range."""
        return [self.value(self.minval), self.value(self.maxval)]

    def grid(self) -> list[Any]:
        """Return the values that a grid search tries."""
        return [self.value(position) for position in self.positions(self.grid_size)]

    def positions(self, count: int) -> list[float]:
        """Return `count` evenly spaced positions from end to end, or the middle if `count` is 1."""
        if count == 1:
            return [(self.minval + self.maxval) / 2]
        span = self.maxval - self.minval
        return [self.minval + index * span / (count - 1) for index in range(count)]


class Log(Double):
    """A range of powers of `base`, in which `minval` and `maxval` are the exponents."""

    type: Literal["log"]  # type: ignore[assignment]
    base: float = Field(gt=0)

    @pydantic.model_validator(mode="after")
    def _holds_exponents(self) -> Self:
        """Reject bounds that look like the values themselves (1e-5) instead of exponents (-5)."""
        if 0 < self.minval <= 0.01 and self.maxval < 1:
            raise ValueError(
                f"the bounds are exponents, so this tries {self.value(self.minval):.4g} to "
                f"{self.value(self.maxval):.4g}. For 1e-5 to 1e-3 in base 10, write -5 and -3"
            )
        return self

    def value(self, position: float) -> float:
        """Return `base` to the power of the position."""
        return self.base**position


class Int(Double):
    """A range of whole numbers, with both ends included."""

    type: Literal["int"]  # type: ignore[assignment]
    minval: int
    maxval: int

    def value(self, position: float) -> float:
        """Return the position rounded as the master rounds it, with halves away from zero."""
        return int(math.copysign(math.floor(abs(position) + 0.5), position))

    @property
    def grid_size(self) -> int:
        """Return `count` (1 if unset), capped at the number of integers in the range."""
        return min(super().grid_size, self.maxval - self.minval + 1)


Range = Categorical | Double
_KINDS: dict[str, type[Const | Range]] = {
    "const": Const,
    "categorical": Categorical,
    "double": Double,
    "log": Log,
    "int": Int,
}


@dataclasses.dataclass
class SearchSpace:
    """Hyperparameters in which some values may be ranges. `parse` makes one."""

    _tree: Mapping[str, Any]
    """The hyperparameters as the user wrote them."""
    ranges: dict[KeyPath, Range]

    @classmethod
    def parse(cls, hyperparameters: Mapping[str, object], for_grid: bool = False) -> "SearchSpace":
        """Find the ranges in `hyperparameters`, and raise UserError for all that are malformed.

        With `for_grid`, each range of numbers also needs a `count`, and the grid's size is limited.
        """
        space = cls(hyperparameters, ranges={})
        problems = []
        for path, given in _typed_values(hyperparameters):
            where = ".".join(("hyperparameters", *map(str, path)))
            if not isinstance(given["type"], str) or given["type"] not in _KINDS:
                problems.append(
                    f"{where}.type: expected one of {', '.join(_KINDS)}. Determined reserves this "
                    "key; to pass a mapping that has it, write `{type: const, val: ...}`."
                )
                continue
            try:
                parsed = _KINDS[given["type"]].model_validate(given)
            except pydantic.ValidationError as error:
                for finding in error.errors():
                    key = ".".join([where, *map(str, finding["loc"])])
                    problems.append(f"{key}: {finding['msg']}.")
                continue
            if for_grid and isinstance(parsed, Double) and parsed.count is None:
                problems.append(f"{where}.count: a grid needs the number of points. Add it.")
            if not isinstance(parsed, Const):
                space.ranges[path] = parsed
        raise_problems(problems)
        if for_grid:
            space.count_trials(None)
        return space

    def count_trials(self, max_trials: int | None) -> int:
        """Return the number of trials: `max_trials`, or the size of the grid if that is None.

        Raise UserError if the number exceeds `MAX_TRIALS`.
        """
        count = max_trials or math.prod(values.grid_size for values in self.ranges.values())
        if count <= MAX_TRIALS:
            return count
        shown = f"{count:,}" if count < 10**30 else "over 1e30"
        excess = f"{shown} trials are more than the limit of {MAX_TRIALS:,}"
        if max_trials:
            raise UserError(f"searcher.max_trials: {excess}. Lower it.")
        raise UserError(
            f"hyperparameters: the grid's {excess}. Lower each `count`, or use the `random` "
            "searcher with `max_trials`."
        )

    def point(self, values: Mapping[KeyPath, object]) -> dict[str, Any]:
        """Return a trial's hyperparameters, given a value for the path of each range."""

        def fill(node: object, path: KeyPath) -> Any:
            if not isinstance(node, Mapping):
                return node
            if "type" in node:
                return values[path] if path in self.ranges else node["val"]
            return {key: fill(value, (*path, key)) for key, value in node.items()}

        return dict(fill(self._tree, ()))

    def grid(self) -> list[dict[str, Any]]:
        """Return the points of a grid search, which are all combinations of the ranges' values."""
        axes = [each_range.grid() for each_range in self.ranges.values()]
        points = []
        for combination in itertools.product(*axes):
            values = dict(zip(self.ranges, combination, strict=True))
            points.append(self.point(values))
        return points

    def extremes(self) -> list[dict[str, Any]]:
        """Return a few points that together cover every categorical value and both ends of ranges.

        The first point uses the first value of every range. Each other point differs from it in one
        range.
        """
        extremes = {path: each_range.extremes() for path, each_range in self.ranges.items()}
        first = {path: values[0] for path, values in extremes.items()}
        points = [self.point(first)]
        for path, values in extremes.items():
            points += [self.point(first | {path: value}) for value in values[1:]]
        return points

    def sample(self, count: int, seed: int) -> list[dict[str, Any]]:
        """Return `count` random points.

        The same seed gives the same points, so a resumed search can draw them again without storing
        them.
        """
        import optuna

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))

        def draw(trial: optuna.Trial, name: str, values: Range) -> Any:
            if isinstance(values, Categorical):  # By index, since a choice may be a mapping.
                return values.vals[trial.suggest_int(name, 0, len(values.vals) - 1)]
            if isinstance(values, Int):
                return trial.suggest_int(name, values.minval, values.maxval)
            return values.value(trial.suggest_float(name, values.minval, values.maxval))

        points = []
        for _ in range(count):
            trial = study.ask()
            drawn = {path: draw(trial, repr(path), values) for path, values in self.ranges.items()}
            points.append(self.point(drawn))
        return points


def _typed_values(group: Mapping[str, object], path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each nested mapping that has the key `type`, with its path."""
    for key, value in group.items():
        if isinstance(value, Mapping) and "type" in value:
            yield (*path, key), value
        elif isinstance(value, Mapping):
            yield from _typed_values(value, (*path, key))


def as_constants(values: object) -> Any:
    """Escape plain values, so that Determined passes them to a trial unchanged.

    Determined reads any mapping with the key `type` as a range, so each such mapping is wrapped as
    `{"type": "const", "val": mapping}`.
    """
    if not isinstance(values, Mapping):
        return values
    if "type" in values:
        return {"type": "const", "val": values}
    return {key: as_constants(value) for key, value in values.items()}


class Searcher(Section):
    """Determined's section `searcher`, with the arithmetic of its early stopping (ASHA).

    ASHA (asynchronous successive halving) divides the trials into groups called brackets. A
    bracket's rungs are the times at which it compares its trials, and only the best `1 / divisor`
    of them continue past a rung. Time is measured in `time_metric`, and the last rung is at
    `max_time`.
    """

    name: Literal["single", "random", "grid", "async_halving", "adaptive_asha"] = "single"
    metric: str | None = None
    smaller_is_better: bool = True
    max_trials: int | None = Field(default=None, ge=1)
    max_concurrent_trials: int = Field(default=16, ge=0)
    time_metric: str | None = None
    max_time: int | None = Field(default=None, ge=1)
    divisor: float = Field(default=4, gt=1)
    num_rungs: int | None = Field(default=None, ge=1)
    max_rungs: int = Field(default=5, ge=1)
    bracket_rungs: list[pydantic.PositiveInt] = Field(default_factory=list)
    mode: Literal["aggressive", "standard", "conservative"] = "standard"
    source_trial_id: int | None = None
    source_checkpoint_uuid: str | None = None
    # Determined 0.38 accepts these two, and does not act on them.
    max_length: Any = None
    stop_once: bool | None = None

    @classmethod
    def parse(cls, section: Mapping[str, Any]) -> "Searcher":
        """Return the searcher, or raise UserError for what Determined's schema would refuse.

        Keys that no searcher has are skipped, since a later master may know them. `experiment_of`
        reports those of a file.
        """
        given = {key: section[key] for key in cls.model_fields if section.get(key) is not None}
        name = str(given.get("name", "single"))
        known = _COMMON_KEYS | _KEYS_BY_SEARCHER.get(name, set(cls.model_fields))
        problems = [
            f"searcher.{key}: {name} has no such key.{near_match(str(key), known)}"
            for key in given
            if key not in known
        ]
        try:
            searcher = cls.model_validate({key: given[key] for key in given.keys() & known})
        except pydantic.ValidationError as error:
            for finding in error.errors():
                key = str(finding["loc"][0])
                problems.append(f"searcher.{key}: {finding['msg']}, got {finding['input']!r}.")
        raise_problems(problems)
        return searcher

    @classmethod
    def unknown_part(cls, section: Mapping[str, Any]) -> dict[str, Any]:
        """Return the section's entries that are set, and that no searcher here has a key for."""
        return {
            key: value
            for key, value in section.items()
            if key not in cls.model_fields and value is not None
        }

    def check_complete(self) -> None:
        """Raise UserError if a required key is unset, or if `time_metric` is unknown."""
        without_default = {"max_trials", "time_metric", "max_time", "num_rungs"}
        needed = _KEYS_BY_SEARCHER[self.name] & without_default
        if self.is_search:
            needed.add("metric")
        problems = [
            f"searcher.{key}: {self.name} needs it. Add it."
            for key in sorted(needed)
            if getattr(self, key) is None
        ]
        if self.time_metric not in (None, *TIME_METRICS):
            problems.append("searcher.time_metric: expected batches, epochs or tokens.")
        raise_problems(problems)

    @property
    def is_search(self) -> bool:
        """Return whether the experiment may have more than one trial."""
        return self.name != "single"

    def loss(self, value: float) -> float:
        """Return a value of the searcher's metric, negated if need be so that smaller is better."""
        return value if self.smaller_is_better else -value

    def rung_counts(self) -> list[int]:
        """Return the number of rungs in each bracket, largest first, or [] without ASHA."""
        if self.max_time is None or self.max_trials is None:
            return []
        if self.num_rungs:
            return [self.num_rungs]
        if self.bracket_rungs:
            return sorted(self.bracket_rungs, reverse=True)
        # Limit the rungs to `floor(log(min(max_time, max_trials), divisor)) + 1`. Each rung divides
        # both the time and the number of trials by `divisor`, and neither may fall below 1.
        room = min(self.max_time, self.max_trials)
        most = min(self.max_rungs, int(math.log(room) / math.log(self.divisor)) + 1)
        fewest = {"aggressive": most, "standard": (most - 1) // 2 + 1, "conservative": 1}[self.mode]
        return list(range(most, fewest - 1, -1))

    def rungs(self, count: int) -> list[int]:
        """Return the times, earliest first, at which a bracket of `count` rungs compares trials.

        Example: with `max_time: 64` and `divisor: 4`, `rungs(3)` is `[4, 16, 64]`.
        """
        assert self.max_time is not None
        return [
            max(int(self.max_time / self.divisor**power), 1) for power in reversed(range(count))
        ]

    def trial_brackets(self) -> list[int]:
        """Return a list whose item `i` is trial `i`'s bracket, as an index into `rung_counts()`.

        A bracket with more rungs stops trials sooner, so it gets more trials: its share is
        proportional to `divisor ** (rungs - 1) / rungs`, and at least one trial. Trials are
        assigned round-robin among the brackets that are not full yet.
        """
        assert self.max_trials is not None
        weights = [self.divisor ** (count - 1) / count for count in self.rung_counts()]
        sizes = [max(int(weight / sum(weights) * self.max_trials), 1) for weight in weights]
        # Give the first bracket the trials that were lost by rounding down.
        sizes[0] += max(self.max_trials - sum(sizes), 0)
        brackets = []
        for turn in range(max(sizes)):
            brackets += [index for index, size in enumerate(sizes) if turn < size]
        return brackets
