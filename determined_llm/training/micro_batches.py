"""Distributes ("deals") a step's groups over the ranks, in micro-batches that fit in memory.

A step is the data of one optimizer update. A group is a set of sequences that must stay together,
such as a preference pair. A micro-batch is the input of one forward pass. Every rank has the whole
step and computes the same assignment, so no communication is needed.
"""

import bisect
import dataclasses
import functools
import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from accelerate.utils import gather_object
from accelerate.utils.memory import clear_device_cache

from determined_llm.forward import Forward
from determined_llm.forward.prefixes import RowSize, common_prefix, in_prefix_order
from determined_llm.forward.vision import Vision, pictures_of
from determined_llm.training.steps import Group, Step
from determined_llm.utils.errors import is_out_of_memory

T = TypeVar("T")


class Split(NamedTuple):
    """The limits by which a step is divided into ranks and micro-batches.

    They do not change what is learned, unless a loss term is computed over a whole micro-batch, as
    a mixture of experts' router loss and DPO's `aot` and `sft` losses are.
    """

    rank: int
    """This process's data-parallel rank, from 0 to `ranks - 1`."""
    ranks: int
    """The data-parallel size. Processes that run the same micro-batch together count as one."""
    max_examples: int
    """The most groups in one micro-batch."""
    max_tokens: int
    """The most tokens in one micro-batch. A group that is longer runs alone."""
    padded: bool
    """Whether micro-batches are padded, in which case padding counts towards `max_tokens`."""
    max_reuse: int = 0
    """If not 0, groups with a common prefix are put together, and the prefix counts only once.

    A micro-batch's sequences, counted in full, may then hold this many times `max_tokens`.
    """


class MicroBatch(NamedTuple):
    """The groups of one forward pass on this rank."""

    groups: list[Group]
    places: list[int]
    """The groups' indices in the step. A filler has none."""

    @property
    def is_filler(self) -> bool:
        """Whether this is a dummy, which a rank without work runs to take part in collectives.

        The result of a filler must be ignored.
        """
        return not self.places


def deal(step: Step, split: Split) -> list[MicroBatch]:
    """Return this rank's micro-batches. Every rank gets equally many, with fillers if need be."""
    batches = []
    for places in split_groups(step.groups, split)[split.rank]:
        groups = [step.groups[place] for place in places]
        if not groups:
            groups = [min(step.groups, key=lambda group: group.length)]
        batches.append(MicroBatch(groups, places))
    return batches


def split_groups(groups: Sequence[Group], split: Split) -> list[list[list[int]]]:
    """Assign groups to ranks and micro-batches as `split_step` does, but mind shared prefixes.

    Keeping groups with a common prefix together saves tokens, and balancing by length keeps ranks
    from waiting. This returns whichever of the two assignments is quicker.
    """
    by_length = split_step([group.length for group in groups], split)
    if not split.max_reuse:
        return by_length
    order = in_prefix_order([group.sequences[0] for group in groups])
    firsts = [groups[index].sequences[0] for index in order]
    overlaps = [0, *itertools.starmap(common_prefix, itertools.pairwise(firsts))]
    sizes = [RowSize.of(groups[index].sequences) for index in order]
    if not any(overlaps) and not any(size.repeated for size in sizes):
        return by_length

    @functools.cache
    def computed(members: tuple[int, ...]) -> int:
        return _row_size([groups[index] for index in members]).computed

    def duration(by_rank: list[list[list[int]]]) -> int:
        passes = zip(*by_rank, strict=True)
        return sum(max(computed(tuple(members)) for members in bins) for bins in passes)

    runs = _even_runs(sizes, overlaps, split)
    bins = [sorted(order[place] for place in run) for run in runs]
    by_prefix = _assign_bins(bins, lambda members: computed(tuple(members)), split.ranks)
    return min(by_length, by_prefix, key=duration)


def _row_size(groups: Sequence[Group]) -> RowSize:
    return RowSize.of([sequence for group in groups for sequence in group.sequences])


def _even_runs(sizes: list[RowSize], overlaps: list[int], split: Split) -> list[list[int]]:
    """Cut groups in prefix order into runs of similar size, for as few passes as possible.

    `overlaps` holds the length of the prefix that each group has in common with the one before.
    The number of runs is a multiple of the ranks, so some may be empty.
    """

    def runs_within(limit: int) -> list[list[int]]:
        runs = [[0]]
        size = sizes[0]
        for place in range(1, len(sizes)):
            size = size.joined(sizes[place], overlaps[place])
            if len(runs[-1]) == split.max_examples or size.load(split.max_reuse) > limit:
                runs.append([])
                size = sizes[place]
            runs[-1].append(place)
        return runs

    count = math.ceil(len(runs_within(split.max_tokens)) / split.ranks) * split.ranks
    limits = range(split.max_tokens)
    least = bisect.bisect_left(limits, True, key=lambda limit: len(runs_within(limit)) <= count)
    runs = runs_within(least)
    return runs + [[] for _ in range(count - len(runs))]


