"""Compiles a model's blocks and its loss with `torch.compile`, and counts what really runs.

Compiling fuses a block's norms, activations, rotary embeddings and LoRA additions. Blocks are
compiled instead of the whole model, because they share one compilation and the weights keep their
names. Attention is not compiled, so each block becomes several graphs.

The compiler accepts any number of tokens, but it tunes the kernels, and so the order of their sums,
for the first number that it sees. That number must be typical, for speed. It must also not depend
on the data, so that a resumed run rounds as an uninterrupted one does. `warm_up` and
`Compiler.compile_for_rows` see to both.
"""

import copy
import functools
from collections.abc import Callable, Mapping, MutableMapping

import torch
from transformers import PreTrainedModel

from determined_llm.forward import heads, probe
from determined_llm.forward.flat import FlatForward
from determined_llm.forward.flat_proof import probe_examples
from determined_llm.forward.kernels import blocks_of
from determined_llm.models import upstream
from determined_llm.models.forwards import Forwards, replace_forwards
from determined_llm.models.loading import causal_lm_of
from determined_llm.models.traits import experts_of
from determined_llm.utils.errors import UserError

_TYPICAL_ROWS = 2048  # The tokens in a GPU's chunk of logits, for a vocabulary of 128,000.
_FEWEST_WARM_UP_TOKENS = 53
_MOST_WARM_UP_TOKENS = 16384  # More would not change the kernels.
_LONGEST_WARM_UP_EXAMPLE = 509


