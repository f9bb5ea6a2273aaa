"""Starts a trial's processes on this machine, and owns their signals.

torchrun is not used: it kills its workers 30 seconds after SIGTERM, perhaps during a save.
"""

import multiprocessing
import multiprocessing.connection
import os
import runpy
import signal
import socket
import sys
import threading
from pathlib import Path
from typing import Any

from determined_llm.errors import EXIT_USER_ERROR, UserError

_VISIBLE_DEVICES = {"cuda": "CUDA_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK"}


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


def run_ranks(command: list[str], slots: int, use_cpu: bool) -> int:
    """Run the command once for each slot, and return the exit status."""
    import torch

    accelerator = None if use_cpu else torch.accelerator.current_accelerator(check_available=True)
    devices = torch.accelerator.device_count() if accelerator else 0
    if accelerator and slots > devices:
        raise UserError(f"The job asks for {slots} slots, and {devices} are here. Use --slots.")
    if slots == 1 and devices <= 1:
        run_command(command)
        return 0
    if accelerator and accelerator.type in _VISIBLE_DEVICES:
        name = _VISIBLE_DEVICES[accelerator.type]
        visible = os.environ.get(name, ",".join(map(str, range(devices))))
        os.environ[name] = ",".join(visible.split(",")[:slots])

    # Forking shares our imports with the ranks, but an accelerator's driver does not survive it.
    context: Any = multiprocessing.get_context("spawn" if accelerator else "fork")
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
    status = _supervise(processes)
    del store
    if not mistakes.empty():
        raise UserError(mistakes.get())
    return status


def _rank(command: list[str], rank: int, slots: int, port: int, mistakes: Any) -> None:
    import torch

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The launcher passes Ctrl-C on as SIGTERM.
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    if slots > 1:
        threads = os.environ.get("OMP_NUM_THREADS") or max(1, torch.get_num_threads() // slots)
        torch.set_num_threads(int(threads))
        os.environ.update(
            RANK=str(rank),
            LOCAL_RANK=str(rank),
            WORLD_SIZE=str(slots),
            LOCAL_WORLD_SIZE=str(slots),
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=str(port),
            TORCHELASTIC_USE_AGENT_STORE="True",
            OMP_NUM_THREADS=str(threads),
        )
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    try:
        run_command(command)
    except UserError as error:
        mistakes.put(str(error)[:4000])  # Short enough that a full pipe cannot block the exit.
        sys.exit(EXIT_USER_ERROR)


def _end_with_launcher() -> None:
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    os._exit(1)


def _supervise(processes: list[Any]) -> int:
    received: list[int] = []

    def pass_on(number: int, _: Any) -> None:
        insists = number == signal.SIGINT and number in received
        received.append(number)
        for process in processes:
            process.kill() if insists else process.terminate()

    previous = {
        number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        while True:
            running = [process for process in processes if process.exitcode is None]
            if failed := next((process.exitcode for process in processes if process.exitcode), 0):
                return int(failed if failed > 0 else 128 - failed)
            if not running:
                return 0
            multiprocessing.connection.wait([process.sentinel for process in running], timeout=1)
    finally:
        for process in processes:  # The others would wait for the failed rank for ever.
            process.kill()
            process.join()
        for number, handler in previous.items():
            signal.signal(number, handler)
