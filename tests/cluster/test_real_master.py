"""What only a real master can show: several agents, other storage, tracking and the Web UI."""

import contextlib
import functools
import os
import re
import shutil
import signal
from pathlib import Path

import boto3
import pytest
from moto.server import ThreadedMotoServer
from peft import AutoPeftModelForCausalLM

from determined_llm.utils.trees import read_yaml, to_yaml
from tests.cluster.agent import Agent
from tests.cluster.client import Experiment, Gate
from tests.cluster.test_contract import (
    assert_as_unbroken,
    held_after_a_stored_checkpoint,
    held_in_step,
    pause,
)
from tests.support import faults, tiny
from tests.support.processes import detllm, until

pytestmark = pytest.mark.cluster
NO_DROPOUT = "hyperparameters.model.config.attention_dropout=0.0"


@pytest.fixture(scope="session")
def unbroken(real_cluster):
    return real_cluster.create(real_cluster.tiny_file()).wait()


@pytest.fixture(scope="session")
def demo(real_cluster):
    # It keeps the tasks' one thread. Two would wait for each other for long on a busy machine.
    return real_cluster.create("const.yaml").wait()


@pytest.mark.parametrize("file", tiny.RECIPES, ids=lambda path: path.name)
def test_shipped_file_passes_the_masters_validation(real_cluster, file):
    config = read_yaml(file)
    resources = config["resources"]  # The master refuses more slots than the cluster has.
    resources["slots_per_trial"] = min(resources["slots_per_trial"], 2)
    real_cluster.post("experiments", {"config": to_yaml(config), "validateOnly": True})


def test_const_yaml_unchanged(demo):
    assert [step for step, _ in demo.curve()] == list(range(1, 21))
    assert demo.details["progress"] == 1
    losses = dict(demo.curve("validation", "eval_loss"))
    assert losses[20] < losses[0] / 10
    best = min(losses, key=losses.get)
    until(lambda: set(demo.checkpoints()) == {best, 20}, 120, pause=0.5)
    assert AutoPeftModelForCausalLM.from_pretrained(demo.download(best)).active_peft_config.r == 16


@contextlib.contextmanager
def logged_in(real_cluster):
    from playwright.sync_api import sync_playwright

    browser_path = shutil.which("chromium")
    if not browser_path or "DET_PASS" not in real_cluster.variables:
        pytest.skip("this needs chromium on PATH, and the throwaway cluster's login")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=browser_path)
        page = browser.new_page(viewport={"width": 1400, "height": 2400})
        page.goto(f"{real_cluster.url}/det/login")
        page.get_by_placeholder("username").fill(real_cluster.variables["DET_USER"])
        page.get_by_placeholder("password").fill(real_cluster.variables["DET_PASS"])
        page.keyboard.press("Enter")
        page.wait_for_url(re.compile("dashboard"))
        yield page


def test_web_ui_shows_the_run(real_cluster, demo, tmp_path):
    pictures = Path(os.environ.get("DETLLM_SCREENSHOTS", tmp_path))
    trial = demo.trial["id"]
    expected = {
        "overview": "eval_loss",
        "hyperparameters": "learning_rate",
        "logs": "The model is in checkpoint",
    }
    shown = {}
    with logged_in(real_cluster) as page:
        for tab in expected:
            page.goto(f"{real_cluster.url}/det/experiments/{demo.id}/trials/{trial}/{tab}")
            page.wait_for_timeout(5000)
            page.screenshot(path=pictures / f"{tab}.png")
            shown[tab] = page.locator("body").inner_text()
        page.goto(f"{real_cluster.url}/det/experiments/{demo.id}/trials/{trial}/metrics")
        page.locator(".uplot canvas").first.wait_for()
        page.wait_for_timeout(3000)
        page.screenshot(path=pictures / "metrics.png")
        page.goto(f"{real_cluster.url}/det/experiments/{demo.id}/trials/{trial}/overview")
        page.get_by_label("View Checkpoint").first.click()
        page.wait_for_timeout(2000)
        page.screenshot(path=pictures / "checkpoint.png")
        assert "adapter_model.safetensors" in page.locator("body").inner_text()
    assert [tab for tab, text in expected.items() if text not in shown[tab]] == []


def test_lost_agent(throwaway_cluster, unbroken):
    cluster = throwaway_cluster
    experiment, gate = held_after_a_stored_checkpoint(cluster)
    (busy,) = (agent for agent in cluster.agents if agent.is_training)
    busy.vanish()
    gate.open()
    try:
        assert_as_unbroken(experiment.wait(), unbroken)
        assert experiment.resumes() == [4]
        assert experiment.trial["restarts"] == 0
    finally:
        cluster.agents[cluster.agents.index(busy)] = Agent(cluster.url, f"{busy.name}b", slots=2)


def test_four_ranks_on_two_nodes_match_one_slot(real_cluster):
    one = real_cluster.create(real_cluster.tiny_file(), NO_DROPOUT).wait()
    four, gate = held_in_step(real_cluster, 3, NO_DROPOUT, "resources.slots_per_trial=4")
    pause(four, gate)
    real_cluster.det("experiment", "activate", four.id)

    assert dict(four.wait().curve()) == pytest.approx(dict(one.curve()), abs=1e-5)
    assert len(list(four.download().glob("rng_state_*.pth"))) == 4
    if real_cluster.agents:
        assert all(f"agent_id={agent.name}," in four.log() for agent in real_cluster.agents)


