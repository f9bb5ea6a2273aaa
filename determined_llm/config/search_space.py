"""Hyperparameters with Determined's meaning: constants, ranges and nested groups."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

import pydantic

from determined_llm.config.fields import Section
from determined_llm.utils.errors import UserError, raise_problems

Path = tuple[str, ...]
MAX_TRIALS = 100_000


class Const(Section):
    type: Literal["const"]
    val: Any


class Categorical(Section):
    type: Literal["categorical"]
    vals: list[Any] = pydantic.Field(min_length=1)

    @property
    def grid_size(self) -> int:
        return len(self.vals)

    def grid(self) -> list[Any]:
        return self.vals


class Double(Section):
    type: Literal["double"]
    minval: float
    maxval: float
    count: int | None = pydantic.Field(default=None, ge=1)

    @pydantic.model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.minval >= self.maxval:
            raise ValueError("minval must be below maxval")
        return self

    def value(self, position: float) -> float:
        return position

    @property
    def grid_size(self) -> int:
        return self.count or 1

    def grid(self) -> list[Any]:
        return [self.value(position) for position in self.positions(self.grid_size)]

    def positions(self, count: int) -> list[float]:
        if count == 1:
            return [(self.minval + self.maxval) / 2]
        return [self.minval + n * (self.maxval - self.minval) / (count - 1) for n in range(count)]


class Log(Double):
    type: Literal["log"]  # type: ignore[assignment]
    base: float = pydantic.Field(gt=0)

    @pydantic.model_validator(mode="after")
    def _holds_exponents(self) -> Self:
        if 0 < self.minval <= 0.01 and self.maxval < 1:
            raise ValueError(
                f"the bounds are exponents, so this tries {self.value(self.minval):.4g} to "
                f"{self.value(self.maxval):.4g}. For 1e-5 to 1e-3 in base 10, write -5 and -3"
            )
        return self

    def value(self, position: float) -> float:
        return self.base**position  # The bounds are exponents.


class Int(Double):
    type: Literal["int"]  # type: ignore[assignment]
    minval: int
    maxval: int

    def value(self, position: float) -> float:
        return int(math.copysign(math.floor(abs(position) + 0.5), position))  # As Go rounds.

    @property
    def grid_size(self) -> int:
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
    _tree: Mapping[str, Any]
    ranges: dict[Path, Range]

    @classmethod
    def parse(cls, hyperparameters: Mapping[str, object], for_grid: bool = False) -> "SearchSpace":
        space, problems = cls(hyperparameters, {}), []
        for path, given in _typed(hyperparameters):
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
                problems += [
                    f"{'.'.join([where, *map(str, found['loc'])])}: {found['msg']}."
                    for found in error.errors()
                ]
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
        """`max_trials`, or without it the size of the grid. Refuses a search that is too large."""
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

    def point(self, values: Mapping[Path, object]) -> dict[str, Any]:
        """A trial's hyperparameters, given a value for each range."""

        def fill(node: object, path: Path) -> Any:
            if not isinstance(node, Mapping):
                return node
            if "type" in node:
                return values[path] if path in self.ranges else node["val"]
            return {key: fill(value, (*path, key)) for key, value in node.items()}

        return dict(fill(self._tree, ()))

    def grid(self) -> list[dict[str, Any]]:
        axes = (values.grid() for values in self.ranges.values())
        return [
            self.point(dict(zip(self.ranges, values, strict=True)))
            for values in itertools.product(*axes)
        ]

    def extremes(self) -> list[dict[str, Any]]:
        """A first point, and that point with each other choice or range end in turn."""
        ends = {
            path: r.vals if isinstance(r, Categorical) else [r.value(r.minval), r.value(r.maxval)]
            for path, r in self.ranges.items()
        }
        first = {path: values[0] for path, values in ends.items()}
        others = ({path: value} for path, values in ends.items() for value in values[1:])
        return [self.point(first | change) for change in ({}, *others)]

    def sample(self, count: int, seed: int) -> list[dict[str, Any]]:
        """The same seed gives the same points, so a resumed search needs no record of them."""
        import optuna

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))

        def draw(trial: optuna.Trial, name: str, values: Range) -> Any:
            if isinstance(values, Categorical):  # By index, since a choice may be a mapping.
                return values.vals[trial.suggest_int(name, 0, len(values.vals) - 1)]
            if isinstance(values, Int):
                return trial.suggest_int(name, values.minval, values.maxval)
            return values.value(trial.suggest_float(name, values.minval, values.maxval))

        trials = (study.ask() for _ in range(count))
        return [
            self.point({path: draw(trial, repr(path), r) for path, r in self.ranges.items()})
            for trial in trials
        ]


def _typed(group: Mapping[str, object], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, value in group.items():
        if isinstance(value, Mapping) and "type" in value:
            yield (*path, key), value
        elif isinstance(value, Mapping):
            yield from _typed(value, (*path, key))


def as_constants(values: object) -> Any:
    """Hyperparameters under which a trial receives exactly these values."""
    if not isinstance(values, Mapping):
        return values
    if "type" in values:
        return {"type": "const", "val": values}
    return {key: as_constants(value) for key, value in values.items()}
