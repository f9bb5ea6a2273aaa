"""One writer for each output. A lock dies with its process, and its file goes when it is freed."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from determined_llm.utils.errors import UserError

_SECONDS_TO_WAIT = 2  # The ranks of a killed job need a moment.
_job_locks = contextlib.ExitStack()


@contextlib.contextmanager
def writing_alone(target: Path, shown: object = None) -> Iterator[None]:
    """Refuse if another process is writing `target`, which a message calls `shown`."""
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
        # While it is held. A waiting process sees that its file has gone, and makes a new one.
        file.unlink(missing_ok=True)
        lock.release()
        with contextlib.suppress(OSError):  # One that has gained files stays.
            for folder in new_folders:
                folder.rmdir()


def keep_for_job(claim: contextlib.AbstractContextManager[None]) -> None:
    """Enter the claim, and leave it at the end of `job_scope`."""
    _job_locks.enter_context(claim)


def job_scope() -> contextlib.AbstractContextManager[object]:
    return _job_locks
