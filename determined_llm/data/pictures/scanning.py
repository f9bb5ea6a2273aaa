"""Lists the pictures that a source's rows refer to, without reading the rows as chats."""

import itertools
from collections.abc import Collection, Iterator

from determined_llm.data.pictures import written
from determined_llm.data.reading.rows import Row, normal_name
from determined_llm.data.reading.sources import OpenSource

# A table's header, or a JSON document's row, is known by one of these or by a column of the job.
_TELLING_COLUMNS = (
    *written.USUAL_COLUMNS, "messages", "conversations", "conversation", "prompt", "instruction",
    "question", "chosen", "custom_id",
)  # fmt: skip


def picture_values(
    opened: OpenSource, most_rows: int | None = None
) -> Iterator[tuple[Row, str | bytes]]:
    """Yield each picture's value, as `written` defines it, with its row.

    All rows count, up to `most_rows`, also those that the source's `fraction` leaves out.
    """
    columns = opened.source.columns or {}
    telling = {*_TELLING_COLUMNS}
    for name in map(normal_name, written.named_columns(columns)):
        telling |= {name, name.partition(".")[0]}

    def is_header(names: Collection[str]) -> bool:
        return not telling.isdisjoint(map(normal_name, names))

    for row in itertools.islice(opened.all_rows(is_header), most_rows):
        for value in written.values_of(row, columns):
            yield row, value


def picture_files(opened: OpenSource) -> Iterator[str]:
    """Yield the absolute path or URL of each picture that is a file. One may come several times."""
    for row, value in picture_values(opened):
        if isinstance(value, str) and not written.is_inline(value):
            yield written.address_of(value, row.file)
