"""Trials in real containers, which Determined's stock agent starts."""

import datetime
import os

import pytest

from determined_llm.utils.trees import read_yaml
from tests.cluster import engine, throwaway
from tests.cluster.client import Cluster
from tests.support.processes import until

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(3600)]

PORT = 8081  # The master with the test agents may be running too.


@pytest.fixture(scope="module")
def docker():
    if os.environ.get("DET_MASTER"):
        pytest.skip("this needs the throwaway cluster's own network")
    if missing := engine.missing():
        pytest.skip(f"real containers need {', '.join(missing)}")
    with engine.running() as running:
        yield running


@pytest.fixture(scope="module")
def as_root(docker, tmp_path_factory):
    shared = tmp_path_factory.mktemp("containers")
    (shared / "storage").mkdir()
    for folder in (shared, shared / "storage"):
        folder.chmod(0o777)
    defaults = {"bind_mounts": engine.MOUNTS}
    with throwaway.master(shared / "storage", PORT, defaults) as password:
        for number in range(2):
            docker.start_agent(f"agent-{number}", PORT)
        cluster = Cluster(
            f"http://127.0.0.1:{PORT}", shared, {"DET_USER": "admin", "DET_PASS": password}
        )
        until(lambda: len(cluster.get("agents")["agents"]) == 2, 120, pause=0.5)
        yield cluster


def finished(experiment):
    """Wait for an experiment, for longer than other tests do, and stop at its first failure."""

    def has_ended():
        has_failed = experiment.trial["restarts"] > 0
        assert not has_failed, experiment.log()[-6000:]
        return experiment.state in ("COMPLETED", "ERROR", "CANCELED")

    until(has_ended, 3000, pause=3)
    return experiment.wait()


def seconds_to_start(experiment):
    """Return the seconds that each part of a trial's start took, by its log."""
    lines = experiment.cluster.stream(f"trials/{experiment.trial['id']}/logs")

    def time_of(phrase):
        line = next(line for line in lines if phrase in line["message"])
        return datetime.datetime.fromisoformat(line["timestamp"]).timestamp()

    pages = experiment.cluster.stream(
        "trials/metrics/trial_metrics", trialIds=experiment.trial["id"], group="training"
    )
    first_step = min(row["endTime"] for page in pages for row in page["metrics"])
    hook_start = time_of("source startup-hook.sh")
    hook_end = time_of("+ set +x")
    first_line = time_of("detllm: Tokenizing")
    return {
        "Determined": hook_start - time_of(""),
        "hook": hook_end - hook_start,
        "to our first line": first_line - hook_end,
        "to the first step": datetime.datetime.fromisoformat(first_step).timestamp() - first_line,
    }


def test_const_yaml_runs_unchanged_in_bare_containers(docker, as_root):
    programs = "for name in gcc g++ nvcc git sshd; do command -v $name; done; true"
    found = docker.docker("run", "--rm", engine.BARE_IMAGE, "sh", "-c", programs)
    assert found.split() == ["/usr/bin/gcc"]

    experiment = finished(as_root.create("const.yaml"))
    print(seconds_to_start(experiment), "at a load of", os.getloadavg())
    losses = [loss for _, loss in experiment.curve("validation", "eval_loss")]
    assert losses[-1] < losses[0] / 2
    assert read_yaml(experiment.download() / "job.yaml")["versions"]["determined"] == "0.38.1"
