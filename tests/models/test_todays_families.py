"""Jobs on multimodal checkpoints and mixtures of experts, and what a GPU changes in a job."""

import types

import pytest
import torch
from peft import PeftModel

from determined_llm.config.validation import validate_job
from determined_llm.forward.flat import FlatForward
from determined_llm.plan import Hardware, make_plan
from determined_llm.training.flops import FlopCounter
from determined_llm.training.steps import Group, Step
from determined_llm.utils.errors import Outage
from tests.support import families, tiny
from tests.support.passes import random_examples
from tests.support.processes import detllm

ROW = torch.arange(5, 30)[None]


@pytest.mark.parametrize(
    "case", tiny.slow_except([], [("gemma3", True), ("qwen3_5", False)]), ids=str
)
def test_a_multimodal_checkpoint_is_tuned_on_text_and_exported_whole(run, tmp_path, case):
    name, lora = case
    base = families.save(tmp_path / "base", name)
    (base / "preprocessor_config.json").write_text("{}")
    run("run", f"model={base}", f"lora={lora}", "training.weight_decay=0.1").ok()
    assert tiny.paths(tmp_path / "run")["forward"] == "flat"
    detllm("export", tmp_path / "run", "--to", tmp_path / "out").ok()
    before, after = families.load(base, name), families.load(tmp_path / "out", name)
    assert type(after) is type(before) and (tmp_path / "out/preprocessor_config.json").exists()
    changed = {n for n, w in after.named_parameters() if not w.equal(before.get_parameter(n))}
    assert changed and all("language_model" in n or "lm_head" in n for n in changed)


@pytest.mark.parametrize(
    "name", tiny.slow_except(["qwen3_moe"], ["qwen3_moe", "gpt_oss", "phimoe"])
)
def test_lora_reaches_experts_and_no_router_and_merges(run, tmp_path, name):
    base = families.save(tmp_path / "base", name)
    run("run", f"model={base}", "lora.r=2").ok()
    assert tiny.paths(tmp_path / "run")["forward"] == "flat"
    detllm("export", tmp_path / "run", "--to", tmp_path / "out").ok()
    before, after = families.load(base, name), families.load(tmp_path / "out", name)
    changed = {n for n, w in after.named_parameters() if not w.equal(before.get_parameter(n))}
    assert {n.rpartition(".")[2] for n in changed if "experts" in n} == {
        "gate_up_proj",
        "down_proj",
    }
    assert not any(".router." in n or ".gate." in n for n in changed)
    adapted = PeftModel.from_pretrained(before, tmp_path / "run/model").eval()
    torch.testing.assert_close(after(ROW).logits, adapted(ROW).logits, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_qlora_says_that_experts_stay_unquantized(run, tmp_path):
    job = (f"model.name={families.save(tmp_path / 'base', 'mixtral')}", "model.quantization=nf4")
    assert "stay unquantized" in run("run", *job, "lora.r=2", "training.max_steps=1").ok().stderr


def run_out_of_memory_past(tokens):
    original = FlatForward.__call__

    def call(self, sequences, head):
        result = original(self, sequences, head)
        if self.model.training and sum(len(each.input_ids) for each in sequences) > tokens:
            torch.empty(2**60, dtype=torch.uint8)
        return result

    FlatForward.__call__ = call


def test_running_out_of_memory_halves_the_micro_batch_and_keeps_the_result(
    run, tmp_path, wide_model
):
    job = (f"model={wide_model}", "training.learning_rate=1e-3")
    run("roomy", *job).ok()
    run("tight", *job, fault=(run_out_of_memory_past, 60)).ok()
    paths = tiny.paths(tmp_path / "tight")
    assert paths["micro_batch_tokens"] < 100 and "micro_batch_tokens" in paths["fallbacks"]
    curves = [dict(tiny.curve(tmp_path / name)) for name in ("tight", "roomy")]
    assert curves[0] == pytest.approx(curves[1], abs=1e-5)
    assert all(0 < value < 1 for _, value in tiny.curve(tmp_path / "roomy", name="mfu"))
    run("alone", *job, fault=(run_out_of_memory_past, 5)).refused("micro_batch_tokens")


def test_flops_are_those_that_torch_counts():
    from torch.utils.flop_counter import FlopCounterMode

    model, (example,) = tiny.model(attn_implementation="eager"), random_examples([40])
    example = example._replace(labels=example.input_ids)
    with FlopCounterMode(display=False) as counted:
        model(torch.tensor(example.input_ids[None])).logits.sum().backward()
    ours = FlopCounter(model, is_frozen=False)(Step([Group([example], 1)], True))
    assert 0.85 < ours / counted.get_total_flops() <= 1  # It counts masked pairs too.


def job_with(**changes):
    return validate_job(
        {"task": "sft", "model": "any", "data": {"train": "a.txt"}} | changes, {}, 1
    )


def test_a_card_without_bf16_gets_fp16_also_for_a_frozen_base():
    t4 = Hardware(1, is_cpu=False, cuda_capability=(7, 5))
    assert make_plan(job_with(), t4).precision == ("fp16", torch.float32)
    assert make_plan(job_with(lora=True), t4).precision == ("fp16", torch.float16)
    h100 = make_plan(job_with(), Hardware.of_cluster(1))
    assert h100.attention_kernels[0] == "varlen" and h100.fuses_by_default
    assert h100.optimizer == "adamw_torch_fused"


def test_a_trial_with_gpus_that_torch_cannot_see_does_not_train_on_cpus(monkeypatch):
    info = types.SimpleNamespace(gpu_uuids=["a", "b"])
    monkeypatch.setattr("determined_llm.runtime.launch.cluster_info", lambda: info)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    with pytest.raises(Outage, match="holds 2 GPUs"):
        make_plan(job_with(), Hardware.detect(2))
