import os
import tempfile
from pathlib import Path

import pytest

from tests.cluster import containers, standin_api, throwaway
from tests.cluster.agent import Agent
from tests.cluster.client import Cluster
from tests.support.processes import until


@pytest.fixture(scope="session")
def real_cluster(tmp_path_factory):
    if url := os.environ.get("DET_MASTER"):
        parent = os.environ.get("DETLLM_SHARED_DIR")
        if not parent:
            pytest.skip("set DETLLM_SHARED_DIR to a folder that this machine and all agents mount")
        with tempfile.TemporaryDirectory(dir=parent) as shared:
            Path(shared).chmod(0o777)
            yield Cluster(url, shared, login={})
        return
    if not throwaway.is_configured():
        pytest.skip(f"no real master: set DET_MASTER, or {throwaway.BINARY} and {throwaway.ROOT}")
    shared = tmp_path_factory.mktemp("real")
    (shared / "storage").mkdir()
    with throwaway.master(shared / "storage") as password:
        agents = [Agent(throwaway.URL, f"agent-{number}", slots=2) for number in range(2)]
        cluster = Cluster(
            throwaway.URL,
            shared,
            {"DET_USER": "admin", "DET_PASS": password},
            agents,
            kill_tasks=lambda: [agent.kill_tasks() for agent in agents],
        )
        until(lambda: len(cluster.get("agents")["agents"]) == 2, 30)
        yield cluster
        for agent in agents:
            agent.vanish()


@pytest.fixture(scope="session")
def standin_cluster(tmp_path_factory):
    if not containers.available():
        pytest.skip("this machine does not allow mount namespaces (unshare)")
    shared = tmp_path_factory.mktemp("standin")
    (shared / "storage").mkdir()
    with standin_api.serving(shared / "storage", standin_api.in_container) as master:
        yield Cluster(
            master.url,
            shared,
            {"DET_USER": "determined", "DET_PASS": "unused"},
            kill_tasks=lambda: [
                trial.task.kill() for trial in master.trials.values() if trial.task
            ],
        )


@pytest.fixture(
    scope="session",
    params=[
        pytest.param("standin_cluster", marks=pytest.mark.slow),
        pytest.param("real_cluster", marks=pytest.mark.cluster),
    ],
)
def cluster(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def throwaway_cluster(real_cluster):
    if not real_cluster.agents:
        pytest.skip("this needs the throwaway cluster's own agents and network")
    return real_cluster
