"""Implements `--cluster`, which submits a job from command-line flags to a Determined cluster.

A temporary folder is filled with this package and the job's local inputs, and uploaded to the
master (Determined's server).
"""

import contextlib
import glob
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from determined_llm.cli import scaffold
from determined_llm.config.experiment import Experiment, experiment_of, read_config
from determined_llm.config.named_inputs import NamedInput, named_inputs
from determined_llm.config.search import as_constants
from determined_llm.local.run import checked_job
from determined_llm.models import location, names
from determined_llm.preflight.check import check
from determined_llm.runtime import detignore, master
from determined_llm.runtime.master import UPLOAD_LIMIT, submit
from determined_llm.storage import files
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError, raise_problems
from determined_llm.utils.trees import map_texts


def submit_job(job: dict[str, Any], overrides: list[str], slots: int | None) -> None:
    """Check a job, submit it to the cluster, and print a link to the new experiment.

    `job` holds the hyperparameters. The rest of the experiment, such as its image, comes from the
    shipped example file for the job's task. So does the number of slots (devices), if `slots` is
    None. `overrides` are the `KEY=VALUE` strings of `--config`. If the check fails, `UserError` is
    raised and nothing is submitted.
    """
    master.connect()  # First, so that a missing login shows before any copying.
    task = job["task"]
    config = read_config(scaffold.recipes()[task])
    config["name"] = task
    config["hyperparameters"] = as_constants(job)
    config["searcher"] = {"name": "single", "metric": "none"}
    if slots:
        config["resources"]["slots_per_trial"] = slots
    experiment = experiment_of(config, Path(task), overrides)
    with tempfile.TemporaryDirectory(prefix="detllm-upload-") as scratch:
        folder = Path(scratch)
        scaffold.copy_program(folder)
        files.write_text(folder / detignore.IGNORE_FILE, "\n".join(detignore.CREDENTIALS))
        _add_inputs(experiment, folder)
        with contextlib.chdir(folder):
            raise_problems(check(experiment, local=False, device_gb=None).problems)
        number = submit(experiment.config, folder)
    log.info(
        "Once it has finished, get its result with: detllm fetch experiment:%d --to DIR", number
    )
    print(master.link_to(number))


def _add_inputs(experiment: Experiment, folder: Path) -> None:
    """Copy the job's local inputs into `folder`, and point `experiment.config` at the copies.

    Inputs that are on one of the experiment's mounts are left where they are.
    """
    copies: dict[str, str] = {}
    inputs = list(named_inputs(checked_job(experiment, experiment.slots)))
    for number, named in enumerate(inputs):
        path = Path(named.name).expanduser()
        if named.name in copies or experiment.is_mounted(path):
            continue
        if named.kind == "rows" and not path.exists() and glob.glob(str(path)):  # noqa: PTH207
            raise UserError(f"{named.key}: a pattern is not uploaded. Name a file or a folder.")
        if path.exists():
            copies[named.name] = f"inputs/{number}/{path.resolve().name}"
            _copy(named, path, folder / copies[named.name])

    def renamed(text: str) -> str:
        expanded = os.path.expanduser(text)  # noqa: PTH111 - as `expand_home` has done to the job
        file, _, function = expanded.rpartition(":")
        if file in copies:  # It is FILE.py:NAME.
            return f"{copies[file]}:{function}"
        return copies.get(text) or copies.get(expanded, text)

    def renamed_at(tree: object, keys: list[str]) -> Any:
        """Rename paths only under the nested `keys`. An equal string elsewhere may be a prompt."""
        if keys and isinstance(tree, dict) and keys[0] in tree:
            return tree | {keys[0]: renamed_at(tree[keys[0]], keys[1:])}
        return map_texts(tree, renamed)

    for named in inputs:
        experiment.config = renamed_at(experiment.config, [*named.key.split("."), "path"])


def _copy(named: NamedInput, path: Path, copy: Path) -> None:
    """Copy one input to the path `copy`. Raise `UserError` if it exceeds the upload limit."""
    if named.kind == "model":
        path = Path(names.resolve(named.name))
    size = sum(files.file_sizes(path).values()) if path.is_dir() else path.stat().st_size
    if size > UPLOAD_LIMIT:
        raise UserError(
            f"{named.key}: {named.name} has {size / 2**20:.0f} MiB, which is too much to upload. "
            "Put it in object storage, or name its mount with --config bind_mounts=..."
        )
    if named.kind == "model":
        names.copy_model(path, copy)
        location.carry_base(path, copy)
        _keep_permissions(path, copy)
    else:
        scaffold.copy_input(path, copy)


def _keep_permissions(model: Path, copy: Path) -> None:
    """Give a model's copy the permissions of the original, so that private files stay private."""
    for name in files.file_sizes(copy):
        if (model / name).is_file():
            shutil.copymode(model / name, copy / name)
        # The file belongs to an adapter's base model, so make it private to be safe.
        else:
            (copy / name).chmod(0o600)
    shutil.copymode(model, copy)
