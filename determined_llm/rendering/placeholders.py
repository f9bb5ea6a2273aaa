"""Gives each picture of a rendered chat its tokens, and finds those tokens again.

A chat template writes one token for a picture. The model's processor replaces it by a
*placeholder*: the text of as many tokens as the picture has features, often with tags around them.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from determined_llm.rendering.example import Example, Media
from determined_llm.rendering.pictures import Picture
from determined_llm.rendering.processor import PictureProcessor
from determined_llm.rendering.special_tokens import Quoter
from determined_llm.utils.errors import UserError

_REMEMBERED_PLACEHOLDERS = 4096


class _RunShape(NamedTuple):
    """How a placeholder's tokens lie around those that the picture's features replace."""

    features: int
    before: int
    """How many tokens before the first feature belong to the picture."""
    after: int
    """How many tokens after the last feature belong to the picture."""


class Placeholders:
    """The part of a `Renderer` that handles pictures. Without a `processor` it refuses them."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, processor: PictureProcessor | None
    ) -> None:
        self._tokenizer = tokenizer
        self._processor = processor
        self.tokens = processor.tokens if processor else frozenset()
        """The spellings of the tokens that only a picture may bring into a chat."""
        self.quote = Quoter(tokenizer, self.tokens).quote
        """Escapes those tokens in a JSON value."""
        self._shape_of = functools.lru_cache(_REMEMBERED_PLACEHOLDERS)(self._measure)

    @property
    def processor(self) -> PictureProcessor:
        """The model's processor. Use it only for pictures that have passed `check`."""
        assert self._processor is not None
        return self._processor

    def check(self, pictures: Sequence[Picture], where: str) -> None:
        """Raise `UserError` unless the model can be given these pictures of the row at `where`."""
        if pictures and self._processor is None:
            raise UserError(
                f"{where}: it has a picture, and with this model only text can be used. Name a "
                "vision-language model. If the text stands alone, remove the pictures, or ignore "
                "a column of them with `columns: {image: none}`."
            )
        if len(pictures) > 1 and not self.processor.takes_several:
            raise UserError(
                f"{where}: it has {len(pictures)} pictures, and this model can be given only one "
                "here, since its processor prepares several in another way. Keep one, or name "
                "another model."
            )
        for picture in pictures:
            self._shape_of(self.processor.placeholder(picture, where))

    def expand(self, text: str, pictures: Sequence[Picture]) -> str:
        """Replace the token that the template wrote for each picture by its placeholder.

        Raise ValueError, as a template would, if it did not write each picture once.
        """
        first, *rest = text.split(self.processor.token)
        if len(rest) != len(pictures):
            raise ValueError(f"it writes {len(rest)} pictures, and there are {len(pictures)}")
        pieces = [first]
        for picture, following in zip(pictures, rest, strict=True):
            pieces += [self.processor.placeholder(picture, "a picture"), following]
        return "".join(pieces)

    def place(self, example: Example, pictures: Sequence[Picture]) -> Example:
        """Return the tokenized text of a chat with its `media`, given all the chat's pictures.

        The text may end before some pictures, which are left out. If it was truncated inside a
        picture, that picture's `end` lies beyond the last token.
        """
        if not pictures:
            return example
        positions = np.flatnonzero(example.input_ids == self.processor.token_id).tolist()
        media = []
        taken = 0
        for picture in pictures:
            if taken >= len(positions):
                break
            shape = self._shape_of(self.processor.placeholder(picture, "a picture"))
            start = positions[taken] - shape.before
            taken += shape.features
            last = positions[taken - 1] if taken <= len(positions) else len(example.input_ids)
            media.append(Media.of(picture, start, last + shape.after + 1))
        return example._replace(media=tuple(media))

    def _measure(self, placeholder: str) -> _RunShape:
        tokenizer = self._tokenizer
        ids = np.array(tokenizer(placeholder, add_special_tokens=False, verbose=False)["input_ids"])
        features = np.flatnonzero(ids == self.processor.token_id)
        if not len(features):
            raise UserError(
                "hyperparameters.model.tokenizer: it lacks the model's token for pictures. Use the "
                "model's own tokenizer."
            )
        # Plain text and white space at the ends may merge with their neighbours, so they stay out.
        tags = np.flatnonzero(np.isin(ids, [self.processor.token_id, *self._tag_ids]))
        return _RunShape(len(features), int(features[0] - tags[0]), int(tags[-1] - features[-1]))

    @functools.cached_property
    def _tag_ids(self) -> list[int]:
        return [
            number for text, number in self._tokenizer.get_added_vocab().items() if text.strip()
        ]
