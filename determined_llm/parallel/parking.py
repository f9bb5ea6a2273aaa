"""Lets ordinary code build, load, change and run a model that does not fit in memory.

To "park" a weight is to offload it: the tensor keeps its shape, but its storage is resized to zero,
and its bytes are spread over the ranks or written to a file. When a torch operation needs a parked
weight, the weight is fetched back ("lent"), and the weights lent earlier are parked again. This is
transparent to transformers, peft and DeepSpeed, and a new model or adapter draws the same random
numbers as in a single process.

Example:

    parking = Parking(over_ranks(device))
    with parking.loading():
        model = AutoModelForCausalLM.from_pretrained(name)
    with parking.lending(model):
        shard(model)

Parking serves only loading and export. No weight is parked while a model trains or generates.
"""

import contextlib
import math
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import UntypedStorage
from torch.nn import Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook

from determined_llm.parallel import upstream

FetchBytes = Callable[[torch.Tensor], None]
"""Copies one weight's parked bytes into the flat `uint8` tensor that it is given."""
ParkBytes = Callable[[torch.Tensor], FetchBytes]
"""Stores a copy of a flat `uint8` tensor elsewhere, and returns the function that fetches it."""


def over_ranks(device: torch.device) -> ParkBytes:
    """Return a `ParkBytes` with which each rank keeps an equal share of the bytes on `device`.

    Fetching is an all-gather, so all ranks must create the same weights and use them in the same
    order.
    """

    def park(data: torch.Tensor) -> FetchBytes:
        ranks = dist.get_world_size()
        size = math.ceil(len(data) / ranks)
        start = dist.get_rank() * size
        mine = data[start : start + size]
        share = torch.empty(size, dtype=torch.uint8, device=device)
        share[: len(mine)] = mine

        def fetch(into: torch.Tensor) -> None:
            shares = share.new_empty(ranks, size)
            dist.all_gather(list(shares), share)
            into.copy_(shares.flatten()[: len(into)])

        return fetch

    return park


def in_file(file: BinaryIO) -> ParkBytes:
    """Return a `ParkBytes` that appends CPU weights to `file`, which must be open read-write."""

    def park(data: torch.Tensor) -> FetchBytes:
        start = file.seek(0, os.SEEK_END)
        file.write(_buffer(data))

        def fetch(into: torch.Tensor) -> None:
            file.seek(start)
            file.readinto(_buffer(into))  # type: ignore[attr-defined]

        return fetch

    return park


def _buffer(data: torch.Tensor) -> memoryview:
    """Return a view of a tensor's memory. `numpy()` would make the storage non-resizable."""
    return np.from_dlpack(data).data


class _ParkedCopy(NamedTuple):
    size: int
    fetch: FetchBytes


class Parking(upstream.TorchDispatchMode):
    """Watches every torch operation, and keeps in memory only the weights that are in use.

    Outside the blocks of `loading` and `lending`, nothing may read a parked weight.

    Args:
        park_bytes: Where parked weights go: `over_ranks(device)` or `in_file(file)`.
    """

    def __init__(self, park_bytes: ParkBytes) -> None:
        super().__init__()
        self._park_bytes = park_bytes
        # These two are keyed by storage, which all views of a weight share.
        self._owners = weakref.WeakKeyDictionary[UntypedStorage, weakref.ref[Parameter]]()
        self._copies = weakref.WeakKeyDictionary[UntypedStorage, _ParkedCopy]()
        self._lent: list[tuple[Parameter, UntypedStorage]] = []
        """The weights that are in memory now, each with the storage that it had when lent."""
        self._is_loading = False

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Park each parameter of two or more dimensions that a module registers in this block.

        The weights can be used within the block. They are all parked when it ends.
        """
        self._is_loading = True
        with (
            upstream.loading_weight_by_weight(),
            register_module_parameter_registration_hook(self._register),
            self,
        ):
            yield
            self._park_lent()
        self._is_loading = False

    @contextlib.contextmanager
    def lending(self, model: torch.nn.Module) -> Iterator[None]:
        """Let the code in this block use the parked weights, in order to replace them by shards.

        Parking ends with the block: any weight of `model` that is still parked is fetched whole.
        """
        with self:
            yield
        for weight in model.parameters():
            self._fetch(weight.untyped_storage())
        self._lent.clear()
        self._copies.clear()

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        """Run one torch operation, after fetching the parked weights among its arguments."""
        kwargs = kwargs or {}
        if func is not torch.ops.aten.detach.default:  # `detach` reads no values.
            used = [tensor.untyped_storage() for tensor in _tensors([*args, *kwargs.values()])]
            if any(map(self._is_parked, used)):
                self._park_lent(but=used)
            for storage in used:
                self._fetch(storage)
                if upstream.mutates(func):  # The parked copy is about to be out of date.
                    self._copies.pop(storage, None)
        return func(*args, **kwargs)

    def _is_parked(self, storage: UntypedStorage) -> bool:
        return storage in self._copies and not storage.nbytes()

    def _register(self, _: torch.nn.Module, __: str, weight: Parameter | None) -> None:
        """Track a newly registered parameter as lent, and park the previously lent weights."""
        if weight is not None and weight.ndim > 1 and not weight.is_meta:
            storage = weight.untyped_storage()
            self._park_lent(but=[storage])
            self._owners[storage] = weakref.ref(weight)
            self._lent.append((weight, storage))

    def _fetch(self, storage: UntypedStorage) -> None:
        if not self._is_parked(storage):
            return
        copy = self._copies[storage]
        copy.fetch(_bytes(storage.resize_(copy.size)))
        weight = self._owners[storage]()
        if weight is not None:
            self._lent.append((weight, storage))

    def _park_lent(self, but: Iterable[UntypedStorage] = ()) -> None:
        """Park the weights that are in memory, except those with a storage in `but`."""
        lent = self._lent
        self._lent = []
        for weight, storage in lent:
            if storage in but:
                self._lent.append((weight, storage))
            # After loading, a weight with a new storage is a rank's shard, which must stay.
            elif self._is_loading or weight.untyped_storage() is storage:
                self._park(weight)

    def _park(self, weight: Parameter) -> None:
        # Clone a weight that was read from a file, since its storage cannot be resized.
        if not weight.untyped_storage().resizable():
            weight.data = weight.data.clone()
        storage = weight.untyped_storage()
        if storage not in self._copies:
            self._copies[storage] = _ParkedCopy(storage.nbytes(), self._park_bytes(_bytes(storage)))
        self._owners[storage] = weakref.ref(weight)
        storage.resize_(0)


def _bytes(storage: UntypedStorage) -> torch.Tensor:
    """Return a flat `uint8` tensor over the whole storage."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _tensors(values: Iterable[object]) -> Iterator[torch.Tensor]:
    """Yield the dense tensors among `values`, also from within lists and tuples."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors(value)
        elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
            yield value
