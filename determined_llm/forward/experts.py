"""Runs a mixture's experts as grouped matrix products, in the precision of the pass.

Left alone, transformers multiplies in the weights' precision, and peft adds a LoRA adapter to a
copy of all the experts' weights. Here LoRA stays two narrow products.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from determined_llm.models import upstream
from determined_llm.models.forwards import Forwards
from determined_llm.models.traits import experts_of

_ALIGNMENT = 8  # A grouped product wants rows of whole 16 bytes.


def grouped_forwards(model: PreTrainedModel) -> Forwards:
    """Return a grouped `forward` for each layer of gated experts. This does not install them."""
    forwards = {}
    for outermost in experts_of(model).values():
        experts: Any = outermost
        adapters = {}
        while hasattr(experts, "parameter_name"):  # peft has one wrapper for each weight.
            adapters[experts.parameter_name] = experts
            experts = experts.base_layer
        if getattr(experts, "has_gate", False) and not experts.has_post_expert_norm:
            forwards[outermost] = functools.partial(_run_experts, experts, adapters)
    return forwards


def _run_experts(
    experts: Any, adapters: Mapping[str, Any], hidden: Tensor, chosen: Tensor, shares: Tensor
) -> Tensor:
    """Send each token to its experts, and return the weighted sum of their outputs.

    Args:
        experts: transformers' module with the weights of all experts.
        adapters: peft's wrappers, by the name of the weight that each adapts.
        hidden: `(tokens, width)`.
        chosen: The experts of each token, `(tokens, experts per token)`.
        shares: The weight of each choice, in the shape of `chosen`.
    """
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    # Each choice becomes a row. The rows are sorted by expert, and `ends` closes each one's group.
    expert_of_row, order = chosen.flatten().sort(stable=True)
    all_experts = torch.arange(experts.num_experts, device=hidden.device)
    ends = torch.searchsorted(expert_of_row, all_experts, right=True, out_int32=True)

    def multiply(rows: Tensor, weights: Tensor) -> Tensor:
        weights = weights.to(dtype)
        return F.grouped_mm(rows, weights if experts.is_transposed else weights.mT, offs=ends)

    def project(rows: Tensor, name: str) -> Tensor:
        rows = rows.to(dtype)
        output = multiply(rows, getattr(experts, name))
        adapter = adapters.get(name)
        if adapter is not None and not adapter.disable_adapters and not adapter.merged:
            down, up, scale = _lora_factors(adapter, experts.is_transposed)
            output = output + multiply(multiply(rows, down) * scale, up)
        if experts.has_bias:
            output = output + getattr(experts, f"{name}_bias")[expert_of_row].to(dtype)
        return output

    token_of_row = order // chosen.shape[1]
    inner = upstream.gate(experts, project(hidden[token_of_row], "gate_up_proj"))
    outputs = project(inner, "down_proj")[order.argsort()].unflatten(0, chosen.shape)
    return (outputs * shares[..., None]).sum(1).to(hidden.dtype)


def _lora_factors(adapter: Any, is_transposed: bool) -> tuple[Tensor, Tensor, float]:
    """Return LoRA's narrowing factor, its widening factor and its scale, with the rank aligned."""
    left, right, scale = adapter.get_delta_factors(*adapter.active_adapters)
    spare = -left.shape[2] % _ALIGNMENT
    left = F.pad(left, (0, spare)).contiguous()
    right = F.pad(right, (0, 0, 0, spare)).contiguous()
    return (left, right, scale) if is_transposed else (right, left, scale)
