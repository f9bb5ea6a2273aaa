"""Adds the examples of docs/architecture.md to a copy of the package, and runs them."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from tests.support import tiny
from tests.support.processes import detllm


def examples(heading):
    page = (tiny.ROOT / "docs/architecture.md").read_text()
    section = page.partition(f"### {heading}\n")[2].partition("\n##")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


def run_extended(folder, heading, module, table, job):
    package = shutil.copytree(tiny.ROOT / "determined_llm", folder / "determined_llm")
    code, row = examples(heading)
    (package / module).write_text(code)
    file, opening = package / f"config/{table}.py", f"{table.upper()} = {{\n"
    file.write_text(file.read_text().replace(opening, opening + row))
    tiny.write_experiment(folder / "job.yaml", job, searcher={"name": "single"})
    command = [sys.executable, "-m", "determined_llm", "run", "job.yaml", "--out", "run"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.slow
def test_adding_a_method(tmp_path, wide_model):
    rows = str(tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(4)))
    job = {"model": str(wide_model), "data": {"train": rows, "validation": False}}
    job |= {"global_batch_size": 4, "training": {"max_steps": 1}}
    module = "training/methods/squared.py"
    run_extended(tmp_path, "Adding a method", module, "tasks", job | {"task": "squared"})

    plain = tiny.write_experiment(tmp_path / "sft.yaml", job | {"task": "sft"})
    model, losses = AutoModelForCausalLM.from_pretrained(wide_model), []
    for row in map(json.loads, detllm("data", plain, "--json").ok().stdout.splitlines()):
        logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1]
        labels = torch.tensor(row["labels"][1:])
        losses.append(F.cross_entropy(logits, labels, reduction="none")[labels != -100])
    expected = torch.cat(losses).square().mean().item()
    assert tiny.curve(tmp_path / "run", "training", "loss") == [(1, pytest.approx(expected))]


@pytest.mark.slow
def test_adding_an_engine(tmp_path):
    tiny.write_jsonl(tmp_path / "in.jsonl", [{"prompt": "late order"}])
    job = {"task": "infer", "model": "any", "input": "in.jsonl", "output": "out.jsonl"}
    job |= {"engine": {"name": "echo"}, "generation": {"chat": False}}
    run_extended(tmp_path, "Adding an engine", "inference/engines/echo.py", "engines", job)
    assert json.loads((tmp_path / "out.jsonl").read_text())["completion"] == "late order"


def test_the_family_is_among_those_that_are_tested():
    (row,) = examples("Adding a model family")
    assert row in (tiny.ROOT / "tests/support/families.py").read_text()
