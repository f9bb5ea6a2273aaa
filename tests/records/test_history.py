"""What a checkpoint holds of the metrics so far, and what that costs."""

import functools
import json
import random
import shutil

import pytest

from determined_llm.callback import session
from determined_llm.records import history, run_folder
from determined_llm.records.history import History, mend_metrics, restore_history
from determined_llm.records.run_folder import CheckpointRecord, RunFolder
from determined_llm.storage import checksums, files
from tests.support import faults, tiny


def log_steps(folder, steps, seed=0):
    rng = random.Random(seed)
    for step in steps:
        folder.append_metrics("training", step, {"loss": rng.random()})
        if step % 3 == 0:
            folder.append_metrics("validation", step, {"eval_loss": rng.random()})


def commit(kept, folder, step):
    checkpoint = folder.checkpoints / folder.checkpoint_name(step)
    checkpoint.mkdir(parents=True)
    record = CheckpointRecord(
        step=step, owner="local", finished=False, settings={}, length={}, tokens=0,
        unlogged_loss=0, last_logged_step=step, previous=None, best=None,
    )  # fmt: skip
    kept.save(checkpoint, record)
    record.files = files.file_sizes(checkpoint)
    record.checksums = checksums.hash_files(checkpoint, record.files)
    record.write(checkpoint)
    return checkpoint


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "MOST_SPACED_ROWS", 10)
    (tmp_path / "run").mkdir()
    return RunFolder(tmp_path / "run")


def test_a_checkpoint_reads_only_new_lines_and_holds_a_bounded_number(folder, monkeypatch):
    kept = History(folder, keeps_spare=True)
    log_steps(folder, range(1, 901))
    commit(kept, folder, 900)
    log_steps(folder, range(901, 904))
    parsed = []
    parse = history.parse_metrics_line
    monkeypatch.setattr(history, "parse_metrics_line", lambda x: parsed.append(x) or parse(x))
    checkpoint = commit(kept, folder, 903)
    assert len(parsed) == 4 and not (checkpoint / "metrics.jsonl").exists()

    elsewhere = RunFolder(folder.root.with_name("container"))
    elsewhere.root.mkdir()
    restore_history(elsewhere, checkpoint)
    whole, thinned = folder.read_metrics(), elsewhere.read_metrics()
    assert RunFolder(checkpoint).read_metrics() == thinned  # For `report` and `compare`.
    assert [row for row in whole if row in thinned] == thinned and len(thinned) <= 24
    steps = [row["step"] for row in thinned if row["group"] == "training"]
    assert steps == [1, *range(128, 903, 128), 903]
    validations = [row for row in whole if row["group"] == "validation"]
    best = min(validations, key=lambda row: row["metrics"]["eval_loss"])
    assert all(row in thinned for row in (validations[0], best, validations[-1]))


@pytest.mark.parametrize("seed", range(6))
def test_damaged_metrics_come_back_whole_over_resumes(folder, seed):
    rng = random.Random(seed)
    step = 0
    for _ in range(4):
        kept = History(folder, keeps_spare=True)
        kept.go_on_from(step or None)
        for _ in range(rng.randint(1, 3)):
            steps = range(step + 1, step + rng.randint(2, 9))
            log_steps(folder, steps, seed)
            step = steps[-1]
            checkpoint = commit(kept, folder, step)
        saved = folder.metrics.read_bytes()
        log_steps(folder, [step + 1])  # A kill came before the next checkpoint.
        damaged = bytearray(folder.metrics.read_bytes())
        damaged[rng.randrange(len(saved))] ^= 1
        folder.metrics.write_bytes(damaged)
        mend_metrics(folder, checkpoint)
        assert folder.metrics.read_bytes() == saved
    assert CheckpointRecord.read(checkpoint).metrics_so_far


def test_without_its_spare_a_run_falls_back_on_the_thinned_copy(folder):
    log_steps(folder, range(1, 50))
    checkpoint = commit(History(folder, keeps_spare=True), folder, 49)
    whole = folder.read_metrics()
    folder.metrics.unlink()
    (folder.root / history.SPARE_METRICS_FILE).unlink()
    mend_metrics(folder, checkpoint)
    assert folder.read_metrics()[-1] == whole[-1]


def shorten_histories(journal):
    """Let 4 rows be long, and note each time that all of the run's metrics are read."""
    history.MOST_SPACED_ROWS = 4
    session._LOG_ENTRIES_OF_A_JOB = 2
    original = run_folder.RunFolder.read_metrics

    def read_metrics(self):
        if self.metrics.parent == self.root:
            with journal.open("a") as stream:
                stream.write(f"{len(original(self))}\n")
        return original(self)

    run_folder.RunFolder.read_metrics = read_metrics


@pytest.mark.slow
def test_a_long_job_resumes_exactly_and_no_checkpoint_reads_all_metrics(run, tmp_path):
    settings = ("training.max_steps=24", "training.logging_steps=1", "training.save_steps=4")
    short = (shorten_histories, tmp_path / "journal")
    run("unbroken", *settings).ok()
    run("run", *settings, fault=(faults.together, short, faults.pause_at(13))).ok()
    metrics = tmp_path / "run/metrics.jsonl"
    metrics.write_text(metrics.read_text().replace('"loss": ', '"loss": 1', 1))
    shutil.copytree(tmp_path / "run", tmp_path / "source")
    (tmp_path / "journal").unlink()
    assert "is restored from" in run("run", *settings, fault=short).ok().stderr
    tiny.assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    # Once to resume, and once for the final report.
    assert len((tmp_path / "journal").read_text().split()) == 2
    last = tmp_path / "run/checkpoints/checkpoint-24"
    assert len(json.loads((last / "trainer_state.json").read_text())["log_history"]) <= 5
    assert len((last / history.THINNED_FILE).read_text().splitlines()) < 24

    resume = functools.partial(run, "other", *settings, flags=("--resume", tmp_path / "source"))
    resume(fault=short).ok()
    tiny.assert_same_run(tmp_path / "other", tmp_path / "unbroken")
