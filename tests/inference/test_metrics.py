"""Scores in any script, of tool calls, and of generations that failed or were cut."""

import types
import unicodedata

import pytest

from determined_llm.evaluation.cases import Case
from determined_llm.evaluation.metrics import MetricSet, row_score


@pytest.fixture(scope="module")
def metrics():
    return MetricSet(["exact_match", "token_f1", "rouge"])


@pytest.mark.parametrize(
    ("answer", "reference", "f1"),
    [
        ("ข้าว", "ข่าว", 0),
        ("दिन", "दान", 0),
        ("كَتَبَ", "كُتِبَ", 0),
        ("பல்", "பால்", 0),
        ("आज का दिन", "आज का दान", 2 / 3),
        ("他明天坐火车去上海。", "她明天坐火车去上海", 8 / 9),
        ("ねこがすきです", "いぬがすきです", 5 / 7),
        ("我用Python写了3个", "我用Rust写了3个", 6 / 7),
        ("ฉันกินข้าวที่โรงเรียน", "ฉันกินไก่ที่โรงเรียน", 5 / 6),
        ("ฉันอ่านข่าว", "ฉันดูข่าว", 2 / 3),
        ("ខ្ញុំញ៉ាំបាយ", "ខ្ញុំញ៉ាំនំ", 2 / 3),
        ("나는 학교에 간다", "나는 집에 간다", 2 / 3),
        (unicodedata.normalize("NFD", "Phở bò"), "phở bò", 1),
        ("2.75", "75.2", 0),
        ("It is -4.", "It is 4.", 2 / 3),
        ("-$4", "$4", 0),
        ("1/8 at 9:15", "8/1 at 15:9", 1 / 3),
        ("2e-5 or .5", "5-2e or 5", 2 / 7),
        ("2,5", "5,2", 0),
        ("12,500 in 3-4 days.", "12500 in 3 - 4 days", 1),
        ("1,2,3", "1, 2, 3", 1),
        ("A+", "A-", 0),
        ("Type AB-.", "type AB", 0.5),
        ("C++", "C#", 0),
        ("C#", "C", 0),
        ("It is C++.", "it is c++", 1),
        ("a+b, x-ray, pre- and post-war", "a + b x ray pre and post war", 1),
        ("3.50", "3.5", 1),
        ("$3.00 or -.50", "3 or -0.5", 1),
        ("100", "1", 0),
        ("1.20.3", "1.2.3", 0),
    ],
)
def test_words_in_any_script(metrics, answer, reference, f1):
    scores = metrics([answer], [reference])
    assert [scores[name] for name in ("token_f1", "rouge1", "rougeL")] == pytest.approx([f1] * 3)


def test_english_scores_as_in_rouge_score_itself(metrics):
    from rouge_score.rouge_scorer import RougeScorer

    answer, reference = "The 2 cats didn't sit, on a mat.", "A cat sat on the mat; 2 didn't."
    theirs = RougeScorer(["rouge1", "rouge2", "rougeL"]).score(reference, answer)
    ours = metrics([answer], [reference])
    assert {name: ours[name] for name in theirs} == {n: s.fmeasure for n, s in theirs.items()}


@pytest.mark.parametrize(
    ("answer", "reference", "score"),
    [
        (r"\boxed{\frac{1}{3}}", r"\boxed{\frac{1}{2}}", 0),
        (r"So it is $\boxed{-\dfrac{1}{2}}$.", "-0.5", 1),
        (r"It is \frac{1}{4}", "4", 0),
        (r"\boxed{12{,}000}", "#### 12000", 1),
        ("#### Step 3\nSo there are 18.", "#### 18", 1),
        ("#### 1. Add them\nThat makes 18.", "18", 1),
        ("#### $18 for 3 days", "18", 1),
    ],
)
def test_numbers_in_latex_and_markdown(answer, reference, score):
    assert MetricSet(["numeric_match"])([answer], [reference]) == {"numeric_match": score}


