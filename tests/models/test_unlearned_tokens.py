"""LoRA trains the special tokens that the data teaches and the base never learned."""

import json

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from determined_llm.forward import heads
from determined_llm.forward.flat import FlatForward
from determined_llm.forward.flat_proof import make_flat
from determined_llm.models.token_rows import install_rows
from determined_llm.models.vocabulary import untrained_tokens
from determined_llm.rendering.example import Example
from tests.models.test_same_model import SHORT, assert_four_equal_losses
from tests.parallel.test_deepspeed import assert_close_gradient_norms, assert_close_runs, using
from tests.support import faults, tiny
from tests.support.processes import detllm

END, UNUSED = 3, [2, 3, *range(300, 320)]
SLOW, LONG = pytest.mark.slow, pytest.mark.long


def save_base(folder, is_tied=True, tokenizer=None, **shape):
    """Its unused tokens have all but one and the same row, as pretraining leaves them."""
    model = tiny.model(tie_word_embeddings=is_tied, initializer_range=0.1, **shape)
    rows = model.lm_head.weight.data
    rows[UNUSED] = rows[END] + 1e-4 * torch.randn(len(UNUSED), rows.shape[1])
    for part in (model, tokenizer or tiny.tokenizer()):
        part.save_pretrained(folder)
    return f"model={folder}"


def trained_rows(run):
    return json.loads((run / "model/adapter_config.json").read_text())["trainable_token_indices"]


def test_rows_that_are_alike_or_empty_count_as_unlearned():
    model = tiny.model()
    model.lm_head.weight.data[[2, 3]] = model.lm_head.weight.data[2] + 1e-4 * torch.randn(2, 32)
    model.lm_head.weight.data[7] = 0
    assert untrained_tokens(model, [1, 3, 7, 8]) == [3, 7]


@pytest.mark.parametrize("is_tied", [True, pytest.param(False, marks=SLOW)])
def test_answers_end_on_a_base_that_never_learned_the_end_token(run, tmp_path, is_tied):
    rows = [{"prompt": row["prompt"], "completion": "late"} for row in tiny.rows(10)]
    data = tiny.write_jsonl(tmp_path / "short.jsonl", rows)
    steps = ("training.max_steps=40", "training.save_steps=40", "training.learning_rate=0.03")
    job = (save_base(tmp_path / "base", is_tied), f"data.train={data}", "lora=true", "samples=0")
    assert "also trains the rows of <|im_end|>" in run("run", *job, *steps).ok().stderr
    tables = ["model.embed_tokens"] if is_tied else ["model.embed_tokens", "lm_head"]
    assert trained_rows(tmp_path / "run") == {name: [END] for name in tables}
    assert_four_equal_losses(tmp_path, 1e-4)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert model.config.tie_word_embeddings == is_tied
    text = "<|im_start|>user\n1 lamp<|im_end|>\n<|im_start|>assistant\nlate"
    logits = model(**tiny.tokenizer()(text, return_tensors="pt")).logits
    assert logits[0, -1].softmax(0)[END] > 0.9  # A frozen row would share that with 21 others.


@pytest.mark.parametrize("family", ["llama", "gemma2", "gptj"])
def test_the_chunked_loss_has_the_gradients_of_pefts_own_pass(family, monkeypatch):
    """Gemma ties and scales its embedding and caps its logits, and GPT-J's head has a bias."""
    monkeypatch.setattr("determined_llm.forward.flat.chunk_rows", lambda *_: 4)
    ids, results = np.array([5, 3, 9, 300, 3, 8, 319, 300, 7, 3]), []
    for is_ours in (False, True):
        model = tiny.model(family).eval()
        embedding = "wte" if family == "gptj" else "embed_tokens"
        rows = {embedding: [3, 300]} | ({} if family == "gemma2" else {"lm_head": [3, 300]})
        model = get_peft_model(model, LoraConfig(trainable_token_indices=rows))
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        for weight in trained:
            weight.data += 0.05 * torch.randn_like(weight)
        if is_ours:
            install_rows(model)
            if family != "gptj":
                assert make_flat(model, 64, together=False).reason is None
        if is_ours and family != "gptj":
            forward = FlatForward(model, model.device)
            loss = forward([Example(ids, ids)], cross_entropy_of_a_plain_layer)[0] / (len(ids) - 1)
        else:
            loss = model(torch.tensor(ids[None]), labels=torch.tensor(ids[None])).loss
        results.append((loss, torch.autograd.grad(loss, trained)))
    torch.testing.assert_close(*results)


