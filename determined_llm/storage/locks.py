"""Gives each output one writer at a time.

The lock of `NAME` is the hidden file `.NAME.lock` beside it. The lock is released if its process
dies, and the file is deleted when the lock is freed.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from determined_llm.utils.errors import UserError

_SECONDS_TO_WAIT = 2  # The ranks of a killed job need a moment to exit and release the lock.
_job_locks = contextlib.ExitStack()


@contextlib.contextmanager
def writing_alone(target: Path, shown: object = None) -> Iterator[None]:
    """Lock `target` for a block, or raise `UserError` if another process holds its lock.

    If `shown` is given, error messages show it in place of `target`. Folders that were made only to
    hold the lock are removed afterwards.
    """
    file = target.with_name(f".{target.name}.lock")
    new_folders = [folder for folder in file.parents if not os.path.lexists(folder)]
    lock = filelock.FileLock(file, timeout=_SECONDS_TO_WAIT)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(
            f"Another job is writing {shown or target}. Wait for it, or name another output."
        ) from None
    except OSError as error:
        raise UserError(
            f"Cannot write to {shown or target}: {error.strerror} ({error.filename}). Name "
            "another place."
        ) from None
    try:
        yield
    finally:
        # Delete the file before releasing the lock. A waiting process notices, and makes a new
        # file.
        file.unlink(missing_ok=True)
        lock.release()
        with contextlib.suppress(OSError):  # A folder that has gained files stays.
            for folder in new_folders:
                folder.rmdir()


def keep_for_job(claim: contextlib.AbstractContextManager[None]) -> None:
    """Enter `claim`, such as a lock, now, and leave it when the block of `job_scope` ends."""
    _job_locks.enter_context(claim)


def job_scope() -> contextlib.AbstractContextManager[object]:
    """Return the context that a job runs in. Leaving it frees all that `keep_for_job` took."""
    return _job_locks
