"""A faster LoRA layer for training on a GPU, over plain or 4-bit frozen weights.

peft writes the frozen product and the LoRA term to memory, and then reads both to add them. Here
the frozen product adds itself onto the LoRA term as it is computed, which costs next to nothing.
The backward pass does the same. Only each layer's `forward` is replaced, so its weights stay.

"Rows" are a layer's inputs, one for each token. `down` and `up` are LoRA's A and B.
"""

import types
from typing import Any, NamedTuple

import torch
from torch import Tensor

from determined_llm.models.forwards import Forwards

_FOUR_BIT_LAYER = "Linear4bit"  # The name of both peft's class and bitsandbytes'.
_BLOCK_SIZE = 64
_SECOND_BLOCK_SIZE = 256


def adds_plain_term(layer: Any) -> bool:
    """Say whether peft's layer now adds exactly `scale * up @ down` to its base layer."""
    (name,) = layer.active_adapters
    if layer.disable_adapters or layer.merged or layer.lora_variant or name not in layer.lora_A:
        return False
    return layer.lora_B[name].bias is None and not (layer.training and _has_dropout(layer))


def _has_dropout(layer: Any) -> bool:
    return any(getattr(dropout, "p", 0) > 0 for dropout in layer.lora_dropout.values())


def lora_forwards(blocks: list[torch.nn.Module]) -> Forwards:
    """Return a `forward` for each LoRA layer in these blocks that has no dropout or variant."""
    layers = [layer for block in blocks for layer in block.modules() if _is_suited(layer)]
    return {layer: types.MethodType(_forward, layer) for layer in layers}


def _is_suited(layer: Any) -> bool:
    from peft.tuners import lora

    if not isinstance(layer, lora.LoraLayer) or _has_dropout(layer):
        return False
    base = layer.base_layer
    if type(layer) is lora.Linear and type(base) is torch.nn.Linear:
        has_known_weight = type(base.weight) is torch.nn.Parameter
    else:
        is_four_bit = type(layer).__name__ == type(base).__name__ == _FOUR_BIT_LAYER
        has_known_weight = is_four_bit and _is_double_quantized(base.weight.quant_state)
    return has_known_weight and not base.weight.requires_grad and adds_plain_term(layer)


def _is_double_quantized(state: Any) -> bool:
    """Say whether a 4-bit weight is stored as this package's `model.quantization` stores it."""
    if not state.nested:
        return False
    return (state.blocksize, state.state2.blocksize) == (_BLOCK_SIZE, _SECOND_BLOCK_SIZE)


class _FrozenWeight(NamedTuple):
    """A weight as plain tensors, which is how a compiled graph can pass it to an operator."""

    values: Tensor
    scales: list[Tensor]
    """The tensors that restore 4-bit values, and none for plain ones."""
    quantization: str


def _frozen_weight_of(base: Any) -> _FrozenWeight:
    if type(base) is torch.nn.Linear:
        return _FrozenWeight(base.weight, [], "")
    state = base.weight.quant_state
    scales = [state.absmax, state.offset, state.state2.absmax, state.state2.code]
    return _FrozenWeight(base.weight, scales, state.quant_type)


