"""Heads turn hidden states into values a few rows at a time, so that full logits never exist."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from determined_llm.forward.cpu_layers import product, weight_gradient
from determined_llm.models.token_rows import TokenRows

_LOGITS_PER_CHUNK = {"cpu": 2**23}  # About what the last cache level holds.
_LOGITS_PER_CHUNK_ELSEWHERE = 2**28
_TILE_ROWS = 128  # Matrix products are quickest on whole tiles.


def chunk_rows(vocabulary: int, device: str) -> int:
    logits = _LOGITS_PER_CHUNK.get(device, _LOGITS_PER_CHUNK_ELSEWHERE)
    return _TILE_ROWS * max(1, logits // max(vocabulary, 1) // _TILE_ROWS)


class LogitChange(NamedTuple):
    """What some models do to the output layer's result."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        if self.cap:
            return (logits * (self.scale / self.cap)).tanh() * self.cap
        return logits if self.scale == 1 else logits * self.scale

    def slope(self, changed: torch.Tensor) -> torch.Tensor | float:
        return self.scale * (1 - (changed / self.cap).square()) if self.cap else self.scale


class OutputLayer(NamedTuple):
    project: Callable[[torch.Tensor], torch.Tensor]
    rows: int
    """In a chunk."""
    linear: torch.nn.Linear | None = None
    """The layer itself, if it does nothing but multiply, apart from `trained_rows`."""
    change: LogitChange = LogitChange()
    span: slice = slice(None)
    """Which of the micro-batch's labelled tokens this rank has."""
    fused_loss: Callable | None = None
    """`softmax_loss`, compiled."""
    trained_rows: TokenRows | None = None
    """Those that an adapter puts in the place of some of `linear`'s."""

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.change(self.project(hidden).float())


