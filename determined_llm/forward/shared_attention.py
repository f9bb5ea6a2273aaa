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

# Spread tensors are kept for the backward pass only up to this many times the query's size, of
# which unshared attention keeps two to four. Beyond it they would outgrow the token limit's memory.
_MAX_KEPT_QUERY_SIZES = 5


def attend_with_shared_prefixes(
    kernel: Kernel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    settings: AttentionSettings,
) -> Tensor:
    """Run `kernel` on a row with shared prefixes. Inputs and result hold the computed tokens."""
    # The probe's examples are too short to test a window with fewer queries than keys.
    takes_suffixes = kernel is per_example or (kernel is varlen and settings.reach == Reach())

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key = layout.spread(key, 2)
        value = layout.spread(value, 2)
        if kernel is per_example:
            return _per_suffix(query, key, value, layout, settings)
        if takes_suffixes:
            return kernel(query, key, value, layout, settings)
        output = kernel(layout.spread(query, 2), key, value, layout, settings)
        return layout.collect(output[0], 0)[None]

    spread_size = key.numel() + value.numel()
    if not takes_suffixes:
        spread_size += 2 * query.numel()  # The query and the output.
    reuse = len(layout.sources) / len(layout.kept)
    if torch.is_grad_enabled() and reuse * spread_size > _MAX_KEPT_QUERY_SIZES * query.numel():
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
