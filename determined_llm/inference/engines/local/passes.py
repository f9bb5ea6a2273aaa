"""One forward pass over the KV cache, for rows of any lengths and without padding.

The model gets the new tokens of all rows end to end, as a batch of one: first a token for each row
that is answering, then the prompts of the rows that are starting. `kv_cache.py` explains positions,
places and pools.
"""

import abc
import itertools
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers.utils.generic import maybe_autocast

from determined_llm.forward.attention_layers import AttentionSettings, Reach, plain_attention
from determined_llm.inference.engines.local.kv_cache import (
    PLACES,
    POSITIONS,
    SLOTS,
    TOKENS,
    Address,
    Context,
    KVCache,
    upload,
)

_QUERIES_AT_A_TIME = 512  # This bounds the memory of plain attention, which holds all scores.


class Pass(abc.ABC):
    """Holds the inputs of one forward pass, and serves as the attention of each layer in turn.

    `table` describes the answering rows, as `table_of` does, and lies on the device. If no row is
    starting, the pass reads nothing else from the host, so that a CUDA graph can replay it.
    """

    def __init__(self, cache: KVCache, table: Tensor, starting: Sequence[Context]) -> None:
        self._cache = cache
        self._table = table
        self._device = table.device
        self._layer_numbers = itertools.count()
        # What one layer has worked out, and the later layers use again.
        self._pools_by_key = WeakIdKeyDictionary()
        self._visible: dict[tuple[Context, Reach], Tensor] = {}
        self._whole_addresses: dict[Context, Address] = {}

        self.answering = table.shape[1]
        """The number of answering rows, whose tokens come first."""
        self.prompts = _spans_of_prompts(starting, self.answering)
        """Where each starting row's new tokens lie in the pass. A twin has none."""
        self.logits_to_keep: Tensor | int = 0
        """The tokens whose logits are needed: each row's last, and a tree's. 0 stands for all."""
        lines = table[:SLOTS]
        if starting:
            of_prompts = np.concatenate([_lines_of(row) for row in self.prompts], 1)
            lines = torch.cat([lines, upload(of_prompts, self._device)], 1)
            self.logits_to_keep = upload(self._tokens_with_logits(starting), self._device)
        self.input_ids = lines[TOKENS][None]
        self.position_ids = lines[POSITIONS][None]
        self._new_address = cache.address(lines[PLACES])

        borrowers = [row for row in starting if row.cached]
        self._copy_from = self._address([row.sources(row.cached) for row in borrowers])
        self._copy_to = self._address([row.places(0, row.cached) for row in borrowers])

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings
    ) -> Tensor:
        """Store the next layer's keys and values, and attend.

        The arguments have the shape (1, heads, tokens, width), and the result has the shape
        (1, tokens, heads, width). In all other methods, they are (tokens, heads, width).
        """
        query = query[0].transpose(0, 1).to(value.dtype)
        new = [each[0].transpose(0, 1).to(value.dtype) for each in (key, value)]
        if (
            key not in self._pools_by_key
        ):  # Later layers may share an earlier one's keys and values.
            self._pools_by_key[key] = self._store(*new)
        return self._attend(query, new, self._pools_by_key[key], settings)[None]

    def _tokens_with_logits(self, starting: Sequence[Context]) -> list[int]:
        indices = list(range(self.answering))
        for row in starting:
            end = self.prompts[row.twin or row].stop
            tree_tokens = len(row.tokens) - row.trunk
            indices += range(end - tree_tokens - 1, end)
        return indices

    def _address(self, places: list[np.ndarray]) -> Address:
        if not places:
            return ()
        return self._cache.address(upload(np.concatenate(places), self._device))

    def _store(self, key: Tensor, value: Tensor) -> list[Tensor]:
        """Write the new tokens to the next layer's pools, copy borrowed ones, and return the pools.

        The copy comes second, because the lender may be starting in this same pass.
        """
        pools = self._cache.pools(next(self._layer_numbers), key, value)
        for pool, new in zip(pools, (key, value), strict=True):
            pool[self._new_address] = new.to(pool.dtype)
            if self._copy_to:
                pool[self._copy_to] = pool[self._copy_from]
        return pools

    def _attend(
        self, query: Tensor, new: list[Tensor], pools: list[Tensor], settings: AttentionSettings
    ) -> Tensor:
        """Attend for every token of the pass. `new` holds the pass's own keys and values."""
        outputs = []
        if self.answering:
            outputs.append(self._attend_answering(query[: self.answering], pools, settings))
        for row, span in self.prompts.items():
            if row.cached:
                address = self._whole_address(row)
                seen = [pool[address].to(query.dtype) for pool in pools]
            else:
                seen = [each[span] for each in new]
            outputs.append(self._attend_prompt(row, query[span], seen, settings))
        return torch.cat(outputs) if self.prompts else outputs[0]

    @abc.abstractmethod
    def _attend_answering(
        self, query: Tensor, pools: list[Tensor], settings: AttentionSettings
    ) -> Tensor:
        """Attend for all answering rows at once. `query` has one token of each."""

    def _attend_prompt(
        self, row: Context, query: Tensor, seen: list[Tensor], settings: AttentionSettings
    ) -> Tensor:
        """Attend for a starting row's new tokens. `seen` has all the row's keys and values."""
        count = len(query)
        length = len(row.tokens)
        sees_all = not any(0 < limit < length for limit in settings.reach)
        if settings.suits_sdpa and sees_all and not row.tree and count > length / 2:
            # With idle queries for the borrowed tokens, the causal kernel skips half the work.
            visible = None
            if row.cached:
                query = F.pad(query, (0, 0, 0, 0, row.cached, 0))
        else:
            visible = self._visibility(row, settings.reach)
        query, key, value = (each.transpose(0, 1)[None] for each in (query, *seen))
        return attend(query, key, value, visible, settings)[0].transpose(0, 1)[-count:]

    def _whole_address(self, row: Context) -> Address:
        if row not in self._whole_addresses:
            self._whole_addresses[row] = self._address([row.places(0, len(row.tokens))])
        return self._whole_addresses[row]

    def _visibility(self, row: Context, reach: Reach) -> Tensor:
        """Return which tokens each new token of a starting row sees, as (1, 1, new, all)."""
        if (row, reach) not in self._visible:
            positions = upload(row.positions(), self._device)
            asking = positions[row.cached :, None]
            visible = (positions <= asking) & (positions >= reach.first_seen(asking))
            if row.tree:
                nodes = row.tree.size
                visible[-nodes:, -nodes:] &= upload(row.tree.ancestry, self._device)
            self._visible[row, reach] = visible[None, None]
        return self._visible[row, reach]


