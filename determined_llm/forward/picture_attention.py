"""Attention in which a picture's tokens see the whole picture, as in Gemma, within a flat row.

A causal kernel runs first, on the whole row. The pictures' queries are then computed again, with
the picture's later keys too. So every kernel serves, and needs no mask of its own.

A "run" is an unbroken run of a picture's placeholder tokens. `Layout` explains "computed tokens".
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from determined_llm.forward.attention_kernels import SDPA_BACKENDS
from determined_llm.forward.attention_layers import AttentionSettings, Reach, plain_attention
from determined_llm.forward.layout import Layout, take, to_device


class _Runs(NamedTuple):
    """The queries and keys of a row's runs, one run after another, as computed tokens' indices."""

    queries: Tensor
    keys: Tensor
    visible: list[Tensor]
    """For each run, whether each of its queries sees each of its keys."""


def with_whole_pictures(
    output: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor],
    layout: Layout,
    settings: AttentionSettings,
) -> Tensor:
    """Return a causal kernel's `output`, with that of the tokens in `layout.picture_runs` replaced.

    `inputs` are its query, key and value, `(1, heads, computed tokens, width)`. The output is `(1,
    computed tokens, heads, width)`.
    """
    query, key, value = inputs
    runs = layout.derive(_find_runs, settings.reach)
    query_counts = [len(visible) for visible in runs.visible]
    key_counts = [visible.shape[1] for visible in runs.visible]
    each_run = zip(
        take(query, 2, runs.queries).split(query_counts, 2),
        take(key, 2, runs.keys).split(key_counts, 2),
        take(value, 2, runs.keys).split(key_counts, 2),
        runs.visible,
        strict=True,
    )
    attended = torch.cat([_attend(*run, settings) for run in each_run], 2)
    return output.index_copy(1, runs.queries, attended.transpose(1, 2).to(output.dtype))


def _attend(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, settings: AttentionSettings
) -> Tensor:
    if not settings.suits_sdpa:
        return plain_attention(query, key, value, visible, settings)
    # With a mask and grouped heads, SDPA would hold all the scores.
    repeats = query.shape[1] // key.shape[1]
    key = key.repeat_interleave(repeats, 1)
    value = value.repeat_interleave(repeats, 1)
    with sdpa_kernel(SDPA_BACKENDS):
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask=visible, dropout_p=settings.dropout, scale=settings.scale
        )


def _find_runs(layout: Layout, reach: Reach) -> _Runs:
    """Find what each run attends to. A run that lies wholly in a shared prefix is left out."""
    queries = []
    keys = []
    visible = []
    for start, end in layout.picture_runs:
        tokens = np.arange(start, end)
        computed = tokens[layout.kept[layout.sources[tokens]] == tokens]
        if not len(computed):
            continue
        positions = layout.positions[computed]
        first_seen = computed - positions + reach.first_seen(positions)
        seen = np.arange(first_seen[0], end)
        queries.append(layout.sources[computed])
        keys.append(layout.sources[seen])
        visible.append(to_device(seen >= first_seen[:, None], layout.device, torch.bool))
    return _Runs(
        queries=to_device(np.concatenate(queries), layout.device),
        keys=to_device(np.concatenate(keys), layout.device),
        visible=visible,
    )
