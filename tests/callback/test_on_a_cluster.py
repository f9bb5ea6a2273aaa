"""The callback on Determined's real Core API, against the stand-in master."""

import shutil
import time

import pytest
from transformers import AutoModelForCausalLM

from tests.cluster import standin_api
from tests.cluster.standin import ENDED, Trial
from tests.support import scripts, tiny
from tests.support.processes import until

POLICY = {"name": "refused", "pattern": "detllm: error:", "action": "cancel_retries"}


@pytest.fixture
def master(tmp_path):
    (tmp_path / "storage").mkdir()
    with standin_api.serving(tmp_path / "storage", standin_api.Forked) as master:
        yield master


@pytest.fixture
def submit(master, model_dir, tmp_path):
    def create(hparams=None, slots=1, searcher=None, **options):
        out = tmp_path / f"container-{len(master.trials) + 1}"
        master.function = (scripts.train, (options.pop("model", model_dir), out), options)
        trial = master.create(
            {
                "entrypoint": "unused",
                "searcher": {"name": "single", "metric": "eval_loss"} | (searcher or {}),
                "resources": {"slots_per_trial": slots},
                "checkpoint_storage": {"type": "directory", "container_path": str(master.storage)},
                "hyperparameters": hparams or {},
                "log_policies": [POLICY],
                "max_restarts": 1,
            }
        )
        trial.out = out
        return settled(trial)

    return create


def settled(trial):
    until(lambda: trial.task is None and trial.state in (*ENDED, "PAUSED"))
    return trial


def activate(trial):
    shutil.rmtree(trial.out)  # A new container has none of the old one's files.
    trial.master.activate(trial)
    return settled(trial)


def stored(trial, step):
    (name,) = (c["uuid"] for c in trial.checkpoints if c["metadata"]["steps_completed"] == step)
    return trial.master.storage / name


def values(trial, group, name):
    return {r["totalBatches"]: r["metrics"][name] for r in trial.metrics if r["group"] == group}


@pytest.mark.parametrize("slots", tiny.slow_except([2], [1, 2]))
def test_pause_between_logs_and_kill(submit, slots):
    unbroken = submit(slots=slots, logging_steps=4)
    assert (unbroken.state, unbroken.progress) == ("COMPLETED", 1), unbroken.log
    assert unbroken.steps("validation") == [8]
    assert AutoModelForCausalLM.from_pretrained(stored(unbroken, 8))
    assert list(unbroken.master.storage.glob("stand-in/tensorboard/**/events.out*"))

    paused = submit(slots=slots, logging_steps=4, interrupt=(5, "pause"))
    assert (paused.state, paused.acknowledged) == ("PAUSED", True)
    assert stored(paused, 5).is_dir() and not (paused.out / "final").exists()
    killed = submit(slots=slots, logging_steps=4, interrupt=(5, "SIGKILL"))
    assert killed.restarts == 1
    for trial in (activate(paused), killed):
        assert trial.state == "COMPLETED" and trial.steps("training") == [4, 8]
        tiny.assert_same_weights(stored(trial, 8), stored(unbroken, 8))
        expected = values(unbroken, "training", "loss")
        assert values(trial, "training", "loss") == pytest.approx(expected, rel=1e-6)


def test_a_slow_master_gets_the_metrics_before_the_checkpoint(submit, monkeypatch):
    original = Trial.report
    monkeypatch.setattr(Trial, "report", lambda *args: (time.sleep(0.2), original(*args)))
    assert submit(interrupt=(4, "SIGKILL")).steps("training") == list(range(1, 9))


def test_pause_on_the_last_step_finishes_and_continue_does_nothing(submit, master):
    trial = submit(interrupt=(8, "pause"))
    assert (trial.state, trial.acknowledged) == ("COMPLETED", False)
    checkpoints = len(trial.checkpoints)
    assert activate(trial).state == "COMPLETED"
    assert len(trial.checkpoints) == checkpoints and trial.steps("training") == list(range(1, 9))
    tiny.assert_same_weights(trial.out / "final", stored(trial, 8))


def test_the_best_model_survives_a_new_container(submit):
    trial = submit(
        interrupt=(5, "pause"),
        eval_strategy="steps",
        eval_steps=1,
        load_best_model_at_end=True,
        greater_is_better=True,
    )
    best = tiny.weights(stored(trial, 1))
    final = tiny.weights(activate(trial).out / "final")
    assert all(final[name].equal(best[name]) for name in best)


def test_a_checkpoint_that_is_gone_is_named(submit):
    trial = submit(interrupt=(4, "pause"))
    shutil.rmtree(stored(trial, 4))
    assert activate(trial).state == "ERROR"
    assert f"Checkpoint {stored(trial, 4).name} is gone" in trial.log


def test_warm_start_takes_the_weights_only(submit, tmp_path):
    source = submit()
    searcher = {"source_checkpoint_uuid": stored(source, 8).name}
    warm = submit(searcher=searcher, eval_on_start=True)
    assert warm.steps("training") == list(range(1, 9))
    assert (
        values(warm, "validation", "eval_loss")[0] == values(source, "validation", "eval_loss")[8]
    )

    other = submit(searcher=searcher, model=tiny.save_model(tmp_path / "gpt2", "gpt2"))
    assert other.state == "ERROR" and "this model has no place for" in other.log


def test_without_an_eval_set_the_training_loss_ranks_the_checkpoint(submit):
    trial = submit(searcher={"metric": "loss"}, eval_sets=0)
    assert values(trial, "validation", "loss") == {8: values(trial, "training", "loss")[8]}


def test_hyperparameters_apply_as_if_the_script_had_them(submit):
    hparams = {
        "learning_rate": 0.03,
        "training": {"per_device_train_batch_size": 2, "lr_scheduler_type": "cosine", "seed": 42},
        "training_arguments": {"max_steps": 5, "weight_decay": 0.1, "save_strategy": False},
        "dropout": 0.3,
    }
    applied = submit(hparams)
    direct = submit(
        learning_rate=0.03,
        per_device_train_batch_size=2,
        lr_scheduler_type="cosine",
        max_steps=5,
        weight_decay=0.1,
    )
    tiny.assert_same_weights(stored(applied, 5), stored(direct, 5))
    assert len(applied.checkpoints) == 1


def test_hyperparameters_that_cannot_apply_are_refused_together(submit):
    trial = submit({"seed": 7, "training": {"learning_rat": 1, "max_steps": "many", "bf16": True}})
    assert (trial.state, trial.restarts, trial.metrics) == ("ERROR", 0, [])
    for phrase in (
        "hyperparameters.seed: too late",
        "hyperparameters.training.bf16: too late",
        "Did you mean `learning_rate`?",
        "max_steps: expected a whole number",
    ):
        assert phrase in trial.log
