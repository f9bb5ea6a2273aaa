"""A run that is made longer takes every new step at the rate of the new length's schedule."""

import math

import pytest
import torch
import transformers

from tests.parallel.test_deepspeed import using
from tests.support import scripts, tiny
from tests.support.processes import Process, start_ranks, wait_for_ranks

RATE = 1e-2
SHARES = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "polynomial": lambda done: 1 - done + done * 1e-7 / RATE,
}


def assert_new_rates(folder, schedule):
    """Steps 3 and 4 of 4."""
    rates = dict(tiny.curve(folder, name="learning_rate"))
    assert [rates[3], rates[4]] == pytest.approx([RATE * SHARES[schedule](n / 4) for n in (2, 3)])


@pytest.mark.parametrize(
    ("schedule", "backend", "slots"),
    [
        ("linear", [], 1),
        pytest.param("cosine", ["training.fsdp=true"], 2, marks=pytest.mark.slow),
        pytest.param("polynomial", using("zero2"), 2, marks=pytest.mark.slow),
        pytest.param("cosine", using("zero3"), 2, marks=pytest.mark.slow),
    ],
)
def test_a_job(run, tmp_path, schedule, backend, slots):
    job, folder = (f"training.lr_scheduler_type={schedule}", *backend), tmp_path / "run"
    run("run", *job, "training.max_steps=2", slots=slots).ok()
    longer = ("training.max_steps=4", "training.save_steps=1", "training.save_total_limit=9")
    run("run", *job, *longer, slots=slots, flags=("--resume", folder)).ok()
    assert_new_rates(folder, schedule)
    before, after = (tiny.weights(folder / f"checkpoints/checkpoint-{n}") for n in (2, 3))
    # Adam moves no weight by much more than the rate, and some by nearly that.
    moved = max((after[name] - before[name]).abs().max().item() for name in before)
    assert moved == pytest.approx(RATE * SHARES[schedule](2 / 4), rel=0.1)


def train_with_torchs_scheduler(*arguments, **options):
    """Its state holds its length, and each of its rates follows from the one before."""

    def create_scheduler(self, num_training_steps, optimizer=None):
        kind = torch.optim.lr_scheduler.CosineAnnealingLR
        self.lr_scheduler = kind(self.optimizer, num_training_steps)
        return self.lr_scheduler

    transformers.Trainer.create_scheduler = create_scheduler
    scripts.train(*arguments, **options)


def test_a_script_with_its_own_scheduler(model_dir, tmp_path):
    for steps in (2, 4):
        Process(train_with_torchs_scheduler, model_dir, tmp_path, max_steps=steps).wait().ok()
    assert_new_rates(tmp_path, "cosine")


@pytest.mark.slow
def test_a_script_with_deepspeeds_scheduler(model_dir, tmp_path):
    settings = {"warmup_num_steps": 2, "warmup_max_lr": "auto", "total_num_steps": "auto"}
    deepspeed = {
        "zero_optimization": {"stage": 2},
        "train_micro_batch_size_per_gpu": "auto",
        "scheduler": {"type": "WarmupDecayLR", "params": settings},
    }
    for name, steps in (("longer", 4), ("longer", 7), ("unbroken", 7)):
        options = {"max_steps": steps, "deepspeed": deepspeed, "warmup_steps": 2}
        wait_for_ranks(start_ranks(2, scripts.train, model_dir, tmp_path / name, **options)).ok()
    longer, unbroken = (
        tiny.curve(tmp_path / n, name="learning_rate") for n in ("longer", "unbroken")
    )
    assert longer[4:] == unbroken[4:] and longer[:4] != unbroken[:4]
