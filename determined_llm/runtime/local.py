"""A trial on one machine: it writes a run folder, and takes a signal as a request to pause.

A trial is one run of a job, and its run folder holds the metrics and checkpoints. No Determined
master is involved, so this module also implements Determined's ASHA early stopping for searches.
"""

import datetime
import os
import signal
import threading
import uuid
from collections.abc import Collection
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

import filelock

from determined_llm.config.search import Searcher
from determined_llm.records.history import mend_metrics
from determined_llm.records.run_folder import CheckpointRecord, Metrics, RunFolder
from determined_llm.runtime.launch import LocalLaunch, Ranks
from determined_llm.runtime.trial import Checkpoint, Trial
from determined_llm.storage import checksums, files
from determined_llm.utils.console import log
from determined_llm.utils.errors import Damage, UserError

T = TypeVar("T")
PAUSE_VARIABLE = "DETLLM_PAUSE_AFTER"
"""If this variable is set to N, the Nth call of `should_pause` returns True. The smoke test of
`detllm check` uses it, since its few steps may be over before a signal arrives."""
GROUP_NAME = "detllm"
"""This description marks the process groups of `allgather`, whose timeouts are set here."""
_LONGEST_WAIT = datetime.timedelta(days=20)  # gloo needs some limit.


def lock_run_folder(root: Path) -> filelock.BaseFileLock:
    """Make the run folder if need be, and return its lock, which the caller holds until it ends.

    Raise `UserError` if another run holds the lock, or if the folder cannot be written.
    """
    lock = filelock.FileLock(root / ".lock", timeout=2)  # The ranks of a killed run need a moment.
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"Another run is using {root}. Stop it, or use another folder.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {root}: {error.strerror}. Use another folder.") from None
    return lock


