"""Checks a mapping against an upstream dataclass, by name and type, without constructing it."""

import dataclasses
import enum
import types
import typing
from collections.abc import Mapping
from typing import Any

import pydantic

from determined_llm.utils.errors import near_match


def field_types(dataclass: type) -> dict[str, Any]:
    hints = typing.get_type_hints(dataclass)
    return {field.name: hints[field.name] for field in dataclasses.fields(dataclass) if field.init}


def enum_of(annotation: object) -> type[enum.Enum] | None:
    classes = (member for member in _union_members(annotation) if isinstance(member, type))
    return next((member for member in classes if issubclass(member, enum.Enum)), None)


def checked_value(value: object, annotation: object) -> Any:
    """The value as the field wants it. Raises ValueError with what was expected."""
    members = _union_members(annotation)
    if value is None and type(None) in members:
        return None
    if choices_type := enum_of(annotation):
        # Upstream writes `Choice | str` but accepts only the choices.
        choices = [choice.value for choice in choices_type]
        if value is False and "no" in choices:
            return "no"  # The master reads YAML 1.1, where a bare no is false.
        if value not in choices:
            hint = near_match(str(value), choices)
            raise ValueError(f"expected one of {', '.join(choices)}, got {value!r}.{hint}")
        return value
    if int in members and isinstance(value, float) and value.is_integer():
        return int(value)  # 1e4 steps
    if bool in members and str not in members and value in ("yes", "on", "no", "off"):
        raise ValueError(f"expected true or false, got the text {value!r}.")
    for member in members:
        if _accepts(member, value):
            return value
    raise ValueError(f"expected {' or '.join(map(_describe, members))}, got {value!r}.")


def check_fields(
    values: Mapping[str, object], dataclass: type, path: str
) -> tuple[dict[str, Any], list[str]]:
    """The usable values, and a problem for each of the others."""
    known = field_types(dataclass)
    checked, problems = {}, []
    for name, value in values.items():
        if name not in known:
            hint = near_match(str(name), known) or f" Use the names of {dataclass.__name__}."
            problems.append(f"{path}.{name}: unknown key.{hint}")
            continue
        try:
            checked[name] = checked_value(value, known[name])
        except ValueError as error:
            problems.append(f"{path}.{name}: {error}")
    return checked, problems


def _union_members(annotation: object) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _accepts(annotation: Any, value: Any) -> bool:
    if dataclasses.is_dataclass(annotation):
        return False
    config = pydantic.ConfigDict(strict=True, arbitrary_types_allowed=True, allow_inf_nan=False)
    try:
        pydantic.TypeAdapter(annotation, config=config).validate_python(value)
    except pydantic.ValidationError:
        return False
    return True


def _describe(annotation: Any) -> str:
    if typing.get_origin(annotation) is typing.Literal:
        return " or ".join(map(repr, typing.get_args(annotation)))
    words = {
        float: "a number",
        int: "a whole number",
        bool: "true or false",
        str: "text",
        list: "a list",
        dict: "a mapping",
        type(None): "null",
    }
    kind = typing.get_origin(annotation) or annotation
    return words.get(kind, getattr(kind, "__name__", str(kind)))
