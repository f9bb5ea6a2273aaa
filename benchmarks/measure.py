"""Times a whole process, and finds its peak memory."""

import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from determined_llm.utils.trees import to_yaml


@dataclasses.dataclass
class Measured:
    seconds: float
    peak_gb: float
    stdout: str


def measure(*arguments: Any, python: Any = sys.executable) -> Measured:
    """Run Python with these arguments."""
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
            sys.exit(stderr.read())
        return Measured(seconds, usage.ru_maxrss * 1024 / 1e9, stdout.read())


def measure_job(job: dict[str, Any], folder: Path, *flags: Any) -> Measured:
    """Through `detllm run`, with an empty data cache. The run folder is `folder / "run"`."""
    folder.mkdir()
    job = job | {"data": job["data"] | {"cache": str(folder / "cache")}}
    (folder / "job.yaml").write_text(to_yaml({"hyperparameters": job}))
    return measure(
        "-m", "determined_llm", "run", folder / "job.yaml", "--out", folder / "run", *flags
    )
