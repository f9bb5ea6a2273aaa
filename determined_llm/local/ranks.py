"""Starts a trial's processes on this machine, and owns their signals.

torchrun is not used: it kills its workers 30 seconds after SIGTERM, perhaps during a save.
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


class RankDied(UserError):
    """A rank was killed or crashed. The error's `status` is the one that a shell would give."""


def describe_exit(status: int) -> str:
    """Say how a process ended, from its exit code. That is negative after a signal."""
    if status >= 0:
        return f"crashed with exit status {status}"
    causes = {
        signal.SIGKILL: ", which is also how the system ends a process when memory runs out",
        signal.SIGABRT: ", as after a failure in a library, or a wait past NCCL's `ddp_timeout`",
    }
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}{causes.get(-status, '')}"  # type: ignore[call-overload]


def run_command(command: list[str]) -> None:
    """What `python COMMAND` does, in this process."""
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
    import torch

    return torch.accelerator.device_count() if torch.accelerator.is_available() else 0


def process_context(accelerators: int) -> Any:
    """Forking shares our imports with a child, but an accelerator's driver does not survive it."""
    return multiprocessing.get_context("spawn" if accelerators else "fork")


def show_devices(first: int, count: int) -> None:
    """Leave only these accelerators visible. It acts on processes that have not used one yet."""
    for name in _VISIBLE_DEVICES:
        visible = os.environ.get(name, ",".join(map(str, range(first + count))))
        os.environ[name] = ",".join(visible.split(",")[first : first + count])


def run_ranks(command: list[str], slots: int, use_cpu: bool) -> int:
    """Run the command once for each slot, and return the exit status. A rank's failure raises."""
    import torch

    devices = 0 if use_cpu else accelerator_count()
    if 0 < devices < slots:
        raise UserError(f"The job asks for {slots} slots, and {devices} are here. Use --slots.")
    if slots == 1 and devices <= 1:
        run_command(command)
        return 0
    if devices:
        show_devices(0, slots)
    context = process_context(devices)
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    mistakes = context.SimpleQueue()
    processes = [
        context.Process(target=_rank, args=(command, rank, slots, port, mistakes))
        for rank in range(slots)
    ]
    for process in processes:
        process.start()
    # Served from our socket, since torch's own would listen on every interface.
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
    if not mistakes.empty():
        raise mistakes.get()
    if failed is None:
        return 0
    code = processes[failed].exitcode
    status = code if code > 0 else 128 - code
    if signals and -code in (signal.SIGTERM, signal.SIGKILL):  # We passed that on ourselves.
        return int(status)
    death = RankDied(
        f"Rank {failed} of {slots} {describe_exit(code)}. The same command goes on from what was "
        "last saved."
    )
    death.status = status
    raise death


def become_child(share_of_cores: float) -> None:
    """Take signals from the launcher alone, and never outlive it."""
    import torch

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The launcher passes Ctrl-C on as SIGTERM.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    threads = max(1, int(torch.get_num_threads() * share_of_cores))
    torch.set_num_threads(threads)
    os.environ["OMP_NUM_THREADS"] = str(threads)


def write_output_to(path: Path) -> None:
    with path.open("a") as stream:
        for descriptor in (1, 2):
            os.dup2(stream.fileno(), descriptor)


def _rank(command: list[str], rank: int, slots: int, port: int, mistakes: Any) -> None:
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
        mistakes.put(type(error)(str(error)[:4000]))  # Short, so that no pipe blocks the exit.
        sys.exit(EXIT_USER_ERROR)


def _end_with_launcher() -> None:
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    end_process(1)


@contextlib.contextmanager
def passing_signals(children: Callable[[], list[multiprocessing.Process]]) -> Iterator[list[int]]:
    """A signal asks the children to pause, and a second Ctrl-C kills them. Yields a record."""
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        insists = number == signal.SIGINT and number in received
        received.append(number)
        for process in children():
            if insists:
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
    """Wait until a rank fails, and return it, or until all have ended well."""
    while True:
        codes = [process.exitcode for process in processes]
        if failures := [(code, rank) for rank, code in enumerate(codes) if code]:
            return min(failures)[1]  # A rank that a signal ended is the likelier cause.
        if None not in codes:
            return None
        running = [p.sentinel for p, code in zip(processes, codes, strict=True) if code is None]
        multiprocessing.connection.wait(running, timeout=1)
