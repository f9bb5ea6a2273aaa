"""`Trial`: the services that a running job needs, the same on a cluster and on one machine.

A trial is one run of a job, with one process for each slot (a GPU, or a share of a CPU machine).
These processes are its "ranks", and rank 0 is the "chief". A checkpoint's "name" is a UUID on a
cluster, and a folder's name or path on one machine. Its "record" is the `CheckpointRecord` that is
stored in it. The "master" is Determined's central server, and the "searcher" runs a hyperparameter
search.
"""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

from determined_llm.config.search import Searcher
from determined_llm.records.history import History
from determined_llm.records.run_folder import RECORD_FILE, CheckpointRecord, Metrics, RunFolder
from determined_llm.runtime.hangs import missing_rank
from determined_llm.runtime.launch import Ranks
from determined_llm.utils.console import log
from determined_llm.utils.errors import Damage

T = TypeVar("T")


class EndedEarly(SystemExit):
    """Raising it ends the process with status 0, and skips what the script does after train()."""

    def __init__(self) -> None:
        super().__init__(0)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The checkpoint that a trial starts from."""

    name: str
    path: Path
    """A folder on this machine that holds the checkpoint's files."""
    record: CheckpointRecord | None
    """What a resume needs. It is None for a "warm start", which takes only the weights."""


