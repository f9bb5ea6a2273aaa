"""A reward model's score of whole conversations, as its own class would give it."""

from collections.abc import Sequence

import numpy as np
import torch

from determined_llm.data.tokens.encoding import IGNORE
from determined_llm.forward import Forward
from determined_llm.forward.heads import OutputLayer
from determined_llm.rendering.example import Example


def score(forward: Forward, rows: Sequence[np.ndarray], padding: int | None) -> torch.Tensor:
    """It is read at a row's last token that is not `padding`."""
    sequences = []
    for row in rows:
        length = np.flatnonzero(row != padding).max(initial=0) + 1
        # A head sees the tokens that predict a label, so one more token follows as that label.
        sequences.append(Example(np.append(row[:length], 0), np.append([IGNORE] * length, 0)))
    return forward(sequences, _scores)[0][:, 0]


def _scores(layer: OutputLayer, hidden: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    return layer.logits(hidden)
