"""One forward pass over the KV cache, for rows (sequences) of any lengths and without padding.

The model gets the new tokens of all rows concatenated, as a batch of one: first one token for each
decoding row, then the uncached prompt tokens of each prefilling row.

A *position* is a token's index in its row, and a *cache slot* is where its key and value are
stored. A *pool* is the tensor of all cached keys, or all cached values, of one layer. In shapes,
*width* is the head dimension. A prefilling row may *borrow* a prefix, which is then copied from
another row's cache slots. It may also have a *twin*, an identical row in the same pass whose
results it reuses, or end in a *tree*, a trie of answers to score. `kv_cache.Context` has the
details.
"""

import abc
import functools
import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.utils.weak import WeakIdKeyDictionary
from transformers.utils.generic import maybe_autocast

from determined_llm.forward.attention_kernels import SDPA_BACKENDS
from determined_llm.forward.attention_layers import AttentionSettings, Reach, plain_attention
from determined_llm.inference.engines.local.kv_cache import (
    CACHE_SLOTS,
    ROTARY_POSITIONS,
    STATE_SLOTS,
    TOKENS,
    Address,
    Context,
    KVCache,
    upload,
)

# Plain attention materializes all scores, so it runs on this many queries at a time.
_QUERIES_AT_A_TIME = 512

PictureRuns = Mapping[Context, Sequence[tuple[int, int]]]
"""For each prefilling row, the start and end of each run of new tokens that a picture fills."""


