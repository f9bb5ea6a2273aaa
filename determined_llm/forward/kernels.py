"""Installs optimized layers after testing them, and provides tiled MLPs and fp8.

An optimization such as `tiled_feed_forwards` returns `Forwards`, a dict from modules to
replacements for their `forward`. `install_if_proved` installs such replacements only after a
"proof", which is a numerical comparison with the unchanged model. That check makes them safe to use
by default.

`flat` is a `FlatForward`, which runs `flat.model` on a batch of examples that are concatenated into
one sequence without padding.
"""

import functools
import inspect
from collections.abc import Callable

import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from determined_llm.forward import heads, probe
from determined_llm.forward.flat import FlatForward
from determined_llm.forward.flat_proof import probe_examples
from determined_llm.models.forwards import Forwards, replace_forwards
from determined_llm.models.loading import causal_lm_of
from determined_llm.models.multimodal import modules_in_towers
from determined_llm.utils.errors import UserError

_FP8_MULTIPLE = 16
# The total, 53, is unlikely to equal one of a model's dimensions. If it did, `torch.compile` would
# assume that the two sizes are always equal.
_PROOF_LENGTHS = (7, 29, 17)
_FEED_FORWARD_NAMES = ("mlp", "feed_forward", "shared_mlp", "block_sparse_moe", "ffn")


def install_if_proved(flat: FlatForward, forwards: Forwards, with_gradients: bool) -> str | None:
    """Install `forwards` in `flat.model` if they change its results only by rounding error.

    Return None if they were installed, and otherwise the reason. All ranks must call it.

    If `with_gradients` is true, the check compares the gradient at the input embeddings, which
    depends on every block. Otherwise it compares logits. Pass False for sharded weights, which do
    not allow a backward pass outside a training step.
    """
    causal_lm = causal_lm_of(flat.model)
    examples = probe_examples(causal_lm, _PROOF_LENGTHS)
    is_reward_model = causal_lm.get_output_embeddings() is None

    def logits() -> torch.Tensor:
        values, _ = flat(examples, heads.all_logits)
        return values

    def gradient_at_embeddings() -> torch.Tensor:
        embedded = []

        def keep(_: object, __: object, output: torch.Tensor) -> None:
            embedded.append(output.requires_grad_())

        with torch.enable_grad(), causal_lm.get_input_embeddings().register_forward_hook(keep):
            loss, _ = flat(examples, _sum_of_scores if is_reward_model else heads.cross_entropy)
            (gradient,) = torch.autograd.grad(loss, embedded[0])
        by_token = gradient[0]
        # Drop the zero gradients of each example's last token, which predicts nothing.
        return by_token[by_token.any(1)]

    def prove() -> None:
        run = gradient_at_embeddings if with_gradients else logits
        check = probe.expecting(causal_lm, run)
        with probe.trying_forwards(forwards):
            ours = run()
        check(ours)

    reason = probe.failure_reason(flat.model, prove, together=True)
    if not reason:
        replace_forwards(forwards)
    return reason


def _sum_of_scores(layer: heads.OutputLayer, hidden: torch.Tensor, _: object) -> torch.Tensor:
    return layer.logits(hidden).sum()


def blocks_of(model: PreTrainedModel) -> list[torch.nn.Module]:
    """Return the model's decoder blocks, which are its transformer layers."""
    modules = causal_lm_of(model).get_decoder().modules()
    return [module for module in modules if isinstance(module, GradientCheckpointingLayer)]


def tiled_feed_forwards(model: PreTrainedModel, tokens: int) -> Forwards:
    """Return a `forward` for each feed-forward layer that runs it on `tokens` tokens at a time.

    This saves memory, since the activations of each tile (slice of tokens) are recomputed in the
    backward pass. It raises `UserError` if the model has no feed-forward layer that takes only the
    hidden states.
    """
    forwards = {}
    for block in blocks_of(model):
        for name, layer in block.named_children():
            if name not in _FEED_FORWARD_NAMES:
                continue
            if len(inspect.signature(layer.forward).parameters) <= 1:  # Only the hidden states.
                tiled = functools.partial(_run_in_tiles, layer.forward, tokens)
                # Disable compilation, which would unroll the loop again for each number of tiles.
                forwards[layer] = torch.compiler.disable(tiled)
    if not forwards:
        raise UserError(
            "hyperparameters.mlp_tile_tokens: this model's feed-forward layers cannot be "
            "tiled. Remove it."
        )
    return forwards


def _run_in_tiles(original: Callable, tokens: int, hidden: torch.Tensor) -> object:
    run = original
    if hidden.shape[-2] > tokens and torch.is_grad_enabled():
        run = functools.partial(checkpoint, original, use_reentrant=False)
    tiles = [run(tile.contiguous()) for tile in hidden.split(tokens, dim=-2)]
    if isinstance(tiles[0], tuple):  # The layer also returns a router's scores.
        return tuple(torch.cat(parts, dim=-2) for parts in zip(*tiles, strict=True))
    return torch.cat(tiles, dim=-2)


def multiply_in_fp8(model: PreTrainedModel, emulate: bool = False) -> int:
    """Swap the model's linear layers for torchao's that multiply in fp8, and return their number.

    The output layer and any towers are skipped, and so is any layer whose sizes are not multiples
    of 16. If no layer is converted, it raises `UserError`. `emulate` emulates fp8 on a device that
    lacks it.
    """
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    skipped = {model.get_output_embeddings(), *modules_in_towers(causal_lm_of(model))}
    converted = []

    def suits(layer: torch.nn.Linear, name: str) -> bool:
        is_uneven = layer.in_features % _FP8_MULTIPLE or layer.out_features % _FP8_MULTIPLE
        if layer in skipped or is_uneven:
            return False
        converted.append(name)
        return True

    # Let the kernel pad, because a padding-free batch may have any number of tokens.
    config = Float8LinearConfig(pad_inner_dim=True, emulate=emulate)
    convert_to_float8_training(model, module_filter_fn=suits, config=config)
    if not converted:
        raise UserError(
            f"hyperparameters.fp8: no layer's sizes are multiples of {_FP8_MULTIPLE}. Remove it."
        )
    return len(converted)
