"""A run's record stays true: after a refusal, an edit, a changed base, and another length."""

import functools
import shutil

import pytest

from determined_llm.local.repeating import open_experiment
from determined_llm.models import dependents
from determined_llm.records.job_file import read_job_file, write_job_file
from determined_llm.records.run_folder import RunFolder
from determined_llm.storage import files
from determined_llm.utils.errors import UserError
from determined_llm.utils.trees import merged, read_yaml, to_yaml
from tests.local.test_cleaning import checkpoints, unpack
from tests.support import faults, tiny
from tests.support.processes import detllm


@pytest.fixture
def run(tmp_path, model_dir):
    """Runs `detllm run` in a folder with the model `base`, and the job of two steps `job.yaml`."""
    shutil.copytree(model_dir, tmp_path / "base")
    job = tiny.job(tmp_path, "./base", samples=0)
    job["training"] = {"learning_rate": 1e-2, "max_steps": 2, "save_steps": 1}
    tiny.write_experiment(tmp_path / "job.yaml", job)
    return functools.partial(detllm, "run", cwd=tmp_path)


def record_of(folder):
    return (folder / "job.yaml").read_text(), RunFolder(folder).state()["launch"]


def change_weights(folder):
    tiny.save_model(folder, initializer_range=0.5)


@pytest.mark.long
@pytest.mark.parametrize("task", ["evaluate", "infer", "curate"])
def test_a_refused_job_leaves_the_record_and_an_accepted_one_renews_it(run, tmp_path, task):
    job = {"task": task, "input": "valid.jsonl"}
    if task != "curate":
        job["model"] = "./base"
    if task == "infer":
        job["generation"] = {"max_new_tokens": 2}
    (tmp_path / "rows.yaml").write_text(to_yaml({"hyperparameters": job}))
    run("rows.yaml").ok()
    before = record_of(tmp_path / "runs/rows")
    other = ("--config=input=train.jsonl", "--config=environment.environment_variables=[A=1]")
    run("rows.yaml", *other).refused("different job")
    assert record_of(tmp_path / "runs/rows") == before
    run("rows.yaml", *other, "--config=output=other.jsonl").ok()
    described, launch = record_of(tmp_path / "runs/rows")
    assert "input: train.jsonl" in described and "A=1" in str(launch)


@pytest.mark.long
def test_a_training_runs_record_outlasts_refusals_and_looks(run, tmp_path):
    folder = tmp_path / "runs/tiny"
    run("job.yaml", before=functools.partial(*faults.pause_at(1))).ok()
    paused = record_of(folder)
    rows = (tmp_path / "train.jsonl").read_text()
    other = ("--config=save_minutes=9", "--config=environment.environment_variables=[A=1]")
    longer = ("--config=training.max_steps=3", "--resume", folder)
    tiny.write_jsonl(tmp_path / "train.jsonl", tiny.rows(7, seed=5))
    run("job.yaml", *other).refused("the run has changed")
    run("job.yaml", *longer).refused("the run has changed")
    assert record_of(folder) == paused

    (tmp_path / "train.jsonl").write_text(rows)
    run("job.yaml", *longer).ok()
    finished = record_of(folder)
    assert "finished already" in run("job.yaml", *longer, *other).ok().stderr
    assert record_of(folder) == finished and "max_steps: 3" in finished[0]


GIVEN = {"task": "sft", "model": "a/b", "training": {"max_steps": 2}, "data": {"system": "é\x85 "}}
RESOLVED = GIVEN | {"model": {"name": "a/b"}, "global_batch_size": 16}


def edited_file(folder, changes, has_checksums=True):
    write_job_file(folder, {}, GIVEN, hyperparameters=RESOLVED, hub_commits={"a/b": "abc"})
    content = read_job_file(folder)
    if not has_checksums:
        del content["checksums"]
    (folder / "job.yaml").write_text(to_yaml(merged(content, changes)))
    return folder / "job.yaml"


@pytest.mark.parametrize(
    ("changes", "has_checksums", "phrase"),
    [
        ({"hyperparameters": {"training": {"max_steps": 5}}}, True, "edited outside `given`"),
        ({"hyperparameters": {"training": {"seed": 5}}}, True, "edited outside `given`"),
        ({"resources": {"slots_per_trial": 2}}, True, "edited outside `given`"),
        ({"hyperparameters": {"training": {"max_steps": 5}}}, False, "max_steps is 5 under"),
        ({"hyperparameters": {"model": {"name": "c/d"}}}, False, "model is 'c/d' under"),
    ],
)
def test_an_edit_that_would_have_no_effect_is_refused(tmp_path, changes, has_checksums, phrase):
    with pytest.raises(UserError, match=phrase):
        open_experiment(edited_file(tmp_path, changes, has_checksums), out=tmp_path / "new")


@pytest.mark.parametrize(
    "changes",
    [{"global_batch_size": 4}, {"training": {"per_device_train_batch_size": 2}}],
)
def test_an_edit_under_given_wins_over_what_was_resolved(tmp_path, changes):
    changes = changes | {"model": {"name": "a/b", "revision": "new"}}
    file = edited_file(tmp_path, {"name": "mine", "given": changes})
    assert open_experiment(file, out=tmp_path / "new").experiment.points() == [
        merged(GIVEN, changes)
    ]


