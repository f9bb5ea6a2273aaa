"""Writes that a kill cannot leave half done."""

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
from determined_llm.utils import disks, strict_json
from determined_llm.utils.errors import Damage, UserError


@contextlib.contextmanager
def building_file(target: Path) -> Iterator[Path]:
    """A path with the same ending, which becomes `target` if the block succeeds."""
    partial = target.with_name(f".partial-{uuid.uuid4().hex}{target.suffix}")
    with disks.writing_to(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            _sync(partial)
            _keep_permissions(target, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with building_file(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: object) -> None:
    write_text(path, strict_json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path | StoredPath) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (json.JSONDecodeError, UnicodeError):
        raise Damage(f"{path} is damaged: it is not valid JSON. Restore or delete it.") from None


def file_sizes(folder: Path) -> dict[str, int]:
    """The size of every file below `folder`, by relative path."""
    return {
        path.relative_to(folder).as_posix(): path.stat().st_size
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }


def apply_umask(folder: Path) -> None:
    """safetensors writes files that only their owner can read, whatever the umask says."""
    for name in file_sizes(folder):
        path = folder / name
        with contextlib.suppress(OSError):  # Some network disks have no modes.
            path.chmod(path.stat().st_mode | path.parent.stat().st_mode & 0o666)


def publish_folder(source: Path, target: Path) -> None:
    """Give a finished folder its final name, in place of any folder of that name."""
    _keep_permissions(target, source)
    apply_umask(source)
    _swap_in(source, target)


def _swap_in(source: Path, target: Path) -> None:
    """The earlier folder is deleted only once the new one has its name."""
    with disks.writing_to(target):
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
    """Give a folder that was moved aside its name back, or delete it if it has a successor."""
    earlier = _name_while_replaced(target)
    if earlier.exists() and not target.exists():
        earlier.rename(target)
    else:
        remove_folder(earlier)


def _name_while_replaced(target: Path) -> Path:
    return target.with_name(f".{target.name}.replaced")


def remove_folder(folder: Path) -> None:
    """Remove a folder so that no part of it is ever seen under its name."""
    doomed = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        folder.rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)


@contextlib.contextmanager
def building_folder(target: Path) -> Iterator[Path]:
    """An empty folder that becomes `target` if the block succeeds. The caller holds a lock."""
    with _partial_folder(target) as partial:
        yield partial
        publish_folder(partial, target)


@contextlib.contextmanager
def filling_folder(target: Path) -> Iterator[Path]:
    """As `building_folder`, for a folder that must be new or empty. Files keep their permissions.

    An empty one is not replaced, since the user's shell may be in it.
    """
    place = target.resolve()
    built = place / ".new" if place.is_dir() else place
    with locks.writing_alone(built, target), _partial_folder(built) as partial:
        _refuse_unless_empty(target)
        yield partial
        _refuse_unless_empty(target)
        if built == place:
            return _swap_in(partial, place)
        for path in list(partial.iterdir()):
            path.rename(place / path.name)


def _refuse_unless_empty(folder: Path) -> None:
    held = {path.name for path in folder.glob("*")} - {"..new.lock", "..new.partial"}
    if held or folder.is_file():
        raise UserError(f"{folder} is not empty. Name a new folder.")


@contextlib.contextmanager
def _partial_folder(target: Path) -> Iterator[Path]:
    partial = target.with_name(f".{target.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    with disks.writing_to(target):
        partial.mkdir(parents=True)
        try:
            yield partial
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _keep_permissions(earlier: Path, new: Path) -> None:
    """What the user made private stays so when it is replaced."""
    with contextlib.suppress(OSError):  # There may be none, and some network disks have no modes.
        shutil.copymode(earlier, new)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
