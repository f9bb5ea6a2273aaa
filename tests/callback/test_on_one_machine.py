"""The callback in a user's script, off a cluster."""

import json
import math
import shutil

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import scripts, tiny
from tests.support.processes import start_ranks, wait_for_ranks


@pytest.fixture
def train(model_dir, tmp_path):
    def run(name, ranks=1, **options):
        return wait_for_ranks(
            start_ranks(ranks, scripts.train, model_dir, tmp_path / name, **options)
        )

    return run


def end(folder):
    return json.loads((folder / "end.json").read_text())


def assert_same_run(first, second):
    tiny.assert_same_weights(first / "final", second / "final")
    for name in ("loss", "tokens", "learning_rate"):
        assert tiny.curve(first, name=name) == tiny.curve(second, name=name)
    steps = [[step for step, _ in tiny.metric_rows(run, "validation")] for run in (first, second)]
    assert steps[0] == steps[1]


def test_reports_and_checkpoints_without_changing_the_training(train, tmp_path, model_dir):
    options = {"eval_sets": 2, "eval_strategy": "steps", "eval_steps": 3, "num_train_epochs": 1.75}
    train("plain", callback=None, **options).ok()
    train("ours", **options).ok()
    plain, ours = tmp_path / "plain", tmp_path / "ours"
    tiny.assert_same_weights(plain / "final", ours / "final")

    history = end(plain)["history"]
    assert [set(row) for row in end(ours)["history"]] == [set(row) for row in history]
    assert end(ours)["evaluation"].keys() == end(plain)["evaluation"].keys()
    assert end(ours)["metrics"].keys() == end(plain)["metrics"].keys()
    assert tiny.curve(ours) == [(row["step"], row["loss"]) for row in history if "loss" in row]

    rows = dict(tiny.metric_rows(ours, "training"))
    assert (rows[7]["epoch"], rows[7]["progress"]) == (1.75, 1)
    assert rows[7]["perplexity"] == pytest.approx(math.exp(rows[7]["loss"]))
    assert min(rows[7][name] for name in ("tokens_per_second", "peak_memory_gb", "grad_norm")) > 0
    tokenizer = AutoTokenizer.from_pretrained(model_dir)
    texts = [f"{row['prompt']} {row['completion']}" for row in tiny.rows(16)]
    assert rows[4]["tokens"] == sum(map(len, tokenizer(texts)["input_ids"]))

    validations = tiny.metric_rows(ours, "validation")
    assert [step for step, _ in validations] == [3, 6, 7]
    assert {"eval_a_loss", "eval_b_loss", "eval_b_perplexity"} <= validations[0][1].keys()
    names = sorted(path.name for path in (ours / "checkpoints").iterdir())
    assert names == ["checkpoint-3", "checkpoint-6", "checkpoint-7"]
    assert not list(ours.glob("checkpoint-*"))
    assert AutoModelForCausalLM.from_pretrained(ours / "checkpoints" / "checkpoint-7")


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow
def test_a_signal_at_every_step_changes_nothing(train, tmp_path, ranks):
    options = {"ranks": ranks, "logging_steps": 3, "eval_strategy": "epoch"}
    options["lr_scheduler_type"] = "reduce_lr_on_plateau"
    options["lr_scheduler_kwargs"] = {"patience": 0, "threshold": 0.9}
    train("unbroken", **options).ok()
    for step in range(1, 8):
        signal = ("SIGINT", "SIGTERM")[step % 2]
        assert (
            f"Paused at step {step} "
            in train("run", interrupt=(step, signal), **options).ok().stderr
        )
        assert not (tmp_path / "run" / "final").exists()
    train("run", interrupt=(8, "SIGTERM"), **options).ok()

    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    tiny.assert_same_weights(run / "final", unbroken / "final")
    assert dict(tiny.curve(run)) == pytest.approx(dict(tiny.curve(unbroken)), rel=1e-6)
    assert tiny.curve(run, "validation", "eval_loss") == tiny.curve(
        unbroken, "validation", "eval_loss"
    )
    assert tiny.curve(run, name="tokens") == tiny.curve(unbroken, name="tokens")


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_accumulation_steps": 3, "per_device_train_batch_size": 2, "num_train_epochs": 3},
        {"ranks": 2},
        {"callback": "attach", "eval_sets": 0},
        {"trl": True},
        {"stream": True, "max_steps": 8, "per_device_train_batch_size": 2},
        {"ranks": 2, "deepspeed": "zero2"},
    ],
    ids=["accumulation", "ddp", "attach-without-eval-set", "trl", "stream", "zero2"],
)
def test_sigkill_then_resume(train, tmp_path, options):
    if options.get("deepspeed"):
        zero = {"zero_optimization": {"stage": 2}, "train_micro_batch_size_per_gpu": "auto"}
        options = options | {"deepspeed": zero}
    train("unbroken", **options).ok()
    assert train("run", interrupt=(6, "SIGKILL"), **options).status == -9
    assert "Resuming at step 3" in train("run", **options).ok().stderr
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    seen = end(tmp_path / "run")
    assert (seen["trainer"] == "SFTTrainer") == ("trl" in options)
    if "ranks" in options:
        wrapper = "DeepSpeedEngine" if "deepspeed" in options else "DistributedDataParallel"
        assert seen["engine"] == wrapper


