"""Uploads a checkpoint while training goes on.

Determined's sharded upload shares a channel with its pause signal, so it cannot run on a thread.
Here ranks move only bytes, and tell each other through torch's key-value store.
"""

import concurrent.futures
import functools
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from determined.common.storage import StorageManager
from torch.distributed import TCPStore

from determined_llm.runtime.launch import Ranks
from determined_llm.utils.errors import Outage, first_line

_SECONDS_BEFORE_TRIES = (0, 1, 4)
_SECONDS_BETWEEN_LOOKS = 0.02


class Uploader:
    """One checkpoint at a time, which bounds what waits on the local disk."""

    def __init__(self, storage: StorageManager, ranks: Ranks) -> None:
        self._storage, self._ranks = storage, ranks
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "uploader")
        self._current: concurrent.futures.Future[None] | None = None

    def start(self, folder: Path, mine: set[str], name: str, register: Callable[[], None]) -> None:
        """The chief calls `register` once every rank's files are stored."""
        self.wait()
        self._current = self._thread.submit(self._run, folder, mine, name, register)

    def raise_failure(self) -> None:
        if self._current and self._current.done():
            self.wait()

    def wait(self) -> None:
        current, self._current = self._current, None
        if current:
            current.result()

    def _run(self, folder: Path, mine: set[str], name: str, register: Callable[[], None]) -> None:
        failures = self._exchange(name, self._upload(folder, mine, name) if mine else "")
        if failure := next(filter(None, failures), None):
            raise Outage(
                f"Cannot store {folder.name} in checkpoint storage: {failure} Earlier checkpoints "
                "are unharmed. Check the storage's space and access."
            )
        if self._ranks.is_chief:
            register()
        if self._ranks.local_rank == 0:
            shutil.rmtree(folder, ignore_errors=True)

    def _upload(self, folder: Path, paths: set[str], name: str) -> str:
        """Returns what went wrong, or nothing."""
        # Its decorator would wind the training thread's `random` back to where the upload began.
        method = type(self._storage).upload
        upload = getattr(method, "__wrapped__", method)
        failure = ""
        for pause in _SECONDS_BEFORE_TRIES:
            time.sleep(pause)
            try:
                upload(self._storage, folder, name, paths)
                return ""
            except Exception as error:  # Each cloud's client has error classes of its own.
                failure = f"{first_line(error):.300}."
        return failure

    @functools.cached_property
    def _store(self) -> TCPStore:
        return TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)

    def _exchange(self, name: str, outcome: str) -> list[str]:
        if self._ranks.size == 1:
            return [outcome]
        keys = [f"detllm/{name}/{rank}" for rank in range(self._ranks.size)]
        self._store.set(keys[self._ranks.rank], outcome)
        while not self._store.check(keys):
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        return [value.decode() for value in self._store.multi_get(keys)]
