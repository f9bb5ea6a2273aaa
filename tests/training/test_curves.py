"""Holds every method to stored curves, so that a change to the code cannot move a result unseen.

A change that is meant to move one stores them anew:
`DETLLM_STORE_CURVES=1 pytest tests/training/test_curves.py`.
"""

import json
import os
from pathlib import Path

import pytest

from determined_llm.config.tasks import TASKS
from tests.support import tiny
from tests.training.test_methods import job_for

STORED = Path(__file__).with_name("curves")
VARIANTS = {
    **{task: (task, []) for task, spec in TASKS.items() if spec.method},
    "sft-lora": ("sft", ["lora.r=4"]),
    "orpo": ("dpo", ["dpo.loss_type=[orpo]"]),
    "simpo": ("dpo", ["dpo.loss_type=[simpo]"]),
    "grpo-lora": ("grpo", ["lora.r=4"]),
}
# These depend on the machine and its load.
TIMED = ("second", "runtime", "memory", "mfu", "flops", "time")


def curves_of(run_folder):
    curves = {}
    for group in ("training", "validation"):
        for step, row in tiny.metric_rows(run_folder, group):
            for name, value in row.items():
                if not any(word in name for word in TIMED):
                    curves.setdefault(f"{group}: {name}", {})[str(step)] = value
    return curves


@pytest.mark.parametrize("variant", VARIANTS)
def test_reproduces_its_stored_curves(run, tmp_path, wide_model, variant):
    task, settings = VARIANTS[variant]
    run("run", *job_for(task, tmp_path, wide_model), *settings).ok()
    curves = curves_of(tmp_path / "run")
    file = STORED / f"{variant}.json"
    if os.environ.get("DETLLM_STORE_CURVES"):
        lines = [f"{json.dumps(name)}: {json.dumps(curve)}" for name, curve in curves.items()]
        file.write_text("{\n" + ",\n".join(lines) + "\n}\n")

    stored = json.loads(file.read_text())
    assert curves.keys() == stored.keys()
    for name, curve in stored.items():
        assert curves[name] == pytest.approx(curve, rel=1e-4, abs=1e-5), name
