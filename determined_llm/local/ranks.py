"""Starts a trial's processes on this machine, and forwards signals to them.

A trial is one run of a job. It has one process, or "rank", for each slot (a GPU, or a share of the
CPU). The "launcher" is their parent process. torchrun is not used: it kills its workers 30 seconds
after SIGTERM, perhaps during a save.
"""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import runpy
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from determined_llm.utils.errors import EXIT_USER_ERROR, UserError
from determined_llm.utils.own_functions import end_process

_VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
LONGEST_ERROR = 4000  # A longer message could fill the pipe, and block a child's exit.
_SIGNAL_CAUSES: dict[int, str] = {
    signal.SIGKILL: ", which is also how the system ends a process when memory runs out",
    signal.SIGABRT: ", as after a failure in a library, or a wait past NCCL's `ddp_timeout`",
}


class RankDied(UserError):
    """A rank was killed or crashed. The error's `status` is the one that a shell would give."""


def describe_exit(status: int) -> str:
    """Say how a process ended, from its exit code, which is -N after signal N."""
    if status >= 0:
        return f"crashed with exit status {status}"
    number = -status
    names = {known.value: known.name for known in signal.Signals}
    name = names.get(number, f"signal {number}")
    return f"was killed by {name}{_SIGNAL_CAUSES.get(number, '')}"


def run_command(command: list[str]) -> None:
    """Run a script, or `-m MODULE`, in this process, as `python` would with these arguments."""
    while command[0] == "-u":
        command = command[1:]
    if command[0] == "-m":
        sys.argv = command[1:]
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
        return
    if not Path(command[0]).is_file():
        raise UserError(f"entrypoint: there is no script {command[0]} in {Path.cwd()}.")
    sys.argv = command
    sys.path.insert(0, str(Path(command[0]).resolve().parent))
    runpy.run_path(command[0], run_name="__main__")


def accelerator_count() -> int:
    """Return the number of GPUs or other accelerators that torch can use here."""
    import torch

    return torch.accelerator.device_count() if torch.accelerator.is_available() else 0


def process_context(accelerators: int) -> Any:
    """Return the `spawn` multiprocessing context if there are accelerators, and else `fork`.

    Forking shares our imports with a child, but an accelerator's driver does not survive a fork.
    """
    return multiprocessing.get_context("spawn" if accelerators else "fork")


def show_devices(first: int, count: int) -> None:
    """Leave visible only `count` of the visible accelerators, starting at the index `first`.

    This sets environment variables, so it acts only on processes that have not used a device yet.
    """
    for name in _VISIBLE_DEVICES:
        visible = os.environ.get(name, ",".join(map(str, range(first + count))))
        os.environ[name] = ",".join(visible.split(",")[first : first + count])


def run_ranks(command: list[str], slots: int, use_cpu: bool) -> int:
    """Run the Python command once for each slot, and return the exit status for the shell.

    With one slot and at most one device, the command runs in this process. Otherwise each rank is a
    child process, and sees only the first `slots` devices. A rank's `UserError` is raised again
    here, and a rank that crashed or was killed raises `RankDied`.
    """
    devices = 0 if use_cpu else accelerator_count()
    if 0 < devices < slots:
        raise UserError(f"The job asks for {slots} slots, and {devices} are here. Use --slots.")
    if slots == 1 and devices <= 1:
        run_command(command)
        return 0
    import torch  # Before the fork, so that the ranks need not.

    if devices:
        show_devices(0, slots)
    context = process_context(devices)
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    errors = context.SimpleQueue()
    processes = [
        context.Process(target=_rank_main, args=(command, rank, slots, port, errors))
        for rank in range(slots)
    ]
    for process in processes:
        process.start()
    # Host the rendezvous store on our loopback socket. A socket that the store opens itself would
    # listen on every interface.
    store = torch.distributed.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    with passing_signals(lambda: processes) as signals:
        failed = _first_failure(processes)
    del store
    if not errors.empty():
        raise errors.get()
    if failed is None:
        return 0
    code = processes[failed].exitcode
    status = code if code > 0 else 128 - code
    # If we sent the signal that ended the rank, do not report a crash.
    if signals and -code in (signal.SIGTERM, signal.SIGKILL):
        return int(status)
    death = RankDied(
        f"Rank {failed} of {slots} {describe_exit(code)}. The same command goes on from what was "
        "last saved."
    )
    death.status = status
    raise death


def become_child(share_of_cores: float) -> None:
    """Set up a new child process to take signals from its launcher alone, and never to outlive it.

    `share_of_cores`, from 0 to 1, is the part of the launcher's threads that torch may use here.
    """
    import torch

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The launcher passes Ctrl-C on as SIGTERM.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    threads = max(1, int(torch.get_num_threads() * share_of_cores))
    torch.set_num_threads(threads)
    os.environ["OMP_NUM_THREADS"] = str(threads)


def write_output_to(path: Path) -> None:
    """Append all further stdout and stderr of this process, and of its children, to a file."""
    with path.open("a") as stream:
        for descriptor in (1, 2):
            os.dup2(stream.fileno(), descriptor)


def _rank_main(command: list[str], rank: int, slots: int, port: int, errors: Any) -> None:
    """Run the command as one rank, and put any `UserError` into the queue `errors`."""
    become_child(share_of_cores=1 / slots)
    if slots > 1:
        os.environ.update(
            RANK=str(rank),
            LOCAL_RANK=str(rank),
            WORLD_SIZE=str(slots),
            LOCAL_WORLD_SIZE=str(slots),
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=str(port),
            TORCHELASTIC_USE_AGENT_STORE="True",
        )
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    try:
        run_command(command)
    except UserError as error:
        errors.put(type(error)(str(error)[:LONGEST_ERROR]))
        sys.exit(EXIT_USER_ERROR)


def _end_with_launcher() -> None:
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    end_process(1)


@contextlib.contextmanager
def passing_signals(children: Callable[[], list[multiprocessing.Process]]) -> Iterator[list[int]]:
    """Pass SIGTERM and Ctrl-C on to the children as a request to pause. A second Ctrl-C kills them.

    `children` returns the processes that run at that moment. The list that is yielded grows by
    each signal received. Children that are still alive when the block ends are killed.
    """
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        is_second_interrupt = number == signal.SIGINT and number in received
        received.append(number)
        for process in children():
            if is_second_interrupt:
                process.kill()
            else:
                process.terminate()

    previous = {
        number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield received
    finally:
        for process in children():  # After a failure, the others would wait for ever.
            process.kill()
            process.join()
        for number, handler in previous.items():
            signal.signal(number, handler)


def _first_failure(processes: list[multiprocessing.Process]) -> int | None:
    """Wait for the ranks. Return the first rank that fails, or None if all succeed."""
    while True:
        codes = [process.exitcode for process in processes]
        failures = [(code, rank) for rank, code in enumerate(codes) if code]
        if failures:
            # Pick the lowest exit code. A rank that a signal killed has a negative code, and is the
            # likelier cause.
            _, rank = min(failures)
            return rank
        if None not in codes:
            return None
        running = [processes[rank].sentinel for rank, code in enumerate(codes) if code is None]
        multiprocessing.connection.wait(running, timeout=1)
