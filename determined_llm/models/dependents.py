"""Finds what adapters, other runs and links need in the run folders whose checkpoints are to go.

A "dependent" is whatever would break if a checkpoint went. They are looked for in the folders that
the user names, beside the runs, and in `runs/`.
"""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from determined_llm.config.stages import referenced_stage
from determined_llm.models import originals
from determined_llm.models.names import ADAPTER_CONFIG, BASE_FOLDER
from determined_llm.records.inventory import holds_run, launch_of, outermost_run, stored_state
from determined_llm.records.job_file import read_job_file
from determined_llm.records.run_folder import CheckpointRecord, RunFolder
from determined_llm.storage import files
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError
from determined_llm.utils.trees import map_texts, read_yaml

_MOST_SHARE_OF_TIME = 0.01
# An edited file may have any shape, and must not end another run.
_UNREADABLE = (UserError, OSError, LookupError, AttributeError, TypeError)


class Dependents:
    """What is needed inside `runs`, none of which is a part of another.

    `folders` are those that the user named. They are searched whole. `only_vital` leaves out links
    and finished runs, which only refer to a checkpoint. Adapters and unfinished runs remain.
    """

    def __init__(
        self, runs: list[RunFolder], folders: list[Path], *, only_vital: bool = False
    ) -> None:
        self._only_vital = only_vital
        self._roots = [run.root.resolve() for run in runs]
        self._needs: dict[tuple[Path, Path], str] = {}
        """Maps each pair of a needed path and its dependent to the phrase that says why."""
        self._visited: set[Path] = set()
        working_folders = {Path.cwd(), *map(_working_folder, runs)}
        for folder in [*folders, *(each / "runs" for each in working_folders)]:
            self._search(folder.resolve())
        for parent in {outermost_run(run).root.resolve().parent for run in runs}:
            for sibling in parent.glob("*"):  # It yields nothing if the folder may not be listed.
                if os.path.islink(sibling):  # noqa: PTH114 - `Path` may raise
                    self._note_link(sibling)
                if holds_run(sibling) or os.path.isfile(sibling / ADAPTER_CONFIG):  # noqa: PTH113
                    self._search(sibling.resolve())

    def reason_to_keep(self, checkpoint: Path) -> str | None:
        """Return a phrase such as "runs/b/model is an adapter on it", or None if none needs it."""
        place = checkpoint.resolve()
        for (needed, dependent), reason in self._needs.items():
            if needed.is_relative_to(place) and not dependent.is_relative_to(place):
                return f"{os.path.relpath(dependent)} {reason}"
        return None

    def _search(self, folder: Path) -> None:
        for parent, subfolders, names in os.walk(folder):
            here = Path(parent)
            if here in self._visited:
                subfolders.clear()
                continue
            self._visited.add(here)
            for name in [*subfolders, *names]:
                if os.path.islink(here / name):  # noqa: PTH114 - `Path` may raise
                    self._note_link(here / name)
            # What cannot read its own files has no way to find what it needs either.
            with contextlib.suppress(*_UNREADABLE):
                if ADAPTER_CONFIG in names:
                    self._note_adapter(here)
            with contextlib.suppress(*_UNREADABLE):
                if holds_run(here):
                    self._note_run(RunFolder(here))

    def _note_link(self, link: Path) -> None:
        # The link `base` in an adapter's folder stands for its base.
        if not self._only_vital or link.name == BASE_FOLDER:
            self._needs[Path(os.path.realpath(link)), link] = "links to it"

    def _note_adapter(self, adapter: Path) -> None:
        config = files.read_json(adapter / ADAPTER_CONFIG)
        base = config.get("base_model_name_or_path") if isinstance(config, dict) else None
        for place in self._places(str(base), Path.cwd()):
            self._needs[place, adapter] = "is an adapter on it"
            self._note_original(place, adapter, originals.base_matcher(adapter))

    def _note_run(self, run: RunFolder) -> None:
        if self._only_vital and (run.root in self._roots or stored_state(run) == "finished"):
            return
        working_folder = _working_folder(run)
        for name in _resumed_checkpoints(run):
            for place in self._places(name, working_folder):
                if not place.is_relative_to(run.root):
                    self._needs[place, run.root] = "goes on from it"
        job_file = read_job_file(run.root)
        for name in _named_by(run, job_file.get("given") or {}, working_folder):
            for place in self._places(name, working_folder):
                self._needs[place, run.root] = "names it"
        began_with = job_file.get("hyperparameters", {}).get("model", {}).get("name")
        for place in self._places(began_with, working_folder) if began_with else ():
            model = RunFolder(place).winner().model if holds_run(place) else place
            self._note_original(model, run.root, originals.start_matcher(run.root))

    def _note_original(self, place: Path, trained: Path, is_base: originals.IsBase | None) -> None:
        """Note where the weights are that `place` held when the training of `trained` began."""
        original = originals.find_original(place, is_base) if is_base else None
        if original:
            self._needs.setdefault((original.resolve(), trained), "was trained from it")

    def _places(self, name: str, working_folder: Path) -> set[Path]:
        """Return what a stored name may mean inside the runs, which may have been moved since."""
        if "\0" in name:
            return set()
        path = working_folder / os.path.expanduser(name)  # noqa: PTH111 - `Path` may raise
        meant = [path]
        parts = Path(name).parts
        for root in self._roots if not os.path.exists(path) else ():  # noqa: PTH110
            if root.name in parts:
                meant.append(root.joinpath(*parts[parts.index(root.name) + 1 :]))
        places = {Path(os.path.realpath(each)) for each in meant}
        return {place for place in places if any(map(place.is_relative_to, self._roots))}


