"""Runs a task as Docker would, but as a process in its own mount and PID namespaces.

The task sees the machine's programs, with a private /run, /tmp and /opt/determined.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_PRIVATE = {"run", "tmp", "proc", "opt", "determined_shared_fs"}


def unshare(*kinds):
    as_root = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    return ["unshare", *as_root, *kinds, "--mount", "--pid", "--fork", "--kill-child"]


def available():
    return shutil.which("unshare") and subprocess.run([*unshare(), "true"]).returncode == 0


class Container:
    def __init__(self, command, env, files=(), mounts=(), workdir="/run/determined/workdir"):
        """`files` holds (path, mode, content, or None for a folder); `mounts` (source, target)."""
        self._scratch = Path(tempfile.mkdtemp(prefix="detllm-container-"))
        root = self._scratch / "root"
        for folder in ("tmp", "proc", workdir.lstrip("/"), "run/determined/info"):
            (root / folder).mkdir(parents=True, exist_ok=True)
        for path, mode, content in files:
            if not path.startswith(("/run/determined/", "/opt/determined/")):
                continue  # Such as /etc/ssh/ssh_config, which is the machine's own here.
            target = root / path.lstrip("/")
            (target if content is None else target.parent).mkdir(parents=True, exist_ok=True)
            if content is not None:
                target.write_bytes(content)
                target.chmod(mode & 0o777)
        # The environment and the package that it points to may lie in a private folder.
        hidden = [
            (path, path)
            for path in (sys.prefix, sys.base_prefix)
            if Path(path).parts[1] in _PRIVATE - {"opt"}
        ]
        spec = self._scratch / "spec.json"
        spec.write_text(json.dumps([command, self._image_env() | env, [*hidden, *mounts], workdir]))
        self._output = self._scratch / "output"
        with self._output.open("wb") as output:
            self.process = subprocess.Popen(
                [*unshare(), sys.executable, "-I", __file__, spec],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    @staticmethod
    def _image_env():
        passed = {k: v for k, v in os.environ.items() if k.startswith(("HF_", "SSL_", "LANG"))}
        return passed | {
            "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin",
            "HOME": str(Path.home()),
            "DET_SKIP_PIP_INSTALL": "1",  # pip refuses --user in a virtual environment.
            "DETLLM_CACHE": "/tmp/detllm-cache",
            "OMP_NUM_THREADS": "1",  # Tasks share the cores.
            "GLOO_SOCKET_IFNAME": "lo",
            "CUDA_VISIBLE_DEVICES": "",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def kill(self):
        self.process.kill()

    def wait(self):
        """The exit status, as Docker reports it, and the output."""
        status = self.process.wait()
        output = self._output.read_text(errors="replace")
        shutil.rmtree(self._scratch, ignore_errors=True)
        return status if status >= 0 else 128 - status, output


def _enter(spec):
    command, env, mounts, workdir = json.loads(spec.read_text())
    root = spec.parent / "root"
    machine = [path for path in Path("/").iterdir() if path.name not in _PRIVATE]
    machine += [path for path in Path("/opt").glob("*") if path.name != "determined"]
    for source, target in [*((path, path) for path in machine if path.is_dir()), *mounts]:
        inside = root / str(target).lstrip("/")
        inside.mkdir(parents=True, exist_ok=True)
        subprocess.run(["mount", "--rbind", source, inside], check=True)
    subprocess.run(["mount", "-t", "proc", "proc", root / "proc"], check=True)
    os.chroot(root)
    os.chdir(workdir)
    os.execvpe(command[0], command, env)


if __name__ == "__main__":
    _enter(Path(sys.argv[1]))
