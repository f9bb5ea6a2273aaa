"""Published models on public data."""

import csv
import json
import os
import re
import shutil

import pytest
import requests
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

from benchmarks import llama_cpp
from determined_llm.forward import attention
from determined_llm.forward.flat_proof import make_flat
from determined_llm.utils.trees import read_yaml, to_yaml
from tests.inference.schedulers import scheduler
from tests.support import tiny
from tests.support.processes import detllm


def run(file, out, *overrides):
    tune(file, out, *overrides)
    assert tiny.paths(out)["forward"] == "flat"
    losses = [loss for _, loss in tiny.curve(out, "validation", "eval_loss")]
    print(f"validation loss {losses[0]:.3f}, then {losses[-1]:.3f}")
    return losses[-1] / losses[0]


@pytest.mark.slow
def test_the_demo_learns_to_write_tickets(tmp_path):
    assert run("const.yaml", tmp_path, "samples=0", "training.eval_steps=20") < 0.1
    (_, before), (_, after) = tiny.curve(tmp_path, "validation", "eval_exact_match")
    print(f"exact match {before:.2f}, then {after:.2f}")
    assert after > before + 0.3
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "model", dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    held_out = (tiny.ROOT / "experiments/support/validation.jsonl").read_text().splitlines()
    *prompt, ticket = json.loads(held_out[0])["messages"]
    inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**inputs, max_new_tokens=40)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == ticket["content"] + "<|im_end|>"


@pytest.mark.long
def test_smollm2_on_gsm8k(shared_data, tmp_path):
    rows = (shared_data / "gsm8k_test.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "train.jsonl").write_text("".join(rows[:24]))
    (tmp_path / "valid.jsonl").write_text("".join(rows[-8:]))
    data = f"data={{train: {tmp_path}/train.jsonl, validation: {tmp_path}/valid.jsonl}}"
    steps = (
        "global_batch_size=4",
        "training.eval_steps=6",
        "samples=0",
        "evaluation={}",
        "generation={}",
    )
    assert run("const.yaml", tmp_path / "run", data, *steps) < 0.97


@pytest.mark.long
def test_distilgpt2_on_shakespeare(shared_data, tmp_path):
    data = f"data={{train: {shared_data}/tiny_shakespeare.txt, max_length: 128, holdout: 0.004}}"
    steps = ("global_batch_size=4", "training.max_steps=8", "training.eval_steps=8")
    model = "model.name=distilbert/distilgpt2"
    assert run("experiments/gpt2_wikitext.yaml", tmp_path, model, data, *steps) < 0.97


@pytest.mark.long
def test_qlora_exports_within_1_percent(tmp_path):
    steps = ("training.max_steps=6", "training.eval_steps=6", "global_batch_size=4")
    assert run("experiments/qlora.yaml", tmp_path / "run", *steps) < 0.8
    print(detllm("export", tmp_path / "run", "--to", tmp_path / "out").ok().stdout)
    as_training = "data.train=experiments/support/validation.jsonl"
    shown = detllm(
        "data", "experiments/qlora.yaml", "--json", "--config", as_training, cwd=tiny.ROOT
    )
    collator = DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(tmp_path / "out"))
    batch = collator(list(map(json.loads, shown.ok().stdout.splitlines())))
    with torch.no_grad():
        merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(**batch).loss.item()
    adapter = tiny.curve(tmp_path / "run", "validation", "eval_loss")[-1][1]
    print(f"adapter {adapter:.5f}, exported {merged:.5f}")
    assert merged == pytest.approx(adapter, rel=0.01)


@pytest.mark.long
def test_dpo_raises_the_reward_margin(shared_data, tmp_path):
    pairs = shared_data / "preference_hh_sample.jsonl"
    data = f"data={{train: {pairs}, validation: {pairs}, max_length: 160}}"
    overrides = (
        data,
        "global_batch_size=4",
        "training.eval_steps=99",
        "training.learning_rate=5e-4",
    )
    flags = [word for override in overrides for word in ("--config", override)]
    print(
        detllm("run", "experiments/dpo.yaml", "--out", tmp_path, *flags, cwd=tiny.ROOT).ok().stderr
    )
    (_, before), (_, after) = tiny.curve(tmp_path, "validation", "eval_rewards/margins")
    assert abs(before) < 1e-4 and after > 0.05


