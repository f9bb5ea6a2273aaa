"""Recognises the ways in which rows write a picture. Nothing here opens one.

A *value* gives one picture. It is a path, a `data:` URL, bare base64, bytes, or an object that has
one of those, such as the Hub's `{"bytes": ..., "path": ...}`. Values stand in a row's picture
column, under a turn's `images`, or in a *part* of a turn's content, such as
`{"type": "image", "path": "cat.png"}`. A part without a value is a *slot* for one of the column's.
"""

import ast
import base64
import binascii
import contextlib
import dataclasses
import functools
import json
import os
import re
import urllib.parse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from determined_llm.data.reading.rows import Row, normal_name
from determined_llm.rendering.pictures import Picture
from determined_llm.storage.paths import is_url, path_of
from determined_llm.utils.errors import Outage, UserError

NO_COLUMN = "none"
"""With `columns: {image: none}`, no column holds pictures, whatever its name."""
USUAL_COLUMNS = ("image", "images")
ROOT_COLUMN = "image_root"
"""A row's relative paths start at this folder, if it has this column. `infer` writes it."""
PICTURE_FILE = re.compile(
    r"\.(png|jpe?g|jfif|gif|webp|bmp|tiff?|hei[cf]|avif|jp2|jxl|svg)(\?\S*)?$", re.IGNORECASE
)
"""Matches the end of a picture's name, also in a format that is then refused."""

_PART_TYPES = ("image", "image_url", "input_image")
# The keys of an object that may hold a value. The first that is filled counts.
_VALUE_KEYS = ("bytes", "base64", "image", "image_url", "url", "path")
# How the formats' first bytes read in base64. A JPEG's would otherwise pass for a path.
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|UklGR|R0lGOD|Qk|SUkqA|TU0AK)[A-Za-z0-9+/=\s]{40,}")
_TURNS_AS_JSON = re.compile(r'\s*\[\s*\{\s*"')
_WEB_SCHEMES = ("http://", "https://")


@dataclasses.dataclass(frozen=True)
class WrittenPicture(Picture):
    """A picture as its row gives it, before it is read. It has no digest and no size yet."""

    value: str | bytes | None = dataclasses.field(default=None, repr=False)
    """A file's name, a `data:` URL, base64 or bytes. It is None for a slot."""
    index: int | None = None
    """Which of the row's pictures a slot asks for, if it says."""

    @property
    def file_name(self) -> str | None:
        """The path or URL as the row writes it, or None if the picture lies inside the row."""
        return self.value if isinstance(self.value, str) and not is_inline(self.value) else None


def is_part(part: object) -> bool:
    """Return whether a part of a turn's content is a picture, or a slot for one."""
    if not isinstance(part, dict):
        return False
    if part.get("type") is None:  # As in Qwen's `{"image": "cat.png"}`.
        return bool(part.get("image") or part.get("image_url")) and not part.get("text")
    return part["type"] in _PART_TYPES


def from_part(part: dict[str, Any], where: str) -> WrittenPicture:
    """Return the picture of a part for which `is_part` holds."""
    index = part.get("index")
    value = _value_in(part, where)
    return WrittenPicture("", 0, 0, value=value, index=index if type(index) is int else None)


def from_cell(cell: object, where: str) -> list[WrittenPicture]:
    """Return the pictures in a column or under a turn's `images`: none, one or a list of them."""
    values = (_value_in(item, where) for item in _items_of(cell))
    return [WrittenPicture("", 0, 0, value=value) for value in values if value is not None]


def _items_of(cell: object) -> list[Any]:
    cell = _decoded(cell)
    return cell if isinstance(cell, list) else [cell]


