"""Quicker linear and LoRA layers for fp32 on a CPU. The weights stay as they are."""

import functools
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel
from transformers.models.falcon.modeling_falcon import FalconLinear
from transformers.pytorch_utils import Conv1D

from determined_llm.forward import probe
from determined_llm.models import upstream

_MAX_LOGIT_CHANGE = 1e-3
_LEAST_FOR_ONEDNN = 64  # In either size of a weight. Below it, the call costs more than it saves.


@functools.cache
def prefers_onednn() -> bool:
    """torch multiplies with MKL, which leaves AVX-512 unused on AMD's processors.

    This is decided by rule, not by timing, so that a resume rounds as the first start did.
    """
    description = Path("/proc/cpuinfo")
    is_amd = description.exists() and "AuthenticAMD" in description.read_text()
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_amd and has_avx512 and torch.backends.mkldnn.is_available()


def product(
    rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """`F.linear`, without a gradient."""
    if _is_plain(rows) and _suits_onednn(weight) and rows.numel():
        return upstream.onednn_linear(rows, weight, bias)
    return F.linear(rows, weight, bias)


def weight_gradient(d_output: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """`d_output.T @ rows`. oneDNN copies its first operand, so that is the narrower one."""
    if d_output.shape[1] <= rows.shape[1]:
        return product(d_output.T, rows.T)
    return product(rows.T, d_output.T).T


def _suits_onednn(weight: torch.Tensor) -> bool:
    return prefers_onednn() and min(weight.shape) >= _LEAST_FOR_ONEDNN


def _is_plain(rows: torch.Tensor) -> bool:
    return rows.is_cpu and rows.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


class _Linear(torch.autograd.Function):
    """`rows @ (weight + scale * up @ down).T + bias`, with LoRA's part added in place."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        down: torch.Tensor | None,
        up: torch.Tensor,
        scale: float,
    ) -> torch.Tensor:
        output, narrow = product(rows, weight, bias), None
        if down is not None:
            narrow = (rows @ down.T).mul_(scale)
            output.addmm_(narrow, up.T)
        ctx.scale = scale
        needs_rows = down is not None or ctx.needs_input_grad[1]
        ctx.save_for_backward(rows if needs_rows else None, weight, down, up, narrow)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (d_output,), (rows, weight, down, up, narrow) = gradients, ctx.saved_tensors
        for_rows, for_weight, for_bias, *_ = ctx.needs_input_grad
        d_rows = product(d_output, weight.T) if for_rows else None
        d_down = d_up = None
        if down is not None:
            d_narrow = (d_output @ up).mul_(ctx.scale)
            d_down, d_up = d_narrow.T @ rows, d_output.T @ narrow
            if d_rows is not None:
                d_rows.addmm_(d_narrow, down)
        d_weight = weight_gradient(d_output, rows) if for_weight else None
        return d_rows, d_weight, d_output.sum(0) if for_bias else None, d_down, d_up, None


def _weight(layer: Any) -> torch.Tensor:
    return layer.weight.T if type(layer) is Conv1D else layer.weight


def _linear(layer: Any, hidden: torch.Tensor, *lora: object) -> torch.Tensor:
    weight = _weight(layer)
    if not lora and not torch.is_grad_enabled():
        return product(hidden, weight, layer.bias)
    output = _Linear.apply(hidden.flatten(0, -2), weight, layer.bias, *(lora or (None, None, 1.0)))
    return output.unflatten(0, hidden.shape[:-1])


def _plain_forward(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
    if _is_plain(hidden) and hidden.ndim > 1:
        return _linear(layer, hidden)
    return type(layer).forward(layer, hidden)


def _lora_forward(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
    (name,) = layer.active_adapters
    is_changed = layer.disable_adapters or layer.merged or layer.lora_variant
    is_simple = name in layer.lora_A and not is_changed
    if is_simple and _is_plain(hidden) and layer.lora_B[name].bias is None:
        drops = layer.training and getattr(layer.lora_dropout[name], "p", 0)
        if not drops:
            down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
            return _linear(layer.base_layer, hidden, down, up, layer.scaling[name])
    return type(layer).forward(layer, hidden)


def speed_up(model: PreTrainedModel) -> tuple[int, str | None]:
    """Returns how many layers it changed, or why it left them.

    Some models, such as pythia-70m, magnify any change in rounding, or run only under autocast.
    """
    quick = _quick_forwards(model) if model.device.type == "cpu" else {}

    def prove() -> None:
        inputs = {"input_ids": torch.arange(10, 26)[None], "use_cache": False}
        expected = model(**inputs).logits
        for layer, forward in quick.items():
            layer.forward = types.MethodType(forward, layer)
        if not (model(**inputs).logits - expected).abs().max() <= _MAX_LOGIT_CHANGE:
            raise probe.Unsuitable("another rounding moves its logits")

    if reason := probe.why_not(model, prove, together=False) if quick else None:
        for layer in quick:
            vars(layer).pop("forward", None)
    return 0 if reason else len(quick), reason


def pack_weights(model: PreTrainedModel, max_bytes: float) -> int:
    """For a model that was sped up and will not change. Returns how many layers got a copy.

    oneDNN rearranges a weight for each product, which is much of the cost when the rows are few.
    """
    packed = 0
    for layer in model.modules():
        is_quick = getattr(layer.forward, "__func__", None) is _plain_forward
        if is_quick and _is_plain(layer.weight) and layer.weight.nbytes <= max_bytes:
            max_bytes -= layer.weight.nbytes
            weight = upstream.onednn_packed(_weight(layer).detach().contiguous())
            layer.forward = functools.partial(product, weight=weight, bias=layer.bias)
            packed += 1
    return packed


def _quick_forwards(model: PreTrainedModel) -> dict[torch.nn.Module, Callable]:
    from peft.tuners import lora

    plain, quick = (torch.nn.Linear, FalconLinear, Conv1D), dict[torch.nn.Module, Callable]()
    for layer in model.modules():
        if type(layer) is lora.Linear and type(layer.base_layer) in plain:
            quick[layer] = _lora_forward
        elif type(layer) in plain and _suits_onednn(layer.weight):
            quick[layer] = _plain_forward
    return quick
