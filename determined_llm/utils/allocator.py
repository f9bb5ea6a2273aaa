"""How the host's memory is allocated. It must be set before torch makes a tensor."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BYTES = 2**23


def tune_allocator() -> None:
    """Large tensors go back to the system when freed, and huge pages make that cheap.

    Left alone, glibc keeps them in its heap. That is about a tenth faster, but gaps add as much
    to a job's peak. A user who prefers it sets MALLOC_MMAP_THRESHOLD_.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
        library.mallopt(_M_TRIM_THRESHOLD, 8 * _LARGE_BYTES)
