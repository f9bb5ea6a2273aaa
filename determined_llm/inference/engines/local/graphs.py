"""Replays decode-only passes as CUDA graphs, which saves one kernel launch per operation.

Such a pass reads nothing from the host except the *decode table*, an int64 tensor of shape (5,
rows) that describes the newest token of each row, or sequence (see `kv_cache.table_of`).
"""

import collections
import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# A capture runs the model's Python twice. A smaller graph is captured once it would have saved this
# many padding rows, so that a size which the batch only passes through costs no capture.
_PADDING_WORTH_A_CAPTURE = 1024


def power_of_two(least: int) -> int:
    """Return the smallest power of two that is not below `least`."""
    return 1 << (least - 1).bit_length()


class _Capture(NamedTuple):
    """A captured step, with the tensors that each replay reads and writes."""

    graph: "torch.cuda.CUDAGraph"
    table: Tensor
    logits: Tensor


class Graphs:
    """Runs decode-only passes as CUDA graphs, one for each batch size and bound on row lengths.

    The graphs hold the memory addresses of the cache's pools. A pool is reallocated when it grows,
    and the caller must then replace this object.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._captures: dict[tuple[int, int], _Capture] = {}
        self._memory = torch.cuda.graph_pool_handle()
        # For each bound on lengths, the padding rows that smaller graphs would have saved.
        self._needless_padding: collections.Counter[int] = collections.Counter()

    def run(self, step: Callable[[Tensor], Tensor], table: Tensor, longest: int) -> Tensor:
        """Return `step(table)`, by replaying a CUDA graph if a suitable one has been captured.

        The table is padded with zeros to a power of two. If that size has no graph yet, `step` is
        called twice: once as a warm-up, which gives this call's result, and once to capture it.

        Args:
            step: Runs the model on a decode table, and returns the logits. It must not force a GPU
                sync. A replay does not call it, so every `step` that is passed with the same
                `longest` must do the same work.
            table: The decode table on the device, of shape (5, rows).
            longest: The upper bound on row lengths that `step` assumes.

        Returns:
            Logits of shape (rows, vocabulary). The next call may overwrite them.
        """
        rows = table.shape[1]
        size = self._choose_size(rows, longest)
        padded = F.pad(table, (0, size - rows))
        capture = self._captures.get((size, longest))
        if capture:
            capture.table.copy_(padded)
            capture.graph.replay()
            return capture.logits[:rows]

        stream = _side_stream(self._device)
        # Capturing records kernels without running them, and needs a warm-up run first. Use the
        # warm-up's logits as the result of this step.
        with _warming_up(stream):
            logits = step(padded)
        graph = torch.cuda.CUDAGraph()
        # If ending the capture raises, `torch.cuda.graph` stays on the side stream. The outer
        # context then returns to the caller's stream.
        with (
            torch.cuda.stream(stream),
            torch.cuda.graph(graph, self._memory, stream, capture_error_mode="thread_local"),
        ):
            replayed_logits = step(padded)
        self._captures[size, longest] = _Capture(graph, padded, replayed_logits)
        return logits[:rows]

    def _choose_size(self, rows: int, longest: int) -> int:
        """Return the batch size to run: a captured one, until its padding is worth a capture."""
        snug_size = power_of_two(rows)
        sizes = [size for size, bound in self._captures if size >= rows and bound == longest]
        size = min(sizes, default=snug_size)
        self._needless_padding[longest] += size - snug_size
        if self._needless_padding[longest] < _PADDING_WORTH_A_CAPTURE:
            return size
        self._needless_padding[longest] = 0
        return snug_size


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the device's one capture stream. It is reused, as cuBLAS keeps memory per stream."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _warming_up(stream: torch.cuda.Stream) -> Iterator[None]:
    """Run the `with` block on `stream`, and raise RuntimeError if it forces a GPU sync.

    Code that syncs cannot be captured. An error during the warm-up is safe to recover from, whereas
    an error in the middle of a capture may not be.
    """
    mode = torch.cuda.get_sync_debug_mode()
    stream.wait_stream(torch.cuda.current_stream())
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.current_stream().wait_stream(stream)
