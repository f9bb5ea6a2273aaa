"""Takes a source's `fraction` of its rows: by their place, or by what they hold."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import xxhash

from determined_llm.data.reading import turns as messages
from determined_llm.data.reading.columns import with_nested_fields
from determined_llm.data.reading.rows import Row, TextPiece, normal_name
from determined_llm.data.tokens.origins import fold
from determined_llm.utils.errors import UserError, near_match

Item = Row | TextPiece


def sample(items: Iterable[Item], fraction: float) -> Iterator[Item | None]:
    """An evenly spread share of the items, or if it is negative the rest. None marks the others."""
    share = abs(fraction)
    for index, item in enumerate(items):
        is_picked = math.ceil((index + 1) * share - 1e-9) != math.ceil(index * share - 1e-9)
        yield item if fraction == 1 else _if_wanted(item, is_picked, fraction)


def sample_groups(
    read: Callable[[], Iterator[Item]], fraction: float, columns: Sequence[str]
) -> Iterator[Item | None]:
    """As `sample`, but rows that agree in these columns are taken or left together.

    The items are read twice, since the groups with the smallest keys are the ones to pick.
    """
    keys = np.fromiter((_group_key(item, columns) for item in read()), np.uint64)
    groups, sizes = np.unique(keys, return_counts=True)
    wanted = math.ceil(len(keys) * abs(fraction) - 1e-9)
    # A group that is larger than the whole share would crowd out all the others.
    fits = sizes <= max(wanted, sizes.min(initial=len(keys)))
    groups, sizes = groups[fits], sizes[fits]
    picked = groups[np.cumsum(sizes) - sizes < wanted]
    for item, is_picked in zip(read(), np.isin(keys, picked), strict=True):
        yield _if_wanted(item, bool(is_picked), fraction)


def _if_wanted(item: Item, is_picked: bool, fraction: float) -> Item | None:
    if is_picked == (fraction < 0):
        return None
    if isinstance(item, TextPiece):  # Sampled pieces are not neighbours, so each is a document.
        return item._replace(first=True, last=True)
    return item


def _group_key(item: Item, columns: Sequence[str]) -> int:
    if isinstance(item, TextPiece):
        texts = [item.text]
    else:
        texts = [_asked_in(value, item.where) for value in _values(item, columns)]
    return xxhash.xxh3_64_intdigest(fold(" ".join(texts)).encode(errors="surrogatepass"))


def _values(row: Row, columns: Sequence[str]) -> list[object]:
    nested = with_nested_fields(row, columns).fields
    fields = {normal_name(name): value for name, value in nested.items()}
    if not columns:
        return list(fields.values())
    names = [name for name in map(normal_name, columns) if name in fields]
    if fields and not names:
        hint = near_match(columns[0], nested) or " Name the prompt's columns there."
        raise UserError(f"{row.where}: no column `{columns[0]}`, which `by` names.{hint}")
    return [fields[name] for name in names]


def _asked_in(value: object, where: str) -> str:
    """Of a chat, only what the user said counts, so other replies to it are in its group."""
    try:
        turns = messages.conversation(value, where)
    except UserError:  # It is no chat, or a broken one, which its reader will tell of.
        is_nested = isinstance(value, list | dict)
        return json.dumps(value, sort_keys=True, default=str) if is_nested else str(value or "")
    return " ".join(turn["content"] for turn in turns if turn["role"] == "user")
