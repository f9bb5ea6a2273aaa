"""Writes a prepared folder shard by shard, going on from whatever an earlier try has finished."""

import collections
import contextlib
import itertools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from determined_llm.data.tokens.digests import digest_of
from determined_llm.data.tokens.holdout import Pool, choose_groups
from determined_llm.data.tokens.manifest import MANIFEST_FILE, PREPARED_FORMAT
from determined_llm.data.tokens.sharding import (
    RECORDS,
    Lane,
    ShardWriter,
    Tokenized,
    Written,
    as_shard,
)
from determined_llm.data.tokens.short_replies import ShortReplies
from determined_llm.data.tokens.store import dataset_files, describe_sizes
from determined_llm.data.tokens.workers import Workers
from determined_llm.records.listing import LISTING_FILE, find_damage
from determined_llm.records.run_folder import write_stored
from determined_llm.storage import checksums, files, paths
from determined_llm.storage.paths import AnyPath, RemotePath
from determined_llm.utils.errors import Damage, UserError

_OURS = re.compile(r"((train|validation)/)?([0-9a-f]{32}[-0-9a-f]*\.arrow|\.partial-.*)")
Entry = dict[str, Any]
"""One source of one split in the manifest."""


def write_shards(writer: ShardWriter, workers: Workers) -> dict[str, dict[str, Entry]]:
    """Collective. Returns each split's entries, by the keys of their sources."""
    tokenized = _tokenize(writer, workers)
    stretches = {stretch.key: stretch for stretch in writer.stretches}
    to_choose_from = [shards for key, shards in tokenized.items() if stretches[key].holds_out]
    to_split = _plan_holdout(to_choose_from, writer, workers)

    def hold_out(item: tuple[Written, set[int]]) -> tuple[str, tuple[Written, Written]]:
        halves = writer.hold_out(*item)
        workers.advance(1 / len(to_split))
        return item[0]["file"], halves

    halves = dict(workers.map(hold_out, to_split, "Held out"))
    splits: dict[str, dict[str, Entry]] = {"train": {}, "validation": {}}
    for key, shards in tokenized.items():
        account, wholes = _join_accounts(shards), [shard["written"] for shard in shards]
        kept = [halves.get(whole["file"], [whole])[0] for whole in wholes]
        splits[stretches[key].split][key] = _entry(kept, account)
        if held := [halves[whole["file"]][1] for whole in wholes if whole["file"] in halves]:
            splits["validation"][key] = _entry(workers.map(writer.join, [held]), account)
    return splits


def _tokenize(writer: ShardWriter, workers: Workers) -> dict[str, list[Tokenized]]:
    lanes, total = writer.lanes(workers.count), sum(stretch.size for stretch in writer.stretches)

    def work(lane: Lane) -> list[Tokenized]:
        shards, left = [], writer.size_of(lane)
        for shard, was_there in writer.tokenize(lane, workers.check):
            shards.append(shard)
            step = min(writer.shard_bytes, left / 2)  # A compressed file has more than it seems.
            left -= step
            tokens = sum(length * count for length, count in shard["written"]["lengths"])
            workers.advance(step / total, 1, was_there, tokens)
        workers.advance(left / total)
        return shards

    found = {
        (lane.stretch, lane.first + turn * lane.stride): shard
        for lane, shards in zip(lanes, workers.map(work, lanes, "Tokenized"), strict=True)
        for turn, shard in enumerate(shards)
    }
    by_source = collections.defaultdict(list)
    for place in sorted(found):
        by_source[writer.stretches[place[0]].key].append(found[place])
    return by_source


def _add_up(counts: Iterable[Iterable[tuple[Any, int]]]) -> dict[Any, int]:
    total: dict[Any, int] = collections.defaultdict(int)
    for name, count in itertools.chain.from_iterable(counts):
        total[name] += count
    return dict(sorted(total.items()))


def _plan_holdout(
    sources: list[list[Tokenized]], writer: ShardWriter, workers: Workers
) -> list[tuple[Written, set[int]]]:
    """Return the shards that have validation rows, each with the keys of their groups."""
    shards = [shard for source in sources for shard in source]
    candidates = [candidate for shard in shards for candidate in shard["candidates"]]
    keys = {key for candidate in candidates for key in candidate}

    def count(shard: Tokenized) -> dict[int, int]:
        return writer.open(shard["written"]).groups().sizes(keys)

    # A prompt may recur in any shard. Blocks of text have none, so no corpus is read again.
    if any(len(candidate) > 1 for candidate in candidates):
        counted = workers.map(count, shards)
    else:
        counted = [dict(shard["copies"]) for shard in shards]
    sizes = {shard["written"]["file"]: each for shard, each in zip(shards, counted, strict=True)}
    pools = [
        Pool(
            examples=sum(shard["written"]["examples"] for shard in source),
            candidates=[candidate for shard in source for candidate in shard["candidates"]],
            sizes=_add_up(sizes[shard["written"]["file"]].items() for shard in source),
        )
        for source in sources
    ]
    held = choose_groups(pools, writer.holdout)
    found = ((shard["written"], held & sizes[shard["written"]["file"]].keys()) for shard in shards)
    return [(written, groups) for written, groups in found if groups]


