"""The rules by which the Berkeley Function Calling Leaderboard compares a call's arguments.

They are those of its Python categories. `data/reading/leaderboard.py` describes the rows, and has
given the schemas JSON Schema's names for types. A value must have its parameter's type, where an
integer may stand for a float, and must be one of the allowed values. Texts are compared loosely.

Some rows allow a value of another type than the schema's, such as a variable's name for a list.
That type is then accepted too, and the values are compared exactly.
"""

import json
import re
from collections.abc import Hashable, Mapping
from typing import Any

from determined_llm.data.reading.leaderboard import OPTIONAL, lists_values

_TYPES = {
    "string": str, "integer": int, "number": float, "boolean": bool, "array": list, "object": dict,
}  # fmt: skip
_IGNORED_CHARACTERS = re.compile(r"[ ,./\-_*^]")


def faults(
    arguments: Mapping[str, Any], allowed: Mapping[str, list[Any]], parameters: Mapping[str, Any]
) -> dict[str, str]:
    """Return the kind of mistake for each argument that is wrong or missing, by its name.

    `allowed` has each argument's allowed values, and `parameters` is the tool's schema.
    """
    needed = [name for name, values in allowed.items() if OPTIONAL not in values]
    needed += parameters.get("required", [])
    found = {name: "missing argument" for name in needed if name not in arguments}
    schemas = parameters.get("properties", {})
    for name, value in arguments.items():
        if name not in schemas or name not in allowed:
            found[name] = "extra argument"
        elif fault := _value_fault(value, allowed[name], schemas[name]):
            found[name] = fault
    return found


def _value_fault(value: Any, allowed: list[Any], schema: Mapping[str, Any]) -> str | None:
    value = _widened(value, schema)
    listed_type = _type_of_first(allowed)
    declared_type = _declared_type(schema) or listed_type
    item_type = _declared_type(schema.get("items")) if declared_type is list else None
    if type(value) not in (declared_type, listed_type):
        return "wrong type"
    if type(value) is list and item_type and not _has_items_of(item_type, value, allowed):
        return "wrong type"

    if listed_type not in (declared_type, None):
        is_allowed = value in allowed
    elif declared_type is dict:
        is_allowed = any(_object_fits(value, option) for option in allowed)
    elif declared_type is list:
        # The leaderboard reads the mark of an optional argument as an empty list too.
        options: list[Any] = [[] if option == OPTIONAL else option for option in allowed]
        is_allowed = any(_list_fits(value, option, item_type) for option in options)
    else:
        is_allowed = _loosely(value) in map(_loosely, allowed)
    return None if is_allowed else "wrong value"


def _declared_type(schema: object) -> type | None:
    name = schema.get("type") if isinstance(schema, Mapping) else None
    return _TYPES.get(name) if isinstance(name, str) else None


def _type_of_first(allowed: list[Any]) -> type | None:
    return next((type(value) for value in allowed if value != OPTIONAL), None)


def _widened(value: Any, schema: object) -> Any:
    """Return an integer as a float, if its parameter is a float and it is not too large for one."""
    is_widened = type(value) is int and _declared_type(schema) is float
    return float(value) if is_widened and value.bit_length() < 1024 else value


def _has_items_of(item_type: type, items: list[Any], allowed: list[Any]) -> bool:
    """Return whether the items have the declared type, or that of one allowed list's items."""
    item_types = {type(item) for item in items}
    return any(
        not isinstance(option, list) or item_types <= {item_type, _type_of_first(option)}
        for option in allowed
    )


def _list_fits(items: list[Any], option: object, item_type: type | None) -> bool:
    if not isinstance(option, list) or len(items) != len(option):
        return False
    if item_type is dict:
        return all(map(_object_fits, items, option))
    return list(map(_loosely, items)) == list(map(_loosely, option))


def _object_fits(value: object, option: Any) -> bool:
    if not isinstance(value, dict):
        return False
    if not lists_values(option):  # It is the mark of an optional argument, or a plain object.
        return bool(value == option)
    for key, item in value.items():
        if _loosely(item) not in map(_loosely, option.get(key, ())):
            return False
    return all(key in value or OPTIONAL in values for key, values in option.items())


def _loosely(value: Any) -> Any:
    """Return a text without its case, spaces and some punctuation, and any other value as is."""
    if not isinstance(value, str):
        return value
    return _IGNORED_CHARACTERS.sub("", value).lower().replace("'", '"')


def arguments_key(arguments: Mapping[str, Any], parameters: Mapping[str, Any]) -> Hashable:
    """Return a value that is equal for arguments which differ only in what the rules ignore."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return list(map(plain, value)) if isinstance(value, list) else _loosely(value)

    schemas = parameters.get("properties", {})
    widened = {name: _widened(value, schemas.get(name)) for name, value in arguments.items()}
    return json.dumps(plain(widened), sort_keys=True)
