"""Drives a master as a user does, with the real `det` CLI, and reads back what it holds."""

import json
import os
import re
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

from determined.common import api
from determined.common.api import authentication, certs

from determined_llm.utils.trees import read_yaml, to_yaml
from tests.support import tiny
from tests.support.processes import until

# The worker, but a file in the shared folder can hold it inside a step.
_GATED_WORKER = """
import os, pathlib, time
from determined_llm import worker
from determined_llm.training.trainer import StepTrainer

original = StepTrainer.training_step

def training_step(self, *args):
    gate = pathlib.Path(os.environ["TEST_GATE"] + str(self.state.global_step + 1))
    if gate.exists():
        gate.with_suffix(".reached").touch()
    while gate.exists():
        time.sleep(0.05)
    return original(self, *args)

StepTrainer.training_step = training_step
worker.main()
"""
CONTEXT_VERSION = "0+uploaded"


class Cluster:
    def __init__(self, url, shared, login, agents=None, kill_tasks=None):
        """`shared` is a folder that the tasks can mount. `login` holds DET_USER and DET_PASS."""
        self.url, self.shared, self.agents, self.kill_tasks = url, Path(shared), agents, kill_tasks
        self.variables = login | {"DET_MASTER": url}
        if login:  # Keeps the test's tokens out of the user's own.
            self.variables["XDG_CONFIG_HOME"] = str(self.shared / "det-config")
        master = api.canonicalize_master_url(url)
        cert = certs.default_load(master)
        if login:
            self._session = authentication.login(master, login["DET_USER"], login["DET_PASS"], cert)
        else:
            self._session = authentication.login_with_cache(master, cert=cert)
        self.context = self._make_context()

    def _make_context(self):
        """A fresh clone after `make`, with a tiny model and its data added."""
        context = self.shared / "context"
        skipped = shutil.ignore_patterns(".git", ".venv", "runs", ".*_cache", "__pycache__")
        shutil.copytree(tiny.ROOT, context, ignore=skipped)
        for folder in (".venv", "runs"):
            (context / folder).mkdir()
            with (context / folder / "large").open("wb") as stream:
                stream.truncate(100 * 2**20)  # Past the upload limit, unless it is ignored.
        package = context / "determined_llm/utils/version.py"
        package.write_text(f"{package.read_text()}\n__version__ = {CONTEXT_VERSION!r}\n")
        tiny.save_model(context / "tiny", attention_dropout=0.1)
        tiny.write_jsonl(context / "train.jsonl", tiny.rows(21))
        (context / "gated_worker.py").write_text(_GATED_WORKER)
        return context

    def det(self, *arguments):
        command = [Path(sys.executable).with_name("det"), *map(str, arguments)]
        result = subprocess.run(
            command,
            cwd=self.context,
            env=os.environ | self.variables,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def create(self, file, *overrides, template=None):
        flags = [word for override in overrides for word in ("--config", override)]
        if template:
            name = f"template-{uuid.uuid4().hex}"
            (self.shared / name).write_text(to_yaml(template))
            self.det("template", "create", name, self.shared / name)
            flags += ["--template", name]
        output = self.det("experiment", "create", file, ".", *flags)
        return Experiment(self, int(re.search(r"Created experiment (\d+)", output)[1]))

    def tiny_file(self, **sections):
        """const.yaml with a tiny job of eight steps, which `Gate` can hold."""
        config = read_yaml(self.context / "const.yaml")
        config["entrypoint"] = (
            "python3 -m determined.launch.torch_distributed python3 gated_worker.py"
        )
        config["environment"]["environment_variables"].append(f"TEST_GATE={self.shared}/gate")
        config["bind_mounts"] = [
            {"host_path": str(self.shared), "container_path": str(self.shared)}
        ]
        config["hyperparameters"] = {
            "task": "sft",
            "global_batch_size": 6,
            "model": {"name": "tiny"},
            "data": {"train": "train.jsonl"},
            "training": {"learning_rate": 1e-2, "max_steps": 8, "save_steps": 2},
        }
        path = self.shared / "experiment.yaml"
        path.write_text(to_yaml({k: v for k, v in (config | sections).items() if v is not None}))
        return path

    def get(self, path, **query):
        return self._session.get(f"api/v1/{path}", params=query).json()

    def post(self, path, body):
        return self._session.post(f"api/v1/{path}", json=body).json()

    def stream(self, path, **query):
        text = self._session.get(f"api/v1/{path}", params=query).text
        return [json.loads(line)["result"] for line in text.split("\n") if line]


class Gate:
    """Holds a tiny job inside one step, from now until it is opened."""

    def __init__(self, cluster, step):
        self._path = cluster.shared / f"gate{step}"
        self._path.with_suffix(".reached").unlink(missing_ok=True)
        self._path.touch()

    def wait(self):
        until(self._path.with_suffix(".reached").exists, 300)

    def open(self):
        self._path.unlink()


class Experiment:
    def __init__(self, cluster, number):
        self.cluster, self.id = cluster, number

    @property
    def details(self):
        return self.cluster.get(f"experiments/{self.id}")["experiment"]

    @property
    def state(self):
        return self.details["state"].removeprefix("STATE_")

    @property
    def trial(self):
        return until(lambda: self.cluster.get(f"experiments/{self.id}/trials")["trials"], 60)[0]

    def wait(self, expected="COMPLETED"):
        until(lambda: self.state in ("COMPLETED", "ERROR", "CANCELED"), 850, pause=0.3)
        assert self.state == expected, self.log()[-6000:]
        return self

    def wait_until_stopped(self):
        def allocations():
            return self.cluster.get(f"tasks/{self.trial['taskId']}")["task"]["allocations"]

        until(lambda: all(a["state"] == "STATE_TERMINATED" for a in allocations()), pause=0.3)

    def log(self):
        lines = self.cluster.stream(f"trials/{self.trial['id']}/logs")
        return "".join(line["message"] for line in lines)

    def metrics(self, group):
        pages = self.cluster.stream(
            "trials/metrics/trial_metrics", trialIds=self.trial["id"], group=group
        )
        rows = sorted(
            (row for page in pages for row in page["metrics"]), key=lambda r: r["totalBatches"]
        )
        key = "validation_metrics" if group == "validation" else "avg_metrics"
        return [(row["totalBatches"], row["metrics"][key]) for row in rows]

    def curve(self, group="training", name="loss"):
        return [(step, metrics[name]) for step, metrics in self.metrics(group)]

    def checkpoints(self):
        """The UUIDs of those still stored, by step."""
        listed = self.cluster.get(f"trials/{self.trial['id']}/checkpoints")["checkpoints"]
        stored = [checkpoint for checkpoint in listed if checkpoint["state"] == "STATE_COMPLETED"]
        return {c["metadata"]["steps_completed"]: c["uuid"] for c in stored}

    def resumes(self):
        """The steps at which it was resumed, as its last checkpoint records them."""
        return tiny.resumes(self.download())

    def paths(self):
        """How its last start carried out the job, as its last checkpoint records it."""
        return read_yaml(self.download() / "job.yaml")["paths"]

    def download(self, step=None):
        checkpoints = self.checkpoints()
        name = checkpoints[step or max(checkpoints)]
        folder = self.cluster.shared / "downloads" / name
        if not folder.exists():
            self.cluster.det("checkpoint", "download", name, "--output-dir", folder)
        return folder
