"""What a new adapter reaches: the text layers' linear weights and experts, and no router."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from transformers import PreTrainedModel

from determined_llm.models.location import ADAPTER_CONFIG
from determined_llm.models.multimodal import towers_of
from determined_llm.models.traits import experts_of
from determined_llm.storage import files
from determined_llm.utils.errors import UserError

_TARGETS = (
    "target_modules", "target_parameters", "exclude_modules", "rank_pattern", "alpha_pattern",
    "trainable_token_indices",
)  # fmt: skip
_NOT_FOR_EXPERTS = ("lora_dropout", "use_dora", "lora_bias", "velora_config", "kasa_config")
_ALL = "all-linear"


def stored_targets(checkpoint: Path) -> dict[str, object]:
    """A run keeps the targets that it began with, whatever the default has become."""
    stored = files.read_json(checkpoint / ADAPTER_CONFIG)
    return {key: stored[key] for key in _TARGETS if key in stored}


def choose_targets(model: PreTrainedModel, lora: Mapping[str, object]) -> dict[str, object]:
    """The values that replace those of `lora`."""
    targets: dict[str, object] = {"target_modules": lora.get("target_modules", _ALL)}
    left_out, experts = towers_of(model), experts_of(model)
    if experts and targets["target_modules"] == _ALL:
        beside = tuple(
            f"{n.removesuffix('experts')}{r}" for n in experts for r in ("gate", "router")
        )
        left_out += [name for name, _ in model.named_modules() if name in beside]
        # By name, since peft takes `all-linear` to include a mixture's routers.
        targets["target_modules"] = sorted(_linear_names(model, left_out))
        if "target_parameters" not in lora:
            targets["target_parameters"] = _expert_weights(experts, lora)
    if left_out:
        given = lora.get("exclude_modules") or []
        endings = [rf"(.*\.)?{re.escape(x)}" for x in given] if isinstance(given, list) else [given]
        names = {re.sub(r"\\\.\d+\\\.", r"\\.\\d+\\.", re.escape(name)) for name in left_out}
        patterns = [*endings, *(rf"{name}(\..*)?" for name in sorted(names))]
        targets["exclude_modules"] = "|".join(f"({pattern})" for pattern in patterns)
    return targets


def _linear_names(model: PreTrainedModel, left_out: list[str]) -> set[str]:
    prefixes = tuple(f"{name}." for name in left_out)
    return {
        name.rpartition(".")[2]
        for name, module in model.get_decoder().named_modules(prefix=_decoder_name(model))
        if isinstance(module, torch.nn.Linear)
        and module is not model.get_output_embeddings()
        and not f"{name}.".startswith(prefixes)
    }


def _decoder_name(model: PreTrainedModel) -> str:
    return next(name for name, module in model.named_modules() if module is model.get_decoder())


def _expert_weights(
    experts: Mapping[str, torch.nn.Module], lora: Mapping[str, object]
) -> list[str] | None:
    names = {
        name
        for module in experts.values()
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3
    }
    unsuited = [key for key in _NOT_FOR_EXPERTS if lora.get(key)]
    if lora.get("init_lora_weights", True) not in (True, False, "gaussian"):
        unsuited.append("init_lora_weights")
    if names and unsuited:
        raise UserError(
            f"hyperparameters.lora.{unsuited[0]}: peft cannot adapt this model's experts with it. "
            "Remove it, or leave the experts as they are with `lora.target_parameters: []`."
        )
    return sorted(names) or None
