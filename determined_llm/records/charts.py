"""Lays points out for the SVG charts of `report.html`.

No plotting library is used. The report is rewritten at every checkpoint, and a library would add a
second each time.
"""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from determined_llm.records.run_folder import WORST_SCORE

Point = tuple[float, float]

# The edges of the plotting area, in pixels from the top left corner. The template reads them too.
LEFT = 62
RIGHT = 448
TOP = 12
BOTTOM = 196

_MOST_POINTS = 400
_RATIO_FOR_LOG = 30
_ABOUT_TICKS = 5
_LONGEST_LABEL = 18


class Axis:
    """Maps values to pixels between `start` and `end`, so that all of `values` fit.

    With `may_be_log`, the scale is logarithmic if the values are positive and the largest is over
    30 times the smallest. With `labels`, the axis shows categories, and a value is the index of its
    label.
    """

    def __init__(
        self,
        values: Sequence[float],
        start: int,
        end: int,
        *,
        may_be_log: bool = False,
        labels: Sequence[str] = (),
    ) -> None:
        self._start = start
        self._end = end
        self._labels = labels
        least = min(values)
        most = max(values)
        self._is_log = may_be_log and least > 0 and most / least > _RATIO_FOR_LOG
        low = self._scaled(least)
        high = self._scaled(most)
        if labels:
            margin = 0.5
        elif high > low:
            margin = (high - low) * 0.04
        else:
            margin = abs(low) * 0.1 or 1
        self._low = low - margin
        self._high = high + margin

    def _scaled(self, value: float) -> float:
        return math.log10(value) if self._is_log else value

    def pixel(self, value: float) -> float:
        """Return the coordinate at which this value is drawn."""
        share = (self._scaled(value) - self._low) / (self._high - self._low)
        return round(self._start + share * (self._end - self._start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        """Return the coordinate and text of each tick: the labels, or else a few round numbers."""
        if self._labels:
            numbered = enumerate(self._labels)
            return [(self.pixel(index), label[:_LONGEST_LABEL]) for index, label in numbered]
        rough_spacing = (self._high - self._low) / _ABOUT_TICKS
        unit = 10 ** math.floor(math.log10(rough_spacing))
        spacing = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough_spacing)
        if self._is_log:
            spacing = max(spacing, 1)  # Only whole powers of ten are round numbers.
        ticks = []
        for multiple in range(math.ceil(self._low / spacing), math.floor(self._high / spacing) + 1):
            value = 10.0 ** (multiple * spacing) if self._is_log else multiple * spacing
            ticks.append((self.pixel(value), f"{value:.6g}"))
        return ticks


def chart(
    title: str,
    series: dict[str, list[tuple[Any, Any]]],
    *,
    resumes: Sequence[int] = (),
    scatter: bool = False,
    log_y: bool = False,
    labels: Sequence[str] = (),
) -> dict[str, Any] | None:
    """Return what the template needs to draw one chart, or None if no point can be drawn.

    `series` maps each line's name to its (x, y) points. `resumes` are steps to mark with dashed
    lines. A scatter chart has dots and no lines. `labels` name the categories of the x axis.
    """
    drawn = {}
    for name, points in series.items():
        drawable = [(x, y) for x, y in points if _is_drawable(y)]
        if drawable:
            drawn[name] = _downsampled(drawable)
    if not drawn:
        return None

    xs = [x for line in drawn.values() for x, _ in line]
    ys = [y for line in drawn.values() for _, y in line]
    x_axis = Axis(xs, LEFT, RIGHT, may_be_log=scatter, labels=labels)
    y_axis = Axis(ys, BOTTOM, TOP, may_be_log=log_y)
    in_pixels = {}
    for name, line in drawn.items():
        in_pixels[name] = [(x_axis.pixel(x), y_axis.pixel(y)) for x, y in line]
    return {
        "title": title,
        "scatter": scatter,
        "x_ticks": x_axis.ticks(),
        "y_ticks": y_axis.ticks(),
        "marks": [(x_axis.pixel(step), step) for step in resumes if min(xs) <= step <= max(xs)],
        "series": in_pixels,
    }


def _is_drawable(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < WORST_SCORE


def _downsampled(points: list[Point]) -> list[Point]:
    """Reduce a curve to at most `_MOST_POINTS`. Each group gives its last x and its mean y."""
    group_size = math.ceil(len(points) / _MOST_POINTS)
    thinned = []
    for start in range(0, len(points), group_size):
        group = points[start : start + group_size]
        last_x = group[-1][0]
        thinned.append((last_x, statistics.fmean(y for _, y in group)))
    return thinned
