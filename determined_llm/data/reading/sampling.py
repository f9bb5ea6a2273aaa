"""Samples a `fraction` of a source's rows deterministically, by position or by content."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import xxhash

from determined_llm.data.reading.columns import with_nested_fields
from determined_llm.data.reading.rows import Row, RowOrText, TextPiece, fold, normal_name
from determined_llm.data.reading.turns import conversation
from determined_llm.rendering.messages import pictures_in
from determined_llm.utils.errors import UserError, near_match


def sample(items: Iterable[RowOrText], fraction: float) -> Iterator[RowOrText | None]:
    """Yield an evenly spread `fraction` of the items, and None in place of each other item.

    A negative fraction takes the rest: -0.1 yields exactly the items that 0.1 leaves out.

    Unless `fraction` is 1, each sampled `TextPiece` is marked as a whole document.
    """
    if fraction == 1:
        yield from items
        return
    share = abs(fraction)
    for index, item in enumerate(items):
        picked_before = math.ceil(index * share - 1e-9)
        picked_through = math.ceil((index + 1) * share - 1e-9)
        yield _if_wanted(item, picked_through > picked_before, fraction)


def sample_groups(
    read: Callable[[], Iterator[RowOrText]], fraction: float, columns: Sequence[str]
) -> Iterator[RowOrText | None]:
    """Sample like `sample`, but keep or skip together the rows with equal values in `columns`.

    An empty `columns` means all columns. Values are compared without regard to case and spacing,
    and chats by their user turns. Groups are picked in order of their hashes until they cover
    `fraction` of the rows, so the sampled share is approximate. `read` must return a fresh
    iterator: it is called once to compute the hashes, and again to yield the items.
    """
    keys = np.fromiter((_group_key(item, columns) for item in read()), np.uint64)
    groups, sizes = np.unique(keys, return_counts=True)
    wanted = math.ceil(len(keys) * abs(fraction) - 1e-9)
    # Exclude groups that are larger than the whole sample, which would crowd out all others. If
    # every group is that large, keep the smallest ones.
    fits = sizes <= max(wanted, sizes.min(initial=len(keys)))
    groups = groups[fits]
    sizes = sizes[fits]
    rows_before = np.cumsum(sizes) - sizes
    picked = groups[rows_before < wanted]
    for item, is_picked in zip(read(), np.isin(keys, picked), strict=True):
        yield _if_wanted(item, bool(is_picked), fraction)


def _if_wanted(item: RowOrText, is_picked: bool, fraction: float) -> RowOrText | None:
    is_wanted = is_picked if fraction > 0 else not is_picked
    if not is_wanted:
        return None
    if isinstance(item, TextPiece):  # Sampled pieces are not neighbours, so each is a document.
        return item._replace(first=True, last=True)
    return item


def _group_key(item: RowOrText, columns: Sequence[str]) -> int:
    if isinstance(item, TextPiece):
        texts = [item.text]
    else:
        texts = [_compared_text(value, item.where) for value in _values(item, columns)]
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


def _compared_text(value: object, where: str) -> str:
    """Return a cell as text. Of a chat only the user's words and the pictures count."""
    try:
        turns = conversation(value, where)
    except UserError:  # The cell is no chat, or a broken one, which the row's reader will report.
        is_nested = isinstance(value, list | dict)
        return json.dumps(value, sort_keys=True, default=str) if is_nested else str(value or "")
    said = [turn["content"] for turn in turns if turn["role"] == "user"]
    pictures = [str(getattr(picture, "value", "") or "") for picture in pictures_in(turns)]
    return " ".join(said + pictures)