class LocalTrial(Trial):
    """A trial whose metrics and checkpoints lie in the run folder `root`.

    `launch` is None for a script that was started without `detllm run`, and the chief, rank 0, then
    locks the folder. SIGINT or SIGTERM asks for a pause.

    A "rank" is one process of the trial. A checkpoint's name is a bare folder name if it lies in
    this run's `checkpoints/`, and may be a full path if `--resume` named it. The run's "state" is
    its `run.json`, and its "history" is `metrics.jsonl` plus the list of steps it resumed from.
    """

    owner = "local"
    ephemeral = False

    def __init__(self, root: Path, launch: LocalLaunch | None) -> None:
        self.ranks = Ranks.from_launcher()
        self.hparams = launch.hparams if launch else {}
        self.config = launch.config if launch else {}
        self.workdir = root
        self.folder = RunFolder(root)
        self._lock = lock_run_folder(root) if self.ranks.is_chief and not launch else None
        self._bracket = launch.bracket if launch else None
        self._group_by_timeout: dict[float | None, Any] = {}
        self._signalled = False
        self._pause_checks = 0
        self._previous_handlers: dict[int, Any] = {}

    def allgather(self, value: T) -> list[T]:
        """Return every rank's picklable `value`, in rank order. All ranks must call it."""
        if self.ranks.size == 1:
            return [value]
        import torch.distributed as dist

        if self.timeout not in self._group_by_timeout:
            if not dist.is_initialized():  # No Trainer has started it.
                dist.init_process_group()
            # Use a separate gloo group on the CPU. On the GPU's group each call would force a GPU
            # sync.
            limit = datetime.timedelta(seconds=self.timeout) if self.timeout else _LONGEST_WAIT
            group = dist.new_group(backend="gloo", timeout=limit, group_desc=GROUP_NAME)
            self._group_by_timeout[self.timeout] = group
        values: list[Any] = [None] * self.ranks.size
        dist.all_gather_object(values, value, group=self._group_by_timeout[self.timeout])
        return values

    def starting_point(self) -> Checkpoint | None:
        """Return the checkpoint to resume from, or None for a fresh start. All ranks call it.

        If `metrics.jsonl` is missing or damaged, the chief restores it as the checkpoint knew it.
        """
        start = self._find_start()
        if start and self.ranks.is_chief:
            mend_metrics(self.folder, start.path)
        return start

    def _find_start(self) -> Checkpoint | None:
        """Return this run's newest undamaged checkpoint, or else the one that `--resume` named."""
        if self.folder.is_cleaned():
            return self._cleaned_end()
        state = self.folder.state()
        saved = self.folder.saved_checkpoints()
        # Include `latest_step`, the last step that was saved. If its checkpoint was deleted,
        # `fetch` then raises, and the run does not silently start from an earlier step.
        steps = list(saved)
        if state.get("latest_step"):
            steps.append(state["latest_step"])
        if steps:
            names = [path.name for path in saved.values()]
            previous_by_name = dict(zip(names[1:], names, strict=False))
            return self._resumable(self.folder.checkpoint_name(max(steps)), previous_by_name.get)
        if state.get("resumed_from"):
            start = self._resumable(state["resumed_from"], lambda _: None)
            # Make `best` a full path, since that checkpoint is in the same run as `start`, which
            # may be another run.
            if start.record and start.record.best:
                start.record.best = str(start.path.parent / start.record.best)
            return start
        return None

    def _cleaned_end(self) -> Checkpoint:
        """Return what is left of a cleaned run's last checkpoint. It shows that the job is done.

        Raise `Damage` if the run would have to train, which it cannot without weights.
        """
        record = self.folder.last_record()
        if not (record and record.finished and self.folder.model.is_dir()):
            raise Damage(
                f"{self.workdir} has no model, and `detllm clean` has removed its checkpoints. "
                f"Restore {self.folder.model}, or delete {self.workdir} to start again."
            )
        return Checkpoint(str(self.folder.cleaned.resolve()), self.folder.cleaned, record)

    def fetch(self, name: str) -> Path:
        """Return the checkpoint's own folder, which the calling rank must not change.

        Raise `Damage` if the folder is gone.
        """
        path = self.folder.checkpoints / name  # If `name` is an absolute path, it is used as is.
        if not path.is_dir():
            raise Damage(
                f"Checkpoint {path} is gone. Restore it, name another with `detllm run --resume`, "
                f"or delete {self.workdir} to start again."
            )
        return path

    def stored_checkpoints(self) -> dict[int, str]:
        """Return the names of the run's checkpoints by step. Only the chief calls it.

        After `--resume`, this includes the source run's checkpoints up to the resumed one, as full
        paths. This run's own checkpoints have bare folder names, and win if a step has both.
        """
        stored = {}
        if resumed_from := self.folder.state().get("resumed_from"):  # It may lie in another run.
            start = Path(resumed_from)
            # `start` is `RUN/checkpoints/NAME`.
            saved = RunFolder(start.parent.parent).saved_checkpoints()
            start_step = next((step for step, path in saved.items() if path == start), 0)
            stored = {step: str(path) for step, path in saved.items() if step <= start_step}
        return stored | {step: path.name for step, path in self.folder.saved_checkpoints().items()}

    def describe(self, name: str) -> str:
        """Return the checkpoint's path, for messages to the user. Any rank may call it."""
        return str(self.folder.checkpoints / name)

    def begin(self, resumed_step: int | None) -> None:
        """Install the signal handlers that request a pause. All ranks call it before they work.

        The chief also drops the history after `resumed_step`, since those steps will run again.
        None means a fresh start, and drops all history.
        """
        if threading.current_thread() is threading.main_thread() and not self._previous_handlers:
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous_handlers[number] = signal.signal(number, self._on_signal)
        if self.ranks.is_chief:
            # Clear how the previous attempt ended: `ending` is why it ended early, and `model_step`
            # is the step of the checkpoint that it delivered as `model/`.
            self.folder.forget("ending")
            self.folder.forget("model_step")
            self.history.go_on_from(resumed_step)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        """Ask for a pause. In a trial of one process, a second Ctrl-C ends it at once."""
        if self._signalled and number == signal.SIGINT and self.ranks.size == 1:
            raise KeyboardInterrupt
        self._signalled = True

    def report(self, group: str, step: int, metrics: Metrics) -> None:
        """Append a step's metrics to `metrics.jsonl` under `group`. Only the chief calls it."""
        self.folder.append_metrics(group, step, metrics)

    def report_progress(self, share: float) -> None:
        """Do nothing, since a run folder records progress only through its metrics."""

    def should_pause(self) -> bool:
        """Return whether any rank got SIGINT or SIGTERM, or `PAUSE_VARIABLE` forces a pause.

        All ranks must call it, and all get the same answer.
        """
        self._pause_checks += 1
        is_forced = os.environ.get(PAUSE_VARIABLE) == str(self._pause_checks)
        return any(self.allgather(self._signalled)) or is_forced

    def is_stopped(self, validation: Metrics) -> bool:
        """Record these validation metrics with ASHA, and return whether it stops this trial.

        Only the chief calls it. Outside an ASHA search, the result is always False.
        """
        searcher = self.searcher
        if self._bracket is None:
            return False
        # A search's trial runs in `SEARCH/trials/NUMBER`, so `workdir.name` is its number.
        search_folder = RunFolder(self.workdir.parent.parent)
        time = validation[str(searcher.time_metric)]
        value = validation[str(searcher.metric)]
        return judge_at_rungs(
            search_folder.rungs, searcher, self._bracket, self.workdir.name, int(time), value
        )

    def note_ending(self, ending: str) -> None:
        """Store why the run ends early: `stopped`, `diverged` or `paused`.

        Any rank may call it, but only the chief writes `ending` into `run.json`.
        """
        if self.ranks.is_chief:
            self.folder.update_state(ending=ending)

    def commit(
        self,
        folder: Path,
        record: CheckpointRecord,
        keep: int | None,
        spared: Collection[Path] = (),
    ) -> str:
        """Move `folder` into `checkpoints/`, and return its new name. All ranks must call it.

        `record` gets the files' sizes and checksums, and is stored in the checkpoint with the
        history. If `keep` is set, only the newest `keep` checkpoints, the best and `spared` stay.
        """
        name = self.folder.checkpoint_name(record.step)
        if self.ranks.is_chief:
            self.history.save(folder, record)
        self.allgather(None)  # Every rank has finished writing.
        for sizes in self.allgather(files.file_sizes(folder)):
            record.files.update(sizes)
        if self.ranks.is_chief:
            if damage := record.damage(folder):
                raise UserError(f"{folder}: {damage}. Put output_dir on a disk all nodes share.")
            record.checksums = checksums.hash_files(folder, record.files)
            record.write(folder)
            files.publish_folder(folder, self.folder.checkpoints / name)
            self.folder.update_state(latest_step=record.step)
            self._prune(record, keep, spared)
        self.allgather(None)
        return name

    def _prune(self, newest: CheckpointRecord, keep: int | None, spared: Collection[Path]) -> None:
        """Delete all checkpoints but the last `keep` up to `newest`, the best and `spared`."""
        saved = self.folder.saved_checkpoints()
        # Delete checkpoints after `newest` too. They are damaged ones that this run fell back from.
        doomed = [path for step, path in saved.items() if step > newest.step]
        if keep:
            doomed += [path for step, path in saved.items() if step <= newest.step][:-keep]
        for path in doomed:
            if path.name != newest.best and path not in spared:
                files.remove_folder(path)

    def settle(self) -> None:
        """Do nothing, since `commit` has already stored the checkpoint."""

    def lasting_id(self) -> str:
        """Return the run's random id, which `run.json` keeps across resumes. The chief calls it."""
        if "id" not in self.folder.state():
            self.folder.update_state(id=uuid.uuid4().hex)
        return str(self.folder.state()["id"])

    def confirm_pause(self) -> None:
        """Mark the run as paused, and log how to resume. All ranks call it after saving."""
        self.note_ending("paused")
        log.info("Run the same command again to resume.")

    def close(self, error: BaseException | None = None) -> None:
        """Restore the signal handlers, and release the folder's lock. All ranks call it last."""
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
        self._previous_handlers = {}
        if self._lock:
            self._lock.release()


