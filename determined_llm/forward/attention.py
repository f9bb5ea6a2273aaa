"""Attention over examples laid end to end in one row, each of which sees only itself."""

import functools
import importlib.util
import itertools
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from determined_llm.utils.errors import UserError

NAMES = {False: "detllm_per_example", True: "detllm_one_kernel"}
"""By whether one flash kernel serves all examples."""


def lengths_as_mask(lengths: list[int]) -> torch.Tensor:
    """The lengths travel in the mask's place, since every model hands a 4D mask on untouched.

    Its integer type tells it from a real mask. It stays on the CPU, so reading it never waits.
    """
    return torch.tensor(lengths, device="cpu").view(1, 1, 1, -1)


def holds_lengths(mask: object) -> bool:
    return isinstance(mask, torch.Tensor) and mask.dtype == torch.int64


@torch.compiler.disable  # The lengths change with every batch.
def per_example_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    flash: bool = False,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """With an ordinary mask this is plain SDPA, so generation works as ever."""
    if attention_mask is None or not holds_lengths(attention_mask):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    example_lengths = attention_mask.flatten().tolist()
    window = kwargs.get("sliding_window")
    if flash:
        return _flash(query, key, value, example_lengths, window, kwargs), None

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


def _flash(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    lengths: list[int],
    window: int | None,
    kwargs: dict[str, Any],
) -> torch.Tensor:
    """One variable-length kernel for all examples: FlashAttention's own, or PyTorch's build."""
    half = torch.get_autocast_dtype("cuda") if value.dtype == torch.float32 else value.dtype
    tensors = [x[0].transpose(0, 1).to(half) for x in (query, key, value)]
    ends = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    ends = ends.to(query.device, non_blocking=True)
    shapes: Any = (*tensors, ends, ends, max(lengths), max(lengths))
    reach, scale = (window - 1 if window else -1, 0), kwargs.get("scaling")
    dropout = kwargs.get("dropout", 0.0)
    if importlib.util.find_spec("flash_attn"):
        from flash_attn import flash_attn_varlen_func

        output = flash_attn_varlen_func(*shapes, dropout, scale, causal=True, window_size=reach)
    elif dropout:
        raise UserError("PyTorch's flash kernel has no dropout. Install flash-attn, or use sdpa.")
    else:
        from torch.nn.attention import varlen

        grouped = query.shape[1] != key.shape[1]
        output = varlen.varlen_attn(*shapes, scale=scale, window_size=reach, enable_gqa=grouped)
    return torch.as_tensor(output)[None].to(value.dtype)


for _is_flash, _name in NAMES.items():
    AttentionInterface.register(_name, functools.partial(per_example_attention, flash=_is_flash))
    AttentionMaskInterface.register(_name, sdpa_mask)
