"""Writes and reads `job.yaml`: what was asked for, what was resolved, and with which libraries."""

import importlib.metadata
import platform
from pathlib import Path
from typing import Any

from determined_llm.records.run_folder import JOB_FILE
from determined_llm.storage import files
from determined_llm.storage.checksums import FORMAT_VERSION, check_format
from determined_llm.utils.trees import read_yaml, to_yaml
from determined_llm.utils.version import __version__

_LIBRARIES = ("torch", "transformers", "tokenizers", "accelerate", "peft", "datasets", "determined")


def write_job_file(
    folder: Path, config: dict[str, Any], given: dict[str, Any], **resolved: object
) -> None:
    """Write `job.yaml` into `folder`.

    `given` holds the hyperparameters as the user wrote them. Each keyword in `resolved` becomes a
    section of the file. Of the experiment's `config` only the name is kept, since its other
    sections may hold credentials.
    """
    versions = {"determined-llm": __version__, "python": platform.python_version()}
    versions |= {name: importlib.metadata.version(name) for name in _LIBRARIES}
    content = {
        "format_version": FORMAT_VERSION,
        "name": config.get("name"),
        **resolved,
        "given": given,
        "versions": versions,
    }
    files.write_text(folder / JOB_FILE, to_yaml(content))


def read_job_file(folder: Path) -> dict[str, Any]:
    """Return the content of a folder's `job.yaml`, or {} if it has none.

    Raise `UserError` if the file's `format_version` is missing or newer than this release reads.
    """
    if not (folder / JOB_FILE).is_file():
        return {}
    content = read_yaml(folder / JOB_FILE)
    version = content.get("format_version") if isinstance(content, dict) else None
    check_format(version, folder / JOB_FILE)
    return dict(content)
