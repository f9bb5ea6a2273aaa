"""The cross-entropy of a linear output layer, with no logits kept for the backward pass.

A token's gradient with respect to its logits is known as soon as its loss is. So the gradients are
computed in the forward pass, while a chunk's logits are in memory, and `backward` only scales them.
In shapes, "width" is the hidden size.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from determined_llm.forward.cpu_layers import prefers_onednn, product, weight_gradient

# On a CPU, this many rows of the weight are multiplied at once. A tile's logits then stay in the
# cache, and are small enough for the allocator to reuse their memory instead of mapping new pages.
_TILE = 2048


class LossInputs(NamedTuple):
    """The tensors that the loss has gradients for."""

    hidden: Tensor
    """`(tokens, width)`."""
    weight: Tensor
    """`(vocabulary, width)`."""
    bias: Tensor | None
    row_changes: Tensor | None
    """`(trainable tokens, width)`: what peft's trained rows add to those tokens' rows."""


class LossSettings(NamedTuple):
    """How logits become losses."""

    take_loss: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    """`heads.softmax_loss` or an equivalent, as a function of the logits and the targets."""
    is_plain: bool
    """Whether `take_loss` is a plain cross-entropy, with no scale, cap or further column."""
    rows: int
    """The number of tokens in a chunk."""
    dtype: torch.dtype
    """The type in which matrices are multiplied."""
    changed_ids: Tensor | None
    """The tokens that `row_changes` belongs to."""


_Gradients = list[Tensor | None]  # One for each of the `LossInputs`.
_NO_GRADIENTS = (False, False, False, False)


def summed_loss(
    inputs: LossInputs, targets: Tensor, counts: Tensor | None, settings: LossSettings
) -> Tensor:
    """Return the sum of the tokens' losses, in which each counts as often as `counts` says."""
    return _SummedLoss.apply(*inputs, targets, counts, settings)


def token_losses(inputs: LossInputs, targets: Tensor, settings: LossSettings) -> Tensor:
    """Return what `take_loss` gives, `(tokens, columns)`. Only the first column has a gradient."""
    if torch.is_grad_enabled():
        return _TokenLosses.apply(*inputs, targets, settings)
    losses, _ = _compute(inputs, targets, None, settings, _NO_GRADIENTS)
    return losses


class _SummedLoss(torch.autograd.Function):
    """Computes all gradients in the forward pass, so that no logits are computed twice."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, targets, counts, settings = arguments
        factors = None if counts is None else counts[:, None]
        needs = ctx.needs_input_grad[: len(tensors)]
        losses, gradients = _compute(LossInputs(*tensors), targets, factors, settings, needs)
        ctx.save_for_backward(*gradients)
        return losses.sum() if factors is None else (losses * factors).sum()

    @staticmethod
    def backward(ctx: Any, *d_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [None if each is None else each.mul_(d_loss[0]) for each in ctx.saved_tensors]
        return *gradients, None, None, None


class _TokenLosses(torch.autograd.Function):
    """Returns each token's loss, whose factor in the total is known only in the backward pass.

    The gradient of a token's hidden state can be scaled afterwards. That of a weight is a sum over
    the tokens and cannot, so a trained output layer computes its logits a second time.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, targets, settings = arguments
        ctx.settings = settings
        ctx.needs = ctx.needs_input_grad[: len(tensors)]
        ctx.is_trained = any(ctx.needs[1:])
        needs_now = _NO_GRADIENTS if ctx.is_trained else ctx.needs
        losses, gradients = _compute(LossInputs(*tensors), targets, None, settings, needs_now)
        if ctx.is_trained:
            ctx.save_for_backward(*tensors, targets)
        else:
            ctx.save_for_backward(gradients[0])
        return losses

    @staticmethod
    def backward(ctx: Any, *d_losses: Tensor) -> tuple[Tensor | None, ...]:
        factors = d_losses[0][:, :1]
        if ctx.is_trained:
            *tensors, targets = ctx.saved_tensors
            _, gradients = _compute(LossInputs(*tensors), targets, factors, ctx.settings, ctx.needs)
        else:
            (d_hidden,) = ctx.saved_tensors
            gradients = [d_hidden * factors, None, None, None]
        return *gradients, None, None


