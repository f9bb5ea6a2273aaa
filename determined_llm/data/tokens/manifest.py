"""`prepared.json`, which says what a prepared folder holds: shards, or one file for a split."""

from pathlib import Path
from typing import Any

from determined_llm.data.tokens import cache_entries
from determined_llm.records.listing import refuse_damaged
from determined_llm.records.run_folder import check_format
from determined_llm.storage import checksums, files, paths
from determined_llm.storage.paths import AnyPath
from determined_llm.utils.errors import Damage

MANIFEST_FILE = "prepared.json"
PREPARED_FORMAT = 3
"""Format 1 had no shards, and formats 1 and 2 had no keys of prompts."""


def read_manifest(folder: AnyPath) -> dict[str, Any]:
    paths.refuse_unfinished(folder)
    path = folder / MANIFEST_FILE
    stored = files.read_json(path)
    if isinstance(stored, dict) and "checksum" not in stored and isinstance(folder, Path):
        refuse_damaged(folder)  # It has no shards, which are checked when they are needed.
    if isinstance(stored, dict) and isinstance(stored.get("format_version"), int):
        check_format(stored["format_version"], folder, PREPARED_FORMAT)
    if (manifest := checksums.unseal(stored)) is None:
        raise Damage(f"{path} is damaged: it does not match its checksum. Prepare the data again.")
    return manifest


def local_copy(folder: AnyPath, cache: Path) -> Path:
    """Return a folder without shards on a disk."""
    if isinstance(folder, Path):
        return folder
    return cache_entries.downloaded(folder, folder.files(), cache)
