"""Scores generated answers against their references.

`MetricSet` scores many rows by the metrics that a job names, for `evaluate` and for validation.
`row_score` scores a single answer, for use as an RL reward. Both assume that the references have
passed `check_reference`. A "row" is one example, and a "reference" is its expected answer.
"""

import collections
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from determined_llm.evaluation import call_scores, mathematics, numerals, voting, words
from determined_llm.evaluation.breakdowns import by_class, by_field, json_fields
from determined_llm.evaluation.cases import Calls, Case
from determined_llm.evaluation.intervals import SHARE, Score, Scored, mean_of, mean_over_rows
from determined_llm.evaluation.user_metrics import METRICS_KEY, FunctionMetric, ModuleMetric
from determined_llm.utils.errors import UserError

_ROUGE_SCORES = ("rouge1", "rouge2", "rougeL")


def _exact_match(case: Case) -> dict[str, float]:
    return {"exact_match": float(str(case.scored_text).strip() == case.reference.strip())}


def _token_f1(case: Case) -> dict[str, float]:
    given = collections.Counter(words.tokenize(str(case.scored_text)))
    wanted = collections.Counter(words.tokenize(case.reference))
    total = given.total() + wanted.total()
    if not total:  # Neither text has a word.
        return {"token_f1": _exact_match(case)["exact_match"]}
    return {"token_f1": 2 * (given & wanted).total() / total}


def _rouge(case: Case) -> dict[str, float]:
    from rouge_score.rouge_scorer import RougeScorer

    if case.reference_calls and not case.reference.strip():  # The reference is only tool calls.
        return dict.fromkeys(_ROUGE_SCORES, _exact_match(case)["exact_match"])
    scores = RougeScorer(_ROUGE_SCORES, tokenizer=words).score(case.reference, case.scored_text)
    return {name: score.fmeasure for name, score in scores.items()}


def _numeric_match(case: Case) -> dict[str, float]:
    given = numerals.answered_number(str(case.answer), is_truncated=case.is_truncated)
    wanted = numerals.reference_number(case.reference)
    return {"numeric_match": float(bool(given and wanted and given.matches(wanted)))}


def _math(case: Case) -> dict[str, float]:
    given = mathematics.final_expression(str(case.answer), is_truncated=case.is_truncated)
    wanted = mathematics.final_expression(case.reference)
    return {"math": float(bool(given and wanted and mathematics.are_equal(given, wanted)))}


# These metrics score each row by itself. A function returns the row's values by their names.
_ROW_METRICS = {
    "exact_match": _exact_match,
    "numeric_match": _numeric_match,
    "math": _math,
    "token_f1": _token_f1,
    "rouge": _rouge,
}
_BUILT_IN_METRICS = ("labels", "json", "tool_calls", *_ROW_METRICS)
_SYNONYMS_OF_LABELS = ("accuracy", "macro_f1")
# `scores.json` has these keys beside the metrics' scores.
_RESERVED_NAMES = (
    "loss", "perplexity", "tokens", "rows", "errors", "cut", "judge", "model", "against",
)  # fmt: skip


def check_reference(
    name: str,
    reference: str | None,
    where: str,
    *,
    reference_calls: Calls = None,
    key: str = METRICS_KEY,
) -> None:
    """Raise a UserError if no answer could match this reference under the metric `name`.

    Args:
        where: The row, as in `line 7 of the data`.
        reference_calls: The tool calls that the reference makes.
        key: The setting that names the metric, with which the message begins.
    """
    if name == "tool_calls" and reference_calls is not None:
        return
    if reference_calls == [] and not reference:
        raise UserError(
            f"{key}: {where} says only that no tool should be called, so `{name}` has nothing to "
            "compare with. Remove the row, or score with `tool_calls` alone."
        )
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
    is_truncated: bool = False,
    has_malformed_call: bool = False,
) -> float:
    """Score one answer from 0 to 1, against a reference that `check_reference` has passed.

    Args:
        name: `exact_match`, `numeric_match`, `math`, `token_f1`, `rougeL` or `tool_calls`.
        calls: The answer's tool calls. Unless they equal `reference_calls`, the answer scores 0.
        is_truncated: Whether the answer was truncated at the token limit.
        has_malformed_call: Whether the answer began a call that cannot be read. It then scores 0.
    """
    case = Case(
        answer=answer,
        reference=reference or "",
        where="the row",
        calls=calls,
        reference_calls=reference_calls,
        is_truncated=is_truncated,
        has_malformed_call=has_malformed_call,
    )
    if name == "tool_calls":
        return float(not call_scores.compare_calls(case).mistakes)
    metric = "rouge" if name in _ROUGE_SCORES else name
    return _row_scores(metric, case)[name]


