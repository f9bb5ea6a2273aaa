"""Trains the embedding and output-layer rows of individual tokens, alongside a LoRA adapter.

We call the input embedding and the output layer (LM head) "tables", as each has one row per token.
LoRA normally leaves both frozen, so the rows of a token that the model has not learned must be
trained separately, through peft's `trainable_token_indices`. This module chooses those rows, and
replaces peft's forward pass for them with one that does not copy the whole table.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled

from determined_llm.models.forwards import replace_forwards
from determined_llm.utils.errors import UserError

_KEY = "hyperparameters.lora.trainable_token_indices"


def table_names(model: PreTrainedModel) -> tuple[str, str | None]:
    """Return the module names `(embedding, output layer)`. A reward model's second is None."""
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names.get(model.get_output_embeddings())


def has_tied_tables(model: PreTrainedModel) -> bool:
    """Say whether the embedding and the output layer of a model with no adapter share a weight."""
    head = model.get_output_embeddings()
    return head is not None and head.weight is model.get_input_embeddings().weight


def choose_rows(
    model: PreTrainedModel, config: Any, new_tokens: list[int], unlearned: list[int]
) -> dict[str, list[int]] | None:
    """Return peft's `trainable_token_indices`: for each table's name, the ids of the rows to train.

    These are the rows that the `LoraConfig` names already, those of `new_tokens`, which the job
    adds to the vocabulary, and those of the `unlearned` tokens, which the model cannot write yet.
    No tokens are added for a table that is a LoRA target or in `modules_to_save`, because all of
    its rows can change already. If that is true of the output layer, `unlearned` is ignored.
    Return None if there are no rows to train.
    """
    rows = _given_rows(model, config.trainable_token_indices)
    embedding, head = table_names(model)
    is_tied = has_tied_tables(model)
    adapted = {name for name in (embedding, head) if name and _is_adapted(name, config)}
    if adapted and is_tied and config.ensure_weight_tying:
        adapted = {embedding, str(head)}
    if is_tied and head and head not in adapted and embedding in rows:
        rows.setdefault(head, set(rows[embedding]))  # As in peft, a tied head trains the same rows.
    tokens = new_tokens if head in adapted else [*new_tokens, *unlearned]
    for name in (embedding, head):
        if name and name not in adapted and tokens:
            rows.setdefault(name, set()).update(tokens)
    if is_tied and embedding in rows and head and _is_saved(head, config):
        raise UserError(
            f"hyperparameters.lora.modules_to_save: `{head}` is tied to `{embedding}`, of which "
            "single rows are trained, and peft cannot do both. Name both layers here."
        )
    if is_tied and head and rows.get(head) == rows.get(embedding):
        rows.pop(head, None)  # peft then shares the embedding's trained rows with the head.
    return {name: sorted(ids) for name, ids in rows.items()} or None


def _given_rows(
    model: PreTrainedModel, given: list[int] | dict[str, list[int]] | None
) -> dict[str, set[int]]:
    """Check the job's own `trainable_token_indices`, and return them by each layer's whole name.

    A plain list names rows of the embedding.
    """
    by_ending = given if isinstance(given, dict) else {table_names(model)[0]: given or []}
    rows: dict[str, set[int]] = {}
    for ending, ids in by_ending.items():
        layers = {name: each for name, each in model.named_modules() if ends_with(name, [ending])}
        kinds = (torch.nn.Embedding, torch.nn.Linear)
        if not layers or not all(isinstance(layer, kinds) for layer in layers.values()):
            raise UserError(f"{_KEY}: `{ending}` is no embedding or output layer. Correct it.")
        if not ids:
            continue
        for name, layer in layers.items():
            size = len(layer.weight)
            if outside := [index for index in ids if not 0 <= index < size]:
                raise UserError(f"{_KEY}: expected ids from 0 to {size - 1}, got {outside[0]}.")
            rows.setdefault(name, set()).update(ids)
    return rows


def ends_with(name: str, endings: Iterable[str]) -> bool:
    """Say whether a module's name has one of the endings, by whole dotted parts, as peft does.

    `mlp.up_proj` ends with `up_proj`, and `mlp.gate_up_proj` does not.
    """
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def _is_saved(name: str, config: Any) -> bool:
    return ends_with(name, config.modules_to_save or ())


