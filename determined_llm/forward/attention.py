"""The attention function of a flat row, in which each example sees only itself."""

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from determined_llm.forward import probe
from determined_llm.forward.attention_kernels import KERNELS, Options, per_example, prove_kernel
from determined_llm.forward.layout import current_layout
from determined_llm.forward.reach import AttentionLayer, correct_temperature, reach_of

NAMES = {"sdpa": "detllm_or_sdpa", "eager": "detllm_or_eager"}
"""By the implementation that serves the model's ordinary passes."""


def placeholder_mask(device: torch.device) -> torch.Tensor:
    """Every model hands a 4D mask on untouched, and builds none of its own."""
    return torch.zeros(1, 1, 1, 1, dtype=torch.int64, device=device)


@torch.compiler.disable  # The lengths change with every batch.
def _attention(
    own: str,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if (layout := current_layout()) is None:
        eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
        plain = AttentionInterface().get_interface(own, eager)
        return plain(module, query, key, value, attention_mask, **options)
    kernel, dtype = vars(module).get("proved_kernel", (per_example, value.dtype))
    scale, cap, dropout = (options.get(name) for name in ("scaling", "softcap", "dropout"))
    settings = Options(layout, reach_of(module), scale, cap, dropout or 0.0)

    def attend(*tensors: torch.Tensor, sinks: torch.Tensor | None) -> torch.Tensor:
        return kernel(*tensors, settings._replace(sinks=sinks))

    query = correct_temperature(module, query, layout.position_ids)
    tensors, sinks = [x.to(dtype) for x in (query, key, value)], options.get("s_aux")
    if layout.group:
        return layout.group.attend(attend, tensors, sinks).to(value.dtype), None
    output = attend(*(layout.spread(x, 2) for x in tensors), sinks=sinks)
    return layout.collect(output, 1).to(value.dtype), None


def choose_kernels(
    model: PreTrainedModel,
    layers: Mapping[torch.nn.Module, AttentionLayer],
    candidates: Sequence[str],
    dtype: torch.dtype,
) -> tuple[list[str], str | None]:
    """Each kind of layer takes the first that is proved for it. Collective.

    Returns the kernels in use, and why layers that took none of them attend per example.
    """

    @functools.cache
    def choose(layer: AttentionLayer, dropout: float) -> tuple[str, str | None]:
        reasons = []
        for name in candidates:
            proof = functools.partial(
                prove_kernel, KERNELS[name], layer, dropout, dtype, model.device
            )
            if not (reason := probe.why_not(model, proof, together=True)):
                return name, None
            reasons.append(f"{name}: {reason}")
        return "per example", "; ".join(reasons)

    verdicts = {module: choose(layer, _dropout(module)) for module, layer in layers.items()}
    for module, (name, _) in verdicts.items():
        if name in candidates:
            vars(module)["proved_kernel"] = KERNELS[name], dtype
    names = sorted({name for name, _ in verdicts.values()})
    return names, next((reason for _, reason in verdicts.values() if reason), None)


def _dropout(module: torch.nn.Module) -> float:
    """The highest rate that it holds. Models name attention's own in many ways."""
    rates = [value for name, value in vars(module).items() if "dropout" in name]
    rates += [child.p for child in module.children() if isinstance(child, torch.nn.Dropout)]
    return max((rate for rate in rates if isinstance(rate, float)), default=0.0)


for _own, _name in NAMES.items():
    AttentionInterface.register(_name, functools.partial(_attention, _own))
    AttentionMaskInterface.register(_name, AttentionMaskInterface()[_own])
