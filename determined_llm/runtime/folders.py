"""Writes a result that is one whole folder, on a disk or in object storage."""

import contextlib
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from determined_llm.records import listing, places
from determined_llm.records.listing import LISTING_FILE, FolderKind
from determined_llm.runtime import detignore
from determined_llm.storage import files, paths
from determined_llm.storage.paths import UNFINISHED, AnyPath, RemotePath
from determined_llm.utils.errors import Damage, UserError

Step = Callable[[Path], Any]
_UPLOADS_AT_ONCE = 4


@contextlib.contextmanager
def claiming_folder(
    target: AnyPath, sources: Iterable[str | Path] = (), own_run: Path | None = None
) -> Iterator[None]:
    """Be the folder's only writer, unless it belongs to a run or holds one of the `sources`."""
    if isinstance(target, Path):
        places.refuse_taken_place(target, own_run)
        places.refuse_own_source(target, sources)
    with paths.writing_alone(target):
        if isinstance(target, Path):
            files.undo_broken_swap(target.resolve())
        yield


def refuse_foreign_folder(folder: AnyPath, kind: FolderKind) -> None:
    """Object storage cannot swap folders, so there only an unfinished result may be replaced."""
    if isinstance(folder, Path):
        return places.refuse_other_folder(folder, kind)
    names = folder.files()
    if folder.is_file() or (names and UNFINISHED not in names):
        raise UserError(f"{folder} holds files already. Delete them, or name a new folder.")
    if not names and folder.lacks_bucket():
        raise UserError(f"Cannot use {folder}: there is no such bucket. Create it.")
    if names and (begun := _read_mark(folder).get("kind", kind)) != kind:
        raise UserError(f"{folder} holds {begun} that is not whole yet. Name a new folder.")


def write_result(
    target: AnyPath,
    kind: FolderKind,
    fill: Step,
    afterwards: Sequence[Step] = (),
    is_own: bool = False,
) -> None:
    """`fill` writes the files, and `afterwards` may copy them elsewhere.

    The caller has claimed the folder. With `is_own`, it is this trial's alone.
    """
    if isinstance(target, Path):
        with listing.building_listed_folder(target.resolve(), kind) as folder:
            fill(folder)
            refuse_foreign_folder(target, kind)  # It may have been written to meanwhile.
            detignore.leave_out(target)
        for step in afterwards:
            step(target.resolve())
        return
    with tempfile.TemporaryDirectory() as scratch:
        local = Path(scratch, "result")
        with listing.building_listed_folder(local, kind) as folder:
            fill(folder)
        if not is_own:
            refuse_foreign_folder(target, kind)
        with _uploaded(local, target, kind, is_own):
            for step in afterwards:
                step(local)


def _read_mark(folder: RemotePath) -> dict[str, Any]:
    """Commit 0eef39b's mark is plain text, and says nothing."""
    with contextlib.suppress(Damage):
        if (folder / UNFINISHED).is_file():
            return dict(files.read_json(folder / UNFINISHED))
    return {}


@contextlib.contextmanager
def _uploaded(folder: Path, target: RemotePath, kind: FolderKind, is_own: bool) -> Iterator[None]:
    """The folder stays marked until the block has ended, so the job can run again if that fails.

    No lock spans machines. So the mark names its writer, and one that was overtaken stops.
    """
    sizes, held, earlier = files.file_sizes(folder), set(target.files()), _read_mark(target)
    ours = set(earlier["files"]) if "files" in earlier and not is_own else held - {UNFINISHED}
    if others := (held - ours) & sizes.keys():
        raise UserError(f"{target / min(others)} exists, and would be lost. Name a new folder.")
    writer = uuid.uuid4().hex
    paths.mark_unfinished(target, kind=kind, writer=writer, files=sorted(ours | sizes.keys()))

    def refuse_if_overtaken() -> None:
        if _read_mark(target).get("writer") != writer:
            raise UserError(f"Another job has begun to write {target}. Name another output.")

    def upload(name: str) -> None:
        refuse_if_overtaken()
        (target / name).upload(folder / name)

    # Other programs know a model by its small files, so those come after the weights.
    small = [name for name in sizes if name.endswith(".json") and name != LISTING_FILE]
    large = [name for name in sizes if not name.endswith(".json")]
    for names in (large, small, [LISTING_FILE]):
        paths.in_parallel(upload, names, _UPLOADS_AT_ONCE)
    refuse_if_overtaken()
    broken_off = {name for name in held if Path(name).name.startswith(".partial-")}
    for name in (ours | broken_off) & held - sizes.keys():
        (target / name).unlink()
    yield
    refuse_if_overtaken()
    (target / UNFINISHED).unlink()
