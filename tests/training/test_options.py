"""Optimizers, schedules, quantization and W&B."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, SchedulerType, get_scheduler

from determined_llm.training.trainer import StepTrainer
from tests.support import faults, tiny
from tests.support.processes import detllm


@pytest.mark.parametrize(
    ("name", "kind", "state", "dtype"),
    [
        ("adamw_torch_fused", "AdamW", "exp_avg_sq", torch.float32),
        ("adafactor", "Adafactor", "exp_avg_sq_row", torch.float32),
        ("lion_32bit", "Lion (32-bit)", "state1", torch.float32),
        ("adamw_8bit", "AdamW (8-bit)", "state2", torch.uint8),
        ("lion_8bit", "Lion (8-bit)", "state1", torch.uint8),
    ],
)
def test_optimizer(resumes_exactly, tmp_path, wide_model, name, kind, state, dtype):
    paths = resumes_exactly(
        f"model={wide_model}", f"training.optim={name}", "training.learning_rate=1e-3"
    )
    assert paths["optimizer"] == kind
    saved = torch.load(tmp_path / "run/checkpoints/checkpoint-6/optimizer.pt")
    matrix = saved["state"][1]
    matrix = matrix.get("__bnb_optimizer_quant_state__", matrix)
    assert matrix[state].dtype == dtype
    assert bool(saved["param_groups"][0].get("fused")) == name.endswith("fused")
    losses = tiny.curve(tmp_path / "run", "validation", "eval_loss")
    assert losses[-1][1] < losses[0][1]


SCHEDULE_OPTIONS = {
    "cosine_with_min_lr": {"min_lr_rate": 0.1},
    "cosine_warmup_with_min_lr": {"min_lr_rate": 0.1},
    "warmup_stable_decay": {"num_decay_steps": 2},
    "reduce_lr_on_plateau": {"patience": 0, "threshold": 0.9},
}


@pytest.mark.parametrize(
    "name", tiny.slow_except(["cosine", "greedy"], [kind.value for kind in SchedulerType])
)
def test_schedule_over_a_pause(run, tmp_path, name):
    follows_loss, options = (
        name in ("reduce_lr_on_plateau", "greedy"),
        SCHEDULE_OPTIONS.get(name, {}),
    )
    warm_up = 0 if follows_loss or name == "constant" else 2
    training = {"lr_scheduler_type": name, "lr_scheduler_kwargs": options, "warmup_steps": warm_up}
    overrides = [f"training.{key}={json.dumps(value)}" for key, value in training.items()]
    for fault in (faults.pause_at(3), None):
        run("run", *overrides, fault=fault).ok()

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-2)
    schedule = get_scheduler(name, optimizer, warm_up, 6, options)
    losses, expected = dict(tiny.curve(tmp_path / "run", "validation", "eval_loss")), []
    for step in range(1, 7):
        expected.append((step, optimizer.param_groups[0]["lr"]))
        optimizer.step()
        if not follows_loss:
            schedule.step()
        elif step in losses:
            schedule.step(losses[step])
    assert tiny.curve(tmp_path / "run", name="learning_rate") == expected


def show_weight_types():
    original = StepTrainer.training_step

    def training_step(self, *args):
        weight = self.model.get_base_model().model.layers[0].mlp.up_proj.base_layer.weight
        print(weight.dtype, getattr(weight, "quant_type", "int8"))
        return original(self, *args)

    StepTrainer.training_step = training_step


@pytest.mark.parametrize("kind", tiny.slow_except(["nf4"], ["nf4", "fp4", "int8"]))
def test_quantized_base(resumes_exactly, run, tmp_path, wide_model, kind):
    job = (f"model={wide_model}", f"model.quantization={kind}", "lora.r=4", "samples=1")
    assert resumes_exactly(*job)["forward"] == "flat"
    losses = [loss for _, loss in tiny.curve(tmp_path / "run", "validation", "eval_loss")]
    assert losses[-1] < losses[0]

    # The adapter brings its base's quantization along.
    more = (f"model={tmp_path}/run", "training.max_steps=1")
    shown = run("more", *more, "lora=true", fault=(show_weight_types,)).ok().stdout
    assert f"torch.{'int8' if kind == 'int8' else 'uint8'} {kind}" in shown
    run("full", *more).refused(f"are {kind}", "detllm export")

    assert (
        "Merging the adapter changed"
        in detllm("export", tmp_path / "run", "--to", tmp_path / "out").ok().stdout
    )
    assert {w.dtype for w in tiny.weights(tmp_path / "out").values()} == {torch.float32}
    run("exported", f"model={tmp_path}/out", "training.max_steps=1").ok()
    merged = tiny.curve(tmp_path / "exported", "validation", "eval_loss")[0][1]
    assert merged == pytest.approx(losses[-1], abs=(losses[0] - losses[-1]) / 50)


def test_a_checkpoint_that_is_quantized_already(resumes_exactly, run, tmp_path, wide_model):
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    stored = tmp_path / "stored"
    model = AutoModelForCausalLM.from_pretrained(
        wide_model, quantization_config=four_bits, device_map="cpu"
    )
    model.save_pretrained(stored)
    tiny.tokenizer().save_pretrained(stored)
    resumes_exactly(f"model={stored}", "lora=true")
    run("other", f"model={stored}", "lora=true", "model.quantization=int8").refused("nf4 already")


@pytest.mark.parametrize(
    ("overrides", "phrase"),
    [
        (["training.optim=paged_adamw_32bit"], "nothing is paged on a CPU"),
        (["training.optim=adafactor", "training.adam_beta2=0.9"], "adafactor ignores it"),
        (["model.quantization=nf4"], "Add `lora: true`"),
        (["task=dpo"], "train.jsonl, line 1: this task needs a `chosen` and a `rejected`"),
        (["task=dpo", "dpo.betta=1"], "Did you mean `beta`?"),
        (["dpo.beta=1"], "task sft does not use it"),
        (["training.project=mine"], "Add `report_to: wandb`"),
    ],
)
def test_refusals(run, overrides, phrase):
    run("run", *overrides).refused(phrase)


def wandb_records(path):
    """The file is a LevelDB log of protocol buffers, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    raw, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(raw):
        if 32768 - at % 32768 < 7:
            at += 32768 - at % 32768
            continue
        length, part = int.from_bytes(raw[at + 4 : at + 6], "little"), raw[at + 6]
        pending += raw[at + 7 : at + 7 + length]
        at += 7 + length
        if part in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def fail_in_step(step):
    faults._in_step(step, lambda: 1 / 0)


