"""The KV cache and attention on a CPU. Rows get one block at a time, wherever one is free.

A *row* is one sequence in the batch, and a *block* holds the keys or values of `BLOCK` of its
tokens. A *pool* is the tensor of all keys, or all values, of one layer. A token's *cache slot* is
`block * BLOCK + offset`. Decoding rows attend block by block, without copying the cache.
"""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from determined_llm.forward.attention_layers import AttentionSettings, Reach
from determined_llm.inference.engines.local.kv_cache import (
    BLOCK,
    Address,
    Context,
    KVCache,
)
from determined_llm.inference.engines.local.passes import Pass, attend

_GROWTH = 1.5
_LOG2_E = math.log2(math.e)
# Scores are exponentiated as they are if each softmax's total then lies within these bounds, which
# leave fp32 ample room on both sides. Otherwise each softmax's maximum is subtracted first.
_SAFE_TOTALS = (1e-20, 1e20)
# torch's causal kernel skips masked keys only in steps of 512. So a prompt of up to twice that
# length attends in chunks of queries, each of which is given only the keys up to its own end.
_LONGEST_IN_CHUNKS = 1024
_QUERIES_IN_A_CHUNK = 64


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
        """Give the row the lowest free blocks, so that the pools grow only when they are full."""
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

    def trim(self, row: Context) -> None:
        """Cancel a finished row's reservation of further blocks."""
        self._promised -= row.blocks_needed
        row.max_length = len(row.tokens)
        self._promised += row.blocks_needed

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


class _Reads(NamedTuple):
    """What the decoding rows read from a layer's pools, as arguments for `embedding_bag`.

    A *query* is one head of one row, and a *pair* is a query with one of the blocks that it attends
    to. The pairs are ordered by query.
    """

    queries: Tensor
    """The index of each pair's query."""
    first_pairs: Tensor
    """The index of each query's first pair."""
    pairs: Tensor
    """The numbers from 0 to the count of pairs."""
    key_vectors: Tensor
    """For each pair, the `width` vectors of `BLOCK` numbers that hold its keys, in one list."""
    first_key_vectors: Tensor
    """Where each pair begins in `key_vectors`."""
    value_vectors: Tensor
    """For each pair, the `BLOCK` vectors that are its values, in one list."""
    first_value_vectors: Tensor
    """Where each query begins in `value_vectors`."""
    mask: Tensor
    """The additive attention mask, of shape (pairs, BLOCK), with 0 or -inf."""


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
        self._decoding = decoding
        # Layers of the same reach and shape share these.
        self._reads: dict[tuple[Reach, int, int, int], _Reads] = {}
        self._prompt_masks: dict[tuple[Context, Reach, torch.dtype], Tensor] = {}

    def _attend_decoding(
        self, query: Tensor, pools: list[Tensor], settings: AttentionSettings
    ) -> Tensor:
        """Score each query against its row's blocks, which share one softmax.

        Both products are weighted sums of the pools' vectors, which `embedding_bag` computes in
        place. On a CPU, that is far faster than gathering them for many tiny matrix products.
        """
        keys, values = pools
        rows, heads, width = query.shape
        shape = (settings.reach, heads, keys.shape[1], width)
        if shape not in self._reads:
            self._reads[shape] = _plan_reads(self._decoding, *shape)
        reads = self._reads[shape]

        scaled = (query.float() * settings.scale).reshape(-1, width)
        by_pair = scaled.index_select(0, reads.queries)
        scores = _sums(keys.mT, reads.key_vectors, reads.first_key_vectors, by_pair)
        # The softmax is taken to base 2, because `exp2` is three times as fast as `exp`.
        scores = reads.mask.add(settings.capped(scores), alpha=_LOG2_E)
        # An attention sink is one more score per head. It adds to the total but has no value.
        sinks = None if settings.sinks is None else settings.sinks.float().repeat(rows) * _LOG2_E
        weights, totals = _softmax_terms(scores, sinks, reads)
        output = _sums(values, reads.value_vectors, reads.first_value_vectors, weights)
        return output.div_(totals[:, None]).view(rows, heads, -1).to(query.dtype)

    def _attend_prompt(
        self, row: Context, query: Tensor, seen: list[Tensor], settings: AttentionSettings
    ) -> Tensor:
        is_medium = len(query) > 2 * _QUERIES_IN_A_CHUNK and len(row.tokens) <= _LONGEST_IN_CHUNKS
        if not is_medium or row.tree or not settings.suits_sdpa:
            return super()._attend_prompt(row, query, seen, settings)
        name = (row, settings.reach, query.dtype)
        if name not in self._prompt_masks:
            visible = self._visibility(row, settings.reach)
            self._prompt_masks[name] = torch.where(visible, 0.0, -torch.inf).to(query.dtype)
        mask = self._prompt_masks[name]
        query, key, value = (each.transpose(0, 1)[None] for each in (query, *seen))
        outputs = []
        for start in range(0, query.shape[2], _QUERIES_IN_A_CHUNK):
            chunk = slice(start, start + _QUERIES_IN_A_CHUNK)
            end = row.cached + chunk.stop
            inputs = (query[:, :, chunk], key[:, :, :end], value[:, :, :end])
            outputs.append(attend(*inputs, mask[:, :, chunk, :end], settings)[0].transpose(0, 1))
        return torch.cat(outputs)


