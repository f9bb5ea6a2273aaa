"""Tells a service that is away, or a disk that is full, from a mistake of the user's."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from determined_llm.utils import disks
from determined_llm.utils.errors import Outage, UserError, chain_of, first_line

T = TypeVar("T")

BUSY_STATUSES = frozenset({408, 429, *range(500, 600)})
_NO_REPLY = "no reply"
# By name, as the libraries that we use bring three HTTP clients between them.
_CONNECTION_ERRORS = {
    "httpx": {"NetworkError", "TimeoutException", "RemoteProtocolError"},
    "requests": {"ConnectionError", "Timeout", "RetryError", "ChunkedEncodingError"},
}
_SECONDS_BEFORE_RETRIES = (1, 2, 4)
_SECONDS_TO_RETRY = 15


def find_outage(error: BaseException) -> str | None:
    """Name the sign of an outage, such as `status 503`, in an error or in one that led to it."""
    return next(filter(None, map(_find_sign, chain_of(error))), None)


def _find_sign(error: BaseException) -> str | None:
    response = getattr(error, "response", None)
    # Determined's errors, the Hub's, and W&B's.
    places = ((error, "status_code"), (response, "status_code"), (response, "http_status"))
    for holder, name in places:
        status = getattr(holder, name, None)
        if isinstance(status, int) and status in BUSY_STATUSES:
            return f"status {status}"
    if type(error) is ConnectionError:  # All that `datasets` leaves of its client's error.
        return _NO_REPLY
    for kind in type(error).__mro__:
        library = kind.__module__.partition(".")[0].rstrip("2")  # httpx2 is httpx's successor.
        if kind.__name__ in _CONNECTION_ERRORS.get(library, ()):
            return _NO_REPLY
    return None


def explain(error: BaseException, problem: str, remedy: str = "") -> UserError:
    """Return an `Outage` if the error shows one, else a plain error that ends with the remedy."""
    sign = find_outage(error)
    if sign is None:
        failure = disks.describe_failure(error) or disks.describe_denial(error)
        return Outage(failure) if failure else UserError(f"{problem} {remedy}")
    advice = f"The service is busy or away ({sign}). Run again once it is back."
    # No reply may also mean a wrong address, or a name that was meant for a local file.
    return Outage(" ".join(filter(None, [problem, advice, remedy if sign == _NO_REPLY else ""])))


@contextlib.contextmanager
def recognizing() -> Iterator[None]:
    """Turn every error that a service or a disk caused in this block into an `Outage`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Outage):
            raise
        # Our own errors explain a file that may not be read.
        is_denied = not isinstance(error, UserError) and disks.describe_denial(error)
        if not (find_outage(error) or disks.describe_failure(error) or is_denied):
            raise
        problem = str(error) if isinstance(error, UserError) else f"{first_line(error):.300}"
        raise explain(error, problem) from None


def retry(call: Callable[[], T]) -> T:
    """Call again while a service says that it is busy, unless its client has long been trying."""
    deadline = time.monotonic() + _SECONDS_TO_RETRY
    for pause in _SECONDS_BEFORE_RETRIES:
        try:
            return call()
        except Exception as error:
            if find_outage(error) in (None, _NO_REPLY) or time.monotonic() > deadline:
                raise
        time.sleep(pause)
    return call()