@pytest.fixture
def s3_storage(throwaway_cluster):
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    client = boto3.client(
        "s3", "us-east-1", endpoint_url=url, aws_access_key_id="a", aws_secret_access_key="b"
    )
    client.create_bucket(Bucket="runs")
    storage = {"type": "s3", "bucket": "runs", "endpoint_url": url}
    yield storage | {"access_key": "dummy-key", "secret_key": "dummy-secret"}, client
    server.stop()


def paused_and_resumed(cluster, storage):
    experiment, gate = held_in_step(cluster, 3, checkpoint_storage=storage)
    pause(experiment, gate)
    cluster.det("experiment", "activate", experiment.id)
    assert experiment.wait().resumes() == [3]
    return experiment


def test_directory_storage(real_cluster, unbroken):
    folder = real_cluster.shared / "directory-storage"
    folder.mkdir()
    storage = {"type": "directory", "container_path": str(folder)}
    experiment = paused_and_resumed(real_cluster, storage)
    assert_as_unbroken(experiment, unbroken)
    assert (folder / experiment.checkpoints()[8] / "model.safetensors").is_file()


def test_s3_storage(throwaway_cluster, unbroken, s3_storage, tmp_path):
    storage, client = s3_storage
    experiment = paused_and_resumed(throwaway_cluster, storage)
    key = f"{experiment.checkpoints()[8]}/model.safetensors"
    client.download_file("runs", key, tmp_path / "model.safetensors")
    tiny.assert_same_weights(tmp_path, unbroken.download())
    assert "dummy-secret" not in experiment.log()

    job = {"task": "prepare", "model": "tiny", "data": {"train": "train.jsonl"}}
    job["output"] = "s3://runs/prepared"
    throwaway_cluster.create(
        throwaway_cluster.tiny_file(hyperparameters=job, checkpoint_storage=storage)
    ).wait()
    assert client.head_object(Bucket="runs", Key="prepared/prepared.json")["ContentLength"]


def test_deleted_checkpoints_are_an_error_that_names_one(real_cluster):
    experiment, gate = held_in_step(real_cluster, 2)
    pause(experiment, gate)
    (name,) = experiment.checkpoints().values()
    real_cluster.det("checkpoint", "delete", name, "--yes")
    until(lambda: not experiment.checkpoints(), 120, pause=0.5)
    real_cluster.det("experiment", "activate", experiment.id)
    assert f"Checkpoint {name} is gone" in experiment.wait("ERROR").log()


def test_profiler_tensorboard_and_a_mounted_hub_token(throwaway_cluster):
    cluster = throwaway_cluster
    token = cluster.shared / "token"
    token.write_text("hf_notARealToken")
    config = read_yaml(cluster.tiny_file(profiling={"enabled": True}))
    config["environment"]["environment_variables"] += [
        f"HF_TOKEN_PATH={token}",
        f"DETLLM_CACHE={cluster.shared}/cache",
    ]
    check = "import huggingface_hub as hub; print('token length', len(hub.get_token()))"
    config["entrypoint"] = f'python3 -c "{check}" && {config["entrypoint"]}'
    file = cluster.shared / "profiled.yaml"
    file.write_text(to_yaml(config))
    gate = Gate(cluster, 2)  # The profiler reports only after ten seconds.
    experiments = [cluster.create(file), cluster.create(file)]
    gate.wait()
    trial = experiments[0].trial["id"]
    series = f"trials/{trial}/profiler/available_series"
    until(lambda: cluster.stream(series)[0]["labels"], 120, pause=1)
    gate.open()
    logs = "".join(experiment.wait().log() for experiment in experiments)

    assert "token length 16" in logs and "hf_notARealToken" not in logs
    assert logs.count("Tokenizing train.jsonl") == 1
    assert list(
        (cluster.shared / "storage").glob(f"*/tensorboard/experiment/*/trial/{trial}/events*")
    )


def test_track_records_a_local_run_across_a_pause(real_cluster, model_dir, tmp_path):
    file = tiny.write_experiment(tmp_path / "job.yaml", tiny.job(tmp_path, model_dir))
    command = ("run", file, "--out", tmp_path / "run", "--track", "--slots", 2)
    interrupt = functools.partial(faults.signal_launcher, 3, signal.SIGINT)
    first = detllm(*command, env=real_cluster.variables, before=interrupt).ok()
    experiment = Experiment(real_cluster, int(re.search(r"/experiments/(\d+)", first.stderr)[1]))
    assert experiment.state == "PAUSED"
    assert len(experiment.curve()) == 3

    detllm(*command, env=real_cluster.variables).ok()
    assert experiment.state == "COMPLETED"
    assert experiment.curve() == tiny.curve(tmp_path / "run")
    assert experiment.trial["hparams"]["training"]["learning_rate"] == 1e-2
    assert tiny.resumes(tmp_path / "run") == [3]
    assert "Resuming at step 3" in experiment.log()  # The local log reaches the master.
