"""The Triton kernels of decoding on a GPU. Only a machine with Triton can import this module.

A *row* is one sequence in the batch. A *pool* holds all cached keys, or all cached values, of one
layer, here with the shape (cache slots, heads, width). A row's slots are contiguous. No kernel is
specialized for a number of rows or a length, so the start-up test compiles all that a job needs.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_SMALLEST_TILE = 16  # Tensor cores take no less.
_MOST_KEYS_IN_A_TILE = 64
_BYTES_IN_A_TILE = 2**14
# With fewer rows and heads than this, each row's keys are split over several programs.
_PROGRAMS_THAT_FILL_A_GPU = 512
_MOST_SPLITS = 32
_ATTENTION_OPTIONS = {"num_warps": 4, "num_stages": 2}
_POINTWISE_TILE = 2048


class KeyScoring(NamedTuple):
    """How a layer scores its keys. The fields are those of `AttentionSettings` and its `Reach`."""

    scale: float
    window: int = 0
    chunk: int = 0
    cap: float | None = None
    sinks: Tensor | None = None


@triton.jit(do_not_specialize_on_alignment=["positions", "cache_slots"])
def _attention_kernel(  # type: ignore[no-untyped-def]
    queries,
    keys,
    values,
    positions,
    cache_slots,
    sinks,
    outputs,
    log_totals,
    scale,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    STORED_VALUE_WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    CAP: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    WIDTH_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
):
    # One program serves the query heads that share a key head, so it reads those keys only once.
    row = (tl.program_id(0) // KEY_HEADS).to(tl.int64)
    key_head = tl.program_id(0) % KEY_HEADS
    split = tl.program_id(1)
    splits = tl.num_programs(1)

    position = tl.load(positions + row).to(tl.int32)
    first_slot = tl.load(cache_slots + row) - position
    first_seen = position * 0
    if WINDOW:
        first_seen = tl.maximum(position + 1 - WINDOW, 0)
    if CHUNK:
        first_seen = position - position % CHUNK
    keys_in_a_split = tl.cdiv(position + 1 - first_seen, splits * KEY_TILE) * KEY_TILE
    start = first_seen + split * keys_in_a_split
    end = tl.minimum(start + keys_in_a_split, position + 1)

    is_head = tl.arange(0, GROUP_TILE) < GROUP
    head = key_head * GROUP + tl.arange(0, GROUP_TILE)
    query_index = row * (KEY_HEADS * GROUP) + head
    column = tl.arange(0, WIDTH_TILE)[None, :]
    value_column = tl.arange(0, VALUE_TILE)[None, :]
    is_in_query = is_head[:, None] & (column < WIDTH)
    query = tl.load(queries + query_index[:, None] * WIDTH + column, mask=is_in_query, other=0)

    # This is the online softmax. `total` and `output` are relative to the largest score so far.
    largest = tl.full((GROUP_TILE,), float("-inf"), tl.float32)
    total = tl.zeros((GROUP_TILE,), tl.float32)
    output = tl.zeros((GROUP_TILE, VALUE_TILE), tl.float32)
    if sinks is not None:  # A sink is one more score, with no value. Only the first split has it.
        sink = tl.load(sinks + head, mask=is_head, other=0).to(tl.float32)
        largest = tl.where(split == 0, sink, largest)
        total = tl.where(split == 0, 1.0, total)
    for first in range(start, end, KEY_TILE):
        place = first + tl.arange(0, KEY_TILE)
        is_key = place < end
        index = ((first_slot + place) * KEY_HEADS + key_head)[:, None]
        is_in_key = is_key[:, None] & (column < WIDTH)
        key = tl.load(keys + index * WIDTH + column, mask=is_in_key, other=0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if CAP is not None:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)  # This is tanh.
        scores = tl.where(is_key[None, :], scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        shrinking = tl.exp(largest - new_largest)
        weights = tl.exp(scores - new_largest[:, None])
        largest = new_largest
        total = total * shrinking + tl.sum(weights, 1)
        is_in_value = is_key[:, None] & (value_column < VALUE_WIDTH)
        value_places = values + index * STORED_VALUE_WIDTH + value_column
        value = tl.load(value_places, mask=is_in_value, other=0)
        output *= shrinking[:, None]
        output = tl.dot(weights.to(value.dtype), value, output, input_precision="ieee")

    total = tl.where(total == 0, 1.0, total)  # A split without keys gives zeros, and -inf.
    result_index = query_index * splits + split
    tl.store(log_totals + result_index, largest + tl.log(total), mask=is_head)
    is_in_output = is_head[:, None] & (value_column < VALUE_WIDTH)
    output_places = outputs + result_index[:, None] * VALUE_WIDTH + value_column
    tl.store(output_places, output / total[:, None], mask=is_in_output)


@triton.jit(do_not_specialize=["splits"])
def _joining_kernel(  # type: ignore[no-untyped-def]
    parts,
    log_totals,
    outputs,
    splits,
    WIDTH: tl.constexpr,
    WIDTH_TILE: tl.constexpr,
    SPLIT_TILE: tl.constexpr,
):
    query_index = tl.program_id(0).to(tl.int64)
    is_split = tl.arange(0, SPLIT_TILE) < splits
    part_index = query_index * splits + tl.arange(0, SPLIT_TILE)
    column = tl.arange(0, WIDTH_TILE)
    log_total = tl.load(log_totals + part_index, mask=is_split, other=float("-inf"))
    weights = tl.exp(log_total - tl.max(log_total, 0))
    is_in_part = is_split[:, None] & (column[None, :] < WIDTH)
    part = tl.load(parts + part_index[:, None] * WIDTH + column[None, :], mask=is_in_part, other=0)
    output = tl.sum(part.to(tl.float32) * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(outputs + query_index * WIDTH + column, output, mask=column < WIDTH)


def _tile(size: int) -> int:
    return max(triton.next_power_of_2(size), _SMALLEST_TILE)


def attend_newest(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    cache_slots: Tensor,
    scoring: KeyScoring,
) -> Tensor:
    """Attend from each row's newest token to its cached tokens, which include that one.

    Args:
        query: The shape is (rows, heads, width). The result has that shape, in the values' width.
        keys: The pool of keys.
        values: The pool of values, or a view of its first columns.
        positions: The index of each newest token in its row, as int64.
        cache_slots: The cache slot of each newest token, as int64.
    """
    rows, heads, width = query.shape
    _, key_heads, value_width = values.shape
    programs = rows * key_heads
    splits = min(math.ceil(_PROGRAMS_THAT_FILL_A_GPU / programs), _MOST_SPLITS)
    parts = query.new_empty(rows, heads, splits, value_width)
    log_totals = query.new_empty(rows, heads, splits, dtype=torch.float32)
    fitting_keys = _BYTES_IN_A_TILE // (_tile(max(width, value_width)) * keys.itemsize)
    _attention_kernel[programs, splits](
        query.contiguous(),
        keys,
        values,
        positions.contiguous(),
        cache_slots.contiguous(),
        scoring.sinks,
        parts,
        log_totals,
        float(scoring.scale),
        KEY_HEADS=key_heads,
        GROUP=heads // key_heads,
        WIDTH=width,
        VALUE_WIDTH=value_width,
        STORED_VALUE_WIDTH=values.stride(1),
        WINDOW=scoring.window,
        CHUNK=scoring.chunk,
        CAP=scoring.cap or None,
        GROUP_TILE=_tile(heads // key_heads),
        WIDTH_TILE=_tile(width),
        VALUE_TILE=_tile(value_width),
        KEY_TILE=_tile(min(fitting_keys, _MOST_KEYS_IN_A_TILE)),
        **_ATTENTION_OPTIONS,
    )
    if splits == 1:
        return parts[:, :, 0]
    output = query.new_empty(rows, heads, value_width)
    _joining_kernel[(rows * heads,)](
        parts,
        log_totals,
        output,
        splits,
        WIDTH=value_width,
        WIDTH_TILE=_tile(value_width),
        SPLIT_TILE=_MOST_SPLITS,
        num_warps=2,
    )
    return output


@triton.jit
def _rotate_heads(  # type: ignore[no-untyped-def]
    source,
    target,
    cosine,
    sine,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    WIDTH_TILE: tl.constexpr,
):
    head = tl.arange(0, HEAD_TILE)[:, None]
    column = tl.arange(0, WIDTH_TILE)[None, :]
    is_inside = (head < HEADS) & (column < WIDTH)
    is_first_half = column < WIDTH // 2
    places = source + head * WIDTH + column
    own = tl.load(places, mask=is_inside).to(tl.float32)
    later = tl.load(places + WIDTH // 2, mask=is_inside & is_first_half, other=0).to(tl.float32)
    earlier = tl.load(places - WIDTH // 2, mask=is_inside & ~is_first_half, other=0).to(tl.float32)
    rotated = own * cosine + (earlier - later) * sine
    tl.store(target + head * WIDTH + column, rotated, mask=is_inside)


@triton.jit
def _rotary_kernel(  # type: ignore[no-untyped-def]
    queries,
    keys,
    cosines,
    sines,
    new_queries,
    new_keys,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    KEY_HEAD_TILE: tl.constexpr,
    WIDTH_TILE: tl.constexpr,
):
    first = tl.program_id(0).to(tl.int64) * WIDTH
    column = tl.arange(0, WIDTH_TILE)[None, :]
    cosine = tl.load(cosines + first + column, mask=column < WIDTH).to(tl.float32)
    sine = tl.load(sines + first + column, mask=column < WIDTH).to(tl.float32)
    query = queries + first * HEADS
    new_query = new_queries + first * HEADS
    _rotate_heads(query, new_query, cosine, sine, HEADS, WIDTH, HEAD_TILE, WIDTH_TILE)
    key = keys + first * KEY_HEADS
    new_key = new_keys + first * KEY_HEADS
    _rotate_heads(key, new_key, cosine, sine, KEY_HEADS, WIDTH, KEY_HEAD_TILE, WIDTH_TILE)


def rotate(query: Tensor, key: Tensor, cosines: Tensor, sines: Tensor) -> tuple[Tensor, Tensor]:
    """Apply Llama's rotary embedding to a query and a key of the shape (tokens, heads, width).

    `cosines` and `sines` have the shape (tokens, width).
    """
    tokens, heads, width = query.shape
    key_heads = key.shape[1]
    new_query = query.new_empty(query.shape)
    new_key = key.new_empty(key.shape)
    _rotary_kernel[(tokens,)](
        *(each.contiguous() for each in (query, key, cosines, sines)),
        new_query,
        new_key,
        HEADS=heads,
        KEY_HEADS=key_heads,
        WIDTH=width,
        HEAD_TILE=triton.next_power_of_2(heads),
        KEY_HEAD_TILE=triton.next_power_of_2(key_heads),
        WIDTH_TILE=triton.next_power_of_2(width),
    )
    return new_query, new_key


@triton.jit
def _gating_kernel(gates, values, outputs, WIDTH: tl.constexpr, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    index = tl.program_id(0).to(tl.int64) * WIDTH + column
    gate = tl.load(gates + index, mask=column < WIDTH).to(tl.float32)
    value = tl.load(values + index, mask=column < WIDTH).to(tl.float32)
    tl.store(outputs + index, gate * tl.sigmoid(gate) * value, mask=column < WIDTH)


def silu_gated(gate: Tensor, value: Tensor) -> Tensor:
    """Return `silu(gate) * value`, for two tensors of one shape and dtype."""
    width = gate.shape[-1]
    output = gate.new_empty(gate.shape)
    grid = (gate.numel() // width, triton.cdiv(width, _POINTWISE_TILE))
    _gating_kernel[grid](gate.contiguous(), value.contiguous(), output, width, _POINTWISE_TILE)
    return output


@triton.jit(do_not_specialize_on_alignment=["cache_slots"])
def _storing_kernel(  # type: ignore[no-untyped-def]
    keys,
    values,
    key_pool,
    value_pool,
    cache_slots,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TILE: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(cache_slots + token)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    key = tl.load(keys + token * KEY_SIZE + column, mask=column < KEY_SIZE)
    tl.store(key_pool + slot * KEY_SIZE + column, key, mask=column < KEY_SIZE)
    value = tl.load(values + token * VALUE_SIZE + column, mask=column < VALUE_SIZE)
    tl.store(value_pool + slot * VALUE_SIZE + column, value, mask=column < VALUE_SIZE)


def store(key: Tensor, value: Tensor, pools: list[Tensor], cache_slots: Tensor) -> None:
    """Write keys and values of the shape (tokens, heads, width) to their slots in the two pools."""
    sizes = [math.prod(each.shape[1:]) for each in (key, value)]
    tile = min(triton.next_power_of_2(max(sizes)), _POINTWISE_TILE)
    grid = (len(key), triton.cdiv(max(sizes), tile))
    new = (key.contiguous(), value.contiguous())
    _storing_kernel[grid](*new, *pools, cache_slots.contiguous(), *sizes, tile)
