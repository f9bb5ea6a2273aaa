"""Detects how an architecture differs from a plain decoder, without reading weight values.

A "mixture" is a mixture of experts (MoE), and its "router loss" is the load-balancing loss.
"""

import dataclasses
import inspect
import types
from collections.abc import Mapping

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from determined_llm.config.tasks import TaskSpec
from determined_llm.models import upstream
from determined_llm.models.configs import rotary_switch

_SAMPLE_WIDTH = 32


def mixers_of(model: PreTrainedModel) -> list[torch.nn.Module]:
    """Return the convolution and recurrent layers, which carry a state from token to token."""
    return [
        module
        for module in model.get_decoder().modules()
        if any(isinstance(child, torch.nn.Conv1d) for child in module.children())
        or "LightningAttention" in type(module).__name__
    ]


def experts_of(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Return the modules that each hold all experts of one layer of a mixture, by name."""
    return {name: each for name, each in model.named_modules() if name.endswith(".experts")}


def head_width(layer: PreTrainedConfig) -> int:
    """Return the width of one attention head.

    `layer` is an entry of a config's `per_layer_config`, since Gemma 4's layers differ in it.
    """
    heads = max(getattr(layer, "num_attention_heads", 1), 1)
    return int(getattr(layer, "head_dim", None) or layer.hidden_size // heads)


def experts_per_token(config: PreTrainedConfig) -> int:
    """Return how many experts a mixture runs for each token, or 1 for a model without experts."""
    return getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", 0) or 1


@dataclasses.dataclass(frozen=True)
class ModelTraits:
    """What planning and the memory estimate need to know about a model before it is loaded."""

    flat_length: float
    """The longest sequence for which padding-free ("flat") batches are expected to work.

    It is infinite if there is no limit, and 0 if the model always needs padded batches. This is a
    prediction: a run still tests the loaded model.
    """
    router_coefficient: float
    """The config's factor for the router loss, which spreads tokens over a mixture's experts."""
    adds_router_loss: bool
    """Whether the config asks the model to add the router loss to its own loss."""
    has_experts: bool

    @classmethod
    def of(cls, model: PreTrainedModel) -> "ModelTraits":
        """Read the traits of a model, which may be on the meta device."""
        config = model.config.get_text_config()
        flat_length = longest_unswitched(model) if upstream.can_replace_attention(model) else 0
        outputs_router_logits = getattr(config, "output_router_logits", None)
        has_router = outputs_router_logits is not None
        return cls(
            flat_length=flat_length,
            router_coefficient=getattr(config, "router_aux_loss_coef", 0.0) if has_router else 0.0,
            adds_router_loss=bool(outputs_router_logits),
            has_experts=bool(experts_of(model)),
        )

    def router_weight(self, task: TaskSpec) -> float:
        """Return the factor of the router loss when this model trains on `task`, or 0 for none."""
        if task.is_reward_model:  # A reward model computes no router loss.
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


def is_silu_mlp(module: torch.nn.Module) -> bool:
    """Say whether a module is Llama's MLP, with SiLU as its activation."""
    has_silu = isinstance(getattr(module, "act_fn", None), torch.nn.SiLU | SiLUActivation)
    return has_silu and is_llama_mlp(module)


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
    """Return whether the module's class has the same `forward` behavior as the class `known`.

    Both `forward` methods are run with a dummy `self` that has only the attributes in `parts`.
    Comparing outputs of the real module might miss a clamp or a multiplier. On the dummy, a class
    that reads any other attribute fails, and the inputs span 1e-3 to 1e9 to trigger any hard-coded
    clamp.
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
    except Exception:  # Any error means that the class differs from `known`.
        return False


def dummy_tokens(model: PreTrainedModel) -> int:
    """Return how many tokens `forward.score` appends to this model's rows: 1 for a reward model."""
    return int(model.get_output_embeddings() is None)


def longest_unswitched(model: PreTrainedModel) -> float:
    """Return the longest sequence that leaves the rotary embedding of its pass unchanged."""
    return rotary_switch(model.config) - dummy_tokens(model)
