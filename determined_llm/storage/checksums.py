"""Checksums that detect accidental damage to stored files. They do not guard against forgery.

A JSON object is "sealed" if it holds a checksum of its other values, under the key `checksum`.
"""

import concurrent.futures
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import xxhash

from determined_llm.storage import files
from determined_llm.storage.interface import StoredPath
from determined_llm.utils import strict_json
from determined_llm.utils.errors import Damage, UserError

FORMAT_VERSION = 1
"""The version of the formats of run folders, checkpoints and all that `write_stored` writes."""
_SEAL_KEY = "checksum"
_SEAL_PREFIX = "xxh3:"
_READERS = 8
_REMEMBER_FROM_BYTES = 2**24
_remembered: dict[tuple[int, ...], str] = {}


def hash_file(path: Path) -> str:
    """Return the xxh3 checksum of a file's content.

    The checksum of a file of 16 MiB or more is cached in this process, and reused while the file's
    inode, size and timestamps are unchanged. A job may check one folder several times.
    """
    status = path.stat()
    state = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if state in _remembered:
        return _remembered[state]
    with path.open("rb") as stream:
        checksum = hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()
    if status.st_size >= _REMEMBER_FROM_BYTES:
        _remembered[state] = checksum
    return checksum


def hash_files(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Return the checksum of each of the named files of `folder`, by name, in sorted order."""
    ordered = sorted(names)
    with concurrent.futures.ThreadPoolExecutor(_READERS) as readers:
        found = readers.map(hash_file, (folder / name for name in ordered))
        return dict(zip(ordered, found, strict=True))


def find_damage(folder: Path, expected: Mapping[str, str]) -> str | None:
    """Return a phrase such as "a.json is missing" for a file that is not as expected, or None.

    `expected` has a checksum for each relative path. Other files in `folder` are not looked at.
    """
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
    """Return a copy of a JSON object with a checksum of its values added.

    `content` must not have a `checksum` key. The old value would be hashed and then overwritten,
    and `unseal` would reject the result. To seal an object again, pass what `unseal` or
    `read_stored` returned.
    """
    as_read_back = json.loads(strict_json.dumps(content))
    return {**content, _SEAL_KEY: _checksum_of(as_read_back)}


def _checksum_of(as_read: Mapping[str, Any]) -> str:
    return _SEAL_PREFIX + xxhash.xxh3_64_hexdigest(json.dumps(as_read, sort_keys=True).encode())


def unseal(stored: object) -> dict[str, Any] | None:
    """Verify a sealed JSON object, and return its content without the `checksum` key.

    Return None if `stored` is not a dict or does not match its checksum. An object that shows no
    sign of a seal is returned unverified. The signs are a `checksum` key, or any top-level value
    that starts with `xxh3:`. So an object with such a value but no `checksum` key counts as
    damaged, even if it was never sealed.
    """
    if not isinstance(stored, dict):
        return None
    content = {key: value for key, value in stored.items() if key != _SEAL_KEY}
    # Look for the prefix as well as the key, since the damage may have changed the key itself.
    has_prefix = any(str(value).startswith(_SEAL_PREFIX) for value in stored.values())
    if _SEAL_KEY not in stored and not has_prefix:
        return content
    return content if _checksum_of(content) == stored.get(_SEAL_KEY) else None


def write_stored(path: Path, content: dict[str, Any]) -> None:
    """Atomically write `content` as a sealed JSON file, with `format_version` added.

    If `content` has a `format_version`, that value is kept. It must not have a `checksum` key.
    """
    files.write_json(path, seal({"format_version": FORMAT_VERSION, **content}))


def read_stored(path: Path | StoredPath) -> dict[str, Any]:
    """Return the content of a file from `write_stored`, or of an older one that has no checksum.

    The result has no `checksum` key, but keeps `format_version`. Raise `Damage` if the file is not
    a JSON object or does not match its checksum, and `UserError` if a later release wrote it.
    """
    stored = files.read_json(path)
    if isinstance(stored, dict) and isinstance(stored.get("format_version"), int):
        # Check the version first, since a later format may compute its checksum differently.
        check_format(stored["format_version"], path)
    content = unseal(stored)
    if content is None:
        raise Damage(f"{path} is damaged: it does not match its checksum. Restore or delete it.")
    return content


def check_format(version: object, path: object, newest: int = FORMAT_VERSION) -> None:
    """Raise `UserError` unless `version`, as read from `path`, is a whole number up to `newest`."""
    if not isinstance(version, int) or version > newest:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to "
            f"{newest}. Upgrade determined-llm."
        )
