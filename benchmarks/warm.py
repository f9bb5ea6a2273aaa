"""Imports the libraries once, and forks a new process for each run that `measure_work` asks for.

The product and its peers each have such a parent, so neither gets the other's imports or allocator
settings. A request is a line of JSON on stdin, and its answer is a line of JSON on stdout. Another
environment's Python may run this module, so for peers it imports nothing of the product.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import sys
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

from benchmarks import clock

_FOR_ALL = (
    "peft",
    "transformers.trainer",
    "transformers.models.llama.modeling_llama",
    "transformers.models.mistral.modeling_mistral",
)
_FOR_US = ("determined_llm.cli", "determined_llm.tasks.train", "determined_llm.tasks.infer")
# A run would import these by itself if they are installed: peft the first, accelerate the second.
_OPTIONAL_FOR_US = ("bitsandbytes",)
_OPTIONAL_FOR_PEERS = ("bitsandbytes", "deepspeed", "trl.trainer.sft_trainer")


def _import_libraries(is_ours: bool) -> None:
    if is_ours:
        from determined_llm.utils.libraries import quiet_libraries, tune_allocator

        tune_allocator()  # As `detllm` does, before torch makes a tensor.
        quiet_libraries()
    for name in _FOR_ALL + (_FOR_US if is_ours else ()):
        importlib.import_module(name)
    for name in _OPTIONAL_FOR_US if is_ours else _OPTIONAL_FOR_PEERS:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    clock.time_trainers()
    if is_ours:
        clock.time_our_engine()


def _run_in_child(request: dict[str, Any], is_ours: bool, is_warm: bool) -> NoReturn:
    """Run the request's `-m MODULE ...`, store its output and its work's time, and exit."""
    folder = Path(request["folder"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.stdout = os.fdopen(1, "w", closefd=False)
    clock.CLOCK.limit = request["limit"]
    sys.argv = request["arguments"][1:]
    status = 0
    try:
        if not is_warm:
            _import_libraries(is_ours)
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        if ending.code:
            status = 1
            print(f"It exited with {ending.code}.", file=sys.stderr)
    except BaseException:
        status = 1
        traceback.print_exc()
    (folder / "work").write_text(json.dumps(clock.CLOCK.marks))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def main(side: str) -> None:
    """Serve requests until stdin is closed. `side` is "ours" or "peers"."""
    # Keep stdout for the answers, since libraries print while they are imported.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    is_ours = side == "ours"
    # With several GPUs in sight, either side would leave the process that has the clock.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    # Some imports start CUDA, which does not survive a fork. So with a GPU each child imports.
    is_warm = not Path("/dev/nvidiactl").exists()
    if is_warm:
        _import_libraries(is_ours)
        gc.freeze()
    for line in sys.stdin:
        sys.stdout.flush()
        started = time.perf_counter()
        child = os.fork()
        if not child:
            _run_in_child(json.loads(line), is_ours, is_warm)
        _, status, usage = os.wait4(child, 0)
        answer = {
            "status": os.waitstatus_to_exitcode(status),
            "seconds": time.perf_counter() - started,
            "peak_gb": usage.ru_maxrss * 1024 / 1e9,
        }
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main(sys.argv[1])
