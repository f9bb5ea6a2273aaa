"""The same expectations of the stand-in master and of a real one, through the real `det` CLI."""

import time

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from determined_llm.utils.trees import read_yaml
from tests.cluster.client import CONTEXT_VERSION, Gate
from tests.support import tiny
from tests.support.processes import until


@pytest.fixture(scope="session")
def unbroken(cluster):
    return cluster.create(cluster.tiny_file()).wait()


def test_const_yaml_runs_from_the_uploaded_files_alone(cluster):
    experiment = cluster.create(
        "const.yaml",
        "hyperparameters.model.name=tiny",
        "hyperparameters.data.max_length=256",
        "hyperparameters.training.max_steps=4",
        'hyperparameters.training.save_strategy="no"',  # It reaches the worker as false.
    ).wait()

    checkpoint = experiment.download()
    job = read_yaml(checkpoint / "job.yaml")
    assert job["versions"]["determined-llm"] == CONTEXT_VERSION
    assert job["given"]["training"]["save_strategy"] is False
    assert "source startup-hook.sh" in experiment.log()
    assert checkpoint.name in experiment.log().rpartition("detllm: ")[2]
    base = AutoModelForCausalLM.from_pretrained(cluster.context / "tiny")
    assert PeftModel.from_pretrained(base, checkpoint).active_peft_config.r == 16


def test_master_holds_each_step_once_and_full_progress(unbroken):
    assert [step for step, _ in unbroken.curve()] == list(range(1, 9))
    assert [step for step, _ in unbroken.metrics("validation")] == [0, 2, 4, 6, 8]
    assert unbroken.details["progress"] == 1


@pytest.mark.long
def test_clean_up_keeps_the_best_and_the_last_checkpoint(cluster):
    experiment = cluster.create(
        cluster.tiny_file(),
        "hyperparameters.training.learning_rate=3",  # So large that the last is not the best.
        "hyperparameters.training.lr_scheduler_type=constant_with_warmup",
        "hyperparameters.training.warmup_steps=24",
        "hyperparameters.training.load_best_model_at_end=true",
    ).wait()
    losses = dict(experiment.curve("validation", "eval_loss")[1:])
    best = min(losses, key=losses.get)
    assert best != 8
    until(lambda: set(experiment.checkpoints()) == {best, 8}, 120, pause=0.5)

    folder = experiment.download(best)
    assert folder.name in experiment.log().rpartition("detllm: ")[2]
    assert AutoModelForCausalLM.from_pretrained(folder).config.model_type == "llama"
    assert AutoTokenizer.from_pretrained(folder).chat_template == tiny.CHATML


def assert_as_unbroken(experiment, unbroken):
    tiny.assert_same_weights(experiment.download(), unbroken.download())
    assert experiment.curve() == unbroken.curve()
    validation = ("validation", "eval_loss")
    assert experiment.curve(*validation) == unbroken.curve(*validation)


def held_in_step(cluster, step, *overrides, **sections):
    gate = Gate(cluster, step)
    experiment = cluster.create(cluster.tiny_file(**sections), *overrides)
    gate.wait()
    return experiment, gate


def held_after_a_stored_checkpoint(cluster):
    """Hold step 6 until the master has the checkpoint of step 4, which a thread is uploading."""
    experiment, gate = held_in_step(cluster, 6)
    until(lambda: 4 in experiment.checkpoints(), 120, pause=0.5)
    return experiment, gate


def pause(experiment, gate):
    experiment.cluster.det("experiment", "pause", experiment.id)
    time.sleep(1)  # For the signal to reach the task within the held step.
    gate.open()
    experiment.wait_until_stopped()
    assert experiment.state == "PAUSED"


def test_pause_and_activate(cluster, unbroken):
    experiment, gate = held_in_step(cluster, 3)
    pause(experiment, gate)
    assert max(experiment.checkpoints()) == 3

    cluster.det("experiment", "activate", experiment.id)
    assert_as_unbroken(experiment.wait(), unbroken)
    assert experiment.trial["restarts"] == 0
    assert experiment.resumes() == [3]


def test_killed_task(cluster, unbroken):
    if not cluster.kill_tasks:
        pytest.skip("the tests cannot reach this cluster's containers")
    experiment, gate = held_after_a_stored_checkpoint(cluster)
    cluster.kill_tasks()
    gate.open()
    assert_as_unbroken(experiment.wait(), unbroken)
    assert experiment.trial["restarts"] == 1
    assert experiment.resumes() == [4]


