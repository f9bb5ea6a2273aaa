"""`detllm data`: what a job will train on, for people and for programs."""

import itertools
import json
from collections.abc import Collection
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers import PreTrainedTokenizerBase

from determined_llm.config.data import Data
from determined_llm.data.pictures import embedded
from determined_llm.data.pictures.files import name_of
from determined_llm.data.reading.rows import RowOrText
from determined_llm.data.reading.sources import OpenSource
from determined_llm.data.tokens import uses
from determined_llm.data.tokens.copies import copy_notes
from determined_llm.data.tokens.digests import cache_folder
from determined_llm.data.tokens.encoding import EncodingConfig
from determined_llm.data.tokens.prepared import PreparedData
from determined_llm.data.tokens.shard_writer import is_many_shards
from determined_llm.data.tokens.summary import remarks, summarize
from determined_llm.rendering.example import Example, Media
from determined_llm.rendering.records import IGNORE
from determined_llm.utils import strict_json
from determined_llm.utils.console import printable

_SHOWN_TOKENS = 400
# A source of more bytes may take seconds to tokenize, if it is compressed or names pictures.
_LARGE_BYTES = 200_000
_MOST_ROWS_TO_TRY = 4096
_LEARNED_STYLE = "bold green"
_PICTURE_STYLE = "italic"

_Shown = tuple[int | str, int]
"""A token, or the words that stand for all of a picture's tokens, with its label."""


def print_json_lines(data: PreparedData) -> None:
    """Print each training example as a line of JSON: `input_ids`, `labels` and any other fields."""
    for source in data.train:
        for index in range(len(source.part)):
            example = source.part[index]
            tokens = {"input_ids": example.input_ids.tolist(), "labels": example.labels.tolist()}
            pictures = {"pictures": list(map(_described, example.media))} if example.media else {}
            print(strict_json.dumps(tokens | pictures | example.row_fields()))


def _described(media: Media) -> dict[str, object]:
    address = name_of(media.picture)
    return {"address": address, "digest": media.digest, "start": media.start, "end": media.end}


def large_sources(data: Data) -> list[OpenSource]:
    """Return the training sources whose examples should be shown before they are tokenized."""
    opened = [
        use.open(data, streams=True)
        for use in uses.list_uses(data)
        if use.split == "train" and not uses.is_prepared(use.source)
    ]
    return [each for each in opened if is_many_shards(each, _LARGE_BYTES)]


def print_first_rows(
    data: Data, sources: list[OpenSource], recipe: EncodingConfig, examples: int
) -> None:
    """Print the first `examples` of these sources, and read little more of them than that takes.

    It is not known yet whether they will be held out for validation.
    """
    embedded.use_cache(cache_folder(data.cache))
    console = _console()
    for opened in sources:
        for number, example in enumerate(_first_examples(opened, recipe, examples), 1):
            _print_title(console, opened.source.path, number)
            _print_example(console, example, recipe.tokenizer)


def _first_examples(opened: OpenSource, recipe: EncodingConfig, count: int) -> list[Example]:
    """Encode ever more of the first rows, until they give over `count` examples or none is left.

    The last example is not trusted before the source's end, as it may be a block that is not full.
    """
    items = opened.read(recipe.build_encoder(opened.source).layouts.is_header)
    first_items: list[RowOrText | None] = []
    wanted = 1
    while True:
        first_items += itertools.islice(items, wanted - len(first_items))
        encoded = recipe.build_encoder(opened.source).encode(first_items)
        examples = [example for _, example in encoded]
        is_exhausted = len(first_items) < wanted
        if len(examples) > count or is_exhausted or wanted > count + _MOST_ROWS_TO_TRY:
            return examples[:count]
        wanted *= 4


def print_preview(
    data: PreparedData,
    tokenizer: PreTrainedTokenizerBase,
    examples: int,
    shown_paths: Collection[str] = (),
) -> None:
    """Print the first `examples` of each training source, and then a summary of all sources.

    The tokens that are learned stand between ⟦ and ⟧. The sources at `shown_paths` get no examples,
    since `print_first_rows` has shown some.
    """
    console = _console()
    for source in data.train:
        for index in range(0 if source.path in shown_paths else min(examples, len(source.part))):
            _print_title(console, source.path, index + 1)
            _print_example(console, source.part[index], tokenizer)
    _print_summary(console, summarize(data))
    for note in copy_notes(data):
        console.print(printable(note), style="yellow")


def _console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def _print_title(console: Console, path: str, number: int) -> None:
    console.print(printable(f"{path}, example {number} (⟦learned⟧)"), style="bold")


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
    pairs: list[_Shown] = list(
        zip(example.input_ids.tolist(), example.labels.tolist(), strict=True)
    )
    for media in reversed(example.media):
        size = f"{media.width}x{media.height}, {media.end - media.start} tokens"
        pairs[media.start : media.end] = [(f"[picture {name_of(media.picture)}, {size}]", IGNORE)]
    if len(pairs) <= _SHOWN_TOKENS:
        return _marked_up(pairs, tokenizer)
    half = _SHOWN_TOKENS // 2
    gap = Text(f"\n… {len(pairs) - _SHOWN_TOKENS} more tokens …\n", style="italic")
    return _marked_up(pairs[:half], tokenizer) + gap + _marked_up(pairs[-half:], tokenizer)


def _marked_up(pairs: list[_Shown], tokenizer: PreTrainedTokenizerBase) -> Text:
    def style_of(pair: _Shown) -> str:
        token, label = pair
        if isinstance(token, str):
            return _PICTURE_STYLE
        return "dim" if label == IGNORE else _LEARNED_STYLE

    text = Text()
    for style, run in itertools.groupby(pairs, key=style_of):
        tokens: list[Any] = [token for token, _ in run]
        piece = printable("".join(tokens) if style == _PICTURE_STYLE else tokenizer.decode(tokens))
        text.append(f"⟦{piece}⟧" if style == _LEARNED_STYLE else piece, style=style)
    return text
