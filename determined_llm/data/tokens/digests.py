"""Content hashes of files, sources and tokenizers, for cache keys and for checks on resume."""

import contextlib
import json
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash

from determined_llm.config.data import Source
from determined_llm.data.reading.formats import format_of
from determined_llm.data.reading.sources import OpenSource
from determined_llm.storage import checksums
from determined_llm.storage.checksums import read_stored, write_stored
from determined_llm.storage.interface import StoredPath, in_parallel
from determined_llm.storage.paths import is_url, path_of
from determined_llm.utils.errors import Damage, UserError

_REMEMBER_DIGESTS_FROM_BYTES = 2**24
_SECONDS_FOR_TIMESTAMPS_TO_SETTLE = 2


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
    return source_settings(opened.source) | {"content (digest)": files_digest(opened.paths)}
