"""Decoding on an accelerator: the layout of its KV cache, and its attention.

A *row* is one sequence in the batch. In a forward pass, a row is either *prefilling* (computing its
prompt) or *decoding* (computing one new token). Keys and values are cached in blocks of `BLOCK`
tokens. A *pool* is the tensor of all keys, or all values, of one layer, with the shape (blocks,
BLOCK, heads, width), where width is the head dimension. A token's *cache slot* is its index in the
first two dimensions flattened, and its *position* is its index in its row.

Each row owns a *span* of contiguous blocks, so that one flash attention call can serve all rows.

The *decode table* is an int64 tensor with a column for each decoding row. For the row's newest
token it holds the token id, the position, the cache slot and more (see `kv_cache.table_of`). A
decode-only pass needs nothing from the host except this table and an upper bound on the rows'
lengths. `graphs.py` can therefore capture it and replay it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from determined_llm.forward.attention_kernels import SDPA_BACKENDS
from determined_llm.forward.attention_layers import AttentionSettings, Reach
from determined_llm.inference.engines.local import upstream
from determined_llm.inference.engines.local.fused_layers import triton_kernels
from determined_llm.inference.engines.local.kv_cache import (
    BLOCK,
    CACHE_SLOTS,
    POSITIONS,
    Address,
    Context,
    KVCache,
    upload,
)
from determined_llm.inference.engines.local.passes import Pass, attend

_GROWTH = 2
FLASH_TYPES = (torch.bfloat16, torch.float16)
_FLASH_WIDTHS = range(8, 257, 8)


class SpanCache(KVCache):
    """A `KVCache` that reserves one contiguous span of blocks for a row's maximum length.

    Block 0 is never allocated. The padding rows that fill up a CUDA graph's batch write there.
    """

    def __init__(self, max_blocks: float) -> None:
        super().__init__(max_blocks)
        self._taken = bytearray([1])  # A byte for each block, which is 0 if the block is free.

    def has_room(self, row: Context) -> bool:
        """Return whether a long enough span of free blocks lies within `max_blocks`."""
        return self._first_fit(row) + row.blocks_needed <= self.max_blocks

    def make_room(self, row: Context) -> None:
        """Allocate the first free span that fits a new row. Do nothing if the row has a span."""
        if not row.blocks:
            start = self._first_fit(row)
            end = start + row.blocks_needed
            self._taken[start:end] = [1] * row.blocks_needed
            row.blocks = list(range(start, end))
            self._grow_to(end, _GROWTH)

    def release(self, row: Context) -> None:
        """Free the row's span."""
        self._taken[row.blocks[0] : row.blocks[-1] + 1] = bytes(len(row.blocks))
        row.blocks = []

    def trim(self, row: Context) -> None:
        """Free the end of a finished row's span, which the row did not grow into."""
        row.max_length = len(row.tokens)
        for block in row.blocks[row.blocks_needed :]:
            self._taken[block] = 0
        del row.blocks[row.blocks_needed :]

    def address(self, cache_slots: Tensor) -> Address:
        """Split cache slots into (block indices, offsets within the block).

        Indexing a pool with the result gives a tensor of shape (len(cache_slots), heads, width).
        """
        return cache_slots // BLOCK, cache_slots % BLOCK

    def _first_fit(self, row: Context) -> int:
        """Return the first block of the first free span that fits the row.

        If no gap is long enough, return the block after the last allocated one.
        """
        start = self._taken.find(bytes(row.blocks_needed))
        return start if start > 0 else self._taken.rfind(1) + 1

    def _new_pools(self, key: Tensor, value: Tensor) -> list[Tensor]:
        return [each.new_zeros(self.capacity, BLOCK, *each.shape[1:]) for each in (key, value)]


