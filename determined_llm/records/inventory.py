"""`detllm runs`: finds the runs in a folder, and says how each of them stands.

A search's trials and a pipeline's stages are runs too, and are called its "parts". Nothing here
writes a file, or follows a link.
"""

import dataclasses
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from determined_llm.records.job_file import read_job_file
from determined_llm.records.places import is_run_folder
from determined_llm.records.results import show_value
from determined_llm.records.run_folder import Metrics, RunFolder
from determined_llm.records.scores import POSITION_METRICS, Table, score_cells
from determined_llm.utils.errors import UserError

_SECONDS_IN = {"d": 86400, "h": 3600, "min": 60}
_BYTES_IN = {"TB": 1e12, "GB": 1e9, "MB": 1e6, "kB": 1e3}


def holds_run(folder: Path) -> bool:
    """Return whether a folder is a run's. A trial that has not begun has only its `run.json`."""
    try:
        return is_run_folder(folder) or "format_version" in RunFolder(folder).state()
    except (UserError, OSError):
        return False


def find_runs(folder: Path) -> Iterator[RunFolder]:
    """Yield `folder` if it is a run, and else the runs below it, without their parts."""
    for parent, names, _ in os.walk(folder):
        names[:] = sorted(name for name in names if not name.startswith("."))
        if holds_run(Path(parent)):
            names.clear()
            yield RunFolder(Path(parent))


def parts_of(run: RunFolder) -> list[RunFolder]:
    """Return a search's trials, or a pipeline's stages and then those that it has set aside."""
    folders = [trial.root for trial in run.trials().values()]
    folders += [*sorted(run.root.glob("stages/*")), *sorted(run.root.glob("superseded/*"))]
    return [RunFolder(each) for each in folders if lies_in(run, each) and holds_run(each)]


def lies_in(run: RunFolder, path: Path) -> bool:
    """Return whether a path below the run's folder is reached through no link, and is none."""
    return Path(os.path.realpath(path)) == run.root.resolve() / path.relative_to(run.root)


def enclosing_run(run: RunFolder) -> RunFolder | None:
    """Return the search or pipeline of which this run is a part, if there is one."""
    parent = run.root.resolve().parent
    is_part = parent.name in ("trials", "stages", "superseded") and holds_run(parent.parent)
    return RunFolder(parent.parent) if is_part else None


def outermost_run(run: RunFolder) -> RunFolder:
    """Return the search or pipeline that holds this run and is no part of another, or the run."""
    enclosing = enclosing_run(run)
    return outermost_run(enclosing) if enclosing else run


