"""Decoding on an accelerator: the layout of its KV cache, its attention, and CUDA graphs.

A row holds a span of adjacent blocks, so that one kernel can attend for all rows. A pass in which
no row starts depends on the host only through the table of rows and a bound on their lengths. A
captured graph can therefore replay it, which spares the host a launch for every operation.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from determined_llm.forward.attention_kernels import SDPA_BACKENDS
from determined_llm.forward.attention_layers import AttentionSettings, Reach
from determined_llm.inference.engines.local import upstream
from determined_llm.inference.engines.local.kv_cache import (
    BLOCK,
    PLACES,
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
    """A `KVCache` in which a row gets all the blocks that it may need at once, side by side.

    Block 0 is nobody's. The idle rows that fill up a graph's batch write there.
    """

    def __init__(self, max_blocks: float) -> None:
        super().__init__(max_blocks)
        self._taken = bytearray([1])  # A byte for each block, which is 0 if the block is free.

    def has_room(self, row: Context) -> bool:
        """Return whether a long enough span of free blocks lies within `max_blocks`."""
        return self._first_fit(row) + row.blocks_needed <= self.max_blocks

    def make_room(self, row: Context) -> None:
        """Give a new row the first span that is long enough. It never needs more."""
        if not row.blocks:
            start = self._first_fit(row)
            end = start + row.blocks_needed
            self._taken[start:end] = [1] * row.blocks_needed
            row.blocks = list(range(start, end))
            self._grow_to(end, _GROWTH)

    def release(self, row: Context) -> None:
        """Take the row's span back."""
        self._taken[row.blocks[0] : row.blocks[-1] + 1] = bytes(len(row.blocks))
        row.blocks = []

    def address(self, places: Tensor) -> Address:
        """Return the index of these places in a pool of shape (blocks, tokens, heads, width)."""
        return places // BLOCK, places % BLOCK

    def _first_fit(self, row: Context) -> int:
        """Return where the first gap that fits the row begins, or else the end of all spans."""
        start = self._taken.find(bytes(row.blocks_needed))
        return start if start > 0 else self._taken.rfind(1) + 1

    def _new_pools(self, key: Tensor, value: Tensor) -> list[Tensor]:
        return [each.new_zeros(self.capacity, BLOCK, *each.shape[1:]) for each in (key, value)]


