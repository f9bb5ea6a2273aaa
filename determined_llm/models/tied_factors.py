"""LoRA on two tied tables, with `ensure_weight_tying`.

peft makes the output layer's factors views of the embedding's. A cast or a move to another
device ends that without a word, and loading a file writes both pairs into the same memory.
"""

from pathlib import Path

import torch
from transformers import PreTrainedModel

from determined_llm.models.token_rows import table_names


def _pairs(adapted: PreTrainedModel) -> list[tuple[torch.nn.Parameter, torch.nn.Parameter]]:
    """Return each factor of the output layer with the embedding's, whose transpose it is."""
    if not getattr(adapted.active_peft_config, "target_modules_to_tie", None):
        return []
    embedding, head = adapted.get_input_embeddings(), adapted.get_output_embeddings()
    name = adapted.active_adapter
    return [
        (head.lora_A[name].weight, embedding.lora_embedding_B[name]),
        (head.lora_B[name].weight, embedding.lora_embedding_A[name]),
    ]


def _stored_pairs(adapted: PreTrainedModel, folder: Path) -> list[tuple[torch.Tensor, ...]]:
    from peft import load_peft_weights

    weights = load_peft_weights(str(folder), device="cpu")
    embedding, head = (f"base_model.model.{n}" for n in table_names(adapted.get_base_model()))
    return [
        (weights[f"{head}.lora_A.weight"], weights[f"{embedding}.lora_embedding_B"]),
        (weights[f"{head}.lora_B.weight"], weights[f"{embedding}.lora_embedding_A"]),
    ]


def load_factors_apart(adapted: PreTrainedModel, folder: Path) -> None:
    """Give each table the factors that are stored for it, whether or not they stayed tied."""
    if pairs := _pairs(adapted):
        for pair, stored in zip(pairs, _stored_pairs(adapted, folder), strict=True):
            for factor, values in zip(pair, stored, strict=True):
                factor.data = values.to(factor, copy=True)


def tie_factors(adapted: PreTrainedModel, goes_on_from: Path | None) -> None:
    """Call it once the weights have their type and device. Those that were stored apart stay so."""
    pairs = _pairs(adapted)
    stored = _stored_pairs(adapted, goes_on_from) if pairs and goes_on_from else []
    if all(torch.equal(of_head, of_embedding.T) for of_head, of_embedding in stored):
        for of_head, of_embedding in pairs:
            of_head.data = of_embedding.data.T
