"""Compares the Triton kernels of decoding with plain torch, on a GPU or in Triton's interpreter."""

import itertools

import numpy as np
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from determined_llm.inference.engines.local.fused_layers import triton_kernels

# The heads, the key heads, the widths of a key and of a value, and how keys are scored.
LAYERS = {
    "llama": (8, 2, 128, 128, {}),
    "gemma2": (4, 2, 256, 256, {"window": 70, "cap": 2.0}),
    "gemma4": (8, 1, 512, 512, {}),
    "gpt_oss": (24, 1, 64, 64, {"window": 5, "sinks": True}),
    "deepseek": (2, 2, 192, 128, {}),
    "llama4": (3, 1, 8, 8, {"chunk": 48}),
}


def _assert_close(found, expected):
    within = max(2 * torch.finfo(found.dtype).eps, 1e-5)
    torch.testing.assert_close(found.double(), expected.double(), rtol=within, atol=within)


def _plain_attention(query, keys, values, scoring):
    """Attend from one row's newest token, in fp64."""
    position = len(keys) - 1
    first = position - position % scoring.chunk if scoring.chunk else 0
    if scoring.window:
        first = max(len(keys) - scoring.window, 0)
    keys, values = (
        each[first:].double().repeat_interleave(len(query) // each.shape[1], 1)
        for each in (keys, values)
    )
    scores = torch.einsum("hd,khd->hk", query.double(), keys) * scoring.scale
    if scoring.cap:
        scores = scoring.cap * (scores / scoring.cap).tanh()
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.double()[:, None]], 1)
    return torch.einsum("hk,khd->hd", scores.softmax(1)[:, : len(keys)], values)


def attention_inputs(name, lengths, device, dtype):
    """Return the arguments of `attend_newest`. Between the rows lie slots that hold NaN."""
    heads, key_heads, width, value_width, options = LAYERS[name]
    ends = torch.tensor(lengths, device=device).add(1).cumsum(0)
    keys, values = torch.randn(2, int(ends[-1]), key_heads, width, device=device, dtype=dtype)
    keys[ends - 1] = values[ends - 1] = torch.nan
    query = torch.randn(len(lengths), heads, width, device=device, dtype=dtype)
    if options.get("sinks"):
        options = options | {"sinks": torch.randn(heads, device=device, dtype=dtype)}
    scoring = triton_kernels().KeyScoring(width**-0.5, **options)
    positions = torch.tensor(lengths, device=device) - 1
    return query, keys, values[..., :value_width], positions, ends - 2, scoring


def check_attention(device, dtype, rows, longest):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    for name, count in itertools.product(LAYERS, rows):
        lengths = [1, longest, *rng.integers(1, 200, count - 2).tolist()]
        inputs = attention_inputs(name, lengths, device, dtype)
        query, keys, values, _, slots, scoring = inputs
        expected = []
        for row, (length, slot) in enumerate(zip(lengths, slots.tolist(), strict=True)):
            own = slice(slot + 1 - length, slot + 1)
            expected.append(_plain_attention(query[row], keys[own], values[own], scoring))
        _assert_close(triton_kernels().attend_newest(*inputs), torch.stack(expected))


def check_small_layers(device, dtype):
    kernels = triton_kernels()
    torch.manual_seed(0)

    def random(*shape):
        return torch.randn(shape, device=device, dtype=dtype)

    for tokens, heads, key_heads, width in ((1, 12, 2, 128), (5, 3, 3, 6), (3, 40, 40, 80)):
        query, key = random(tokens, heads, width), random(tokens, key_heads, width)
        angles = random(2, tokens, width)
        expected = apply_rotary_pos_emb(query.double(), key.double(), *angles.double())
        for found, plain in zip(kernels.rotate(query, key, *angles), expected, strict=True):
            _assert_close(found, plain)

        gate, value = random(1, tokens, 2 * heads * width).chunk(2, -1)
        _assert_close(kernels.silu_gated(gate, value), F.silu(gate.double()) * value.double())

        new = (key, key[..., : width // 2])
        pools = [random(9, *each.shape[1:]) for each in new]
        slots = torch.randperm(9, device=device)[:tokens]
        stored = [pool.index_copy(0, slots, each) for pool, each in zip(pools, new, strict=True)]
        kernels.store(*new, pools, slots)
        assert all(map(torch.equal, pools, stored))
