"""How a model is run on a micro-batch: flat where that is proved, and else padded."""

from collections.abc import Sequence
from typing import Protocol

import torch

from determined_llm.forward.heads import Head
from determined_llm.rendering.example import Example


class Forward(Protocol):
    model: torch.nn.Module
    """The trainer puts the wrapped model here, so that the wrapper's hooks see each pass."""

    def __call__(
        self, sequences: Sequence[Example], head: Head
    ) -> tuple[torch.Tensor, torch.Tensor | float]:
        """The head's values for all labelled tokens in order, and an auxiliary loss.

        Where weights are split, all ranks must call it equally often.
        """
