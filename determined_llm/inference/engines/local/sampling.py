"""Chooses the next token of all rows at once, each by its own settings and random numbers.

The numbers are a hash of the row's seed and its step. So they are the same on any device, beside
any other rows, and after the row has been set aside.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from determined_llm.config.inference_settings import Generation
from determined_llm.inference.engines.local.kv_cache import upload

_NUCLEUS_GUESS = 512
_NUMBERS_IN_A_STEP = 1 << 16
# SplitMix64's constants, as signed integers.
_STRIDE, *_MULTIPLIERS = (
    value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


class Draw(NamedTuple):
    """What decides one row's next token, beside its logits."""

    settings: Generation
    key: int
    """From `random_key`."""
    step: int
    seen: np.ndarray | None = None
    """The tokens that a repetition penalty applies to."""
    allowed: bytes | None = None
    """A bit for each token, if only some may follow."""


def random_key(seed: int, sample: int) -> int:
    state = np.random.SeedSequence([seed % 2**64, sample]).generate_state(1, np.uint64)
    return int(state.view(np.int64)[0])


def choose(logits: Tensor, draws: Sequence[Draw]) -> tuple[Tensor, Tensor | None]:
    """The tokens, and if a row asks, the model's own log-probabilities of them. Spoils `logits`."""
    own = logits.log_softmax(1) if any(draw.settings.logprobs for draw in draws) else None
    _penalize(logits, draws)
    _restrict(logits, draws)
    if any(draw.settings.temperature for draw in draws):
        tokens = _sample(logits, draws)
    else:
        tokens = logits.argmax(1)
    return tokens, None if own is None else own.gather(1, tokens[:, None])[:, 0]


def _penalize(logits: Tensor, draws: Sequence[Draw]) -> None:
    seen = {row: draw.seen for row, draw in enumerate(draws) if draw.seen is not None}
    if seen:
        rows = np.repeat(list(seen), [len(tokens) for tokens in seen.values()])
        penalties = np.array([draw.settings.repetition_penalty for draw in draws], np.float32)
        at = tuple(upload(np.stack([rows, np.concatenate(list(seen.values()))]), logits.device))
        scores, penalty = logits[at], upload(penalties[rows], logits.device)
        logits[at] = torch.where(scores < 0, scores * penalty, scores / penalty)


def _restrict(logits: Tensor, draws: Sequence[Draw]) -> None:
    if size := max(len(draw.allowed or b"") for draw in draws):
        joined = b"".join(draw.allowed or b"\xff" * size for draw in draws)
        barred = ~np.frombuffer(joined, np.uint8).reshape(len(draws), size)
        if logits.is_cpu:
            bits = torch.from_numpy(np.unpackbits(barred, 1, bitorder="little").view(bool))
        else:  # An eighth of the bytes to send.
            masks = upload(1 << np.arange(8, dtype=np.uint8), logits.device)
            bits = (upload(barred, logits.device)[..., None] & masks).flatten(1).bool()
        logits.masked_fill_(bits[:, : logits.shape[1]], -torch.inf)


def _sample(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    size, settings = logits.shape[1], [draw.settings for draw in draws]
    values = [(s.temperature, s.top_p, min(s.top_k or size, size), s.min_p) for s in settings]
    columns = upload(np.array(values, np.float32).T[..., None], logits.device)
    temperature, top_p, top_k, floor = columns
    peak, likeliest = logits.max(1, keepdim=True)
    weights = logits.sub_(peak).div_(temperature.clamp(min=1e-30)).exp_()  # The largest is 1.
    widths = [k for t, p, k, _ in values if t and (p < 1 or k < size)]
    if widths:
        floor = floor.maximum(_least_kept(weights, top_p, top_k.long(), int(max(widths))))
    if widths or any(s.min_p for s in settings):
        weights.masked_fill_(weights < floor, 0)
    return torch.where(temperature > 0, _race(weights, draws), likeliest)[:, 0]


def _least_kept(weights: Tensor, top_p: Tensor, top_k: Tensor, width: int) -> Tensor:
    """The smallest weight in each row's nucleus, which holds at most `width` tokens."""
    size = weights.shape[1]
    # A CPU sorts slowly, and can ask for nothing whether a guess was enough.
    guess = weights.is_cpu and width == size > _NUCLEUS_GUESS
    width = _NUCLEUS_GUESS if guess else width
    least, is_sure = _search(weights, top_p, top_k, width)
    if guess and not is_sure.all():
        rows = ~is_sure[:, 0]
        least[rows] = _search(weights[rows], top_p[rows], top_k[rows], size)[0]
    return least


def _search(weights: Tensor, top_p: Tensor, top_k: Tensor, width: int) -> tuple[Tensor, Tensor]:
    size = weights.shape[1]
    best = (weights.sort(1, descending=True) if width == size else weights.topk(width)).values
    sums, last = best.cumsum(1), top_k.clamp(max=width) - 1
    total = torch.where(top_k == size, weights.sum(1, keepdim=True), sums.gather(1, last))
    within_share = torch.where(top_p < 1, torch.searchsorted(sums, top_p * total), size)
    least = best.gather(1, within_share.minimum(last))
    keeps_all = (top_p == 1) & (top_k == size)
    is_sure = keeps_all | (top_k <= width) | ((top_k == size) & (within_share < width))
    return least.masked_fill(keeps_all, 0), is_sure


def _race(weights: Tensor, draws: Sequence[Draw]) -> Tensor:
    """A sample by the exponential race, first among groups of tokens and then within the winner.

    That takes few random numbers, and rounding can change a draw only at a near tie.
    """
    side = math.isqrt(weights.shape[1] - 1) + 1
    groups = F.pad(weights, (0, side * side - weights.shape[1])).view(-1, side, side)
    times = _exponentials(draws, 2 * side, weights.device)
    group = (groups.sum(2) / times[:, :side]).argmax(1, keepdim=True)
    members = groups.gather(1, group[..., None].expand(-1, 1, side))[:, 0]
    return group * side + (members / times[:, side:]).argmax(1, keepdim=True)


def _exponentials(draws: Sequence[Draw], count: int, device: torch.device) -> Tensor:
    pairs = np.array([(draw.key, draw.step * _NUMBERS_IN_A_STEP) for draw in draws], np.int64)
    keys, counters = upload(pairs.T[..., None], device)
    bits = keys + (counters + torch.arange(count, device=device)) * _STRIDE
    for shift, multiplier in zip((30, 27), _MULTIPLIERS, strict=True):
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * multiplier
    uniform = ((bits >> 1) & (2**63 - 1)).float() / 2.0**63
    return -(-uniform.clamp(2.0**-63, 1 - 2.0**-24)).log1p()
