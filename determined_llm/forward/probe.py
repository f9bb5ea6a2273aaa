"""What the start-up proofs of our attention for training and for generating have in common."""

from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel


class Unsuitable(Exception):
    """The message is the reason, as a clause."""


def check_attention_calls(
    config: PreTrainedConfig, calls: list[dict[str, Any]], max_length: int
) -> None:
    """Short rows cannot show a window, so look at what the layers ask for."""
    if not calls:
        raise Unsuitable("the model's attention cannot be replaced")
    if any(call.get(name) is not None for call in calls for name in ("softcap", "s_aux")):
        raise Unsuitable("its attention has a soft cap or sinks")
    config = config.get_text_config()
    layers = getattr(config, "layer_types", None) or ["sliding_attention"]
    window = getattr(config, "sliding_window", None) if "sliding_attention" in layers else None
    hidden_window = window and not any(call.get("sliding_window") for call in calls)
    reach = window if hidden_window else getattr(config, "attention_chunk_size", None)
    if reach and reach < max_length:
        raise Unsuitable("its attention window is known only to its mask")
    rope = getattr(config, "rope_parameters", None) or {}
    if (
        rope.get("rope_type") == "longrope"
        and rope.get("original_max_position_embeddings", 0) < max_length
    ):
        raise Unsuitable("its rotary embedding depends on the longest row")


def tolerance(causal_lm: PreTrainedModel) -> float:
    head = causal_lm.get_output_embeddings().weight
    precise = head.dtype == torch.float32 and head.device.type == "cpu"
    rounded = getattr(causal_lm, "is_loaded_in_8bit", False) or torch.is_autocast_enabled("cpu")
    return 1e-4 if precise and not rounded else 3e-2


def gap(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())
