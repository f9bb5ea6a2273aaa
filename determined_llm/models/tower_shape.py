"""The sizes that a vision tower's memory depends on, for the memory estimate.

A tower reads a picture as *patches* of pixels, and merges several patches into each of the
picture's tokens. A variable whose name ends in `width` holds the bytes per element of a dtype.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from determined_llm.models import multimodal
from determined_llm.rendering.example import Example

_FP32_BYTES = 4
_PIXEL_BYTES = 3 * _FP32_BYTES  # A pixel has three colours.
_USUAL_PATCH_SIDE = 16
# Families have these names for the side of the square of patches that makes one token.
_MERGED_SIDES = ("scale_factor", "spatial_merge_size", "pooling_kernel_size")


class PictureLoad(NamedTuple):
    """How much of some examples is pictures. The default stands for none."""

    share: float = 0.0
    """The largest share of one example's tokens that belongs to pictures."""
    largest: int = 0
    """The tokens of the largest picture."""

    @classmethod
    def of(cls, examples: Iterable[Example]) -> Self:
        """Return the load of these examples."""
        loads = []
        for example in examples:
            sizes = [item.end - item.start for item in example.media]
            if sizes:
                loads.append(cls(sum(sizes) / len(example.input_ids), max(sizes)))
        return cls.heaviest(loads)

    @classmethod
    def of_counts(cls, counts: Mapping[str, int]) -> Self:
        """Return a load for a source of which only the `counts` of its account are known.

        Its examples are taken to be all pictures, each of the mean size.
        """
        pictures = counts.get("pictures")
        return cls(1.0, round(counts["picture_tokens"] / pictures)) if pictures else cls()

    @classmethod
    def heaviest(cls, loads: Sequence[Self]) -> Self:
        """Return the load that covers each of these."""
        share = max((load.share for load in loads), default=0.0)
        largest = max((load.largest for load in loads), default=0)
        return cls(share, largest)


class TowerShape:
    """The sizes of a model's towers, given the job's `images.train`. A text model's are all 0."""

    def __init__(self, model: PreTrainedModel, train: str) -> None:
        self._train = train
        in_towers = _weights_in(model, multimodal.towers_of(model))
        trained = _weights_in(model, multimodal.trained_towers(model, train))
        self.frozen_parameters = sum(weight.numel() for weight in in_towers - trained)
        """The parameters that stay as they are when all of the language model learns."""

        config = getattr(model.config, "vision_config", None)
        self._blocks = getattr(config, "num_hidden_layers", None) or getattr(config, "depth", 1)
        self._hidden_size = getattr(config, "hidden_size", 0)
        side = getattr(config, "patch_size", None)
        self._pixel_bytes = (
            side if isinstance(side, int) else _USUAL_PATCH_SIDE
        ) ** 2 * _PIXEL_BYTES
        self._patches_per_token = _patches_per_token(model.config)
        self._outputs = 0  # The output features per patch, summed over the encoder's linear layers.
        self._rms_norms = 0
        encoder = multimodal.encoder_name(model) if in_towers else None
        if encoder:
            in_projectors = _weights_in(model, multimodal.projector_names(model))
            for layer in model.get_submodule(encoder).modules():
                if isinstance(layer, torch.nn.Linear) and layer.weight not in in_projectors:
                    self._outputs += layer.out_features
                elif type(layer).__name__.endswith("RMSNorm"):
                    self._rms_norms += 1

    def working_bytes(self, largest: int, tokens: int, width: int, *, recomputes: bool) -> float:
        """Return the bytes of the pixels and the activations, while a micro-batch runs.

        `largest` counts the tokens of the largest picture, and `tokens` those of all the pictures.
        `recomputes` says whether the job has activation checkpointing.
        """
        # As in the language model, a block has about two tensors for each linear layer's output.
        block = 2 * self._outputs / self._blocks * width
        # Such a norm also keeps its input in fp32. Gemma 4 has seven of them in a block.
        block += self._rms_norms / self._blocks * self._hidden_size * _FP32_BYTES
        one_tensor = self._hidden_size * width
        # The tower takes one picture at a time, and what does not learn keeps nothing of it.
        passing = largest * (self._pixel_bytes + block)
        if self._train == "none":
            kept = 0.0
        elif self._train == "projector":
            kept = 2 * one_tensor
        else:
            kept = self._pixel_bytes + self._blocks * (one_tensor if recomputes else block)
        return self._patches_per_token * (passing + tokens * kept)


def _weights_in(model: PreTrainedModel, names: list[str]) -> set[torch.nn.Parameter]:
    return {weight for name in names for weight in model.get_submodule(name).parameters()}


def _patches_per_token(config: PreTrainedConfig) -> float:
    vision = getattr(config, "vision_config", None)
    for name in _MERGED_SIDES:
        side = getattr(config, name, None) or getattr(vision, name, None)
        if side:
            return float(side**2)
    tokens = getattr(config, "mm_tokens_per_image", None)
    if tokens and vision:  # Each picture is scaled to one size, and pooled to so many tokens.
        return float((vision.image_size // vision.patch_size) ** 2 / tokens)
    return 1.0
