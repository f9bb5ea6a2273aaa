"""Heads: functions that turn a model's final hidden states into a loss or log-probabilities.

The loss and log-probability heads apply the output layer to one chunk of tokens at a time, so they
need not hold the logits of a whole micro-batch. In shapes, "width" is the hidden size.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from determined_llm.forward.cpu_layers import product, weight_gradient
from determined_llm.models.token_rows import TokenRows

_LOGITS_PER_CHUNK = {"cpu": 2**23}  # About what the last cache level holds.
_LOGITS_PER_CHUNK_ELSEWHERE = 2**28
_TILE_ROWS = 128  # Chunks are a multiple of this, since matmuls are fastest on whole tiles.


def chunk_rows(vocabulary: int, device: str) -> int:
    """Return how many tokens make a chunk, for a vocabulary of this size on this type of device."""
    logits = _LOGITS_PER_CHUNK.get(device, _LOGITS_PER_CHUNK_ELSEWHERE)
    tiles = logits // max(vocabulary, 1) // _TILE_ROWS
    return _TILE_ROWS * max(1, tiles)


class LogitChange(NamedTuple):
    """A model's final transform of its logits: `cap * tanh(scale * x / cap)`, or `scale * x`."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        """Return the logits, scaled and capped."""
        if self.cap:
            return (logits * (self.scale / self.cap)).tanh() * self.cap
        return logits if self.scale == 1 else logits * self.scale

    def slope(self, changed: Tensor) -> Tensor | float:
        """Return the derivative of this change at each logit, given the changed logits."""
        if self.cap:
            return self.scale * (1 - (changed / self.cap).square())
        return self.scale


class OutputLayer(NamedTuple):
    """A model's output layer as a `Head` gets it. Most heads need only `logits` or `in_chunks`."""

    project: Callable[[Tensor], Tensor]
    """Turns `(tokens, width)` into `(tokens, vocabulary)`, before `change`."""
    rows: int
    """The number of tokens in a chunk."""
    linear: torch.nn.Linear | None = None
    """The underlying module if `project` is a plain `Linear` (plus `trained_rows`), else None."""
    change: LogitChange = LogitChange()
    span: slice = slice(None)
    """Which of the micro-batch's labelled tokens this rank has, under sequence parallelism."""
    fused_loss: Callable | None = None
    """The compiled `softmax_loss`, or None if it is not in use."""
    trained_rows: TokenRows | None = None
    """peft's trainable tokens: trained rows that replace those tokens' rows of `linear.weight`."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits for all of `hidden` at once, in fp32, as `(tokens, vocabulary)`."""
        return self.change(self.project(hidden).float())


Head = Callable[[OutputLayer, Tensor, Tensor], Tensor]
"""A function `head(layer, hidden, targets)`, which a `Forward` calls once in each pass.

`hidden` is `(tokens, width)`, for the tokens that predict a label, and `targets` holds those
labels, `(tokens,)`. Read `hidden` only through `layer`: the padded pass gives logits in its place.
A head returns either a scalar sum over the tokens, or `(tokens, columns)`. For example:

    def is_likeliest(layer, hidden, targets):
        def score(logits, chunk):
            return (logits.argmax(1) == targets[chunk]).float()[:, None]

        return in_chunks(layer, hidden, score)

Under sequence parallelism each rank's head gets only the tokens in `layer.span`, which may be none,
and the `Forward` adds or joins the ranks' results.
"""


def all_logits(layer: OutputLayer, hidden: Tensor, targets: Tensor) -> Tensor:
    """Return all logits at once. This `Head` serves start-up checks and reward model scores."""
    return layer.logits(hidden)


def cross_entropy(layer: OutputLayer, hidden: Tensor, targets: Tensor) -> Tensor:
    """Return the cross-entropy of the targets, summed over the tokens. This is a `Head`."""
    linear = layer.linear
    if linear is None or not torch.is_grad_enabled():
        return -log_probabilities(layer, hidden, targets).sum()
    row_changes = None
    if layer.trained_rows:
        frozen_rows = linear.weight[layer.trained_rows.ids(hidden.device)]
        row_changes = layer.trained_rows.values.float() - frozen_rows
    return _LinearLoss.apply(hidden, linear.weight, linear.bias, row_changes, targets, layer)


def log_probabilities(
    layer: OutputLayer,
    hidden: Tensor,
    targets: Tensor,
    statistic: Callable[[Tensor], Tensor] | None = None,
    temperature: float = 1.0,
) -> Tensor:
    """Return the log-probability of each target, `(tokens, 1)`. This is a `Head`.

    The logits are first divided by `temperature`. A `statistic`, such as `entropy`, maps
    log-probabilities `(tokens, vocabulary)` to `(tokens,)`. If one is given, the result is
    `(tokens, 2)`, and its second column holds the statistic, without a gradient.
    """

    def score(logits: Tensor, chunk: slice) -> Tensor:
        if temperature != 1:
            logits = logits / temperature
        scores = F.log_softmax(logits, dim=1)
        extra_columns = [statistic(scores.detach())[:, None]] if statistic else []
        return torch.cat([scores.gather(1, targets[chunk, None]), *extra_columns], dim=1)

    return in_chunks(layer, hidden, score)