@pytest.mark.long
def test_continue_after_the_experiment_was_killed(cluster, unbroken):
    experiment, gate = held_after_a_stored_checkpoint(cluster)
    cluster.det("experiment", "kill", experiment.id)
    experiment.wait("CANCELED")
    gate.open()

    cluster.det("experiment", "continue", experiment.id)
    assert_as_unbroken(experiment.wait(), unbroken)
    assert experiment.resumes() == [4]


@pytest.mark.long
def test_continue_for_more_steps(cluster):
    experiment = cluster.create(cluster.tiny_file(), "hyperparameters.training.max_steps=3").wait()
    longer = "hyperparameters.training.max_steps=5"
    cluster.det("experiment", "continue", experiment.id, "--config", longer)
    assert [step for step, _ in experiment.wait().curve()] == [1, 2, 3, 4, 5]
    assert experiment.resumes() == [3]


def test_continue_in_another_precision_is_refused(cluster):
    experiment = cluster.create(cluster.tiny_file(), "hyperparameters.training.max_steps=3").wait()
    changes = ("hyperparameters.training.max_steps=5", "hyperparameters.training.bf16=true")
    cluster.det("experiment", "continue", experiment.id, *(f"--config={each}" for each in changes))
    assert "training.bf16 was unset and is now True" in experiment.wait("ERROR").log()
    assert [step for step, _ in experiment.curve()] == [1, 2, 3]


@pytest.mark.long
@pytest.mark.parametrize("key", ["searcher.source_checkpoint_uuid", "hyperparameters.model.name"])
def test_another_experiments_checkpoint_starts_at_step_zero(cluster, unbroken, key):
    warm = cluster.create(cluster.tiny_file(), f"{key}={unbroken.checkpoints()[8]}").wait()
    assert [step for step, _ in warm.curve()] == list(range(1, 9))
    left_off = unbroken.curve("validation", "eval_loss")[-1][1]
    assert warm.curve("validation", "eval_loss")[0] == (0, pytest.approx(left_off, abs=1e-6))


def test_two_slots_under_the_real_launcher_match_one(cluster):
    no_dropout = "hyperparameters.model.config.attention_dropout=0.0"
    one = cluster.create(cluster.tiny_file(), no_dropout)
    two = cluster.create(cluster.tiny_file(), no_dropout, "resources.slots_per_trial=2")
    assert dict(two.wait().curve()) == pytest.approx(dict(one.wait().curve()), abs=1e-5)
    assert (two.download() / "rng_state_1.pth").exists()


@pytest.mark.parametrize("with_log_policy", [True, pytest.param(False, marks=pytest.mark.long)])
def test_wrong_config_fails_once_with_our_message_last(cluster, with_log_policy):
    file = cluster.tiny_file(**{} if with_log_policy else {"log_policies": None})
    experiment = cluster.create(file, "hyperparameters.training.learning_rat=1", "data.train=x")
    experiment.wait("ERROR" if with_log_policy else "CANCELED")

    assert experiment.trial["restarts"] == 0
    ending = "".join(experiment.log().splitlines()[-1 if with_log_policy else -8 :])
    assert "Did you mean `learning_rate`?" in ending
    assert "Write hyperparameters.data.train" in ending


@pytest.mark.long
def test_prepared_data_outlasts_its_trial_and_feeds_another(cluster, unbroken):
    job = {"task": "prepare", "model": {"name": "tiny"}, "data": {"train": "train.jsonl"}}
    file = cluster.tiny_file(
        hyperparameters=job,
        entrypoint="python3 -m determined_llm.worker",
        resources={"slots_per_trial": 0},
    )
    place = cluster.create(file).wait().log().rpartition("The prepared data is in ")[2].split()[0]
    trained = cluster.create(cluster.tiny_file(), f"hyperparameters.data.train={place}").wait()
    assert_as_unbroken(trained, unbroken)


@pytest.mark.long
@pytest.mark.parametrize("launcher", ["torch_distributed", "deepspeed"])
def test_callback_only_example_on_two_slots(cluster, launcher):
    experiment = cluster.create(
        "examples/callback_only.yaml",
        f"entrypoint=python3 -m determined.launch.{launcher} python3 examples/callback_only.py",
        "resources.slots_per_trial=2",
        "environment.environment_variables=[LOCAL_SIZE=2]",  # DeepSpeed's count of CPU devices.
        "hyperparameters.model=tiny",
        "hyperparameters.training.max_steps=3",
    ).wait()
    assert experiment.curve(name="learning_rate")[0] == (1, 1e-4)
    assert len(experiment.curve()) == 3
    assert (experiment.download() / "rng_state_1.pth").exists()
