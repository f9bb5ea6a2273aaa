"""Converts between a model's answers and the rows (JSON lines) of `answers.jsonl`.

The file is written twice. During generation, each row holds only the answer, as `to_store` returns
it. After scoring, the file is replaced by `scored_rows`, which adds the input's fields and the
scores. A resumed evaluation may find either form, and `read_back` extracts the same answer row from
both.

The field `cut` says whether the answer was truncated at the token limit. Rows that were written by
an earlier release of this library lack that field, which is how they are recognized.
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
    """Return the row to store for an answer. For a reward model it has `rewards` and no text."""
    sample = answer.first
    text = None if answer.error or answer.scores else sample.text
    optional = {
        "cut": sample.is_truncated,
        "tool_calls": sample.tool_calls or None,
        "reasoning": sample.reasoning,
        "probabilities": sample.probabilities,
        "logprob": sample.logprob,
        "rewards": answer.scores,
    }
    row = {"answer": text, "reference": answer.request.reference, "error": answer.error}
    return row | {name: value for name, value in optional.items() if value is not None}


def must_be_asked_again(stored: AnswerRow, request: Request) -> bool:
    """Return whether a row from an earlier release must be generated again to be scored.

    Such rows record neither truncation nor tool calls. That matters if the reference has tool
    calls, or if there is a reference and the answer has a digit (a number may be truncated).
    """
    if "cut" in stored:
        return False
    has_number = any(character.isdigit() for character in stored["answer"] or "")
    return bool(request.reference_calls or (request.reference and has_number))


def read_back(stored: AnswerRow, request: Request) -> AnswerRow:
    """Return only the answer fields of a stored row, with the reference taken from `request`."""
    row = {name: value for name, value in stored.items() if name in _ANSWER_FIELDS}
    if "cut" not in row:  # In an earlier release's row, `tool_calls` is a field of the input.
        row.pop("tool_calls", None)
    row["reference"] = request.reference
    if request.reference_calls:
        row["reference_calls"] = request.reference_calls
    return row


def is_truncated_in_reasoning(row: AnswerRow) -> bool:
    """Whether the model ran out of tokens while it reasoned, and so never began its answer."""
    return bool(row.get("cut") and row.get("reasoning") and not row["answer"])


def to_case(request: Request, row: AnswerRow) -> Case:
    """Return the case that metrics score, from a request and what `read_back` gave for it."""
    # Rows that an earlier release stored hold an empty answer for a failure, and not None.
    has_failed = row["error"] or is_truncated_in_reasoning(row)
    return dataclasses.replace(
        Case.of_request(request),
        answer=None if has_failed else row["answer"],
        calls=row.get("tool_calls"),
        is_truncated=bool(row.get("cut")),
    )


def scored_rows(
    requests: list[Request], rows: list[AnswerRow], scored: Scored
) -> Iterator[dict[str, Any]]:
    """Yield the final rows, each with the input's fields, the answer and its scores.

    `row` is the 1-based row number. `scores` holds this row's value for each metric that is a mean
    over rows, and `score` is the first of those values. The answer's text is in both `completion`
    and `answer`, which is the name that the first release used.
    """
    means = {name: score.by_row for name, score in scored.scores.items() if score.by_row}
    for request, row in zip(requests, rows, strict=True):
        scores = {name: values[request.number] for name, values in means.items()}
        ours = {"row": request.number + 1, "completion": row["answer"], **row}
        ours["score"] = next(iter(scores.values()), None)
        ours["scores"] = scores
        # `beside` merges the two dicts, and renames input fields that collide with our keys. Pass
        # it every answer field, even those that this row lacks, so that `read_back` never mistakes
        # an input field for an answer field. The placeholders are deleted again below.
        merged = beside(request.fields, dict.fromkeys(_ANSWER_FIELDS) | ours)
        for name in _ANSWER_FIELDS:
            if name not in ours:
                del merged[name]
        yield {"row": ours["row"]} | merged
