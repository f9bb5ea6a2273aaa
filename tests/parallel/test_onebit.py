"""1-bit Adam, on real ranks."""

import functools
import itertools
import json
import os

import psutil
import pytest

from determined_llm.training.trainer import StepTrainer
from tests.support import faults, tiny
from tests.support.processes import detllm

ONEBIT = "training.optim=onebit_adam"


def count_bytes(path):
    """All that the chief writes from one step's start to the next, as the kernel counts it."""
    original = StepTrainer.training_step

    def training_step(self, *args):
        if os.environ["RANK"] == "0":
            with path.open("a") as stream:
                print(psutil.Process().io_counters().write_chars, file=stream)
        return original(self, *args)

    StepTrainer.training_step = training_step


def bytes_in_each_step(path):
    totals = list(map(int, path.read_text().split()))
    return [after - before for before, after in itertools.pairwise(totals)]


@pytest.mark.slow
def test_warms_up_as_adamw_and_resumes_exactly(resumes_exactly, run, tmp_path):
    job = (ONEBIT, "training.optim_args=freeze_step=2")
    assert resumes_exactly(*job, slots=2)["optimizer"] == "OneBitAdam"
    run("adamw", slots=2).ok()
    ours, adamw = tiny.curve(tmp_path / "run"), tiny.curve(tmp_path / "adamw")
    assert ours[:3] == adamw[:3] and ours[3] != adamw[3]
    run("moved", *job, slots=2, fault=faults.pause_at(4)).ok()
    run("moved", *job, slots=3).ok()
    run("alone", *job).refused("one slot sends nothing")


def test_sends_far_fewer_bytes(run, tmp_path):
    model = f"model={tiny.save_model(tmp_path / 'model', hidden_size=256, intermediate_size=512)}"
    job = (
        model,
        ONEBIT,
        "training.optim_args=freeze_step=2",
        "training.save_steps=9",
        "global_batch_size=2",
        "training.max_steps=5",
    )
    run("run", *job, slots=2, fault=(count_bytes, tmp_path / "bytes")).ok()
    _, warm_up, _, compressed = bytes_in_each_step(tmp_path / "bytes")
    assert warm_up > 20 * compressed > 0


@pytest.mark.long
def test_ends_close_to_adamw_on_real_text(shared_data, tmp_path):
    text = shared_data / "tiny_shakespeare.txt"
    detllm(
        "tokenizer", "train", "--data", text, "--vocab-size", 1000, "--out", tmp_path / "words"
    ).ok()
    config = tiny.shape("llama") | {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
    job = {
        "task": "pretrain",
        "global_batch_size": 16,
        "model": {"architecture": "llama", "tokenizer": str(tmp_path / "words"), "config": config},
        "data": {"train": str(text), "max_length": 64},
        "training": {
            "learning_rate": 3e-3,
            "max_steps": 400,
            "warmup_steps": 20,
            "save_steps": 400,
        },
    }
    file, results = tiny.write_experiment(tmp_path / "job.yaml", job), {}
    for name in ("adamw_torch_fused", "onebit_adam"):
        counts = tmp_path / f"{name}.bytes"
        flags = ("--out", tmp_path / name, "--slots", 2, "--config", f"training.optim={name}")
        detllm("run", file, *flags, before=functools.partial(count_bytes, counts)).ok()
        loss = tiny.curve(tmp_path / name, "validation", "eval_loss")[-1][1]
        results[name] = loss, bytes_in_each_step(counts)[-1]
    print(json.dumps(results))
    (adamw_loss, adamw_bytes), (loss, sent) = results.values()
    assert loss < 1.03 * adamw_loss and adamw_bytes > 20 * sent
