"""Three attention kernels for padding-free batches, and a numerical test for such a kernel.

A flat row is several examples concatenated into one sequence. Its `Layout` holds the boundaries,
and a token attends only within its own example. `per_example` runs on any device. `varlen` and
`flex` handle all examples in one GPU call.

"Width" is the head dimension. A layer's "reach" is its sliding window or attention chunk size. A
"piece" is an example or, with chunked attention, one chunk of an example.
"""

import functools
import importlib.util
import inspect
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from determined_llm.forward.attention_layers import (
    AttentionLayer,
    AttentionSettings,
    Reach,
    apply_sinks,
    plain_attention,
)
from determined_llm.forward.layout import Layout, to_device
from determined_llm.forward.probe import Unsuitable, gap
from determined_llm.models import upstream

SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""torch's attention backends, without cuDNN's, which builds a graph for each new length."""

_FLEX_BLOCK = 128
# cuDNN is preferred only for lengths that are a multiple of this, which is rare by chance.
_CUDNN_MULTIPLE = 128
# The example lengths of the three test rows in `prove_kernel`. The second row makes `torch.compile`
# switch to dynamic shapes. The third has equal lengths, as pretraining blocks do.
_PROOF_ROWS = ((150, 3, 70, 1, 200), (150, 3, 70), (128, 128))
_PROOF_REACH = 48

Kernel = Callable[[Tensor, Tensor, Tensor, Layout, AttentionSettings], Tensor]
"""Takes query, key and value as `(1, heads, tokens, width)`. Returns `(1, tokens, heads, width)`.