class Pass(abc.ABC):
    """Holds the inputs of one forward pass, and serves as the attention of each layer in turn.

    `table` is the decode table on the device, of shape (5, decoding rows), which describes each
    row's newest token (see `table_of`). `prefilling` holds the rows that prefill. A decode-only
    pass reads nothing but the table, so that a CUDA graph can replay it.

    Call the model with `input_ids` and `position_ids`, both (1, tokens), and `logits_to_keep`.
    """

    def __init__(self, cache: KVCache, table: Tensor, prefilling: Sequence[Context]) -> None:
        self._cache = cache
        self._table = table
        self._device = table.device
        self._layer_numbers = itertools.count()
        # These cache results that one layer computes and later layers reuse.
        self._pools_by_key = WeakIdKeyDictionary()
        self._visible: dict[tuple[Context, Reach], Tensor] = {}
        self._prefix_addresses: dict[Context, Address] = {}

        self.num_decoding = table.shape[1]
        """The number of decoding rows. Their tokens come first in the pass."""
        self.prompts = _spans_of_prompts(prefilling, self.num_decoding)
        """The slice of the pass's tokens for each prefilling row. Rows with a twin are left out."""
        self.logits_to_keep: Tensor | int = 0
        """The indices of the tokens whose logits are needed, or 0 for all tokens.

        These are each row's last token or, with a tree, the last prompt token and the tree's
        tokens.
        """
        # The table's first four rows, for all tokens.
        inputs = table[:STATE_SLOTS]
        if prefilling:
            prefill_inputs = np.concatenate([_prefill_inputs_of(row) for row in self.prompts], 1)
            inputs = torch.cat([inputs, upload(prefill_inputs, self._device)], 1)
            self.logits_to_keep = upload(self._tokens_with_logits(prefilling), self._device)
        self.input_ids = inputs[TOKENS][None]
        self.position_ids = inputs[ROTARY_POSITIONS][None]
        self._new_slots = inputs[CACHE_SLOTS]

        borrowers = [row for row in prefilling if row.cached]
        self._copy_from = self._address([row.sources(row.cached) for row in borrowers])
        self._copy_to = self._address([row.cache_slots(0, row.cached) for row in borrowers])

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        settings: AttentionSettings,
        picture_runs: PictureRuns | None = None,
    ) -> Tensor:
        """Store the next layer's keys and values, and attend.

        The arguments have the shape (1, heads, tokens, width), and the result has the shape
        (1, tokens, heads, width). The other methods all use (tokens, heads, width). Pass
        `picture_runs` if this layer lets a picture's token see the picture's later tokens.
        """
        query = query[0].transpose(0, 1).to(value.dtype)
        new = [each[0].transpose(0, 1).to(value.dtype) for each in (key, value)]
        # Store each key tensor only once. Some layers reuse an earlier layer's keys and values.
        if key not in self._pools_by_key:
            self._pools_by_key[key] = self._store(*new)
        pools = self._pools_by_key[key]
        output = self._attend(query, new, pools, settings)
        for row, runs in (picture_runs or {}).items():
            first = self.prompts[row].start - row.cached
            for start, end in runs:
                run = slice(first + start, first + end)
                whole = self._attend_whole_run(row, end, query[run], pools, settings)
                output[run] = whole[..., : output.shape[2]]  # A pool's values may be padded.
        return output[None]

    def _attend_whole_run(
        self,
        row: Context,
        end: int,
        query: Tensor,
        pools: list[Tensor],
        settings: AttentionSettings,
    ) -> Tensor:
        """Attend for a run of a row's tokens that ends at `end`. Each of them sees all of the run.

        This replaces the run's causal result, so that the kernels need no mask for pictures.
        """
        address = self._address([row.cache_slots(0, end)])
        positions = torch.arange(end, device=self._device)
        visible = positions >= settings.reach.first_seen(positions[-len(query) :, None])
        seen = [pool[address].to(query.dtype) for pool in pools]
        query, key, value = (each.transpose(0, 1)[None] for each in (query, *seen))
        with sdpa_kernel(SDPA_BACKENDS):
            return attend(query, key, value, visible[None, None], settings)[0].transpose(0, 1)

    def _tokens_with_logits(self, prefilling: Sequence[Context]) -> list[int]:
        indices = list(range(self.num_decoding))
        for row in prefilling:
            end = self.prompts[row.twin or row].stop
            tree_tokens = len(row.tokens) - row.trunk
            indices += range(end - tree_tokens - 1, end)
        return indices

    def _address(self, cache_slots: list[np.ndarray]) -> Address:
        if not cache_slots:
            return ()
        return self._cache.address(upload(np.concatenate(cache_slots), self._device))

    def _store(self, key: Tensor, value: Tensor) -> list[Tensor]:
        """Write the new tokens to the next layer's pools, copy borrowed ones, and return the pools.

        The copy comes second, because the row that is copied from may prefill in this same pass.
        """
        pools = self._cache.pools(next(self._layer_numbers), key, value)
        self._write(key, value, pools)
        if self._copy_to:
            for pool in pools:
                pool[self._copy_to] = pool[self._copy_from]
        return pools

    def _write(self, key: Tensor, value: Tensor, pools: list[Tensor]) -> None:
        for pool, new in zip(pools, (key, value), strict=True):
            pool[self._new_address] = new.to(pool.dtype)

    @functools.cached_property
    def _new_address(self) -> Address:
        return self._cache.address(self._new_slots)

    def _attend(
        self, query: Tensor, new: list[Tensor], pools: list[Tensor], settings: AttentionSettings
    ) -> Tensor:
        """Attend for every token of the pass. `new` holds the pass's own keys and values."""
        outputs = []
        if self.num_decoding:
            outputs.append(self._attend_decoding(query[: self.num_decoding], pools, settings))
        for row, span in self.prompts.items():
            seen = [each[span] for each in new]
            if row.cached:
                address = self._prefix_address(row)
                prefix = [pool[address].to(query.dtype) for pool in pools]
                seen = [torch.cat(parts) for parts in zip(prefix, seen, strict=True)]
            outputs.append(self._attend_prompt(row, query[span], seen, settings))
        return torch.cat(outputs) if self.prompts else outputs[0]

    @abc.abstractmethod
    def _attend_decoding(
        self, query: Tensor, pools: list[Tensor], settings: AttentionSettings
    ) -> Tensor:
        """Attend for all decoding rows at once. `query` holds one token for each row."""

    def _attend_prompt(
        self, row: Context, query: Tensor, seen: list[Tensor], settings: AttentionSettings
    ) -> Tensor:
        """Attend for a prefilling row's new tokens. `seen` has all the row's keys and values."""
        count = len(query)
        length = len(row.tokens)
        # `reach` holds the layer's sliding window and chunk size, where 0 means no limit.
        sees_all = not any(0 < limit < length for limit in settings.reach)
        if settings.suits_sdpa and sees_all and not row.tree and count > length / 2:
            # Use the causal kernel, which skips half the work of a masked one. It needs one query
            # per key, so prepend dummy queries for the borrowed tokens.
            visible = None
            if row.cached:
                query = F.pad(query, (0, 0, 0, 0, row.cached, 0))
        else:
            visible = self._visibility(row, settings.reach)
        query, key, value = (each.transpose(0, 1)[None] for each in (query, *seen))
        return attend(query, key, value, visible, settings)[0].transpose(0, 1)[-count:]

    def _prefix_address(self, row: Context) -> Address:
        if row not in self._prefix_addresses:
            self._prefix_addresses[row] = self._address([row.cache_slots(0, row.cached)])
        return self._prefix_addresses[row]

    def _visibility(self, row: Context, reach: Reach) -> Tensor:
        """Return a prefilling row's boolean attention mask, as (1, 1, new tokens, all tokens)."""
        if (row, reach) not in self._visible:
            positions = upload(row.positions(), self._device)
            query_positions = positions[row.cached :, None]
            visible = (positions <= query_positions) & (
                positions >= reach.first_seen(query_positions)
            )
            if row.tree:
                nodes = row.tree.size
                visible[-nodes:, -nodes:] &= upload(row.tree.ancestry, self._device)
            self._visible[row, reach] = visible[None, None]
        return self._visible[row, reach]


