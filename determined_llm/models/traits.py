"""How a model's family differs from a plain decoder, as far as shows without its weights."""

import dataclasses
import math

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from determined_llm.config.tasks import TaskSpec
from determined_llm.models import upstream


def mixers_of(model: PreTrainedModel) -> list[torch.nn.Module]:
    """The convolution and recurrent layers, which carry a state from token to token."""
    return [
        module
        for module in model.get_decoder().modules()
        if any(isinstance(child, torch.nn.Conv1d) for child in module.children())
        or "LightningAttention" in type(module).__name__
    ]


def experts_of(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """The modules that hold all of a layer's experts, by name."""
    return {name: each for name, each in model.named_modules() if name.endswith(".experts")}


def head_width(layer: PreTrainedConfig) -> int:
    """Takes one of a config's `per_layer_config`, since Gemma 4's layers differ in it."""
    heads = max(getattr(layer, "num_attention_heads", 1), 1)
    return int(getattr(layer, "head_dim", None) or layer.hidden_size // heads)


def experts_per_token(config: PreTrainedConfig) -> int:
    names = ("num_experts_per_tok", "top_k_experts")
    return next(filter(None, (getattr(config, name, None) for name in names)), 1)


@dataclasses.dataclass(frozen=True)
class ModelTraits:
    flat_length: float
    """Up to which the probe is expected to prove the flat pass. A run still asks the probe."""
    router_coefficient: float
    adds_router_loss: bool
    has_experts: bool

    @classmethod
    def of(cls, model: PreTrainedModel) -> "ModelTraits":
        config = model.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        length = math.inf if upstream.can_replace_attention(model) else 0
        if rope.get("rope_type") == "longrope":
            length = min(length, rope.get("original_max_position_embeddings", 0))
        router = getattr(config, "output_router_logits", None)
        coefficient = 0.0 if router is None else getattr(config, "router_aux_loss_coef", 0.0)
        return cls(length, coefficient, bool(router), bool(experts_of(model)))

    def router_weight(self, task: TaskSpec) -> float:
        """Of the loss that spreads tokens over a mixture's experts, or 0."""
        if task.rows == "ranked":  # A model of scores computes none.
            return 0.0
        return self.router_coefficient if self.adds_router_loss or task.balances_experts else 0.0
