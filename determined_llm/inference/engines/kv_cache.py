"""Keys and values in blocks, and attention over them for rows of any lengths.

The model gets the new tokens of all rows end to end: first one for each row that is answering,
then the prompts of rows that are starting.
"""

import dataclasses
import heapq
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

_BLOCK = 32
_GROWTH = 1.5


@dataclasses.dataclass(eq=False)
class Context:
    """One row's tokens. The first `known` have their keys and values in `blocks`."""

    tokens: list[int]
    known: int = 0
    blocks: list[int] = dataclasses.field(default_factory=list)
    borrowed: np.ndarray | None = None
    """For a starting row, where another's equal first tokens lie."""

    def places(self, start: int, end: int) -> np.ndarray:
        at = np.arange(start, end)
        return np.asarray(np.asarray(self.blocks)[at // _BLOCK] * _BLOCK + at % _BLOCK)

    def sources(self, count: int) -> np.ndarray:
        """Where its first tokens can be copied from in the coming pass."""
        if self.borrowed is None:
            return self.places(0, count)
        return np.concatenate([self.borrowed[:count], self.places(self.known, count)])


class Cache:
    def __init__(self) -> None:
        self._layers: list[list[torch.Tensor]] = []
        self._free: list[int] = []
        self._size = 0

    def make_room(self, row: Context) -> None:
        while len(row.blocks) * _BLOCK < len(row.tokens):
            if not self._free:
                self._free.append(self._size)
                self._size += 1
            row.blocks.append(heapq.heappop(self._free))  # The lowest, to keep those in use dense.

    def release(self, row: Context) -> None:
        for block in row.blocks:
            heapq.heappush(self._free, block)
        row.blocks = []

    def bytes_per_token(self) -> int:
        return sum(pool[0].nbytes // _BLOCK for layer in self._layers for pool in layer)

    def pools(self, layer: int, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
        """Each is [blocks, heads, tokens, width]. In memory, a block's keys lie transposed."""
        if layer == len(self._layers):
            self._layers.append(
                [x.new_empty(0, x.shape[1], _BLOCK, x.shape[2]) for x in (key, value)]
            )
        pools = self._layers[layer]
        if len(pools[0]) < self._size:
            size, heads = int(self._size * _GROWTH), key.shape[1]
            # Zeros, because a masked place still enters a product.
            keys = key.new_zeros(size, heads, key.shape[2], _BLOCK).mT
            values = value.new_zeros(size, heads, _BLOCK, value.shape[2])
            keys[: len(pools[0])], values[: len(pools[1])] = pools
            pools[:] = keys, values
        return pools


class Pass:
    """One forward pass. It is the attention function of every layer, in their order."""

    def __init__(
        self,
        cache: Cache,
        answering: Sequence[Context],
        starting: Sequence[Context],
        device: torch.device,
    ) -> None:
        self._cache, self._device, self._starting = cache, device, starting
        self._answering = answering
        self._layer = itertools.count()
        self.calls: list[dict[str, Any]] = []
        rows = [*answering, *starting]
        for row in rows:
            cache.make_room(row)
        spans = [(row.known, len(row.tokens)) for row in rows]
        self.input_ids = self._tensor([t for row in rows for t in row.tokens[row.known :]])[None]
        self.position_ids = self._tensor(np.concatenate([np.arange(*span) for span in spans]))[None]
        self.last = self._tensor(np.cumsum([end - start for start, end in spans]) - 1)
        self._new = self._address(
            [row.places(*span) for row, span in zip(rows, spans, strict=True)]
        )
        borrowers = [row for row in starting if row.known]
        self._lent = self._address([row.sources(row.known) for row in borrowers])
        self._copies = self._address([row.places(0, row.known) for row in borrowers])
        self._whole = {row: self._address([row.places(0, len(row.tokens))]) for row in borrowers}
        self._masks: dict[int | None, torch.Tensor] = {}
        self._bags: dict[torch.Size, torch.Tensor] = {}
        if answering:
            self._plan_answering()

    def _tensor(self, values: object) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.int64).to(self._device, non_blocking=True)

    def _address(self, places: list[np.ndarray]) -> tuple[Any, ...]:
        if not places:
            return ()
        joined = np.concatenate(places)
        return self._tensor(joined // _BLOCK), slice(None), self._tensor(joined % _BLOCK)

    def _plan_answering(self) -> None:
        rows = self._answering
        blocks = np.concatenate([row.blocks for row in rows])
        owners = np.repeat(np.arange(len(rows)), [len(row.blocks) for row in rows])
        newest = np.concatenate([row.known - _BLOCK * np.arange(len(row.blocks)) for row in rows])
        self._blocks: Any = self._tensor(blocks)
        if (span := int(blocks.max()) + 1) < 3 * len(blocks):
            # Reading a few idle blocks in place costs less than gathering the others.
            self._blocks, dense = slice(span), np.array([[0], [-1]]).repeat(span, 1)
            dense[:, blocks] = owners, newest
            owners, newest = dense
        self._owners = self._tensor(owners)
        self._ages = self._tensor(newest[:, None] - np.arange(_BLOCK))

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any
    ) -> torch.Tensor:
        self.calls.append(options)
        query, key, value = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
        scale = options.get("scaling") or query.shape[2] ** -0.5
        window = options.get("sliding_window")
        pools = self._cache.pools(next(self._layer), key, value)
        for pool, new in zip(pools, (key, value), strict=True):
            pool[self._new] = new
            if self._copies:
                pool[self._copies] = pool[self._lent]
        at = len(self._answering)
        outputs = [self._attend_blocks(query[:at] * scale, pools, window)] if at else []
        for row in self._starting:
            mine = slice(at, at := at + len(row.tokens) - row.known)
            seen = (
                [pool[self._whole[row]] for pool in pools]
                if row.known
                else [key[mine], value[mine]]
            )
            outputs.append(_attend_prompt(query[mine], seen, scale, window))
        return torch.cat(outputs)[None]

    def _attend_blocks(
        self, query: torch.Tensor, pools: list[torch.Tensor], window: int | None
    ) -> torch.Tensor:
        """Each block is attended by its owner, and a row's blocks share one softmax."""
        keys, values = (pool[self._blocks] for pool in pools)
        if window not in self._masks:
            hidden = (self._ages < 0) | (self._ages >= (window or 2**62))
            self._masks[window] = torch.where(hidden, -torch.inf, 0.0)[:, None, None]
        owners = self._owners
        grouped = query.unflatten(1, (keys.shape[1], -1))  # Heads that share keys read them once.
        scores = self._product(grouped[owners], keys.mT).float().add_(self._masks[window])
        peaks = scores.amax(3)
        top = peaks.new_full(grouped.shape[:3], -torch.inf)
        top.scatter_reduce_(0, owners[:, None, None].expand_as(peaks), peaks, "amax")
        weights = scores.sub_(top[owners, ..., None]).exp_()
        totals = torch.zeros_like(top).index_add_(0, owners, weights.sum(3))
        parts = self._product(weights.to(values.dtype), values).float()
        sums = parts.new_zeros(len(query), *parts.shape[1:]).index_add_(0, owners, parts)
        return (sums / totals[..., None]).flatten(1, 2).to(query.dtype)

    def _product(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        """`left @ right`. A CPU is far quicker at weighted sums of rows than at tiny products."""
        if not (left.is_cpu and left.dtype == right.dtype == torch.float32):
            return left @ right
        rows, inner = right.flatten(0, 2), left.shape[3]
        if left.shape not in self._bags:
            indices = torch.arange(len(rows), dtype=torch.int32).view(*left.shape[:2], 1, inner)
            self._bags[left.shape] = indices.expand_as(left).reshape(-1, inner)
        sums = F.embedding_bag(
            self._bags[left.shape], rows, mode="sum", per_sample_weights=left.reshape(-1, inner)
        )
        return sums.view(*left.shape[:3], -1)


def _attend_prompt(
    query: torch.Tensor, seen: list[torch.Tensor], scale: float, window: int | None
) -> torch.Tensor:
    new, length, mask = len(query), len(seen[0]), None
    windowed = window and window < length
    if length > new > length / 2 and not windowed:
        # With idle queries for the borrowed tokens, the causal kernel skips half the work.
        return _attend_prompt(F.pad(query, (0, 0, 0, 0, length - new, 0)), seen, scale, None)[-new:]
    if new < length or windowed:
        mask = query.new_ones(new, length, dtype=torch.bool).tril(length - new)
        mask = mask.triu(length - new + 1 - (window or length))
    query, key, value = (x.transpose(0, 1)[None] for x in (query, *seen))
    output = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )
    return output[0].transpose(0, 1)
