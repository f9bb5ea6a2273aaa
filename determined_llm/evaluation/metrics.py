"""Scores of generated answers against references."""

import collections
import inspect
import math
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from determined_llm.evaluation import mathematics, numerals, words
from determined_llm.evaluation.breakdowns import Answers, Scored, by_class, by_field, json_fields
from determined_llm.evaluation.intervals import SHARE, Bounds, Score, jackknife, mean_of
from determined_llm.inference.cases import Calls, Case
from determined_llm.utils.errors import UserError, first_line, near_match
from determined_llm.utils.extras import require
from determined_llm.utils.own_functions import load_function

Fields = Sequence[Mapping[str, object]]
Scorer = Callable[[Sequence[Case]], Scored]
_PATH = "hyperparameters.evaluation.metrics"
_ROUGE = ("rouge1", "rouge2", "rougeL")


def _exact_match(case: Case) -> dict[str, float]:
    return {"exact_match": float(str(case.scored_text).strip() == case.reference.strip())}


def _token_f1(case: Case) -> dict[str, float]:
    given = collections.Counter(words.tokenize(str(case.scored_text)))
    wanted = collections.Counter(words.tokenize(case.reference))
    total = given.total() + wanted.total()
    if not total:
        return {"token_f1": _exact_match(case)["exact_match"]}
    return {"token_f1": 2 * (given & wanted).total() / total}


def _rouge(case: Case) -> dict[str, float]:
    from rouge_score.rouge_scorer import RougeScorer

    if case.reference_calls and not case.reference.strip():
        return dict.fromkeys(_ROUGE, _exact_match(case)["exact_match"])
    scores = RougeScorer(_ROUGE, tokenizer=words).score(case.reference, case.scored_text)
    return {name: score.fmeasure for name, score in scores.items()}


def _numeric_match(case: Case) -> dict[str, float]:
    given = numerals.answered_number(str(case.answer), is_cut=case.is_cut)
    wanted = numerals.reference_number(case.reference)
    return {"numeric_match": float(bool(given and wanted and given.matches(wanted)))}


def _math(case: Case) -> dict[str, float]:
    given = mathematics.final_expression(str(case.answer), is_cut=case.is_cut)
    wanted = mathematics.final_expression(case.reference)
    return {"math": float(bool(given and wanted and mathematics.are_equal(given, wanted)))}


_BY_ROW = {
    "exact_match": _exact_match,
    "numeric_match": _numeric_match,
    "math": _math,
    "token_f1": _token_f1,
    "rouge": _rouge,
}
_OTHER_SCORES = (
    "loss", "perplexity", "tokens", "rows", "errors", "cut", "judge", "model", "against",
)  # fmt: skip
_OF_LABELS = ("labels", "accuracy", "macro_f1")
_OURS = ("labels", "json", *_BY_ROW)


def check_reference(
    name: str, reference: str | None, where: str, *, reference_calls: Calls = None, key: str = _PATH
) -> None:
    """Raise a UserError if no answer could match this reference under the metric `name`.

    Args:
        where: The row, as in `line 7 of the data`.
        key: The setting that names the metric, with which the message begins.
    """
    if not (reference or reference_calls):
        raise UserError(f"{key}: {where} holds no answer to compare with. Add one.")
    text = reference or ""
    if name == "numeric_match" and numerals.reference_number(text) is None:
        problem = "is not one number"
        remedy = "Mark its result, as in `#### 42`, or use `math` in place of `numeric_match`."
    elif name == "math" and not _is_mathematics(text):
        problem = "holds no mathematics that can be read"
        remedy = "Put its result in `\\boxed{}`, or use `exact_match` in place of `math`."
    elif name == "json" and json_fields(text) is None:
        problem = "is not JSON"
        remedy = "Correct it, or remove `json`."
    elif name == "labels" and reference_calls and not text.strip():
        problem = "is a tool call, and no label"
        remedy = "Remove the row, or `labels`."
    else:
        return
    ending = text if len(text) <= 60 else f"…{text[-60:]}"
    raise UserError(f"{key}: the reference of {where} {problem} ({ending!r}). {remedy}")


def _is_mathematics(reference: str) -> bool:
    wanted = mathematics.final_expression(reference)
    return bool(wanted and mathematics.are_equal(wanted, wanted))


def row_score(
    name: str,
    answer: str,
    reference: str | None,
    *,
    calls: Calls = None,
    reference_calls: Calls = None,
    is_cut: bool = False,
) -> float:
    """Score one answer from 0 to 1, against a reference that `check_reference` has passed.

    Args:
        name: `exact_match`, `numeric_match`, `math`, `token_f1` or `rougeL`.
        calls: The answer's tool calls. Unless they are the reference's, it scores 0.
        is_cut: Whether the answer ran out of tokens.
    """
    case = Case(answer, reference or "", "the row", calls, reference_calls, is_cut)
    return _row_scores("rouge" if name in _ROUGE else name, case)[name]


def _score_names(metric: str) -> list[str]:
    return list(_ROUGE) if metric == "rouge" else [metric]


def _row_scores(metric: str, case: Case) -> dict[str, float]:
    if case.scored_text is None:
        return dict.fromkeys(_score_names(metric), 0.0)
    return _BY_ROW[metric](case)