@pytest.mark.long
@pytest.mark.timeout(3000)
def test_a_llama_from_scratch_writes_a_play(shared_data, tmp_path):
    text = (shared_data / "tiny_shakespeare.txt").read_text()
    parts = {"train": text[:1_050_000], "validation": text[1_050_000:]}
    for name, part in parts.items():
        (tmp_path / f"{name}.txt").write_text(part)
    words = tmp_path / "words"
    detllm(
        "tokenizer", "train", "--data", tmp_path / "train.txt", "--vocab-size", 2000, "--out", words
    ).ok()
    shape = {
        "hidden_size": 192,
        "intermediate_size": 512,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
    }
    data = {name: str(tmp_path / f"{name}.txt") for name in parts} | {"max_length": 128}
    run(
        *(
            "experiments/llama_100m.yaml",
            tmp_path / "run",
            "global_batch_size=16",
            f"data={json.dumps(data)}",
        ),
        *(
            f"model.tokenizer={words}",
            f"model.config={json.dumps(shape)}",
            "model.config.num_key_value_heads=4",
        ),
        *("training.max_steps=500", "training.learning_rate=3e-3", "training.warmup_steps=30"),
    )
    tokenizer = AutoTokenizer.from_pretrained(words)
    seen, held_out = (torch.tensor(tokenizer(part)["input_ids"]) for part in parts.values())
    counts = seen.bincount(minlength=len(tokenizer)) + 1
    unigram = -(counts / counts.sum()).log()[held_out].mean().item()
    source = tiny.write_jsonl(tmp_path / "in.jsonl", [{"text": "ROMEO:\n"}])
    files = ("--input", source, "--output", tmp_path / "out.jsonl", "--temperature", 0.8)
    detllm("infer", "--model", tmp_path / "run", *files, "--max-new-tokens", 120).ok()
    play = json.loads((tmp_path / "out.jsonl").read_text())["completion"]
    print(f"unigram {unigram:.3f}\n{play}")
    assert tiny.curve(tmp_path / "run", "validation", "eval_loss")[-1][1] < unigram - 1
    assert re.search(r"\n\n[A-Z][\w ]+:\n[A-Z]", play)


def held_out(out, name):
    values = [value for _, value in tiny.curve(out, "validation", f"eval_{name}")]
    print(f"held-out {name} {values[0]:.3f}, then {values[-1]:.3f}")
    return values[0], values[-1]


def tune(file, out, *overrides):
    settings = [word for override in overrides for word in ("--config", override)]
    detllm("run", file, "--out", out, *settings, cwd=tiny.ROOT).ok()
    return out


