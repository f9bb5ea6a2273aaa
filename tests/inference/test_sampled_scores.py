"""`evaluate` with several samples for each row: the mean, pass@k and the majority's score."""

import json

import numpy as np
import pytest
from scipy import stats

from determined_llm.evaluation.cases import Case
from determined_llm.evaluation.metrics import MetricSet
from tests.inference.test_call_scores import ROW, call
from tests.inference.test_served_scores import engine, evaluate, saved, scores_of  # noqa: F401
from tests.runtime.servers import serving
from tests.support import tiny
from tests.support.processes import detllm


def scored(metric, *rows):
    """Each row is a reference and then its samples."""
    cases = [Case(answer, reference, "a row") for reference, *answers in rows for answer in answers]
    return MetricSet([metric]).score_cases(cases, len(rows[0]) - 1)


@pytest.mark.parametrize(
    ("metric", "row", "expected"),
    [
        ("exact_match", ["a", "b", "a", " a\n", "c"], [0.5, 1, 1]),
        ("exact_match", ["a", "b", "a", "a", "b"], [0.5, 1, 0]),
        ("exact_match", ["a", None, None, "", "a"], [0.25, 1, 1]),
        ("exact_match", ["a", None, None, None, None], [0, 0, 0]),
        ("numeric_match", ["0.5", "7", "It is 1/2.", "So 0.50", "Hm"], [0.5, 1, 1]),
        ("numeric_match", ["0.5", "0.5", "Seven is 7", "#### 7.0", "Hm"], [0.25, 1, 0]),
        ("numeric_match", ["0.5", "Hm", "Hm", "Hm", "0.5"], [0.25, 1, 1]),
        pytest.param(
            "math",
            ["x", r"\boxed{x}", r"\boxed{\sqrt{8}}", r"\boxed{2\sqrt{2}}", r"\boxed{y}"],
            [0.25, 1, 0],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_vote_is_among_answers_as_the_metric_reads_them(metric, row, expected):
    names = [metric, f"{metric}_pass@4", f"{metric}_maj@4"]
    assert scored(metric, row).as_dict() == dict(zip(names, expected, strict=True))


def test_calls_vote_as_values_and_wrong_ones_vote_too():
    right = [call("book", seats=2)]
    answers = [right, [call("book", seats=3)], [call("book", seats=3.0)], [call("pay")]]
    cases = [Case("ok", "ok", "row 1", calls, right) for calls in answers]
    scores = MetricSet(["tool_calls", "exact_match"]).score_cases(cases, 4).as_dict()
    majorities = {name: value for name, value in scores.items() if "maj" in name}
    assert majorities == {
        "call_accuracy_maj@4": 0,
        "name_accuracy_maj@4": 1,
        "exact_match_maj@4": 0,
    }


def test_intervals_are_over_rows():
    rng = np.random.default_rng(0)
    is_right = rng.random((30, 8)) < rng.random((30, 1))
    scores = scored("exact_match", *(["a", *np.where(row, "a", "b")] for row in is_right)).scores
    mean = scores["exact_match"]
    expected = stats.ttest_1samp(is_right.mean(1), 0).confidence_interval()
    assert mean[:4] == pytest.approx((is_right.mean(), *expected, 30))
    passed = int(is_right.any(1).sum())
    expected = stats.binomtest(passed, 30).proportion_ci(method="wilson")
    assert scores["exact_match_pass@8"][:4] == pytest.approx((passed / 30, *expected, 30))


@pytest.mark.parametrize("metric", ["labels", "json", "token_f1"])
def test_copies_of_a_sample_do_not_narrow_an_interval(metric):
    pairs = np.random.default_rng(0).choice(["1", "2", "3"], (25, 2)).tolist()
    once = scored(metric, *pairs)
    thrice = scored(metric, *([reference, *[answer] * 3] for reference, answer in pairs))
    for name, score in once.scores.items():
        assert thrice.scores[name][:4] == pytest.approx(score[:4])
    assert thrice.tables.get("By field") == once.tables.get("By field")
    assert thrice.scores.keys() - once.scores.keys() == set(MetricSet([metric]).sampled_names(3))


def test_a_users_function_has_a_majority_only_if_it_is_right_or_wrong(tmp_path):
    code = "def same(a, b): return a == b\ndef half(a, b): return (a == b) / 2"
    (tmp_path / "own.py").write_text(code)
    row = ["a", "b", "a", "a"]
    same = scored(f"{tmp_path}/own.py:same", row).as_dict()
    assert same == {"same": 2 / 3, "same_pass@3": 1, "same_maj@3": 1}
    assert scored(f"{tmp_path}/own.py:half", row).as_dict() == {"half": 1 / 3}


def answer_as_spelled(request):
    """A prompt lists its samples, which the model `other` gives in reverse. The judge likes 7."""
    body = json.loads(request.body)
    said = body["messages"][-1]["content"]
    if body["model"] == "judge":
        texts = [json.dumps({"grade": 5 if '"answer": "7"' in said else 1})]
    elif said == "refused":
        return 400, {"error": {"message": "No."}}
    else:
        texts = said.split()[:: -1 if body["model"] == "other" else 1]
    choices = [{"index": n, "message": {"content": text}} for n, text in enumerate(texts)]
    return 200, {"choices": choices}


def test_a_job_with_a_judge_and_a_second_model(evaluate, tmp_path):  # noqa: F811
    prompts = ["7 1 2", "1 1 7", "7 7.0 1", "refused"]
    rows = [{"prompt": prompt, "completion": "7"} for prompt in prompts]
    with serving(answer_as_spelled) as url:
        judge = f"evaluation.judge={{model: judge, rubric: Seven, engine: {engine(url)}}}"
        flags = ("--metric", "numeric_match", "--against", "other", "--config", judge)
        flags += ("--config", "generation={n: 3, temperature: 1}")
        scores = scores_of(evaluate(url, rows, *flags))
        answers = saved(tmp_path)
        assert scores_of(evaluate(url, rows, *flags)) == scores and saved(tmp_path) == answers
    names = ["numeric_match", "numeric_match_pass@3", "numeric_match_maj@3", "judge"]
    assert [scores[name] for name in names] == pytest.approx([4 / 12, 3 / 4, 2 / 4, 3 / 12])
    assert {scores["intervals"][name]["rows"] for name in names} == {4}
    assert (scores["rows"], scores["errors"]) == (4, 3)
    differences = scores["against"]["differences"]
    assert [differences[name]["difference"] for name in names] == pytest.approx([0, 0, 1 / 4, 0])
    assert answers[2]["completions"] == ["7", "7.0", "1"]
    each = [list(sample["scores"].values()) for sample in answers[2]["samples"]]
    assert each == [[1, 1], [1, 0], [0, 0]]
    assert "2. 7.0" in (tmp_path / "out/scores.html").read_text()


def test_a_job_scores_a_leaderboards_rows(evaluate, tmp_path):  # noqa: F811
    def always_call(request):
        (tool,) = json.loads(request.body)["tools"]
        assert tool["function"]["parameters"]["type"] == "object"
        calls = [{"id": "1"} | call("sky.weather", city="nyc", days=3)]
        return 200, {"choices": [{"message": {"content": None, "tool_calls": calls}}]}

    rows = [ROW, ROW | {"ground_truth": []}, ROW]
    with serving(always_call) as url:
        scores = scores_of(evaluate(url, rows, "--metric", "tool_calls"))
    assert (scores["call_accuracy"], scores["errors"]) == (2 / 3, 0)
    assert scores["tables"]["Commonest mistakes"][1] == [
        "extra call",
        "sky.weather",
        "",
        1,
        "row 2",
    ]
    page = (tmp_path / "out/scores.html").read_text()
    assert all(text in page for text in ("By tool", "extra call", "nyc", "New York, NY"))


@pytest.mark.slow
def test_samples_are_those_of_infer_on_any_slot_count(tmp_path, wide_model):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(5))
    (tmp_path / "own.py").write_text("def even(answer, reference): return len(answer) % 2")
    flags = ("--model", wide_model, "--config", "generation.n=3")
    flags += ("--max-new-tokens", 4, "--config", "generation.temperature=1")
    detllm("infer", *flags, "--input", data, "--output", tmp_path / "inferred.jsonl").ok()
    inferred = map(json.loads, (tmp_path / "inferred.jsonl").read_text().split("\n")[:-1])
    texts = [row["completions"] for row in inferred]
    flags += ("--data", data, "--metric", f"{tmp_path}/own.py:even", "--slots", 2, "--json")
    scores = scores_of(detllm("evaluate", *flags, "--output", tmp_path / "out"))
    values = np.vectorize(len)(np.array(texts, object)) % 2
    assert 0 < values.mean() < 1
    assert scores["even"] == pytest.approx(values.mean())
    assert scores["even_pass@3"] == pytest.approx(values.max(1).mean())
