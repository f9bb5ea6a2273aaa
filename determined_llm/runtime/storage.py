"""Stores results that are not checkpoints."""

import contextlib
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import determined
from determined.common import constants, storage

from determined_llm.records.listing import LISTING_FILE, building_listed_folder, listed_files
from determined_llm.runtime import upstream
from determined_llm.runtime.launch import cluster_info
from determined_llm.runtime.trial import Trial
from determined_llm.utils import files
from determined_llm.utils.errors import Outage, UserError, first_line

_STORAGE_LIBRARIES = ("boto3", "botocore", "s3transfer", "google", "azure", "determined")
Step = Callable[[Path], Any]


class OutputStore:
    """A folder for results that are not checkpoints: on a disk, or in cloud storage."""

    def __init__(self, trial: Trial, given: str | None, name: str) -> None:
        self.folder: Path | None = None
        settings = dict(trial.config.get("checkpoint_storage") or {})
        if given and (found := re.fullmatch(r"s3://([^/]+)/(.+?)/?", given)):
            access = settings if settings.get("type") == "s3" else {}
            self._manager = _manager(access | {"type": "s3", "bucket": found[1], "prefix": None})
            self._key, self.where = found[2], given.rstrip("/")
        elif given or not trial.ephemeral:
            self.folder = Path(given).expanduser() if given else trial.workdir / name
            self.where = str(self.folder)
            if "://" in str(given) or (trial.ephemeral and not self.folder.is_absolute()):
                raise UserError(
                    f"hyperparameters.output: cannot keep results at {given}. Name a folder in "
                    "s3://BUCKET/ or on a disk; on a cluster, the absolute path of a shared one."
                )
        else:
            # Clean-up deletes only the folders of registered checkpoints.
            self._key = f"detllm-outputs/trial-{cluster_info().trial.trial_id}/{name}".rstrip("/")
            self._manager, self.where = _manager(settings), f"checkpoint storage: {self._key}"
            if mount := upstream.mounted_path(self._manager):
                self.folder = Path(mount, self._key)
                # The user looks for it outside the container.
                host = settings.get("host_path")
                top = Path(host, settings.get("storage_path") or "") if host else Path(mount)
                self.where = str(top / self._key)

    @classmethod
    def of_file(cls, trial: Trial, given: str | None, default: str) -> tuple["OutputStore", str]:
        if not given:
            return cls(trial, None, ""), default
        parent, slash, name = given.rpartition("/")
        return cls(trial, parent or slash or ".", ""), name

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Fill this file. It appears under its name whole, or not at all."""
        with self._failing():
            if self.folder:
                with files.building_file(self.folder / name) as path:
                    yield path
                return
            with tempfile.TemporaryDirectory() as scratch:
                Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
                yield Path(scratch, name)
                self._manager.upload(scratch, self._key, {name})

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        """A file or folder, which may not exist."""
        if self.folder:
            yield self.folder / name
            return
        with tempfile.TemporaryDirectory() as scratch:
            self._download(scratch, lambda other: f"{other}/".startswith(f"{name}/"))
            yield Path(scratch, name)

    def has(self, name: str) -> bool:
        if self.folder:
            return (self.folder / name).exists()
        return any(f"{other}/".startswith(f"{name}/") for other in self._listing())

    def remove(self, folder: str) -> None:
        with self._failing():
            if self.folder:
                files.remove_folder(self.folder / folder)
            else:
                self._manager.delete(f"{self._key}/{folder}", ["**/*"])

    def _listing(self) -> list[str]:
        names: list[str] = []
        with tempfile.TemporaryDirectory() as scratch:
            self._download(scratch, names.append)  # It selects nothing.
        return [name for name in names if not name.startswith("../") and not name.endswith("/")]

    def _download(self, target: str, selector: Callable[[str], Any]) -> None:
        with self._failing(), contextlib.suppress(determined.errors.CheckpointNotFound):
            self._manager.download(self._key, target, selector)

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each cloud's client has error classes of its own.
            library = type(error).__module__.partition(".")[0]
            if not isinstance(error, OSError) and library not in _STORAGE_LIBRARIES:
                raise
            raise Outage(
                f"Cannot use {self.where}: {first_line(error):.300}. What it holds is unharmed. "
                "Check its space and access, and run again."
            ) from None


def _manager(settings: dict[str, Any]) -> storage.StorageManager:
    return storage.build(settings, container_path=constants.SHARED_FS_CONTAINER_PATH)


class Output(OutputStore):
    """A result that is one whole folder. Built before the work, so that a bad place fails early."""

    def __init__(self, trial: Trial, given: str | None, name: str) -> None:
        super().__init__(trial, given, name)
        if self.folder:
            refuse_foreign_folder(self.folder)
        elif given and self._listing():
            raise UserError(f"{self.where} holds files already. Delete them, or name a new folder.")

    def write(self, fill: Step, afterwards: Sequence[Step] = ()) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (self.folder or Path(scratch, "result")).resolve()
            write_result(folder, fill)
            if not self.folder:
                with self._failing():  # The listing goes last, and marks the folder as whole.
                    self._manager.upload(
                        folder, self._key, files.file_sizes(folder).keys() - {LISTING_FILE}
                    )
                    self._manager.upload(folder, self._key, {LISTING_FILE})
            for step in afterwards:
                step(folder)


def refuse_foreign_folder(folder: Path) -> None:
    """A result replaces its whole folder, so that may hold nothing but an earlier result."""
    ours = listed_files(folder)
    held = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    if folder.is_file() or any(name not in ours for name in held):
        raise UserError(f"{folder} holds other files, which would be lost. Name a new folder.")


def write_result(target: Path, fill: Callable[[Path], None]) -> None:
    with building_listed_folder(target.resolve()) as folder:
        fill(folder)
        refuse_foreign_folder(target)
