"""Decodes a picture's bytes into upright RGB pixels, and refuses all that is no usable picture.

`what` begins each error message, as in "rows.jsonl, line 3: the picture cat.png".
"""

import contextlib
import io
import struct
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from determined_llm.utils.errors import UserError, first_line

MAX_PIXELS = 80_000_000
"""A picture with more pixels is refused before it is decoded. This many take 320 MB."""
MAX_BYTES = 2**28
"""A picture's file that is larger is refused before it is read."""

# Pillow knows many more, some of which run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF")
_BROKEN = (OSError, ValueError, SyntaxError, EOFError, TypeError, LookupError, struct.error)
_UPRIGHT_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_ON_ITS_SIDE = (5, 6, 7, 8)
_WHITE = (255, 255, 255, 255)
_SIXTEEN_BITS = 2**16 - 1
_PNG_BIT_DEPTH = 24  # Where it stands in the file.
_WHITE_IS_ZERO = 0


def decode(content: bytes, what: str) -> Image.Image:
    """Return the picture as it is meant to be seen: upright, in RGB, and on white if transparent.

    An animation gives its first frame. Raise `UserError` if it is broken, huge or no picture.
    """
    with _opened(content, what) as image:
        image.load()
        turn = _UPRIGHT_BY_ORIENTATION.get(_orientation(image))
        if image.format == "PNG":
            _scale_transparent_colour(image, bits=content[_PNG_BIT_DEPTH])
        rgb = _as_rgb(image)
        return rgb if turn is None else rgb.transpose(turn)


def checked_size(content: bytes, what: str) -> tuple[int, int]:
    """Return the width and height that `decode` gives, and refuse all that it would refuse."""
    with _opened(content, what) as image:
        width, height = image.size
        # A JPEG's data is all read at an eighth of its size too, which is several times quicker.
        image.draft(None, (1, 1))
        image.load()
        _as_rgb(image.crop((0, 0, 1, 1)))  # Some colour spaces cannot be converted.
        return (height, width) if _orientation(image) in _ON_ITS_SIDE else (width, height)


def _orientation(loaded: Image.Image) -> int:
    """Return the EXIF orientation that is still to be undone. Loading undoes that of a TIFF."""
    # `ImageOps.exif_transpose` also writes the EXIF data back, which fails for some cameras.
    try:
        return int(loaded.getexif().get(ExifTags.Base.Orientation, 1))
    except _BROKEN:
        return 1


@contextlib.contextmanager
def _opened(content: bytes, what: str) -> Iterator[Image.Image]:
    """Yield the picture with only its header read, and explain the errors of decoding it."""
    too_large = f"more than the limit of {MAX_PIXELS:,} pixels. Scale it down."
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise UserError(f"{what} is {image.width:,} by {image.height:,}, {too_large}")
        if image.format == "TIFF" and _has_more_pages(image):
            raise UserError(f"{what} has several pages. Save each as a picture of its own.")
        yield image
    except UserError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise UserError(f"{what} has {too_large}") from None
    except UnidentifiedImageError:
        raise UserError(
            f"{what} is not a JPEG, PNG, WebP, TIFF, BMP or GIF file. Convert it, or remove it."
        ) from None
    except _BROKEN as error:
        raise UserError(f"{what} is broken ({first_line(error)}). Replace or remove it.") from None


def _has_more_pages(image: Image.Image) -> bool:
    """Return whether a TIFF has a second page. A small preview of the first does not count."""
    if not getattr(image, "is_animated", False):
        return False
    image.seek(1)
    is_preview = image.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1
    image.seek(0)
    return not is_preview


def _scale_transparent_colour(png: Image.Image, bits: int) -> None:
    """Bring a PNG's transparent colour to 8 bits, where Pillow has done so only for its pixels."""
    colour = png.info.get("transparency")
    if colour is None:
        return
    if png.mode == "RGB" and bits == 16:
        png.info["transparency"] = tuple(value >> 8 for value in colour)
    elif png.mode == "L" and colour < 2**bits:
        png.info["transparency"] = colour * 255 // (2**bits - 1)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        image = _as_eight_bits(image)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, _WHITE)
        image = Image.alpha_composite(background, image.convert("RGBA"))
    rgb = image.convert("RGB")
    rgb.info = {}  # No metadata, such as where a photo was taken, reaches a server or a page.
    return rgb


def _as_eight_bits(image: Image.Image) -> Image.Image:
    """Scale a grey picture of 16 or 32 bits to 8. Pillow's own conversion clips it to white."""
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    tiff_tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16"):  # A TIFF of 12 bits has this mode too.
        bits, *_ = tiff_tags.get(ExifTags.Base.BitsPerSample, (16,))
        white = 2**bits - 1
    else:  # The file does not say which value is white, so take the first usual one that fits.
        brightest = float(values.max())
        white = next((top for top in (1, 255, _SIXTEEN_BITS) if brightest <= top), int(brightest))
    grey = np.rint(values * (255 / white)).clip(0, 255).astype(np.uint8)
    if tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        grey = 255 - grey  # Pillow does this only for up to 8 bits.
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