def _plan_reads(
    rows: Sequence[Context], reach: Reach, heads: int, key_heads: int, width: int
) -> _Reads:
    """Pair each head of each decoding row with the blocks that lie within the layer's `reach`."""
    positions = np.array([row.cached for row in rows])
    first_seen = reach.first_seen(positions)
    first_blocks = first_seen // BLOCK
    pair_counts = np.repeat(positions // BLOCK + 1 - first_blocks, heads)
    first_pairs = np.cumsum(pair_counts) - pair_counts
    pairs = np.arange(pair_counts.sum())
    queries = np.repeat(np.arange(len(pair_counts)), pair_counts)

    # These have an entry for each pair. `nth_blocks` counts within the pair's row.
    owners = queries // heads
    nth_blocks = first_blocks[owners] + pairs - first_pairs[queries]
    row_starts = np.cumsum([0, *(len(row.blocks) for row in rows)])
    blocks = np.concatenate([row.blocks for row in rows])[row_starts[owners] + nth_blocks]
    # The index of the pair's block and key head in a pool's first two dimensions, flattened.
    tiles = (blocks * key_heads + queries % heads // (heads // key_heads)).astype(np.int32)

    key_positions = BLOCK * nth_blocks[:, None] + np.arange(BLOCK)
    hidden = (key_positions > positions[owners, None]) | (key_positions < first_seen[owners, None])
    indices = (
        queries,
        first_pairs,
        pairs,
        tiles[:, None] * width + np.arange(width, dtype=np.int32),
        pairs * width,
        tiles[:, None] * BLOCK + np.arange(BLOCK, dtype=np.int32),
        first_pairs * BLOCK,
    )
    tensors = [torch.from_numpy(each.astype(np.int32, copy=False).ravel()) for each in indices]
    mask = torch.from_numpy(np.where(hidden, np.float32(-np.inf), np.float32(0)))
    tensors.append(mask)
    return _Reads(*tensors)


def _softmax_terms(scores: Tensor, sinks: Tensor | None, reads: _Reads) -> tuple[Tensor, Tensor]:
    """Return the numerators of each query's softmax to base 2, and its denominator.

    `scores` and the numerators have the shape (pairs, BLOCK). `sinks` and the denominators have an
    entry for each query.
    """

    def terms(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        weights = scores.exp2()
        totals = _sums(weights, reads.pairs, reads.first_pairs).sum(1)
        return weights, totals if sinks is None else totals + sinks.exp2()

    weights, totals = terms(scores, sinks)
    least, most = _SAFE_TOTALS
    if torch.equal(totals.clamp(least, most), totals):
        return weights, totals
    queries = reads.queries.long()
    peaks = torch.full_like(totals, -torch.inf).scatter_reduce_(0, queries, scores.amax(1), "amax")
    return terms(scores - peaks[queries, None], None if sinks is None else sinks - peaks)


def _sums(pool: Tensor, indices: Tensor, starts: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return weighted sums of a pool's vectors. Each covers the `indices` from one of `starts`."""
    weights = None if weights is None else weights.flatten()
    vectors = pool.flatten(0, -2)
    return F.embedding_bag(indices, vectors, starts, mode="sum", per_sample_weights=weights)
