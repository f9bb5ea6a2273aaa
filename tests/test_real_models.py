"""Published models on public data."""

import json

import pytest
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

from tests.support import tiny
from tests.support.processes import detllm

pytestmark = pytest.mark.slow


def run(file, out, *overrides):
    settings = [word for override in overrides for word in ("--config", override)]
    result = detllm("run", file, "--out", out, *settings, cwd=tiny.ROOT).ok()
    assert "Using the padding-free path" in result.stderr
    losses = [loss for _, loss in tiny.curve(out, "validation", "eval_loss")]
    print(f"validation loss {losses[0]:.3f}, then {losses[-1]:.3f}")
    return losses[-1] / losses[0]


def test_the_demo_learns_to_write_tickets(tmp_path):
    assert run("const.yaml", tmp_path, "samples=0", "training.eval_steps=20") < 0.1
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "model", dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    held_out = (tiny.ROOT / "experiments/support/validation.jsonl").read_text().splitlines()
    *prompt, ticket = json.loads(held_out[0])["messages"]
    inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**inputs, max_new_tokens=40)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == ticket["content"] + "<|im_end|>"


def test_smollm2_on_gsm8k(shared_data, tmp_path):
    rows = (shared_data / "gsm8k_test.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "train.jsonl").write_text("".join(rows[:24]))
    (tmp_path / "valid.jsonl").write_text("".join(rows[-8:]))
    data = f"data={{train: {tmp_path}/train.jsonl, validation: {tmp_path}/valid.jsonl}}"
    steps = ("global_batch_size=4", "training.eval_steps=6", "samples=0")
    assert run("const.yaml", tmp_path / "run", data, *steps) < 0.97


def test_distilgpt2_on_shakespeare(shared_data, tmp_path):
    data = f"data={{train: {shared_data}/tiny_shakespeare.txt, max_length: 128, holdout: 0.004}}"
    steps = ("global_batch_size=4", "training.max_steps=8", "training.eval_steps=8")
    model = "model.name=distilbert/distilgpt2"
    assert run("experiments/gpt2_wikitext.yaml", tmp_path, model, data, *steps) < 0.97