def split_step(lengths: Sequence[int], split: Split) -> list[list[list[int]]]:
    """Assign groups with these token counts to ranks and micro-batches.

    `result[rank][n]` lists the group indices of that rank's nth micro-batch. All ranks get equally
    many micro-batches, balanced by tokens. Some may be empty.
    """
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    min_bins = max(len(lengths) / split.max_examples, sum(lengths) / split.max_tokens)
    passes = math.ceil(min(min_bins, len(lengths)) / split.ranks)
    fill = _fill_padded_bins if split.padded else _fill_flat_bins
    while (bins := fill(longest_first, lengths, passes * split.ranks, split)) is None:
        passes += 1
    return _assign_bins(bins, lambda members: sum(lengths[index] for index in members), split.ranks)


def _assign_bins(
    bins: list[list[int]], tokens_in: Callable[[list[int]], int], ranks: int
) -> list[list[list[int]]]:
    """Return each rank's bins, in the order of its passes."""
    # Give each pass bins of similar size, because the ranks wait for each other. Reverse the order
    # in every other pass, so that no rank always gets the largest bin.
    bins = sorted(bins, key=tokens_in, reverse=True)
    by_rank: list[list[list[int]]] = [[] for _ in range(ranks)]
    for number in range(len(bins) // ranks):
        in_pass = bins[number * ranks : (number + 1) * ranks]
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
    """Bin groups of similar length together, to limit padding. Return None if they do not fit."""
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
    """Runs a function on this rank's micro-batches, retrying with smaller ones after an OOM."""

    model: torch.nn.Module
    """The model in training, without the wrapper that combines gradients."""
    forward: Forward
    training_split: Split
    validation_split: Split
    split_group: Callable[[Group, int], list[Group]]
    """The method's `split(group, max_tokens)`, which divides a group into smaller groups."""
    on_smaller_batches: Callable[[int], None] | None = None
    """Called with the new token limit before each retry. If None, an OOM error is re-raised."""
    visions: list[Vision] = dataclasses.field(default_factory=list)
    """With pictures, the model's tower and any teacher's. They are told what this rank needs."""
    coming: Step | None = None
    """The step after the one that runs, if it is known. Its pictures are decoded ahead too."""

    def split_of(self, step: Step) -> Split:
        """Return how this step is divided, which differs between training and validation."""
        return self.training_split if step.is_training else self.validation_split

    def run(self, step: Step, work: Callable[[list[MicroBatch]], T]) -> T:
        """Split the step into micro-batches, and return `work(this rank's micro-batches)`.

        After an out-of-memory (OOM) error, the gradients are cleared and `work` is called again.
        The new token limit is half the size of the largest micro-batch that can be divided, and
        later steps keep it. The error is re-raised if `on_smaller_batches` is None or no
        micro-batch can be divided. All ranks must call this method.
        """
        while True:
            batches = deal(step, self.split_of(step))
            self._expect_pictures(batches)
            try:
                return work(batches)
            except (MemoryError, RuntimeError) as error:
                largest = self._largest_divisible(batches, self.split_of(step))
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

    def _expect_pictures(self, batches: list[MicroBatch]) -> None:
        if not self.visions:
            return
        if self.coming:
            batches = batches + deal(self.coming, self.split_of(self.coming))
        groups = [group for batch in batches for group in batch.groups]
        pictures = pictures_of(each for group in groups for each in group.sequences)
        for vision in self.visions:
            vision.expect(pictures)

    def _largest_divisible(self, batches: list[MicroBatch], split: Split) -> int:
        """Return the tokens of the largest micro-batch that can be made smaller, or else 0."""
        largest = 0
        for groups, _ in batches:
            if len(groups) > 1 or len(self.split_group(groups[0], 0)) > 1:
                tokens = sum(group.length for group in groups)
                if split.max_reuse:
                    tokens = min(tokens, _row_size(groups).load(split.max_reuse))
                largest = max(largest, tokens)
        return largest

    def limit_reuse(self, max_reuse: int) -> None:
        """Lower `Split.max_reuse` for a second model, which runs on the same micro-batches."""

        def limited(split: Split) -> Split:
            return split._replace(max_reuse=min(split.max_reuse, max_reuse))

        self.training_split = limited(self.training_split)
        self.validation_split = limited(self.validation_split)

    @torch.no_grad()
    def map_groups(self, step: Step, compute: Callable[[list[Group], Forward], list[T]]) -> list[T]:
        """Return `compute`'s value for each group in order, gathered from all ranks.

        It runs in eval mode without gradients. See `TrainingContext.map_groups`.
        """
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
