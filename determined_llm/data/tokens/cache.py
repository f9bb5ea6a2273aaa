"""Tokenizes a source once, for every rank, node and trial that sees the same cache folder."""

import itertools
from pathlib import Path
from typing import Any

import filelock

from determined_llm.config.data import Data
from determined_llm.data.pictures import embedded
from determined_llm.data.reading.sources import OpenSource
from determined_llm.data.tokens import preparing
from determined_llm.data.tokens.cache_entries import explaining_cache_errors, hold
from determined_llm.data.tokens.digests import (
    cache_folder,
    content_digests,
    digest_of,
    pictures_digest,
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
    """One job's view of the token cache. `recipe` holds the tokenizer and the encoding settings.

    An *entry* is a folder with one tokenized source, stored as Arrow files (*shards*) and a
    manifest. Its name is a digest of the source's content and of the settings. A *stretch* is one
    large file of a source, or several consecutive small ones.
    """

    def __init__(self, data: Data, recipe: EncodingConfig) -> None:
        self.root = cache_folder(data.cache)
        self.recipe_description = _describe(recipe)
        self._data = data
        self._recipe = recipe
        embedded.use_cache(self.root)

    def tokenized(self, stretches: list[Stretch], key: str) -> StoredPath:
        """Return the folder of a source's cache entry, tokenizing the source first if necessary.

        `stretches` are all of the source's stretches. Any number of processes may call this at
        once: one does the work, and the others wait. A damaged entry is rebuilt. `key` is the
        source's key in the job config, for messages.
        """
        with explaining_cache_errors(self.root, f"{key}: cannot prepare it"):
            self.root.mkdir(parents=True, exist_ok=True)
            names = in_parallel(self.name_stretch, stretches)
            job = digest_of([names, None])  # The task `prepare` has weights in place of None.
            entry = self.root / job
            if not _is_usable(entry, job):
                # The lock is released if its holder dies. It has no timeout, because tokenizing may
                # take arbitrarily long.
                with filelock.FileLock(entry.with_suffix(".lock")):
                    if not _is_usable(entry, job):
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
        """Return a digest of a stretch's content and settings. This may read all its files."""
        content = content_digests(stretch.opened, self.root)
        settings = source_settings(stretch.opened.source)
        rules = [self._recipe.version, self.recipe_description, self._data.shard_bytes]
        holdout = [self._data.holdout] if stretch.holds_out else False
        place = [stretch.key, stretch.number, holdout]
        return digest_of(
            [content, settings, rules, place, *self._describe_pictures(stretch.opened)]
        )

    def _describe_pictures(self, opened: OpenSource) -> list[object]:
        """Return what else the shards of rows with pictures depend on, and nothing for text."""
        processor = self._recipe.pictures
        if processor is None:
            return []
        if opened.hub:  # Its rows are not read until they are tokenized.
            return [opened.source.path, processor.name]
        content = pictures_digest(opened, self.root)
        if content is None:
            return []
        # The shards hold the pictures' addresses, so they do not serve a copy in another folder.
        places = [str(path.on_disk.absolute() if path.on_disk else path) for path in opened.paths]
        return [content, places, processor.digest]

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
    if recipe.pictures and recipe.pictures.changes:
        description["images"] = recipe.pictures.changes
    return description


def _is_usable(entry: Path, job: str) -> bool:
    if not preparing.is_written(path_of(entry), job):
        return False
    # Verify checksums only for a small entry. Reading all of a large one would slow every launch,
    # and its shards are verified when they are opened.
    first_shards = list(itertools.islice(entry.glob("*/*.arrow"), WINDOW_SHARDS + 1))
    return len(first_shards) > WINDOW_SHARDS or not find_damage(entry)
