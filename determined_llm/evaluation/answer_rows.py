"""Converts between a model's answers and the rows (JSON lines) of `answers.jsonl`.

The file is written twice. During generation, each row holds only the answer, as `to_store` returns
it. After scoring, the file is replaced by `scored_rows`, which adds the input's fields and the
scores. A resumed evaluation may find either form, and `read_back` extracts the same answer row from
both.

With `generation.n` above 1, `samples` lists every sample's fields. The row's own are the first's.
With `agent`, a sample is an episode's last reply, and `episode` holds its transcript and reward.

The field `cut` says whether the answer was truncated at the token limit. Rows that were written by
an earlier release of this library lack that field, which is how they are recognized.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

from determined_llm.evaluation.cases import Case
from determined_llm.evaluation.intervals import Scored
from determined_llm.inference.agents.answers import EpisodeAnswer, episode_fields
from determined_llm.inference.outputs import beside, with_picture_folder
from determined_llm.inference.requests import Answer, Request, Sample

AnswerRow = dict[str, Any]
"""One answer as JSON. It always has `answer`, `reference` and `error`, though maybe as None."""

_ANSWER_FIELDS = (
    "answer", "reference", "error", "cut", "tool_calls", "reasoning", "probabilities", "logprob",
    "rewards", "malformed_call",
)  # fmt: skip


def to_store(answer: Answer) -> AnswerRow:
    """Return the row to store for an answer. For a reward model it has `rewards` and no text."""
    request = answer.request
    first = _fields_of(answer.first, answer)
    row = {"answer": first["answer"], "reference": request.reference, "error": answer.error} | first
    if answer.scores is not None:
        row["rewards"] = answer.scores
    if request.settings.n > 1:
        samples = [answer.first] * request.settings.n if answer.error else answer.samples
        row["samples"] = [_fields_of(sample, answer) for sample in samples]
    if isinstance(answer, EpisodeAnswer):
        row["episode"] = episode_fields(answer.episodes[0])
        for sample, episode in zip(row.get("samples", ()), answer.episodes, strict=False):
            sample["episode"] = episode_fields(episode)
    return row


def _fields_of(sample: Sample, answer: Answer) -> dict[str, Any]:
    """Return what is stored of one of an answer's samples."""
    fields: dict[str, Any] = {
        "answer": None if answer.error or answer.scores else sample.text,
        "cut": sample.is_truncated,
    }
    optional = {
        "tool_calls": sample.tool_calls or None,
        "reasoning": sample.reasoning,
        "probabilities": sample.probabilities,
        "logprob": sample.logprob,
    }
    fields |= {name: value for name, value in optional.items() if value is not None}
    has_unreadable_call = sample.has_malformed_call or sample.has_unfinished_call
    if has_unreadable_call or answer.request.offered_tools is not None:
        fields["malformed_call"] = has_unreadable_call
    return fields


def must_be_asked_again(stored: AnswerRow, request: Request, *, is_served: bool) -> bool:
    """Return whether a row from an earlier release must be generated again to be scored.

    A row without `cut` records neither truncation nor tool calls. That matters if the reference has
    tool calls, or if there is a reference and the answer has a digit (a number may be truncated).
    In a row without `malformed_call`, only a server's calls were taken out of the text.
    """
    if request.offered_tools is not None and "malformed_call" not in stored and not is_served:
        return True
    if "cut" in stored:
        return False
    has_number = any(character.isdigit() for character in stored["answer"] or "")
    return bool(request.reference_calls or (request.reference and has_number))


def read_back(stored: AnswerRow, request: Request, *, has_episodes: bool) -> AnswerRow:
    """Return only the answer fields of a stored row, with the reference taken from `request`."""
    row = {name: value for name, value in stored.items() if name in _ANSWER_FIELDS}
    if "cut" not in row:  # In an earlier release's row, `tool_calls` is a field of the input.
        row.pop("tool_calls", None)
    if has_episodes:
        row["episode"] = stored.get("episode")
    if request.settings.n > 1:
        row["samples"] = stored["samples"]
        for sample in row["samples"]:  # The judge of an earlier evaluation may have left it.
            sample.pop("judge_error", None)
    row["reference"] = request.reference
    if request.reference_calls is not None:
        row["reference_calls"] = request.reference_calls
    return row


