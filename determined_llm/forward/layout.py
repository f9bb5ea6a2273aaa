"""Where the examples of a flat row begin and end, for the layers that mix tokens.

A flat row is several examples concatenated into one sequence without padding, and a flat pass is a
forward pass on such a row. During the pass, attention and recurrent layers get the row's `Layout`
from `current_layout()`.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch

from determined_llm.forward.prefixes import SharedPrefix
from determined_llm.forward.sequence import SequenceGroup
from determined_llm.models import upstream

T = TypeVar("T")


def to_device(
    values: object, device: torch.device, dtype: torch.dtype = torch.int64
) -> torch.Tensor:
    """Copy a list or an array to `device`, through pinned memory on CUDA to avoid a GPU sync."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def take(tensor: torch.Tensor, dim: int, indices: torch.Tensor) -> torch.Tensor:
    """Return `tensor.index_select(dim, indices)`, with a deterministic backward pass.

    A resumed run must round exactly as an uninterrupted one does. `index_select` has a
    deterministic gradient on a CPU, and advanced indexing has one on a GPU.
    """
    rows = tensor.movedim(dim, 0)
    taken = rows.index_select(0, indices) if tensor.is_cpu else rows[indices]
    return taken.movedim(0, dim)


class Layout:
    """The example boundaries of one flat row, computed on the CPU so that no layer syncs.

    After `share_prefixes`, a prefix that several examples share is fed to the model only once.
    The tokens that remain are called the "computed tokens". A layer that mixes tokens, such as
    attention, calls `spread` on its input to restore the full row, and `collect` on its output to
    return to the computed tokens.

    Args:
        lengths: The number of tokens in each example, in the row's order.
        device: Where the pass runs.
        group: The sequence-parallel group, in which each rank holds one slice of the row.
    """

    def __init__(
        self, lengths: Sequence[int], device: torch.device, group: SequenceGroup | None = None
    ) -> None:
        self.lengths = list(lengths)
        self.device = device
        self.group = group
        self.positions = np.concatenate([np.arange(length) for length in lengths])
        """The position of each of the row's tokens in its example."""
        self.kept = np.arange(len(self.positions))
        """The index in the row of each computed token."""
        self.sources = self.kept
        """For each of the row's tokens, the index of the computed token that stands for it."""
        self.computed_lengths = list(lengths)
        """The number of computed tokens in each example. They are its last ones."""
        self.picture_runs: list[tuple[int, int]] = []
        """The start and end in the row of each unbroken run of a picture's placeholder tokens."""
        self._derived: dict[Hashable, object] = {}

    def share_prefixes(self, prefixes: Sequence[SharedPrefix]) -> None:
        """Leave these prefixes, which `shared_prefixes` found, out of the computed tokens."""
        if not prefixes:
            return
        sources = self.sources.copy()
        starts = np.cumsum([0, *self.lengths])
        for sequence, source, length in prefixes:
            sources[starts[sequence] :][:length] = sources[starts[source] :][:length]
            self.computed_lengths[sequence] -= length
        is_computed = sources == np.arange(len(sources))
        self.kept = np.flatnonzero(is_computed)
        self.sources = (is_computed.cumsum() - 1)[sources]

    def spread(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        """Expand axis `dim` from the computed tokens to all of the row's, repeating shared ones."""
        return take(tensor, dim, self._sources_on_device) if self.shares_tokens else tensor

    def collect(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        """Reduce axis `dim` from all of the row's tokens to the computed tokens."""
        return take(tensor, dim, self._kept_on_device) if self.shares_tokens else tensor

    @property
    def shares_tokens(self) -> bool:
        """Whether any of the row's tokens is left out of the computed tokens."""
        return len(self.kept) < len(self.sources)

    @functools.cached_property
    def _sources_on_device(self) -> torch.Tensor:
        return to_device(self.sources, self.device)

    @functools.cached_property
    def _kept_on_device(self) -> torch.Tensor:
        return to_device(self.kept, self.device)

    def derive(self, make: Callable[..., T], *arguments: Hashable) -> T:
        """Return `make(self, *arguments)`, which is computed once and reused by all layers."""
        key = (make, arguments)
        if key not in self._derived:
            self._derived[key] = make(self, *arguments)
        return self._derived[key]  # type: ignore[return-value]

    @functools.cached_property
    def position_ids(self) -> torch.Tensor:
        """The positions of the tokens that this rank computes, `(1, tokens)`, on the device."""
        mine = self.group.share(len(self.positions)) if self.group else self.kept
        return to_device(self.positions[None, mine], self.device)

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Make `current_layout()` return this layout for the forward pass within this block."""
        _current.in_forward = self
        try:
            yield
        finally:
            _current.in_forward = None

    def restore_for_backward(self, output: torch.Tensor) -> None:
        """Make `current_layout()` return this layout once a backward pass has reached `output`.

        Blocks under activation checkpointing run again in the backward pass, and need it then.
        """

        def restore(_: torch.Tensor) -> None:
            _current.in_backward = self

        if output.requires_grad:
            output.register_hook(restore)


@dataclasses.dataclass
class _CurrentLayouts:
    in_forward: Layout | None = None
    in_backward: Layout | None = None


# The layout is global state and not a model argument, because many models do not pass extra
# arguments down to their attention function.
_current = _CurrentLayouts()


def current_layout() -> Layout | None:
    """Return the layout of the flat pass that is running, or None in a model's ordinary pass."""
    return _current.in_backward if upstream.is_in_backward() else _current.in_forward


def forget_layout() -> None:
    """Clear the last flat pass's layout, so that an ordinary pass's backward does not use it."""
    _current.in_backward = None
