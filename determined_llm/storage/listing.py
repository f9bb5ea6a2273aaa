"""Folders that list their files with checksums: models, exports, prepared data, cache entries.

A folder's "listing" is its file `detllm_result.json`. It tells which files we wrote there, and
whether they have changed since. Callers check it before they replace the folder, so that no work of
the user's is lost. A "listed folder" is a folder with a listing.
"""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from determined_llm.storage import checksums, files
from determined_llm.storage.checksums import read_stored, write_stored
from determined_llm.utils.console import log

LISTING_FILE = "detllm_result.json"
MODEL_CARD = "README.md"
FolderKind = Literal["an export", "an exported tokenizer", "a tokenizer", "prepared data"]
"""What a listed folder holds, as its listing stores it and as messages call it."""


@contextlib.contextmanager
def building_listed_folder(target: Path, kind: FolderKind | None = None) -> Iterator[Path]:
    """Yield an empty folder, which on success gets a listing and replaces `target`.

    The caller must hold a lock on `target`. Users are meant to edit the model card (`README.md`),
    so its checksum is stored separately and a change does not count as damage. If the card in
    `target` was edited, it is kept in place of the new card.
    """
    with files.building_folder(target) as folder:
        yield folder
        names = list(files.file_sizes(folder))
        checksum_by_name = checksums.hash_files(folder, names)
        about: dict[str, str] = {"kind": kind} if kind else {}
        if MODEL_CARD in checksum_by_name:
            about["generated_card"] = checksum_by_name.pop(MODEL_CARD)
            _keep_edited_card(target, folder)
        listing = {"files": names, "checksums": checksum_by_name, **about}
        write_stored(folder / LISTING_FILE, listing)


def _keep_edited_card(earlier: Path, folder: Path) -> None:
    card = earlier / MODEL_CARD
    if has_edited_card(earlier) and card.read_bytes() != (folder / MODEL_CARD).read_bytes():
        shutil.copyfile(card, folder / MODEL_CARD)
        log.info("%s is kept, as it may have been edited. Delete it to get a new one.", card)


def has_edited_card(folder: Path) -> bool:
    """Return whether a listed folder has a model card that differs from the one that we wrote.

    If the listing has no checksum for the card, the card counts as edited.
    """
    if not (folder / MODEL_CARD).is_file():
        return False
    generated = read_stored(folder / LISTING_FILE).get("generated_card")
    return bool(checksums.hash_file(folder / MODEL_CARD) != generated)


def listed_files(folder: Path) -> set[str]:
    """Return the relative paths of the listed files and of the listing itself.

    The set is empty if the folder has no listing.
    """
    listing = folder / LISTING_FILE
    if not listing.is_file():
        return set()
    return {LISTING_FILE, *read_stored(listing).get("files", [])}


def listed_checksums(folder: Path) -> dict[str, str]:
    """Return the checksums in a folder's listing, by relative path. An older listing has none."""
    return dict(read_stored(folder / LISTING_FILE).get("checksums", {}))


def find_edited(folder: Path) -> str | None:
    """Return the name of a file in a listed folder that a user may have edited, or None.

    A file counts as edited if it does not match its checksum. Missing files are skipped. Arrow
    files are skipped too: nobody edits tokenized data by hand, so a change there is damage.
    """
    expected = listed_checksums(folder)
    names = [name for name in expected if (folder / name).is_file() and not name.endswith(".arrow")]
    for name, checksum in checksums.hash_files(folder, names).items():
        if checksum != expected[name]:
            return name
    return None
