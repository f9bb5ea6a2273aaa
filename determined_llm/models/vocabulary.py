"""Embeddings of tokens that a model has not learned: new ones, and ones that it never met."""

import contextlib
import itertools

import torch
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.integrations import is_deepspeed_zero3_enabled

from determined_llm.utils.errors import UserError

# As a share of a usual row's length. Measured on SmolLM2-135M, its instruct version, distilgpt2 and
# pythia-70m, unused tokens lie within 0.07 of another row, and trained end tokens at 0.2 or more.
_LIKE_ANOTHER_ROW = 0.1
_ROWS_AT_ONCE = 4096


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
    of_head = () if head is None else head.parameters()  # A reward model has none.
    tables = list(dict.fromkeys([embedding.weight, *of_head]))
    split = old_tokenizer.backend_tokenizer.model.tokenize
    with _whole(tables):
        for index, token in added:
            pieces = [piece.id for piece in split(token)] or [old_tokenizer.eos_token_id]
            for table in tables:
                table[index] = table[pieces].float().mean(0)
    return [index for index, _ in added]


@torch.no_grad()
def untrained_tokens(model: PreTrainedModel, tokens: list[int]) -> list[int]:
    """Those whose row of the output layer is empty or nearly another's. Collective.

    Tokens that never occur all get the same gradient, so their rows end up alike.
    """
    weight = model.get_output_embeddings().weight
    weight = weight.full_tensor() if isinstance(weight, DTensor) else weight
    with _whole([weight]):
        rows = weight[tokens].float()
        sample = weight[:: max(1, len(weight) // _ROWS_AT_ONCE)].float()
        usual = (sample - sample.mean(0)).norm(dim=1).median()
        distances = [torch.cdist(rows, part.float()) for part in weight.split(_ROWS_AT_ONCE)]
    nearest = torch.cat(distances, 1).topk(2, largest=False).values[:, 1]  # After the row itself.
    nearest = nearest.minimum(rows.norm(dim=1))
    return list(itertools.compress(tokens, (nearest < _LIKE_ANOTHER_ROW * usual).tolist()))


def _whole(tables: list[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
    if not is_deepspeed_zero3_enabled():
        return contextlib.nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(tables, modifier_rank=0)
