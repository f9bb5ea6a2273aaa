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
    """A `Path` that also has the methods of `StoredPath`, which that class documents."""

    @property
    def on_disk(self) -> Path:
        return Path(self)

    def lacks_bucket(self) -> bool:
        return False

    def size(self) -> int:
        return self.stat().st_size

    def modified_at(self) -> float:
        return self.stat().st_mtime

    def version(self) -> list[object]:
        status = self.stat()
        return [str(self.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    def is_intact(self, checksum: str) -> bool:
        return self.is_file() and checksums.hash_file(self) == checksum

    def files(self, recursive: bool = True) -> dict[str, Self]:
        entries = sorted(self.rglob("*") if recursive else self.glob("*"))
        return {path.relative_to(self).as_posix(): path for path in entries if path.is_file()}

    def split_at_pattern(self) -> tuple[Self, str]:
        for index, part in enumerate(self.parts):
            if glob.has_magic(part):
                return type(self)(*self.parts[:index]), "/".join(self.parts[index:])
        return self, ""

    def reading(self) -> AbstractContextManager[Path]:
        return contextlib.nullcontext(self.on_disk)

    def copy_to(self, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            target.hardlink_to(self)
        except OSError:  # The target lies on another disk.
            shutil.copyfile(self, target)

    def upload(self, source: Path) -> None:
        with self.writing() as partial:
            shutil.copyfile(source, partial)

    def writing(self) -> AbstractContextManager[Path]:
        return files.building_file(self.on_disk)

    def writing_alone(self) -> AbstractContextManager[None]:
        return locks.writing_alone(self.resolve(), shown=self)

    def remove_folder(self) -> None:
        files.remove_folder(self)

    def work_folder(self, purpose: str) -> Self:
        place = self.resolve()
        return place.with_name(f".{place.name}.{purpose}")

    def mark_unfinished(self, **about: object) -> None:
        pass

    def publish_as(self, target: StoredPath) -> None:
        assert target.on_disk, "A work folder lies in the same storage as its target."
        if self != target:
            files.publish_folder(self, target.on_disk.resolve())