def _means(metric: str) -> tuple[list[str], Scorer]:
    names = _score_names(metric)

    def means(cases: Sequence[Case]) -> Scored:
        rows = [_row_scores(metric, case) for case in cases]
        return Scored({name: mean_of([row[name] for row in rows], SHARE) for name in names})

    return names, means


def _own(text: str, in_training: bool) -> tuple[list[str], Scorer]:
    function, name = load_function(text, _PATH), text.rpartition(":")[2]
    takes_row = "row" in inspect.signature(function).parameters
    if takes_row and in_training:
        raise UserError(f"{_PATH}: training has no `row` to give {name}. Use it in `evaluate`.")

    def score(case: Case) -> float:
        # With the row, a function sees the reference's calls, and can look for them in the text.
        finds_calls = takes_row and not case.calls
        if case.answer is None or (case.has_wrong_calls and not finds_calls):
            return 0.0
        try:
            row = {"row": dict(case.fields)} if takes_row else {}
            value = function(case.answer, case.reference, **row)
            if isinstance(value, numbers.Real | np.bool_) and math.isfinite(value):
                return float(value)
            problem = f"returned {value!r:.40}"
        except Exception as error:  # It is the user's code.
            problem = f"raised {type(error).__name__}: {first_line(error)}"
        except SystemExit:
            problem = "called sys.exit()"
        raise UserError(
            f"{_PATH}: on {case.where}, {name} {problem}. It is called as "
            f"`{name}(answer, reference)`, and must return a number."
        )

    return [name], lambda cases: Scored({name: mean_of(list(map(score, cases)))})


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

    def score(answers: list[str], references: list[str]) -> dict[str, float]:
        try:
            values = module.compute(predictions=answers, references=references)
        except (TypeError, ValueError, ZeroDivisionError) as error:
            if not any(answers):  # BLEU divides by their length.
                return {}
            raise UserError(f"{_PATH}: {name} cannot score texts: {first_line(error)}") from None
        return {
            f"{Path(name).stem}_{key}" if key in taken else key: float(value)
            for key, value in values.items()
            if isinstance(value, numbers.Real)
        }

    perfect = score(["one two three four"], ["one two three four"])

    def with_intervals(cases: Sequence[Case]) -> Scored:
        # A row that earns nothing has an empty answer, which must not equal its reference.
        answers = [case.scored_text or "" for case in cases]
        references = [case.reference or ("?" if case.scored_text is None else "") for case in cases]

        def compute(rows: np.ndarray) -> dict[str, float]:
            return score([answers[row] for row in rows], [references[row] for row in rows])

        scored = Scored()
        for key, each in jackknife(compute, len(cases)).items():
            scored.scores[key] = each.within(_module_bounds(each, perfect.get(key, math.inf)))
        return scored

    return list(perfect), with_intervals


def _module_bounds(score: Score, perfect: float) -> Bounds:
    """A module does not state its range. A perfect answer shows whether it ends at 1 or 100."""
    seen = [score.value, *score.left_out]
    top = round(perfect, 6)
    has_top = top in (1, 100) and round(max(seen), 6) <= top
    return Bounds(0 if min(seen) >= 0 else -math.inf, top if has_top else math.inf)


class Metrics:
    """The metrics that a job names."""

    def __init__(self, names: Sequence[str], in_training: bool = False) -> None:
        self._in_training = in_training
        self.labels: Sequence[str] = ()
        """Those that the model may answer with, if they are known."""
        unique = dict.fromkeys("labels" if name in _OF_LABELS else name for name in names)
        self._ours = [name for name in unique if name in _OURS]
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

    def check_references(self, cases: Sequence[Case]) -> None:
        """Refuse a reference that no answer could match. The cases need no answers yet."""
        for case in (case for case in cases if case.has_reference):
            for name in self._ours:
                check_reference(
                    name, case.reference, case.where, reference_calls=case.reference_calls
                )

    def _find(self, name: str) -> tuple[list[str], Scorer]:
        if name == "labels":
            return ["accuracy", "macro_f1"], lambda cases: by_class(*_texts(cases), self.labels)
        if name == "json":
            return ["json_accuracy", "json_valid"], lambda cases: by_field(*_texts(cases))
        if name in _BY_ROW:
            return _means(name)
        return _own(name, self._in_training) if ".py:" in name else _module(name, self.names)

    def score_cases(self, cases: Sequence[Case]) -> Scored:
        """Score rows that `check_references` has passed. Every row counts under every metric."""
        scored = Scored(dict.fromkeys(self.names, Score(math.nan, math.nan, math.nan, 0)))
        for scorer in self._scorers:
            scored.add(scorer(cases))
        return scored

    def score(self, answers: Answers, references: Sequence[str], rows: Fields = ()) -> Scored:
        """Check and score whole answers that make no calls."""
        each = zip(answers, references, rows or [{}] * len(answers), strict=True)
        cases = [
            Case(answer, reference, f"row {number}", fields=fields)
            for number, (answer, reference, fields) in enumerate(each, 1)
        ]
        self.check_references(cases)
        return self.score_cases(cases)

    def __call__(self, answers: Answers, references: Sequence[str]) -> dict[str, float]:
        return self.score(answers, references).values()


def _texts(cases: Sequence[Case]) -> tuple[Answers, list[str]]:
    return [case.scored_text for case in cases], [case.reference for case in cases]