def _join_accounts(shards: list[Tokenized]) -> dict[str, Any]:
    accounts = [shard["account"] for shard in shards]
    digests = [shard["written"]["digest"] for shard in shards]
    joined: dict[str, Any] = {"digest": digests[0] if len(shards) == 1 else digest_of(digests)}
    for name in ("counts", "layouts"):
        joined[name] = _add_up(account[name].items() for account in accounts)
    for name in ("unused_columns", "template_changes", "systems"):
        joined[name] = list(dict.fromkeys(item for account in accounts for item in account[name]))
    joined["short_replies"] = ShortReplies.joined(
        each["short_replies"] for each in accounts
    ).prompts
    joined["longest"] = max(account["longest"] for account in accounts)
    firsts = collections.ChainMap(*(account["first_dropped"] for account in accounts))
    return joined | {"first_dropped": dict(sorted(firsts.items()))}


def _entry(written: list[Written], account: dict[str, Any]) -> Entry:
    lengths = _add_up(each["lengths"] for each in written)
    sizes = describe_sizes(lengths, sum(each["labelled"] for each in written))
    shards = [as_shard(each) for each in written if each["examples"]]
    return {"examples": sizes["examples"], "account": account, "sizes": sizes, "shards": shards}


def job_digest(writer: ShardWriter, weights: object) -> str:
    return digest_of([writer.names, weights])


def is_written(folder: AnyPath, job: str) -> bool:
    """Whether it has all the files of this job, and perhaps others."""
    with contextlib.suppress(Damage):
        if (folder / LISTING_FILE).is_file() and (folder / MANIFEST_FILE).is_file():
            manifest = checksums.unseal(files.read_json(folder / MANIFEST_FILE)) or {}
            return bool(manifest.get("job") == job)
    return False


def work_folder(target: AnyPath) -> AnyPath:
    """Object storage cannot rename a folder, so there the shards go straight to their place."""
    if isinstance(target, RemotePath):
        return target
    return target.resolve().with_name(f".{target.resolve().name}.shards")


def find_written(target: AnyPath, job: str) -> AnyPath | None:
    """The result, or a work folder that needs only to be published."""
    for folder in (target, work_folder(target)):
        if is_written(folder, job) and not (isinstance(folder, Path) and find_damage(folder)):
            return folder
    return None


def begin(folder: AnyPath) -> None:
    if isinstance(folder, RemotePath):
        paths.mark_unfinished(folder, kind="prepared data")
    if (folder / LISTING_FILE).is_file():  # Another job's, or one of damaged files.
        (folder / LISTING_FILE).unlink()


def write_manifest(writer: ShardWriter, splits: dict[str, list[Entry]], job: str) -> None:
    """With the files by which `datasets` opens the folder, and last of all its listing."""
    splits = {split: entries for split, entries in splits.items() if entries}
    manifest = {"format_version": PREPARED_FORMAT, "recipe": writer.recipe_description, "job": job}
    described: dict[str, object] = {"dataset_dict.json": {"splits": list(splits)}}
    listed: dict[str, str] = {}
    for split, entries in splits.items():
        shards = {shard.file: shard.checksum for entry in entries for shard in entry["shards"]}
        names = [Path(file).name for file in shards]
        about = dataset_files(names, digest_of(shards))
        described |= {f"{split}/{name}": content for name, content in about.items()}
        listed |= shards
    if missing := listed.keys() - paths.names_in(writer.folder):
        raise UserError(
            f"{writer.folder} lacks {min(missing)}. Put the output where all nodes see it, and "
            "run again."
        )
    described[MANIFEST_FILE] = checksums.seal(manifest | {"splits": splits})
    for name, content in described.items():
        with paths.writing(writer.folder / name) as path:
            files.write_json(path, content)
            listed[name] = checksums.hash_file(path)
    with paths.writing(writer.folder / LISTING_FILE) as path:
        write_stored(path, {"files": list(listed), "checksums": listed})


def publish(folder: AnyPath, target: AnyPath) -> None:
    """Remove what served only the work, and let jobs read the rest."""
    listed = {LISTING_FILE, paths.UNFINISHED, *files.read_json(folder / LISTING_FILE)["files"]}
    paths.remove_folder(folder / RECORDS)
    strays = [name for name in set(paths.names_in(folder)) - listed if _OURS.fullmatch(name)]
    paths.in_parallel(lambda name: (folder / name).unlink(), strays)
    if isinstance(folder, RemotePath):
        (folder / paths.UNFINISHED).unlink()
    elif isinstance(target, Path) and folder != target:
        files.publish_folder(folder, target.resolve())
