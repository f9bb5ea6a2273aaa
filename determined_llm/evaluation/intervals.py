"""Computes 95% confidence intervals for scores, and for the difference between two models.

A "row" is one evaluated example. A "share" is a proportion from 0 to 1, such as an accuracy.
"""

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
    by_sample: Sequence[float] = ()
    """Each sample's value, row after row, if the score is a mean and rows have several samples."""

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
    """The results of one or more metrics: scores, counts and tables, each by name."""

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

    def as_dict(self) -> dict[str, float]:
        """Return one dict from name to number, with each score's value and each count."""
        return {name: score.value for name, score in self.scores.items()} | self.counts


def wilson(share: float, count: int) -> tuple[float, float]:
    """Return `(low, high)`, the 95% Wilson interval of the proportion `share` of `count` rows."""
    spread = _Z**2 / count
    centre = (share + spread / 2) / (1 + spread)
    half = math.sqrt(spread * (share * (1 - share) + spread / 4)) / (1 + spread)
    return max(centre - half, 0), min(centre + half, 1)


def mean_of(values: Sequence[float], bounds: Bounds | None = None) -> Score:
    """Return the mean of the per-row `values`, with its 95% confidence interval.

    If the bounds are `SHARE` and every value is 0 or 1, this is the Wilson interval. Otherwise it
    is Student's t interval, clipped to the bounds. If `bounds` is None, they are guessed from the
    values.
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


def mean_over_rows(score: Score, samples: int) -> Score:
    """Turn a mean over samples, which are listed row after row, into a mean over rows.

    The value stays. The interval is taken over rows, as a row's samples are not independent.
    """
    if samples == 1:
        return score
    means = np.reshape(score.by_row, (-1, samples)).mean(1).tolist()
    return mean_of(means, score.bounds)._replace(by_sample=score.by_row)


def jackknife(
    compute: Callable[[np.ndarray], dict[str, float]], rows: int, samples: int = 1
) -> dict[str, Score]:
    """Return scores with jackknife intervals, for metrics that are not means over rows.

    Perplexity is one such metric. `rows` is the number of rows. `compute` takes an array of row
    indices and returns a dict of metric values for those rows. It is called once for all rows, and
    once with each of up to 20 groups of rows left out. The grouping depends only on `rows`, so that
    `difference` can pair the results of two models.

    If each row has several `samples`, `compute` gets the indices of samples, which are counted row
    after row. A row's samples are left out together.
    """
    group_of_row = np.random.default_rng(0).permutation(rows) % _JACKKNIFE_GROUPS
    group_of_sample = group_of_row.repeat(samples)
    partial_results = []
    if rows > 1:
        for group in np.unique(group_of_row):
            partial_results.append(compute(np.flatnonzero(group_of_sample != group)))
    scores = {}
    for name, value in compute(np.arange(rows * samples)).items():
        left_out = [result.get(name, math.nan) for result in partial_results]
        scores[name] = _from_jackknife(value, left_out, rows)
    return scores


def difference(ours: Score, theirs: Score) -> Score | None:
    """Return `ours - theirs` with a paired interval, for two models scored on the same rows.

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
    """Return the narrowest of [0, 1], [-1, 1], [0, inf] and [-inf, inf] that holds the values."""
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
    """Return the difference of two paired proportions, from per-row differences of -1, 0 or 1.

    The interval is Agresti and Min's (2005), which adds 0.5 to each cell of the 2x2 table.
    """
    count = len(gaps) + 2
    changed = np.count_nonzero(gaps) + 1
    net = sum(gaps)
    centre = net / count
    half = _Z * math.sqrt(changed - net**2 / count) / count
    low = max(centre - half, -1)
    high = min(centre + half, 1)
    return Score(net / len(gaps), low, high, len(gaps), by_row=gaps)
