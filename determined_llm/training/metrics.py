"""Adds up metrics over micro-batches, steps and ranks, and divides only at the end.

A mean of means would depend on how a step was split into micro-batches. A total and a count do not.

A step's "weight" is the divisor of its loss, such as its number of labelled tokens or of pairs.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from accelerate import Accelerator


class Mean(NamedTuple):
    """A mean stored as a total and a count, such as `Mean(entropies.sum(), token_count)`."""

    total: torch.Tensor | float
    count: torch.Tensor | float  # type: ignore[assignment]

    def plus(self, other: "Mean") -> "Mean":
        """Return the combined mean, by adding the totals and adding the counts."""
        return Mean(self.total + other.total, self.count + other.count)


BatchMetrics = Mapping[str, torch.Tensor | Mean]
"""Metrics of one micro-batch. A bare tensor is a sum, to be divided by the steps' weight."""


def detached(metrics: BatchMetrics) -> BatchMetrics:
    """Return the metrics without their autograd graph.

    The graph can keep a pass's activations alive even after `backward`, as int8 layers do.
    """
    plain: dict[str, torch.Tensor | Mean] = {}
    for name, value in metrics.items():
        if isinstance(value, Mean):
            plain[name] = Mean(torch.as_tensor(value.total).detach(), value.count)
        else:
            plain[name] = value.detach()
    return plain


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

        A filler is a dummy micro-batch that a rank runs only to take part in collectives. It adds
        zeros, so that all ranks have the same metric names in the same order, which `means`
        requires.
        """
        share = 0 if is_filler else 1
        for name, value in metrics.items():
            total = torch.as_tensor(value.total if isinstance(value, Mean) else value)
            self._totals[name] = self._totals.get(name, 0) + share * total
            if isinstance(value, Mean):
                count = torch.as_tensor(value.count, device=total.device)
                self._counts[name] = self._counts.get(name, 0) + share * count

    def means(self, accelerator: Accelerator, copies: int) -> dict[str, float]:
        """Return each metric's mean over all ranks, omitting metrics whose count is 0.

        `copies` is the number of ranks that run the same micro-batch, under tensor or sequence
        parallelism. The sums are divided by it, so that each micro-batch counts once. All ranks
        must call this method.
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
