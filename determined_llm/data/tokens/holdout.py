"""Chooses the validation rows, so that rows with the same prompt land in the same split.

This holds across all sources. An example has *keys*, which are hashes: one *content key* of the
whole row, and *prompt keys* of the conversation before each reply. The examples that share a key
are a *group*, and only whole groups are held out.

Examples are tried in order of their content keys, so the choice does not depend on row order or on
a seed. For each one, the broadest of its groups that is no larger than the wanted number of rows is
held out. Example: if most chats begin with the same greeting, the greeting's group is too large, so
the chats are grouped by their next turn instead.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import numpy as np

_USUAL_SHARE = 0.05
_USUAL_MOST = 200
_SPARE_CANDIDATES = 256

Candidate = Sequence[int]
"""The keys of an example that may be held out: prompt keys, broadest first, then content key."""


def wanted_rows(rows: int, share: float | None) -> int:
    """Return how many rows to hold out: `rows * share`, or by default `min(5% of rows, 200)`."""
    return round(rows * share if share else min(rows * _USUAL_SHARE, _USUAL_MOST))


@dataclasses.dataclass
class Groups:
    """The keys of some examples, which say to which groups each belongs."""

    content: np.ndarray
    """Each example's content key, with shape `(examples,)`."""
    prompts: np.ndarray
    """The prompt keys of all the examples, one example after another."""
    owners: np.ndarray
    """For each entry of `prompts`, the index of the example that it belongs to."""

    def candidates(self, share: float | None) -> list[Candidate]:
        """Return the examples with the smallest content keys, somewhat more than `share` needs.

        Hashes are uniformly distributed. So if this is called for each shard of a source, the
        results together include the examples with the smallest keys in the whole source.
        """
        most = int(1.1 * wanted_rows(len(self.content), share)) + _SPARE_CANDIDATES
        keys, examples = np.unique(self.content, return_index=True)
        starts = np.searchsorted(self.owners, examples[:most], side="left")
        ends = np.searchsorted(self.owners, examples[:most], side="right")
        return [
            [*self.prompts[start:end].tolist(), key]
            for start, end, key in zip(starts, ends, keys[:most].tolist(), strict=True)
        ]

    def sizes(self, keys: Collection[int]) -> dict[int, int]:
        """Map each of `keys` to the number of examples that have it, omitting keys with none."""
        members, groups = self._members(keys)
        # An example may have one key twice, and counts once.
        distinct_pairs = np.unique(np.stack([groups, members.astype(np.uint64)]), axis=1)
        found, counts = np.unique(distinct_pairs[0], return_counts=True)
        return dict(zip(found.tolist(), counts.tolist(), strict=True))

    def are_in(self, keys: Collection[int]) -> np.ndarray:
        """Return a boolean for each example, which says whether it has any of these keys."""
        members, _ = self._members(keys)
        marked = np.zeros(len(self.content), bool)
        marked[members] = True
        return marked

    def _members(self, keys: Collection[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the example's number and the key, for each time that one of these keys occurs."""
        groups = np.concatenate([self.prompts, self.content])
        owners = np.concatenate([self.owners, np.arange(len(self.content))])
        is_asked = np.isin(groups, np.fromiter(keys, np.uint64))
        return owners[is_asked], groups[is_asked]


@dataclasses.dataclass
class SourceCandidates:
    """What the choice needs to know of one source."""

    examples: int
    candidates: list[Candidate]
    sizes: Mapping[int, int]
    """How many of this source's examples have each key, for the candidates of all sources."""


def choose_groups(sources: Sequence[SourceCandidates], share: float | None) -> set[int]:
    """Return the keys of the groups to hold out. Every source keeps an example to train on."""
    held: set[int] = set()
    for source in sources:
        held |= _choose_for(source, sources, share)
    for source in sources:
        is_emptied = all(held.intersection(candidate) for candidate in source.candidates)
        if is_emptied and source.candidates:
            held.difference_update(max(source.candidates, key=_content_key))
    return held


def _content_key(candidate: Candidate) -> int:
    return candidate[-1]


def _choose_for(
    source: SourceCandidates, sources: Sequence[SourceCandidates], share: float | None
) -> set[int]:
    """Choose groups for one source's share. If none is small enough, take the smallest."""

    def size(key: int) -> int:
        return max(each.sizes.get(key, 0) for each in sources)

    def is_whole_source(key: int) -> bool:
        return any(each.sizes.get(key) == each.examples for each in sources)

    wanted = wanted_rows(source.examples, share)
    held: set[int] = set()
    too_large: list[int] = []
    taken = 0
    for candidate in sorted(source.candidates, key=_content_key):
        if held.intersection(candidate):
            continue
        *prompts, content = candidate
        # Ignore a prompt that all rows of a source share. If no prompt is left, group by content,
        # since only the replies tell such rows apart.
        keys = [key for key in prompts if not is_whole_source(key)] or [content]
        fitting = next((key for key in keys if size(key) <= wanted), None)
        if fitting is None:
            too_large.append(keys[-1])
            continue
        taken += source.sizes[fitting]
        if taken > wanted:
            break
        held.add(fitting)
    if not held and too_large:
        held.add(min(too_large, key=size))
    return held


def held_out(sources: Sequence[Groups], share: float | None) -> list[np.ndarray]:
    """Return, for each source, a boolean for each example that says whether it is held out.

    `share` is the job's `data.holdout`. None means 5%, and at most 200 examples of a source.
    """
    candidates_by_source = [source.candidates(share) for source in sources]
    keys: set[int] = set()
    for candidates in candidates_by_source:
        keys.update(*candidates)
    described = [
        SourceCandidates(len(source.content), candidates, source.sizes(keys))
        for source, candidates in zip(sources, candidates_by_source, strict=True)
    ]
    held = choose_groups(described, share)
    return [source.are_in(held) for source in sources]
