"""How far back each attention layer sees. It is read from the masks that the model builds."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from determined_llm.forward.probe import Unsuitable
from determined_llm.models import upstream

_NAME = "detllm_measuring"
_KNOWN_TENSORS = {"s_aux", "position_ids", "cache_position"}


class Reach(NamedTuple):
    """0 is no limit."""

    window: int = 0
    """A token sees this many, itself included."""
    chunk: int = 0
    """A token sees only its own chunk of this many."""

    def first_seen(self, positions: np.ndarray) -> np.ndarray:
        if self.window:
            return np.maximum(positions - self.window + 1, 0)
        return positions - positions % self.chunk if self.chunk else np.zeros_like(positions)


class AttentionLayer(NamedTuple):
    """What a layer was seen to ask for."""

    reach: Reach
    heads: int
    key_heads: int
    width: int
    value_width: int
    cap: float | None
    has_sinks: bool


def reach_of(module: torch.nn.Module) -> Reach:
    """For an attention module of a model that was measured."""
    return module.measured_reach  # type: ignore[return-value]


def measure_attention(
    causal_lm: PreTrainedModel, max_length: int
) -> dict[torch.nn.Module, AttentionLayer]:
    """Short rows cannot show a window, but a mask's rule can be asked about any position."""
    if not upstream.can_replace_attention(causal_lm):
        raise Unsuitable("the model's attention cannot be replaced")
    rope = getattr(causal_lm.config.get_text_config(), "rope_parameters", None) or {}
    switches_at = rope.get("original_max_position_embeddings", 0)
    if rope.get("rope_type") == "longrope" and switches_at < max_length:
        raise Unsuitable("its rotary embedding depends on the longest row")
    layers = {}

    def build_mask(mask_function: Callable, **_: object) -> torch.Tensor:
        return torch.tensor(_reach(mask_function, max_length), device="cpu").view(1, 1, 1, 2)

    def attend(module: torch.nn.Module, *tensors: torch.Tensor, **options: object) -> object:
        query, key, value, *rest = tensors
        mask = rest[0] if rest else options.pop("attention_mask")
        if not isinstance(mask, torch.Tensor) or (mask.dtype, mask.numel()) != (torch.int64, 2):
            raise Unsuitable("the model changes the mask on the way to its attention")
        for name in options.keys() - _KNOWN_TENSORS:
            if isinstance(options[name], torch.Tensor):
                raise Unsuitable(f"its attention takes `{name}`")
        reach = vars(module)["measured_reach"] = Reach(*mask.flatten().tolist())
        sizes = query.shape[1], key.shape[1], query.shape[3], value.shape[3]
        cap, sinks = options.get("softcap"), options.get("s_aux")
        layers[module] = AttentionLayer(reach, *sizes, cap, sinks is not None)  # type: ignore[arg-type]
        return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None

    AttentionInterface.register(_NAME, attend)
    AttentionMaskInterface.register(_NAME, build_mask)
    row = torch.arange(5, 7, device=causal_lm.device)[None]
    with upstream.attention_named(causal_lm, _NAME):
        causal_lm(input_ids=row, attention_mask=torch.ones_like(row), use_cache=False)
    return layers


def _reach(rule: Callable, length: int) -> Reach:
    keys, zero = torch.arange(length, device="cpu"), torch.tensor(0, device="cpu")

    def seen_by(query: int) -> np.ndarray:
        return np.flatnonzero(rule(zero, zero, keys[query], keys).cpu().expand(length))

    reach = Reach()
    if first := int(seen_by(length - 1)[0]):
        is_chunk = len(seen_by(first)) == 1
        reach = Reach(chunk=len(seen_by(first - 1))) if is_chunk else Reach(window=length - first)
    for query in np.linspace(0, length - 1, 7).astype(int):
        if not np.array_equal(seen_by(query), np.arange(int(reach.first_seen(query)), query + 1)):
            raise Unsuitable("its attention is not causal with a plain window or chunks")
    return reach


def correct_temperature(
    module: torch.nn.Module, query: torch.Tensor, positions: torch.Tensor
) -> torch.Tensor:
    """Llama 4 scales a query by its place in the row, which in a flat row is not its position."""
    if not getattr(module, "attn_temperature_tuning", False) or module.use_rope:
        return query
    places = torch.arange(query.shape[2], device=query.device)
    right, used = (
        ((at + 1) // module.floor_scale).log1p() * module.attn_scale + 1  # type: ignore[operator]
        for at in (positions.flatten(), places)
    )
    return (query * (right / used)[:, None]).to(query.dtype)
