"""A step is the fixed set of examples of one optimizer update. This module builds the steps.

A "method" is a training objective, such as SFT or DPO. A "source" is one dataset of the mixture,
and its `part` holds its tokenized examples, stored in shards.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from transformers import TrainingArguments

from determined_llm.data.tokens.order import WindowedOrder, epoch_counts, epoch_order, is_large
from determined_llm.data.tokens.prepared import NamedPart
from determined_llm.rendering.example import Example
from determined_llm.rendering.records import IGNORE
from determined_llm.training.metrics import Mean

Prepared = TypeVar("Prepared")


def count_labelled(example: Example) -> int:
    """Return how many of an example's tokens are predicted. The first token never is."""
    return int(np.count_nonzero(example.labels[1:] != IGNORE))


class Group(NamedTuple, Generic[Prepared]):
    """Sequences that must share a micro-batch: one example, a pair, or answers to one prompt."""

    sequences: list[Example]
    weight: int
    """The group's contribution to the divisor of the step's loss, such as its labelled tokens."""
    prepared: Prepared = None  # type: ignore[assignment]
    """Data for the loss, such as reference scores, set by `Method.group` or `Method.prepare`."""
    shared: int = 0
    """The number of tokens that a pass skips, as they repeat the first sequence's prefix."""

    @property
    def length(self) -> int:
        """The number of tokens that a pass computes for this group."""
        return sum(len(sequence.input_ids) for sequence in self.sequences) - self.shared


class Step(NamedTuple, Generic[Prepared]):
    """All groups of one optimizer update, or of one batch of validation. All ranks have it."""

    groups: list[Group[Prepared]]
    is_training: bool
    skipped: Sequence[Group[Prepared]] = ()
    """Groups that count in the divisor but add nothing to the loss, and so are not run."""
    metrics: Mapping[str, Mean] = {}
    """Metrics of the whole step, computed by `Method.prepare`."""

    @property
    def weight(self) -> int:
        """The divisor of the step's loss: the sum of all groups' weights, and at least 1."""
        return max(sum(group.weight for group in (*self.groups, *self.skipped)), 1)

    @property
    def token_count(self) -> int:
        """The tokens of all groups, also the skipped ones. The metric `tokens` adds these up."""
        return sum(group.length for group in (*self.groups, *self.skipped))


class _StoredAt(NamedTuple):
    """Where an example is stored."""

    source: int
    row: int
    coming_shard: int
    """The source's shard that will be read soon, so that its download can begin."""


class Steps(torch.utils.data.Dataset[Step]):
    """A dataset whose items are the steps of one epoch. Random access lets a resume skip ahead."""

    def __init__(
        self,
        group: Callable[[Example, int], Group],
        sources: Sequence[NamedPart],
        batch_size: int,
        args: TrainingArguments | None = None,
        repeats: int = 1,
    ) -> None:
        """Order the examples for epoch 0.

        Args:
            group: The method's `group`, which gets each example and its count of labelled tokens.
            sources: The prepared data, which is mixed by each source's weight.
            batch_size: The number of examples in a step, over all ranks.
            args: For training, the arguments that give the seed, and say whether to shuffle and
                whether to drop an incomplete last step. If None, the steps are unshuffled
                validation steps.
            repeats: How many steps in a row hold the same examples.
        """
        self.batch_size = batch_size
        self._group = group
        self._repeats = repeats
        self._is_training = args is not None
        self._seed = 0
        self._shuffle = False
        drops_last = False
        if args is not None:
            self._seed = args.seed if args.data_seed is None else args.data_seed
            self._shuffle = args.train_sampling_strategy == "random"
            drops_last = args.dataloader_drop_last

        self._parts = [source.part for source in sources]
        self._sizes = [len(part) for part in self._parts]
        self._starts = np.cumsum([0, *self._sizes])
        self._counts = epoch_counts(self._sizes, [source.weight for source in sources])
        self.examples = sum(self._counts)
        """The number of examples in an epoch."""
        rounded = math.floor if drops_last else math.ceil
        self._distinct_steps = rounded(self.examples / batch_size)

        # Shuffle a large corpus a few shards at a time, so that no rank has to hold a permutation
        # of all of its examples.
        self._windowed: WindowedOrder | None = None
        shard_sizes = [part.shard_sizes for part in self._parts]
        if is_large(shard_sizes):
            self._windowed = WindowedOrder(shard_sizes, self._counts, self._seed, self._shuffle)
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Put the examples in the order of this epoch. The Trainer calls it as each one begins."""
        self._epoch = epoch
        if not self._windowed:
            self._order = self._order_of(epoch)

    def _order_of(self, epoch: int) -> np.ndarray:
        return epoch_order(self._sizes, self._counts, epoch, self._seed, self._shuffle)

    def __len__(self) -> int:
        return self._distinct_steps * self._repeats

    def stored_examples(self, first: int, stride: int) -> Iterator[Example]:
        """Yield the examples `[first::stride]` of each source, in storage order."""
        for part in self._parts:
            for index in range(first, len(part), stride):
                yield part[index]

    def tokens_in(self, steps: int) -> int:
        """Return the tokens in a run's first `steps` steps. A large corpus gives an estimate."""
        if self._windowed:
            sources = zip(self._parts, self._counts, strict=True)
            epoch_tokens = sum(part.sizes()["tokens"] * n / len(part) for part, n in sources)
            return round(epoch_tokens * steps / self._distinct_steps)
        lengths = np.concatenate([part.lengths for part in self._parts])
        total = 0
        for epoch in range(math.ceil(steps / self._distinct_steps)):
            steps_in_epoch = min(steps - epoch * self._distinct_steps, self._distinct_steps)
            taken = self._order_of(epoch)[: steps_in_epoch * self.batch_size]
            total += int(lengths[taken].sum())
        return total

    def __getitem__(self, number: int) -> Step:
        """Return the step with this number in the current epoch, counted from 0."""
        start = number // self._repeats * self.batch_size
        places = range(self.examples)[start : start + self.batch_size]
        locations = [self._locate(place) for place in places]
        coming_shards = {each.source: each.coming_shard for each in locations}
        for source, coming_shard in coming_shards.items():
            rows = [each.row for each in locations if each.source == source]
            self._parts[source].fetch(rows, coming_shard)
        examples = [self._parts[each.source][each.row] for each in locations]
        groups = [self._group(example, count_labelled(example)) for example in examples]
        return Step(groups, self._is_training)

    def _locate(self, place: int) -> _StoredAt:
        """Return where the example at position `place` of the current epoch's order is stored."""
        if self._windowed:
            return _StoredAt(*self._windowed.find(self._epoch, place))
        index = self._order[place]
        source = int(np.searchsorted(self._starts, index, side="right")) - 1
        return _StoredAt(source, row=int(index - self._starts[source]), coming_shard=0)
