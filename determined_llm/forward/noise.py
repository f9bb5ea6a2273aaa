"""NEFTune (Jain and others, 2023): noise on the embeddings, scaled by each example's own length."""

import contextlib
from collections.abc import Sequence

import numpy as np
import torch

from determined_llm.forward.layout import current_layout, to_device


def noisy(
    embedding: torch.nn.Module, alpha: float, lengths: Sequence[int]
) -> contextlib.AbstractContextManager[object]:
    """Return a context in which uniform noise is added to the output of `embedding`.

    The noise is uniform within `alpha / sqrt(length * hidden_size)` of zero, where `length` is the
    length of the token's own example. An `alpha` of 0 adds none. A padded pass takes the length of
    each batch row from `lengths`. A flat (padding-free) pass ignores `lengths` and reads the
    current `Layout`.
    """
    if not alpha:
        return contextlib.nullcontext()

    def add_noise(_: object, __: object, embedded: torch.Tensor) -> torch.Tensor:
        layout = current_layout()
        if layout is None:
            # Repeat `lengths` if the batch has more rows, as when it is padded to a fixed shape.
            example_lengths = np.resize(lengths, len(embedded))[:, None, None]
        else:
            own_tokens = layout.group.share(len(layout.positions)) if layout.group else slice(None)
            example_lengths = np.repeat(layout.lengths, layout.lengths)[None, own_tokens, None]
        bounds = alpha / np.sqrt(example_lengths * embedded.shape[2])
        noise = torch.empty_like(embedded).uniform_(-1, 1)
        return embedded + noise * to_device(bounds, embedded.device, embedded.dtype)

    return embedding.register_forward_hook(add_noise)
