"""One plan for `check` and `run`, one set of resume rules, and tables that take new rows."""

import contextlib
import os
import shutil
import subprocess
import sys
import types

import pytest

from determined_llm import worker
from determined_llm.config import resume
from determined_llm.config.experiment import WORKER, load_experiment
from determined_llm.plan import Hardware, make_plan
from determined_llm.preflight import check, contents
from determined_llm.runtime.launch import Ranks
from tests.support import tiny


@pytest.mark.parametrize("path", tiny.JOBS, ids=lambda path: path.stem)
def test_check_and_run_build_equal_plans(path, monkeypatch):
    monkeypatch.chdir(tiny.ROOT)
    monkeypatch.setattr(Hardware, "detect", Hardware.of_cluster)
    experiment, checked, ran = load_experiment(path), [], []
    assert experiment.command == WORKER

    def first_step(inspector, job, steps=contents.Inspector.steps):
        checked.append(next(steps(inspector, job))())  # The later ones would load the model.
        return []

    monkeypatch.setattr(contents.Inspector, "steps", first_step)
    assert check.check(experiment, local=True, device_gb=None).problems == []

    points = experiment.points()
    ranks, task = (
        Ranks(size=experiment.slots),
        types.SimpleNamespace(run=lambda p, _: ran.append(p)),
    )
    monkeypatch.setattr(worker.LocalLaunch, "current", lambda: True)
    monkeypatch.setattr(worker, "importlib", types.SimpleNamespace(import_module=lambda _: task))
    monkeypatch.setattr(worker, "sys", types.SimpleNamespace(modules={}))
    for point in points:
        trial = types.SimpleNamespace(hparams=point, config=experiment.config, ranks=ranks)
        monkeypatch.setattr(worker, "open_trial", lambda _, t=trial: contextlib.nullcontext(t))
        worker.run_trial()
    assert ran and checked == ran
    assert make_plan(ran[0].job, Hardware.of_cluster(2 * experiment.slots)) != ran[0]


def test_what_an_old_checkpoint_never_recorded_is_not_compared():
    assert resume.recorded_changes({"seed": 1}, {"seed": 1, "a new setting": 5}) == []
    assert resume.recorded_changes({"seed": None}, {"seed": 2}) == ["seed was unset and is now 2"]


NEW_METHOD = """
from determined_llm.training.methods import LossSums
from determined_llm.training.methods.language_modeling import LanguageModeling


class Doubled(LanguageModeling):
    def loss(self, groups, forward):
        loss = super().loss(groups, forward).loss
        return LossSums(2 * loss, {"plain": loss})
"""
NEW_ROW = """
TASKS["doubled"] = TaskSpec("train", _BOTH, _TRAINING, "replies", "doubled:Doubled", {"loss": True})
"""


@pytest.mark.slow
def test_a_method_is_one_file_and_one_row(tmp_path, model_dir):
    package = shutil.copytree(tiny.ROOT / "determined_llm", tmp_path / "determined_llm")
    (package / "training/methods/doubled.py").write_text(NEW_METHOD)
    with (package / "config/tasks.py").open("a") as stream:
        stream.write(NEW_ROW)
    file = tiny.write_experiment(
        tmp_path / "job.yaml", tiny.job(tmp_path, model_dir, task="doubled")
    )
    command = [sys.executable, "-m", "determined_llm", "run", file, "--out", "run"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""}, check=True)
    doubled = {step: 2 * loss for step, loss in tiny.curve(tmp_path / "run", name="plain")}
    assert dict(tiny.curve(tmp_path / "run")) == pytest.approx(doubled) and len(doubled) == 6
    assert "perplexity" not in tiny.metric_rows(tmp_path / "run", "training")[0][1]
