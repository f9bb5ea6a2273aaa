"""Trials in real containers, which Determined's stock agent starts.

Every job runs once as root and once as another user. A "bare" container has only what PyTorch's
image has, so the hook installs the rest. A "built" one comes from our Dockerfile, and can install
nothing.
"""

import copy
import datetime
import json
import os

import pytest
from transformers import AutoModelForCausalLM

from determined_llm.utils.trees import read_yaml
from tests.cluster import engine, throwaway
from tests.cluster.client import Cluster, Experiment, Gate
from tests.cluster.test_contract import assert_as_unbroken, pause
from tests.cluster.test_pipelines import on_a_laptop, release, stages_of, submit
from tests.pipeline import shrunk
from tests.support import tiny
from tests.support.processes import detllm, until

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(3600)]

PORT = 8081  # The master with the test agents may be running too.
OTHER_UID = 1234
NO_DROPOUT = "hyperparameters.model.config.attention_dropout=0.0"


@pytest.fixture(scope="module")
def docker():
    if os.environ.get("DET_MASTER"):
        pytest.skip("this needs the throwaway cluster's own network")
    if missing := engine.missing():
        pytest.skip(f"real containers need {', '.join(missing)}")
    with engine.running() as running:
        running.build_image()
        yield running


@pytest.fixture(scope="module")
def as_root(docker, tmp_path_factory):
    shared = tmp_path_factory.mktemp("containers")
    (shared / "storage").mkdir()
    for folder in (shared, shared / "storage"):
        folder.chmod(0o777)
    # The master cleans up checkpoints in its default image.
    image = {"cpu": engine.BUILT_IMAGE, "cuda": engine.BUILT_IMAGE}
    defaults = {"bind_mounts": engine.MOUNTS, "image": image}
    with throwaway.master(shared / "storage", PORT, defaults) as password:
        for number in range(2):
            docker.start_agent(f"agent-{number}", PORT)
        cluster = Cluster(
            f"http://127.0.0.1:{PORT}", shared, {"DET_USER": "admin", "DET_PASS": password}
        )
        until(lambda: len(cluster.get("agents")["agents"]) == 2, 120, pause=0.5)
        cluster.uid = 0
        yield cluster


@pytest.fixture(scope="module")
def as_other_user(as_root):
    """The same cluster, for a user whose containers do not run as root."""
    group = {"agentUid": OTHER_UID, "agentGid": OTHER_UID}
    group |= {"agentUser": "other", "agentGroup": "other"}
    user = {"username": "other", "active": True, "agentUserGroup": group}
    as_root.post("users", {"user": user, "password": as_root.variables["DET_PASS"]})
    cluster = copy.copy(as_root)
    cluster.variables = as_root.variables | {"DET_USER": "other"}
    cluster.uid = OTHER_UID
    return cluster


@pytest.fixture(params=["as_root", "as_other_user"])
def cluster(request):
    return request.getfixturevalue(request.param)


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


def create_tiny(cluster, *overrides, **sections):
    """Create the tiny job of eight steps, in the built image."""
    file = cluster.tiny_file(reproducibility={"experiment_seed": 1}, **sections)
    return cluster.create(file, f"environment.image={engine.BUILT_IMAGE}", NO_DROPOUT, *overrides)


def in_built_image(pipeline):
    pipeline["environment"]["image"] = engine.BUILT_IMAGE
    for stage in pipeline["hyperparameters"]["stages"]:
        stage["set"]["environment.image"] = engine.BUILT_IMAGE
    return pipeline


def assert_stored_by_its_user(experiment):
    checkpoints = experiment.checkpoints()
    last = experiment.cluster.shared / "storage" / checkpoints[max(checkpoints)]
    assert last.stat().st_uid == experiment.cluster.uid


@pytest.fixture(scope="module")
def unbroken(as_root):
    experiment = finished(create_tiny(as_root))
    print("built:", seconds_to_start(experiment), "at a load of", os.getloadavg())
    return experiment


def test_the_base_of_the_containers_has_no_more_programs_than_pytorchs_image(docker):
    programs = "for name in gcc g++ nvcc git sshd; do command -v $name; done; true"
    found = docker.docker("run", "--rm", engine.BARE_IMAGE, "sh", "-c", programs)
    assert found.split() == ["/usr/bin/gcc"]


def test_a_pause_and_a_resume_in_built_containers(cluster, unbroken):
    gate = Gate(cluster, 3)
    experiment = create_tiny(cluster)
    gate.wait()
    pause(experiment, gate)
    assert max(experiment.checkpoints()) == 3

    cluster.det("experiment", "activate", experiment.id)
    assert_as_unbroken(finished(experiment), unbroken)
    assert experiment.resumes() == [3]
    until(lambda: 2 not in experiment.checkpoints(), 300, pause=1)  # The master cleans it up.
    assert_stored_by_its_user(experiment)


