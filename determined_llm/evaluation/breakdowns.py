"""Scores that say where answers go wrong: by class for labels, and by field for JSON."""

import collections
import dataclasses
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from determined_llm.evaluation.intervals import SHARE, Score, jackknife, mean_of, wilson
from determined_llm.inference.schemas import comparable, parsed

Answers = Sequence[str | None]
"""None stands for an answer that earns nothing, as when its generation failed."""
_CONFUSIONS = 10


@dataclasses.dataclass
class Scored:
    scores: dict[str, Score] = dataclasses.field(default_factory=dict)
    counts: dict[str, float] = dataclasses.field(default_factory=dict)
    tables: dict[str, list[list[object]]] = dataclasses.field(default_factory=dict)
    """Each begins with its headings."""

    def add(self, other: "Scored") -> None:
        for name, values in vars(other).items():
            getattr(self, name).update(values)

    def values(self) -> dict[str, float]:
        return {name: score.value for name, score in self.scores.items()} | self.counts


def by_class(answers: Answers, references: Sequence[str], known: Sequence[str] = ()) -> Scored:
    """The classes are those of the references. `known` are other labels that the model has."""
    given, wanted = [(answer or "").strip() for answer in answers], [r.strip() for r in references]
    classes = {name: number for number, name in enumerate(sorted(set(wanted) - {""}))}
    said = np.array([classes.get(text, len(classes)) for text in given])
    truth = np.array([classes.get(text, len(classes) + 1) for text in wanted])  # An unusable row.

    def measure(rows: np.ndarray) -> tuple[np.ndarray, ...]:
        sets = truth[rows], said[rows], truth[rows][truth[rows] == said[rows]]
        support, chosen, right = (np.bincount(x, minlength=len(classes) + 2)[:-2] for x in sets)
        shares = right / chosen.clip(1), right / support.clip(1)
        return support, *shares, 2 * right / (support + chosen).clip(1)

    def macro_f1(rows: np.ndarray) -> dict[str, float]:
        support, *_, f1 = measure(rows)
        return {"macro_f1": float(f1.sum() / max(np.count_nonzero(support), 1))}

    scores = {"accuracy": mean_of((said == truth).astype(float).tolist())} | jackknife(
        macro_f1, len(truth)
    )
    f1 = scores["macro_f1"]
    # A jackknife sees no doubt where each class is all right or all wrong, however few the rows.
    low, high = wilson(f1.value, len(truth))
    scores["macro_f1"] = f1._replace(low=min(low, f1.low), high=max(high, f1.high)).within(SHARE)
    each = zip(classes, *(x.tolist() for x in measure(np.arange(len(truth)))), strict=True)
    wrong = collections.Counter((w, g[:100]) for w, g in zip(wanted, given, strict=True) if w != g)
    tables: dict[str, list[list[object]]] = {
        "By class": [
            ["class", "rows", "precision", "recall", "F1"],
            *map(list, sorted(each, key=lambda row: row[4])),
        ],
        "Commonest confusions": [
            ["reference", "answer", "rows"],
            *([*pair, n] for pair, n in wrong.most_common(_CONFUSIONS)),
        ],
    }
    labels = {*classes, *(label.strip() for label in known)}
    return Scored(scores, {"no_label": sum(text not in labels for text in given)}, tables)


def by_field(answers: Answers, references: Sequence[str]) -> Scored:
    """Each field of a reference must have the same value in the answer."""
    valid, shares, fields = [], [], collections.defaultdict[str, list[float]](list)
    for answer, reference in zip(answers, references, strict=True):
        if (wanted := json_fields(reference)) is None:  # The row could not be read.
            valid.append(0.0)
            shares.append(0.0)
            continue
        given = json_fields(answer or "")
        hits = {path: float((given or {}).get(path) == value) for path, value in wanted.items()}
        for path, hit in hits.items():
            fields[".".join(path) or "(all)"].append(hit)
        valid.append(float(given is not None))
        shares.append(sum(hits.values()) / len(hits))
    each = sorted(
        ((path, mean_of(hits)) for path, hits in fields.items()), key=lambda item: item[1].value
    )
    table: list[list[object]] = [["field", "rows", "accuracy", "low", "high"]]
    table += [[path, score.rows, score.value, score.low, score.high] for path, score in each]
    return Scored(
        {"json_accuracy": mean_of(shares), "json_valid": mean_of(valid)}, tables={"By field": table}
    )


def json_fields(text: str) -> dict[tuple[str, ...], Hashable] | None:
    """Return the value at each path of keys, or None if the text is not JSON."""

    def walk(value: object, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Hashable]]:
        if isinstance(value, dict) and value:
            for key, item in value.items():
                yield from walk(item, (*path, key))
        else:
            yield path, comparable(value)

    try:
        return dict(walk(parsed(text, exactly=True), ()))
    except (ValueError, RecursionError):
        return None
