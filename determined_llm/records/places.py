"""Decides where a result may go: it replaces only an unedited result of the same kind.

A folder shows its kind and its files' checksums in its "listing", the file `detllm_result.json`
(see `storage.listing`). A single HTML page or experiment file ends with a "stamp", a comment that
holds its kind and its checksum. Each `refuse_` function raises `UserError` where writing would lose
or disturb something.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import xxhash

from determined_llm.records.history import SPARE_METRICS_FILE
from determined_llm.records.run_folder import (
    CLEANED_FOLDER,
    CURATION_FILE,
    JOB_FILE,
    ROLLOUTS_FILE,
    SAMPLES_FILE,
    SCORES_FILE,
    SHOWN_ANSWERS_FILE,
    CheckpointRecord,
    RunFolder,
)
from determined_llm.storage import listing
from determined_llm.storage.checksums import read_stored
from determined_llm.storage.listing import LISTING_FILE, FolderKind
from determined_llm.utils.errors import UserError

FileKind = Literal["report", "scores page", "comparison", "best trial"]
"""What a stamp may say that its file is."""

_SIGNS_OF_A_RUN = (JOB_FILE, "run.json", ".lock")
RUN_ENTRIES = (
    *_SIGNS_OF_A_RUN, "model", "checkpoints", "trials", "stages", "superseded", "metrics.jsonl",
    "log.txt", "resumes.json", "report.html", "rungs.json", "best.yaml", SAMPLES_FILE, SCORES_FILE,
    ROLLOUTS_FILE, SHOWN_ANSWERS_FILE, CURATION_FILE, CLEANED_FOLDER, SPARE_METRICS_FILE,
)  # fmt: skip
"""A run keeps these names for itself in its folder, whether it has written them yet or not."""
_NUMBERED_ENTRY = re.compile(r"(superseded|damaged|checkpoint)-\w+")

_STAMP = re.compile(
    rb"\n(?:<!--|#) detllm (?P<kind>[a-z ]+) (?P<checksum>[0-9a-f]{16})(?: -->)?\n\Z"
)
_MOST_STAMPED_BYTES = 2**26
# Matches the pages that the release at commit 0eef39b wrote without a stamp. It does not match
# their Jinja template, whose title begins with `{{`.
_UNSTAMPED_PAGE = re.compile(
    rb"<!doctype html>\n.{0,500}?<title>(?!\{\{)(?P<title>[^<]*)</title>\n<style>\n"
    rb"body \{ font: 15px/1\.5 system-ui, sans-serif; color: #1c2430;.*</html>\s*",
    re.DOTALL,
)


def is_run_folder(folder: Path) -> bool:
    """Return whether a folder holds at least two of the files that every run writes.

    One is not enough, since a user's own file may have one of these names.
    """
    return sum(os.path.lexists(folder / name) for name in _SIGNS_OF_A_RUN) >= 2


def kinds_of(folder: Path) -> list[str]:
    """Return the kinds of result that a folder may hold, or [] if it has no listing.

    Example: `["an export"]`. If the listing names no kind, the kind is inferred from the listed
    file names. That gives two candidates for a tokenizer.
    """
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


def refuse_taken_place(target: Path, own_run: Path | None = None) -> None:
    """Refuse a `target` inside a checkpoint, or among the files that a run keeps for itself.

    `own_run` is the run folder of the job that writes `target`. A job may use the reserved names in
    its own run folder.
    """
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
    """Like `refuse_taken_place`, but also refuse a file directly in a folder with a listing.

    One more file would make a finished model a different one.
    """
    refuse_taken_place(target, own_run)
    folder = target.resolve().parent
    if kinds := kinds_of(folder):
        raise UserError(f"{folder} holds {kinds[0]}, which must stay as it is. Name another place.")


def refuse_own_source(target: Path, sources: Iterable[str | Path]) -> None:
    """Refuse a `target` that is or holds one of `sources`, which the result is made from.

    If a source is a folder, the targets of the symlinks directly inside it count as sources too.
    """
    place = target.resolve()
    for name in sources:
        if not name:
            continue
        source = Path(name).expanduser()
        entries = source.iterdir() if source.is_dir() else ()
        read = [source, *(entry for entry in entries if entry.is_symlink())]
        if place.exists() and any(path.resolve().is_relative_to(place) for path in read):
            what = "is" if source.resolve() == place else "holds other files, among them"
            raise UserError(
                f"{target} {what} what this job reads ({source}), which would be lost. Name a new "
                "folder."
            )


def refuse_other_folder(folder: Path, kind: FolderKind) -> None:
    """Refuse a `folder` unless it is new, empty, or an unedited earlier result of this `kind`.

    A result replaces its whole folder, so that folder must not hold any other files.
    """
    if folder.is_file():
        raise UserError(f"{folder} is a file, which would be lost. Name a new folder.")
    if os.path.ismount(folder):
        raise UserError(
            f"{folder} is a mount point, so it cannot be replaced. Name a folder in it."
        )
    kinds = kinds_of(folder)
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


def stamped(text: str, kind: FileKind) -> str:
    """Return `text` with a stamp appended, as a YAML (for `best trial`) or HTML comment."""
    checksum = xxhash.xxh3_64_hexdigest(text.encode(errors="backslashreplace"))
    stamp = f"detllm {kind} {checksum}"
    return f"{text}\n# {stamp}\n" if kind == "best trial" else f"{text}\n<!-- {stamp} -->\n"


def kind_of_file(path: Path) -> str | None:
    """Return a file's `FileKind`, or None if it is missing, is not ours, or was edited since."""
    if not path.is_file() or path.stat().st_size > _MOST_STAMPED_BYTES:
        return None
    content = path.read_bytes()
    if stamp := _STAMP.search(content):
        checksum = xxhash.xxh3_64_hexdigest(content[: stamp.start()])
        return stamp["kind"].decode() if checksum == stamp["checksum"].decode() else None
    if page := _UNSTAMPED_PAGE.fullmatch(content):
        if page["title"] == b"Runs side by side":
            return "comparison"
        return "scores page" if page["title"].startswith(b"Scores of ") else "report"
    return None


def refuse_other_file(path: Path, *kinds: FileKind) -> None:
    """Refuse a `path` that exists, unless it is an unedited file of one of these `kinds`."""
    if path.exists() and kind_of_file(path) not in kinds:
        raise UserError(
            f"{path} exists, and would be lost: it is no earlier {kinds[0]}, or it was edited. "
            "Move it away, or name another place."
        )
