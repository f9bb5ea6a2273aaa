"""Expert parallelism: each rank keeps some of a layer's experts, and tokens travel to them."""

import functools
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.distributed import DeviceMesh
from transformers import PreTrainedModel
from transformers.distributed.expert_parallel import apply_expert_parallelism

from determined_llm.models.loading import causal_lm_of
from determined_llm.utils.errors import UserError

_PATH = "hyperparameters.parallel.expert"
_DISPATCH, _SPLIT = "ep_dispatch_experts", "grouped_gemm"


def expert_layers(model: PreTrainedModel, ranks: int) -> list[Any]:
    """Those that transformers can spread, each inside its adapter if it has one."""
    causal_lm = causal_lm_of(model)
    patterns = [name for name, style in (causal_lm.ep_plan or {}).items() if style == _DISPATCH]
    layers = [
        layer
        for name, layer in causal_lm.named_modules()
        if any(fnmatchcase(name, pattern) for pattern in patterns)
    ]
    if not layers:
        kind = causal_lm.config.model_type
        raise UserError(f"{_PATH}: a {kind} has no experts that can be spread. Remove it.")
    if (count := _experts_in(layers[0]).num_experts) % ranks:
        raise UserError(f"{_PATH}: {ranks} does not divide the model's {count} experts. Change it.")
    return layers


def _experts_in(layer: Any) -> Any:
    return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer


def spread(layer: torch.nn.Module, mesh: DeviceMesh) -> list[torch.nn.Parameter]:
    """Over the mesh's `expert` ranks. Returns the weights that are frozen.

    Those stay plain tensors, since an adapter cannot be added to a distributed one.
    """
    experts = _experts_in(layer)
    plan = {name: _SPLIT for name, _ in experts.named_parameters(recurse=False)}
    apply_expert_parallelism(experts, mesh["expert"], mesh["tensor"], plan | {"": _DISPATCH})
    frozen = [name for name in plan if not getattr(experts, name).requires_grad]
    for name in frozen:
        own = getattr(experts, name).to_local().clone()
        setattr(experts, name, torch.nn.Parameter(own, requires_grad=False))
    first = mesh["expert"].get_local_rank() * experts.num_experts
    for adapter in layer.modules():
        if factors := getattr(adapter, "get_delta_factors", None):
            mine = slice(first, first + experts.num_experts)
            vars(adapter)["get_delta_factors"] = functools.partial(_own_factors, factors, mine)
    return [getattr(experts, name) for name in frozen]


def _own_factors(factors: Callable[[str], tuple], mine: slice, adapter: str) -> tuple:
    left, right, scale = factors(adapter)
    return left[mine], right[mine], scale
