"""Heads: functions that turn a model's final hidden states into a loss or log-probabilities.

The loss and log-probability heads apply the output layer to one chunk of tokens at a time, so they
need not hold the logits of a whole micro-batch. In shapes, "width" is the hidden size.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from determined_llm.forward.layout import take
from determined_llm.forward.linear_loss import LossInputs, LossSettings, summed_loss, token_losses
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

    def at_temperature(self, temperature: float) -> "LogitChange":
        """Return the change that also divides the logits by `temperature` at the end."""
        return LogitChange(self.scale / temperature, self.cap and self.cap / temperature)

    def slope(self, changed: Tensor) -> Tensor | float:
        """Return the derivative of this change at each logit, given the changed logits."""
        if self.cap:
            return self.scale * (1 - (changed / self.cap).square())
        return self.scale


class DistinctTargets(NamedTuple):
    """Which of a head's tokens are the same, because they lie in a prefix that sequences share."""

    first: Tensor
    """The index of one token of each kind, `(distinct tokens,)`."""
    counts: Tensor
    """How many tokens each of those stands for, in fp32."""
    inverse: Tensor
    """For each of the head's tokens, its place in `first`, `(tokens,)`."""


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
    distinct: DistinctTargets | None = None
    """Set if some labelled tokens repeat others, so that a head may compute them only once."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits for all of `hidden` at once, in fp32, as `(tokens, vocabulary)`."""
        return self.change(self.project(hidden).float())


Statistic = Callable[[Tensor], Tensor]
"""Maps log-probabilities `(tokens, vocabulary)` to `(tokens,)`, as `entropy` does."""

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
    if layer.linear is None or not torch.is_grad_enabled():
        return -log_probabilities(layer, hidden, targets).sum()
    hidden, targets = _without_repeats(layer, hidden, targets)
    inputs, settings = _linear_loss(layer, hidden, layer.change, statistic=None)
    counts = layer.distinct.counts if layer.distinct else None
    return summed_loss(inputs, targets, counts, settings)


def log_probabilities(
    layer: OutputLayer,
    hidden: Tensor,
    targets: Tensor,
    statistic: Statistic | None = None,
    temperature: float = 1.0,
) -> Tensor:
    """Return the log-probability of each target, `(tokens, 1)`. This is a `Head`.

    The logits are first divided by `temperature`. If a `statistic` is given, the result is
    `(tokens, 2)`, and its second column holds the statistic, without a gradient.
    """
    hidden, targets = _without_repeats(layer, hidden, targets)

    def score(logits: Tensor, chunk: slice) -> Tensor:
        if temperature != 1:
            logits = logits / temperature
        scores = F.log_softmax(logits, dim=1)
        extra_columns = [statistic(scores.detach())[:, None]] if statistic else []
        return torch.cat([scores.gather(1, targets[chunk, None]), *extra_columns], dim=1)

    if layer.linear is None:
        values = in_chunks(layer, hidden, score)
    else:
        change = layer.change.at_temperature(temperature)
        inputs, settings = _linear_loss(layer, hidden, change, statistic)
        losses = token_losses(inputs, targets, settings)
        values = torch.cat([-losses[:, :1], losses[:, 1:].detach()], dim=1)
    return take(values, 0, layer.distinct.inverse) if layer.distinct else values


def _without_repeats(layer: OutputLayer, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    if layer.distinct is None:
        return hidden, targets
    return take(hidden, 0, layer.distinct.first), targets[layer.distinct.first]


def _linear_loss(
    layer: OutputLayer, hidden: Tensor, change: LogitChange, statistic: Statistic | None
) -> tuple[LossInputs, LossSettings]:
    """Return what `linear_loss` needs to compute the cross-entropy of a linear output layer."""
    linear = layer.linear
    assert linear is not None
    changed_ids = None
    row_changes = None
    if layer.trained_rows:
        changed_ids = layer.trained_rows.ids(hidden.device)
        row_changes = layer.trained_rows.values.float() - linear.weight[changed_ids]

    def take_loss(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        # Skip the compiled loss for 0 or 1 tokens, which would trigger a recompilation.
        if layer.fused_loss and len(logits) > 1:
            return layer.fused_loss(logits, targets, change, statistic)
        return softmax_loss_in_place(logits, targets, change, statistic)

    device = hidden.device.type
    is_mixed = torch.is_autocast_enabled(device)
    settings = LossSettings(
        take_loss,
        is_plain=change == LogitChange() and statistic is None,
        rows=layer.rows,
        dtype=torch.get_autocast_dtype(device) if is_mixed else linear.weight.dtype,
        changed_ids=changed_ids,
    )
    return LossInputs(hidden, linear.weight, linear.bias, row_changes), settings


def entropy(scores: Tensor) -> Tensor:
    """Return each token's entropy in nats, from log-probabilities `(tokens, vocabulary)`."""
    # Not `vecdot`, which autocast would round to half precision.
    return -scores.exp().mul_(scores).sum(-1)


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
    logits: Tensor, targets: Tensor, change: LogitChange, statistic: Statistic | None = None
) -> tuple[Tensor, Tensor]:
    """Return each token's cross-entropy, and its gradient with respect to `logits`.

    `logits` is `(tokens, vocabulary)`, before `change`. It may be overwritten, which saves passes
    over memory. `targets` and the losses are `(tokens, 1)`. A `statistic` adds a second column.
    """
    scores = change(logits.float())
    slope = change.slope(scores)
    extra_columns = [statistic(scores.log_softmax(1))[:, None]] if statistic else []
    # Compute -log p(target) as (max score - target's score) - log p(most likely token). The
    # target's probability can underflow to 0, but the most likely token's cannot.
    losses = scores.amax(1, keepdim=True) - scores.gather(1, targets)
    probabilities = torch.softmax(scores, dim=1, out=scores)
    losses -= probabilities.amax(1, keepdim=True).log()
    gradient = probabilities.scatter_add_(1, targets, probabilities.new_full(targets.shape, -1))
    if change != LogitChange():
        gradient.mul_(slope)
    return torch.cat([losses, *extra_columns], dim=1), gradient.to(logits.dtype)


def softmax_loss(
    logits: Tensor, targets: Tensor, change: LogitChange, statistic: Statistic | None = None
) -> tuple[Tensor, Tensor]:
    """Return the same as `softmax_loss_in_place`, in a form that compiles to one kernel.

    That kernel makes no copy of the logits in fp32.
    """
    scores = change(logits.float())
    log_normalizer = scores.logsumexp(1, keepdim=True)
    is_target = torch.arange(scores.shape[1], device=scores.device) == targets
    gradient = ((scores - log_normalizer).exp() - is_target.float()) * change.slope(scores)
    losses = log_normalizer - change(logits.gather(1, targets).float())
    if statistic:
        losses = torch.cat([losses, statistic(scores - log_normalizer)[:, None]], dim=1)
    return losses, gradient.to(logits.dtype)
