"""What surrounds the methods: their rewards, warnings, refusals and results."""

import json

import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from determined_llm.config.methods import RewardSource
from determined_llm.training.rollouts.rewards import RewardFunction, Rollouts
from determined_llm.utils.errors import UserError
from tests.support import tiny
from tests.support.processes import detllm
from tests.tasks.test_infer import read
from tests.training.test_methods import LETTERS, ROWS, job_for

ROW = {
    "where": "line 7",
    "turns": [{"role": "user", "content": "Add 2 and 2."}],
    "is_chat": False,
    "reference": "#### 1,200",
    "columns": {"level": 3},
}


def rewards(texts, row=ROW, **source):
    group = Rollouts(row, texts, texts, [[5]] * len(texts), [False] * len(texts))
    return RewardFunction("mine", RewardSource(**source))(group)


def test_our_own_rewards():
    texts = [
        "It is 1200.",
        "3 x 400 = 1,200.0",
        r"\boxed{1200}, not 5",
        "-1200",
        "1200 or 7",
        "none",
    ]
    assert rewards(texts, metric="numeric_match") == [1, 1, 1, 0, 0, 0]
    schema = {"type": "object", "required": ["a"]}
    texts = ['{"a": 1}', '```json\n{"a": 1}\n```', '{"b": 1}', '{"a": NaN}', "{"]
    assert rewards(texts, json_schema=schema) == [1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("1 / 0", "raised ZeroDivisionError"),
        ("[1.0, float('nan')]", "returned nan"),
        ("[1.0]", r"returned \[1.0\] for 2 answers"),
        ("['1', '2']", "returned '1'"),
    ],
)
def test_a_faulty_function_is_named_with_its_row(tmp_path, body, problem):
    (tmp_path / "own.py").write_text(
        f"def f(prompts, completions, **columns):\n    return {body}\n"
    )
    with pytest.raises(UserError, match=f"rewards.mine: on line 7 .*Add 2 and 2.* it {problem}"):
        rewards(["a", "b"], function=f"{tmp_path}/own.py:f")


def test_a_function_gets_trls_arguments(tmp_path):
    (tmp_path / "own.py").write_text(
        "def plain(completions, level):\n    return [len(completions[0]) * level[0], None]\n"
        "def chat(prompts, completions, **_):\n"
        "    return [len(prompts[0][0]['content'] + completions[0][0]['content'])]\n"
    )
    assert str(rewards(["ab", ""], function=f"{tmp_path}/own.py:plain")) == "[6.0, nan]"
    assert rewards(["ab"], ROW | {"is_chat": True}, function=f"{tmp_path}/own.py:chat") == [14]


def check(tmp_path, *job):
    flags = [word for override in job for word in ("--config", override)]
    return detllm("check", tmp_path / "job.yaml", "--local", *flags, cwd=tmp_path)


@pytest.mark.slow
def test_grpo_warns_of_rewards_that_never_differ_and_stops_on_a_failure(run, tmp_path, wide_model):
    job = [*job_for("grpo", tmp_path, wide_model), "grpo={max_completion_length: 3}", "samples=1"]
    (tmp_path / "own.py").write_text("def letters(completions): return [0.1] * len(completions)")
    said = check(tmp_path, *job).ok().stdout
    assert "gives 0.1 for" in said and "read as prompts" in said and "is learned" not in said
    run("flat", *job).refused("nothing is being learned", "never had a signal")
    assert {value for _, value in tiny.curve(tmp_path / "flat", name="frac_reward_zero_std")} == {1}
    assert "Sampled answers and their rewards" in (tmp_path / "flat/report.html").read_text()
    (tmp_path / "own.py").write_text(LETTERS)
    masked = run("masked", *job, "grpo.mask_truncated_completions=true", "grpo.top_k=2")
    masked.refused("were cut and masked")
    (tmp_path / "own.py").write_text(
        "def letters(prompts, **_): return [1 / (not p.startswith('3 ')) for p in prompts]"
    )
    run("failing", *job, slots=2).refused("rewards.letters: on line 4", "ZeroDivisionError")


