"""What commit 2cd3006 stored still opens, and its jobs still give its results."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from determined_llm.utils.trees import read_yaml
from tests.released.write import INFER, JOBS
from tests.support import tiny
from tests.support.processes import detllm

SAME_ROWS = [name for name in JOBS if name != "marked_turns"]
UNREPEATABLE = ("_second", "_runtime", "peak_memory_gb", "mfu")


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(Path(__file__).with_name("version1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def assert_stored_curves(stored, name):
    for group, rows in json.loads((stored / "curves.json").read_text())[name].items():
        ours = dict(tiny.metric_rows(stored / "runs" / name, group))
        assert list(ours) == [step for step, _ in rows]
        for step, metrics in rows:
            expected = {k: v for k, v in metrics.items() if not k.endswith(UNREPEATABLE)}
            actual = {key: ours[step][key] for key in expected}
            assert actual == pytest.approx(expected, rel=1e-4, abs=1e-4), f"{group}, step {step}"


@pytest.mark.parametrize("name", tiny.slow_except(["lora", "dpo", "prepared"], SAME_ROWS))
def test_a_paused_run_resumes_on_the_stored_curves(stored, name):
    log = detllm("run", f"{name}.yaml", "--out", f"runs/{name}", cwd=stored).ok().stderr
    assert tiny.resumes(stored / "runs" / name) == [2]
    assert_stored_curves(stored, name)
    assert "From step 2 it goes on with today's training rows, which are the same." in log


def test_a_run_with_wrong_labels_goes_on_with_the_right_ones(stored):
    resume = ("run", "marked_turns.yaml", "--out", "runs/marked_turns")
    log = detllm(*resume, cwd=stored, env={"DETLLM_PAUSE_AFTER": "2"}).ok().stderr
    assert "From step 2 it goes on with today's rows, which are read, labelled or split" in log
    rows = (stored / "marked.jsonl").read_text()
    (stored / "marked.jsonl").write_text(rows.replace("broken box", "broken lamp"))
    detllm(*resume, cwd=stored).refused("training data")
    (stored / "marked.jsonl").write_text(rows)
    detllm(*resume, cwd=stored).ok()
    run = stored / "runs" / "marked_turns"
    assert tiny.resumes(run) == [2, 4]
    # Of each row, only the last reply and its end token are learned now.
    tokenizer = tiny.tokenizer()
    replies = [json.loads(row)["messages"][-1]["content"] for row in rows.splitlines()]
    expected = sum(len(tokenizer.encode(reply)) + 1 for reply in replies)
    assert read_yaml(run / "job.yaml")["data"]["train"][0]["labelled_tokens"] == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", SAME_ROWS)
def test_a_new_run_reproduces_the_stored_curves(stored, name):
    shutil.rmtree(stored / "runs")
    detllm("run", f"{name}.yaml", "--out", f"runs/{name}", cwd=stored).ok()
    assert_stored_curves(stored, name)


def test_paused_inference_keeps_its_parts(stored):
    parts = sorted(stored.glob("paused.jsonl.parts/rows/*.jsonl"))
    assert 0 < len(parts) < 5
    # A changed part shows that its row is taken from there, and not answered again.
    record = json.loads(parts[0].read_text())
    record["out"]["completion"] = "kept"
    tiny.write_jsonl(parts[0], [record])
    resumed = detllm(*INFER, "--output", "paused.jsonl", cwd=stored).ok()
    assert "keeps rows from an earlier release" in resumed.stderr
    ours, expected = (
        [json.loads(line)["completion"] for line in (stored / name).read_text().splitlines()]
        for name in ("paused.jsonl", "answers.jsonl")
    )
    assert ours == ["kept", *expected[1:]]


def test_paused_inference_answers_again_where_the_rows_were_read_otherwise(stored):
    part = min(stored.glob("paused.jsonl.parts/rows/*.jsonl"))
    record = json.loads(part.read_text())
    record["out"] |= {"prompt": "a row that today's readers do not find", "completion": "kept"}
    tiny.write_jsonl(part, [record])
    assert "run again" in detllm(*INFER, "--output", "paused.jsonl", cwd=stored).ok().stderr
    assert "kept" not in (stored / "paused.jsonl").read_text()
