"""Searches on one machine, and our reading of Determined's search settings."""

import collections
import functools
import json
import os
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from determined_llm.config.search import Searcher, SearchSpace, as_constants
from determined_llm.records.results import TrialResult, winner
from determined_llm.records.run_folder import WORST_SCORE, RunFolder
from determined_llm.runtime.local import judge_at_rungs
from determined_llm.training.trainer import StepTrainer
from determined_llm.utils.errors import UserError
from determined_llm.utils.trees import read_yaml
from tests.support import tiny
from tests.support.processes import detllm, start_detllm, until

ASHA = {
    "name": "async_halving",
    "metric": "eval_loss",
    "max_trials": 6,
    "num_rungs": 3,
    "divisor": 3,
    "time_metric": "batches",
    "max_time": 9,
}
RATES = {"type": "log", "base": 10, "minval": -4, "maxval": -1.5}
REMOVED_SEARCHERS = {"custom", "sync_halving", "adaptive", "adaptive_simple"}


def choice(*values):
    return {"type": "categorical", "vals": list(values)}


@pytest.fixture
def search(tmp_path, model_dir):
    def start(searcher, *flags, out="search", launch=detllm, before=None, **changes):
        changes["training"] = {
            "learning_rate": RATES,
            "max_steps": 9,
            "save_steps": 9,
        } | changes.get("training", {})
        file = tiny.write_experiment(
            tmp_path / "search.yaml",
            tiny.job(tmp_path, model_dir, **changes),
            searcher=searcher,
            reproducibility={"experiment_seed": 0},
            environment={
                "environment_variables": [
                    "my_token_1=hf_secret",
                    "MIRROR=http://me:hf_secret@localhost",
                    "COLOUR=blue",
                ]
            },
        )
        return launch("run", file, "--out", tmp_path / out, *flags, before=before)

    return start


def trials(folder):
    return [RunFolder(path) for path in sorted((folder / "trials").iterdir())]


def outcomes(folder):
    return [trial.state()["outcome"] for trial in trials(folder)]


def test_asha_stops_trials_on_rungs_and_its_winner_runs_alone(search, tmp_path):
    result = search(ASHA, lora={"r": choice(2, 4)}).ok()
    folder = tmp_path / "search"
    assert set(outcomes(folder)) == {"completed", "stopped"} and len(outcomes(folder)) == 6
    for trial in trials(folder):
        steps = [step for step, _ in tiny.curve(trial.root)]
        assert tiny.curve(trial.root, "validation", "batches") == [
            (s, s) for s in (0, 1, 3, 9) if s <= steps[-1]
        ]
        assert max(trial.saved_checkpoints()) == steps[-1]
        assert trial.model.exists() == (steps[-1] == 9)
    assert "".join(trial.log.read_text() for trial in trials(folder)).count("Tokenizing") <= 2

    finals = {
        t.root.name: tiny.curve(t.root, "validation", "eval_loss")[-1] for t in trials(folder)
    }
    best = min(finals, key=lambda name: (-finals[name][0], finals[name][1]))
    assert result.stdout.splitlines()[1].split()[:3] == [best, "completed", "9"]
    text = (folder / "best.yaml").read_text()
    assert "hf_secret" not in text and "COLOUR=blue" in text
    detllm("run", folder / "best.yaml", "--out", tmp_path / "alone").ok()
    tiny.assert_same_weights(tmp_path / "alone" / "model", folder / "trials" / best / "model")

    named = ("--config", f"model.name={folder}")
    detllm("run", folder / "best.yaml", "--out", tmp_path / "next", *named).ok()
    assert tiny.curve(tmp_path / "next", "validation", "eval_loss")[0][1] == pytest.approx(
        finals[best][1]
    )
    search(ASHA | {"max_trials": 7}, lora={"r": choice(2, 4)}).refused("max_trials was 6")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_an_interrupted_search_ends_as_an_unbroken_one(search, tmp_path, number):
    search(ASHA, out="unbroken").ok()
    running = search(ASHA, launch=start_detllm)
    third = RunFolder(tmp_path / "search").trial(3)
    until(third.read_metrics, pause=0.002)
    os.kill(running.process.pid, number)
    assert running.wait().status == (0 if number == signal.SIGINT else -9)
    assert not (tmp_path / "search" / "best.yaml").exists()
    first_log = RunFolder(tmp_path / "search").trial(1).log.read_text()

    assert "have ended already" in search(ASHA).ok().stderr
    assert RunFolder(tmp_path / "search").trial(1).log.read_text() == first_log
    for ours, theirs in zip(
        trials(tmp_path / "search"), trials(tmp_path / "unbroken"), strict=True
    ):
        assert tiny.curve(ours.root) == tiny.curve(theirs.root)


def run_out_of_memory_at(rate):
    original = StepTrainer.training_step

    def training_step(self, *args):
        if self.args.learning_rate == rate:
            torch.empty(2**60, dtype=torch.uint8)
        return original(self, *args)

    StepTrainer.training_step = training_step


