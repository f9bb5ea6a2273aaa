"""The KV cache: the keys and values of every row's tokens, kept in blocks of 32 tokens.

A *position* is a token's index in its row. A *place* is where a token lies in the cache: its block
times 32, plus its index in the block. A *pool* is the tensor that holds all the keys, or all the
values, of one layer. `cpu.py` and `cuda.py` each lay the pools out for their kind of device.
"""

import abc
import bisect
import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from determined_llm.inference.engines.local.choices import Tree
from determined_llm.rendering.example import Example

BLOCK = 32

Address = tuple[Tensor | slice, ...]
"""An index into a pool. `pool[address]` has the shape (tokens, heads, width)."""

# The lines of the table that `table_of` returns.
TOKENS, POSITIONS, PLACES, SLOTS = range(4)


@dataclasses.dataclass(eq=False)
class Context:
    """One row as a decoder sees it: its tokens, and where their keys and values lie."""

    tokens: list[int]
    max_length: int
    """The most tokens that the row will ever hold."""
    tree: Tree | None = None
    """The tree of choices whose tokens are the row's last, if the row scores choices."""
    prompt: Example | None = None
    """The prompt that the tokens begin with. Only its media, such as pictures, are read here."""
    cached: int = 0
    """How many of the first tokens need no computing in the coming pass."""
    blocks: list[int] = dataclasses.field(default_factory=list)
    """The blocks of the cache that the row holds, in the order of its tokens."""
    slot: int = 0
    """The index of the row's state in the pools of the recurrent layers."""
    borrowed: np.ndarray | None = None
    """For a starting row, the places in another row from which its `cached` tokens are copied."""
    twin: "Context | None" = None
    """For a starting row, an equal row that starts in the same pass, whose results it takes."""

    @property
    def trunk(self) -> int:
        """Return the number of tokens before the tree, which is all of them if there is no tree."""
        return len(self.tokens) - (len(self.tree.tokens) if self.tree else 0)

    @property
    def blocks_needed(self) -> int:
        """Return how many blocks the row holds at its longest."""
        return math.ceil(self.max_length / BLOCK)

    def positions(self) -> np.ndarray:
        """Return each token's position. In a tree, tokens at one depth share a position."""
        depths = self.tree.depths if self.tree else np.arange(0)
        return np.concatenate([np.arange(self.trunk), self.trunk - 1 + depths])

    def places(self, start: int, end: int) -> np.ndarray:
        """Return the places of the tokens from index `start` up to `end`."""
        indices = np.arange(start, end)
        blocks = np.asarray(self.blocks)[indices // BLOCK]
        return np.asarray(blocks * BLOCK + indices % BLOCK)

    def sources(self, count: int) -> np.ndarray:
        """Return the places from which the coming pass can copy the row's first `count` tokens.

        Tokens that this row itself borrows must be copied from their lender.
        """
        if self.borrowed is None:
            return self.places(0, count)
        return np.concatenate([self.borrowed[:count], self.places(self.cached, count)])

    def is_twin_of(self, other: "Context") -> bool:
        """Return whether the two rows give the model the very same input."""
        return self.tokens == other.tokens and self._has_same_media(other, len(self.tokens))

    def shared_length(self, other: "Context") -> int:
        """Return how many first tokens this row could copy from `other`.

        Neither row's last token counts. This row needs the logits of its last token, and no pass
        has yet seen the last token of a row that is answering.
        """
        most = min(self.trunk, other.trunk) - 1
        is_same = np.equal(self.tokens[:most], other.tokens[:most])
        length = int(np.argmin(np.append(is_same, False)))
        if self._has_same_media(other, length):
            return length
        # Two pictures have the same placeholder tokens, so sharing ends where the media differ.
        return bisect.bisect_left(
            range(1, length + 1), True, key=lambda count: not self._has_same_media(other, count)
        )

    def _has_same_media(self, other: "Context", count: int) -> bool:
        """Return whether the first `count` tokens of both rows stand for the same media, if any."""
        ours = self.prompt.media_key(0, count) if self.prompt else b""
        theirs = other.prompt.media_key(0, count) if other.prompt else b""
        return ours == theirs

    def leave_cache(self) -> None:
        """Forget where the row lay in a cache that has been emptied. The row keeps its tokens."""
        self.cached = 0
        self.blocks = []
        self.slot = 0
        self.borrowed = None
        self.twin = None


def table_of(answering: Sequence[Context]) -> np.ndarray:
    """Describe each answering row's newest token, in an array of shape (4, rows).

    Its lines are `TOKENS`, `POSITIONS`, `PLACES` and `SLOTS`. One array takes one upload.
    """
    columns = [
        (row.tokens[-1], row.cached, row.blocks[row.cached // BLOCK], row.slot) for row in answering
    ]
    table = np.array(columns, np.int64).reshape(-1, 4).T.copy()
    table[PLACES] = table[PLACES] * BLOCK + table[POSITIONS] % BLOCK  # So far, it held the block.
    return table


def upload(values: np.ndarray | list[int], device: torch.device) -> Tensor:
    """Copy values to the device, without waiting for the device."""
    return torch.from_numpy(np.asarray(values)).to(device, non_blocking=True)


class KVCache(abc.ABC):
    """Hands out blocks to rows, and holds each layer's pools, which grow as rows need them.

    It stays within `max_blocks` as long as a row is started only if `has_room` allows it.
    """

    def __init__(self, max_blocks: float) -> None:
        self.max_blocks = max_blocks
        self.capacity = 0
        """The number of blocks that each pool has, or will have in the coming pass."""
        self._layers: list[list[Tensor]] = []

    @abc.abstractmethod
    def has_room(self, row: Context) -> bool:
        """Return whether there is room for all the tokens that a new row may come to hold."""

    @abc.abstractmethod
    def make_room(self, row: Context) -> None:
        """Add to `row.blocks` until they hold all of the row's present tokens."""

    @abc.abstractmethod
    def release(self, row: Context) -> None:
        """Take the row's blocks back."""

    @abc.abstractmethod
    def address(self, places: Tensor) -> Address:
        """Return the index that selects these places in a pool."""

    @abc.abstractmethod
    def _new_pools(self, key: Tensor, value: Tensor) -> list[Tensor]:
        """Return empty pools for keys and values, whose first dimension is `capacity` blocks."""

    def _grow_to(self, blocks: int, factor: float) -> None:
        """Raise `capacity` to at least `blocks`, and to `factor` times as many if allowed."""
        if blocks > self.capacity:
            self.capacity = int(max(blocks, min(blocks * factor, self.max_blocks)))

    def block_bytes(self) -> int:
        """Return the size of one block over all layers. It is known only after a pass."""
        return sum(pool[0].nbytes for layer in self._layers for pool in layer)

    def pools(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """Return a layer's pools of keys and of values, after making or growing them if need be.

        `key` and `value` have the shape (tokens, heads, width), and show what the pools must hold.
        """
        if layer == len(self._layers):
            self._layers.append(self._new_pools(key, value))
        elif len(self._layers[layer][0]) < self.capacity:
            grown = self._new_pools(key, value)
            for new, old in zip(grown, self._layers[layer], strict=True):
                new[: len(old)] = old
            self._layers[layer] = grown
        return self._layers[layer]
