"""Scores with their 95% intervals, and the difference between two models' on the same rows."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

_JACKKNIFE_GROUPS = 20
_Z = statistics.NormalDist().inv_cdf(0.975)


class Bounds(NamedTuple):
    """The least and the most that a score can be."""

    least: float
    most: float


SHARE = Bounds(0, 1)
UNBOUNDED = Bounds(-math.inf, math.inf)


class Score(NamedTuple):
    """One metric's value over some rows, with its 95% interval from `low` to `high`.

    The ends are NaN where no interval can be given, as for the mean of a single row.
    """

    value: float
    low: float
    high: float
    rows: int
    by_row: Sequence[float] = ()
    """Each row's value, if the score is a mean over rows."""
    left_out: Sequence[float] = ()
    """For a score from `jackknife`, its value with each group of rows left out in turn."""
    bounds: Bounds = UNBOUNDED

    def within(self, bounds: Bounds) -> "Score":
        """Return a copy that has these bounds, and whose interval does not reach past them."""
        low, high = np.clip([self.low, self.high], bounds.least, bounds.most).tolist()
        return self._replace(low=low, high=high, bounds=bounds)

    def interval(self) -> dict[str, float | None]:
        """Return `low`, `high` and `rows` for `scores.json`. An end that is not finite is None."""
        return {
            "low": self.low if math.isfinite(self.low) else None,
            "high": self.high if math.isfinite(self.high) else None,
            "rows": self.rows,
        }


@dataclasses.dataclass
class Scored:
    """All that one or more metrics have found, by name."""

    scores: dict[str, Score] = dataclasses.field(default_factory=dict)
    counts: dict[str, float] = dataclasses.field(default_factory=dict)
    """Numbers that have no interval, such as `rows` and `errors`."""
    tables: dict[str, list[list[object]]] = dataclasses.field(default_factory=dict)
    """Tables by their titles. Each is a list of rows, of which the first holds the headings."""

    def add(self, other: "Scored") -> None:
        """Take over the entries of `other`, which replace any of the same name."""
        self.scores.update(other.scores)
        self.counts.update(other.counts)
        self.tables.update(other.tables)

    def values(self) -> dict[str, float]:
        """Return the value of each score, and each count."""
        return {name: score.value for name, score in self.scores.items()} | self.counts


def wilson(share: float, count: int) -> tuple[float, float]:
    """Return the ends of Wilson's 95% interval for a `share` that was seen in `count` rows."""
    spread = _Z**2 / count
    centre = (share + spread / 2) / (1 + spread)
    half = math.sqrt(spread * (share * (1 - share) + spread / 4)) / (1 + spread)
    return max(centre - half, 0), min(centre + half, 1)


def mean_of(values: Sequence[float], bounds: Bounds | None = None) -> Score:
    """Return the mean of the rows' `values`, with its interval.

    The interval is Wilson's for a share of rows, whose values are all 0 or 1, and Student's for
    any other mean. Without `bounds`, the score's range is guessed from the values.
    """
    count = len(values)
    mean = statistics.fmean(values)
    bounds = bounds or _guess_bounds(values)
    if bounds == SHARE and set(values) <= {0, 1}:
        low, high = wilson(mean, count)
        return Score(mean, low, high, count, by_row=values, bounds=SHARE)
    variance_of_mean = float(np.var(values)) / max(count - 1, 1)
    half = _half_width(variance_of_mean, count)
    return Score(mean, mean - half, mean + half, count, by_row=values).within(bounds)


def jackknife(compute: Callable[[np.ndarray], dict[str, float]], rows: int) -> dict[str, Score]:
    """Return scores that are no means over rows, such as perplexity, with their intervals.

    `compute` takes the numbers of some of the `rows`, and returns named values for those rows. It
    is called for all rows, and again with each of 20 groups left out. The groups depend on `rows`
    alone, so that `difference` can pair the results of two models.
    """
    group_of_row = np.random.default_rng(0).permutation(rows) % _JACKKNIFE_GROUPS
    partial_results = []
    if rows > 1:
        for group in np.unique(group_of_row):
            partial_results.append(compute(np.flatnonzero(group_of_row != group)))
    scores = {}
    for name, value in compute(np.arange(rows)).items():
        left_out = [result.get(name, math.nan) for result in partial_results]
        scores[name] = _from_jackknife(value, left_out, rows)
    return scores


def difference(ours: Score, theirs: Score) -> Score | None:
    """Return `ours` less `theirs`, with an interval that pairs the two models row by row.

    Return None if the numbers of rows differ, or if `ours` has neither `by_row` nor `left_out`.
    """
    if ours.rows != theirs.rows or not (ours.by_row or ours.left_out):
        return None
    span = max(ours.bounds.most, theirs.bounds.most) - min(ours.bounds.least, theirs.bounds.least)
    bounds = Bounds(-span, span)
    if ours.by_row:
        gaps = np.subtract(ours.by_row, theirs.by_row).tolist()
        are_shares = span == 1 and {*ours.by_row, *theirs.by_row} <= {0, 1}
        return _difference_of_shares(gaps) if are_shares else mean_of(gaps, bounds)
    left_out = np.subtract(ours.left_out, theirs.left_out).tolist()
    return _from_jackknife(ours.value - theirs.value, left_out, ours.rows).within(bounds)


def _guess_bounds(values: Sequence[float]) -> Bounds:
    """Where a score's range is not known, its values tell whether it is a share, or has a sign."""
    if min(values) < 0:
        return Bounds(-1, 1) if min(values) >= -1 and max(values) <= 1 else UNBOUNDED
    return SHARE if max(values) <= 1 else Bounds(0, math.inf)


def _half_width(variance: float, count: int) -> float:
    """Return half of Student's 95% interval, for an estimate from `count` observations."""
    from scipy.special import stdtrit

    return float(stdtrit(count - 1, 0.975)) * math.sqrt(variance) if count > 1 else math.nan


def _from_jackknife(value: float, left_out: Sequence[float], rows: int) -> Score:
    variance = float(np.var(left_out)) * (len(left_out) - 1) if left_out else math.nan
    half = _half_width(variance, len(left_out))
    return Score(value, value - half, value + half, rows, left_out=left_out)


def _difference_of_shares(gaps: list[float]) -> Score:
    """The interval is Agresti and Min's (2005): each outcome of a pair gains half a row."""
    count = len(gaps) + 2
    changed = np.count_nonzero(gaps) + 1
    net = sum(gaps)
    centre = net / count
    half = _Z * math.sqrt(changed - net**2 / count) / count
    low = max(centre - half, -1)
    high = min(centre + half, 1)
    return Score(net / len(gaps), low, high, len(gaps), by_row=gaps)
