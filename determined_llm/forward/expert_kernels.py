"""A grouped matrix multiplication in Triton, for GPUs on which torch has no kernel for it.

On those, torch's `grouped_mm` waits for the device and then multiplies for one expert at a time.
Here all experts share one launch, and the host never learns how many rows each has.

The `rows` of all experts are sorted by expert, and `ends[e]` is the index just after the last row
of expert `e`. Only a machine with Triton can import this module.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 128
_INNER_TILE = 32  # Along the axis that is summed over.
_SMALLEST_TILE = 16  # Tensor cores take no less.
_LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 4}


@triton.jit
def _product_kernel(  # type: ignore[no-untyped-def]
    rows,
    weights,
    ends,
    output,
    expert_stride,
    input_stride,
    output_stride,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROW_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
):
    # Each expert's rows are cut into tiles. Find the expert and the rows of this program's tile.
    tile = tl.program_id(1)
    experts = tl.arange(0, PADDED_EXPERTS)
    all_ends = tl.load(ends + experts, mask=experts < EXPERTS, other=0)
    all_starts = tl.load(ends + experts - 1, mask=(experts > 0) & (experts < EXPERTS), other=0)
    tile_counts = tl.cdiv(all_ends - all_starts, ROW_TILE)
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    if expert >= EXPERTS:  # The grid has room for the most tiles that there can be.
        return
    earlier_tiles = tl.sum(tl.where(is_earlier, tile_counts, 0), 0)
    start = tl.load(ends + expert - 1, mask=expert > 0, other=0)
    row = (start + (tile - earlier_tiles) * ROW_TILE + tl.arange(0, ROW_TILE)).to(tl.int64)
    has_row = row[:, None] < tl.load(ends + expert)
    column = tl.program_id(0) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    has_column = column[None, :] < OUTPUTS

    own_weights = weights + expert.to(tl.int64) * expert_stride + column[None, :] * output_stride
    total = tl.zeros((ROW_TILE, OUTPUT_TILE), tl.float32)
    for first in range(0, INPUTS, INPUT_TILE):
        inner = first + tl.arange(0, INPUT_TILE)
        left_places = rows + row[:, None] * INPUTS + inner[None, :]
        left = tl.load(left_places, mask=has_row & (inner[None, :] < INPUTS), other=0.0)
        right_places = own_weights + inner[:, None] * input_stride
        right = tl.load(right_places, mask=has_column & (inner[:, None] < INPUTS), other=0.0)
        total = tl.dot(left, right, total)
    places = output + row[:, None] * OUTPUTS + column[None, :]
    tl.store(places, total.to(output.dtype.element_ty), mask=has_row & has_column)


@triton.jit
def _weight_gradient_kernel(  # type: ignore[no-untyped-def]
    rows,
    d_output,
    ends,
    d_weights,
    expert_stride,
    input_stride,
    output_stride,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROW_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
):
    # One program sums over all rows of its expert, so the order of the sum is always the same.
    expert = tl.program_id(2)
    first = tl.load(ends + expert - 1, mask=expert > 0, other=0)
    end = tl.load(ends + expert)
    inner = tl.program_id(1) * INPUT_TILE + tl.arange(0, INPUT_TILE)
    has_inner = inner[:, None] < INPUTS
    column = tl.program_id(0) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    has_column = column[None, :] < OUTPUTS

    total = tl.zeros((INPUT_TILE, OUTPUT_TILE), tl.float32)
    for start in range(first, end, ROW_TILE):
        row = (start + tl.arange(0, ROW_TILE)).to(tl.int64)
        left_places = rows + row[None, :] * INPUTS + inner[:, None]
        left = tl.load(left_places, mask=has_inner & (row[None, :] < end), other=0.0)
        right_places = d_output + row[:, None] * OUTPUTS + column[None, :]
        right = tl.load(right_places, mask=has_column & (row[:, None] < end), other=0.0)
        total = tl.dot(left, right, total)
    places = d_weights + expert.to(tl.int64) * expert_stride
    places += inner[:, None] * input_stride + column[None, :] * output_stride
    tl.store(places, total.to(d_weights.dtype.element_ty), mask=has_inner & has_column)


def _tile(width: int, largest: int) -> int:
    """Return the size of a tile along an axis, which is small for a narrow one such as LoRA's."""
    return min(max(triton.next_power_of_2(width), _SMALLEST_TILE), largest)


