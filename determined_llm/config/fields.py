"""The base class and shared field types of config sections, and type checks for single values.

A section is a mapping in the experiment file, such as `data`. Most sections are pydantic models
derived from `Section`. The sections `training` and `lora` instead take the fields of a dataclass
(`TrainingArguments` and `LoraConfig`), and `check_fields` validates those.
"""

import dataclasses
import enum
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from determined_llm.utils.errors import near_match

_TYPES_IN_WORDS = {
    float: "a number",
    int: "a whole number",
    bool: "true or false",
    str: "text",
    list: "a list",
    dict: "a mapping",
    type(None): "null",
}


def _as_int_if_whole(value: object) -> object:
    """Accept `1e3` for a count, although YAML reads it as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def as_list(value: object) -> object:
    """Wrap a string in a one-item list, and return any other value unchanged."""
    return [value] if isinstance(value, str) else value


SpecialTokens = Literal["text", "parse"]
Names = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(as_list)]
"""A list of non-empty strings. A single string is accepted as a one-item list."""
Count = Annotated[int, BeforeValidator(_as_int_if_whole), Field(gt=0)]
"""A whole number of at least 1."""


class Section(BaseModel):
    """The base class of config sections. It rejects unknown keys and does not coerce types.

    The docstring under each field goes into the JSON Schema and docs/reference.md.
    """

    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


def section_in(annotation: object) -> Any:
    """Return the first pydantic model class inside a type annotation, or None.

    Example: `list[Stage]` gives `Stage`.
    """
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    for argument in typing.get_args(annotation):
        if section := section_in(argument):
            return section
    return None


def check_fields(
    values: Mapping[str, object], dataclass: type, path: str
) -> tuple[dict[str, Any], list[str]]:
    """Check values against the names and types of a dataclass's fields, without constructing it.

    Return the values that are usable, and an error message for each of the others. Each message
    begins with `path`, the section's dotted key, such as `hyperparameters.lora`.
    """
    known = field_types(dataclass)
    checked = {}
    problems = []
    for name, value in values.items():
        if name not in known:
            problems.append(unknown_field(name, known, dataclass.__name__, path))
            continue
        try:
            checked[name] = checked_value(value, known[name])
        except ValueError as error:
            problems.append(f"{path}.{name}: {error}")
    return checked, problems


def unknown_field(name: object, known: Iterable[str], class_name: str, path: str) -> str:
    """Return the error message for a key under `path` that is not among the class's fields."""
    hint = near_match(str(name), known) or f" Use the names of {class_name}."
    return f"{path}.{name}: unknown key.{hint}"


def field_types(dataclass: type) -> dict[str, Any]:
    """Return the type of each field that the dataclass's constructor takes, by name."""
    hints = typing.get_type_hints(dataclass)
    return {field.name: hints[field.name] for field in dataclasses.fields(dataclass) if field.init}


def enum_of(annotation: object) -> type[enum.Enum] | None:
    """Return the first Enum class in a type such as `SchedulerType | str`, or else None."""
    for member in _union_members(annotation):
        if isinstance(member, type) and issubclass(member, enum.Enum):
            return member
    return None


def checked_value(value: object, annotation: object) -> Any:
    """Check a YAML value against the type `annotation`, and return the value to use.

    The value is unchanged, with two exceptions: a whole float becomes an int if the type allows
    ints, and False becomes "no" for an Enum with that choice. Raise ValueError, saying what was
    expected, if the value does not fit the type.
    """
    members = _union_members(annotation)
    if value is None and type(None) in members:
        return None
    if choices_type := enum_of(annotation):
        # Allow only the Enum's values. transformers annotates such fields as `SomeEnum | str`, but
        # rejects other strings.
        choices = [choice.value for choice in choices_type]
        if value is False and "no" in choices:
            # Determined's master reads YAML 1.1, which parses a bare `no` as false.
            return "no"
        if value not in choices:
            hint = near_match(str(value), choices)
            raise ValueError(f"expected one of {', '.join(choices)}, got {value!r}.{hint}")
        return value
    if int in members and isinstance(value, float) and value.is_integer():
        return int(value)  # As in `max_steps: 1e4`.
    if bool in members and str not in members and value in ("yes", "on", "no", "off"):
        raise ValueError(f"expected true or false, got the text {value!r}.")
    if any(_accepts(member, value) for member in members):
        return value
    expected = " or ".join(_type_in_words(member) for member in members)
    raise ValueError(f"expected {expected}, got {value!r}.")


def _union_members(annotation: object) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _accepts(annotation: Any, value: Any) -> bool:
    if dataclasses.is_dataclass(annotation):  # YAML cannot give an instance.
        return False
    config = ConfigDict(strict=True, arbitrary_types_allowed=True, allow_inf_nan=False)
    try:
        pydantic.TypeAdapter(annotation, config=config).validate_python(value)
    except pydantic.ValidationError:
        return False
    return True


def _type_in_words(annotation: Any) -> str:
    if typing.get_origin(annotation) is typing.Literal:
        return " or ".join(map(repr, typing.get_args(annotation)))
    kind = typing.get_origin(annotation) or annotation
    return _TYPES_IN_WORDS.get(kind, getattr(kind, "__name__", str(kind)))
