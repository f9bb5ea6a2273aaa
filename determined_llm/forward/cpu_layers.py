"""Faster linear, LoRA and feed-forward layers for fp32 on a CPU.

The LoRA term is added in place, a gated feed-forward layer saves fewer activations for the backward
pass, and matrix multiplications use oneDNN where that is quicker. Only each module's `forward` is
replaced, so the weights and their names do not change.

"Rows" are a linear layer's inputs, one for each token. `down` and `up` are LoRA's A and B.
"""

import functools
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel
from transformers.models.falcon.modeling_falcon import FalconLinear
from transformers.pytorch_utils import Conv1D

from determined_llm.forward.lora_layers import adds_plain_term
from determined_llm.forward.probe import Unsuitable, failure_reason
from determined_llm.models import upstream
from determined_llm.models.forwards import Forwards, replace_forwards, replacing_forwards
from determined_llm.models.traits import is_silu_mlp

_MAX_LOGIT_CHANGE = 1e-3
# Use oneDNN only if both dimensions of a weight are at least this large. Otherwise the overhead of
# the call exceeds the gain.
_LEAST_FOR_ONEDNN = 64
# A narrower weight, such as LoRA's, gains once a product takes this many multiplications.
_LEAST_WORK_FOR_ONEDNN = 2**20
_PLAIN_LINEAR_TYPES = (torch.nn.Linear, FalconLinear, Conv1D)


def speed_up(model: PreTrainedModel) -> tuple[int, str | None]:
    """Install the fast layers in a CPU model, unless they change a logit by more than 0.001.

    The check is needed because some models, such as pythia-70m, amplify any change in rounding, and
    some run only under autocast. A model on another device is left unchanged.

    Returns:
        The number of changed layers and None, or 0 and the reason if the check failed.
    """
    forwards = _quick_forwards(model) if model.device.type == "cpu" else {}
    return _install_if_proved(model, forwards)


def _install_if_proved(model: PreTrainedModel, forwards: Forwards) -> tuple[int, str | None]:
    if not forwards:
        return 0, None

    def prove() -> None:
        inputs = {"input_ids": torch.arange(10, 26)[None], "use_cache": False}
        expected = model(**inputs).logits
        with replacing_forwards(forwards):
            logits = model(**inputs).logits
        if not (logits - expected).abs().max() <= _MAX_LOGIT_CHANGE:  # NaN fails too.
            raise Unsuitable("another rounding moves its logits")

    reason = failure_reason(model, prove, together=False)
    if reason:
        return 0, reason
    replace_forwards(forwards)
    return len(forwards), None


def pack_weights(model: PreTrainedModel, max_bytes: float) -> int:
    """Give linear layers a copy of their weight in oneDNN's layout, and return how many got one.

    Without such a copy, oneDNN reorders the weight in every multiplication, which is much of the
    cost when there are few tokens. MKL does the same, so Intel's processors gain here too: over
    twice the speed for 16 tokens. Call this after `speed_up`, and only if the weights will not
    change. The copies take at most `max_bytes` in total, and are checked as in `speed_up`.
    """
    forwards = {}
    for layer in filter(_gains_from_packing, model.modules()):
        if layer.weight.nbytes <= max_bytes:
            max_bytes -= layer.weight.nbytes
            weight = upstream.onednn_packed(_weight_of(layer).detach().contiguous())
            forwards[layer] = functools.partial(product, weight=weight, bias=layer.bias)
    if prefers_onednn():  # `speed_up` has checked oneDNN's rounding already.
        replace_forwards(forwards)
        return len(forwards)
    packed, _ = _install_if_proved(model, forwards)
    return packed


def _gains_from_packing(layer: Any) -> bool:
    if type(layer) not in _PLAIN_LINEAR_TYPES or not _is_cpu_fp32(layer.weight):
        return False
    if prefers_onednn():
        return getattr(layer.forward, "__func__", None) is _plain_forward
    has_own_forward = "forward" not in vars(layer)
    return has_own_forward and _has_avx512() and min(layer.weight.shape) >= _LEAST_FOR_ONEDNN


def _has_avx512() -> bool:
    """Say whether oneDNN is there, and can use AVX-512."""
    capability = torch.backends.cpu.get_cpu_capability()
    return capability == "AVX512" and torch.backends.mkldnn.is_available()


@functools.cache
def prefers_onednn() -> bool:
    """Say whether this is an AMD processor with AVX-512, which torch's default, MKL, leaves unused.

    The result is also False if torch was built without oneDNN. The choice follows a fixed rule and
    not a benchmark, so that a resumed run rounds exactly as the original run did.
    """
    description = Path("/proc/cpuinfo")
    is_amd = description.exists() and "AuthenticAMD" in description.read_text()
    return is_amd and _has_avx512()


def product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `rows @ weight.T + bias` on any device, through oneDNN where that is quicker.

    Autograd cannot follow oneDNN's product, so use it only where no gradient is wanted.
    """
    if weight.is_mkldnn and rows.numel():  # Only oneDNN can read a packed weight.
        return upstream.onednn_linear(rows, weight, bias)
    is_much_work = rows.numel() * len(weight) >= _LEAST_WORK_FOR_ONEDNN
    gains = _suits_onednn(weight) or (is_much_work and prefers_onednn())
    if gains and _is_cpu_fp32(rows) and rows.numel():
        return upstream.onednn_linear(rows, weight, bias)
    return F.linear(rows, weight, bias)


def weight_gradient(d_output: Tensor, rows: Tensor) -> Tensor:
    """Return `d_output.T @ rows`, the gradient of a linear layer's weight for the input `rows`."""
    # oneDNN copies its first operand, so the narrower of the two goes first.
    if d_output.shape[1] <= rows.shape[1]:
        return product(d_output.T, rows.T)
    return product(rows.T, d_output.T).T


def _suits_onednn(weight: Tensor) -> bool:
    return prefers_onednn() and min(weight.shape) >= _LEAST_FOR_ONEDNN


def _is_cpu_fp32(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


class _Linear(torch.autograd.Function):
    """Computes `rows @ (weight + scale * up @ down).T + bias`, adding the LoRA term in place.

    `rows` is `hidden`, or `silu(gate) * hidden` if `gate` is given. The backward pass recomputes
    `rows`, because saving it would take over a quarter of a block's memory.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        gate: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor | None,
        up: Tensor | None,
        scale: float,
    ) -> Tensor:
        rows = hidden if gate is None else F.silu(gate).mul_(hidden)
        output = product(rows, weight, bias)
        low_rank = None
        if down is not None and up is not None:
            low_rank = product(rows, down).mul_(scale)
            output.addmm_(low_rank, up.T)
        ctx.scale = scale
        weight_is_trained = ctx.needs_input_grad[2]
        needs_hidden = down is not None or gate is not None or weight_is_trained
        ctx.save_for_backward(hidden if needs_hidden else None, gate, weight, down, up, low_rank)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (d_output,) = gradients
        hidden, gate, weight, down, up, low_rank = ctx.saved_tensors
        needs_d_hidden, needs_d_gate, needs_d_weight, needs_d_bias = ctx.needs_input_grad[:4]
        activated = None if gate is None else F.silu(gate)
        rows = hidden if activated is None else activated * hidden
        d_rows = product(d_output, weight.T) if needs_d_hidden or needs_d_gate else None
        d_down = None
        d_up = None
        if down is not None:
            d_low_rank = product(d_output, up.T).mul_(ctx.scale)
            d_down = weight_gradient(d_low_rank, rows)
            d_up = weight_gradient(d_output, low_rank)
            if d_rows is not None:
                d_rows.addmm_(d_low_rank, down)
        d_weight = weight_gradient(d_output, rows) if needs_d_weight else None
        d_bias = d_output.sum(0) if needs_d_bias else None
        d_hidden = d_rows
        d_gate = None
        if activated is not None and d_rows is not None:
            d_gate = torch.mul(d_rows, hidden, out=rows)  # Nothing needs `rows` any more.
            torch.ops.aten.silu_backward(d_gate, gate, grad_input=d_gate)
            d_hidden = d_rows.mul_(activated)
        return d_hidden, d_gate, d_weight, d_bias, d_down, d_up, None


class _LoraTerm(NamedTuple):
    down: Tensor | None = None
    up: Tensor | None = None
    scale: float = 1.0


_NO_LORA = _LoraTerm()


def _weight_of(layer: Any) -> Tensor:
    """Return a layer's weight as `(outputs, inputs)`. GPT-2's `Conv1D` stores it transposed."""
    return layer.weight.T if type(layer) is Conv1D else layer.weight


def _run_linear(layer: Any, hidden: Tensor, gate: Tensor | None, lora: _LoraTerm) -> Tensor:
    weight = _weight_of(layer)
    if lora is _NO_LORA and not torch.is_grad_enabled():
        return product(hidden, weight, layer.bias)
    if gate is not None:
        gate = gate.flatten(0, -2)
    output = _Linear.apply(hidden.flatten(0, -2), gate, weight, layer.bias, *lora)
    return output.unflatten(0, hidden.shape[:-1])


def _class_forward(layer: Any, hidden: Tensor, gate: Tensor | None) -> Tensor:
    """Run the layer as its class would, for a call that the quick form does not cover."""
    return type(layer).forward(layer, hidden if gate is None else F.silu(gate) * hidden)


def _plain_forward(layer: Any, hidden: Tensor, gate: Tensor | None = None) -> Tensor:
    if _is_cpu_fp32(hidden) and hidden.ndim > 1:
        return _run_linear(layer, hidden, gate, _NO_LORA)
    return _class_forward(layer, hidden, gate)


def _lora_forward(layer: Any, hidden: Tensor, gate: Tensor | None = None) -> Tensor:
    if not _is_cpu_fp32(hidden) or not adds_plain_term(layer):
        return _class_forward(layer, hidden, gate)
    (name,) = layer.active_adapters
    lora = _LoraTerm(layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name])
    return _run_linear(layer.base_layer, hidden, gate, lora)


def _gated_forward(mlp: Any, hidden: Tensor) -> Tensor:
    """Run a gated MLP, with the activation fused into `down_proj` so that it is not saved."""
    if not torch.is_grad_enabled():
        # Pass each layer one argument, since `pack_weights` may have replaced its `forward`.
        activated = F.silu(mlp.gate_proj(hidden), inplace=True)
        return mlp.down_proj(activated.mul_(mlp.up_proj(hidden)))
    return mlp.down_proj(gate=mlp.gate_proj(hidden), hidden=mlp.up_proj(hidden))


def _quick_forwards(model: PreTrainedModel) -> Forwards:
    from peft.tuners import lora

    quick: dict[torch.nn.Module, Callable] = {}
    for layer in model.modules():
        if type(layer) is lora.Linear and type(layer.base_layer) in _PLAIN_LINEAR_TYPES:
            quick[layer] = _lora_forward
        elif type(layer) in _PLAIN_LINEAR_TYPES and _suits_onednn(layer.weight):
            quick[layer] = _plain_forward
    for mlp in model.modules():
        if is_silu_mlp(mlp) and mlp.down_proj in quick:
            quick[mlp] = _gated_forward
    return {module: types.MethodType(function, module) for module, function in quick.items()}
