"""How a model's family differs from a plain decoder, as far as shows without its weights."""

import dataclasses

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
    is_plain: bool
    """Whether the probe is expected to prove the flat pass. A run still asks the probe."""
    router_coefficient: float
    adds_router_loss: bool

    @classmethod
    def of(cls, model: PreTrainedModel) -> "ModelTraits":
        config = model.config.get_text_config()
        changes_logits = {getattr(config, name, None) for name in _LOGIT_CHANGES} - {None, 1}
        caps_attention = getattr(config, "attn_logit_softcapping", None)
        carries_state = any(isinstance(layer, torch.nn.Conv1d) for layer in model.modules())
        is_odd = changes_logits or caps_attention or carries_state
        router = getattr(config, "output_router_logits", None)
        coefficient = 0.0 if router is None else getattr(config, "router_aux_loss_coef", 0.0)
        return cls(upstream.can_swap_sdpa_in(model) and not is_odd, coefficient, bool(router))

    def router_weight(self, task: TaskSpec) -> float:
        """Of the loss that spreads tokens over a mixture's experts, or 0."""
        return self.router_coefficient if self.adds_router_loss or task.balances_experts else 0.0
