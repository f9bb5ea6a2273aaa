"""Our padding-free steps against a plain padded Trainer."""

import functools
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode
from transformers import (
    AutoModelForCausalLM,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
    set_seed,
)

from determined_llm.training.flops import FlopCounter
from determined_llm.training.micro_batches import Split, split_step
from determined_llm.training.steps import Group, Step
from tests.support import faults, tiny
from tests.support.passes import random_examples
from tests.support.processes import Process, detllm


def plain_trainer(model_dir, examples, lora, folder):
    faults.record_gradients(folder / "plain.pt")
    set_seed(42)
    model = AutoModelForCausalLM.from_pretrained(model_dir)
    if lora:
        model = get_peft_model(
            model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **lora)
        )
    args = TrainingArguments(
        folder / "plain",
        use_cpu=True,
        per_device_train_batch_size=5,
        learning_rate=1e-2,
        num_train_epochs=2,
        logging_steps=1,
        save_strategy="no",
    )
    collator = DataCollatorForSeq2Seq(tiny.tokenizer())
    trainer = Trainer(model, args, collator, examples)
    trainer.train()
    (folder / "plain.json").write_text(json.dumps(trainer.state.log_history[:-1]))


@pytest.mark.parametrize(
    ("architecture", "lora", "splits"),
    [
        ("llama", None, [(1, 8, 1024), (1, 1, 1024), (2, 2, 1024), (3, 8, 50)]),
        ("llama", {"r": 4, "init_lora_weights": False}, [(1, 3, 1024), (2, 8, 60)]),
        ("mpt", None, [(1, 8, 1024), (2, 2, 70)]),
    ],
)
def test_loss_and_gradients_equal_a_plain_trainers(tmp_path, architecture, lora, splits):
    model_dir = tiny.save_model(tmp_path / "model", architecture)
    file = tiny.write_experiment(tmp_path / "job.yaml", tiny.job(tmp_path, model_dir, lora=lora))
    examples = list(map(json.loads, detllm("data", file, "--json").ok().stdout.splitlines()))
    Process(plain_trainer, model_dir, examples, lora, tmp_path).wait().ok()
    expected = json.loads((tmp_path / "plain.json").read_text())

    for number, (slots, per_device, tokens) in enumerate(splits):
        out = tmp_path / f"run{number}"
        detllm(
            *("run", file, "--out", out, "--slots", slots),
            *("--config", f"training.per_device_train_batch_size={per_device}"),
            *("--config", f"micro_batch_tokens={tokens}"),
            *("--config", f"training.activation_checkpointing={number == 1}"),
            before=functools.partial(faults.record_gradients, tmp_path / "ours.pt"),
        ).ok()
        paths = tiny.paths(out)
        assert paths["slots"] == slots
        assert paths["forward"] == ("padded" if architecture == "mpt" else "flat")
        assert ("forward" in paths["fallbacks"]) == (architecture == "mpt")
        gradients = [torch.load(tmp_path / name) for name in ("ours.pt", "plain.pt")]
        torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-6)
        for name in ("loss", "grad_norm"):
            ours = [value for _, value in tiny.curve(out, name=name)]
            assert ours == pytest.approx([row[name] for row in expected], rel=1e-5, abs=1e-5)

    model = AutoModelForCausalLM.from_pretrained(model_dir)
    shown = detllm("data", file, "--json", "--config", f"data.train={tmp_path}/valid.jsonl").ok()
    batch = DataCollatorForSeq2Seq(tiny.tokenizer())(
        list(map(json.loads, shown.stdout.splitlines()))
    )
    if not lora:
        assert tiny.curve(out, "validation", "eval_loss")[0][1] == pytest.approx(
            model(**batch).loss.item(), abs=1e-5
        )


@given(
    st.lists(st.integers(2, 300), min_size=1, max_size=40),
    st.builds(
        Split,
        st.just(0),
        st.integers(1, 5),
        st.integers(1, 9),
        st.integers(1, 900),
        st.booleans(),
    ),
)
def test_a_split_holds_each_example_once_within_the_limits(lengths, split):
    ranks = split_step(lengths, split)
    batches = [batch for rank in ranks for batch in rank]
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    assert len(ranks) == split.ranks and len({len(rank) for rank in ranks}) == 1
    for batch in batches:
        sizes = [lengths[index] for index in batch]
        tokens = max(sizes, default=0) * len(sizes) if split.padded else sum(sizes)
        assert len(batch) <= split.max_examples
        assert tokens <= split.max_tokens or len(batch) == 1


def test_flops_are_those_that_torch_counts():
    model, (example,) = tiny.model(attn_implementation="eager"), random_examples([40])
    example = example._replace(labels=example.input_ids)
    with FlopCounterMode(display=False) as counted:
        model(torch.tensor(example.input_ids[None])).logits.sum().backward()
    ours = FlopCounter(model, is_frozen=False)(Step([Group([example], 1)], True))
    assert 0.85 < ours / counted.get_total_flops() <= 1  # It counts masked pairs too.
