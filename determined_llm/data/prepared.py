"""A job's data, ready to train on: its sources tokenized, split and weighted."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from determined_llm.config.data_settings import Data, Source
from determined_llm.data.cache import Cache
from determined_llm.data.digests import cache_folder, digest_of
from determined_llm.data.encoding import EncodingConfig, Example
from determined_llm.data.store import Part, Store, write_examples
from determined_llm.records.listing import refuse_damaged
from determined_llm.records.run_folder import FORMAT_VERSION, check_format
from determined_llm.utils import files
from determined_llm.utils.errors import UserError

MANIFEST_FILE = "prepared.json"
_HOLDOUT_SHARE = 0.05
_HOLDOUT_MOST = 200
_PATH = "hyperparameters.data"

DROP_REASONS = {
    "overlong": "longer than data.max_length",
    "no_labels": "no reply to learn from",
    "no_prompt": "no prompt",
    "bad_example": "marked `label: false`",
    "no_pair": "not two different replies to one prompt",
    "empty": "empty",
}


@dataclasses.dataclass
class NamedPart:
    name: str
    """Empty for an only source."""
    path: str
    part: Part
    account: dict[str, Any]
    weight: float | None = None


@dataclasses.dataclass
class PreparedData:
    train: list[NamedPart]
    validation: list[NamedPart]
    recipe: dict[str, Any]

    def fingerprint(self) -> str:
        """Equal fingerprints mean the same training examples, in the same order and mix."""
        return digest_of([(s.account["digest"], len(s.part), s.weight) for s in self.train])

    def validation_fingerprint(self) -> str:
        """Equal fingerprints mean that validation scores can be compared."""
        return digest_of([(s.name, s.account["digest"], len(s.part)) for s in self.validation])

    def uses_tools(self) -> bool:
        return any(s.account["counts"].get("with_tools") for s in self.train + self.validation)

    def save(self, folder: Path) -> None:
        """Write a `DatasetDict` that can also be named as `data.train`."""
        splits = {"train": self.train, "validation": self.validation}
        splits = {split: sources for split, sources in splits.items() if sources}
        for split, sources in splits.items():
            write_examples(folder / split, _keyed_examples(sources))
        files.write_json(folder / "dataset_dict.json", {"splits": list(splits)})
        listing = {
            split: [
                {"name": s.name, "examples": len(s.part), "weight": s.weight, "account": s.account}
                for s in sources
            ]
            for split, sources in splits.items()
        }
        manifest = {"format_version": FORMAT_VERSION, "recipe": self.recipe, "splits": listing}
        files.write_json(folder / MANIFEST_FILE, manifest)


def _keyed_examples(sources: list[NamedPart]) -> Iterator[tuple[int, Example]]:
    for source in sources:
        for index, key in enumerate(source.part.content_keys()):
            yield int(key), source.part[index]


def is_prepared(source: Source) -> bool:
    return Path(source.path, MANIFEST_FILE).expanduser().is_file()


def prepared_recipe(data: Data) -> dict[str, Any]:
    """How the first prepared folder among the sources was made, which sets a job's defaults."""
    folders = [source for source in data.train.values() if is_prepared(source)]
    return dict(_manifest(folders[0])["recipe"]) if folders else {}


def _manifest(source: Source) -> dict[str, Any]:
    refuse_damaged(Path(source.path).expanduser())
    manifest: dict[str, Any] = files.read_json(Path(source.path, MANIFEST_FILE).expanduser())
    check_format(manifest.get("format_version"), source.path)
    return manifest


