"""Where the examples of a flat row begin and end, for the layers that mix tokens.

A flat row holds the tokens of several examples end to end. During a pass, attention and recurrent
layers get the row's `Layout` from `current_layout()`.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch

from determined_llm.forward.sequence import SequenceGroup
from determined_llm.models import upstream
from determined_llm.rendering.example import Example

T = TypeVar("T")
_LEAST_SHARED = 8


def to_device(
    values: object, device: torch.device, dtype: torch.dtype = torch.int64
) -> torch.Tensor:
    """Copy a list or an array to `device` through pinned memory, so that the host does not wait."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def take(tensor: torch.Tensor, dim: int, indices: torch.Tensor) -> torch.Tensor:
    """Select as `index_select` does, with a gradient that is summed in a fixed order on any device.

    A resume must round as an unbroken run does, and which operation is deterministic differs
    between CPUs and GPUs.
    """
    if tensor.is_cpu:
        return tensor.index_select(dim, indices)
    return tensor.movedim(dim, 0)[indices].movedim(0, dim)


class Layout:
    """The examples in one flat row. It is worked out on the host, so no layer reads a value back.

    After `share_prefixes`, the model runs on fewer tokens than the examples have: the computed
    tokens. A layer that mixes tokens then calls `spread` on its input and `collect` on its output.

    Args:
        lengths: The number of tokens in each example, in the row's order.
        device: Where the pass runs.
        group: The ranks that each hold one stretch of the row, under sequence parallelism.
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
        self._derived: dict[Hashable, object] = {}

    def share_prefixes(self, examples: Sequence[Example]) -> None:
        """Compute only once the tokens with which an example and the example before it begin."""
        sources = self.sources.copy()
        starts = np.cumsum([0, *self.lengths])
        for number in range(1, len(examples)):
            count = _common_prefix(examples[number - 1], examples[number])
            if count >= _LEAST_SHARED:
                start = starts[number]
                earlier = starts[number - 1]
                sources[start : start + count] = sources[earlier : earlier + count]
        self.kept, self.sources = np.unique(sources, return_inverse=True)

    def spread(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        """Expand axis `dim` from the computed tokens to all of the row's, repeating shared ones."""
        return take(tensor, dim, self._sources_on_device) if self._shares_tokens else tensor

    def collect(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        """Reduce axis `dim` from all of the row's tokens to the computed tokens."""
        return take(tensor, dim, self._kept_on_device) if self._shares_tokens else tensor

    @property
    def _shares_tokens(self) -> bool:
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


def _common_prefix(first: Example, second: Example) -> int:
    """Count the opening tokens for which a model computes the same in both examples."""
    most = min(len(first.input_ids), len(second.input_ids))
    differences = np.flatnonzero(first.input_ids[:most] != second.input_ids[:most])
    count = int(differences[0]) if len(differences) else most
    if first.media_key(0, count) == second.media_key(0, count):
        return count
    # Different pictures have equal placeholder tokens, so only the text before them is common.
    return min(item.start for item in (*first.media, *second.media))


@dataclasses.dataclass
class _CurrentLayouts:
    in_forward: Layout | None = None
    in_backward: Layout | None = None


# A layout cannot be an argument of the model, since many models hand none down to their attention.
_current = _CurrentLayouts()


def current_layout() -> Layout | None:
    """Return the layout of the flat pass that is running, or None in a model's ordinary pass."""
    return _current.in_backward if upstream.is_in_backward() else _current.in_forward


def forget_layout() -> None:
    """Prepare for an ordinary pass, whose backward pass must not find a flat pass's layout."""
    _current.in_backward = None
