"""`detllm run RUN/job.yaml`, and what `detllm compare` says of different rows."""

import json
import shutil

import pytest

import determined_llm
from determined_llm.config.experiment import load_experiment
from determined_llm.local.repeating import note_launch, open_experiment
from determined_llm.records.comparison import compare
from determined_llm.records.job_file import read_job_file, write_job_file
from determined_llm.records.run_folder import SCORED_JOB_FILE, SCORES_FILE, RunFolder
from determined_llm.storage import checksums, files
from determined_llm.utils.errors import UserError
from determined_llm.utils.trees import to_yaml
from tests.local.test_cleaning import contents, unpack
from tests.local.test_search import RATES
from tests.support import tiny
from tests.support.processes import detllm


@pytest.fixture
def project(tmp_path, model_dir):
    """A folder whose job names all its files by relative paths."""
    folder = tmp_path / "project"
    shutil.copytree(model_dir, folder / "base")
    job = tiny.job(folder, "./base", data={"train": "train.jsonl", "validation": "valid.jsonl"})
    del job["global_batch_size"]
    job["training"] = {"learning_rate": 1e-2, "max_steps": 2, "per_device_train_batch_size": 2}
    variables = {"environment_variables": ["COLOUR=blue", "MY_TOKEN=hf_private"]}
    tiny.write_experiment(folder / "train.yaml", job, environment=variables)
    return folder


def repeat(run, out, *flags):
    """Repeats a run from another folder, with `--out` relative to that."""
    return detllm("run", run / "job.yaml", "--out", out.name, *flags, cwd=out.parent)


def test_a_run_repeats_from_any_folder(project, tmp_path):
    detllm("run", "train.yaml", "--out", tmp_path / "far/away", cwd=project).ok()
    first = tmp_path / "far/away"
    assert "MY_TOKEN, which was not stored" in repeat(first, tmp_path / "again").ok().stderr
    tiny.assert_same_run(tmp_path / "again", first)
    assert read_job_file(tmp_path / "again")["given"] == read_job_file(first)["given"]
    assert not any(b"hf_private" in content for content in contents(first).values())
    assert not any(b"blue" in (first / "model" / name).read_bytes() for name in ["job.yaml"])
    opened = open_experiment(first / "model/job.yaml", out=tmp_path / "new")
    assert opened.experiment.environment("cpu") == {"COLOUR": "blue"}
    assert open_experiment(first / "job.yaml").out == first


@pytest.mark.slow
def test_a_step_keeps_its_size_on_other_slots_and_compare_tells_other_rows(project, tmp_path):
    detllm("run", "train.yaml", "--slots", 2, cwd=project).ok()
    first = project / "runs/tiny"
    # The file asks for one slot. Looking at the finished run must not change what is repeated.
    assert "finished already" in detllm("run", "train.yaml", cwd=project).ok().stderr
    assert open_experiment(first / "job.yaml", out=tmp_path / "new").experiment.slots == 2
    repeat(first, tmp_path / "one", "--slots", 1).ok()
    assert tiny.curve(tmp_path / "one", name="tokens") == tiny.curve(first, name="tokens")
    assert "finished already" in detllm("run", first / "job.yaml", "--slots", 1).ok().stderr

    # Another template gives the same rows other tokens.
    template = tiny.CHATML.replace("{{ m.content }}", " {{ m.content }}")
    (project / "other.jinja").write_text(template)
    repeat(
        first, tmp_path / "same", "--slots", 1, "--config", "data.chat_template=other.jinja"
    ).ok()
    assert "different rows" not in detllm("compare", first, tmp_path / "same").ok().stdout
    tiny.write_jsonl(project / "valid.jsonl", tiny.rows(5, seed=2))
    repeat(first, tmp_path / "other", "--slots", 1).ok()
    shown = detllm("compare", first, "same", "other", cwd=tmp_path).ok().stdout
    assert "validated on different rows" in shown
    assert [line[-5:] for line in map(str.strip, shown.splitlines()) if " set " in line] == [
        "set 1", "set 1", "set 2",
    ]  # fmt: skip
    assert "validated on different rows" in (tmp_path / "compare.html").read_text()


