"""Reads the rows that `infer` wrote, so that they can be trained on or used as references."""

from collections.abc import Collection, Mapping
from typing import Any

REPLY_PARTS = ("reasoning", "tool_calls")
"""What `infer` writes beside `completion`, where an answer has it."""

# The columns by which a row is recognised as one that `infer` answered.
_COLUMNS_OF_INFER = {"finish_reason", "prompt_tokens", "completion_tokens"}
_SCORES = ("score", "rejected_score")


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
