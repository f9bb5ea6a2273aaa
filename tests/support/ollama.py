"""A real Ollama server on loopback, with its own home folder and without its cloud."""

import contextlib
import os
import shutil
import subprocess

import pytest
import requests

from tests.support.processes import free_port, until


class Ollama:
    """A client of that server. A model has the name of the folder that holds its Modelfile."""

    def __init__(self, program, home):
        self._program = program
        self._host = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self._host}"
        self.environment = os.environ | {
            "HOME": str(home),
            "OLLAMA_MODELS": str(home / "models"),
            "OLLAMA_HOST": self._host,
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_MAX_LOADED_MODELS": "1",
        }

    def create(self, folder):
        command = [self._program, "create", folder.name, "--file", folder / "Modelfile"]
        subprocess.run(command, env=self.environment, check=True, capture_output=True)

    def ask(self, route, folder, **body):
        body |= {"model": folder.name, "stream": False, "truncate": False}
        return requests.post(f"{self.url}/api/{route}", json=body, timeout=120).json()


@contextlib.contextmanager
def running_ollama(home, **variables):
    """Yield a client of a new server, or skip the test if Ollama is not installed."""
    program = shutil.which("ollama") or pytest.skip("ollama is not on PATH")
    client = Ollama(program, home)
    log = home / "log"
    with log.open("w") as out:
        server = subprocess.Popen(
            [program, "serve"], env=client.environment | variables, stdout=out, stderr=out
        )
    try:
        until(lambda: "Listening on" in log.read_text() or server.poll() is not None)
        assert server.poll() is None, log.read_text()
        yield client
    finally:
        server.terminate()
        server.wait()