def test_a_run_does_not_go_on_from_its_own_edited_file(tmp_path):
    file = edited_file(tmp_path, {"given": {"training": {"max_steps": 5}}})
    RunFolder(tmp_path).update_state(latest_step=2)
    (tmp_path / "checkpoints/checkpoint-2").mkdir(parents=True)
    with pytest.raises(UserError, match="Start a new run with --out"):
        open_experiment(file)


@pytest.mark.long
@pytest.mark.parametrize("version", [1, 2])
def test_no_released_file_counts_as_edited(tmp_path, version):
    found = list(unpack(version, tmp_path).glob("*/*/job.yaml"))
    for file in found:
        job = open_experiment(file, out=tmp_path / "new").experiment.points()[0]
        assert job["task"] == read_yaml(file)["given"]["task"]
    assert len(found) > 10


@pytest.mark.long
def test_a_longer_run_keeps_what_was_built_on_it_and_repeats_tell(run, tmp_path):
    runs = tmp_path / "runs"
    run("job.yaml", before=functools.partial(*faults.pause_at(1))).ok()
    on_checkpoint = ("--config=model=runs/tiny/checkpoints/checkpoint-1", "--config=lora=true")
    run("job.yaml", *on_checkpoint, "--out", "runs/adapter").ok()
    run("job.yaml").ok()
    run("job.yaml", "--config=model=runs/tiny", "--out", "runs/on_top").ok()
    longer = run("job.yaml", "--config=training.max_steps=5", "--resume", "runs/tiny").ok()
    assert "checkpoint-1 stays beyond `save_total_limit`" in longer.stderr
    assert checkpoints(runs / "tiny") == ["checkpoint-1", "checkpoint-4", "checkpoint-5"]
    detllm("evaluate", "--model", "runs/adapter", "--data", "valid.jsonl", cwd=tmp_path).ok()

    assert "the original in" in run("runs/on_top/job.yaml", "--out", "runs/same").ok().stderr
    tiny.assert_same_run(runs / "same", runs / "on_top")
    change = "after step 2, training.max_steps was 2 and is now 5"
    assert change in run("runs/tiny/job.yaml", "--out", "runs/straight").ok().stderr
    shown = detllm("compare", "runs/tiny", "runs/straight", cwd=tmp_path).ok().stdout
    assert "length changed" in shown and "base (digest)" not in shown


@pytest.mark.long
def test_a_base_that_has_changed_is_refused_and_compare_shows_it(run, tmp_path):
    def evaluate(output):
        flags = ("--model", "./base", "--data", "valid.jsonl", "--output", output)
        detllm("evaluate", *flags, cwd=tmp_path).ok()

    search = (
        "--config=searcher.name=grid",
        "--config=training.seed={type: categorical, vals: [1]}",
    )
    run("job.yaml").ok()
    run("job.yaml", *search, "--out", "runs/search").ok()
    evaluate("before")
    change_weights(tmp_path / "base")
    evaluate("after")
    for name in ("tiny", "search"):
        run(f"runs/{name}/job.yaml", "--out", "again").refused("--config model.name=./base")
    run("runs/tiny/job.yaml", "--out", "again", "--config", "model.name=./base").ok()
    assert "base (digest)" in detllm("compare", "runs/tiny", "again", cwd=tmp_path).ok().stdout
    assert "model (digest)" in detllm("compare", "before", "after", cwd=tmp_path).ok().stdout


def test_rotation_spares_what_is_vital_and_searches_seldom(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = RunFolder(tmp_path / "runs/base")
    saved = [base.checkpoints / f"checkpoint-{step}" for step in range(1, 6)]
    for path in saved:
        path.mkdir(parents=True)

    def add_adapter(name, checkpoint):
        config = {"base_model_name_or_path": str(checkpoint)}
        files.write_json(tmp_path / "runs" / name / "adapter_config.json", config)

    add_adapter("adapter", saved[0])
    for name, checkpoint, state in (("begun", saved[1], {}), ("scored", saved[2], {"result": "a"})):
        write_job_file(tmp_path / "runs" / name, {}, {"model": str(checkpoint)})
        RunFolder(tmp_path / "runs" / name).update_state(**state)
    write_job_file(tmp_path / "runs/odd", {}, {}, hyperparameters={"model": "edited"})
    RunFolder(tmp_path / "runs/odd").update_state()

    clock = iter([0, 1, 99, 100, 101])  # The first search takes a second.
    monkeypatch.setattr(dependents, "time", type("Time", (), {"monotonic": clock.__next__}))
    spared = dependents.SparedCheckpoints(base)
    assert spared.find(keep=6) == [] and spared.find(keep=2) == saved[:2]
    add_adapter("later", saved[3])
    assert spared.find(keep=2) == saved[:2]
    assert spared.find(keep=2) == [*saved[:2], saved[3]]