def is_target(name: str, config: Any) -> bool:
    """Say whether the module of this name gets LoRA under peft's `LoraConfig`."""
    from peft.tuners.tuners_utils import check_target_module_exists

    by_name = bool(config.target_modules and check_target_module_exists(config, name))
    return by_name or ends_with(f"{name}.weight", config.target_parameters or ())


def _is_adapted(name: str, config: Any) -> bool:
    return is_target(name, config) or _is_saved(name, config)


class TokenRows:
    """The forward pass of a table with trained rows: the frozen table, with those rows replaced.

    peft's own pass copies the whole table each time.

    Args:
        layer: peft's `TrainableTokensLayer`, whose `forward` this replaces.
    """

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        (self._adapter,) = layer.token_indices
        self.tokens: list[int] = layer.token_indices[self._adapter]
        self._indices: dict[torch.device, tuple[torch.Tensor, torch.Tensor]] = {}

    @property
    def table(self) -> Any:
        """The base model's frozen embedding or output layer."""
        return self._layer.base_layer

    @property
    def values(self) -> torch.Tensor:
        """The trained rows, of shape `(len(self.tokens), hidden)`."""
        return self._layer.trainable_tokens_delta[self._adapter]

    def ids(self, device: torch.device) -> torch.Tensor:
        """Return the token ids of the trained rows as a tensor, in the order of `values`."""
        return self._indices_on(device)[0]

    def _indices_on(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the trained tokens' ids, and a lookup from a token id to its row in `values`.

        The lookup holds -1 for a frozen token. Its last entry stands for all higher ids.
        """
        if device not in self._indices:
            with torch.inference_mode(False):  # Training also uses these cached tensors.
                ids = torch.tensor(self.tokens)
                row_of_token = torch.full((max(self.tokens) + 2,), -1)
                row_of_token[ids] = torch.arange(len(ids))
                self._indices[device] = ids.to(device), row_of_token.to(device)
        return self._indices[device]

    def __call__(self, given: torch.Tensor) -> torch.Tensor:
        """Run the table on `given`, with the trained rows in place of the frozen ones.

        An embedding maps token ids `(...)` to `(..., hidden)`. An output layer maps hidden states
        `(..., hidden)` to logits `(..., vocabulary)`.
        """
        # This skips the table's hooks, since an output layer runs once for each chunk of tokens.
        frozen = self.table.forward(given)
        if self._layer.disable_adapters or self._layer.merged:
            return frozen
        ids, row_of_token = self._indices_on(given.device)
        if isinstance(self.table, torch.nn.Linear):
            bias = None if self.table.bias is None else self.table.bias[ids].to(given.dtype)
            logits = F.linear(given, self.values.to(given.dtype), bias)
            return frozen.index_copy(-1, ids, logits.to(frozen.dtype))
        rows = row_of_token[given.clamp(max=len(row_of_token) - 1)]
        trained = F.embedding(rows.clamp(min=0), self.values).to(frozen.dtype)
        scale = torch.as_tensor(getattr(self.table, "embed_scale", 1.0))  # As in Gemma.
        return torch.where(rows[..., None] >= 0, trained * scale.to(frozen.dtype), frozen)


def install_rows(adapted: torch.nn.Module) -> None:
    """Replace peft's forward pass by `TokenRows` in each layer that has trained rows."""
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    for layer in adapted.modules():
        if isinstance(layer, TrainableTokensLayer) and all(layer.token_indices.values()):
            replace_forwards({layer: TokenRows(layer)})


def rows_of(layer: torch.nn.Module | None) -> TokenRows | None:
    """Return a table's `TokenRows`, or None if it has no trained rows or LoRA also wraps it."""
    forward = getattr(getattr(layer, "token_adapter", None), "forward", None)
    return forward if isinstance(forward, TokenRows) else None


def gather_rows_with_tables(model: torch.nn.Module) -> None:
    """Under ZeRO-3, have the trained rows gathered whenever their table runs. Otherwise do nothing.

    ZeRO-3 gathers a parameter when the module that owns it is called. The module that owns the
    trained rows is never called, so they are registered as external parameters of the table.
    """
    layers = [layer for layer in model.modules() if rows_of(layer)]
    if layers and is_deepspeed_zero3_enabled():
        import deepspeed

        for layer in layers:
            for weight in layer.parameters():
                deepspeed.zero.register_external_parameter(layer, weight)
