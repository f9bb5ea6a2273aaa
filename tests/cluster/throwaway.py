"""A real Determined master and PostgreSQL that live for one test run.

The master listens on every interface and lets any agent join, so it starts only in a private
network namespace. `python -m tests.cluster.throwaway COMMAND` runs a command in one.
"""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import requests

from determined_llm.utils.trees import read_yaml, to_yaml
from tests.cluster.containers import unshare
from tests.support.processes import until

BINARY, ROOT = "DETLLM_MASTER_BINARY", "DETLLM_MASTER_ROOT"
URL = "http://127.0.0.1:8080"
_FIRST_MASTERS_TASK_PORTS = [*range(12350, 12400), *range(29400, 29450)]
"""Each master deals out these ports to its tasks. All tasks here share one network."""


def is_configured():
    return bool(os.environ.get(BINARY) and os.environ.get(ROOT))


def _postgres_program(name):
    found = shutil.which(name) or max(
        Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=None
    )
    assert found, f"PostgreSQL's {name} is needed. Install the server, or put it on PATH."
    return found


def _answers(port):
    try:
        return requests.get(f"http://127.0.0.1:{port}/info", timeout=5).ok
    except requests.ConnectionError:
        return False


def assert_private_network():
    interfaces = [name for _, name in socket.if_nameindex()]
    assert os.environ.get("DETLLM_PRIVATE_NETWORK") and "eth0" not in interfaces, (
        "Start the throwaway cluster with `make test-cluster`."
    )


@contextlib.contextmanager
def master(storage, port=8080, container_defaults=None):
    """Yields the admin's password. One on another port can run beside the one on 8080."""
    assert_private_network()
    database_port = port - 8080 + 5432
    password = f"Aa1{secrets.token_hex(8)}"
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="detllm-master-")))
        log = stack.enter_context((folder / "log").open("w"))

        def start(*command, **options):
            process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, **options)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        shutil.chown(folder, "nobody")  # PostgreSQL refuses to run as root.
        database = folder / "database"
        initdb = [_postgres_program("initdb"), "-D", database, "-U", "postgres", "-A", "trust"]
        assert start(*initdb, "-E", "UTF8", user="nobody").wait() == 0, (folder / "log").read_text()
        server = [_postgres_program("postgres"), "-D", database, "-k", folder, "-h", "127.0.0.1"]
        start(*server, "-F", "-p", str(database_port), user="nobody")
        until(lambda: socket.socket().connect_ex(("127.0.0.1", database_port)) == 0, 60)
        config = {
            "root": os.environ[ROOT],
            "port": port,
            "db": {
                "host": "127.0.0.1",
                "port": str(database_port),
                "user": "postgres",
                "name": "postgres",
            },
            "checkpoint_storage": {"type": "shared_fs", "host_path": str(storage)},
            "cache": {"cache_dir": str(folder / "cache")},
            "telemetry": {"enabled": False},
            "security": {"initial_user_password": password},
            "resource_pools": [{"pool_name": "default", "agent_reconnect_wait": "3s"}],
        }
        if port != 8080:
            config["reserved_ports"] = _FIRST_MASTERS_TASK_PORTS
        if container_defaults:
            config["task_container_defaults"] = container_defaults
        (folder / "master.yaml").write_text(to_yaml(config))
        process = start(os.environ[BINARY], "--config-file", folder / "master.yaml")
        until(lambda: _answers(port) or process.poll() is not None, 120, pause=0.5)
        assert process.poll() is None, (folder / "log").read_text()[-3000:]
        yield password


def main(command):
    if os.environ.get("DET_MASTER") or not is_configured():
        os.execvp(command[0], command)
    if os.geteuid() != 0:
        sys.exit("The throwaway cluster needs root, for its namespaces and PostgreSQL's own user.")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    # The namespace has no way out, so the demo's model must be in the cache.
    model = read_yaml(Path("const.yaml"))["hyperparameters"]["model"]["name"]
    for kind in (AutoTokenizer, AutoModelForCausalLM):
        kind.from_pretrained(model)
    os.environ.update(
        HF_HUB_OFFLINE="1", AWS_EC2_METADATA_DISABLED="true", DETLLM_PRIVATE_NETWORK="1"
    )
    inside = ["sh", "-c", 'ip link set lo up && "$@"', "sh", *command]
    os.execvp("unshare", [*unshare("--net", "--mount-proc"), *inside])


if __name__ == "__main__":
    main(sys.argv[1:])
