"""Tells from a data source's name alone what it is, so that a slip shows before any slow import."""

import re
from pathlib import Path
from typing import NoReturn

from determined_llm.storage.interface import StoredPath
from determined_llm.utils.errors import UserError, near_match

FORMATS = {
    ".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "tsv",
    ".parquet": "parquet", ".arrow": "arrow", ".feather": "arrow",
    ".txt": "text", ".text": "text", ".md": "text", ".raw": "text",
}  # fmt: skip
COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")


def format_of(path: Path | StoredPath) -> str | None:
    """Return the format that a file's ending names, such as `json` for `a.jsonl.gz`, or None."""
    name = path.stem if path.suffix.lower() in COMPRESSED else path.name
    return FORMATS.get(Path(name).suffix.lower())


def is_on_hub(name: str) -> bool:
    """Return whether a source's path names a Hub data set, as `owner/name`. The Hub is not asked.

    A name that exists on the disk, begins with a dot, or ends like a data file is a local path.
    """
    if not _HUB_NAME.fullmatch(name):
        return False
    path = Path(name)
    return not (format_of(path) or name.startswith(".") or path.exists())


def refuse_missing(key: str, path: Path | StoredPath) -> NoReturn:
    """Raise `UserError` for the setting `key`, whose path does not exist. It names a near one."""
    parent = Path(str(path)).parent
    siblings = map(str, parent.iterdir()) if parent.is_dir() else ()
    hint = near_match(str(path), siblings) or f" Relative paths start at {Path.cwd()}."
    raise UserError(f"{key}: there is no file or folder {path}.{hint}")
