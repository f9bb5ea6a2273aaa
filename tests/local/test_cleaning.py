"""`detllm runs` and `detllm clean`."""

import functools
import io
import json
import os
import shutil
import signal
import sys
import tarfile

import pytest

from determined_llm.local import cleaning
from determined_llm.local.cleaning import Cleaning
from determined_llm.records.inventory import list_runs
from determined_llm.records.job_file import write_job_file
from determined_llm.records.run_folder import CheckpointRecord, RunFolder
from determined_llm.runtime.local import lock_run_folder
from determined_llm.utils.errors import UserError
from determined_llm.utils.trees import to_yaml
from tests.local.test_search import ASHA, RATES
from tests.support import faults, scripts, tiny
from tests.support.processes import Process, detllm


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def checkpoints(run):
    return sorted(path.name for path in run.glob("checkpoints/*"))


def answer(text):
    sys.stdin = io.StringIO(text)


def clean(*arguments, answering="", **options):
    return detllm("clean", *arguments, before=functools.partial(answer, answering), **options)


def unpack(version, folder):
    with tarfile.open(tiny.ROOT / f"tests/released/version{version}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return unpack(2, tmp_path_factory.mktemp("released"))


@pytest.fixture
def stored(released, tmp_path, monkeypatch):
    """Three finished runs and a paused one, of an earlier release."""
    for name in ("finished", "runs/lora", "base"):
        shutil.copytree(released / name, tmp_path / name)
    for path in [*released.glob("*.jsonl"), *released.glob("*.yaml")]:
        shutil.copy2(path, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_it_shows_and_asks_first_and_frees_what_it_says(stored):
    before = contents(stored)
    assert "Nothing was removed" in clean(".", answering="n\n", cwd=stored).ok().stdout
    clean(".", cwd=stored).refused("--yes")
    assert contents(stored) == before
    shown = clean(".", answering="y\n", cwd=stored).ok().stdout
    after = contents(stored)
    gone = before.keys() - after.keys()
    assert gone == {name for name in before if name.startswith("finished/") and "/check" in name}
    assert all(after[name] == before[name] for name in before.keys() - gone)
    assert f"Freed {sum(len(before[name]) for name in gone) / 1e3:.1f} kB" in shown
    assert "it is paused" in shown

    listed = {
        run["path"]: run for run in json.loads(detllm("runs", ".", "--json", cwd=stored).stdout)
    }
    states = {path: (run["state"], run["task"]) for path, run in listed.items()}
    finished = {f"finished/{name}": ("finished", "sft") for name in ("labels", "private", "on_top")}
    assert states == finished | {"runs/lora": ("paused", "sft")}
    labels = stored / "finished/labels"
    assert listed["finished/labels"]["size"] == sum(map(len, contents(labels).values()))
    last_loss = tiny.curve(labels, "validation", "eval_loss")[-1][1]
    assert listed["finished/labels"]["result"] == {"eval_loss": last_loss}


def test_a_running_run_is_left_alone(stored):
    run = stored / "finished/labels"
    planned = Cleaning([run])
    lock = lock_run_folder(run)
    assert list_runs(run)[0].state == "running"
    assert Cleaning([run]).kept == {run: "it is running"}
    lock.release()
    (run / "best").symlink_to("checkpoints/checkpoint-2")  # While the user was asked.
    assert planned.carry_out() == 0 and checkpoints(run) == ["checkpoint-2"]


def test_no_link_is_followed(stored):
    outside = stored / "outside"
    outside.mkdir()
    (stored / "finished/labels/checkpoints").rename(outside / "checkpoints")
    (stored / "finished/labels/checkpoints").symlink_to(outside / "checkpoints")
    (stored / "finished/private").rename(outside / "private")
    (stored / "finished/private").symlink_to(outside / "private")
    (stored / "finished/on_top/checkpoints/checkpoint-2/data").symlink_to(outside)
    before = contents(outside)
    Cleaning([stored / "finished"]).carry_out()
    assert contents(outside) == before and checkpoints(stored / "finished/on_top") == []


@pytest.mark.parametrize(
    ("file", "reason"),
    [
        ("model/model.safetensors", "its model is damaged"),
        ("checkpoints/checkpoint-2/notes.txt", "it holds notes.txt"),
        ("run.json", "run.json is damaged"),
    ],
)
def test_what_could_be_lost_stays(stored, file, reason):
    (stored / "finished/labels" / file).write_text("Mine.")
    plan = Cleaning([stored / "finished/labels", stored / "finished/private"])
    plan.carry_out()
    assert reason in str(plan.kept) and checkpoints(stored / "finished/labels")
    assert checkpoints(stored / "finished/private") == []
    assert len(list_runs(stored / "finished")) == 3


def test_a_folder_without_runs_is_refused(stored):
    with pytest.raises(UserError, match="no run folder"):
        Cleaning([stored / "finished/labels/model"])
    assert list_runs(stored / "base") == []


@pytest.mark.slow
def test_a_cleaned_run_of_an_earlier_release_is_finished_and_knows_its_base(stored):
    def scores():
        command = ("--model", "finished/on_top", "--data", "labels.jsonl", "--json")
        return detllm("evaluate", *command, cwd=stored)

    before = scores().ok().stdout
    clean("finished", "--yes", cwd=stored).ok()
    again = detllm("run", "labels.yaml", "--out", "finished/labels", cwd=stored)
    assert "finished already" in again.ok().stderr
    assert scores().ok().stdout == before
    shutil.rmtree(stored / "finished/labels/model")
    shutil.copytree(stored / "finished/private/model", stored / "finished/labels/model")
    scores().refused("was trained on other weights")


def test_the_first_releases_runs_are_listed_and_left_paused(tmp_path):
    runs = unpack(1, tmp_path) / "runs"
    assert {run.state for run in list_runs(runs)} == {"paused"}
    assert Cleaning([runs]).removals == []


def write_scripts_run(root, records, **state):
    """Write a script's run. `records` has the special values of each checkpoint, by its path."""
    write_job_file(root, {}, {})
    RunFolder(root).update_state(**state)
    usual = {
        "owner": "local", "finished": False, "settings": {}, "length": {}, "tokens": 0,
        "unlogged_loss": 0, "last_logged_step": 0, "previous": None, "best": None,
    }  # fmt: skip
    for name, values in records.items():
        step = int(name.rpartition("-")[2])
        CheckpointRecord(step=step, **usual | values).write(root / name)


def test_a_scripts_models_stay_wherever_a_resume_has_left_them(tmp_path):
    delivers = {"finished": True, "keeps_best": True}
    first = {
        "checkpoints/checkpoint-1": {},
        "checkpoints/checkpoint-2": {},
        "checkpoints/checkpoint-3": {"finished": True},
        "superseded-x/checkpoint-4": {},
        "superseded-x/checkpoint-5": {},
        "superseded-x/checkpoint-6": delivers | {"best": "checkpoint-4"},
    }
    write_scripts_run(tmp_path / "first", first)
    start = str(tmp_path / "first/checkpoints/checkpoint-2")
    branch = {"checkpoints/checkpoint-9": delivers | {"best": start}}
    write_scripts_run(tmp_path / "branch", branch, resumed_from=start)
    doomed = [removal.path.name for removal in Cleaning([tmp_path]).removals]
    assert doomed == ["checkpoint-5", "checkpoint-1"]


def test_a_trial_that_was_started_alone_is_left_alone(tmp_path):
    write_scripts_run(tmp_path, {}, seed=0)
    trial = tmp_path / "trials/1"
    write_scripts_run(trial, {"checkpoints/checkpoint-1": {}}, ending="stopped")
    assert len(Cleaning([tmp_path]).removals) == 1
    lock = lock_run_folder(trial)
    assert Cleaning([tmp_path]).removals == []
    lock.release()


def kill_at_call(number):
    """Die at this one of the calls that rename or delete a file."""
    calls = []

    def counting(original):
        def call(*args, **kwargs):
            calls.append(original)
            if len(calls) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*args, **kwargs)

        return call

    cleaning.os.rename = counting(os.rename)
    cleaning.os.unlink = counting(os.unlink)


@pytest.mark.slow
def test_a_cleaned_run_counts_as_finished_whenever_the_cleaning_is_killed(run, tmp_path):
    stopping = ("early_stopping={patience: 1, threshold: 100}", "training.max_steps=12")
    run("run", *stopping).ok()
    folder = tmp_path / "run"
    assert tiny.curve(folder)[-1][0] < 12 and len(checkpoints(folder)) == 2
    model = contents(folder / "model")
    for number in (1, 2, 3, 4, 6, 12):
        killed = detllm("clean", folder, "-y", before=functools.partial(kill_at_call, number))
        assert killed.status == -signal.SIGKILL
        assert list_runs(folder)[0].state == "finished"
        if number in (2, 4):
            assert "finished a" in run("run", *stopping).ok().stderr
    clean(folder, "-y").ok()
    assert checkpoints(folder) == [] and contents(folder / "model") == model
    assert "finished already" in run("run", *stopping).ok().stderr
    detllm("export", folder, "--to", tmp_path / "export").ok()
    detllm("report", folder).ok()

    run("run", *stopping, "training.seed=1").refused("a different job")
    run("run", stopping[0], flags=("--resume", folder)).refused("`detllm clean` has removed")
    tiny.write_jsonl(tmp_path / "train.jsonl", tiny.rows(12))
    run("run", *stopping).refused("training data")
    shutil.rmtree(folder / "model")
    run("run", *stopping).refused("has no model")


@pytest.mark.slow
def test_what_other_runs_need_stays(run, tmp_path):
    run("runs/a", "training.save_total_limit=null", "training.save_steps=1").ok()
    first = tmp_path / "runs/a"
    adapter = ("lora=true", "model=runs/a/checkpoints/checkpoint-5", "training.max_steps=1")
    run("runs/adapter", *adapter).ok()
    scored = ("evaluate", "--model", "runs/adapter", "--data", "valid.jsonl", "--json")
    before = json.loads(detllm(*scored, cwd=tmp_path).ok().stdout)["loss"]
    # This sets checkpoint 5 aside, where only its digest still leads the adapter.
    longer = ("training.save_total_limit=null", "training.save_steps=1", "training.max_steps=7")
    run("runs/a", *longer, flags=("--resume", first / "checkpoints/checkpoint-3")).ok()
    branch = ("--resume", first / "checkpoints/checkpoint-2")
    killed = run("runs/branch", flags=branch, fault=(faults.kill_last_rank, 3))
    assert killed.status == -signal.SIGKILL

    # Paths are shown from the working folder, and a long one would wrap the reason.
    shown = clean(first, "-y", cwd=tmp_path).ok().stdout
    assert "runs/branch goes on from it" in shown
    assert [path.name for path in first.glob("superseded-*/checkpoint-*")] == ["checkpoint-5"]
    assert "checkpoint-4" not in checkpoints(first) and list(first.glob("superseded-*/model"))
    assert json.loads(detllm(*scored, cwd=tmp_path).ok().stdout)["loss"] == before
    run("runs/branch", flags=branch).ok()


@pytest.mark.slow
def test_a_script_keeps_the_checkpoint_that_is_its_model(tmp_path, model_dir):
    Process(scripts.train, model_dir, tmp_path / "run").wait().ok()
    clean(tmp_path / "run", "-y").ok()
    assert checkpoints(tmp_path / "run") == ["checkpoint-8"]
    assert list_runs(tmp_path)[0].task == "script"
    assert "nothing to train" in Process(scripts.train, model_dir, tmp_path / "run").wait().stderr


@pytest.mark.slow
def test_a_cleaned_search_in_a_cleaned_pipeline_runs_nothing_again(tmp_path, model_dir):
    training = {"learning_rate": RATES, "max_steps": 3, "save_steps": 1}
    searcher = ASHA | {"max_trials": 4, "num_rungs": 2, "max_time": 3}
    job = tiny.job(tmp_path, model_dir, training=training)
    seed = {"experiment_seed": 0}
    tiny.write_experiment(tmp_path / "tune.yaml", job, searcher=searcher, reproducibility=seed)
    score = {"task": "evaluate", "input": "valid.jsonl", "evaluation": {"against": "base"}}
    (tmp_path / "score.yaml").write_text(to_yaml({"hyperparameters": score | {"model": "a/b"}}))
    stages = [
        {"name": "tune", "config": "tune.yaml"},
        {"name": "score", "config": "score.yaml", "set": {"model": "${tune}"}},
    ]
    (tmp_path / "all.yaml").write_text(
        to_yaml({"hyperparameters": {"task": "pipeline", "stages": stages}})
    )
    first = detllm("run", "all.yaml", cwd=tmp_path).ok().stdout
    scores = json.loads((tmp_path / "runs/all/stages/score/scores/scores.json").read_text())
    last_table = [line.split() for line in first.rpartition("Scores:")[2].splitlines()]
    assert [
        "score",
        "loss",
        f"{scores['loss']:.4f}",
        f"{scores['against']['loss']:.4f}",
    ] in last_table

    search = tmp_path / "runs/all/stages/tune"
    states = [run.state for run in list_runs(search)]
    assert states[0] == "finished" and "stopped" in states
    models = {name: content for name, content in contents(search).items() if "/model/" in name}
    clean("runs/all", "-y", cwd=tmp_path).ok()
    assert list(search.glob("trials/*/checkpoints/*")) == []
    assert models.items() <= contents(search).items()
    assert [run.state for run in list_runs(search)] == states
    again = detllm("run", "all.yaml", cwd=tmp_path).ok()
    assert again.stderr.count("has finished already") == 2

    alone = search.rename(tmp_path / "alone")
    best = (alone / "best.yaml").read_text()
    assert (
        "4 of 4 trials have ended"
        in detllm("run", "tune.yaml", "--out", alone, cwd=tmp_path).stderr
    )
    assert (alone / "best.yaml").read_text() == best
    changed = ("--out", alone, "--config", "training.seed=1")
    detllm("run", "tune.yaml", *changed, cwd=tmp_path).refused("a different job")
