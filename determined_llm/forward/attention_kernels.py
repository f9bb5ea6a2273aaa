"""Three ways to attend within the examples of a flat row, and the proof that picks one.

Each takes query, key and value as `(1, heads, tokens, width)`, and returns tokens before heads.
"""

import functools
import importlib.util
import inspect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from determined_llm.forward import probe
from determined_llm.forward.layout import Layout, to_device
from determined_llm.forward.probe import Unsuitable
from determined_llm.forward.reach import AttentionLayer, Reach

# Without cuDNN's, which builds a graph for each new length.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_FLEX_BLOCK = 128
_CUDNN_MULTIPLE = 128  # Few examples have such a length by chance.
# The second row makes shapes dynamic, and the third is one of blocks.
_PROOF_ROWS, _PROOF_REACH = ((150, 3, 70, 1, 200), (150, 3, 70), (128, 128)), 48


class Options(NamedTuple):
    layout: Layout
    reach: Reach
    scale: float | None = None
    cap: float | None = None
    dropout: float = 0.0
    sinks: Tensor | None = None
    """For each head, the score of a key that has no value."""


Kernel = Callable[[Tensor, Tensor, Tensor, Options], Tensor]


def _starts(layout: Layout, chunk: int) -> np.ndarray:
    """A chunk is as closed as an example."""
    begins = layout.positions % chunk if chunk else layout.positions
    return np.append(np.flatnonzero(begins == 0), len(begins))


def _pieces(layout: Layout, chunk: int) -> list[int]:
    return list(np.diff(_starts(layout, chunk)).tolist())


def _repeated(query: Tensor, *shared: Tensor) -> list[Tensor]:
    return [x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in shared]


def _as_batch(count: int, *rows: Tensor) -> list[Tensor]:
    """Blocks of pretraining text have one length, and so make an ordinary batch."""
    return [x[0].unflatten(1, (count, -1)).transpose(0, 1) for x in rows]


def per_example(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    """The quickest on a CPU, and what serves when nothing else does."""
    lengths = options.layout.derive(_pieces, options.reach.chunk)
    if len(set(lengths)) == 1:
        batch = _as_batch(len(lengths), query, key, value)
        return _attend(*batch, options=options).flatten(0, 1)[None]
    pieces = zip(*(x.split(lengths, dim=2) for x in (query, key, value)), strict=True)
    return torch.cat([_attend(*piece, options=options) for piece in pieces], dim=1)


def _attend(*tensors: Tensor, options: Options) -> Tensor:
    query, key, value = tensors
    length, window, mask = query.shape[2], options.reach.window, None
    is_plain = not options.cap and options.sinks is None
    if not is_plain or 0 < window < length:
        mask = query.new_ones(length, length, dtype=torch.bool).tril().triu(1 - (window or length))
    if mask is not None or not query.is_cpu:  # Or SDPA would keep all the scores.
        key, value = _repeated(query, key, value)
    if is_plain:
        with sdpa_kernel(SDPA_BACKENDS):
            output = F.scaled_dot_product_attention(
                query,
                key,
                value,
                attn_mask=mask,
                dropout_p=options.dropout,
                is_causal=mask is None,
                scale=options.scale,
                enable_gqa=key.shape[1] != query.shape[1],
            )
        return output.transpose(1, 2).contiguous()
    with torch.autocast(query.device.type, enabled=False):
        scores = query.float() @ key.float().mT * (options.scale or query.shape[3] ** -0.5)
    if options.cap:
        scores = (scores / options.cap).tanh() * options.cap
    scores = torch.where(mask, scores, -torch.inf)  # type: ignore[arg-type]
    shares = F.dropout(scores.softmax(3), options.dropout)
    output = shares.to(value.dtype) @ value
    return (
        _with_sinks(output, lambda: scores.logsumexp(3), options.sinks).transpose(1, 2).contiguous()
    )


def _with_sinks(output: Tensor, log_total: Callable[[], Tensor], sinks: Tensor | None) -> Tensor:
    """A sink only takes its share from the other keys."""
    if sinks is None:
        return output
    return output * (log_total() - sinks[:, None]).sigmoid()[..., None].to(output.dtype)


def _boundaries(layout: Layout, chunk: int) -> tuple[Tensor, int]:
    starts = _starts(layout, chunk)
    return to_device(starts, layout.device, torch.int32), int(np.diff(starts).max())


def varlen(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    """One flash kernel for all examples: FlashAttention's own, or PyTorch's build."""
    if options.cap or options.sinks is not None:
        raise Unsuitable("it has no soft cap or sinks")
    ends, longest = options.layout.derive(_boundaries, options.reach.chunk)
    window, width = (options.reach.window - 1, 0), value.shape[3]
    if width < query.shape[3]:  # As in latent attention.
        value = F.pad(value, (0, query.shape[3] - width))
    is_even = longest * (len(ends) - 1) == query.shape[2] and not longest % _CUDNN_MULTIPLE
    if is_even and not options.reach.window and not options.dropout:
        return _even_blocks(_as_batch(len(ends) - 1, query, key, value), options.scale)[..., :width]
    if importlib.util.find_spec("flash_attn"):
        from flash_attn import flash_attn_varlen_func

        extra = {"dropout_p": options.dropout, "softmax_scale": options.scale, "causal": True}
        kernel = functools.partial(flash_attn_varlen_func, **extra)
    elif options.dropout:
        raise Unsuitable("PyTorch's has no dropout")
    else:
        from torch.nn.attention.varlen import varlen_attn

        kernel = functools.partial(varlen_attn, scale=options.scale)
        if _takes_grouped_heads(varlen_attn):
            kernel = functools.partial(kernel, enable_gqa=True)
        else:
            key, value = _repeated(query, key, value)
    rows = (x[0].transpose(0, 1) for x in (query, key, value))
    return kernel(*rows, ends, ends, longest, longest, window_size=window)[None, ..., :width]


def _even_blocks(batch: list[Tensor], scale: float | None) -> Tensor:
    """Their shapes recur, so cuDNN's kernel repays its graph."""
    query, key, value = batch
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *SDPA_BACKENDS], set_priority=True):
        output = F.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scale, enable_gqa=True
        )
    return output.transpose(1, 2).flatten(0, 1)[None]


