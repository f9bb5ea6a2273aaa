"""A test agent: it speaks Determined's agent protocol, and runs tasks without Docker."""

import base64
import contextlib
import json
import posixpath
import sys
import threading
import urllib.parse
import uuid

from websockets.sync.client import connect

from tests.cluster.containers import Container

VERSION = "0.38.1"
_TAR_DIRECTORY = ord("5")


class Agent:
    def __init__(self, master, name, slots):
        self.name = name
        self._master = urllib.parse.urlsplit(master)
        self._slots = slots
        self._containers = {}
        self._trials = set()
        query = {
            "id": name,
            "version": VERSION,
            "resource_pool": "default",
            "reconnect": "false",
            "hostname": name,
        }
        url = f"ws://{self._master.netloc}/agents?{urllib.parse.urlencode(query)}"
        self._socket = connect(url, max_size=2**27, ping_interval=None, proxy=None).__enter__()
        threading.Thread(target=self._serve, daemon=True).start()

    @property
    def is_training(self):
        return any(name in self._containers for name in self._trials)

    def kill_tasks(self, of_experiment=None):
        for container in list(self._containers.values()):
            if of_experiment is None or container.experiment == str(of_experiment):
                container.kill()

    def vanish(self):
        """As when the machine loses power: the master hears nothing more."""
        self._socket.close_socket()
        self.kill_tasks()

    def _send(self, **message):
        with contextlib.suppress(Exception):  # The connection is gone after vanish().
            self._socket.send(json.dumps(message))

    def _serve(self):
        with contextlib.suppress(Exception):
            for text in self._socket:
                message = json.loads(text)
                if options := message.get("MasterSetAgentOptions"):
                    self._announce(options)
                elif start := message.get("StartContainer"):
                    threading.Thread(target=self._run, args=(start,), daemon=True).start()
                elif (signal := message.get("SignalContainer")) and (
                    container := self._containers.get(signal["ContainerID"])
                ):
                    container.kill()

    def _announce(self, options):
        self._cluster = options["MasterInfo"]
        devices = [
            {"id": slot, "brand": "test", "uuid": str(uuid.uuid4()), "type": "cpu"}
            for slot in range(self._slots)
        ]
        started = {"Version": VERSION, "Devices": devices, "ResourcePoolName": "default"}
        self._send(AgentStarted=started | {"ContainersReattached": []})

    def _run(self, start):
        description, spec = start["Container"], start["Spec"]["RunSpec"]
        config = spec["ContainerConfig"]

        def enter(state, **details):
            self._send(
                ContainerStateChanged={"Container": description | {"state": state}, **details}
            )

        enter("PULLING")
        enter("STARTING")
        env = dict(variable.partition("=")[::2] for variable in config["Env"])
        mounts = [
            (mount["Source"], mount["Target"]) for mount in spec["HostConfig"].get("Mounts") or []
        ]
        container = Container(
            config["Cmd"],
            env | self._variables(description),
            _files(spec),
            mounts,
            config["WorkingDir"],
        )
        container.experiment = env.get("DET_EXPERIMENT_ID")
        self._containers[description["id"]] = container
        if "DET_TRIAL_ID" in env:
            self._trials.add(description["id"])
        info = {
            "Id": description["id"],
            "HostConfig": {"NetworkMode": "host"},
            "Config": {"ExposedPorts": config.get("ExposedPorts")},
        }
        enter("RUNNING", ContainerStarted={"ProxyAddress": "127.0.0.1", "ContainerInfo": info})
        status, output = container.wait()
        del self._containers[description["id"]]
        failure = None
        if status:
            print(f"{self.name}: exit {status}\n{output[-1500:]}", file=sys.stderr)
            kind = "container failed with non-zero exit code"
            failure = {"FailureType": kind, "ErrMsg": f"exit code {status}", "ExitCode": status}
        enter("TERMINATED", ContainerStopped={"Failure": failure})

    def _variables(self, description):
        return {
            "DET_CLUSTER_ID": self._cluster["cluster_id"],
            "DET_MASTER_ID": self._cluster["master_id"],
            "DET_MASTER": self._master.geturl(),
            "DET_MASTER_HOST": self._master.hostname,
            "DET_MASTER_ADDR": self._master.hostname,
            "DET_MASTER_PORT": str(self._master.port),
            "DET_AGENT_ID": self.name,
            "DET_CONTAINER_ID": description["id"],
            "DET_SLOT_IDS": json.dumps([device["id"] for device in description["devices"] or []]),
        }


def _files(spec):
    for archive in spec["Archives"]:
        for item in archive["Archive"] or []:
            path = posixpath.normpath(f"/{archive['Path']}/{item['path']}").lstrip("/")
            content = base64.b64decode(item["content"] or "")
            yield f"/{path}", item["mode"], None if item["type"] == _TAR_DIRECTORY else content
