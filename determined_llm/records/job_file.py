"""Writes and reads `job.yaml`: what was asked for, what was resolved, and with which libraries.

Only `name` and `given` are settings. The other sections are the file's "record" of the run.
"""

import importlib.metadata
import platform
from pathlib import Path
from typing import Any

import xxhash

from determined_llm.records.run_folder import JOB_FILE
from determined_llm.storage import files
from determined_llm.storage.checksums import FORMAT_VERSION, check_format
from determined_llm.utils.errors import UserError
from determined_llm.utils.trees import flatten, parse_yaml, read_yaml, to_yaml
from determined_llm.utils.version import __version__

# The keys for the digests of the weights and the adapter that a run began with.
BASE_DIGEST = "base_digest"
ADAPTER_DIGEST = "adapter_digest"
LENGTH_CHANGES = "length_changes"
"""The key for a list of phrases, one for each time that `--resume` gave the run another length."""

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
    text = to_yaml(content)
    as_read_back = parse_yaml(text, JOB_FILE)
    files.write_text(folder / JOB_FILE, text + to_yaml({"checksums": _checksums_of(as_read_back)}))


def _checksums_of(content: dict[str, Any]) -> dict[str, str]:
    """Return a checksum of `given`, and one of the record. The text's layout does not count."""
    record = {key: content[key] for key in content.keys() - {"name", "given", "checksums"}}

    def checksum(tree: dict[str, Any]) -> str:
        return "xxh3:" + xxhash.xxh3_64_hexdigest(ascii(sorted(flatten(tree).items())).encode())

    return {"given": checksum(content["given"]), "record": checksum(record)}


def _is_edited(content: dict[str, Any], part: str) -> bool:
    stored = content.get("checksums")
    return isinstance(stored, dict) and stored.get(part) != _checksums_of(content)[part]


def has_edited_job(content: dict[str, Any]) -> bool:
    """Return whether the checksums in a file's content show that `given` was edited."""
    return _is_edited(content, "given")


def refuse_edited_record(content: dict[str, Any], path: Path) -> None:
    """Raise `UserError` if the file at `path` has an edit that running it would not apply.

    A file of an earlier release has no checksums. There an edit shows only if it contradicts
    `given`.
    """
    if _is_edited(content, "record"):
        raise UserError(
            f"{path} was edited outside `given`, which would have no effect: `hyperparameters` and "
            "the other sections only record the run. Undo that, and edit `given` or use --config."
        )
    if "checksums" in content:
        return
    resolved = flatten(content.get("hyperparameters") or {})
    for key, value in flatten(content["given"]).items():
        # The record spells out short forms, such as `model: NAME`.
        spellings = (key, f"{key}.name", f"{key}.path")
        recorded = next((resolved[each] for each in spellings if each in resolved), None)
        are_alike = any(
            isinstance(value, kind) and isinstance(recorded, kind) for kind in (str, int | float)
        )
        if are_alike and value != recorded:
            raise UserError(
                f"{path}: {key} is {recorded!r} under `hyperparameters`, and {value!r} under "
                "`given`, which alone is applied. Make them agree, or use --config."
            )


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
