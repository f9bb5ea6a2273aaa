"""Reads other trials' checkpoints, and stores results that are not checkpoints."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import filelock

from determined_llm import files
from determined_llm.errors import UserError, first_line
from determined_llm.records import FORMAT_VERSION
from determined_llm.runtime import upstream
from determined_llm.runtime.launch import cluster_info
from determined_llm.runtime.trial import Trial

_LISTING = "detllm_result.json"
Step = Callable[[Path], Any]


def download_checkpoint(uuid: str) -> Path:
    """One download serves every rank of this machine."""
    import determined
    from determined.common import api

    from determined_llm.runtime.tracked import connect

    target = Path(tempfile.gettempdir(), "detllm-checkpoints", uuid)
    target.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(target.with_suffix(".lock")):
        if not target.is_dir():
            try:
                with files.building_folder(target) as folder:
                    connect().get_checkpoint(uuid).download(str(folder))
            except (
                api.errors.BadRequestException,
                determined.errors.CheckpointStateException,
            ) as e:
                raise UserError(
                    f"Cannot download checkpoint {uuid}: {first_line(e)} Check the UUID."
                ) from None
    return target


class Output:
    """Where a task's result folder goes. Built before the work, so that a bad place fails early."""

    def __init__(self, trial: Trial, given: str | None, name: str) -> None:
        self.folder: Path | None = None
        self._storage: dict[str, Any] = dict(trial.config.get("checkpoint_storage") or {})
        if given and given.startswith("s3://"):
            bucket, _, self._key = given.removeprefix("s3://").rstrip("/").partition("/")
            access = self._storage if self._storage.get("type") == "s3" else {}
            self._storage = access | {"type": "s3", "bucket": bucket, "prefix": None}
            self.place = given
        elif given or not trial.ephemeral:
            self.folder = Path(given).expanduser() if given else trial.workdir / name
            self.place = str(self.folder)
            if "://" in str(given) or (trial.ephemeral and not self.folder.is_absolute()):
                raise UserError(
                    f"hyperparameters.output: cannot keep results at {given}. Name "
                    "s3://BUCKET/PATH or a folder; on a cluster, the absolute path of a shared one."
                )
            refuse_foreign_folder(self.folder)
        else:
            # Clean-up deletes only the folders of registered checkpoints.
            self._key = f"detllm-outputs/trial-{cluster_info().trial.trial_id}/{name}"
            mount = upstream.mounted_path(self._manager())
            self.place = f"{mount}/{self._key}" if mount else f"{self._key} in checkpoint storage"

    def _manager(self) -> Any:
        from determined.common import constants, storage

        return storage.build(self._storage, container_path=constants.SHARED_FS_CONTAINER_PATH)

    def write(self, fill: Step, afterwards: Sequence[Step] = ()) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (self.folder or Path(scratch, "result")).resolve()
            write_result(folder, fill)
            if not self.folder:
                self._manager().upload(folder, self._key)
            for step in afterwards:
                step(folder)


def refuse_foreign_folder(folder: Path) -> None:
    """A result replaces its whole folder, so that may hold nothing but an earlier result."""
    listing = folder / _LISTING
    ours = {_LISTING, *files.read_json(listing)["files"]} if listing.is_file() else set()
    held = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    if folder.is_file() or any(name not in ours for name in held):
        raise UserError(f"{folder} holds other files, which would be lost. Name a new folder.")


def write_result(target: Path, fill: Callable[[Path], None]) -> None:
    with files.building_folder(target.resolve()) as folder:
        fill(folder)
        listing = {"format_version": FORMAT_VERSION, "files": list(files.file_sizes(folder))}
        files.write_json(folder / _LISTING, listing)
        refuse_foreign_folder(target)
