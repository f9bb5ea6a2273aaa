"""`detllm data`: what a job will train on, for people and for programs."""

import itertools
import json

from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers import PreTrainedTokenizerBase

from determined_llm.data.tokens.encoding import IGNORE
from determined_llm.data.tokens.prepared import PreparedData
from determined_llm.data.tokens.summary import remarks, summarize
from determined_llm.rendering.example import Example
from determined_llm.utils import strict_json
from determined_llm.utils.console import printable

_SHOWN_TOKENS = 400


def print_json_lines(data: PreparedData) -> None:
    for source in data.train:
        for index in range(len(source.part)):
            input_ids, labels, fields = source.part[index]
            tokens = {"input_ids": input_ids.tolist(), "labels": labels.tolist()}
            print(strict_json.dumps(tokens | json.loads(fields or "{}")))


def print_preview(data: PreparedData, tokenizer: PreTrainedTokenizerBase, examples: int) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    for source in data.train:
        for index in range(min(examples, len(source.part))):
            title = f"{source.path}, example {index + 1} (⟦learned⟧)"
            console.print(printable(title), style="bold")
            console.print(_highlighted(example := source.part[index], tokenizer), end="\n\n")
            fields = json.loads(example.fields or "{}")
            for name in filter(fields.__contains__, ("is_good", "margin", "columns")):
                console.print(
                    printable(f"{name}: {json.dumps(fields[name], ensure_ascii=False):.400}"),
                    end="\n\n",
                )

    summary = summarize(data)
    sources = [(split, source) for split in ("train", "validation") for source in summary[split]]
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
    if data.validation and all(s["also_in_training"] == 0 for s in summary["validation"]):
        console.print("No overlap between training and validation.")


def _highlighted(example: Example, tokenizer: PreTrainedTokenizerBase) -> Text:
    pairs = list(zip(example.input_ids.tolist(), example.labels.tolist(), strict=True))
    if len(pairs) <= _SHOWN_TOKENS:
        return _marked_up(pairs, tokenizer)
    half = _SHOWN_TOKENS // 2
    gap = Text(f"\n… {len(pairs) - _SHOWN_TOKENS} more tokens …\n", style="italic")
    return _marked_up(pairs[:half], tokenizer) + gap + _marked_up(pairs[-half:], tokenizer)


def _marked_up(pairs: list[tuple[int, int]], tokenizer: PreTrainedTokenizerBase) -> Text:
    text = Text()
    for learned, run in itertools.groupby(pairs, key=lambda pair: pair[1] != IGNORE):
        piece = printable(tokenizer.decode([token for token, _ in run]))
        text.append(f"⟦{piece}⟧" if learned else piece, style="bold green" if learned else "dim")
    return text
