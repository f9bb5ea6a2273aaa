"""Uploads a checkpoint while training goes on.

Determined's sharded upload shares a channel with its pause signal, so it cannot run on a thread.
Here each rank's thread only copies files, and the threads tell each other how that went through
torch's key-value store. The "chief" is rank 0.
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
_POLL_SECONDS = 0.02


@dataclasses.dataclass
class Upload:
    """One checkpoint that is to be stored, as one rank sees it."""

    folder: Path
    """The local folder with the checkpoint's files. It is deleted once they are stored."""
    name: str
    """The checkpoint's UUID."""
    record: CheckpointRecord
    """The checkpoint's `detllm.json`. The upload thread adds checksums, and the chief writes it."""
    mine: set[str]
    """The relative paths of the files that this rank stores."""
    register: Callable[[dict[str, int]], None]
    """The chief calls this with the sizes of all files, once every rank has stored its files."""


class Uploader:
    """Stores one checkpoint at a time, so that checkpoints cannot pile up on the local disk.

    Every rank has one. If any rank fails to store its files, all of them raise `Outage`.
    """

    def __init__(self, storage: StorageManager, ranks: Ranks) -> None:
        self._storage = storage
        self._ranks = ranks
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "uploader")
        self._current: concurrent.futures.Future[None] | None = None
        self._is_abandoned = False

    def start(self, upload: Upload) -> None:
        """Wait for the last upload, and begin this one on the thread. All ranks must call it."""
        self.wait()
        self._current = self._thread.submit(self._run, upload)

    def raise_failure(self) -> None:
        """Raise the error of an upload that has failed. Do not wait for one that still runs."""
        if self._current and self._current.done():
            self.wait()

    def wait(self) -> None:
        """Wait until the running upload has ended, if there is one, and raise its error."""
        current = self._current
        self._current = None
        if current:
            current.result()

    def abandon(self) -> None:
        """Make the thread stop waiting for the other ranks, since one has hung or died."""
        self._is_abandoned = True

    def _run(self, upload: Upload) -> None:
        hash_mine = functools.partial(checksums.hash_files, upload.folder, upload.mine)
        for found in self._on_every_rank(upload, "hash", hash_mine):
            upload.record.checksums |= found
        sizes_by_rank = self._on_every_rank(upload, "store", lambda: self._store_mine(upload))
        # From here on no rank may read the folder: another node on the same disk is removing it.
        if self._ranks.is_chief:
            upload.register(sizes_by_rank[0])
        if self._ranks.local_rank == 0:
            shutil.rmtree(upload.folder, ignore_errors=True)

    def _store_mine(self, upload: Upload) -> dict[str, int]:
        """Store this rank's files. On the chief, return the sizes of all the checkpoint's files."""
        names = set(upload.mine)
        sizes = {}
        if self._ranks.is_chief:
            upload.record.write(upload.folder)
            sizes = dict(upload.record.files)
            for name in (RECORD_FILE, METADATA_FILE):
                names.add(name)
                sizes[name] = (upload.folder / name).stat().st_size
        if names:
            # Call `upload` without its decorator. The decorator restores the global `random` state
            # afterwards, which would rewind the random numbers of the training thread.
            method = type(self._storage).upload
            undecorated = getattr(method, "__wrapped__", method)
            undecorated(self._storage, upload.folder, upload.name, names)
        return sizes

    def _on_every_rank(self, upload: Upload, stage: str, work: Callable[[], T]) -> list[T]:
        """Try `work` up to three times, and return each rank's result. All ranks must call it.

        If all three attempts fail on any rank, every rank raises `Outage`.
        """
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
    def _key_value_store(self) -> TCPStore:
        return TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)

    def _exchange(self, name: str, outcome: str) -> list[str]:
        """Publish this rank's `outcome` under `name`, and wait for those of all ranks."""
        if self._ranks.size == 1:
            return [outcome]
        keys = [f"detllm/{name}/{rank}" for rank in range(self._ranks.size)]
        self._key_value_store.set(keys[self._ranks.rank], outcome)
        while not self._key_value_store.check(keys):
            if self._is_abandoned:
                raise concurrent.futures.CancelledError
            time.sleep(_POLL_SECONDS)
        return [value.decode() for value in self._key_value_store.multi_get(keys)]
