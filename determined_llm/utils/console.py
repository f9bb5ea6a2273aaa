"""Our log, which goes to stderr so that stdout holds results alone."""

import contextlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator

log = logging.getLogger("determined_llm")

# Control characters, and the halves of characters, which no terminal's encoding can hold.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Show control characters other than newline and tab as escapes, so that no terminal acts."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING and os.environ.get("RANK", "0") != "0":
            return
        label = "warning: " if record.levelno == logging.WARNING else ""
        # sys.stderr is looked up each time: progress bars and log shippers replace it.
        print(f"detllm: {label}{printable(record.getMessage())}", file=sys.stderr, flush=True)


log.addHandler(_Stderr())
log.setLevel(logging.INFO)
log.propagate = False
_warned: set[str] = set()


def warn_once(message: str, topic: str | None = None) -> None:
    """For input, which every rank reads, and more than once. Only a topic's first is shown."""
    topic = topic or message
    if topic not in _warned and os.environ.get("RANK", "0") == "0":
        _warned.add(topic)
        log.warning("%s", message)


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """For the processes that start meanwhile too."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)


def shortened(text: str, most: int = 500) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"


def print_table(rows: list[list[str]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*map(printable, rows[0]), box=None, pad_edge=False)
    for row in rows[1:]:
        table.add_row(*map(printable, row))
    Console(width=400, markup=False, emoji=False).print(table)


def quiet_libraries() -> None:
    # peft and accelerate import these wherever they are installed, and both then announce
    # things that do not concern the job. DeepSpeed does so on stdout.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    logging.getLogger("DeepSpeed").addFilter(lambda r: "Setting accelerator" not in r.getMessage())
    # peft says this at each save when the Hub is out of reach.
    warnings.filterwarnings("ignore", "Could not find a config file in", module="peft")
    # A progress bar would fill a log with one line for each redraw.
    if not sys.stderr.isatty() or os.environ.get("RANK", "0") != "0":
        import huggingface_hub.utils
        import transformers

        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
        transformers.utils.logging.disable_progress_bar()
        huggingface_hub.utils.disable_progress_bars()