@functools.cache
def _takes_grouped_heads(function: Callable) -> bool:
    return "enable_gqa" in inspect.signature(function).parameters  # From torch 2.12.


def _block_mask(layout: Layout, reach: Reach, size: int) -> object:
    """Built from each token's first key, so that no table of all pairs ever exists."""
    from torch.nn.attention.flex_attention import BlockMask

    first = np.arange(size)  # A token that pads the row sees itself.
    first[: len(layout.positions)] += reach.first_seen(layout.positions) - layout.positions
    by_block = first.reshape(-1, _FLEX_BLOCK)
    blocks = np.arange(len(by_block))
    is_full = (blocks * _FLEX_BLOCK >= by_block[:, -1:]) & (blocks < blocks[:, None])
    is_cut = (blocks >= by_block[:, :1] // _FLEX_BLOCK) & (blocks <= blocks[:, None]) & ~is_full
    tables = [
        to_device(table, layout.device, torch.int32)[None, None]
        for kind in (is_cut, is_full)
        for table in (kind.sum(1), np.argsort(~kind, axis=1, kind="stable"))
    ]
    first_keys = to_device(first, layout.device, torch.int32)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= first_keys[query])

    return BlockMask.from_kv_blocks(*tables, BLOCK_SIZE=_FLEX_BLOCK, mask_mod=sees)  # type: ignore[misc, arg-type]


@functools.cache
def _flex_function(cap: float | None, compiled: bool) -> Callable:
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return (score / cap).tanh() * cap  # type: ignore[operator]

    function: Callable = torch.compile(flex_attention) if compiled else flex_attention
    change = capped if cap else None
    return functools.partial(function, score_mod=change, return_aux=AuxRequest(lse=True))


def flex(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    """One FlexAttention kernel for all examples. It is compiled at its first call."""
    if options.dropout:
        raise Unsuitable("it has no dropout")
    tokens = query.shape[2]
    # Whole blocks, and at least two, so that one compilation serves every length.
    size = max(-(-tokens // _FLEX_BLOCK), 2) * _FLEX_BLOCK
    output, extra = _flex_function(options.cap, query.is_cuda)(
        *(F.pad(x, (0, 0, 0, size - tokens)).contiguous() for x in (query, key, value)),
        block_mask=options.layout.derive(_block_mask, options.reach, size),
        scale=options.scale,
        enable_gqa=True,
    )
    output = _with_sinks(output, lambda: extra.lse, options.sinks)
    return output[:, :, :tokens].transpose(1, 2).contiguous()


KERNELS: dict[str, Kernel] = {"varlen": varlen, "flex": flex}


@torch.enable_grad()
def prove_kernel(
    kernel: Kernel, layer: AttentionLayer, dropout: float, dtype: torch.dtype, device: torch.device
) -> None:
    """Its output and gradients against `per_example` in fp32, past a window and a block."""
    reach = Reach(*(min(limit, _PROOF_REACH) for limit in layer.reach))
    for lengths in _PROOF_ROWS:
        generator, tokens = torch.Generator().manual_seed(0), sum(lengths)
        sizes = [
            (1, layer.heads, tokens, layer.width),
            (1, layer.key_heads, tokens, layer.width),
            (1, layer.key_heads, tokens, layer.value_width),
            (layer.heads,),
            (1, tokens, layer.heads, layer.value_width),
        ]
        *inputs, d_output = (torch.randn(s, generator=generator).to(device, dtype) for s in sizes)
        results = []
        for function, precision in ((kernel, dtype), (per_example, torch.float32)):
            query, key, value, sinks = (x.detach().to(precision).requires_grad_() for x in inputs)
            tensors = query, key, value
            used = (*tensors, sinks) if layer.has_sinks else tensors
            options = Options(Layout(lengths, device), reach, None, layer.cap)
            options = options._replace(sinks=sinks if layer.has_sinks else None)
            with torch.autocast(device.type, enabled=False):
                output = function(*tensors, options)
                if dropout:  # It only has to run.
                    function(*tensors, options._replace(dropout=dropout))
            results.append([output, *torch.autograd.grad(output, used, d_output.to(precision))])
        limit = max(4 * torch.finfo(dtype).eps, 2e-3)
        if not all(gap <= limit for gap in map(probe.gap, *results)):  # NaN fails too.
            raise Unsuitable("its results differ from plain attention's")
