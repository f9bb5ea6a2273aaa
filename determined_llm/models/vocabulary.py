"""Initializes embeddings for new tokens, and detects tokens that a model was never trained on.

A token's "rows" are its vectors in the input embedding and in the output layer (LM head).
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.integrations import is_deepspeed_zero3_enabled

from determined_llm.models.merging import innermost
from determined_llm.models.token_rows import rows_of
from determined_llm.utils.errors import UserError

# A token counts as untrained if its row is closer than this to another row or to zero, measured as
# a fraction of the median norm of the centered rows. On SmolLM2-135M, its instruct version,
# distilgpt2 and pythia-70m, unused tokens are within 0.07, and trained end tokens at 0.2 or more.
_UNTRAINED_DISTANCE = 0.1
_ROWS_AT_ONCE = 4096


class TaughtTokens(NamedTuple):
    """The special tokens that a job teaches the model to write."""

    special: Sequence[int] = ()
    """The ids of all these tokens."""
    new_ends: Sequence[int] = ()
    """The ids, among `special`, that end a reply in a chat template that the job brings."""


@torch.no_grad()
def extend_embeddings(
    model: PreTrainedModel,
    old_tokenizer: PreTrainedTokenizerBase,
    tokenizer: PreTrainedTokenizerBase,
) -> list[int]:
    """Give the model rows for the tokens that `tokenizer` adds, and return those tokens' ids.

    A new token's rows start as the mean of the rows of the pieces into which `old_tokenizer`,
    the model's own, splits it. A tokenizer that gives an old token another id is refused.
    """
    old = old_tokenizer.get_vocab()
    new = tokenizer.get_vocab()
    if moved := [token for token, index in old.items() if new.get(token) != index]:
        raise UserError(
            f"hyperparameters.model.tokenizer: it gives {len(moved):,} of the model's tokens other "
            "ids, so the weights would not fit. Extend its own with `detllm tokenizer merge`."
        )
    added = sorted((index, token) for token, index in new.items() if token not in old)
    if not added:
        return []
    highest_id, _ = added[-1]
    if highest_id >= model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(highest_id + 1, mean_resizing=False)
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    of_head = () if head is None else head.parameters()  # A reward model has none.
    tables = list(dict.fromkeys([embedding.weight, *of_head]))  # A tied weight counts once.
    split = old_tokenizer.backend_tokenizer.model.tokenize
    with _gathered(tables):
        for index, token in added:
            pieces = [piece.id for piece in split(token)] or [old_tokenizer.eos_token_id]
            for table in tables:
                table[index] = table[pieces].float().mean(0)
    return [index for index, _ in added]


def refuse_missing_embeddings(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, taught: Sequence[int] = ()
) -> None:
    """Refuse a tokenizer that can give a token for which the model has no embedding.

    Some models have a spare special token without an embedding. It is let through unless it
    begins or ends a text, occurs in the chat template, or is among the `taught` ids.
    """
    size = model.get_input_embeddings().num_embeddings
    if len(tokenizer) <= size:
        return
    special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    spare = special - {tokenizer.bos_token_id, tokenizer.eos_token_id, *taught}
    for token, index in sorted(tokenizer.get_vocab().items(), key=lambda item: item[1]):
        if index >= size and (index not in spare or token in str(tokenizer.chat_template)):
            raise UserError(
                f"{model.name_or_path} has {size:,} embeddings, and none for its tokenizer's "
                f"{token!r}. Give it back the tokenizer that it was made with, and name the larger "
                "one in `model.tokenizer` to train the new tokens."
            )


def tokens_to_learn(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, taught: TaughtTokens
) -> list[int]:
    """Return the ids of the taught tokens whose rows a new adapter must train.

    These are the tokens that look untrained, and the `new_ends` that are not already EOS tokens of
    the model. With a frozen output layer, the model could not learn to generate them.
    """
    if not taught.special:
        return []
    own_ends = {tokenizer.eos_token_id, *np.ravel(model.generation_config.eos_token_id)}
    new_ends = set(taught.new_ends) - own_ends  # The base was not tuned to stop at them.
    return sorted(new_ends.union(untrained_tokens(model, list(taught.special))))


def tokens_out_of_reach(adapted: PreTrainedModel, taught: TaughtTokens) -> list[int]:
    """Return the taught tokens that the base never learned, and this adapter leaves frozen."""
    head = adapted.get_output_embeddings()
    rows = rows_of(head)
    if head is not innermost(head) and not rows:  # The adapter changes every row.
        return []
    frozen = [token for token in taught.special if not rows or token not in rows.tokens]
    return untrained_tokens(adapted, frozen) if frozen else []


@torch.no_grad()
def untrained_tokens(model: PreTrainedModel, tokens: list[int]) -> list[int]:
    """Return the `tokens` whose row of the output layer is nearly zero, or nearly another row.

    Tokens that never occur all get the same gradient, so their rows end up alike.
    """
    from peft.utils.integrations import dequantize_module_weight

    weight = dequantize_module_weight(innermost(model.get_output_embeddings()))
    rows = weight[tokens].float()
    sample = weight[:: max(1, len(weight) // _ROWS_AT_ONCE)].float()
    usual_length = (sample - sample.mean(0)).norm(dim=1).median()
    distances = [torch.cdist(rows, part.float()) for part in weight.split(_ROWS_AT_ONCE)]
    # Take the second smallest distance, because the smallest is from the row to itself.
    nearest = torch.cat(distances, 1).topk(2, largest=False).values[:, 1]
    nearest = nearest.minimum(rows.norm(dim=1))
    is_untrained = nearest < _UNTRAINED_DISTANCE * usual_length
    return list(itertools.compress(tokens, is_untrained.tolist()))


def _gathered(tables: list[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
    """Return a context in which ZeRO-3's sharded weights are gathered, and can be modified."""
    if not is_deepspeed_zero3_enabled():
        return contextlib.nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(tables, modifier_rank=0)
