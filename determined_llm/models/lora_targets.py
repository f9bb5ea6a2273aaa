"""Chooses the layers that a new LoRA adapter changes, which peft calls its targets.

By default these are the linear layers and the experts of the text model. The routers of a mixture
of experts, and the towers that encode images or audio, are left out. With `images.train: all`,
every linear layer of the encoder of pictures is a target too.
"""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from transformers import PreTrainedModel

from determined_llm.models.multimodal import encoder_name, projector_names, towers_of
from determined_llm.models.names import ADAPTER_CONFIG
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
    """Return the settings of a checkpoint's adapter that say which layers and rows it changes.

    A resumed run keeps the targets that it began with, whatever the default has become.
    """
    stored = files.read_json(checkpoint / ADAPTER_CONFIG)
    return {key: stored[key] for key in _TARGETS if key in stored}


def choose_targets(
    model: PreTrainedModel, lora: Mapping[str, object], adapts_encoder: bool = False
) -> dict[str, object]:
    """Return the `LoraConfig` settings that name the targets. They override the job's `lora`."""
    targets: dict[str, object] = {"target_modules": lora.get("target_modules", _ALL)}
    left_out = towers_of(model)
    experts = experts_of(model)
    if experts and targets["target_modules"] == _ALL:
        left_out += _router_names(model, experts)
        # List the layers explicitly, since peft's `all-linear` would include the MoE routers.
        targets["target_modules"] = sorted(_linear_names(model, left_out))
        if "target_parameters" not in lora:
            targets["target_parameters"] = _expert_weights(experts, lora)
    containers: list[str] = []
    encoder = encoder_name(model) if adapts_encoder else None
    if encoder:
        left_out.remove(encoder)
        left_out += projector_names(model)
        modules = dict(model.get_submodule(encoder).named_modules(prefix=encoder))
        linear = [name for name, each in modules.items() if isinstance(each, torch.nn.Linear)]
        targets["target_modules"] = _with_names(targets["target_modules"], linear)
        # Gemma 4's encoder has a `q_proj` that only holds a linear layer, and peft would refuse it.
        containers = [name for name, each in modules.items() if list(each.children())]
    if left_out:
        given = lora.get("exclude_modules")
        targets["exclude_modules"] = _exclusion_pattern(given, left_out, containers)
    return targets


def _with_names(target_modules: object, names: list[str]) -> object:
    """Return a value of `target_modules` that also matches these linear layers."""
    if target_modules == _ALL:
        return _ALL
    if isinstance(target_modules, list):
        return [*target_modules, *names]
    return "|".join([f"({target_modules})", *_in_any_block(names)])


def _in_any_block(names: list[str]) -> list[str]:
    r"""Return regexes that serve all blocks: `layers.3.mlp` becomes `layers\.\d+\.mlp`."""
    return sorted({re.sub(r"\\\.\d+(?=\\\.|$)", r"\\.\\d+", re.escape(name)) for name in names})


def _router_names(model: PreTrainedModel, experts: Mapping[str, torch.nn.Module]) -> list[str]:
    """Return the names of the modules `gate` or `router` that stand beside a module of experts."""
    candidates = set()
    for name in experts:
        parent = name.removesuffix("experts")
        candidates |= {f"{parent}gate", f"{parent}router"}
    return [name for name, _ in model.named_modules() if name in candidates]


def _exclusion_pattern(given: object, left_out: list[str], containers: list[str]) -> str:
    """Return one regex that matches the user's `exclude_modules` and everything in `left_out`.

    It also matches the `containers`, but not the modules inside them.
    """
    if isinstance(given, list):
        patterns = [rf"(.*\.)?{re.escape(ending)}" for ending in given]
    else:
        patterns = [str(given)] if given else []
    patterns += [rf"{name}(\..*)?" for name in _in_any_block(left_out)]
    patterns += _in_any_block(containers)
    return "|".join(f"({pattern})" for pattern in patterns)


def _linear_names(model: PreTrainedModel, left_out: list[str]) -> set[str]:
    """Return the last parts, such as `q_proj`, of the names of the decoder's linear layers."""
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
    """Return the names of the 3-D parameters that stack all experts' matrices, or None.

    If there are any, raise `UserError` for a `lora` setting that peft cannot apply to them.
    """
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
