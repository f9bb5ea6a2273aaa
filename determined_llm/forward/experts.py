"""Runs mixture-of-experts (MoE) layers as grouped matrix multiplications, honouring autocast.

By default, transformers multiplies in the weights' dtype, and peft applies LoRA by adding its delta
to a copy of all expert weights. Here LoRA is computed as two low-rank multiplications instead.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from determined_llm.models import upstream
from determined_llm.models.forwards import Forwards
from determined_llm.models.traits import experts_of

_ALIGNMENT = 8  # `grouped_mm` needs rows that are a multiple of 16 bytes, or 8 bf16 values.
# These are major compute capabilities.
_AMPERE = 8
_GENERATIONS_WITH_A_KERNEL = (9, 10)


def grouped_forwards(model: PreTrainedModel) -> Forwards:
    """Return a replacement `forward` for each supported experts module, without installing it.

    A module is supported if its experts are gated and have no norm after each expert.
    """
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
        chosen: The indices of the experts that the router chose, `(tokens, top_k)`.
        shares: The routing weights, `(tokens, top_k)`.
    """
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    # Make one row for each (token, expert) pair, and sort the rows by expert. `ends[e]` is the
    # index just after the last row of expert `e`.
    expert_of_row, order = chosen.flatten().sort(stable=True)
    all_experts = torch.arange(experts.num_experts, device=hidden.device)
    ends = torch.searchsorted(expert_of_row, all_experts, right=True, out_int32=True)

    grouped_mm = _grouped_mm_for(hidden.device, dtype)

    def multiply(rows: Tensor, weights: Tensor) -> Tensor:
        weights = weights.to(dtype)
        return grouped_mm(rows, weights if experts.is_transposed else weights.mT, offs=ends)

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


def _grouped_mm_for(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    """Return torch's `grouped_mm`, or ours where torch would loop over the experts on a GPU."""
    if device.type != "cuda" or torch.version.hip or dtype == torch.float32:
        return F.grouped_mm
    generation, _ = torch.cuda.get_device_capability(device)
    has_kernel = dtype == torch.bfloat16 and generation in _GENERATIONS_WITH_A_KERNEL
    # Before Ampere, Triton uses no tensor cores, so torch's loop is still the faster.
    if has_kernel or generation < _AMPERE:
        return F.grouped_mm
    from determined_llm.forward import expert_kernels

    return expert_kernels.grouped_mm


def _lora_factors(adapter: Any, is_transposed: bool) -> tuple[Tensor, Tensor, float]:
    """Return LoRA's down projection, up projection and scale, zero-padded for alignment."""
    left, right, scale = adapter.get_delta_factors(*adapter.active_adapters)
    padding = -left.shape[2] % _ALIGNMENT
    left = F.pad(left, (0, padding)).contiguous()
    right = F.pad(right, (0, 0, 0, padding)).contiguous()
    return (left, right, scale) if is_transposed else (right, left, scale)
