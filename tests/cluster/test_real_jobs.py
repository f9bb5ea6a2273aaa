"""DeepSpeed, inference and the model registry, on a real master."""

import re

import pytest
from transformers import AutoModelForCausalLM

from tests.cluster.test_contract import held_in_step, pause
from tests.cluster.test_real_master import NO_DROPOUT
from tests.support import tiny
from tests.support.processes import detllm, until

pytestmark = pytest.mark.cluster
NO_METRIC = {"name": "single", "metric": "none"}
_SLOW_WORKER = """
import os, time
from determined_llm import worker
from determined_llm.inference.local import LocalEngine

original = LocalEngine._row
if os.environ["DET_TRIAL_RUN_ID"] == "1":
    LocalEngine._row = lambda *arguments: time.sleep(0.3) or original(*arguments)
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
    assert "ZeRO stage 3" in experiment.log() and "Resuming at step 3" in experiment.log()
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
    cluster.det("experiment", "delete", experiment.id, "--yes")
    until(
        lambda: experiment.id not in [e["id"] for e in cluster.get("experiments")["experiments"]],
        120,
        pause=1,
    )
    (output,) = cluster.shared.glob("storage/detllm-outputs/*/answers.jsonl")
    assert output.read_text() == (tmp_path / "local.jsonl").read_text()


def test_registry_from_the_cluster_and_from_this_machine(real_cluster, trained, tmp_path):
    job = {"task": "export", "model": f"experiment:{trained.id}", "export": {"registry": "tickets"}}
    log = (
        real_cluster.create(real_cluster.tiny_file(hyperparameters=job, searcher=NO_METRIC))
        .wait()
        .log()
    )
    assert "Registered as registry:tickets/1" in log
    env = real_cluster.variables
    again = detllm(
        "export", "registry:tickets/1", "--to", tmp_path / "a", "--registry", "tickets", env=env
    )
    assert "registry:tickets/2" in again.ok().stderr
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
