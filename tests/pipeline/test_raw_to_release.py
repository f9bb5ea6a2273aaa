"""The recipe that goes from raw rows to an export, by the commands of its page in the manual."""

import json

import pytest
from transformers import AutoModelForCausalLM

from determined_llm.records.run_folder import RunFolder
from determined_llm.utils.trees import read_yaml, to_yaml
from tests.pipeline import shrunk
from tests.support import tiny
from tests.support.processes import detllm
from tests.support.walks import follow
from tests.tasks.test_infer import read

PAGE = (tiny.ROOT / "docs/rejection-sampling.md").read_text()


def shorten(folder, model):
    config = shrunk.raw_to_release(folder, str(model), read_yaml(folder / "const.yaml"))
    shrunk.stage(config, "clean")["set"]["output"] = "clean.jsonl"
    (folder / "const.yaml").write_text(to_yaml(config))


@pytest.mark.slow
def test_raw_rows_become_a_release_and_only_a_changed_stage_runs_again(tmp_path, model_dir):
    said = follow(PAGE, tmp_path, model_dir, shorten=shorten)
    folder = tmp_path / "sums"
    run = RunFolder(folder / "runs/sums-release")
    assert "${clean} is not checked, as the stage clean makes it" in said
    dropped = [line["reason"] for line in read(folder / "clean.dropped.jsonl")]
    assert dropped == ["copy", "copy", "leak", "empty"]
    taught = read(run.stage("teach").root / "curated.jsonl")
    assert [row["messages"][-1]["content"] for row in taught] == ["It is 3.", "It is 7."] * 5
    assert "low reward" in run.stage("teach").report.read_text()
    trained_on = read_yaml(run.stage("tune").job)["given"]["data"]["train"]
    assert trained_on == str(run.stage("teach").root / "curated.jsonl")
    assert "rows_in_training" not in json.loads(
        (run.stage("score").root / "scores.json").read_text()
    )
    assert AutoModelForCausalLM.from_pretrained(run.stage("publish").root / "export")

    # With another test set a further row is a leak, so the teacher's gate stops the release.
    tiny.write_jsonl(folder / "test_sums.jsonl", read(folder / "raw_sums.jsonl")[2:3] * 2)
    tiny.write_jsonl(folder / "raw_sums.jsonl", read(folder / "raw_sums.jsonl")[:12])
    stopped = detllm("run", "const.yaml", cwd=folder)
    assert stopped.status == 1 and "outputs is 9, below the minimum of 10" in stopped.stderr
    assert "Not run: tune, score, publish." in stopped.stderr
    aside = {path.name for path in (run.root / "superseded/clean-1/output").iterdir()}
    assert aside == {"clean.jsonl", "clean.jsonl.parts", "clean.dropped.jsonl", "clean.report.html"}


@pytest.mark.slow
@pytest.mark.long
def test_the_recipe_passes_its_gates_as_it_stands(tmp_path):
    follow(PAGE, tmp_path, None, shorten=lambda *_: None)
    metrics = RunFolder(tmp_path / "sums/runs/sums-release").final_metrics()
    assert (metrics["clean/rows"], metrics["clean/outputs"]) == (116, 96)
    assert metrics["stages"] == 5
