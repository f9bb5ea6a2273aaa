"""`detllm clean`: removes the checkpoints that finished runs do not need.

A checkpoint goes whole, by a rename, or stays whole. Before a run's last one goes, its record and
its settings are copied to the folder `RunFolder.cleaned`. By those the same job still finds that
it has finished, and a changed one is still refused. So a kill at any moment leaves a finished run.
"""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from determined_llm.models.dependents import Dependents
from determined_llm.models.names import ADAPTER_CONFIG
from determined_llm.records.damage import find_damage
from determined_llm.records.inventory import (
    enclosing_run,
    find_runs,
    is_running,
    lies_in,
    outermost_run,
    parts_of,
    show_size,
    size_of,
    stored_state,
)
from determined_llm.records.run_folder import JOB_FILE, RECORD_FILE, CheckpointRecord, RunFolder
from determined_llm.records.scores import Table
from determined_llm.runtime.local import lock_run_folder
from determined_llm.storage import files
from determined_llm.utils import outages
from determined_llm.utils.errors import UserError

_KEPT_OF_THE_LAST = (RECORD_FILE, JOB_FILE, ADAPTER_CONFIG, "metrics.jsonl")
_HALF_REMOVED = ("checkpoints/.checkpoint-*.removed", "superseded-*/.checkpoint-*.removed")


@dataclasses.dataclass
class Removal:
    """A checkpoint of `run` that can go, or what a kill has left of one."""

    run: RunFolder
    path: Path
    size: int
    ends_run: bool = False
    """Whether a resume would need it: it is the run's last, or the best that the run delivers."""


class Cleaning:
    """What can be removed from the runs in `folders`. Making it changes nothing.

    Each folder is a run's, or holds runs. `is_locked` says that this process holds their locks.
    """

    def __init__(self, folders: list[Path], is_locked: bool = False) -> None:
        self._folders = folders
        self.removals: list[Removal] = []
        self.kept: dict[Path, str] = {}
        """Says why a checkpoint stays, or why all those of a run do."""
        runs = _runs_in(folders)
        wholes = {outermost_run(run).root.resolve() for run in runs}
        self._dependents = Dependents([RunFolder(root) for root in sorted(wholes)], folders)
        for run in runs:
            if not is_locked and is_running(outermost_run(run)):
                self.kept[run.root] = "it is running"
            else:
                self._add(run)

    @property
    def size(self) -> int:
        """The number of bytes that would be freed."""
        return sum(removal.size for removal in self.removals)

    def tables(self) -> dict[str, Table]:
        """Return what stays and what would go, by title."""
        kept = [[os.path.relpath(path), reason] for path, reason in self.kept.items()]
        removed = [[os.path.relpath(each.path), show_size(each.size)] for each in self.removals]
        return {"To keep": [["", "because"], *kept], "To remove": [["", "size"], *removed]}

    def carry_out(self) -> int:
        """Remove what `removals` lists and is still not needed, and return the bytes freed.

        Raise `UserError` if one of those runs has been started meanwhile.
        """
        agreed = {removal.path for removal in self.removals}
        roots = {outermost_run(removal.run).root.resolve() for removal in self.removals}
        with contextlib.ExitStack() as held:
            for root in sorted(roots):
                held.callback(lock_run_folder(root).release)
            # Look again, since the user may have taken long to answer.
            current = Cleaning(self._folders, is_locked=True).removals
            removals = [removal for removal in current if removal.path in agreed]
            # Those that need no note go first, which makes room for the notes on a full disk.
            for removal in sorted(removals, key=lambda each: each.ends_run):
                _remove(removal)
        return sum(removal.size for removal in removals)

    def _add(self, run: RunFolder) -> None:
        for part in parts_of(run):
            if is_running(part):  # It was started alone.
                self.kept[part.root] = "it is running"
            else:
                self._add(part)
        try:
            self._add_checkpoints(run)
        except UserError as error:  # One damaged run must not keep the others from being cleaned.
            self.kept[run.root] = str(error)

    def _add_checkpoints(self, run: RunFolder) -> None:
        saved = list(run.saved_checkpoints().values())
        checkpoints = [*sorted(run.root.glob("superseded-*/checkpoint-*")), *saved]
        leftovers = [path for pattern in _HALF_REMOVED for path in run.root.glob(pattern)]
        if not (checkpoints or leftovers):
            return
        if reason := _why_all_stay(run):
            self.kept[run.root] = reason
            return
        record = run.last_record()
        last = saved[-1] if saved and not run.is_cleaned() else None
        best = run.checkpoints / record.best if record and record.best else None
        reasons = {path: self._why_it_stays(run, path) for path in checkpoints}
        if record and stored_state(run) == "finished":
            if best in reasons and not record.keeps_best and not _has_lost(run):
                reasons[best] = "it is the best checkpoint, and the run delivered its last"
            if best in reasons and record.keeps_best and last and reasons[last]:
                reasons[best] = "it is the best checkpoint, which the last refers to"
        for path in _best_of_scripts(checkpoints):
            reasons[path] = "it holds a model of your script"
        for path, reason in reasons.items():
            if reason:
                self.kept[path] = reason
            else:
                ends_run = path == last or bool(path == best and record and record.keeps_best)
                self.removals.append(Removal(run, path, size_of(path), ends_run))
        for path in leftovers:
            if lies_in(run, path) and path.is_dir():
                self.removals.append(Removal(run, path, size_of(path)))

    def _why_it_stays(self, run: RunFolder, checkpoint: Path) -> str | None:
        if not lies_in(run, checkpoint):
            return "it lies behind a link"
        record = CheckpointRecord.read(checkpoint)
        if record is None:
            return f"it has no readable {RECORD_FILE}"
        if record.finished and not record.is_of_a_job:  # A script writes no `model/`.
            return "it holds a model of your script"
        ours = {RECORD_FILE, RunFolder(checkpoint).report.name, *record.files}
        if added := sorted(set(_files_in(checkpoint)) - ours):
            return f"it holds {added[0]}, which the run did not write"
        return self._dependents.reason_to_keep(checkpoint)


