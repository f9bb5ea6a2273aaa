"""Every private name of a model's or torch's that we use. A test watches them."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel


def attention_name(model: PreTrainedModel) -> str:
    return str(model.config.get_text_config()._attn_implementation)


def name_attention(model: PreTrainedModel, name: str) -> None:
    """For the text layers. The public setter inspects every module's source each time."""
    model.config.get_text_config()._attn_implementation = name


def can_replace_attention(model: PreTrainedModel) -> bool:
    return bool(model._can_set_attn_implementation())


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def from_config(
    kind: type[PreTrainedModel], config: PreTrainedConfig, options: dict[str, object]
) -> PreTrainedModel:
    return kind._from_config(config, **options)


@contextlib.contextmanager
def attention_named(model: PreTrainedModel, name: str) -> Iterator[None]:
    own = attention_name(model)
    name_attention(model, name)
    try:
        yield
    finally:
        name_attention(model, own)


def gate(experts: torch.nn.Module, gate_and_up: Tensor) -> Tensor:
    return experts._apply_gate(gate_and_up)  # type: ignore[operator]


def prepare_compiler() -> None:
    config = torch._dynamo.config
    # Kinds of layer, with and without gradients, share one function. Past 8 it would run plain.
    config.recompile_limit = max(config.recompile_limit, 64)
    config.optimize_ddp = False  # A block is smaller than a bucket, and needs no cutting.


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def onednn_packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, 64)  # The usual number of rows.
