"""Finds damage in a folder that we wrote, and refuses the folder or sets it aside.

The checksums come from the folder's "listing", the file `detllm_result.json` (see
`storage.listing`), or else from a checkpoint's "record", the file `detllm.json`.
"""

import tempfile
from pathlib import Path

from determined_llm.records.run_folder import (
    PROMPTS_FILE,
    RECORD_FILE,
    CheckpointRecord,
    is_training_state,
)
from determined_llm.storage import checksums
from determined_llm.storage.listing import LISTING_FILE, listed_checksums
from determined_llm.utils.console import log
from determined_llm.utils.errors import Damage


def find_damage(folder: Path) -> str | None:
    """Return a phrase such as "a.json is missing" if a folder is not as we wrote it, or None.

    A folder without checksums counts as undamaged. In a checkpoint, only the model and tokenizer
    files are checked. A resume, which reads the other files too, uses `CheckpointRecord.damage`
    instead.
    """
    if (folder / LISTING_FILE).is_file():
        try:
            expected = listed_checksums(folder)
        except Damage:
            return f"{LISTING_FILE} is unreadable"
    else:
        record = CheckpointRecord.read(folder)
        saved = record.checksums if record else {}
        expected = {name: saved[name] for name in saved if not is_training_state(name)}
    # Allow this file to be missing, since a model is published without it.
    if not (folder / PROMPTS_FILE).exists():
        expected.pop(PROMPTS_FILE, None)
    return checksums.find_damage(folder, expected)


def refuse_damaged(folder: Path) -> None:
    """Raise `Damage`, with remedies, if `find_damage` finds any in the folder."""
    if damage := find_damage(folder):
        listing = LISTING_FILE if (folder / LISTING_FILE).exists() else RECORD_FILE
        raise Damage(
            f"{folder} is damaged: {damage}. Restore it, or make it again. If you changed it on "
            f"purpose, delete its {listing}."
        )


def set_aside_if_damaged(folder: Path) -> bool:
    """If the folder is damaged, move it into a new sibling `damaged-*` and return True.

    The caller then rebuilds the folder. The old one is not deleted, as the user may have changed it
    on purpose.
    """
    damage = find_damage(folder)
    if damage:
        aside = Path(tempfile.mkdtemp(prefix="damaged-", dir=folder.parent), folder.name)
        folder.rename(aside)
        log.warning("%s is damaged: %s. It moves to %s, and is made again.", folder, damage, aside)
    return damage is not None
