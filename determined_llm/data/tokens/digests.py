"""Content hashes of files, sources and tokenizers, for cache keys and for checks on resume."""

import contextlib
import dataclasses
import itertools
import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from determined_llm.config.data import Source
from determined_llm.data.pictures import written
from determined_llm.data.pictures.scanning import picture_values
from determined_llm.data.reading.formats import format_of
from determined_llm.data.reading.sources import OpenSource
from determined_llm.storage import checksums
from determined_llm.storage.checksums import read_stored, write_stored
from determined_llm.storage.interface import StoredPath, in_parallel
from determined_llm.storage.paths import is_url, path_of
from determined_llm.utils.errors import Damage, Outage, UserError

_REMEMBER_DIGESTS_FROM_BYTES = 2**24
_SECONDS_FOR_TIMESTAMPS_TO_SETTLE = 2
_PICTURES_AT_ONCE = 1024
_REMEMBER_PICTURES_FROM = 64


def cache_folder(given: str | None) -> Path:
    """Return the cache's folder: `given`, else `$DETLLM_CACHE`, else `$HF_HOME/detllm`."""
    from huggingface_hub.constants import HF_HOME

    name = given or os.environ.get("DETLLM_CACHE") or ""
    if is_url(name):
        raise UserError(
            "The cache (`data.cache` or DETLLM_CACHE) must be on a disk. To keep tokens in object "
            "storage, use the task `prepare`."
        )
    return Path(name or Path(HF_HOME, "detllm")).expanduser()


def digest_of(value: object) -> str:
    """Return 32 hex digits that identify a JSON value, whatever the order of its dicts' keys."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def tokenizer_digest(tokenizer: Any) -> str:
    """Return a digest of a fast tokenizer's vocabulary and rules, and of its BOS and EOS tokens."""
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    # Ignore padding and truncation, which only reflect the tokenizer's last call.
    del description["padding"]
    del description["truncation"]
    return digest_of([description, tokenizer.bos_token, tokenizer.eos_token])


def file_digest(path: StoredPath, cache: Path) -> str:
    """Return a digest of a file's content, or in object storage of its size and version tag.

    A large file's digest is noted in the `cache` folder, so that a resume need not read it again.
    """
    version = digest_of(path.version())
    if path.on_disk is None:
        return version
    note = cache / "digests" / f"{version}.json"
    with contextlib.suppress(OSError, Damage, KeyError):
        return str(read_stored(note)["digest"])
    status = path.on_disk.stat()
    # Do not cache the digest of a file that was just written, since the file could change again
    # without getting a new timestamp.
    has_settled = time.time() - status.st_ctime > _SECONDS_FOR_TIMESTAMPS_TO_SETTLE
    digest = checksums.hash_file(path.on_disk)
    if has_settled and status.st_size >= _REMEMBER_DIGESTS_FROM_BYTES:
        with contextlib.suppress(OSError):
            write_stored(note, {"digest": digest})
    return digest


def files_digest(files: Iterable[Path | StoredPath]) -> str:
    """Return one digest of the files' contents, in this order. Their names do not count."""
    cache = cache_folder(None)
    return digest_of(in_parallel(lambda path: file_digest(path_of(path), cache), files))


def content_digests(opened: OpenSource, cache: Path) -> list[object]:
    """Return JSON values that identify a source's content, for the name of a cache entry.

    They are each file's format and digest, or for a streamed Hub data set its files' addresses.
    """
    if opened.hub:
        return [opened.hub.urls, opened.source.subset]
    return in_parallel(lambda path: (format_of(path), file_digest(path, cache)), opened.paths)


def source_settings(source: Source) -> dict[str, Any]:
    """Return the settings that decide which rows a source gives, and how they are read."""
    settings = source.model_dump(include={"fraction", "columns", "encoding", "split"})
    # Treat "all" as the default, since the files' digests already show which files are read.
    if source.split == "all":
        settings["split"] = None
    if source.by is not None:  # An unset `by` is left out, so that stored digests still match.
        settings["by"] = source.by
    return settings


