"""Searches on a real master, and the two surprises of its searcher that ours works around."""

import collections

import pytest

from determined_llm.config.search import SearchSpace
from determined_llm.records.run_folder import WORST_SCORE
from determined_llm.utils.trees import flatten, read_yaml
from tests.support import tiny
from tests.support.processes import detllm

pytestmark = pytest.mark.cluster

PROBE = """
import time
import determined as det
from determined.common.api import bindings

with det.core.init(tensorboard_mode=det.core.TensorboardMode.MANUAL) as core:
    if core.info.trial.hparams["invalid"]:
        raise det.InvalidHP("probe")
    core.train.report_validation_metrics(1, {"loss": 1, "batches": 1})
    time.sleep(5)
    state = bindings.get_GetTrial(core._session, trialId=core.info.trial.trial_id).trial.state
    print("probe:", state.name, core.preempt.should_preempt())
"""


def trials_of(experiment):
    return experiment.cluster.get(f"experiments/{experiment.id}/trials")["trials"]


def run_search(cluster, searcher, job, entrypoint="python3 -m determined_llm.worker"):
    file = cluster.tiny_file(searcher=searcher, hyperparameters=job, entrypoint=entrypoint)
    return cluster.create(file).wait()


def test_a_stop_sends_no_signal_and_invalid_hyperparameters_get_no_replacement(real_cluster):
    (real_cluster.context / "probe.py").write_text(PROBE)
    asha = {"name": "async_halving", "metric": "loss", "max_trials": 1, "num_rungs": 1}
    asha |= {"time_metric": "batches", "max_time": 1}
    stopped = run_search(real_cluster, asha, {"invalid": False}, "python3 probe.py")
    assert "probe: STOPPING_COMPLETED False" in stopped.log()

    random = {"name": "random", "metric": "loss", "max_trials": 2}
    invalid = run_search(real_cluster, random, {"invalid": True}, "python3 probe.py")
    assert [trial["state"] for trial in trials_of(invalid)] == ["STATE_COMPLETED"] * 2


def test_asha_survives_divergence_and_really_stops_trials(real_cluster, shared_data, tmp_path):
    text = (shared_data / "tiny_shakespeare.txt").read_text()[:200_000]
    (real_cluster.context / "plays.txt").write_text(text)
    rates = [1e30, 1e30, 1e30, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1]
    job = {
        "task": "pretrain",
        "global_batch_size": 8,
        "model": {"name": "tiny"},
        "data": {"train": "plays.txt", "max_length": 64, "holdout": 0.01},
        "training": {
            "learning_rate": {"type": "categorical", "vals": rates},
            "weight_decay": {"type": "double", "minval": 0, "maxval": 0.3},
            "max_steps": 64,
        },
    }
    searcher = read_yaml(tiny.ROOT / "searchers" / "adaptive_asha.yaml")["searcher"]
    experiment = run_search(
        real_cluster, searcher | {"max_time": 64, "max_concurrent_trials": 2}, job
    )

    trials = trials_of(experiment)
    assert [trial["state"] for trial in trials] == ["STATE_COMPLETED"] * 16
    steps = [trial["totalBatchesProcessed"] for trial in trials]
    print(f"steps: {sorted(steps)}, {sum(steps) / (16 * 64):.0%} of 16 full trials")
    absurd = [t for t in trials if t["hparams"]["training"]["learning_rate"] > 1]
    assert absurd and sum(steps) <= 0.45 * 16 * 64
    for trial in trials:
        score = trial["latestValidation"]["metrics"]["avgMetrics"]["eval_loss"]
        assert (score == WORST_SCORE) == (trial in absurd)
        if trial not in absurd:
            saved = real_cluster.get(f"trials/{trial['id']}/checkpoints")["checkpoints"]
            last = max(checkpoint["metadata"]["steps_completed"] for checkpoint in saved)
            assert last == trial["totalBatchesProcessed"] and last in (4, 16, 64)

    options = {"env": real_cluster.variables, "cwd": real_cluster.context}
    table = detllm("best", experiment.id, "--out", tmp_path / "best.yaml", **options).ok().stdout
    print(table)
    rows = [line.split() for line in table.splitlines()[1:]]
    assert collections.Counter(row[1] for row in rows).keys() == {
        "completed",
        "stopped",
        "diverged",
    }
    again = (
        "--config",
        f"model.name=experiment:{experiment.id}",
        "--config",
        "training.max_steps=1",
    )
    detllm("run", tmp_path / "best.yaml", "--out", tmp_path / "next", *again, **options).ok()
    start = tiny.curve(tmp_path / "next", "validation", "eval_loss")[0][1]
    assert start == pytest.approx(float(rows[0][3]), abs=1e-4)


def test_random_search_goes_on_past_impossible_trials(real_cluster):
    job = {"task": "sft", "model": "tiny", "data": {"train": "train.jsonl"}}
    # Trial ids alternate, which makes every second trial impossible.
    entrypoint = "[ $((DET_TRIAL_ID % 2)) = 0 ] && rm train.jsonl; python3 -m determined_llm.worker"
    job["training"] = {"max_steps": {"type": "int", "minval": 1, "maxval": 3}}
    searcher = {
        "name": "random",
        "metric": "eval_loss",
        "max_trials": 4,
        "max_concurrent_trials": 2,
    }
    trials = trials_of(run_search(real_cluster, searcher, job, entrypoint))
    assert sorted(t["state"] for t in trials) == ["STATE_COMPLETED"] * 2 + ["STATE_ERROR"] * 2
    assert {trial["restarts"] for trial in trials} == {0}


def assert_same_points(experiment, hyperparameters):
    def rounded(points):  # Go's and Python's powers can differ in the last binary digit.
        return sorted(
            sorted(
                (k, f"{v:.14g}" if isinstance(v, int | float) else str(v))
                for k, v in flatten(p).items()
            )
            for p in points
        )

    theirs = [trial["hparams"] for trial in trials_of(experiment)]
    assert rounded(theirs) == rounded(SearchSpace.parse(hyperparameters).grid())


def test_a_grid_has_the_same_points_as_ours(real_cluster):
    job = {"task": "sft", "model": "tiny", "data": {"train": "train.jsonl"}}
    rates = {"type": "log", "base": 10, "minval": -3.5, "maxval": -2, "count": 2}
    job["training"] = {"max_steps": 2, "learning_rate": rates}
    grid = {"name": "grid", "metric": "eval_loss", "max_concurrent_trials": 2}
    assert_same_points(run_search(real_cluster, grid, job), job)

    every_kind = {
        "group": {
            "int": {"type": "int", "minval": -3, "maxval": 2, "count": 3},
            "capped": {"type": "int", "minval": 1, "maxval": 2, "count": 5},
            "middle": {"type": "double", "minval": 0.1, "maxval": 0.4, "count": 1},
        },
        "log": {"type": "log", "base": 3, "minval": -2, "maxval": 0.5, "count": 3},
        "choice": {"type": "categorical", "vals": [{"a": 1}, "text"]},
    }
    # All 36 trials are created at once, so none needs to run.
    file = real_cluster.tiny_file(
        searcher=grid | {"max_concurrent_trials": 0},
        hyperparameters=every_kind,
        entrypoint="sleep 60",
    )
    experiment = real_cluster.create(file)
    try:
        assert_same_points(experiment, every_kind)
    finally:
        real_cluster.det("experiment", "kill", experiment.id)