Key and value may have fewer heads than the query, and the value may have another width.
"""


def _piece_bounds(layout: Layout, chunk: int) -> np.ndarray:
    """Return the start index of each piece, then the row's length (flash's `cu_seqlens`)."""
    positions = layout.positions % chunk if chunk else layout.positions
    return np.append(np.flatnonzero(positions == 0), len(positions))


def _piece_lengths(layout: Layout, chunk: int) -> list[int]:
    return list(np.diff(_piece_bounds(layout, chunk)).tolist())


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    """Repeat the heads of a key or a value, so that each head of the query has a copy."""
    return shared.repeat_interleave(query.shape[1] // shared.shape[1], 1)


def _as_batch(count: int, *rows: Tensor) -> list[Tensor]:
    """View flat rows of `count` pieces of one length as `(count, heads, length, width)`."""
    return [row.squeeze(0).unflatten(1, (count, -1)).transpose(0, 1) for row in rows]


def per_example(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, settings: AttentionSettings
) -> Tensor:
    """Attend to one example at a time. This `Kernel` fits any layer, and is fastest on a CPU."""
    lengths = layout.derive(_piece_lengths, settings.reach.chunk)
    if len(set(lengths)) == 1:  # Equal lengths, as in pretraining, can run as one ordinary batch.
        query, key, value = _as_batch(len(lengths), query, key, value)
        return _attend_causally(query, key, value, settings).flatten(0, 1)[None]
    pieces = zip(
        query.split(lengths, 2), key.split(lengths, 2), value.split(lengths, 2), strict=True
    )
    return torch.cat([_attend_causally(*piece, settings) for piece in pieces], dim=1)


def _attend_causally(
    query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings
) -> Tensor:
    """Attend within each row of an ordinary batch, and return `(rows, tokens, heads, width)`."""
    window = settings.reach.window
    if not settings.suits_sdpa:
        output = plain_attention(query, key, value, _causal_mask(query, window), settings)
        return output.transpose(1, 2).contiguous()
    mask = _causal_mask(query, window) if 0 < window < query.shape[2] else None
    # Repeat the key and value heads. With grouped-query attention, SDPA would otherwise materialize
    # the whole score matrix in these cases.
    if mask is not None or not query.is_cpu:
        key = _for_each_head(key, query)
        value = _for_each_head(value, query)
    with sdpa_kernel(SDPA_BACKENDS):
        output = F.scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=mask,
            dropout_p=settings.dropout,
            is_causal=mask is None,
            scale=settings.scale,
            enable_gqa=key.shape[1] != query.shape[1],
        )
    return output.transpose(1, 2).contiguous()


def _causal_mask(query: Tensor, window: int) -> Tensor:
    length = query.shape[2]
    causal = query.new_ones(length, length, dtype=torch.bool).tril()
    return causal.triu(1 - window) if window else causal


def _bounds_and_longest(layout: Layout, chunk: int) -> tuple[Tensor, int]:
    bounds = _piece_bounds(layout, chunk)
    return to_device(bounds, layout.device, torch.int32), int(np.diff(bounds).max())


def _computed_bounds_and_longest(layout: Layout) -> tuple[Tensor, int]:
    bounds = np.cumsum([0, *layout.computed_lengths])
    return to_device(bounds, layout.device, torch.int32), max(layout.computed_lengths)


def varlen(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, settings: AttentionSettings
) -> Tensor:
    """Attend to all examples with one variable-length FlashAttention call. This is a `Kernel`.

    It uses the `flash_attn` package if that is installed, and otherwise PyTorch's `varlen_attn`. If
    all pieces have the same length, a multiple of 128, and there is neither a sliding window nor
    dropout, it runs them as an ordinary batch through SDPA instead.

    In a layer without chunks, `query` may hold only the layout's computed tokens, and so does the
    result. FlashAttention takes an example's queries to be its last tokens.

    Raises:
        Unsuitable: The layer has a soft cap or attention sinks, or it has dropout and `flash_attn`
            is not installed.
    """
    if not settings.suits_sdpa:
        raise Unsuitable("it has no soft cap or sinks")
    bounds, longest = layout.derive(_bounds_and_longest, settings.reach.chunk)
    query_bounds = bounds
    most_queries = longest
    if query.shape[2] < key.shape[2]:
        query_bounds, most_queries = layout.derive(_computed_bounds_and_longest)
    pieces = len(bounds) - 1
    value_width = value.shape[3]
    # The kernel needs equal head dimensions, so pad a narrower value, as latent attention (MLA)
    # has.
    if value_width < query.shape[3]:
        value = F.pad(value, (0, query.shape[3] - value_width))

    has_even_blocks = longest * pieces == query.shape[2] and longest % _CUDNN_MULTIPLE == 0
    if has_even_blocks and not settings.reach.window and not settings.dropout:
        batch = _as_batch(pieces, query, key, value)
        return _first_columns(_attend_even_blocks(batch, settings.scale), value_width)

    if importlib.util.find_spec("flash_attn"):
        from flash_attn import flash_attn_varlen_func

        kernel = functools.partial(
            flash_attn_varlen_func,
            dropout_p=settings.dropout,
            softmax_scale=settings.scale,
            causal=True,
            deterministic=torch.are_deterministic_algorithms_enabled(),
        )
    elif settings.dropout:
        raise Unsuitable("PyTorch's has no dropout")
    else:
        from torch.nn.attention.varlen import varlen_attn

        kernel = functools.partial(varlen_attn, scale=settings.scale)
        if _asks_about_grouped_heads(varlen_attn):
            kernel = functools.partial(kernel, enable_gqa=True)
    # Squeeze, since the gradient of `tensor[0]` would be copied into new zeros.
    tokens_first = [tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value)]
    window = (settings.reach.window - 1, 0)  # The keys seen before and after. -1 means all.
    output = kernel(*tokens_first, query_bounds, bounds, most_queries, longest, window_size=window)
    return _first_columns(output[None], value_width)


def _first_columns(output: Tensor, width: int) -> Tensor:
    """Drop the columns that padded the values. Even a whole slice would copy the gradient."""
    return output if output.shape[-1] == width else output[..., :width]


def _attend_even_blocks(batch: list[Tensor], scale: float) -> Tensor:
    """Run SDPA on pieces of equal length, preferring cuDNN's backend.

    cuDNN builds a graph for each shape. That pays off here, since pretraining repeats its shapes.
    """
    query, key, value = batch
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *SDPA_BACKENDS], set_priority=True):
        output = F.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scale, enable_gqa=True
        )
    return output.transpose(1, 2).flatten(0, 1)[None]


@functools.cache
def _asks_about_grouped_heads(function: Callable) -> bool:
    """Say whether `varlen_attn` has `enable_gqa`. Before torch 2.12 it takes them unasked."""
    return "enable_gqa" in inspect.signature(function).parameters


def _block_mask(layout: Layout, reach: Reach, size: int) -> object:
    """Build FlexAttention's mask for a row that is padded to `size` tokens.

    The mask is derived from the first key that each query sees, so the dense `(size, size)` mask is
    never materialized.
    """
    from torch.nn.attention.flex_attention import BlockMask

    positions = layout.positions
    first_seen_key = np.arange(size)  # A token that pads the row sees only itself.
    first_seen_key[: len(positions)] += reach.first_seen(positions) - positions

    # These arrays have a row for each block of queries, and a column for each block of keys.
    first_by_block = first_seen_key.reshape(-1, _FLEX_BLOCK)
    key_blocks = np.arange(len(first_by_block))
    query_blocks = key_blocks[:, None]
    is_full = (key_blocks * _FLEX_BLOCK >= first_by_block[:, -1:]) & (key_blocks < query_blocks)
    is_seen = (key_blocks >= first_by_block[:, :1] // _FLEX_BLOCK) & (key_blocks <= query_blocks)
    is_partial = is_seen & ~is_full

    tables = []
    for is_chosen in (is_partial, is_full):
        counts = is_chosen.sum(1)
        chosen_first = np.argsort(~is_chosen, axis=1, kind="stable")
        for table in (counts, chosen_first):
            tables.append(to_device(table, layout.device, torch.int32)[None, None])
    first_keys = to_device(first_seen_key, layout.device, torch.int32)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= first_keys[query])

    return BlockMask.from_kv_blocks(*tables, BLOCK_SIZE=_FLEX_BLOCK, mask_mod=sees)  # type: ignore[misc, arg-type]


@functools.cache
def _flex_function(cap: float | None, compiled: bool) -> Callable:
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return (score / cap).tanh() * cap  # type: ignore[operator]

    function: Callable = torch.compile(flex_attention) if compiled else flex_attention
    score_mod = capped if cap else None
    return functools.partial(function, score_mod=score_mod, return_aux=AuxRequest(lse=True))


def _shared_memory(device: torch.device) -> int:
    """Return the most bytes of shared memory that a thread block may use, or 0 off CUDA."""
    if device.type != "cuda":
        return 0
    card = torch.cuda.get_device_properties(device)
    # An AMD card has no larger amount to opt in to.
    return getattr(card, "shared_memory_per_block_optin", 0) or card.shared_memory_per_block


def _flex_tiles(width: int, dtype: torch.dtype, shared_memory: int) -> dict[str, int] | None:
    """Return FlexAttention's `kernel_options` if its own tiles may not fit the card, else None.

    torch chooses its tiles by the card's generation alone, and for wide heads they exceed the
    card's `shared_memory`, which is in bytes.
    """
    row_bytes = 2 ** math.ceil(math.log2(width)) * dtype.itemsize  # Triton pads the width.
    fitting_rows = shared_memory // row_bytes
    if fitting_rows >= 256:  # Only heads of 256 or more, or in fp32, leave room for fewer.
        return None
    size = 32 if fitting_rows >= 160 else 16  # The backward kernel holds four tiles at once.
    tiles = ("fwd_BLOCK_M", "fwd_BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2")
    return dict.fromkeys(tiles, size) | {"num_stages": 1, "num_warps": 4}


def flex(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, settings: AttentionSettings
) -> Tensor:
    """Attend to all examples with one FlexAttention call. This is a `Kernel`.

    On a GPU, the first call compiles FlexAttention. A nonzero dropout raises `Unsuitable`.
    """
    if settings.dropout:
        raise Unsuitable("it has no dropout")
    tokens = query.shape[2]
    # Pad to whole blocks, and to at least two, so that one compilation serves every length.
    size = max(math.ceil(tokens / _FLEX_BLOCK), 2) * _FLEX_BLOCK
    padded = [
        F.pad(tensor, (0, 0, 0, size - tokens)).contiguous() for tensor in (query, key, value)
    ]
    # Pass None for the default scale. If `torch.compile` saw two different numbers here, it would
    # treat the scale as dynamic.
    scale = None if settings.scale == query.shape[3] ** -0.5 else settings.scale
    card_memory = _shared_memory(query.device)
    options = None
    if card_memory:
        upstream.prepare_compiler()
        options = _flex_tiles(query.shape[3], query.dtype, card_memory)
    function = _flex_function(settings.cap, compiled=bool(card_memory))
    output, extra = function(
        *padded,
        block_mask=layout.derive(_block_mask, settings.reach, size),
        scale=scale,
        enable_gqa=True,
        kernel_options=options,
    )
    if settings.sinks is not None:
        output = apply_sinks(output, extra.lse, settings.sinks)
    return output[:, :, :tokens].transpose(1, 2).contiguous()


KERNELS: dict[str, Kernel] = {"varlen": varlen, "flex": flex}
"""The kernels that must pass `prove_kernel` before use, by their names in a job's plan."""