def samples_in(row: AnswerRow) -> list[dict[str, Any]]:
    """Return the fields of each of a row's samples. A row with one sample holds them itself."""
    return row.get("samples") or [row]


def is_truncated_in_reasoning(sample: dict[str, Any]) -> bool:
    """Whether the model ran out of tokens while it reasoned, and so never began its answer."""
    return bool(sample.get("cut") and sample.get("reasoning") and not sample["answer"])


def episode_error(sample: dict[str, Any]) -> str | None:
    """Return why the sample's episode failed, or None if it has none or that did not fail."""
    return (sample.get("episode") or {}).get("error")


def episode_rewards(rows: list[AnswerRow]) -> list[list[float | None]]:
    """Return each row's rewards from the environment, with None for an episode that got none.

    A failed episode must not raise the mean. It gets 0, or the lowest reward if that is less.
    """
    episodes = [[sample.get("episode") or {} for sample in samples_in(row)] for row in rows]
    given = [each["reward"] for row in episodes for each in row if each.get("reward") is not None]
    worst = min([0.0, *given]) if given else None
    return [
        [worst if row["error"] or each.get("error") else each.get("reward") for each in of_row]
        for row, of_row in zip(rows, episodes, strict=True)
    ]


def to_cases(request: Request, row: AnswerRow) -> list[Case]:
    """Return a case for each sample, from a request and what `read_back` gave for it."""
    cases = []
    for sample in samples_in(row):
        # Rows that an earlier release stored hold an empty answer for a failure, and not None.
        has_failed = row["error"] or episode_error(sample) or is_truncated_in_reasoning(sample)
        calls = sample.get("tool_calls")
        if sample.get("episode") and request.reference_calls:  # They precede the last reply.
            turns = sample["episode"]["transcript"]
            calls = [call for turn in turns for call in turn.get("tool_calls", ())]
        case = dataclasses.replace(
            Case.of_request(request),
            answer=None if has_failed else sample["answer"],
            calls=calls,
            is_truncated=bool(sample.get("cut")),
            has_malformed_call=bool(sample.get("malformed_call")),
        )
        cases.append(case)
    return cases


def scored_rows(
    requests: list[Request], rows: list[AnswerRow], scored: Scored
) -> Iterator[dict[str, Any]]:
    """Yield the final rows, each with the input's fields, the answer and its scores.

    `row` is the 1-based row number. `scores` holds this row's value for each metric that is a mean
    over rows, and `score` is the first of those values. The answer's text is in both `completion`
    and `answer`, which is the name that the first release used. With several samples, each has its
    own `scores`, and `completions` lists their texts.
    """
    means = {name: score.by_row for name, score in scored.scores.items() if score.by_row}
    for request, row in zip(requests, rows, strict=True):
        scores = {name: values[request.number] for name, values in means.items()}
        ours = {"row": request.number + 1, "completion": row["answer"], **row}
        ours["score"] = next(iter(scores.values()), None)
        ours["scores"] = scores
        if "samples" in row:
            ours["completions"] = [sample["answer"] for sample in row["samples"]]
            ours["samples"] = _with_scores(row["samples"], request.number, scored)
        # `beside` merges the two dicts, and renames input fields that collide with our keys. Pass
        # it every answer field, even those that this row lacks, so that `read_back` never mistakes
        # an input field for an answer field. The placeholders are deleted again below.
        merged = beside(with_picture_folder(request), dict.fromkeys(_ANSWER_FIELDS) | ours)
        for name in _ANSWER_FIELDS:
            if name not in ours:
                del merged[name]
        yield {"row": ours["row"]} | merged


def _with_scores(
    samples: list[dict[str, Any]], row_index: int, scored: Scored
) -> list[dict[str, Any]]:
    """Return copies of one row's samples, each with its value for every metric that is a mean."""
    means = {name: score.by_sample for name, score in scored.scores.items() if score.by_sample}
    return [
        sample | {"scores": {name: values[index] for name, values in means.items()}}
        for index, sample in enumerate(samples, start=row_index * len(samples))
    ]
