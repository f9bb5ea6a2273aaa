"""A Hub, a master and W&B that are busy, and a Hub repository that gains commits."""

import functools
import hashlib
import re
import time

import pytest

from determined_llm.config.data import Source
from determined_llm.data.reading.sources import open_source
from determined_llm.records.job_file import write_job_file
from determined_llm.records.run_folder import CheckpointRecord
from determined_llm.runtime.master import download_checkpoint
from determined_llm.utils.errors import Outage, UserError
from determined_llm.utils.trees import read_yaml
from tests.callback.test_on_a_cluster import POLICY, master, settled  # noqa: F401
from tests.cluster import standin_api
from tests.cluster.standin import Refusal
from tests.local.test_search import choice, outcomes
from tests.runtime.servers import serving
from tests.support import tiny
from tests.support.faults import pause_at
from tests.support.processes import detllm

NAME = "team/base"


class Hub:
    """One model's repository."""

    def __init__(self, folder):
        self.commits, self.busy = {}, lambda path: None
        self.first = self.push({path.name: path.read_bytes() for path in folder.iterdir()})

    def push(self, changes):
        files = next(reversed(self.commits.values()), {}) | changes
        self.head = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[self.head] = files
        return self.head

    def __call__(self, request):
        path = request.path.partition("?")[0]
        if status := self.busy(path):
            return status, b"Try later"
        if NAME not in path:
            return 404, b"", {"X-Error-Code": "RepoNotFound"}
        commit = next(iter(re.findall("[0-9a-f]{40}", path)), self.head)
        files, headers = self.commits[commit], {"X-Repo-Commit": commit}
        if "/commits/" in path:
            about = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "title": "", "message": ""}
            return 200, [about | {"id": each} for each in self.commits]
        if re.fullmatch(rf"/api/models/{NAME}(/revision/\w+)?", path):
            return 200, {"id": NAME, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        if (content := files.get(path.rpartition("/")[2])) is None:
            return 404, b"", headers | {"X-Error-Code": "EntryNotFound"}
        return 200, content, headers | {"ETag": hashlib.sha1(content).hexdigest()}


def use_hub(url, cache, fault=None):
    """The client read its variables when it was imported, before this process was forked."""
    from huggingface_hub import constants, hf_api
    from huggingface_hub.utils import _http

    constants.ENDPOINT = hf_api.api.endpoint = url
    constants.HUGGINGFACE_CO_URL_TEMPLATE = url + "/{repo_id}/resolve/{revision}/{filename}"
    constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = str(cache), False
    _http.time = type("Hurried", (), {"sleep": staticmethod(lambda _: None), "time": time.time})
    if fault:
        fault[0](*fault[1:])


@pytest.fixture
def hub(model_dir):
    hub = Hub(model_dir)
    with serving(hub) as hub.url:
        yield hub


def as_first_released(checkpoint):
    """It recorded no commit, but only a digest of it."""
    record, described = CheckpointRecord.read(checkpoint), read_yaml(checkpoint / "job.yaml")
    write_job_file(checkpoint, {}, described["given"])
    record.files, record.checksums = {}, {}
    record.write(checkpoint)


def test_a_resume_goes_on_from_the_recorded_commit(run, hub, tmp_path):
    def start(name, cache, fault=None):
        job = (f"model.name={NAME}", "lora=true")
        return run(name, *job, fault=(use_hub, hub.url, tmp_path / cache, fault)).ok().stderr

    run("unbroken", "lora=true").ok()
    start("run", "a", pause_at(2))
    other = tiny.save_model(tmp_path / "other", initializer_range=0.5)
    hub.push({"README.md": b"New", "model.safetensors": (other / "model.safetensors").read_bytes()})
    assert "Resuming at step 2" in start("run", "b", pause_at(3))
    as_first_released(tmp_path / "run/checkpoints/checkpoint-3")
    assert hub.first in start("run", "c")
    tiny.assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert read_yaml(tmp_path / "run/model/job.yaml")["hub_commits"] == {NAME: hub.first}


@pytest.mark.parametrize("file", ["config.json", "chat_template.jinja"])
def test_a_file_that_a_busy_hub_withholds_is_not_taken_for_absent(run, hub, tmp_path, file):
    hub.busy = lambda path: path.endswith(f"/{file}") and 503
    result = run("run", f"model.name={NAME}", fault=(use_hub, hub.url, tmp_path / "cache"))
    assert "Check the name" not in result.refused("busy or away (status 503)").stderr


def work_with_hub(url, cache):
    from determined_llm import worker

    use_hub(url, cache)
    worker.main()


@pytest.mark.parametrize(("name", "state"), [(NAME, "COMPLETED"), ("team/absent", "ERROR")])
def test_a_cluster_retries_only_outages(master, hub, tmp_path, monkeypatch, name, state):  # noqa: F811
    answer, refused = standin_api._answer, []

    def busy_master(master_, method, path, *rest):
        if path.endswith("/metrics") and len(refused) < 2:
            refused.append(path)
            raise Refusal((429, 500)[len(refused) - 1], "busy")
        return answer(master_, method, path, *rest)

    monkeypatch.setattr(standin_api, "_answer", busy_master)
    hub.busy = lambda _: all(trial.run_id == 1 for trial in master.trials.values()) and 429
    master.function = (work_with_hub, (hub.url, tmp_path / "cache"), {})
    config = {
        "entrypoint": "unused",
        "searcher": {"name": "single", "metric": "eval_loss"},
        "checkpoint_storage": {"type": "directory", "container_path": str(master.storage)},
        "hyperparameters": tiny.job(tmp_path, name, training={"max_steps": 2}),
        "log_policies": [POLICY],
    }
    trial = settled(master.create(config))
    assert (trial.state, trial.run_id) == (state, 2), trial.log
    assert "failure: " in trial.log and "Traceback" not in trial.log
    assert state == "ERROR" or (len(refused), trial.steps("training")) == (2, [1, 2])


@pytest.mark.parametrize("slots", tiny.slow_except([1], [1, 2]))
def test_a_search_retries_an_outage_and_resumes_after_one(hub, tmp_path, slots):
    training = {"learning_rate": choice(0.01, 0.02), "max_steps": 1}
    file = tiny.write_experiment(
        tmp_path / "search.yaml",
        tiny.job(tmp_path, NAME, training=training),
        searcher={"name": "grid", "metric": "eval_loss"},
        resources={"slots_per_trial": slots},
    )

    def search(restarts):
        flags = ("--out", tmp_path / "search", "--config", f"max_restarts={restarts}")
        before = functools.partial(use_hub, hub.url, tmp_path / "cache")
        return detllm("run", file, *flags, before=before)

    hub.busy = lambda _: 502
    search(0).refused("2 of 2 trials could not go on", "status 502")
    log = tmp_path / "search/trials/1/log.txt"
    hub.busy = lambda _: log.read_text().count("error:") < 2 and 502
    assert "Trial 1 met an outage, and will try again" in search("null").ok().stderr
    assert outcomes(tmp_path / "search") == ["completed", "completed"]

    best, metrics = tmp_path / "search/best.yaml", tmp_path / "search/trials/2/metrics.jsonl"
    expected = best.read_text(), metrics.read_text()
    metrics.write_text(re.sub(r'"eval_loss": \d', '"eval_loss": 9', expected[1]))
    assert "metrics.jsonl is damaged" in search("null").ok().stderr
    assert (best.read_text(), metrics.read_text()) == expected


@pytest.mark.parametrize(("status", "kind"), [(429, Outage), (500, Outage), (404, UserError)])
def test_a_download_from_a_busy_master(tmp_path, monkeypatch, status, kind):
    asked = []
    monkeypatch.setattr(time, "sleep", lambda _: None)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with serving(lambda request: asked.append(request.path) or (status, {})) as url:
        login = {"DET_MASTER": url, "DET_USER": "me", "DET_USER_TOKEN": "token"}
        for name, value in (login | {"DET_DEBUG_CONFIG_PATH": str(tmp_path)}).items():
            monkeypatch.setenv(name, value)
        with pytest.raises(UserError, match="Cannot download checkpoint") as raised:
            download_checkpoint("0" * 32)
    assert type(raised.value) is kind and (len(asked) > 1) == (kind is Outage)


@pytest.mark.slow
@pytest.mark.parametrize(("status", "phrase"), [(503, "busy or away"), (401, "Set WANDB_API_KEY")])
def test_a_busy_wandb_is_an_outage_and_a_wrong_key_is_not(run, tmp_path, status, phrase):
    with serving(lambda _: (status, {"errors": [{"message": "no"}]})) as url:
        variables = [f"WANDB_BASE_URL={url}", f"WANDB_API_KEY={'a' * 40}", "WANDB_INIT_TIMEOUT=2"]
        variables += [f"WANDB_{kind}_DIR={tmp_path}" for kind in ("CONFIG", "CACHE", "DATA")]
        environment = f"environment.environment_variables={variables}"
        run("run", "training.report_to=wandb", environment).refused(phrase)


@pytest.mark.parametrize(("status", "kind"), [(429, Outage), (503, Outage), (404, UserError)])
def test_a_data_set_on_a_busy_hub(tmp_path, monkeypatch, status, kind):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    with serving(
        lambda _: (status, b"", {"X-Error-Code": "RepoNotFound"} if status == 404 else {})
    ) as url:
        monkeypatch.setattr("datasets.config.HF_ENDPOINT", url)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        with pytest.raises(UserError, match="team/notes") as raised:
            open_source(Source(path="team/notes"), "data.train", "train")
    assert type(raised.value) is kind
