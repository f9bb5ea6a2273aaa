"""Packs documents into blocks of one length, for pretraining."""

import collections
from collections.abc import Iterator

import numpy as np
import xxhash

from determined_llm.data.tokens.origins import Origin
from determined_llm.rendering.example import Example


class BlockPacker:
    """Concatenates tokenized documents, and splits the result into examples of `size` tokens.

    Call `add` for each document, and `take_full` at any time. At the end, exhaust `take_full` and
    then call `take_last`. Both yield `(origin, example)`, where the `Origin` identifies the
    documents that begin in the block. The labels of a block equal its tokens.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._documents: list[np.ndarray] = []
        self._origins: collections.deque[tuple[int, Origin]] = collections.deque()
        """For each document that no block has begun: its position in the stream, and its origin."""
        self._tokens_added = 0
        self._tokens_taken = 0

    def add(self, tokens: np.ndarray, origin: Origin) -> None:
        """Append one document's tokens to the stream."""
        self._documents.append(tokens)
        self._origins.append((self._tokens_added, origin))
        self._tokens_added += len(tokens)

    def take_full(self) -> Iterator[tuple[Origin, Example]]:
        """Yield the blocks that are full, and keep the remaining tokens for the next."""
        if not self._documents:
            return
        stream = np.concatenate(self._documents)
        in_full_blocks = len(stream) - len(stream) % self._size
        self._documents = [stream[in_full_blocks:]]
        for tokens in stream[:in_full_blocks].reshape(-1, self._size):
            yield self._block(tokens)

    def take_last(self) -> Iterator[tuple[Origin, Example]]:
        """Yield the remaining tokens as one short block, if at least two tokens remain."""
        if self._tokens_added - self._tokens_taken > 1:
            yield self._block(np.concatenate(self._documents))

    def _block(self, tokens: np.ndarray) -> tuple[Origin, Example]:
        """Return the next block. Its origin names the documents that begin in it."""
        self._tokens_taken += len(tokens)
        prompts: list[int] = []
        places: list[str] = []
        while self._origins and self._origins[0][0] < self._tokens_taken:
            _, document = self._origins.popleft()
            prompts += document.prompts
            places += document.places
        content = xxhash.xxh3_64_intdigest(tokens.tobytes())
        return Origin(content, tuple(prompts), tuple(places)), Example(tokens, tokens)