class SpanPass(Pass):
    """One forward pass over a `SpanCache`. Each attention layer calls it in place of attention.

    A layer stores its new keys and values in the cache, and then attends in one of two ways. If it
    can use flash attention, one kernel call serves all rows and reads the cache in place. Otherwise
    the layer gathers a padded copy of the decoding rows' keys and values, and attends for each
    prefilling row separately. `TritonPass` takes the decoding rows out of both ways.

    Args:
        cache: The `SpanCache` in which all the rows already have their blocks.
        table: The decode table, on the device.
        prefilling: The rows that prefill in this pass.
        longest: An upper bound on the number of tokens in any row.
        flash: Whether layers may use the flash kernel.
    """

    def __init__(
        self,
        cache: KVCache,
        table: Tensor,
        prefilling: Sequence[Context],
        longest: int,
        *,
        flash: bool,
    ) -> None:
        super().__init__(cache, table, prefilling)
        self._longest = longest
        self._flash = flash
        # A row that scores a fixed list of answers ends in a tree (trie) of their tokens. Its
        # branches must not attend to each other, which takes a custom mask.
        self._has_trees = any(row.tree for row in prefilling)
        self._flash_table = table
        """The decode table of the rows that a flash call serves."""
        self._gathers: dict[Reach, tuple[Tensor, Tensor]] = {}
        self.gathering_layers = 0
        """How many layers of this pass have so far used the fallback instead of flash attention."""

    def _fits_flash(self, key: Tensor, value: Tensor) -> bool:
        width = key.shape[-1]
        has_shape = width in _FLASH_WIDTHS and value.shape[-1] <= width
        return self._flash and has_shape and key.dtype in FLASH_TYPES

    def _store(self, key: Tensor, value: Tensor) -> list[Tensor]:
        # Zero-pad the values to the width of the keys. Multi-head latent attention has narrower
        # values than keys, and the flash kernel needs equal widths.
        missing_width = key.shape[2] - value.shape[2]
        if missing_width and self._fits_flash(key, value):
            value = F.pad(value, (0, missing_width))
        return super()._store(key, value)

    def _attend(
        self, query: Tensor, new: list[Tensor], pools: list[Tensor], settings: AttentionSettings
    ) -> Tensor:
        """Attend for every token of the pass, and return (tokens, heads, value width).

        `query` has the shape (tokens, heads, width). `new` holds this pass's keys and values, and
        `pools` the layer's cached keys and values, which already include the new ones.
        """
        value_width = new[1].shape[2]
        # The flash kernel supports causal and sliding-window attention. It cannot soft-cap the
        # scores (`cap`), restrict a token to its own chunk (`reach.chunk`), or apply a tree's mask.
        needs_scores_or_mask = settings.cap or settings.reach.chunk or self._has_trees
        if needs_scores_or_mask or not self._fits_flash(*new):
            self.gathering_layers += 1
            unpadded = [pools[0], pools[1][..., :value_width]]
            with sdpa_kernel(SDPA_BACKENDS):
                return super()._attend(query, new, unpadded, settings)
        return self._attend_by_flash(query, pools, settings, value_width)

    def _attend_by_flash(
        self, query: Tensor, pools: list[Tensor], settings: AttentionSettings, value_width: int
    ) -> Tensor:
        """Attend in one call, for the rows of `_flash_table` and then the prefilling rows."""
        keys, values = (pool.flatten(0, 1) for pool in pools)
        output, log_totals = upstream.flash_attention(
            query.contiguous(), keys, values, self._extents, settings.scale, settings.reach.window
        )
        if settings.sinks is not None:
            # An attention sink is one more score per head in the softmax, with no value. The kernel
            # ignores it, so rescale the output. With lse = `log_totals`, the logsumexp of the
            # scores, the factor is exp(lse) / (exp(lse) + exp(sink)) = sigmoid(lse - sink).
            share_of_keys = (log_totals - settings.sinks).sigmoid()
            output = (output * share_of_keys[..., None]).to(query.dtype)
        return output[..., :value_width].contiguous()

    @functools.cached_property
    def _extents(self) -> upstream.Extents:
        """Return where each row's queries lie in the pass, and its keys in a flattened pool."""
        positions = self._flash_table[POSITIONS]
        cache_slots = self._flash_table[CACHE_SLOTS]
        left_out = self.num_decoding - len(positions)
        # Build a (3, rows) tensor: the index of each row's first query, the cache slot of its first
        # key, and its number of keys. A row's slots are contiguous, so the slot of its first key is
        # the slot of its newest token minus that token's position.
        first_queries = torch.arange(len(positions), device=self._device)
        columns = torch.stack([first_queries, cache_slots - positions, positions + 1])
        if self.prompts:
            prefill_columns = [
                (span.start - left_out, row.blocks[0] * BLOCK, len(row.tokens))
                for row, span in self.prompts.items()
            ]
            columns = torch.cat([columns, upload(np.array(prefill_columns).T, self._device)], 1)
        # Append a column with the total number of queries, which ends the last row's range.
        padded = F.pad(columns, (0, 1), value=self.input_ids.shape[1] - left_out)
        query_starts, key_starts, key_counts = padded.int()
        max_queries = max((span.stop - span.start for span in self.prompts.values()), default=1)
        return upstream.Extents(
            query_starts, key_starts, key_counts[:-1], max_queries, self._longest
        )

    def _attend_decoding(
        self, query: Tensor, pools: list[Tensor], settings: AttentionSettings
    ) -> Tensor:
        """Attend for the decoding rows without flash, on a padded copy of their keys and values."""
        cache_slots, visible = self._slots_to_gather(settings.reach)
        keys, values = (pool.flatten(0, 1)[cache_slots].transpose(1, 2) for pool in pools)
        return attend(query[:, :, None], keys, values, visible, settings)[:, :, 0]

    def _slots_to_gather(self, reach: Reach) -> tuple[Tensor, Tensor]:
        """Return the cache slots that each decoding row attends to, and a mask for the padding.

        `reach` is the layer's sliding window or chunk size, if it has one. The slots have the shape
        (rows, keys), newest token first. The mask has the shape (rows, 1, 1, keys), and is False
        for padding. Layers with the same `reach` share the result.
        """
        if reach not in self._gathers:
            positions = self._table[POSITIONS, :, None]
            cache_slots = self._table[CACHE_SLOTS, :, None]
            limits = (self._longest, reach.window, reach.chunk)  # 0 means no limit.
            max_keys = min(limit for limit in limits if limit)
            # A key's age is how many tokens it lies before the row's newest token.
            ages = torch.arange(max_keys, device=self._device)
            visible = positions - ages >= reach.first_seen(positions)
            # Point the padding at the row's own newest token. If it pointed into another row, a NaN
            # there would get through the mask.
            self._gathers[reach] = (cache_slots - ages * visible, visible[:, None, None])
        return self._gathers[reach]