def _spans_of_prompts(prefilling: Sequence[Context], first_index: int) -> dict[Context, slice]:
    spans = {}
    start = first_index
    for row in prefilling:
        if not row.twin:
            end = start + len(row.tokens) - row.cached
            spans[row] = slice(start, end)
            start = end
    return spans


def _prefill_inputs_of(row: Context) -> np.ndarray:
    """Return the decode table's first four rows for a row's uncached tokens, as (4, tokens)."""
    positions = row.positions()[row.cached :]
    cache_slots = row.cache_slots(row.cached, len(row.tokens))
    # A pass with a picture gets its rotary positions from `pictures.showing_pictures` instead.
    return np.array([row.tokens[row.cached :], positions, positions, cache_slots])


def attend(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, settings: AttentionSettings
) -> Tensor:
    """Attend under a mask, with torch's SDPA unless the layer has a soft cap or attention sinks.

    The tensors and the result have the shape (rows, heads, tokens, width). `visible` has the shape
    (rows, 1, queries, keys), and is True where a query may attend to a key. If
    `settings.suits_sdpa`, it may also be an additive mask, or None for a causal one.
    """
    if not settings.suits_sdpa:
        assert visible is not None
        return _attend_plainly(query, key, value, visible, settings)
    output_shape = (*query.shape[:3], -1)
    key_heads = key.shape[1]
    if visible is not None and query.shape[2] == 1:
        # Reshape the query heads that share a key head into several queries of one head, so that
        # the kernel reads those keys only once.
        query = query.reshape(len(query), key_heads, -1, query.shape[3])
    elif query.shape[1] != key_heads and not key.is_cpu:
        # A GPU's memory-efficient kernel takes no grouped heads, so SDPA would fall back to its
        # math kernel, which holds all the scores.
        key = key.repeat_interleave(query.shape[1] // key_heads, 1)
        value = value.repeat_interleave(query.shape[1] // key_heads, 1)
    output = F.scaled_dot_product_attention(
        query,
        key,
        value,
        visible,
        is_causal=visible is None,
        scale=settings.scale,
        enable_gqa=query.shape[1] != key.shape[1],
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
