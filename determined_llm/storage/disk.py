"""The `StoredPath` of a file or folder on a disk."""

import contextlib
import glob
import shutil
from contextlib import AbstractContextManager
from pathlib import Path, PosixPath
from typing import Self

from determined_llm.storage import checksums, files, locks
from determined_llm.storage.interface import StoredPath


class LocalPath(PosixPath, StoredPath):
    """A `Path` that also has the methods of `StoredPath`. Any process of a job may call them."""

    @property
    def on_disk(self) -> Path:
        """This path as a plain `pathlib.Path`."""
        return Path(self)

    def lacks_bucket(self) -> bool:
        """Return False, since only object storage has buckets that could be missing."""
        return False

    def size(self) -> int:
        """Return the file's size in bytes."""
        return self.stat().st_size

    def modified_at(self) -> float:
        """Return the file's modification time, in seconds since 1970."""
        return self.stat().st_mtime

    def version(self) -> list[object]:
        """Return the real path, size, mtime and ctime, by which callers detect a changed file."""
        status = self.stat()
        return [str(self.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    def is_intact(self, checksum: str) -> bool:
        """Return whether the file exists and has this checksum. It reads the whole file."""
        return self.is_file() and checksums.hash_file(self) == checksum

    def files(self, recursive: bool = True) -> dict[str, Self]:
        """List the files below this folder, as a sorted dict from relative path to full path.

        A missing folder gives an empty dict. Without `recursive`, subfolders are left out.
        """
        entries = sorted(self.rglob("*") if recursive else self.glob("*"))
        return {path.relative_to(self).as_posix(): path for path in entries if path.is_file()}

    def split_at_pattern(self) -> tuple[Self, str]:
        """Split a glob into the folder before its first wildcard, and the remaining pattern.

        Example: `data/day-*/*.csv` gives `data` and `day-*/*.csv`. A path without a wildcard gives
        itself and an empty string.
        """
        for index, part in enumerate(self.parts):
            if glob.has_magic(part):
                return type(self)(*self.parts[:index]), "/".join(self.parts[index:])
        return self, ""

    def reading(self) -> AbstractContextManager[Path]:
        """Return a context that yields this path itself, since nothing needs downloading."""
        return contextlib.nullcontext(self.on_disk)

    def copy_to(self, target: Path) -> None:
        """Hard-link this file at `target`, or copy it if that fails. Missing folders are made."""
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            target.hardlink_to(self)
        except OSError:  # The target lies on another disk.
            shutil.copyfile(self, target)

    def upload(self, source: Path) -> None:
        """Copy the file `source` to this path. The copy appears whole, or not at all."""
        with self.writing() as partial:
            shutil.copyfile(source, partial)

    def writing(self) -> AbstractContextManager[Path]:
        """Return a context that yields a temporary path, and moves that file here on success."""
        return files.building_file(self.on_disk)

    def writing_alone(self) -> AbstractContextManager[None]:
        """Return a context that locks this output, or raises `UserError` if it is locked."""
        return locks.writing_alone(self.resolve(), shown=self)

    def remove_folder(self) -> None:
        """Delete this folder and everything in it, if it exists."""
        files.remove_folder(self)

    def work_folder(self, purpose: str) -> Self:
        """Return the hidden sibling `.NAME.PURPOSE`, which writers fill before `publish_as`."""
        place = self.resolve()
        return place.with_name(f".{place.name}.{purpose}")

    def mark_unfinished(self, **about: object) -> None:
        """Do nothing. A work folder on a disk has a hidden name, so it needs no marker file."""
        pass

    def publish_as(self, target: StoredPath) -> None:
        """Rename this finished work folder to `target`, replacing any earlier folder there.

        Nothing happens if this path is already `target`.
        """
        assert target.on_disk, "A work folder lies in the same storage as its target."
        if self != target:
            files.publish_folder(self, target.on_disk.resolve())
