"""Scores several sampled answers for each row: pass@k, and the score of the majority's answer.

Lists here have an entry for each sample, row after row. The results have one value for each row.
"""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from determined_llm.evaluation import mathematics, numerals
from determined_llm.evaluation.breakdowns import json_fields
from determined_llm.evaluation.call_matching import calls_key, name_of
from determined_llm.evaluation.cases import Case
from determined_llm.evaluation.intervals import SHARE, Score, mean_of


class Ballot(NamedTuple):
    """What one sample votes for. It never depends on the reference's answer."""

    calls: Hashable
    result: Any
    """The part of the text that the metric compares."""


class Vote(NamedTuple):
    """How the samples of a row vote under one score."""

    ballot: Callable[[Case], Ballot | None]
    """Returns what an answer votes for, or None if it gives no result and so casts no vote."""
    are_equal: Callable[[Any, Any], bool] = lambda first, second: bool(first == second)
    """Says whether the results of two ballots are the same answer."""


def _ballot(case: Case, result: object) -> Ballot | None:
    if result is None:
        return None
    return Ballot(calls_key(case.calls, case.reference_calls), result)


def _text_ballot(case: Case) -> Ballot | None:
    text = str(case.finished_text).strip()
    return _ballot(case, text if text or case.calls else None)


def _number_ballot(case: Case) -> Ballot | None:
    return _ballot(case, numerals.answered_number(str(case.answer), is_truncated=case.is_truncated))


def _math_ballot(case: Case) -> Ballot | None:
    expression = mathematics.final_expression(str(case.answer), is_truncated=case.is_truncated)
    return _ballot(case, expression or None)


def _is_same_mathematics(first: str, second: str) -> bool:
    return first == second or mathematics.are_equal(first, second)


def _json_ballot(case: Case) -> Ballot | None:
    return _ballot(case, json_fields(str(case.finished_text)))


def _names_ballot(case: Case) -> Ballot:
    return Ballot(frozenset(collections.Counter(map(name_of, case.calls or ())).items()), "")


TEXT_VOTE = Vote(_text_ballot)
"""The vote in which answers are equal if their texts are, apart from white space at the ends."""
VOTES = {
    "exact_match": TEXT_VOTE,
    "accuracy": TEXT_VOTE,
    "numeric_match": Vote(_number_ballot, numerals.Number.matches),
    "math": Vote(_math_ballot, _is_same_mathematics),
    "json_valid": Vote(_json_ballot),
    "call_accuracy": Vote(lambda case: _ballot(case, "")),
    "name_accuracy": Vote(_names_ballot),
}
"""The vote of each built-in score under which an answer is either right or wrong."""


def sampled_names(name: str, samples: int) -> list[str]:
    """Return the names of a score's pass@k and of its majority's score, for k `samples`."""
    return [f"{name}_pass@{samples}", f"{name}_maj@{samples}"]


def pass_and_majority(
    name: str, values: Sequence[float], cases: Sequence[Case], samples: int, vote: Vote
) -> dict[str, Score]:
    """Return `NAME_pass@k` and `NAME_maj@k`, given each sample's case and its value of 0 or 1.

    A row passes if any of its samples is right. Its majority is the answer that the most samples
    give, and among equally common answers the one that was sampled first.
    """
    passes = []
    majorities = []
    for start in range(0, len(cases), samples):
        row_values = values[start : start + samples]
        passes.append(max(row_values))
        if min(row_values) == max(row_values):  # No vote could change the result.
            majorities.append(row_values[0])
        else:
            winner = _winner(cases[start : start + samples], vote)
            majorities.append(0.0 if winner is None else row_values[winner])
    pass_name, majority_name = sampled_names(name, samples)
    return {pass_name: mean_of(passes, SHARE), majority_name: mean_of(majorities, SHARE)}


def _winner(cases: Sequence[Case], vote: Vote) -> int | None:
    """Return the index of the first sample that gives the commonest answer, if any votes."""
    first_ballots: dict[int, Ballot] = {}
    votes = np.zeros(len(cases), int)
    for index, case in enumerate(cases):
        is_readable = case.answer is not None and not case.has_malformed_call
        ballot = vote.ballot(case) if is_readable else None
        if ballot is None:
            continue
        for first, other in first_ballots.items():
            if ballot.calls == other.calls and vote.are_equal(ballot.result, other.result):
                votes[first] += 1
                break
        else:
            first_ballots[index] = ballot
            votes[index] = 1
    return int(votes.argmax()) if first_ballots else None
