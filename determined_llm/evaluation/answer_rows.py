"""The rows of an evaluation's `answers.jsonl`, which is written twice.

While the model answers, each row holds only its answer, as `to_store` gives it. After scoring, the
file is replaced by `scored_rows`, which add the input's fields and the scores. A later start may
find either form, or an earlier release's, and `read_back` gives the same answer row from each.

Rows of an earlier release are known by their lack of the field `cut`.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

from determined_llm.evaluation.cases import Case
from determined_llm.evaluation.intervals import Scored
from determined_llm.inference.outputs import beside
from determined_llm.inference.requests import Answer, Request

AnswerRow = dict[str, Any]
"""One answer as JSON. It always has `answer`, `reference` and `error`, though maybe as None."""

_ANSWER_FIELDS = (
    "answer", "reference", "error", "cut", "tool_calls", "reasoning", "probabilities", "logprob",
    "rewards",
)  # fmt: skip


def to_store(answer: Answer) -> AnswerRow:
    """Return the row to keep for an answer. A reward model's has `rewards`, and no text."""
    sample = answer.first
    text = None if answer.error or answer.scores else sample.text
    optional = {
        "cut": sample.is_cut,
        "tool_calls": sample.tool_calls or None,
        "reasoning": sample.reasoning,
        "probabilities": sample.probabilities,
        "logprob": sample.logprob,
        "rewards": answer.scores,
    }
    row = {"answer": text, "reference": answer.request.reference, "error": answer.error}
    return row | {name: value for name, value in optional.items() if value is not None}


def must_be_asked_again(stored: AnswerRow, request: Request) -> bool:
    """Whether a row's score could depend on a cut or a call that an earlier release left out."""
    if "cut" in stored:
        return False
    has_number = any(character.isdigit() for character in stored["answer"] or "")
    return bool(request.reference_calls or (request.reference and has_number))


def read_back(stored: AnswerRow, request: Request) -> AnswerRow:
    """Return only the answer's fields of a stored row, with the reference as it is read today."""
    row = {name: value for name, value in stored.items() if name in _ANSWER_FIELDS}
    if "cut" not in row:  # In an earlier release's row, `tool_calls` is a field of the input.
        row.pop("tool_calls", None)
    row["reference"] = request.reference
    if request.reference_calls:
        row["reference_calls"] = request.reference_calls
    return row


def is_cut_in_reasoning(row: AnswerRow) -> bool:
    """Whether the model ran out of tokens while it reasoned, and so never began its answer."""
    return bool(row.get("cut") and row.get("reasoning") and not row["answer"])


def to_case(request: Request, row: AnswerRow) -> Case:
    """Return the case that metrics score, from a request and what `read_back` gave for it."""
    # Rows that an earlier release stored hold an empty answer for a failure, and not None.
    has_failed = row["error"] or is_cut_in_reasoning(row)
    return dataclasses.replace(
        Case.of_request(request),
        answer=None if has_failed else row["answer"],
        calls=row.get("tool_calls"),
        is_cut=bool(row.get("cut")),
    )


def scored_rows(
    requests: list[Request], rows: list[AnswerRow], scored: Scored
) -> Iterator[dict[str, Any]]:
    """Yield the final rows: the number from 1, the input's fields, the answer and its scores.

    `scores` has the row's value under each score that is a mean over rows, and `score` the first
    of those. The answer stands in `completion` and also in `answer`, the first release's name.
    """
    means = {name: score.by_row for name, score in scored.scores.items() if score.by_row}
    for request, row in zip(requests, rows, strict=True):
        scores = {name: values[request.number] for name, values in means.items()}
        ours = {"row": request.number + 1, "completion": row["answer"], **row}
        ours["score"] = next(iter(scores.values()), None)
        ours["scores"] = scores
        # `beside` renames each input field that bears one of our names. It is also given the names
        # that this row lacks, so that `read_back` never takes an input's field for ours.
        merged = beside(request.fields, dict.fromkeys(_ANSWER_FIELDS) | ours)
        for name in _ANSWER_FIELDS:
            if name not in ours:
                del merged[name]
        yield {"row": ours["row"]} | merged
