"""The padded pass: the model's own `forward` on a right-padded batch. It works for any model."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from transformers import PreTrainedModel

from determined_llm.forward.heads import Head, OutputLayer, chunk_rows, cross_entropy
from determined_llm.forward.layout import to_device
from determined_llm.forward.rotary import rotating_each_row
from determined_llm.forward.vision import PictureTokens, Vision, vision_of
from determined_llm.models.loading import causal_lm_of
from determined_llm.models.traits import dummy_tokens
from determined_llm.rendering.example import Example
from determined_llm.rendering.records import IGNORE


@dataclasses.dataclass
class PaddedForward:
    """A `Forward` that gives each sequence a row, and lets the model compute all logits."""

    model: torch.nn.Module
    device: torch.device
    router_weight: float = 0.0
    """The coefficient of a mixture of experts' load-balancing (router) loss."""
    shape: tuple[int, int] | None = None
    """A fixed `(batch size, length)` to pad to. If None, pad to the longest sequence."""

    def __call__(
        self, sequences: Sequence[Example], head: Head
    ) -> tuple[torch.Tensor, torch.Tensor | float]:
        """Return the head's result for all labelled tokens, and the weighted router loss.

        If `head` is `cross_entropy`, the result is the model's own mean loss times the number of
        labelled tokens. That loss already includes any auxiliary loss, so the router loss is 0.
        """
        inputs = padded_inputs(sequences, self.shape)
        mask = inputs["attention_mask"]
        lengths = mask.sum(1) - dummy_tokens(self._causal_lm)
        with rotating_each_row(self._causal_lm, lengths.tolist(), mask.shape[1], self.device):
            if not any(example.media for example in sequences):
                return self._apply(inputs, head, {})
            with showing_pictures(vision_of(self.model), sequences, mask.shape) as pictures:
                return self._apply(inputs, head, pictures)

    @property
    def _causal_lm(self) -> PreTrainedModel:
        return causal_lm_of(getattr(self.model, "module", self.model))

    def _apply(
        self, inputs: dict[str, torch.Tensor], head: Head, pictures: dict[str, torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor | float]:
        """Run the model on the results of `padded_inputs` and of `showing_pictures`."""
        rows, columns = torch.where(inputs["labels"][:, 1:] != IGNORE)
        inputs = {name: to_device(tensor, self.device) for name, tensor in inputs.items()}
        inputs |= pictures
        if head is cross_entropy:
            mean_loss = self.model(**inputs, use_cache=False)["loss"]
            return mean_loss * len(rows), 0.0
        targets = inputs.pop("labels")[rows, columns + 1]
        router = {"output_router_logits": True} if self.router_weight else {}
        output, logits = self._run(inputs | router)
        logits = logits[rows, columns]
        # The output layer has run already, so the head gets logits in place of hidden states.
        layer = OutputLayer(torch.nn.Identity(), chunk_rows(logits.shape[1], self.device.type))
        return head(layer, logits, targets), self.router_weight * output.get("aux_loss", 0.0)

    def _run(self, inputs: Mapping[str, object]) -> tuple[dict, torch.Tensor]:
        """Return the model's output, and the logits or a reward model's score of every token."""
        causal_lm = self._causal_lm
        if causal_lm.get_output_embeddings() is not None:
            output = self.model(**inputs, use_cache=False)
            return output, output["logits"]
        # A reward model returns only each row's last score, so a hook takes all of them.
        seen = []
        with causal_lm.score.register_forward_hook(lambda _, __, scores: seen.append(scores)):
            output = self.model(**inputs, use_cache=False)
        # Add zero times the model's output, to keep that output in the autograd graph. A wrapper
        # such as DDP needs the backward pass to reach it.
        return output, seen[0] + 0 * output["logits"].sum()


@contextlib.contextmanager
def showing_pictures(
    vision: Vision, sequences: Sequence[Example], shape: Sequence[int]
) -> Iterator[dict[str, torch.Tensor]]:
    """Yield the further inputs with which a padded pass of this shape sees the sequences' pictures.

    Call the model within this block.
    """
    types = vision.token_types(sequences, shape)
    if not vision.places_features:
        yield types | vision.own_inputs(sequences)
        return
    rows, width = shape

    def arrange() -> PictureTokens:
        parts = []
        for tokens in vision.read(sequences):
            parts += [tokens, vision.text(np.zeros(width - len(tokens.is_placeholder), int))]
        parts.append(vision.text(np.zeros((rows - len(sequences)) * width, int)))
        return PictureTokens.joined(parts)

    with vision.placing(arrange):
        yield types


def padded_inputs(
    sequences: Sequence[Example], shape: tuple[int, int] | None = None
) -> dict[str, torch.Tensor]:
    """Return a model's `input_ids`, `attention_mask` and `labels` on the CPU, padded on the right.

    Each tensor has the given `shape`, or `(len(sequences), longest length)` if `shape` is None.
    """
    if shape is None:
        shape = (len(sequences), max(len(example.input_ids) for example in sequences))
    ids = np.zeros(shape, np.int64)
    mask = np.zeros(shape, np.int64)
    labels = np.full(shape, IGNORE, np.int64)
    mask[:, 0] = 1  # Even a row that is all padding needs one token to attend to.
    for row, example in enumerate(sequences):
        length = len(example.input_ids)
        ids[row, :length] = example.input_ids
        mask[row, :length] = 1
        labels[row, :length] = example.labels
    arrays = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
