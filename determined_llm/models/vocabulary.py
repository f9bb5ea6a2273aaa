"""Gives a pretrained model embeddings for the tokens that a merged tokenizer adds."""

import contextlib

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.integrations import is_deepspeed_zero3_enabled

from determined_llm.utils.errors import UserError


@torch.no_grad()
def extend_embeddings(
    model: PreTrainedModel,
    old_tokenizer: PreTrainedTokenizerBase,
    tokenizer: PreTrainedTokenizerBase,
) -> list[int]:
    """Start each new token at the mean of its old pieces. Returns the new ids."""
    old, new = old_tokenizer.get_vocab(), tokenizer.get_vocab()
    if moved := [token for token, index in old.items() if new.get(token) != index]:
        raise UserError(
            f"hyperparameters.model.tokenizer: it gives {len(moved):,} of the model's tokens other "
            "ids, so the weights would not fit. Extend its own with `detllm tokenizer merge`."
        )
    added = sorted((index, token) for token, index in new.items() if token not in old)
    if not added:
        return []
    if added[-1][0] >= model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(added[-1][0] + 1, mean_resizing=False)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tables = list(dict.fromkeys([embedding.weight, *head.parameters()]))
    split = old_tokenizer.backend_tokenizer.model.tokenize
    with _whole(tables):
        for index, token in added:
            pieces = [piece.id for piece in split(token)] or [old_tokenizer.eos_token_id]
            for table in tables:
                table[index] = table[pieces].float().mean(0)
    return [index for index, _ in added]


def _whole(tables: list[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
    if not is_deepspeed_zero3_enabled():
        return contextlib.nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(tables, modifier_rank=0)