FEW_TOKENS = {"max_new_tokens": 2}
OTHER_TASKS = {
    "infer": {"input": "valid.jsonl", "generation": FEW_TOKENS, "output": "answers.csv"},
    "evaluate": {"input": "valid.jsonl", "output": "scores"},
    "export": {"output": "exported"},
    "prepare": {"data": {"train": "train.jsonl"}},
    "tokenizer": {"data": {"train": "train.jsonl"}, "tokenizer": {"vocab_size": 300}},
    "curate": {"input": "train.jsonl", "output": "clean.jsonl"},
}


@pytest.mark.slow
@pytest.mark.parametrize("task", OTHER_TASKS)
def test_every_task_repeats_into_its_new_folder(project, tmp_path, task):
    model = {} if task in ("tokenizer", "curate") else {"model": "./base"}
    job = {"task": task, **model, **OTHER_TASKS[task]}
    (project / "job.yaml").write_text(to_yaml({"hyperparameters": job}))
    detllm("run", "job.yaml", cwd=project).ok()
    before = contents(project)
    repeat(project / "runs/job", tmp_path / "again").ok()
    assert contents(project) == before
    first, second = (
        tmp_path / RunFolder(run).result() for run in (project / "runs/job", tmp_path / "again")
    )
    assert second.is_relative_to(tmp_path / "again")
    if first.is_file():
        assert first.read_bytes() == second.read_bytes()
    else:
        assert contents(first).keys() == contents(second).keys()
        compared = [
            name
            for name in contents(first)
            if name.endswith((".jsonl", ".safetensors", ".arrow", "tokenizer.json"))
        ]
        assert compared and all(contents(first)[n] == contents(second)[n] for n in compared)


@pytest.mark.long
def test_a_pipeline_a_search_and_a_trial_repeat(project, tmp_path):
    search = {"searcher": {"name": "random", "metric": "eval_loss", "max_trials": 2}}
    stages = [
        {"name": "tune", "config": "train.yaml", "set": search | {"training.learning_rate": RATES}},
        {"name": "more", "config": "train.yaml", "set": {"model": "${tune}"}},
    ]
    pipeline = {"hyperparameters": {"task": "pipeline", "stages": stages}}
    (project / "all.yaml").write_text(to_yaml(pipeline))
    detllm("run", "all.yaml", cwd=project).ok()
    stage = RunFolder(project / "runs/all").stage
    repeat(stage("tune").root, tmp_path / "search").ok()
    for number in (1, 2):
        tiny.assert_same_run(tmp_path / f"search/trials/{number}", stage("tune").trial(number).root)
    for name, first in (("trial", stage("tune").trial(2)), ("stage", stage("more"))):
        repeat(first.root, tmp_path / name).ok()
        tiny.assert_same_run(tmp_path / name, first.root)
    assert "Stage more has finished" in repeat(project / "runs/all", tmp_path / "all").ok().stderr


@pytest.mark.slow
def test_a_script_repeats_and_evaluations_of_other_rows_are_told(project, tmp_path):
    (project / "own.py").write_text(
        "import os, sys, determined_llm\n"
        "print(sys.argv[1:], os.environ['COLOUR'], determined_llm.hyperparameters())\n"
    )
    variables = {"environment_variables": ["COLOUR=blue"]}
    for name, flags in (("open", "--max-tokens 3"), ("secret", "--api-key abc")):
        entrypoint = f"python3 own.py {flags}"
        file = project / f"{name}.yaml"
        tiny.write_experiment(file, {"a": 1}, entrypoint=entrypoint, environment=variables)
        detllm("run", file, "--out", name, cwd=project).ok()
    assert "'3'] blue {'a': 1}" in repeat(project / "open", tmp_path / "again").ok().stdout
    repeat(project / "secret", tmp_path / "never").refused("whose command was not stored")

    for name, data in (("a", "valid"), ("b", "valid"), ("c", "train")):
        flags = ("--model", "./base", "--data", f"{data}.jsonl", "--output", name)
        detllm("evaluate", *flags, cwd=project).ok()
    assert "different rows" not in detllm("compare", "a", "b", cwd=project).ok().stdout
    assert "scored on different rows" in detllm("compare", "a", "c", cwd=project).ok().stdout


