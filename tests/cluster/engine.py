"""A Docker engine and Determined's stock agents, which live for one test run.

They start only in the throwaway cluster's namespaces, where no image can be pulled. So the recipes'
image is made here: a base system, this environment's torch, and wheels in place of a package index.
"""

import contextlib
import importlib.metadata
import os
import shutil
import subprocess
import sysconfig
import tarfile
import tempfile
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from determined_llm.utils.trees import read_yaml
from tests.cluster import throwaway
from tests.support import tiny
from tests.support.processes import until

AGENT = "DETLLM_AGENT_BINARY"
BASE = "DETLLM_BASE_SYSTEM"
WHEELS = "DETLLM_WHEELS"
BARE_IMAGE = read_yaml(tiny.ROOT / "const.yaml")["environment"]["image"]
BUILT_IMAGE = "determined-llm:test"
_BRIDGE = "172.30.0.1"
_PACKAGES = Path(sysconfig.get_path("purelib"))
MOUNTS = [
    {"host_path": str(_PACKAGES), "container_path": "/mnt/packages", "read_only": True},
    {"host_path": HF_HUB_CACHE, "container_path": "/mnt/hub", "read_only": True},
]
"""Every container needs these mounts, for torch's large files and for the demo's model."""
_IMAGE_VARIABLES = (
    "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "PIP_NO_INDEX=1",
    "PIP_FIND_LINKS=/wheels",
    "HF_HUB_CACHE=/mnt/hub",
    "HF_HUB_OFFLINE=1",
    "AWS_EC2_METADATA_DISABLED=true",
    "OMP_NUM_THREADS=1",  # Tasks share the cores.
)


def _torch_distributions():
    """Return torch, what it requires, and the others that PyTorch's image has."""
    found = {}
    waiting = [Requirement(name) for name in ("torch", "numpy", "pillow")]
    while waiting:
        wanted = waiting.pop()
        distribution = importlib.metadata.distribution(wanted.name)
        found[canonicalize_name(wanted.name)] = distribution
        for required in map(Requirement, distribution.requires or []):
            extras = ["", *wanted.extras]
            marker = required.marker
            if not marker or any(marker.evaluate({"extra": extra}) for extra in extras):
                waiting.append(required)
    return found


def _add_torch(archive, base):
    """Add torch and its requirements. The large ones are links into a mount."""
    python = max(Path(base).glob("usr/lib/python3.*")).name
    folder = f"usr/local/lib/{python}/dist-packages"
    is_large = {}
    for name, distribution in _torch_distributions().items():
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            is_large[top] = name.startswith(("torch", "triton", "nvidia", "cuda"))
    for top, large in is_large.items():
        if large and not top.endswith(".dist-info"):
            link = tarfile.TarInfo(f"{folder}/{top}")
            link.type = tarfile.SYMTYPE
            link.linkname = f"/mnt/packages/{top}"
            archive.addfile(link)
        else:
            archive.add(_PACKAGES / top, f"{folder}/{top}")


class Engine:
    """Runs the engine and its agents until `stack` closes."""

    def __init__(self, stack):
        throwaway.assert_private_network()
        self._stack = stack
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="detllm-")))
        self._log = stack.enter_context((self._folder / "log").open("w"))
        socket = self._folder / "docker.sock"
        self._env = os.environ | {"DOCKER_HOST": f"unix://{socket}"}
        # Hide the machine's /run, where the engine would meet another one's containerd.
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run"], check=True)
        stack.callback(subprocess.run, ["umount", "--lazy", "/run"])
        (self._folder / "daemon.json").write_text("{}")
        daemon = self._start(
            "dockerd",
            f"--config-file={self._folder}/daemon.json",
            f"--host=unix://{socket}",
            f"--data-root={self._folder}/data",
            f"--bip={_BRIDGE}/24",
            "--iptables=false",
            "--ip-masq=false",
        )
        until(lambda: self._answers() or daemon.poll() is not None, 120, pause=0.5)
        assert daemon.poll() is None, (self._folder / "log").read_text()[-3000:]
        self._import_bare_image()

    def _start(self, *command):
        process = subprocess.Popen(command, env=self._env, stdout=self._log, stderr=self._log)
        self._stack.callback(process.wait)
        self._stack.callback(process.terminate)
        return process

    def _answers(self):
        result = subprocess.run(["docker", "version"], env=self._env, capture_output=True)
        return result.returncode == 0

    def _import_bare_image(self):
        changes = [f"--change=ENV {variable}" for variable in _IMAGE_VARIABLES]
        command = ["docker", "import", *changes, "-", BARE_IMAGE]
        process = subprocess.Popen(command, env=self._env, stdin=subprocess.PIPE, stdout=self._log)
        with process.stdin, tarfile.open(fileobj=process.stdin, mode="w|") as archive:
            archive.add(os.environ[BASE], ".")
            archive.add(os.environ[WHEELS], "wheels")
            _add_torch(archive, os.environ[BASE])
        assert process.wait() == 0

    def build_image(self):
        """Build our Dockerfile on the bare image, and then leave pip no package to install."""
        self.docker("build", "--tag", "determined-llm:with-wheels", tiny.ROOT)
        recipe = self._folder / "offline" / "Dockerfile"
        recipe.parent.mkdir(exist_ok=True)
        recipe.write_text("FROM determined-llm:with-wheels\nENV PIP_FIND_LINKS=/nowhere\n")
        self.docker("build", "--tag", BUILT_IMAGE, recipe.parent)

    def docker(self, *arguments):
        command = ["docker", *map(str, arguments)]
        result = subprocess.run(command, env=self._env, capture_output=True, text=True)
        assert result.returncode == 0, (result.stdout + result.stderr)[-6000:]
        return result.stdout

    def start_agent(self, name, master_port):
        """Start an agent with one CPU slot."""
        (self._folder / "agent.yaml").write_text("{}")
        self._start(
            os.environ[AGENT],
            "run",
            f"--config-file={self._folder}/agent.yaml",
            f"--agent-id={name}",
            "--master-host=127.0.0.1",
            f"--master-port={master_port}",
            f"--container-master-host={_BRIDGE}",
            f"--container-master-port={master_port}",
            "--slot-type=cpu",
        )


def missing():
    """Return the variables and programs that the engine needs and lacks."""
    variables = (throwaway.BINARY, throwaway.ROOT, AGENT, BASE, WHEELS)
    unset = [name for name in variables if not os.environ.get(name)]
    return unset + [name for name in ("dockerd", "docker") if not shutil.which(name)]


@contextlib.contextmanager
def running():
    with contextlib.ExitStack() as stack:
        yield Engine(stack)
