"""Real FSDP2 on CPU ranks, against one plain process."""

import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.parallel.test_deepspeed import assert_close_runs
from tests.support import faults, tiny

FSDP = "training.fsdp=true"
SLOW = pytest.mark.slow
MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ON_EXPERTS = "lora={r: 2, target_modules: [q_proj], target_parameters: [gate_up_proj, down_proj]}"


def assert_same_result(ours, expected, tolerance=1e-5):
    assert_close_runs(ours, expected, tolerance)
    norms = [dict(tiny.curve(run, name="grad_norm")) for run in (ours, expected)]
    assert norms[0] == pytest.approx(norms[1], rel=10 * tolerance)
    weights = [tiny.weights(run / "model") for run in (ours, expected)]
    torch.testing.assert_close(*weights, atol=50 * tolerance, rtol=0)


def assert_sharded(run, shards, slots=None):
    paths = tiny.paths(run)
    assert (paths["wrapper"], paths["shards"], paths["slots"]) == ("FSDP2", shards, slots or shards)
    assert paths["parameters_held"] == pytest.approx(paths["parameters"] / shards, rel=0.01)
    return paths


def test_it_matches_one_process_and_resumes(resumes_exactly, run, tmp_path, plain):
    run("one", *plain, "samples=1").ok()
    resumes_exactly(*plain, FSDP, "samples=1", slots=2)
    paths = assert_sharded(tmp_path / "run", 2)
    assert (paths["forward"], paths["decoding"]) == ("flat", "paged")
    assert_same_result(tmp_path / "run", tmp_path / "one")
    shards = list(tmp_path.glob("run/checkpoints/checkpoint-6/shards/*.distcp"))
    sizes = [path.stat().st_size for path in shards]
    assert sizes == pytest.approx([sum(sizes) / 2] * 2, rel=0.2)
    listed = [{path.name for path in (tmp_path / n / "model").iterdir()} for n in ("run", "one")]
    assert listed[0] == listed[1]
    for name in ("samples.json", "model/config.json", "model/generation_config.json"):
        assert (tmp_path / "run" / name).read_text() == (tmp_path / "one" / name).read_text()


@pytest.mark.parametrize(
    ("slots", "overrides"),
    [
        (2, ["lora.r=4"]),
        pytest.param(4, [], marks=SLOW),
        pytest.param(4, ["lora={r: 4, use_dora: true, modules_to_save: [lm_head]}"], marks=SLOW),
        pytest.param(2, ["lora={r: 4, init_lora_weights: pissa}"], marks=pytest.mark.long),
        pytest.param(2, ["padding=longest", "training.activation_checkpointing=true"], marks=SLOW),
        pytest.param(2, ["training.optim=sgd"], marks=pytest.mark.long),
    ],
    ids=str,
)
def test_variants_match_one_process(run, tmp_path, plain, slots, overrides):
    run("one", *plain, *overrides).ok()
    run("run", *plain, *overrides, FSDP, slots=slots).ok()
    assert_sharded(tmp_path / "run", slots)
    assert_same_result(tmp_path / "run", tmp_path / "one")


@pytest.mark.parametrize("bf16", tiny.slow_except([False], [False, True]))
def test_qlora_shards_the_packed_weights(run, tmp_path, plain, wide_model, bf16):
    job = (*plain, "lora.r=4", "model.quantization=nf4", f"training.bf16={bf16}")
    run("one", *job).ok()
    run("run", *job, FSDP, slots=2, fault=faults.pause_at(3)).ok()
    run("run", *job, FSDP, slots=2).ok()
    assert_close_runs(tmp_path / "run", tmp_path / "one", 1e-2 if bf16 else 1e-5)
    paths = tiny.paths(tmp_path / "run")
    assert paths["parameters"] == tiny.paths(tmp_path / "one")["parameters"]
    assert paths["parameters_held"] < 0.35 * paths["parameters"]
    PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(wide_model), tmp_path / "run/model"
    )


@SLOW
def test_a_new_model_starts_as_on_one_slot_and_keeps_its_best(run, tmp_path, model_dir):
    """GPT-2 ties its embeddings, and scales some weights after drawing them."""
    model = {"architecture": "gpt2", "tokenizer": str(model_dir), "config": tiny.shape("gpt2")}
    job = (f"model={json.dumps(model)}", "training.learning_rate=1e-3", "samples=1")
    job += ("training.load_best_model_at_end=true", "training.greater_is_better=true")
    run("one", *job).ok()
    run("run", *job, FSDP, slots=2).ok()
    assert_same_result(tmp_path / "run", tmp_path / "one")
    tiny.assert_same_weights(tmp_path / "run/model", tmp_path / "run/checkpoints/checkpoint-2")


@SLOW
def test_a_run_saved_on_two_slots_resumes_on_one_and_on_four(run, tmp_path, plain):
    run("one", *plain).ok()
    run("run", *plain, FSDP, slots=2, fault=faults.pause_at(1)).ok()
    run("run", *plain, FSDP, slots=1, fault=faults.pause_at(2)).ok()
    assert_sharded(tmp_path / "run", 1)
    run("run", *plain, FSDP, slots=4, fault=faults.pause_at(4)).ok()
    assert_sharded(tmp_path / "run", 4)
    run("run", *plain, FSDP, "parallel.shard=2", slots=4).ok()
    assert assert_sharded(tmp_path / "run", 2, slots=4)["replicas"] == 2
    assert tiny.resumes(tmp_path / "run") == [1, 2, 4]
    assert_same_result(tmp_path / "run", tmp_path / "one")


@pytest.mark.parametrize(
    ("slots", "lora"),
    [
        (2, "lora=false"),
        pytest.param(4, "lora=false", marks=SLOW),
        pytest.param(2, ON_EXPERTS, marks=SLOW),
        pytest.param(4, ON_EXPERTS, marks=pytest.mark.long),
    ],
)
def test_spread_experts_match_one_process(run, tmp_path, plain, slots, lora):
    model = tiny.save_model(tmp_path / "model", "qwen3_moe", **MIXTURE)
    job = (*plain, f"model={model}", lora)
    run("one", *job).ok()
    run("run", *job, FSDP, "parallel.expert=2", slots=slots, fault=faults.pause_at(4)).ok()
    paths = tiny.paths(tmp_path / "run")
    assert paths["expert_parallel"] == 2
    assert paths["parameters_held"] <= paths["parameters"] / 2
    run("run", *job, FSDP, slots=2).ok()  # The groups may change at a resume.
    assert_same_result(tmp_path / "run", tmp_path / "one")


@pytest.mark.parametrize(
    ("overrides", "phrase"),
    [
        (["training.fsdp=full_shard"], "expected true or false"),
        ([FSDP, "deepspeed.zero_optimization.stage=2"], "DeepSpeed would shard the weights too"),
        ([FSDP, "training.optim=adamw_8bit"], "adamw_8bit cannot be sharded"),
        ([FSDP, "lora=true", "model.quantization=int8"], "Use nf4"),
        ([FSDP, "training.ddp_bucket_cap_mb=1"], "no effect under FSDP2"),
        (["parallel.expert=2"], "Add `training.fsdp: true`"),
        ([FSDP, "parallel.shard=4"], "4 does not divide 2 slot(s)"),
        ([FSDP, "parallel={shard: 1, expert: 2}"], "must divide `parallel.shard`"),
        ([FSDP, "parallel.expert=2"], "a llama has no experts"),
    ],
)
def test_refusals(run, overrides, phrase):
    run("run", *overrides, slots=2).refused(phrase)
