"""The KV cache and attention on a CPU. Rows get one block at a time, wherever one is free.

A *row* is one sequence in the batch, and a *block* holds the keys or values of `BLOCK` of its
tokens. A *pool* is the tensor of all keys, or all values, of one layer. A token's *cache slot* is
`block * BLOCK + offset`. Decoding rows attend block by block, usually without copying the cache.
"""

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
# Attention reads the pool in place up to the highest block in use, unless that range has at least
# this many times as many blocks as are in use. In that case it gathers the used blocks.
_MOST_READ_IN_PLACE = 3


class BlockCache(KVCache):
    """A `KVCache` in which a row's blocks need not be contiguous.

    The pools are fp32 whatever the model's dtype, so that scores are not rounded before the
    softmax.
    """

    def __init__(self, max_blocks: float) -> None:
        super().__init__(max_blocks)
        self._free: list[int] = []  # A heap of the blocks that rows have given back.
        self._ever_used = 0
        # The number of blocks that the current rows will need at their maximum lengths.
        self._promised = 0

    def has_room(self, row: Context) -> bool:
        """Return whether this row and all current rows can grow to their maximum lengths."""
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
        """Free the row's blocks, and cancel its reservation of further blocks."""
        self._promised -= row.blocks_needed
        for block in row.blocks:
            heapq.heappush(self._free, block)
        row.blocks = []

    def address(self, cache_slots: Tensor) -> Address:
        """Return the index of these slots in a pool of shape (blocks, heads, BLOCK, width)."""
        return cache_slots // BLOCK, slice(None), cache_slots % BLOCK

    def _new_pools(self, key: Tensor, value: Tensor) -> list[Tensor]:
        heads = key.shape[1]
        # Fill the pools with zeros: masked slots are still multiplied, so they must be finite. Each
        # block's keys are stored transposed, which is the order in which `BlockPass` reads them.
        keys = torch.zeros(self.capacity, heads, key.shape[2], BLOCK, dtype=torch.float32).mT
        values = keys.new_zeros(self.capacity, heads, BLOCK, value.shape[2])
        return [keys, values]


class BlockPass(Pass):
    """One forward pass over a `BlockCache`.

    `prefilling` holds the rows that compute their prompt, and `decoding` those that compute one new
    token. `table` describes the decoding rows, in the same order (see `kv_cache.table_of`).
    """

    def __init__(
        self,
        cache: KVCache,
        table: Tensor,
        prefilling: Sequence[Context],
        decoding: Sequence[Context],
    ) -> None:
        super().__init__(cache, table, prefilling)
        self._masks: dict[Reach, Tensor] = {}
        self._bags: dict[tuple[int, ...], Tensor] = {}
        if decoding:
            self._choose_blocks(decoding)

    def _choose_blocks(self, rows: Sequence[Context]) -> None:
        """Choose the blocks that every layer reads for the decoding rows.

        This sets `_blocks`, an index into a pool; `_owners`, the row index of each of those blocks;
        and `_positions`, the token positions in each block, of shape (blocks, BLOCK).
        """
        blocks = np.concatenate([row.blocks for row in rows])
        owners = np.repeat(np.arange(len(rows)), [len(row.blocks) for row in rows])
        first_positions = np.concatenate([BLOCK * np.arange(len(row.blocks)) for row in rows])
        self._blocks: Tensor | slice = torch.from_numpy(blocks)
        span = int(blocks.max()) + 1
        if span < _MOST_READ_IN_PLACE * len(blocks):
            # Read the whole range in place, since a few unused blocks cost less than a gather.
            # Assign each unused block to row 0 with negative positions, which every mask hides.
            self._blocks = slice(span)
            owners = _scattered(owners, blocks, span, fill=0)
            first_positions = _scattered(first_positions, blocks, span, fill=-BLOCK)
        self._owners = torch.from_numpy(owners)
        self._positions = torch.from_numpy(first_positions[:, None] + np.arange(BLOCK))

    def _attend_decoding(
        self, query: Tensor, pools: list[Tensor], settings: AttentionSettings
    ) -> Tensor:
        """Score each block against its owner's query. The blocks of a row share one softmax."""
        keys, values = (pool[self._blocks] for pool in pools)
        owners = self._owners
        # Group the query heads by key head, so that keys are read once. The shape is (rows, key
        # heads, query heads per key head, width).
        grouped = (query.float() * settings.scale).unflatten(1, (keys.shape[1], -1))
        # The scores have the shape (blocks, key heads, query heads per key head, BLOCK).
        scores = settings.capped(self._product(grouped[owners], keys.mT))
        scores.add_(self._mask(settings.reach))

        # Compute a stable softmax over all blocks of a row: exp(score - the row's maximum) / total.
        block_peaks = scores.amax(3)
        row_peaks = block_peaks.new_full(grouped.shape[:3], -torch.inf)
        row_peaks.scatter_reduce_(
            0, owners[:, None, None].expand_as(block_peaks), block_peaks, "amax"
        )
        weights = scores.sub_(row_peaks[owners, ..., None]).exp_()
        totals = torch.zeros_like(row_peaks).index_add_(0, owners, weights.sum(3))
        if settings.sinks is not None:
            # An attention sink is one more score per head. It adds to the total but has no value.
            totals += (settings.sinks.view(row_peaks.shape[1:]) - row_peaks).exp_()

        block_sums = self._product(weights, values)
        row_sums = block_sums.new_zeros(len(query), *block_sums.shape[1:])
        row_sums.index_add_(0, owners, block_sums)
        return (row_sums / totals[..., None]).flatten(1, 2).to(query.dtype)

    def _mask(self, reach: Reach) -> Tensor:
        """Return the additive attention mask, of shape (blocks, 1, 1, BLOCK), with 0 or -inf.

        `reach` is the layer's sliding window or chunk size, if it has one.
        """
        if reach not in self._masks:
            query_positions = self._table[POSITIONS][self._owners, None]
            hidden = (self._positions > query_positions) | (
                self._positions < reach.first_seen(query_positions)
            )
            self._masks[reach] = torch.where(hidden, -torch.inf, 0.0)[:, None, None]
        return self._masks[reach]

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        """Return `left @ right`, for tensors of four dimensions.

        Each output vector is computed with `embedding_bag`, as a weighted sum of the vectors of
        `right`. On a CPU, that is far faster than a batch of many tiny matrix products.
        """
        vectors = right.flatten(0, 2)
        inner = left.shape[3]
        if left.shape not in self._bags:
            indices = torch.arange(len(vectors), dtype=torch.int32).view(*left.shape[:2], 1, inner)
            self._bags[left.shape] = indices.expand_as(left).reshape(-1, inner)
        sums = F.embedding_bag(
            self._bags[left.shape], vectors, mode="sum", per_sample_weights=left.reshape(-1, inner)
        )
        return sums.view(*left.shape[:3], -1)


def _scattered(values: np.ndarray, indices: np.ndarray, length: int, *, fill: int) -> np.ndarray:
    """Return an array that holds `values` at `indices`, and `fill` elsewhere."""
    array = np.full(length, fill)
    array[indices] = values
    return array
