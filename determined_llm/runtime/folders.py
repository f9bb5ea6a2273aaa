"""Writes a result that is one whole folder, such as an export, on a disk or in object storage.

On a disk the new folder is swapped in for the old one. Object storage cannot swap folders, so there
the folder holds a "mark", the file `detllm_unfinished`, until all its other files have arrived. The
mark is JSON, with the result's kind, the writer's id and the files to be uploaded.

Example of writing a result:

    with claiming_folder(target):
        refuse_foreign_folder(target, "a tokenizer")
        write_result(target, "a tokenizer", tokenizer.save_pretrained)

Only one process calls these functions. In a trial, that is rank 0.
"""

import contextlib
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from determined_llm.records import places
from determined_llm.runtime import detignore
from determined_llm.storage import files
from determined_llm.storage.interface import UNFINISHED, StoredPath, in_parallel
from determined_llm.storage.listing import LISTING_FILE, FolderKind, building_listed_folder
from determined_llm.utils.errors import Damage, UserError

FolderAction = Callable[[Path], Any]
"""A function that writes or reads the files of the folder on a disk that it is given."""
_UPLOADS_AT_ONCE = 4


@contextlib.contextmanager
def claiming_folder(
    target: StoredPath, sources: Iterable[str | Path] = (), own_run: Path | None = None
) -> Iterator[None]:
    """Lock the folder `target` for a `with` block, or raise `UserError` if another job holds it.

    On a disk, `UserError` is also raised if `target` lies in a checkpoint, if it holds one of the
    `sources` that the result is made from, or if it belongs to a run other than `own_run`, the run
    folder of this job.
    """
    folder = target.on_disk
    if folder:
        places.refuse_taken_place(folder, own_run)
        places.refuse_own_source(folder, sources)
    with target.writing_alone():
        if folder:
            files.undo_broken_swap(folder.resolve())
        yield


def refuse_foreign_folder(folder: StoredPath, kind: FolderKind) -> None:
    """Raise `UserError` if writing a result of this `kind` to `folder` would lose something.

    On a disk, an unedited earlier result of that kind may be replaced. In object storage, only an
    unfinished one may be.
    """
    if folder.on_disk:
        places.refuse_other_folder(folder.on_disk, kind)
        return
    names = folder.files()
    if folder.is_file() or (names and UNFINISHED not in names):
        raise UserError(f"{folder} holds files already. Delete them, or name a new folder.")
    if not names:
        if folder.lacks_bucket():
            raise UserError(f"Cannot use {folder}: there is no such bucket. Create it.")
        return
    begun_kind = _read_mark(folder).get("kind", kind)
    if begun_kind != kind:
        raise UserError(f"{folder} holds {begun_kind} that is not whole yet. Name a new folder.")


def write_result(
    target: StoredPath,
    kind: FolderKind,
    fill: FolderAction,
    afterwards: Sequence[FolderAction] = (),
    *,
    is_own: bool = False,
) -> None:
    """Make `target` a result of this `kind`, with the files that `fill` writes and their checksums.

    The caller must be inside `claiming_folder(target)`. `fill` is called with an empty local
    folder. Once the files are stored, each function in `afterwards` is called with a local folder
    that holds the complete result, for example to copy it elsewhere. `is_own` says that `target` is
    a folder in object storage that only this trial uses, so that whatever it holds may be replaced.
    """
    if target.on_disk:
        place = target.on_disk.resolve()
        with building_listed_folder(place, kind) as folder:
            fill(folder)
            refuse_foreign_folder(target, kind)  # It may have been written to meanwhile.
            detignore.leave_out(target.on_disk)
        for action in afterwards:
            action(place)
        return
    with tempfile.TemporaryDirectory() as scratch:
        local = Path(scratch, "result")
        with building_listed_folder(local, kind) as folder:
            fill(folder)
        if not is_own:
            refuse_foreign_folder(target, kind)
        with _uploaded(local, target, kind, is_own=is_own):
            for action in afterwards:
                action(local)


def _read_mark(folder: StoredPath) -> dict[str, Any]:
    """Return the content of the folder's mark, or {} if the mark is missing or is not JSON.

    The release at commit 0eef39b wrote marks as plain text, which holds no information.
    """
    with contextlib.suppress(Damage):
        if (folder / UNFINISHED).is_file():
            return dict(files.read_json(folder / UNFINISHED))
    return {}


@contextlib.contextmanager
def _uploaded(
    folder: Path, target: StoredPath, kind: FolderKind, *, is_own: bool
) -> Iterator[None]:
    """Upload `folder`, and keep `target` marked until the block has ended.

    If the block fails, the mark stays, which allows the job to run again and replace the files. No
    lock spans machines, so the mark holds its writer's id. A writer raises `UserError` when it
    finds another id there.
    """
    new_names = list(files.file_sizes(folder))
    held = set(target.files())
    earlier_mark = _read_mark(target)
    # A mark lists the files that its writer meant to upload. Any others are the user's.
    if "files" in earlier_mark and not is_own:
        replaceable = set(earlier_mark["files"])
    else:
        replaceable = held - {UNFINISHED}
    if in_the_way := (held - replaceable).intersection(new_names):
        raise UserError(f"{target / min(in_the_way)} exists, and would be lost. Name a new folder.")
    writer = uuid.uuid4().hex
    target.mark_unfinished(kind=kind, writer=writer, files=sorted(replaceable.union(new_names)))

    def refuse_if_overtaken() -> None:
        if _read_mark(target).get("writer") != writer:
            raise UserError(f"Another job has begun to write {target}. Name another output.")

    def upload(name: str) -> None:
        refuse_if_overtaken()
        (target / name).upload(folder / name)

    # Upload the JSON files after the weights, and the checksum listing last. Other programs take a
    # folder for a model as soon as they see its JSON files.
    small = [name for name in new_names if name.endswith(".json") and name != LISTING_FILE]
    large = [name for name in new_names if not name.endswith(".json")]
    for names in (large, small, [LISTING_FILE]):
        in_parallel(upload, names, _UPLOADS_AT_ONCE)
    refuse_if_overtaken()
    for name in held.difference(new_names):
        is_interrupted_upload = Path(name).name.startswith(".partial-")
        if name in replaceable or is_interrupted_upload:
            (target / name).unlink()
    yield
    refuse_if_overtaken()
    (target / UNFINISHED).unlink()
