"""Keeps finished replies in the KV cache, so that a later turn prefills only its new tokens.

A row is one sequence in the batch. If its request has a `CacheHold`, it stays cached when it ends:
until a later turn continues it, the hold is released, or its memory is needed.
"""

from determined_llm.inference.engines.local.decoders import PagedDecoder
from determined_llm.inference.engines.local.kv_cache import Context
from determined_llm.inference.requests import CacheHold


class HeldRows:
    """The rows that have ended and stay in a decoder's cache, each under its request's hold."""

    def __init__(self, decoder: PagedDecoder | None) -> None:
        self._decoder = decoder
        self._by_hold: dict[CacheHold, list[Context]] = {}
        self.count = 0
        """The number of rows that are held."""
        self.blocks = 0
        """The number of the cache's blocks that they take."""

    def __contains__(self, hold: CacheHold | None) -> bool:
        """Return whether a row is held under this hold."""
        return hold in self._by_hold

    def add(self, hold: CacheHold, row: Context) -> None:
        """Keep a row that has just ended."""
        assert self._decoder
        self._decoder.cache.trim(row)
        self._by_hold.setdefault(hold, []).append(row)
        self.count += 1
        self.blocks += row.blocks_needed

    def take_earlier_turn(self, hold: CacheHold, row: Context) -> Context | None:
        """Give up the held row that a new row most likely follows. The caller must free it."""
        # A held row that begins with all of the new one is another sample of the same turn.
        held = self._by_hold.get(hold, [])
        candidates = [each for each in held if each.tokens[: len(row.tokens)] != row.tokens]
        if not candidates:
            return None
        earlier = max(candidates, key=lambda each: (row.continues(each), row.shared_length(each)))
        self._remove(hold, earlier)
        return earlier

    def release(self, hold: CacheHold) -> None:
        """Free all the rows of a hold."""
        while hold in self._by_hold:
            self._free_last(hold)

    def evict(self, wanted: CacheHold | None) -> None:
        """Free one row to make room. Those of the hold `wanted` go only when no other is left.

        The newest goes first, because the conversation that has waited longest is due next.
        """
        others = (hold for hold in reversed(self._by_hold) if hold is not wanted)
        self._free_last(next(others, None) or next(iter(self._by_hold)))

    def _free_last(self, hold: CacheHold) -> None:
        assert self._decoder
        row = self._by_hold[hold][-1]
        self._remove(hold, row)
        self._decoder.free(row)

    def _remove(self, hold: CacheHold, row: Context) -> None:
        self._by_hold[hold].remove(row)
        if not self._by_hold[hold]:
            del self._by_hold[hold]
        self.count -= 1
        self.blocks -= row.blocks_needed