def is_running(run: RunFolder) -> bool:
    """Return whether a process holds the run's lock. A run that starts waits out this look."""
    try:
        with (run.root / ".lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:  # It has never been locked.
        return False
    return False


def stored_state(run: RunFolder) -> str:
    """Return how a run that is not running has ended.

    That is `finished`, `paused`, or `unfinished` after an error or a kill. A trial may also be
    `stopped`, `diverged` or `failed`, and a pipeline `failed` or `rejected`.
    """
    state = run.state()
    if "stages" in state:
        of_stages = {stage["state"] for stage in state["stages"]}
        if of_stages == {"finished"}:
            return "finished"
        return next((s for s in ("paused", "failed", "rejected") if s in of_stages), "unfinished")
    if "best_trial" in state:
        return "finished"
    if "seed" in state:
        is_paused = any(part.state().get("ending") == "paused" for part in parts_of(run))
        return "paused" if is_paused else "unfinished"
    if state.get("outcome") == "failed":
        return "failed"
    if state.get("ending"):
        return str(state["ending"])
    return "finished" if run.has_result() or "stage_done" in state else "unfinished"


def size_of(folder: Path) -> int:
    """Return the bytes of the files below a folder. A link counts as itself."""
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                size += Path(parent, name).lstat().st_size
            except FileNotFoundError:  # A running job has just removed it.
                continue
    return size


@dataclasses.dataclass
class RunSummary:
    """One entry of `detllm runs --json`."""

    path: str
    name: str
    state: str
    """It is `running`, one of `stored_state`'s, or `damaged` if its own files cannot be read."""
    age: int
    """The seconds since the run last wrote."""
    size: int
    """The bytes of its folder."""
    task: str | None = None
    """A user's own script has the task `script`."""
    is_search: bool = False
    result: Metrics = dataclasses.field(default_factory=dict)
    """The run's main metric with its value, if it has reported one."""
    metrics: Metrics = dataclasses.field(default_factory=dict)
    """The metrics of its result, or else its latest. A search has those of its best trial."""


def list_runs(folder: Path) -> list[RunSummary]:
    """Return the runs in `folder`, the newest first. If it is a run, return it and its parts."""
    if not folder.is_dir():
        raise UserError(f"There is no folder {folder}. Name one that holds runs.")
    if holds_run(folder):
        run = RunFolder(folder)
        return [_summary_of(each) for each in (run, *parts_of(run))]
    return sorted(map(_summary_of, find_runs(folder)), key=lambda summary: summary.age)


def _summary_of(run: RunFolder) -> RunSummary:
    age = max(round(time.time() - _last_written(run)), 0)
    summary = RunSummary(str(run.root), run.root.resolve().name, "damaged", age, size_of(run.root))
    try:
        given = read_job_file(run.root).get("given") or run.state().get("hparams") or {}
        summary.is_search = "seed" in run.state()
        task = (given.get("hyperparameters", {}) if summary.is_search else given).get("task")
        summary.task = task if isinstance(task, str) else "script"
        summary.metrics = run.winner().final_metrics()
        summary.result = _main_metric(run, summary.metrics)
        summary.state = "running" if is_running(run) else stored_state(run)
    except (UserError, OSError):  # One such run must not hide the others.
        pass
    return summary


def _last_written(run: RunFolder) -> float:
    own = [run.job, run.metrics, run.root / "run.json"]
    times = [path.stat().st_mtime for path in own if path.exists()]
    return max([*times, *map(_last_written, parts_of(run))], default=0.0)


def launch_of(run: RunFolder) -> dict[str, Any]:
    """Return what `local.repeating.note_launch` stored for a run, or for the search of a trial."""
    enclosing = enclosing_run(run)
    launch = run.state().get("launch")
    if launch is None and enclosing and "seed" in enclosing.state():
        launch = enclosing.state().get("launch")
    return dict(launch or {})


def _main_metric(run: RunFolder, metrics: Metrics) -> Metrics:
    """Return the searcher's metric, or else the validation loss, or else the first reported."""
    searcher = launch_of(run).get("sections", {}).get("searcher") or {}
    preferred = [searcher.get("metric"), "eval_reward", "eval_loss"]
    if "epoch" in metrics:
        preferred += ["reward", "loss"]
    others = [name for name in score_cells(metrics) if name not in ("step", *POSITION_METRICS)]
    return next(({name: metrics[name]} for name in [*preferred, *others] if name in metrics), {})


def runs_table(summaries: list[RunSummary]) -> Table:
    """Return a header, and a row for each run."""
    table = [["run", "state", "task", "result", "age", "size"]]
    for each in summaries:
        task = f"{each.task} search" if each.is_search else each.task or ""
        result = ", ".join(f"{name} {show_value(value)}" for name, value in each.result.items())
        table.append(
            [each.path, each.state, task, result, _show_age(each.age), show_size(each.size)]
        )
    return table


def _show_age(seconds: int) -> str:
    for unit, length in _SECONDS_IN.items():
        if seconds >= length:
            return f"{seconds // length} {unit}"
    return f"{seconds} s"


def show_size(size: int) -> str:
    """Return a number of bytes as text, such as `1.5 GB`."""
    for unit, length in _BYTES_IN.items():
        if size >= length:
            return f"{size / length:.1f} {unit}"
    return f"{size} B"
