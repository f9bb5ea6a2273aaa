"""Tokenizes a source once, for every rank, node and trial that sees the same cache folder."""

import itertools
from pathlib import Path
from typing import Any

import filelock

from determined_llm.config.data import Data
from determined_llm.data.reading.sources import OpenSource
from determined_llm.data.tokens import preparing
from determined_llm.data.tokens.cache_entries import hold, naming_cache
from determined_llm.data.tokens.digests import (
    cache_folder,
    content_digests,
    digest_of,
    source_settings,
    tokenizer_digest,
)
from determined_llm.data.tokens.encoding import EncodingConfig
from determined_llm.data.tokens.order import WINDOW_SHARDS
from determined_llm.data.tokens.shard_writer import ShardWriter, Stretch
from determined_llm.data.tokens.workers import Workers
from determined_llm.records.damage import find_damage
from determined_llm.storage import files
from determined_llm.storage.checksums import FORMAT_VERSION
from determined_llm.storage.interface import StoredPath, in_parallel
from determined_llm.storage.paths import path_of
from determined_llm.utils.console import log


class TokenCache:
    """The cache as one job sees it. `recipe` holds all that decides which tokens a row becomes.

    Each entry is a prepared folder of one source, named by a digest of its content and settings.
    """

    def __init__(self, data: Data, recipe: EncodingConfig) -> None:
        self.root = cache_folder(data.cache)
        self.recipe_description = _describe(recipe)
        self._data = data
        self._recipe = recipe

    def tokenized(self, stretches: list[Stretch], key: str) -> StoredPath:
        """Return the entry of the source that has these stretches, making it if need be.

        Any number of processes may ask at once: one does the work, and the others wait. A damaged
        entry is made again. `key` is the source's place in the job, for messages.
        """
        with naming_cache(self.root, f"{key}: cannot prepare it"):
            self.root.mkdir(parents=True, exist_ok=True)
            names = in_parallel(self.name_stretch, stretches)
            job = digest_of([names, None])  # The task `prepare` has weights in place of None.
            entry = self.root / job
            if not _is_sound(entry, job):
                # The lock dies with its holder, and has no timeout for slow work to trip.
                with filelock.FileLock(entry.with_suffix(".lock")):
                    if not _is_sound(entry, job):
                        self._build(entry, stretches, names, job)
            hold(entry)
        return path_of(entry)

    def _build(self, entry: Path, stretches: list[Stretch], names: list[str], job: str) -> None:
        if entry.is_dir():
            damage = find_damage(entry) or "it is not whole"
            log.warning("The cache entry %s is damaged: %s. It is made again.", entry, damage)
        log.info("Tokenizing %s into %s", stretches[0].opened.source.path, entry)
        target = path_of(entry)
        writer = self.shard_writer(preparing.work_folder(target), stretches, names)
        if not preparing.find_written(target, job):
            preparing.begin(writer.folder)
            splits = {}
            for split, by_key in preparing.write_shards(writer, Workers()).items():
                splits[split] = [each | {"name": "", "weight": None} for each in by_key.values()]
            preparing.finish(writer, splits, job)
        preparing.publish(writer.folder, target)

    def name_stretch(self, stretch: Stretch) -> str:
        """Return a digest of all that decides a stretch's shards. This may read all its files."""
        content = content_digests(stretch.opened, self.root)
        settings = source_settings(stretch.opened.source)
        rules = [self._recipe.version, self.recipe_description, self._data.shard_bytes]
        holdout = [self._data.holdout] if stretch.holds_out else False
        return digest_of([content, settings, rules, [stretch.key, stretch.number, holdout]])

    def shard_writer(
        self, folder: StoredPath, stretches: list[Stretch], names: list[str]
    ) -> ShardWriter:
        """Return a writer into `folder` with this job's settings. `name_stretch` gives `names`."""
        return ShardWriter(
            folder=folder,
            cache=self.root,
            recipe=self._recipe,
            recipe_description=self.recipe_description,
            shard_bytes=self._data.shard_bytes,
            holdout=self._data.holdout,
            stretches=stretches,
            names=names,
        )

    def earlier_digest(self, opened: OpenSource, version: int) -> str | None:
        """Return the digest of the tokens that an earlier release made of these very files.

        `version` is that release's `EncodingConfig.version`. Return None if its entry is not here.
        """
        content = content_digests(opened, self.root)
        settings = source_settings(opened.source)
        name = digest_of([[FORMAT_VERSION, version], content, settings, self.recipe_description])
        account = self.root / name / "account.json"
        return str(files.read_json(account)["digest"]) if account.is_file() else None


def _describe(recipe: EncodingConfig) -> dict[str, Any]:
    """Return the recipe as JSON values, as a manifest holds it."""
    description: dict[str, Any] = {
        "tokenizer": tokenizer_digest(recipe.tokenizer),
        "chat_template": recipe.renderer.template if recipe.renderer else None,
        "max_length": recipe.max_length,
        "overlong": recipe.overlong,
    }
    description |= recipe.kind.description
    if recipe.prompt_template:
        description["prompt_template"] = recipe.prompt_template
    return description


def _is_sound(entry: Path, job: str) -> bool:
    if not preparing.is_written(path_of(entry), job):
        return False
    # Reading all of a large entry would slow each start. Its shards are checked as they are used.
    first_shards = list(itertools.islice(entry.glob("*/*.arrow"), WINDOW_SHARDS + 1))
    return len(first_shards) > WINDOW_SHARDS or not find_damage(entry)