def _decoded(cell: object) -> object:
    """Parse a list or an object in a table's cell: as JSON, or as pandas writes it."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(cell.strip())
    return cell


def _value_in(given: object, where: str) -> str | bytes | None:
    if given is None or isinstance(given, bytes):
        return given
    if isinstance(given, str):
        return given.strip() or None
    if isinstance(given, dict):
        for key in _VALUE_KEYS:
            value = _value_in(given.get(key), where)
            if isinstance(value, str) and key in ("bytes", "base64") and not is_inline(value):
                return f"data:;base64,{value}"
            if value is not None:
                return value
        if is_part(given) or given.keys() <= set(_VALUE_KEYS):
            return None
    raise UserError(
        f"{where}: expected a picture, got {given!r:.60}. Give its path, its bytes or base64."
    )


def is_inline(value: str | bytes) -> bool:
    """Return whether a value holds the picture itself, and not the name of its file."""
    if isinstance(value, bytes):
        return True
    return value.startswith("data:") or bool(_BARE_BASE64.fullmatch(value))


def inline_bytes(value: str | bytes, where: str) -> bytes:
    """Return the bytes of a value for which `is_inline` holds."""
    if isinstance(value, bytes):
        return value
    encoded = value.partition(",")[2] if value.startswith("data:") else value
    encoded = "".join(encoded.split()).rstrip("=")
    try:
        return base64.b64decode(encoded + "=" * (-len(encoded) % 4), b"-_", validate=True)
    except (binascii.Error, ValueError):
        raise UserError(f"{where}: a picture is not valid base64. Encode it again.") from None


def is_relative(name: str) -> bool:
    """Return whether the name of a picture's file starts at the folder of the rows' file."""
    return not (is_url(name) or name.startswith(("/", "~/")))


def has_only_links(row: Row) -> bool:
    """Return whether the row's picture columns hold web addresses, and nothing else."""
    columns = picture_columns(row, None)
    items = [item for name in columns for item in _items_of(row.fields[name]) if item]
    is_link = (isinstance(item, str) and item.startswith(_WEB_SCHEMES) for item in items)
    return bool(items) and all(is_link)


def address_of(name: str, rows_file: str | None) -> str:
    """Return the absolute path or the URL of a picture's file.

    A relative name starts at the folder of `rows_file`, or without one at the working folder.
    """
    if name.startswith("file://"):
        name = urllib.parse.unquote(name.removeprefix("file://"))
    if is_url(name):
        return name
    name = name.replace("\\", "/")  # The rows may have been written on Windows.
    if name.startswith("~/"):
        name = os.path.expanduser(name)  # noqa: PTH111 - the name stays text
    folder = (rows_file or "").rpartition("/")[0]
    if is_url(folder) and not name.startswith("/"):
        scheme, _, inside = folder.partition("://")
        bucket, _, prefix = inside.partition("/")
        return f"{scheme}://{bucket}{os.path.normpath(f'/{prefix}/{name}'.replace('//', '/'))}"
    start = Path(f"{folder}/") if rows_file and not is_url(rows_file) else Path()
    # A `..` stays in the path, since after a link only the system knows where it leads.
    return str((start / name).absolute())


def picture_columns(row: Row, named: str | None) -> list[str]:
    """Return the row's columns that are meant to hold its pictures, even if they are empty.

    `named` is the job's `columns.image`. In a row without it, a column called `image` or `images`
    counts, unless it holds something else, such as a container's name.
    """
    if named == NO_COLUMN:
        return []
    if named:
        found = [name for name in row.fields if normal_name(name) == normal_name(named)]
        if found:
            return found
    usual = [name for name in row.fields if name.strip().lower() in USUAL_COLUMNS]
    return [name for name in usual if not _holds_other_data(row, name)]


def _holds_other_data(row: Row, column: str) -> bool:
    items = [item for item in _items_of(row.fields[column]) if item not in (None, "")]
    return bool(items) and not any(_looks_like_picture(item, row.file) for item in items)


def _looks_like_picture(item: object, rows_file: str | None) -> bool:
    if isinstance(item, dict):
        return not item or not item.keys().isdisjoint(_VALUE_KEYS)
    if isinstance(item, list):  # It may be pixels as numbers, which must not pass unseen.
        return True
    if not isinstance(item, str | bytes):
        return False
    if isinstance(item, bytes) or is_inline(item) or item.startswith(_WEB_SCHEMES):
        return True
    name = item.strip()
    if PICTURE_FILE.search(name[-300:]):
        return True
    address = address_of(name, rows_file)
    # A name in a folder that exists means a file, so that a missing one does not pass unseen.
    is_in_folder = "/" in name.strip("/") and _exists(address.rpartition("/")[0], as_folder=True)
    return is_in_folder or _exists(address, as_folder=False)


