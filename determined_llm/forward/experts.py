"""A mixture's experts as grouped products, in the precision of the pass, with LoRA kept narrow.

transformers multiplies in the weights' precision, and peft adds an adapter to a copy of them all.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel

from determined_llm.models import upstream
from determined_llm.models.traits import experts_of

_ALIGNMENT = 8  # A grouped product wants rows of whole 16 bytes.


def grouped_forwards(model: PreTrainedModel) -> dict[torch.nn.Module, Callable]:
    forwards: dict[torch.nn.Module, Callable] = {}
    for outer in experts_of(model).values():
        experts: Any = outer
        adapters = {}
        while hasattr(experts, "parameter_name"):  # peft has one wrapper for each weight.
            adapters[experts.parameter_name], experts = experts, experts.base_layer
        if getattr(experts, "has_gate", False) and not experts.has_post_expert_norm:
            forwards[outer] = functools.partial(_forward, experts, adapters)
    return forwards


def _forward(
    experts: Any,
    adapters: Mapping[str, Any],
    hidden: torch.Tensor,
    chosen: torch.Tensor,
    shares: torch.Tensor,
) -> torch.Tensor:
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    owners, order = chosen.flatten().sort(stable=True)
    everyone = torch.arange(experts.num_experts, device=hidden.device)
    ends = torch.searchsorted(owners, everyone, right=True, out_int32=True)

    def multiply(rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        weights = weights.to(dtype)
        return F.grouped_mm(rows, weights if experts.is_transposed else weights.mT, offs=ends)

    def project(rows: torch.Tensor, name: str) -> torch.Tensor:
        rows = rows.to(dtype)
        output = multiply(rows, getattr(experts, name))
        if (adapter := adapters.get(name)) and not (adapter.disable_adapters or adapter.merged):
            left, right, scale = adapter.get_delta_factors(*adapter.active_adapters)
            spare = -left.shape[2] % _ALIGNMENT
            factors = (
                F.pad(left, (0, spare)).contiguous(),
                F.pad(right, (0, 0, 0, spare)).contiguous(),
            )
            down, up = factors if experts.is_transposed else factors[::-1]
            output = output + multiply(multiply(rows, down) * scale, up)
        return (
            output + getattr(experts, f"{name}_bias")[owners].to(dtype)
            if experts.has_bias
            else output
        )

    inner = upstream.gate(experts, project(hidden[order // chosen.shape[1]], "gate_up_proj"))
    outputs = project(inner, "down_proj")[order.argsort()].unflatten(0, chosen.shape)
    return (outputs * shares[..., None]).sum(1).to(hidden.dtype)
