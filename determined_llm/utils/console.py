"""What the user sees: our log, which goes to stderr, and tables of results, which go to stdout."""

import contextlib
import itertools
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence

log = logging.getLogger("determined_llm")
"""The package's logger. It shows warnings and errors on every rank, and info on rank 0 only."""

TABLE_WIDTH = 100
"""No line of a table takes more than this many columns of the terminal."""
_COLUMN_GAP = 2
# Control characters, and lone surrogates, which a terminal's encoding cannot represent.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape control characters except newline and tab, so that a terminal cannot act on them."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def shortened(text: str, most: int = 500) -> str:
    """Return the text, with `…` in place of its middle if it has over `most` characters."""
    return text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING and not _is_first_rank():
            return
        label = "warning: " if record.levelno == logging.WARNING else ""
        # sys.stderr is looked up each time: progress bars and log shippers replace it.
        print(f"detllm: {label}{printable(record.getMessage())}", file=sys.stderr, flush=True)


log.addHandler(_StderrHandler())
log.setLevel(logging.INFO)
log.propagate = False
_warned: set[str] = set()


def warn_once(message: str, topic: str | None = None) -> None:
    """Log a warning on rank 0 only, unless this process has warned of the same `topic` before.

    The topic is by default the message. This suits warnings about input, since every rank reads the
    input, often several times.
    """
    topic = topic or message
    if topic not in _warned and _is_first_rank():
        _warned.add(topic)
        log.warning("%s", message)


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Send to stderr all that a block prints to stdout, also from processes that it starts."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print a table, whose first row holds the headings, within `TABLE_WIDTH`. No value is cut off.

    A table that is too wide is printed in parts, each of which repeats the first column. If some
    column does not fit even beside the first, each row becomes a block of `heading: value` lines.
    """
    from rich.console import Console
    from rich.table import Table

    console = Console(width=TABLE_WIDTH, markup=False, emoji=False, highlight=False)
    columns = []
    for column in itertools.zip_longest(*rows, fillvalue=""):
        columns.append([printable(cell).expandtabs() for cell in column])
    if not columns:
        return
    parts = _split_to_fit(columns)
    if parts is None:
        console.print(_stacked(columns), overflow="fold")
        return
    for number, part in enumerate(parts):
        if number:
            console.print()
        headings, *body = zip(*part, strict=True)
        table = Table(*headings, box=None, pad_edge=False)
        for row in body:
            if number == 0 or any(row[1:]):  # A later part skips the rows that it has nothing for.
                table.add_row(*row)
        console.print(table)


def _split_to_fit(columns: list[list[str]]) -> list[list[list[str]]] | None:
    """Split the columns into groups that fit `TABLE_WIDTH`, each led by the first column.

    Return None if some column is too wide even then.
    """
    first, *others = columns
    parts = [[first]]
    for column in others:
        if _width_of([*parts[-1], column]) > TABLE_WIDTH:
            parts.append([first])
        parts[-1].append(column)
    return parts if all(_width_of(part) <= TABLE_WIDTH for part in parts) else None


def _width_of(columns: list[list[str]]) -> int:
    """Return the width of these columns side by side, where a character such as 漢 counts twice."""
    from rich.cells import cell_len

    width = _COLUMN_GAP * (len(columns) - 1)
    for column in columns:
        lines = "\n".join(column).split("\n")
        width += max(1, *map(cell_len, lines))  # rich gives an empty column some room too.
    return width


def _stacked(columns: list[list[str]]) -> str:
    """Return one block of `heading: value` lines for each row. An empty cell gets no line."""
    headings, *body = zip(*columns, strict=True)
    blocks = []
    for row in body:
        lines = []
        for heading, value in zip(headings, row, strict=True):
            if value:
                lines.append(f"{heading}: {value}" if heading else value)
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)
