"""Checksums, which tell a stored file from a damaged one. They do not guard against forgery."""

import concurrent.futures
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import xxhash

from determined_llm.utils import strict_json

_OWN_KEY, _OWN_PREFIX = "checksum", "xxh3:"
_READERS = 8
_REMEMBER_FROM_BYTES = 2**24
_remembered: dict[tuple[int, ...], str] = {}


def hash_file(path: Path) -> str:
    """A job may look at one folder several times, so a process reads a large file only once."""
    status = path.stat()
    stamp = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if stamp in _remembered:
        return _remembered[stamp]
    with path.open("rb") as stream:
        checksum = hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()
    if status.st_size >= _REMEMBER_FROM_BYTES:
        _remembered[stamp] = checksum
    return checksum


def hash_files(folder: Path, names: Iterable[str]) -> dict[str, str]:
    ordered = sorted(names)
    with concurrent.futures.ThreadPoolExecutor(_READERS) as readers:
        found = readers.map(hash_file, (folder / name for name in ordered))
        return dict(zip(ordered, found, strict=True))


def find_damage(folder: Path, expected: Mapping[str, str]) -> str | None:
    """Say which of the files is missing or changed, if one is."""
    for name in expected:
        if not (folder / name).is_file():
            return f"{name} is missing"
    try:
        found = hash_files(folder, expected)
    except OSError as error:
        return f"a file cannot be read ({error})"
    for name, checksum in expected.items():
        if found[name] != checksum:
            return f"{name} does not match its checksum"
    return None


def seal(content: Mapping[str, Any]) -> dict[str, Any]:
    """Add a checksum of its own values to a JSON object."""
    return {**content, _OWN_KEY: _checksum_of(json.loads(strict_json.dumps(content)))}


def _checksum_of(as_read: Mapping[str, Any]) -> str:
    return _OWN_PREFIX + xxhash.xxh3_64_hexdigest(json.dumps(as_read, sort_keys=True).encode())


def unseal(stored: object) -> dict[str, Any] | None:
    """Return the object without its checksum, or None if it is damaged."""
    if not isinstance(stored, dict):
        return None
    content = {key: value for key, value in stored.items() if key != _OWN_KEY}
    # Either sign will do, since the damage may have hit the other.
    has_prefix = any(str(value).startswith(_OWN_PREFIX) for value in stored.values())
    if _OWN_KEY not in stored and not has_prefix:
        return content
    return content if _checksum_of(content) == stored.get(_OWN_KEY) else None
