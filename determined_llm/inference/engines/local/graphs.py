"""Decoding steps as captured CUDA graphs, which spare the host a launch for every operation."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from determined_llm.inference.engines.local.kv_cache import upload


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Graphs:
    """One for each shape of step. They hold the cache's addresses, and so must go when it grows."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._captured: dict[tuple[int, int], tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        self._memory = torch.cuda.graph_pool_handle()

    def run(self, step: Callable[[Tensor], Tensor], table: np.ndarray, longest: int) -> Tensor:
        """`step` takes a table of rows. Its result is valid until the next call."""
        rows = table.shape[1]
        # As rows finish, idle ones in a larger graph cost less than capturing another.
        larger = [size for size, bound in self._captured if size >= rows and bound == longest]
        table = np.pad(table, ((0, 0), (0, min(larger, default=power_of_two(rows)) - rows)))
        if captured := self._captured.get(shape := (table.shape[1], longest)):
            graph, inputs, outputs = captured
            inputs.copy_(torch.from_numpy(table), non_blocking=True)
            graph.replay()
            return outputs[:rows]
        inputs, stream = upload(table, self._device), _side_stream(self._device)
        # A capture runs nothing, so the rehearsal that it needs serves as this step.
        with _rehearsing(stream):
            result = step(inputs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._memory, stream, capture_error_mode="thread_local"):
            outputs = step(inputs)
        self._captured[shape] = graph, inputs, outputs
        return result[:rows]


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Only one, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _rehearsing(stream: torch.cuda.Stream) -> Iterator[None]:
    """A wait for the device raises here, where it does no harm. In a capture it might."""
    mode = torch.cuda.get_sync_debug_mode()
    stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.current_stream().wait_stream(stream)
