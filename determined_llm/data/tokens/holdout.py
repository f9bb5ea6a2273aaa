"""Chooses the validation rows. Rows that share a prompt stay on one side, in all sources.

The rows with the smallest content keys are asked first, so the choice survives reordering and new
seeds. Each takes along the widest group of rows that shares a prompt with it and still fits. So a
greeting with which most chats open does not hold them together, and their next turn does.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import numpy as np

_USUAL_SHARE = 0.05
_USUAL_MOST = 200
_SPARE_CANDIDATES = 256

Candidate = Sequence[int]
"""The keys of an example's groups, from the widest to that of its exact copies."""


def wanted_rows(rows: int, share: float | None) -> int:
    return round(rows * share if share else min(rows * _USUAL_SHARE, _USUAL_MOST))


@dataclasses.dataclass
class Groups:
    """The groups to which some examples belong."""

    content: np.ndarray
    """Each example's content key."""
    prompts: np.ndarray
    """The prompt keys of all the examples, one example after another."""
    owners: np.ndarray
    """For each of those keys, its example's number."""

    def candidates(self, share: float | None) -> list[Candidate]:
        """The examples to ask first. Keys are spread evenly, so each shard needs few of them."""
        most = int(1.1 * wanted_rows(len(self.content), share)) + _SPARE_CANDIDATES
        keys, examples = np.unique(self.content, return_index=True)
        starts = np.searchsorted(self.owners, examples[:most], side="left")
        ends = np.searchsorted(self.owners, examples[:most], side="right")
        return [
            [*self.prompts[start:end].tolist(), key]
            for start, end, key in zip(starts, ends, keys[:most].tolist(), strict=True)
        ]

    def sizes(self, keys: Collection[int]) -> dict[int, int]:
        """How many of the examples are in each of these groups, where any are."""
        members, groups = self._members(keys)
        once_each = np.unique(np.stack([groups, members.astype(np.uint64)]), axis=1)
        found, counts = np.unique(once_each[0], return_counts=True)
        return dict(zip(found.tolist(), counts.tolist(), strict=True))

    def are_in(self, keys: Collection[int]) -> np.ndarray:
        """Mark the examples that are in any of these groups."""
        marked = np.zeros(len(self.content), bool)
        marked[self._members(keys)[0]] = True
        return marked

    def _members(self, keys: Collection[int]) -> tuple[np.ndarray, np.ndarray]:
        groups = np.concatenate([self.prompts, self.content])
        owners = np.concatenate([self.owners, np.arange(len(self.content))])
        is_asked = np.isin(groups, np.fromiter(keys, np.uint64))
        return owners[is_asked], groups[is_asked]


@dataclasses.dataclass
class Pool:
    """What the choice needs to know of one source."""

    examples: int
    candidates: list[Candidate]
    sizes: Mapping[int, int]
    """How many examples each group has here, for the candidates of all sources."""


def choose_groups(pools: Sequence[Pool], share: float | None) -> set[int]:
    """Return the keys of the groups to hold out. Every source keeps an example to train on."""
    held: set[int] = set()
    for pool in pools:
        held |= _choose_for(pool, pools, share)
    for pool in pools:
        is_emptied = all(held.intersection(candidate) for candidate in pool.candidates)
        if is_emptied and pool.candidates:
            held.difference_update(max(pool.candidates, key=lambda candidate: candidate[-1]))
    return held


def _choose_for(pool: Pool, pools: Sequence[Pool], share: float | None) -> set[int]:
    def size(key: int) -> int:
        return max(each.sizes.get(key, 0) for each in pools)

    def is_whole_source(key: int) -> bool:
        return any(each.sizes.get(key) == each.examples for each in pools)

    wanted = wanted_rows(pool.examples, share)
    held: set[int] = set()
    too_large: list[int] = []
    taken = 0
    for *prompts, content in sorted(pool.candidates, key=lambda candidate: candidate[-1]):
        if held.intersection([*prompts, content]):
            continue
        # Rows that all have one prompt can only be told apart by their replies.
        keys = [key for key in prompts if not is_whole_source(key)] or [content]
        fitting = next((key for key in keys if size(key) <= wanted), None)
        if fitting is None:
            too_large.append(keys[-1])
            continue
        taken += pool.sizes[fitting]
        if taken > wanted:
            break
        held.add(fitting)
    if not held and too_large:
        held.add(min(too_large, key=size))
    return held


def held_out(sources: Sequence[Groups], share: float | None) -> list[np.ndarray]:
    """Mark the validation examples of each source."""
    candidates = [source.candidates(share) for source in sources]
    keys = {key for each in candidates for candidate in each for key in candidate}
    pools = [
        Pool(len(source.content), each, source.sizes(keys))
        for source, each in zip(sources, candidates, strict=True)
    ]
    held = choose_groups(pools, share)
    return [source.are_in(held) for source in sources]