@functools.lru_cache(1024)
def _exists(address: str, *, as_folder: bool) -> bool:
    try:
        path = path_of(address)
        return path.is_dir() if as_folder else path.is_file()
    except Outage:
        raise
    except (OSError, ValueError):
        return False


Change = Callable[[str | bytes], object]
"""A function that is given a value, and returns what is to stand in its place."""


def changed_fields(row: Row, columns: Mapping[Any, str] | None, change: Change) -> dict[str, Any]:
    """Return a copy of the row's fields, with `change` applied to each value of a picture.

    This goes by the values' form alone, so it serves any layout, and raises nothing for a bad row.
    `columns` is the job's mapping from roles to columns.
    """
    named = (columns or {}).get("image")
    own_columns = picture_columns(row, named)
    fields = {}
    for name, cell in row.fields.items():
        outer, _, inner = (named or "").partition(".")
        if name in own_columns:
            fields[name] = _keeping_json(cell, lambda decoded: _changed_values(decoded, change))
        elif inner and normal_name(name) == normal_name(outer):
            path = inner.split(".")
            along = functools.partial(_changed_along, path=path, change=change)
            fields[name] = _keeping_json(cell, along)
        elif isinstance(cell, str) and not (_TURNS_AS_JSON.match(cell) and '"image' in cell):
            fields[name] = cell
        else:
            fields[name] = _keeping_json(cell, lambda decoded: _changed_parts(decoded, change))
    return fields


def values_of(row: Row, columns: Mapping[Any, str] | None) -> list[str | bytes]:
    """Return the value of each picture in a row of any layout."""
    values: list[str | bytes] = []

    def note(value: str | bytes) -> object:
        values.append(value)
        return value

    changed_fields(row, columns, note)
    return values


def with_absolute_paths(row: Row, columns: Mapping[Any, str] | None) -> dict[str, Any]:
    """Return the row's fields for a file in another folder, where relative paths would break."""

    def absolute(value: str | bytes) -> object:
        return (
            value if isinstance(value, bytes) or is_inline(value) else address_of(value, row.file)
        )

    return changed_fields(row, columns, absolute)


def _keeping_json(cell: object, edit: Callable[[object], object]) -> object:
    """Edit a cell's value. JSON text stays text, and is spelled as before if nothing changes."""
    decoded = _decoded(cell)
    edited = edit(decoded)
    if decoded is cell:
        return edited
    return cell if edited == decoded else json.dumps(edited, ensure_ascii=False, default=_as_base64)


def _as_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _changed_values(given: Any, change: Change) -> object:
    if isinstance(given, list):
        return [_changed_values(item, change) for item in given]
    if isinstance(given, dict):
        key = next((key for key in _VALUE_KEYS if given.get(key)), None)
        if key is None:
            return given
        value = given[key]
        if key in ("bytes", "base64") and isinstance(value, str) and not is_inline(value):
            as_url = f"data:;base64,{value}"
            changed = change(as_url)
            return given | {key: value if changed is as_url else changed}
        return given | {key: _changed_values(value, change)}
    if isinstance(given, str) and given.strip():
        stripped = given.strip()
        changed = change(stripped)
        return given if changed is stripped else changed
    return change(given) if isinstance(given, bytes) else given


def _changed_along(given: Any, path: list[str], change: Change) -> object:
    """Change the values in the nested field that a dotted `columns.image` leads to."""
    if not path:
        return _changed_values(given, change)
    if not isinstance(given, list | dict):
        return given
    changed = given.copy()
    for key in range(len(given)) if isinstance(given, list) else given:
        if normal_name(str(key)) == normal_name(path[0]):
            changed[key] = _changed_along(given[key], path[1:], change)
    return changed


def _changed_parts(given: Any, change: Change) -> object:
    """Change the values in all the turns that a cell holds, however deeply."""
    if isinstance(given, list) and given and isinstance(given[0], list | dict):
        return [_changed_parts(item, change) for item in given]
    if not isinstance(given, dict):
        return given
    if not any(key.strip().lower() in ("role", "from") for key in given):
        return {key: _changed_parts(item, change) for key, item in given.items()}
    turn = {}
    for key, item in given.items():
        if key.strip().lower() in USUAL_COLUMNS:
            item = _changed_values(item, change)
        elif isinstance(item, list):
            item = [_changed_values(part, change) if is_part(part) else part for part in item]
        turn[key] = item
    return turn