class Trial(abc.ABC):
    """Metrics, checkpoints and pauses for one run of a job. `opening.open_trial` makes one.

    Each method says which ranks call it. Where all ranks must, they must do so in the same order,
    because such a method may wait for the others. Every rank of a training loop runs this:

        with open_trial(workdir) as trial:
            start = trial.starting_point()
            resumed_step = start.record.step if start and start.record else None
            trial.begin(resumed_step)
            for step in range((resumed_step or 0) + 1, steps + 1):
                loss = train_one_step()
                if trial.ranks.is_chief:
                    trial.report("training", step, {"loss": loss})
                if trial.should_pause():
                    folder, record = save_files(step)
                    trial.commit(folder, record, keep=2)
                    trial.settle()
                    trial.confirm_pause()
                    break

    Report a step's metrics, then commit its checkpoint, and then confirm a pause. In that order, a
    kill at any moment loses no metric.
    """

    ranks: Ranks
    """This process's rank and the trial's world size."""
    hparams: dict[str, Any]
    """The trial's hyperparameters, nested as in the experiment file."""
    config: dict[str, Any]
    """The experiment config, with sections such as `searcher` and `checkpoint_storage`."""
    owner: str
    """The id that this trial writes into its checkpoints' records, to recognize them as its own."""
    workdir: Path
    """The folder in which the Trainer writes. On one machine it is the run folder."""
    ephemeral: bool
    """Whether `workdir` vanishes with the process, as on a cluster, so only checkpoints last."""
    timeout: float | None = None
    """The current limit, in seconds, on a wait for the other ranks. None means no limit."""

    @abc.abstractmethod
    def allgather(self, value: T) -> list[T]:
        """Return every rank's `value`, in the order of the ranks. All ranks must call it.

        The value must be picklable. `allgather(None)` only waits until all ranks have got this far.
        """

    @abc.abstractmethod
    def starting_point(self) -> Checkpoint | None:
        """Return the checkpoint to start from, or None for a fresh start. All ranks must call it.

        If the trial's last checkpoint is damaged, the newest undamaged one is returned, with a
        warning.
        """

    @abc.abstractmethod
    def fetch(self, name: str) -> Path:
        """Return a folder with the files of the checkpoint `name`. All ranks must call it.

        The folder may be the stored original, so it must not be changed.
        """

    @abc.abstractmethod
    def stored_checkpoints(self) -> dict[int, str]:
        """Return the names of the run's stored checkpoints by step. Only the chief calls it."""

    @abc.abstractmethod
    def begin(self, resumed_step: int | None) -> None:
        """Start the work, so that metrics may be reported and a pause is honoured.

        All ranks must call it. `resumed_step` is the last step that is done already, or None for a
        fresh start. The metrics in `workdir` after that step are dropped, as they will come again.
        """

    @abc.abstractmethod
    def report(self, group: str, step: int, metrics: Metrics) -> None:
        """Record a step's metrics in a group such as `training`. Only the chief calls it.

        The searcher reads the group `validation`.
        """

    @abc.abstractmethod
    def report_progress(self, share: float) -> None:
        """Show the fraction done, from 0 to 1, in the Web UI. Only the chief calls it."""

    @abc.abstractmethod
    def should_pause(self) -> bool:
        """Return whether the trial is asked to pause. All ranks must call it, and get one answer.

        After True, the caller saves its state, calls `confirm_pause` and exits with status 0.
        """

    @abc.abstractmethod
    def is_stopped(self, validation: Metrics) -> bool:
        """Return whether the searcher stops the trial at the `validation` that was just reported.

        Only the chief calls it, and passes the answer on to the other ranks.
        """

    @abc.abstractmethod
    def note_ending(self, ending: str) -> None:
        """Record why the trial ends early. The chief must call it, and other ranks may.

        `ending` is `stopped` (by the searcher) or `diverged`. Such a trial will not run again.
        """

    @abc.abstractmethod
    def commit(
        self,
        folder: Path,
        record: CheckpointRecord,
        keep: int | None,
        spared: Collection[Path] = (),
    ) -> str:
        """Turn the files that the ranks wrote into a checkpoint, and return the checkpoint's name.

        All ranks must call it. The caller must not use `folder` afterwards: on one machine it is
        renamed, and on a cluster it is uploaded in the background and then deleted. `record` is
        updated in place with the files' sizes and checksums. A run folder then keeps its newest
        `keep` checkpoints, the best and the chief's `spared`, or all if `keep` is None. On a
        cluster the master cleans up.
        """

    @abc.abstractmethod
    def settle(self) -> None:
        """Wait until the last committed checkpoint is wholly stored. All ranks must call it."""

    @abc.abstractmethod
    def lasting_id(self) -> str:
        """Return an id for this trial that is stable across resumes. Only the chief calls it."""

    @abc.abstractmethod
    def confirm_pause(self) -> None:
        """Say that the state is saved, so the coming exit is a pause. All ranks must call it."""

    @abc.abstractmethod
    def close(self, error: BaseException | None = None) -> None:
        """Finish what is under way, and free the trial's locks and connections.

        All ranks must call it, as leaving a `with` block does. `error` is what ended the work.
        """

    @abc.abstractmethod
    def describe(self, name: str) -> str:
        """Return the UUID or path by which a user finds this checkpoint. Any rank may call it."""

    def storing(self, metadata: dict[str, Any]) -> AbstractContextManager[Path]:
        """Return a context that yields an empty folder, and stores it as the newest checkpoint.

        The checkpoint gets `metadata`. This lets users download a result that is not a model from
        the master. Only the chief calls it, and only in a trial that is `ephemeral`.
        """
        raise NotImplementedError

    def __enter__(self) -> "Trial":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        missing = missing_rank(error, self.ranks)
        self.close(missing or error)
        if missing:
            raise missing from None

    @contextlib.contextmanager
    def waiting_at_most(self, seconds: float | None) -> Iterator[None]:
        """Set `timeout` to `seconds` for a block. All ranks must enter it.

        None, for no limit, suits a block in which the chief works alone for long.
        """
        outer = self.timeout
        self.timeout = seconds
        try:
            yield
        finally:
            self.timeout = outer

    @functools.cached_property
    def searcher(self) -> Searcher:
        """The experiment's `searcher` section, parsed."""
        return Searcher.parse(self.config.get("searcher") or {})

    @functools.cached_property
    def history(self) -> History:
        """The metrics in `workdir`, as checkpoints need them. Only the chief uses it."""
        return History(RunFolder(self.workdir), keeps_spare=not self.ephemeral)

    @functools.cached_property
    def choices(self) -> dict[str, object]:
        """The execution paths that this attempt uses, as in `{"precision": "bf16"}`.

        `note_choice` fills it in, and `run.json` records it under the key `paths`.
        """
        return {}

    @functools.cached_property
    def fallbacks(self) -> dict[str, str]:
        """For each of the `choices` that is not the quickest, the reason why it was taken."""
        return {}

    def note_choice(self, name: str, taken: object, reason: str | None = None) -> None:
        """Record one of the `choices`. Give a `reason` only if `taken` is a slower fallback.

        Any rank may call it. The chief warns of each fallback once, and writes `run.json`. Example:

            trial.note_choice("forward", "padded", "the model has no flat pass")
        """
        if reason and name not in self.fallbacks and self.ranks.is_chief:
            log.warning("Falling back to `%s: %s`, which is slower, as %s.", name, taken, reason)
            self.fallbacks[name] = reason
        self.note_choices(**{name: taken})

    def note_choices(self, **taken: object) -> None:
        """Record several `choices`, none of which is a fallback. Any rank may call it."""
        self.choices.update(taken)
        if self.ranks.is_chief:
            RunFolder(self.workdir).update_state(paths=self.choices, fallbacks=self.fallbacks)

    def _resumable(self, name: str, earlier: Callable[[str], str | None]) -> Checkpoint:
        """Return the checkpoint `name`, or if it is damaged, the newest undamaged one before it.

        `earlier` gives the name of the checkpoint before a given one, or None for the first. Raise
        `Damage` if every candidate is damaged.
        """
        candidate: str | None = name
        damages: list[str] = []
        while candidate is not None:
            path = self.fetch(candidate)
            record = CheckpointRecord.read(path)
            damage = record.damage(path) if record else f"{RECORD_FILE} is missing or unreadable"
            if damage is None:
                if damages and self.ranks.is_chief:
                    log.warning("%s. Resuming from %s.", damages[0], self.describe(candidate))
                return Checkpoint(candidate, path, record)
            damages.append(f"Checkpoint {self.describe(candidate)} is damaged: {damage}")
            candidate = earlier(candidate)
        raise Damage(f"{damages[0]}. No earlier one is whole. Restore it, or start a new run.")
