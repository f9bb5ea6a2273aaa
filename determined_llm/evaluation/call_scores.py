"""The metric `tool_calls`: two scores, a table by tool, and a table of the commonest mistakes."""

import collections
import dataclasses
from collections.abc import Sequence

from determined_llm.evaluation.call_matching import Comparison, Mistake, compare, name_of
from determined_llm.evaluation.cases import Case
from determined_llm.evaluation.intervals import SHARE, Scored, mean_of

SCORE_NAMES = ("call_accuracy", "name_accuracy")

_NO_CALL = "(no call)"
_LISTED_MISTAKES = 20
_LISTED_CHARACTERS = 100


def compare_calls(case: Case) -> Comparison:
    """Compare a case's calls with its reference's. A failed or malformed answer is all wrong."""
    if case.answer is not None and not case.has_malformed_call:
        return compare(case.calls, case.reference_calls)
    tools = [name_of(call) for call in case.reference_calls or ()]
    if case.answer is None:
        mistakes = [Mistake("no answer")]
    else:
        kind = "cut call" if case.is_truncated else "malformed call"
        mistakes = [Mistake(kind, tool) for tool in dict.fromkeys(tools or [""])]
    return Comparison([False] * len(tools), [False] * len(tools), extra=[], mistakes=mistakes)


def _row_scores(case: Case, comparison: Comparison) -> dict[str, float]:
    is_readable = case.answer is not None and not case.has_malformed_call
    has_right_names = is_readable and all(comparison.named) and not comparison.extra
    return {
        "call_accuracy": float(not comparison.mistakes),
        "name_accuracy": float(has_right_names),
    }


def score_calls(cases: Sequence[Case]) -> Scored:
    """Score the tool calls of answers. Their text does not count.

    `call_accuracy` is the share of answers that make all of the expected calls and no other.
    `name_accuracy` is the same share when arguments are ignored.
    """
    comparisons = [compare_calls(case) for case in cases]
    rows = list(map(_row_scores, cases, comparisons))
    scores = {name: mean_of([row[name] for row in rows], SHARE) for name in SCORE_NAMES}
    tables = {
        "By tool": _tool_table(cases, comparisons),
        "Commonest mistakes": _mistake_table(cases, comparisons),
    }
    return Scored(scores, tables=tables)


@dataclasses.dataclass
class _Tally:
    """How often one tool's call was expected, and what the answers did."""

    expected: int = 0
    named: int = 0
    right: int = 0
    extra: int = 0


def _tool_table(cases: Sequence[Case], comparisons: list[Comparison]) -> list[list[object]]:
    """Return a header and one table row for each tool, those with the most wrong calls first."""
    tallies: dict[str, _Tally] = collections.defaultdict(_Tally)
    for case, comparison in zip(cases, comparisons, strict=True):
        outcomes = zip(case.reference_calls or (), comparison.named, comparison.right, strict=True)
        for call, is_named, is_right in outcomes:
            tally = tallies[name_of(call)]
            tally.expected += 1
            tally.named += is_named
            tally.right += is_right
        if case.has_reference and not case.reference_calls:
            tally = tallies[_NO_CALL]
            tally.expected += 1
            tally.named += not comparison.mistakes
            tally.right += not comparison.mistakes
        for tool in comparison.extra:
            tallies[tool[:_LISTED_CHARACTERS]].extra += 1

    def wrong_calls(tool: str) -> int:
        return tallies[tool].expected - tallies[tool].right + tallies[tool].extra

    table: list[list[object]] = [["tool", "expected", "called", "right", "extra", "accuracy"]]
    for tool in sorted(sorted(tallies), key=wrong_calls, reverse=True):
        tally = tallies[tool]
        accuracy = tally.right / tally.expected if tally.expected else None
        table.append([tool, tally.expected, tally.named, tally.right, tally.extra, accuracy])
    return table


def _mistake_table(cases: Sequence[Case], comparisons: list[Comparison]) -> list[list[object]]:
    counts: collections.Counter[Mistake] = collections.Counter()
    first_places: dict[Mistake, str] = {}
    for case, comparison in zip(cases, comparisons, strict=True):
        for mistake in dict.fromkeys(comparison.mistakes):
            counts[mistake] += 1
            first_places.setdefault(mistake, case.where)
    table: list[list[object]] = [["mistake", "tool", "argument or other tool", "rows", "first"]]
    for mistake, count in counts.most_common(_LISTED_MISTAKES):
        cells = [text[:_LISTED_CHARACTERS] for text in mistake]
        table.append([*cells, count, first_places[mistake]])
    return table
