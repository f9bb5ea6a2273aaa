"""Adds up metrics over micro-batches, steps and ranks, and divides only at the end.

A mean of means would depend on how a step was divided. A total and a count do not.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from accelerate import Accelerator


class Mean(NamedTuple):
    """A mean whose division is still to come, such as `Mean(entropies.sum(), token_count)`."""

    total: torch.Tensor | float
    count: torch.Tensor | float  # type: ignore[assignment]

    def plus(self, other: "Mean") -> "Mean":
        """Return the mean over the items of both."""
        return Mean(self.total + other.total, self.count + other.count)


BatchMetrics = Mapping[str, torch.Tensor | Mean]
"""Metrics of one micro-batch. A bare tensor is a sum, which the step's weight divides."""


class MetricSums:
    """The sums of the metrics since they were last reported."""

    def __init__(self) -> None:
        self._weight = 0
        self._of_steps: dict[str, Mean] = {}
        # These two cover only this rank's micro-batches. They stay on the device until `means`.
        self._totals: dict[str, torch.Tensor] = {}
        self._counts: dict[str, torch.Tensor] = {}

    def add_step(self, weight: int, metrics: Mapping[str, Mean]) -> None:
        """Add a step's weight, and metrics of the whole step that are the same on all ranks."""
        self._weight += weight
        for name, mean in metrics.items():
            self._of_steps[name] = self._of_steps.get(name, Mean(0, 0)).plus(mean)

    def add_micro_batch(self, metrics: BatchMetrics, *, is_filler: bool) -> None:
        """Add the metrics of one of this rank's micro-batches.

        A filler, which a rank runs only to keep in step with the others, adds zeros. So all ranks
        have the same names in the same order, as `means` needs.
        """
        share = 0 if is_filler else 1
        for name, value in metrics.items():
            total = torch.as_tensor(value.total if isinstance(value, Mean) else value).detach()
            self._totals[name] = self._totals.get(name, 0) + share * total
            if isinstance(value, Mean):
                count = torch.as_tensor(value.count, device=total.device)
                self._counts[name] = self._counts.get(name, 0) + share * count

    def means(self, accelerator: Accelerator, copies: int) -> dict[str, float]:
        """Return each metric's mean over all ranks, unless its count is 0. All ranks must call it.

        `copies` is the number of ranks that run each micro-batch together, and so all count it.
        """
        means = dict(self._of_steps)
        if self._totals:
            local = torch.stack([*self._totals.values(), *self._counts.values()])
            summed = (accelerator.reduce(local, "sum") / copies).tolist()
            totals = dict(zip(self._totals, summed[: len(self._totals)], strict=True))
            counts = dict(zip(self._counts, summed[len(self._totals) :], strict=True))
            for name, total in totals.items():
                means[name] = Mean(total, counts.get(name, self._weight))
        return {name: float(total / count) for name, (total, count) in means.items() if count}
