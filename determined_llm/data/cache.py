"""Tokenizes a source once, for every rank, node and trial that sees the same cache folder."""

from pathlib import Path
from typing import Any

from determined_llm.config.data_settings import Source
from determined_llm.data.digests import SOURCE_SETTINGS, digest_of, file_digest, tokenizer_digest
from determined_llm.data.encoding import EncodingConfig
from determined_llm.data.rows import sample
from determined_llm.data.sources import OpenSource, format_of, open_source
from determined_llm.data.store import Store, write_examples
from determined_llm.records.listing import build_unless_sound, building_listed_folder
from determined_llm.records.run_folder import FORMAT_VERSION
from determined_llm.utils import files
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError

_ACCOUNT_FILE = "account.json"


class Cache:
    def __init__(self, root: Path, recipe: EncodingConfig) -> None:
        self._root = root
        self._recipe = recipe
        self.recipe_description = {
            "tokenizer": tokenizer_digest(recipe.tokenizer),
            "chat_template": recipe.chat.template if recipe.chat else None,
            "max_length": recipe.max_length,
            "overlong": recipe.overlong,
        } | ({"pairs": True} if recipe.pairs else {})

    def tokenized(self, source: Source, key: str, split: str) -> tuple[Store, dict[str, Any]]:
        """The source's examples, and the account of its rows."""
        opened = open_source(source, key, split, self._recipe.version)
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            entry = self._root / self._entry_name(opened)
            build_unless_sound(entry, lambda: self._build(opened, entry))
            account = files.read_json(entry / _ACCOUNT_FILE)
            store = Store(entry)
        except OSError as error:
            raise UserError(
                f"{key}: cannot prepare it in the cache {self._root}: {error}. Free space there, "
                "or point `data.cache` at another folder."
            ) from None
        return store, account

    def _entry_name(self, opened: OpenSource) -> str:
        content = [(format_of(path), file_digest(path, self._root)) for path in opened.paths]
        settings = opened.source.model_dump(include=SOURCE_SETTINGS)
        versions = [FORMAT_VERSION, self._recipe.version]
        return digest_of([versions, content, settings, self.recipe_description])

    def _build(self, opened: OpenSource, entry: Path) -> None:
        source = opened.source
        log.info("Tokenizing %s into %s", source.path, entry)
        encoder = self._recipe.build_encoder(source.columns)
        items = sample(opened.read(encoder.layouts.is_header), source.fraction)
        with building_listed_folder(entry) as folder:
            digest = write_examples(folder, encoder.encode(items))
            account = encoder.account()
            # Without the file's name: another file with this content shares the entry.
            for reason, where in encoder.first_dropped.items():
                account["first_dropped"][reason] = where.removeprefix(f"{source.path}, ")
            account |= {"format_version": FORMAT_VERSION, "digest": digest}
            files.write_json(folder / _ACCOUNT_FILE, account)
