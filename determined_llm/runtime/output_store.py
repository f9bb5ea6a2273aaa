"""Stores a trial's results that are not checkpoints, such as answers, scores or an export.

A trial is one run of a job, and the "chief" is its rank 0. To "claim" an output is to lock it
against other jobs. A trial is `ephemeral` on a cluster, where its own disk does not outlast it.
"""

import contextlib
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from determined.common import constants, storage

from determined_llm.records import places
from determined_llm.records.run_folder import RunFolder
from determined_llm.runtime import detignore, upstream
from determined_llm.runtime.folders import (
    FolderAction,
    claiming_folder,
    refuse_foreign_folder,
    write_result,
)
from determined_llm.runtime.launch import cluster_info
from determined_llm.runtime.trial import Trial
from determined_llm.storage import buckets, locks
from determined_llm.storage.interface import StoredPath
from determined_llm.storage.listing import LISTING_FILE, FolderKind
from determined_llm.storage.paths import path_of
from determined_llm.utils import outages
from determined_llm.utils.errors import Outage, UserError, first_line

_MOST_BYTES_TO_COPY = 10**10
_OUTPUTS = "detllm-outputs"


class OutputStore:
    """A folder for a trial's results, on a disk or in object storage. Every rank makes one.

    `given` is the folder that the user named. Without it, the folder is `name` in the run folder,
    or on a cluster in the checkpoint storage. No method waits for other ranks. Example:

        store, name = OutputStore.of_file(trial, job.output, "answers.jsonl")
        if trial.ranks.is_chief:
            with store.writing(name) as file:
                file.write_text("{}")
            store.deliver(name)
    """

    path: StoredPath
    """The folder, as this process reaches it."""
    where: str
    """The folder's location for messages to the user. For a mounted folder, it is the host's path.
    """
    folder: Path | None
    """The folder as a plain `Path`, or None if it lies in object storage."""

    def __init__(self, trial: Trial, given: str | None, name: str) -> None:
        self._trial = trial
        self._is_given = bool(given)
        if given or not trial.ephemeral:
            self.path = path_of(given or trial.workdir / name)
            self.where = str(self.path)
        else:
            in_container, self.where = _default_output(trial.config, name)
            self.path = path_of(in_container)
        self.folder = self.path.on_disk
        if self.folder and trial.ephemeral and not self.folder.is_absolute():
            raise UserError(
                f"hyperparameters.output: cannot keep results at {given}. On a cluster, name "
                "object storage, as in s3://BUCKET/PATH, or the absolute path of a shared folder."
            )

    @classmethod
    def of_file(cls, trial: Trial, given: str | None, default: str) -> tuple["OutputStore", str]:
        """Return (store, file name) for a result that is one file, and claim that file.

        `given` is the file that the user named, and `default` is the name to use without one. On a
        cluster, a bare file name lies in the default folder.
        """
        if not given or (trial.ephemeral and "/" not in given):
            store = cls(trial, given=None, name="")
            name = given or default
        else:
            parent, slash, name = given.rpartition("/")
            store = cls(trial, given=parent or slash or ".", name="")
        store.claim_file(name)
        return store, name

    def claim_file(self, name: str) -> None:
        """Make this job the file's only writer until the job ends. The chief holds the lock.

        Raise `UserError` if the file's place belongs to another run, result or running job.
        """
        if self.folder:
            places.refuse_taken_file(self.folder / name, self._trial.workdir)
        elif (self.path / LISTING_FILE).is_file():
            raise UserError(f"{self.where} holds a whole result already. Name another place.")
        if self._trial.ranks.is_chief:
            locks.keep_for_job((self.path / name).writing_alone())

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a local path to write to, and store the file atomically as `name` on success."""
        with self._as_outage(OSError), (self.path / name).writing() as path:
            yield path
            if self.folder:
                detignore.leave_out(self.folder / Path(name).parts[0])

    def reading(self, name: str) -> contextlib.AbstractContextManager[Path]:
        """Return a context that yields a local path to `name`, downloading it if necessary.

        If the store has no such file or folder, the path does not exist.
        """
        return (self.path / name).reading()

    def has(self, name: str) -> bool:
        """Return whether the store holds a file or folder of this name."""
        return (self.path / name).exists()

    def finished_files(self) -> list[str]:
        """Return the names of the data files that jobs have finished here, such as `answers.jsonl`.

        A job collects a file's rows in the folder `NAME.parts` beside it. Files without such a
        folder, such as the user's own, are not returned.
        """
        names = self.path.files(recursive=False)
        return sorted(name for name in names if (self.path / f"{name}.parts/job.json").is_file())

    def remove(self, folder: str) -> None:
        """Delete a subfolder with all its files, if it exists."""
        with self._as_outage(OSError):
            (self.path / folder).remove_folder()

    def deliver(self, file: str = "", only: Sequence[str] = (), beside: Sequence[str] = ()) -> None:
        """Record where the result is, for pipelines and `detllm fetch`. Only the chief calls it.

        The result is `file`, or else the whole folder. On a cluster it is also registered as a
        checkpoint, which holds a copy of the files if they total at most 10 GB, or if they are in
        the default folder on a disk, where hard links cost no space. `only` limits the copy of a
        folder to these files. `beside` names files that go with `file`, such as its report.
        """
        if self._trial.ephemeral:
            self._deliver_as_checkpoint(file, only, beside)
            return
        place = self.path / file
        if place.on_disk is None:
            result = str(place)
        elif self._is_given:
            result = str(place.on_disk.resolve())
        else:  # Relative inside the run folder, so that the run folder may move.
            result = str(place.on_disk.relative_to(self._trial.workdir))
        RunFolder(self._trial.workdir).update_state(result=result)

    def _deliver_as_checkpoint(self, file: str, only: Sequence[str], beside: Sequence[str]) -> None:
        names = [file, *beside] if file else list(only or self.path.files())
        is_linked = bool(self.folder) and not self._is_given  # Hard links cost no space.
        sizes = ((self.path / name).size() for name in names)
        is_copied = is_linked or sum(sizes) <= _MOST_BYTES_TO_COPY
        result: dict[str, object] = {
            "path": str(self.path / file),
            "where": f"{self.where}/{file}".rstrip("/"),
            "copied": is_copied,
        }
        if beside:
            result["beside"] = list(beside)
        # Each cloud's client has error classes of its own.
        with self._as_outage(Exception), self._trial.storing({"result": result}) as checkpoint:
            if is_copied:
                for name in names:
                    (self.path / name).copy_to(checkpoint / name)

    @contextlib.contextmanager
    def _as_outage(self, kind: type[Exception]) -> Iterator[None]:
        """Turn errors of the class `kind` into an `Outage`, but let a `UserError` pass."""
        try:
            yield
        except UserError:
            raise
        except kind as error:
            raise Outage(
                outages.describe_disk_failure(error)
                or f"Cannot use {self.where}: {first_line(error):.300}. What it holds is "
                "unharmed. Check its space and access, and run again."
            ) from None


def _default_output(config: dict[str, Any], name: str) -> tuple[str | Path, str]:
    """Return the default folder in checkpoint storage as a container sees it, and as users do."""
    settings = config["checkpoint_storage"]
    # This folder is safe from Determined's clean-up, which deletes only registered checkpoints.
    key = f"{_OUTPUTS}/trial-{cluster_info().trial.trial_id}/{name}"
    if scheme := buckets.SCHEMES.get(settings["type"]):
        bucket = settings.get("bucket") or settings["container"]
        url = f"{scheme}://{bucket}/{settings.get('prefix') or ''}/{key}"
        return url, str(path_of(url))
    manager = storage.build(settings, container_path=constants.SHARED_FS_CONTAINER_PATH)
    mount = Path(upstream.mounted_path(manager))
    host = settings.get("host_path")
    seen_by_user = Path(host, settings.get("storage_path") or "") if host else mount
    _make_shared_folder(mount / _OUTPUTS)
    return mount / key, str(seen_by_user / key)


def _make_shared_folder(folder: Path) -> None:
    """Make a folder in which everyone may write who may write in its parent.

    With the usual mode, the first user of a cluster would lock all others out.
    """
    # Only the owner may change the mode. Any other failure is reported by the write that follows.
    with contextlib.suppress(OSError):
        folder.mkdir(exist_ok=True)
        shutil.copymode(folder.parent, folder)


class Output(OutputStore):
    """A result that is one whole folder of this `kind`, such as an export.

    Making the object claims the folder until the job ends. `sources` are the files and folders that
    the result is made from, which it must not replace.
    """

    def __init__(
        self,
        trial: Trial,
        given: str | None,
        name: str,
        kind: FolderKind,
        sources: Iterable[str | Path],
    ) -> None:
        super().__init__(trial, given, name)
        self._kind = kind
        # The default folder in a bucket is this trial's alone, so a restart may replace its files.
        self._is_own = not (given or self.folder)
        if trial.ranks.is_chief:
            locks.keep_for_job(claiming_folder(self.path, sources, trial.workdir))

    def refuse_if_foreign(self) -> None:
        """Raise `UserError` if the folder holds something that the result may not replace."""
        if not self._is_own:
            refuse_foreign_folder(self.path, self._kind)

    def write(self, fill: FolderAction, afterwards: Sequence[FolderAction] = ()) -> None:
        """Store the files that `fill` writes as the result. Only the chief calls it.

        `fill` is called with an empty local folder. Each function in `afterwards` is then called
        with a local folder that holds the complete result, for example to copy it elsewhere.
        """
        write_result(self.path, self._kind, fill, afterwards, is_own=self._is_own)
