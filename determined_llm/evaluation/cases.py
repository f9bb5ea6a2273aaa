"""Defines `Case`: one answer with its reference, and the scoring rules that all metrics share."""

import dataclasses
from collections.abc import Mapping

import regex

from determined_llm.evaluation.call_matching import Calls, compare
from determined_llm.inference.requests import Request

__all__ = ["Calls", "Case"]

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
    """The tool calls that the reference makes. An empty list says that no call is the answer."""
    is_truncated: bool = False
    """Whether the answer was truncated at the token limit."""
    fields: Mapping[str, object] = dataclasses.field(default_factory=dict)
    """The input row's fields, which a user's metric may ask for."""
    has_malformed_call: bool = False
    """Whether the answer began a tool call that cannot be read, perhaps as it was truncated."""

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
        """Whether the row has a text or tool calls, even none, to compare the answer with."""
        return bool(self.reference) or self.reference_calls is not None

    @property
    def has_wrong_calls(self) -> bool:
        """Whether the answer's tool calls differ from the reference's, ignoring their order.

        This is always False for a case without a reference.
        """
        if not self.has_reference:
            return False
        return self.has_malformed_call or bool(compare(self.calls, self.reference_calls).mistakes)

    @property
    def finished_text(self) -> str | None:
        """The answer's text, without a number that may be incomplete.

        If a truncated answer ends in a number, a placeholder word that matches nothing replaces it.
        """
        if self.answer is None or not self.is_truncated:
            return self.answer
        return _LAST_NUMBER.sub(_UNFINISHED, self.answer)

    @property
    def scored_text(self) -> str | None:
        """The `finished_text` that metrics should score, or None if the answer must score 0.

        An answer scores 0 if its generation failed or its tool calls are wrong.
        """
        return None if self.has_wrong_calls else self.finished_text
