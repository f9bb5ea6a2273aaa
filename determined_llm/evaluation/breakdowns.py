"""Computes per-class scores for classification, and per-field scores for JSON answers.

An answer of None, such as a failed generation, counts as wrong. A "row" is one test example. If
rows have several `samples`, the lists of answers and references have an entry for each sample, row
after row.
"""

import collections
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from determined_llm.evaluation.intervals import (
    SHARE,
    Score,
    Scored,
    jackknife,
    mean_of,
    mean_over_rows,
    wilson,
)
from determined_llm.inference.schemas import comparable, parsed

_LISTED_CONFUSIONS = 10
_LISTED_CHARACTERS = 100


def by_class(
    answers: Sequence[str | None],
    references: Sequence[str],
    known_labels: Sequence[str] = (),
    samples: int = 1,
) -> Scored:
    """Score answers that are labels: `accuracy`, `macro_f1`, and tables of classes and confusions.

    The classes are the distinct non-empty references. Texts are compared after stripping. The count
    `no_label` is the number of answers that are neither a class nor in `known_labels`, the labels
    that the model is allowed to answer with.
    """
    given = [(answer or "").strip() for answer in answers]
    wanted = [reference.strip() for reference in references]
    classes = sorted(set(wanted) - {""})
    index_of = {name: number for number, name in enumerate(classes)}
    # Use one extra index for an answer that is not a class, and another for an empty reference (an
    # unreadable row). The two differ, so that an unreadable row never counts as correct.
    predicted = np.array([index_of.get(text, len(classes)) for text in given])
    truth = np.array([index_of.get(text, len(classes) + 1) for text in wanted])
    scores = {
        "accuracy": mean_of((predicted == truth).astype(float).tolist()),
        "macro_f1": _macro_f1(predicted, truth, len(classes), samples),
    }
    labels = {*classes, *(label.strip() for label in known_labels)}
    counts: dict[str, float] = {"no_label": sum(text not in labels for text in given)}
    tables = {
        "By class": _class_table(classes, _measure_classes(predicted, truth, len(classes))),
        "Commonest confusions": _confusion_table(given, wanted),
    }
    return Scored(scores, counts, tables)


class _ClassMeasures(NamedTuple):
    """Each array has one entry for each class."""

    support: np.ndarray
    """The number of rows whose reference is the class."""
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray


def _measure_classes(predicted: np.ndarray, truth: np.ndarray, class_count: int) -> _ClassMeasures:
    def count_by_class(numbers: np.ndarray) -> np.ndarray:
        return np.bincount(numbers, minlength=class_count)[:class_count]

    support = count_by_class(truth)
    chosen = count_by_class(predicted)
    right = count_by_class(truth[truth == predicted])
    return _ClassMeasures(
        support=support,
        precision=right / chosen.clip(min=1),
        recall=right / support.clip(min=1),
        f1=2 * right / (support + chosen).clip(min=1),
    )


def _macro_f1(predicted: np.ndarray, truth: np.ndarray, class_count: int, samples: int) -> Score:
    def compute(rows: np.ndarray) -> dict[str, float]:
        measures = _measure_classes(predicted[rows], truth[rows], class_count)
        present_classes = max(np.count_nonzero(measures.support), 1)
        return {"macro_f1": float(measures.f1.sum() / present_classes)}

    rows = len(truth) // samples
    score = jackknife(compute, rows, samples)["macro_f1"]
    # Widen the interval to at least Wilson's. The jackknife's has zero width if each class is
    # entirely right or entirely wrong, however few rows there are.
    low, high = wilson(score.value, rows)
    return score._replace(low=min(low, score.low), high=max(high, score.high)).within(SHARE)


def _class_table(classes: list[str], measures: _ClassMeasures) -> list[list[object]]:
    """Return a header and one table row per class, lowest F1 first."""
    table: list[list[object]] = [["class", "rows", "precision", "recall", "F1"]]
    for number in np.argsort(measures.f1, kind="stable"):
        table.append([classes[number], *(column[number].item() for column in measures)])
    return table


def _confusion_table(given: list[str], wanted: list[str]) -> list[list[object]]:
    confusions: collections.Counter[tuple[str, str]] = collections.Counter()
    for answer, reference in zip(given, wanted, strict=True):
        if answer != reference:
            confusions[reference, answer[:_LISTED_CHARACTERS]] += 1
    table: list[list[object]] = [["reference", "answer", "rows"]]
    for (reference, answer), count in confusions.most_common(_LISTED_CONFUSIONS):
        table.append([reference, answer, count])
    return table


def by_field(answers: Sequence[str | None], references: Sequence[str], samples: int = 1) -> Scored:
    """Score answers that are JSON, with a table of each field's accuracy.

    `json_valid` is the share of answers that parse. `json_accuracy` is the mean, over rows, of the
    share of the reference's fields that have the same value in the answer.
    """
    validities = []
    accuracies = []
    hits_by_field: dict[str, list[float]] = collections.defaultdict(list)
    for answer, reference in zip(answers, references, strict=True):
        wanted = json_fields(reference)
        if wanted is None:  # The row could not be read.
            validities.append(0.0)
            accuracies.append(0.0)
            continue
        given = json_fields(answer or "")
        hits = 0
        for keys, value in wanted.items():
            is_hit = (given or {}).get(keys) == value
            hits += is_hit
            hits_by_field[".".join(keys) or "(all)"].append(float(is_hit))
        validities.append(float(given is not None))
        accuracies.append(hits / len(wanted))
    scores = {"json_accuracy": mean_of(accuracies), "json_valid": mean_of(validities)}
    return Scored(scores, tables={"By field": _field_table(hits_by_field, samples)})


def _field_table(hits_by_field: dict[str, list[float]], samples: int) -> list[list[object]]:
    """Return a header and one table row per field, lowest accuracy first."""
    scores = {
        field: mean_over_rows(mean_of(hits), samples) for field, hits in hits_by_field.items()
    }
    table: list[list[object]] = [["field", "rows", "accuracy", "low", "high"]]
    for field, score in sorted(scores.items(), key=lambda item: item[1].value):
        table.append([field, score.rows, score.value, score.low, score.high])
    return table


def json_fields(text: str) -> dict[tuple[str, ...], Hashable] | None:
    """Return a JSON text's leaf values by their key paths, or None if the text is not JSON.

    Example: `{"a": {"b": 1}}` has one field, at `("a", "b")`. A list or an empty object counts as
    one leaf. The values are converted to a hashable form that is only good for equality tests.
    """

    def walk(value: object, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Hashable]]:
        if isinstance(value, dict) and value:
            for key, item in value.items():
                yield from walk(item, (*keys, key))
        else:
            yield keys, comparable(value)

    try:
        return dict(walk(parsed(text, exactly=True), ()))
    except (ValueError, RecursionError):
        return None
