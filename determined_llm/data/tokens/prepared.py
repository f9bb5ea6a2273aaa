"""A job's data, ready to train on: its sources tokenized, split and weighted.

A *source* is one data set in the job's `data` section. A *part* is the indexable examples that one
source gives to one split. A *prepared folder* holds tokenized data as Arrow files (*shards*) and a
manifest. The *recipe* is the tokenizer and the encoding settings. Example:

    data = prepare(job.dataset, recipe)
    first_example = data.train[0].part[0]
"""

import dataclasses
import json
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from determined_llm.config.data import Data, Source
from determined_llm.data.tokens import cache_entries, uses
from determined_llm.data.tokens.accounts import Account, refuse_lost_data
from determined_llm.data.tokens.cache import TokenCache
from determined_llm.data.tokens.digests import digest_of
from determined_llm.data.tokens.encoding import EncodingConfig
from determined_llm.data.tokens.holdout import held_out
from determined_llm.data.tokens.manifest import (
    SourceEntry,
    describe_source,
    read_manifest,
    write_manifest,
)
from determined_llm.data.tokens.order import is_large
from determined_llm.data.tokens.overlap import TrainedPrompts
from determined_llm.data.tokens.shard_writer import cut_into_stretches, is_many_shards
from determined_llm.data.tokens.shards import Shard, ShardedPart, write_shard
from determined_llm.data.tokens.short_replies import ShortReplies
from determined_llm.data.tokens.store import ExampleStore, Part
from determined_llm.data.tokens.uses import DATA_KEY, SourceUse
from determined_llm.records.damage import refuse_damaged
from determined_llm.storage.interface import StoredPath
from determined_llm.storage.paths import path_of
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError

_UNSHARDED_FILE = "data-00000-of-00001.arrow"
"""The one file in which earlier releases kept all the sources of a split."""


@dataclasses.dataclass
class NamedPart:
    """The examples that one source gives to one split."""

    name: str
    """The source's name in the job, which is empty for an only source."""
    path: str
    part: Part | ShardedPart
    account: Account
    """Statistics of the source's rows. A part held out of this source shares the same object."""
    weight: float | None = None
    """The source's share of each epoch, if the job gives weights."""

    def trained_prompts(self) -> TrainedPrompts:
        """Return the hashes of these examples' prompts, for detecting overlap with test data.

        For a large corpus only the source's name is returned, since collecting the hashes would
        read all of it at every launch. The same goes for an old format that has no hashes.
        """
        keys = None if is_large([self.part.shard_sizes]) else self.part.prompt_keys()
        if keys is None:
            return TrainedPrompts(unlisted=frozenset([PurePath(self.path).name]))
        return TrainedPrompts(keys)


@dataclasses.dataclass
class PreparedData:
    """A job's training and validation examples, with one `NamedPart` for each source."""

    train: list[NamedPart]
    validation: list[NamedPart]
    recipe: dict[str, Any]
    """The settings that made the tokens, as a manifest holds them."""
    learned_before: TrainedPrompts = dataclasses.field(default_factory=TrainedPrompts)
    """What the model had been trained on before this job."""

    def trained_prompts(self) -> TrainedPrompts:
        """Return the prompts of this job's training rows, without `learned_before`."""
        return _prompts_of(self.train)

    def is_held_out(self, source: NamedPart) -> bool:
        """Return whether a validation set was taken out of a training source."""
        return any(source.account is each.account for each in self.train)

    def fingerprint(self) -> str:
        """Return a digest that is equal for the same training examples, order and mix."""
        return digest_of([(s.account["digest"], len(s.part), s.weight) for s in self.train])

    def validation_fingerprint(self) -> str:
        """Return a digest that is equal where validation scores can be compared."""
        return digest_of([(s.name, s.account["digest"], len(s.part)) for s in self.validation])

    def uses_tools(self) -> bool:
        """Return whether any training or validation row lists or calls tools."""
        return any(s.account["counts"].get("with_tools") for s in self.train + self.validation)

    def has_pictures(self) -> bool:
        """Return whether any training or validation example has a picture."""
        return any(s.account["counts"].get("pictures") for s in self.train + self.validation)

    def shared_system(self) -> str | None:
        """Return the system prompt that all training rows share, or None if they share none."""
        systems: set[str] = set()
        for source in self.train:
            systems.update(source.account.get("systems") or [""])  # "" stands for no system turn.
        if len(systems) != 1:
            return None
        return systems.pop() or None

    def labels(self, is_classifier: bool) -> list[str] | None:
        """Return the distinct training replies if they look like class labels, or else None.

        They are saved with the model. A reply that occurs for only one prompt may be private data,
        so such a reply makes the result None unless `is_classifier` is set.
        """
        replies = ShortReplies.joined(_short_replies(source.account) for source in self.train)
        return replies.labels(sum(len(source.part) for source in self.train), is_classifier)

    def save(self, folder: Path) -> None:
        """Fill an empty folder as a prepared folder, with one shard for each source and split."""
        target = path_of(folder)
        splits: dict[str, list[SourceEntry]] = {"train": [], "validation": []}
        for split, sources in (("train", self.train), ("validation", self.validation)):
            for number, source in enumerate(sources):
                file = f"{split}/data-{number:05d}-of-{len(sources):05d}.arrow"
                shard, _ = write_shard(target, file, source.part.examples())
                entry = describe_source([shard], source.account)
                splits[split].append({"name": source.name, "weight": source.weight} | entry)
        write_manifest(target, self.recipe, splits)