class TritonPass(SpanPass):
    """A `SpanPass` that stores, and attends for the decoding rows, with our own Triton kernels.

    That attention reads the cache in place for any layer, and needs no bound on the rows' lengths.
    Flash attention would fill a whole tile of queries for each row's one token.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._flash_table = self._table[:, :0]

    def _write(self, key: Tensor, value: Tensor, pools: list[Tensor]) -> None:
        triton_kernels().store(key, value, pools, self._new_slots)

    def _attend_by_flash(
        self, query: Tensor, pools: list[Tensor], settings: AttentionSettings, value_width: int
    ) -> Tensor:
        outputs = []
        if self.num_decoding:
            unpadded = [pools[0], pools[1][..., :value_width]]
            outputs.append(self._attend_decoding(query[: self.num_decoding], unpadded, settings))
        if self.prompts:
            prompt_query = query[self.num_decoding :]
            outputs.append(super()._attend_by_flash(prompt_query, pools, settings, value_width))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _attend_decoding(
        self, query: Tensor, pools: list[Tensor], settings: AttentionSettings
    ) -> Tensor:
        kernels = triton_kernels()
        keys, values = (pool.flatten(0, 1) for pool in pools)
        scoring = kernels.KeyScoring(settings.scale, *settings.reach, settings.cap, settings.sinks)
        newest = (self._table[POSITIONS], self._table[CACHE_SLOTS])
        return kernels.attend_newest(query.to(keys.dtype), keys, values, *newest, scoring)
