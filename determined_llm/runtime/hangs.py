"""Finds out which rank hung or died when a collective call fails.

torch's error does not say which rank was missing. So each rank that gets such an error registers
itself in the launcher's key-value store (a `TCPStore`). The ranks that do not register are the
cause.
"""

import contextlib
import datetime
import os
import re
import signal
import threading
import time
from collections.abc import Iterator

from determined_llm.runtime.launch import Ranks
from determined_llm.utils.errors import Outage

_SECONDS_TO_ANSWER = 2
_TIMED_OUT = re.compile(r"Timed out waiting \d+ms|Timed out after \d+ seconds|wait timeout after")
_DISCONNECTED = re.compile(r"gloo.*(by peer|Broken pipe|timeout caused pair closure)", re.DOTALL)


class MissingRank(Outage):
    """A rank hung or vanished. Its machine may be at fault, so a cluster restarts the trial."""


class _WaitedTooLong(RuntimeError):
    """A wait under `waiting_at_most` ran out of time."""


@contextlib.contextmanager
def waiting_at_most(seconds: float | None) -> Iterator[None]:
    """Interrupt a block after `seconds`, with an error that `missing_rank` takes for a timeout.

    Use it around a wait that has no timeout of its own. It relies on SIGALRM, so no limit applies
    if `seconds` is None, if this is not the main thread, or if the user's script handles SIGALRM
    itself.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if seconds is None or not is_main or signal.getsignal(signal.SIGALRM) != signal.SIG_DFL:
        yield
        return

    def interrupt(*_: object) -> None:
        raise _WaitedTooLong

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)


def missing_rank(error: BaseException | None, ranks: Ranks) -> MissingRank | None:
    """Return an error that names the missing ranks, if `error` came from waiting for other ranks.

    For any other error, return None. Every rank that failed calls it, and waits two seconds for the
    others to do so.
    """
    if ranks.size == 1 or not isinstance(error, RuntimeError):
        return None
    timed_out = isinstance(error, _WaitedTooLong) or bool(_TIMED_OUT.search(str(error)))
    if not (timed_out or _DISCONNECTED.search(str(error))):
        return None
    absent, any_timed_out = _find_absent_ranks(ranks, timed_out=timed_out)
    culprit = f"Rank {' and rank '.join(map(str, absent))}" if absent else "A rank"
    if any_timed_out:
        return MissingRank(
            f"{culprit} of {ranks.size} hung: the others waited for it for longer than "
            "`ddp_timeout`. Look for code that blocks, as in a reward or a metric, or raise "
            "`training.ddp_timeout`. The run goes on from its last checkpoint."
        )
    return MissingRank(
        f"{culprit} of {ranks.size} has died: the others lost their connection to it. It crashed, "
        "or was killed, as when memory runs out. The run goes on from its last checkpoint."
    )


def _find_absent_ranks(ranks: Ranks, *, timed_out: bool) -> tuple[list[int], bool]:
    """Return the ranks that do not answer, and whether the wait of any rank ran out of time."""
    from torch.distributed import DistError, TCPStore

    address = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    try:
        store = TCPStore(address, port, timeout=datetime.timedelta(seconds=_SECONDS_TO_ANSWER))
        store.set(f"detllm/present/{ranks.rank}", "")
        store.add("detllm/timeouts", int(timed_out))
        time.sleep(_SECONDS_TO_ANSWER)
        absent = [n for n in range(ranks.size) if not store.check([f"detllm/present/{n}"])]
        timeouts = store.add("detllm/timeouts", 0)  # Adding 0 reads the counter.
        return absent, timeouts > 0
    except DistError:  # The store is unreachable, as it ran on the machine that died.
        return [], timed_out
