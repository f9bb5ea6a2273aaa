"""Reads the rows that `infer` wrote, so that they can be trained on or used as references."""

import re
from collections.abc import Collection, Mapping
from typing import Any

REPLY_PARTS = ("reasoning", "tool_calls")
"""What `infer` writes beside `completion`, where an answer has it."""

# The columns by which a row is recognised as one that `infer` answered.
_COLUMNS_OF_INFER = {"finish_reason", "prompt_tokens", "completion_tokens"}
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
    """Return whether `infer` wrote this table, judging by its columns for answers or for scores.

    `infer` puts an apostrophe before a cell that a spreadsheet would run as a formula, so whoever
    reads such a table must take it off again.
    """
    return _is_from_infer(header) or (bool(header) and header[-1] in _SCORES)


def reply_parts(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the reasoning and calls that `infer` wrote beside a row's `completion`, if any."""
    if not _is_from_infer(fields):
        return {}
    return {name: fields[name] for name in REPLY_PARTS if fields.get(name)}


def _is_from_infer(names: Collection[str]) -> bool:
    return all(column in names for column in _COLUMNS_OF_INFER)
