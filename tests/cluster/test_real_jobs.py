"""DeepSpeed, inference and the model registry, on a real master."""

import copy
import json
import os
import re
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from determined_llm.utils.trees import read_yaml
from tests.cluster.test_contract import held_in_step, pause
from tests.cluster.test_real_master import NO_DROPOUT, logged_in
from tests.support import agents, tiny
from tests.support.processes import detllm, until
from tests.training.test_methods import LETTERS

pytestmark = pytest.mark.cluster
NO_METRIC = {"name": "single", "metric": "none"}
_SLOW_WORKER = """
import os, time
from determined_llm import worker
from determined_llm.inference.engines.local.scheduler import Scheduler

original = Scheduler._open
if os.environ["DET_TRIAL_RUN_ID"] == "1":
    Scheduler._open = lambda *arguments: time.sleep(0.3) or original(*arguments)
worker.main()
"""


@pytest.fixture(scope="session")
def trained(real_cluster):
    return real_cluster.create(real_cluster.tiny_file(), NO_DROPOUT).wait()


def assert_ran_on_both(cluster, experiment):
    assert all(f"agent_id={agent.name}," in experiment.log() for agent in cluster.agents or [])


def test_zero3_over_two_agents_is_paused_and_resumed(real_cluster, trained):
    zero3 = "hyperparameters.training.deepspeed=deepspeed_configs/zero3.json"
    experiment, gate = held_in_step(
        real_cluster, 3, NO_DROPOUT, zero3, "resources.slots_per_trial=4"
    )
    pause(experiment, gate)
    real_cluster.det("experiment", "activate", experiment.id)
    assert dict(experiment.wait().curve()) == pytest.approx(dict(trained.curve()), abs=1e-5)
    assert experiment.paths()["zero_stage"] == 3
    assert experiment.resumes() == [3]
    assert_ran_on_both(real_cluster, experiment)
    folder = experiment.download()
    assert len(list(folder.glob("*/*optim_states.pt"))) == 4
    assert all(
        weight.numel() for weight in AutoModelForCausalLM.from_pretrained(folder).parameters()
    )
    assert "Resumed at step 3" in (folder / "report.html").read_text()


def test_inference_over_two_agents_is_paused_and_outlasts_clean_up(
    throwaway_cluster, trained, tmp_path
):
    cluster = throwaway_cluster
    source = tiny.write_jsonl(cluster.context / "prompts.jsonl", tiny.rows(600))
    (cluster.context / "slow_worker.py").write_text(_SLOW_WORKER)
    job = {"task": "infer", "model": f"experiment:{trained.id}", "input": source.name}
    job |= {"generation": {"max_new_tokens": 4}, "engine": {"batch_size": 2}}
    launch = "python3 -m determined.launch.torch_distributed python3 slow_worker.py"
    file = cluster.tiny_file(
        hyperparameters=job, searcher=NO_METRIC, entrypoint=launch, resources={"slots_per_trial": 4}
    )
    experiment = cluster.create(file)
    until(lambda: experiment.metrics("inference") or experiment.state == "ERROR", 400, pause=0.5)
    cluster.det("experiment", "pause", experiment.id)
    experiment.wait_until_stopped()
    cluster.det("experiment", "activate", experiment.id)
    assert re.search(r"Resuming: \d+ of 600", experiment.wait().log())
    assert_ran_on_both(cluster, experiment)
    assert experiment.metrics("inference")[-1][1]["tokens_per_second"] > 0

    files = ("--input", source, "--output", tmp_path / "local.jsonl", "--max-new-tokens", 4)
    detllm("infer", "--model", trained.download(), *files).ok()
    output = cluster.shared / f"storage/detllm-outputs/trial-{experiment.trial['id']}/answers.jsonl"
    cluster.det("experiment", "delete", experiment.id, "--yes")
    until(
        lambda: experiment.id not in [e["id"] for e in cluster.get("experiments")["experiments"]],
        120,
        pause=1,
    )
    assert output.read_text() == (tmp_path / "local.jsonl").read_text()


def test_registry_from_the_cluster_and_from_this_machine(real_cluster, trained, tmp_path):
    job = {"task": "export", "model": f"experiment:{trained.id}", "export": {"registry": "tickets"}}
    real_cluster.create(real_cluster.tiny_file(hyperparameters=job, searcher=NO_METRIC)).wait()

    def versions():
        listed = real_cluster.get("models/tickets/versions")["modelVersions"]
        return sorted(each["version"] for each in listed)

    assert versions() == [1]
    env = real_cluster.variables
    again = detllm(
        "export", "registry:tickets/1", "--to", tmp_path / "a", "--registry", "tickets", env=env
    )
    assert "registry:tickets/2" in again.ok().stderr
    assert versions() == [1, 2]
    detllm("export", "registry:tickets", "--to", tmp_path / "b", env=env).ok()
    tiny.assert_same_weights(tmp_path / "b", trained.download())
    detllm("export", "registry:tickets/9", "--to", tmp_path / "c", env=env).refused(
        "no such version"
    )


def test_check_asks_the_master(real_cluster):
    def check(*flags):
        return detllm(
            "check", "const.yaml", *flags, cwd=real_cluster.context, env=real_cluster.variables
        )

    assert "No master was asked" not in check().ok().stdout
    check("--config", "resources.resource_pool=absent").refused("The master refuses it", "absent")
    check("--config", "resources.topology=ring").refused("The master refuses it", "topology")


