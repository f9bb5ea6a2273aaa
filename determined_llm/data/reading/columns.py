"""Expands nested fields into columns.

A job names a nested field with dots, as in `columns: {completion: meta.answer}`.
"""

import contextlib
import json
from collections.abc import Collection
from typing import Any

from determined_llm.data.reading.rows import Row, normal_name

OPENAI_INPUT = ("input.messages", "input.tools")
"""Where OpenAI's preference rows keep their prompt."""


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
