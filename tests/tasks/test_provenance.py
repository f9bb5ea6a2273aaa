"""A result knows what it was made from, and takes nothing private along."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from determined_llm.data.tokens.short_replies import ShortReplies
from determined_llm.utils.trees import read_yaml
from tests.support import faults, tiny
from tests.support.data import prepared
from tests.support.processes import detllm


def evaluate(tmp_path, model, data="valid.jsonl", *flags):
    return detllm("evaluate", "--model", model, "--data", data, "--json", *flags, cwd=tmp_path)


def scores(*arguments):
    return json.loads(evaluate(*arguments).ok().stdout)


def extend(run, tmp_path, name, *job):
    run(name, *job, "training.num_train_epochs=3", flags=("--resume", tmp_path / name)).ok()


def test_an_adapter_keeps_the_base_that_it_was_trained_on(run, tmp_path):
    run("full").ok()
    original = shutil.copytree(tmp_path / "full/model", tmp_path / "original")
    run("lora", "lora=true", "model=full").ok()
    extend(run, tmp_path, "full")
    trained = tiny.curve(tmp_path / "lora", "validation", "eval_loss")[-1][1]
    assert scores(tmp_path, "lora")["loss"] == pytest.approx(trained, abs=1e-4)
    detllm("export", "lora", "--to", "merged", cwd=tmp_path).ok()
    base = AutoModelForCausalLM.from_pretrained(original)
    expected = PeftModel.from_pretrained(base, tmp_path / "lora/model").merge_and_unload()
    torch.testing.assert_close(tiny.weights(tmp_path / "merged"), expected.state_dict())

    shutil.rmtree(next(tmp_path.glob("full/superseded-*")))
    shutil.rmtree(tmp_path / "full/checkpoints")
    evaluate(tmp_path, "lora").refused("was trained on other weights than", "`base/`")
    shutil.copytree(original, tmp_path / "lora/model/base")
    assert scores(tmp_path, "lora")["loss"] == pytest.approx(trained, abs=1e-4)


def test_a_base_of_the_users_that_was_replaced_is_refused(run, tmp_path):
    tiny.save_model(tmp_path / "base")
    run("lora", "lora=true", "model=base", "training.max_steps=1").ok()
    (tmp_path / "base/LICENSE").write_text("Any use is allowed.")
    evaluate(tmp_path, "lora").ok()
    tiny.save_model(tmp_path / "base", initializer_range=0.5)
    evaluate(tmp_path, "lora").refused("was trained on other weights")
    run("more", "model=lora").refused("was trained on other weights")


@pytest.mark.slow
def test_a_paused_adapter_and_a_comparison_use_the_original_base(run, tmp_path):
    run("full").ok()
    job = ("lora=true", "model=full")
    run("unbroken", *job).ok()
    run("paused", *job, fault=faults.pause_at(3)).ok()
    run("on_top", "model=full").ok()
    before = scores(tmp_path, "full")["loss"]
    extend(run, tmp_path, "full")
    run("paused", *job).ok()
    tiny.assert_same_run(tmp_path / "paused", tmp_path / "unbroken")
    assert scores(tmp_path, "paused")["loss"] == scores(tmp_path, "unbroken")["loss"]
    assert (
        scores(tmp_path, "on_top", "valid.jsonl", "--against", "base")["against"]["loss"] == before
    )


@pytest.mark.slow
@pytest.mark.parametrize("child", ["lora=true", "lora=false"])
def test_a_comparison_uses_the_adapter_that_training_began_with(run, tmp_path, child):
    run("first", "lora=true").ok()
    run("second", "model=first", child).ok()
    before = scores(tmp_path, "first")["loss"]
    extend(run, tmp_path, "first", "lora=true")
    compared = ("second", "valid.jsonl", "--against", "base")
    assert scores(tmp_path, *compared)["against"]["loss"] == before

    shutil.rmtree(tmp_path / "first")
    run("first", "lora=true", "training.max_steps=1").ok()
    evaluate(tmp_path, *compared).refused("first has changed since training began")


REWARD = ("task=grpo", "rewards.own.function=own.py:score", "searcher.metric=eval_reward")
REWARD += (
    "searcher.smaller_is_better=false",
    "grpo={num_generations: 2, max_completion_length: 4}",
)
METRIC = ("evaluation.metrics=[own.py:measure]", "generation.max_new_tokens=2")


@pytest.mark.parametrize("job", [REWARD, pytest.param(METRIC, marks=pytest.mark.slow)])
def test_a_resume_compares_the_users_code_and_what_it_imports(run, tmp_path, job):
    (tmp_path / "own.py").write_text(
        "from helper import size\n"
        "def score(completions): return [size(text) for text in completions]\n"
        "def measure(answer, reference): return size(answer)\n"
    )
    helper = "def size(text): return sum(map(ord, text))\n"
    (tmp_path / "helper.py").write_text(helper)
    run("run", *job, fault=faults.pause_at(1)).ok()
    (tmp_path / "helper.py").write_text(helper.replace("return ", "return -"))
    run("run", *job).refused("Cannot resume", "helper.py")
    (tmp_path / "helper.py").write_text(helper)
    run("run", *job).ok()
    assert tiny.resumes(tmp_path / "run") == [1]


def test_overlap_follows_a_models_ancestors_without_their_files(run, tmp_path):
    run("parent").ok()
    detllm("export", "parent", "--to", "exported", cwd=tmp_path).ok()
    learned = tiny.rows(11)
    test = [*tiny.rows(2, seed=7), learned[3] | {"completion": "late"}, tiny.rows(6, seed=5)[5]]
    test[2]["prompt"] = f" {test[2]['prompt'].upper()}"
    tiny.write_jsonl(tmp_path / "test.jsonl", test)
    tiny.write_jsonl(tmp_path / "later.jsonl", tiny.rows(6, seed=5))
    child = ("model=exported", "lora=true", "data.train=later.jsonl", "data.validation=test.jsonl")
    shown = detllm("data", "job.yaml", *(f"--config={each}" for each in child), cwd=tmp_path).ok()
    assert "the prompts of 2 rows" in shown.stdout and "line 3; line 4" in shown.stdout
    run("child", *child).ok()
    assert tiny.metric_rows(tmp_path / "child", "validation")[-1][1]["eval_rows_in_training"] == 2
    for name in ("train.jsonl", "later.jsonl"):
        (tmp_path / name).unlink()
    # A checkpoint alone is what a job on a cluster gets.
    checkpoint = shutil.copytree(tmp_path / "child/checkpoints/checkpoint-4", tmp_path / "fetched")
    for flags in ((), ("--metric", "exact_match", "--max-new-tokens", 1, "--no-perplexity")):
        result = evaluate(tmp_path, checkpoint, "test.jsonl", *flags).ok()
        found = json.loads(result.stdout)
        assert (found["rows_in_training"], found["trained_rows"]) == (2, ["line 3", "line 4"])
        assert "line 3; line 4" in result.stderr


@pytest.mark.slow
def test_a_chat_counts_as_trained_on_if_a_reply_that_is_scored_was(run, tmp_path):
    def longer(row):
        texts = (row["prompt"], row["completion"], "and more", "no")
        roles = ("user", "assistant") * 2
        return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=True)]}

    tiny.write_jsonl(tmp_path / "longer.jsonl", list(map(longer, tiny.rows(3))))
    run("run", "data.validation=longer.jsonl", "training.max_steps=1").ok()
    assert tiny.metric_rows(tmp_path / "run", "validation")[-1][1]["eval_rows_in_training"] == 3
    assert scores(tmp_path, "run", "longer.jsonl")["rows_in_training"] == 3
    answers = ("--metric", "exact_match", "--max-new-tokens", 1, "--no-perplexity")
    assert "rows_in_training" not in scores(tmp_path, "run", "longer.jsonl", *answers)


@pytest.mark.slow
def test_an_export_without_its_hashes_is_not_taken_for_unseen(run, tmp_path, model_dir):
    run("run", "training.max_steps=1").ok()
    detllm("export", "run", "--to", "exported", cwd=tmp_path).ok()
    (tmp_path / "exported/trained_prompts.npz").unlink()
    assert scores(tmp_path, "exported", "train.jsonl")["rows_unchecked"] == 11
    detllm("export", model_dir, "--to", "untuned", cwd=tmp_path).ok()
    assert "rows_unchecked" not in scores(tmp_path, "untuned", "train.jsonl")


@pytest.mark.slow
def test_scores_never_lie_beside_another_evaluations_answers(run, tmp_path, model_dir):
    run("run", "training.max_steps=1").ok()
    answers = ("--metric", "exact_match", "--max-new-tokens", 1, "--no-perplexity")
    evaluate(tmp_path, "run", "valid.jsonl", *answers, "--output", "out").ok()
    evaluate(tmp_path, model_dir, "valid.jsonl", "--output", "out").refused("of another model")
    evaluate(tmp_path, "run", "train.jsonl", "--output", "out").refused("of another input")
    evaluate(tmp_path, "run", "valid.jsonl", "--output", "out").ok()


@pytest.mark.slow
def test_a_resume_keeps_an_edited_report(run, tmp_path):
    run("run").ok()
    with (tmp_path / "run/report.html").open("a") as page:
        page.write("My remarks")
    extend(run, tmp_path, "run")
    [kept] = tmp_path.glob("run/report-*.html")
    assert kept.read_text().endswith("My remarks")


@pytest.mark.parametrize("held_out", [["test", "validation"], ["validation"], []])
def test_inits_pipeline_scores_a_folders_held_out_rows(tmp_path, model_dir, held_out):
    (tmp_path / "rows").mkdir()
    for seed, name in enumerate(["train", *held_out]):
        tiny.write_jsonl(tmp_path / f"rows/{name}.jsonl", tiny.rows(20, seed=seed))
    detllm("init", "job", "--data", "rows", "--model", model_dir, cwd=tmp_path).ok()
    scored = read_yaml(tmp_path / "job/stages/evaluate.yaml")["hyperparameters"]["input"]
    assert scored["split"] == held_out[0] if held_out else scored["fraction"] == 0.1


def test_rows_that_were_held_out_do_not_count_as_trained_on(run, tmp_path):
    tiny.write_jsonl(tmp_path / "forty.jsonl", tiny.rows(40))
    run("run", "data={train: forty.jsonl}", "training.max_steps=1").ok()
    assert scores(tmp_path, "run", "forty.jsonl")["rows_in_training"] == 38


@pytest.mark.parametrize("gated", ["score", pytest.param("tune", marks=pytest.mark.slow)])
def test_a_gate_cannot_pass_on_rows_that_were_trained_on(tmp_path, model_dir, gated):
    job = tiny.job(tmp_path, model_dir, training={"max_steps": 1})
    tiny.write_jsonl(tmp_path / "valid.jsonl", tiny.rows(5, seed=1) + tiny.rows(2))
    tiny.write_experiment(tmp_path / "tune.yaml", job)
    unranked = {"searcher": {"name": "single", "metric": "none"}}
    scoring = {"task": "evaluate", "input": "valid.jsonl"}
    tiny.write_experiment(tmp_path / "score.yaml", scoring, **unranked)
    prefix = "eval_" if gated == "tune" else ""

    def run_with(**bounds):
        stages = [
            {"name": "tune", "config": "tune.yaml"},
            {"name": "score", "config": "score.yaml", "set": {"model.name": "${tune}"}},
        ]
        required = {prefix + name: {"max": most} for name, most in bounds.items()}
        next(stage for stage in stages if stage["name"] == gated)["require"] = required
        file = tmp_path / "pipeline.yaml"
        tiny.write_experiment(file, {"task": "pipeline", "stages": stages}, **unranked)
        return detllm("run", file, cwd=tmp_path)

    stopped = run_with(loss=100)
    assert stopped.status == 1 and "2 of its rows were trained on" in stopped.stderr
    run_with(loss=100, rows_in_training=2).ok()


@pytest.mark.slow
def test_a_corpus_that_is_too_large_to_list_is_not_taken_for_unseen(run, tmp_path):
    tiny.write_jsonl(tmp_path / "many.jsonl", tiny.rows(100))
    run("run", "data.train=many.jsonl", "data.shard_mb=0.001", "training.max_steps=1").ok()
    assert scores(tmp_path, "run")["rows_unchecked"] == 5


def test_a_reply_that_occurs_once_stays_out_of_the_models_files(run, tmp_path):
    rows = [
        row | {"completion": f"account {7000 + number}" if number % 10 < 3 else "please"}
        for number, row in enumerate(tiny.rows(40))
    ]
    tiny.write_jsonl(tmp_path / "private.jsonl", rows + rows[:1])
    job = ("data.train=private.jsonl", "training.max_steps=1")
    run("run", *job).ok()
    files = [*tmp_path.glob("run/model/*"), *tmp_path.glob("run/checkpoints/*/*")]
    assert len(files) > 10 and not any(b"account 70" in path.read_bytes() for path in files)
    run("classifier", *job, "generation.choices=true", "evaluation.metrics=[labels]").ok()
    saved = AutoTokenizer.from_pretrained(tmp_path / "classifier/model").init_kwargs
    assert saved["detllm_prompt"]["labels"] == sorted({row["completion"] for row in rows})


def test_another_system_prompt_makes_no_reply_a_label(tokenizer, tmp_path):
    rows = [row | {"completion": ("yes", "no")[n % 2]} for n, row in enumerate(tiny.rows(20))]
    rows += [{"system": name, "prompt": "my pin", "completion": "1234"} for name in "ab"]
    data = prepared(tokenizer, tiny.write_jsonl(tmp_path / "rows.jsonl", rows))
    assert data.labels(is_classifier=False) is None


def test_a_label_recurs_only_under_another_prompt():
    first, second = ShortReplies(), ShortReplies()
    for replies in (first, second):
        replies.add("yes", [1])
        replies.add("no", [2])
        replies.add("no", [3])
    assert ShortReplies.joined([first.prompts, second.prompts]).labels(6, False) is None
    second.add("yes", [4])
    assert ShortReplies.joined([first.prompts, second.prompts]).labels(7, False) == ["no", "yes"]


@pytest.mark.slow
def test_a_search_compares_the_users_code(tmp_path, model_dir):
    (tmp_path / "own.py").write_text("def measure(answer, reference): return len(answer)\n")
    job = tiny.job(tmp_path, model_dir, training={"max_steps": 1})
    job["training"]["seed"] = {"type": "categorical", "vals": [1, 2]}
    job |= {"evaluation": {"metrics": ["own.py:measure"]}, "generation": {"max_new_tokens": 2}}
    searcher = {"name": "grid", "metric": "eval_measure", "smaller_is_better": False}
    file = tiny.write_experiment(tmp_path / "search.yaml", job, searcher=searcher)
    detllm("run", file, cwd=tmp_path).ok()
    (tmp_path / "own.py").write_text("def measure(answer, reference): return -len(answer)\n")
    detllm("run", file, cwd=tmp_path).refused("own.py has changed since the search")


def test_a_small_tuning_is_not_rounded_away_in_half_precision(run, tmp_path):
    half = ("lora=true", "model.dtype=bfloat16", "training.learning_rate=2e-5")
    run("run", *half).ok()
    (_, before), *_, (_, after) = tiny.curve(tmp_path / "run", "validation", "eval_loss")
    loss = scores(tmp_path, "run", "valid.jsonl", "--config", "model.dtype=bfloat16")["loss"]
    assert before - loss == pytest.approx(before - after, rel=0.25)


def test_init_gives_the_users_rows_nothing_that_suits_only_the_sample(tmp_path, model_dir):
    (tmp_path / "t.csv").write_text("text,category\nmy box,late\nmy lamp,broken\n")
    init = ("init", "work", "--recipe", "classifier", "--model", model_dir, "--data", "t.csv")
    detllm(*init, cwd=tmp_path).ok()
    shown = detllm("data", "const.yaml", cwd=tmp_path / "work").ok().stdout
    assert "<|im_start|>user\nmy " in shown and "icket" not in shown
