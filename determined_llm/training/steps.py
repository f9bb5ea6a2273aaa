"""A step is a fixed set of examples. Here it is split over ranks and micro-batches."""

import heapq
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from transformers import TrainingArguments

from determined_llm.data.tokens.encoding import IGNORE
from determined_llm.data.tokens.order import WindowedOrder, epoch_counts, epoch_order, is_large
from determined_llm.data.tokens.prepared import NamedPart
from determined_llm.rendering.example import Example


def count_labelled(example: Example) -> int:
    """The tokens that are predicted, which the first never is."""
    return int(np.count_nonzero(example.labels[1:] != IGNORE))


class Group(NamedTuple):
    """Sequences that must share a micro-batch: one example, or a pair."""

    sequences: list[Example]
    weight: int
    """What it adds to the divisor of the step's loss."""
    prepared: object = None
    """Whatever `Method.group` or `Method.prepare` found out about it."""
    shared: int = 0
    """Tokens that its sequences repeat, and that are computed once."""

    @property
    def length(self) -> int:
        return sum(len(sequence.input_ids) for sequence in self.sequences) - self.shared


class Step(NamedTuple):
    """The same on all ranks."""

    groups: list[Group]
    is_training: bool
    skipped: Sequence[Group] = ()
    """Those that count, but add nothing to the loss, and so are not run."""
    sums: Mapping[str, float] = {}
    """Metrics that `Method.prepare` has added up."""

    @property
    def weight(self) -> int:
        return max(sum(group.weight for group in (*self.groups, *self.skipped)), 1)

    @property
    def token_count(self) -> int:
        return sum(group.length for group in (*self.groups, *self.skipped))

    def select(self, members: list[int]) -> list[Group]:
        """A rank with nothing to do must join the pass all the same, so it gets a filler."""
        return [self.groups[i] for i in members] or [min(self.groups, key=lambda g: g.length)]


class Split(NamedTuple):
    """How a step is divided. None of this changes what is learned."""

    rank: int
    ranks: int
    max_examples: int
    max_tokens: int
    padded: bool


def deal(step: Step, split: Split) -> list[list[int]]:
    """The members of each of this rank's micro-batches."""
    return split_step([group.length for group in step.groups], split)[split.rank]


def split_step(lengths: Sequence[int], split: Split) -> list[list[list[int]]]:
    """For each rank, the example indices of each micro-batch.

    All ranks get as many micro-batches, of about equal tokens. Some may be empty.
    """
    by_length = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    needed = max(len(lengths) / split.max_examples, sum(lengths) / split.max_tokens)
    passes = math.ceil(min(needed, len(lengths)) / split.ranks)
    fill = _deal_padded if split.padded else _deal_flat
    while (bins := fill(by_length, lengths, passes * split.ranks, split)) is None:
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


class Steps(torch.utils.data.Dataset[Step]):
    """The steps of an epoch. Any one can be built without the others. Validation has no `args`."""

    def __init__(
        self,
        group: Callable[[Example, int], Group],
        sources: Sequence[NamedPart],
        batch_size: int,
        args: TrainingArguments | None = None,
        repeats: int = 1,
    ) -> None:
        """With `repeats`, so many steps in a row hold the same examples."""
        self._repeats = repeats
        self._group, self._parts = group, [source.part for source in sources]
        self._sizes = [len(part) for part in self._parts]
        self._starts = np.cumsum([0, *self._sizes])
        self._counts = epoch_counts(self._sizes, [source.weight for source in sources])
        self._is_training = args is not None
        self._seed = (args.seed if args.data_seed is None else args.data_seed) if args else 0
        self._shuffle = bool(args and args.train_sampling_strategy == "random")
        self.batch_size, self.examples = batch_size, sum(self._counts)
        rounded = math.floor if args and args.dataloader_drop_last else math.ceil
        self._steps = rounded(self.examples / batch_size)
        shards, self._windowed = [part.shard_sizes for part in self._parts], None
        if is_large(shards):
            self._windowed = WindowedOrder(shards, self._counts, self._seed, self._shuffle)
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if not self._windowed:
            self._order = epoch_order(self._sizes, self._counts, epoch, self._seed, self._shuffle)

    def __len__(self) -> int:
        return self._steps * self._repeats

    def stored_examples(self, first: int, stride: int) -> Iterator[Example]:
        """Yield every `stride`th example of each source, in the order in which they are stored."""
        for part in self._parts:
            yield from (part[index] for index in range(first, len(part), stride))

    def tokens_in(self, steps: int) -> int:
        """How many tokens the first `steps` steps hold. Of a large corpus, how many on average."""
        if self._windowed:
            sources = zip(self._parts, self._counts, strict=True)
            epoch_tokens = sum(part.sizes()["tokens"] * n / len(part) for part, n in sources)
            return round(epoch_tokens * steps / self._steps)
        total, lengths = 0, np.concatenate([part.lengths for part in self._parts])
        for epoch in range(math.ceil(steps / self._steps)):
            order = epoch_order(self._sizes, self._counts, epoch, self._seed, self._shuffle)
            taken = min(steps - epoch * self._steps, self._steps) * self.batch_size
            total += int(lengths[order[:taken]].sum())
        return total

    def __getitem__(self, step: int) -> Step:
        step //= self._repeats
        places = range(self.examples)[step * self.batch_size : (step + 1) * self.batch_size]
        found = [self._find(place) for place in places]
        for source, coming_shard in {source: coming for source, _, coming in found}.items():
            self._parts[source].fetch((row for s, row, _ in found if s == source), coming_shard)
        examples = (self._parts[source][row] for source, row, _ in found)
        groups = [self._group(example, count_labelled(example)) for example in examples]
        return Step(groups, self._is_training)

    def _find(self, place: int) -> tuple[int, int, int]:
        if self._windowed:
            return self._windowed.find(self._epoch, place)
        index = self._order[place]
        source = int(np.searchsorted(self._starts, index, side="right")) - 1
        return source, int(index - self._starts[source]), 0
