"""Sequence parallelism (Ulysses; Jacobs and others, 2023).

The ranks of a group share one flat row, which is a micro-batch's examples concatenated without
padding. Each rank holds an equal, contiguous slice of the tokens. Around attention, an all-to-all
exchange gives each rank all tokens of some heads, and a second exchange reverses that.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


class _AllToAll(torch.autograd.Function):
    """Sends `parts[n]` to rank n, and returns what each rank sent here. Gradients travel back."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        received = parts.new_empty(parts.shape)
        dist.all_to_all_single(received, parts.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradients[0], ctx.group), None


class SequenceGroup:
    """`size` consecutive ranks that get the same micro-batches, and each run a slice of them.

    All ranks of the job must make their groups together. After that, all ranks of one group must
    call `gather`, `join_values` and `attend` together.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.rank = dist.get_rank() % size
        """This process's rank within the group."""
        self._group, _ = dist.new_subgroups(size)

    @classmethod
    @functools.cache
    def of(cls, size: int) -> "SequenceGroup":
        """Return this rank's group, which is made at the first call and serves all models."""
        return cls(size)

    def share(self, count: int) -> slice:
        """Return which of `count` tokens or heads belong to this rank."""
        return slice(self.rank * count // self.size, (self.rank + 1) * count // self.size)

    def gather(self, tensor: Tensor) -> Tensor:
        """Return each rank's `tensor`, stacked on a new first axis. Gradients sum over ranks."""
        return _AllToAll.apply(tensor.expand(self.size, *tensor.shape), self._group)

    def join_values(self, values: Tensor, counts: Sequence[int]) -> Tensor:
        """Combine the ranks' results of a `heads.Head` into the result for the whole row.

        Scalars are summed, and per-token values are concatenated. Every rank then computes the same
        loss, which multiplies the gradients by the group's size. Data-parallel averaging of the
        gradients cancels that factor.

        Args:
            values: This rank's scalar sum, or its `(labelled tokens, columns)`.
            counts: The number of labelled tokens on each rank.
        """
        if values.ndim == 0:
            return self.gather(values).sum()
        padded = F.pad(values, (0, 0, 0, max(counts) - len(values)))
        stacked = self.gather(padded)
        return torch.cat([rows[:count] for rows, count in zip(stacked, counts, strict=True)])

    def attend(
        self, kernel: Callable[..., Tensor], tensors: Sequence[Tensor], sinks: Tensor | None
    ) -> Tensor:
        """Attend over the whole row, although each rank holds only a slice of it.

        Args:
            kernel: Is called as `kernel(query, key, value, sinks=sinks)` with all tokens of this
                rank's heads, and returns `(1, tokens, heads, width)`.
            tensors: The query, key and value of this rank's tokens, `(1, heads, tokens, width)`.
            sinks: The sink score of each head, `(heads,)`, if the layer has any.

        Returns:
            All heads of this rank's tokens, `(1, tokens, heads, width)`.
        """
        query, key, value = tensors
        heads = query.shape[1]
        key_heads = key.shape[1]
        # Pad with all-zero heads, so that the number of heads is divisible by the group's size.
        padding_heads = -heads % self.size
        # Key heads are repeated until each rank can get those that its query heads use.
        wanted_key_heads = heads if padding_heads else math.lcm(key_heads, self.size)
        key = key.repeat_interleave(wanted_key_heads // key_heads, 1)
        value = value.repeat_interleave(wanted_key_heads // key_heads, 1)
        traded = []
        for tensor in (query, key, value):
            padded = F.pad(tensor, (0, 0, 0, 0, 0, padding_heads)) if padding_heads else tensor
            traded.append(self._trade(padded, cut=1, join=2))
        if sinks is not None:
            sinks = F.pad(sinks, (0, padding_heads))[self.share(heads + padding_heads)]
        output = kernel(*traded, sinks=sinks)
        return self._trade(output, cut=1, join=2)[:, :, :heads].contiguous()

    def _trade(self, tensor: Tensor, cut: int, join: int) -> Tensor:
        """Send each rank its share of axis `cut`, and join the parts received along axis `join`."""
        parts = tensor.unflatten(cut, (self.size, -1)).movedim(cut, 0)
        return _AllToAll.apply(parts, self._group).movedim(0, join).flatten(join, join + 1)