def prepare(data: Data, recipe: EncodingConfig) -> PreparedData:
    if recipe.version > 1:  # An older run could not shed the key, and goes on.
        _refuse_unused_columns(data)
    cache = Cache(cache_folder(data.cache), recipe)
    prepared = PreparedData([], [], cache.recipe_description)

    def load(name: str, source: Source, split: str) -> list[NamedPart]:
        key = f"{_PATH}.{split}" + (f".{name}" if name else "")
        if is_prepared(source):
            return _from_folder(name, source, split, key, cache.recipe_description)
        if source.columns is None:
            source = source.model_copy(update={"columns": data.columns})
        store, account = cache.tokenized(source, key, split)
        if not len(store):
            raise UserError(f"{key}: {source.path} has no usable row. {why_empty(account)}")
        return [NamedPart(name, source.path, Part(store), account, source.weight)]

    holds_out = data.validation is None and data.holdout != 0
    for name, source in data.train.items():
        parts = load(name, source, "train")
        if holds_out and is_prepared(source) and data.holdout is None:
            prepared.validation += load(name, source, "validation")
        elif holds_out:
            for whole in parts:
                held = held_out(whole.part.content_keys(), data.holdout)
                if held.any():
                    part = whole.part.select(held)
                    prepared.validation.append(dataclasses.replace(whole, part=part, weight=None))
                    whole.part = whole.part.select(~held)
        prepared.train += parts
        if len(data.train) > 1 and source.weight is None and parts[0].weight is not None:
            raise UserError(
                f"{_PATH}.train.{name}: {source.path} is a weighted mix. To mix it with other "
                "sources, give each a `weight`."
            )
    for name, source in (data.validation or {}).items():
        parts = load(name, source, "validation")
        if not parts:
            raise UserError(f"{_PATH}.validation: {source.path} has no validation split.")
        prepared.validation += parts
    return prepared


def _refuse_unused_columns(data: Data) -> None:
    sources = [*data.train.values(), *(data.validation or {}).values()]
    folders = [source.path for source in sources if is_prepared(source)]
    is_used = any(source.columns is None and not is_prepared(source) for source in sources)
    if data.columns is not None and folders and not is_used:
        raise UserError(f"{_PATH}.columns: {folders[0]} is prepared already. Remove it.")


def held_out(keys: np.ndarray, share: float | None) -> np.ndarray:
    """Marks the rows with the smallest content keys.

    So the split survives reordering and new seeds, and copies of a row stay on one side.
    """
    wanted = len(keys) * share if share else min(len(keys) * _HOLDOUT_SHARE, _HOLDOUT_MOST)
    unique, copies = np.unique(keys, return_counts=True)
    taken = int(np.searchsorted(np.cumsum(copies), round(wanted), side="right"))
    taken = min(max(taken, 1), len(unique) - 1)
    return np.asarray(keys < unique[taken])


def _from_folder(
    name: str, source: Source, split: str, key: str, recipe: dict[str, Any]
) -> list[NamedPart]:
    manifest = _manifest(source)
    stored = manifest["recipe"]
    if changed := [item for item in recipe | stored if stored.get(item) != recipe.get(item)]:
        raise UserError(
            f"{key}: {source.path} was prepared with another {' and '.join(changed)}, or for "
            "another task. Use the settings that it was prepared with, or prepare it again."
        )
    if unused := sorted(source.model_fields_set - {"path", "weight"}):
        raise UserError(f"{key}.{unused[0]}: {source.path} is prepared already. Remove it.")
    listing = manifest["splits"].get(split)
    if not listing:
        return []
    store = Store(Path(source.path, split).expanduser())
    ends = list(itertools.accumulate(entry["examples"] for entry in listing))
    shares = [
        entry["examples"] if entry["weight"] is None else entry["weight"] for entry in listing
    ]
    parts = []
    for entry, end, share in zip(listing, ends, shares, strict=True):
        weight = entry["weight"]
        if source.weight is not None and split == "train":
            weight = source.weight * share / sum(shares)
        part = Part(store, np.arange(end - entry["examples"], end))
        label = "_".join(filter(None, [name, entry["name"]]))
        parts.append(NamedPart(label, source.path, part, entry["account"], weight))
    return parts


def why_empty(account: dict[str, Any]) -> str:
    reasons = [
        f"{account['counts'][reason]} {text} (first: {account['first_dropped'][reason]})"
        for reason, text in DROP_REASONS.items()
        if reason in account["counts"]
    ]
    if not reasons:
        return "It is empty."
    return f"Dropped: {'; '.join(reasons)}. Check `data.max_length` and `data.columns`."
