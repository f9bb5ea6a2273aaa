"""A job's data, ready to train on: its sources tokenized, split and weighted."""

import dataclasses
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from determined_llm.config.data_settings import Data, Source
from determined_llm.data.reading.sources import OpenSource, is_on_hub, open_source
from determined_llm.data.tokens import sharding
from determined_llm.data.tokens.cache import Cache
from determined_llm.data.tokens.digests import cache_folder, digest_of
from determined_llm.data.tokens.encoding import EncodingConfig
from determined_llm.data.tokens.holdout import held_out
from determined_llm.data.tokens.losses import describe_needed_length, refuse_losses
from determined_llm.data.tokens.manifest import (
    MANIFEST_FILE,
    PREPARED_FORMAT,
    local_copy,
    read_manifest,
)
from determined_llm.data.tokens.order import is_large
from determined_llm.data.tokens.overlap import TrainedPrompts
from determined_llm.data.tokens.preparing import Entry
from determined_llm.data.tokens.shards import Shard, ShardedPart
from determined_llm.data.tokens.short_replies import ShortReplies
from determined_llm.data.tokens.store import DATA_FILE, Part, Store, write_examples
from determined_llm.storage import buckets, files, paths
from determined_llm.storage.paths import AnyPath
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError

_PATH = "hyperparameters.data"