class Compiler:
    """Compiles functions, and counts the calls of the graphs that come of them.

    `torch.compile` silently runs eagerly what it cannot trace, so only that count shows whether
    compiled code runs. `options` may name its `backend` and `mode`.
    """

    def __init__(self, options: Mapping[str, str]) -> None:
        self.calls = 0
        """How often any of the forward graphs has run."""
        try:
            backend = options.get("backend", "inductor")
            self._backend = upstream.compiler_backend(backend, options.get("mode"))
        except RuntimeError as error:
            raise UserError(f"hyperparameters.training.torch_compile_mode: {error}") from None

    def compile(self, function: Callable, dynamic: bool = True) -> Callable:
        """Return `function` compiled. If `dynamic`, one compilation serves inputs of any shape."""
        compiled = torch.compile(function, backend=self._compile_graph, dynamic=dynamic)

        def run(*args: object, **kwargs: object) -> object:
            upstream.prepare_compiler()
            return compiled(*args, **kwargs)

        return run

    def compile_for_rows(self, function: Callable) -> Callable:
        """Return `function` compiled into the same kernels, whatever rows it is first given.

        Its tensor arguments must be positional, and have the same number of rows, at least two.
        """
        compiled = self.compile(function, dynamic=False)

        def run(*args: object, **kwargs: object) -> object:
            for argument in args:
                if isinstance(argument, torch.Tensor):
                    upstream.expect_rows(argument, _TYPICAL_ROWS)
            return compiled(*args, **kwargs)

        return run

    def _compile_graph(self, graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Callable:
        compiled = self._backend(graph, inputs)

        def run(*args: object) -> object:
            self.calls += 1
            return compiled(*args)

        return run


class CompiledBlocks:
    """A compiled `forward` for each decoder block of a model. The caller installs `forwards`.

    As a side effect, the model's MoE experts are excluded from compilation immediately, even if the
    `forwards` are never installed.
    """

    def __init__(self, model: PreTrainedModel, compiler: Compiler) -> None:
        # Run the experts eagerly. With LoRA, peft rebuilds their weights for each pass, whereas a
        # compiled graph assumes that a module's parameters stay the same between calls.
        for experts in experts_of(model).values():
            replace_forwards({experts: torch.compiler.disable(experts.forward)})
        self._compiler = compiler
        self._ran_a_graph: dict[torch.nn.Module, bool] = {}
        self.forwards: Forwards = {
            block: functools.partial(self._forward, block, compiler.compile(block.forward))
            for block in blocks_of(model)
        }

    def count_running(self) -> int:
        """Return how many blocks ran a compiled graph in their latest call."""
        return sum(self._ran_a_graph.values())

    def _forward(
        self, block: torch.nn.Module, compiled: Callable, /, *args: object, **kwargs: object
    ) -> object:
        """Run a block, with any activation checkpoint around the compiled function.

        transformers puts the checkpoint inside `forward`. The compiler cannot trace it there, as it
        contains attention, and would run the whole block eagerly.
        """
        run = functools.partial(_call_without_checkpoint, block, compiled)
        calls_before = self._compiler.calls
        if block.gradient_checkpointing and block.training and torch.is_grad_enabled():
            output = upstream.checkpoint_function(block)(_replayable(run, kwargs), *args)
        else:
            output = run(*args, **kwargs)
        self._ran_a_graph[block] = self._compiler.calls > calls_before
        return output


def rotate_in_autocasts_dtype(model: PreTrainedModel) -> None:
    """Make a model with fp32 weights take the rotary embedding that it takes in half precision.

    Most families return it in the dtype of the hidden states. In fp32 it turns the query and the
    key into fp32, which attention must then cast back outside the compiled code.
    """

    def cast_hidden_states(_: object, inputs: tuple[torch.Tensor, ...]) -> tuple | None:
        if not inputs or inputs[0].dtype != torch.float32:
            return None
        device = inputs[0].device.type
        if not torch.is_autocast_enabled(device):
            return None
        return inputs[0].detach().to(torch.get_autocast_dtype(device)), *inputs[1:]

    rotary = getattr(causal_lm_of(model).get_decoder(), "rotary_emb", None)
    # A model's own code might count its positions in that dtype. transformers' classes do not.
    if rotary is not None and type(rotary).__module__.startswith("transformers."):
        rotary.register_forward_pre_hook(cast_hidden_states)


def leave_last_layers_eager(model: PreTrainedModel) -> None:
    """Exclude the last linear layer of each block from compilation, for activation checkpointing.

    A checkpoint stops recomputing a block once it has all that the backward pass needs, but it
    cannot stop inside a compiled graph. That layer's result is seldom needed, and its product is a
    quarter of the block's.
    """
    for block in blocks_of(model):
        layer = getattr(getattr(block, "mlp", None), "down_proj", None)
        if isinstance(layer, torch.nn.Module):
            replace_forwards({layer: torch.compiler.disable(layer.forward)})


def _replayable(run: Callable, kwargs: dict[str, object]) -> Callable:
    """Bind `kwargs` to `run`, so that a second call sees any mapping in them as the first did.

    Blocks may write to a mapping that they share, as Gemma 4's do with their keys and values. A
    changed mapping would compile the block anew in the backward pass, and the new graph might not
    save the tensors that the checkpoint expects.
    """
    as_they_were = {
        name: copy.copy(value) if isinstance(value, MutableMapping) else value
        for name, value in kwargs.items()
    }

    def call(*args: object) -> object:
        return run(*args, **(as_they_were if upstream.is_in_backward() else kwargs))

    return call


def _call_without_checkpoint(
    block: torch.nn.Module, forward: Callable, /, *args: object, **kwargs: object
) -> object:
    was_on = block.gradient_checkpointing
    block.gradient_checkpointing = False  # type: ignore[assignment]
    try:
        return forward(*args, **kwargs)
    finally:
        block.gradient_checkpointing = was_on


def warm_up(
    flat: FlatForward, forwards: Forwards, tokens: int, max_length: int, is_checkpointed: bool
) -> str | None:
    """Compile the blocks for training and for validation, by running a pass of each kind.

    The backward graphs are compiled too, but not run, so this works on sharded weights and keeps no
    activations. Return None on success, and otherwise the reason. All ranks must call it.

    Args:
        flat: The model's flat pass.
        forwards: The compiled blocks, which are in force only during this call.
        tokens: The size of a full micro-batch.
        max_length: The most tokens in a sequence.
        is_checkpointed: Whether training will use activation checkpointing.
    """
    model = flat.model
    causal_lm = causal_lm_of(model)
    # Use an odd number. If it equalled one of the model's dimensions, the compiler would assume
    # that the two are always equal.
    tokens = max(min(tokens, _MOST_WARM_UP_TOKENS) - 1, _FEWEST_WARM_UP_TOKENS) | 1
    longest = min(max_length, _LONGEST_WARM_UP_EXAMPLE)
    lengths = [min(longest, tokens - start) for start in range(0, tokens, longest)]
    examples = probe_examples(causal_lm, lengths)

    def require_gradient(_: object, __: object, embedded: torch.Tensor) -> None:
        if is_checkpointed:  # transformers does the same, even if the embeddings are frozen.
            embedded.requires_grad_()

    def run() -> None:
        discarding = torch.autograd.graph.saved_tensors_hooks(lambda _: None, torch.as_tensor)
        embeddings = causal_lm.get_input_embeddings()
        with probe.trying_forwards(forwards), embeddings.register_forward_hook(require_gradient):
            model.train()
            with torch.enable_grad(), discarding:
                flat(examples, _sum_of_hidden_states)
            model.eval()
            with torch.no_grad():
                flat(examples, _sum_of_hidden_states)

    was_training = model.training
    try:
        return probe.attempt(run, together=True)
    finally:
        model.train(was_training)


def _sum_of_hidden_states(_: object, hidden: torch.Tensor, __: object) -> torch.Tensor:
    return hidden.sum()


def fuse_loss(flat: FlatForward, dtype: torch.dtype, compiler: Compiler) -> str | None:
    """Set `flat.fused_loss` to a compiled cross-entropy kernel, if it matches the eager loss.

    The kernel fuses the softmax, the loss and its gradient. It is tested on random logits in
    `dtype`. Return None on success, and otherwise the reason. All ranks must call it.
    """
    fused = compiler.compile_for_rows(heads.softmax_loss)

    def prove() -> None:
        generator = torch.Generator().manual_seed(0)
        logits = (4 * torch.randn(53, 1024, generator=generator)).to(flat.device, dtype)
        targets = torch.arange(53, device=flat.device)[:, None]
        # These arbitrary constants exercise both the scaling and the soft-capping of the logits.
        change = heads.LogitChange(scale=0.5, cap=3.0)
        plain = heads.softmax_loss_in_place(logits.clone(), targets, change)
        gaps = map(probe.gap, fused(logits, targets, change), plain)
        if not all(gap <= max(torch.finfo(dtype).eps, 1e-5) for gap in gaps):
            raise probe.Unsuitable("its results differ from the plain loss")

    reason = probe.failure_reason(flat.model, prove, together=True)
    if not reason:
        flat.fused_loss = fused
    return reason
