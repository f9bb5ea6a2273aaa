"""Where the examples of a flat row begin and end, for the layers that mix tokens."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch

from determined_llm.forward.sequence import SequenceGroup
from determined_llm.models import upstream

T = TypeVar("T")
_LEAST_SHARED = 8


def to_device(
    values: object, device: torch.device, dtype: torch.dtype = torch.int64
) -> torch.Tensor:
    """From pinned memory, so that the host does not wait for the device."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def take(tensor: torch.Tensor, dim: int, places: torch.Tensor) -> torch.Tensor:
    """By the operation whose gradient adds in a fixed order on the device."""
    if tensor.is_cpu:
        return tensor.index_select(dim, places)
    return tensor.movedim(dim, 0)[places].movedim(0, dim)


def _on_device(layout: "Layout", name: str) -> torch.Tensor:
    return to_device(getattr(layout, name), layout.device)


class Layout:
    """It is worked out on the host, so that no layer has to read a value back."""

    def __init__(
        self, lengths: Sequence[int], device: torch.device, group: SequenceGroup | None = None
    ) -> None:
        self.lengths, self.device, self.group = list(lengths), device, group
        self.positions = np.concatenate([np.arange(length) for length in lengths])
        self._derived: dict[Hashable, object] = {}
        self.kept = self.sources = np.arange(len(self.positions))
        """The tokens that are computed, and for each token its place among those."""

    def share_prefixes(self, tokens: Sequence[np.ndarray]) -> None:
        """Tokens that also begin the example before are computed once, outside the mixing."""
        sources, starts = self.sources.copy(), np.cumsum([0, *self.lengths])
        for number, (before, row) in enumerate(itertools.pairwise(tokens)):
            most = min(len(before), len(row))
            if (count := np.argmin(np.append(before[:most] == row[:most], False))) >= _LEAST_SHARED:
                sources[starts[number + 1] :][:count] = sources[starts[number] :][:count]
        self.kept, self.sources = np.unique(sources, return_inverse=True)

    def spread(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        """From the tokens that are computed to all."""
        is_shared = len(self.kept) < len(self.sources)
        return take(tensor, dim, self.derive(_on_device, "sources")) if is_shared else tensor

    def collect(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        """The inverse."""
        is_shared = len(self.kept) < len(self.sources)
        return take(tensor, dim, self.derive(_on_device, "kept")) if is_shared else tensor

    def derive(self, make: Callable[..., T], *arguments: Hashable) -> T:
        """`make(self, *arguments)`, once for all layers."""
        if (key := (make, arguments)) not in self._derived:
            self._derived[key] = make(self, *arguments)
        return self._derived[key]  # type: ignore[return-value]

    @functools.cached_property
    def position_ids(self) -> torch.Tensor:
        """Of this rank's tokens."""
        mine = self.group.share(len(self.positions)) if self.group else self.kept
        return to_device(self.positions[None, mine], self.device)

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        _layouts["forward"] = self
        try:
            yield
        finally:
            _layouts["forward"] = None

    def restore_for_backward(self, output: torch.Tensor) -> None:
        """Checkpointed blocks run again then."""
        if output.requires_grad:
            output.register_hook(lambda _: _layouts.update(backward=self))


# Not an argument, since many models hand none of their own down to attention.
_layouts: dict[str, Layout | None] = {"forward": None, "backward": None}


def current_layout() -> Layout | None:
    """None in a model's ordinary pass."""
    return _layouts["backward" if upstream.is_in_backward() else "forward"]


def forget_layout() -> None:
    """Before an ordinary pass, whose backward pass must not find a flat one's."""
    _layouts["backward"] = None
