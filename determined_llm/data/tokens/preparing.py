"""Writes a prepared folder (tokenized Arrow shards and a manifest), resuming an earlier attempt.

The files are written in a work folder, and readers see them only once all are there:

    if not find_written(target, job):
        begin(writer.folder)                     # It is `work_folder(target)`.
        entries = write_shards(writer, workers)  # All ranks call this. One rank does the rest.
        finish(writer, with_names_and_weights(entries), job)
    publish(writer.folder, target)

`job` is a digest of all that decides the folder's content.
"""

import collections
import contextlib
import re

from determined_llm.data.tokens.accounts import Account, add_up, join_accounts
from determined_llm.data.tokens.digests import digest_of
from determined_llm.data.tokens.holdout import Candidate, SourceCandidates, choose_groups
from determined_llm.data.tokens.manifest import (
    MANIFEST_FILE,
    SourceEntry,
    describe_source,
    write_manifest,
)
from determined_llm.data.tokens.shard_writer import RECORDS, Lane, ShardWriter, TokenizedShard
from determined_llm.data.tokens.shards import WrittenShard
from determined_llm.data.tokens.workers import Workers
from determined_llm.records.damage import find_damage
from determined_llm.storage import checksums, files
from determined_llm.storage.checksums import write_stored
from determined_llm.storage.interface import UNFINISHED, StoredPath, in_parallel
from determined_llm.storage.listing import LISTING_FILE
from determined_llm.utils.errors import Damage

_OUR_FILE = re.compile(r"((train|validation)/)?([0-9a-f]{32}[-0-9a-f]*\.arrow|\.partial-.*)")


def work_folder(target: StoredPath) -> StoredPath:
    """Return the folder in which `target` is written. In object storage that is `target` itself."""
    return target.work_folder("shards")


def is_written(folder: StoredPath, job: str) -> bool:
    """Return whether `finish` was called in this folder for this job. No shard is checked."""
    with contextlib.suppress(Damage):
        if (folder / LISTING_FILE).is_file() and (folder / MANIFEST_FILE).is_file():
            manifest = checksums.unseal(files.read_json(folder / MANIFEST_FILE)) or {}
            return bool(manifest.get("job") == job)
    return False


def find_written(target: StoredPath, job: str) -> StoredPath | None:
    """Return `target` or its work folder if that holds the job's whole, undamaged result."""
    for folder in (target, work_folder(target)):
        if is_written(folder, job) and not (folder.on_disk and find_damage(folder.on_disk)):
            return folder
    return None


def begin(folder: StoredPath) -> None:
    """Mark a work folder as unfinished. The shards that it has already are kept."""
    folder.mark_unfinished(kind="prepared data")
    if (folder / LISTING_FILE).is_file():  # It lists another job's files, or damaged ones.
        (folder / LISTING_FILE).unlink()


def write_shards(writer: ShardWriter, workers: Workers) -> dict[str, dict[str, SourceEntry]]:
    """Tokenize the writer's input files, and split off validation rows. All ranks must call it.

    Return the manifest's entries as `entries[split][key]`, where `key` is the source's key in the
    job config. Rows held out of a training source are under that source's key in `validation`.
    """
    tokenized = _tokenize(writer, workers)
    stretch_of = {stretch.key: stretch for stretch in writer.stretches}
    to_choose_from = [shards for key, shards in tokenized.items() if stretch_of[key].holds_out]
    pieces = _hold_out(to_choose_from, writer, workers) if to_choose_from else {}
    splits: dict[str, dict[str, SourceEntry]] = {"train": {}, "validation": {}}
    for key, shards in tokenized.items():
        kept = []
        held = []
        for shard in shards:
            whole = shard["written"]
            if whole["file"] in pieces:
                kept_piece, held_piece = pieces[whole["file"]]
                kept.append(kept_piece)
                held.append(held_piece)
            else:
                kept.append(whole)
        account = _account_of(shards)
        splits[stretch_of[key].split][key] = describe_source(kept, account)
        if held:
            splits["validation"][key] = describe_source(workers.map(writer.join, [held]), account)
    return splits


