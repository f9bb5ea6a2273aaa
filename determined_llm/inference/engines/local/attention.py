"""What a layer asks of attention, and attention under a mask for any such layer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils.generic import maybe_autocast

from determined_llm.forward.reach import Reach

_QUERIES_AT_A_TIME = 512  # Where all their scores are held.


def first_seen(reach: Reach, positions: Tensor) -> Tensor:
    """`Reach.first_seen`, on the device."""
    if reach.window:
        return (positions + (1 - reach.window)).clamp(min=0)
    return positions - positions % reach.chunk if reach.chunk else torch.zeros_like(positions)


class Kind(NamedTuple):
    scale: float
    reach: Reach
    cap: float | None
    sinks: Tensor | None
    """For each head, a score that takes a share of the softmax and has no value."""

    @classmethod
    def of(cls, reach: Reach, options: Mapping[str, Any], width: int) -> "Kind":
        scale = options.get("scaling") or width**-0.5
        return cls(scale, reach, options.get("softcap"), options.get("s_aux"))

    @property
    def suits_sdpa(self) -> bool:
        return not self.cap and self.sinks is None

    def capped(self, scores: Tensor) -> Tensor:
        return scores.div_(self.cap).tanh_().mul_(self.cap) if self.cap else scores


def attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, kind: Kind) -> Tensor:
    """On [rows, heads, tokens, width]. `visible` is [rows, 1, queries, keys], or causal if None."""
    if not kind.suits_sdpa:
        assert visible is not None
        parts = zip(*(x.split(_QUERIES_AT_A_TIME, 2) for x in (query, visible)), strict=True)
        key, value = key.float(), value.float()
        with maybe_autocast(query.device.type, enabled=False):
            outputs = [_by_scores(part.float(), key, value, mask, kind) for part, mask in parts]
        return torch.cat(outputs, 2).to(query.dtype)
    shape, heads = (*query.shape[:3], -1), key.shape[1]
    if visible is not None and query.shape[2] == 1:  # Heads that share keys read them once.
        query = query.reshape(len(query), heads, -1, query.shape[3])
    causal, grouped = visible is None, query.shape[1] != heads
    return F.scaled_dot_product_attention(
        query, key, value, visible, is_causal=causal, scale=kind.scale, enable_gqa=grouped
    ).reshape(shape)


def _by_scores(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, kind: Kind) -> Tensor:
    rows, heads, count, width = query.shape
    scores = query.reshape(rows, key.shape[1], -1, width) @ key.mT
    scores = kind.capped(scores.mul_(kind.scale)).view(rows, heads, count, -1)
    totals = scores.masked_fill_(~visible, -torch.inf).logsumexp(3, keepdim=True)
    if kind.sinks is not None:
        totals = totals.logaddexp(kind.sinks.float()[:, None, None])
    weights = scores.sub_(totals).exp_().view(rows, key.shape[1], -1, key.shape[2])
    return (weights @ value).view(rows, heads, count, -1)
