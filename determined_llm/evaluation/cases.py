"""Defines `Case`: one answer with its reference, and the scoring rules that all metrics share."""

import collections
import dataclasses
import json
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import regex

from determined_llm.inference.requests import Request
from determined_llm.inference.schemas import comparable, parsed

Calls = Sequence[Mapping[str, Any]] | None
"""Tool calls in OpenAI's form. Their `arguments` are an object, or its JSON text."""

# `(?r)` searches from the end of the text.
_LAST_NUMBER = regex.compile(r"(?r)\d[\d.,/:]*\Z")
_UNFINISHED = "_unfinished_"


@dataclasses.dataclass(frozen=True)
class Case:
    """One row to score: a model's answer, and the reference that it should match."""

    answer: str | None
    """The answer's text. It is None if its generation failed, or has not happened yet."""
    reference: str
    """The expected answer. It is empty if the row is unreadable or expects only tool calls."""
    where: str
    """The row's location in the input, for error messages, as in `line 7`."""
    calls: Calls = None
    """The tool calls that the answer makes."""
    reference_calls: Calls = None
    """The tool calls that the reference makes."""
    is_truncated: bool = False
    """Whether the answer was truncated at the token limit."""
    fields: Mapping[str, object] = dataclasses.field(default_factory=dict)
    """The input row's fields, which a user's metric may ask for."""

    @classmethod
    def of_request(cls, request: Request) -> "Case":
        """Return the case of a request that has no answer yet."""
        return cls(
            answer=None,
            reference=request.reference or "",
            where=request.where,
            reference_calls=request.reference_calls,
            fields=request.fields,
        )

    @property
    def has_reference(self) -> bool:
        """Whether the row has a text or a tool call to compare the answer with."""
        return bool(self.reference or self.reference_calls)

    @property
    def has_wrong_calls(self) -> bool:
        """Whether the answer's tool calls differ from the reference's, ignoring their order.

        This is always False for a case without a reference.
        """
        return self.has_reference and _counted(self.calls) != _counted(self.reference_calls)

    @property
    def scored_text(self) -> str | None:
        """The text that metrics should score, or None if the answer must score 0.

        An answer scores 0 if its generation failed or its tool calls are wrong. If a truncated
        answer ends in a number, that number may be incomplete, so it is replaced by a placeholder
        word that matches nothing.
        """
        if self.answer is None or self.has_wrong_calls:
            return None
        return _LAST_NUMBER.sub(_UNFINISHED, self.answer) if self.is_truncated else self.answer


def _counted(calls: Calls) -> collections.Counter[Hashable]:
    return collections.Counter(map(_call_value, calls or ()))


def _call_value(call: Mapping[str, Any]) -> Hashable:
    """Return a tool call's name and arguments in hashable form, or its repr if it is malformed."""
    try:
        function = call["function"]
        arguments = function.get("arguments") or {}
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, default=str)
        return str(function["name"]), comparable(parsed(text, exactly=True))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return repr(call)
