"""Reads the pictures of the next rows on several threads, since a bucket is slow to answer."""

import collections
import concurrent.futures
import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from determined_llm.data.pictures import written
from determined_llm.data.pictures.rows import read_value
from determined_llm.data.reading.rows import Row
from determined_llm.utils.errors import UserError

T = TypeVar("T")

_THREADS = 8
_ROWS_AHEAD = 16


def with_pictures_read(items: Iterable[T], columns: Mapping[Any, str] | None) -> Iterator[T | Row]:
    """Yield the items in order, with `Row.pictures` filled in. Other items pass unchanged.

    A picture that cannot be read is left out, so that its error is raised when its row is read.
    """
    waiting: collections.deque[Any] = collections.deque()

    def oldest() -> Any:
        item = waiting.popleft()
        return item.result() if isinstance(item, concurrent.futures.Future) else item

    with concurrent.futures.ThreadPoolExecutor(_THREADS) as threads:
        for item in items:
            if isinstance(item, Row) and (values := written.values_of(item, columns)):
                waiting.append(threads.submit(_with_pictures, item, values))
            else:
                waiting.append(item)
            if len(waiting) > _ROWS_AHEAD:
                yield oldest()
        while waiting:
            yield oldest()


def _with_pictures(row: Row, values: list[str | bytes]) -> Row:
    pictures = {}
    for value in dict.fromkeys(values):
        with contextlib.suppress(UserError):
            pictures[value] = read_value(value, row)
    return row._replace(pictures=pictures)
