"""Expands `~` to the home folder in the files that a job names.

This happens once, when the job is validated, so the code that reads such a file can use `Path`.
Models, data and outputs may also be URLs, and `storage.paths.path_of` expands those.
"""

import os
from collections.abc import Collection
from typing import Any

from determined_llm.config.fields import Section
from determined_llm.config.job import Job
from determined_llm.config.named_inputs import named_code, named_inputs

_ROOT = "hyperparameters"


def expand_home(job: Job) -> None:
    """Expand a leading `~` in each setting of `job` that names a file, in place."""
    keys = {named.key for named in named_inputs(job) if named.kind == "file"}
    # A metric may also be a script or a folder, without `:NAME`.
    keys |= {f"{_ROOT}.{key}" for key in named_code(job)}
    keys |= {f"{_ROOT}.stages.{index}.config" for index in range(len(job.stages))}
    _expanded(job, _ROOT, keys)


def _expanded(value: Any, key: str, file_keys: Collection[str]) -> Any:
    """Return the value of the dotted `key` with its files expanded. Sections change in place."""
    if isinstance(value, str) and key in file_keys:
        return os.path.expanduser(value)  # noqa: PTH111 - `Path` raises for an unknown user
    if isinstance(value, list):
        return [_expanded(item, f"{key}.{index}", file_keys) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return {name: _expanded(item, f"{key}.{name}", file_keys) for name, item in value.items()}
    if isinstance(value, Section):
        for name in list(value.model_fields_set):
            setattr(value, name, _expanded(getattr(value, name), f"{key}.{name}", file_keys))
    return value
