"""Keeps the files that a `curate` job writes apart from those that it reads."""

import fnmatch
import os

from determined_llm.config.curate import dropped_name
from determined_llm.config.job import Job
from determined_llm.config.named_inputs import sources_of
from determined_llm.storage.paths import is_url, path_of
from determined_llm.utils.errors import UserError


def refuse_output_among_inputs(job: Job) -> None:
    """Raise `UserError` if a source of rows is, or would come to include, a file that is written.

    The job would replace its own input, or read its own output when it resumes.
    """
    if not job.output:
        return
    written = [_in_full(job.output), _in_full(dropped_name(job.output))]
    for key, _, source in sources_of(job):
        read = _in_full(source.path)
        for path in written:
            if path == read or path.startswith(f"{read}/") or _matches(path, read):
                raise UserError(
                    f"hyperparameters.output: {job.output} and its list of dropped rows would be "
                    f"among the files of {key}, {source.path}. Write them elsewhere."
                )


def _in_full(name: str) -> str:
    path = str(path_of(name))
    return path.rstrip("/") if is_url(name) else os.path.realpath(path)


def _matches(path: str, pattern: str) -> bool:
    """Return whether a glob leads to the file. `fnmatch` alone would let `*` match a slash."""
    if "**" in pattern:
        return fnmatch.fnmatchcase(path, pattern.replace("**/", "*"))
    parts = path.split("/")
    patterns = pattern.split("/")
    return len(parts) >= len(patterns) and all(map(fnmatch.fnmatchcase, parts, patterns))
