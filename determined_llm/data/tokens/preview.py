"""`detllm data`: what a job will train on, for people and for programs."""

import itertools
import json
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers import PreTrainedTokenizerBase

from determined_llm.data.tokens.prepared import PreparedData
from determined_llm.data.tokens.summary import remarks, summarize
from determined_llm.rendering.example import Example
from determined_llm.rendering.records import IGNORE
from determined_llm.utils import strict_json
from determined_llm.utils.console import printable

_SHOWN_TOKENS = 400


def print_json_lines(data: PreparedData) -> None:
    """Print each training example as a line of JSON: `input_ids`, `labels` and any other fields."""
    for source in data.train:
        for index in range(len(source.part)):
            example = source.part[index]
            tokens = {"input_ids": example.input_ids.tolist(), "labels": example.labels.tolist()}
            print(strict_json.dumps(tokens | example.row_fields()))


def print_preview(data: PreparedData, tokenizer: PreTrainedTokenizerBase, examples: int) -> None:
    """Print the first `examples` of each training source, and then a summary of all sources.

    The tokens that are learned stand between ⟦ and ⟧.
    """
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    for source in data.train:
        for index in range(min(examples, len(source.part))):
            title = f"{source.path}, example {index + 1} (⟦learned⟧)"
            console.print(printable(title), style="bold")
            _print_example(console, source.part[index], tokenizer)
    _print_summary(console, summarize(data))


def _print_example(console: Console, example: Example, tokenizer: PreTrainedTokenizerBase) -> None:
    console.print(_highlighted(example, tokenizer), end="\n\n")
    fields = example.row_fields()
    for name in ("is_good", "margin", "columns"):
        if name in fields:
            value = json.dumps(fields[name], ensure_ascii=False)
            console.print(printable(f"{name}: {value:.400}"), end="\n\n")


def _print_summary(console: Console, summary: dict[str, Any]) -> None:
    sources = [("train", source) for source in summary["train"]]
    sources += [("validation", source) for source in summary["validation"]]
    headings = ("split", "source", "examples", "mix", "tokens", "labelled", "min/median/p95/max")
    table = Table(*headings, box=None, pad_edge=False)
    for split, source in sources:
        table.add_row(
            split,
            Text(printable(source["name"] or source["path"].rpartition("/")[2])),
            f"{source['examples']:,}",
            f"{source['share']:.0%}" if "share" in source else "",
            f"{source['tokens']:,}",
            f"{source['labelled_tokens']:,}",
            "/".join(map(str, source["length"].values())),
        )
    console.print(table, soft_wrap=False)
    for split, source in sources:
        notes, warnings = remarks(source)
        for note in notes:
            console.print(printable(f"{split}: {source['path']}: {note}"))
        for warning in warnings:
            line = f"{split}: {source['path']}: warning: {warning}"
            console.print(printable(line), style="yellow")
    validation = summary["validation"]
    if validation and all(source["also_in_training"] == 0 for source in validation):
        console.print("No overlap between training and validation.")


def _highlighted(example: Example, tokenizer: PreTrainedTokenizerBase) -> Text:
    """Return an example's text with its learned tokens marked, and a long one's middle left out."""
    pairs = list(zip(example.input_ids.tolist(), example.labels.tolist(), strict=True))
    if len(pairs) <= _SHOWN_TOKENS:
        return _marked_up(pairs, tokenizer)
    half = _SHOWN_TOKENS // 2
    gap = Text(f"\n… {len(pairs) - _SHOWN_TOKENS} more tokens …\n", style="italic")
    return _marked_up(pairs[:half], tokenizer) + gap + _marked_up(pairs[-half:], tokenizer)


def _marked_up(pairs: list[tuple[int, int]], tokenizer: PreTrainedTokenizerBase) -> Text:
    """`pairs` holds each token with its label."""
    text = Text()
    for learned, run in itertools.groupby(pairs, key=lambda pair: pair[1] != IGNORE):
        piece = printable(tokenizer.decode([token for token, _ in run]))
        text.append(f"⟦{piece}⟧" if learned else piece, style="bold green" if learned else "dim")
    return text
