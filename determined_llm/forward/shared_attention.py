"""Attention in a flat row whose examples share prefixes.

The model computes a shared prefix once, so the query, key and value hold only the "computed
tokens". Each example's own tokens must still see its whole prefix. So the keys and values are
spread over the whole row again, as `Layout` describes.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.utils.checkpoint import checkpoint

from determined_llm.forward.attention_kernels import SDPA_BACKENDS, Kernel, per_example, varlen
from determined_llm.forward.attention_layers import AttentionSettings, Reach, plain_attention
from determined_llm.forward.layout import Layout, to_device
from determined_llm.forward.prefixes import MAX_REUSE

# Spreading may add this many times the query's size to what a layer keeps for the backward pass,
# which is under a tenth of a block's activations. Beyond that, attention runs again instead.
_MAX_ADDED_QUERY_SIZES = 2
# Even then, one layer at a time holds the spread tensors and their gradients. A GPU's token limit
# is chosen to fill the card, so these values of `max_reuse` keep them to about one block's worth.
_GPU_REUSE_OF_KEYS = 4
_GPU_REUSE_OF_QUERIES = 2


def max_reuse(kernel: Kernel, reach: Reach, device: torch.device) -> int:
    """Return how many times the token limit a layer can afford to spread a row to."""
    if device.type == "cpu":
        return MAX_REUSE
    return _GPU_REUSE_OF_KEYS if _takes_suffixes(kernel, reach) else _GPU_REUSE_OF_QUERIES


def _takes_suffixes(kernel: Kernel, reach: Reach) -> bool:
    """Say whether a layer runs on the computed tokens' queries, so that those need no spreading."""
    # The probe's examples are too short to test a window with fewer queries than keys.
    return kernel is per_example or (kernel is varlen and reach == Reach())


def attend_with_shared_prefixes(
    kernel: Kernel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    settings: AttentionSettings,
) -> Tensor:
    """Run `kernel` on a row with shared prefixes. Inputs and result hold the computed tokens."""
    takes_suffixes = _takes_suffixes(kernel, settings.reach)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key = layout.spread(key, 2)
        value = layout.spread(value, 2)
        if kernel is per_example:
            return _per_suffix(query, key, value, layout, settings)
        if takes_suffixes:
            return kernel(query, key, value, layout, settings)
        output = kernel(layout.spread(query, 2), key, value, layout, settings)
        return layout.collect(output[0], 0)[None]

    added_keys = len(layout.sources) - len(layout.kept)
    added_queries = 0 if takes_suffixes else added_keys
    if kernel is per_example:
        added_queries = layout.derive(_count_dummy_queries)
    query_size, key_size, value_size = (x.shape[1] * x.shape[3] for x in (query, key, value))
    # Each added query also has an output.
    added_size = added_keys * (key_size + value_size) + added_queries * 2 * query_size
    allowed_size = _MAX_ADDED_QUERY_SIZES * len(layout.kept) * query_size
    if torch.is_grad_enabled() and added_size > allowed_size:
        return checkpoint(attend, query, key, value, use_reentrant=False)
    return attend(query, key, value)


def _per_suffix(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, settings: AttentionSettings
) -> Tensor:
    """Attend from one example's own tokens at a time, to all tokens of that example."""
    examples = zip(
        query.split(layout.computed_lengths, 2),
        key.split(layout.lengths, 2),
        value.split(layout.lengths, 2),
        strict=True,
    )
    return torch.cat([_attend_from_suffix(*each, layout, settings) for each in examples], dim=1)


def _attend_from_suffix(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, settings: AttentionSettings
) -> Tensor:
    """Attend within one example, of which `query` holds only the last tokens."""
    queries = query.shape[2]
    length = key.shape[2]
    skipped = length - queries
    if skipped < queries:
        # The causal kernel skips half of the scores, and a masked one skips none. So after a short
        # prefix, it is quicker to give the prefix dummy queries.
        padded = F.pad(query, (0, 0, skipped, 0)) if skipped else query
        alone = layout.derive(_one_example, length)
        return per_example(padded, key, value, alone, settings)[:, skipped:]
    mask = layout.derive(_suffix_mask, queries, length, settings.reach, query.dtype)
    if not settings.suits_sdpa:
        return plain_attention(query, key, value, mask == 0, settings).transpose(1, 2)
    # Make each key head a row of a batch, so that the query heads that use it need no copy of it.
    grouped = query.squeeze(0).unflatten(0, (key.shape[1], -1))
    key, value = (
        each.transpose(0, 1).expand(-1, grouped.shape[1], -1, -1) for each in (key, value)
    )
    with sdpa_kernel(SDPA_BACKENDS):
        output = F.scaled_dot_product_attention(
            grouped, key, value, attn_mask=mask, dropout_p=settings.dropout, scale=settings.scale
        )
    return output.permute(2, 0, 1, 3).flatten(1, 2)[None]


def _count_dummy_queries(layout: Layout) -> int:
    """Return how many queries `_attend_from_suffix` adds to the row's examples."""
    computed = np.array(layout.computed_lengths)
    skipped = np.array(layout.lengths) - computed
    return int(skipped[skipped < computed].sum())


def _one_example(layout: Layout, length: int) -> Layout:
    return Layout([length], layout.device)


def _suffix_mask(
    layout: Layout, queries: int, length: int, reach: Reach, dtype: torch.dtype
) -> Tensor:
    """Return what is added to the scores of an example's last tokens, as `(queries, length)`."""
    positions = np.arange(length - queries, length)
    bounds = to_device(np.stack([reach.first_seen(positions), positions]), layout.device)
    first_seen, last_seen = bounds[..., None]
    keys = torch.arange(length, device=layout.device)
    is_hidden = (keys < first_seen) | (keys > last_seen)
    return torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -torch.inf)
