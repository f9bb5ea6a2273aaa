"""Which examples each epoch holds, and in what order. It depends on the seed and epoch alone."""

from collections.abc import Sequence

import numpy as np
import torch


def epoch_counts(sizes: Sequence[int], weights: Sequence[float | None]) -> list[int]:
    """How many examples of each source an epoch holds. It is as long as the sources together."""
    if None in weights:
        return list(sizes)
    shares = np.array(weights, float)
    total = sum(size for size, share in zip(sizes, shares, strict=True) if share)
    ends = np.round(np.cumsum(shares) / shares.sum() * total).astype(int)
    return [int(count) for count in np.diff(ends, prepend=0)]


def epoch_order(
    sizes: Sequence[int], counts: Sequence[int], epoch: int, seed: int, shuffle: bool
) -> np.ndarray:
    """Indices into the sources laid end to end."""
    offsets = np.cumsum([0, *sizes])
    order = np.concatenate(
        [
            offsets[source] + _draw(size, count, epoch, [seed, source], shuffle)
            for source, (size, count) in enumerate(zip(sizes, counts, strict=True))
        ]
    )
    if not shuffle:
        return order
    # The Trainer's own shuffle, so that one source is seen in the order that a plain script sees.
    generator = torch.Generator().manual_seed(seed + epoch)
    return np.asarray(order[torch.randperm(len(order), generator=generator).numpy()])


def _draw(size: int, count: int, epoch: int, seed: list[int], shuffle: bool) -> np.ndarray:
    """A source goes on where the last epoch left it, and repeats only once all of it was seen."""
    if count in (0, size):
        return np.arange(count)
    start = epoch * count
    passes = [
        np.random.default_rng([*seed, number]).permutation(size) if shuffle else np.arange(size)
        for number in range(start // size, (start + count - 1) // size + 1)
    ]
    return np.concatenate(passes)[start % size : start % size + count]
