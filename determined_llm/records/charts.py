"""Lays points out for the page's SVG charts. A plotting library would add a second to each save."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any

from determined_llm.records.run_folder import WORST_SCORE

Point = tuple[float, float]
LEFT, RIGHT, TOP, BOTTOM = 62, 448, 12, 196
_MOST_POINTS = 400
_RATIO_FOR_LOG = 30


@dataclasses.dataclass
class Axis:
    values: Sequence[float]
    start: int
    end: int
    may_be_log: bool = False
    labels: Sequence[str] = ()
    """For categories, whose values are indices."""

    def __post_init__(self) -> None:
        low, high = min(self.values), max(self.values)
        self._log = self.may_be_log and low > 0 and high / low > _RATIO_FOR_LOG
        low, high = self._scaled(low), self._scaled(high)
        margin = 0.5 if self.labels else (high - low) * 0.04 or abs(low) * 0.1 or 1
        self._low, self._high = low - margin, high + margin

    def _scaled(self, value: float) -> float:
        return math.log10(value) if self._log else value

    def place(self, value: float) -> float:
        share = (self._scaled(value) - self._low) / (self._high - self._low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        if self.labels:
            return [(self.place(index), label[:18]) for index, label in enumerate(self.labels)]
        rough = (self._high - self._low) / 5
        unit = 10 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        step = max(step, 1) if self._log else step
        spots = range(math.ceil(self._low / step), math.floor(self._high / step) + 1)
        values = [10.0 ** (n * step) if self._log else n * step for n in spots]
        return [(self.place(value), f"{value:.6g}") for value in values]


def chart(
    title: str,
    series: dict[str, list[tuple[Any, Any]]],
    marks: Sequence[int] = (),
    scatter: bool = False,
    log_y: bool = False,
    labels: Sequence[str] = (),
) -> dict[str, Any] | None:
    drawn = {
        name: _thinned([p for p in points if _is_drawable(p[1])]) for name, points in series.items()
    }
    drawn = {name: points for name, points in drawn.items() if points}
    if not drawn:
        return None
    xs, ys = zip(*(point for points in drawn.values() for point in points), strict=True)
    x, y = Axis(xs, LEFT, RIGHT, scatter, labels), Axis(ys, BOTTOM, TOP, log_y)
    return {
        "title": title,
        "scatter": scatter,
        "x_ticks": x.ticks(),
        "y_ticks": y.ticks(),
        "marks": [(x.place(step), step) for step in marks if min(xs) <= step <= max(xs)],
        "series": {
            name: [(x.place(a), y.place(b)) for a, b in points] for name, points in drawn.items()
        },
    }


def _is_drawable(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < WORST_SCORE


def _thinned(points: list[Point]) -> list[Point]:
    """A long curve is drawn as the means of neighbouring steps."""
    size = math.ceil(len(points) / _MOST_POINTS) or 1
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(group[-1][0], statistics.fmean(y for _, y in group)) for group in groups]
