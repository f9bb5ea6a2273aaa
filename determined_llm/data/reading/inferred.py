"""Recognises output rows of the task `infer`, for use as training data or as references."""

from collections.abc import Collection, Mapping
from typing import Any

REPLY_PARTS = ("reasoning", "tool_calls")
"""What `infer` writes beside `completion`, where an answer has it."""

# The columns by which a row is recognised as one that `infer` answered.
_COLUMNS_OF_INFER = {"finish_reason", "prompt_tokens", "completion_tokens"}
_SCORES = ("score", "rejected_score")


def has_escaped_formulas(header: list[str]) -> bool:
    """Return whether a CSV or TSV file with this header has cells that `infer` escaped.

    `infer` puts an apostrophe before a cell that a spreadsheet would run as a formula, and the
    reader must remove it again. Its output is recognised by its generation or score columns.
    """
    return _is_from_infer(header) or (bool(header) and header[-1] in _SCORES)


def reply_parts(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the row's non-empty `reasoning` and `tool_calls`, or `{}` if not from `infer`."""
    if not _is_from_infer(fields):
        return {}
    return {name: fields[name] for name in REPLY_PARTS if fields.get(name)}


def is_episode(fields: Mapping[str, Any]) -> bool:
    """Return whether `infer` wrote this row with `agent`, so that `completion` is a last reply."""
    return _is_from_infer(fields) and "transcript" in fields and "failed_calls" in fields


def _is_from_infer(names: Collection[str]) -> bool:
    return all(column in names for column in _COLUMNS_OF_INFER)
