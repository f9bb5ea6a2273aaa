"""Quicker linear and LoRA layers for fp32 on a CPU. The weights stay as they are."""

import functools
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel
from transformers.activations import SiLUActivation
from transformers.models.falcon.modeling_falcon import FalconLinear
from transformers.pytorch_utils import Conv1D

from determined_llm.forward import probe
from determined_llm.models import upstream
from determined_llm.models.traits import is_llama_mlp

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
    """`rows @ (weight + scale * up @ down).T + bias`, with LoRA's part added in place.

    With a gate, the rows are first multiplied by its SiLU. That is done again in the backward
    pass, since keeping it would take over a quarter of a block's memory.
    """

    @staticmethod
    def forward(
        ctx: Any,
        given: torch.Tensor,
        gate: torch.Tensor | None,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        down: torch.Tensor | None,
        up: torch.Tensor,
        scale: float,
    ) -> torch.Tensor:
        rows = given if gate is None else F.silu(gate).mul_(given)
        output, narrow = product(rows, weight, bias), None
        if down is not None:
            narrow = (rows @ down.T).mul_(scale)
            output.addmm_(narrow, up.T)
        ctx.scale = scale
        needs_rows = down is not None or gate is not None or ctx.needs_input_grad[2]
        ctx.save_for_backward(given if needs_rows else None, gate, weight, down, up, narrow)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (d_output,), (given, gate, weight, down, up, narrow) = gradients, ctx.saved_tensors
        for_given, for_gate, for_weight, for_bias, *_ = ctx.needs_input_grad
        opening = None if gate is None else F.silu(gate)
        rows = given if opening is None else opening * given
        d_rows = product(d_output, weight.T) if for_given or for_gate else None
        d_gate = d_down = d_up = None
        if down is not None:
            d_narrow = (d_output @ up).mul_(ctx.scale)
            d_down, d_up = d_narrow.T @ rows, d_output.T @ narrow
            if d_rows is not None:
                d_rows.addmm_(d_narrow, down)
        d_weight = weight_gradient(d_output, rows) if for_weight else None
        if opening is not None and d_rows is not None:
            d_gate = torch.mul(d_rows, given, out=rows)
            torch.ops.aten.silu_backward(d_gate, gate, grad_input=d_gate)
            d_rows.mul_(opening)
        return d_rows, d_gate, d_weight, d_output.sum(0) if for_bias else None, d_down, d_up, None


def _weight(layer: Any) -> torch.Tensor:
    return layer.weight.T if type(layer) is Conv1D else layer.weight


def _linear(
    layer: Any, hidden: torch.Tensor, gate: torch.Tensor | None, *lora: object
) -> torch.Tensor:
    weight, gate = _weight(layer), None if gate is None else gate.flatten(0, -2)
    if not lora and not torch.is_grad_enabled():
        return product(hidden, weight, layer.bias)
    lora = lora or (None, None, 1.0)
    output = _Linear.apply(hidden.flatten(0, -2), gate, weight, layer.bias, *lora)
    return output.unflatten(0, hidden.shape[:-1])


def _own_forward(layer: Any, hidden: torch.Tensor, gate: torch.Tensor | None) -> torch.Tensor:
    return type(layer).forward(layer, hidden if gate is None else F.silu(gate) * hidden)


def _plain_forward(
    layer: Any, hidden: torch.Tensor, gate: torch.Tensor | None = None
) -> torch.Tensor:
    if _is_plain(hidden) and hidden.ndim > 1:
        return _linear(layer, hidden, gate)
    return _own_forward(layer, hidden, gate)


def _lora_forward(
    layer: Any, hidden: torch.Tensor, gate: torch.Tensor | None = None
) -> torch.Tensor:
    (name,) = layer.active_adapters
    is_changed = layer.disable_adapters or layer.merged or layer.lora_variant
    is_simple = name in layer.lora_A and not is_changed
    if is_simple and _is_plain(hidden) and layer.lora_B[name].bias is None:
        drops = layer.training and getattr(layer.lora_dropout[name], "p", 0)
        if not drops:
            down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
            return _linear(layer.base_layer, hidden, gate, down, up, layer.scaling[name])
    return _own_forward(layer, hidden, gate)


def _gated_forward(mlp: Any, hidden: torch.Tensor) -> torch.Tensor:
    if not torch.is_grad_enabled():
        return type(mlp).forward(mlp, hidden)
    return mlp.down_proj(gate=mlp.gate_proj(hidden), hidden=mlp.up_proj(hidden))


def has_forward_of(module: torch.nn.Module, kind: type[torch.nn.Module]) -> bool:  # OLD: remove
    """By its code, since a clamp or a multiplier might not show in a proof."""
    own, known = (getattr(each.forward, "__code__", None) for each in (type(module), kind))
    parts = ("co_code", "co_names", "co_consts")
    return all(getattr(own, part, None) == getattr(known, part) for part in parts)


def _is_like_llamas(module: torch.nn.Module) -> bool:
    is_gated = is_llama_mlp(module)
    return is_gated and isinstance(module.act_fn, torch.nn.SiLU | SiLUActivation)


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
    for module in filter(_is_like_llamas, model.modules()):
        if module.down_proj in quick:
            quick[module] = _gated_forward
    return quick