def _tokenize(writer: ShardWriter, workers: Workers) -> dict[str, list[TokenizedShard]]:
    """Return each source's shards in order, by the source's key."""
    lanes = writer.lanes(workers.count)
    total_bytes = sum(stretch.size for stretch in writer.stretches)

    def tokenize_lane(lane: Lane) -> list[TokenizedShard]:
        shards = []
        bytes_left = writer.size_of(lane)
        for shard, was_finished in writer.tokenize(lane, workers.check, workers.count_read):
            shards.append(shard)
            # Estimate progress, counting at most half of the remaining bytes per shard, because a
            # compressed file gives more shards than its size suggests.
            bytes_done = min(writer.shard_bytes, bytes_left / 2)
            bytes_left -= bytes_done
            tokens = sum(length * count for length, count in shard["written"]["lengths"])
            share = bytes_done / total_bytes
            workers.advance(share, shards=1, finished_before=int(was_finished), tokens=tokens)
        workers.advance(bytes_left / total_bytes)
        return shards

    is_one_shard = len(writer.stretches) == 1 and not writer.stretches[0].has_several_shards
    by_lane = workers.map(tokenize_lane, lanes, verb="" if is_one_shard else "Tokenized")
    by_place = {}
    for lane, shards in zip(lanes, by_lane, strict=True):
        for turn, shard in enumerate(shards):
            by_place[lane.stretch, lane.first + turn * lane.stride] = shard
    by_source = collections.defaultdict(list)
    for stretch, number in sorted(by_place):
        by_source[writer.stretches[stretch].key].append(by_place[stretch, number])
    return by_source


def _hold_out(
    sources: list[list[TokenizedShard]], writer: ShardWriter, workers: Workers
) -> dict[str, tuple[WrittenShard, WrittenShard]]:
    """Split each shard that has validation rows. Return its kept and held pieces, by its file."""
    to_split = _choose_held_groups(sources, writer, workers)

    def split(shard_and_groups: tuple[WrittenShard, set[int]]) -> tuple[WrittenShard, WrittenShard]:
        pieces = writer.hold_out(*shard_and_groups)
        workers.advance(1 / len(to_split))
        return pieces

    names = [shard["file"] for shard, _ in to_split]
    return dict(zip(names, workers.map(split, to_split, verb="Held out"), strict=True))


def _choose_held_groups(
    sources: list[list[TokenizedShard]], writer: ShardWriter, workers: Workers
) -> list[tuple[WrittenShard, set[int]]]:
    """Return the shards that have validation rows, each with the keys of those rows' groups."""
    shards = [shard for source in sources for shard in source]
    group_sizes = _count_groups(shards, writer, workers)
    described = []
    for source in sources:
        examples = sum(shard["written"]["examples"] for shard in source)
        sizes = add_up(group_sizes[shard["written"]["file"]] for shard in source)
        described.append(SourceCandidates(examples, _candidates_of(source), sizes))
    held = choose_groups(described, writer.holdout)
    chosen = []
    for shard in shards:
        held_here = held & group_sizes[shard["written"]["file"]].keys()
        if held_here:
            chosen.append((shard["written"], held_here))
    return chosen


def _candidates_of(shards: list[TokenizedShard]) -> list[Candidate]:
    return [candidate for shard in shards for candidate in shard["candidates"]]


def _count_groups(
    shards: list[TokenizedShard], writer: ShardWriter, workers: Workers
) -> dict[str, dict[int, int]]:
    """Return, by each shard's file, how many of its examples each candidate's groups have."""
    candidates = _candidates_of(shards)
    keys = {key for candidate in candidates for key in candidate}

    def count(shard: TokenizedShard) -> dict[int, int]:
        return writer.open(shard["written"]).groups().sizes(keys)

    # If there are prompts, reread every shard, since a prompt may recur in any of them. Pretraining
    # blocks have no prompts, so their stored counts are used and the corpus is not reread.
    has_prompts = any(len(candidate) > 1 for candidate in candidates)
    if has_prompts:
        counted = workers.map(count, shards)
    else:
        counted = [dict(shard["copies"]) for shard in shards]
    return {shard["written"]["file"]: sizes for shard, sizes in zip(shards, counted, strict=True)}


def _account_of(shards: list[TokenizedShard]) -> Account:
    digests = [shard["written"]["digest"] for shard in shards]
    # Checkpoints know a source of one shard by that shard's own digest.
    digest = digests[0] if len(digests) == 1 else digest_of(digests)
    return {"digest": digest} | join_accounts([shard["account"] for shard in shards])


def finish(writer: ShardWriter, splits: dict[str, list[SourceEntry]], job: str) -> None:
    """Write the manifest, and last of all the list of files, which shows that the work is done."""
    listed = write_manifest(writer.folder, writer.recipe_description, splits, job)
    with (writer.folder / LISTING_FILE).writing() as path:
        write_stored(path, {"files": list(listed), "checksums": listed})


def publish(folder: StoredPath, target: StoredPath) -> None:
    """Delete temporary files and stale shards from a finished `folder`, and make it `target`."""
    listed = {LISTING_FILE, UNFINISHED, *files.read_json(folder / LISTING_FILE)["files"]}
    (folder / RECORDS).remove_folder()
    strays = [name for name in folder.files().keys() - listed if _OUR_FILE.fullmatch(name)]
    in_parallel(lambda name: (folder / name).unlink(), strays)
    folder.publish_as(target)
