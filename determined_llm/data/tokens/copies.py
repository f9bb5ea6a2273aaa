"""Counts the rows of tokenized data that repeat an earlier row, for `detllm data`."""

import shlex
from collections.abc import Iterator

from determined_llm.data.tokens.order import is_large
from determined_llm.data.tokens.prepared import NamedPart, PreparedData


def copy_notes(data: PreparedData) -> Iterator[str]:
    """Yield a sentence for each training source that has exact copies, with the remedy.

    The rows that were held out of a source count too. A very large source is not compared.
    """
    for source in data.train:
        held_out = [other for other in data.validation if other.account is source.account]
        parts = [source, *held_out]
        if is_large([each.part.shard_sizes for each in parts]):
            continue
        is_plain_text = set(source.account.get("layouts", ())) == {"text"}
        rows = {row for each in parts for row in _keys_and_places(each, is_plain_text)}
        copies = len(rows) - len({key for key, _ in rows})
        if copies:
            command = f"detllm curate --input {shlex.quote(source.path)} --output clean.jsonl"
            yield (
                f"{source.path}: {copies:,} row(s) are copies of an earlier row. `{command}` "
                "drops copies, near copies and junk."
            )


def _keys_and_places(source: NamedPart, is_plain_text: bool) -> Iterator[tuple[int, str]]:
    """Yield the key and the place of each row, once for each example that the row is in."""
    for origin in source.part.origins():
        if is_plain_text:  # An example is then a block of several documents.
            yield from ((each.exact, each.place) for each in origin.questions())
        elif origin.places:
            yield origin.content, origin.places[0]
