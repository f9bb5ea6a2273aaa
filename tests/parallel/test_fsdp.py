"""Real FSDP2 on CPU ranks, against one plain process."""

import json
import os
import random
import signal

import pytest
import torch
import transformers
from peft import PeftModel
from transformers import AutoModelForCausalLM

from determined_llm import DeterminedCallback
from determined_llm.parallel.checkpoints import ShardedState
from determined_llm.parallel.muon import Muon, hidden_matrices
from determined_llm.runtime.local import PAUSE_VARIABLE
from tests.parallel.test_deepspeed import assert_close_gradient_norms, assert_close_runs
from tests.support import families, faults, tiny
from tests.support.processes import start_ranks, wait_for_ranks

FSDP = "training.fsdp=true"
SLOW = pytest.mark.slow
MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ON_EXPERTS = "lora={r: 2, target_modules: [q_proj], target_parameters: [gate_up_proj, down_proj]}"


def assert_same_result(ours, expected, tolerance=1e-5):
    assert_close_runs(ours, expected, tolerance)
    assert_close_gradient_norms(ours, expected, 10 * tolerance)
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
        pytest.param(2, ["lora.r=4"], marks=SLOW),
        pytest.param(4, [], marks=pytest.mark.long),
        pytest.param(
            4, ["lora={r: 4, use_dora: true, modules_to_save: [lm_head]}"], marks=pytest.mark.long
        ),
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


@pytest.mark.parametrize(
    "bf16", [pytest.param(False, marks=pytest.mark.long), pytest.param(True, marks=SLOW)]
)
def test_qlora_shards_the_packed_weights(run, tmp_path, plain, wide_model, bf16):
    job = (*plain, "lora.r=4", "model.quantization=nf4", f"training.bf16={bf16}")
    run("one", *job).ok()
    run("run", *job, FSDP, slots=2, fault=faults.pause_at(3)).ok()
    run("run", *job, FSDP, slots=2).ok()
    assert_close_runs(tmp_path / "run", tmp_path / "one", 1e-2 if bf16 else 1e-5)
    paths = tiny.paths(tmp_path / "run")
    assert paths["parameters"] == tiny.paths(tmp_path / "one")["parameters"]
    assert paths["parameters_held"] < 0.4 * paths["parameters"]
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
        pytest.param(2, "lora=false", marks=pytest.mark.long),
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


@pytest.mark.parametrize(
    ("slots", "name", "overrides"),
    [
        pytest.param(2, "qwen3_5_text", ["parallel.sequence=2"], marks=SLOW),
        pytest.param(4, "llama", ["parallel.sequence=2", FSDP, "lora.r=4"], marks=pytest.mark.long),
        pytest.param(4, "gpt_oss", ["parallel.sequence=4", FSDP], marks=pytest.mark.long),
        pytest.param(3, "gemma3_text", ["parallel.sequence=3", "lora.r=4"], marks=pytest.mark.long),
    ],
    ids=str,
)
def test_split_sequences_match_one_process(run, tmp_path, plain, slots, name, overrides):
    """The models have 4 heads and 2 for keys, which 3 and 4 slots do not divide."""
    job = (*plain, f"model={families.save(tmp_path / 'model', name, initializer_range=0.05)}")
    run("one", *job, *(word for word in overrides if "lora" in word)).ok()
    run("run", *job, *overrides, slots=slots).ok()
    assert f"parallel.sequence={tiny.paths(tmp_path / 'run')['sequence_slots']}" in overrides
    assert_close_runs(tmp_path / "run", tmp_path / "one", 1e-4)
    assert_close_gradient_norms(tmp_path / "run", tmp_path / "one", 1e-3)


@SLOW
def test_the_savings_for_long_rows_keep_the_result(run, tmp_path, plain):
    recomputing = [
        "training.activation_checkpointing=true",
        "training.activation_checkpointing_kwargs={offload: true}",
    ]
    run("one", *plain).ok()
    run("run", *plain, *recomputing, "mlp_tile_tokens=16", FSDP, slots=2).ok()
    assert tiny.paths(tmp_path / "run")["tiled_layers"] == 2
    assert_close_runs(tmp_path / "run", tmp_path / "one", 1e-5)


