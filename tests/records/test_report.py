"""report.html, for a run and for a search."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from determined_llm.records.scores import score_cells
from tests.support import faults, tiny
from tests.support.processes import detllm

ATTACK = "<script>document.title='changed'</script><img src=x>"
SEARCH = (
    "searcher={name: adaptive_asha, metric: eval_loss, max_trials: 6, "
    "time_metric: batches, max_time: 6, divisor: 2}",
    "training.learning_rate={type: log, base: 10, minval: -4, maxval: -1}",
    "training.optim={type: categorical, vals: [adafactor, adamw_torch]}",
    "reproducibility.experiment_seed=1",
)


@pytest.fixture
def job(tmp_path):
    tiny.write_jsonl(tmp_path / "odd.jsonl", [{"prompt": ATTACK, "completion": "lamp"}])
    return (
        "data.validation=odd.jsonl",
        "samples=1",
        "evaluation.metrics=token_f1",
        "generation.max_new_tokens=4",
    )


def test_a_run_in_progress_and_finished(run, tmp_path, job):
    run("run", *job, fault=faults.pause_at(3)).ok()
    page = tmp_path / "run/report.html"
    page.unlink()
    assert detllm("report", tmp_path / "run").ok().stdout.strip() == str(page)
    assert "At step 3, 50% of the run" in page.read_text()
    run("run", *job).ok()
    for part in (
        "Resumed at step 3",
        "<b>perplexity",
        "<b>learning rate",
        "<b>tokens per second",
        "<b>token f1",
        "train.jsonl",
        "&lt;script&gt;",
        "global_batch_size: 5",
    ):
        assert part in page.read_text()
    assert "<script" not in page.read_text()
    detllm("report", tmp_path / "nowhere").refused("not a run folder")


def test_only_dropped_rows_are_called_dropped(run, tmp_path, model_dir):
    end = json.loads((model_dir / "tokenizer_config.json").read_text())["eos_token"]
    remarked = [{"prompt": f"what is {end} for {n}", "completion": "lamp"} for n in range(3)]
    cut = [{"prompt": "late order", "completion": "lamp", "finish_reason": "length"}]
    tiny.write_jsonl(tmp_path / "odd.jsonl", tiny.rows(30) + remarked + cut)
    finished = run("run", "data.train=odd.jsonl", "training.max_steps=1").ok()
    assert "3 of 34 rows spell a special token" in finished.stderr
    assert "columns not used" not in finished.stderr
    page = (tmp_path / "run/report.html").read_text()
    (row,) = re.findall(r"<tr><td>train</td>.*", page)
    dropped = re.findall(r"<td>(.*?)</td>", row)[-1]
    assert dropped == "1 marked `finish_reason: length`, so the reply is not whole"


def test_counts_are_whole_numbers_and_scores_are_not():
    metrics = {"eval_rows": 24.0, "eval_errors": 0.0, "eval_exact_match": 1.0}
    assert list(score_cells(metrics).values()) == ["24", "0", "1.0000"]


@pytest.mark.slow
def test_in_a_browser(run, tmp_path, job):
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    for fault in (faults.pause_at(3), None):
        run("run", *job, fault=fault).ok()
    run("search", *SEARCH).ok()
    expected = {"run": ATTACK, "search": "eval_loss against training.optim"}
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page()
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        for name, text in expected.items():
            page.goto((tmp_path / name / "report.html").as_uri())
            assert text in page.locator("body").inner_text() and page.title() == "tiny"
            assert page.locator("svg circle").count() > 5
            page.screenshot(
                path=Path(os.environ.get("DETLLM_SCREENSHOTS", tmp_path), f"{name}.png"),
                full_page=True,
            )
    assert requested == [(tmp_path / name / "report.html").as_uri() for name in expected]