def test_bad_trials_end_alone_while_others_run_side_by_side(search, tmp_path):
    training = {"learning_rate": choice(1e30, -1, 0.5, 0.01), "max_grad_norm": 0}
    fault = functools.partial(run_out_of_memory_at, 0.5)
    grid = {"name": "grid", "metric": "eval_perplexity"}
    result = search(grid, "--slots", 2, training=training, before=fault).ok()
    assert outcomes(tmp_path / "search") == ["diverged", "failed", "failed", "completed"]
    assert "expected at least 0" in result.stderr and "Out of memory" in result.stderr
    diverged = trials(tmp_path / "search")[0]
    assert tiny.curve(diverged.root, "validation", "eval_perplexity")[-1][1] == WORST_SCORE
    assert "Training diverged at step" in diverged.log.read_text()
    assert (
        read_yaml(tmp_path / "search/best.yaml")["hyperparameters"]["training"]["learning_rate"]
        == 0.01
    )


def test_mix_weights_and_the_layer_count_can_be_searched(search, tmp_path, model_dir):
    mix = {
        "a": {"path": str(tmp_path / "train.jsonl"), "weight": choice(1, 3)},
        "b": {"path": str(tmp_path / "valid.jsonl"), "weight": 1},
    }
    model = {"name": str(model_dir), "config": {"num_hidden_layers": choice(1, 2)}}
    training = {"learning_rate": 1e-2, "max_steps": 1}
    grid = {"name": "grid", "metric": "eval_loss"}
    search(grid, data={"train": mix}, model=model, training=training).ok()
    seen = {
        (
            read_yaml(trial.job)["data"]["train"][0]["share"],
            sum(name.endswith("q_proj.weight") for name in tiny.weights(trial.model)),
        )
        for trial in trials(tmp_path / "search")
    }
    assert seen == {(0.5, 1), (0.5, 2), (0.75, 1), (0.75, 2)}


@pytest.mark.slow
def test_time_in_epochs_and_tokens_on_two_ranks(search, tmp_path):
    short = ASHA | {"max_trials": 2, "num_rungs": 2}
    job = {"training": {"max_steps": -1, "num_train_epochs": 3}, "global_batch_size": choice(4, 6)}
    two = ("--config", "resources.slots_per_trial=2")
    search(short | {"time_metric": "epochs", "max_time": 3}, *two, **job).ok()
    first = trials(tmp_path / "search")[0].root
    assert [time for _, time in tiny.curve(first, "validation", "epochs")] == [0, 1, 3]

    total = tiny.curve(first, name="tokens")[-1][1]
    search(short | {"time_metric": "tokens", "max_time": total}, out="tokens", **job).ok()
    first = trials(tmp_path / "tokens")[0].root
    assert [time for _, time in tiny.curve(first, "validation", "tokens")] == [0, total // 3, total]
    wrong = short | {"time_metric": "tokens", "max_time": 2 * total}
    search(wrong, out="wrong", **job).refused(f"training lasts {total} tokens")


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"max_time": 10}, "it is 10 batches, and training lasts 9"),
        ({"metric": "accuracy"}, "never reports 'accuracy'"),
        ({"time_metric": None}, "searcher.time_metric: async_halving needs it"),
        ({"max_trial": 1}, "Did you mean `max_trials`?"),
    ],
)
def test_refused_before_training(search, tmp_path, changes, phrase):
    search(ASHA | {"max_trials": 1} | changes).refused(phrase)
    assert not any("training" in path.read_text() for path in tmp_path.rglob("metrics.jsonl"))


def test_a_script_with_only_the_callback_is_searched(model_dir, tmp_path):
    call = f"scripts.train({str(model_dir)!r}, 'out', save_steps=99)"
    (tmp_path / "script.py").write_text(f"from tests.support import scripts\n{call}")
    file = tiny.write_experiment(
        tmp_path / "search.yaml",
        {"learning_rate": RATES, "max_steps": 9},
        searcher=ASHA,
        entrypoint="python3 script.py",
        reproducibility={"experiment_seed": 0},
    )
    detllm("run", file, "--out", tmp_path / "search", cwd=tmp_path).ok()
    ends = [(t.state()["outcome"], max(t.saved_checkpoints())) for t in trials(tmp_path / "search")]
    assert (
        {("completed", 9), ("stopped", 1)}
        <= set(ends)
        <= {("completed", 9), ("stopped", 1), ("stopped", 3)}
    )
    wrong = ("--config", "searcher.metric=eval_los", "--config", "searcher.max_trials=1")
    detllm("run", file, *wrong, cwd=tmp_path).refused("Did you mean `eval_loss`?")


def test_the_rung_rule(tmp_path):
    searcher = Searcher.parse(ASHA | {"smaller_is_better": False})

    def stopped(trial, time, value):
        return judge_at_rungs(tmp_path / "rungs.json", searcher, 0, trial, time, value)

    # With a divisor of 3, one place is open until the sixth trial arrives.
    verdicts = [stopped(str(n), 1, value) for n, value in enumerate([5, 4, 5, 9, 8, 8.5, 7])]
    assert verdicts == [False, True, False, False, True, False, True]
    assert not stopped("0", 1, 5) and not stopped("new", 0, -1)
    assert not stopped("0", 8, 1) and stopped("3", 3, 0) and stopped("0", 9, 99)


