"""The cache on a CPU: a row takes one block at a time, and blocks are attended where they lie."""

import heapq
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from determined_llm.forward.reach import Reach
from determined_llm.inference.engines.local.attention import Kind, first_seen
from determined_llm.inference.engines.local.kv_cache import BLOCK, Address, Cache, Context, Pass

_GROWTH = 1.5


class BlockCache(Cache):
    """In fp32 for any model, so that scores are not rounded before their softmax."""

    def __init__(self, max_blocks: float) -> None:
        super().__init__(max_blocks)
        self._free: list[int] = []
        self._size = self._promised = 0

    def has_room(self, row: Context) -> bool:
        return self._promised + row.blocks_needed <= self.max_blocks

    def make_room(self, row: Context) -> None:
        self._promised += 0 if row.blocks else row.blocks_needed
        while len(row.blocks) * BLOCK < len(row.tokens):
            if not self._free:
                self._free.append(self._size)
                self._size += 1
                self._grow_to(self._size, _GROWTH)
            row.blocks.append(heapq.heappop(self._free))  # The lowest, to keep those in use dense.

    def release(self, row: Context) -> None:
        self._promised -= row.blocks_needed
        for block in row.blocks:
            heapq.heappush(self._free, block)
        row.blocks = []

    def address(self, places: Tensor) -> Address:
        return places // BLOCK, slice(None), places % BLOCK

    def _new_pools(self, key: Tensor, value: Tensor) -> list[Tensor]:
        """Each is [blocks, heads, tokens, width]. In memory, a block's keys lie transposed."""
        blocks = self.capacity, key.shape[1]
        # Zeros, because a masked place still enters a product.
        keys = torch.zeros(*blocks, key.shape[2], BLOCK, dtype=torch.float32).mT
        return [keys, keys.new_zeros(*blocks, BLOCK, value.shape[2])]


class BlockPass(Pass):
    def __init__(
        self, cache: Cache, table: Tensor, starting: Sequence[Context], answering: Sequence[Context]
    ) -> None:
        super().__init__(cache, table, starting)
        self._masks: dict[Reach, Tensor] = {}
        self._bags: dict[tuple[int, ...], Tensor] = {}
        if answering:
            self._plan(answering)

    def _plan(self, rows: Sequence[Context]) -> None:
        blocks = np.concatenate([row.blocks for row in rows])
        owners = np.repeat(np.arange(len(rows)), [len(row.blocks) for row in rows])
        firsts = np.concatenate([BLOCK * np.arange(len(row.blocks)) for row in rows])
        self._blocks: Tensor | slice = torch.from_numpy(blocks)
        if (span := int(blocks.max()) + 1) < 3 * len(blocks):
            # Reading a few idle blocks in place costs less than gathering the others.
            self._blocks, dense = slice(span), np.array([[0], [-BLOCK]]).repeat(span, 1)
            dense[:, blocks] = owners, firsts
            owners, firsts = dense
        self._owners = torch.from_numpy(owners)
        self._positions = torch.from_numpy(firsts[:, None] + np.arange(BLOCK))

    def _attend_answering(self, query: Tensor, pools: list[Tensor], kind: Kind) -> Tensor:
        """Each block is attended by its owner, and a row's blocks share one softmax."""
        keys, values = (pool[self._blocks] for pool in pools)
        owners = self._owners
        # Heads that share keys read them once.
        grouped = (query.float() * kind.scale).unflatten(1, (keys.shape[1], -1))
        scores = kind.capped(self._product(grouped[owners], keys.mT)).add_(self._mask(kind.reach))
        peaks = scores.amax(3)
        top = peaks.new_full(grouped.shape[:3], -torch.inf)
        top.scatter_reduce_(0, owners[:, None, None].expand_as(peaks), peaks, "amax")
        weights = scores.sub_(top[owners, ..., None]).exp_()
        totals = torch.zeros_like(top).index_add_(0, owners, weights.sum(3))
        if kind.sinks is not None:
            totals += (kind.sinks.view(top.shape[1:]) - top).exp_()
        parts = self._product(weights, values)
        sums = parts.new_zeros(len(query), *parts.shape[1:]).index_add_(0, owners, parts)
        return (sums / totals[..., None]).flatten(1, 2).to(query.dtype)

    def _mask(self, reach: Reach) -> Tensor:
        if reach not in self._masks:
            asking = self._table[1][self._owners, None]
            hidden = (self._positions > asking) | (self._positions < first_seen(reach, asking))
            self._masks[reach] = torch.where(hidden, -torch.inf, 0.0)[:, None, None]
        return self._masks[reach]

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        """`left @ right`. A CPU is far quicker at weighted sums of rows than at tiny products."""
        rows, inner = right.flatten(0, 2), left.shape[3]
        if left.shape not in self._bags:
            indices = torch.arange(len(rows), dtype=torch.int32).view(*left.shape[:2], 1, inner)
            self._bags[left.shape] = indices.expand_as(left).reshape(-1, inner)
        sums = F.embedding_bag(
            self._bags[left.shape], rows, mode="sum", per_sample_weights=left.reshape(-1, inner)
        )
        return sums.view(*left.shape[:3], -1)
