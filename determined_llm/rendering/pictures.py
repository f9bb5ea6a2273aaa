"""A reference to a picture, and the marker that says where in a turn's text it stands.

A turn's `content` is always a string. A turn with pictures lists them under `pictures`, and its
content has one `MARKER` for each, in the same order:

    {"role": "user", "content": f"{MARKER}What is this?", "pictures": [picture]}

Nothing here reads a file. `data.pictures.files` makes references, and opens them.
"""

import dataclasses

import xxhash

MARKER = "\ufdd1"
"""Stands for one picture in a turn's content. Unicode reserves it for a program's own use."""
WRITTEN_MARKER = "<image>"
"""How rows spell the place of a picture, and how it is shown to people."""


@dataclasses.dataclass(frozen=True)
class Picture:
    """Says which picture is meant, and where its bytes are. It holds no decoded pixels.

    Two references are equal, and have the same `repr`, if their pictures have the same bytes. So a
    hash of a chat depends on the content of its pictures, and not on where they lie.
    """

    digest: str
    """A hash of the bytes of the picture's file, as 32 hex digits."""
    width: int
    """The width in pixels, once the picture is turned upright."""
    height: int
    """The height in pixels, once the picture is turned upright."""
    address: str = dataclasses.field(default="", compare=False, repr=False)
    """The absolute path or the bucket's URL of the picture's file. For a picture that lies inside
    a row, as in Parquet or as base64, it is `data.pictures.files.INSIDE` and its `Row.source`."""
    content: bytes | None = dataclasses.field(default=None, compare=False, repr=False)
    """The bytes of a picture that lies inside a row, while that row is in memory."""


def digest_of_bytes(content: bytes) -> str:
    """Return the `Picture.digest` of a picture's file."""
    return xxhash.xxh3_128_hexdigest(content)
