"""Digests, by which a resume or a cache knows that a file, source or tokenizer is the same."""

import contextlib
import json
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash

from determined_llm.config.data_settings import Source
from determined_llm.data.reading.sources import OpenSource, format_of
from determined_llm.records.run_folder import read_stored, write_stored
from determined_llm.storage import checksums
from determined_llm.storage import paths as objects
from determined_llm.storage.paths import AnyPath, RemotePath
from determined_llm.utils.errors import Damage, UserError

_REMEMBER_DIGESTS_FROM_BYTES = 2**24
_SECONDS_FOR_TIMESTAMPS_TO_SETTLE = 2


def cache_folder(given: str | None) -> Path:
    from huggingface_hub.constants import HF_HOME

    name = given or os.environ.get("DETLLM_CACHE") or ""
    if objects.is_url(name):
        raise UserError(
            "The cache (`data.cache` or DETLLM_CACHE) must be on a disk. To keep tokens in object "
            "storage, use the task `prepare`."
        )
    return Path(name or Path(HF_HOME, "detllm")).expanduser()


def digest_of(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def tokenizer_digest(tokenizer: Any) -> str:
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    del description["padding"], description["truncation"]
    return digest_of([description, tokenizer.bos_token, tokenizer.eos_token])


def file_digest(path: AnyPath, cache: Path) -> str:
    """A large file's digest is kept, so that a resume need not read the file again."""
    if isinstance(path, RemotePath):
        return digest_of(path.version())
    status = path.stat()
    stamp = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    note = cache / "digests" / f"{digest_of(stamp)}.json"
    with contextlib.suppress(OSError, Damage, KeyError):
        return str(read_stored(note)["digest"])
    settled = time.time() - status.st_ctime > _SECONDS_FOR_TIMESTAMPS_TO_SETTLE
    digest = checksums.hash_file(path)
    if settled and status.st_size >= _REMEMBER_DIGESTS_FROM_BYTES:
        with contextlib.suppress(OSError):
            write_stored(note, {"digest": digest})
    return digest


def files_digest(paths: Iterable[AnyPath]) -> str:
    cache = cache_folder(None)
    return digest_of(objects.in_parallel(lambda path: file_digest(path, cache), paths))


def content_digests(opened: OpenSource, cache: Path) -> list[object]:
    if opened.hub:
        return [opened.hub.urls, opened.source.subset]
    return objects.in_parallel(lambda p: (format_of(p), file_digest(p, cache)), opened.paths)


def source_settings(source: Source) -> dict[str, Any]:
    """Those that decide which rows a source gives, and how they are read."""
    settings = source.model_dump(include={"fraction", "columns", "encoding", "split"})
    if source.split == "all":  # The files' digests tell that from the default.
        settings["split"] = None
    return settings if source.by is None else settings | {"by": source.by}


def source_identity(opened: OpenSource) -> dict[str, Any]:
    return source_settings(opened.source) | {"content (digest)": files_digest(opened.paths)}
