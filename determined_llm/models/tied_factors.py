"""Keeps LoRA's factors tied on an embedding and an output layer that share one weight.

The factors are LoRA's two small matrices, A and B. With `lora.ensure_weight_tying`,
peft makes the output layer's factors views of the embedding's. A cast or a move to another
device silently breaks that sharing. Conversely, while the views exist, loading a file writes both
layers' factors into the same memory, so that one overwrites the other.
"""

from pathlib import Path

import torch
from transformers import PreTrainedModel

from determined_llm.models.token_rows import table_names


def _pairs(adapted: PreTrainedModel) -> list[tuple[torch.nn.Parameter, torch.nn.Parameter]]:
    """Return `(output layer's factor, embedding's factor)` pairs, or [] if they are not tied.

    The two factors of a pair are each other's transpose.
    """
    if not getattr(adapted.active_peft_config, "target_modules_to_tie", None):
        return []
    embedding = adapted.get_input_embeddings()
    head = adapted.get_output_embeddings()
    name = adapted.active_adapter
    return [
        (head.lora_A[name].weight, embedding.lora_embedding_B[name]),
        (head.lora_B[name].weight, embedding.lora_embedding_A[name]),
    ]


def _stored_pairs(adapted: PreTrainedModel, folder: Path) -> list[tuple[torch.Tensor, ...]]:
    """Return the values that the adapter in `folder` holds for `_pairs`, in the same order."""
    from peft import load_peft_weights

    weights = load_peft_weights(str(folder), device="cpu")
    embedding_name, head_name = table_names(adapted.get_base_model())
    embedding = f"base_model.model.{embedding_name}"
    head = f"base_model.model.{head_name}"
    return [
        (weights[f"{head}.lora_A.weight"], weights[f"{embedding}.lora_embedding_B"]),
        (weights[f"{head}.lora_B.weight"], weights[f"{embedding}.lora_embedding_A"]),
    ]


def load_factors_apart(adapted: PreTrainedModel, folder: Path) -> None:
    """Reload both layers' factors from `folder` into separate memory, if peft has tied them."""
    if pairs := _pairs(adapted):
        for pair, stored in zip(pairs, _stored_pairs(adapted, folder), strict=True):
            for factor, values in zip(pair, stored, strict=True):
                factor.data = values.to(factor, copy=True)


def tie_factors(adapted: PreTrainedModel, goes_on_from: Path | None) -> None:
    """Make the output layer's factors views of the embedding's again, so that they train as one.

    Call it once the weights have their final type and device. `goes_on_from` is the folder of a
    stored adapter that training continues. If its factors differ between the two layers, they
    were trained untied, and this function leaves them untied.
    """
    pairs = _pairs(adapted)
    stored = _stored_pairs(adapted, goes_on_from) if pairs and goes_on_from else []
    if all(torch.equal(of_head, of_embedding.T) for of_head, of_embedding in stored):
        for of_head, of_embedding in pairs:
            of_head.data = of_embedding.data.T
