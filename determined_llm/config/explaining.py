"""Turns pydantic's findings into sentences that name the key, the value and a remedy."""

import typing
from typing import Any

import pydantic

from determined_llm.config.data_settings import ColumnRole
from determined_llm.config.training_options import SUPPORTED
from determined_llm.utils.errors import near_match


def explain(error: pydantic.ValidationError, root: type, prefix: list[str]) -> list[str]:
    return [_sentence(found, root, prefix) for found in error.errors()]


def _sentence(error: Any, root: type, prefix: list[str]) -> str:
    location = [str(part) for part in error["loc"] if part not in ("", "[key]")]
    path = ".".join([*prefix, *location])
    if error["type"] == "extra_forbidden":
        keys = list(_section_at(root, location[:-1]).model_fields)
        hint = near_match(location[-1], keys) or f" The keys here are {', '.join(keys)}."
        if prefix and len(location) == 1 and (homes := _homes_of(location[0], root)):
            hint = f" Move it under {' or '.join(homes)}."
        return f"{path}: unknown key.{hint}"
    if error["type"] == "missing":
        return f"{path}: required. Add it."
    if error["loc"][-1] == "[key]" and "columns" in location:
        roles = typing.get_args(ColumnRole)
        return f"{path}: unknown role. Write `role: your column`, with one of {', '.join(roles)}."
    message = error["msg"].replace("Input should be", "expected").removeprefix("Value error, ")
    is_path = error.get("ctx", {}).get("pattern") == "^/"
    plainer = {
        "model_type": "a mapping",
        "string_pattern_mismatch": "an absolute path"
        if is_path
        else "a name of letters and digits",
    }
    if error["type"] in plainer:
        message = f"expected {plainer[error['type']]}"
    hint = ""
    if error["type"] == "literal_error":
        hint = near_match(str(error["input"]), error["ctx"]["expected"].split("'")[1::2])
    return f"{path}: {message}, got {error['input']!r}.{hint}"


def _homes_of(key: str, job: Any) -> list[str]:
    """The job's sections that have this key."""
    sections = {name: section_in(field.annotation) for name, field in job.model_fields.items()}
    keys = {name: section.model_fields for name, section in sections.items() if section}
    return [f"`{name}`" for name, own in (keys | {"training": SUPPORTED}).items() if key in own]


def section_in(annotation: object) -> Any:
    """The class of the section that a field holds, alone or in a list or mapping."""
    if isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        return annotation
    return next(filter(None, map(section_in, typing.get_args(annotation))), None)


def _section_at(section: Any, location: list[str]) -> Any:
    for key in location:
        if field := section.model_fields.get(key):  # Else it is an index, or a source's name.
            section = section_in(field.annotation) or section
    return section
