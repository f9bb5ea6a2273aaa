"""The private name of torch's that decoding uses. A test calls it as we do."""

from typing import NamedTuple

import torch
from torch import Tensor


class Extents(NamedTuple):
    """Where each row's queries and keys lie. The tensors hold int32."""

    query_starts: Tensor
    key_starts: Tensor
    """In any order. Like `query_starts`, it has one more entry than there are rows."""
    key_counts: Tensor
    max_queries: int
    max_keys: int


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, extents: Extents, scale: float, window: int
) -> tuple[Tensor, Tensor]:
    """Causal, with a row's queries as its last tokens. Also returns each log-sum-exp.

    In torch 2.11, the public `varlen_attn` does not take grouped heads.
    """
    output, totals, *_ = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        extents.query_starts,
        extents.key_starts,
        extents.max_queries,
        extents.max_keys,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=window - 1 if window else -1,
        window_size_right=0 if window else -1,
        seqused_k=extents.key_counts,
    )
    return output, totals.T
