"""Scores and their intervals, against scikit-learn and scipy."""

import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as sklearn

from determined_llm.evaluation.intervals import UNBOUNDED, difference, mean_of
from determined_llm.evaluation.metrics import MetricSet
from determined_llm.utils.errors import UserError

PAIRS = st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from([*"abcx", None])), min_size=2)


@given(PAIRS)
def test_labels(pairs):
    wanted, answers = map(list, zip(*pairs, strict=True))
    said, classes = [answer or "" for answer in answers], sorted(set(wanted))
    scored, options = (
        MetricSet(["labels"]).score(answers, wanted),
        {"labels": classes, "zero_division": 0},
    )
    assert scored.as_dict() == pytest.approx(
        {
            "accuracy": sklearn.accuracy_score(wanted, said),
            "macro_f1": sklearn.f1_score(wanted, said, average="macro", **options),
            "no_label": sum(answer not in classes for answer in said),
        }
    )
    *shares, rows = sklearn.precision_recall_fscore_support(wanted, said, **options)
    table = [row[1:] for row in sorted(scored.tables["By class"][1:])]
    np.testing.assert_allclose(table, np.stack([rows, *shares], 1))
    right = sum(a == b for a, b in zip(said, wanted, strict=True))
    wilson = stats.binomtest(right, len(wanted)).proportion_ci(method="wilson")
    assert scored.scores["accuracy"][1:4] == pytest.approx((*wilson, len(wanted)), abs=1e-9)


def test_a_row_that_could_not_be_read_is_never_right():
    scores = MetricSet(["labels", "json"])(["1", None, "2"], ["2", "", "1"])
    assert (scores["accuracy"], scores["macro_f1"], scores["json_accuracy"]) == (0, 0, 0)


def test_means_and_paired_differences():
    ours, theirs = np.random.default_rng(0).random((2, 30)).tolist()
    assert mean_of(ours)[1:3] == pytest.approx(stats.ttest_1samp(ours, 0).confidence_interval())
    gap = difference(mean_of(ours), mean_of(theirs))
    assert gap[1:3] == pytest.approx(stats.ttest_rel(ours, theirs).confidence_interval())


@pytest.mark.parametrize("rows", [4, 30])
@pytest.mark.parametrize(("better", "worse"), [(0.5, 0.05), (0.1, 0.02), (0.2, 0.2)])
def test_a_difference_of_shares_holds_the_true_one_about_95_times_in_100(rows, better, worse):
    chances, held = [better, worse, 1 - better - worse], 0
    for gaps in np.random.default_rng(0).choice([1, -1, 0], (1000, rows), p=chances):
        gap = difference(mean_of((gaps.clip(0)).tolist()), mean_of((-gaps).clip(0).tolist()))
        assert -1 <= gap.low < gap.high <= 1
        held += gap.low <= better - worse <= gap.high
    assert held > 910


def test_the_interval_of_macro_f1_is_near_a_bootstraps():
    rng = np.random.default_rng(0)
    wanted = rng.integers(5, size=400)
    said = np.where(rng.random(400) < 0.7, wanted, rng.integers(5, size=400))
    ours = (
        MetricSet(["macro_f1"]).score(*([*map(str, x)] for x in (said, wanted))).scores["macro_f1"]
    )
    f1 = lambda a, b: sklearn.f1_score(a, b, average="macro")  # noqa: E731
    theirs = stats.bootstrap(
        (wanted, said), f1, paired=True, n_resamples=200, method="percentile", rng=0
    )
    assert ours[1:3] == pytest.approx(theirs.confidence_interval, abs=0.02)


def test_json_by_field():
    wanted = ['{"a": 1, "b": {"c": true}}'] * 4
    scored = MetricSet(["json"]).score(
        ['{"b": {"c": true}, "a": 1.0}', '{"a": 1, "b": {"c": 1}}', "{", None], wanted
    )
    assert scored.as_dict() == {"json_accuracy": 0.375, "json_valid": 0.5}
    assert [row[:3] for row in scored.tables["By field"][1:]] == [["b.c", 4, 0.25], ["a", 4, 0.5]]
    with pytest.raises(UserError, match="reference of row 2 is not JSON"):
        MetricSet(["json"])(["1", "1"], ["1", "one"])


@pytest.mark.parametrize(
    ("answer", "reference", "score"),
    [
        ('{"a": [3.0, {"b": 1e2, "c": null}]}', '{"a": [3, {"c": null, "b": 100}]}', 1),
        ('{"a": 1e23}', '{"a": 100000000000000000000000}', 1),
        ('{"a": 0.10000000000000000001}', '{"a": 0.1}', 0),
        ('{"a": [1]}', '{"a": [true]}', 0),
        ('{"a": ["1"]}', '{"a": [1]}', 0),
        ('{"a": [1, 2]}', '{"a": [2, 1]}', 0),
        ('{"a.b": 1}', '{"a": {"b": 1}}', 0),
        ("{}", '{"a": null}', 0),
    ],
)
def test_json_compares_values(answer, reference, score):
    assert MetricSet(["json"])([answer], [reference])["json_accuracy"] == score


TEXTS = st.sampled_from(['{"a": 1, "b": 2}', '{"a": 1, "b": 3}', '{"c": 4}'])


@given(st.lists(st.tuples(TEXTS, st.none() | TEXTS, st.none() | TEXTS), min_size=2, max_size=6))
def test_no_interval_leaves_its_scores_range(rows):
    wanted, *answers = zip(*rows, strict=True)
    ours, theirs = (MetricSet(["token_f1", "json", "labels"]).score(x, wanted) for x in answers)
    for name, score in ours.scores.items():
        gap = difference(score, theirs.scores[name])
        assert 0 <= score.low <= score.high <= 1 and -1 <= gap.low <= gap.high <= 1


def test_an_unknown_range_is_taken_from_the_values():
    assert mean_of([0.1, 0.9])[1:3] == (0, 1)
    plain = stats.ttest_1samp([1, 9], 0).confidence_interval()
    assert mean_of([1, 9])[1:3] == pytest.approx((0, plain.high))
    assert mean_of([1, 9], UNBOUNDED)[1:3] == pytest.approx(plain)


@pytest.mark.parametrize("top", [1, 100])
def test_a_modules_interval_ends_at_its_perfect_score(monkeypatch, top):
    def compute(predictions, references):
        return {"same": top * np.mean(np.equal(predictions, references))}

    monkeypatch.setattr("evaluate.load", lambda *_, **__: types.SimpleNamespace(compute=compute))
    assert MetricSet(["a_module"]).score(["a", "b"], ["a", "c"]).scores["same"][1:3] == (0, top)


def test_a_metric_of_ones_own(tmp_path):
    (tmp_path / "own.py").write_text(
        "def share(answer, reference, row): return len(answer) / row['n']"
    )
    metrics = MetricSet([f"{tmp_path}/own.py:share"])
    assert metrics.score(["ab", None], ["", ""], [{"n": 4}, {}]).as_dict() == {"share": 0.25}
    with pytest.raises(UserError, match="on row 1, share raised ZeroDivisionError"):
        metrics.score(["ab"], [""], [{"n": 0}])
