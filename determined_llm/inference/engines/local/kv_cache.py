"""Keys and values in blocks, and a pass over them for rows of any lengths.

The model gets the new tokens of all rows end to end: first one for each row that is answering,
then the prompts of rows that are starting. `blocks.py` lays them out for a CPU, and `spans.py` for
an accelerator.
"""

import abc
import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from determined_llm.forward.reach import Reach
from determined_llm.inference.engines.local.attention import Kind, attend, first_seen
from determined_llm.inference.engines.local.choices import Tree

BLOCK = 32
Address = tuple[Tensor | slice, ...]


@dataclasses.dataclass(eq=False)
class Context:
    """One row's tokens. The first `known` have their keys and values in `blocks`."""

    tokens: list[int]
    end: int
    """The most tokens that it will hold."""
    tree: Tree | None = None
    """If its last tokens are those of a tree."""
    known: int = 0
    blocks: list[int] = dataclasses.field(default_factory=list)
    slot: int = 0
    """Where the state of its recurrent layers lies."""
    borrowed: np.ndarray | None = None
    """For a starting row, where another's equal first tokens lie."""
    twin: "Context | None" = None
    """For a starting row, an equal one in the same pass, whose results it takes."""

    @property
    def trunk(self) -> int:
        """The number of tokens before any tree."""
        return len(self.tokens) - (len(self.tree.tokens) if self.tree else 0)

    @property
    def blocks_needed(self) -> int:
        return math.ceil(self.end / BLOCK)

    def positions(self) -> np.ndarray:
        depths = self.tree.depths if self.tree else np.arange(0)
        return np.concatenate([np.arange(self.trunk), self.trunk - 1 + depths])

    def places(self, start: int, end: int) -> np.ndarray:
        at = np.arange(start, end)
        return np.asarray(np.asarray(self.blocks)[at // BLOCK] * BLOCK + at % BLOCK)

    def sources(self, count: int) -> np.ndarray:
        """Where its first tokens can be copied from in the coming pass."""
        if self.borrowed is None:
            return self.places(0, count)
        return np.concatenate([self.borrowed[:count], self.places(self.known, count)])


def table_of(answering: Sequence[Context]) -> np.ndarray:
    """Four lines with a column for each row: its new token, position, place and slot."""
    columns = [
        (row.tokens[-1], row.known, row.blocks[row.known // BLOCK], row.slot) for row in answering
    ]
    table = np.array(columns, np.int64).reshape(-1, 4).T.copy()
    table[2] = table[2] * BLOCK + table[1] % BLOCK
    return table


def upload(values: np.ndarray | list[int], device: torch.device) -> Tensor:
    return torch.from_numpy(np.asarray(values)).to(device, non_blocking=True)


class Cache(abc.ABC):
    """It grows as rows need it. `has_room` keeps it within `max_blocks`."""

    def __init__(self, max_blocks: float) -> None:
        self.max_blocks = max_blocks
        self.capacity = 0
        self._layers: list[list[Tensor]] = []

    @abc.abstractmethod
    def has_room(self, row: Context) -> bool:
        """For all the tokens that it may come to hold."""

    @abc.abstractmethod
    def make_room(self, row: Context) -> None: ...

    @abc.abstractmethod
    def release(self, row: Context) -> None: ...

    @abc.abstractmethod
    def address(self, places: Tensor) -> Address:
        """An index that makes a pool [places, heads, width]."""

    @abc.abstractmethod
    def _new_pools(self, key: Tensor, value: Tensor) -> list[Tensor]:
        """For `capacity` blocks, which are their first dimension."""

    def _grow_to(self, blocks: int, factor: float) -> None:
        if blocks > self.capacity:
            self.capacity = int(max(blocks, min(blocks * factor, self.max_blocks)))

    def block_bytes(self) -> int:
        return sum(pool[0].nbytes for layer in self._layers for pool in layer)

    def pools(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        if layer == len(self._layers):
            self._layers.append(self._new_pools(key, value))
        elif len((old := self._layers[layer])[0]) < self.capacity:
            keys, values = self._layers[layer] = self._new_pools(key, value)
            keys[: len(old[0])], values[: len(old[1])] = old
        return self._layers[layer]


class Pass(abc.ABC):
    """One forward pass. It is the attention function of every layer, in their order."""

    def __init__(self, cache: Cache, table: Tensor, starting: Sequence[Context]) -> None:
        """`table` is that of the answering rows. With no others, nothing is read from the host."""
        self._cache, self._table, self._device = cache, table, table.device
        self._layer, self._stored = itertools.count(), WeakIdKeyDictionary()
        self._visible: dict[tuple[Context, Reach], Tensor] = {}
        self._whole: dict[Context, Address] = {}
        self.answering = at = table.shape[1]
        self.prompts: dict[Context, slice] = {}
        """Where each starting row's new tokens lie in the pass. A twin has none."""
        for row in starting:
            if not row.twin:
                self.prompts[row] = slice(at, at := at + len(row.tokens) - row.known)
        lines = table[:3]
        self.wanted: Tensor | int = 0
        """The tokens whose logits are needed: each row's last, and a tree's. 0 stands for all."""
        if starting:
            new = np.concatenate([_lines_of(row) for row in self.prompts], 1)
            lines = torch.cat([lines, upload(new, self._device)], 1)
            self.wanted = upload(self._list_wanted(starting), self._device)
        self.input_ids, self.position_ids = lines[0][None], lines[1][None]
        self._new = cache.address(lines[2])
        borrowers = [row for row in starting if row.known]
        self._lent = self._address([row.sources(row.known) for row in borrowers])
        self._copies = self._address([row.places(0, row.known) for row in borrowers])

    def _list_wanted(self, starting: Sequence[Context]) -> list[int]:
        wanted = list(range(self.answering))
        for row in starting:
            end = self.prompts[row.twin or row].stop
            wanted += range(end - 1 - len(row.tokens) + row.trunk, end)
        return wanted

    def _address(self, places: list[np.ndarray]) -> Address:
        return self._cache.address(upload(np.concatenate(places), self._device)) if places else ()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, kind: Kind) -> Tensor:
        query, *new = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
        if key not in self._stored:  # Later layers may share an earlier one's keys and values.
            self._stored[key] = self._store(*new)
        return self._attend(query, new, self._stored[key], kind)[None]

    def _store(self, key: Tensor, value: Tensor) -> list[Tensor]:
        pools = self._cache.pools(next(self._layer), key, value)
        for pool, new in zip(pools, (key, value), strict=True):
            pool[self._new] = new.to(pool.dtype)
            if self._copies:
                pool[self._copies] = pool[self._lent]
        return pools

    def _attend(self, query: Tensor, new: list[Tensor], pools: list[Tensor], kind: Kind) -> Tensor:
        outputs = []
        if self.answering:
            outputs.append(self._attend_answering(query[: self.answering], pools, kind))
        for row, mine in self.prompts.items():
            seen = [x[mine] for x in new]
            if row.known:
                if row not in self._whole:
                    self._whole[row] = self._address([row.places(0, len(row.tokens))])
                seen = [pool[self._whole[row]].to(query.dtype) for pool in pools]
            outputs.append(self._attend_prompt(row, query[mine], seen, kind))
        return torch.cat(outputs) if self.prompts else outputs[0]

    @abc.abstractmethod
    def _attend_answering(self, query: Tensor, pools: list[Tensor], kind: Kind) -> Tensor:
        """All answering rows at once."""

    def _attend_prompt(self, row: Context, query: Tensor, seen: list[Tensor], kind: Kind) -> Tensor:
        count, length, visible = len(query), len(row.tokens), None
        sees_all = not any(0 < limit < length for limit in kind.reach)
        if kind.suits_sdpa and sees_all and not row.tree and count > length / 2:
            # With idle queries for the borrowed tokens, the causal kernel skips half the work.
            query = F.pad(query, (0, 0, 0, 0, row.known, 0)) if row.known else query
        else:
            visible = self._visibility(row, kind.reach)
        query, key, value = (x.transpose(0, 1)[None] for x in (query, *seen))
        return attend(query, key, value, visible, kind)[0].transpose(0, 1)[-count:]

    def _visibility(self, row: Context, reach: Reach) -> Tensor:
        if (row, reach) not in self._visible:
            seen = upload(row.positions(), self._device)
            asking = seen[row.known :, None]
            visible = (seen <= asking) & (seen >= first_seen(reach, asking))
            if row.tree:
                nodes = len(row.tree.ancestry)
                visible[-nodes:, -nodes:] &= upload(row.tree.ancestry, self._device)
            self._visible[row, reach] = visible[None, None]
        return self._visible[row, reach]


def _lines_of(row: Context) -> np.ndarray:
    new = slice(row.known, None)
    return np.array([row.tokens[new], row.positions()[new], row.places(row.known, len(row.tokens))])
