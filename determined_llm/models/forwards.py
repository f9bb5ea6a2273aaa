"""The one place that replaces a module's `forward`.

A torch hook can change a module's inputs and outputs, but cannot keep its `forward` from running.
Swapping the module for another would rename weights or lose the hooks of peft, FSDP2 and DeepSpeed.
So the replacement is set on the instance, where it shadows the method of the class.

Example:

    original = layer.forward
    with replacing_forwards({layer: lambda hidden: 2 * original(hidden)}):
        model(input_ids)
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import torch

Forwards = Mapping[torch.nn.Module, Callable]
"""Maps modules to the functions that run in place of their `forward`. Those take no `self`."""


def replace_forwards(forwards: Forwards) -> None:
    """Replace each module's `forward` permanently."""
    for module, forward in forwards.items():
        module.forward = forward


@contextlib.contextmanager
def replacing_forwards(forwards: Forwards) -> Iterator[None]:
    """Give each module its new `forward` within this block, and then restore the previous one.

    If a module had no `forward` instance attribute before, the attribute is deleted afterwards.
    Leaving one behind would make `torch.compile` see a change and recompile.
    """
    earlier = {module: module.forward for module in forwards if "forward" in vars(module)}
    replace_forwards(forwards)
    try:
        yield
    finally:
        for module in forwards:
            del module.forward
        replace_forwards(earlier)