def _prompts_of(sources: list[NamedPart]) -> TrainedPrompts:
    trained = TrainedPrompts()
    for source in sources:
        trained |= source.trained_prompts()
    return trained


def _short_replies(account: Account) -> dict[str, list[int]] | None:
    if "replies" not in account:
        return account.get("short_replies")
    # Formats 1 and 2 do not say which replies recur. An empty reply means that they are no labels.
    replies = account["replies"]
    return None if "" in replies else {reply: [] for reply in replies}


def prepared_recipe(data: Data) -> dict[str, Any]:
    """Return the settings of the first training source that is a prepared folder, or else `{}`.

    They are the job's defaults, such as for `max_length`.
    """
    for source in data.train.values():
        if uses.is_prepared(source):
            return dict(read_manifest(path_of(source.path))["recipe"])
    return {}


class _LoadedSource(NamedTuple):
    """What one source gives. A prepared folder may give several parts."""

    parts: list[NamedPart]
    held: list[NamedPart] | None
    """What was held out of the parts when they were written, or None if that is still to do."""


def prepare(data: Data, recipe: EncodingConfig, is_resumed: bool = False) -> PreparedData:
    """Return a job's examples, tokenizing any source that is neither prepared nor in the cache.

    Every rank may call it, and they all get the same examples. Raise `UserError` if the job would
    lose data or ignore `data.columns`. Those two checks are skipped if `is_resumed` is set, because
    the config of a resumed job cannot be corrected any more.
    """
    if not is_resumed:
        _refuse_unused_columns(data)
    cache = TokenCache(data, recipe)
    splits: dict[str, list[NamedPart]] = {"train": [], "validation": []}
    unsplit: list[NamedPart] = []
    held: list[NamedPart] = []
    for use in uses.list_uses(data):
        if uses.is_prepared(use.source):
            loaded = _from_folder(data, use, cache)
            _refuse_other_processor(use, loaded.parts, recipe)
        else:
            loaded = _from_rows(data, use, cache)
            if not is_resumed:
                refuse_lost_data(use.key, use.source, loaded.parts[0].account, data)
        if len(data.train) > 1 and use.source.weight is None and loaded.parts[0].weight is not None:
            raise UserError(
                f"{use.key}: {use.source.path} is a weighted mix. To mix it with other sources, "
                "give each a `weight`."
            )
        splits[use.split] += loaded.parts
        if use.holds_out and loaded.held is None:
            unsplit += loaded.parts
        elif use.holds_out and loaded.held:
            held += loaded.held
    train = splits["train"]
    validation = splits["validation"]
    held += _hold_out(unsplit, data.holdout)
    some_were_split_alone = len(unsplit) < len(train) and len(data.train) > 1
    if recipe.renderer and some_were_split_alone:
        held = _without_trained(held, train)
    if held:
        validation = _in_order_of(train, validation + held)
    return PreparedData(train, validation, cache.recipe_description)


