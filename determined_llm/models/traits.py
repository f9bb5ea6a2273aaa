"""How a model's family differs from a plain decoder, as far as shows without its weights."""

import dataclasses
import inspect
import math
import types
from collections.abc import Mapping

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from determined_llm.config.tasks import TaskSpec
from determined_llm.models import upstream

_SAMPLE_WIDTH = 32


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


def is_llama_mlp(module: torch.nn.Module) -> bool:
    """Say whether a module computes `down_proj(act_fn(gate_proj(x)) * up_proj(x))` and no more."""
    parts = {
        "gate_proj": torch.neg,
        "up_proj": lambda hidden: hidden.roll(1, -1),
        "act_fn": lambda hidden: hidden + 1,
        "down_proj": lambda hidden: hidden.flip(-1),
    }
    return _computes_like(module, LlamaMLP, parts)


def is_llama_norm(module: torch.nn.Module) -> bool:
    """Say whether a module computes Llama's RMS norm, from `weight` and `variance_epsilon`."""
    if not hasattr(module, "variance_epsilon"):  # A shortcut, since most modules are no norms.
        return False
    weight = torch.linspace(0.3, 3, _SAMPLE_WIDTH, dtype=torch.bfloat16, device="cpu")
    return _computes_like(module, LlamaRMSNorm, {"weight": weight, "variance_epsilon": 0.5})


@torch.no_grad()
def _computes_like(
    module: torch.nn.Module, known: type[torch.nn.Module], parts: Mapping[str, object]
) -> bool:
    """Say whether a module's class and `known` give equal results on a stand-in with these parts.

    A proof on the real model might not show a clamp or a multiplier. Here a class that reads any
    further attribute fails, and the sample is wide enough to meet a limit that is a constant.
    """
    if not all(hasattr(module, name) for name in parts):
        return False
    if len(inspect.signature(type(module).forward).parameters) != 2:  # `self` and the input.
        return False
    stand_in = types.SimpleNamespace(**parts)
    pattern = torch.linspace(-1, 2, _SAMPLE_WIDTH, device="cpu")
    sizes = torch.logspace(-3, 9, 13, device="cpu")
    sample = torch.outer(sizes, pattern)[None].bfloat16()  # The order of rounding shows in bf16.
    try:
        result = type(module).forward(stand_in, sample.clone())
        return torch.equal(result, known.forward(stand_in, sample))
    except Exception:  # Whatever a strange class raises, it keeps its own `forward`.
        return False
