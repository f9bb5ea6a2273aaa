"""Where the examples of a flat row begin and end, for the layers that mix tokens."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch

from determined_llm.forward.sequence import SequenceGroup
from determined_llm.models import upstream

T = TypeVar("T")


def to_device(
    values: object, device: torch.device, dtype: torch.dtype = torch.int64
) -> torch.Tensor:
    """From pinned memory, so that the host does not wait for the device."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Layout:
    """It is worked out on the host, so that no layer has to read a value back."""

    def __init__(
        self, lengths: Sequence[int], device: torch.device, group: SequenceGroup | None = None
    ) -> None:
        self.lengths, self.device, self.group = list(lengths), device, group
        self.positions = np.concatenate([np.arange(length) for length in lengths])
        self._derived: dict[Hashable, object] = {}

    def derive(self, make: Callable[..., T], *arguments: Hashable) -> T:
        """`make(self, *arguments)`, once for all layers."""
        if (key := (make, arguments)) not in self._derived:
            self._derived[key] = make(self, *arguments)
        return self._derived[key]  # type: ignore[return-value]

    @functools.cached_property
    def position_ids(self) -> torch.Tensor:
        """Of this rank's tokens."""
        mine = self.group.share(len(self.positions)) if self.group else slice(None)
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
