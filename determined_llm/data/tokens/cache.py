"""Tokenizes a source once, for every rank, node and trial that sees the same cache folder."""

import itertools
from pathlib import Path
from typing import Any

import filelock

from determined_llm.config.data_settings import Data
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
from determined_llm.data.tokens.sharding import ShardWriter, Stretch
from determined_llm.data.tokens.store import DATA_FILE, Store, write_examples
from determined_llm.data.tokens.workers import Workers
from determined_llm.records.listing import build_unless_sound, building_listed_folder, find_damage
from determined_llm.records.run_folder import FORMAT_VERSION
from determined_llm.storage import files, paths
from determined_llm.storage.paths import AnyPath
from determined_llm.utils.console import log

_ACCOUNT_FILE = "account.json"
# As prepared folders describe them.
_KINDS_OF_ROWS: dict[str, dict[str, object]] = {"text": {}, "replies": {}, "pairs": {"pairs": True}}


class Cache:
    def __init__(self, data: Data, recipe: EncodingConfig) -> None:
        self.root = cache_folder(data.cache)
        self._data, self._recipe = data, recipe
        self.recipe_description = {
            "tokenizer": tokenizer_digest(recipe.tokenizer),
            "chat_template": recipe.chat.template if recipe.chat else None,
            "max_length": recipe.max_length,
            "overlong": recipe.overlong,
        } | _KINDS_OF_ROWS.get(recipe.rows, {"rows": recipe.rows})
        if recipe.prompt_template:
            self.recipe_description["prompt_template"] = recipe.prompt_template

    def tokenized(self, opened: OpenSource, key: str) -> tuple[Store, dict[str, Any]]:
        """The source's examples in one file, and the account of its rows."""
        with naming_cache(self.root, f"{key}: cannot prepare it"):
            self.root.mkdir(parents=True, exist_ok=True)
            entry = self.root / self._entry_name(opened, self._recipe.version)
            build_unless_sound(entry, lambda: self._build(opened, entry))
            hold(entry)
            return Store(entry / DATA_FILE), files.read_json(entry / _ACCOUNT_FILE)

    def earlier_digest(self, opened: OpenSource, version: int) -> str | None:
        """That of the tokens which these very files had by earlier rules, if they are here."""
        account = self.root / self._entry_name(opened, version) / _ACCOUNT_FILE
        return str(files.read_json(account)["digest"]) if account.is_file() else None

    def shard_writer(self, folder: AnyPath, stretches: list[Stretch]) -> ShardWriter:
        settings = self._recipe, self.recipe_description, self._data.shard_bytes, self._data.holdout
        return ShardWriter(folder, self.root, *settings, stretches)

    def sharded(self, stretches: list[Stretch]) -> Path:
        """A prepared folder of one source."""
        writer, first = self.shard_writer(self.root, stretches), stretches[0]
        with naming_cache(self.root, f"{first.key}: cannot prepare it"):
            self.root.mkdir(parents=True, exist_ok=True)
            writer.names = paths.in_parallel(writer.name_stretch, range(len(stretches)))
            job = preparing.job_digest(writer, None)
            entry = self.root / job
            writer.folder = preparing.work_folder(entry)
            if not _is_sound(entry, job):
                with filelock.FileLock(entry.with_suffix(".lock")):
                    if not _is_sound(entry, job):
                        log.info("Tokenizing %s into %s", first.opened.source.path, entry)
                        self._build_shards(writer, job, entry)
            hold(entry)
        return entry

    def _build_shards(self, writer: ShardWriter, job: str, entry: Path) -> None:
        if not preparing.find_written(entry, job):
            preparing.begin(writer.folder)
            splits = preparing.write_shards(writer, Workers())
            named = {
                split: [each | {"name": "", "weight": None} for each in entries.values()]
                for split, entries in splits.items()
            }
            preparing.write_manifest(writer, named, job)
        preparing.publish(writer.folder, entry)

    def _entry_name(self, opened: OpenSource, version: int) -> str:
        content = content_digests(opened, self.root)
        settings = source_settings(opened.source)
        return digest_of([[FORMAT_VERSION, version], content, settings, self.recipe_description])

    def _build(self, opened: OpenSource, entry: Path) -> None:
        log.info("Tokenizing %s into %s", opened.source.path, entry)
        encoder = self._recipe.build_encoder(opened.source)
        items = opened.read(encoder.layouts.is_header)
        with building_listed_folder(entry) as folder:
            digest = write_examples(folder, encoder.encode(items))
            account = encoder.account() | {"format_version": FORMAT_VERSION, "digest": digest}
            files.write_json(folder / _ACCOUNT_FILE, account)


def _is_sound(entry: Path, job: str) -> bool:
    """Reading all of a large one would slow each start. Its shards are checked as they are used."""
    if not preparing.is_written(entry, job):
        return False
    shards = itertools.islice(entry.glob("*/*.arrow"), WINDOW_SHARDS + 1)
    return len(list(shards)) > WINDOW_SHARDS or not find_damage(entry)
