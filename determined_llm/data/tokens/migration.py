"""Lets a run that an earlier release paused resume, although tokenization has since changed.

The *rules* are the code that decides a row's tokens, labels and split, and `EncodingConfig.version`
numbers them. "Today's" rules are those of the installed release. A checkpoint identifies its data
only by a *fingerprint*, a hash of the tokens. If the fingerprint differs, either the rules or the
files have changed. This module allows the first, and refuses to resume after the second.
"""

import dataclasses
import datetime
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from determined_llm.config.data import Data, Source
from determined_llm.config.resume import refuse_resume
from determined_llm.data.reading.sources import OpenSource, is_on_hub, without_unused_encoding
from determined_llm.data.tokens.cache import TokenCache
from determined_llm.data.tokens.digests import digest_of
from determined_llm.data.tokens.prepared import NamedPart, PreparedData
from determined_llm.data.tokens.uses import SourceUse, is_prepared
from determined_llm.records.job_file import read_job_file
from determined_llm.records.run_folder import CheckpointRecord
from determined_llm.storage.interface import StoredPath
from determined_llm.storage.paths import path_of
from determined_llm.utils.errors import UserError

RULES = "labelling"
"""The key under which a checkpoint's settings hold the version of the rules."""
FINGERPRINTS = {
    "train": "training data (fingerprint)",
    "validation": "validation data (fingerprint)",
}
"""The keys under which a checkpoint's settings hold each split's fingerprint."""
_SPLIT_IN_WORDS = {"train": "the training data", "validation": "the validation data"}


@dataclasses.dataclass(frozen=True)
class Migration:
    """What changed when a run was carried over. `job.yaml` keeps it."""

    step: int
    training_rows_differ: bool
    validation_rows_differ: bool

    def describe(self) -> str:
        """Return the sentences that tell the user of the change, in the log and in the report."""
        text = f"An earlier release began this run. From step {self.step} it goes on with today's"
        if self.training_rows_differ:
            text += " rows, which are read, labelled or split differently."
        else:
            text += " training rows, which are the same."
        if self.validation_rows_differ:
            text += " The validation rows differ, so earlier scores do not compare with later ones."
        return text


def without_unused_encodings(data: Data) -> Data:
    """Return a resumed run's `data` without any `encoding` that has no effect on its source.

    The first release ignored such an `encoding`, and it is refused now.
    """
    changes = {}
    for split, sources in (("train", data.train), ("validation", data.validation)):
        if sources:
            changes[split] = {
                name: without_unused_encoding(source, split) for name, source in sources.items()
            }
    return data.model_copy(update=changes)


def rules_of(record: CheckpointRecord) -> int:
    """Return the version of the rules by which a checkpoint's run has read its rows."""
    return int(record.settings.get(RULES, 1))


def migrate(
    checkpoint: Path, settings: Data, today: PreparedData, cache: TokenCache, code: Iterable[Path]
) -> Migration:
    """Check that a paused run may resume under today's rules, and return how its rows change.

    `settings` is the job's `data` section, and `today` is that data as this release prepared it.
    `code` lists the user's code files, which are checked by modification time because earlier
    releases stored no digest of them. Raise `UserError` if a data file or a code file has changed
    since `checkpoint` was saved. No file is written.
    """
    record = CheckpointRecord.read(checkpoint)
    assert record is not None
    fingerprints = {"train": today.fingerprint(), "validation": today.validation_fingerprint()}
    differs = {
        split: record.settings.get(name, fingerprints[split]) != fingerprints[split]
        for split, name in FINGERPRINTS.items()
    }
    earlier = _EarlierRun(checkpoint, record, without_unused_encodings(settings), cache)
    if differs["train"]:
        earlier.refuse_changed("train", today.train)
    # Held-out rows need no check of their own, since they come from the training sources.
    if differs["validation"] and settings.validation:
        earlier.refuse_changed("validation", today.validation)
    earlier.refuse_newer(code)
    # A fingerprint counts the rows that are held out, but does not say which they are.
    is_split_anew = not _is_split_by_content(today)
    return Migration(
        record.step,
        training_rows_differ=differs["train"] or is_split_anew,
        validation_rows_differ=differs["validation"] or is_split_anew,
    )