def source_identity(opened: OpenSource) -> dict[str, Any]:
    """Return a source's settings and a digest of its files, which a resumed job must find equal."""
    identity = source_settings(opened.source) | {"content (digest)": files_digest(opened.paths)}
    pictures = pictures_digest(opened)
    return identity if pictures is None else identity | {"pictures (digest)": pictures}


def rows_digest(opened: OpenSource, with_pictures: bool = True) -> str:
    """Return a digest of all the files that a source's path leads to, and of their pictures.

    Pass `with_pictures=False` for a task that reads plain text, to save reading a whole corpus.
    """
    digest = files_digest(opened.found)
    pictures = pictures_digest(opened.with_all_files()) if with_pictures else None
    return digest if pictures is None else digest_of([digest, pictures])


def pictures_digest(opened: OpenSource, cache: Path | None = None) -> str | None:
    """Return a digest of the picture files that a source's rows name, or None if it has no picture.

    Pictures inside the rows add nothing to it, since they are part of the rows' own files. A file
    that is missing counts as such. The source must not be streamed.
    """
    cache = cache or cache_folder(None)
    pieces = [opened]
    if opened.hub_dataset is None:
        pieces = [dataclasses.replace(opened, paths=[path]) for path in opened.paths]
    found = [_pictures_in(piece, cache) for piece in pieces]
    return None if all(each is None for each in found) else digest_of(found)


def _pictures_in(opened: OpenSource, cache: Path) -> list[str] | None:
    """Return digests of the picture files that these rows name, or None if they have no picture."""
    reading = [opened.source.columns, opened.source.encoding]
    note = cache / "digests" / f"{digest_of([content_digests(opened, cache), reading])}.json"
    with contextlib.suppress(OSError, Damage, KeyError):
        return [] if read_stored(note)["has_pictures"] else None
    has_pictures = False

    def addresses() -> Iterator[str]:
        nonlocal has_pictures
        try:
            for row, value in picture_values(opened):
                has_pictures = True
                if isinstance(value, str) and not written.is_inline(value):
                    yield written.address_of(value, row.file)
        except Outage:
            raise
        except UserError:  # The job's own reader reports a file that cannot be read to its end.
            return

    remaining = addresses()
    digests = []
    while batch := list(itertools.islice(remaining, _PICTURES_AT_ONCE)):
        digests.append(_digest_of_pictures(batch, cache))
    is_large = sum(path.size() for path in opened.paths) >= _REMEMBER_DIGESTS_FROM_BYTES
    if is_large and not digests:  # These rows name no file, so they need not be read again.
        with contextlib.suppress(OSError):
            write_stored(note, {"has_pictures": has_pictures})
    return digests if has_pictures else None


def _digest_of_pictures(addresses: list[str], cache: Path) -> str:
    """Return a digest of the files' contents, which is noted so that they are read only once."""
    distinct = list(dict.fromkeys(addresses))
    versions = in_parallel(_version_of, distinct)
    note = cache / "digests" / f"{digest_of(versions)}.json"
    with contextlib.suppress(OSError, Damage, KeyError):
        return str(read_stored(note)["digest"])
    started = time.time()

    def describe(address_and_version: tuple[str, object]) -> tuple[object, bool]:
        """Return what identifies a file's content, and whether its timestamps have settled."""
        address, version = address_and_version
        on_disk = None if version is None else path_of(address).on_disk
        if on_disk is None:
            return version, True
        try:
            age = started - on_disk.stat().st_ctime
            return checksums.hash_file(on_disk), age > _SECONDS_FOR_TIMESTAMPS_TO_SETTLE
        except OSError:
            return None, False

    described = in_parallel(describe, zip(distinct, versions, strict=True))
    digest = digest_of([content for content, _ in described])
    if len(distinct) >= _REMEMBER_PICTURES_FROM and all(settled for _, settled in described):
        with contextlib.suppress(OSError):
            write_stored(note, {"digest": digest})
    return digest


def _version_of(address: str) -> list[object] | None:
    """Return a picture's `StoredPath.version`, or None if it is no file that could be read."""
    try:
        path = path_of(address)
        return path.version() if path.is_file() else None
    except Outage:
        raise
    except (OSError, ValueError):
        return None
