"""The metric `tool_calls` in whole jobs: in training, in `evaluate`, as a reward and as a gate."""

import json

import pytest

from tests.support import tiny
from tests.support.processes import detllm
from tests.tasks.test_evaluate import evaluate

PARAMETERS = {"type": "dict", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def question(text, *allowed):
    """Return a leaderboard's row. Without allowed values it expects no call."""
    return {
        "question": [[{"role": "user", "content": text}]],
        "function": [{"name": "a.b", "parameters": PARAMETERS}],
        "ground_truth": [{"a.b": {"n": list(allowed)}}] if allowed else [],
    }


@pytest.mark.slow
def test_a_model_that_learned_one_call_scores_alike_everywhere(run, tmp_path):
    base = tiny.save_model(tmp_path / "base", hidden_size=64, intermediate_size=128, head_dim=16)
    tiny.AutoConfig.from_pretrained(base, max_position_embeddings=1024).save_pretrained(base)
    held_out = [question("box", 7), question("lamp", 1, 7), question("tent", 2), question("late")]
    tiny.write_jsonl(tmp_path / "train.jsonl", [question(word, 7) for word in ("my", "order")])
    data = tiny.write_jsonl(tmp_path / "valid.jsonl", held_out)
    job = (f"model={base}", "training={max_steps: 90, learning_rate: 5e-3, save_steps: 90}")
    run("sft", *job, "evaluation.metrics=[tool_calls]", "generation.max_new_tokens=90").ok()
    _, last = tiny.metric_rows(tmp_path / "sft", "validation")[-1]
    assert last["eval_rows"] == 3  # The row that expects no call has no reply to learn.
    assert (last["eval_call_accuracy"], last["eval_name_accuracy"]) == (pytest.approx(2 / 3), 1)

    scores = evaluate(tmp_path / "sft", "--data", data, "--metric", "tool_calls")
    assert (scores["call_accuracy"], scores["name_accuracy"]) == (2 / 4, 3 / 4)
    assert [row[0] for row in scores["tables"]["Commonest mistakes"][1:]] == [
        "wrong value",
        "extra call",
    ]

    # An answer that is cut in the middle of its call has not declined to call.
    flags = ("--metric", "tool_calls", "--no-perplexity", "--max-new-tokens", 25)
    scores = evaluate(tmp_path / "sft", "--data", data, *flags)
    assert (scores["call_accuracy"], scores["cut"]) == (0, 4)

    job = ("task=grpo", f"model={tmp_path / 'sft'}", "rewards.calls.metric=tool_calls")
    job += ("grpo={num_generations: 2, max_completion_length: 90, temperature: 0.01}",)
    job += ("training={max_steps: 1, eval_on_start: true}",)
    run("grpo", *job).refused("never had a signal")  # Its answers are all alike.
    assert tiny.curve(tmp_path / "grpo", "validation", "eval_reward")[0] == (0, 2 / 4)


@pytest.mark.slow
def test_a_gate_may_ask_for_a_majoritys_score(tmp_path, wide_model):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "box", "completion": "lamp"}])
    job = {"task": "evaluate", "model": str(wide_model), "input": str(rows)}
    job["evaluation"] = {"metrics": ["tool_calls", "exact_match"], "perplexity": False}
    job["generation"] = {"n": 2, "temperature": 1, "max_new_tokens": 2}
    searcher = {"name": "single", "metric": "exact_match_pass@2"}
    tiny.write_experiment(tmp_path / "score.yaml", job, searcher=searcher)

    def start(require):
        stages = [{"name": "score", "config": "score.yaml", "require": require}]
        file = tiny.write_experiment(
            tmp_path / "pipeline.yaml",
            {"task": "pipeline", "stages": stages},
            searcher={"name": "single", "metric": "stages"},
        )
        return detllm("run", file, "--out", tmp_path / "out", cwd=tmp_path)

    start({"exact_match_maj@4": {"min": 1}}).refused("Did you mean `exact_match_maj@2`?")
    stopped = start({"call_accuracy": {"min": 1}, "exact_match_maj@2": {"min": 1}})
    assert "did not meet its `require`: exact_match_maj@2 is 0" in stopped.stderr
    scores = json.loads((tmp_path / "out/stages/score/scores.json").read_text())
    assert scores["call_accuracy_maj@2"] == 1
