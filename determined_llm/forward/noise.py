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

    The noise is at most `alpha / sqrt(length * width)`, and an `alpha` of 0 adds none. A padded
    pass takes the length of each row from `lengths`, while a flat pass knows its examples' lengths.
    """
    if not alpha:
        return contextlib.nullcontext()

    def add_noise(_: object, __: object, embedded: torch.Tensor) -> torch.Tensor:
        layout = current_layout()
        if layout is None:
            sizes = np.resize(lengths, len(embedded))[:, None, None]  # Spare rows need one too.
        else:
            mine = layout.group.share(len(layout.positions)) if layout.group else slice(None)
            sizes = np.repeat(layout.lengths, layout.lengths)[None, mine, None]
        bounds = alpha / np.sqrt(sizes * embedded.shape[2])
        noise = torch.empty_like(embedded).uniform_(-1, 1)
        return embedded + noise * to_device(bounds, embedded.device, embedded.dtype)

    return embedding.register_forward_hook(add_noise)