@pytest.mark.slow
@pytest.mark.parametrize("lora", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_reward_model_serves_everywhere(run, tmp_path, wide_model, lora):
    run(
        "judge",
        *job_for("reward", tmp_path, wide_model),
        f"lora={lora}",
        "training.learning_rate=1e-2",
    ).ok()
    judge, pairs = tmp_path / "judge", tiny.write_jsonl(tmp_path / "pairs.jsonl", ROWS["ranked"])
    scores = json.loads(detllm("evaluate", "--model", judge, "--data", pairs, "--json").ok().stdout)
    margin = tiny.curve(judge, "validation", "eval_margin")[-1][1]
    assert scores["margin"] == pytest.approx(margin, abs=1e-4) and scores["accuracy"] > 0.8

    rows = tiny.write_jsonl(tmp_path / "in.jsonl", [*tiny.rows(3), {"prompt": "no reply"}])
    detllm("infer", "--model", judge, "--input", rows, "--output", tmp_path / "out.jsonl").ok()
    detllm("export", judge, "--to", tmp_path / "export").ok()
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "export")
    *scored, failed = read(tmp_path / "out.jsonl")
    for row in scored:
        turns = [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": row["completion"]},
        ]
        inputs = AutoTokenizer.from_pretrained(tmp_path / "export").apply_chat_template(
            turns, return_tensors="pt"
        )
        assert row["score"] == pytest.approx(model(**inputs).logits.item(), abs=1e-4)
    assert "scores a reply" in failed["error"]

    job = [
        *job_for("grpo", tmp_path, wide_model),
        f"rewards={{judge: {{model: {judge}}}}}",
        "training.max_steps=2",
    ]
    run("one", *job).ok()
    run("two", *job, "training.fsdp=true", slots=2).ok()
    one, two = (dict(tiny.curve(tmp_path / name, name="rewards/judge")) for name in ("one", "two"))
    assert (
        one == pytest.approx(two, abs=1e-4)
        and tiny.paths(tmp_path / "two")["rewards.judge_forward"] == "flat"
    )
    run("text", f"model={judge}").refused("is a reward model")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "options", "overrides", "forward"),
    [
        ("mixtral", {"output_router_logits": True}, ["lora=true", "training.bf16=true"], "flat"),
        ("gpt2", {}, ["padding=max_length", "data.max_length=256"], "padded"),
    ],
)
def test_reward_models_of_other_kinds(run, tmp_path, architecture, options, overrides, forward):
    model = tiny.save_model(tmp_path / "base", architecture, **options)
    run("run", *job_for("reward", tmp_path, model), *overrides, "training.max_steps=1").ok()
    assert tiny.paths(tmp_path / "run")["forward"] == forward


@pytest.mark.slow
def test_kto_warns_of_unbalanced_classes_and_a_teacher_may_be_quantized(run, tmp_path, wide_model):
    job = [*job_for("kto", tmp_path, wide_model), "training.max_steps=1"]
    (tmp_path / "rows.csv").write_text(
        "Prompt;Completion;OK\n" + "".join(f"{n};box;{'Yes' if n else 'NO'}\n" for n in range(9))
    )
    log = run("kto", *job, "data={train: rows.csv, holdout: 0, columns: {label: ok}}").ok().stderr
    assert "8 rows are good, and 1 bad" in log and "desirable_weight: 0.125" in log
    job = [*job_for("distill", tmp_path, wide_model), "training.max_steps=1"]
    run("student", *job, f"teacher={{name: {wide_model}, quantization: nf4}}").ok()
    assert 0 < tiny.curve(tmp_path / "student", name="divergence")[0][1] < 0.01


@pytest.mark.slow
def test_kto_scores_no_answers_against_replies_that_are_all_bad(run, tmp_path, wide_model):
    bad = tiny.write_jsonl(tmp_path / "bad.jsonl", [row | {"label": 0} for row in tiny.rows(3)])
    job = [*job_for("kto", tmp_path, wide_model), "evaluation.metrics=[exact_match]"]
    run("run", *job, f"data.validation={bad}").refused("no reply that is labelled good")


@pytest.mark.parametrize(
    ("task", "override", "phrase"),
    [
        ("grpo", "grpo.use_vllm=true", "grpo.use_vllm"),
        ("grpo", "grpo.loss_type=bnpo", "grpo.loss_type"),
        ("grpo", "rewards={}", "rewards: task grpo needs it"),
        ("grpo", "rewards.letters.metric=exact_match", "expected one of `function`"),
        ("grpo", "rewards.letters.function=own.py:leters", "Did you mean `letters`"),
        ("grpo", "rewards={own: {model: teacher}}", "gives no single score"),
        ("grpo", "searcher.metric=eval_reward", "a larger eval_reward is better"),
        ("grpo", "training.metric_for_best_model=loss", "says nothing of a model"),
        ("kto", "data.train=train.jsonl", "line 1: expected a `label`"),
        ("kto", "global_batch_size=1", "baseline needs 2 rows"),
        ("reward", "samples=1", "task reward does not use it"),
        ("distill", "teacher=other", "another vocabulary"),
        ("dpo", "dpo.loss_type=[orpo, ipo]", "cannot be added to other losses"),
        ("sft", "data.columns={label: prompt}", "does not read it"),
    ],
)
def test_check_refuses(run, tmp_path, wide_model, task, override, phrase):
    other = tiny.tokenizer()
    other.add_tokens(["new"])
    other.save_pretrained(tiny.save_model(tmp_path / "other"))
    tiny.save_model(tmp_path / "teacher")
    model = tmp_path / "other" if task == "distill" else wide_model
    override = override.replace("=other", f"={wide_model}")
    check(tmp_path, *job_for(task, tmp_path, model), override).refused(phrase)
