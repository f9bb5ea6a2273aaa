"""The stand-in master's REST API on loopback, and its two ways of starting a task."""

import contextlib
import enum
import http.server
import inspect
import io
import json
import os
import re
import tarfile
import threading
import time
import urllib.parse

import yaml
from determined.common.api import bindings

from tests.cluster.containers import Container
from tests.cluster.standin import Master, Refusal
from tests.support.processes import free_port, start_ranks, wait_for_ranks

_TIME = "2026-01-01T00:00:00Z"
# The steps of a container's start, in the master's order.
_START = """
set -e
python3 -m determined.exec.prep_container --download_context_directory --resources
set -x; if [ -f startup-hook.sh ]; then source startup-hook.sh; fi; set +x
python3 -m determined.exec.prep_container --rendezvous
exec python3 -m determined.exec.launch
"""


def _ports():
    names = ("C10D_PORT", "INTER_TRAIN_PROCESS_COMM_PORT_1", "INTER_TRAIN_PROCESS_COMM_PORT_2")
    return {name: str(free_port()) for name in names}


def in_container(trial, variables):
    """The real harness, hook and launcher, from the uploaded files."""
    mounts = [(m["host_path"], m["container_path"]) for m in trial.config.get("bind_mounts", [])]
    storage = trial.config["checkpoint_storage"]
    if storage["type"] == "shared_fs":
        mounts.append((storage["host_path"], "/determined_shared_fs"))
    return Container(["bash", "-c", _START], variables | _ports(), mounts=mounts)


class Forked:
    """The real harness in warm processes, running a function in place of the entrypoint."""

    def __init__(self, trial, variables):
        target, args, kwargs = trial.master.function
        ports = [free_port(), free_port()]
        self._ranks = start_ranks(
            trial.slots, _as_task, trial.slots, ports, target, args, kwargs, env=variables
        )

    def kill(self, which=None):
        for index in which or range(len(self._ranks)):
            self._ranks[index].process.kill()

    def wait(self):
        result = wait_for_ranks(self._ranks)
        return result.status, result.stderr


def _as_task(slots, ports, target, args, kwargs):
    import determined
    from determined import core

    # What start-up would have left in /run/determined/info.
    info = determined.ClusterInfo._from_env()
    info._trial_info = determined.TrialInfo._from_env()
    info._rendezvous_info = determined.RendezvousInfo(["127.0.0.1"], 0, [slots])
    determined._info._info = info
    core.DistributedContext.__init__.__kwdefaults__.update(pub_port=ports[0], pull_port=ports[1])
    os.environ.update(GROUP_RANK="0", GROUP_WORLD_SIZE="1")
    target(*args, **kwargs)


def _message(kind, **given):
    """A reply that the client's bindings accept: `given`, and a blank for each required field."""
    blanks = {"str": "", "int": 0, "float": 0, "bool": False}
    fields = {}
    for name, parameter in inspect.signature(getattr(bindings, kind)).parameters.items():
        if parameter.default is not parameter.empty or name in given:
            continue
        annotation = getattr(parameter.annotation, "__name__", parameter.annotation)
        if annotation in blanks:
            fields[name] = _TIME if name.endswith("Time") else blanks[annotation]
        elif annotation.startswith("typing."):
            fields[name] = [] if "Sequence" in annotation else {}
        elif issubclass(getattr(bindings, annotation), enum.Enum):
            fields[name] = next(iter(getattr(bindings, annotation))).value
        else:
            fields[name] = _message(annotation)
    return fields | given


def _experiment(trial):
    return _message(
        "v1Experiment",
        id=trial.id,
        state=f"STATE_{trial.state}",
        progress=trial.progress,
        name=trial.config.get("name", ""),
        labels=trial.labels,
        originalConfig=trial.text,
        searcherMetric=trial.config["searcher"]["metric"],
        username="determined",
        projectId=1,
    )


def _trial(trial):
    return _message(
        "trialv1Trial",
        id=trial.id,
        state=f"STATE_{trial.state}",
        restarts=trial.restarts,
        taskId=str(trial.id),
        totalBatchesProcessed=max((row["totalBatches"] for row in trial.metrics), default=0),
        wallClockTime=trial.seconds,
    )


def _archive(folder):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for path in folder.iterdir():
            archive.add(path, path.name)
    return packed.getvalue()


