"""Uploads a checkpoint while training goes on.

Determined's sharded upload shares a channel with its pause signal, so it cannot run on a thread.
Here ranks move only bytes, and tell each other through torch's key-value store.
"""

import concurrent.futures
import dataclasses
import functools
import json
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from determined.common.storage import StorageManager
from torch.distributed import TCPStore

from determined_llm.records.run_folder import RECORD_FILE, CheckpointRecord
from determined_llm.runtime.launch import Ranks
from determined_llm.storage import checksums
from determined_llm.utils.errors import Outage, first_line

T = TypeVar("T")

METADATA_FILE = "metadata.json"
_SECONDS_BEFORE_TRIES = (0, 1, 4)
_SECONDS_BETWEEN_LOOKS = 0.02


@dataclasses.dataclass
class Upload:
    folder: Path
    name: str
    record: CheckpointRecord
    """It gains the checksums here, off the training thread, and the chief stores it."""
    mine: set[str]
    """The files that this rank stores."""
    register: Callable[[dict[str, int]], None]
    """The chief calls it with the files' sizes, once every rank's are stored."""


class Uploader:
    """One checkpoint at a time, which bounds what waits on the local disk."""

    def __init__(self, storage: StorageManager, ranks: Ranks) -> None:
        self._storage, self._ranks = storage, ranks
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "uploader")
        self._current: concurrent.futures.Future[None] | None = None
        self._is_abandoned = False

    def start(self, upload: Upload) -> None:
        """Collective."""
        self.wait()
        self._current = self._thread.submit(self._run, upload)

    def raise_failure(self) -> None:
        if self._current and self._current.done():
            self.wait()

    def wait(self) -> None:
        current, self._current = self._current, None
        if current:
            current.result()

    def abandon(self) -> None:
        """Stop waiting for the other ranks, of which one will never answer."""
        self._is_abandoned = True

    def _run(self, upload: Upload) -> None:
        hash_mine = functools.partial(checksums.hash_files, upload.folder, upload.mine)
        for found in self._on_every_rank(upload, "hash", hash_mine):
            upload.record.checksums |= found
        sizes = self._on_every_rank(upload, "store", lambda: self._store_mine(upload))[0]
        # From here on no rank may read the folder: another node on the same disk is removing it.
        if self._ranks.is_chief:
            upload.register(sizes)
        if self._ranks.local_rank == 0:
            shutil.rmtree(upload.folder, ignore_errors=True)

    def _store_mine(self, upload: Upload) -> dict[str, int]:
        """On the chief, returns the size of every file of the checkpoint."""
        paths, sizes = set(upload.mine), {}
        if self._ranks.is_chief:
            upload.record.write(upload.folder)
            added = {n: (upload.folder / n).stat().st_size for n in (RECORD_FILE, METADATA_FILE)}
            paths |= added.keys()
            sizes = upload.record.files | added
        if paths:
            # Its decorator would wind the training thread's `random` back to where this began.
            method = type(self._storage).upload
            getattr(method, "__wrapped__", method)(self._storage, upload.folder, upload.name, paths)
        return sizes

    def _on_every_rank(self, upload: Upload, stage: str, work: Callable[[], T]) -> list[T]:
        """Collective. Returns each rank's result, or raises on all of them if one failed."""
        for pause in _SECONDS_BEFORE_TRIES:
            time.sleep(pause)
            try:
                outcome = json.dumps({"result": work()})
                break
            except Exception as error:  # Each cloud's client has error classes of its own.
                outcome = json.dumps({"failure": f"{first_line(error):.300}"})
        outcomes = [json.loads(text) for text in self._exchange(f"{upload.name}/{stage}", outcome)]
        if failures := [each["failure"] for each in outcomes if "failure" in each]:
            raise Outage(
                f"Cannot store {upload.folder.name} in checkpoint storage: {failures[0]}. Earlier "
                "checkpoints are unharmed. Check the storage's space and access."
            )
        return [each["result"] for each in outcomes]

    @functools.cached_property
    def _store(self) -> TCPStore:
        return TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)

    def _exchange(self, name: str, outcome: str) -> list[str]:
        if self._ranks.size == 1:
            return [outcome]
        keys = [f"detllm/{name}/{rank}" for rank in range(self._ranks.size)]
        self._store.set(keys[self._ranks.rank], outcome)
        while not self._store.check(keys):
            if self._is_abandoned:
                raise concurrent.futures.CancelledError
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        return [value.decode() for value in self._store.multi_get(keys)]
