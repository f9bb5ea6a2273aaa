"""Runs a server, and ends all its processes once the job has gone, however that went.

It is a script of its own. The job holds the other end of its standard input, which even a kill
closes.
"""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import threading

_SECONDS_TO_END = 10


def main(command: list[str]) -> None:
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    ends = threading.Event()

    def watch(wait: "functools.partial[object]") -> None:
        wait()
        ends.set()

    signal.signal(signal.SIGTERM, lambda *_: ends.set())
    for wait in (functools.partial(os.read, 0, 1), functools.partial(server.wait)):
        threading.Thread(target=watch, args=[wait], daemon=True).start()
    ends.wait()
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(server.pid, signal.SIGTERM)
        server.wait(_SECONDS_TO_END)
    with contextlib.suppress(ProcessLookupError):  # Its workers may outlive it.
        os.killpg(server.pid, signal.SIGKILL)
    server.wait()


if __name__ == "__main__":
    main(sys.argv[1:])
