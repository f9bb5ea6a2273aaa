"""Distinguishes outages, such as an unreachable service or a full disk, from user mistakes.

The difference matters on a cluster, which restarts a trial after an `Outage`, but not after any
other `UserError`. The errors come from many libraries, so they are known by their status codes,
class names and texts.
"""

import contextlib
import contextvars
import re
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from determined_llm.utils.errors import Outage, UserError, chain_of, first_line

T = TypeVar("T")

BUSY_STATUSES = frozenset({408, 429, *range(500, 600)})
"""With these HTTP statuses a server says that the same request may succeed later."""
_NO_REPLY = "no reply"
# Connection errors are matched by class name, as our dependencies use three different HTTP clients.
_CONNECTION_ERRORS = {
    "httpx": {"NetworkError", "TimeoutException", "RemoteProtocolError"},
    "requests": {"ConnectionError", "Timeout", "RetryError", "ChunkedEncodingError"},
}
_SECONDS_BEFORE_RETRIES = (1, 2, 4)
_SECONDS_TO_RETRY = 15

_READ_ONLY = "the disk is read-only"
# Disk failures are matched by their text, since safetensors, tokenizers, pyarrow and torch.save
# give no error number.
_DISK_FAILURES = {
    "the disk is full": "No space left on device",
    "the disk is full, as your quota is used up": "Dis[ck] quota exceeded",
    "the disk is full, or allows no file so large": (
        r"File too large|file write failed|unexpected pos \d+ vs|\d+ requested and \d+ written"
        r"|basic_ios::clear: iostream error"
    ),
    _READ_ONLY: "Read-only file system",
    "the disk is full or read-only": "No usable temporary directory",
}
_NOTE = "It happened while writing "
_HUB_DOWNLOADS = "huggingface_hub.file_download"
_WORKING_NAME = re.compile(r"(?<![^/])\.([^/]+)\.(partial|shards|lock)(?![^/])")
"""Matches a hidden part of a path, such as `.model.partial`, which the user knows as `model`."""
_place_being_written = contextvars.ContextVar("place", default="the output or a temporary file")


@contextlib.contextmanager
def recognizing() -> Iterator[None]:
    """Turn every error that a service or a disk caused in this block into an `Outage`."""
    try:
        yield
    except Outage:
        raise
    except Exception as error:
        is_ours = isinstance(error, UserError)
        # Look for a PermissionError only behind other errors, since a UserError already explains
        # it.
        is_denied = not is_ours and _describe_denial(error)
        if not (find_outage(error) or describe_disk_failure(error) or is_denied):
            raise
        problem = str(error) if is_ours else f"{first_line(error):.300}"
        raise explain(error, problem) from None


def explain(error: BaseException, problem: str, remedy: str = "") -> UserError:
    """Return the error to raise in place of a library's `error`.

    The result is an `Outage` if a busy or unreachable service, a full or read-only disk, or a
    denied file permission caused `error`. Otherwise it is a `UserError` that says `problem`, as in
    "Cannot download X.", and then `remedy`, as in "Check the name."
    """
    sign = find_outage(error)
    if sign is None:
        failure = describe_disk_failure(error) or _describe_denial(error)
        return Outage(failure) if failure else UserError(f"{problem} {remedy}")
    sentences = [problem, f"The service is busy or away ({sign}). Run again once it is back."]
    if sign == _NO_REPLY:  # That may also mean a wrong address, or a name meant for a local file.
        sentences.append(remedy)
    return Outage(" ".join(sentence for sentence in sentences if sentence))


def retry(call: Callable[[], T]) -> T:
    """Return `call()`, trying up to three more times while a service answers that it is busy.

    A failure more than 15 seconds after the first call began is raised at once, since the client
    has then retried by itself. Connection errors and all other errors are not retried.
    """
    deadline = time.monotonic() + _SECONDS_TO_RETRY
    for pause in _SECONDS_BEFORE_RETRIES:
        try:
            return call()
        except Exception as error:
            if find_outage(error) in (None, _NO_REPLY) or time.monotonic() > deadline:
                raise
        time.sleep(pause)
    return call()