def _in_order_of(train: list[NamedPart], validation: list[NamedPart]) -> list[NamedPart]:
    names = [source.name for source in train]

    def place(source: NamedPart) -> int:
        return names.index(source.name) if source.name in names else len(names)

    return sorted(validation, key=place)


def _from_rows(data: Data, use: SourceUse, cache: TokenCache) -> _LoadedSource:
    opened = use.open(data, streams=True)
    if is_many_shards(opened, data.shard_bytes):
        entry = cache.tokenized(use.stretches(opened, data.shard_bytes), use.key)
        folder = _PreparedFolder(entry, cache.root)
        use.refuse_if_empty(folder.entries(use.split)[0])
        parts = folder.parts(use.split, use.name, use.source)
        return _LoadedSource(parts, held=folder.parts("validation", use.name, use.source))
    # A small source is cached unsplit and without its config key or split name, so one entry serves
    # every job. It is split in memory, together with the job's other small sources.
    whole = cut_into_stretches(opened, "", "train", data.shard_bytes, holds_out=False)
    folder = _PreparedFolder(cache.tokenized(whole, use.key), cache.root)
    (stored,) = folder.entries("train")
    use.refuse_if_empty(stored)
    (part,) = folder.sharded_part(stored).parts()
    named = NamedPart(use.name, use.source.path, part, stored["account"], use.source.weight)
    return _LoadedSource([named], held=None)


def _from_folder(data: Data, use: SourceUse, cache: TokenCache) -> _LoadedSource:
    source = use.source
    folder = _PreparedFolder(path_of(source.path), cache.root)
    folder.check_whole_if_small()
    ours = cache.recipe_description
    changed = [name for name in ours | folder.recipe if folder.recipe.get(name) != ours.get(name)]
    if "images" in changed:
        theirs = folder.recipe.get("images")
        section = f"`images: {json.dumps(theirs)}`" if theirs else "no settings under `images`"
        raise UserError(
            f"{use.key}: {source.path} was prepared with {section}, and this job's differ. Give "
            "the job the same, or prepare the data again."
        )
    if changed:
        raise UserError(
            f"{use.key}: {source.path} was prepared with another {' and '.join(changed)}, or for "
            "another task. Use the settings that it was prepared with, or prepare it again."
        )
    unused = source.model_fields_set - {"path", "weight"}
    if unused:
        raise UserError(f"{use.key}.{min(unused)}: {source.path} is prepared already. Remove it.")
    parts = folder.parts(use.split, use.name, source)
    if not parts:
        raise UserError(f"{DATA_KEY}.validation: {source.path} has no validation split.")
    if data.holdout is not None:
        return _LoadedSource(parts, held=None)
    return _LoadedSource(parts, held=folder.parts("validation", use.name, source))


def _refuse_other_processor(use: SourceUse, parts: list[NamedPart], recipe: EncodingConfig) -> None:
    """Refuse prepared pictures that this model would give other tokens, or could not read."""
    for theirs in {part.account["processor"] for part in parts if "processor" in part.account}:
        if recipe.pictures is None or recipe.pictures.token_digest != theirs:
            raise UserError(
                f"{use.key}: {use.source.path} has pictures, and was prepared for a model that "
                "reads them in another way. Name that model, or prepare the data again."
            )


def _hold_out(sources: list[NamedPart], share: float | None) -> list[NamedPart]:
    """Take the validation rows out of these sources, which are changed, and return those rows."""
    parts = []
    for source in sources:
        if len(source.part.shard_sizes) > 1:
            raise UserError(
                f"{DATA_KEY}.holdout: {source.path} was split when it was prepared. Remove it "
                "here, and set it in the job that prepares."
            )
        parts.append(next(source.part.parts()))
    taken = []
    marks = held_out([part.groups() for part in parts], share)
    for source, part, is_held in zip(sources, parts, marks, strict=True):
        if is_held.any():
            taken.append(dataclasses.replace(source, part=part.select(is_held), weight=None))
            source.part = part.select(~is_held)
    return taken


