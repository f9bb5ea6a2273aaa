"""Checks for optional libraries, and sets up the libraries that every job uses."""

import ctypes
import importlib.metadata
import importlib.util
import logging
import os
import platform
import shlex
import sys
import warnings

from determined_llm.utils.errors import UserError

EXTRAS = {
    "bitsandbytes": "quantization",
    "deepspeed": "deepspeed",
    "dvc": "dvc",
    "evaluate": "evaluation",
    "lm_eval": "evaluation",
    "sentencepiece": "gguf",
    "torchao": "fp8",
    "wandb": "wandb",
}
"""For each optional module, the extra of this package that installs it."""

# The numbers of two of `mallopt`'s parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGE_BYTES = 2**23


def require(module: str, needed_by: str) -> None:
    """Raise `UserError`, with the command that installs it, if a module of `EXTRAS` is missing.

    `needed_by` begins the message, and is usually the key of the setting that needs the module.
    """
    if importlib.util.find_spec(module) is None:
        command = shlex.join(["pip", "install", *_requirements(module)])
        raise UserError(
            f"{needed_by}: it needs the extra `{EXTRAS[module]}`. Run `{command}` here. "
            "A cluster's containers install it from requirements.txt."
        )


def _requirements(module: str) -> list[str]:
    """Return the requirements that make up the module's extra.

    Given `determined-llm[EXTRA]` instead, pip might look in an index that lacks this package.
    """
    try:
        listed = importlib.metadata.requires("determined-llm") or []
    except importlib.metadata.PackageNotFoundError:  # A container runs the uploaded files.
        listed = []
    marker = f"; extra == '{EXTRAS[module]}'"
    return [line.removesuffix(marker) for line in listed if line.endswith(marker)] or [module]


def quiet_libraries() -> None:
    """Hide other libraries' notices that do not concern a job, and progress bars in logs."""
    # peft and accelerate import these wherever they are installed, and both then announce
    # things that do not concern the job. DeepSpeed does so on stdout.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    logging.getLogger("DeepSpeed").addFilter(
        lambda record: "Setting accelerator" not in record.getMessage()
    )
    # peft says this at each save when the Hub is out of reach.
    warnings.filterwarnings("ignore", "Could not find a config file in", module="peft")
    # A progress bar would fill a log with one line for each redraw.
    if not sys.stderr.isatty() or os.environ.get("RANK", "0") != "0":
        import huggingface_hub.utils
        import transformers

        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
        transformers.utils.logging.disable_progress_bar()
        huggingface_hub.utils.disable_progress_bars()


def tune_allocator() -> None:
    """Make glibc give large tensors back to the system when they are freed.

    Call it before torch makes a tensor. Huge pages make the giving back cheap. Left alone, glibc
    keeps freed tensors in its heap. That is about a tenth faster, but gaps add as much to a job's
    peak. A user who prefers it sets MALLOC_MMAP_THRESHOLD_.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        glibc = ctypes.CDLL(None)
        glibc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
        glibc.mallopt(_M_TRIM_THRESHOLD, 8 * _LARGE_BYTES)
