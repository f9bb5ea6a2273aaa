"""JSON that every parser reads. Python's writer spells `NaN` and `Infinity`, which are not JSON."""

import json
import math
import re
from typing import Any

_TEXT_OR_CONSTANT = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|Infinity|NaN')
"""Matches `Infinity`, `NaN` or a whole string, so that these words are skipped inside strings."""
_SPELLINGS = {"Infinity": "1e999", "NaN": "null"}


def dumps(value: object, **options: Any) -> str:
    """Return `json.dumps(value, **options)`, but with null for NaN and 1e999 for infinity.

    Parsers read 1e999 back as infinity.
    """
    text = json.dumps(value, **options)
    if not any(constant in text for constant in _SPELLINGS):
        return text
    return _TEXT_OR_CONSTANT.sub(lambda found: _SPELLINGS.get(found[0], found[0]), text)


def only_finite(value: Any) -> Any:
    """Return a copy of nested dicts and lists, with None for each number that is not finite."""
    if isinstance(value, dict):
        return {key: only_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [only_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class TypedNumber(float):
    """A JSON decimal that remembers how it was written, so that 1.50 stays 1.50 as text.

    Give the class to `json.loads` as `parse_float`.
    """

    text: str
    """The number as the file spells it."""

    def __new__(cls, text: str) -> "TypedNumber":
        number = super().__new__(cls, text)
        number.text = text
        return number