def _restored(weight: _FrozenWeight, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """Return the weight as a matrix of `shape`, which is `(outputs, inputs)`."""
    if not weight.quantization:
        return weight.values.to(dtype)
    from bitsandbytes.functional import QuantState, dequantize_4bit

    absmax, offset, second_absmax, code = weight.scales
    second = QuantState(second_absmax, code=code, blocksize=_SECOND_BLOCK_SIZE, dtype=torch.float32)
    state = QuantState(
        absmax,
        torch.Size(shape),
        blocksize=_BLOCK_SIZE,
        quant_type=weight.quantization,
        dtype=dtype,
        offset=offset,
        state2=second,
    )
    return dequantize_4bit(weight.values.data.view(-1, 1), state)


def _add_frozen_product(
    output: Tensor, rows: Tensor, weight: _FrozenWeight, is_backward: bool
) -> Tensor:
    """Add `rows @ weight.T` to `output` in place, or `rows @ weight` in the backward pass."""
    if is_backward:
        matrix = _restored(weight, (rows.shape[1], output.shape[1]), rows.dtype)
    else:
        matrix = _restored(weight, (output.shape[1], rows.shape[1]), rows.dtype).T
    return output.addmm_(rows, matrix)


# This is an operator so that the compiler leaves it whole. It would otherwise take the sum apart
# again, and might keep a restored 4-bit weight for the backward pass. `custom_op` would define it
# too, but adds Python to each call, and with few tokens the host hardly keeps up with the GPU.
torch.library.define(
    "detllm::two_products",
    "(Tensor low_rank, Tensor factor, Tensor rows, Tensor values, Tensor[] scales, "
    "str quantization, bool is_backward) -> Tensor",
)


@torch.library.impl("detllm::two_products", "default")
def _two_products(
    low_rank: Tensor,
    factor: Tensor,
    rows: Tensor,
    values: Tensor,
    scales: list[Tensor],
    quantization: str,
    is_backward: bool,
) -> Tensor:
    """Return `low_rank @ factor`, plus the product of `rows` with a `_FrozenWeight`."""
    weight = _FrozenWeight(values, scales, quantization)
    return _add_frozen_product(low_rank @ factor, rows, weight, is_backward)


@torch.library.register_fake("detllm::two_products")
def _shape_of_two_products(low_rank: Tensor, factor: Tensor, *_: object) -> Tensor:
    return low_rank.new_empty(low_rank.shape[0], factor.shape[1])


class _LoraProduct(torch.autograd.Function):
    """Computes `rows @ (weight + scale * up @ down).T`, where `weight` has no gradient.

    Unless `is_whole`, the result lacks the frozen product, and the caller must add that in place.
    """

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        down: Tensor,
        up: Tensor,
        scale: float,
        weight: _FrozenWeight,
        is_whole: bool,
    ) -> Tensor:
        low_rank = rows @ down.T * scale
        ctx.save_for_backward(rows, down, up, low_rank)
        ctx.scale = scale
        ctx.weight = weight
        if is_whole:
            return torch.ops.detllm.two_products(low_rank, up.T, rows, *weight, False)
        return low_rank @ up.T

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (d_output,) = gradients
        rows, down, up, low_rank = ctx.saved_tensors
        d_low_rank = d_output @ up * ctx.scale
        d_rows = None
        if ctx.needs_input_grad[0]:
            d_rows = torch.ops.detllm.two_products(d_low_rank, down, d_output, *ctx.weight, True)
        return d_rows, d_low_rank.T @ rows, d_output.T @ low_rank, None, None, None


def _forward(layer: Any, hidden: Tensor) -> Tensor:
    (name,) = layer.active_adapters
    is_compiling = torch.compiler.is_compiling()
    # Decoding neither compiles nor takes gradients. With its few rows, peft's own way is as quick.
    if not (is_compiling or torch.is_grad_enabled()) or not adds_plain_term(layer):
        return type(layer).forward(layer, hidden)
    down = layer.lora_A[name].weight
    up = layer.lora_B[name].weight
    dtype = hidden.dtype
    if torch.is_autocast_enabled(hidden.device.type):
        dtype = torch.get_autocast_dtype(hidden.device.type)
    elif dtype != down.dtype:  # peft then computes the LoRA term more precisely than the product.
        return type(layer).forward(layer, hidden)

    base = layer.base_layer
    weight = _frozen_weight_of(base)
    rows = hidden.flatten(0, -2).to(dtype)
    factors = (down.to(dtype), up.to(dtype))
    output = _LoraProduct.apply(rows, *factors, layer.scaling[name], weight, is_compiling)
    if not is_compiling:
        # Add it after all tensors are saved. A checkpoint stops recomputing at its last saved
        # tensor, and so skips this product in a block's last layer.
        with torch.no_grad():
            _add_frozen_product(output, rows, weight, is_backward=False)
    if base.bias is not None:
        output = output + base.bias.to(dtype)
    return output.unflatten(0, hidden.shape[:-1])
