"""Folders that list their files with checksums: models, exports, prepared data, cache entries."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from determined_llm.records.run_folder import (
    RECORD_FILE,
    CheckpointRecord,
    is_training_state,
    read_stored,
    write_stored,
)
from determined_llm.utils import checksums, files
from determined_llm.utils.console import log
from determined_llm.utils.errors import Damage

LISTING_FILE = "detllm_result.json"
_MODEL_CARD = "README.md"


@contextlib.contextmanager
def building_listed_folder(target: Path) -> Iterator[Path]:
    """As `files.building_folder`, with a listing of what the block wrote."""
    with files.building_folder(target) as folder:
        yield folder
        names = list(files.file_sizes(folder))
        checked = checksums.hash_files(folder, set(names) - {_MODEL_CARD})  # A card is for editing.
        write_stored(folder / LISTING_FILE, {"files": names, "checksums": checked})


def listed_files(folder: Path) -> set[str]:
    listing = folder / LISTING_FILE
    return {LISTING_FILE, *read_stored(listing).get("files", [])} if listing.is_file() else set()


def find_damage(folder: Path) -> str | None:
    """Say how a folder differs from what we wrote. One without checksums counts as sound.

    Of a checkpoint only the model is checked, since that is all that is read from it here.
    """
    if (folder / LISTING_FILE).is_file():
        try:
            expected = read_stored(folder / LISTING_FILE).get("checksums", {})
        except Damage:
            return f"{LISTING_FILE} is unreadable"
    else:
        record = CheckpointRecord.read(folder)
        saved = record.checksums if record else {}
        expected = {name: saved[name] for name in saved if not is_training_state(name)}
    return checksums.find_damage(folder, expected)


def refuse_damaged(folder: Path) -> None:
    if damage := find_damage(folder):
        listing = LISTING_FILE if (folder / LISTING_FILE).exists() else RECORD_FILE
        raise Damage(
            f"{folder} is damaged: {damage}. Restore it, or make it again. If you changed it on "
            f"purpose, delete its {listing}."
        )


def set_aside_if_damaged(folder: Path) -> bool:
    """Make room for a new copy. The old one is kept, as the change may have been the user's."""
    damage = find_damage(folder)
    if damage:
        aside = Path(tempfile.mkdtemp(prefix="damaged-", dir=folder.parent), folder.name)
        folder.rename(aside)
        log.warning("%s is damaged: %s. It moves to %s, and is made again.", folder, damage, aside)
    return damage is not None


def build_unless_sound(folder: Path, build: Callable[[], None]) -> None:
    """Fill a cache's folder once for all processes, and again if it is damaged."""
    if folder.is_dir() and not find_damage(folder):
        return
    # The lock dies with its holder, and has no timeout for slow work to trip.
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not folder.is_dir():
            build()
        elif damage := find_damage(folder):
            log.warning("The cache entry %s is damaged: %s. It is made again.", folder, damage)
            files.remove_folder(folder)
            build()