def find_outage(error: BaseException) -> str | None:
    """Return a phrase if a busy or unreachable service caused the error, and otherwise None.

    The phrase is `no reply`, or an HTTP status as in `status 503`. The error's causes and contexts
    are searched too.
    """
    for link in chain_of(error):
        if sign := _find_sign(link):
            return sign
    return None


def _find_sign(error: BaseException) -> str | None:
    response = getattr(error, "response", None)
    statuses = (
        getattr(error, "status_code", None),  # Determined's errors.
        getattr(response, "status_code", None),  # The Hub's errors.
        getattr(response, "http_status", None),  # W&B's errors.
    )
    for status in statuses:
        if isinstance(status, int) and status in BUSY_STATUSES:
            return f"status {status}"
    # `datasets` replaces its HTTP client's error with this built-in one.
    if type(error) is ConnectionError:
        return _NO_REPLY
    for kind in type(error).__mro__:
        library = kind.__module__.partition(".")[0].rstrip("2")  # httpx2 is httpx's successor.
        if kind.__name__ in _CONNECTION_ERRORS.get(library, ()):
            return _NO_REPLY
    return None


@contextlib.contextmanager
def writing_to(place: Path) -> Iterator[None]:
    """Note that the block writes to `place`, so that a disk failure's message can name it.

    Errors such as "No space left on device" often carry no path.
    """
    token = _place_being_written.set(str(place))  # For an error that is explained inside the block.
    try:
        yield
    except Exception as error:
        error.add_note(f"{_NOTE}{place}")
        raise
    finally:
        _place_being_written.reset(token)


def describe_disk_failure(error: BaseException) -> str | None:
    """Return a message with the place and a remedy if a full or read-only disk caused the error.

    The errors that led to it are searched too. For any other cause, return None.
    """
    chain = chain_of(error)
    for link in reversed(chain):  # The first failure may have caused the others.
        if isinstance(link, UserError):  # Skip our own messages, which may quote the user's data.
            continue
        for cause, pattern in _DISK_FAILURES.items():
            if re.search(pattern, str(link)):
                remedy = "Make it writable" if cause == _READ_ONLY else "Free some space"
                return (
                    f"Cannot write to {_find_place(link, chain)}: {cause}. What was stored before "
                    f"is unharmed. {remedy}, or use another place, and run again."
                )
    return None


def _describe_denial(error: BaseException) -> str | None:
    """Return a message if a `PermissionError` on a file or folder caused the error, or None."""
    chain = chain_of(error)
    for link in chain:
        if isinstance(link, PermissionError) and link.filename:
            return (
                f"Cannot use {_find_place(link, chain)}: {link.strerror}. Check its permissions, "
                "or use another place, and run again."
            )
    return None


def _find_place(failure: BaseException, chain: list[BaseException]) -> str:
    """Return the path at which `failure` happened, by the name that the user knows."""
    named = getattr(failure, "filename2", None) or getattr(failure, "filename", None)
    frames = traceback.walk_tb(failure.__traceback__)
    if isinstance(named, str | Path) and not Path(named).name.startswith(".partial-"):
        place = str(named)
    elif any(frame.f_globals.get("__name__") == _HUB_DOWNLOADS for frame, _ in frames):
        from huggingface_hub import constants

        place = constants.HF_HUB_CACHE
    else:
        place = _noted_place(chain)
    return _WORKING_NAME.sub(r"\1", place)


def _noted_place(chain: list[BaseException]) -> str:
    """Return the place of the innermost `writing_to` block that these errors arose in."""
    for link in reversed(chain):
        for note in getattr(link, "__notes__", ()):
            if note.startswith(_NOTE):
                return str(note.removeprefix(_NOTE))
    return _place_being_written.get()
