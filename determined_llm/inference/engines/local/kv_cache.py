"""The paged KV cache: the keys and values of every row's tokens, in blocks of 32 tokens.

- A *row* is one sequence in the batch. It is *prefilling* in the forward pass that computes its
  prompt, and *decoding* in each later pass.
- A *position* is a token's index in its row.
- A *cache slot* says where a token is stored: `block * 32 + offset within the block`.
- A *pool* is the tensor that holds all the keys, or all the values, of one layer. In its shape,
  *width* is the head dimension.

`cpu.py` and `cuda.py` each lay the pools out for their kind of device.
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
from determined_llm.rendering.example import Example, Media

BLOCK = 32

Address = tuple[Tensor | slice, ...]
"""An index into a pool. `pool[address]` has the shape (tokens, heads, width)."""

# Indices into the first dimension of the decode table, which `table_of` builds and describes.
TOKENS, POSITIONS, ROTARY_POSITIONS, CACHE_SLOTS, STATE_SLOTS = range(5)


@dataclasses.dataclass(eq=False)
class Context:
    """One row as a decoder sees it: its tokens, and where their keys and values are cached."""

    tokens: list[int]
    max_length: int
    """The most tokens that the row will ever hold."""
    tree: Tree | None = None
    """Set if the row scores a fixed list of answers instead of sampling one.

    The tree is a trie of those answers. `tokens` then holds the prompt, followed by `tree.tokens`.
    """
    prompt: Example | None = None
    """The prompt that the tokens begin with. Only its media, such as pictures, are read here."""
    cached: int = 0
    """How many leading tokens the next pass skips, because they are cached or will be copied."""
    blocks: list[int] = dataclasses.field(default_factory=list)
    """The blocks of the cache that the row holds, in the order of its tokens."""
    slot: int = 0
    """The index of the row's state in the pools of the recurrent layers."""
    borrowed: np.ndarray | None = None
    """For a prefilling row, the cache slots of another row to copy its `cached` tokens from."""
    twin: "Context | None" = None
    """For a prefilling row, an identical row in the same pass, whose results this row reuses."""
    rotary_offset: int = 0
    """What the rotary embedding adds to the position of a token after the row's last picture."""

    @property
    def media(self) -> tuple[Media, ...]:
        """Return the pictures among the row's tokens."""
        return self.prompt.media if self.prompt else ()

    @property
    def trunk(self) -> int:
        """Return the number of tokens before the tree, which is all of them if there is no tree."""
        return len(self.tokens) - (len(self.tree.tokens) if self.tree else 0)

    @property
    def blocks_needed(self) -> int:
        """Return how many blocks the row needs when it reaches `max_length`."""
        return math.ceil(self.max_length / BLOCK)

    def positions(self) -> np.ndarray:
        """Return each token's position. In a tree, tokens at one depth share a position."""
        depths = self.tree.depths if self.tree else np.arange(0)
        return np.concatenate([np.arange(self.trunk), self.trunk - 1 + depths])

    def cache_slots(self, start: int, end: int) -> np.ndarray:
        """Return the cache slot of each token in `tokens[start:end]`."""
        indices = np.arange(start, end)
        blocks = np.asarray(self.blocks)[indices // BLOCK]
        return np.asarray(blocks * BLOCK + indices % BLOCK)

    def sources(self, count: int) -> np.ndarray:
        """Return the cache slots from which the next pass can copy this row's first `count` tokens.

        If this row is itself borrowing a prefix, its own slots for that prefix are not filled yet.
        For those tokens, the result holds the slots of the row that it borrows from.
        """
        if self.borrowed is None:
            return self.cache_slots(0, count)
        return np.concatenate([self.borrowed[:count], self.cache_slots(self.cached, count)])

    def is_twin_of(self, other: "Context") -> bool:
        """Return whether the two rows give the model the very same input."""
        return self.tokens == other.tokens and self._has_same_media(other, len(self.tokens))

    def shared_length(self, other: "Context") -> int:
        """Return the length of the prefix whose keys and values this row could copy from `other`.

        The prefix excludes the last token of this row's trunk, which it must compute to get logits.
        It includes the last token of the other's trunk only if that has been cached. It never ends
        inside a picture, whose tokens may attend to each other in both directions.
        """
        available = other.trunk if other.cached >= other.trunk else other.trunk - 1
        most = min(self.trunk - 1, available)
        is_same = np.equal(self.tokens[:most], other.tokens[:most])
        length = int(np.argmin(np.append(is_same, False)))
        if not self._has_same_media(other, length):
            # Different pictures have the same placeholder tokens, so search for the longest prefix
            # whose media are equal too.
            length = bisect.bisect_left(
                range(1, length + 1), True, key=lambda count: not self._has_same_media(other, count)
            )
        return next((item.start for item in self.media if item.start < length < item.end), length)

    def continues(self, earlier: "Context") -> bool:
        """Return whether this row begins with all the cached tokens of a finished row."""
        return self.shared_length(earlier) == earlier.cached

    def _has_same_media(self, other: "Context", count: int) -> bool:
        """Return whether the first `count` tokens of both rows stand for the same media, if any."""
        ours = self.prompt.media_key(0, count) if self.prompt else b""
        theirs = other.prompt.media_key(0, count) if other.prompt else b""
        return ours == theirs

    def leave_cache(self) -> None:
        """Reset the row's cache state after the cache was emptied. The row keeps its tokens."""
        self.cached = 0
        self.blocks = []
        self.slot = 0
        self.borrowed = None
        self.twin = None


def table_of(decoding: Sequence[Context]) -> np.ndarray:
    """Return the decode table, which describes the newest token of each decoding row.

    The table is an int64 array of shape (5, rows), so that a single copy moves it to the device:

    - `table[TOKENS]`: the token's id.
    - `table[POSITIONS]`: its position in its row.
    - `table[ROTARY_POSITIONS]`: the position that the model is told, which pictures may change.
    - `table[CACHE_SLOTS]`: the cache slot that its key and value will be written to.
    - `table[STATE_SLOTS]`: the index of its row's state in the recurrent layers.
    """
    columns = []
    for row in decoding:
        position = row.cached
        block = row.blocks[position // BLOCK]
        columns.append((row.tokens[-1], position, position + row.rotary_offset, block, row.slot))
    table = np.array(columns, np.int64).reshape(-1, 5).T.copy()
    # Turn each block index into a cache slot.
    table[CACHE_SLOTS] = table[CACHE_SLOTS] * BLOCK + table[POSITIONS] % BLOCK
    return table


def upload(values: np.ndarray | list[int], device: torch.device) -> Tensor:
    """Copy values to the device, without forcing a GPU sync."""
    on_host = torch.from_numpy(np.asarray(values))
    if device.type == "cuda":  # A copy from pageable memory may wait for the kernels before it.
        on_host = on_host.pin_memory()
    return on_host.to(device, non_blocking=True)


class KVCache(abc.ABC):
    """Hands out blocks to rows, and holds each layer's pools, which grow as rows need them.

    The cache stays within `max_blocks` if the caller checks `has_room` before adding each row.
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
        """Allocate blocks to `row.blocks` until they cover all of the row's current tokens."""

    @abc.abstractmethod
    def release(self, row: Context) -> None:
        """Free the row's blocks."""

    @abc.abstractmethod
    def trim(self, row: Context) -> None:
        """Free the room that was set aside for a finished row to grow. Its tokens stay cached."""

    @abc.abstractmethod
    def address(self, cache_slots: Tensor) -> Address:
        """Return the index for which `pool[index]` selects these cache slots."""

    @abc.abstractmethod
    def _new_pools(self, key: Tensor, value: Tensor) -> list[Tensor]:
        """Return empty pools for keys and values, whose first dimension is `capacity` blocks."""

    def _grow_to(self, blocks: int, factor: float) -> None:
        """If `blocks` exceeds `capacity`, raise `capacity` to `blocks * factor`.

        The new capacity is limited to `max_blocks`, but is never less than `blocks`.
        """
        if blocks > self.capacity:
            self.capacity = int(max(blocks, min(blocks * factor, self.max_blocks)))

    def block_bytes(self) -> int:
        """Return the size of one block over all layers. It is known only after a pass."""
        return sum(pool[0].nbytes for layer in self._layers for pool in layer)

    def pools(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """Return a layer's pools of keys and of values, after making or growing them if need be.

        `key` and `value` have the shape (tokens, heads, width), and are not stored here. They only
        give the shape, dtype and device of new pools.
        """
        if layer == len(self._layers):
            self._layers.append(self._new_pools(key, value))
        elif len(self._layers[layer][0]) < self.capacity:
            grown = self._new_pools(key, value)
            for new, old in zip(grown, self._layers[layer], strict=True):
                new[: len(old)] = old
            self._layers[layer] = grown
        return self._layers[layer]
