"""Chooses the next token for all rows (sequences) of a batch, each with its own settings.

Sampling uses no stateful random generator. A row's random numbers are a hash of its key, which
comes from its seed, and of how many tokens it has generated. They therefore do not depend on the
device or on the other rows in the batch, and do not change if the row is restarted after running
out of memory.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from determined_llm.config.inference import Generation
from determined_llm.inference.engines.local.kv_cache import upload

# The nucleus is the set of most likely tokens that `top_k` and `top_p` keep. It seldom has more
# tokens than this, so on a CPU only this many are sorted at first.
_NUCLEUS_GUESS = 512
# Step s of a row hashes the counters from s * _COUNTERS_PER_STEP upwards. A step needs about 2 *
# sqrt(vocabulary) random numbers, far fewer than this, so steps never share a counter.
_COUNTERS_PER_STEP = 1 << 16
# These are the constants of the SplitMix64 hash, as signed values that fit torch's int64.
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_SHIFTS_AND_MULTIPLIERS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


class Draw(NamedTuple):
    """What decides one row's next token, apart from its logits."""

    settings: Generation
    key: int
    """The row's key, from `random_key`."""
    step: int
    """The number of tokens that the row has generated so far."""
    penalized: np.ndarray | None = None
    """The tokens that a repetition penalty applies to."""
    allowed: bytes | None = None
    """A bitmask of the tokens that may come next, or None to allow all tokens.

    Token t is allowed if bit `t % 8` of byte `t // 8` is set. Bit 0 is the least significant.
    """


def random_key(seed: int, sample: int) -> int:
    """Return the 64-bit key that seeds sample number `sample` of a request with this `seed`."""
    state = np.random.SeedSequence([seed % 2**64, sample]).generate_state(1, np.uint64)
    return int(state.view(np.int64)[0])


def choose(logits: Tensor, draws: Sequence[Draw]) -> tuple[Tensor, Tensor | None]:
    """Return each row's next token id, and the log-probability of each chosen token.

    `logits` has the shape (rows, vocabulary), and is overwritten. `draws` has one entry per row.
    Both results have the shape (rows,), but the second is None if no row asks for `logprobs`. The
    log-probabilities are the model's own, before any temperature, penalty or restriction.
    """
    wants_logprobs = any(draw.settings.logprobs for draw in draws)
    logprobs = logits.log_softmax(1) if wants_logprobs else None
    _penalize_repeats(logits, draws)
    _bar_tokens(logits, draws)
    is_any_sampled = any(draw.settings.temperature for draw in draws)
    tokens = _sample(logits, draws) if is_any_sampled else _likeliest(logits)
    if logprobs is None:
        return tokens, None
    return tokens, logprobs.gather(1, tokens[:, None])[:, 0]


def _likeliest(logits: Tensor) -> Tensor:
    """Return each row's most likely token. On a CPU, numpy finds it five times as fast as torch."""
    return torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)


def _penalize_repeats(logits: Tensor, draws: Sequence[Draw]) -> None:
    """Lower the logits of each row's `penalized` tokens, as transformers does."""
    by_row = {row: draw.penalized for row, draw in enumerate(draws) if draw.penalized is not None}
    if not by_row:
        return
    rows = np.repeat(list(by_row), [len(tokens) for tokens in by_row.values()])
    tokens = np.concatenate(list(by_row.values()))
    index = tuple(upload(np.stack([rows, tokens]), logits.device))
    row_penalties = np.array([draw.settings.repetition_penalty for draw in draws], np.float32)
    penalties = upload(row_penalties[rows], logits.device)
    scores = logits[index]
    logits[index] = torch.where(scores < 0, scores * penalties, scores / penalties)


def _bar_tokens(logits: Tensor, draws: Sequence[Draw]) -> None:
    """Set the logits of the tokens that a row's `allowed` bitmask forbids to -inf."""
    size = max(len(draw.allowed or b"") for draw in draws)
    if not size:
        return
    allows_all = b"\xff" * size
    joined = b"".join(draw.allowed or allows_all for draw in draws)
    packed = ~np.frombuffer(joined, np.uint8).reshape(len(draws), size)
    if logits.is_cpu:
        is_barred = torch.from_numpy(np.unpackbits(packed, 1, bitorder="little").view(bool))
    else:  # Unpack the bits on the device, so that only an eighth as many bytes are copied.
        bits = upload(1 << np.arange(8, dtype=np.uint8), logits.device)
        is_barred = (upload(packed, logits.device)[..., None] & bits).flatten(1).bool()
    logits.masked_fill_(is_barred[:, : logits.shape[1]], -torch.inf)