Head = Callable[[OutputLayer, torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes hidden states `(tokens, width)` and the tokens that follow them, `(tokens,)`."""


def cross_entropy(layer: OutputLayer, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The sum over the tokens."""
    linear, moves = layer.linear, None
    if linear is None or not torch.is_grad_enabled():
        return -log_probabilities(layer, hidden, targets).sum()
    if rows := layer.trained_rows:
        moves = rows.values.float() - linear.weight[rows.ids(hidden.device)]
    return _LinearLoss.apply(hidden, linear.weight, linear.bias, moves, targets, layer)


def log_probabilities(
    layer: OutputLayer,
    hidden: torch.Tensor,
    targets: torch.Tensor,
    statistic: Callable[[torch.Tensor], torch.Tensor] | None = None,
    temperature: float = 1.0,
) -> torch.Tensor:
    """Of each target, `(tokens, 1)`. A `statistic` of all its log-probabilities adds a column."""

    def score(logits: torch.Tensor, chunk: slice) -> torch.Tensor:
        scores = F.log_softmax(logits if temperature == 1 else logits / temperature, dim=1)
        more = [statistic(scores.detach())[:, None]] if statistic else []
        return torch.cat([scores.gather(1, targets[chunk, None]), *more], dim=1)

    return in_chunks(layer, hidden, score)


def entropy(scores: torch.Tensor) -> torch.Tensor:
    return -torch.linalg.vecdot(scores.exp(), scores)


def in_chunks(
    layer: OutputLayer, hidden: torch.Tensor, score: Callable[[torch.Tensor, slice], torch.Tensor]
) -> torch.Tensor:
    """`score` makes a row for each token from a chunk's logits, and again in the backward pass."""

    def run(part: torch.Tensor, start: int) -> torch.Tensor:
        return score(layer.logits(part), slice(start, start + len(part)))

    if len(hidden) <= layer.rows:
        return run(hidden, 0)
    parts = enumerate(hidden.split(layer.rows))
    return torch.cat([checkpoint(run, x, n * layer.rows, use_reentrant=False) for n, x in parts])


def softmax_loss_in_place(
    logits: torch.Tensor, wanted: torch.Tensor, change: LogitChange
) -> tuple[torch.Tensor, torch.Tensor]:
    """The summed loss and the logits' gradient, with few passes over memory."""
    scores = change(logits.float())
    slope = change.slope(scores)
    # Through the likeliest token, whose share cannot underflow as the target's can.
    loss = (scores.amax(1, keepdim=True) - scores.gather(1, wanted)).sum()
    torch.softmax(scores, dim=1, out=scores)
    loss -= scores.amax(1).log().sum()
    scores.scatter_add_(1, wanted, scores.new_full(wanted.shape, -1))
    return loss, (scores if change == LogitChange() else scores.mul_(slope)).to(logits.dtype)


def softmax_loss(
    logits: torch.Tensor, wanted: torch.Tensor, change: LogitChange
) -> tuple[torch.Tensor, torch.Tensor]:
    """The same, in a form that compiles to one kernel with no copy in fp32."""
    scores = change(logits.float())
    total = scores.logsumexp(1, keepdim=True)
    is_wanted = torch.arange(scores.shape[1], device=scores.device) == wanted
    gradient = ((scores - total).exp() - is_wanted.float()) * change.slope(scores)
    return (total - change(logits.gather(1, wanted).float())).sum(), gradient.to(logits.dtype)


class _LinearLoss(torch.autograd.Function):
    """Takes the gradients in the forward pass, while each chunk's logits are at hand.

    `moves` is what the layer's trained rows add to the weight's own.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        moves: torch.Tensor | None,
        targets: torch.Tensor,
        layer: OutputLayer,
    ) -> torch.Tensor:
        device = hidden.device.type
        mixed = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if mixed else weight.dtype
        inputs = (hidden, weight, bias, moves)
        ctx.dtypes = [None if x is None else x.dtype for x in inputs]
        d_hidden, d_weight, d_bias, d_moves = [
            torch.empty_like(x, dtype=torch.float32) if needed and x is not None else None
            for x, needed in zip(inputs, ctx.needs_input_grad, strict=False)
        ]
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
        moves = None if moves is None else moves.to(dtype)
        moved = layer.trained_rows.ids(hidden.device) if layer.trained_rows else None
        loss = hidden.new_zeros((), dtype=torch.float32)
        with torch.autocast(device, enabled=False):
            for start in range(0, max(len(hidden), 1), layer.rows):
                chunk = slice(start, start + layer.rows)
                logits = product(hidden[chunk], weight, bias)
                if moves is not None and moved is not None:
                    logits.index_add_(1, moved, hidden[chunk] @ moves.T)
                # A compiler would treat the sizes 0 and 1 as new cases.
                take = (len(logits) > 1 and layer.fused_loss) or softmax_loss_in_place
                part, d_logits = take(logits, targets[chunk, None], layer.change)
                loss += part
                if d_hidden is not None:
                    d_hidden[chunk] = product(d_logits, weight.T)
                if moves is not None:
                    d_moved = d_logits[:, moved]
                    if d_hidden is not None:
                        d_hidden[chunk] += d_moved @ moves
                    if d_moves is not None:
                        part = (d_moved.T @ hidden[chunk]).float()
                        d_moves = d_moves.add_(part) if start else part
                if d_weight is not None:
                    part = weight_gradient(d_logits, hidden[chunk])
                    d_weight = d_weight.add_(part) if start else part.float()  # In its layout.
                if d_bias is not None:
                    part = d_logits.sum(0, dtype=torch.float32)
                    d_bias = d_bias.add_(part) if start else part
                del logits, d_logits, part  # Or they would last while the next chunk's are made.
        ctx.save_for_backward(d_hidden, d_weight, d_bias, d_moves)
        return loss

    @staticmethod
    def backward(ctx: Any, *d_loss: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = [
            None if gradient is None else gradient.mul_(d_loss[0]).to(dtype)
            for gradient, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        ]
        return *gradients, None, None
