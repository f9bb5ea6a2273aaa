"""A sequence of tokens, with labels that say which tokens are "learned" (count in the loss)."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from determined_llm.rendering.pictures import Picture
from determined_llm.rendering.records import IGNORE


class Media(NamedTuple):
    """A picture in an example, and the run of placeholder tokens that stands for it.

    The run may hold other tokens too, such as those that end a row of patches. The picture's
    features replace only those that are `PictureProcessor.token_id`. The fields other than `start`
    and `end` are those of a `Picture`.
    """

    address: str
    """Where it is read from."""
    digest: str
    """A hash of its content. Keys use this and not the address, since a file may move or change."""
    start: int
    """The position of its first token in the example."""
    end: int
    """The position after its last token."""
    width: int = 0
    height: int = 0
    content: bytes | None = None

    @classmethod
    def of(cls, picture: Picture, start: int, end: int) -> "Media":
        """Return the picture as it stands at the positions from `start` to before `end`."""
        size = (picture.width, picture.height)
        return cls(picture.address, picture.digest, start, end, *size, picture.content)

    def moved(self, offset: int) -> "Media":
        """Return the same picture, so many tokens later."""
        return self._replace(start=self.start + offset, end=self.end + offset)

    @property
    def picture(self) -> Picture:
        """The picture itself, which is the same wherever its tokens stand."""
        return Picture(self.digest, self.width, self.height, self.address, self.content)


class Example(NamedTuple):
    """One sequence that a model reads: a prompt, a chat with its replies, or a block of text."""

    input_ids: np.ndarray
    """The token ids, with shape `(tokens,)`."""
    labels: np.ndarray
    """A token's id where it is learned and IGNORE elsewhere, with shape `(tokens,)`.

    Labels are not shifted. The first token is never predicted, whatever its label.
    """
    fields: str | None = None
    """What else a training method needs of the row, such as KTO's label, as a JSON object."""
    media: tuple[Media, ...] = ()
    """The pictures, in the order of their tokens."""

    @classmethod
    def of_prompt(cls, input_ids: Sequence[int] | np.ndarray) -> "Example":
        """Return an example of these tokens in which nothing is learned."""
        tokens = np.array(input_ids, np.int32)
        return cls(tokens, np.full_like(tokens, IGNORE))

    def prefix(self, length: int) -> "Example":
        """Return the first `length` tokens, or fewer if that would end inside a picture."""
        for item in self.media:
            if item.start < length < item.end:
                length = item.start
        media = tuple(item for item in self.media if item.end <= length)
        return Example(self.input_ids[:length], self.labels[:length], self.fields, media)

    def as_text(self, decode: Callable[[list[int]], object]) -> str:
        """Return the text for people, in which each picture is named by its number of tokens."""
        tokens = self.input_ids.tolist()
        pieces = []
        start = 0
        for item in self.media:
            pieces.append(str(decode(tokens[start : item.start])))
            pieces.append(f"[a picture of {item.end - item.start:,} tokens]")
            start = item.end
        return "".join(pieces) + str(decode(tokens[start:]))

    def row_fields(self) -> dict[str, Any]:
        """Return `fields` as a dictionary, which is empty if the example has none."""
        return json.loads(self.fields) if self.fields else {}

    def key(self) -> int:
        """Return a 64-bit hash of the tokens, the labels and the media."""
        return key_of([self])

    def media_key(self, start: int, end: int) -> bytes:
        """Return bytes that identify the media with a token in `[start, end)`, or `b""` if none.

        Two pictures have the same placeholder tokens. So whoever reuses the work done on equal
        tokens, as a KV cache does, must compare this key as well.
        """
        if not self.media:
            return b""
        inside = [item for item in self.media if item.start < end and start < item.end]
        return "".join(f"{item.digest} {item.start} {item.end};" for item in inside).encode()


def key_of(examples: Iterable[Example], seed: int = 0) -> int:
    """Return a 64-bit hash of the tokens, labels and media of several examples, in their order.

    Checkpoints store reference scores under these keys, so a text's key must never change. It
    depends on the arrays' dtype too.
    """
    parts = []
    for example in examples:
        parts.append(example.input_ids.tobytes())
        parts.append(example.labels.tobytes())
        parts.append(example.media_key(0, len(example.input_ids)))
    return xxhash.xxh3_64_intdigest(b"".join(parts), seed=seed)
