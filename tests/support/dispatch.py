"""What can be seen of a GPU's work without one. The meta device stands in for it."""

import collections
import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

META = torch.device("meta")
# Each gives the host a value, or a shape that depends on values.
_READS = {
    "_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero", "bincount",
    "_unique2", "unique_consecutive",
}  # fmt: skip
_COPIES = {"_to_copy", "copy_"}


class Watch(TorchDispatchMode):
    """Counts operations. It fails at one that waits for the device, or that mixes devices."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.operations = collections.Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__.partition(".")[0]
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if any(x.device == META for x in tensors):
            self.operations[name] += 1
            by_mask = name == "index" and any(x.dtype == torch.bool for x in tensors[1:])
            target = args[0].device if name == "copy_" else kwargs.get("device") or META
            to_host = name in _COPIES and target != META
            assert not (name in _READS or by_mask or to_host), f"{name} reads a value back"
            strays = [x for x in tensors if x.device != META and x.ndim]
            assert name in _COPIES or not strays, f"{name} mixes devices"
        return function(*args, **kwargs)


@contextlib.contextmanager
def watching():
    """Autocast knows no meta device, so it is off."""
    with (
        mock.patch("torch.autocast", lambda *_, **__: contextlib.nullcontext()),
        mock.patch("torch.is_autocast_enabled", lambda *_: False),
        Watch() as watch,
    ):
        yield watch.operations


class _Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "c10d" in function.namespace:
            self.names.append(function.__name__.partition(".")[0])
            for tensor in tree_leaves((args, kwargs)):
                if isinstance(tensor, torch.Tensor):
                    assert tensor.device == META, f"{function} is given a tensor on the host"
                    assert tensor.is_contiguous(), f"{function} is given a tensor with gaps"
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def watching_collectives(ranks):
    """Be the last of `ranks` ranks, and yield the names of the collectives that are called.

    It fails at one that NCCL would refuse and gloo would not.
    """
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group(
        "fake", store=FakeStore(), rank=ranks - 1, world_size=ranks
    )
    try:
        with _Collectives() as watch:
            yield watch.names
    finally:
        torch.distributed.destroy_process_group()