def _score_names(row_metric: str) -> list[str]:
    return list(_ROUGE_SCORES) if row_metric == "rouge" else [row_metric]


def _row_scores(row_metric: str, case: Case) -> dict[str, float]:
    if case.scored_text is None:
        return dict.fromkeys(_score_names(row_metric), 0.0)
    return _ROW_METRICS[row_metric](case)


def _score_means(row_metric: str, cases: Sequence[Case], samples: int) -> Scored:
    rows = [_row_scores(row_metric, case) for case in cases]
    scored = Scored()
    for name in _score_names(row_metric):
        scored.scores[name] = mean_of([row[name] for row in rows], SHARE)
    return scored


def _score_json(cases: Sequence[Case], samples: int) -> Scored:
    answers = [case.scored_text for case in cases]
    return by_field(answers, [case.reference for case in cases], samples)


def _score_calls(cases: Sequence[Case], samples: int) -> Scored:
    return call_scores.score_calls(cases)


def _is_function(metric: str) -> bool:
    """Whether the metric is a user's function, which is named as `FILE.py:NAME`."""
    return ".py:" in metric


def _votes_of(metric: str, score_names: list[str]) -> dict[str, voting.Vote]:
    """Return the vote of each of a metric's scores under which an answer may be right or wrong."""
    if _is_function(metric):  # It only compares an answer with a reference, so texts must do.
        return dict.fromkeys(score_names, voting.TEXT_VOTE)
    if metric not in _BUILT_IN_METRICS:
        return {}
    return {name: voting.VOTES[name] for name in score_names if name in voting.VOTES}


class _LoadedMetric(NamedTuple):
    score_names: list[str]
    score: Callable[[Sequence[Case], int], Scored]
    """Takes all cases, and how many samples each row has. A mean is returned over the cases."""


