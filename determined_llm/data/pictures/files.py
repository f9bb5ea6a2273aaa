"""Makes references to pictures, and gives a reference's pixels to a model, a server or a page.

    picture = picture_at("photos/cat.png", "rows.jsonl, line 3")
    picture_inputs(spec.pictures, picture)   # For an example: `example.media[0].picture`.
    data_url(picture)                        # "data:image/png;base64,..."

Any thread may call any function. Each raises `UserError` for a picture that is missing, broken or
huge, or whose bytes have changed since its reference was made. Only disks and object storage are
read, and never the web.
"""

import base64
import dataclasses
import io
from typing import TYPE_CHECKING

from PIL import Image

from determined_llm.data.pictures import decoding, embedded, written
from determined_llm.rendering.pictures import Picture, digest_of_bytes
from determined_llm.rendering.processor import PictureProcessor, scaled_down
from determined_llm.storage.paths import is_url, path_of
from determined_llm.utils.errors import UserError, first_line

if TYPE_CHECKING:
    import torch

INSIDE = "inside:"
"""Begins the address of a picture that lies inside a row. Its `Row.source` follows."""
_BUCKET_SCHEMES = ("s3://", "gs://", "az://")
_JPEG_START = b"\xff\xd8\xff"
_WHERE_PATHS_START = "A relative path starts at the folder of the rows' file."
_RESTORE = "Put the earlier picture back, or start the job anew. Prepare any prepared data again."
_REMEMBERED_SIZES = 2**14
_sizes: dict[str, tuple[int, int]] = {}
"""The sizes of the pictures that were last found to be whole, by digest."""


def picture_at(name: str, where: str) -> Picture:
    """Return the reference to the picture in a file, after reading and checking it.

    `name` is a path, which is absolute or starts at the working folder, or a bucket's URL. `where`
    begins error messages.
    """
    address = written.address_of(name, None)
    if is_url(address) and not address.startswith(_BUCKET_SCHEMES):
        raise UserError(
            f"{where}: a picture is given as a URL, and none is ever fetched. Download the "
            "pictures, and name their files."
        )
    try:
        path_of(address)
    except UserError as error:  # Its message leaves out any secret that the URL holds.
        raise UserError(f"{where}: {error}") from None
    what = f"{where}: the picture {address:.300}"
    return _checked(_read_file(address, what, _WHERE_PATHS_START), address, what)


def picture_of(content: bytes, where: str, source: str = "") -> Picture:
    """Return the reference to a picture that lies inside a row, after checking its bytes.

    `source` is the row's `Row.source`, which a reference needs if it is to be stored.
    """
    picture = _checked(content, INSIDE + source, f"{where}: the picture")
    return dataclasses.replace(picture, content=content)


def stored(picture: Picture) -> Picture:
    """Return a reference that holds no bytes, after copying any that it held into the cache."""
    if picture.content is None:
        return picture
    embedded.keep(picture.address.removeprefix(INSIDE), picture.content)
    return dataclasses.replace(picture, content=None)


def name_of(picture: Picture) -> str:
    """Return where a picture is, for people: its path, or "inside" and the file of its row."""
    if picture.address.startswith(INSIDE):
        return f"inside {embedded.shown(picture.address.removeprefix(INSIDE))}"
    return picture.address


def open_picture(picture: Picture) -> Image.Image:
    """Return a picture's pixels: upright, in RGB, and on white where it is transparent."""
    return decoding.decode(_content_of(picture), f"The picture {name_of(picture)}")


def check_unchanged(picture: Picture) -> None:
    """Raise `UserError` if a picture is missing or has changed. Nothing is decoded."""
    _content_of(picture)


def picture_inputs(processor: PictureProcessor, picture: Picture) -> dict[str, "torch.Tensor"]:
    """Return a model's inputs for one picture, as `PictureProcessor.inputs` describes them."""
    return processor.inputs(open_picture(picture))


def data_url(picture: Picture, max_pixels: int | None = None) -> str:
    """Return a picture for a server: upright, scaled down to `max_pixels`, and encoded anew.

    Only pixels are sent, and nothing else that the file holds. A JPEG stays one, at a high
    quality, since it would be many times as large as a PNG. Any other picture loses nothing.
    """
    content = _content_of(picture)
    image = scaled_down(decoding.decode(content, f"The picture {name_of(picture)}"), max_pixels)
    if content.startswith(_JPEG_START):
        return _as_url(image, "jpeg", quality=95, subsampling=0)
    return _as_url(image, "png", compress_level=3)


def thumbnail(picture: Picture, side: int = 128) -> str:
    """Return a `data:` URL of a JPEG of at most `side` by `side` pixels, which takes a few kB."""
    image = open_picture(picture)
    image.thumbnail((side, side))
    return _as_url(image, "jpeg", quality=70)


def _read_file(address: str, what: str, if_missing: str) -> bytes:
    """Return the bytes of a picture's file. `what` begins an error, and `if_missing` is advice."""
    path = path_of(address)
    try:
        if not path.is_file():  # That also rules out a pipe, whose reading might never end.
            raise UserError(f"{what} is not there. {if_missing}")
        if path.size() > decoding.MAX_BYTES:
            raise UserError(f"{what} is larger than {decoding.MAX_BYTES:,} bytes. Scale it down.")
        with path.open("rb") as file:
            return file.read()
    except OSError as error:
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
    if picture.address.startswith(INSIDE):
        return embedded.find(picture.address.removeprefix(INSIDE), picture.digest)
    what = f"The picture {name_of(picture)}"
    content = _read_file(picture.address, what, _RESTORE)
    if digest_of_bytes(content) != picture.digest:
        raise UserError(f"{what} has changed since its row was read. {_RESTORE}")
    return content


def _as_url(image: Image.Image, kind: str, **options: int) -> str:
    encoded = io.BytesIO()
    image.save(encoded, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"