def judge_at_rungs(
    rungs_file: Path, searcher: Searcher, bracket: int, trial: str, time: int, value: float
) -> bool:
    """Return whether a search stops the trial named `trial`, which has scored `value` at `time`.

    This is Determined's rule for ASHA. A "rung" is a time, such as a step, at which the trials of
    one `bracket` are compared. Suppose that `n` trials have reached a rung so far, including this
    one. The trial continues if it is among the best `max(floor(n / divisor), 1)` of them. Every
    trial stops at the top rung.

    The scores and verdicts are kept in `rungs_file`, which all trials share.
    So a trial that repeats steps after a kill gets the same verdict.
    """
    rungs = searcher.rungs(searcher.rung_counts()[bracket])
    with filelock.FileLock(rungs_file.with_suffix(".lock")):
        entries = checksums.read_stored(rungs_file) if rungs_file.exists() else {}
        stopped = False
        for index, rung_time in enumerate(rungs):
            if stopped or time < rung_time:
                break
            seen = entries.setdefault(f"bracket {bracket}, rung {index}", {})
            if trial not in seen:
                loss = searcher.loss(value)
                better = sum(entry["loss"] < loss for entry in seen.values())
                promoted_count = max(int((len(seen) + 1) / searcher.divisor), 1)
                is_top = index == len(rungs) - 1
                seen[trial] = {"loss": loss, "stopped": is_top or better >= promoted_count}
            stopped = seen[trial]["stopped"]
        checksums.write_stored(rungs_file, entries)
    return stopped
