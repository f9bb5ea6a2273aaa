"""The attention function of the flat pass, in which each example sees only itself.

In the flat pass, all examples are concatenated into one row without padding. Importing this module
registers the function with transformers. A model that uses the function can still run ordinary
padded passes, in which the function delegates to SDPA or eager attention.
"""

import functools
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from determined_llm.forward.attention_kernels import KERNELS, Kernel, per_example, prove_kernel
from determined_llm.forward.attention_layers import (
    AttentionLayer,
    AttentionSettings,
    correct_temperature,
)
from determined_llm.forward.layout import current_layout
from determined_llm.forward.picture_attention import with_whole_pictures
from determined_llm.forward.probe import failure_reason
from determined_llm.forward.shared_attention import attend_with_shared_prefixes, max_reuse
from determined_llm.models import upstream

NAMES = {"sdpa": "detllm_or_sdpa", "eager": "detllm_or_eager"}
"""Maps each fallback implementation to the name under which our function is registered."""

_PER_EXAMPLE = "per example"


def use_flat_attention(
    causal_lm: PreTrainedModel, layers: Mapping[torch.nn.Module, AttentionLayer]
) -> None:
    """Switch a model to this module's attention function.

    `layers` is the result of `measure_attention`. Each layer's reach (its sliding window or chunk
    size) is stored on its module, where the attention function reads it.
    """
    for module, layer in layers.items():
        module.measured_reach = layer.reach  # type: ignore[assignment]
    previous = upstream.attention_name(causal_lm)
    upstream.name_attention(causal_lm, NAMES.get(previous, NAMES["sdpa"]))


def use_kernel(module: torch.nn.Module, kernel: Kernel, dtype: torch.dtype) -> None:
    """Make one attention module run `kernel` in flat passes, on inputs cast to `dtype`."""
    module.proved_kernel = (kernel, dtype)  # type: ignore[assignment]


def see_whole_pictures(modules: Iterable[torch.nn.Module]) -> None:
    """Make a picture's tokens attend to its later tokens too, in these modules' flat passes."""
    for module in modules:
        module.sees_whole_pictures = True  # type: ignore[assignment]


def max_reuse_of_attention(causal_lm: PreTrainedModel) -> int:
    """Return the lowest `max_reuse` of the model's attention layers, with their kernels in use."""
    limits = []
    for module in causal_lm.modules():
        if hasattr(module, "measured_reach"):
            kernel, _ = getattr(module, "proved_kernel", (per_example, None))
            limits.append(max_reuse(kernel, module.measured_reach, causal_lm.device))
    return min(limits, default=1)


def placeholder_mask(device: torch.device) -> Tensor:
    """Return a dummy 4D mask, which keeps transformers from building a real attention mask."""
    return torch.zeros(1, 1, 1, 1, dtype=torch.int64, device=device)


@torch.compiler.disable  # Not compiled, because the example lengths change with every batch.
def _attention(
    ordinary_name: str,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Compute attention within each example, or call `ordinary_name` outside a flat pass.

    In a flat pass, the query, key and value are `(1, heads, tokens, head_dim)`, and the output is
    `(1, tokens, heads, head_dim)`. No attention weights are returned.
    """
    layout = current_layout()
    if layout is None:
        eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
        ordinary = AttentionInterface().get_interface(ordinary_name, eager)
        return ordinary(module, query, key, value, attention_mask, **options)

    kernel, dtype = getattr(module, "proved_kernel", (per_example, value.dtype))
    settings = AttentionSettings.of(module.measured_reach, options, query.shape[3])
    query = correct_temperature(module, query, layout.position_ids)
    tensors = (query.to(dtype), key.to(dtype), value.to(dtype))

    def attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        return kernel(query, key, value, layout, settings._replace(sinks=sinks))

    if layout.group:
        output = layout.group.attend(attend, tensors, settings.sinks)
    elif layout.shares_tokens:
        output = attend_with_shared_prefixes(kernel, *tensors, layout, settings)
    else:
        output = kernel(*tensors, layout, settings)
    if layout.picture_runs and getattr(module, "sees_whole_pictures", False):
        output = with_whole_pictures(output, tensors, layout, settings)
    return output.to(value.dtype), None


def choose_kernels(
    model: PreTrainedModel,
    layers: Mapping[torch.nn.Module, AttentionLayer],
    candidates: Sequence[str],
    dtype: torch.dtype,
    together: bool = True,
) -> tuple[list[str], str | None]:
    """Give each attention layer the first candidate kernel that is correct on this device.

    `prove_kernel` tests each candidate against a reference implementation. If all candidates fail
    for a layer, that layer attends to one example at a time.

    Args:
        model: A model for which `make_flat` has succeeded.
        layers: The model's attention modules, from the `Verdict` that `make_flat` returned.
        candidates: Names in `KERNELS`, the preferred one first.
        dtype: The dtype in which the kernels are tested and later run.
        together: If true, all ranks must call this function, and they choose the same kernels.

    Returns:
        The sorted names of the kernels in use, which include "per example" if a layer fell back,
        and the reason for the first fallback. The reason is None if no layer fell back, or if
        there were no candidates.
    """

    @functools.cache  # Layers that are alike share one proof.
    def choose(layer: AttentionLayer, dropout: float) -> tuple[str, str | None]:
        reasons = []
        for name in candidates:
            kernel = KERNELS[name]
            proof = functools.partial(prove_kernel, kernel, layer, dropout, dtype, model.device)
            reason = failure_reason(model, proof, together)
            if not reason:
                return name, None
            reasons.append(f"{name}: {reason}")
        return _PER_EXAMPLE, "; ".join(reasons)

    in_use = set()
    first_reason = None
    for module, layer in layers.items():
        name, reason = choose(layer, _dropout_rate(module))
        in_use.add(name)
        if name != _PER_EXAMPLE:
            use_kernel(module, KERNELS[name], dtype)
        elif reason and not first_reason:
            first_reason = reason
    return sorted(in_use), first_reason


def _dropout_rate(module: torch.nn.Module) -> float:
    """Return a module's highest dropout rate. Attention dropout has no standard attribute name."""
    rates = [value for name, value in vars(module).items() if "dropout" in name]
    rates += [child.p for child in module.children() if isinstance(child, torch.nn.Dropout)]
    return max((rate for rate in rates if isinstance(rate, float)), default=0.0)


for _ordinary, _ours in NAMES.items():
    AttentionInterface.register(_ours, functools.partial(_attention, _ordinary))
    AttentionMaskInterface.register(_ours, AttentionMaskInterface()[_ordinary])
