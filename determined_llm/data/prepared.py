"""A job's data, ready to train on: its sources tokenized, split and weighted."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from determined_llm.config.data_settings import Data, Source
from determined_llm.data import sharding
from determined_llm.data.cache import Cache
from determined_llm.data.digests import cache_folder, digest_of
from determined_llm.data.encoding import EncodingConfig, Example
from determined_llm.data.holdout import held_out
from determined_llm.data.manifest import MANIFEST_FILE, local_copy, read_manifest
from determined_llm.data.preparing import Entry
from determined_llm.data.shards import Shard, ShardedPart
from determined_llm.data.sources import OpenSource, open_source
from determined_llm.data.store import DATA_FILE, Part, Store, write_examples
from determined_llm.records.run_folder import FORMAT_VERSION
from determined_llm.utils import buckets, files, objects
from determined_llm.utils.errors import UserError
from determined_llm.utils.objects import AnyPath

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
    part: Part | ShardedPart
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

    def shared_system(self) -> str | None:
        """The system turn of all training rows, if they have one and the same."""
        systems = {text for s in self.train for text in s.account.get("systems") or [""]}
        return systems.pop() or None if len(systems) == 1 else None

    def labels(self) -> list[str] | None:
        """The replies of the training rows, if they are few and recur."""
        replies = {text for s in self.train for text in s.account.get("replies") or [""]}
        recur = 2 <= len(replies) <= sum(len(s.part) for s in self.train) / 2
        return sorted(replies) if recur and "" not in replies else None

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
    if buckets.is_out_of_reach(source.path):
        return False
    return (objects.path_of(source.path) / MANIFEST_FILE).is_file()


def prepared_recipe(data: Data) -> dict[str, Any]:
    """How the first prepared folder among the sources was made, which sets a job's defaults."""
    first = next(filter(is_prepared, data.train.values()), None)
    return dict(read_manifest(objects.path_of(first.path))["recipe"]) if first else {}


def _key(split: str, name: str) -> str:
    return f"{_PATH}.{split}" + (f".{name}" if name else "")


def _sources(data: Data) -> Iterator[tuple[str, str, Source]]:
    for split, sources in {"train": data.train, "validation": data.validation or {}}.items():
        yield from ((split, name, source) for name, source in sources.items())


def _open(data: Data, split: str, name: str, version: int, streams: bool) -> OpenSource:
    source = getattr(data, split)[name]
    if source.columns is None:
        source = source.model_copy(update={"columns": data.columns})
    streams_for = cache_folder(data.cache) if streams else None
    return open_source(source, _key(split, name), split, version, streams_for)


def _holds_out(data: Data) -> bool:
    return data.validation is None and data.holdout != 0


def _stretches(data: Data, split: str, name: str, opened: OpenSource) -> list[sharding.Stretch]:
    return sharding.stretches(opened, _key(split, name), split, data.shard_bytes, _holds_out(data))


def stretches_to_shard(data: Data) -> list[sharding.Stretch]:
    """Those of all its sources, or none if they are small or some are prepared already."""
    if any(is_prepared(source) for *_, source in _sources(data)):
        return []
    opened = {
        (split, name): _open(data, split, name, EncodingConfig.version, streams=True)
        for split, name, _ in _sources(data)
    }
    if not any(sharding.is_many_shards(each, data.shard_bytes) for each in opened.values()):
        return []
    return [s for place, each in opened.items() for s in _stretches(data, *place, each)]


def name_entries(data: Data, entries: dict[str, dict[str, Entry]]) -> dict[str, list[Entry]]:
    """For the manifest, with the names and weights of their sources."""
    splits: dict[str, list[Entry]] = {"train": [], "validation": []}
    for given_in, name, source in _sources(data):
        key = _key(given_in, name)
        _refuse_empty(key, source, entries[given_in][key])
        for split in (split for split in splits if key in entries[split]):
            weight = source.weight if split == "train" else None
            splits[split].append({"name": name, "weight": weight} | entries[split][key])
    return splits


def _refuse_empty(key: str, source: Source, entry: Entry) -> None:
    if not entry["examples"]:
        raise UserError(f"{key}: {source.path} has no usable row. {why_empty(entry['account'])}")


