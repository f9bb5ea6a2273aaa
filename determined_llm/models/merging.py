"""Merges a LoRA adapter into its base, giving a plain transformers model with the same logits.

A "table" is the input embedding or the output layer (LM head). The two are "tied" if they share one
weight. `adapted` is a model in peft's wrapper.
"""

import warnings
from typing import Any

import torch
from transformers import PreTrainedModel

from determined_llm.models.token_rows import rows_of

_ROWS_AT_ONCE = 4096


def layers_without_bias(adapted: PreTrainedModel) -> list[str]:
    """Return the names of the layers that have a `lora_bias`, but no base bias to merge it into."""
    from peft.tuners.lora import LoraLayer

    return [
        name
        for name, layer in adapted.get_base_model().named_modules()
        if isinstance(layer, LoraLayer)
        and any(layer.lora_bias.values())
        and getattr(innermost(layer), "bias", None) is None
    ]


def why_unmergeable(adapted: PreTrainedModel) -> str | None:
    """Return why the adapter cannot be merged, as a clause for a message, or None if it can."""
    if names := layers_without_bias(adapted):
        return f"its `lora_bias` gives `{names[0]}` a bias, for which the model has no place"
    return None


@torch.no_grad()
def merge(adapted: PreTrainedModel) -> PreTrainedModel:
    """Add the adapter into the base model's weights, in place, and return that plain model.

    Tied tables end up untied if the adapter has changed them in different ways.
    """
    model = adapted.get_base_model()
    wrapped_tables = (model.get_input_embeddings(), model.get_output_embeddings())
    embedding, head = map(innermost, wrapped_tables)
    is_tied = head is not None and head.weight is embedding.weight
    adapts_a_table = wrapped_tables != (embedding, head)
    may_untie = is_tied and adapts_a_table
    if may_untie:  # Untie first, or merging into one table would also change the other.
        _give_own_weight(head)
    _merge_rows(model)
    with warnings.catch_warnings():  # peft warns of the tying, which is settled below.
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")
        model = adapted.merge_and_unload()
    if may_untie:
        merged_embedding = model.get_input_embeddings().weight
        merged_head = model.get_output_embeddings().weight
        set_tied(model, is_tied=_are_alike(merged_embedding, merged_head))
    return model


def set_tied(model: PreTrainedModel, is_tied: bool) -> None:
    """Tie or untie a plain model's tables, and update the config so that a save preserves that."""
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = is_tied
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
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
    """Write the token rows that the adapter trained (`trainable_token_indices`) into the tables.

    This must run before peft's merge, which loses the LoRA update of a table that has both trained
    rows and LoRA.
    """
    for name, layer in list(model.named_modules()):
        if rows := rows_of(layer):
            weight = rows.table.weight
            weight[rows.tokens] = rows.values.to(weight)
            model.set_submodule(name, rows.table)


def _are_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Say whether two tables are equal but for rounding.

    Each table multiplies tied LoRA factors in its own order, and so rounds differently.
    """
    parts = zip(first.split(_ROWS_AT_ONCE), second.split(_ROWS_AT_ONCE), strict=True)
    return all(torch.allclose(one, other, rtol=1e-6, atol=1e-7) for one, other in parts)