class SpanPass(Pass):
    """A `Pass` over a `SpanCache`, in which no row has more than `longest` tokens.

    With `flash`, each layer that suits the flash kernel attends in one call. The other layers
    gather a padded copy of each row's keys and values.
    """

    def __init__(
        self,
        cache: KVCache,
        table: Tensor,
        starting: Sequence[Context],
        longest: int,
        *,
        flash: bool,
    ) -> None:
        super().__init__(cache, table, starting)
        self._longest = longest
        self._flash = flash
        self._has_trees = any(row.tree for row in starting)
        self._gathers: dict[Reach, tuple[Tensor, Tensor]] = {}
        self.gathering_layers = 0
        """How many layers have so far gone without the flash kernel."""

    def _fits_flash(self, key: Tensor, value: Tensor) -> bool:
        width = key.shape[-1]
        has_shape = width in _FLASH_WIDTHS and value.shape[-1] <= width
        return self._flash and has_shape and key.dtype in FLASH_TYPES

    def _store(self, key: Tensor, value: Tensor) -> list[Tensor]:
        # Latent attention's values are narrower than its keys, and the kernel takes one width.
        missing_width = key.shape[2] - value.shape[2]
        if missing_width and self._fits_flash(key, value):
            value = F.pad(value, (0, missing_width))
        return super()._store(key, value)

    def _attend(
        self, query: Tensor, new: list[Tensor], pools: list[Tensor], settings: AttentionSettings
    ) -> Tensor:
        value_width = new[1].shape[2]
        needs_scores_or_mask = settings.cap or settings.reach.chunk or self._has_trees
        if needs_scores_or_mask or not self._fits_flash(*new):
            self.gathering_layers += 1
            unpadded = [pools[0], pools[1][..., :value_width]]
            with sdpa_kernel(SDPA_BACKENDS):
                return super()._attend(query, new, unpadded, settings)
        keys, values = (pool.flatten(0, 1) for pool in pools)
        output, log_totals = upstream.flash_attention(
            query.contiguous(), keys, values, self._extents, settings.scale, settings.reach.window
        )
        if settings.sinks is not None:
            share_of_keys = (log_totals - settings.sinks).sigmoid()
            output = (output * share_of_keys[..., None]).to(query.dtype)
        return output[..., :value_width].contiguous()

    @functools.cached_property
    def _extents(self) -> upstream.Extents:
        """Return where each row's queries lie in the pass, and its keys in a flattened pool."""
        positions = self._table[POSITIONS]
        places = self._table[PLACES]
        # A column for each row: its first query, its first key, and its number of keys.
        first_queries = torch.arange(self.answering, device=self._device)
        columns = torch.stack([first_queries, places - positions, positions + 1])
        if self.prompts:
            of_prompts = [
                (span.start, row.blocks[0] * BLOCK, len(row.tokens))
                for row, span in self.prompts.items()
            ]
            columns = torch.cat([columns, upload(np.array(of_prompts).T, self._device)], 1)
        # The kernel wants a last column, which says where the queries end.
        padded = F.pad(columns, (0, 1), value=self.input_ids.shape[1])
        query_starts, key_starts, key_counts = padded.int()
        max_queries = max((span.stop - span.start for span in self.prompts.values()), default=1)
        return upstream.Extents(
            query_starts, key_starts, key_counts[:-1], max_queries, self._longest
        )

    def _attend_answering(
        self, query: Tensor, pools: list[Tensor], settings: AttentionSettings
    ) -> Tensor:
        """Attend on a copy of what each row can see, padded to one length."""
        places, visible = self._places_to_gather(settings.reach)
        keys, values = (pool.flatten(0, 1)[places].transpose(1, 2) for pool in pools)
        return attend(query[:, :, None], keys, values, visible, settings)[:, :, 0]

    def _places_to_gather(self, reach: Reach) -> tuple[Tensor, Tensor]:
        """Return each row's places, newest first, and a mask that hides the padding among them."""
        if reach not in self._gathers:
            positions = self._table[POSITIONS, :, None]
            places = self._table[PLACES, :, None]
            most_seen = min(limit for limit in (self._longest, *reach) if limit)
            ages = torch.arange(most_seen, device=self._device)
            visible = positions - ages >= reach.first_seen(positions)
            # Padding repeats the row's own token, so that not even a NaN crosses between rows.
            self._gathers[reach] = (places - ages * visible, visible[:, None, None])
        return self._gathers[reach]


def power_of_two(least: int) -> int:
    """Return the smallest power of two that is not below `least`."""
    return 1 << (least - 1).bit_length()


class _Capture(NamedTuple):
    """A captured step, with the tensors that each replay reads and writes."""

    graph: "torch.cuda.CUDAGraph"
    table: Tensor
    logits: Tensor


class Graphs:
    """Runs decoding steps as CUDA graphs, capturing one for each batch size and bound on lengths.

    The graphs hold the addresses of the cache's pools, so this object must go when a pool grows.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._captures: dict[tuple[int, int], _Capture] = {}
        self._memory = torch.cuda.graph_pool_handle()

    def run(self, step: Callable[[Tensor], Tensor], table: np.ndarray, longest: int) -> Tensor:
        """Return the logits that `step` gives for a table of rows of at most `longest` tokens.

        `step` is called only if a graph must be captured. The result is valid until the next call.
        """
        rows = table.shape[1]
        # As rows finish, idle ones in a larger graph cost less than capturing another.
        sizes = [size for size, bound in self._captures if size >= rows and bound == longest]
        size = min(sizes, default=power_of_two(rows))
        padded = np.pad(table, ((0, 0), (0, size - rows)))
        capture = self._captures.get((size, longest))
        if capture:
            capture.table.copy_(torch.from_numpy(padded), non_blocking=True)
            capture.graph.replay()
            return capture.logits[:rows]

        on_device = upload(padded, self._device)
        stream = _side_stream(self._device)
        # A capture runs nothing, so the rehearsal that it needs serves as this step.
        with _rehearsing(stream):
            logits = step(on_device)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._memory, stream, capture_error_mode="thread_local"):
            replayed_logits = step(on_device)
        self._captures[size, longest] = _Capture(graph, on_device, replayed_logits)
        return logits[:rows]


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream to capture on. There is only one, as cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _rehearsing(stream: torch.cuda.Stream) -> Iterator[None]:
    """Run a block on `stream`, and raise if it waits for the device.

    The error does no harm here, while in a capture it might.
    """
    mode = torch.cuda.get_sync_debug_mode()
    stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.current_stream().wait_stream(stream)
