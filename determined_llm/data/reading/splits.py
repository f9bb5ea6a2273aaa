"""Tells a folder's training, validation and test files apart by their names."""

import collections
import os
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from determined_llm.storage.interface import StoredPath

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
    """The folders above the split's name, and the other words beside it."""


def splits_of_files(files: Sequence[StoredPath]) -> dict[StoredPath, str | None]:
    """Map each file to its split, or to None, judging by its path below their common folder."""
    names = [PurePosixPath(str(path)) for path in files]
    top = os.path.commonpath([name.parent for name in names])
    below_top = [str(name.relative_to(top)) for name in names]
    return dict(zip(files, splits_of(below_top), strict=True))


def splits_of(names: Sequence[str]) -> list[str | None]:
    """Return `train`, `validation`, `test` or None for each of a folder's relative paths.

    A top-level name that is only a split, such as `test.jsonl` or `test-00001-of-00004.parquet`,
    always counts. Names such as `chats_test.jsonl` and `en/test/a.csv` count only if the folder
    clearly has splits: it has a plain `train` file or folder, or a pair like `a_train` and
    `a_test`. Otherwise a file such as `blood_test.txt` would be mistaken for a test split.
    """
    mentions = [_find_mention(name) for name in names]
    is_split = _is_evidently_split([mention for mention in mentions if mention])
    splits: list[str | None] = []
    for name, mention in zip(names, mentions, strict=True):
        if mention is None:
            splits.append(None)
            continue
        stands_alone = not mention.context and "/" not in name
        splits.append(mention.split if is_split or stands_alone else None)
    return splits


def _is_evidently_split(mentions: list[_Mention]) -> bool:
    """Return whether a file is named plainly `train`, or like `a_train` beside an `a_test`."""
    by_context = collections.defaultdict(set)
    for mention in mentions:
        by_context[mention.context].add(mention.split)
    return any(
        "train" in splits and (len(splits) > 1 or not context)
        for context, splits in by_context.items()
    )


def _find_mention(name: str) -> _Mention | None:
    """Return the first name of a split in a path, counting from its top folder."""
    *folders, file = PurePosixPath(name).parts
    for depth, part in enumerate([*folders, _ENDING.sub("", file)]):
        words = [word.lower() for word in _WORD.findall(part)]
        named = [word for word in words if word in _SPLITS]
        if named:
            others = [word for word in words if word not in _SPLITS and word not in _FILLERS]
            return _Mention(_SPLITS[named[0]], (*folders[:depth], *others))
    return None
