"""Metrics from outside this package: a user's function, or a module of the `evaluate` library.

Each has `names`, the scores that it gives, and a method `score`, which takes all the cases and
the number of samples that each row has among them.
"""

import inspect
import math
import numbers
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from determined_llm.evaluation.cases import Case
from determined_llm.evaluation.intervals import Bounds, Score, Scored, jackknife, mean_of
from determined_llm.utils.errors import UserError, first_line, near_match
from determined_llm.utils.libraries import require
from determined_llm.utils.own_functions import load_function

METRICS_KEY = "hyperparameters.evaluation.metrics"
"""The setting that names a job's metrics. Messages about them begin with it."""


class FunctionMetric:
    """The mean of a user's `function(answer, reference)`, which `text` names as `FILE.py:NAME`.

    If the function has a parameter `row`, it also gets the input example's fields. Those are not
    available during training, so such a function raises `UserError` if `in_training` is true.
    """

    def __init__(self, text: str, *, in_training: bool) -> None:
        self._function = load_function(text, METRICS_KEY)
        self._name = text.rpartition(":")[2]
        self._takes_row = "row" in inspect.signature(self._function).parameters
        if self._takes_row and in_training:
            raise UserError(
                f"{METRICS_KEY}: training has no `row` to give {self._name}. Use it in `evaluate`."
            )
        self.names = [self._name]

    def score(self, cases: Sequence[Case], samples: int) -> Scored:
        """Return the function's mean. Raise `UserError` if it fails or returns no finite number."""
        return Scored({self._name: mean_of([self._score_case(case) for case in cases])})

    def _score_case(self, case: Case) -> float:
        # Wrong tool calls score 0, except if the answer makes none and the function takes `row`.
        # That function sees the reference's tool calls, and can look for them in the answer's text.
        may_find_calls = self._takes_row and not case.calls
        if case.answer is None or (case.has_wrong_calls and not may_find_calls):
            return 0.0
        try:
            extra = {"row": dict(case.fields)} if self._takes_row else {}
            value = self._function(case.answer, case.reference, **extra)
            if isinstance(value, numbers.Real | np.bool_) and math.isfinite(value):
                return float(value)
            problem = f"returned {value!r:.40}"
        except Exception as error:  # It is the user's code.
            problem = f"raised {type(error).__name__}: {first_line(error)}"
        except SystemExit:
            problem = "called sys.exit()"
        raise UserError(
            f"{METRICS_KEY}: on {case.where}, {self._name} {problem}. It is called as "
            f"`{self._name}(answer, reference)`, and must return a number."
        )


class ModuleMetric:
    """The numbers that a module of the `evaluate` library computes, given by its name or folder.

    A score whose name is among `taken_names` gets the module's name before it, as in `bleu_score`.
    If the module cannot be loaded, the message suggests `built_in_names`.
    """

    def __init__(
        self, name: str, *, taken_names: Collection[str], built_in_names: Sequence[str]
    ) -> None:
        self._name = name
        self._taken_names = set(taken_names)
        hint = near_match(name, built_in_names)
        if not hint:  # For a misspelled built-in metric, do not ask to install the library.
            require("evaluate", f"{METRICS_KEY}: {name}")
        try:
            import evaluate

            self._module = evaluate.load(name, keep_in_memory=True)
        except (ImportError, OSError, ValueError, SyntaxError) as error:
            remedy = hint or f" Name {', '.join(built_in_names)}, or a module's folder."
            raise UserError(
                f"{METRICS_KEY}: cannot load {name}: {first_line(error):.200}{remedy}"
            ) from None
        # Score a perfect answer to learn the scores' names and range, which modules do not declare.
        self._perfect_values = self._compute(["one two three four"], ["one two three four"])
        self.names = list(self._perfect_values)

    def score(self, cases: Sequence[Case], samples: int) -> Scored:
        """Return the module's scores over all the cases, with intervals from a jackknife."""
        answers = []
        references = []
        for case in cases:
            text = case.scored_text
            answers.append(text or "")
            # A failed row gets an empty answer. If its reference is empty too, use "?" instead, so
            # that the two do not match.
            references.append("?" if text is None and not case.reference else case.reference)

        def compute(rows: np.ndarray) -> dict[str, float]:
            return self._compute([answers[row] for row in rows], [references[row] for row in rows])

        scored = Scored()
        for name, score in jackknife(compute, len(cases) // samples, samples).items():
            scored.scores[name] = score.within(self._guess_bounds(name, score))
        return scored

    def _compute(self, answers: list[str], references: list[str]) -> dict[str, float]:
        try:
            results = self._module.compute(predictions=answers, references=references)
        except (TypeError, ValueError, ZeroDivisionError) as error:
            if not any(answers):  # BLEU divides by the answers' length.
                return {}
            raise UserError(
                f"{METRICS_KEY}: {self._name} cannot score texts: {first_line(error)}"
            ) from None
        values = {}
        for key, value in results.items():
            if isinstance(value, numbers.Real):
                name = f"{Path(self._name).stem}_{key}" if key in self._taken_names else key
                values[name] = float(value)
        return values

    def _guess_bounds(self, name: str, score: Score) -> Bounds:
        """Guess a score's range from the observed values and the score of a perfect answer.

        The upper bound is 1 or 100 if a perfect answer scores that and no observed value exceeds
        it. The lower bound is 0 if no observed value is negative. Other bounds are infinite.
        """
        seen = [score.value, *score.left_out]
        perfect = round(self._perfect_values.get(name, math.inf), 6)
        is_highest = perfect in (1, 100) and round(max(seen), 6) <= perfect
        least = 0 if min(seen) >= 0 else -math.inf
        return Bounds(least, perfect if is_highest else math.inf)
