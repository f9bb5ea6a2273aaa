"""Whole jobs on rows with one system prompt, against the same jobs on the padded pass."""

import json

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from determined_llm.config.tasks import TASKS, TRAINING_TASKS
from tests.support import faults, tiny
from tests.support.processes import detllm
from tests.training.test_methods import job_for

SYSTEM = "data.system=" + " ".join(tiny.WORDS * 2)
CHAT_TASKS = [task for task in TRAINING_TASKS if TASKS[task].rows != "text"]


def counted_flops(run_folder):
    (state,) = run_folder.glob("checkpoints/checkpoint-2/trainer_state.json")
    return json.loads(state.read_text())["total_flos"]


@pytest.mark.slow
@pytest.mark.parametrize("task", tiny.long_except(["sft", "kto", "distill"], CHAT_TASKS))
def test_every_method_learns_what_it_does_without_sharing(run, tmp_path, wide_model, task):
    job = [*job_for(task, tmp_path, wide_model), SYSTEM, "data.max_length=160"]
    job += ["training.max_steps=2", "micro_batch_tokens=200"]
    for name, settings in (("shared", []), ("padded", ["padding=longest"])):
        run(name, *job, *settings, fault=(faults.record_gradients, tmp_path / f"{name}.pt")).ok()
        paths = tiny.paths(tmp_path / name)
        assert paths["shared_prompts"] == (name == "shared")
        assert not paths["fallbacks"]
    shared = tmp_path / "shared"
    padded = tmp_path / "padded"
    gradients = [torch.load(folder.with_suffix(".pt")) for folder in (shared, padded)]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-5)
    main_metric = f"eval_{next(iter(TASKS[task].metrics))}"
    for curve in (("training", "loss"), ("validation", main_metric)):
        expected = dict(tiny.curve(padded, *curve))
        assert dict(tiny.curve(shared, *curve)) == pytest.approx(expected, abs=1e-5)
    assert 0 < counted_flops(shared) < 0.75 * counted_flops(padded)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [["lora.r=4", "lora.lora_dropout=0.1"], ["training.neftune_noise_alpha=5"]],
    ids=["dropout", "neftune"],
)
def test_noise_is_drawn_for_each_example_and_the_run_says_so(run, tmp_path, wide_model, settings):
    run("run", f"model={wide_model}", SYSTEM, "training.max_steps=1", *settings).ok()
    paths = tiny.paths(tmp_path / "run")
    assert paths["shared_prompts"] is False
    assert "dropout or other noise" in paths["fallbacks"]["shared_prompts"]


@pytest.mark.slow
def test_rows_with_nothing_in_common_are_no_fallback(run, tmp_path, wide_model):
    job = job_for("pretrain", tmp_path, wide_model)
    run("run", *job, "lora.r=4", "lora.lora_dropout=0.1", "training.max_steps=1").ok()
    paths = tiny.paths(tmp_path / "run")
    assert paths["shared_prompts"] is False
    assert not paths["fallbacks"]


@pytest.mark.slow
@pytest.mark.long
def test_two_sharded_ranks_share_and_resume_exactly(run, tmp_path, wide_model, resumes_exactly):
    job = (f"model={wide_model}", SYSTEM, "training.learning_rate=1e-3")
    paths = resumes_exactly(*job, "training.fsdp=true", "micro_batch_tokens=100", slots=2)
    assert paths["shared_prompts"]
    run("padded", *job, "padding=longest").ok()
    expected = dict(tiny.curve(tmp_path / "padded"))
    assert dict(tiny.curve(tmp_path / "run")) == pytest.approx(expected, abs=1e-4)


def chats_with_one_system_prompt(count):
    system = {"role": "system", "content": " ".join(tiny.WORDS * 2)}
    return [
        [system, {"role": "user", "content": asked}, {"role": "assistant", "content": said}]
        for asked, said in (row.values() for row in tiny.rows(count))
    ]


@pytest.mark.slow
def test_evaluates_loss_is_the_models_own(tmp_path, wide_model):
    chats = chats_with_one_system_prompt(30)
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"messages": chat} for chat in chats])
    losses = []
    for attention in ("sdpa", "eager"):
        model = {"name": str(wide_model), "attention": attention}
        job = {"task": "evaluate", "model": model, "input": str(rows)}
        file = tiny.write_experiment(
            tmp_path / f"{attention}.yaml", job, searcher={"name": "single", "metric": "loss"}
        )
        detllm("run", file, "--out", tmp_path / attention).ok()
        assert tiny.paths(tmp_path / attention).get("shared_prompts", False) == (
            attention == "sdpa"
        )
        losses.append(tiny.curve(tmp_path / attention, "validation", "loss")[-1][1])
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


@pytest.mark.slow
def test_a_reward_models_scores_are_its_own(tmp_path, wide_model, tokenizer):
    model = AutoModelForSequenceClassification.from_pretrained(wide_model, num_labels=1)
    model.config.pad_token_id = tokenizer.bos_token_id
    model.save_pretrained(tmp_path / "judge")
    tokenizer.save_pretrained(tmp_path / "judge")
    chats = chats_with_one_system_prompt(6)
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"messages": chat} for chat in chats])
    output = tmp_path / "scored.jsonl"
    job = {"task": "infer", "model": str(tmp_path / "judge"), "input": str(rows)}
    job["output"] = str(output)
    searcher = {"name": "single", "metric": "rows"}
    file = tiny.write_experiment(tmp_path / "infer.yaml", job, searcher=searcher)
    detllm("run", file, "--out", tmp_path / "run").ok()
    assert tiny.paths(tmp_path / "run")["shared_prompts"]
    scores = [json.loads(line)["score"] for line in output.read_text().splitlines()]
    inputs = [tokenizer.apply_chat_template(chat, return_tensors="pt") for chat in chats]
    assert scores == pytest.approx([model(**each).logits.item() for each in inputs], abs=1e-5)
