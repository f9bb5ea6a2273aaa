"""Runs a command in a process of its own, and measures its time and its peak memory."""

import atexit
import contextvars
import dataclasses
import functools
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from determined_llm.utils.trees import to_yaml

WORK_LIMIT: contextvars.ContextVar[float | None] = contextvars.ContextVar("limit", default=None)
"""The seconds of work after which `measure_work` ends a run and raises `TooSlow`."""


class TooSlow(Exception):
    """A run was ended, as it had taken longer than `WORK_LIMIT`."""


@dataclasses.dataclass
class Measured:
    """What one run took."""

    seconds: float
    """The time of the whole command."""
    peak_gb: float
    stdout: str
    work_seconds: float | None = None
    """The time of its training or generation alone, as `benchmarks/clock.py` defines it."""
    details: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What else the file of results keeps about the run."""
    step_seconds: list[float] = dataclasses.field(default_factory=list)
    """The time of each step, if the work is training."""


def measure(*arguments: Any, python: Any = sys.executable) -> Measured:
    """Start Python with these arguments. Its time includes the imports."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started = time.perf_counter()
        command = [python, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = status
        stdout.seek(0)
        stderr.seek(0)
        if status:
            sys.exit(stderr.read() or f"{command} ended with the wait status {status}.")
        return Measured(seconds, usage.ru_maxrss * 1024 / 1e9, stdout.read())


@functools.cache
def warm_parent(side: str, python: str) -> subprocess.Popen:
    """Start the process of `benchmarks/warm.py` for "ours" or for "peers", once."""
    command = [python, "-m", "benchmarks.warm", side]
    parent = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(parent.terminate)
    return parent


def measure_work(*arguments: Any, python: Any = sys.executable) -> Measured:
    """Run `-m MODULE ...` in a fork of a process that has the imports, and time its work too."""
    assert arguments[0] == "-m"
    parent = warm_parent("ours" if arguments[1] == "determined_llm" else "peers", str(python))
    assert parent.stdin and parent.stdout
    with tempfile.TemporaryDirectory() as scratch:
        words = list(map(str, arguments))
        request = {"arguments": words, "folder": scratch, "limit": WORK_LIMIT.get()}
        print(json.dumps(request), file=parent.stdin, flush=True)
        answer = json.loads(parent.stdout.readline() or sys.exit("The imports failed."))
        if answer["status"] == -signal.SIGALRM:
            raise TooSlow
        if answer["status"]:
            log = Path(scratch, "stderr").read_text()
            sys.exit(f"{log}\n`{' '.join(words)}` ended with the status {answer['status']}.")
        stdout = Path(scratch, "stdout").read_text()
        marks = json.loads(Path(scratch, "work").read_text())
    work_seconds = marks[-1] if marks else None
    steps = [end - start for start, end in itertools.pairwise([0, *marks])]
    return Measured(answer["seconds"], answer["peak_gb"], stdout, work_seconds, step_seconds=steps)


def measure_job(
    job: dict[str, Any], folder: Path, *flags: Any, by: Callable[..., Measured] = measure
) -> Measured:
    """Run a job by `detllm run`, with an empty data cache. The run folder is `folder / "run"`.

    `by` is `measure` or `measure_work`.
    """
    folder.mkdir()
    if "data" in job:
        job = job | {"data": job["data"] | {"cache": str(folder / "cache")}}
    (folder / "job.yaml").write_text(to_yaml({"hyperparameters": job}))
    measured = by(
        "-m", "determined_llm", "run", folder / "job.yaml", "--out", folder / "run", *flags
    )
    state = json.loads((folder / "run/run.json").read_text())
    measured.details = {name: state[name] for name in ("paths", "fallbacks") if name in state}
    return measured
