"""Scores in any script, and of generations that failed."""

import types
import unicodedata

import pytest

from determined_llm.inference.metrics import Metrics


@pytest.fixture(scope="module")
def metrics():
    return Metrics(["exact_match", "token_f1", "rouge"])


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
    assert Metrics(["numeric_match"])([answer], [reference]) == {"numeric_match": score}


def test_two_modules_whose_scores_have_one_name_both_count(monkeypatch):
    def load(name, **_):
        return types.SimpleNamespace(compute=lambda **_: {"score": len(name)})

    monkeypatch.setattr("evaluate.load", load)
    assert Metrics(["sacrebleu", "chrf"])(["a"], ["a"]) == {"sacrebleu_score": 9, "score": 4}


def test_a_failure_is_not_an_empty_answer(metrics):
    assert metrics([""], [" "])["exact_match"] == 1
    assert set(metrics([None, "a b"], [" ", "a b"]).values()) == {0.5}


def test_macro_f1_is_not_certain_on_a_few_rows():
    from scipy.stats import binomtest

    labels = ["box", "lamp"] * 7
    score = Metrics(["labels"]).score(labels, labels).scores["macro_f1"]
    expected = binomtest(14, 14).proportion_ci(method="wilson")
    assert (score.low, score.high) == pytest.approx(tuple(expected))
