"""Reads the rows that `infer` wrote, so that they can be trained on or used as references."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from determined_llm.rendering.messages import Message

REPLY_PARTS = ("reasoning", "tool_calls")
"""What `infer` writes beside `completion`, where an answer has it."""

_MARKS = {"finish_reason", "prompt_tokens", "completion_tokens"}
_SCORES = ("score", "rejected_score")
# A text's own apostrophes count as part of the formula, so that the guard can be taken off again.
_FORMULA = re.compile(r"'*(?![-+]?[\d.]+([eE][-+]?\d+)?\Z)(\s*[=+@-]|[\t\r])")


def guard_formula(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def unguard_formula(cell: str) -> str:
    """This undoes `guard_formula`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def guards_formulas(header: list[str]) -> bool:
    """Whether a table has the columns that `infer` adds, for answers or for scores."""
    return _has_marks(header) or (bool(header) and header[-1] in _SCORES)


def reply_parts(fields: Mapping[str, Any]) -> Message:
    """Return the reasoning and the calls that belong to a row's `completion`."""
    if not _has_marks(fields):
        return {}
    return {name: fields[name] for name in REPLY_PARTS if fields.get(name)}


def _has_marks(names: Collection[str]) -> bool:
    return all(mark in names for mark in _MARKS)