def _compute(
    inputs: LossInputs,
    targets: Tensor,
    factors: Tensor | None,
    settings: LossSettings,
    needs: Sequence[bool],
) -> tuple[Tensor, _Gradients]:
    """Return the tokens' losses, and the fp32 gradients of their sum where `needs` is true.

    `factors`, `(tokens, 1)`, multiplies each token's loss in that sum.
    """
    cast: list[Any] = [None if each is None else each.to(settings.dtype) for each in inputs]
    inputs = LossInputs(*cast)
    suits_tiles = inputs.hidden.is_cpu and settings.dtype == torch.float32 and settings.is_plain
    is_large = len(inputs.weight) > _TILE and len(targets) > 0
    compute = _in_tiles if suits_tiles and is_large and inputs.row_changes is None else _in_chunks
    with torch.autocast(inputs.hidden.device.type, enabled=False):
        return compute(inputs, targets[:, None], factors, settings, needs)


def _in_chunks(
    inputs: LossInputs,
    targets: Tensor,
    factors: Tensor | None,
    settings: LossSettings,
    needs: Sequence[bool],
) -> tuple[Tensor, _Gradients]:
    """Do the work of `_compute` on all logits of one chunk of tokens at a time."""
    hidden, weight, bias, row_changes = inputs
    needs_hidden, needs_weight, needs_bias, needs_changes = needs
    changed_ids: Any = settings.changed_ids
    d_hidden = torch.empty_like(hidden, dtype=torch.float32) if needs_hidden else None
    d_weight = None
    d_bias = None
    d_changes = None
    losses = []
    # With no tokens, one empty chunk still gives gradients of zero.
    for start in range(0, max(len(hidden), 1), settings.rows):
        chunk = slice(start, start + settings.rows)
        logits = product(hidden[chunk], weight, bias)
        if row_changes is not None:
            logits.index_add_(1, changed_ids, hidden[chunk] @ row_changes.T)
        chunk_losses, d_logits = settings.take_loss(logits, targets[chunk])
        losses.append(chunk_losses)
        if factors is not None:
            d_logits.mul_(factors[chunk])
        if d_hidden is not None:
            d_hidden[chunk] = product(d_logits, weight.T)
        if row_changes is not None:
            d_changed = d_logits[:, changed_ids]
            if d_hidden is not None:
                d_hidden[chunk] += d_changed @ row_changes
            if needs_changes:
                d_changes = _accumulated(d_changes, d_changed.T @ hidden[chunk])
        if needs_weight:
            d_weight = _accumulated(d_weight, weight_gradient(d_logits, hidden[chunk]))
        if needs_bias:
            d_bias = _accumulated(d_bias, d_logits.sum(0, dtype=torch.float32))
        del logits, d_logits  # Free them before the next chunk's are allocated.
    return torch.cat(losses), [d_hidden, d_weight, d_bias, d_changes]


