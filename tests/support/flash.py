"""Lets PyTorch's own `varlen_attn` run on a CPU, by giving its two CUDA kernels a plain body."""

import contextlib

import torch


def _places(count, ends):
    """Each token's example, and its place counted from that example's end, as the kernel aligns."""
    example = torch.bucketize(torch.arange(count), ends, right=True)
    return example, torch.arange(count) - ends[example]


def _dense(query, key, value, query_ends, ends, scale, left):
    query_example, query_place = _places(len(query), query_ends)
    key_example, key_place = _places(len(key), ends)
    age = query_place[:, None] - key_place
    sees = (query_example[:, None] == key_example) & (age >= 0) & ((age <= left) | (left < 0))
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * (scale or query.shape[2] ** -0.5)
    shares = scores.masked_fill(~sees, -torch.inf).softmax(2)
    return shares, torch.einsum("hqk,khd->qhd", shares, value), key, value


def _forward(query, key, value, query_ends, ends, most_queries, longest, *_, **options):
    # What the real kernel insists on.
    for tokens, bounds, most in ((query, query_ends, most_queries), (key, ends, longest)):
        assert bounds.dtype == torch.int32 and bounds[-1] == len(tokens)
        assert most == bounds.diff().max() and bounds.diff().min() > 0
    assert query.shape[2] == key.shape[2] == value.shape[2] and options["window_size_right"] == 0
    assert query.stride(2) == key.stride(2) == value.stride(2) == 1
    _, output, *_ = _dense(
        query, key, value, query_ends, ends, options.get("scale"), options["window_size_left"]
    )
    spare = [torch.zeros(2) for _ in range(3)]
    return output.contiguous(), torch.zeros(query.shape[1], len(query)), *spare


def _backward(d_output, query, key, value, output, _, query_ends, ends, *__, **options):
    scale, heads = options.get("scale") or query.shape[2] ** -0.5, key.shape[1]
    shares, _, keys, values = _dense(
        query, key, value, query_ends, ends, scale, options["window_size_left"]
    )
    d_shares = torch.einsum("qhd,khd->hqk", d_output, values)
    d_scores = shares * (d_shares - (shares * d_shares).sum(2, keepdim=True)) * scale
    d_shared = (
        torch.einsum("hqk,qhd->khd", d_scores, query),
        torch.einsum("hqk,qhd->khd", shares, d_output),
    )
    d_query = torch.einsum("hqk,khd->qhd", d_scores, keys).contiguous()
    return d_query, *(x.unflatten(1, (heads, -1)).sum(2) for x in d_shared)


@contextlib.contextmanager
def on_cpu():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", _forward, "CPU")
        library.impl("_flash_attention_backward", _backward, "CPU")
        yield
