"""95% intervals of scores, and of the difference between two models' on the same rows."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

_GROUPS = 20
_Z = statistics.NormalDist().inv_cdf(0.975)


class Bounds(NamedTuple):
    """The least and the most that a score can be."""

    least: float
    most: float


SHARE = Bounds(0, 1)
UNBOUNDED = Bounds(-math.inf, math.inf)


def bounds_of(values: Sequence[float]) -> Bounds:
    """Where a score's range is not known, its values tell whether it is a share, or has a sign."""
    if min(values) < 0:
        return Bounds(-1, 1) if min(values) >= -1 and max(values) <= 1 else UNBOUNDED
    return SHARE if max(values) <= 1 else Bounds(0, math.inf)


class Score(NamedTuple):
    value: float
    low: float
    high: float
    rows: int
    by_row: Sequence[float] = ()
    """If it is their mean."""
    left_out: Sequence[float] = ()
    """Else its value without each of a few groups of rows."""
    bounds: Bounds = UNBOUNDED

    def within(self, bounds: Bounds) -> "Score":
        """Return it with an interval that ends where the score's range does."""
        low, high = np.clip([self.low, self.high], *bounds).tolist()
        return self._replace(low=low, high=high, bounds=bounds)

    def interval(self) -> dict[str, float | None]:
        ends = {"low": self.low, "high": self.high}
        return {k: v if math.isfinite(v) else None for k, v in ends.items()} | {"rows": self.rows}


def _half_width(variance: float, count: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(count - 1, 0.975)) * math.sqrt(variance) if count > 1 else math.nan


def wilson(share: float, count: int) -> tuple[float, float]:
    spread = _Z**2 / count
    centre = (share + spread / 2) / (1 + spread)
    half = math.sqrt(spread * (share * (1 - share) + spread / 4)) / (1 + spread)
    return max(centre - half, 0), min(centre + half, 1)


def mean_of(values: Sequence[float], bounds: Bounds | None = None) -> Score:
    """Give Wilson's interval for a share of rows, and Student's for any other mean."""
    count, mean = len(values), statistics.fmean(values)
    bounds = bounds or bounds_of(values)
    if bounds == SHARE and set(values) <= {0, 1}:
        return Score(mean, *wilson(mean, count), count, values, bounds=SHARE)
    half = _half_width(float(np.var(values)) / max(count - 1, 1), count)
    return Score(mean, mean - half, mean + half, count, values).within(bounds)


def _from_jackknife(value: float, left_out: Sequence[float], rows: int) -> Score:
    variance = float(np.var(left_out)) * (len(left_out) - 1) if left_out else math.nan
    half = _half_width(variance, len(left_out))
    return Score(value, value - half, value + half, rows, left_out=left_out)


def jackknife(compute: Callable[[np.ndarray], dict[str, float]], rows: int) -> dict[str, Score]:
    """For scores that are no means. `compute` takes the numbers of the rows to use."""
    groups = np.random.default_rng(0).permutation(rows) % _GROUPS
    others = [compute(np.flatnonzero(groups != each)) for each in np.unique(groups) if rows > 1]
    return {
        name: _from_jackknife(value, [other.get(name, math.nan) for other in others], rows)
        for name, value in compute(np.arange(rows)).items()
    }


def _difference_of_shares(gaps: list[float]) -> Score:
    """Agresti and Min's (2005): each of the four outcomes of a pair gains half a row."""
    count, net, changed = len(gaps) + 2, sum(gaps), np.count_nonzero(gaps) + 1
    centre, half = net / count, _Z * math.sqrt(changed - net**2 / count) / count
    return Score(net / len(gaps), max(centre - half, -1), min(centre + half, 1), len(gaps), gaps)


def difference(ours: Score, theirs: Score) -> Score | None:
    """None unless both are of the same rows."""
    if ours.rows != theirs.rows or not (ours.by_row or ours.left_out):
        return None
    span = max(ours.bounds.most, theirs.bounds.most) - min(ours.bounds.least, theirs.bounds.least)
    bounds = Bounds(-span, span)
    if ours.by_row:
        gaps = np.subtract(ours.by_row, theirs.by_row).tolist()
        if span == 1 and {*ours.by_row, *theirs.by_row} <= {0, 1}:
            return _difference_of_shares(gaps)
        return mean_of(gaps, bounds)
    left_out = np.subtract(ours.left_out, theirs.left_out).tolist()
    return _from_jackknife(ours.value - theirs.value, left_out, ours.rows).within(bounds)
