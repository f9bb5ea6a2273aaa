"""Wraps the private names of torch that decoding uses. Tests check that each of them works."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule


class Extents(NamedTuple):
    """Where each row's (sequence's) queries and keys lie in the packed tensors, as int32."""

    query_starts: Tensor
    """The index of each row's first query, and then the number of all queries."""
    key_starts: Tensor
    """The index of each row's first key, in any order, and then one entry that is not used."""
    key_counts: Tensor
    """The number of each row's keys."""
    max_queries: int
    max_keys: int


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, extents: Extents, scale: float, window: int
) -> tuple[Tensor, Tensor]:
    """Attend causally for many rows in one call. A row's queries belong to its last tokens.

    The tensors have the shape (tokens, heads, width), and `window` is the sliding window, or 0 for
    no limit. Returns the output, and the logsumexp of each query's scores, which has the
    shape (tokens, heads).

    In torch 2.11, the public `varlen_attn` does not support grouped-query attention.
    """
    output, log_totals, *_ = torch.ops.aten._flash_attention_forward(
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
    return output, log_totals.T


@contextlib.contextmanager
def without_stream_forks(model: torch.nn.Module) -> Iterator[None]:
    """Keep a model whose weights FSDP2 has gathered on the current stream, within this block.

    At the start of a pass, FSDP2 makes its two all-gather streams wait for the current one. With
    nothing to gather, it never joins them again, and a CUDA graph cannot be captured with an
    unjoined stream. FSDP2 skips that step if it believes that a pass has already begun.
    """
    if not isinstance(model, FSDPModule):
        yield
        return
    context = model._get_fsdp_state()._state_ctx
    earlier = context.iter_forward_root
    context.iter_forward_root = object()
    try:
        yield
    finally:
        context.iter_forward_root = earlier