def test_wandb_continues_one_run_and_logs_no_step_twice(run, tmp_path):
    job = (
        *("training.report_to=wandb", "training.project=tickets", "training.run_name=first"),
        "environment.environment_variables=[WANDB_MODE=offline]",
    )
    run("run", *job, fault=faults.pause_at(1)).ok()
    assert run("run", *job, fault=(fail_in_step, 4)).status == 1  # Step 3 will run again.
    run("run", *job).ok()
    assert tiny.resumes(tmp_path / "run") == [1, 2]

    records = [
        r
        for path in sorted(tmp_path.glob("run/wandb/offline-*/*.wandb"))
        for r in wandb_records(path)
    ]
    (identity,) = {
        (r.run.run_id, r.run.project, r.run.display_name) for r in records if r.run.run_id
    }
    assert identity[1:] == ("tickets", "first")
    assert [r.exit.exit_code for r in records if r.HasField("exit")] == [0, 1, 0]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in records
        if r.history.item
    ]
    logged = [(row["_step"], row["training/loss"]) for row in rows if "training/loss" in row]
    assert logged == tiny.curve(tmp_path / "run")
    assert [row["_step"] for row in rows if "validation/eval_loss" in row] == [0, 2, 4, 6]


def test_what_is_trained_stays_in_fp32_on_a_bf16_base(
    resumes_exactly, run, tmp_path, dpo, wide_model
):
    resumes_exactly(*dpo, "lora.r=4", "model.quantization=nf4", "training.bf16=true")
    run("head", f"model={wide_model}", "lora.modules_to_save=[lm_head]", "training.bf16=true").ok()
    for name in ("run", "head"):
        assert {w.dtype for w in tiny.weights(tmp_path / name / "model").values()} == {
            torch.float32
        }


def test_an_adapter_follows_its_base_and_never_resumes_on_another(run, tmp_path):
    job = ("model=base", "lora.r=4")
    tiny.save_model(tmp_path / "base")
    run("run", *job, fault=faults.pause_at(2)).ok()
    tiny.save_model(tmp_path / "base", initializer_range=0.1)
    run("run", *job).refused("base model (digest)")
    tiny.save_model(tmp_path / "base")
    run("run", *job).ok()
    (tmp_path / "moved").mkdir()
    for name in ("base", "run"):
        (tmp_path / name).rename(tmp_path / "moved" / name)
    detllm("export", "run", "--to", "out", cwd=tmp_path / "moved").ok()
    assert "base_model" not in (tmp_path / "moved/out/README.md").read_text()


def test_a_plateau_follows_the_metrics_direction(run, tmp_path, dpo):
    plateau = (
        "training.lr_scheduler_type=reduce_lr_on_plateau",
        "training.lr_scheduler_kwargs={patience: 0}",
    )
    run("run", *dpo, *plateau, "training.metric_for_best_model=rewards/margins").ok()
    assert {rate for _, rate in tiny.curve(tmp_path / "run", name="learning_rate")} == {1e-3}