def test_a_new_users_journey(real_cluster, model_dir, tmp_path):
    """From a CSV to a file of answers, in a folder that `detllm init` wrote."""
    (tmp_path / "mine.csv").write_text(
        "question,answer\n"
        + "".join(f"{n} {word},my {word}\n" for n in range(4) for word in tiny.WORDS)
    )
    cluster = copy.copy(real_cluster)
    cluster.context = folder = tmp_path / "work"
    detllm(
        "init", folder, "--recipe", "random", "--model", model_dir, "--data", tmp_path / "mine.csv"
    ).ok()
    here = {"cwd": folder, "env": cluster.variables}
    detllm("check", "const.yaml", **here).ok()
    absent = ("--config", "model.name=experiment:999")
    detllm("check", "const.yaml", *absent, **here).refused("no experiment 999")
    search = cluster.create("const.yaml", "searcher.max_trials=2").wait()
    detllm("best", search.id, **here).ok()
    assert "Ranking" in (folder / "report.html").read_text()
    winner = f"hyperparameters.model.name=experiment:{cluster.create('best.yaml').wait().id}"

    others = {}
    for recipe in ("evaluate", "export", "infer"):
        cluster.context = tmp_path / recipe
        data = ("--data", tmp_path / "mine.csv") if recipe != "export" else ()
        detllm("init", cluster.context, "--recipe", recipe, *data).ok()
        others[recipe] = cluster.create("const.yaml", winner)
    results = {
        name: Path(cluster.shared, f"storage/detllm-outputs/trial-{e.wait().trial['id']}")
        for name, e in others.items()
    }
    assert all(str(results[name]) in experiment.log() for name, experiment in others.items())
    answers = ("--model", f"experiment:{others['infer'].id}", "--data", "data/mine.csv")
    detllm("evaluate", *answers, **here).refused("made no model")
    scores = json.loads((results["evaluate"] / "scores/scores.json").read_text())
    assert scores["perplexity"] < scores["against"]["perplexity"]
    assert AutoModelForCausalLM.from_pretrained(results["export"] / "export")
    assert (results["infer"] / "answers.jsonl").read_text().count("\n") == 44


def test_fsdp_over_two_agents_is_paused_and_resumed(real_cluster, trained):
    sharded = ("hyperparameters.training.fsdp=true", "hyperparameters.parallel.shard=2")
    experiment, gate = held_in_step(
        real_cluster, 3, NO_DROPOUT, *sharded, "resources.slots_per_trial=4"
    )
    pause(experiment, gate)
    real_cluster.det("experiment", "activate", experiment.id)
    assert dict(experiment.wait().curve()) == pytest.approx(dict(trained.curve()), abs=1e-5)
    paths = experiment.paths()
    assert (paths["wrapper"], paths["shards"], paths["replicas"]) == ("FSDP2", 2, 2)
    assert experiment.resumes() == [3]
    assert_ran_on_both(real_cluster, experiment)
    assert AutoModelForCausalLM.from_pretrained(experiment.download()).num_parameters()


def test_grpo_is_paused_and_resumed_with_its_rewards_in_the_web_ui(real_cluster, tmp_path):
    (real_cluster.context / "own.py").write_text(LETTERS)
    job = read_yaml(real_cluster.tiny_file())["hyperparameters"] | {"task": "grpo"}
    job |= {
        "grpo": {"max_completion_length": 6},
        "rewards": {"letters": {"function": "own.py:letters"}},
    }
    searcher = {"name": "single", "metric": "eval_reward", "smaller_is_better": False}
    sections = {"hyperparameters": job, "searcher": searcher}
    unbroken = real_cluster.create(real_cluster.tiny_file(**sections)).wait()
    experiment, gate = held_in_step(real_cluster, 3, **sections)
    pause(experiment, gate)
    real_cluster.det("experiment", "activate", experiment.id)
    rewards = experiment.wait().curve(name="rewards/letters")
    assert rewards == unbroken.curve(name="rewards/letters") and len(rewards) == 8
    with logged_in(real_cluster) as page:
        page.set_viewport_size({"width": 1400, "height": 13000})  # It draws only charts in view.
        page.goto(
            f"{real_cluster.url}/det/experiments/{experiment.id}/trials/{experiment.trial['id']}/metrics"
        )
        page.locator(".uplot canvas").first.wait_for()
        page.wait_for_timeout(3000)
        page.screenshot(path=Path(os.environ.get("DETLLM_SCREENSHOTS", tmp_path), "rewards.png"))
        assert "rewards/letters" in page.locator("body").inner_text()


def test_episodes_with_tools_are_paused_and_resumed(real_cluster):
    agents.save_model(real_cluster.context / "caller")
    job = agents.job(real_cluster.context, "caller")
    searcher = {"name": "single", "metric": "eval_reward", "smaller_is_better": False}
    sections = {"hyperparameters": job, "searcher": searcher}
    unbroken = real_cluster.create(real_cluster.tiny_file(**sections))
    unbroken.wait()

    experiment, gate = held_in_step(real_cluster, 3, **sections)
    pause(experiment, gate)
    real_cluster.det("experiment", "activate", experiment.id)
    assert experiment.wait().resumes() == [3]
    tiny.assert_same_weights(experiment.download(), unbroken.download())
    for name in ("rewards/environment", "turns", "tools/call_frequency"):
        curve = experiment.curve(name=name)
        assert curve == unbroken.curve(name=name)
        assert len(curve) == 6 and any(value for _, value in curve)
