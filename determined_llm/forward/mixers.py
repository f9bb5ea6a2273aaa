"""Convolution and recurrent layers on a flat row. Each example gets a row of its own there.

These layers are causal, so padding at a row's end changes nothing before it.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from transformers import PreTrainedModel

from determined_llm.forward.layout import Layout, current_layout, to_device
from determined_llm.forward.probe import Unsuitable
from determined_llm.models.traits import mixers_of

_SHORTEST_CLASS = 64


def separate_examples(causal_lm: PreTrainedModel, attention: set, one_batch: bool) -> None:
    """With `one_batch`, each layer runs once whatever the lengths, as sharded weights need."""
    for mixer in mixers_of(causal_lm):
        if attention & set(mixer.modules()):
            raise Unsuitable("its attention holds a convolution")
        mixer.forward = functools.partial(_forward, mixer.forward, one_batch)


def _batches(layout: Layout, one_batch: bool) -> tuple[list[torch.Tensor], torch.Tensor]:
    """The flat places of each batch's tokens, and where each flat token lies in all batches.

    Lengths within a factor of two share a batch, which bounds both the padding and the calls.
    """
    lengths = np.array(layout.lengths)
    starts = lengths.cumsum() - lengths
    classes = np.ceil(np.log2(np.maximum(lengths, _SHORTEST_CLASS))) * (not one_batch)
    batches, back, taken = [], np.empty(lengths.sum(), np.int64), 0
    for members in (classes == each for each in np.unique(classes)):
        columns, last = np.arange(lengths[members].max()), lengths[members, None] - 1
        places = starts[members, None] + np.minimum(columns, last)
        back[places[columns <= last]] = taken + np.flatnonzero(columns <= last)
        batches.append(to_device(places, layout.device))
        taken += places.size
    return batches, to_device(back, layout.device)


@torch.compiler.disable
def _forward(own: Callable, one_batch: bool, /, *args: object, **kwargs: object) -> object:
    if (layout := current_layout()) is None:
        return own(*args, **kwargs)
    batches, back = layout.derive(_batches, one_batch)
    group, shape = layout.group, layout.position_ids.shape

    def in_batches(value: object) -> list[object]:
        if isinstance(value, torch.Tensor) and value.shape[:2] == shape and value.ndim < 4:
            tokens = group.gather(value[0]).flatten(0, 1) if group else layout.spread(value[0], 0)
            return [tokens[places] for places in batches]
        is_placeholder = isinstance(value, torch.Tensor) and value.ndim == 4
        return [None if is_placeholder else value] * len(batches)

    each = zip(*map(in_batches, (*args, *kwargs.values())), strict=True)
    outputs = [own(*v[: len(args)], **dict(zip(kwargs, v[len(args) :], strict=True))) for v in each]
    is_tuple = isinstance(outputs[0], tuple)
    joined = torch.cat([(output[0] if is_tuple else output).flatten(0, 1) for output in outputs])
    hidden = joined[back[group.share(len(back))] if group else layout.collect(back, 0)][None]
    return (hidden, *outputs[0][1:]) if is_tuple else hidden
