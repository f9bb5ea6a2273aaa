"""Tells whether a finished stage's result is still what the stage wrote.

A result in a named `output` may be edited, or be replaced by another job. Its "digests" map the
path of each of its files to a digest. The path is relative to the result, and "" is the result.
"""

from determined_llm.data.tokens.digests import files_digest
from determined_llm.records.run_folder import LOSS_FILES, SCORES_FILE
from determined_llm.storage.checksums import read_stored
from determined_llm.storage.interface import StoredPath
from determined_llm.storage.listing import LISTING_FILE
from determined_llm.storage.paths import path_of


def result_digests(result: str) -> dict[str, str]:
    """Return the digests of the result at this path or URL, without the user's files beside it."""
    place = path_of(result)
    return {name: files_digest([_file(place, name)]) for name in _own_files(place)}


def has_all_files(result: str, digests: dict[str, str]) -> bool:
    """Return whether all the files of the result are there."""
    return all(_file(path_of(result), name).is_file() for name in digests)


def find_changed(result: str, digests: dict[str, str]) -> str | None:
    """Return the path of a file of the result that is there with other content, or None."""
    for name, digest in digests.items():
        file = _file(path_of(result), name)
        if file.is_file() and files_digest([file]) != digest:
            return str(file)
    return None


def _file(place: StoredPath, name: str) -> StoredPath:
    return place / name if name else place


def _own_files(place: StoredPath) -> list[str]:
    if place.is_file():
        return [""]
    if (place / LISTING_FILE).is_file():
        # The listing stands for the shards of prepared data, which are checked when they are read.
        # It has no checksum of a model card, which may be edited.
        listed = read_stored(place / LISTING_FILE).get("checksums", {})
        return [LISTING_FILE, *(name for name in listed if not name.endswith(".arrow"))]
    return [
        name
        for name in place.files(recursive=False)
        if name in (SCORES_FILE, *LOSS_FILES) or (place / f"{name}.parts/job.json").is_file()
    ]