def _spans_of_prompts(starting: Sequence[Context], first_index: int) -> dict[Context, slice]:
    spans = {}
    start = first_index
    for row in starting:
        if not row.twin:
            end = start + len(row.tokens) - row.cached
            spans[row] = slice(start, end)
            start = end
    return spans


def _lines_of(row: Context) -> np.ndarray:
    """Return the tokens, positions and places of a starting row's new tokens, as (3, tokens)."""
    new = slice(row.cached, None)
    places = row.places(row.cached, len(row.tokens))
    return np.array([row.tokens[new], row.positions()[new], places])


def attend(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, settings: AttentionSettings
) -> Tensor:
    """Attend under a mask, with torch's kernel if the layer has no soft cap and no sinks.

    The tensors and the result have the shape (rows, heads, tokens, width). `visible` has the shape
    (rows, 1, queries, keys). None stands for a causal mask, and needs `settings.suits_sdpa`.
    """
    if not settings.suits_sdpa:
        assert visible is not None
        return _attend_plainly(query, key, value, visible, settings)
    output_shape = (*query.shape[:3], -1)
    key_heads = key.shape[1]
    if visible is not None and query.shape[2] == 1:
        # Heads that share keys pose as the queries of one head, which reads those keys once.
        query = query.reshape(len(query), key_heads, -1, query.shape[3])
    output = F.scaled_dot_product_attention(
        query,
        key,
        value,
        visible,
        is_causal=visible is None,
        scale=settings.scale,
        enable_gqa=query.shape[1] != key_heads,
    )
    return output.reshape(output_shape)


def _attend_plainly(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, settings: AttentionSettings
) -> Tensor:
    """Attend in fp32, a few queries at a time."""
    key = key.float()
    value = value.float()
    queries = query.split(_QUERIES_AT_A_TIME, 2)
    masks = visible.split(_QUERIES_AT_A_TIME, 2)
    with maybe_autocast(query.device.type, enabled=False):
        outputs = [
            plain_attention(part, key, value, mask, settings)
            for part, mask in zip(queries, masks, strict=True)
        ]
    return torch.cat(outputs, 2).to(query.dtype)
