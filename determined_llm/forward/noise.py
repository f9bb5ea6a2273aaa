"""NEFTune (Jain and others, 2023): noise on the embeddings, scaled by each example's own length."""

import contextlib
from collections.abc import Sequence

import numpy as np
import torch

from determined_llm.forward.layout import current_layout, to_device


def noisy(
    embedding: torch.nn.Module, alpha: float, lengths: Sequence[int]
) -> contextlib.AbstractContextManager[object]:
    """For one pass over examples of these lengths."""

    def add(_: object, __: object, embedded: torch.Tensor) -> torch.Tensor:
        if layout := current_layout():
            mine = layout.group.share(len(layout.positions)) if layout.group else slice(None)
            sizes = np.repeat(layout.lengths, layout.lengths)[None, mine, None]
        else:
            sizes = np.resize(lengths, len(embedded))[:, None, None]
        bounds = to_device(
            alpha / np.sqrt(sizes * embedded.shape[2]), embedded.device, embedded.dtype
        )
        return embedded + torch.empty_like(embedded).uniform_(-1, 1) * bounds

    return embedding.register_forward_hook(add) if alpha else contextlib.nullcontext()
