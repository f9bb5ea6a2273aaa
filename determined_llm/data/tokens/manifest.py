"""Reads and writes `prepared.json`, the manifest that says what a prepared folder holds.

    {"format_version": 3, "recipe": {...}, "splits": {"train": [ENTRY, ...], "validation": [...]}}

`recipe` holds the settings that made the tokens, and each ENTRY is a `SourceEntry`.

A *prepared folder* holds tokenized data as Arrow files, which are called *shards*.
"""

from pathlib import PurePosixPath
from typing import Any

from determined_llm.data.tokens.accounts import Account, add_up
from determined_llm.data.tokens.digests import digest_of
from determined_llm.data.tokens.shards import WrittenShard, as_listed
from determined_llm.data.tokens.store import describe_sizes
from determined_llm.records.damage import refuse_damaged
from determined_llm.storage import checksums, files
from determined_llm.storage.checksums import check_format
from determined_llm.storage.interface import StoredPath
from determined_llm.utils.errors import Damage, UserError

MANIFEST_FILE = "prepared.json"
PREPARED_FORMAT = 4
"""Format 1 had no shards, formats 1 and 2 had no keys of prompts, and format 4 adds pictures."""
_FORMAT_OF_TEXT = 3

SourceEntry = dict[str, Any]
"""One source in one split: its `name`, `weight`, `examples`, `account`, `sizes` and `shards`.

Earlier releases wrote entries without the last two, and kept a whole split in one file.
"""


def describe_source(shards: list[WrittenShard], account: Account) -> SourceEntry:
    """Return a source's manifest entry, to which the caller adds `name` and `weight`.

    `account` holds the statistics of the source's rows, such as how many were dropped.
    """
    lengths = add_up(dict(shard["lengths"]) for shard in shards)
    sizes = describe_sizes(lengths, sum(shard["labelled"] for shard in shards))
    listed = [as_listed(shard) for shard in shards if shard["examples"]]
    return {"examples": sizes["examples"], "account": account, "sizes": sizes, "shards": listed}


def write_manifest(
    folder: StoredPath,
    recipe: dict[str, Any],
    splits: dict[str, list[SourceEntry]],
    job: str | None = None,
) -> dict[str, str]:
    """Write the manifest for the shards in `folder`, and metadata for `datasets.load_from_disk`.

    `job` is a digest of the inputs and settings, by which a later launch can tell that the work is
    done. Return the checksums of the shards and of the files written here, keyed by relative path.
    Raise `UserError` if a shard in `splits` is missing from the folder.
    """
    splits = {split: entries for split, entries in splits.items() if entries}
    contents: dict[str, object] = {"dataset_dict.json": {"splits": list(splits)}}
    listed: dict[str, str] = {}
    for split, entries in splits.items():
        of_split = {}
        for entry in entries:
            of_split.update({shard.file: shard.checksum for shard in entry["shards"]})
        contents[f"{split}/dataset_info.json"] = {}
        contents[f"{split}/state.json"] = _dataset_state(of_split)
        listed |= of_split
    missing = listed.keys() - folder.files().keys()
    if missing:
        raise UserError(
            f"{folder} lacks {min(missing)}. Put the output where all nodes see it, and run again."
        )
    # Only data with pictures would be misread by a release that knows none.
    accounts = [entry["account"] for entries in splits.values() for entry in entries]
    has_pictures = any("pictures" in account["counts"] for account in accounts)
    version = PREPARED_FORMAT if has_pictures else _FORMAT_OF_TEXT
    manifest = {"format_version": version, "recipe": recipe, "job": job, "splits": splits}
    contents[MANIFEST_FILE] = checksums.seal(manifest)
    for name, content in contents.items():
        with (folder / name).writing() as path:
            files.write_json(path, content)
            listed[name] = checksums.hash_file(path)
    return listed


def _dataset_state(shard_checksums: dict[str, str]) -> dict[str, object]:
    """Return the `state.json` that `save_to_disk` would write. Calling it would copy all tokens."""
    return {
        "_data_files": [{"filename": PurePosixPath(file).name} for file in shard_checksums],
        "_fingerprint": digest_of(shard_checksums)[:16],
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": None,
    }


def read_manifest(folder: StoredPath) -> dict[str, Any]:
    """Return a prepared folder's manifest. Refuse one that is unfinished, damaged or too new."""
    folder.refuse_unfinished()
    path = folder / MANIFEST_FILE
    stored = files.read_json(path)
    if isinstance(stored, dict):
        # A manifest from an earlier release has no checksum of its own, so verify the folder
        # against its list of file checksums instead.
        if "checksum" not in stored and folder.on_disk:
            refuse_damaged(folder.on_disk)
        if isinstance(stored.get("format_version"), int):
            check_format(stored["format_version"], folder, PREPARED_FORMAT)
    manifest = checksums.unseal(stored)
    if manifest is None:
        raise Damage(f"{path} is damaged: it does not match its checksum. Prepare the data again.")
    return manifest
