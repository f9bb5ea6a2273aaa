"""Lets ordinary code build, load, change and run a model that does not fit in memory.

A parked weight keeps its shape, but its storage is emptied: the bytes are spread over the ranks,
or lie in a file. Whichever operation needs it gets it back first, and the weights of the operation
before are parked in its place. So transformers, peft and DeepSpeed need not know, and a new model
or adapter draws the same random numbers as on one slot.
"""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import numpy as np
import torch
import torch.distributed as dist
from torch.nn import Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook

from determined_llm.parallel import upstream

Fetch = Callable[[torch.Tensor], None]
"""Fills a flat tensor of bytes."""
Store = Callable[[torch.Tensor], Fetch]


def over_ranks(device: torch.device) -> Store:
    """All ranks must then make the same weights, and use them in the same order."""

    def store(data: torch.Tensor) -> Fetch:
        ranks = dist.get_world_size()
        share = torch.empty(math.ceil(len(data) / ranks), dtype=torch.uint8, device=device)
        mine = data[dist.get_rank() * len(share) :][: len(share)]
        share[: len(mine)] = mine

        def fetch(into: torch.Tensor) -> None:
            shares = share.new_empty(ranks, len(share))
            dist.all_gather(list(shares), share)
            into.copy_(shares.flatten()[: len(into)])

        return fetch

    return store


def in_file(file: BinaryIO) -> Store:
    """For weights on the CPU."""

    def store(data: torch.Tensor) -> Fetch:
        start = file.seek(0, 2)
        file.write(_buffer(data))

        def fetch(into: torch.Tensor) -> None:
            file.seek(start)
            file.readinto(_buffer(into))  # type: ignore[attr-defined]

        return fetch

    return store


def _buffer(data: torch.Tensor) -> memoryview:
    """`numpy()` would forbid the storage ever to be emptied."""
    return np.from_dlpack(data).data


class Parking(upstream.TorchDispatchMode):
    """Outside `loading` and `lending`, nothing may read a parked weight."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        # Both by storage, which a weight's views share.
        self._owners = weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[Parameter]]()
        self._stored = weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[int, Fetch]]()
        self._lent: list[tuple[Parameter, torch.UntypedStorage]] = []
        self._is_loading = False

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Parks each matrix that a module is given."""
        self._is_loading = True
        with (
            upstream.loading_weight_by_weight(),
            register_module_parameter_registration_hook(self._take),
            self,
        ):
            yield
            self._park_lent()
        self._is_loading = False

    @contextlib.contextmanager
    def lending(self, model: torch.nn.Module) -> Iterator[None]:
        """For code that swaps weights for their shards. Those that it leaves end up whole."""
        with self:
            yield
        for weight in model.parameters():
            self._fetch(weight.untyped_storage())
        self._lent.clear()
        self._stored.clear()

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func is not torch.ops.aten.detach.default:
            used = [tensor.untyped_storage() for tensor in _tensors([*args, *kwargs.values()])]
            if any(map(self._is_parked, used)):
                self._park_lent(but=used)
            for storage in used:
                self._fetch(storage)
                if upstream.mutates(func):
                    self._stored.pop(storage, None)
        return func(*args, **kwargs)

    def _is_parked(self, storage: torch.UntypedStorage) -> bool:
        return storage in self._stored and not storage.nbytes()

    def _take(self, _: torch.nn.Module, __: str, weight: Parameter | None) -> None:
        if weight is not None and weight.ndim > 1 and not weight.is_meta:
            storage = weight.untyped_storage()
            self._park_lent(but=[storage])
            self._owners[storage] = weakref.ref(weight)
            self._lent.append((weight, storage))

    def _fetch(self, storage: torch.UntypedStorage) -> None:
        if self._is_parked(storage):
            size, fetch = self._stored[storage]
            fetch(_bytes(storage.resize_(size)))
            if (weight := self._owners[storage]()) is not None:
                self._lent.append((weight, storage))

    def _park_lent(self, but: Iterable[torch.UntypedStorage] = ()) -> None:
        lent, self._lent = self._lent, []
        for weight, storage in lent:
            if storage in but:
                self._lent.append((weight, storage))
            # Later, new values are a rank's own shard, which must stay where it is.
            elif self._is_loading or weight.untyped_storage() is storage:
                self._park(weight)

    def _park(self, weight: Parameter) -> None:
        if not weight.untyped_storage().resizable():  # It was read from a file.
            weight.data = weight.data.clone()
        storage = weight.untyped_storage()
        if storage not in self._stored:
            self._stored[storage] = storage.nbytes(), self._store(_bytes(storage))
        self._owners[storage] = weakref.ref(weight)
        storage.resize_(0)


def _bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _tensors(values: Iterable[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors(value)
        elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
            yield value
