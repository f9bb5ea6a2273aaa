"""Looks inside a row's columns: for nested fields that a job names, and for pictures."""

import contextlib
import json
import re
from collections.abc import Collection
from typing import Any

from determined_llm.data.reading.rows import Row, normal_name
from determined_llm.utils.errors import UserError

OPENAI_INPUT = ("input.messages", "input.tools")
"""Where OpenAI's preference rows keep their prompt."""
_PICTURE_COLUMNS = ("image", "images")
_PICTURE_FILE = re.compile(r"\.(png|jpe?g|gif|webp|bmp|tiff?)(\?\S*)?$", re.IGNORECASE)


def outer_names(paths: Collection[str], names: Collection[str]) -> dict[str, str]:
    """For each path such as `meta.answer` that leads into one of the columns, that column."""
    columns = {normal_name(name): name for name in names}
    found = {}
    for path in paths:
        outer = normal_name(path.partition(".")[0])
        if normal_name(path) not in columns and outer in columns:
            found[path] = columns[outer]
    return found


def with_nested_fields(row: Row, paths: Collection[str]) -> Row:
    """Return the row with each object that a path leads into replaced by its own fields.

    So `{"meta": {"answer": 4, "level": 1}}` gains `meta.answer` and `meta.level`.
    """
    fields = row.fields
    if isinstance(given := fields.get("input"), dict) and "messages" in given:
        paths = [*paths, *OPENAI_INPUT]
    for path in paths:
        fields = _opened_along(fields, normal_name(path))
    return row if fields is row.fields else row._replace(fields=fields)


def _opened_along(fields: dict[str, Any], path: str) -> dict[str, Any]:
    if "." not in path or path in map(normal_name, fields):
        return fields
    for name, value in fields.items():
        if path.startswith(f"{normal_name(name)}.") and (inner := _inner_fields(value)):
            others = {key: item for key, item in fields.items() if key != name}
            opened = {f"{name}.{key}": item for key, item in inner.items()}
            return _opened_along(others | opened, path)
    return fields


def _inner_fields(value: object) -> dict[Any, Any]:
    if isinstance(value, str):  # A table holds an object as JSON text.
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, list):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else {}


def refuse_pictures(row: Row, unused: Collection[str]) -> None:
    """A model that got the text alone would learn, or answer, about a picture that it never saw."""
    for name in unused:
        if _holds_picture(row, name):
            raise UserError(
                f"{row.where}: the field `{name:.40}` holds a picture, and only text can be used. "
                "Remove such rows, or remove that field if the text stands alone."
            )


def _holds_picture(row: Row, name: str) -> bool:
    value = row.fields[name]
    if value in (None, "", "[]", []):
        return False
    if normal_name(name) in _PICTURE_COLUMNS:
        return True
    first = value[0] if isinstance(value, list) else value
    if isinstance(first, dict):
        return "bytes" in first and first.keys() <= {"bytes", "path"}  # As the Hub stores one.
    if not isinstance(first, str):
        return False
    if first.startswith("data:image/"):
        return True
    # Any other column may name a picture in passing, as a product's thumbnail does.
    is_file = bool(_PICTURE_FILE.search(first[-300:]))
    is_named_so = normal_name(name).startswith(("image", "img", "picture", "photo"))
    return is_file and (is_named_so or "<image>" in str(row.fields))
