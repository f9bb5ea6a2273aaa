"""Decodes pictures on threads before they are needed, in bounded memory."""

import concurrent.futures
import itertools
import os
from collections.abc import Callable, Iterable

from torch import Tensor

from determined_llm.rendering.pictures import Picture
from determined_llm.utils.libraries import release_freed_memory

_MAX_BYTES = 2**27
_MAX_PICTURES = 64
_LEAST_PICTURES = 2
_MAX_THREADS = 4
_BYTES_BETWEEN_RELEASES = 2**28


class Lookahead:
    """Runs `load` on the next few pictures of a queue. Only one thread may call its methods.

    As many pictures are ahead as would fill 128 MiB, if each were as large as the largest so far.
    """

    def __init__(self, load: Callable[[Picture], dict[str, Tensor]]) -> None:
        self._load = load
        self._queue: dict[Picture, None] = {}
        self._started: dict[Picture, concurrent.futures.Future[dict[str, Tensor]]] = {}
        self._largest_bytes = 0
        self._bytes_since_release = 0
        threads = min(_MAX_THREADS, os.cpu_count() or 1)
        self._pool = concurrent.futures.ThreadPoolExecutor(threads, "pictures")

    def expect(self, pictures: Iterable[Picture]) -> None:
        """Replace the queue. Work on a picture that is still near its front is kept."""
        self._queue = dict.fromkeys(pictures)
        self._start_front()

    def take(self, picture: Picture) -> dict[str, Tensor]:
        """Return `load(picture)`, or raise its error, whether the picture was expected or not."""
        self._queue.pop(picture, None)
        started = self._started.pop(picture, None)
        inputs = started.result() if started else self._load(picture)
        size = sum(getattr(value, "nbytes", 0) for value in inputs.values())
        self._largest_bytes = max(self._largest_bytes, size, 1)
        self._count_toward_release(size)
        self._start_front()
        return inputs

    def _count_toward_release(self, size: int) -> None:
        """Return freed pixels to the system now and then.

        Small objects settle in the holes that pixels leave in the heap, so that later pictures no
        longer fit there. The process would grow by about 0.2 MB for each picture.
        """
        self._bytes_since_release += size
        if self._bytes_since_release >= _BYTES_BETWEEN_RELEASES:
            release_freed_memory()
            self._bytes_since_release = 0

    def _start_front(self) -> None:
        fitting = _MAX_BYTES // self._largest_bytes if self._largest_bytes else 0
        count = min(max(fitting, _LEAST_PICTURES), _MAX_PICTURES)
        front = list(itertools.islice(self._queue, count))
        for picture in self._started.keys() - front:
            self._started.pop(picture).cancel()
        for picture in front:
            if picture not in self._started:
                self._started[picture] = self._pool.submit(self._load, picture)
