"""A step is a fixed set of examples. Here it is split over ranks and micro-batches."""

import dataclasses
import heapq
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from determined_llm.callback.metrics import TOKEN_COUNT_KEY
from determined_llm.data.encoding import Example
from determined_llm.data.order import epoch_counts, epoch_order
from determined_llm.data.prepared import NamedPart
from determined_llm.forward.batches import flat_inputs


@dataclasses.dataclass(frozen=True)
class Split:
    """How a step is divided. None of this changes what is learned."""

    rank: int
    ranks: int
    max_examples: int
    max_tokens: int
    pad: Callable[[Sequence[Example]], dict[str, Any]] | None = None
    """Makes a padded micro-batch. Without it, examples lie end to end."""
    counts_tokens: bool = True
    """False on the further ranks of a tensor-parallel group, which get the same batches."""


def split_step(lengths: Sequence[int], split: Split) -> list[list[list[int]]]:
    """For each rank, the example indices of each micro-batch.

    All ranks get as many micro-batches, of about equal tokens. Some may be empty.
    """
    by_length = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    needed = max(len(lengths) / split.max_examples, sum(lengths) / split.max_tokens)
    passes = math.ceil(min(needed, len(lengths)) / split.ranks)
    deal = _deal_padded if split.pad else _deal_flat
    while (bins := deal(by_length, lengths, passes * split.ranks, split)) is None:
        passes += 1
    # Ranks wait for each other, so each pass takes bins of like size, dealt back and forth.
    bins.sort(key=lambda members: -sum(lengths[index] for index in members))
    rounds = [bins[start : start + split.ranks] for start in range(0, len(bins), split.ranks)]
    rounds[1::2] = [batches[::-1] for batches in rounds[1::2]]
    return [[sorted(batches[rank]) for batches in rounds] for rank in range(split.ranks)]


def _deal_flat(
    by_length: list[int], lengths: Sequence[int], count: int, split: Split
) -> list[list[int]] | None:
    bins: list[list[int]] = [[] for _ in range(count)]
    with_room = [(0, number) for number in range(count)]
    for index in by_length:
        tokens, number = heapq.heappop(with_room)
        if tokens and tokens + lengths[index] > split.max_tokens:
            return None
        bins[number].append(index)
        if len(bins[number]) < split.max_examples:
            heapq.heappush(with_room, (tokens + lengths[index], number))
    return bins


def _deal_padded(
    by_length: list[int], lengths: Sequence[int], count: int, split: Split
) -> list[list[int]] | None:
    """Neighbours in length go together, which keeps padding low."""
    bins, rest = [], by_length
    for left in range(count, 0, -1):
        fits = max(1, split.max_tokens // lengths[rest[0]]) if rest else 0
        size = min(fits, split.max_examples, math.ceil(len(rest) / left))
        bins.append(rest[:size])
        rest = rest[size:]
    return None if rest else bins


class Steps(torch.utils.data.Dataset[dict[str, Any]]):
    """This rank's share of each step of an epoch. Any step can be built without the others."""

    def __init__(
        self,
        sources: Sequence[NamedPart],
        batch_size: int,
        split: Split,
        seed: int | None = None,
        shuffle: bool = False,
        drop_last: bool = False,
        pairs: bool = False,
    ) -> None:
        self._parts = [source.part for source in sources]
        self._sizes = [len(part) for part in self._parts]
        self._starts = np.cumsum([0, *self._sizes])
        self._lengths = np.concatenate([part.lengths for part in self._parts])
        self._pairs = pairs
        labelled = np.concatenate([part.labelled for part in self._parts])
        self._weights = np.ones_like(labelled) if pairs else labelled
        self._counts = epoch_counts(self._sizes, [source.weight for source in sources])
        self._batch_size = batch_size
        self.split = split
        self._seed = seed or 0
        self._shuffle = shuffle
        self.examples = sum(self._counts)
        self._steps = steps_per_epoch(sources, batch_size, drop_last)
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        self._order = epoch_order(self._sizes, self._counts, epoch, self._seed, self._shuffle)

    def __len__(self) -> int:
        return self._steps

    def tokens_in(self, steps: int) -> int:
        """How many tokens the first `steps` steps hold, on all ranks together."""
        total = 0
        for epoch in range(math.ceil(steps / self._steps)):
            order = epoch_order(self._sizes, self._counts, epoch, self._seed, self._shuffle)
            taken = min(steps - epoch * self._steps, self._steps) * self._batch_size
            total += int(self._lengths[order[:taken]].sum())
        return total

    def __getitem__(self, step: int) -> dict[str, Any]:
        members = self._order[step * self._batch_size : (step + 1) * self._batch_size]
        lengths, split = self._lengths[members], self.split
        # A rank with nothing to do must join the pass all the same, with no weight.
        filler = self._example(members[lengths.argmin()])
        if not self._pairs:
            filler = Example(filler.input_ids[:2], filler.input_ids[:2])
        collate = split.pad or flat_inputs
        mine = [members[indices] for indices in split_step(lengths.tolist(), split)[split.rank]]
        micro_batches = [
            {
                "inputs": collate([self._example(index) for index in indices] or [filler]),
                "weight": int(self._weights[indices].sum()),
            }
            for indices in mine
        ]
        tokens = sum(int(self._lengths[indices].sum()) for indices in mine)
        return {
            "micro_batches": micro_batches,
            "weight": int(self._weights[members].sum()),
            TOKEN_COUNT_KEY: tokens * split.counts_tokens,
        }

    def _example(self, index: int) -> Example:
        source = int(np.searchsorted(self._starts, index, side="right")) - 1
        return self._parts[source][int(index - self._starts[source])]


def steps_per_epoch(sources: Sequence[NamedPart], batch_size: int, drop_last: bool) -> int:
    examples = sum(epoch_counts([len(s.part) for s in sources], [s.weight for s in sources]))
    return examples // batch_size if drop_last else math.ceil(examples / batch_size)
