"""Proves a speed-up against the model's own pass, or says why the model keeps that."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
import torch.distributed as dist
from transformers import PreTrainedConfig, PreTrainedModel

from determined_llm.models import upstream
from determined_llm.models.quantization import without_outliers
from determined_llm.utils.errors import first_line, is_out_of_memory


class Unsuitable(Exception):
    """The message is the reason, as a clause."""


def why_not(model: PreTrainedModel, prove: Callable[[], None], together: bool) -> str | None:
    """Run a proof, which raises if it fails. With `together`, all ranks take any one's refusal."""
    reasons: list[str | None] = [None]
    was_training = model.training
    try:
        with torch.no_grad(), without_outliers(model.eval()):
            prove()
    except Exception as error:  # Whatever a strange model raises, its own path still works.
        if is_out_of_memory(error):  # That path would need even more.
            raise
        reason = str(error) if isinstance(error, Unsuitable) else f"it failed: {first_line(error)}"
        reasons = [reason]
    finally:
        model.train(was_training)
    if together and dist.is_initialized():
        reasons *= dist.get_world_size()
        dist.all_gather_object(reasons, reasons[0])
    return next(filter(None, reasons), None)


def random_tokens(model: PreTrainedModel, count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(model.config.get_text_config().vocab_size, size=count)


def check_attention_is_replaceable(causal_lm: PreTrainedModel) -> None:
    if not upstream.can_swap_sdpa_in(causal_lm):
        raise Unsuitable("the model's attention cannot be replaced")


def check_attention_calls(
    config: PreTrainedConfig, calls: Sequence[Mapping[str, object]], max_length: int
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
    switches_at = rope.get("original_max_position_embeddings", 0)
    if rope.get("rope_type") == "longrope" and switches_at < max_length:
        raise Unsuitable("its rotary embedding depends on the longest row")


def check_logits(causal_lm: PreTrainedModel, ours: torch.Tensor, own: torch.Tensor) -> None:
    head = causal_lm.get_output_embeddings().weight
    precise = head.dtype == torch.float32 and head.device.type == "cpu"
    rounded = getattr(causal_lm, "is_loaded_in_8bit", False) or torch.is_autocast_enabled("cpu")
    if not gap(ours, own) <= (1e-4 if precise and not rounded else 3e-2):
        raise Unsuitable("its logits differ from the model's own")


def gap(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())