@pytest.mark.parametrize(
    ("mode", "sizes"),
    [("aggressive", {3: 16}), ("standard", {3: 12, 2: 4}), ("conservative", {3: 12, 2: 3, 1: 1})],
)
def test_adaptive_brackets(mode, sizes):
    settings = {"name": "adaptive_asha", "max_trials": 16, "max_time": 100, "mode": mode}
    searcher = Searcher.parse(settings)
    assert (
        collections.Counter(searcher.rung_counts()[b] for b in searcher.trial_brackets()) == sizes
    )
    assert searcher.rungs(3) == [6, 25, 100]


@given(st.integers(-9, 9), st.integers(1, 9), st.integers(1, 12), st.integers(0, 99))
def test_ranges_keep_their_meaning(low, width, count, seed):
    bounds = {"minval": low, "maxval": low + width, "count": count}
    tree = {
        "a": {"int": {"type": "int", **bounds}, "fixed": [1, {"type": "x"}]},
        "log": {"type": "log", "base": 2, **bounds},
        "c": choice({"type": "AdamW"}, None),
    }
    space = SearchSpace.parse(tree, for_grid=True)
    assert len({json.dumps(point) for point in space.grid()}) == min(count, width + 1) * count * 2
    assert space.sample(3, seed) == space.sample(5, seed)[:3]
    for point in space.sample(3, seed) + space.grid():
        assert point["a"]["int"] in range(low, low + width + 1) and type(point["a"]["int"]) is int
        assert 2**low <= point["log"] <= 2 ** (low + width)
        assert SearchSpace.parse(as_constants(point)).point({}) == point


def test_determineds_own_cases(shared_data):
    folder = shared_data.parent / "determined-schemas" / "test_cases"
    for case in read_yaml(folder / "hyperparameters.yaml"):
        if "sanity_errors" in case:
            with pytest.raises(UserError, match=r"hyperparameters\.x\.one\.a\."):
                SearchSpace.parse({"x": case["case"]})
        else:
            assert SearchSpace.parse({"x": case["case"]}).sample(1, 0)[0].keys() == {"x"}
    for case in read_yaml(folder / "searchers.yaml"):
        if case["case"]["name"] in REMOVED_SEARCHERS:
            with pytest.raises(UserError, match=r"searcher\.name"):
                Searcher.parse(case["case"])
        else:
            read = Searcher.parse(case["case"]).model_dump()
            assert case.get("defaulted", case["case"]).items() <= read.items()


def test_a_search_in_progress_is_not_called_a_failure(capsys):
    running, done = TrialResult(1, {}, "unfinished"), TrialResult(2, {}, "completed", 4, 1.5)
    with pytest.raises(UserError, match="No trial has completed yet"):
        winner([running], Searcher(metric="eval_loss"))
    assert winner([running, done], Searcher(metric="eval_loss")) is done
    assert "only the best so far" in capsys.readouterr().err


def edit_validation(folder):
    tiny.write_jsonl(folder / "valid.jsonl", tiny.rows(5, seed=2))


def test_trials_are_never_ranked_across_two_validation_sets(search, tmp_path):
    one = {"name": "random", "metric": "eval_loss", "max_trials": 1}
    search(one).ok()
    search(one, before=functools.partial(edit_validation, tmp_path)).refused("would not compare")
    search(one).ok()


def test_a_search_that_only_scores_is_held_to_its_data_too(tmp_path, model_dir):
    rows = tiny.write_jsonl(tmp_path / "valid.jsonl", tiny.rows(3))
    job = {"task": "evaluate", "model": {"name": str(model_dir)}, "input": str(rows)}
    file = tiny.write_experiment(
        tmp_path / "search.yaml",
        job | {"evaluation": {"window": choice(64)}},
        searcher={"name": "grid", "metric": "perplexity"},
    )
    detllm("run", file, "--out", tmp_path / "search").ok()
    edit_validation(tmp_path)
    detllm("run", file, "--out", tmp_path / "search").refused("would not compare")


def test_a_trial_stays_stopped_if_the_search_was_killed_before_it_looked(search, tmp_path):
    search(ASHA | {"max_trials": 3}).ok()
    stopped = trials(tmp_path / "search")[outcomes(tmp_path / "search").index("stopped")]
    metrics = stopped.read_metrics()
    stopped.forget("outcome")
    search(ASHA | {"max_trials": 3}).ok()
    assert (stopped.state()["outcome"], stopped.read_metrics()) == ("stopped", metrics)


def test_a_trial_whose_score_is_no_number_ranks_last(tmp_path):
    results = []
    for number, score in enumerate([float("nan"), 2.0, float("inf")], 1):
        folder = RunFolder(tmp_path).trial(number)
        folder.update_state(outcome="completed")
        folder.append_metrics("validation", 4, {"perplexity": score})
        results.append(TrialResult.read(number, folder, "perplexity"))
    for smaller in (True, False):
        assert winner(results, Searcher(metric="perplexity", smaller_is_better=smaller)).number == 2
