"""Checks for optional libraries, and sets up the libraries that every job uses."""

import contextlib
import ctypes
import importlib.metadata
import importlib.util
import logging
import os
import platform
import re
import shlex
import sys
import warnings
from collections.abc import Iterator

from determined_llm.utils.errors import UserError

EXTRAS = {
    "bitsandbytes": "quantization",
    "deepspeed": "deepspeed",
    "dvc": "dvc",
    "evaluate": "evaluation",
    "lm_eval": "evaluation",
    "num2words": "vision",
    "sentencepiece": "gguf",
    "torchao": "fp8",
    "torchvision": "vision",
    "wandb": "wandb",
}
"""For each optional module, the extra of this package that installs it."""

VISION_MODULES = ("torchvision", "num2words")
"""The modules that the processors of some vision-language models import."""

# torch 2.N goes with torchvision 0.(N + 15).
_TORCHVISION_MINOR_OFFSET = 15
# The numbers of two of `mallopt`'s parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGE_BYTES = 2**23
# The modules that `require` was asked for, in each open block of `deferring_extras`.
_deferred: list[set[str]] = []


@contextlib.contextmanager
def deferring_extras() -> Iterator[set[str]]:
    """Make `require` add its module to the yielded set, and not refuse a missing one.

    Use it to examine a job that will run in another container, or once its needs are installed.
    """
    _deferred.append(set())
    try:
        yield _deferred[-1]
    finally:
        _deferred.pop()


def is_deferred(module: str) -> bool:
    """Return whether the module is missing within `deferring_extras`.

    A check that imports the module must then be left to the job's own container.
    """
    return bool(_deferred) and importlib.util.find_spec(module) is None


def require(module: str, needed_by: str) -> None:
    """Raise `UserError`, with the command that installs it, if a module of `EXTRAS` is missing.

    `needed_by` begins the message, and is usually the key of the setting that needs the module.
    """
    if _deferred:
        _deferred[-1].add(module)
    elif importlib.util.find_spec(module) is None:
        command = shlex.join(["pip", "install", *_requirements(module)])
        raise UserError(
            f"{needed_by}: it needs the extra `{EXTRAS[module]}`. Run `{command}` here. "
            "A cluster's containers install it from requirements.txt."
        )


def _requirements(module: str) -> list[str]:
    """Return the requirements that make up the module's extra.

    They are listed one by one because, given `determined-llm[EXTRA]`, pip might look in an index
    that lacks this package.
    """
    try:
        listed = importlib.metadata.requires("determined-llm") or []
    except importlib.metadata.PackageNotFoundError:  # A container runs the uploaded files.
        listed = []
    marker = f"; extra == '{EXTRAS[module]}'"
    return [line.removesuffix(marker) for line in listed if line.endswith(marker)] or [module]


@contextlib.contextmanager
def needing_vision_extra(model: str) -> Iterator[None]:
    """Raise `UserError` if the block fails to load `model`'s processor for lack of a library.

    Only transformers knows which families need which library, so its error is translated.
    """
    try:
        yield
    except (ImportError, ValueError) as error:
        missing = [name for name in VISION_MODULES if importlib.util.find_spec(name) is None]
        named = [name for name in missing if name in str(error).lower()]
        if not named:
            raise
        raise UserError(
            f"The processor of {model} needs {named[0]} to read pictures. "
            f"{_vision_install_advice(missing)} On a cluster, use an image that has it, or give "
            "the job an `images` section, for which containers install it from requirements.txt."
        ) from None


def _vision_install_advice(missing: list[str]) -> str:
    """Return a sentence with the command that installs these modules, and keeps today's torch."""
    if "torchvision" not in missing:
        return f"Run `{shlex.join(['pip', 'install', *missing])}` here."
    torch = importlib.metadata.version("torch")
    _, minor, patch = re.findall(r"\d+", torch)[:3]
    torchvision = f"torchvision==0.{int(minor) + _TORCHVISION_MINOR_OFFSET}.{patch}"
    _, _, build = torch.partition("+")
    if build:
        torchvision += f"+{build}"
    others = [name for name in missing if name != "torchvision"]
    # With torch pinned, pip fails if the two do not match, and does not replace torch.
    command = shlex.join(["pip", "install", f"torch=={torch}", torchvision, *others])
    where = ", with the index that your torch came from added" if build else ""
    return f"Run `{command}` here{where}."


def quiet_libraries() -> None:
    """Hide other libraries' notices that do not concern a job, and progress bars in logs."""
    # Silence the import-time notices of bitsandbytes and DeepSpeed (which logs to stdout). peft and
    # accelerate import them whenever they are installed, even if the job uses neither.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    logging.getLogger("DeepSpeed").addFilter(
        lambda record: "Setting accelerator" not in record.getMessage()
    )
    # peft says this at each save when the Hub is out of reach.
    warnings.filterwarnings("ignore", "Could not find a config file in", module="peft")
    # Show progress bars only on rank 0's terminal. In a log, each redraw would add a line.
    if not sys.stderr.isatty() or os.environ.get("RANK", "0") != "0":
        import huggingface_hub.utils
        import transformers

        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
        transformers.utils.logging.disable_progress_bar()
        huggingface_hub.utils.disable_progress_bars()


def tune_allocator() -> None:
    """Make glibc give large tensors back to the system when they are freed.

    Call it before torch makes a tensor. Allocations of 8 MiB or more then use mmap, and transparent
    huge pages keep that cheap. By default glibc keeps freed tensors in its heap, which is about 10%
    faster, but fragmentation adds about 10% to a job's peak memory. If the user has set
    MALLOC_MMAP_THRESHOLD_, this function does nothing.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        glibc = ctypes.CDLL(None)
        glibc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
        glibc.mallopt(_M_TRIM_THRESHOLD, 8 * _LARGE_BYTES)


def release_freed_memory() -> None:
    """Make glibc give the system the free pages inside its heap, and not only those at its end."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
