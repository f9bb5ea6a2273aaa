"""How the user's own code gets a row's pictures: as PIL images, in the forms that TRL passes.

That code is a reward function, or an environment's `reset`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from determined_llm.data.pictures.files import open_picture
from determined_llm.rendering.messages import Message, as_written, content_parts, pictures_in


class OpenedPictures:
    """The pictures of one prompt, decoded. They are upright and in RGB, and not scaled."""

    def __init__(self, turns: Sequence[Message]) -> None:
        pictures = pictures_in(turns)
        self._opened = {picture: open_picture(picture) for picture in dict.fromkeys(pictures)}
        self._images = [self._opened[picture] for picture in pictures]

    def in_columns(self, columns: Mapping[str, object]) -> dict[str, object]:
        """Return a row's columns with its pictures as `images`, and the first one as any `image`.

        Without pictures, the columns stay as they are.
        """
        if not self._images:
            return dict(columns)
        first = {"image": self._images[0]} if "image" in columns else {}
        return {**columns, **first, "images": self._images}

    def in_turns(self, turns: Sequence[Message]) -> list[Any]:
        """Return the prompt's turns. One with pictures has a list of parts as its content."""
        return [self._in_turn(turn) if "pictures" in turn else turn for turn in turns]

    def _in_turn(self, turn: Message) -> dict[str, object]:
        parts = content_parts(turn, lambda each: {"type": "image", "image": self._opened[each]})
        return {**as_written(turn), "content": parts}


def row_with_prompt(
    columns: Mapping[str, object], turns: Sequence[Message], *, is_chat: bool
) -> dict[str, object]:
    """Return a row's columns and pictures, with its `prompt` as turns or the last turn's text."""
    pictures = OpenedPictures(turns)
    prompt = pictures.in_turns(turns) if is_chat else text_of(turns[-1])
    return pictures.in_columns(columns) | {"prompt": prompt}


def text_of(turn: Message) -> str:
    """Return a turn's text without the places of its pictures."""
    parts = content_parts(turn, lambda _: {"text": ""})
    return "".join(part["text"] for part in parts)
