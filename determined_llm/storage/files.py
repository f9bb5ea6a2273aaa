"""Writes files and folders on a disk so that a kill cannot leave one half done.

Each is built under a hidden name beside its target, flushed to the disk, and then renamed.
"""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from determined_llm.storage import locks
from determined_llm.storage.interface import StoredPath
from determined_llm.utils import outages, strict_json
from determined_llm.utils.errors import Damage, UserError


@contextlib.contextmanager
def building_file(target: Path) -> Iterator[Path]:
    """Yield a hidden temporary path to write to, which replaces `target` if the block succeeds.

    The hidden path has the same suffix as `target`. Missing folders are made.
    """
    partial = target.with_name(f".partial-{uuid.uuid4().hex}{target.suffix}")
    with outages.writing_to(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            _sync(partial)
            _keep_permissions(target, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write a file atomically as UTF-8. Lone surrogates are written as backslash escapes."""
    with building_file(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: object) -> None:
    """Atomically write a value as indented JSON, with null for NaN and 1e999 for infinity."""
    write_text(path, strict_json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path | StoredPath) -> Any:
    """Return a JSON file's value. Raise `Damage` if the file is not valid JSON."""
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (json.JSONDecodeError, UnicodeError):
        raise Damage(f"{path} is damaged: it is not valid JSON. Restore or delete it.") from None


def file_sizes(folder: Path) -> dict[str, int]:
    """Return the size in bytes of every file below `folder`, by relative path, in sorted order."""
    return {
        path.relative_to(folder).as_posix(): path.stat().st_size
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }


def apply_umask(folder: Path) -> None:
    """Add to each file below `folder` the read and write permissions of its parent folder.

    safetensors writes files that only their owner can read, whatever the umask says.
    """
    for name in file_sizes(folder):
        path = folder / name
        with contextlib.suppress(OSError):  # Some network disks have no modes.
            read_and_write_bits = path.parent.stat().st_mode & 0o666
            path.chmod(path.stat().st_mode | read_and_write_bits)


def publish_folder(source: Path, target: Path) -> None:
    """Rename the finished folder `source` to `target`, in place of any folder of that name."""
    _keep_permissions(target, source)
    apply_umask(source)
    _swap_in(source, target)


def _swap_in(source: Path, target: Path) -> None:
    """Rename `source` to `target`. An earlier `target` is deleted only once that has succeeded."""
    with outages.writing_to(target):
        for name in file_sizes(source):
            _sync(source / name)
        target.parent.mkdir(parents=True, exist_ok=True)
        undo_broken_swap(target)
        try:
            if target.exists():
                target.rename(_name_while_replaced(target))
            source.rename(target)
            _sync(target.parent)
        finally:
            undo_broken_swap(target)


def undo_broken_swap(target: Path) -> None:
    """Clean up after a `publish_folder` that may have been killed while it replaced `target`.

    The earlier folder, which was moved aside, gets its name back if the new one never arrived.
    Otherwise it is deleted.
    """
    earlier = _name_while_replaced(target)
    if earlier.exists() and not target.exists():
        earlier.rename(target)
    else:
        remove_folder(earlier)


def _name_while_replaced(target: Path) -> Path:
    return target.with_name(f".{target.name}.replaced")


def remove_folder(folder: Path) -> None:
    """Remove a folder, if it exists. It is renamed first, so nobody sees it half removed."""
    doomed = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        folder.rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)


@contextlib.contextmanager
def building_folder(target: Path) -> Iterator[Path]:
    """Yield an empty hidden folder, which replaces `target` if the block succeeds.

    The caller must hold a lock on `target`, since all writers of it use the same hidden folder.
    """
    with _partial_folder(target) as partial:
        yield partial
        publish_folder(partial, target)


@contextlib.contextmanager
def filling_folder(target: Path) -> Iterator[Path]:
    """Yield an empty hidden folder, whose files move into `target` if the block succeeds.

    Raise `UserError` unless `target` is new or empty. It is locked during the block. The files keep
    their permissions. An empty `target` is filled and not replaced, since the user's shell may be
    in it.
    """
    place = target.resolve()
    exists = place.is_dir()
    built = place / ".new" if exists else place
    with locks.writing_alone(built, shown=target), _partial_folder(built) as partial:
        _refuse_unless_empty(target)
        yield partial
        _refuse_unless_empty(target)
        if exists:
            for path in list(partial.iterdir()):
                path.rename(place / path.name)
        else:
            _swap_in(partial, place)


def _refuse_unless_empty(folder: Path) -> None:
    made_by_filling = {"..new.lock", "..new.partial"}
    held = {path.name for path in folder.glob("*")} - made_by_filling
    if held or folder.is_file():
        raise UserError(f"{folder} is not empty. Name a new folder.")


@contextlib.contextmanager
def _partial_folder(target: Path) -> Iterator[Path]:
    partial = target.with_name(f".{target.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    with outages.writing_to(target):
        partial.mkdir(parents=True)
        try:
            yield partial
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _keep_permissions(earlier: Path, new: Path) -> None:
    """Give `new` the mode of `earlier`, so that what the user made private stays so."""
    with contextlib.suppress(OSError):  # `earlier` may not exist, and some disks have no modes.
        shutil.copymode(earlier, new)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