def _is_split_by_content(data: PreparedData) -> bool:
    """Return whether the held-out rows have the smallest content keys, as by earlier rules."""
    for held in data.validation:
        for kept in (source for source in data.train if source.account is held.account):
            largest = max(origin.content for origin in held.part.origins())
            # Check only chat data. The split of pretraining blocks has not changed, so a large
            # corpus need not be read.
            if data.recipe["chat_template"] and any(
                (part.groups().content < largest).any() for part in kept.part.parts()
            ):
                return False
    return True


class _EarlierRun:
    """What a checkpoint of an earlier release can still tell of the files that it was made from."""

    def __init__(
        self, checkpoint: Path, record: CheckpointRecord, settings: Data, cache: TokenCache
    ) -> None:
        self._checkpoint = checkpoint
        self._record = record
        self._settings = settings
        self._cache = cache
        self._summary = read_job_file(checkpoint).get("data", {})

    def refuse_changed(self, split: str, parts: list[NamedPart]) -> None:
        """Raise if a split's files have changed. `parts` are its examples by today's rules.

        The files are proved unchanged if today's tokens, or the earlier tokens in the cache, give
        the recorded fingerprint. Failing that, the numbers of rows and the files' dates decide.
        """
        sources: dict[str, Source] = getattr(self._settings, split)
        opened = {
            name: SourceUse(split, name, source).open(self._settings)
            for name, source in sources.items()
            if not (is_prepared(source) or is_on_hub(source.path))
        }
        cached = {name: self._cached_digest(each) for name, each in opened.items()}
        digests = [cached.get(part.name) or part.account["digest"] for part in parts]
        described = self._summary.get(split, [])
        recorded = self._record.settings[FINGERPRINTS[split]]
        if _fingerprint(split, parts, digests, described) == recorded:
            return
        changes = list(self._changed_counts(parts, described, opened))
        uses_hub = any(is_on_hub(source.path) for source in sources.values())
        if all(cached.values()) and not uses_hub:  # Even the earlier rules give other tokens.
            changes.append(f"{FINGERPRINTS[split]} differs")
        refuse_resume(changes, str(self._checkpoint))
        for each in opened.values():
            self.refuse_newer([*each.found, *_folders_of(each)], f"{_SPLIT_IN_WORDS[split]} ")

    def _cached_digest(self, opened: OpenSource) -> str | None:
        return self._cache.earlier_digest(opened.with_all_files(), rules_of(self._record))

    def _changed_counts(
        self, parts: list[NamedPart], described: list[dict[str, Any]], opened: dict[str, OpenSource]
    ) -> Iterator[str]:
        """Name each source that has another number of rows than the run had."""
        # Row counts are comparable with today's only from version 2 of the rules on.
        if rules_of(self._record) < 2:
            return
        for part, entry in zip(parts, described, strict=False):
            source = opened.get(part.name)
            if source and source.paths != source.found:  # The run read the other splits' files too.
                continue
            then = entry.get("counts", {}).get("rows")
            now = part.account["counts"].get("rows")
            if then and then != now:
                yield f"the data in {part.path} had {then:,} rows, and has {now or 0:,}"

    def refuse_newer(self, paths: Iterable[Path | StoredPath], what: str = "") -> None:
        """Raise if any path was modified after the checkpoint. `what` goes before its name."""
        saved = min(path.stat().st_mtime for path in self._checkpoint.iterdir())
        for path in paths:
            if path_of(path).modified_at() > saved:
                before = datetime.datetime.fromtimestamp(saved - 60).astimezone()
                raise UserError(
                    f"Cannot resume from checkpoint {self._checkpoint}, because {what}{path} has "
                    "changed since it was saved. Start a new run. An earlier release kept no "
                    "digest of that file, so its date counts: if its content is the same, give it "
                    f"an earlier one with `touch -d {before:%Y-%m-%dT%H:%M:%S}`."
                )


def _folders_of(opened: OpenSource) -> set[Path]:
    """Return the folders of a source of several files. Their dates show if a file was removed."""
    if len(opened.found) == 1:
        return set()
    return {path.on_disk.parent for path in opened.found if path.on_disk} - {Path()}


def _fingerprint(
    split: str, parts: list[NamedPart], digests: list[str], described: list[dict[str, Any]]
) -> str:
    """Compute a fingerprint as `PreparedData` does, with the run's numbers of examples."""
    sources = zip(parts, digests, (entry["examples"] for entry in described), strict=False)
    if split == "train":
        return digest_of([(digest, size, part.weight) for part, digest, size in sources])
    return digest_of([(part.name, digest, size) for part, digest, size in sources])
