"""Folders that list their files with checksums: models, exports, prepared data, cache entries."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import filelock

from determined_llm.records.run_folder import (
    JOB_FILE,
    PROMPTS_FILE,
    RECORD_FILE,
    CheckpointRecord,
    is_training_state,
    read_stored,
    write_stored,
)
from determined_llm.storage import checksums, files
from determined_llm.utils.console import log
from determined_llm.utils.errors import Damage

LISTING_FILE = "detllm_result.json"
MODEL_CARD = "README.md"
FolderKind = Literal["an export", "an exported tokenizer", "a tokenizer", "prepared data"]


@contextlib.contextmanager
def building_listed_folder(target: Path, kind: FolderKind | None = None) -> Iterator[Path]:
    """As `files.building_folder`, with a listing of what the block wrote.

    A model card is for editing. So no checksum binds it, and an edited one in `target` is kept.
    """
    with files.building_folder(target) as folder:
        yield folder
        names = list(files.file_sizes(folder))
        checked = checksums.hash_files(folder, names)
        about: dict[str, str] = {"kind": kind} if kind else {}
        if MODEL_CARD in checked:
            about["generated_card"] = checked.pop(MODEL_CARD)
            _keep_edited_card(target, folder)
        write_stored(folder / LISTING_FILE, {"files": names, "checksums": checked, **about})


def _keep_edited_card(earlier: Path, folder: Path) -> None:
    card = earlier / MODEL_CARD
    if has_edited_card(earlier) and card.read_bytes() != (folder / MODEL_CARD).read_bytes():
        shutil.copyfile(card, folder / MODEL_CARD)
        log.info("%s is kept, as it may have been edited. Delete it to get a new one.", card)


def has_edited_card(folder: Path) -> bool:
    """A card whose checksum was not recorded counts as edited."""
    if not (folder / MODEL_CARD).is_file():
        return False
    generated = read_stored(folder / LISTING_FILE).get("generated_card")
    return bool(checksums.hash_file(folder / MODEL_CARD) != generated)


def kinds_of(folder: Path) -> list[str]:
    """What a listed folder may be. Where its listing does not say, its files do."""
    if not (folder / LISTING_FILE).is_file():
        return []
    stored = read_stored(folder / LISTING_FILE)
    names = stored.get("files", [])
    if "kind" in stored:
        return [stored["kind"]]
    if JOB_FILE in names:
        return ["a run's model"]
    if "prepared.json" in names:
        return ["prepared data"]
    if "config.json" in names:
        return ["an export"]
    if "tokenizer_config.json" in names:
        return ["a tokenizer", "an exported tokenizer"]
    return ["another result"]


def find_edited(folder: Path) -> str | None:
    """Name a listed file that has changed. Nobody edits tokens, so a changed shard is damaged."""
    expected = read_stored(folder / LISTING_FILE).get("checksums", {})
    names = [n for n in expected if (folder / n).is_file() and not n.endswith(".arrow")]
    found = checksums.hash_files(folder, names)
    return next((name for name in found if found[name] != expected[name]), None)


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
    if not (folder / PROMPTS_FILE).exists():  # A model is published without it.
        expected.pop(PROMPTS_FILE, None)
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
