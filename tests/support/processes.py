"""Real processes, forked from one that has imported the stack already."""

import dataclasses
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from pathlib import Path

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.warm"])


@dataclasses.dataclass
class Result:
    status: int
    stdout: str
    stderr: str

    def ok(self):
        assert self.status == 0, self.stderr[-4000:]
        return self

    def refused(self, *phrases):
        assert self.status == 2, self.stderr[-4000:]
        assert "Traceback" not in self.stderr
        for phrase in phrases:
            assert phrase in self.stderr, self.stderr
        return self


def _child(folder, env, cwd, target, args, kwargs):
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ.update(env)
    os.chdir(cwd or folder)
    target(*args, **kwargs)


class Process:
    def __init__(self, target, *args, env=None, cwd=None, **kwargs):
        self._folder = tempfile.TemporaryDirectory()
        for name in ("stdout", "stderr"):
            Path(self._folder.name, name).touch()
        self.process = _context.Process(
            target=_child, args=(self._folder.name, env or {}, cwd, target, args, kwargs)
        )
        self.process.start()

    def output(self, name="stderr"):
        return Path(self._folder.name, name).read_text()

    def wait(self, seconds=3600):
        self.process.join(seconds)
        if self.process.exitcode is None:
            self.process.kill()
            raise TimeoutError(self.output())
        return Result(self.process.exitcode, self.output("stdout"), self.output())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def start_ranks(size, target, *args, env=None, cwd=None, **kwargs):
    """With the variables that torchrun sets."""
    common = {
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    places = [common | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]
    return [
        Process(target, *args, env=place | (env or {}), cwd=cwd, **kwargs)
        for place in (places if size > 1 else [{}])
    ]


def wait_for_ranks(ranks):
    """As a launcher does, end the others when one fails. Returns its result, or the chief's."""
    until(
        lambda: (codes := [r.process.exitcode for r in ranks]) and (any(codes) or None not in codes)
    )
    decisive = next((rank for rank in ranks if rank.process.exitcode), ranks[0])
    for rank in ranks:
        rank.process.kill()
        rank.process.join()
    return decisive.wait()


def until(condition, seconds=600, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return value


def _detllm(arguments, before):
    from determined_llm import cli

    if before:
        before()
    sys.argv = ["detllm", *map(str, arguments)]
    cli.main()


def start_detllm(*arguments, before=None, **options):
    """`before` runs in the new process first, to plant a fault or a probe."""
    return Process(_detllm, arguments, before, **options)


def detllm(*arguments, **options):
    return start_detllm(*arguments, **options).wait()