def _in_tiles(
    inputs: LossInputs,
    targets: Tensor,
    factors: Tensor | None,
    settings: LossSettings,
    needs: Sequence[bool],
) -> tuple[Tensor, _Gradients]:
    """Do the work of `_compute` on a CPU, where each chunk is also cut along the vocabulary."""
    hidden, weight, bias, _ = inputs
    needs_hidden, needs_weight, needs_bias, _ = needs
    softmax = _TiledSoftmax(weight, bias)
    d_hidden = torch.zeros_like(hidden) if needs_hidden else None
    d_weight = _TiledWeightGradient(weight) if needs_weight else None
    d_biases: list[Any] = [None] * len(softmax.weights)
    if factors is None:
        factors = hidden.new_ones(len(hidden), 1)
    losses = []
    # Each chunk reads the whole weight, so use few, of one size. They can be twice the usual size,
    # as their logits are never copied.
    chunk_count = -(-len(hidden) // (2 * settings.rows))
    size = -(-len(hidden) // chunk_count)
    for start in range(0, len(hidden), size):
        chunk = slice(start, start + size)
        losses.append(softmax.losses(hidden[chunk], targets[chunk]))
        if not any(needs):
            continue
        if d_weight is not None:
            d_weight.begin_chunk(hidden[chunk])
        for tile, tile_weight in enumerate(softmax.weights):
            d_logits = softmax.gradient(tile, factors[chunk])
            if d_hidden is not None:
                d_hidden[chunk].add_(product(d_logits, tile_weight.T))
            if d_weight is not None:
                d_weight.add(tile, d_logits)
            if needs_bias:
                d_biases[tile] = _accumulated(d_biases[tile], d_logits.sum(0))
    d_bias = torch.cat(d_biases) if needs_bias else None
    return torch.cat(losses), [d_hidden, d_weight.total() if d_weight else None, d_bias, None]


class _TiledWeightGradient:
    """The gradient of the output layer's weight, summed over chunks within each tile.

    torch's own product adds straight into the result. oneDNN's cannot, and is quickest if it gives
    each tile transposed, so there the tiles are summed apart and copied in at the end.
    """

    def __init__(self, weight: Tensor) -> None:
        self._total = weight.new_empty(weight.shape)
        self._tiles = self._total.split(_TILE)
        self._sums_apart: dict[int, Tensor] = {}
        self._chunks = 0

    def begin_chunk(self, hidden: Tensor) -> None:
        """Take the hidden states that the next calls of `add` belong to."""
        self._hidden = hidden.T.contiguous().T if prefers_onednn() else hidden
        self._chunks += 1

    def add(self, tile: int, d_logits: Tensor) -> None:
        """Add the chunk's part, given the gradient at one tile's logits."""
        if prefers_onednn():
            part = weight_gradient(d_logits, self._hidden)
            self._sums_apart[tile] = _accumulated(self._sums_apart.get(tile), part)
        else:  # With `beta` at 0, what the new memory holds is ignored, even NaN.
            self._tiles[tile].addmm_(d_logits.T, self._hidden, beta=1 if self._chunks > 1 else 0)

    def total(self) -> Tensor:
        """Return the gradient, `(vocabulary, width)`."""
        for tile, summed in self._sums_apart.items():
            self._tiles[tile].copy_(summed)
        return self._total


class _TiledSoftmax:
    """A softmax that is taken within each tile of the vocabulary, and then across the tiles."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weights = weight.split(_TILE)
        self._biases = [None] * len(self.weights) if bias is None else bias.split(_TILE)
        # A new chunk replaces these one by one, so that it reuses their memory.
        self._probabilities: dict[int, Tensor] = {}

    def losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Return the cross-entropy of a chunk's tokens, `(tokens, 1)`, and prepare `gradient`."""
        self._target_tiles = targets // _TILE
        self._target_columns = []
        target_logits = []
        largest_logits = []
        largest_probabilities = []
        for tile, (weight, bias) in enumerate(zip(self.weights, self._biases, strict=True)):
            logits = product(hidden, weight, bias)
            # If a target lies in another tile, this is some column that will not count.
            columns = (targets - tile * _TILE).clamp_(0, len(weight) - 1)
            self._target_columns.append(columns)
            target_logits.append(logits.gather(1, columns))
            largest_logits.append(logits.amax(1))
            self._probabilities[tile] = torch.softmax(logits, dim=1, out=logits)
            largest_probabilities.append(logits.amax(1))

        # A tile's logsumexp is its largest logit minus that logit's log-probability. Taking the
        # target's logit off first keeps a small loss precise.
        target_logit = torch.cat(target_logits, 1).gather(1, self._target_tiles)
        log_totals = torch.stack(largest_logits, 1) - target_logit
        log_totals -= torch.stack(largest_probabilities, 1).log()
        self._tile_probabilities = log_totals.softmax(1)
        return log_totals.logsumexp(1, keepdim=True)

    def gradient(self, tile: int, factors: Tensor) -> Tensor:
        """Return `factors` times the gradient of the last chunk's losses at one tile's logits."""
        gradient = self._probabilities[tile].mul_(self._tile_probabilities[:, tile, None] * factors)
        at_targets = torch.where(self._target_tiles == tile, -factors, 0)
        return gradient.scatter_add_(1, self._target_columns[tile], at_targets)


def _accumulated(total: Tensor | None, part: Tensor) -> Tensor:
    """Add `part` to an fp32 total. The first part becomes the total, keeping its memory layout."""
    return part.float() if total is None else total.add_(part)
