"""The arithmetic that a step needs, by the usual count. What is computed twice counts once."""

import collections

import numpy as np
from transformers import PreTrainedModel

from determined_llm.models.loading import output_layer_of
from determined_llm.models.traits import experts_per_token, head_width
from determined_llm.training.steps import Step, count_labelled


class FlopCounter:
    def __init__(self, model: PreTrainedModel, is_frozen: bool) -> None:
        """The model needs no weights. Frozen ones get no gradient, which saves a third."""
        config, per_weight = model.config.get_text_config(), 4 if is_frozen else 6
        decoder = model.get_decoder()
        weights = sum(
            weight.numel()
            * (
                experts_per_token(config) / len(weight)
                if "experts." in name and weight.ndim == 3
                else 1
            )
            for name, weight in decoder.named_parameters()
            if weight.ndim > 1
            and not any(part in name for part in ("embed", "wte", "wpe", "lm_head"))
        )
        self._per_token = per_weight * weights
        self._per_label = per_weight * output_layer_of(model).get_parameter("weight").numel()
        window = getattr(config, "sliding_window", None)
        usual = "sliding_attention" if window else "full_attention"
        kinds = getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers
        reaches = {"sliding_attention": window or 0, "full_attention": np.inf}
        self._per_pair_by_reach: dict[float, int] = collections.defaultdict(int)
        for kind, layer in zip(kinds, config.per_layer_config, strict=False):
            width = getattr(layer, "num_attention_heads", 0) * head_width(layer)
            self._per_pair_by_reach[reaches.get(kind, 0)] += 12 * width

    def __call__(self, step: Step) -> float:
        sequences = [each for group in step.groups for each in group.sequences]
        lengths = np.array([len(each.input_ids) for each in sequences], float)
        labels = sum(map(count_labelled, sequences))
        attention = sum(
            per_pair * (lengths**2 - np.maximum(lengths - reach, 0) ** 2).sum() / 2
            for reach, per_pair in self._per_pair_by_reach.items()
        )
        return float(self._per_token * lengths.sum() + self._per_label * labels + attention)
