"""Every private name of a model's or torch's that we use. A test watches them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def attention_name(model: Any) -> str:
    return str(model.config._attn_implementation)


def can_swap_sdpa_in(model: Any) -> bool:
    return bool(model._supports_sdpa and model._can_set_attn_implementation())


def from_config(kind: Any, config: Any, options: dict[str, Any]) -> Any:
    return kind._from_config(config, **options)


@contextlib.contextmanager
def attention_named(model: Any, name: str) -> Iterator[None]:
    """For one pass. The public setter inspects every module's source each time."""
    own = model.config._attn_implementation
    model.config._attn_implementation = name
    try:
        yield
    finally:
        model.config._attn_implementation = own


def onednn_linear(rows: Any, weight: Any, bias: Any) -> Any:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def onednn_packed(weight: Any) -> Any:
    return torch.ops.mkldnn._reorder_linear_weight(weight, 64)  # The usual number of rows.
