"""What commit 0eef39b stored still opens. A paused run goes on, with today's rows."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from determined_llm.utils.trees import read_yaml
from tests.released.test_version1 import assert_stored_curves
from tests.released.write import INFER
from tests.released.write_version2 import EVALUATE, OTHER_ROWS, SAME_ROWS
from tests.support import tiny
from tests.support.processes import detllm


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("version2")
    with tarfile.open(Path(__file__).with_name("version2.tar.xz")) as stream:
        stream.extractall(folder, filter="data")
    return folder


@pytest.fixture
def stored(archive, tmp_path):
    return shutil.copytree(archive, tmp_path / "stored")


def resume(stored, name, **options):
    return detllm("run", f"{name}.yaml", "--out", f"runs/{name}", cwd=stored, **options)


def saved_labels(model):
    return AutoTokenizer.from_pretrained(model).init_kwargs.get("detllm_prompt", {}).get("labels")


@pytest.mark.parametrize("name", tiny.slow_except(["sft", "grpo", "overlong"], SAME_ROWS))
def test_a_paused_run_whose_rows_are_the_same_ends_on_the_stored_curves(stored, name):
    for path in stored.glob("*.jsonl"):  # Where the tokens prove a file unchanged, no date counts.
        path.touch()
    log = resume(stored, name).ok().stderr
    assert "From step 2 it goes on with today's training rows, which are the same." in log
    assert tiny.resumes(stored / "runs" / name) == [2]
    assert_stored_curves(stored, name)


@pytest.mark.parametrize("name", tiny.slow_except(["shared_prompts"], OTHER_ROWS))
def test_a_paused_run_whose_rows_were_wrong_goes_on_with_todays(stored, name):
    run = stored / "runs" / name
    said = "From step 2 it goes on with today's rows, which are read, labelled or split differently"
    assert said in resume(stored, name, env={"DETLLM_PAUSE_AFTER": "2"}).ok().stderr
    resume(stored, name).ok()
    assert tiny.resumes(run) == [2, 4]
    assert said.replace("'", "&#39;") in (run / "report.html").read_text()
    # The steps after the pause hold the examples that a new run's do, and those before are kept.
    detllm("run", f"{name}.yaml", "--out", "new", cwd=stored).ok()
    ours, new = (dict(tiny.curve(each, name="tokens")) for each in (run, stored / "new"))
    steps = (3, 4, 5, 6)
    assert [ours[n] - ours[n - 1] for n in steps] == [new[n] - new[n - 1] for n in steps]
    earlier = json.loads((stored / "curves.json").read_text())[name]["training"]
    assert tiny.curve(run)[:2] == [(step, metrics["loss"]) for step, metrics in earlier[:2]]
    described, fresh = (read_yaml(each / "job.yaml")["data"] for each in (run, stored / "new"))
    assert described["train"] == fresh["train"]
    assert described["validation"][0]["length"] == fresh["validation"][0]["length"]


@pytest.mark.slow
def test_a_changed_split_forgets_the_best_and_remembers_what_was_seen(stored):
    resume(stored, "shared_prompts").ok()
    run = stored / "runs/shared_prompts"
    assert json.loads((run / "run.json").read_text())["model_step"] > 2
    assert tiny.metric_rows(run, "validation")[-1][1]["eval_rows_in_training"] == 3


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("shared_prompts", "shared.jsonl"),
        ("grpo", "rewards.py"),
        pytest.param("sft", "train.jsonl", marks=pytest.mark.slow),
        pytest.param("folder", "splits/train.jsonl", marks=pytest.mark.slow),
    ],
)
def test_a_paused_run_whose_file_was_edited_is_refused(stored, name, file):
    path = stored / file
    path.write_text(path.read_text().replace("lamp", "tent").replace("len(set", "len(list"))
    resume(stored, name).refused(file, "has changed since")


@pytest.mark.slow
def test_a_file_with_an_old_date_and_other_rows_is_refused(stored):
    path, date = stored / "shared.jsonl", (stored / "shared.jsonl").stat().st_mtime
    path.write_text("".join(path.read_text().splitlines(keepends=True)[1:]))
    os.utime(path, (date, date))
    resume(stored, "shared_prompts").refused("had 60 rows, and has 59")


def test_replies_that_were_saved_as_labels_do_not_reach_an_export(stored):
    assert "account 7000" in saved_labels(stored / "finished/private/model")
    for source, folder in (("finished/private", "from_run"), ("exported", "from_export")):
        detllm("export", source, "--to", folder, cwd=stored).ok()
        assert not any(b"account 70" in path.read_bytes() for path in (stored / folder).iterdir())
    detllm("export", "finished/labels", "--to", "classifier", cwd=stored).ok()
    assert saved_labels(stored / "classifier") == sorted(tiny.WORDS[:3])


@pytest.mark.slow
def test_they_do_not_reach_a_model_that_is_pretrained_on_top(stored):
    job = ("pretrain.yaml", "--config", "model=finished/private", "--out", "more")
    detllm("run", *job, cwd=stored).ok()
    assert saved_labels(stored / "more/model") is None


def test_an_adapter_keeps_its_base_and_its_ancestors_rows(stored):
    def scores(data):
        command = ("evaluate", "--model", "finished/on_top", "--data", data, "--json")
        return detllm(*command, cwd=stored)

    before = json.loads(scores("labels.jsonl").ok().stdout)
    assert before["rows_in_training"] == 40
    longer = ("--config", "training.max_steps=4", "--resume", "finished/labels")
    detllm("run", "labels.yaml", "--out", "finished/labels", *longer, cwd=stored).ok()
    assert read_yaml(stored / "finished/labels/model/job.yaml")["results"][-1]["step"] == 4
    assert json.loads(scores("labels.jsonl").ok().stdout)["loss"] == before["loss"]
    shutil.rmtree(next(stored.glob("finished/labels/superseded-*")))
    scores("labels.jsonl").refused("was trained on other weights")


@pytest.mark.slow
def test_an_export_is_not_taken_for_one_that_saw_nothing(stored):
    scored = ("evaluate", "--model", "exported", "--data", "private.jsonl", "--json")
    assert json.loads(detllm(*scored, cwd=stored).ok().stdout)["rows_unchecked"] == 40


@pytest.mark.slow
def test_a_tuned_model_is_compared_only_with_the_base_that_it_began_with(stored):
    checkpoint = "runs/kto/checkpoints/checkpoint-2"  # Plain fine-tuning noted no digest.
    compared = ("--model", checkpoint, "--data", "valid.jsonl", "--against", "base")
    detllm("evaluate", *compared, cwd=stored).ok()
    tiny.save_model(stored / "base", initializer_range=0.5)
    detllm("evaluate", *compared, cwd=stored).refused("base has changed since training began")


def test_paused_inference_and_finished_scores_keep_their_rows(stored):
    assert "Resuming: 2 of 5" in detllm(*INFER, "--output", "paused.jsonl", cwd=stored).ok().stderr
    assert (stored / "paused.jsonl").read_text() == (stored / "answers.jsonl").read_text()
    expected = json.loads((stored / "printed_scores.json").read_text())
    again = detllm(*EVALUATE, "--output", "scores", cwd=stored).ok()
    assert "rows/s" not in again.stderr
    assert json.loads(again.stdout)["perplexity"] == expected["perplexity"]
