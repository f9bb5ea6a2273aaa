"""Finds the prefixes that sequences have in common, such as a system prompt or a list of tools.

In a causal model, a token's hidden states depend only on the tokens up to it. So a flat pass
computes a common prefix once, and the gradients of all sequences that share it add up there.

Sorting the sequences puts each beside the one with which it has the longest common prefix.
Comparing neighbours therefore finds all that can be shared, also where prefixes are nested.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from determined_llm.rendering.example import Example

MAX_REUSE = 8
"""A micro-batch's sequences hold at most this many times its token limit, with repeated prefixes.

Attention still reads every sequence's keys and values, which takes memory for one layer at a time.
"""

_MIN_PREFIX_TOKENS = 8
# Sharing copies the keys and values of the whole row, which a smaller saving does not pay for.
_MIN_SAVING = 1 / 32


class SharedPrefix(NamedTuple):
    """The first `length` tokens of the sequence with index `sequence` are those of `source`."""

    sequence: int
    source: int
    length: int


class RowSize(NamedTuple):
    """The size of a flat row, which is the concatenated sequences of one micro-batch."""

    tokens: int = 0
    """The tokens of all sequences."""
    repeated: int = 0
    """How many of those repeat another sequence's prefix."""

    @classmethod
    def of(cls, sequences: Sequence[Example]) -> "RowSize":
        """Return the size of the row that holds these sequences."""
        return _size(sequences, _common_prefixes(sequences))

    def joined(self, other: "RowSize", common: int) -> "RowSize":
        """Return the size of both rows together, if they have a prefix of `common` tokens."""
        return RowSize(self.tokens + other.tokens, self.repeated + other.repeated + common)

    def extended(self, sequence: Example, previous: Example | None) -> "RowSize":
        """Return the size with one more sequence, which may share a prefix with the one before."""
        common = common_prefix(previous, sequence) if previous else 0
        return self.joined(RowSize(len(sequence.input_ids)), common)

    @property
    def computed(self) -> int:
        """The tokens that a pass computes, which are all of them if sharing would not pay."""
        pays = self.repeated >= _MIN_SAVING * self.tokens
        return self.tokens - self.repeated if pays else self.tokens

    def load(self, max_reuse: int) -> int:
        """Return what the row counts towards a token limit. `MAX_REUSE` explains `max_reuse`."""
        return max(self.computed, -(-self.tokens // max_reuse))


def shared_prefixes(sequences: Sequence[Example]) -> list[SharedPrefix]:
    """Return the prefixes that a pass on these sequences skips, or none if that would not pay.

    A `source` may itself skip a prefix, which then comes earlier in the list.
    """
    prefixes = _common_prefixes(sequences)
    size = _size(sequences, prefixes)
    return prefixes if size.computed < size.tokens else []


def in_prefix_order(sequences: Sequence[Example]) -> list[int]:
    """Return the sequences' indices, sorted so that those with a common prefix are neighbours."""
    keys = [_sorting_key(each) for each in sequences]
    return sorted(range(len(sequences)), key=keys.__getitem__)


def _sorting_key(sequence: Example) -> bytes:
    """Return the sequence's tokens, with each picture's digest before its placeholders."""
    tokens = sequence.input_ids[:-1].astype(np.int32, copy=False)
    parts = []
    start = 0
    for item in sequence.media:
        parts += [tokens[start : item.start].tobytes(), item.digest.encode()]
        start = item.start
    return b"".join([*parts, tokens[start:].tobytes()])


def common_prefix(first: Example, second: Example) -> int:
    """Return how many leading tokens two sequences can share, or 0 if those are fewer than 8.

    Labels may differ. A last token is never shared, so that each sequence keeps one of its own.
    """
    most = min(len(first.input_ids), len(second.input_ids)) - 1
    if most < _MIN_PREFIX_TOKENS:
        return 0
    differs = first.input_ids[:most] != second.input_ids[:most]
    length = int(differs.argmax()) if differs.any() else most
    # Different pictures have equal placeholder tokens, so only what comes before them is common.
    for item in (*first.media, *second.media):
        if first.media_key(item.start, item.end) != second.media_key(item.start, item.end):
            length = min(length, item.start)
    return length if length >= _MIN_PREFIX_TOKENS else 0


def _common_prefixes(sequences: Sequence[Example]) -> list[SharedPrefix]:
    prefixes = []
    for source, sequence in itertools.pairwise(in_prefix_order(sequences)):
        if length := common_prefix(sequences[source], sequences[sequence]):
            prefixes.append(SharedPrefix(sequence, source, length))
    return prefixes


def _size(sequences: Sequence[Example], prefixes: Sequence[SharedPrefix]) -> RowSize:
    tokens = sum(len(each.input_ids) for each in sequences)
    return RowSize(tokens, repeated=sum(prefix.length for prefix in prefixes))
