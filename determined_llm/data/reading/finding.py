"""Lists the data files in a folder, or those that a pattern matches, on a disk or in a bucket."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from fsspec.utils import glob_translate

from determined_llm.data.pictures.written import PICTURE_FILE
from determined_llm.data.reading.formats import format_of
from determined_llm.storage import files
from determined_llm.storage.interface import StoredPath
from determined_llm.storage.paths import path_of
from determined_llm.utils.console import warn_once
from determined_llm.utils.errors import UserError

_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|changelog)(\.|$)", re.IGNORECASE)
_LEFT_BY_TOOLS = re.compile(r"\..*|_temporary|_delta_log|__\w+__|__MACOSX|dataset_infos?\.json")
_MOST_NAMED_FILES = 20


def find_files(path: StoredPath) -> Sequence[StoredPath] | None:
    """Return the files that a source's path leads to, in the order in which they are read.

    The path is a file, a folder, a pattern, or a folder that `Dataset.save_to_disk` wrote. The
    result is None if the disk has no such path. A warning names any files that are skipped.
    """
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        saved = files.read_json(path / "state.json")["_data_files"]
        return [path / part["filename"] for part in saved]
    if path.is_file():
        return [path]
    if path.on_disk is None:
        return _find_in_bucket(path)
    if path.is_dir():
        return [path_of(file) for file in _find_in_folder(path.on_disk)]
    if glob.has_magic(str(path)):
        return [path_of(file) for file in _find_by_pattern(path.on_disk)]
    return None


def _find_in_folder(root: Path) -> list[Path]:
    """Walk a folder on a disk. Links are followed, but no folder is entered twice."""
    found = []
    skipped = []
    entered = {root.resolve()}

    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")

    for parent, folder_names, file_names in os.walk(root, onerror=refuse, followlinks=True):
        to_enter = []
        for name in sorted(folder_names):
            folder = Path(parent, name)
            if _LEFT_BY_TOOLS.fullmatch(name) or folder.resolve() in entered:
                skipped.append(folder)
            else:
                entered.add(folder.resolve())
                to_enter.append(name)
        folder_names[:] = to_enter  # `os.walk` enters only the folders that stay in this list.
        for name in file_names:
            path = Path(parent, name)
            if not _is_data(path):
                skipped.append(path)
            elif path.is_file():
                found.append(path)
            else:
                raise UserError(f"{path} is a broken link, or not a file. Mend or remove it.")
    _warn_of_skipped(root, [path.relative_to(root) for path in skipped])
    return sorted(found)


def _is_data(path: Path | StoredPath) -> bool:
    """Return whether a file in a folder is meant as data.

    A file with an unknown ending counts, so that it is refused later and not silently left out.
    """
    if _LEFT_BY_TOOLS.fullmatch(path.name) or PICTURE_FILE.search(path.name):
        return False
    if _ABOUT_THE_DATA.match(path.name):
        return format_of(path) not in (None, "text")
    return bool(format_of(path)) or not path.name.startswith("_")  # As Spark's _SUCCESS.


def _find_by_pattern(pattern: Path) -> list[Path]:
    names = glob.glob(str(pattern), recursive=True)  # noqa: PTH207 - may be absolute
    matches = sorted(map(Path, names))
    by_place: dict[Path, Path] = {}
    # Skip duplicates, since a symlinked folder can make one file match twice.
    for path in filter(Path.is_file, matches):
        by_place.setdefault(path.parent.resolve() / path.name, path)
    found = list(by_place.values())
    used = set(found)
    for path in found:
        used.update(path.parents)
    _warn_of_skipped(pattern, [path for path in matches if path not in used])
    return found


def _find_in_bucket(place: StoredPath) -> list[StoredPath]:
    """List a folder or a pattern in object storage, by the same rules as on a disk."""
    root, pattern = place.split_at_pattern()
    root.refuse_unfinished()
    listed = root.files(recursive=not pattern or "/" in pattern or "**" in pattern)
    if pattern:
        matches = re.compile(glob_translate(pattern)).match
        # As on a disk, a pattern matches nothing hidden.
        return [path for name, path in listed.items() if matches(name) and "/." not in f"/{name}"]
    found = []
    skipped = []
    for name, path in listed.items():
        if _is_data(path) and not any(map(_LEFT_BY_TOOLS.fullmatch, name.split("/"))):
            found.append(path)
        else:
            skipped.append(Path(name))
    _warn_of_skipped(root, skipped)
    return found


def _warn_of_skipped(source: Path | StoredPath, skipped: list[Path]) -> None:
    # Pictures lie beside the rows that name them, and are not rows themselves.
    skipped = [path for path in skipped if not PICTURE_FILE.search(path.name)]
    if not skipped:
        return
    # Hidden files come last, as they are the least likely to be missed.
    names = sorted(map(str, skipped), key=lambda name: (Path(name).name.startswith("."), name))
    unnamed = len(names) - _MOST_NAMED_FILES
    more = f" and {unnamed:,} more" if unnamed > 0 else ""
    warn_once(f"{source}: skipped {', '.join(names[:_MOST_NAMED_FILES])}{more}.")
