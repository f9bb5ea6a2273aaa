"""One trial's services, the same on a cluster and on one machine."""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

from determined_llm.config.searcher import Searcher
from determined_llm.records.run_folder import RECORD_FILE, CheckpointRecord, Metrics, RunFolder
from determined_llm.runtime.hangs import missing_rank
from determined_llm.runtime.launch import Ranks
from determined_llm.utils.console import log
from determined_llm.utils.errors import Damage

T = TypeVar("T")


class EndedEarly(SystemExit):
    """Ends the process with status 0, skipping whatever the script does after train()."""

    def __init__(self) -> None:
        super().__init__(0)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    name: str
    path: Path
    record: CheckpointRecord | None
    """None marks a warm start, from which only the weights are taken."""


class Trial(abc.ABC):
    """Every rank must call the methods marked collective, in the same order."""

    ranks: Ranks
    hparams: dict[str, Any]
    config: dict[str, Any]
    """The experiment config."""
    owner: str
    workdir: Path
    """Where the Trainer writes."""
    ephemeral: bool
    """Whether `workdir` vanishes with the process, so that only checkpoints last."""
    timeout: float | None = None
    """The seconds for which a rank now waits for the others. None is no limit."""

    @abc.abstractmethod
    def allgather(self, value: T) -> list[T]:
        """Collective."""

    @abc.abstractmethod
    def starting_point(self) -> Checkpoint | None:
        """The checkpoint to resume or to warm-start from. All ranks must call it."""

    @abc.abstractmethod
    def fetch(self, name: str) -> Path:
        """A readable copy of a checkpoint. All ranks must call it."""

    @abc.abstractmethod
    def stored_checkpoints(self) -> dict[int, str]:
        """Chief only. Return the names of this run's checkpoints that still exist, by step."""

    @abc.abstractmethod
    def begin(self, resumed_step: int | None) -> None:
        """Training starts: from now on a pause is honoured and metrics may be reported."""

    @abc.abstractmethod
    def report(self, group: str, step: int, metrics: Metrics) -> None:
        """Chief only."""

    @abc.abstractmethod
    def report_progress(self, share: float) -> None:
        """Chief only."""

    @abc.abstractmethod
    def should_pause(self) -> bool:
        """Collective."""

    @abc.abstractmethod
    def is_stopped(self, validation: Metrics) -> bool:
        """Chief only. Whether the searcher stops the trial at the validation just reported."""

    @abc.abstractmethod
    def note_ending(self, ending: str) -> None:
        """The trial ends short of its length, `stopped` or `diverged`, and will not run again."""

    @abc.abstractmethod
    def commit(self, folder: Path, record: CheckpointRecord, keep: int | None) -> str:
        """Collective. Move what all ranks wrote into storage, and return its name."""

    @abc.abstractmethod
    def settle(self) -> None:
        """Collective. Wait until the last commit is wholly stored."""

    @abc.abstractmethod
    def lasting_id(self) -> str:
        """Chief only. A name for this trial that stays over its resumes."""

    @abc.abstractmethod
    def confirm_pause(self) -> None:
        """The state is saved, and the process is about to exit."""

    @abc.abstractmethod
    def close(self, error: BaseException | None = None) -> None: ...

    @abc.abstractmethod
    def describe(self, name: str) -> str:
        """A checkpoint's name as the user would look for it."""

    def storing(self, metadata: dict[str, Any]) -> AbstractContextManager[Path]:
        """Only for a trial that is `ephemeral`."""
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
        """Collective. Set `timeout` for a block. None suits work that the chief does alone."""
        outer, self.timeout = self.timeout, seconds
        try:
            yield
        finally:
            self.timeout = outer

    @functools.cached_property
    def searcher(self) -> Searcher:
        return Searcher.parse(self.config.get("searcher") or {})

    @functools.cached_property
    def choices(self) -> dict[str, object]:
        """How this start of the trial runs, as in `{"forward": "flat", "precision": "bf16"}`.

        `run.json` records it under the key `paths`.
        """
        return {}

    @functools.cached_property
    def fallbacks(self) -> dict[str, str]:
        """For each of the `choices` that is not the quickest, the reason why it was taken."""
        return {}

    def note_choice(self, name: str, taken: object, reason: str | None = None) -> None:
        """Record one of the `choices`. Give a `reason` only if `taken` is a slower fallback.

        Any rank may call it. The chief warns of each fallback once, and writes `run.json`.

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

    note_path = note_choice  # OLD: remove
    note_paths = note_choices  # OLD: remove

    @property
    def paths(self) -> dict[str, object]:  # OLD: remove
        return self.choices

    def _resumable(self, name: str, earlier: Callable[[str], str | None]) -> Checkpoint:
        """The newest whole checkpoint from `name` backwards."""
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
