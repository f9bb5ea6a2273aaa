"""Jobs on multimodal checkpoints and mixtures of experts, and running out of memory."""

import pytest
import torch
from peft import PeftModel

from determined_llm.config.model import ModelConfig
from determined_llm.config.validation import validate_job
from determined_llm.forward.flat import FlatForward
from determined_llm.memory import MemoryEstimate, Shape
from determined_llm.models.loading import ModelSpec
from determined_llm.plan import Hardware, make_plan
from determined_llm.preflight.shrinking import shrunken
from determined_llm.training.flops import FlopCounter
from determined_llm.training.steps import Group, Step
from determined_llm.utils.errors import UserError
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


@pytest.mark.parametrize("name", [*families.FAMILIES, "gemma4"])
def test_each_family_is_estimated_counted_and_shrunk(tmp_path, name):
    base = families.save(tmp_path / "base", name)
    values = {"task": "grpo", "model": str(base), "data": {"train": "rows.jsonl"}}
    job = validate_job(values | {"rewards": {"mine": {"function": "own.py:mine"}}}, {}, 1)
    spec = ModelSpec.of(job.base_model)
    assert MemoryEstimate(make_plan(job, Hardware(1)), Shape(spec, job), 32).parts["rollouts"] > 0
    step = Step([Group(random_examples([9]), 1)], is_training=True)
    assert FlopCounter(spec.without_weights(), is_frozen=False)(step) > 0
    small = families.load(shrunken({}, spec, tmp_path / "small")["name"], "llama")
    assert small.config.get_text_config().num_hidden_layers == 2
    assert small(ROW).logits.isfinite().all()


def test_layers_of_different_sizes_count_each_by_its_own(tmp_path):
    step = Step([Group(random_examples([9]), 1)], is_training=True)
    model = families.model("gemma4_text")
    before = FlopCounter(model, is_frozen=False)(step)
    model.config.per_layer_config = None
    # Two layers had heads of 16 in place of 8.
    assert before - FlopCounter(model, is_frozen=False)(step) == 12 * 2 * (4 * 8) * 9**2 / 2


def test_a_size_in_which_layers_differ_is_set_only_for_a_new_model(tmp_path, tokenizer):
    base = families.save(tmp_path, "gemma4_text")
    with pytest.raises(UserError, match="head_dim: this model's layers differ"):
        ModelSpec.of(ModelConfig(name=str(base), config={"head_dim": 4})).without_weights()
    new = ModelConfig(architecture="gemma4_text", tokenizer=str(base), config={"head_dim": 4})
    assert ModelSpec.of(new).config.per_layer_config[0].head_dim == 4
