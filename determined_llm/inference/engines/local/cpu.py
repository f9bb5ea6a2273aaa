"""The KV cache on a CPU: a row takes one block at a time, and blocks are read where they lie."""

import heapq
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from determined_llm.forward.attention_layers import AttentionSettings, Reach
from determined_llm.inference.engines.local.kv_cache import (
    BLOCK,
    POSITIONS,
    Address,
    Context,
    KVCache,
)
from determined_llm.inference.engines.local.passes import Pass

_GROWTH = 1.5
# Idle blocks are read along with the others, unless that means this many times as many blocks.
_MOST_READ_IN_PLACE = 3


class BlockCache(KVCache):
    """A `KVCache` in which a row's blocks may lie anywhere.

    It holds fp32 for any model, so that scores are not rounded before their softmax.
    """

    def __init__(self, max_blocks: float) -> None:
        super().__init__(max_blocks)
        self._free: list[int] = []  # A heap of the blocks that rows have given back.
        self._ever_used = 0
        self._promised = 0  # The blocks that the present rows will hold at their longest.

    def has_room(self, row: Context) -> bool:
        """Return whether this row and all present rows can grow to their longest."""
        return self._promised + row.blocks_needed <= self.max_blocks

    def make_room(self, row: Context) -> None:
        """Give the row the lowest free blocks, which keeps the blocks in use close together."""
        if not row.blocks:
            self._promised += row.blocks_needed
        while len(row.blocks) * BLOCK < len(row.tokens):
            if not self._free:
                self._free.append(self._ever_used)
                self._ever_used += 1
                self._grow_to(self._ever_used, _GROWTH)
            row.blocks.append(heapq.heappop(self._free))

    def release(self, row: Context) -> None:
        """Take back the row's blocks, and those that were promised to it."""
        self._promised -= row.blocks_needed
        for block in row.blocks:
            heapq.heappush(self._free, block)
        row.blocks = []

    def address(self, places: Tensor) -> Address:
        """Return the index of these places in a pool of shape (blocks, heads, tokens, width)."""
        return places // BLOCK, slice(None), places % BLOCK

    def _new_pools(self, key: Tensor, value: Tensor) -> list[Tensor]:
        heads = key.shape[1]
        # They hold zeros, because a masked place still enters a product. In memory, a block's keys
        # lie transposed, which is how a `BlockPass` reads them.
        keys = torch.zeros(self.capacity, heads, key.shape[2], BLOCK, dtype=torch.float32).mT
        values = keys.new_zeros(self.capacity, heads, BLOCK, value.shape[2])
        return [keys, values]


class BlockPass(Pass):
    """A `Pass` over a `BlockCache`. `answering` holds the rows that `table` describes."""

    def __init__(
        self,
        cache: KVCache,
        table: Tensor,
        starting: Sequence[Context],
        answering: Sequence[Context],
    ) -> None:
        super().__init__(cache, table, starting)
        self._masks: dict[Reach, Tensor] = {}
        self._bags: dict[tuple[int, ...], Tensor] = {}
        if answering:
            self._choose_blocks(answering)

    def _choose_blocks(self, rows: Sequence[Context]) -> None:
        """Set the blocks that each layer reads, with their owners and their tokens' positions."""
        blocks = np.concatenate([row.blocks for row in rows])
        owners = np.repeat(np.arange(len(rows)), [len(row.blocks) for row in rows])
        first_positions = np.concatenate([BLOCK * np.arange(len(row.blocks)) for row in rows])
        self._blocks: Tensor | slice = torch.from_numpy(blocks)
        span = int(blocks.max()) + 1
        if span < _MOST_READ_IN_PLACE * len(blocks):
            # Reading a few idle blocks in place costs less than gathering the others. An idle block
            # counts as row 0's, with negative positions, which every mask hides.
            self._blocks = slice(span)
            owners = _scattered(owners, blocks, span, fill=0)
            first_positions = _scattered(first_positions, blocks, span, fill=-BLOCK)
        self._owners = torch.from_numpy(owners)
        self._positions = torch.from_numpy(first_positions[:, None] + np.arange(BLOCK))

    def _attend_answering(
        self, query: Tensor, pools: list[Tensor], settings: AttentionSettings
    ) -> Tensor:
        """Score each block against its owner's query. The blocks of a row share one softmax."""
        keys, values = (pool[self._blocks] for pool in pools)
        owners = self._owners
        # Heads that share keys read them once: (rows, key heads, heads for each, width).
        grouped = (query.float() * settings.scale).unflatten(1, (keys.shape[1], -1))
        # (blocks, key heads, heads for each, tokens)
        scores = settings.capped(self._product(grouped[owners], keys.mT))
        scores.add_(self._mask(settings.reach))

        block_peaks = scores.amax(3)
        row_peaks = block_peaks.new_full(grouped.shape[:3], -torch.inf)
        row_peaks.scatter_reduce_(
            0, owners[:, None, None].expand_as(block_peaks), block_peaks, "amax"
        )
        weights = scores.sub_(row_peaks[owners, ..., None]).exp_()
        totals = torch.zeros_like(row_peaks).index_add_(0, owners, weights.sum(3))
        if settings.sinks is not None:
            totals += (settings.sinks.view(row_peaks.shape[1:]) - row_peaks).exp_()

        block_sums = self._product(weights, values)
        row_sums = block_sums.new_zeros(len(query), *block_sums.shape[1:])
        row_sums.index_add_(0, owners, block_sums)
        return (row_sums / totals[..., None]).flatten(1, 2).to(query.dtype)

    def _mask(self, reach: Reach) -> Tensor:
        """Return what to add to the scores: -inf for each token that its row does not see."""
        if reach not in self._masks:
            asking = self._table[POSITIONS][self._owners, None]
            hidden = (self._positions > asking) | (self._positions < reach.first_seen(asking))
            self._masks[reach] = torch.where(hidden, -torch.inf, 0.0)[:, None, None]
        return self._masks[reach]

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        """Return `left @ right`, for tensors of four dimensions.

        A CPU is far quicker at `embedding_bag`'s weighted sums of lines than at many tiny products.
        """
        lines = right.flatten(0, 2)
        inner = left.shape[3]
        if left.shape not in self._bags:
            indices = torch.arange(len(lines), dtype=torch.int32).view(*left.shape[:2], 1, inner)
            self._bags[left.shape] = indices.expand_as(left).reshape(-1, inner)
        sums = F.embedding_bag(
            self._bags[left.shape], lines, mode="sum", per_sample_weights=left.reshape(-1, inner)
        )
        return sums.view(*left.shape[:3], -1)


def _scattered(values: np.ndarray, indices: np.ndarray, length: int, *, fill: int) -> np.ndarray:
    """Return an array that holds `values` at `indices`, and `fill` elsewhere."""
    array = np.full(length, fill)
    array[indices] = values
    return array
