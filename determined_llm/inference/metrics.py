"""Scores of generated answers against references. All are means over rows, from 0 to 1."""

import collections
import functools
import numbers
import re
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from determined_llm.utils.errors import UserError, first_line, near_match
from determined_llm.utils.extras import require

Scorer = Callable[[Sequence[str], Sequence[str]], dict[str, float]]
_PATH = "hyperparameters.evaluation.metrics"


class _Words:
    @staticmethod
    def tokenize(text: str) -> list[str]:
        """Of any script. rouge_score's own keeps only a to z and digits."""
        return re.findall(r"\w+", text.casefold())


def _exact_match(answer: str, reference: str) -> dict[str, float]:
    return {"exact_match": float(answer.strip() == reference.strip())}


def _token_f1(answer: str, reference: str) -> dict[str, float]:
    given, wanted = (collections.Counter(_Words.tokenize(text)) for text in (answer, reference))
    words = given.total() + wanted.total()
    if not words:
        return {"token_f1": float(answer.strip() == reference.strip())}
    return {"token_f1": 2 * (given & wanted).total() / words}


def _rouge(answer: str, reference: str) -> dict[str, float]:
    from rouge_score.rouge_scorer import RougeScorer

    scores = RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=_Words).score(reference, answer)
    return {name: score.fmeasure for name, score in scores.items()}


_BY_ROW = {"exact_match": _exact_match, "token_f1": _token_f1, "rouge": _rouge}


def _means(score: Any, answers: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    rows = list(map(score, answers, references))
    return {name: statistics.fmean(row[name] for row in rows) for name in rows[0]}


def _module(name: str) -> Scorer:
    hint = near_match(name, _BY_ROW)
    if not hint:
        require("evaluate", f"{_PATH}: {name}")
    try:
        import evaluate

        module = evaluate.load(name, keep_in_memory=True)
    except (ImportError, OSError, ValueError, SyntaxError) as error:
        remedy = hint or f" Name {', '.join(_BY_ROW)}, or a module's folder."
        raise UserError(f"{_PATH}: cannot load {name}: {first_line(error):.200}{remedy}") from None

    def score(answers: Sequence[str], references: Sequence[str]) -> dict[str, float]:
        try:
            values = module.compute(predictions=list(answers), references=list(references))
        except (TypeError, ValueError) as error:
            raise UserError(f"{_PATH}: {name} cannot score texts: {first_line(error)}") from None
        return {key: float(v) for key, v in values.items() if isinstance(v, numbers.Real)}

    return score


class Metrics:
    def __init__(self, names: Sequence[str]) -> None:
        self._scorers = [
            functools.partial(_means, _BY_ROW[name]) if name in _BY_ROW else _module(name)
            for name in names
        ]
        self.names = list(self(["one two three four"], ["one two three four"]))

    def __call__(self, answers: Sequence[str], references: Sequence[str]) -> dict[str, float]:
        return {k: v for score in self._scorers for k, v in score(answers, references).items()}