def entropy(scores: Tensor) -> Tensor:
    """Return each token's entropy in nats, from log-probabilities `(tokens, vocabulary)`."""
    return -torch.linalg.vecdot(scores.exp(), scores)


def in_chunks(
    layer: OutputLayer, hidden: Tensor, score: Callable[[Tensor, slice], Tensor]
) -> Tensor:
    """Apply `score(logits, chunk)` to each chunk of tokens, and join the results.

    `score` gets a chunk's logits, `(tokens, vocabulary)`, and the slice of `hidden` that they
    belong to, and returns `(tokens, columns)`. Where there are several chunks, their logits are not
    kept, so `score` runs again in the backward pass.
    """

    def run(part: Tensor, start: int) -> Tensor:
        return score(layer.logits(part), slice(start, start + len(part)))

    if len(hidden) <= layer.rows:
        return run(hidden, 0)
    results = []
    for number, part in enumerate(hidden.split(layer.rows)):
        results.append(checkpoint(run, part, number * layer.rows, use_reentrant=False))
    return torch.cat(results)


def softmax_loss_in_place(
    logits: Tensor, targets: Tensor, change: LogitChange
) -> tuple[Tensor, Tensor]:
    """Return the summed cross-entropy and its gradient with respect to `logits`.

    `logits` is `(tokens, vocabulary)`, before `change`. It may be overwritten, which saves passes
    over memory. `targets` is `(tokens, 1)`.
    """
    scores = change(logits.float())
    slope = change.slope(scores)
    # Compute -log p(target) as (max score - target's score) - log p(most likely token). The
    # target's probability can underflow to 0, but the most likely token's cannot.
    loss = (scores.amax(1, keepdim=True) - scores.gather(1, targets)).sum()
    probabilities = torch.softmax(scores, dim=1, out=scores)
    loss -= probabilities.amax(1).log().sum()
    gradient = probabilities.scatter_add_(1, targets, probabilities.new_full(targets.shape, -1))
    if change != LogitChange():
        gradient.mul_(slope)
    return loss, gradient.to(logits.dtype)


def softmax_loss(logits: Tensor, targets: Tensor, change: LogitChange) -> tuple[Tensor, Tensor]:
    """Return the same as `softmax_loss_in_place`, in a form that compiles to one kernel.

    That kernel makes no copy of the logits in fp32.
    """
    scores = change(logits.float())
    log_normalizer = scores.logsumexp(1, keepdim=True)
    is_target = torch.arange(scores.shape[1], device=scores.device) == targets
    gradient = ((scores - log_normalizer).exp() - is_target.float()) * change.slope(scores)
    loss = (log_normalizer - change(logits.gather(1, targets).float())).sum()
    return loss, gradient.to(logits.dtype)


class _LinearLoss(torch.autograd.Function):
    """The summed cross-entropy of a linear output layer, with no logits kept or computed twice.

    The gradients are computed in the forward pass, while each chunk's logits are in memory, and
    `backward` only scales them. `row_changes` is `(trainable tokens, width)`: the rows of
    `layer.trained_rows` minus the same tokens' rows of `weight`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        row_changes: Tensor | None,
        targets: Tensor,
        layer: OutputLayer,
    ) -> Tensor:
        device = hidden.device.type
        is_mixed = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if is_mixed else weight.dtype
        inputs = (hidden, weight, bias, row_changes)
        ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in inputs]
        needs_hidden, needs_weight, needs_bias, needs_changes = ctx.needs_input_grad[:4]
        d_hidden = torch.empty_like(hidden, dtype=torch.float32) if needs_hidden else None
        d_weight = None
        d_bias = None
        d_changes = None
        hidden = hidden.to(dtype)
        weight = weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
        if row_changes is not None:
            assert layer.trained_rows is not None
            row_changes = row_changes.to(dtype)
            changed_ids = layer.trained_rows.ids(hidden.device)
        loss = hidden.new_zeros((), dtype=torch.float32)
        with torch.autocast(device, enabled=False):
            # With no tokens, one empty chunk still gives gradients of zero.
            for start in range(0, max(len(hidden), 1), layer.rows):
                chunk = slice(start, start + layer.rows)
                logits = product(hidden[chunk], weight, bias)
                if row_changes is not None:
                    logits.index_add_(1, changed_ids, hidden[chunk] @ row_changes.T)
                take_loss: Callable = softmax_loss_in_place
                # Skip the compiled loss for 0 or 1 tokens, which would trigger a recompilation.
                if layer.fused_loss and len(logits) > 1:
                    take_loss = layer.fused_loss
                chunk_loss, d_logits = take_loss(logits, targets[chunk, None], layer.change)
                loss += chunk_loss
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
        ctx.save_for_backward(d_hidden, d_weight, d_bias, d_changes)
        return loss

    @staticmethod
    def backward(ctx: Any, *d_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [
            None if gradient is None else gradient.mul_(d_loss[0]).to(dtype)
            for gradient, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        ]
        return *gradients, None, None


def _accumulated(total: Tensor | None, part: Tensor) -> Tensor:
    """Add `part` to an fp32 total. The first part becomes the total, keeping its memory layout."""
    return part.float() if total is None else total.add_(part)