def _without_trained(held: list[NamedPart], train: list[NamedPart]) -> list[NamedPart]:
    """Drop the held-out rows whose prompts another source trains on.

    There may be such rows where a source was split by itself.
    """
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
            whole = next(source.part.parts())  # What is held out of one source lies in one file.
            source = dataclasses.replace(source, part=whole.select(~is_trained))
        if len(source.part):
            kept.append(source)
    return kept


def _refuse_unused_columns(data: Data) -> None:
    if data.columns is None:
        return
    sources = [*data.train.values(), *(data.validation or {}).values()]
    folders = [source.path for source in sources if uses.is_prepared(source)]
    is_used = any(source.columns is None and source.path not in folders for source in sources)
    if folders and not is_used:
        raise UserError(f"{DATA_KEY}.columns: {folders[0]} is prepared already. Remove it.")


def open_folder(folder: StoredPath, cache: Path) -> PreparedData:
    """Return a prepared folder's examples as they are stored, without checking them against a job.

    `cache` is the folder for copies of what lies in object storage.
    """
    opened = _PreparedFolder(folder, cache)
    source = Source(path=str(folder))
    train = opened.parts("train", "", source)
    validation = opened.parts("validation", "", source)
    return PreparedData(train, validation, opened.recipe)


class _PreparedFolder:
    """A prepared folder of any format, whose manifest has been read."""

    def __init__(self, path: StoredPath, cache: Path) -> None:
        self._path = path
        self._cache = cache
        manifest = read_manifest(path)
        self._splits: dict[str, list[SourceEntry]] = manifest["splits"]
        self.recipe: dict[str, Any] = manifest["recipe"]

    def entries(self, split: str) -> list[SourceEntry]:
        return self._splits.get(split, [])

    def check_whole_if_small(self) -> None:
        """Check a folder with one shard per source for damage now, downloading it if it is remote.

        A larger folder is fetched and checked shard by shard, as training reaches each.
        """
        is_small = all(len(entry.get("shards", ())) == 1 for entry in self.entries("train"))
        if not is_small:
            return
        if self._path.on_disk:
            refuse_damaged(self._path.on_disk)
        else:
            # A holdout reads these shards by their paths, so the copies must stay for the run.
            copy = cache_entries.downloaded(self._path, self._path.files(), self._cache)
            self._path = path_of(copy)

    def parts(self, split: str, name: str, source: Source) -> list[NamedPart]:
        """Return a part for each entry of a split. `name` and `source` come from the job."""
        entries = self.entries(split)
        shares = [
            each["examples"] if each["weight"] is None else each["weight"] for each in entries
        ]
        # Give a held-out part the same account object as its training source, so that the summary
        # reports those rows only once.
        trained = [each["account"] for each in self.entries("train")]
        named = []
        for entry, part, share in zip(entries, self._examples(split), shares, strict=True):
            weight = entry["weight"]
            if source.weight is not None and split == "train":
                weight = source.weight * share / sum(shares)
            account = next((each for each in trained if each == entry["account"]), entry["account"])
            full_name = "_".join(filter(None, [name, entry["name"]]))
            named.append(NamedPart(full_name, source.path, part, account, weight))
        return named

    def sharded_part(self, entry: SourceEntry) -> ShardedPart:
        shards = [Shard(*shard) for shard in entry["shards"]]
        return ShardedPart(self._path, shards, entry["sizes"], self._cache)

    def _examples(self, split: str) -> list[Part | ShardedPart]:
        entries = self.entries(split)
        if all("shards" in entry for entry in entries):
            return [self.sharded_part(entry) for entry in entries]
        # An earlier release wrote the sources one after another into one file.
        folder = self._path.on_disk
        if folder is None:
            folder = cache_entries.downloaded(self._path, self._path.files(), self._cache)
        store = ExampleStore(folder / split / _UNSHARDED_FILE)
        parts: list[Part | ShardedPart] = []
        start = 0
        for entry in entries:
            end = start + entry["examples"]
            parts.append(Part(store, np.arange(start, end)))
            start = end
        return parts
