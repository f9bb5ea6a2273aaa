"""Looks inside a row's columns: for nested fields that a job names, and for pictures.

A job names a nested field with dots, as in `columns: {completion: meta.answer}`.
"""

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


def outer_names(dotted_names: Collection[str], names: Collection[str]) -> dict[str, str]:
    """Return the column that each dotted name leads into, as in `{"meta.answer": "meta"}`.

    `names` are a row's columns. A dotted name that is itself a column, or leads into none, is
    left out.
    """
    columns = {normal_name(name): name for name in names}
    found = {}
    for dotted in dotted_names:
        outer = normal_name(dotted.partition(".")[0])
        if normal_name(dotted) not in columns and outer in columns:
            found[dotted] = columns[outer]
    return found


def with_nested_fields(row: Row, dotted_names: Collection[str]) -> Row:
    """Return the row with each object that a dotted name leads into replaced by its fields.

    Given `meta.answer`, the column `{"meta": {"answer": 4, "level": 1}}` becomes the columns
    `meta.answer` and `meta.level`.
    """
    fields = row.fields
    given = fields.get("input")
    if isinstance(given, dict) and "messages" in given:
        dotted_names = [*dotted_names, *OPENAI_INPUT]
    for dotted in dotted_names:
        fields = _opened_along(fields, normal_name(dotted))
    return row if fields is row.fields else row._replace(fields=fields)


def _opened_along(fields: dict[str, Any], dotted: str) -> dict[str, Any]:
    if "." not in dotted or dotted in map(normal_name, fields):
        return fields
    for name, value in fields.items():
        if not dotted.startswith(f"{normal_name(name)}."):
            continue
        inner = _inner_fields(value)
        if inner:
            others = {key: item for key, item in fields.items() if key != name}
            opened = {f"{name}.{key}": item for key, item in inner.items()}
            return _opened_along(others | opened, dotted)
    return fields


def _inner_fields(value: object) -> dict[Any, Any]:
    if isinstance(value, str):  # A table holds an object as JSON text.
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, list):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else {}


def refuse_pictures(row: Row, unused: Collection[str]) -> None:
    """Refuse the row if one of its `unused` columns holds a picture.

    A model that got the text alone would learn, or answer, about a picture that it never saw.
    """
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
