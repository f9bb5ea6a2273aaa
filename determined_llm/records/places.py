"""Where a result may go. It replaces only an earlier one of its kind, as that was written."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from determined_llm.records import listing
from determined_llm.records.listing import LISTING_FILE, FolderKind
from determined_llm.records.run_folder import (
    JOB_FILE,
    ROLLOUTS_FILE,
    SAMPLES_FILE,
    SCORES_FILE,
    SHOWN_ANSWERS_FILE,
    CheckpointRecord,
    RunFolder,
)
from determined_llm.utils.errors import UserError

_SIGNS_OF_A_RUN = (JOB_FILE, "run.json", ".lock")
RUN_ENTRIES = (
    *_SIGNS_OF_A_RUN, "model", "checkpoints", "trials", "stages", "superseded", "metrics.jsonl",
    "log.txt", "resumes.json", "report.html", "rungs.json", "best.yaml", SAMPLES_FILE, SCORES_FILE,
    ROLLOUTS_FILE, SHOWN_ANSWERS_FILE,
)  # fmt: skip
"""The names that a run keeps for itself in its folder, whether it has written them yet or not."""
_NUMBERED_ENTRY = re.compile(r"(superseded|damaged|checkpoint)-\w+")


def is_run_folder(folder: Path) -> bool:
    """One sign is not enough, since a user's own file may have any of these names."""
    return sum(os.path.lexists(folder / name) for name in _SIGNS_OF_A_RUN) >= 2


def refuse_taken_place(target: Path, own_run: Path | None = None) -> None:
    """Refuse a place that belongs to a run, except to `own_run`, or to another result."""
    place = target.resolve()
    run = next(filter(is_run_folder, place.parents), None)
    if run and not (own_run and run == own_run.resolve()):
        entry = place.relative_to(run).parts[0]
        is_its_result = entry == RunFolder(run).state().get("result")
        if entry in RUN_ENTRIES or _NUMBERED_ENTRY.fullmatch(entry) or is_its_result:
            raise UserError(f"{target} belongs to the run in {run}. Name a place outside it.")
    for folder in (place, *place.parents):
        if CheckpointRecord.read(folder):
            raise UserError(f"{target} belongs to the checkpoint {folder}. Name another place.")


def refuse_taken_file(target: Path, own_run: Path | None = None) -> None:
    """As `refuse_taken_place`. Besides, one more file would make a finished model another one."""
    refuse_taken_place(target, own_run)
    folder = target.resolve().parent
    if kinds := listing.kinds_of(folder):
        raise UserError(f"{folder} holds {kinds[0]}, which must stay as it is. Name another place.")


def refuse_own_source(target: Path, sources: Iterable[str | Path]) -> None:
    """`sources` are the files and folders that the result is made from."""
    place = target.resolve()
    for source in (Path(name).expanduser() for name in sources if name):
        linked = source.iterdir() if source.is_dir() else ()
        paths = [source, *(path for path in linked if path.is_symlink())]
        if place.exists() and any(path.resolve().is_relative_to(place) for path in paths):
            what = "is" if source.resolve() == place else "holds other files, among them"
            raise UserError(
                f"{target} {what} what this job reads ({source}), which would be lost. Name a new "
                "folder."
            )


def refuse_other_folder(folder: Path, kind: FolderKind) -> None:
    """A result replaces its whole folder, so that may hold nothing else of worth."""
    if folder.is_file():
        raise UserError(f"{folder} is a file, which would be lost. Name a new folder.")
    if os.path.ismount(folder):
        raise UserError(
            f"{folder} is a mount point, so it cannot be replaced. Name a folder in it."
        )
    kinds = listing.kinds_of(folder)
    if kinds and kind not in kinds:
        raise UserError(f"{folder} holds {kinds[0]}, which would be lost. Name a new folder.")
    entries = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    held = {path.relative_to(folder).as_posix() for path in entries}
    if others := held - listing.listed_files(folder):
        raise UserError(
            f"{folder} holds other files, which would be lost, such as {min(others)}. Name a new "
            "folder."
        )
    if (folder / LISTING_FILE).is_file() and (edited := listing.find_edited(folder)):
        raise UserError(
            f"{folder / edited} has changed since it was written, and would be lost. Move it "
            "away, delete it, or name a new folder."
        )
