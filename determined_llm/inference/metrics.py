"""Scores of generated answers against references."""

import collections
import contextlib
import fractions
import inspect
import math
import numbers
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import regex

from determined_llm.inference.breakdowns import Answers, Scored, by_class, by_field
from determined_llm.inference.intervals import Score, jackknife, mean_of
from determined_llm.utils.errors import UserError, first_line, near_match
from determined_llm.utils.extras import require
from determined_llm.utils.own_functions import load_function

Fields = Sequence[Mapping[str, object]]
Scorer = Callable[[Answers, Sequence[str], Fields], Scored]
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
# Markdown's headings begin with #### too, as in `#### Step 3` and `#### 1. Add them`.
_MARKED_ANSWER = regex.compile(r"(?:####(?![ \t]*(?:\**\p{L}|\**\d+[.):] ))|\\boxed\{)([^\n}]*)")
_LATEX_FRACTION = regex.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")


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
    text = _LATEX_FRACTION.sub(r"\1/\2", text).replace("{,}", ",")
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


_OTHER_SCORES = ("loss", "perplexity", "tokens", "rows", "errors", "judge", "model", "against")
_OF_LABELS = ("labels", "accuracy", "macro_f1")
_OURS = ("labels", "json", *_BY_ROW)


def row_score(name: str, answer: str, reference: str) -> float:
    return _BY_ROW.get(name, _rouge)(answer, reference)[name]


def _means(score: Callable[[str, str], dict[str, float]]) -> tuple[list[str], Scorer]:
    failure = dict.fromkeys(score("", ""), 0.0)

    def means(answers: Answers, references: Sequence[str], _: Fields) -> Scored:
        pairs = zip(answers, references, strict=True)
        rows = [failure if answer is None else score(answer, wanted) for answer, wanted in pairs]
        return Scored({name: mean_of([row[name] for row in rows]) for name in failure})

    return list(failure), means


def _own(text: str, in_training: bool) -> tuple[list[str], Scorer]:
    function, name = load_function(text, _PATH), text.rpartition(":")[2]
    takes_row = "row" in inspect.signature(function).parameters
    if takes_row and in_training:
        raise UserError(f"{_PATH}: training has no `row` to give {name}. Use it in `evaluate`.")

    def score(number: int, answer: str, reference: str, row: Mapping[str, object]) -> float:
        try:
            value = function(answer, reference, **({"row": dict(row)} if takes_row else {}))
            if isinstance(value, numbers.Real | np.bool_) and math.isfinite(value):
                return float(value)
            problem = f"returned {value!r:.40}"
        except Exception as error:  # It is the user's code.
            problem = f"raised {type(error).__name__}: {first_line(error)}"
        raise UserError(
            f"{_PATH}: on row {number + 1}, {name} {problem}. It is called as "
            f"`{name}(answer, reference)`, and must return a number."
        )

    def means(answers: Answers, references: Sequence[str], rows: Fields) -> Scored:
        each = enumerate(zip(answers, references, rows, strict=True))
        return Scored(
            {name: mean_of([0.0 if a is None else score(n, a, r, row) for n, (a, r, row) in each])}
        )

    return [name], means


def _module(name: str, taken: Collection[str]) -> tuple[list[str], Scorer]:
    """A score whose name is `taken` gets the module's name before it."""
    hint = near_match(name, _OURS)
    if not hint:
        require("evaluate", f"{_PATH}: {name}")
    try:
        import evaluate

        module = evaluate.load(name, keep_in_memory=True)
    except (ImportError, OSError, ValueError, SyntaxError) as error:
        remedy = hint or f" Name {', '.join(_OURS)}, or a module's folder."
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
        return {
            f"{Path(name).stem}_{key}" if key in taken else key: float(value)
            for key, value in values.items()
            if isinstance(value, numbers.Real)
        }

    def with_intervals(answers: Answers, references: Sequence[str], _: Fields) -> Scored:
        def compute(rows: np.ndarray) -> dict[str, float]:
            return score([answers[row] for row in rows], [references[row] for row in rows])

        return Scored(jackknife(compute, len(answers)))

    return list(score(["one two three four"], ["one two three four"])), with_intervals


class Metrics:
    def __init__(self, names: Sequence[str], in_training: bool = False) -> None:
        self._in_training = in_training
        self.labels: Sequence[str] = ()
        """Those that the model may answer with, if they are known."""
        unique = dict.fromkeys("labels" if name in _OF_LABELS else name for name in names)
        self.names: list[str] = []
        self._scorers: list[Scorer] = []
        for name in reversed(unique):  # Of two scores with one name, the later one keeps it.
            given, scorer = self._find(name)
            self.names, self._scorers = [*given, *self.names], [scorer, *self._scorers]
        self.needs_references = any(".py:" not in name for name in unique)
        own = [name.rpartition(":")[2] for name in unique if ".py:" in name]
        if taken := [name for name in own if [*self.names, *_OTHER_SCORES].count(name) > 1]:
            raise UserError(
                f"{_PATH}: another score is called {taken[0]} too. Rename your function."
            )

    def check_references(self, references: Sequence[str]) -> None:
        if "json_accuracy" in self.names:
            by_field(references, references)

    def _find(self, name: str) -> tuple[list[str], Scorer]:
        if name == "labels":
            return ["accuracy", "macro_f1"], lambda said, wanted, _: by_class(
                said, wanted, self.labels
            )
        if name == "json":
            return ["json_accuracy", "json_valid"], lambda said, wanted, _: by_field(said, wanted)
        if name in _BY_ROW:
            return _means(_BY_ROW[name])
        return _own(name, self._in_training) if ".py:" in name else _module(name, self.names)

    def score(self, answers: Answers, references: Sequence[str], rows: Fields = ()) -> Scored:
        """A failure scores 0 in our own metrics, and a module does not see it."""
        scored = Scored(dict.fromkeys(self.names, Score(math.nan, math.nan, math.nan, 0)))
        for scorer in self._scorers:
            scored.add(scorer(answers, references, rows or [{}] * len(answers)))
        return scored

    def __call__(self, answers: Answers, references: Sequence[str]) -> dict[str, float]:
        return self.score(answers, references).values()
