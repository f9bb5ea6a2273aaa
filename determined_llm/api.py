"""Runs a job from a script or a notebook."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from determined_llm.config.experiment import Experiment
from determined_llm.local.ranks import describe_exit
from determined_llm.local.repeating import open_experiment
from determined_llm.records.run_folder import RunFolder
from determined_llm.utils.errors import EXIT_USER_ERROR, Stopped, UserError
from determined_llm.utils.trees import to_yaml

_ERROR = "detllm: error: "


@dataclasses.dataclass(frozen=True)
class Result:
    """What `run` returns: the run folder, and the metrics that the job ended with."""

    folder: Path
    metrics: dict[str, Any]
    """The last training metrics and the resulting model's validation metrics. For a search, they
    come from the best trial."""


def run(
    config: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any] | Iterable[str] = (),
    *,
    out: str | os.PathLike[str] | None = None,
    slots: int | None = None,
) -> Result:
    """Run an experiment on this machine, as `detllm run` does, and wait for it to end.

    `config` is the path of an experiment file, or the file's content as a mapping. `overrides` is
    `{"training.max_steps": 10}` or `["training.max_steps=10"]`. `out` is the run folder, by default
    `runs/NAME`. `slots` is the number of GPUs, or of CPU processes, to use.

    The job runs in a subprocess, so it leaves nothing on a GPU. A mistake in the job raises
    `UserError`, and a crash raises `RuntimeError`. A pipeline with a failed or rejected stage
    raises `Stopped`. Ctrl-C pauses the job and raises `KeyboardInterrupt`. If a signal pauses only
    the subprocess, `InterruptedError` is raised. In both cases the same call resumes the job.
    """
    listed = _as_assignments(overrides)
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(config, Mapping):
            file = Path(scratch, "job.yaml")
            plain = json.loads(json.dumps(config, default=os.fspath))  # Paths become text.
            file.write_text(to_yaml(plain), "utf-8")
        else:
            file = Path(config).expanduser()
        opened = open_experiment(file, listed, Path(out).expanduser() if out else None)
        experiment = opened.experiment
        folder = RunFolder(opened.out or experiment.default_folder)
        flags = [f"--out={folder.root}", *(f"--config={each}" for each in listed)]
        if slots is not None:
            flags.append(f"--slots={slots}")
        _call([sys.executable, "-m", "determined_llm", "run", str(file), *flags])
    if _is_paused(experiment, folder):
        raise InterruptedError(f"The job in {folder.root} was paused. The same call resumes it.")
    return Result(folder.root, folder.winner().final_metrics())


def _as_assignments(overrides: Mapping[str, Any] | Iterable[str]) -> list[str]:
    """Return the overrides in the form KEY=VALUE that `--config` takes."""
    if isinstance(overrides, str):
        return [overrides]
    if isinstance(overrides, Mapping):
        return [
            f"{key}={json.dumps(value, default=os.fspath, ensure_ascii=False)}"
            for key, value in overrides.items()
        ]
    return list(overrides)


def _is_paused(experiment: Experiment, folder: RunFolder) -> bool:
    """Return whether a job that exited with status 0 was paused by a signal, and is unfinished."""
    if experiment.is_pipeline:
        return any(stage["state"] != "finished" for stage in folder.state()["stages"])
    return not folder.has_ended(experiment.is_single)


def _call(command: list[str]) -> None:
    """Run `detllm`, and raise the exception that matches its exit status.

    Its output passes through `sys.stderr`, which is what a notebook shows.
    """
    piped: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    error_lines: list[str] = []
    with subprocess.Popen(command, **piped) as job:
        assert job.stdout is not None
        try:
            for line in job.stdout:
                sys.stderr.write(line)
                if line.startswith(_ERROR):
                    error_lines = [line.removeprefix(_ERROR)]
                elif error_lines:
                    error_lines.append(line)
        except KeyboardInterrupt:
            job.terminate()  # On SIGTERM, the job saves a checkpoint before it exits.
            sys.stderr.write(job.communicate()[0])
            raise

    message = "".join(error_lines).strip()
    if job.returncode == EXIT_USER_ERROR:
        raise UserError(message or "The job was refused. See its log.")
    if job.returncode == Stopped.status and message:
        raise Stopped(message)
    if job.returncode:
        cause = message or f"It {describe_exit(job.returncode)}."
        raise RuntimeError(f"The job ended with status {job.returncode}. {cause} Its log is above.")