def test_asha_stops_a_trial_in_built_containers(cluster):
    searcher = {"name": "async_halving", "metric": "eval_loss", "time_metric": "batches"}
    searcher |= {"max_time": 8, "num_rungs": 2, "max_trials": 3, "max_concurrent_trials": 2}
    job = read_yaml(cluster.tiny_file())["hyperparameters"]
    job["training"] = {
        "max_steps": 8,
        "learning_rate": {"type": "log", "base": 10, "minval": -4, "maxval": -2},
    }
    experiment = finished(create_tiny(cluster, searcher=searcher, hyperparameters=job))

    trials = cluster.get(f"experiments/{experiment.id}/trials")["trials"]
    assert [trial["state"] for trial in trials] == ["STATE_COMPLETED"] * 3
    steps = {trial["totalBatchesProcessed"] for trial in trials}
    assert steps == {2, 8}  # With this seed, the last trial has the lowest rate.


@pytest.mark.parametrize(
    ("setting", "path"),
    [
        ("fsdp=true", {"wrapper": "FSDP2", "shards": 2}),
        ("deepspeed=deepspeed_configs/zero3.json", {"zero_stage": 3}),
    ],
    ids=["fsdp2", "zero3"],
)
def test_a_sharded_model_spans_two_built_containers(cluster, unbroken, setting, path):
    overrides = [f"hyperparameters.training.{setting}", "resources.slots_per_trial=2"]
    if "shards" in path:
        overrides.append("hyperparameters.parallel.shard=2")
    experiment = finished(create_tiny(cluster, *overrides))
    assert all(f"agent_id=agent-{number}," in experiment.log() for number in range(2))
    assert path.items() <= experiment.paths().items()
    assert dict(experiment.curve()) == pytest.approx(dict(unbroken.curve()), abs=1e-5)


def test_infer_and_fetch_with_built_containers(cluster, unbroken, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(5))
    job = ("--input", rows, "--max-new-tokens", 4)
    remote = ("--model", f"experiment:{unbroken.id}", "--output", "answers.jsonl", "--cluster")
    image = ("--config", f"environment.image={engine.BUILT_IMAGE}")
    link = on_a_laptop(cluster, tmp_path, "infer", *job, *remote, *image).ok().stdout
    answers = finished(Experiment(cluster, int(link.rpartition("/")[2])))
    on_a_laptop(cluster, tmp_path, "fetch", f"experiment:{answers.id}", "--to", "got").ok()

    detllm("infer", *job, "--model", unbroken.download(), "--output", tmp_path / "here.jsonl").ok()
    assert (tmp_path / "got/answers.jsonl").read_text() == (tmp_path / "here.jsonl").read_text()


def test_the_thai_pipeline_runs_in_built_containers(cluster, tmp_path):
    config = shrunk.recipe("thai", cluster.context, "tiny") | {"name": f"thai{cluster.uid}"}
    driver = finished(submit(cluster, in_built_image(config)))
    assert len(stages_of(cluster, config)) == 5
    on_a_laptop(cluster, tmp_path, "fetch", f"experiment:{driver.id}", "--to", "all").ok()
    assert (tmp_path / "all/prepare/prepared.json").is_file()
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "all/publish").config.vocab_size > 320


def test_the_release_pipeline_runs_in_bare_containers(cluster, tmp_path):
    config = release(cluster, f"release{cluster.uid}", searches=True)
    # Scoring with ROUGE needs a package that the driver and the other stages do not get.
    shrunk.stage(config, "score")["require"] = {"rougeL": {"min": 0}}
    driver = finished(submit(cluster, config))
    stages = dict(stages_of(cluster, config))
    assert list(stages) == ["tune", "score", "publish", "answer"]
    assert all(stage.trial["restarts"] == 0 for stage in stages.values())
    assert len(cluster.get(f"experiments/{stages['tune'].id}/trials")["trials"]) == 2
    assert_stored_by_its_user(stages["tune"])

    on_a_laptop(cluster, tmp_path, "fetch", f"experiment:{driver.id}", "--to", "all").ok()
    assert "rougeL" in json.loads((tmp_path / "all/score/scores.json").read_text())
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "all/publish")


def test_const_yaml_runs_unchanged_in_bare_containers(cluster):
    experiment = finished(cluster.create("const.yaml"))
    print("bare:", seconds_to_start(experiment), "at a load of", os.getloadavg())
    losses = [loss for _, loss in experiment.curve("validation", "eval_loss")]
    assert losses[-1] < losses[0] / 2
    assert read_yaml(experiment.download() / "job.yaml")["versions"]["determined"] == "0.38.1"
    assert_stored_by_its_user(experiment)
