"""The cache on an accelerator: a row holds adjacent blocks, so one kernel can attend for all rows.

A pass of answering rows depends on the host only through their table and a bound on their lengths,
which lets a graph replay it.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from determined_llm.forward.attention_kernels import SDPA_BACKENDS
from determined_llm.forward.reach import Reach
from determined_llm.inference.engines.local import upstream
from determined_llm.inference.engines.local.attention import Kind, attend, first_seen
from determined_llm.inference.engines.local.kv_cache import (
    BLOCK,
    Address,
    Cache,
    Context,
    Pass,
    upload,
)

_GROWTH = 2
FLASH_TYPES = (torch.bfloat16, torch.float16)
_FLASH_WIDTHS = range(8, 257, 8)


class SpanCache(Cache):
    """Block 0 is nobody's. The idle rows that fill a graph's batch write there."""

    def __init__(self, max_blocks: float) -> None:
        super().__init__(max_blocks)
        self._taken = bytearray([1])

    def _first_fit(self, row: Context) -> int:
        start = self._taken.find(bytes(row.blocks_needed))
        return start if start > 0 else self._taken.rfind(1) + 1

    def has_room(self, row: Context) -> bool:
        return self._first_fit(row) + row.blocks_needed <= self.max_blocks

    def make_room(self, row: Context) -> None:
        if not row.blocks:
            end = (start := self._first_fit(row)) + row.blocks_needed
            self._taken[start:end] = [1] * row.blocks_needed
            row.blocks = list(range(start, end))
            self._grow_to(end, _GROWTH)

    def release(self, row: Context) -> None:
        self._taken[row.blocks[0] : row.blocks[-1] + 1] = bytes(len(row.blocks))
        row.blocks = []

    def address(self, places: Tensor) -> Address:
        return places // BLOCK, places % BLOCK

    def _new_pools(self, key: Tensor, value: Tensor) -> list[Tensor]:
        """Each is [blocks, tokens, heads, width]."""
        return [x.new_zeros(self.capacity, BLOCK, *x.shape[1:]) for x in (key, value)]


class SpanPass(Pass):
    def __init__(
        self, cache: Cache, table: Tensor, starting: Sequence[Context], longest: int, flash: bool
    ) -> None:
        """No row has more than `longest` tokens."""
        super().__init__(cache, table, starting)
        self._longest, self._flash = longest, flash
        self._has_trees = any(row.tree for row in starting)
        self._gathers: dict[Reach, tuple[Tensor, Tensor]] = {}
        self.gathering_layers = 0

    def _fits_flash(self, key: Tensor, value: Tensor) -> bool:
        width = key.shape[-1]
        has_shape = width in _FLASH_WIDTHS and value.shape[-1] <= width
        return self._flash and has_shape and key.dtype in FLASH_TYPES

    def _store(self, key: Tensor, value: Tensor) -> list[Tensor]:
        if self._fits_flash(key, value) and (lack := key.shape[2] - value.shape[2]):
            value = F.pad(value, (0, lack))  # Latent attention's values are narrower than its keys.
        return super()._store(key, value)

    def _attend(self, query: Tensor, new: list[Tensor], pools: list[Tensor], kind: Kind) -> Tensor:
        width = new[1].shape[2]
        if not self._fits_flash(*new) or kind.cap or kind.reach.chunk or self._has_trees:
            self.gathering_layers += 1
            with sdpa_kernel(SDPA_BACKENDS):
                return super()._attend(query, new, [pools[0], pools[1][..., :width]], kind)
        keys, values = (pool.flatten(0, 1) for pool in pools)
        output, totals = upstream.flash_attention(
            query.contiguous(), keys, values, self._extents, kind.scale, kind.reach.window
        )
        if kind.sinks is not None:
            output = (output * (totals - kind.sinks).sigmoid()[..., None]).to(query.dtype)
        return output[..., :width].contiguous()

    @functools.cached_property
    def _extents(self) -> upstream.Extents:
        _, positions, places, _ = self._table
        firsts = torch.arange(self.answering, device=self._device)
        lines = torch.stack([firsts, places - positions, positions + 1])
        if self.prompts:
            more = [(s.start, r.blocks[0] * BLOCK, len(r.tokens)) for r, s in self.prompts.items()]
            lines = torch.cat([lines, upload(np.array(more).T, self._device)], 1)
        queries, keys, counts = F.pad(lines, (0, 1), value=self.input_ids.shape[1]).int()
        most = max((mine.stop - mine.start for mine in self.prompts.values()), default=1)
        return upstream.Extents(queries, keys, counts[:-1], most, self._longest)

    def _attend_answering(self, query: Tensor, pools: list[Tensor], kind: Kind) -> Tensor:
        """On a copy of what each row can see, padded to one length."""
        places, visible = self._gather(kind.reach)
        keys, values = (pool.flatten(0, 1)[places].transpose(1, 2) for pool in pools)
        return attend(query[:, :, None], keys, values, visible, kind)[:, :, 0]

    def _gather(self, reach: Reach) -> tuple[Tensor, Tensor]:
        if reach not in self._gathers:
            _, positions, places, _ = self._table[..., None]
            ages = torch.arange(min(filter(None, [self._longest, *reach])), device=self._device)
            visible = positions - ages >= first_seen(reach, positions)
            # Padding repeats the row's own token, so that not even a NaN crosses between rows.
            self._gathers[reach] = places - ages * visible, visible[:, None, None]
        return self._gathers[reach]
