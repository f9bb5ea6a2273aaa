"""Every private name of a model's or torch's that we use. A test watches them."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel


def attention_name(model: PreTrainedModel) -> str:
    return str(model.config._attn_implementation)


def can_swap_sdpa_in(model: PreTrainedModel) -> bool:
    return bool(model._supports_sdpa and model._can_set_attn_implementation())


def from_config(
    kind: type[PreTrainedModel], config: PreTrainedConfig, options: dict[str, object]
) -> PreTrainedModel:
    return kind._from_config(config, **options)


@contextlib.contextmanager
def attention_named(model: PreTrainedModel, name: str) -> Iterator[None]:
    """For one pass. The public setter inspects every module's source each time."""
    own = model.config._attn_implementation
    model.config._attn_implementation = name
    try:
        yield
    finally:
        model.config._attn_implementation = own


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def onednn_packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, 64)  # The usual number of rows.