def cross_entropy_of_a_plain_layer(layer, hidden, targets):
    assert layer.linear is not None and layer.trained_rows
    return heads.cross_entropy(layer, hidden, targets)


@SLOW
@pytest.mark.parametrize(
    ("lora", "expected"),
    [
        ("{trainable_token_indices: [40]}", {"model.embed_tokens": [END, 40]}),
        ("{target_modules: [q_proj, embed_tokens]}", {"lm_head": [END]}),
        ("{modules_to_save: [embed_tokens]}", {"lm_head": [END]}),
        ("{modules_to_save: [embed_tokens], ensure_weight_tying: true}", None),
        ("{modules_to_save: [lm_head]}", None),
        ("{target_modules: [q_proj, lm_head]}", None),
    ],
    ids=str,
)
def test_rows_are_trained_where_the_jobs_own_settings_leave_them(run, tmp_path, lora, expected):
    run("run", save_base(tmp_path / "base"), f"lora={lora}", *SHORT).ok()
    assert trained_rows(tmp_path / "run") == expected
    assert_four_equal_losses(tmp_path)


@SLOW
def test_a_token_of_one_late_row_is_found(run, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<cite>", "<unused>"])
    cite = tokenizer.convert_tokens_to_ids("<cite>")
    rows = [*tiny.rows(30), {"prompt": "box <unused>", "completion": "<cite> lamp"}]
    data = f"data.train={tiny.write_jsonl(tmp_path / 'rare.jsonl', rows)}"
    base = save_base(tmp_path / "base", tokenizer=tokenizer, vocab_size=330)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model.lm_head.weight.data[[cite, cite + 1]] = 0
    model.save_pretrained(tmp_path / "base")
    run("run", base, data, "lora=true", *SHORT).ok()
    assert trained_rows(tmp_path / "run") == {"model.embed_tokens": [END, cite]}


@SLOW
@pytest.mark.parametrize("task", ["dpo", "kto", "distill", "grpo"])
def test_every_method_that_writes_replies_trains_it(run, tmp_path, task):
    rows = [row | {"label": number % 2 == 0} for number, row in enumerate(tiny.rows(6))]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.pairs(6) if task == "dpo" else rows)
    (tmp_path / "own.py").write_text(
        "def short(completions, **_):\n    return [-len(str(each)) for each in completions]\n"
    )
    more = {
        "kto": [f"data={{train: {data}, validation: {data}}}"],
        "dpo": [f"data={{train: {data}, validation: {data}}}"],
        "distill": [f"teacher={tiny.save_model(tmp_path / 'teacher')}"],
        "grpo": [
            "rewards={own: {function: 'own.py:short'}}",
            "grpo={num_generations: 4, max_completion_length: 6, beta: 0.1}",
        ],
    }
    run("run", save_base(tmp_path / "base"), f"task={task}", "lora=true", *SHORT, *more[task]).ok()
    (row,) = (w for name, w in tiny.weights(tmp_path / "run/model").items() if "tokens" in name)
    first = tiny.weights(tmp_path / "base")["model.embed_tokens.weight"][END]
    assert (row - first).abs().max() > 0.01


