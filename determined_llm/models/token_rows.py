"""Single rows of the embedding and the output layer, which an adapter trains beside LoRA."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled

from determined_llm.utils.errors import UserError

_KEY = "hyperparameters.lora.trainable_token_indices"


def table_names(model: PreTrainedModel) -> tuple[str, str | None]:
    """Return the names of the embedding and of the output layer, which a reward model lacks."""
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names.get(model.get_output_embeddings())


def has_tied_tables(model: PreTrainedModel) -> bool:
    """Say whether the embedding and the output layer of a model with no adapter share a weight."""
    head = model.get_output_embeddings()
    return head is not None and head.weight is model.get_input_embeddings().weight


def choose_rows(
    model: PreTrainedModel, config: Any, new_tokens: list[int], unlearned: list[int]
) -> dict[str, list[int]] | None:
    """Return the rows to train in each layer: those that `config` names, and these tokens'.

    A table that the adapter changes as a whole needs no rows of its own.
    """
    rows = _given_rows(model, config.trainable_token_indices)
    embedding, head = table_names(model)
    is_tied = has_tied_tables(model)
    adapted = {name for name in (embedding, head) if name and _is_adapted(name, config)}
    if adapted and is_tied and config.ensure_weight_tying:
        adapted = {embedding, str(head)}
    if is_tied and head and head not in adapted and embedding in rows:
        rows.setdefault(head, set(rows[embedding]))  # As in peft.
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
        rows.pop(head, None)  # peft then gives it the embedding's own.
    return {name: sorted(ids) for name, ids in rows.items()} or None


def _given_rows(
    model: PreTrainedModel, given: list[int] | dict[str, list[int]] | None
) -> dict[str, set[int]]:
    """Return them by each layer's whole name. A list stands for the embedding's."""
    by_ending = given if isinstance(given, dict) else {table_names(model)[0]: given or []}
    rows: dict[str, set[int]] = {}
    for ending, ids in by_ending.items():
        layers = {name: each for name, each in model.named_modules() if ends_with(name, [ending])}
        kinds = (torch.nn.Embedding, torch.nn.Linear)
        if not layers or not all(isinstance(layer, kinds) for layer in layers.values()):
            raise UserError(f"{_KEY}: `{ending}` is no embedding or output layer. Correct it.")
        for name, layer in layers.items() if ids else ():
            size = len(layer.weight)
            if outside := [index for index in ids if not 0 <= index < size]:
                raise UserError(f"{_KEY}: expected ids from 0 to {size - 1}, got {outside[0]}.")
            rows.setdefault(name, set()).update(ids)
    return rows


def ends_with(name: str, endings: Iterable[str]) -> bool:
    """Match a module's name as peft does, by whole parts."""
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def _is_saved(name: str, config: Any) -> bool:
    return ends_with(name, config.modules_to_save or ())


def is_target(name: str, config: Any) -> bool:
    """Say whether this module gets LoRA."""
    from peft.tuners.tuners_utils import check_target_module_exists

    by_name = bool(config.target_modules and check_target_module_exists(config, name))
    return by_name or ends_with(f"{name}.weight", config.target_parameters or ())


def _is_adapted(name: str, config: Any) -> bool:
    return is_target(name, config) or _is_saved(name, config)


class TokenRows:
    """Runs a layer whose rows peft trains. peft's own pass copies the whole table each time.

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
        """The frozen layer."""
        return self._layer.base_layer

    @property
    def values(self) -> torch.Tensor:
        """The trained rows, `(tokens, width)`."""
        return self._layer.trainable_tokens_delta[self._adapter]

    def ids(self, device: torch.device) -> torch.Tensor:
        return self._indices_on(device)[0]

    def _indices_on(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the tokens, and for each token up to one past the last its row, or -1."""
        if device not in self._indices:
            with torch.inference_mode(False):  # Training uses them too.
                ids = torch.tensor(self.tokens)
                places = torch.full((max(self.tokens) + 2,), -1)
                places[ids] = torch.arange(len(ids))
                self._indices[device] = ids.to(device), places.to(device)
        return self._indices[device]

    def __call__(self, given: torch.Tensor) -> torch.Tensor:
        frozen = self.table.forward(given)  # Past its hooks, since a head runs once a chunk.
        if self._layer.disable_adapters or self._layer.merged:
            return frozen
        ids, places = self._indices_on(given.device)
        if isinstance(self.table, torch.nn.Linear):
            bias = None if self.table.bias is None else self.table.bias[ids].to(given.dtype)
            logits = F.linear(given, self.values.to(given.dtype), bias)
            return frozen.index_copy(-1, ids, logits.to(frozen.dtype))
        rows = places[given.clamp(max=len(places) - 1)]
        trained = F.embedding(rows.clamp(min=0), self.values).to(frozen.dtype)
        scale = torch.as_tensor(getattr(self.table, "embed_scale", 1.0))  # As in Gemma.
        return torch.where(rows[..., None] >= 0, trained * scale.to(frozen.dtype), frozen)


def install_rows(adapted: torch.nn.Module) -> None:
    """Give `TokenRows` to each of an adapter's layers that has trained rows."""
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    for layer in adapted.modules():
        if isinstance(layer, TrainableTokensLayer) and all(layer.token_indices.values()):
            layer.forward = TokenRows(layer)


def rows_of(layer: torch.nn.Module | None) -> TokenRows | None:
    """Return a table's trained rows, if those are all that an adapter changes in it."""
    forward = getattr(getattr(layer, "token_adapter", None), "forward", None)
    return forward if isinstance(forward, TokenRows) else None


def gather_rows_with_tables(model: torch.nn.Module) -> None:
    """ZeRO-3 gathers a weight when its own module is called, and that of the rows never is."""
    layers = [layer for layer in model.modules() if rows_of(layer)]
    if layers and is_deepspeed_zero3_enabled():
        import deepspeed

        for layer in layers:
            for weight in layer.parameters():
                deepspeed.zero.register_external_parameter(layer, weight)