def _product(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    experts, inputs, outputs = weights.shape
    output = rows.new_empty(len(rows), outputs)
    output_tile = _tile(outputs, _TILE)
    most_row_tiles = len(rows) // _TILE + experts  # Each expert's last tile may be partly empty.
    _product_kernel[triton.cdiv(outputs, output_tile), most_row_tiles](
        rows.contiguous(),
        weights,
        ends,
        output,
        *weights.stride(),
        EXPERTS=experts,
        PADDED_EXPERTS=triton.next_power_of_2(experts),
        INPUTS=inputs,
        OUTPUTS=outputs,
        ROW_TILE=_TILE,
        INPUT_TILE=_tile(inputs, _INNER_TILE),
        OUTPUT_TILE=output_tile,
        **_LAUNCH_OPTIONS,
    )
    return output


def _weight_gradient(rows: Tensor, weights: Tensor, ends: Tensor, d_output: Tensor) -> Tensor:
    experts, inputs, outputs = weights.shape
    d_weights = torch.empty_like(weights)
    input_tile = _tile(inputs, _TILE)
    output_tile = _tile(outputs, _TILE)
    grid = (triton.cdiv(outputs, output_tile), triton.cdiv(inputs, input_tile), experts)
    _weight_gradient_kernel[grid](
        rows.contiguous(),
        d_output.contiguous(),
        ends,
        d_weights,
        *d_weights.stride(),
        INPUTS=inputs,
        OUTPUTS=outputs,
        ROW_TILE=_INNER_TILE,
        INPUT_TILE=input_tile,
        OUTPUT_TILE=output_tile,
        **_LAUNCH_OPTIONS,
    )
    return d_weights


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        # The rows are needed only for the gradient of the weights, which LoRA freezes.
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weights, ends)
        return _product(rows, weights, ends)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (d_output,) = d_outputs
        rows, weights, ends = ctx.saved_tensors
        needs_rows, needs_weights, _ = ctx.needs_input_grad
        d_rows = _product(d_output, weights.mT, ends) if needs_rows else None
        d_weights = _weight_gradient(rows, weights, ends, d_output) if needs_weights else None
        return d_rows, d_weights, None


def grouped_mm(rows: Tensor, weights: Tensor, offs: Tensor) -> Tensor:
    """Multiply each expert's rows by its weights, as `torch.nn.functional.grouped_mm` does.

    The first call for a device and a dtype tests the kernels, and raises `ArithmeticError` if they
    are wrong there.

    Args:
        rows: `(rows, inputs)`, in bf16 or fp16.
        weights: `(experts, inputs, outputs)`, in the same dtype, with any strides.
        offs: The `ends`, `(experts,)` in int32. The last must be the number of rows.
    """
    _test_kernels(rows.device, rows.dtype)
    return _GroupedProduct.apply(rows, weights, offs)


@functools.cache
def _test_kernels(device: torch.device, dtype: torch.dtype) -> None:
    """Compare both kernels with plain products, for experts with no, few and many rows."""
    counts = [3, 0, 150]
    generator = torch.Generator().manual_seed(0)
    shapes = [(sum(counts), 48), (len(counts), 48, 144), (sum(counts), 144)]
    rows, weights, d_output = (
        torch.randn(shape, generator=generator).to(dtype).double() for shape in shapes
    )
    parts = rows.split(counts)
    products = [part @ weight for part, weight in zip(parts, weights, strict=True)]
    gradients = [part.T @ d for part, d in zip(parts, d_output.split(counts), strict=True)]

    rows, weights, d_output = (tensor.to(device, dtype) for tensor in (rows, weights, d_output))
    ends = torch.tensor(counts).cumsum(0).to(device, torch.int32)
    for found, expected in (
        (_product(rows, weights, ends), torch.cat(products)),
        (_weight_gradient(rows, weights, ends, d_output), torch.stack(gradients)),
    ):
        error = (found.cpu().double() - expected).norm() / expected.norm()
        if not error <= torch.finfo(dtype).eps:  # NaN fails too.
            raise ArithmeticError("the grouped product differs from the plain one")