def _answer(master, method, path, query, body):
    numbers = re.findall(r"/(\d+)(?=[./]|$)", path)
    trial = master.trials.get(int(numbers[0])) if numbers else None
    user = _message("v1User", username="determined", id=1, active=True)
    match [method, *path.removeprefix("/api/v1").strip("/").split("/")]:
        case ["GET", "info"]:
            return {"version": "0.38.1", "cluster_id": "stand-in", "master_id": "stand-in"}
        case ["GET", "master"]:
            return _message("v1GetMasterResponse", version="0.38.1", clusterId="stand-in")
        case ["POST", "auth", "login"] | ["GET", "me"] | ["GET", "auth", "user"]:
            return {"token": "user-token", "user": user}
        case ["POST", "experiments"]:
            if body.get("validateOnly"):
                return {"experiment": _message("v1Experiment"), "config": {}}
            created = master.create(body["config"], body["modelDefinition"])
            return {"experiment": _experiment(created), "config": created.config}
        case ["POST", "notebooks"] if body.get("preview"):
            return {"notebook": _message("v1Notebook"), "config": {}}
        case ["POST", "experiments", "continue"]:
            trial = master.trials[body["id"]]
            master.continue_(trial, yaml.safe_load(body["overrideConfig"]))
            return {"experiment": _experiment(trial)}
        case ["GET", "experiments"]:
            wanted = {query["labels"]} if "labels" in query else set()
            listed = [_experiment(t) for t in master.trials.values() if wanted <= set(t.labels)]
            return {"experiments": listed, "pagination": {}}
        case ["PUT", "experiments", _, "labels", label]:
            trial.labels = sorted({*trial.labels, label})
            return {"labels": trial.labels}
        case ["GET", "experiments", _, "model_def"]:
            return {"b64Tgz": trial.context_archive()}
        case ["GET", "experiments", _]:
            return {"experiment": _experiment(trial), "config": trial.config}
        case [
            "POST",
            "experiments" | "trials",
            _,
            "pause" | "activate" | "cancel" | "kill" as action,
        ]:
            getattr(master, action)(trial)
        case ["GET", "experiments", _, "trials"]:
            return {"trials": [_trial(trial)], "pagination": {}}
        case ["GET", "tasks", _]:
            ended = "STATE_RUNNING" if trial.task else "STATE_TERMINATED"
            return {"task": {"allocations": [{"state": ended}]}}
        case ["GET", "trials", _, "logs"]:
            return [{"message": line + "\n"} for line in trial.log.splitlines()]
        case ["GET", "trials", "metrics", "trial_metrics"]:
            rows = master.trials[int(query["trialIds"])].metrics
            key = "validation_metrics" if query["group"] == "validation" else "avg_metrics"
            chosen = [row for row in rows if row["group"] == query["group"]]
            listed = [row | {"metrics": {key: row["metrics"]}} for row in chosen]
            return [{"metrics": [_message("v1MetricsReport", **row) for row in listed]}]
        case ["GET", "trials", _, "checkpoints"]:
            return {"checkpoints": trial.checkpoints, "pagination": {}}
        case ["POST", "trials", _, "metrics"]:
            trial.report(body["group"], body["metrics"])
        case ["POST", "trials", _, "progress"]:
            trial.progress = body["progress"]
        case ["GET", "tasks", _, "context_directory"]:
            return {"b64Tgz": trial.context_archive()}
        case ["GET", "allocations", _, "resources", _, "rendezvous"]:
            return {
                "rendezvousInfo": {"addresses": ["127.0.0.1"], "rank": 0, "slots": [trial.slots]}
            }
        case ["POST", "allocations", _, "signals", "ack_preemption"]:
            trial.acknowledged = True
        case ["POST", "allocations", _, "acceleratorData"] | ["POST", "runs", "start"]:
            pass
        case ["POST", "checkpoints"]:
            owner = master.trials[int(body["taskId"])]
            body["training"] = {
                "experimentConfig": owner.config,
                "experimentId": owner.id,
                "trialId": owner.id,
                "hparams": {},
                "validationMetrics": {"avgMetrics": {}},
            }
            master.checkpoints[body["uuid"]] = body
        case ["GET", "checkpoints", name] if name in master.checkpoints:
            if not path.startswith("/api"):
                return _archive(master.storage / name)
            return {"checkpoint": master.checkpoints[name]}
        case _:
            raise Refusal(404, f"{method} {path} not found")
    return {}


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        master, url = self.server.master, urllib.parse.urlsplit(self.path)
        if time.monotonic() < master.away_until:
            return  # The connection closes with no reply.
        query = dict(urllib.parse.parse_qsl(url.query))
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        status = 200
        try:
            if waiting := re.search(r"allocations/(\d+)\..*/signals/preemption", url.path):
                signal = master.trials[int(waiting[1])].preempt
                reply = {"preempt": signal.wait(int(query["timeout_seconds"]))}
            else:
                with master.lock:
                    reply = _answer(master, self.command, url.path, query, body)
        except Refusal as refusal:
            status, reply = refusal.status, {"error": {"error": refusal.message}}
        messages = [{"result": item} for item in reply] if isinstance(reply, list) else [reply]
        with contextlib.suppress(ConnectionError):  # The task may have been killed.
            self.send_response(status)
            self.end_headers()
            is_file = isinstance(reply, bytes)
            self.wfile.write(reply if is_file else "\n".join(map(json.dumps, messages)).encode())

    do_POST = do_PUT = do_GET

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serving(storage, start_task):
    master = Master(storage, start_task)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.master, master.url = master, f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        yield master
    finally:
        for trial in master.trials.values():
            master.kill(trial)
        server.shutdown()
        server.server_close()