@pytest.mark.parametrize("options", [{"max_steps": 5}, {"patience": 1, "learning_rate": 1.0}])
def test_a_finished_run_does_not_train_again(train, tmp_path, options):
    options = options | {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
    train("run", **options).ok()
    assert len(tiny.curve(tmp_path / "run")) < 8
    shutil.copytree(tmp_path / "run", tmp_path / "before")
    assert "nothing to train" in train("run", **options).ok().stderr
    assert_same_run(tmp_path / "run", tmp_path / "before")
    first, second = (end(tmp_path / name)["metrics"]["train_loss"] for name in ("before", "run"))
    assert first == pytest.approx(second)


def test_the_best_model_survives_a_resume_and_the_limit(train, tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    # The worst loss counts as the best, which puts it early and between two regular saves.
    options |= {"greater_is_better": True, "save_total_limit": 1}
    train("run", interrupt=(5, "SIGTERM"), **options).ok()
    train("run", **options).ok()
    run = tmp_path / "run"
    losses = dict(tiny.curve(run, "validation", "eval_loss"))
    assert max(losses, key=losses.get) == 1
    assert end(run)["evaluation"]["eval_loss"] == losses[1]
    assert {path.name for path in (run / "checkpoints").iterdir()} == {
        "checkpoint-1",
        "checkpoint-8",
    }


def test_missing_damaged_and_changed_checkpoints(train, tmp_path):
    train("run", interrupt=(4, "SIGTERM")).ok()
    assert "learning_rate was 0.01 and is now 0.5" in train("run", learning_rate=0.5).stderr
    assert "validation data (sample) was" in train("run", eval_sets=2).stderr
    latest = tmp_path / "run" / "checkpoints" / "checkpoint-4"
    latest.rename(tmp_path / "aside")
    gone = train("run")
    assert gone.status == 1 and f"Checkpoint {latest} is gone" in gone.stderr

    (tmp_path / "aside").rename(latest)
    (latest / "optimizer.pt").unlink()
    assert "optimizer.pt is missing. Resuming from" in train("run").ok().stderr
    train("unbroken").ok()
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 2, "use_cpu": False}, "pass use_cpu=True"),
        ({"callback": "add"}, "attach(trainer)"),
        ({"save_only_model": True}, "would restart the optimizer"),
    ],
)
def test_refusals(train, options, message):
    result = train("run", **options)
    assert result.status == 1 and message in result.stderr