@pytest.mark.long
def test_a_classifier_answers_alike_in_transformers_and_llama_cpp(tmp_path):
    if not (program := shutil.which("llama-server")) or not os.environ.get("LLAMA_CPP"):
        pytest.skip("this needs llama-server on PATH, and llama.cpp's source in LLAMA_CPP")
    table, export = tiny.ROOT / "experiments/routing/test.csv", tmp_path / "export"
    tuned = tune("experiments/classifier.yaml", tmp_path / "run")
    assert held_out(tmp_path / "run", "accuracy")[1] >= 0.9
    detllm("export", tuned, "--to", export, "--gguf", "q8_0").ok()
    files = ("--input", table, "--output", tmp_path / "out.jsonl")
    detllm("infer", "--model", export, *files, "--max-new-tokens", 6).ok()
    ours = [
        json.loads(line)["completion"] for line in (tmp_path / "out.jsonl").read_text().splitlines()
    ]

    rows = csv.DictReader(table.read_text().splitlines())
    chats = [[{"role": "user", "content": f"Ticket: {row['text']}"}] for row in rows]
    tokenizer = AutoTokenizer.from_pretrained(export, padding_side="left")
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    made = AutoModelForCausalLM.from_pretrained(export, dtype="float32").generate(
        **inputs, max_new_tokens=6
    )
    assert (
        tokenizer.batch_decode(made[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        == ours
    )

    same = 0
    with llama_cpp.serving(program, export / "model.gguf", "--jinja", "-t", 1) as (url, _):
        for chat, answer in zip(chats, ours, strict=True):
            body = {"messages": chat, "temperature": 0, "max_tokens": 6}
            reply = requests.post(f"{url}/chat/completions", json=body, timeout=60).json()
            same += reply["choices"][0]["message"]["content"] == answer
    print(f"llama.cpp gave the same answer for {same} of {len(ours)} rows")
    assert same >= 0.95 * len(ours)


@pytest.mark.long
def test_grpo_doubles_its_reward(tmp_path):
    before, after = held_out(tune("experiments/grpo.yaml", tmp_path), "rewards/correct")
    assert after >= 2 * before > 0


@pytest.mark.long
def test_the_reward_model_beats_chance(tmp_path):
    assert held_out(tune("experiments/reward.yaml", tmp_path), "accuracy")[1] >= 0.75


@pytest.mark.long
def test_kto_raises_good_replies_above_bad_ones(tmp_path):
    held_out(tune("experiments/kto.yaml", tmp_path), "rewards/margins")
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "model", dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")

    @torch.no_grad()
    def gain(prompt, reply):
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        start = len(tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True).input_ids)
        ids = tokenizer.apply_chat_template(turns, return_tensors="pt").input_ids[:, :-1]
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < start, -100)
        with model.disable_adapter():
            before = model(ids, labels=labels).loss
        return (before - model(ids, labels=labels).loss) * (ids.shape[1] - start)

    lines = (tiny.ROOT / "experiments/support/pairs_validation.jsonl").read_text().splitlines()
    wins = [
        gain(p["prompt"], p["chosen"]) > gain(p["prompt"], p["rejected"])
        for p in map(json.loads, lines)
    ]
    print(f"the good reply gained more in {sum(wins)} of {len(wins)} held-out pairs")
    assert sum(wins) >= 0.75 * len(wins)


@pytest.mark.long
def test_distilling_comes_closer_to_the_teacher_than_fine_tuning(shared_data, tmp_path):
    lines = (shared_data / "dolly_sample.jsonl").read_text().splitlines(keepends=True)
    short = [line for line in lines if len(line) < 600]
    (tmp_path / "train.jsonl").write_text("".join(short[:48]))
    (tmp_path / "valid.jsonl").write_text("".join(short[48:64]))
    job = [f"data={{train: {tmp_path}/train.jsonl, validation: {tmp_path}/valid.jsonl}}"]
    job += ["global_batch_size=4", "training.eval_steps=12"]
    before, distilled = held_out(
        tune("experiments/distill.yaml", tmp_path / "a", *job), "divergence"
    )
    config = read_yaml(tiny.ROOT / "experiments/distill.yaml")
    for key in ("teacher", "distill"):
        del config["hyperparameters"][key]
    (tmp_path / "sft.yaml").write_text(to_yaml(config))
    tune(tmp_path / "sft.yaml", tmp_path / "b", *job, "task=sft", "searcher.metric=eval_loss")
    still = (
        f"model.name={tmp_path / 'b'}",
        "training={learning_rate: 0, max_steps: 1, eval_on_start: false}",
    )
    tuned = held_out(tune("experiments/distill.yaml", tmp_path / "c", *job, *still), "divergence")[
        1
    ]
    assert distilled < min(before, tuned)


@pytest.mark.slow
def test_the_probes_take_bf16_rounding_and_refuse_a_wrong_path(monkeypatch):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16"),
        AutoTokenizer.from_pretrained(name),
    )
    assert scheduler(model, tokenizer, 4).optimizations == {"decoding": ("paged", None)}
    right = attention.per_example

    def wrong(query, key, value, layout, settings):
        return right(query, key, value, layout, settings._replace(scale=settings.scale * 0.8))

    with monkeypatch.context() as patch:
        patch.setattr(attention, "per_example", wrong)
        assert "logits differ" in make_flat(model, 512).reason
    assert make_flat(model, 512).reason is None
