"""A stand-in for the Determined master, for experiments of one trial.

tests/cluster/test_contract.py holds it to the real master's behaviour.
"""

import base64
import io
import json
import re
import shutil
import tarfile
import threading
import time
import uuid
from pathlib import Path

import yaml

ENDED = ("COMPLETED", "ERROR", "CANCELED")


class Refusal(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message


def _as_trial_values(value):
    if isinstance(value, dict):
        if value.get("type") == "const":
            return value["val"]
        return {key: _as_trial_values(item) for key, item in value.items()}
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?e[-+]?\d+", value):
        value = float(value)  # The master's YAML reads 1e-3 as a number, and PyYAML does not.
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _merged(base, changes):
    nested = {
        key: _merged(base[key], value)
        for key, value in changes.items()
        if isinstance(value, dict) and isinstance(base.get(key), dict)
    }
    return base | changes | nested


class Trial:
    """An experiment and its only trial, which share an id."""

    def __init__(self, master, number, config, files, text):
        self.master, self.id, self.config, self.files = master, number, config, files
        self.text, self.labels = text, list(config.get("labels") or [])
        self.seconds = 0
        self.state = "ACTIVE"
        self.run_id = self.restarts = 0
        self.progress = 0.0
        self.metrics = []
        self.log = ""
        self.task = None
        self.preempt = threading.Event()
        self.acknowledged = self.killed = False

    @property
    def checkpoints(self):
        return [c for c in self.master.checkpoints.values() if c["taskId"] == str(self.id)]

    def steps(self, group):
        return [row["totalBatches"] for row in self.metrics if row["group"] == group]

    def context_archive(self):
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w:gz") as tar:
            for file in self.files:
                content = base64.b64decode(file["content"])
                entry = tarfile.TarInfo(file["path"])
                entry.type, entry.mode, entry.size = (
                    bytes([file["type"]]),
                    file["mode"],
                    len(content),
                )
                tar.addfile(entry, io.BytesIO(content))
        return base64.b64encode(archive.getvalue()).decode()

    def start(self):
        self.state = "ACTIVE"
        self.run_id += 1
        self.preempt = threading.Event()
        self.acknowledged = self.killed = False
        self.task = self.master.start_task(self, self._variables())
        threading.Thread(target=self._await_exit, daemon=True).start()

    def _variables(self):
        whole = [c for c in self.checkpoints if c["state"] == "STATE_COMPLETED"]
        latest = max(whole, key=lambda c: c["metadata"]["steps_completed"], default={})
        start = latest.get("uuid") or self.config["searcher"].get("source_checkpoint_uuid")
        given = self.config.get("environment", {}).get("environment_variables", [])
        return dict(variable.partition("=")[::2] for variable in given) | {
            "DET_MASTER": self.master.url,
            "DET_CLUSTER_ID": "stand-in",
            "DET_AGENT_ID": "agent",
            "DET_SLOT_IDS": json.dumps(list(range(self.slots))),
            "DET_TASK_TYPE": "TRIAL",
            "DET_TASK_ID": str(self.id),
            "DET_ALLOCATION_ID": f"{self.id}.{self.run_id}.{uuid.uuid4().hex}",
            "DET_RESOURCES_ID": "container",
            "DET_RESOURCES_TYPE": "docker-container",
            "DET_SESSION_TOKEN": "task-token",
            "DET_USER": "determined",
            "DET_USER_TOKEN": "user-token",
            "DET_EXPERIMENT_ID": str(self.id),
            "DET_TRIAL_ID": str(self.id),
            "DET_TRIAL_RUN_ID": str(self.run_id),
            "DET_TRIAL_SEED": "1",
            "DET_STEPS_COMPLETED": str(latest.get("metadata", {}).get("steps_completed", 0)),
            "DET_EXPERIMENT_CONFIG": json.dumps(self.config),
            "DET_HPARAMS": json.dumps(_as_trial_values(self.config.get("hyperparameters", {}))),
            **({"DET_LATEST_CHECKPOINT": start} if start else {}),
        }

    @property
    def slots(self):
        return self.config.get("resources", {}).get("slots_per_trial", 1)

    def _await_exit(self):
        began = time.monotonic()
        status, output = self.task.wait()
        self.seconds += time.monotonic() - began
        lines = [line for line in output.splitlines() if '"log_policies":' not in line]
        no_retry = [
            line
            for policy in self.config.get("log_policies", [])
            for line in lines
            if policy["action"] == "cancel_retries" and re.search(policy["pattern"], line)
        ]
        with self.master.lock:
            self.log += output
            if self.killed or self.state == "STOPPING_CANCELED":
                self._end("CANCELED")
            elif status == 0 and not self.acknowledged:
                self._end("COMPLETED")
            elif not self.acknowledged and no_retry:
                self.log += f"ERROR: (log {no_retry[0]!r} matched regex)\n"
                self._end("ERROR")
            else:
                self.restarts += not self.acknowledged
                if self.restarts > self.config.get("max_restarts", 5):
                    self._end("ERROR")
                elif self.state == "ACTIVE":
                    return self.start()
            self.task = None

    def _end(self, state):
        """Clean-up keeps the latest checkpoints, and the best by the validation at their step."""
        metric = self.config["searcher"]["metric"]
        scores = {
            row["totalBatches"]: row["metrics"][metric]
            for row in self.metrics
            if row["group"] == "validation" and metric in row["metrics"]
        }
        steps = [c["metadata"]["steps_completed"] for c in self.checkpoints]
        storage = self.config["checkpoint_storage"]
        latest = sorted(steps, reverse=True)[: storage.get("save_trial_latest", 1)]
        ranked = sorted(sorted(set(steps) & set(scores)), key=scores.get)
        kept = {*latest, *ranked[: storage.get("save_trial_best", 1)]}
        for checkpoint in self.checkpoints:
            if checkpoint["metadata"]["steps_completed"] not in kept:
                self.master.delete(checkpoint["uuid"])
        self.state = state

    def report(self, group, report):
        run, step = report["trialRunId"], report["stepsCompleted"]
        if run != self.run_id:
            raise Refusal(400, f"invalid run id, {run} (reported) != {self.run_id} (expected)")
        # A new run hides what an older one reported from this step on.
        self.metrics = [
            row
            for row in self.metrics
            if row["run"] == run or row["totalBatches"] < step + (row["group"] != group)
        ]
        values = report["metrics"]["avgMetrics"]
        for row in self.metrics:
            if (row["group"], row["totalBatches"]) == (group, step):
                if any(row["metrics"].get(name, value) != value for name, value in values.items()):
                    raise Refusal(400, "overwriting existing metric keys is not supported")
                row["metrics"] |= values
                return
        self.metrics.append({"group": group, "totalBatches": step, "run": run, "metrics": values})


class Master:
    def __init__(self, storage, start_task):
        self.storage = Path(storage)
        self.start_task = start_task
        self.url = None
        self.away_until = 0
        self.lock = threading.RLock()
        self.trials = {}
        self.checkpoints = {}

    def create(self, config, files=()):
        text = config if isinstance(config, str) else json.dumps(config)
        if isinstance(config, str):
            config = yaml.safe_load(config)  # YAML 1.1, like the master: a bare no is false.
        if "entrypoint" not in config or "metric" not in config.get("searcher", {}):
            raise Refusal(500, "invalid experiment configuration")
        storage = {"type": "shared_fs", "host_path": str(self.storage)}
        number = len(self.trials) + 1
        self.trials[number] = Trial(
            self, number, {"checkpoint_storage": storage} | config, files, text
        )
        self.trials[number].start()
        return self.trials[number]

    def cancel(self, trial):
        if trial.state not in ENDED:
            trial.state = "STOPPING_CANCELED" if trial.task else "CANCELED"
            trial.preempt.set()

    def pause(self, trial):
        if trial.state in ENDED:
            raise Refusal(400, f"experiment in incompatible state {trial.state}")
        trial.state = "PAUSED"
        trial.preempt.set()

    def activate(self, trial):
        trial.state = "ACTIVE"
        if trial.task is None:
            trial.start()

    def continue_(self, trial, overrides):
        if trial.state not in ENDED:
            raise Refusal(400, f"experiment in non terminal state '{trial.state}'")
        trial.config = _merged(trial.config, overrides)
        trial.restarts = 0
        trial.start()

    def kill(self, trial):
        if trial.task:
            trial.killed = True
            trial.task.kill()

    def delete(self, name):
        self.checkpoints[name]["state"] = "STATE_DELETED"
        shutil.rmtree(self.storage / name, ignore_errors=True)
