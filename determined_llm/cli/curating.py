"""The command `curate`, which builds a job from its flags, as the commands in `using` do."""

from typing import Annotated

import typer

from determined_llm.cli import options, using
from determined_llm.cli.flags import FlagJob
from determined_llm.cli.options import Columns, Overrides, option
from determined_llm.cli.running import PANEL
from determined_llm.utils.errors import UserError

app = typer.Typer()


@options.command(
    app, PANEL, "detllm curate --input raw.jsonl --output clean.jsonl --exclude test.jsonl"
)
def curate(
    source: Annotated[str, option("FILE", "Chats, pairs, prompts or texts.", "--input")],
    output: Annotated[str | None, option("FILE", "The .jsonl file for the kept rows.")] = None,
    exclude: Annotated[list[str] | None, option("FILE", "A test set to keep out.")] = None,
    duplicates: Annotated[str | None, option("KIND", "near (the default), exact or keep.")] = None,
    filters: Annotated[
        list[str] | None, option("FILE.py:NAME", "It returns True to keep a row.", "--filter")
    ] = None,
    columns: Columns = None,
    prompt_template: Annotated[
        str | None, option("TEXT", "How training makes a prompt from the columns.")
    ] = None,
    model: Annotated[
        str | None, option("MODEL", "A model that writes the replies.", "--model")
    ] = None,
    max_new_tokens: using.MaxNewTokens = None,
    temperature: using.Temperature = None,
    system: using.System = None,
    slots: using.Slots = 1,
    cluster: using.Cluster = False,
    overrides: Overrides = None,
) -> None:
    """Drop copies, leaks and junk from rows. Ctrl-C pauses; the same command resumes."""
    if not (output or cluster):
        raise UserError("--output: name the file to write, such as clean.jsonl.")
    job = FlagJob(
        "curate", input=source, column=options.roles(columns), output=output, exclude=exclude,
        duplicates=duplicates, filter=filters, model=model, max_new_tokens=max_new_tokens,
        temperature=temperature, system=system, prompt_template=prompt_template,
    )  # fmt: skip
    if cluster:
        using.submit(job, overrides, slots)
        return
    job.start(overrides)
    using.run_here(job, overrides, slots)
