"""Attention over examples laid end to end in one row, each of which sees only itself."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "detllm_per_example"


def lengths_as_mask(lengths: list[int]) -> torch.Tensor:
    """The lengths travel in the mask's place, since every model hands a 4D mask on untouched.

    Its integer type tells it from a real mask. It stays on the CPU, so reading it never waits.
    """
    return torch.tensor(lengths, device="cpu").view(1, 1, 1, -1)


def holds_lengths(mask: torch.Tensor | None) -> bool:
    return mask is not None and mask.dtype == torch.int64


def per_example_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """With an ordinary mask this is plain SDPA, so generation works as ever."""
    if attention_mask is None or not holds_lengths(attention_mask):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    example_lengths = attention_mask.flatten().tolist()
    window = kwargs.get("sliding_window")

    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        length, mask = query.shape[2], None
        if window and length > window:
            mask = query.new_ones(1, 1, length, length, dtype=torch.bool).tril().triu(1 - window)
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)[0]

    if len(set(example_lengths)) == 1:  # Blocks of pretraining text make an ordinary batch.
        count = len(example_lengths)
        batched = (x[0].unflatten(1, (count, -1)).transpose(0, 1) for x in (query, key, value))
        return attend(*batched).flatten(0, 1)[None], None
    pieces = (x.split(example_lengths, dim=2) for x in (query, key, value))
    return torch.cat([attend(*example) for example in zip(*pieces, strict=True)], dim=1), None


AttentionInterface.register(NAME, per_example_attention)
AttentionMaskInterface.register(NAME, sdpa_mask)
