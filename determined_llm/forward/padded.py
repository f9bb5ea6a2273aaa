"""The model's own pass, on rows of one length. It serves every model."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from determined_llm.data.tokens.encoding import IGNORE
from determined_llm.forward.heads import Head, OutputLayer, chunk_rows, cross_entropy
from determined_llm.forward.layout import to_device
from determined_llm.models.loading import causal_lm_of
from determined_llm.rendering.example import Example


@dataclasses.dataclass
class PaddedForward:
    model: torch.nn.Module
    device: torch.device
    router_weight: float = 0.0
    shape: tuple[int, int] | None = None
    """That of every batch. Without it, the longest row sets the length."""

    def __call__(
        self, sequences: Sequence[Example], head: Head
    ) -> tuple[torch.Tensor, torch.Tensor | float]:
        inputs = padded_inputs(sequences, self.shape)
        rows, places = torch.where(inputs["labels"][:, 1:] != IGNORE)
        inputs = {name: to_device(x, self.device) for name, x in inputs.items()}
        if head is cross_entropy:  # The model's own loss, with whatever it adds to it.
            return self.model(**inputs, use_cache=False)["loss"] * len(rows), 0.0
        targets = inputs.pop("labels")[rows, places + 1]
        router = {"output_router_logits": True} if self.router_weight else {}
        output, logits = self._run(inputs | router)
        logits = logits[rows, places]
        layer = OutputLayer(torch.nn.Identity(), chunk_rows(logits.shape[1], self.device.type))
        return head(layer, logits, targets), self.router_weight * output.get("aux_loss", 0.0)

    def _run(self, inputs: Mapping[str, object]) -> tuple[dict, torch.Tensor]:
        """The output, and every token's logits. A reward model would give only its last score."""
        causal_lm, scores = causal_lm_of(getattr(self.model, "module", self.model)), []
        if causal_lm.get_output_embeddings() is not None:
            return (output := self.model(**inputs, use_cache=False)), output["logits"]
        with causal_lm.score.register_forward_hook(lambda _, __, output: scores.append(output)):
            output = self.model(**inputs, use_cache=False)
        return output, scores[0] + 0 * output["logits"].sum()  # A wrapper watches that output.


def padded_inputs(
    sequences: Sequence[Example], shape: tuple[int, int] | None = None
) -> dict[str, torch.Tensor]:
    shape = shape or (len(sequences), max(len(example.input_ids) for example in sequences))
    ids, mask, labels = (np.full(shape, value, np.int64) for value in (0, 0, IGNORE))
    mask[:, 0] = 1  # A spare row must attend to something.
    for row, example in enumerate(sequences):
        filled = slice(len(example.input_ids))
        ids[row, filled], labels[row, filled] = example.input_ids, example.labels
        mask[row, filled] = 1
    arrays = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
