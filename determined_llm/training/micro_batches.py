"""Deals a step's groups to the ranks, and to micro-batches that fit in memory.

A micro-batch is what one forward pass runs. Every rank has the whole step and computes the same
deal, so the ranks need not talk to agree on it.
"""

import dataclasses
import heapq
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from accelerate.utils import gather_object
from accelerate.utils.memory import clear_device_cache

from determined_llm.forward import Forward
from determined_llm.training.steps import Group, Step
from determined_llm.utils.errors import is_out_of_memory

T = TypeVar("T")


class Split(NamedTuple):
    """How a step is divided into micro-batches. None of this changes what is learned."""

    rank: int
    """This process's place among `ranks`."""
    ranks: int
    """How many ranks get different data. Processes that run a micro-batch together count once."""
    max_examples: int
    """The most groups in one micro-batch."""
    max_tokens: int
    """The most tokens in one micro-batch. A group that is longer runs alone."""
    padded: bool
    """Whether a micro-batch is padded to its longest sequence, so that padding counts too."""


class MicroBatch(NamedTuple):
    """The groups of one forward pass on this rank."""

    groups: list[Group]
    places: list[int]
    """The groups' indices in the step. A filler has none."""

    @property
    def is_filler(self) -> bool:
        """Whether the pass must not count. A rank without work runs one to join the collectives."""
        return not self.places


def deal(step: Step, split: Split) -> list[MicroBatch]:
    """Return this rank's micro-batches. Every rank gets equally many, with fillers if need be."""
    batches = []
    for places in split_step([group.length for group in step.groups], split)[split.rank]:
        groups = [step.groups[place] for place in places]
        if not groups:
            groups = [min(step.groups, key=lambda group: group.length)]
        batches.append(MicroBatch(groups, places))
    return batches


def split_step(lengths: Sequence[int], split: Split) -> list[list[list[int]]]:
    """Divide groups of these lengths. `result[rank][pass]` lists one micro-batch's indices.

    All ranks get equally many micro-batches, of about equal tokens. Some may be empty.
    """
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    least_bins = max(len(lengths) / split.max_examples, sum(lengths) / split.max_tokens)
    passes = math.ceil(min(least_bins, len(lengths)) / split.ranks)
    fill = _fill_padded_bins if split.padded else _fill_flat_bins
    while (bins := fill(longest_first, lengths, passes * split.ranks, split)) is None:
        passes += 1

    # Ranks wait for each other, so each pass takes bins of like size, dealt back and forth.
    bins.sort(key=lambda members: -sum(lengths[index] for index in members))
    by_rank: list[list[list[int]]] = [[] for _ in range(split.ranks)]
    for number in range(passes):
        in_pass = bins[number * split.ranks : (number + 1) * split.ranks]
        if number % 2:
            in_pass.reverse()
        for batches, members in zip(by_rank, in_pass, strict=True):
            batches.append(sorted(members))
    return by_rank


def _fill_flat_bins(
    longest_first: list[int], lengths: Sequence[int], count: int, split: Split
) -> list[list[int]] | None:
    """Put each group into the emptiest of `count` bins. Return None if they do not all fit."""
    bins: list[list[int]] = [[] for _ in range(count)]
    with_room = [(0, number) for number in range(count)]  # A heap of (tokens so far, bin).
    for index in longest_first:
        tokens, number = heapq.heappop(with_room)
        if tokens and tokens + lengths[index] > split.max_tokens:
            return None
        bins[number].append(index)
        if len(bins[number]) < split.max_examples:
            heapq.heappush(with_room, (tokens + lengths[index], number))
    return bins


def _fill_padded_bins(
    longest_first: list[int], lengths: Sequence[int], count: int, split: Split
) -> list[list[int]] | None:
    """Put groups of like length together, to pad little. Return None if they do not all fit."""
    bins = []
    rest = longest_first
    for bins_left in range(count, 0, -1):
        fitting = max(1, split.max_tokens // lengths[rest[0]]) if rest else 0
        size = min(fitting, split.max_examples, math.ceil(len(rest) / bins_left))
        bins.append(rest[:size])
        rest = rest[size:]
    return None if rest else bins


@dataclasses.dataclass
class StepRunner:
    """Runs work on this rank's micro-batches of a step, and on smaller ones if memory runs out."""

    model: torch.nn.Module
    """The model in training, without the wrapper that combines gradients."""
    forward: Forward
    training_split: Split
    validation_split: Split
    split_group: Callable[[Group, int], list[Group]]
    """The method's `split`, which cuts a group into parts of at most so many tokens."""
    on_smaller_batches: Callable[[int], None] | None = None
    """It is told each new limit of tokens. Without it, running out of memory ends the job."""

    def split_of(self, step: Step) -> Split:
        """Return how this step is divided, which differs between training and validation."""
        return self.training_split if step.is_training else self.validation_split

    def run(self, step: Step, work: Callable[[list[MicroBatch]], T]) -> T:
        """Deal the step, and return what `work` gives for this rank's micro-batches.

        If memory runs out, the gradients are dropped and `work` is called again, with
        micro-batches of half the size. Later steps keep that size. All ranks must call it.
        """
        while True:
            batches = deal(step, self.split_of(step))
            try:
                return work(batches)
            except (MemoryError, RuntimeError) as error:
                largest = self._largest_divisible(batches)
                if not (self.on_smaller_batches and is_out_of_memory(error) and largest):
                    raise
            # This is outside the `except` block, whose traceback keeps the pass's tensors alive.
            self.model.zero_grad()
            clear_device_cache(garbage_collection=True)
            max_tokens = largest // 2
            self.training_split = self.training_split._replace(max_tokens=max_tokens)
            self.validation_split = self.validation_split._replace(max_tokens=max_tokens)
            parts = []
            for group in step.groups:
                parts += self.split_group(group, max_tokens)
            step = step._replace(groups=parts)
            self.on_smaller_batches(max_tokens)

    def _largest_divisible(self, batches: list[MicroBatch]) -> int:
        """Return the tokens of the largest micro-batch that can be made smaller, or else 0."""
        sizes = [
            sum(group.length for group in groups)
            for groups, _ in batches
            if len(groups) > 1 or len(self.split_group(groups[0], 0)) > 1
        ]
        return max(sizes, default=0)

    @torch.no_grad()
    def map_groups(self, step: Step, compute: Callable[[list[Group], Forward], list[T]]) -> list[T]:
        """Return a value for each group, as `TrainingContext.map_groups` describes."""
        self.forward.model = self.model.eval()

        def work(batches: list[MicroBatch]) -> list[tuple[int, T]]:
            placed: list[tuple[int, T]] = []
            for batch in batches:
                values = compute(batch.groups, self.forward)
                if not batch.is_filler:
                    placed += zip(batch.places, values, strict=True)
            return placed

        by_place = dict(gather_object(self.run(step, work)))
        return [by_place[place] for place in sorted(by_place)]
