"""What commit 2cd3006 stored still opens, and its jobs still give its results."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from tests.released.write import INFER, JOBS
from tests.support import tiny
from tests.support.processes import detllm

NAMES = tiny.slow_except(["lora", "dpo", "prepared"], JOBS)
UNREPEATABLE = ("_second", "_runtime", "peak_memory_gb")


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


@pytest.mark.parametrize("name", NAMES)
def test_a_paused_run_resumes_on_the_stored_curves(stored, name):
    log = detllm("run", f"{name}.yaml", "--out", f"runs/{name}", cwd=stored).ok().stderr
    assert tiny.resumes(stored / "runs" / name) == [2]
    assert_stored_curves(stored, name)
    assert ("wrong labels" in log) == (name == "marked_turns")


def test_a_run_with_wrong_labels_keeps_them_over_two_pauses_but_not_over_an_edit(stored):
    resume = ("run", "marked_turns.yaml", "--out", "runs/marked_turns")
    detllm(*resume, cwd=stored, env={"DETLLM_PAUSE_AFTER": "2"}).ok()
    rows = (stored / "marked.jsonl").read_text()
    (stored / "marked.jsonl").write_text(rows.replace("broken box", "broken lamp"))
    detllm(*resume, cwd=stored).refused("training data")
    (stored / "marked.jsonl").write_text(rows)
    assert "wrong labels" in detllm(*resume, cwd=stored).ok().stderr
    assert tiny.resumes(stored / "runs" / "marked_turns") == [2, 4]
    assert_stored_curves(stored, "marked_turns")
    shown = detllm("data", "marked_turns.yaml", cwd=stored).ok().stdout
    assert "broken box" in shown and "⟦broken box" not in shown


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in JOBS if name != "marked_turns"])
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