@SLOW
def test_muon_under_fsdp_matches_one_process_and_resumes(resumes_exactly, run, tmp_path, plain):
    run("one", *plain, "training.optim=muon").ok()
    assert resumes_exactly(*plain, "training.optim=muon", FSDP, slots=2)["optimizer"] == "Muon"
    assert_close_runs(tmp_path / "run", tmp_path / "one", 1e-2)  # It orthogonalizes in bf16.


def test_muon_is_torchs_for_matrices_and_adamw_for_the_rest():
    ours, theirs = tiny.model(), tiny.model()
    matrices = hidden_matrices(theirs)
    assert len(matrices) == 14
    options = {"lr": 0.01, "weight_decay": 0.1}
    optimizers = [
        Muon(ours.parameters(), hidden_matrices(ours), {}, **options),
        torch.optim.Muon(list(matrices), adjust_lr_fn="match_rms_adamw", **options),
        torch.optim.AdamW([w for w in theirs.parameters() if w not in matrices], **options),
    ]
    for row in torch.arange(5, 65).view(3, 1, -1):
        for model in (ours, theirs):
            model(row, labels=row).loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.long
def test_twenty_kills_end_on_identical_weights(run, tmp_path, plain):
    job, rng = (*plain, FSDP, "training.max_steps=44", "training.eval_steps=44"), random.Random(0)
    run("unbroken", *job, slots=2).ok()
    for number in range(20):
        step = 2 * number + 4
        fault = rng.choice([(faults.kill_last_rank, step - rng.randrange(2)), (kill_in_save, step)])
        assert run("run", *job, slots=2, fault=fault).status == 137
    run("run", *job, slots=2).ok()
    assert_sharded(tmp_path / "run", 2)
    tiny.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def kill_in_save(step):
    """With the shards written, and the checkpoint not yet whole."""
    original = ShardedState.save

    def save(self, checkpoint):
        original(self, checkpoint)
        if self.trainer.state.global_step == step and self.trainer.args.should_save:
            os.kill(os.getpid(), signal.SIGKILL)

    ShardedState.save = save


def own_fsdp_trainer(out, model_dir, pause_at=None):
    """accelerate turns FSDP on only for accelerators, so on CPUs its state is set by hand."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState

    original, plugins = AcceleratorState.__init__, []

    def initialize(self, *args, fsdp_plugin=None, **kwargs):
        original(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        plugins.extend(filter(None, [fsdp_plugin]))
        if plugins:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, plugins[0]

    AcceleratorState.__init__ = initialize
    if pause_at:
        os.environ[PAUSE_VARIABLE] = str(pause_at)
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(5, 245).view(24, -1)]
    settings = {"max_steps": 6, "logging_steps": 1, "per_device_train_batch_size": 2, "fsdp": True}
    args = transformers.TrainingArguments(out, use_cpu=True, learning_rate=1e-2, **settings)
    model = AutoModelForCausalLM.from_pretrained(model_dir)
    trainer = transformers.Trainer(
        model, args, train_dataset=rows, callbacks=[DeterminedCallback()]
    )
    trainer.train()
    assert isinstance(next(model.parameters()), torch.distributed.tensor.DTensor)


@SLOW
def test_the_callback_serves_a_users_own_fsdp_trainer(tmp_path, wide_model):
    for name, pause_at in (("unbroken", None), ("run", 3), ("run", None)):
        wait_for_ranks(start_ranks(2, own_fsdp_trainer, tmp_path / name, wide_model, pause_at)).ok()
    assert tiny.resumes(tmp_path / "run") == [3]
    assert tiny.curve(tmp_path / "run") == tiny.curve(tmp_path / "unbroken")
