"""Keeps a row's rotary embedding independent of the other rows of a padded pass.

LongRoPE has short and long frequencies, and transformers chooses one set for a whole pass, by its
last position. A short row would get the long set from a long neighbour, or from padding. Here each
row gets the set that it would get alone. The number of passes and their shapes stay as they are.

Dynamic NTK scaling needs no such care. It changes only past the model's `max_position_embeddings`,
and no sequence may be longer than that.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from determined_llm.models.configs import rotary_switches
from determined_llm.models.forwards import replacing_forwards
from determined_llm.utils.errors import UserError


def rotating_each_row(
    model: PreTrainedModel, lengths: Sequence[int], width: int, device: torch.device
) -> contextlib.AbstractContextManager[None]:
    """Return a context in which each row of a pass is rotated as if it were alone and unpadded.

    `lengths` holds each row's number of tokens, and `width` is the length that they are padded to.
    Raise `UserError` if a row needs other frequencies than the pass, and cannot be given them.
    """
    switches = [switch for switch in rotary_switches(model.config) if switch < width]
    if not switches:
        return contextlib.nullcontext()
    modules = _shared_rotary_modules(model)
    if not modules and min(lengths) <= switches[-1]:
        raise UserError(
            f"hyperparameters.model: its rotary embedding changes past {switches[0]:,} tokens, and "
            "its code cannot run shorter rows beside longer ones. Use transformers' own class of "
            "the model, or keep `data.max_length` and `evaluation.window` below that length."
        )
    row_lengths = torch.tensor(lengths, device=device)
    is_within = {switch: row_lengths <= switch for switch in reversed(switches)}
    return replacing_forwards(
        {module: functools.partial(_embed, module.forward, is_within) for module in modules}
    )


def _shared_rotary_modules(model: PreTrainedModel) -> list[torch.nn.Module]:
    """Return the modules whose frequencies switch, or none if one of them is inside a block.

    Activation checkpointing runs a block again in the backward pass, when our context has ended.
    """
    found = {
        name: module
        for name, module in model.named_modules()
        if "RotaryEmbedding" in type(module).__name__
        and hasattr(module, "config")
        and rotary_switches(module.config)
    }
    is_in_a_block = any(part.isdigit() for name in found for part in name.split("."))
    return [] if is_in_a_block else list(found.values())


def _embed(
    own_forward: Callable,
    is_within: dict[int, Tensor],
    hidden: Tensor,
    position_ids: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor | tuple[Tensor, ...]:
    """Stand in for a rotary module's `forward`, and return an embedding for each row.

    `is_within` maps each switch, from the last to the first, to which rows end at or before it.
    """
    embedding = own_forward(hidden, position_ids, *args, **kwargs)
    for switch, rows in is_within.items():
        # Clamping makes the module choose its short set. In these rows it moves only the padding.
        short = own_forward(hidden, position_ids.clamp(max=switch - 1), *args, **kwargs)
        choose = functools.partial(torch.where, rows[:, None, None])
        if isinstance(embedding, Tensor):  # Complex numbers, in place of cosines and sines.
            embedding = choose(short, embedding)
        else:
            embedding = tuple(map(choose, short, embedding))
    return embedding