@pytest.mark.long
@pytest.mark.parametrize(
    ("version", "notice"),
    [(1, "runs/dpo has no record of its validation rows"), (2, "validated on different rows")],
)
def test_a_released_runs_file_repeats(tmp_path, version, notice):
    stored = unpack(version, tmp_path / "stored")
    repeat(stored / "runs/lora", tmp_path / "again").ok()
    curve = json.loads((stored / "curves.json").read_text())["lora"]["training"]
    expected = [(step, pytest.approx(metrics["loss"], rel=1e-4)) for step, metrics in curve]
    assert tiny.curve(tmp_path / "again") == expected
    compared = detllm("compare", "again", stored / "runs/dpo", cwd=tmp_path).ok()
    assert notice in compared.stdout + compared.stderr


def test_a_hub_model_keeps_its_commit_unless_another_is_named(tmp_path):
    given = {"task": "sft", "model": "a/b", "lora": {"init": {"type": "x"}}}
    resolved = {"model": {"name": "a/b"}, "global_batch_size": 16}
    write_job_file(tmp_path, {}, given, hyperparameters=resolved, hub_commits={"a/b": "abc"})

    def job(*overrides):
        opened = open_experiment(tmp_path / "job.yaml", overrides, tmp_path / "new")
        return opened.experiment.points()[0]

    pinned = {"model": {"name": "a/b", "revision": "abc"}, "global_batch_size": 16}
    assert job() == given | pinned
    other = job("model.name=c/d", "global_batch_size=4")
    assert other == given | {"model": {"name": "c/d"}, "global_batch_size": 4}
    (tmp_path / "job.yaml").write_text("format_version: 9\ngiven: {}")
    with pytest.raises(UserError, match="Upgrade"):
        determined_llm.run(tmp_path / "job.yaml")


def test_a_launch_keeps_the_storages_address_and_no_secret(tmp_path):
    public = ["COLOUR=blue", "AUTHOR=me", "HF_ENDPOINT=http://hub.test/auth"]
    secret = ["AUTH=hush", "HEADER=Bearer hush", "ROWS=https://a.test/b?sig=hush", "DB_PWD=hush"]
    storage = {"type": "s3", "bucket": "auth-logs", "endpoint_url": "http://store.test"}
    file = tiny.write_experiment(
        tmp_path / "train.yaml",
        {"task": "sft"},
        environment={"environment_variables": public + secret},
        checkpoint_storage=storage | {"access_key": "hush", "secret_key": "hush"},
    )
    run = RunFolder(tmp_path / "run")
    note_launch(run, load_experiment(file), slots=None)
    write_job_file(run.root, {}, {"task": "sft"})
    assert not any(b"hush" in content for content in contents(run.root).values())
    opened = open_experiment(run.job, ["checkpoint_storage.access_key=mine"], tmp_path / "new")
    assert opened.experiment.section("environment") == {"environment_variables": public}
    assert opened.experiment.section("checkpoint_storage") == storage | {"access_key": "mine"}
    names = ["AUTH", "HEADER", "ROWS", "DB_PWD", "checkpoint_storage.secret_key"]
    assert opened.unset_secrets == names


def test_a_trial_does_not_go_on_inside_its_search(tmp_path):
    trial = RunFolder(tmp_path).trial(1)
    trial.update_state(hparams={"task": "sft"}, outcome="stopped")
    write_job_file(trial.root, {}, {"task": "sft"})
    assert open_experiment(trial.job).out is None


@pytest.mark.parametrize(
    ("second", "differs"),
    [({"split": "test"}, False), ({"split": "test[:9]"}, True), ({"pictures (digest)": "b"}, True)],
)
def test_scores_of_one_file_may_be_of_other_rows(tmp_path, capsys, second, differs):
    for name, changes in (("a", {}), ("b", second)):
        source = {"content (digest)": "a", "split": None} | changes
        manifest = tmp_path / name / "windows.jsonl.parts/job.json"
        checksums.write_stored(manifest, {"job": {"input": source}})
        files.write_json(tmp_path / name / SCORED_JOB_FILE, {"task": "evaluate"})
        files.write_json(tmp_path / name / SCORES_FILE, {"model": name, "loss": 1.0})
    compare([tmp_path / "a", tmp_path / "b"], tmp_path / "compare.html")
    assert ("scored on different rows" in capsys.readouterr().out) == differs
