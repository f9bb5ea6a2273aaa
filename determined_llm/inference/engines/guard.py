"""Runs a server, and kills all its processes when the parent job exits, even if the job is killed.

This is a script, whose arguments are the server's command. Its standard input is a pipe from the
job. The operating system closes that pipe however the job ends, which is the signal to stop.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable

_SECONDS_TO_END = 10


def main(command: list[str]) -> None:
    """Run the server until it ends, standard input closes or SIGTERM comes. Then kill its group."""
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    must_end = threading.Event()

    def end_after(wait: Callable[[], object]) -> None:
        wait()
        must_end.set()

    def wait_for_the_job_to_go() -> None:
        os.read(0, 1)  # The job writes nothing, so this returns only when the pipe closes.

    signal.signal(signal.SIGTERM, lambda *_: must_end.set())
    for wait in (wait_for_the_job_to_go, server.wait):
        threading.Thread(target=end_after, args=[wait], daemon=True).start()
    must_end.wait()
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(server.pid, signal.SIGTERM)
        server.wait(_SECONDS_TO_END)
    with contextlib.suppress(ProcessLookupError):  # The server's workers may outlive it.
        os.killpg(server.pid, signal.SIGKILL)
    server.wait()


if __name__ == "__main__":
    main(sys.argv[1:])
