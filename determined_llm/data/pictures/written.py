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
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from determined_llm.data.reading.rows import Row, normal_name
from determined_llm.rendering.pictures import Picture
from determined_llm.storage.paths import is_url, path_of
from determined_llm.utils.errors import Outage, UserError

NO_COLUMN = "none"
"""With `columns: {image: none}`, no column holds pictures, whatever its name."""
USUAL_COLUMNS = ("image", "images")
AND = "+"
"""Joins the names of several columns of pictures, as in `columns: {image: front+back}`."""
ROOT_COLUMN = "image_root"
"""A row's relative paths start at this folder, if it has this column. `infer` writes it."""
PICTURE_FILE = re.compile(
    r"\.(png|jpe?g|jfif|gif|webp|bmp|tiff?|hei[cf]|avif|jp2|jxl|svg)(\?\S*)?$", re.IGNORECASE
)
"""Matches the end of a picture's name, also in a format that is then refused."""

_PART_TYPES = ("image", "image_url", "input_image")
# The keys of an object that may hold a value. The first that is filled counts.
_VALUE_KEYS = ("bytes", "base64", "image", "image_url", "url", "path")
_FIRST_BYTES = re.compile(
    rb"\xff\xd8\xff|\x89PNG|RIFF.{4}WEBP|GIF8[79]a|BM.{4}\x00{4}|II\*\x00|MM\x00\*", re.DOTALL
)
# How those bytes read in base64, of either alphabet. A JPEG's would otherwise pass for a path.
_FIRST_LETTERS = r"[/_]9j[/_]|iVBORw0KGgo|UklGR.{7}RUJQ|R0lGOD|Qk.{6}AAAA|SUkqA|TU0AK"
_BASE64 = r"[A-Za-z0-9+/_=\s-]"
# A picture as text: a `data:` URL, base64, or what Python's `str` makes of bytes.
_PICTURE_AS_TEXT = re.compile(
    rf"data:image/[\w.+-]+[;,].*|(b')?({_FIRST_LETTERS}){_BASE64}{{40,}}'?"
    r"""|b['"](\\x89PNG|\\xff\\xd8\\xff).*""",
    re.DOTALL,
)
# No path is so long. It may be a format that we do not know, which is then refused.
_LONG_BASE64 = re.compile(r"[A-Za-z0-9+/_=\r\n-]{1024,}")
_PYTHON_BYTES = ("b'", 'b"')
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
    if part.get("type") in _PART_TYPES:
        return True
    # Qwen's `{"image": "cat.png"}` has no type. A part may also hold a picture and text.
    has_picture = bool(part.get("image") or part.get("image_url"))
    return has_picture and (part.get("type") is None or bool(part.get("text")))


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
        is_empty = is_part(given) or given.keys() <= set(_VALUE_KEYS)
        if is_empty and not _hides_picture(given | {"text": None}):
            return None
    raise UserError(
        f"{where}: expected a picture, got {given!r:.60}. Give its path, its bytes or base64."
    )


def is_inline(value: str | bytes) -> bool:
    """Return whether a value holds the picture itself, and not the name of its file."""
    if isinstance(value, bytes):
        return True
    if value.startswith("data:"):
        return True
    if value.startswith(_PYTHON_BYTES):
        return not has_picture_ending(value)
    return bool(_PICTURE_AS_TEXT.fullmatch(value) or _LONG_BASE64.fullmatch(value))


def is_embedded(value: object) -> bool:
    """Return whether a value of any column is plainly a picture itself."""
    if isinstance(value, str):
        return bool(_PICTURE_AS_TEXT.fullmatch(value))
    if isinstance(value, dict):
        return "bytes" in value and value.keys() <= {"bytes", "path"}  # As the Hub stores one.
    return isinstance(value, bytes) and bool(_FIRST_BYTES.match(value))


def has_picture_ending(value: object) -> bool:
    """Return whether a value is text that ends as the name of a picture's file does."""
    if not isinstance(value, str):
        return False
    last_word = value[-300:].rstrip().rpartition(" ")[2]
    return "." in last_word and bool(PICTURE_FILE.search(last_word))


def is_plain_text(cell: object) -> bool:
    """Return quickly whether a cell is text that neither is nor names a picture, as most are."""
    return isinstance(cell, str) and not (
        _PICTURE_AS_TEXT.match(cell) or cell.endswith("]") or has_picture_ending(cell)
    )


def first_item(cell: object) -> object:
    """Return a cell's value, or the first one if it holds a list, as a column of pictures may."""
    if isinstance(cell, str) and cell.endswith(("']", '"]')) and has_picture_ending(cell[:-2]):
        cell = _decoded(cell)
    return cell[0] if isinstance(cell, list) and cell else cell


def _leaves(given: object) -> Iterator[object]:
    """Yield the values in an object or a list, however deeply they lie."""
    if not isinstance(given, list | dict):
        yield given
        return
    for item in given.values() if isinstance(given, dict) else given:
        yield from _leaves(item)


def _hides_picture(given: dict[str, Any]) -> bool:
    """Return whether an object has a picture under any key, such as `src`."""
    return any(has_picture_ending(leaf) or is_embedded(leaf) for leaf in _leaves(given))


