"""Gives training quick access to the pictures that lie inside rows, as in Parquet or as base64.

Prepared data holds only references. A row cannot be read out of order at a fair cost, so the bytes
of such pictures are copied into the cache, each under its digest, while their rows are tokenized.
Where a copy is missing, as on another machine or after pruning, the rows are read once more.

`source` is a `Row.source`: the JSON text of the source that reads the rows again.
"""

import contextlib
import functools
import os
import uuid
from pathlib import Path

import filelock

from determined_llm.config.data import Source
from determined_llm.data.pictures import written
from determined_llm.data.pictures.scanning import picture_values
from determined_llm.data.reading.sources import open_source
from determined_llm.data.tokens import cache_entries
from determined_llm.data.tokens.digests import cache_folder, digest_of, file_digest
from determined_llm.rendering.pictures import digest_of_bytes
from determined_llm.storage.paths import path_of
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError

_cache: Path | None = None


def use_cache(root: Path) -> None:
    """Keep this process's copies in a job's own cache, and not in the default one."""
    global _cache
    _cache = root
    _folder_name.cache_clear()


def keep(source: str, content: bytes) -> None:
    """Copy one picture of these rows into the cache."""
    digest = digest_of_bytes(content)
    with cache_entries.explaining_cache_errors(_root(), "Cannot keep a picture"):
        folder = _folder_of(source)
        if _read_copy(folder, digest) is None:
            # A copy is checked whenever it is read, so it need not be flushed to the disk.
            partial = folder / f".{uuid.uuid4().hex}"
            partial.write_bytes(content)
            partial.replace(folder / digest)


def find(source: str, digest: str) -> bytes:
    """Return the bytes of a picture of these rows. Raise `UserError` if they no longer hold it."""
    with cache_entries.explaining_cache_errors(_root(), "Cannot keep a picture"):
        folder = _folder_of(source)
        content = _read_copy(folder, digest)
        if content is None:
            with filelock.FileLock(folder.with_suffix(".lock")):
                content = _read_copy(folder, digest)  # Another rank may have just copied them.
                if content is None:
                    _copy_all(source)
                    content = _read_copy(folder, digest)
    if content is None:
        raise UserError(
            f"A picture in {shown(source)} has changed since its row was read. Put the earlier "
            "file back, or prepare the data again."
        )
    return content


def shown(source: str) -> str:
    """Return the name of the rows' file or data set, for a message."""
    return Source.model_validate_json(source).path if source else "a row"


def _root() -> Path:
    return _cache or cache_folder(None)


def _folder_of(source: str) -> Path:
    folder = _root() / cache_entries.PICTURES / _folder_name(source)
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(OSError):  # The cache may be read-only.
        os.utime(folder)  # Pruning begins with the oldest dates.
    return folder


@functools.cache
def _folder_name(source: str) -> str:
    """Return a name that changes with the rows' file, so that old copies never hide a change."""
    path = path_of(Source.model_validate_json(source).path) if source else None
    return digest_of([source, file_digest(path, _root()) if path and path.is_file() else None])


def _read_copy(folder: Path, digest: str) -> bytes | None:
    with contextlib.suppress(FileNotFoundError):
        content = (folder / digest).read_bytes()
        if digest_of_bytes(content) == digest:
            return content
    return None


def _copy_all(source: str) -> None:
    settings = Source.model_validate_json(source)
    log.info("Copying the pictures in %s into the cache.", settings.path)
    key = "The prepared data's pictures lie inside its rows"
    opened = open_source(settings, key, settings.split or "train", stream_cache=_root())
    for _, value in picture_values(opened):
        if not written.is_inline(value):
            continue
        try:
            content = written.inline_bytes(value, settings.path)
        except UserError:  # Its row was not among those that were prepared.
            continue
        keep(source, content)