def prepare(data: Data, recipe: EncodingConfig, in_shards: bool = True) -> PreparedData:
    if recipe.version > 1:  # An older run could not shed the key, and goes on.
        _refuse_unused_columns(data)
    in_shards &= recipe.version > 1
    cache = Cache(data, recipe)
    prepared = PreparedData([], [], cache.recipe_description)
    for split, name, source in _sources(data):
        key = _key(split, name)
        if is_prepared(source):
            parts, held = _from_folder(data, split, name, cache)
        else:
            opened = _open(data, split, name, recipe.version, in_shards)
            if in_shards and sharding.is_many_shards(opened, data.shard_bytes):
                folder = cache.sharded(_stretches(data, split, name, opened))
                parts, held = _from_cached_shards(folder, split, name, source, cache.root)
            else:
                store, account = cache.tokenized(opened, key)
                _refuse_empty(key, source, {"examples": len(store), "account": account})
                parts = [NamedPart(name, source.path, Part(store), account, source.weight)]
                held = _hold_out(parts, data, key)
        if not parts:
            raise UserError(f"{_PATH}.validation: {source.path} has no validation split.")
        if len(data.train) > 1 and source.weight is None and parts[0].weight is not None:
            raise UserError(
                f"{key}: {source.path} is a weighted mix. To mix it with other sources, give each "
                "a `weight`."
            )
        getattr(prepared, split).extend(parts)
        prepared.validation += held
    return prepared


def _hold_out(parts: list[NamedPart], data: Data, key: str) -> list[NamedPart]:
    """Takes the validation rows out of these parts, and returns them."""
    if not _holds_out(data):
        return []
    taken = []
    for whole in parts:
        if not isinstance(part := whole.part, Part):
            raise UserError(
                f"{_PATH}.holdout: {whole.path}, in {key}, was split when it was prepared. Remove "
                "it here, and set it in the job that prepares."
            )
        if (held := held_out(part.content_keys(), data.holdout)).any():
            taken.append(dataclasses.replace(whole, part=part.select(held), weight=None))
            whole.part = part.select(~held)
    return taken


def _refuse_unused_columns(data: Data) -> None:
    sources = [*data.train.values(), *(data.validation or {}).values()]
    folders = [source.path for source in sources if is_prepared(source)]
    is_used = any(source.columns is None and not is_prepared(source) for source in sources)
    if data.columns is not None and folders and not is_used:
        raise UserError(f"{_PATH}.columns: {folders[0]} is prepared already. Remove it.")


def _from_cached_shards(
    folder: Path, split: str, name: str, source: Source, cache: Path
) -> tuple[list[NamedPart], list[NamedPart]]:
    """The source's part, and what was held out of it."""
    manifest = read_manifest(folder)
    _refuse_empty(_key(split, name), source, manifest["splits"][split][0])
    held = _parts(folder, manifest, "validation", name, source, cache) if split == "train" else []
    return _parts(folder, manifest, split, name, source, cache), held


def _from_folder(
    data: Data, split: str, name: str, cache: Cache
) -> tuple[list[NamedPart], list[NamedPart]]:
    """A prepared source's parts, and those that it adds to validation."""
    source, key, recipe = getattr(data, split)[name], _key(split, name), cache.recipe_description
    folder = objects.path_of(source.path)
    manifest = read_manifest(folder)
    stored = manifest["recipe"]
    if changed := [item for item in recipe | stored if stored.get(item) != recipe.get(item)]:
        raise UserError(
            f"{key}: {source.path} was prepared with another {' and '.join(changed)}, or for "
            "another task. Use the settings that it was prepared with, or prepare it again."
        )
    if unused := sorted(source.model_fields_set - {"path", "weight"}):
        raise UserError(f"{key}.{unused[0]}: {source.path} is prepared already. Remove it.")
    parts = _parts(folder, manifest, split, name, source, cache.root)
    if _holds_out(data) and data.holdout is None:
        return parts, _parts(folder, manifest, "validation", name, source, cache.root)
    return parts, _hold_out(parts, data, key)


def open_folder(folder: AnyPath, cache: Path) -> PreparedData:
    manifest, source = read_manifest(folder), Source(path=str(folder))
    train, held = (_parts(folder, manifest, s, "", source, cache) for s in ("train", "validation"))
    return PreparedData(train, held, manifest["recipe"])


def _parts(
    folder: AnyPath, manifest: dict[str, Any], split: str, name: str, source: Source, cache: Path
) -> list[NamedPart]:
    listing = manifest["splits"].get(split, [])
    shares = [each["examples"] if each["weight"] is None else each["weight"] for each in listing]
    # What was held out of a source shares its account, and the summary tells of that once.
    trained = [each["account"] for each in manifest["splits"].get("train", [])]
    parts, start, store = [], 0, None
    for entry, share in zip(listing, shares, strict=True):
        part: Part | ShardedPart
        if "shards" in entry:
            shards = [Shard(*shard) for shard in entry["shards"]]
            part = ShardedPart(folder, shards, entry["sizes"], cache)
        else:
            store = store or Store(local_copy(folder, cache) / split / DATA_FILE)
            part = Part(store, np.arange(start, start := start + entry["examples"]))
        weight = entry["weight"]
        if source.weight is not None and split == "train":
            weight = source.weight * share / sum(shares)
        account = next((each for each in trained if each == entry["account"]), entry["account"])
        label = "_".join(filter(None, [name, entry["name"]]))
        parts.append(NamedPart(label, source.path, part, account, weight))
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
