"""Makes references to pictures, and gives a reference's pixels to a model, a server or a page.

    picture = picture_at("photos/cat.png", "rows.jsonl, line 3")
    picture_inputs(spec.pictures, picture)   # For an example: `example.media[0].picture`.
    data_url(picture)                        # "data:image/png;base64,..."

Any thread may call any function. Each raises `UserError` for a picture that is missing, broken or
huge, or whose bytes have changed since its reference was made. Only disks and object storage are
read, and never the web.
"""

import base64
import io
import os
import stat
from typing import TYPE_CHECKING

import xxhash
from PIL import Image

from determined_llm.data.pictures import decoding
from determined_llm.rendering.pictures import Picture
from determined_llm.rendering.processor import PictureProcessor, scaled_down
from determined_llm.storage.paths import is_url, path_of
from determined_llm.utils.errors import Outage, UserError, first_line

if TYPE_CHECKING:
    import torch

INSIDE = "inside:"
"""Begins the address of a picture that lies inside a row. The file of rows follows it."""
_BUCKET_SCHEMES = ("s3://", "gs://", "az://")
_JPEG_START = b"\xff\xd8\xff"
_REMEMBERED_SIZES = 2**14
_sizes: dict[str, tuple[int, int]] = {}
"""The sizes of the pictures that were last found to be whole, by digest."""


def picture_at(name: str, where: str) -> Picture:
    """Return the reference to the picture in a file, after reading and checking it.

    `name` is a path, which is absolute or starts at the working folder, or a bucket's URL. `where`
    begins error messages.
    """
    if is_url(name) and not name.startswith(_BUCKET_SCHEMES):
        raise UserError(
            f"{where}: a picture is given as a URL, and none is ever fetched. Download the "
            "pictures, and name their files."
        )
    address = name if is_url(name) else os.path.abspath(os.path.expanduser(name))  # noqa: PTH100, PTH111
    what = f"{where}: the picture {address:.300}"
    return _checked(read_file(address, what), address, what)


def picture_of(content: bytes, where: str, rows_file: str = "") -> Picture:
    """Return the reference to a picture that lies inside a row, after checking its bytes."""
    picture = _checked(content, INSIDE + rows_file, f"{where}: the picture")
    return Picture(picture.digest, picture.width, picture.height, picture.address, content)


def open_picture(picture: Picture) -> Image.Image:
    """Return a picture's pixels: upright, in RGB, and on white where it is transparent."""
    return decoding.decode(_content_of(picture), f"The picture {picture.address}")


def picture_inputs(processor: PictureProcessor, picture: Picture) -> dict[str, "torch.Tensor"]:
    """Return a model's inputs for one picture, as `PictureProcessor.inputs` describes them."""
    return processor.inputs(open_picture(picture))


def data_url(picture: Picture, max_pixels: int | None = None) -> str:
    """Return a picture for a server: upright, scaled down to `max_pixels`, and encoded anew.

    Only pixels are sent, and nothing else that the file holds. A JPEG stays one, at a high
    quality, since it would be many times as large as a PNG. Any other picture loses nothing.
    """
    content = _content_of(picture)
    image = scaled_down(decoding.decode(content, f"The picture {picture.address}"), max_pixels)
    if content.startswith(_JPEG_START):
        return _as_url(image, "jpeg", quality=95, subsampling=0)
    return _as_url(image, "png", compress_level=3)


def thumbnail(picture: Picture, side: int = 128) -> str:
    """Return a `data:` URL of a JPEG of at most `side` by `side` pixels, which takes a few kB."""
    image = open_picture(picture)
    image.thumbnail((side, side))
    return _as_url(image, "jpeg", quality=70)


def digest_of_bytes(content: bytes) -> str:
    """Return the `Picture.digest` of a picture's file."""
    return xxhash.xxh3_128_hexdigest(content)


def read_file(address: str, what: str) -> bytes:
    """Return the bytes of a picture's file. `what` names it at the start of an error message."""
    missing = UserError(
        f"{what} is not there. Correct its path, which starts at the folder of the rows' file."
    )
    try:
        path = path_of(address)
        # Reading a pipe or a device might never end.
        is_file = stat.S_ISREG(path.on_disk.stat().st_mode) if path.on_disk else path.is_file()
        if not is_file:
            raise missing
        if path.size() > decoding.MAX_BYTES:
            raise UserError(f"{what} is larger than {decoding.MAX_BYTES:,} bytes. Scale it down.")
        with path.open("rb") as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        raise missing from None
    except Outage:
        raise
    except (OSError, ValueError) as error:
        if str(error).startswith(what):
            raise
        raise UserError(f"{what} cannot be read ({first_line(error)}).") from None


def _checked(content: bytes, address: str, what: str) -> Picture:
    digest = digest_of_bytes(content)
    size = _sizes.get(digest)
    if size is None:
        size = decoding.checked_size(content, what)
        if len(_sizes) >= _REMEMBERED_SIZES:
            _sizes.clear()
        _sizes[digest] = size
    return Picture(digest, *size, address)


def _content_of(picture: Picture) -> bytes:
    if picture.content is not None:
        return picture.content
    what = f"The picture {picture.address}"
    content = read_file(picture.address, what)
    if digest_of_bytes(content) != picture.digest:
        raise UserError(
            f"{what} has changed since its row was read. Put the earlier picture back, or start "
            "the job anew."
        )
    return content


def _as_url(image: Image.Image, kind: str, **options: int) -> str:
    encoded = io.BytesIO()
    image.save(encoded, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"
