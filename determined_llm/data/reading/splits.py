"""Tells a folder's training, validation and test files apart by their names."""

import collections
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

_SPLITS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
}
_FILLERS = {"of", "part", "shard", "set", "data", "split"}
_ENDING = re.compile(r"\.\w+(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


class _Mention(NamedTuple):
    """A split's name in a file's path."""

    split: str
    context: tuple[str, ...]
    """The folders above it, and the other words beside it."""


def splits_of(names: Sequence[str]) -> list[str | None]:
    """For each file's relative path, the split that it belongs to, if its path says so.

    `test.jsonl` and `test-00001-of-00004.parquet` always say so. `chats_test.jsonl` and
    `en/test/a.csv` do only in a folder that is evidently split, as `blood_test.txt` may be a topic.
    """
    mentions = list(map(_find_mention, names))
    by_context = collections.defaultdict(set)
    for mention in filter(None, mentions):
        by_context[mention.context].add(mention.split)
    is_split = any(
        "train" in splits and (len(splits) > 1 or not context)
        for context, splits in by_context.items()
    )
    return [
        mention.split if mention and (is_split or not (mention.context or "/" in name)) else None
        for name, mention in zip(names, mentions, strict=True)
    ]


def _find_mention(name: str) -> _Mention | None:
    *folders, file = PurePosixPath(name).parts
    for depth, part in enumerate([*folders, _ENDING.sub("", file)]):
        words = [word.lower() for word in _WORD.findall(part)]
        if named := next((word for word in words if word in _SPLITS), None):
            others = [word for word in words if word not in _SPLITS and word not in _FILLERS]
            return _Mention(_SPLITS[named], (*folders[:depth], *others))
    return None
