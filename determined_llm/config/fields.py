"""What the sections of a job are made of."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


SpecialTokens = Literal["text", "parse"]
Names = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(as_list)]
Count = Annotated[int, BeforeValidator(_whole), Field(gt=0)]


class Section(BaseModel):
    """The text under each field goes into the JSON Schema and docs/reference.md."""

    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )
