"""The model that is evaluated, exported and tuned further is the model that LoRA trained."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.models.test_adapters import APPLIED, ATTENTION, accept_unapplied_settings
from tests.support import tiny
from tests.support.processes import detllm

HEAD = {"target_modules": ["q_proj", "down_proj", "lm_head"]}
EMBEDDING = {"target_modules": ["q_proj", "embed_tokens"]}
TABLES = {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}
TYING = {"ensure_weight_tying": True}
STARTS = (False, "olora", "pissa", "pissa_niter_1", "orthogonal", "mica", "nora")
OPTIONS = {
    **{key: others | {key: value} for key, (value, others) in APPLIED.items()},
    **{f"start {start}": {"init_lora_weights": start} for start in STARTS},
    "start loftq": {"init_lora_weights": "loftq", "loftq_config": {"loftq_bits": 4}},
    "bias of adapted layers": {"bias": "lora_only"},
    "head": HEAD,
    "head by pattern": {"target_modules": r".*(q_proj|lm_head)"},
    "head by weight": ATTENTION | {"target_parameters": ["lm_head.weight"]},
    "head with pissa": HEAD | {"init_lora_weights": "pissa"},
    "head and rows": HEAD | {"trainable_token_indices": [3, 40]},
    "embedding": EMBEDDING,
    "tables": TABLES,
    "tables with dora": TABLES | {"use_dora": True},
    "tables kept tied": TABLES | TYING,
    "head kept tied": HEAD | TYING,
    "saved head": {"modules_to_save": ["lm_head"]},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved tables": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "saved layer": {"modules_to_save": ["mlp"]},
    "rows of the head": {"trainable_token_indices": {"lm_head": [3, 40]}},
    "other rows in each": {"trainable_token_indices": {"embed_tokens": [2], "lm_head": [3]}},
}
NEEDS_TIED = {name for name, lora in OPTIONS.items() if lora.get("ensure_weight_tying")}
CASES = [
    (name, base)
    for name in OPTIONS
    for base in ("tied", "untied")
    if (base == "tied" or name not in NEEDS_TIED) and (name, base) != ("head with pissa", "tied")
]
QUICK = [("head", "tied"), ("tables kept tied", "tied"), ("start pissa_niter_1", "untied")]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    for name in ("tied", "untied"):
        tiny.save_model(folder / name, attention_bias=True, tie_word_embeddings=name == "tied")
    tiny.save_model(folder / "gpt2", "gpt2")
    tiny.save_model(folder / "gemma", "gemma3_text")
    return folder


def setting(key, value):
    return f"{key}={json.dumps(value)}"


def evaluated(model, rows):
    return json.loads(detllm("evaluate", "--model", model, "--data", rows, "--json").ok().stdout)


def loss_of(model, tokenizer, rows):
    """The mean over the replies' tokens, each with its end token."""
    total = count = 0
    for row in map(json.loads, rows.read_text().splitlines()):
        turn = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
        reply = tokenizer(row["completion"] + "<|im_end|>")["input_ids"]
        labels = torch.tensor([[-100] * len(prompt) + reply])
        total += model(torch.tensor([prompt + reply]), labels=labels).loss.item() * len(reply)
        count += len(reply)
    return total / count


def plain_loss(folder, rows):
    model, tokenizer = (x.from_pretrained(folder) for x in (AutoModelForCausalLM, AutoTokenizer))
    return loss_of(model, tokenizer, rows)


def eval_losses(run):
    return [loss for _, loss in tiny.curve(run, "validation", "eval_loss")]


def assert_four_equal_losses(folder, tolerance=2e-5):
    run, export, rows = folder / "run", folder / "export", folder / "valid.jsonl"
    first, *_, trained = eval_losses(run)
    assert abs(first - trained) > 10 * tolerance
    detllm("export", run, "--to", export).ok()
    used = [evaluated(run, rows)["loss"], evaluated(export, rows)["loss"], plain_loss(export, rows)]
    assert used == pytest.approx([trained] * 3, abs=tolerance)


SHORT = (
    "training.max_steps=3",
    "training.save_steps=3",
    "training.learning_rate=0.03",
    "samples=0",
)


@pytest.mark.parametrize("case", tiny.slow_except(QUICK, CASES), ids=" on ".join)
def test_every_option_gives_four_equal_losses(run, tmp_path, bases, case):
    name, base = case
    run("run", f"model={bases / base}", setting("lora", OPTIONS[name]), *SHORT).ok()
    assert_four_equal_losses(tmp_path)
    if name in NEEDS_TIED or (name, base) == ("trainable_token_indices", "tied"):
        assert "lm_head.weight" not in tiny.weights(tmp_path / "export")


@pytest.mark.long
@pytest.mark.parametrize(
    ("base", "lora", "more", "tolerance"),
    [
        ("gpt2", {"target_modules": ["c_attn", "lm_head"], "use_dora": True}, [], 2e-5),
        ("gpt2", {"lora_bias": True}, [], 2e-5),
        ("gemma", TABLES, [], 2e-5),
        ("gemma", {"trainable_token_indices": [2, 3]}, [], 2e-5),
        ("tied", TABLES | TYING, ["training.bf16=true"], 5e-3),
        ("tied", HEAD | {"use_dora": True}, ["model.quantization=nf4"], 2e-3),
        ("tied", {"trainable_token_indices": [3]}, ["model.quantization=int8"], 5e-3),
    ],
    ids=str,
)
def test_other_families_and_types_give_them_too(run, tmp_path, bases, base, lora, more, tolerance):
    run("run", f"model={bases / base}", setting("lora", lora), *SHORT, *more).ok()
    assert_four_equal_losses(tmp_path, tolerance)


@pytest.mark.slow
def test_lora_on_a_tied_head_answers_as_in_plain_peft(run, tmp_path, bases):
    pairs = {"lamp": "broken", "order": "late", "tent": "refund"}
    rows = [{"prompt": prompt, "completion": reply} for prompt, reply in pairs.items()]
    data = tiny.write_jsonl(tmp_path / "few.jsonl", rows)
    lora = {"r": 16, "target_modules": ["v_proj", "o_proj", "up_proj", "down_proj", "lm_head"]}
    job = (f"model={bases / 'tied'}", setting("lora", lora), f"data.train={data}")
    run("run", *job, "training.max_steps=150", "training.save_steps=150").ok()
    output = tmp_path / "answers.jsonl"
    detllm("infer", "--model", tmp_path / "run", "--input", data, "--output", output).ok()
    answers = [json.loads(line)["completion"] for line in output.read_text().splitlines()]
    assert answers == list(pairs.values())
    base = AutoModelForCausalLM.from_pretrained(bases / "tied")
    adapted = PeftModel.from_pretrained(base, tmp_path / "run/model")
    expected = loss_of(adapted, tiny.tokenizer(), data)
    assert evaluated(tmp_path / "run", data)["loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    tiny.long_except(["head"], ["head", "tables kept tied", "saved head", "start pissa_niter_1"]),
)
def test_training_on_top_starts_from_the_adapters_model(
    run, resumes_exactly, tmp_path, bases, name
):
    resumes_exactly(f"model={bases / 'tied'}", setting("lora", OPTIONS[name]), "samples=0")
    first = (tmp_path / "run").rename(tmp_path / "first")
    run("more", f"model={first}", "lora=true", *SHORT).ok()
    shutil.rmtree(tmp_path / "unbroken")
    resumes_exactly(f"model={first}", "samples=0")
    for later in ("more", "run"):
        assert eval_losses(tmp_path / later)[0] == pytest.approx(eval_losses(first)[-1], abs=2e-5)
    assert_four_equal_losses(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    tiny.long_except(
        ["tables kept tied"], ["tables kept tied", "start pissa_niter_1", "other rows in each"]
    ),
)
def test_the_reference_is_the_base(run, tmp_path, bases, name):
    pairs = tiny.pairs(5)
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", pairs)
    job = ("task=dpo", f"model={bases / 'tied'}", f"data={{train: {data}, validation: {data}}}")
    more = ("dpo.beta=1", "training.eval_on_start=false")
    run("run", *job, setting("lora", OPTIONS[name]), *SHORT, *more).ok()
    detllm("export", tmp_path / "run", "--to", tmp_path / "export").ok()
    gains = []
    for pair in pairs:
        row = {"prompt": pair["prompt"], "completion": pair["chosen"]}
        rows = tiny.write_jsonl(tmp_path / "row.jsonl", [row])
        length = len(tiny.tokenizer()(pair["chosen"])["input_ids"]) + 1
        before, after = (plain_loss(model, rows) for model in (bases / "tied", tmp_path / "export"))
        gains.append(length * (before - after))
    _, reward = tiny.curve(tmp_path / "run", "validation", "eval_rewards/chosen")[-1]
    assert abs(reward) > 0.01 and reward == pytest.approx(sum(gains) / len(gains), abs=1e-3)


REFUSED = {
    "lora_bias": ("lora.lora_bias=true",),
    "alora_invocation_tokens": ("lora.alora_invocation_tokens=[5]", "padding=longest"),
    "layer_replication": ("lora.layer_replication=[[0, 1], [0, 2]]",),
    "olora rewrites": ("lora.init_lora_weights=olora", "model.quantization=nf4"),
    "pissa rewrites": ("lora.init_lora_weights=pissa", "model.quantization=nf4"),
    "are quantized": ("lora.modules_to_save=[mlp]", "model.quantization=nf4"),
    "the reference": ("lora.init_lora_weights=false", "task=dpo", "data={train: pairs.jsonl}"),
    "to be even": ("lora={init_lora_weights: orthogonal, r: 3}",),
    "ensure_weight_tying": (setting("lora", TABLES | TYING), "training.fsdp=true"),
}


@pytest.mark.parametrize("phrase", tiny.slow_except(["lora_bias"], REFUSED))
def test_what_cannot_is_refused_by_check_and_before_training(run, tmp_path, bases, phrase):
    tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(40))
    overrides = (f"model={bases / 'tied'}", *REFUSED[phrase])
    run("run", *overrides).refused(phrase)
    assert not list(tmp_path.glob("run/checkpoints/*"))
    flags = [word for override in overrides for word in ("--config", override)]
    detllm("check", "job.yaml", "--local", *flags, cwd=tmp_path).refused(phrase)


@pytest.mark.slow
def test_a_stored_adapter_that_cannot_be_merged_still_answers(run, tmp_path):
    run("run", "lora.lora_bias=true", *SHORT, fault=(accept_unapplied_settings,)).ok()
    run("run", "lora.lora_bias=true", *SHORT).ok()  # It was paused.
    loss = evaluated(tmp_path / "run", tmp_path / "valid.jsonl")["loss"]
    assert loss == pytest.approx(eval_losses(tmp_path / "run")[-1], abs=2e-5)
    run("full", f"model={tmp_path / 'run'}").refused("cannot be merged", "lora_bias")


def test_experts_are_adapted_unless_the_job_leaves_them(run, tmp_path):
    tiny.save_model(tmp_path / "experts", "mixtral", num_local_experts=2)
    job = ("model=experts", "lora.lora_dropout=0.1", "training.max_steps=1", "samples=0")
    run("refused", *job).refused("lora.lora_dropout", "target_parameters: []")
    run("run", *job, "lora.target_parameters=[]").ok()
    assert not [name for name in tiny.weights(tmp_path / "run/model") if "experts" in name]
