"""Makes the small pictures that reports show, within a bound on their total size.

    thumbnails = Thumbnails()
    for row, pictures in rows:               # The most important rows come first.
        row |= thumbnails.field(pictures)    # {"thumbnails": ["data:image/jpeg;base64,...", ""]}

`records/report.html` shows that field of an answer, a sample or a group of rollouts.
"""

from collections.abc import Sequence

from determined_llm.data.pictures.files import thumbnail
from determined_llm.rendering.pictures import Picture
from determined_llm.utils.errors import Outage, UserError

PAGE_BYTES = 2_000_000
"""The room for thumbnails on one page. It holds about 500."""
_MOST_IN_A_ROW = 8


class Thumbnails:
    """Hands out thumbnails until they have filled `room` bytes. Each picture is decoded once."""

    def __init__(self, room: int = PAGE_BYTES) -> None:
        self._room = room
        self._made: dict[Picture, str] = {}

    def field(self, pictures: Sequence[Picture]) -> dict[str, list[str]]:
        """Return the field that shows a row's pictures, or `{}` if it has none.

        A picture that is not shown has an empty text. That is so once the room is used up, after a
        row's first eight pictures, and if the picture can no longer be read.
        """
        if not pictures:
            return {}
        shown = [self._take(picture) for picture in pictures[:_MOST_IN_A_ROW]]
        left_out = ["" for _ in pictures[_MOST_IN_A_ROW:]]
        return {"thumbnails": shown + left_out}

    def _take(self, picture: Picture) -> str:
        if self._room <= 0:
            return ""
        if picture not in self._made:
            try:
                self._made[picture] = thumbnail(picture)
            except (UserError, Outage):  # A finished job must not fail for its report's sake.
                self._made[picture] = ""
        self._room -= len(self._made[picture])
        return self._made[picture] if self._room >= 0 else ""