def inline_bytes(value: str | bytes, where: str) -> bytes:
    """Return the bytes of a value for which `is_inline` holds."""
    if isinstance(value, bytes):
        return value
    if value.startswith(_PYTHON_BYTES):
        return _python_bytes(value, where)
    encoded = value.partition(",")[2] if value.startswith("data:") else value
    encoded = "".join(encoded.split()).rstrip("=")
    try:
        return base64.b64decode(encoded + "=" * (-len(encoded) % 4), b"-_", validate=True)
    except (binascii.Error, ValueError):
        raise UserError(f"{where}: a picture is not valid base64. Encode it again.") from None


def _python_bytes(text: str, where: str) -> bytes:
    """Return the picture in what Python's `str` has made of its bytes, or of their base64."""
    try:
        content = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError):
        content = None
    if not isinstance(content, bytes):
        raise UserError(f"{where}: a picture's bytes are cut off or damaged. Write them as base64.")
    as_text = content.decode("latin-1")
    return inline_bytes(as_text, where) if re.fullmatch(f"{_BASE64}+", as_text) else content


def is_file(name: str, rows_file: str | None) -> bool:
    """Return whether a name leads to a file. No bucket is asked but that of the rows."""
    address = address_of(name.strip(), rows_file)
    if is_url(address) and address.split("/")[:3] != (rows_file or "").split("/")[:3]:
        return False
    return _exists(address, as_folder=False)


def is_relative(name: str) -> bool:
    """Return whether the name of a picture's file starts at the folder of the rows' file."""
    return not (is_url(name) or name.startswith(("/", "~/")))


def has_only_links(row: Row) -> bool:
    """Return whether the row's picture columns hold web addresses, and nothing else."""
    columns = picture_columns(row, None)
    items = [item for name in columns for item in _items_of(row.fields[name]) if item]
    return bool(items) and all(map(_is_link, items))


def _is_link(item: object) -> bool:
    if isinstance(item, dict):
        leaves = list(_leaves(item))
        return any(map(_is_link, leaves)) and not any(map(is_embedded, leaves))
    return isinstance(item, str) and item.startswith(_WEB_SCHEMES)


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


def names_in(named: str | None) -> list[str]:
    """Return the columns that a job's `columns.image` may mean. A name may itself hold `AND`."""
    if not named:
        return []
    return list(dict.fromkeys([named, *(name.strip() for name in named.split(AND))]))


def named_columns(columns: Mapping[Any, str] | None) -> list[str]:
    """Return all the columns that a job's `columns` names, with each of those for pictures."""
    others = [name for role, name in (columns or {}).items() if role != "image"]
    return others + names_in((columns or {}).get("image"))


def picture_columns(row: Row, named: str | None) -> list[str]:
    """Return the row's columns that are meant to hold its pictures, even if they are empty.

    `named` is the job's `columns.image`. In a row without it, a column called `image` or `images`
    counts, unless it holds something else, such as a container's name.
    """
    if named == NO_COLUMN:
        return []
    if named:
        wanted = list(map(normal_name, names_in(named)))
        found = [name for name in row.fields if normal_name(name) in wanted]
        if found:
            return sorted(found, key=lambda name: wanted.index(normal_name(name)))
    return [
        name
        for name in row.fields
        if normal_name(name) in USUAL_COLUMNS and not _holds_other_data(row, name)
    ]


def _holds_other_data(row: Row, column: str) -> bool:
    items = [item for item in _items_of(row.fields[column]) if item not in (None, "")]
    return bool(items) and not any(_looks_like_picture(item, row.file) for item in items)


def _looks_like_picture(item: object, rows_file: str | None) -> bool:
    if isinstance(item, dict):
        return not item or not item.keys().isdisjoint(_VALUE_KEYS) or _hides_picture(item)
    if isinstance(item, list):  # It may be pixels as numbers, which must not pass unseen.
        return True
    if not isinstance(item, str | bytes):
        return False
    if isinstance(item, bytes) or is_inline(item) or item.startswith(_WEB_SCHEMES):
        return True
    name = item.strip()
    if has_picture_ending(name):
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
    dotted = [name.split(".") for name in names_in(named) if "." in name] if named else []
    fields = {}
    for name, cell in row.fields.items():
        if name in own_columns:
            fields[name] = _keeping_json(cell, lambda decoded: _changed_values(decoded, change))
        elif dotted and (paths := _paths_inside(name, dotted)):
            for path in paths:
                along = functools.partial(_changed_along, path=path, change=change)
                cell = _keeping_json(cell, along)
            fields[name] = cell
        elif isinstance(cell, str) and not (_TURNS_AS_JSON.match(cell) and '"image' in cell):
            fields[name] = cell
        else:
            fields[name] = _keeping_json(cell, lambda decoded: _changed_parts(decoded, change))
    return fields


def _paths_inside(column: str, dotted: list[list[str]]) -> list[list[str]]:
    return [inner for outer, *inner in dotted if normal_name(outer) == normal_name(column)]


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