def _sample(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Sample each row's token with its temperature, `top_k`, `top_p` and `min_p`.

    A row with temperature 0 takes its most likely token. The result has the shape (rows,).
    """
    vocabulary = logits.shape[1]
    values = []
    nucleus_bounds = []
    for draw in draws:
        settings = draw.settings
        most_kept = min(settings.top_k or vocabulary, vocabulary)
        values.append((settings.temperature, settings.top_p, most_kept, settings.min_p))
        if settings.temperature and (settings.top_p < 1 or most_kept < vocabulary):
            nucleus_bounds.append(most_kept)
    # Each of the four has the shape (rows, 1).
    columns = upload(np.array(values, np.float32).T[..., None], logits.device)
    temperature, top_p, top_k, min_p = columns

    likeliest = _likeliest(logits)[:, None]
    peak = logits.gather(1, likeliest)
    # The weights are proportional to the probabilities, and each row's largest is 1.
    weights = logits.sub_(peak).div_(temperature.clamp(min=1e-30)).exp_()
    # Drop the tokens whose weight is below `floor`. The largest weight is 1, so `min_p` is itself
    # such a threshold.
    floor = min_p
    if nucleus_bounds:
        floor = floor.maximum(_least_kept(weights, top_p, top_k.long(), max(nucleus_bounds)))
    if nucleus_bounds or any(draw.settings.min_p for draw in draws):
        weights.masked_fill_(weights < floor, 0)
    return torch.where(temperature > 0, _race(weights, draws), likeliest)[:, 0]


def _least_kept(weights: Tensor, top_p: Tensor, top_k: Tensor, bound: int) -> Tensor:
    """Return the smallest weight in each row's nucleus, as a tensor of shape (rows, 1).

    `bound` is the largest `top_k` of the rows that have a nucleus, or the vocabulary size if one of
    them has no `top_k`.
    """
    vocabulary = weights.shape[1]
    # Sorting the whole vocabulary is slow on a CPU. So search the top `_NUCLEUS_GUESS` tokens
    # first, and do a full sort only for rows whose nucleus is larger. A GPU does not use this
    # shortcut, because checking for such rows would force a sync.
    tries_shortcut = weights.is_cpu and bound == vocabulary and vocabulary > _NUCLEUS_GUESS
    least, is_sure = _search_nucleus(
        weights, top_p, top_k, _NUCLEUS_GUESS if tries_shortcut else bound
    )
    if tries_shortcut and not is_sure.all():
        unsure = ~is_sure[:, 0]
        found, _ = _search_nucleus(weights[unsure], top_p[unsure], top_k[unsure], vocabulary)
        least[unsure] = found
    return least


def _search_nucleus(
    weights: Tensor, top_p: Tensor, top_k: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Look for the end of each row's nucleus among its `count` largest weights.

    Returns two tensors of shape (rows, 1): the smallest weight that is kept, and whether that value
    is reliable. It is not reliable if the nucleus may extend past those `count` weights.
    """
    vocabulary = weights.shape[1]
    ranked = weights.sort(1, descending=True) if count == vocabulary else weights.topk(count)
    largest = ranked.values
    sums = largest.cumsum(1)
    has_no_top_k = top_k == vocabulary
    last_by_top_k = top_k.clamp(max=count) - 1
    # Apply `top_p` after `top_k`: it is a fraction of the total weight that `top_k` keeps.
    total = torch.where(has_no_top_k, weights.sum(1, keepdim=True), sums.gather(1, last_by_top_k))
    last_by_top_p = torch.where(top_p < 1, torch.searchsorted(sums, top_p * total), vocabulary)
    least = largest.gather(1, last_by_top_p.minimum(last_by_top_k))
    keeps_all = (top_p == 1) & has_no_top_k
    is_sure = keeps_all | (top_k <= count) | (has_no_top_k & (last_by_top_p < count))
    return least.masked_fill(keeps_all, 0), is_sure


def _race(weights: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Sample a token for each row in proportion to its weights, as a tensor of shape (rows, 1).

    This is the exponential race, a form of the Gumbel-max trick: if each E[i] is drawn from Exp(1),
    then argmax(weight[i] / E[i]) is i with probability weight[i] / sum(weight).

    The vocabulary is split into about sqrt(vocabulary) groups. One race picks a group by its total
    weight, and a second picks a token within that group. This needs only 2 * sqrt(vocabulary)
    random numbers, and rounding errors can change the result only at a near tie.
    """
    vocabulary = weights.shape[1]
    side = math.isqrt(vocabulary - 1) + 1
    groups = F.pad(weights, (0, side * side - vocabulary)).view(-1, side, side)
    times = _exponentials(draws, 2 * side, weights.device)
    group = (groups.sum(2) / times[:, :side]).argmax(1, keepdim=True)
    members = groups.gather(1, group[..., None].expand(-1, 1, side))[:, 0]
    member = (members / times[:, side:]).argmax(1, keepdim=True)
    return group * side + member


def _exponentials(draws: Sequence[Draw], count: int, device: torch.device) -> Tensor:
    """Return Exp(1) random numbers of shape (rows, count), hashed from each row's key and step."""
    pairs = np.array([(draw.key, draw.step * _COUNTERS_PER_STEP) for draw in draws], np.int64)
    keys, counters = upload(pairs.T[..., None], device)
    bits = keys + (counters + torch.arange(count, device=device)) * _STRIDE
    for shift, multiplier in _SHIFTS_AND_MULTIPLIERS:
        bits = (bits ^ _unsigned_shift(bits, shift)) * multiplier
    uniform = _unsigned_shift(bits, 1).float() / 2.0**63
    # If u is uniform in (0, 1), then -log(1 - u) follows Exp(1). The clamp keeps the result
    # positive and finite in fp32.
    return -(-uniform.clamp(2.0**-63, 1 - 2.0**-24)).log1p()


def _unsigned_shift(bits: Tensor, shift: int) -> Tensor:
    """Shift 64-bit integers to the right, filling with zeros. torch's `>>` copies the sign."""
    return (bits >> shift) & (2 ** (64 - shift) - 1)
