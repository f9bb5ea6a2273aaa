"""Turns a model with an adapter into a plain one that gives the same logits."""

import warnings
from typing import Any

import torch
from transformers import PreTrainedModel

from determined_llm.models.token_rows import rows_of

_ROWS_AT_ONCE = 4096


def layers_without_bias(adapted: PreTrainedModel) -> list[str]:
    """Name the layers to which `lora_bias` adds a bias that the plain model has no place for."""
    from peft.tuners.lora import LoraLayer

    return [
        name
        for name, layer in adapted.get_base_model().named_modules()
        if isinstance(layer, LoraLayer)
        and any(layer.lora_bias.values())
        and getattr(innermost(layer), "bias", None) is None
    ]


def why_unmergeable(adapted: PreTrainedModel) -> str | None:
    """Return the reason as a clause."""
    if names := layers_without_bias(adapted):
        return f"its `lora_bias` gives `{names[0]}` a bias, for which the model has no place"
    return None


@torch.no_grad()
def merge(adapted: PreTrainedModel) -> PreTrainedModel:
    """Tied tables come apart if the adapter has changed them in different ways."""
    model = adapted.get_base_model()
    wrapped = model.get_input_embeddings(), model.get_output_embeddings()
    embedding, head = map(innermost, wrapped)
    is_tied = head is not None and head.weight is embedding.weight
    may_part = is_tied and wrapped != (embedding, head)
    if may_part:  # Or what is merged into one table would also reach the other.
        _give_own_weight(head)
    _merge_rows(model)
    with warnings.catch_warnings():  # They are of the tying that is settled here.
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")
        model = adapted.merge_and_unload()
    if may_part:
        weights = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        set_tied(model, _are_alike(*weights))
    return model


def set_tied(model: PreTrainedModel, is_tied: bool) -> None:
    """Record it in the config, by which the model is saved and loaded again."""
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = is_tied
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if is_tied:
        head.weight = embedding.weight
    elif head.weight is embedding.weight:
        _give_own_weight(head)
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)


def _give_own_weight(layer: torch.nn.Linear) -> None:
    layer.weight = torch.nn.Parameter(layer.weight.detach().clone(), requires_grad=False)


def innermost(layer: Any) -> Any:
    """Return the base model's own layer, from inside peft's wrappers."""
    inner = getattr(layer, "original_module", None) or getattr(layer, "base_layer", None)
    return layer if inner is None else innermost(inner)


def _merge_rows(model: PreTrainedModel) -> None:
    """They come first, since peft loses LoRA's part where that wraps a table with trained rows."""
    for name, layer in list(model.named_modules()):
        if rows := rows_of(layer):
            weight = rows.table.weight
            weight[rows.tokens] = rows.values.to(weight)
            model.set_submodule(name, rows.table)


def _are_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Each table multiplies tied LoRA factors in its own order, and so rounds otherwise."""
    parts = zip(first.split(_ROWS_AT_ONCE), second.split(_ROWS_AT_ONCE), strict=True)
    return all(torch.allclose(one, other, rtol=1e-6, atol=1e-7) for one, other in parts)
