"""Writes that a kill cannot leave half done."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from determined_llm.utils.errors import Damage

if TYPE_CHECKING:
    from determined_llm.utils.objects import AnyPath


@contextlib.contextmanager
def building_file(target: Path) -> Iterator[Path]:
    """A path with the same ending, which becomes `target` if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".partial-{uuid.uuid4().hex}{target.suffix}")
    try:
        yield partial
        _sync(partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with building_file(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: "AnyPath") -> Any:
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
    apply_umask(source)
    for name in file_sizes(source):
        _sync(source / name)
    target.parent.mkdir(parents=True, exist_ok=True)
    remove_folder(target)
    source.rename(target)
    _sync(target.parent)


def remove_folder(folder: Path) -> None:
    """Remove a folder so that no part of it is ever seen under its name."""
    doomed = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        folder.rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)


@contextlib.contextmanager
def building_folder(target: Path) -> Iterator[Path]:
    """An empty folder that becomes `target` if the block succeeds. One writer at a time."""
    partial = target.with_name(f".{target.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        publish_folder(partial, target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextlib.contextmanager
def filling_folder(target: Path) -> Iterator[Path]:
    """As `building_folder`, for an empty one that must stay: the user's shell may be in it."""
    if not target.exists():
        with building_folder(target) as folder:
            yield folder
        return
    with building_folder(target.resolve() / ".new") as folder:
        yield folder
    for path in (target / ".new").iterdir():
        path.rename(target / path.name)
    (target / ".new").rmdir()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