class SparedCheckpoints:
    """The checkpoints of a running run that `save_total_limit` must not remove.

    A search for dependents is repeated only as often as takes a hundredth of the run's time. So a
    run that saves often beside many others may go by an earlier search of the same launch.
    """

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._dependents: Dependents | None = None
        self._next_search_at = 0.0
        self._announced: set[Path] = set()

    def find(self, keep: int) -> list[Path]:
        """Return those that are needed, if the next checkpoint leaves more than `keep`."""
        saved = list(self._run.saved_checkpoints().values())
        surplus = saved[: max(len(saved) + 1 - keep, 0)]
        if not surplus:
            return []
        began_at = time.monotonic()
        if self._dependents is None or began_at >= self._next_search_at:
            self._dependents = Dependents([self._run], [], only_vital=True)
            self._next_search_at = began_at + (time.monotonic() - began_at) / _MOST_SHARE_OF_TIME
        spared = []
        for path in surplus:
            if reason := self._dependents.reason_to_keep(path):
                spared.append(path)
                if path not in self._announced:
                    self._announced.add(path)
                    log.info("%s stays beyond `save_total_limit`, as %s.", path, reason)
        return spared


def _working_folder(run: RunFolder) -> Path:
    with contextlib.suppress(UserError):
        return Path(launch_of(run).get("folder") or Path.cwd())
    return Path.cwd()


def _resumed_checkpoints(run: RunFolder) -> Iterator[str]:
    """Yield the checkpoint that `--resume` gave an unfinished run, and any best one before it.

    A finished run needs only its best one, unless its `model/` is a copy of that.
    """
    resumed_from = run.state().get("resumed_from")
    if not resumed_from:
        return
    last = run.last_record()
    if stored_state(run) == "finished":
        is_copied = last and last.keeps_best and last.is_of_a_job
        # The name of a checkpoint in another run is its whole path.
        if last and last.best and Path(last.best).is_absolute() and not is_copied:
            yield last.best
        return
    yield resumed_from
    for record in (CheckpointRecord.read(Path(resumed_from)), last):
        if record and record.best:
            yield str(Path(resumed_from).parent / record.best)


def _named_by(run: RunFolder, given: dict, working_folder: Path) -> list[str]:
    """Return every text in a run's settings. A pipeline adds those of the stages yet to run."""
    stages = run.state().get("stages", [])
    settings = [given]
    for stage in given.get("stages", []) if stages else ():
        with contextlib.suppress(UserError):
            settings.append(read_yaml(working_folder / stage["config"]))
    texts: list[str] = []

    def note(text: str) -> str:
        stage = referenced_stage(text)
        result = run.stage(stage).result() if stage else ""
        texts.append(result + text.partition("}")[2] if stage else text)
        return text

    map_texts(settings, note)
    return texts
