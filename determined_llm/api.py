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

from determined_llm.config.experiment import Experiment, load_experiment
from determined_llm.config.trees import to_yaml
from determined_llm.local.ranks import describe_exit
from determined_llm.local.run import default_folder
from determined_llm.records.run_folder import RunFolder
from determined_llm.utils.errors import EXIT_USER_ERROR, Stopped, UserError

_ERROR = "detllm: error: "


@dataclasses.dataclass(frozen=True)
class Result:
    folder: Path
    metrics: dict[str, Any]
    """Those of the last step and of the model's validation. Of a search, the best trial's."""


def run(
    config: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any] | Iterable[str] = (),
    *,
    out: str | os.PathLike[str] | None = None,
    slots: int | None = None,
) -> Result:
    """Do what `detllm run` does, with an experiment's file or its content.

    `overrides` is `{"training.max_steps": 10}` or `["training.max_steps=10"]`. The job runs in a
    process of its own, so it leaves nothing on a GPU. A mistake raises `UserError`. An interrupt
    pauses the job and raises, and the same call resumes it.
    """
    if isinstance(overrides, Mapping):
        overrides = [
            f"{k}={json.dumps(v, default=os.fspath, ensure_ascii=False)}"
            for k, v in overrides.items()
        ]
    listed = [overrides] if isinstance(overrides, str) else list(overrides)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "job.yaml") if isinstance(config, Mapping) else Path(config)
        if isinstance(config, Mapping):
            file.write_text(to_yaml(json.loads(json.dumps(config, default=os.fspath))), "utf-8")
        experiment = load_experiment(file, listed)
        folder = RunFolder(Path(out) if out else default_folder(experiment))
        flags = [f"--out={folder.root}", *(f"--config={each}" for each in listed)]
        if slots is not None:
            flags.append(f"--slots={slots}")
        _call([sys.executable, "-m", "determined_llm", "run", str(file), *flags])
    if _is_paused(experiment, folder):
        raise InterruptedError(f"The job in {folder.root} was paused. The same call resumes it.")
    return Result(folder.root, folder.winner().final_metrics())


def _is_paused(experiment: Experiment, folder: RunFolder) -> bool:
    """A signal may reach the job alone, which then ends with status 0."""
    if experiment.is_pipeline:
        return any(stage["state"] != "finished" for stage in folder.state()["stages"])
    return not folder.has_ended(experiment.is_single)


def _call(command: list[str]) -> None:
    """Its output passes through `sys.stderr`, which is what a notebook shows."""
    piped: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    with subprocess.Popen(command, **piped) as job:
        assert job.stdout is not None
        message = ""
        try:
            for line in job.stdout:
                sys.stderr.write(line)
                message = line if line.startswith(_ERROR) else message and message + line
        except KeyboardInterrupt:
            job.terminate()  # It saves a checkpoint first.
            sys.stderr.write(job.communicate()[0])
            raise
    if job.returncode == EXIT_USER_ERROR:
        raise UserError(message.removeprefix(_ERROR).strip() or "The job was refused. See its log.")
    if job.returncode == Stopped.status and message:
        raise Stopped(message.removeprefix(_ERROR).strip())
    if job.returncode:
        cause = message.removeprefix(_ERROR).strip() or f"It {describe_exit(job.returncode)}."
        raise RuntimeError(f"The job ended with status {job.returncode}. {cause} Its log is above.")
