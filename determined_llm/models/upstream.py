"""Wraps the private APIs of transformers models and torch that we use. A test checks them."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel


def attention_name(model: PreTrainedModel) -> str:
    """Return the registered name of the text layers' attention function, such as `sdpa`."""
    return str(model.config.get_text_config()._attn_implementation)


def name_attention(model: PreTrainedModel, name: str) -> None:
    """Make the text layers use the attention function that is registered under `name`.

    The public setter is too slow to call for each pass, since it inspects every module's source.
    """
    model.config.get_text_config()._attn_implementation = name


@contextlib.contextmanager
def attention_named(model: PreTrainedModel, name: str) -> Iterator[None]:
    """Make the text layers use the attention function `name` within this block only."""
    previous = attention_name(model)
    name_attention(model, name)
    try:
        yield
    finally:
        name_attention(model, previous)


def can_replace_attention(model: PreTrainedModel) -> bool:
    """Say whether the model's layers look their attention function up by its registered name."""
    return bool(model._can_set_attn_implementation())


def is_in_backward() -> bool:
    """Say whether this thread is in a backward pass, as when a checkpointed block runs again."""
    return bool(torch._C._current_graph_task_id() != -1)


def from_config(
    kind: type[PreTrainedModel], config: PreTrainedConfig, options: dict[str, object]
) -> PreTrainedModel:
    """Build a randomly initialized `kind` model, with keyword `options` such as `dtype`."""
    return kind._from_config(config, **options)


def gate(experts: torch.nn.Module, gate_and_up: Tensor) -> Tensor:
    """Apply the experts' gated activation to the result of their `gate_up_proj`."""
    return experts._apply_gate(gate_and_up)  # type: ignore[operator]


def prepare_compiler() -> None:
    """Set torch's compiler up to compile a model block by block.

    Each thread has its own settings, and a GPU's backward pass has its own thread. So call this
    before each call of a compiled function. It returns at once if the thread is set up already.
    """
    config = torch._dynamo.config
    if config.specialize_float:
        return
    # Treat floats as constants. Otherwise LoRA's scale would become a tensor on the CPU, whose
    # kernels need a C++ compiler, which PyTorch's runtime image lacks.
    config.specialize_float = True
    # Raise the recompile limit. All layer types, with and without gradients, share one compiled
    # function, which would fall back to eager mode after the default of 8 variants.
    config.recompile_limit = max(config.recompile_limit, 64)
    config.optimize_ddp = False  # A block is smaller than a DDP bucket, so do not split its graph.
    # Compile a backward graph together with its forward graph, so that a failure shows at start-up.
    torch._functorch.config.force_non_lazy_backward_lowering = True


def compiler_backend(backend: str | Callable, mode: str | None) -> Callable:
    """Return the function with which `torch.compile` would compile each graph for these options.

    An unknown `backend` or `mode` raises `RuntimeError`.
    """
    if backend != "inductor":
        return torch._TorchCompileWrapper(backend, mode, None, True)
    from torch._inductor import config

    # Fuse a norm's two backward reductions for any number of tokens. Otherwise a small micro-batch
    # would be compiled anew, into kernels that depend on its size.
    options = {}
    if hasattr(config.triton, "mix_order_reduction_non_strict_mode"):
        options["triton.mix_order_reduction_non_strict_mode"] = True
    return torch._TorchCompileInductorWrapper(mode, options, True)


def expect_rows(tensor: Tensor, rows: int) -> None:
    """Make the compiler accept any number of rows in `tensor`, and tune its kernels for `rows`."""
    torch._dynamo.mark_dynamic(tensor, 0, hint_override=rows)


def checkpoint_function(block: torch.nn.Module) -> Callable:
    """Return the `torch.utils.checkpoint` function, with its options, that a block was given."""
    return block._gradient_checkpointing_func  # type: ignore[return-value]


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `rows @ weight.T + bias` by oneDNN, without a gradient. The weight may be packed."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def onednn_packed(weight: Tensor) -> Tensor:
    """Return a copy of a linear layer's weight in the layout that `onednn_linear` reads fastest."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, 64)  # 64 is the expected batch size.