def _runs_in(folders: list[Path]) -> list[RunFolder]:
    """Return the runs in the folders, each once, and none that is a part of another of them."""
    roots = set()
    for folder in folders:
        found = [run.root.resolve() for run in find_runs(folder)]
        if not found:
            raise UserError(f"{folder} is no run folder, and holds none. Name one.")
        roots.update(found)
    return [RunFolder(root) for root in sorted(roots) if not roots.intersection(root.parents)]


def _has_lost(run: RunFolder) -> bool:
    """Return whether the run is a trial of a finished search, and is not its winner."""
    search = enclosing_run(run)
    winner = search.state().get("best_trial") if search else None
    return winner is not None and str(winner) != run.root.name


def _why_all_stay(run: RunFolder) -> str | None:
    """Return why the run may yet need its checkpoints, or None if it will never run again."""
    state = stored_state(run)
    if state in ("stopped", "diverged") or (state == "failed" and _has_lost(run)):
        return None
    if state != "finished":
        return "it has failed" if state == "failed" else f"it is {state}"
    record = run.last_record()
    if not (record and record.finished):
        return "its last checkpoint does not show that it has finished"
    if not record.is_of_a_job:
        return None
    damage = find_damage(run.model) if run.model.is_dir() else "it is missing"
    if damage:
        return f"its model is damaged ({damage}), and the same command makes it again from them"
    return None


def _best_of_scripts(checkpoints: list[Path]) -> list[Path]:
    """Return the checkpoints that a script delivered as its best, also before a `--resume`."""
    names = set()
    for record in map(CheckpointRecord.read, checkpoints):
        if record and record.finished and record.keeps_best and not record.is_of_a_job:
            names.add(record.best)
    return [path for path in checkpoints if path.name in names]


def _files_in(folder: Path) -> Iterator[str]:
    """Yield the relative path of each file below a folder. Links and bytecode are no loss."""
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            if not path.is_symlink() and path.suffix != ".pyc":
                yield path.relative_to(folder).as_posix()


def _remove(removal: Removal) -> None:
    run = removal.run
    path = removal.path
    with outages.writing_to(run.root):
        if removal.ends_run and not run.is_cleaned():
            _note_end(run)
        if not path.name.endswith(".removed"):
            doomed = path.with_name(f".{path.name}.removed")
            shutil.rmtree(doomed, ignore_errors=True)
            path = path.rename(doomed)
        if path.exists():
            shutil.rmtree(path)


def _note_end(run: RunFolder) -> None:
    last = list(run.saved_checkpoints().values())[-1]
    with files.building_folder(run.cleaned) as cleaned:
        for name in _KEPT_OF_THE_LAST:
            if (last / name).is_file():
                # Keep the dates. They tell whether the files of an earlier release's job changed.
                shutil.copy2(last / name, cleaned / name)
