"""The commands `detllm tokenizer train` and `detllm tokenizer merge`."""

import enum
import functools
from typing import Annotated

import typer

from determined_llm.cli import options
from determined_llm.cli.flags import naming_flags
from determined_llm.cli.options import argument, option

app = typer.Typer(
    cls=options.CommandGroup, no_args_is_help=True, help="Train and merge tokenizers."
)
command = functools.partial(options.command, app, None)
OutFolder = Annotated[str, option("DIR", "The folder to write.")]


class Algorithm(enum.StrEnum):
    """The kinds of tokenizer that can be trained."""

    BPE = "bpe"
    UNIGRAM = "unigram"


@command("detllm tokenizer train --data thai.txt --vocab-size 8000 --out thai")
def train(
    data: Annotated[list[str], option("FILE", "A file, folder, glob or Hub data set.")],
    vocab_size: Annotated[int, option("N", "The number of tokens.", min=300)],
    out: OutFolder,
    algorithm: Annotated[
        Algorithm, option("NAME", "bpe (the default) or unigram.")
    ] = Algorithm.BPE,
) -> None:
    """Train a tokenizer."""
    from determined_llm.config.validation import validate_job
    from determined_llm.tasks import tokenizer

    settings = {"algorithm": algorithm.value, "vocab_size": vocab_size}
    with naming_flags({"data.train": "--data", "tokenizer.vocab_size": "--vocab-size"}):
        given = {"task": "tokenizer", "data": {"train": data}, "tokenizer": settings}
        job = validate_job(given, {}, 1)
        tokenizer.write_folder(out, lambda: tokenizer.build(job), sources=data)


@command("detllm tokenizer merge HuggingFaceTB/SmolLM2-135M thai --out merged")
def merge(
    base: Annotated[str, argument("BASE", "A model or tokenizer, whose ids are kept.")],
    extra: Annotated[str, argument("EXTRA", "A tokenizer trained on the new language.")],
    out: OutFolder,
) -> None:
    """Add one tokenizer's vocabulary to another's."""
    from determined_llm.models.names import resolve
    from determined_llm.tasks import tokenizer

    sources = [resolve(base), resolve(extra)]
    tokenizer.write_folder(out, lambda: tokenizer.merge(*sources), sources)
