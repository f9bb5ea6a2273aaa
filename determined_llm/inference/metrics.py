"""Scores of generated answers against references. All are means over rows, from 0 to 1."""

import collections
import contextlib
import fractions
import functools
import math
import numbers
import statistics
import unicodedata
from collections.abc import Callable, Sequence

import regex

from determined_llm.utils.errors import UserError, first_line, near_match
from determined_llm.utils.extras import require

Answers = Sequence[str | None]
"""None stands for a generation that failed."""
Scorer = Callable[[Answers, Sequence[str]], dict[str, float]]
_PATH = "hyperparameters.evaluation.metrics"

# In scripts without spaces, a character or a syllable stands in for a word.
_WORD = regex.compile(
    r"""
    (?&ideograph) \p{M}*
    | (?&leading_vowel)? (?&unspaced) (?:
        [\u17d2\u1039] (?&unspaced)                       # A consonant stacked below.
        | (?&vowel)
        | (?&unspaced) (?= [\u0e4c\u103a] )               # One that is marked as having no vowel.
        | (?! (?&leading_vowel) ) (?&unspaced) (?! (?&vowel) )  # One that closes the syllable.
    )*
    | (?&spaced) (?: (?&spaced) | \p{M} )*
    (?(DEFINE)
        (?<ideograph> (?= [\p{L}\p{N}] ) [\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Yi}] )
        (?<unspaced> (?= \p{L} ) \p{Line_Break=Complex_Context} )  # Thai, Lao, Khmer, Burmese.
        (?<leading_vowel> \p{Logical_Order_Exception} )
        (?<vowel> [\p{M}\u0e30\u0e32\u0e33\u0e45\u0eb0\u0eb2\u0eb3] )
        (?<spaced> (?! (?&ideograph) | (?&unspaced) ) [\p{L}\p{N}_] )
    )
    """,
    regex.VERBOSE,
)
_NUMBER = regex.compile(
    r"(?:(?<![\w)])[-\u2212])?(?:\d+/\d+|(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\w)\.\d+)"
)
_MARKED_ANSWER = regex.compile(r"(?:####|\\boxed\{)([^\n}]*)")


class _Words:
    @staticmethod
    def tokenize(text: str) -> list[str]:
        """Of any script, with their combining marks. rouge_score's own keeps only a to z."""
        folded = unicodedata.normalize("NFC", text.casefold())
        return [found[0] for found in _WORD.finditer(folded)]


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


def _last_number(text: str) -> fractions.Fraction | None:
    """The one that is marked as the answer, else the last. Commas group thousands."""
    marked = _MARKED_ANSWER.findall(text)
    found = _NUMBER.findall(marked[-1])[:1] if marked else []
    found = found or _NUMBER.findall(text)[-1:]
    with contextlib.suppress(ValueError, ZeroDivisionError):
        return (
            fractions.Fraction(found[0].replace(",", "").replace("\u2212", "-")) if found else None
        )
    return None


def _numeric_match(answer: str, reference: str) -> dict[str, float]:
    given, wanted = _last_number(answer), _last_number(reference)
    return {"numeric_match": float(given is not None and given == wanted)}


_BY_ROW = {
    "exact_match": _exact_match,
    "numeric_match": _numeric_match,
    "token_f1": _token_f1,
    "rouge": _rouge,
}


def row_score(name: str, answer: str, reference: str) -> float:
    return _BY_ROW.get(name, _rouge)(answer, reference)[name]


def _means(
    score: Callable[[str, str], dict[str, float]], answers: Answers, references: Sequence[str]
) -> dict[str, float]:
    failure = dict.fromkeys(score("", ""), 0.0)
    rows = [
        failure if answer is None else score(answer, reference)
        for answer, reference in zip(answers, references, strict=True)
    ]
    return {name: statistics.fmean(row[name] for row in rows) for name in failure}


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

    def score(answers: Answers, references: Sequence[str]) -> dict[str, float]:
        # Only the module knows its worst score, so failures are left out.
        pairs = [pair for pair in zip(answers, references, strict=True) if pair[0] is not None]
        if not pairs:
            return {}
        predictions, wanted = zip(*pairs, strict=True)
        try:
            values = module.compute(predictions=list(predictions), references=list(wanted))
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
        self.names = list(self._score(["one two three four"], ["one two three four"]))

    def __call__(self, answers: Answers, references: Sequence[str]) -> dict[str, float]:
        """A failure scores 0 in our own metrics, and a module does not see it."""
        return dict.fromkeys(self.names, math.nan) | self._score(answers, references)

    def _score(self, answers: Answers, references: Sequence[str]) -> dict[str, float]:
        return {k: v for score in self._scorers for k, v in score(answers, references).items()}
