"""Copies of the policy's linear weights, in the form that generates fastest.

A LoRA layer takes several small operations for each token, and one with its adapter merged takes a
single product. On CPUs that multiply through oneDNN, a copy in its layout also saves reordering the
weight in every product. The trained weights are only read, so nothing has to be restored.

Example:
    with replacing_forwards(copied_forwards(layers_to_copy(model))):
        ...  # Generate. The copies do not follow the weights, so make new ones after a step.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from determined_llm.forward.cpu_layers import prefers_onednn
from determined_llm.forward.lora_layers import adds_plain_term
from determined_llm.models import upstream
from determined_llm.models.forwards import Forwards
from determined_llm.models.loading import causal_lm_of
from determined_llm.models.multimodal import modules_in_used_towers

# Quantized layers are subclasses, so types are compared exactly.
_LINEAR_TYPES = (nn.Linear, Conv1D)
# The weights, their training state and the copies may take this share of a device's memory.
_MEMORY_SHARE = 1 / 2
# A trained weight also has a gradient and Adam's two moments.
_TENSORS_PER_TRAINED_WEIGHT = 4
# With a smaller dimension than this, calling oneDNN costs more than it gains.
_LEAST_FOR_ONEDNN = 64


def layers_to_copy(model: nn.Module) -> list[nn.Module]:
    """Return the layers that are faster with a copy of their weight, which must not be sharded.

    Quantized layers, and variants of LoRA such as DoRA, stay as they are. So does a tower, whose
    kept features must not depend on whether a rollout or a training pass made them.
    """
    in_towers = modules_in_used_towers(causal_lm_of(model))
    layers = [layer for layer in model.modules() if layer not in in_towers]
    merged = [layer for layer in layers if _is_plain_lora(layer)]
    bases = {layer.base_layer for layer in merged}
    linear = [layer for layer in layers if type(layer) in _LINEAR_TYPES]
    return merged + [layer for layer in linear if layer not in bases and _is_packed(layer)]


def has_memory_for(layers: Sequence[Any], model: nn.Module, device_bytes: float) -> bool:
    """Return whether a device with this much memory in total has room for the layers' copies.

    Free memory is not asked, since a resumed run must choose, and so round, as the original did.
    """
    needed = sum(layer.weight.numel() * _product_dtype(layer).itemsize for layer in layers)
    for weight in model.parameters():
        needed += weight.nbytes * (_TENSORS_PER_TRAINED_WEIGHT if weight.requires_grad else 1)
    return needed <= _MEMORY_SHARE * device_bytes


@torch.no_grad()
def copied_forwards(layers: Sequence[nn.Module]) -> Forwards:
    """Return a `forward` for each layer, which multiplies with a copy of its current weight.

    Call this and use the result under the same autocast setting.
    """
    return {layer: _copied_forward(layer, seed) for seed, layer in enumerate(layers)}


def _copied_forward(layer: Any, seed: int) -> Callable[[Tensor], Tensor]:
    base = getattr(layer, "base_layer", layer)
    weight = base.weight.T if type(base) is Conv1D else base.weight
    weight = weight.detach().to(_product_dtype(layer))
    if base is not layer:
        (name,) = layer.active_adapters
        down = layer.lora_A[name].weight.float()
        up = layer.lora_B[name].weight.float()
        with torch.autocast(weight.device.type, enabled=False):
            merged = torch.addmm(weight.float(), up, down, alpha=layer.scaling[name])
        weight = _round_stochastically(merged, weight.dtype, seed)
    if _is_packed(layer):
        packed = upstream.onednn_packed(weight.contiguous())
        return functools.partial(upstream.onednn_linear, weight=packed, bias=base.bias)
    return functools.partial(F.linear, weight=weight, bias=base.bias)


def _round_stochastically(values: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Round fp32 `values` up or down to `dtype`, so that their expectation stays. They are changed.

    An adapter often moves a weight by less than half of bf16's last bit, and rounding to the
    nearest value would undo all of that. This way a product keeps the adapter's effect, with about
    the noise that rounding its input has anyway. A weight that has not moved stays exact.
    """
    dropped_bits = int(math.log2(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps))
    if dropped_bits <= 0:
        return values.to(dtype)
    generator = torch.Generator(values.device).manual_seed(seed)
    # Adding to the bits of a NaN could turn it into a zero, and hide that training has diverged.
    bits = values.nan_to_num_(nan=math.inf, posinf=math.inf, neginf=-math.inf).view(torch.int32)
    bits += torch.empty_like(bits).random_(1 << dropped_bits, generator=generator)
    bits &= -(1 << dropped_bits)
    return values.to(dtype)


def _is_plain_lora(layer: Any) -> bool:
    """Return whether this is a linear layer to which peft adds exactly `scale * up @ down`."""
    from peft.tuners import lora

    if type(layer) is not lora.Linear or type(layer.base_layer) not in _LINEAR_TYPES:
        return False
    return adds_plain_term(layer) and type(layer.weight) is nn.Parameter


def _product_dtype(layer: Any) -> torch.dtype:
    device = layer.weight.device.type
    if torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return layer.weight.dtype


def _is_packed(layer: Any) -> bool:
    """Return whether the layer's copy is made in oneDNN's layout."""
    is_cpu_fp32 = layer.weight.is_cpu and _product_dtype(layer) == torch.float32
    return is_cpu_fp32 and prefers_onednn() and min(layer.weight.shape) >= _LEAST_FOR_ONEDNN
