"""How a model's family differs from a plain decoder, as far as shows without its weights."""

import dataclasses
import math

import torch
from transformers import PreTrainedModel

from determined_llm.config.tasks import TaskSpec
from determined_llm.models import upstream

_LOGIT_CHANGES = (
    "logit_scale", "logits_scaling", "lm_head_multiplier", "final_logit_softcapping",
    "logits_soft_cap",
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class ModelTraits:
    flat_length: float
    """Up to which the probe is expected to prove the flat pass. A run still asks the probe."""
    router_coefficient: float
    adds_router_loss: bool

    @classmethod
    def of(cls, model: PreTrainedModel) -> "ModelTraits":
        config = model.config.get_text_config()
        changes_logits = {getattr(config, name, None) for name in _LOGIT_CHANGES} - {None, 1}
        caps_attention = getattr(config, "attn_logit_softcapping", None)
        carries_state = any(isinstance(layer, torch.nn.Conv1d) for layer in model.modules())
        rope = getattr(config, "rope_parameters", None) or {}
        length = getattr(config, "attention_chunk_size", None) or math.inf
        if rope.get("rope_type") == "longrope":
            length = min(length, rope.get("original_max_position_embeddings", 0))
        if (
            changes_logits
            or caps_attention
            or carries_state
            or not upstream.can_swap_sdpa_in(model)
        ):
            length = 0
        router = getattr(config, "output_router_logits", None)
        coefficient = 0.0 if router is None else getattr(config, "router_aux_loss_coef", 0.0)
        return cls(length, coefficient, bool(router))

    def router_weight(self, task: TaskSpec) -> float:
        """Of the loss that spreads tokens over a mixture's experts, or 0."""
        return self.router_coefficient if self.adds_router_loss or task.balances_experts else 0.0
