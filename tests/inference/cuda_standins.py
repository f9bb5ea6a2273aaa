"""CUDA's flash kernel, streams and graphs, imitated on a CPU so that their callers really run."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from determined_llm.inference.engines.local import cuda, graphs, probe

_READS = ("_local_scalar_dense", "nonzero")


def flash(query, key, value, query_starts, key_starts, max_queries, max_keys, *flags, **options):
    """By the kernel's documented rules, and with its checks."""
    counts, left = options["seqused_k"], options["window_size_left"]
    assert flags == (0.0, True, False) and key.shape == value.shape
    assert all(
        x.dtype == torch.int32 and x.is_contiguous() for x in (query_starts, key_starts, counts)
    )
    assert len(query_starts) == len(key_starts) == len(counts) + 1
    outputs, totals = [], []
    for row, count in enumerate(counts.tolist()):
        asking, start = query[query_starts[row] : query_starts[row + 1]], key_starts[row]
        assert len(asking) <= max_queries and count <= max_keys and start + count <= len(key)
        keys, values = (
            x[start : start + count].repeat_interleave(query.shape[1] // key.shape[1], 1)
            for x in (key, value)
        )
        ages = torch.arange(count - len(asking), count)[:, None] - torch.arange(count)
        scores = torch.einsum("qhd,khd->hqk", asking, keys) * options["scale"]
        scores.masked_fill_((ages < 0) | ((ages > left) & (left >= 0)), -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(2), values))
        totals.append(scores.logsumexp(2))
    return torch.cat(outputs), torch.cat(totals, 1), *torch.empty(3, 0)


class Graph(TorchDispatchMode):
    """Replays the captured operations on the same tensors. No Python of the step runs again."""

    replays = 0

    def __init__(self):
        super().__init__()
        self._steps, self._overwritten = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.__name__.startswith(_READS):
            raise RuntimeError("operation not permitted when stream is capturing")
        if function._schema.is_mutable:
            self._overwritten.append((args[0], args[0].clone()))
        result = function(*args, **kwargs or {})
        self._steps.append((function, args, kwargs or {}, result))
        return result

    @contextlib.contextmanager
    def capturing(self, pool, stream, capture_error_mode):
        with self:
            yield
        for tensor, before in reversed(self._overwritten):  # A real capture runs nothing.
            tensor.copy_(before)

    def replay(self):
        Graph.replays += 1
        made = {}
        for function, args, kwargs, result in self._steps:
            args, kwargs = tree_map(lambda x: made.get(id(x), x), (args, kwargs))
            new = function(*args, **kwargs)
            made.update(zip(map(id, tree_leaves(result)), tree_leaves(new), strict=True))
        result.copy_(new)


@contextlib.contextmanager
def as_on_a_gpu(free_bytes=2**30, kernel=flash):
    replaced = {
        "CUDAGraph": Graph,
        "graph": lambda graph, *args, **options: graph.capturing(*args, **options),
        "mem_get_info": lambda _: (free_bytes, free_bytes),
        **dict.fromkeys(("memory_reserved", "memory_allocated"), lambda _: 0),
    }
    idle = (
        "Stream", "stream", "current_stream", "graph_pool_handle", "get_sync_debug_mode",
        "set_sync_debug_mode", "Event",
    )  # fmt: skip
    replaced |= {name: mock.create_autospec(getattr(torch.cuda, name)) for name in idle}
    with (
        mock.patch.multiple(torch.cuda, **replaced),
        mock.patch.object(probe, "device_kind", lambda _: "cuda"),
        mock.patch.object(cuda, "FLASH_TYPES", (torch.float32,)),
        torch.library._scoped_library("aten", "IMPL") as library,
    ):
        library.impl("_flash_attention_forward", kernel, "CPU")
        Graph.replays = 0
        yield
    graphs._side_stream.cache_clear()