@torch.enable_grad()
def prove_kernel(
    kernel: Kernel, layer: AttentionLayer, dropout: float, dtype: torch.dtype, device: torch.device
) -> None:
    """Compare a kernel's output and gradients in `dtype` with those of `per_example` in fp32.

    The inputs are random, with the head counts and widths of `layer`. The layer's window or chunk
    is limited to 48 tokens, so that some test examples exceed it. If `dropout` is nonzero, the
    kernel is also called once with dropout, only to check that the call does not raise.

    Raises:
        Unsuitable: The results differ by more than rounding, or the kernel lacks a feature.
    """
    reach = Reach(*(min(limit, _PROOF_REACH) for limit in layer.reach))
    tolerance = max(4 * torch.finfo(dtype).eps, 2e-3)

    def results(function: Kernel, precision: torch.dtype, lengths: Sequence[int]) -> list[Tensor]:
        *inputs, d_output = _random_inputs(layer, sum(lengths), dtype, device)
        query, key, value, sinks = (tensor.to(precision).requires_grad_() for tensor in inputs)
        settings = AttentionSettings(layer.width**-0.5, reach, layer.cap)
        differentiated = [query, key, value]
        if layer.has_sinks:
            settings = settings._replace(sinks=sinks)
            differentiated.append(sinks)
        layout = Layout(lengths, device)
        with torch.autocast(device.type, enabled=False):
            output = function(query, key, value, layout, settings)
            if dropout:
                function(query, key, value, layout, settings._replace(dropout=dropout))
        return [output, *torch.autograd.grad(output, differentiated, d_output.to(precision))]

    for lengths in _PROOF_ROWS:
        relative_errors = map(
            gap, results(kernel, dtype, lengths), results(per_example, torch.float32, lengths)
        )
        if not all(error <= tolerance for error in relative_errors):  # NaN fails too.
            raise Unsuitable("its results differ from plain attention's")


def _random_inputs(
    layer: AttentionLayer, tokens: int, dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    """Return a random query, key, value, sinks and output gradient, from a fixed seed."""
    shapes = [
        (1, layer.heads, tokens, layer.width),
        (1, layer.key_heads, tokens, layer.width),
        (1, layer.key_heads, tokens, layer.value_width),
        (layer.heads,),
        (1, tokens, layer.heads, layer.value_width),
    ]
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