DROP_REASONS = {
    "overlong": "longer than data.max_length",
    "no_labels": "no reply to learn from",
    "no_prompt": "no prompt",
    "bad_example": "marked `label: false`",
    "cut": "marked `finish_reason: length`, so the reply is not whole",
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

    def trained_prompts(self) -> TrainedPrompts:
        """Those of a large corpus are not listed, since that would read all of it at each start."""
        keys = None if is_large([self.part.shard_sizes]) else self.part.prompt_keys()
        if keys is None:
            return TrainedPrompts(unlisted=frozenset([PurePath(self.path).name]))
        return TrainedPrompts(keys)


@dataclasses.dataclass
class PreparedData:
    train: list[NamedPart]
    validation: list[NamedPart]
    recipe: dict[str, Any]
    learned_before: TrainedPrompts = dataclasses.field(default_factory=TrainedPrompts)
    """What the model had been trained on before this job."""

    def trained_prompts(self) -> TrainedPrompts:
        """Those of this job alone."""
        return _prompts_of(self.train)

    def is_held_out(self, source: NamedPart) -> bool:
        """Whether a validation set was taken out of a training source."""
        return any(source.account is each.account for each in self.train)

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

    def labels(self, is_classifier: bool) -> list[str] | None:
        """The replies of the training rows, if they are labels that may be saved with a model."""
        replies = ShortReplies.joined(_short_replies(source.account) for source in self.train)
        return replies.labels(sum(len(source.part) for source in self.train), is_classifier)

    def save(self, folder: Path) -> None:
        """Write a `DatasetDict` that can also be named as `data.train`."""
        splits = {"train": self.train, "validation": self.validation}
        splits = {split: sources for split, sources in splits.items() if sources}
        for split, sources in splits.items():
            write_examples(folder / split, (each for s in sources for each in s.part.examples()))
        files.write_json(folder / "dataset_dict.json", {"splits": list(splits)})
        listing = {
            split: [
                {"name": s.name, "examples": len(s.part), "weight": s.weight, "account": s.account}
                for s in sources
            ]
            for split, sources in splits.items()
        }
        manifest = {"format_version": PREPARED_FORMAT, "recipe": self.recipe, "splits": listing}
        files.write_json(folder / MANIFEST_FILE, manifest)


def _prompts_of(sources: list[NamedPart]) -> TrainedPrompts:
    trained = TrainedPrompts()
    for source in sources:
        trained |= source.trained_prompts()
    return trained


def _short_replies(account: dict[str, Any]) -> dict[str, list[int]] | None:
    if "replies" not in account:
        return account.get("short_replies")
    # Formats 1 and 2 do not say which of them recur. An empty one means that they are no labels.
    replies = account["replies"]
    return None if "" in replies else {reply: [] for reply in replies}


def is_prepared(source: Source) -> bool:
    if buckets.is_out_of_reach(source.path):
        return False
    return (paths.path_of(source.path) / MANIFEST_FILE).is_file()


def prepared_recipe(data: Data) -> dict[str, Any]:
    """How the first prepared folder among the sources was made, which sets a job's defaults."""
    first = next(filter(is_prepared, data.train.values()), None)
    return dict(read_manifest(paths.path_of(first.path))["recipe"]) if first else {}


def _key(split: str, name: str) -> str:
    return f"{_PATH}.{split}" + (f".{name}" if name else "")


class _Use(NamedTuple):
    """A source, and what the job uses it for."""

    split: str
    name: str
    source: Source
    holds_out: bool

    @property
    def key(self) -> str:
        return _key(self.split, self.name)


def _uses(data: Data) -> list[_Use]:
    """Training sources come first. One that has validation files of its own holds nothing out."""
    training, validation = [], []
    for name, source in data.train.items():
        has_files = _has_validation_files(data, name)
        holds_out = data.validation is None and data.holdout != 0 and not has_files
        training.append(_Use("train", name, source, holds_out))
        if has_files:
            changes = {"split": "validation", "fraction": 1.0, "by": None, "weight": None}
            validation.append(_Use("validation", name, source.model_copy(update=changes), False))
    for name, source in (data.validation or {}).items():
        validation.append(_Use("validation", name, source, False))
    return training + validation


def _has_validation_files(data: Data, name: str) -> bool:
    source = data.train[name]
    is_decided = data.validation is not None or data.holdout is not None
    if is_decided or is_on_hub(source.path) or is_prepared(source):
        return False
    return open_in_job(data, "train", name).has_other_split("validation")


def open_in_job(data: Data, split: str, name: str) -> OpenSource:
    return _open(data, _Use(split, name, getattr(data, split)[name], False), streams=False)


def _open(data: Data, use: _Use, streams: bool) -> OpenSource:
    source = use.source
    if source.columns is None:
        source = source.model_copy(update={"columns": data.columns})
    streams_for = cache_folder(data.cache) if streams else None
    return open_source(source, use.key, use.split, streams_for)


def _stretches(data: Data, use: _Use, opened: OpenSource) -> list[sharding.Stretch]:
    return sharding.stretches(opened, use.key, use.split, data.shard_bytes, use.holds_out)


def stretches_to_shard(data: Data) -> list[sharding.Stretch]:
    """Those of all its sources, or none if they are small or some are prepared already."""
    uses = _uses(data)
    if any(is_prepared(use.source) for use in uses):
        return []
    opened = [(use, _open(data, use, streams=True)) for use in uses]
    if not any(sharding.is_many_shards(each, data.shard_bytes) for _, each in opened):
        return []
    return [stretch for use, each in opened for stretch in _stretches(data, use, each)]


def name_entries(data: Data, entries: dict[str, dict[str, Entry]]) -> dict[str, list[Entry]]:
    """For the manifest, with the names and weights of their sources."""
    splits: dict[str, list[Entry]] = {"train": [], "validation": []}
    for use in _uses(data):
        entry = entries[use.split][use.key]
        _refuse_empty(use, entry)
        refuse_losses(use.key, use.source, entry["account"], data)
        for split in (split for split in splits if use.key in entries[split]):
            weight = use.source.weight if split == "train" else None
            splits[split].append({"name": use.name, "weight": weight} | entries[split][use.key])
    return splits


def _refuse_empty(use: _Use, entry: Entry) -> None:
    if not entry["examples"]:
        reason = why_empty(entry["account"])
        raise UserError(f"{use.key}: {use.source.path} has no usable row. {reason}")


class _Loaded(NamedTuple):
    """What one source gives."""

    parts: list[NamedPart]
    held: list[NamedPart] | None
    """What was held out of them when they were written, or None if that is still to do."""


def prepare(
    data: Data, recipe: EncodingConfig, in_shards: bool = True, is_resumed: bool = False
) -> PreparedData:
    """A run that `is_resumed` can no longer change its job, so what it began with is accepted."""
    if not is_resumed:
        _refuse_unused_columns(data)
    cache = Cache(data, recipe)
    prepared = PreparedData([], [], cache.recipe_description)
    unsplit: list[NamedPart] = []
    held: list[NamedPart] = []
    for use in _uses(data):
        if is_prepared(use.source):
            loaded = _from_folder(data, use, cache)
        else:
            loaded = _from_rows(data, use, cache, in_shards)
            if not is_resumed:
                refuse_losses(use.key, use.source, loaded.parts[0].account, data)
        if len(data.train) > 1 and use.source.weight is None and loaded.parts[0].weight is not None:
            raise UserError(
                f"{use.key}: {use.source.path} is a weighted mix. To mix it with other sources, "
                "give each a `weight`."
            )
        getattr(prepared, use.split).extend(loaded.parts)
        if use.holds_out:
            unsplit += loaded.parts if loaded.held is None else []
            held += loaded.held or []
    held += _hold_out(unsplit, data.holdout)
    if recipe.chat and len(unsplit) < len(prepared.train) and len(data.train) > 1:
        held = _without_trained(held, prepared.train)
    if held:
        order = [source.name for source in prepared.train]
        prepared.validation = sorted(
            [*prepared.validation, *held],
            key=lambda source: order.index(source.name) if source.name in order else len(order),
        )
    return prepared


def _from_rows(data: Data, use: _Use, cache: Cache, in_shards: bool) -> _Loaded:
    name, source, opened = use.name, use.source, _open(data, use, in_shards)
    if not (in_shards and sharding.is_many_shards(opened, data.shard_bytes)):
        store, account = cache.tokenized(opened, use.key)
        _refuse_empty(use, {"examples": len(store), "account": account})
        return _Loaded([NamedPart(name, source.path, Part(store), account, source.weight)], None)
    folder = cache.sharded(_stretches(data, use, opened))
    manifest = read_manifest(folder)
    _refuse_empty(use, manifest["splits"][use.split][0])
    return _Loaded(
        _parts(folder, manifest, use.split, name, source, cache.root),
        _parts(folder, manifest, "validation", name, source, cache.root),
    )


def _hold_out(sources: list[NamedPart], share: float | None) -> list[NamedPart]:
    """Takes the validation rows out of these sources, and returns them."""
    parts = []
    for source in sources:
        if not isinstance(source.part, Part):
            raise UserError(
                f"{_PATH}.holdout: {source.path} was split when it was prepared. Remove it here, "
                "and set it in the job that prepares."
            )
        parts.append(source.part)
    taken = []
    marks = held_out([part.groups() for part in parts], share)
    for source, part, is_held in zip(sources, parts, marks, strict=True):
        if is_held.any():
            taken.append(dataclasses.replace(source, part=part.select(is_held), weight=None))
            source.part = part.select(~is_held)
    return taken


def _without_trained(held: list[NamedPart], train: list[NamedPart]) -> list[NamedPart]:
    """A source that was split by itself may have held out a prompt that another one trains on."""
    kept = []
    for source in held:
        others = _prompts_of([each for each in train if each.account is not source.account])
        origins = source.part.origins()
        is_trained = others.include(each.prompts[-1] if each.prompts else 0 for each in origins)
        if is_trained.any():
            log.info(
                "%d examples of %s are not held out, as another source trains on their prompts.",
                is_trained.sum(),
                source.path,
            )
            # What is held out of one source lies in one file.
            whole = source.part if isinstance(source.part, Part) else next(source.part.parts())
            source = dataclasses.replace(source, part=whole.select(~is_trained))
        if len(source.part):
            kept.append(source)
    return kept


def _refuse_unused_columns(data: Data) -> None:
    sources = [*data.train.values(), *(data.validation or {}).values()]
    folders = [source.path for source in sources if is_prepared(source)]
    is_used = any(source.columns is None and not is_prepared(source) for source in sources)
    if data.columns is not None and folders and not is_used:
        raise UserError(f"{_PATH}.columns: {folders[0]} is prepared already. Remove it.")


def _from_folder(data: Data, use: _Use, cache: Cache) -> _Loaded:
    split, name, source, _ = use
    key, recipe = use.key, cache.recipe_description
    folder = paths.path_of(source.path)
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
    if not parts:
        raise UserError(f"{_PATH}.validation: {source.path} has no validation split.")
    if data.holdout is not None:
        return _Loaded(parts, None)
    return _Loaded(parts, _parts(folder, manifest, "validation", name, source, cache.root))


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
    remedy = "Check `data.max_length` and `data.columns`."
    if "overlong" in account["counts"]:
        remedy = describe_needed_length(account)
    return f"Dropped: {'; '.join(reasons)}. {remedy}"