def test_two_modules_whose_scores_have_one_name_both_count(monkeypatch):
    def load(name, **_):
        return types.SimpleNamespace(compute=lambda **_: {"score": len(name)})

    monkeypatch.setattr("evaluate.load", load)
    assert MetricSet(["sacrebleu", "chrf"])(["a"], ["a"]) == {"sacrebleu_score": 9, "score": 4}


def test_a_failure_is_not_an_empty_answer(metrics):
    assert metrics([""], [" "])["exact_match"] == 1
    assert set(metrics([None, "a b"], [" ", "a b"]).values()) == {0.5}


def call(name, arguments):
    return {"id": "any", "type": "function", "function": {"name": name, "arguments": arguments}}


BOOK, PAY = call("book", {"seats": [1, 2], "window": True}), call("pay", {})


@pytest.fixture
def every_metric(tmp_path, monkeypatch):
    def compute(predictions, references):
        pairs = zip(predictions, references, strict=True)
        return {"same": sum(ours == theirs for ours, theirs in pairs) / len(references)}

    monkeypatch.setattr("evaluate.load", lambda *_, **__: types.SimpleNamespace(compute=compute))
    (tmp_path / "own.py").write_text("def equal(answer, reference): return answer == reference")
    names = ["exact_match", "numeric_match", "math", "token_f1", "rouge", "labels", "json"]
    metrics = MetricSet([*names, f"{tmp_path}/own.py:equal", "a_module"])

    def score(*cases):
        scores = metrics.score_cases(cases).as_dict()
        # One word has no pair of words, and the others are no means over rows.
        return {k: v for k, v in scores.items() if k not in ("rouge2", "macro_f1", "no_label")}

    return score


@pytest.mark.parametrize(
    ("calls", "reference_calls", "score"),
    [
        ([call("pay", ""), call("book", '{"window":true,"seats":[1.0,2]}')], [BOOK, PAY], 1),
        (None, [BOOK], 0),
        ([BOOK], None, 0),
        ([BOOK], [BOOK, PAY], 0),
        ([BOOK, BOOK], [BOOK], 0),
        ([call("cancel", BOOK["function"]["arguments"])], [BOOK], 0),
        ([call("book", '{"seats": [2, 1], "window": true}')], [BOOK], 0),
        ([call("book", '{"seats": [1, 2], "window": 1}')], [BOOK], 0),
        ([call("book", '{"seats": [1,')], [BOOK], 0),
        ([{"id": "1"}], [PAY], 0),
    ],
)
def test_no_metric_gives_marks_for_other_calls(every_metric, calls, reference_calls, score):
    assert set(every_metric(Case("42", "42", "row 1", calls, reference_calls)).values()) == {score}
    for name in ("exact_match", "numeric_match", "math", "token_f1", "rougeL"):
        assert row_score(name, "42", "42", calls=calls, reference_calls=reference_calls) == score


@pytest.mark.parametrize("name", ["exact_match", "token_f1", "rougeL"])
def test_a_reference_may_be_calls_alone(name):
    assert row_score(name, "", None, calls=[PAY], reference_calls=[PAY]) == 1
    assert row_score(name, "", None, reference_calls=[PAY]) == 0


@pytest.mark.parametrize("reference", ["7", ""])
def test_a_failed_row_counts_alike_under_every_metric(every_metric, reference):
    scores = every_metric(Case("42", "42", "row 1"), Case(None, reference, "row 2"))
    assert len(scores) == 11 and set(scores.values()) == {0.5}


def test_a_cut_answer_earns_nothing_from_the_number_that_it_ends_on(every_metric):
    scores = every_metric(Case("42", "42", "row 1", is_truncated=True))
    assert {name for name, score in scores.items() if score} == {"equal"}
    assert row_score("token_f1", "It is 42", "It is 42", is_truncated=True) == pytest.approx(2 / 3)
    assert row_score("exact_match", "B", "B", is_truncated=True) == 1


def test_macro_f1_is_not_certain_on_a_few_rows():
    from scipy.stats import binomtest

    labels = ["box", "lamp"] * 7
    score = MetricSet(["labels"]).score(labels, labels).scores["macro_f1"]
    expected = binomtest(14, 14).proportion_ci(method="wilson")
    assert (score.low, score.high) == pytest.approx(tuple(expected))
