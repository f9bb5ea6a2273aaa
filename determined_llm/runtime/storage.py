"""Stores results that are not checkpoints."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from determined.common import constants, storage

from determined_llm.records.listing import LISTING_FILE, building_listed_folder, listed_files
from determined_llm.records.run_folder import RunFolder
from determined_llm.runtime import upstream
from determined_llm.runtime.launch import cluster_info
from determined_llm.runtime.trial import Trial
from determined_llm.utils import buckets, files, objects
from determined_llm.utils.errors import Outage, UserError, first_line
from determined_llm.utils.objects import UNFINISHED, AnyPath, RemotePath

Step = Callable[[Path], Any]
_MOST_BYTES_TO_COPY = 10**10


class OutputStore:
    """A folder for results that are not checkpoints: on a disk, or in object storage."""

    def __init__(self, trial: Trial, given: str | None, name: str) -> None:
        self.path: AnyPath
        self._trial, self._is_given = trial, bool(given)
        if given or not trial.ephemeral:
            self.path = objects.path_of(given) if given else trial.workdir / name
            self.where = str(self.path)
        else:
            trial_id = cluster_info().trial.trial_id
            self.path, self.where = default_output(trial.config, trial_id, name)
        self.folder = self.path if isinstance(self.path, Path) else None
        if self.folder and trial.ephemeral and not self.folder.is_absolute():
            raise UserError(
                f"hyperparameters.output: cannot keep results at {given}. On a cluster, name "
                "object storage, as in s3://BUCKET/PATH, or the absolute path of a shared folder."
            )

    @classmethod
    def of_file(cls, trial: Trial, given: str | None, default: str) -> tuple["OutputStore", str]:
        if not given or (trial.ephemeral and "/" not in given):
            return cls(trial, None, ""), given or default
        parent, slash, name = given.rpartition("/")
        return cls(trial, parent or slash or ".", ""), name

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Fill this file. It appears under its name whole, or not at all."""
        with self._failing(), objects.writing(self.path / name) as path:
            yield path

    def reading(self, name: str) -> contextlib.AbstractContextManager[Path]:
        """A file or folder, which may not exist."""
        return objects.reading(self.path / name)

    def has(self, name: str) -> bool:
        path = self.path / name
        return path.exists() if isinstance(path, Path) else path.is_file() or bool(path.files())

    def remove(self, folder: str) -> None:
        with self._failing():
            objects.remove_folder(self.path / folder)

    def deliver(self, file: str = "", only: Sequence[str] = ()) -> None:
        """Chief only. Say where the result is, for pipelines and for `detllm fetch`.

        It is one file, or the folder: with `only`, those of its files.
        """
        trial, place = self._trial, self.path / file if file else self.path
        if not trial.ephemeral:
            if isinstance(place, Path):  # Relative inside the run folder, so that this may move.
                place = place.resolve() if self._is_given else place.relative_to(trial.workdir)
            return RunFolder(trial.workdir).update_state(result=str(place))
        names = [file] if file else list(only) or objects.names_in(self.path)
        is_linked = self.folder and not self._is_given  # Hard links cost no space.
        sizes = (objects.size_of(self.path / name) for name in names)
        is_copied = bool(is_linked) or sum(sizes) <= _MOST_BYTES_TO_COPY
        result = {"path": str(place), "where": f"{self.where}/{file}".rstrip("/")}
        with self._failing(), trial.storing({"result": result | {"copied": is_copied}}) as copy:
            for name in names if is_copied else ():
                objects.link_or_copy(self.path / name, copy / name)

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Outage(
                f"Cannot use {self.where}: {first_line(error):.300}. What it holds is unharmed. "
                "Check its space and access, and run again."
            ) from None


def default_output(config: dict[str, Any], trial_id: int, name: str) -> tuple[AnyPath, str]:
    """Its place in checkpoint storage as a container sees it, and as the user does."""
    settings = config["checkpoint_storage"]
    # Clean-up deletes only the folders of registered checkpoints.
    key = f"detllm-outputs/trial-{trial_id}/{name}"
    if scheme := buckets.SCHEMES.get(settings["type"]):
        bucket = settings.get("bucket") or settings["container"]
        remote = objects.path_of(f"{scheme}://{bucket}/{settings.get('prefix') or ''}/{key}")
        return remote, str(remote)
    manager = storage.build(settings, container_path=constants.SHARED_FS_CONTAINER_PATH)
    mount, host = Path(upstream.mounted_path(manager)), settings.get("host_path")
    top = Path(host, settings.get("storage_path") or "") if host else mount
    return mount / key, str(top / key)


class Output(OutputStore):
    """A result that is one whole folder. Built before the work, so that a bad place fails early."""

    def __init__(self, trial: Trial, given: str | None, name: str) -> None:
        super().__init__(trial, given, name)
        self._is_own = not (given or self.folder)  # A trial that restarts may replace that.
        if not self._is_own:
            refuse_foreign_folder(self.path)

    def write(self, fill: Step, afterwards: Sequence[Step] = ()) -> None:
        write_result(self.path, fill, afterwards, self._is_own)


def refuse_foreign_folder(folder: AnyPath) -> None:
    """A result replaces its whole folder, so that may hold nothing but an earlier result.

    Object storage cannot swap one folder for another, so there it may hold only an unfinished one.
    """
    if isinstance(folder, RemotePath):
        names = folder.files()
        if folder.is_file() or (names and UNFINISHED not in names):
            raise UserError(f"{folder} holds files already. Delete them, or name a new folder.")
        if not names and folder.lacks_bucket():
            raise UserError(f"Cannot use {folder}: there is no such bucket. Create it.")
        return
    ours = listed_files(folder)
    held = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    if folder.is_file() or any(name not in ours for name in held):
        raise UserError(f"{folder} holds other files, which would be lost. Name a new folder.")


def write_result(
    target: AnyPath, fill: Step, afterwards: Sequence[Step] = (), is_own: bool = False
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        local = target.resolve() if isinstance(target, Path) else Path(scratch, "result")
        with building_listed_folder(local) as folder:
            fill(folder)
            refuse_foreign_folder(local)
        if isinstance(target, RemotePath):
            if not is_own:  # It may have been written to meanwhile.
                refuse_foreign_folder(target)
            _upload(local, target)
        for step in afterwards:
            step(local)
        if isinstance(target, RemotePath):  # Last, so that the job can run again if a step fails.
            (target / UNFINISHED).unlink()


def _upload(folder: Path, target: RemotePath) -> None:
    """While it bears the mark, no job reads the folder, and one may write it."""
    names = files.file_sizes(folder).keys() - {LISTING_FILE}
    objects.mark_unfinished(target)
    for name in target.files().keys() - names - {UNFINISHED}:
        (target / name).unlink()
    # Other programs know a model by its small files, so those come after the weights.
    for is_small in (False, True):
        batch = [name for name in names if name.endswith(".json") == is_small]
        objects.in_parallel(lambda name: (target / name).upload(folder / name), batch)
    (target / LISTING_FILE).upload(folder / LISTING_FILE)
