"""Says what a job does with each source under `data`: train on it, split it, or validate on it."""

from typing import NamedTuple

from determined_llm.config.data import Data, Source
from determined_llm.data.reading.sources import OpenSource, is_on_hub, open_source
from determined_llm.data.tokens.accounts import refuse_lost_data, why_empty
from determined_llm.data.tokens.digests import cache_folder
from determined_llm.data.tokens.manifest import MANIFEST_FILE, SourceEntry
from determined_llm.data.tokens.shard_writer import Stretch, cut_into_stretches, is_many_shards
from determined_llm.storage import buckets
from determined_llm.storage.paths import path_of
from determined_llm.utils.errors import UserError

DATA_KEY = "hyperparameters.data"


class SourceUse(NamedTuple):
    """A source, and what the job uses it for."""

    split: str
    """`train` or `validation`."""
    name: str
    """The source's name in the job, which is empty for an only source."""
    source: Source
    holds_out: bool = False
    """Whether validation rows are taken out of this training source."""

    @property
    def key(self) -> str:
        """The source's key in the job config, such as `hyperparameters.data.train.english`."""
        return f"{DATA_KEY}.{self.split}" + (f".{self.name}" if self.name else "")

    def open(self, data: Data, streams: bool = False) -> OpenSource:
        """Find the source's files. With `streams`, a Hub data set is not downloaded."""
        source = self.source
        if source.columns is None:
            source = source.model_copy(update={"columns": data.columns})
        stream_cache = cache_folder(data.cache) if streams else None
        return open_source(source, self.key, self.split, stream_cache)

    def stretches(self, opened: OpenSource, shard_bytes: int) -> list[Stretch]:
        """Cut the opened source into the runs of files that workers tokenize independently."""
        return cut_into_stretches(opened, self.key, self.split, shard_bytes, self.holds_out)

    def refuse_if_empty(self, entry: SourceEntry) -> None:
        """Raise `UserError` if the source's entry in a manifest has no example."""
        if not entry["examples"]:
            reason = why_empty(entry["account"])
            raise UserError(f"{self.key}: {self.source.path} has no usable row. {reason}")


def list_uses(data: Data) -> list[SourceUse]:
    """Return the uses of all the job's sources, with the training sources first.

    If the job sets neither `validation` nor `holdout`, a training folder that also has validation
    files appears twice, once per split, and no rows are held out of it.
    """
    training = []
    validation = []
    for name, source in data.train.items():
        has_files = _has_validation_files(data, name)
        holds_out = data.validation is None and data.holdout != 0 and not has_files
        training.append(SourceUse("train", name, source, holds_out))
        if has_files:
            changes = {"split": "validation", "fraction": 1.0, "by": None, "weight": None}
            validation.append(SourceUse("validation", name, source.model_copy(update=changes)))
    for name, source in (data.validation or {}).items():
        validation.append(SourceUse("validation", name, source))
    return training + validation


def _has_validation_files(data: Data, name: str) -> bool:
    source = data.train[name]
    is_decided_by_job = data.validation is not None or data.holdout is not None
    if is_decided_by_job or is_on_hub(source.path) or is_prepared(source):
        return False
    return SourceUse("train", name, source).open(data).has_other_split("validation")


def is_prepared(source: Source) -> bool:
    """Return whether a source is a folder that the task `prepare` wrote.

    A source in object storage that this machine cannot reach counts as not prepared.
    """
    if buckets.is_out_of_reach(source.path):
        return False
    return (path_of(source.path) / MANIFEST_FILE).is_file()


def stretches_to_shard(data: Data) -> list[Stretch]:
    """Return all sources' stretches (groups of files), for the task `prepare` to tokenize.

    The list is empty if every source fits one shard, or if some source is prepared already.
    """
    uses = list_uses(data)
    if any(is_prepared(use.source) for use in uses):
        return []
    sources = [use.open(data, streams=True) for use in uses]
    if not any(is_many_shards(opened, data.shard_bytes) for opened in sources):
        return []
    stretches = []
    for use, opened in zip(uses, sources, strict=True):
        stretches += use.stretches(opened, data.shard_bytes)
    return stretches


def name_entries(
    data: Data, entries: dict[str, dict[str, SourceEntry]]
) -> dict[str, list[SourceEntry]]:
    """Return each split's entries for a manifest, with their sources' names and weights.

    `entries` comes from `preparing.write_shards`. A source that is empty or lost data is refused.
    """
    splits: dict[str, list[SourceEntry]] = {"train": [], "validation": []}
    for use in list_uses(data):
        entry = entries[use.split][use.key]
        use.refuse_if_empty(entry)
        refuse_lost_data(use.key, use.source, entry["account"], data)
        for split, named in splits.items():
            if use.key in entries[split]:
                weight = use.source.weight if split == "train" else None
                named.append({"name": use.name, "weight": weight} | entries[split][use.key])
    return splits
