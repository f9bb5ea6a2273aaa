"""Runs a model on a micro-batch: flat where a probe proves that right, and otherwise padded.

The flat pass lays the sequences end to end in one row, so that no padding is computed. A probe is a
comparison with the model's own pass at start-up, on the loaded weights and the device at hand.

- `flat` and `padded` are the two kinds of `Forward`. `flat_proof` gives a model the flat pass.
- `heads` turn hidden states into a loss or log-probabilities, a chunk of tokens at a time.
- `layout` says where a flat row's examples lie. `attention`, `attention_kernels` and `mixers` read
  it to keep the examples apart, `noise` to scale NEFTune, and `sequence` spreads a row over ranks.
- `attention_layers` describes a model's attention, for decoding too.
- `kernels`, `experts` and `cpu_layers` hold quicker layers. `probe` is what all proofs share.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch

from determined_llm.forward.heads import Head, all_logits
from determined_llm.rendering.example import Example
from determined_llm.rendering.records import IGNORE


class Forward(Protocol):
    """Runs a model on the sequences of one micro-batch, and applies a `Head` to the result.

    For example, this takes the log-probability of each sequence's labelled tokens:

        values, router_loss = forward(sequences, log_probabilities)  # (labelled tokens, 1)
        counts = [int((example.labels[1:] != IGNORE).sum()) for example in sequences]
        totals = [part.sum() for part in values[:, 0].split(counts)]

    Where the weights are split over ranks, all ranks must call it equally often. Under sequence
    parallelism the ranks of a group must pass the same sequences, and all get the whole result.
    """

    model: torch.nn.Module
    """The trainer puts the wrapped model here, so that the wrapper's hooks see each pass."""

    def __call__(
        self, sequences: Sequence[Example], head: Head
    ) -> tuple[torch.Tensor, torch.Tensor | float]:
        """Run one pass.

        Args:
            sequences: At least one example. The labels are not shifted, and the first label of
                each example is never predicted.
            head: What to compute at each token that is followed by a labelled token.

        Returns:
            The head's result, and the router loss of a mixture of experts, weighted, or else 0.
            The head's result is a scalar sum, or `(labelled tokens, columns)` in the order of the
            sequences.
        """


def score(forward: Forward, rows: Sequence[np.ndarray], padding: int | None) -> torch.Tensor:
    """Return a reward model's score for each row of token ids, `(rows,)`.

    As in transformers' classifiers, a score is read at the last token that is not `padding`.
    """
    sequences = []
    for row in rows:
        length = np.flatnonzero(row != padding).max(initial=0) + 1
        # A head sees only tokens that predict a label, so one more token follows as that label.
        input_ids = np.append(row[:length], 0)
        labels = np.append(np.full(length, IGNORE), 0)
        sequences.append(Example(input_ids, labels))
    scores, _ = forward(sequences, all_logits)
    return scores[:, 0]
