"""Real DeepSpeed on CPU ranks, against one plain process."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from determined_llm.training.trainer import StepTrainer
from tests.support import faults, tiny

CONFIGS = tiny.ROOT / "deepspeed_configs"
# Tiny weights would otherwise count as too small to split.
SPLIT_ALL = "deepspeed.zero_optimization.stage3_param_persistence_threshold=0"


def using(name):
    return [f"training.deepspeed={CONFIGS}/{name}.json", *[SPLIT_ALL] * name.startswith("zero3")]


def assert_close_runs(ours, expected, tolerance):
    for curve in (("training", "loss"), ("training", "learning_rate"), ("validation", "eval_loss")):
        wanted = dict(tiny.curve(expected, *curve))
        assert dict(tiny.curve(ours, *curve)) == pytest.approx(wanted, abs=tolerance)


def assert_close_gradient_norms(ours, expected, tolerance):
    """Under Adam, the losses would not show gradients that are too large by a factor."""
    found, wanted = (dict(tiny.curve(run, name="grad_norm")) for run in (ours, expected))
    assert wanted and found == pytest.approx(wanted, rel=tolerance)


@pytest.mark.parametrize(
    "name",
    tiny.slow_except(["zero3"], sorted(path.stem for path in CONFIGS.iterdir())),
)
def test_config_matches_one_process_and_resumes(resumes_exactly, run, tmp_path, plain, name):
    run("one", *plain, "samples=1").ok()
    whole = tiny.paths(tmp_path / "one")["parameters"]
    paths = resumes_exactly(*plain, *using(name), "samples=1", slots=2)
    assert_close_runs(tmp_path / "run", tmp_path / "one", 1e-5)
    assert_close_gradient_norms(tmp_path / "run", tmp_path / "one", 1e-3)
    assert tiny.curve(tmp_path / "run", name="tokens") == tiny.curve(
        tmp_path / "one", name="tokens"
    )
    assert (paths["forward"], paths["decoding"]) == ("flat", "paged")

    stage = json.loads((CONFIGS / f"{name}.json").read_text())["zero_optimization"]["stage"]
    assert (paths["wrapper"], paths["zero_stage"], paths["slots"]) == ("DeepSpeedEngine", stage, 2)
    held, updated = paths["parameters_held"], paths["parameters_updated"]
    if name == "tensor_parallel":
        assert held == updated < 0.8 * whole
    else:
        assert updated == pytest.approx(whole / 2, rel=0.01)
        assert held == pytest.approx(whole / 2 if stage == 3 else whole, rel=0.01)

    loaded, expected = (
        AutoModelForCausalLM.from_pretrained(tmp_path / n / "model") for n in ("run", "one")
    )
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), atol=2e-4, rtol=0)
    assert (tmp_path / "run/samples.json").read_text() == (
        tmp_path / "one/samples.json"
    ).read_text()


@pytest.mark.parametrize("lora", tiny.long_except(["lora.r=4"], ["lora=false", "lora.r=4"]))
@pytest.mark.parametrize(
    "name", tiny.long_except(["ddp", "zero3"], ["ddp", "zero1", "zero2", "zero3"])
)
@pytest.mark.slow
def test_resume_on_other_slots(run, tmp_path, plain, name, lora):
    run("unbroken", *plain, lora).ok()
    job = (*plain, lora, *([] if name == "ddp" else using(name)))
    run("run", *job, slots=2, fault=faults.pause_at(1)).ok()
    for slots, fault in ((1, faults.pause_at(3)), (2, None)):
        run("run", *job, slots=slots, fault=fault).ok()
        assert tiny.paths(tmp_path / "run")["slots"] == slots
    assert tiny.resumes(tmp_path / "run") == [1, 3]
    assert_close_runs(tmp_path / "run", tmp_path / "unbroken", 1e-5)
    weights = [tiny.weights(tmp_path / each / "model") for each in ("run", "unbroken")]
    torch.testing.assert_close(*weights, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "overrides", "optimizer"),
    [
        pytest.param(
            architecture, overrides, optimizer, marks=[pytest.mark.long] * (row + column > 0)
        )
        for row, architecture in enumerate(["gptj", "llama", "falcon"])
        for column, (overrides, optimizer) in enumerate(
            [
                (
                    ["lora.r=32", "model.quantization=nf4", "training.optim=adamw_8bit"],
                    "AdamW (8-bit)",
                ),
                (["lora.r=4", "training.optim=lion_32bit"], "Lion (32-bit)"),
                (["training.optim=lion_8bit"], "Lion (8-bit)"),
                (["lora.r=4"], "AdamW"),
            ]
        )
    ],
)
def test_zero2_pairings(resumes_exactly, tmp_path, architecture, overrides, optimizer):
    model = tiny.save_model(tmp_path / "model", architecture, hidden_size=64)
    job = (f"model={model}", "training.learning_rate=1e-3", *using("zero2"), *overrides)
    assert resumes_exactly(*job, slots=2)["optimizer"] == optimizer
    losses = tiny.curve(tmp_path / "run", "validation", "eval_loss")
    assert losses[-1][1] < losses[0][1]
    shard = next(tmp_path.glob("run/checkpoints/checkpoint-6/*/*optim_states.pt"))
    state = torch.load(shard, weights_only=False)["optimizer_state_dict"]["base_optimizer_state"]
    assert ("uint8" in repr(state)) == ("8-bit" in optimizer)


def test_zero3_from_scratch_in_bf16_keeping_the_best(run, tmp_path, model_dir):
    model = {"architecture": "gpt2", "tokenizer": str(model_dir), "config": tiny.shape("gpt2")}
    job = (
        "training.bf16=true",
        "training.load_best_model_at_end=true",
        "training.greater_is_better=true",
    )
    job += ("training.activation_checkpointing=true", f"model={json.dumps(model)}", *using("zero3"))
    run("run", *job, slots=2, fault=faults.pause_at(3)).ok()
    run("run", *job, slots=1).ok()
    tiny.assert_same_weights(tmp_path / "run/model", tmp_path / "run/checkpoints/checkpoint-2")
    assert all(weight.numel() for weight in tiny.weights(tmp_path / "run/model").values())


def show_frequency_type():
    original = StepTrainer.training_step

    def training_step(self, *args):
        print(self.model.get_decoder().rotary_emb.inv_freq.dtype)
        return original(self, *args)

    StepTrainer.training_step = training_step


@pytest.mark.slow
def test_zero3_in_bf16_keeps_rotary_frequencies_in_fp32(run):
    job = (*using("zero3"), "training.bf16=true", "lora.target_modules=[v_proj]")
    shown = run("run", *job, "training.max_steps=1", fault=(show_frequency_type,)).ok().stdout
    assert "torch.float32" in shown


def test_8_bit_state_stays_on_its_slots(run, plain):
    job = (*plain, *using("zero2"), "training.optim=adamw_8bit")
    run("run", *job, slots=2, fault=faults.pause_at(1)).ok()
    run("run", *job, slots=1).refused("Resume on 2")
    run("run", *job, slots=2).ok()


@pytest.mark.parametrize(
    ("name", "overrides", "phrase"),
    [
        ("zero2", ["deepspeed.train_batch_size=64"], "Set `global_batch_size` alone"),
        ("zero2", ["deepspeed.bf16.enabled=true"], "Set `training.bf16` alone"),
        ("zero2", ["deepspeed.optimizer.params.lr=1"], "would replace the one under `training`"),
        ("zero2", ["deepspeed.zero_optimisation.stage=1"], "not applied by jobs"),
        ("zero2", ["deepspeed.zero_optimization.overlap=true"], "zero_optimization.overlap"),
        ("zero2", ["deepspeed.zero_optimization.offload_param.device=cpu"], "Use stage 3"),
        ("zero2", ["training.optim=adafactor"], "needs whole matrices"),
        ("zero2", ["training.optim=onebit_adam"], "needs the whole momentum on each rank"),
        ("zero2_offload", ["training.optim=adamw_8bit"], "holds fp32 state"),
        ("zero3", ["lora=true", "model.quantization=nf4"], "Use ZeRO-2"),
        ("tensor_parallel", ["lora=true"], "neither with ZeRO-3 nor with LoRA"),
        ("tensor_parallel", ["deepspeed.tensor_parallel.autotp_size=3"], "does not divide 2"),
        ("zero4", [], "cannot read"),
    ],
)
def test_refusals(run, name, overrides, phrase):
    run("run", *using(name), *overrides, slots=2).refused(phrase)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "override"),
    [
        *(
            (name, "training.optim=lion_32bit")
            for name in ("zero2_offload", "zero3", "tensor_parallel")
        ),
        ("zero3_offload", "lora.r=4"),
        ("zero2", "training={torch_compile: true, torch_compile_backend: aot_eager, max_steps: 3}"),
    ],
)
def test_further_pairings(run, tmp_path, plain, name, override):
    run("one", *plain, override).ok()
    run("two", *plain, override, *using(name), slots=2).ok()
    assert_close_runs(tmp_path / "two", tmp_path / "one", 1e-3 if "lion" in override else 1e-5)


@pytest.mark.slow
def test_a_new_model_under_zero3_starts_as_on_one_slot(run, tmp_path, model_dir):
    model = {"architecture": "llama", "tokenizer": str(model_dir), "config": tiny.shape("llama")}
    job = (f"model={json.dumps(model)}", "training.learning_rate=1e-3", "training.max_steps=2")
    run("one", *job).ok()
    run("run", *job, *using("zero3"), slots=2).ok()
    assert_close_runs(tmp_path / "run", tmp_path / "one", 1e-5)
