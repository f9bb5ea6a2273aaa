"""Expands nested fields into columns, and rejects rows that contain pictures.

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
    """Map each dotted name to the top-level column that contains it.

    Example: `outer_names(["meta.answer"], ["id", "meta"])` is `{"meta.answer": "meta"}`.

    `names` are a row's column names. A dotted name is omitted if it is itself a column, or if its
    first component is not a column.
    """
    columns = {normal_name(name): name for name in names}
    found = {}
    for dotted in dotted_names:
        outer = normal_name(dotted.partition(".")[0])
        if normal_name(dotted) not in columns and outer in columns:
            found[dotted] = columns[outer]
    return found


def with_nested_fields(row: Row, dotted_names: Collection[str]) -> Row:
    """Return the row with the nested objects that `dotted_names` refer to flattened into columns.

    Example: given `meta.answer`, the row `{"meta": {"answer": 4, "level": 1}}` gets the columns
    `meta.answer` and `meta.level` in place of `meta`. Lists are flattened by index, and JSON text
    is decoded first. An `input` object that has `messages`, as in OpenAI's preference format, is
    always flattened.
    """
    fields = row.fields
    given = fields.get("input")
    if isinstance(given, dict) and "messages" in given:
        dotted_names = [*dotted_names, *OPENAI_INPUT]
    for dotted in dotted_names:
        fields = _flatten_along(fields, normal_name(dotted))
    return row if fields is row.fields else row._replace(fields=fields)


def _flatten_along(fields: dict[str, Any], dotted: str) -> dict[str, Any]:
    if "." not in dotted or dotted in map(normal_name, fields):
        return fields
    for name, value in fields.items():
        if not dotted.startswith(f"{normal_name(name)}."):
            continue
        inner = _inner_fields(value)
        if inner:
            others = {key: item for key, item in fields.items() if key != name}
            opened = {f"{name}.{key}": item for key, item in inner.items()}
            return _flatten_along(others | opened, dotted)
    return fields


def _inner_fields(value: object) -> dict[Any, Any]:
    if isinstance(value, str):  # CSV and TSV files store an object as JSON text.
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, list):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else {}


def refuse_pictures(row: Row, unused: Collection[str]) -> None:
    """Raise `UserError` if a picture is in one of `unused`, the columns that the job ignores.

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
    # A picture's file name counts only if the column is named like an image column, or the row has
    # an `<image>` placeholder. Other columns may mention a file that the text does not depend on,
    # such as a product's thumbnail.
    is_file = bool(_PICTURE_FILE.search(first[-300:]))
    has_picture_name = normal_name(name).startswith(("image", "img", "picture", "photo"))
    return is_file and (has_picture_name or "<image>" in str(row.fields))
