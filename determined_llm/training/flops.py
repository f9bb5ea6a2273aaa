"""Estimates a step's model FLOPs by the usual 6N formula. Recomputation is not counted."""

import collections

import numpy as np
from transformers import PreTrainedConfig, PreTrainedModel

from determined_llm.models.loading import output_layer_of
from determined_llm.models.traits import experts_per_token, head_width
from determined_llm.training.steps import Step, count_labelled

_EMBEDDING_NAMES = ("embed", "wte", "wpe", "lm_head")


class FlopCounter:
    """Counts the floating-point operations of a step's forward and backward passes.

    Call an instance with a step. The metric `mfu` (model FLOPs utilization) is based on the result.

    The count is 6 per weight for each token, plus 6 per output-layer weight for each labelled
    token, plus `12 * heads * head_dim` per layer for each pair of a query and a key that it attends
    to.
    """

    def __init__(self, model: PreTrainedModel, is_frozen: bool) -> None:
        """Read the model's shapes. It needs no weights.

        If `is_frozen`, the weights get no gradient, as under LoRA, and each counts 4 instead of 6.
        """
        per_weight = 4 if is_frozen else 6
        self._per_token = per_weight * _weights_per_token(model)
        self._per_label = per_weight * output_layer_of(model).get_parameter("weight").numel()
        self._per_pair_by_reach = _attention_costs(model.config.get_text_config())

    def __call__(self, step: Step) -> float:
        """Return the operations of the step on all ranks together."""
        sequences = [each for group in step.groups for each in group.sequences]
        lengths = np.array([len(each.input_ids) for each in sequences], float)
        labels = sum(map(count_labelled, sequences))
        attention = 0.0
        for reach, per_pair in self._per_pair_by_reach.items():
            beyond_reach = np.maximum(lengths - reach, 0)
            pairs = (lengths**2 - beyond_reach**2).sum() / 2
            attention += per_pair * pairs
        return float(self._per_token * lengths.sum() + self._per_label * labels + attention)


def _weights_per_token(model: PreTrainedModel) -> float:
    """Return how many weights multiply each token, without the embedding and the output layer."""
    total = 0.0
    for name, weight in model.get_decoder().named_parameters():
        if weight.ndim < 2 or any(part in name for part in _EMBEDDING_NAMES):
            continue
        used_share = 1.0
        if "experts." in name and weight.ndim == 3:  # It stacks one matrix for each expert.
            used_share = experts_per_token(model.config.get_text_config()) / len(weight)
        total += weight.numel() * used_share
    return total


def _attention_costs(config: PreTrainedConfig) -> dict[float, int]:
    """Map each reach to the FLOPs of one query-key pair, summed over the layers with that reach.

    The reach is the number of tokens that a query can attend to: the window for sliding attention,
    infinity for full attention, and 0 for any other kind of layer.
    """
    window = getattr(config, "sliding_window", None)
    usual_kind = "sliding_attention" if window else "full_attention"
    kinds = getattr(config, "layer_types", None) or [usual_kind] * config.num_hidden_layers
    reaches = {"sliding_attention": window or 0, "full_attention": np.inf}
    costs: dict[float, int] = collections.defaultdict(int)
    for kind, layer in zip(kinds, config.per_layer_config, strict=False):
        width = getattr(layer, "num_attention_heads", 0) * head_width(layer)
        costs[reaches.get(kind, 0)] += 12 * width
    return costs
