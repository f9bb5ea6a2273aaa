"""Carries a run that an earlier release paused over to today's rules for rows.

Its checkpoint knows its data only by a fingerprint of the tokens, and today's rules may make other
tokens of the same files. So here we make sure that it is the rules that changed, and not the files.
"""

import dataclasses
import datetime
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from determined_llm.config.data_settings import Data, Source
from determined_llm.config.resume import refuse_resume
from determined_llm.data.reading.sources import OpenSource, is_on_hub, without_unused_encoding
from determined_llm.data.tokens.cache import Cache
from determined_llm.data.tokens.digests import digest_of
from determined_llm.data.tokens.prepared import NamedPart, PreparedData, is_prepared, open_in_job
from determined_llm.data.tokens.store import Part
from determined_llm.records.job_file import read_job_file
from determined_llm.records.run_folder import CheckpointRecord
from determined_llm.storage import paths as objects
from determined_llm.storage.paths import AnyPath
from determined_llm.utils.errors import UserError

RULES = "labelling"
FINGERPRINTS = {
    "train": "training data (fingerprint)",
    "validation": "validation data (fingerprint)",
}
"""With `RULES`, the names under which a checkpoint's settings describe its data."""
_WHAT = {"train": "the training data", "validation": "the validation data"}


@dataclasses.dataclass(frozen=True)
class Migration:
    """What changed when a run was carried over. `job.yaml` keeps it."""

    step: int
    training_rows_differ: bool
    validation_rows_differ: bool

    def describe(self) -> str:
        text = f"An earlier release began this run. From step {self.step} it goes on with today's"
        if self.training_rows_differ:
            text += " rows, which are read, labelled or split differently."
        else:
            text += " training rows, which are the same."
        if self.validation_rows_differ:
            text += " The validation rows differ, so earlier scores do not compare with later ones."
        return text


def as_it_can_be_read(data: Data) -> Data:
    """Return a resumed run's `data` without what had no effect then and is refused now."""
    sources = {"train": data.train, "validation": data.validation}
    changes = {
        split: {name: without_unused_encoding(source, split) for name, source in named.items()}
        for split, named in sources.items()
        if named
    }
    return data.model_copy(update=changes)


def rules_of(record: CheckpointRecord) -> int:
    return int(record.settings.get(RULES, 1))


def migrate(
    checkpoint: Path, settings: Data, today: PreparedData, cache: Cache, code: Iterable[Path]
) -> Migration:
    """Raises unless the run's files are unchanged. `code` is the user's, which it never listed."""
    record = CheckpointRecord.read(checkpoint)
    assert record is not None
    fingerprints = {"train": today.fingerprint(), "validation": today.validation_fingerprint()}
    differs = {
        split: record.settings.get(name, fingerprints[split]) != fingerprints[split]
        for split, name in FINGERPRINTS.items()
    }
    earlier = _EarlierRun(checkpoint, record, as_it_can_be_read(settings), cache)
    if differs["train"]:
        earlier.refuse_changed("train", today.train)
    if differs["validation"] and settings.validation:  # Else it comes from the training sources.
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
    """Whether the held-out rows have the smallest content keys, as they always had before."""
    for held in data.validation:
        for kept in (source for source in data.train if source.account is held.account):
            largest = max(origin.content for origin in held.part.origins())
            parts = [kept.part] if isinstance(kept.part, Part) else kept.part.parts()
            # Blocks of text are split as they were, so a large corpus is not read.
            if data.recipe["chat_template"] and any(
                (part.groups().content < largest).any() for part in parts
            ):
                return False
    return True


class _EarlierRun:
    def __init__(
        self, checkpoint: Path, record: CheckpointRecord, settings: Data, cache: Cache
    ) -> None:
        self._checkpoint, self._record = checkpoint, record
        self._settings, self._cache = settings, cache
        self._summary = read_job_file(checkpoint).get("data", {})

    def refuse_changed(self, split: str, parts: list[NamedPart]) -> None:
        """The tokens prove the files unchanged, today's or those in the cache. Else dates must."""
        sources: dict[str, Source] = getattr(self._settings, split)
        opened = {
            name: open_in_job(self._settings, split, name)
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
        is_proved = all(cached.values()) and not any(is_on_hub(s.path) for s in sources.values())
        if is_proved:
            changes.append(f"{FINGERPRINTS[split]} differs")
        refuse_resume(changes, str(self._checkpoint))
        for each in opened.values():
            folders = [] if len(each.found) == 1 else {_folder_of(path) for path in each.found}
            self.refuse_newer([*each.found, *filter(None, folders)], f"{_WHAT[split]} ")

    def _cached_digest(self, opened: OpenSource) -> str | None:
        return self._cache.earlier_digest(opened.with_all_files(), rules_of(self._record))

    def _changed_counts(
        self, parts: list[NamedPart], described: list[dict[str, Any]], opened: dict[str, OpenSource]
    ) -> Iterator[str]:
        """Since the second release, the same files have given the same number of rows."""
        if rules_of(self._record) < 2:
            return
        for part, entry in zip(parts, described, strict=False):
            source = opened.get(part.name)
            if source and source.paths != source.found:
                continue
            then, now = entry.get("counts", {}).get("rows"), part.account["counts"].get("rows")
            if then and then != now:
                yield f"the data in {part.path} had {then:,} rows, and has {now or 0:,}"

    def refuse_newer(self, paths: Iterable[AnyPath], what: str = "") -> None:
        saved = min(path.stat().st_mtime for path in self._checkpoint.iterdir())
        for path in paths:
            if objects.modified_at(path) > saved:
                before = datetime.datetime.fromtimestamp(saved - 60).astimezone()
                raise UserError(
                    f"Cannot resume from checkpoint {self._checkpoint}, because {what}{path} has "
                    "changed since it was saved. Start a new run. An earlier release kept no "
                    "digest of that file, so its date counts: if its content is the same, give it "
                    f"an earlier one with `touch -d {before:%Y-%m-%dT%H:%M:%S}`."
                )


def _folder_of(path: AnyPath) -> Path | None:
    """A folder's own date shows that a file was removed from it."""
    return path.parent if isinstance(path, Path) and path.parent != Path() else None


def _fingerprint(
    split: str, parts: list[NamedPart], digests: list[str], described: list[dict[str, Any]]
) -> str:
    """As `PreparedData` computes it, with the numbers of examples that the run had."""
    sources = zip(parts, digests, (entry["examples"] for entry in described), strict=False)
    if split == "train":
        return digest_of([(digest, size, part.weight) for part, digest, size in sources])
    return digest_of([(part.name, digest, size) for part, digest, size in sources])
