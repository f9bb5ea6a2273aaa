"""A tool and a reward. A model writes the tool's argument, so it is parsed, and never evaluated."""

import operator
import re

_SUM = re.compile(r"\s*(\d{1,30})\s*([-+*])\s*(\d{1,30})\s*")
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def calculator(expression: str) -> int:
    """Calculate.

    Args:
        expression: The sum.
    """
    found = _SUM.fullmatch(expression)
    if not found:
        raise ValueError("Write two whole numbers with +, - or * between them.")
    first, sign, second = found.groups()
    return _OPERATIONS[sign](int(first), int(second))


def used_tool(completions: list[list[dict]], **columns: list) -> list[bool]:
    """Reward an episode in which a call gave a number. Each completion is a list of turns."""
    return [
        any(turn["role"] == "tool" and "error" not in turn["content"] for turn in turns)
        for turns in completions
    ]
