"""The `detllm` command.

`running`, `curating`, `using`, `inspecting` and `tokenizers` each define a group of commands, with
the shared parts in `options` and `flags`. The other modules do the work of single commands. A
command imports what it needs only when it runs, so that --help is quick.
"""

import io
import os
import sys
from typing import Annotated

import typer

from determined_llm.cli import curating, inspecting, running, tokenizers, using
from determined_llm.cli.options import CommandGroup
from determined_llm.utils import outages
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError
from determined_llm.utils.libraries import tune_allocator
from determined_llm.utils.version import __version__

app = typer.Typer(
    cls=CommandGroup,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="To begin: detllm init work --data rows.csv && cd work && detllm run const.yaml",
)
for commands in (running, curating, using, inspecting):
    app.add_typer(commands.app)
app.add_typer(tokenizers.app, name="tokenizer", rich_help_panel=running.PANEL)


def _show_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Train language models from one YAML file, on a Determined cluster or on this machine."""


def main() -> None:
    """Run the command line. A `UserError` is shown as a message, without a traceback."""
    tune_allocator()
    # Escape the characters that stdout's encoding lacks, instead of failing on them.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with outages.recognizing():
            app(prog_name="detllm")
    except UserError as error:
        log.error("error: %s", error)
        sys.exit(error.status)
    # The reader, such as `head`, closed the pipe. Discard any further output.
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