@SLOW
@pytest.mark.parametrize(
    ("is_tied", "wrapper", "sharding"),
    [
        pytest.param(True, "DistributedDataParallel", [], marks=LONG),
        (True, "FSDP2", ["training.fsdp=true"]),
        pytest.param(False, "FSDP2", ["training.fsdp=true"], marks=LONG),
        pytest.param(True, "DeepSpeedEngine", using("zero2"), marks=LONG),
        (True, "DeepSpeedEngine", using("zero3")),
        pytest.param(False, "DeepSpeedEngine", using("zero3"), marks=LONG),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_two_ranks_train_it_as_one_does(run, resumes_exactly, tmp_path, is_tied, wrapper, sharding):
    job = (save_base(tmp_path / "base", is_tied), "lora=true", "samples=1")
    run("one", *job).ok()
    paths = resumes_exactly(*job, *sharding, slots=2)
    assert (paths["wrapper"], paths["forward"], paths["trained_tokens"]) == (wrapper, "flat", 1)
    assert_close_runs(tmp_path / "run", tmp_path / "one", 1e-4)
    assert_close_gradient_norms(tmp_path / "run", tmp_path / "one", 1e-3)
    assert_four_equal_losses(tmp_path)


@LONG
@pytest.mark.parametrize("sharding", [[], ["training.fsdp=true"]], ids=str)
def test_a_quantized_base_in_bf16_trains_it(resumes_exactly, tmp_path, sharding):
    base = save_base(tmp_path / "base", hidden_size=64, intermediate_size=128, head_dim=16)
    job = (base, "model.quantization=nf4", "training.bf16=true", "lora=true", "samples=0")
    paths = resumes_exactly(*job, *sharding, slots=1 + len(sharding))
    assert (paths["forward"], paths["trained_tokens"]) == ("flat", 1)
    assert_four_equal_losses(tmp_path, 0.02)


def overlook_the_tokens(then, *arguments):
    from determined_llm.models import vocabulary

    vocabulary.tokens_to_learn = lambda *_: []
    then(*arguments)


def test_an_adapter_without_the_rows_resumes_and_is_not_trained_further(run, tmp_path):
    job = (save_base(tmp_path / "base"), "lora=true", "samples=0")
    run("old", *job, fault=(overlook_the_tokens, *faults.pause_at(2))).ok()
    run("old", *job).ok()
    assert tiny.resumes(tmp_path / "old") == [2] and trained_rows(tmp_path / "old") is None
    run("more", *job, "model=old").refused("never learned <|im_end|>", "detllm export")


@SLOW
def test_an_adapter_with_the_rows_is_trained_further(run, tmp_path):
    run("first", save_base(tmp_path / "base"), "lora=true", *SHORT).ok()
    run("run", "model=first", "lora=true", *SHORT).ok()
    assert tiny.paths(tmp_path / "run")["trained_tokens"] == 1
    assert_four_equal_losses(tmp_path)


@SLOW
def test_a_token_without_an_embedding_is_refused_unless_it_is_spare(run, tmp_path):
    for name, is_special in (("spare", True), ("word", False)):
        tokenizer = tiny.tokenizer()
        model = tiny.model(vocab_size=len(tokenizer))
        tokenizer.add_tokens(["<extra>"], special_tokens=is_special)
        for part in (model, tokenizer):
            part.save_pretrained(tmp_path / name)
    run("run", "model=spare", *SHORT).ok()
    run("refused", "model=word").refused("'<extra>'", "model.tokenizer")
    arguments = ("evaluate", "--model", "word", "--data", "valid.jsonl")
    detllm(*arguments, cwd=tmp_path).refused("'<extra>'")


@SLOW
@pytest.mark.parametrize("name", ["SmolLM2-135M", "SmolLM2-135M-Instruct"])
def test_only_the_published_base_lacks_the_chat_end_token(name):
    model = AutoModelForCausalLM.from_pretrained(f"HuggingFaceTB/{name}")
    tokenizer = AutoTokenizer.from_pretrained(f"HuggingFaceTB/{name}")
    ends = tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"])
    assert untrained_tokens(model, ends) == ([] if "Instruct" in name else ends[1:])
