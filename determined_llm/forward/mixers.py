"""Keeps the examples of a flat row apart in mixers, which are convolution and recurrent layers.

A flat row is several examples concatenated without padding. A mixer carries state from token to
token, which would leak from one example into the next. So each mixer's input is rearranged into
right-padded batches with one example per row, and its output is flattened again. Mixers are causal,
so the padding does not affect the real tokens.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from determined_llm.forward.layout import Layout, current_layout, to_device
from determined_llm.forward.probe import Unsuitable
from determined_llm.models.forwards import replace_forwards
from determined_llm.models.traits import mixers_of

_SHORTEST_CLASS = 64  # Examples up to this length all share one batch.


def separate_examples(
    causal_lm: PreTrainedModel, attention: set[torch.nn.Module], one_batch: bool
) -> None:
    """Make each mixer of a model treat the examples of a flat row as separate rows.

    Args:
        causal_lm: The model to change. Its ordinary passes are not affected.
        attention: The model's attention modules.
        one_batch: Whether a mixer must run exactly once in a pass, as sharded weights need.
            Otherwise it runs once for each group of examples with similar lengths.

    Raises:
        Unsuitable: A mixer is or holds an attention module.
    """
    for mixer in mixers_of(causal_lm):
        if attention & set(mixer.modules()):
            raise Unsuitable("its attention holds a convolution")
        replace_forwards({mixer: functools.partial(_run_mixer, mixer.forward, one_batch)})


class _Regrouping(NamedTuple):
    """The indices that turn a flat row into padded batches, and the batches back into the row."""

    batches: list[torch.Tensor]
    """For each batch, the index in the flat row of every token, `(examples, longest)`."""
    back: torch.Tensor
    """For each token of the flat row, its index in all batches, flattened and joined."""


def _regroup(layout: Layout, one_batch: bool) -> _Regrouping:
    """Bucket the examples by length, rounded up to a power of two, unless `one_batch` is set.

    This limits both the amount of padding and the number of mixer calls.
    """
    lengths = np.array(layout.lengths)
    starts = lengths.cumsum() - lengths
    if one_batch:
        buckets = np.zeros(len(lengths))
    else:
        buckets = np.ceil(np.log2(np.maximum(lengths, _SHORTEST_CLASS)))
    batches = []
    back = np.empty(lengths.sum(), np.int64)
    offset = 0
    for bucket in np.unique(buckets):
        members = buckets == bucket
        columns = np.arange(lengths[members].max())
        last = lengths[members, None] - 1
        indices = starts[members, None] + np.minimum(columns, last)  # The last token pads its row.
        is_real = columns <= last
        back[indices[is_real]] = offset + np.flatnonzero(is_real)
        batches.append(to_device(indices, layout.device))
        offset += indices.size
    return _Regrouping(batches, to_device(back, layout.device))


@torch.compiler.disable
def _run_mixer(original: Callable, one_batch: bool, /, *args: object, **kwargs: object) -> object:
    layout = current_layout()
    if layout is None:
        return original(*args, **kwargs)
    batches, back = layout.derive(_regroup, one_batch)
    batched_args = [_in_batches(value, layout, batches) for value in args]
    batched_kwargs = {name: _in_batches(value, layout, batches) for name, value in kwargs.items()}
    outputs: list[Any] = []
    for number in range(len(batches)):
        positional = [values[number] for values in batched_args]
        named = {name: values[number] for name, values in batched_kwargs.items()}
        outputs.append(original(*positional, **named))

    returns_tuple = isinstance(outputs[0], tuple)
    states = [output[0] for output in outputs] if returns_tuple else outputs
    joined = torch.cat([state.flatten(0, 1) for state in states])
    own_indices = back[layout.group.share(len(back))] if layout.group else layout.collect(back, 0)
    hidden = joined[own_indices][None]
    return (hidden, *outputs[0][1:]) if returns_tuple else hidden


def _in_batches(argument: object, layout: Layout, batches: list[torch.Tensor]) -> list[object]:
    """Return the value that one of a mixer's arguments takes in each batch."""
    if isinstance(argument, torch.Tensor):
        if argument.ndim == 4:  # The placeholder for an attention mask.
            return [None] * len(batches)
        if argument.ndim < 4 and argument.shape[:2] == layout.position_ids.shape:
            if layout.group:
                tokens = layout.group.gather(argument[0]).flatten(0, 1)
            else:
                tokens = layout.spread(argument[0], 0)
            return [tokens[indices] for indices in batches]
    return [argument] * len(batches)
