"""Sequence parallelism (Ulysses; Jacobs and others, 2023).

Each rank of a group holds a stretch of the flat row. For attention they trade that for all the
tokens of a few heads.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.autograd.function import FunctionCtx


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, parts: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        vars(ctx)["group"] = group
        received = parts.new_empty(parts.shape)
        dist.all_to_all_single(received, parts.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: FunctionCtx, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _AllToAll.apply(gradients[0], vars(ctx)["group"]), None


class SequenceGroup:
    """Consecutive ranks that get the same micro-batches. Making it is collective."""

    def __init__(self, size: int) -> None:
        self.size, self.rank = size, dist.get_rank() % size
        self._group, _ = dist.new_subgroups(size)

    @classmethod
    @functools.cache
    def of(cls, size: int) -> "SequenceGroup":
        """One for all of a job's models."""
        return cls(size)

    def share(self, count: int) -> slice:
        return slice(self.rank * count // self.size, (self.rank + 1) * count // self.size)

    def _trade(self, tensor: torch.Tensor, cut: int, join: int) -> torch.Tensor:
        parts = tensor.unflatten(cut, (self.size, -1)).movedim(cut, 0)
        return _AllToAll.apply(parts, self._group).movedim(0, join).flatten(join, join + 1)

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Each rank's tensor, stacked. The gradient is the sum of all ranks'."""
        return _AllToAll.apply(tensor.expand(self.size, *tensor.shape), self._group)

    def join_values(self, values: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
        """A head's sums or rows, as one rank would have them.

        All ranks then take the same loss, so a gradient counts once for each. The mean over the
        ranks undoes that.
        """
        if values.ndim == 0:
            return self.gather(values).sum()
        stacked = self.gather(F.pad(values, (0, 0, 0, max(counts) - len(values))))
        return torch.cat([rows[:count] for rows, count in zip(stacked, counts, strict=True)])

    def attend(
        self,
        kernel: Callable[..., torch.Tensor],
        tensors: Sequence[torch.Tensor],
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        """Query, key and value are `(1, heads, tokens, width)`. The result has tokens first."""
        query, *shared = tensors
        heads, key_heads = query.shape[1], shared[0].shape[1]
        spare = -heads % self.size  # Heads of zeros make up a count that the ranks do not divide.
        wanted = heads if spare else math.lcm(key_heads, self.size)
        shared = [x.repeat_interleave(wanted // key_heads, 1) for x in shared]
        padded = (F.pad(x, (0, 0, 0, 0, 0, spare)) if spare else x for x in (query, *shared))
        if sinks is not None:
            sinks = F.pad(sinks, (0, spare))[self.share(heads + spare)]
        output = kernel(*(self._trade(x, cut=1, join=2) for x in padded), sinks=sinks)
        return self._trade(output, cut=1, join=2)[:, :, :heads].contiguous()
