"""An answer beside its reference, with the rules that hold under every metric."""

import collections
import dataclasses
import json
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import regex

from determined_llm.inference.schemas import comparable, parsed

Calls = Sequence[Mapping[str, Any]] | None
"""Tool calls in OpenAI's form. Their `arguments` are an object, or its JSON text."""

_LAST_NUMBER = regex.compile(r"(?r)\d[\d.,/:]*\Z")
_UNFINISHED = "_unfinished_"


@dataclasses.dataclass(frozen=True)
class Case:
    """One row to score."""

    answer: str | None
    """None stands for a generation that failed."""
    reference: str
    """It is empty if the row could not be read, or if its reply is only calls."""
    where: str
    calls: Calls = None
    reference_calls: Calls = None
    is_cut: bool = False
    """Whether the answer ran out of tokens."""
    fields: Mapping[str, object] = dataclasses.field(default_factory=dict)

    @property
    def has_reference(self) -> bool:
        return bool(self.reference or self.reference_calls)

    @property
    def has_wrong_calls(self) -> bool:
        """Whether it lacks a call of the reference, or makes another. Their order is free."""
        return self.has_reference and _counted(self.calls) != _counted(self.reference_calls)

    @property
    def scored_text(self) -> str | None:
        """The answer as metrics on text see it, or None if it earns nothing.

        A cut answer's last digits may be the start of any number, so they must match no word.
        """
        if self.answer is None or self.has_wrong_calls:
            return None
        return _LAST_NUMBER.sub(_UNFINISHED, self.answer) if self.is_cut else self.answer


def _counted(calls: Calls) -> collections.Counter[Hashable]:
    return collections.Counter(map(_call_value, calls or ()))


def _call_value(call: Mapping[str, Any]) -> Hashable:
    """A call is its name and its arguments. A server may send anything in their place."""
    try:
        function = call["function"]
        arguments = function.get("arguments") or {}
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, default=str)
        return str(function["name"]), comparable(parsed(text, exactly=True))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return repr(call)
