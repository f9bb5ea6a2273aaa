"""Faster or leaner ways to run a model's blocks, and the proof that lets them be the default."""

import functools
import inspect
from collections.abc import Callable, Mapping

import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from determined_llm.forward import heads, probe
from determined_llm.forward.flat import FlatForward
from determined_llm.forward.flat_proof import probe_examples
from determined_llm.models import upstream
from determined_llm.models.forwards import Forwards, replace_forwards, replacing_forwards
from determined_llm.models.loading import causal_lm_of
from determined_llm.models.traits import experts_of
from determined_llm.utils.errors import UserError

_PATH = "hyperparameters.training.torch_compile"
_FP8_MULTIPLE = 16
_PROOF_LENGTHS = (7, 29, 17)  # A sum that is no size of a model's, or a compiler would tie the two.
_FEED_FORWARD = ("mlp", "feed_forward", "shared_mlp", "block_sparse_moe", "ffn")

install = replace_forwards  # MOVED
using = replacing_forwards  # MOVED


def install_if_proved(flat: FlatForward, forwards: Forwards, with_gradients: bool) -> str | None:
    """Or say why not. Collective. Sharded weights allow no backward pass outside a step."""
    causal_lm = causal_lm_of(flat.model)
    examples = probe_examples(causal_lm, _PROOF_LENGTHS)

    def run() -> torch.Tensor:
        """The logits, or their gradient at the embeddings, which depends on every block."""
        if not with_gradients:
            return flat(examples, lambda layer, hidden, _: layer.logits(hidden))[0]
        embedded: list[torch.Tensor] = []

        def keep(_: object, __: object, output: torch.Tensor) -> None:
            embedded.append(output.requires_grad_())

        with torch.enable_grad(), causal_lm.get_input_embeddings().register_forward_hook(keep):
            loss, _ = flat(examples, heads.cross_entropy if has_logits else _sum_of_scores)
            (gradient,) = torch.autograd.grad(loss, embedded[0])
        return gradient[0][gradient[0].any(1)]  # An example's last token predicts nothing.

    def prove() -> None:
        with using(forwards):
            ours = run()
        probe.check_against(causal_lm, ours, run)

    has_logits = causal_lm.get_output_embeddings() is not None
    if not (reason := probe.why_not(flat.model, prove, together=True)):
        install(forwards)
    return reason


def _sum_of_scores(layer: heads.OutputLayer, hidden: torch.Tensor, _: object) -> torch.Tensor:
    return layer.logits(hidden).sum()


def _blocks(model: PreTrainedModel) -> list[torch.nn.Module]:
    modules = causal_lm_of(model).get_decoder().modules()
    return [module for module in modules if isinstance(module, GradientCheckpointingLayer)]


def compile_function(function: Callable, options: Mapping[str, str]) -> Callable:
    upstream.prepare_compiler()
    try:
        # Dynamic from the start, so that a resume runs the same kernels as an unbroken run.
        return torch.compile(function, dynamic=True, **options)  # type: ignore[call-overload]
    except RuntimeError as error:
        raise UserError(f"{_PATH}_mode: {error}") from None


def compiled_blocks(model: PreTrainedModel, options: Mapping[str, str]) -> Forwards:
    """Block by block: they share one compilation, and weights keep their names.

    That fuses their norms, activations, rotary embeddings and LoRA's sums.
    """
    for experts in experts_of(model).values():  # peft rebuilds these for each pass.
        experts.forward = torch.compiler.disable(experts.forward)
    return {block: compile_function(block.forward, options) for block in _blocks(model)}


def fuse_loss(flat: FlatForward, dtype: torch.dtype, options: Mapping[str, str]) -> str | None:
    """Compile the softmax with its loss and gradient, or say why not. Collective."""
    fused = compile_function(heads.softmax_loss, options)

    def prove() -> None:
        generator = torch.Generator().manual_seed(0)
        logits = (4 * torch.randn(53, 1024, generator=generator)).to(flat.device, dtype)
        wanted, change = torch.arange(53, device=flat.device)[:, None], heads.LogitChange(0.5, 3.0)
        plain = heads.softmax_loss_in_place(logits.clone(), wanted, change)
        gaps = map(probe.gap, fused(logits, wanted, change), plain)
        if not all(gap <= max(torch.finfo(dtype).eps, 1e-5) for gap in gaps):
            raise probe.Unsuitable("its results differ from the plain loss")

    if not (reason := probe.why_not(flat.model, prove, together=True)):
        flat.fused_loss = fused
    return reason


def tiled_feed_forwards(model: PreTrainedModel, tokens: int) -> Forwards:
    """Each runs on so many tokens at a time, and again in the backward pass."""

    def forward(own: Callable, hidden: torch.Tensor) -> object:
        if hidden.shape[-2] <= tokens or not torch.is_grad_enabled():
            own_tile = own
        else:
            own_tile = functools.partial(checkpoint, own, use_reentrant=False)
        tiles = [own_tile(tile.contiguous()) for tile in hidden.split(tokens, dim=-2)]
        if isinstance(tiles[0], tuple):  # With a router's scores.
            return tuple(torch.cat(parts, dim=-2) for parts in zip(*tiles, strict=True))
        return torch.cat(tiles, dim=-2)

    layers = [
        layer
        for block in _blocks(model)
        for name, layer in block.named_children()
        if name in _FEED_FORWARD and list(inspect.signature(layer.forward).parameters)[1:] == []
    ]
    if not layers:
        raise UserError(
            "hyperparameters.mlp_tile_tokens: this model's feed-forward layers cannot be run "
            "apart. Remove it."
        )
    # Not compiled as a loop, which would be unrolled anew for each count of tiles.
    return {
        each: torch.compiler.disable(functools.partial(forward, each.forward)) for each in layers
    }


def multiply_in_fp8(model: PreTrainedModel, emulate: bool = False) -> int:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    head, converted = model.get_output_embeddings(), []

    def suits(layer: torch.nn.Linear, name: str) -> bool:
        if layer is head or layer.in_features % _FP8_MULTIPLE or layer.out_features % _FP8_MULTIPLE:
            return False
        converted.append(name)
        return True

    # Padded, because an unpadded batch has any number of tokens.
    config = Float8LinearConfig(pad_inner_dim=True, emulate=emulate)
    convert_to_float8_training(model, module_filter_fn=suits, config=config)
    if not converted:
        raise UserError(
            f"hyperparameters.fp8: no layer's sizes are multiples of {_FP8_MULTIPLE}. Remove it."
        )
    return len(converted)
