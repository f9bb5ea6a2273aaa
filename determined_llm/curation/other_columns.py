"""Sorts the columns of a row that have no role into those that may be content, and the rest.

A prompt template or a reward may read any column. So only a name that plainly says where a row came
from, or how long it is, shows that a column is no content.
"""

import functools
import re

import xxhash

from determined_llm.data.reading.layouts import ID_COLUMN, ReadRow
from determined_llm.data.reading.rows import fold, normal_name

_IDENTIFIERS = rf"{ID_COLUMN}|unnamed:_\d+|"  # The last is a column without a heading.
_ORIGINS = r"(.*_)?(url|source)|meta(data)?|(file_?)?path|file_?name|dump"
_TIMES = r"(.*_)?(date|time|timestamp)|(created|updated|added)(_at)?"
_MEASURES = r"(prompt|completion|total|num)_tokens|(token|word)_count|language_score"
_BOOKKEEPING = re.compile("|".join([_IDENTIFIERS, _ORIGINS, _TIMES, _MEASURES]))


@functools.lru_cache(1024)
def may_be_content(column: str) -> bool:
    """Return whether two rows that differ in a column of this name may be two examples."""
    return not _BOOKKEEPING.fullmatch(normal_name(column))


def content_digests(read: ReadRow) -> dict[str, int]:
    """Return a hash of each filled column that has no role and may be content, by `normal_name`.

    Case and spacing do not change a hash.
    """
    digests = {}
    for name in filter(may_be_content, read.unused):
        text = fold(str(read.row.fields[name]))
        if text:
            encoded = text.encode(errors="surrogatepass")
            digests[normal_name(name)] = xxhash.xxh3_64_intdigest(encoded)
    return digests