class MetricSet:
    """The metrics that a job lists in `evaluation.metrics`, loaded and ready to score.

    Each of `metrics` is a built-in metric, a user's `FILE.py:NAME` or a module of the `evaluate`
    library. One that cannot be loaded raises `UserError`. Pass `in_training` for validation during
    training. The input's fields are not available there, so a user's function with a `row`
    parameter is refused.

    Example:
        metrics = MetricSet(["exact_match", "rouge"])
        cases = [Case(answer="Paris", reference="Paris", where="line 1")]
        metrics.check_references(cases)
        metrics.score_cases(cases).as_dict()  # {"exact_match": 1.0, "rouge1": 1.0, ...}
    """

    def __init__(self, metrics: Sequence[str], in_training: bool = False) -> None:
        self._in_training = in_training
        unique = dict.fromkeys(
            "labels" if metric in _SYNONYMS_OF_LABELS else metric for metric in metrics
        )
        self._built_in = [metric for metric in unique if metric in _BUILT_IN_METRICS]
        self.needs_references = not all(map(_is_function, unique))
        """Whether every row must have a reference. A user's function can do without."""
        self.labels: Sequence[str] = ()
        """The labels that the model may answer with. A caller that knows them sets this."""
        self.names: list[str] = []
        """The names of the scores that `score_cases` gives. One metric may give several."""
        self._loaded: list[_LoadedMetric] = []
        self._votes: dict[str, voting.Vote] = {}
        # Load in reverse order, so that if two metrics give a score of the same name, the later
        # metric keeps the name. An earlier `evaluate` module then prefixes its score's name.
        for metric in reversed(unique):
            loaded = self._load(metric)
            self.names = [*loaded.score_names, *self.names]
            self._loaded.insert(0, loaded)
            self._votes = _votes_of(metric, loaded.score_names) | self._votes
        for metric in filter(_is_function, unique):
            name = metric.rpartition(":")[2]
            if name in _RESERVED_NAMES or self.names.count(name) > 1:
                raise UserError(
                    f"{METRICS_KEY}: another score is called {name} too. Rename your function."
                )

    def check_references(self, cases: Sequence[Case]) -> None:
        """Refuse a reference that no answer could match. The cases need no answers yet."""
        for case in cases:
            if not case.has_reference:
                continue
            for metric in self._built_in:
                check_reference(
                    metric, case.reference, case.where, reference_calls=case.reference_calls
                )

    def sampled_names(self, samples: int) -> list[str]:
        """Return the names that `score_cases` may add to `names` for so many samples of a row."""
        if samples == 1:
            return []
        return [each for name in self._votes for each in voting.sampled_names(name, samples)]

    def score_cases(self, cases: Sequence[Case], samples: int = 1) -> Scored:
        """Score rows that `check_references` has passed. Every row counts under every metric.

        With several `samples`, `cases` has so many answers for each row, row after row. A score is
        then over all the answers, and its interval over the rows. Each score under which every
        answer is 0 or 1 is followed by its pass@k and its majority's score.
        """
        # A module may give no value, as BLEU does for empty answers. Its scores then stay NaN.
        missing = Score(value=math.nan, low=math.nan, high=math.nan, rows=0)
        scored = Scored(dict.fromkeys(self.names, missing))
        for metric in self._loaded:
            scored.add(metric.score(cases, samples))
        if samples == 1:
            return scored

        scores = {}
        for name, score in scored.scores.items():
            values = score.by_row
            scores[name] = mean_over_rows(score, samples) if values else score
            if name in self._votes and values and set(values) <= {0, 1}:
                scores |= voting.pass_and_majority(name, values, cases, samples, self._votes[name])
        for title in scored.tables.keys() - {"By field"}:  # The others count every answer.
            header = scored.tables[title][0]
            header[:] = ["answers" if heading == "rows" else heading for heading in header]
        return Scored(scores, scored.counts, scored.tables)

    def score(
        self,
        answers: Sequence[str | None],
        references: Sequence[str],
        rows: Sequence[Mapping[str, object]] = (),
    ) -> Scored:
        """Check the references and score plain texts, taken as untruncated and without tool calls.

        An answer of None is a failed generation. `rows` holds each example's input fields, which
        are passed to a user's function that has a `row` parameter.
        """
        cases = []
        for index, (answer, reference) in enumerate(zip(answers, references, strict=True)):
            fields = rows[index] if rows else {}
            cases.append(Case(answer, reference, where=f"row {index + 1}", fields=fields))
        self.check_references(cases)
        return self.score_cases(cases)

    def __call__(
        self, answers: Sequence[str | None], references: Sequence[str]
    ) -> dict[str, float]:
        """Return the values that `score` gives, without their intervals."""
        return self.score(answers, references).as_dict()

    def _load(self, metric: str) -> _LoadedMetric:
        if metric == "labels":
            return _LoadedMetric(["accuracy", "macro_f1"], self._score_labels)
        if metric == "json":
            return _LoadedMetric(["json_accuracy", "json_valid"], _score_json)
        if metric == "tool_calls":
            return _LoadedMetric(list(call_scores.SCORE_NAMES), _score_calls)
        if metric in _ROW_METRICS:
            return _LoadedMetric(_score_names(metric), functools.partial(_score_means, metric))
        if _is_function(metric):
            function = FunctionMetric(metric, in_training=self._in_training)
            return _LoadedMetric(function.names, function.score)
        module = ModuleMetric(metric, taken_names=self.names, built_in_names=_BUILT_IN_METRICS)
        return _LoadedMetric(module.names, module.score)

    def _score_labels(self, cases: Sequence[Case], samples: int) -> Scored:
        answers = [case.scored_text for case in cases]
        references = [case.reference for case in cases]
        return by_class(answers, references, self.labels, samples)
