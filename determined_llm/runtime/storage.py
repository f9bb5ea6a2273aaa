"""Stores results that are not checkpoints."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from determined.common import constants, storage

from determined_llm.records import places
from determined_llm.records.listing import LISTING_FILE, FolderKind
from determined_llm.records.run_folder import RunFolder
from determined_llm.runtime import detignore, upstream
from determined_llm.runtime.folders import (
    Step,
    claiming_folder,
    refuse_foreign_folder,
    write_result,
)
from determined_llm.runtime.launch import cluster_info
from determined_llm.runtime.trial import Trial
from determined_llm.storage import buckets, locks, paths
from determined_llm.storage.paths import AnyPath
from determined_llm.utils import disks
from determined_llm.utils.errors import Outage, UserError, first_line

_MOST_BYTES_TO_COPY = 10**10


class OutputStore:
    """A folder for results that are not checkpoints: on a disk, or in object storage."""

    def __init__(self, trial: Trial, given: str | None, name: str) -> None:
        self.path: AnyPath
        self._trial, self._is_given = trial, bool(given)
        if given or not trial.ephemeral:
            self.path = paths.path_of(given) if given else trial.workdir / name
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
        """The folder and the name of a result that is one file, which this job then holds."""
        if not given or (trial.ephemeral and "/" not in given):
            store, name = cls(trial, None, ""), given or default
        else:
            parent, slash, name = given.rpartition("/")
            store = cls(trial, parent or slash or ".", "")
        store.claim_file(name)
        return store, name

    def claim_file(self, name: str) -> None:
        """Be its only writer until the job ends, unless it belongs to a run or another result."""
        if self.folder:
            places.refuse_taken_file(self.folder / name, self._trial.workdir)
        elif (self.path / LISTING_FILE).is_file():
            raise UserError(f"{self.where} holds a whole result already. Name another place.")
        if self._trial.ranks.is_chief:
            locks.keep_for_job(paths.writing_alone(self.path / name))

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Fill this file. It appears under its name whole, or not at all."""
        with self._failing(OSError), paths.writing(self.path / name) as path:
            yield path
            if self.folder:
                detignore.leave_out(self.folder / Path(name).parts[0])

    def reading(self, name: str) -> contextlib.AbstractContextManager[Path]:
        """A file or folder, which may not exist."""
        return paths.reading(self.path / name)

    def has(self, name: str) -> bool:
        path = self.path / name
        return path.exists() if isinstance(path, Path) else path.is_file() or bool(path.files())

    def finished_files(self) -> list[str]:
        """Those that ledgers wrote in the folder, which may hold the user's own files too."""
        if isinstance(self.path, Path):
            names = [path.name for path in self.path.glob("*")]
        else:
            names = list(self.path.files(recursive=False))
        return sorted(name for name in names if (self.path / f"{name}.parts/job.json").is_file())

    def remove(self, folder: str) -> None:
        with self._failing(OSError):
            paths.remove_folder(self.path / folder)

    def deliver(self, file: str = "", only: Sequence[str] = ()) -> None:
        """Chief only. Say where the result is, for pipelines and for `detllm fetch`.

        It is one file, or the folder: with `only`, those of its files.
        """
        trial, place = self._trial, self.path / file if file else self.path
        if not trial.ephemeral:
            if isinstance(place, Path):  # Relative inside the run folder, so that this may move.
                place = place.resolve() if self._is_given else place.relative_to(trial.workdir)
            return RunFolder(trial.workdir).update_state(result=str(place))
        names = [file] if file else list(only) or paths.names_in(self.path)
        is_linked = self.folder and not self._is_given  # Hard links cost no space.
        sizes = (paths.size_of(self.path / name) for name in names)
        is_copied = bool(is_linked) or sum(sizes) <= _MOST_BYTES_TO_COPY
        result = {"path": str(place), "where": f"{self.where}/{file}".rstrip("/")}
        metadata = {"result": result | {"copied": is_copied}}
        # Each cloud's client has error classes of its own.
        with self._failing(Exception), trial.storing(metadata) as copy:
            for name in names if is_copied else ():
                paths.link_or_copy(self.path / name, copy / name)

    @contextlib.contextmanager
    def _failing(self, kind: type[Exception]) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except kind as error:
            raise Outage(
                disks.describe_failure(error)
                or f"Cannot use {self.where}: {first_line(error):.300}. What it holds is "
                "unharmed. Check its space and access, and run again."
            ) from None


def default_output(config: dict[str, Any], trial_id: int, name: str) -> tuple[AnyPath, str]:
    """Its place in checkpoint storage as a container sees it, and as the user does."""
    settings = config["checkpoint_storage"]
    # Clean-up deletes only the folders of registered checkpoints.
    key = f"detllm-outputs/trial-{trial_id}/{name}"
    if scheme := buckets.SCHEMES.get(settings["type"]):
        bucket = settings.get("bucket") or settings["container"]
        remote = paths.path_of(f"{scheme}://{bucket}/{settings.get('prefix') or ''}/{key}")
        return remote, str(remote)
    manager = storage.build(settings, container_path=constants.SHARED_FS_CONTAINER_PATH)
    mount, host = Path(upstream.mounted_path(manager)), settings.get("host_path")
    top = Path(host, settings.get("storage_path") or "") if host else mount
    return mount / key, str(top / key)


class Output(OutputStore):
    """A result that is one whole folder, and is made from `sources`.

    Making it claims the folder until the job ends.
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
        self._is_own = not (given or self.folder)  # A trial that restarts may replace that.
        if trial.ranks.is_chief:
            locks.keep_for_job(claiming_folder(self.path, sources, trial.workdir))

    def refuse_if_foreign(self) -> None:
        if not self._is_own:
            refuse_foreign_folder(self.path, self._kind)

    def write(self, fill: Step, afterwards: Sequence[Step] = ()) -> None:
        write_result(self.path, self._kind, fill, afterwards, self._is_own)
