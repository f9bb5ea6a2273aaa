"""Runs a model's forward pass on a micro-batch, without padding where that is safe.

The flat pass concatenates the sequences into a batch of one row (padding-free packing). The padded
pass is the model's ordinary forward pass. A model gets the flat pass only if it passes a probe,
also called a proof: a numerical comparison with the ordinary pass, made at start-up with the loaded
weights on the actual device.

- `flat` and `padded` implement `Forward`. `flat_proof` runs the probe and enables the flat pass.
- `heads` turns hidden states into a loss or log-probabilities, one chunk of tokens at a time.
  `linear_loss` computes both with their gradients, if the output layer is a plain linear one.
- `layout` records the example boundaries in a flat row. `attention`, `attention_kernels` and
  `mixers` use them to keep the examples independent, and `noise` uses them to scale NEFTune.
- `rotary` gives each row of a padded pass the LongRoPE frequencies of its own length.
- `prefixes` finds the prefixes that examples share, and `shared_attention` attends to them.
- `vision` turns pictures into the decoder's inputs, with `lookahead` and `feature_store`.
  `picture_attention` lets a picture's tokens see each other, and `picture_proof` is their probe.
- `sequence` implements sequence parallelism, which splits a flat row over several ranks.
- `attention_layers` describes a model's attention layers, for training and for decoding.
- `expert_kernels` is the grouped product for GPUs on which torch has none.
- `compiling` compiles the blocks and the loss.
- `kernels`, `experts`, `lora_layers` and `cpu_layers` hold faster layers.
- `probe` holds the probes' helpers.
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

    Example: compute the total log-probability of each sequence's labelled tokens.

        values, router_loss = forward(sequences, log_probabilities)  # (labelled tokens, 1)
        counts = [int((example.labels[1:] != IGNORE).sum()) for example in sequences]
        totals = [part.sum() for part in values[:, 0].split(counts)]

    Where the weights are split over ranks, all ranks must call it equally often. Under sequence
    parallelism the ranks of a group must pass the same sequences, and all get the whole result.
    """

    model: torch.nn.Module
    """The model to call. The trainer sets it to the wrapped model, so that DDP's hooks run."""

    def __call__(
        self, sequences: Sequence[Example], head: Head
    ) -> tuple[torch.Tensor, torch.Tensor | float]:
        """Run one forward pass, and apply `head` to the hidden states.

        Args:
            sequences: At least one example. The labels are not shifted, and the first label of each
                example is never predicted.
            head: What to compute at each token that is followed by a labelled token.

        Returns:
            A pair `(values, router_loss)`.

        `values` is the head's result: a scalar sum, or `(labelled tokens, columns)` in the order of
        the sequences. `router_loss` is the load-balancing loss of a mixture of experts, multiplied
        by its coefficient. It is 0 for other models.
        """


def score(forward: Forward, rows: Sequence[np.ndarray], padding: int | None) -> torch.Tensor:
    """Return a reward model's score for each row of token ids, `(rows,)`.

    As in transformers' classifiers, a score is read at the last token that is not `padding`.
    """
    sequences = []
    for row in rows:
        length = np.flatnonzero(row != padding).max(initial=0) + 1
        # A head runs only at tokens that predict a label, so append a dummy labelled token.
        input_ids = np.append(row[:length], 0)
        labels = np.append(np.full(length, IGNORE), 0)
        sequences.append(Example(input_ids, labels))
    scores, _ = forward(sequences, all_logits)
    return scores[:, 0]
