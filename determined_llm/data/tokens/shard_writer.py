"""Splits a source into shards and tokenizes them, so that workers can share and resume the work.

A *shard* is one Arrow file of tokenized examples. A source's files are first grouped into
*stretches*: one large file, or consecutive small ones. Each stretch is read from its start, and
split between rows into shards. The boundaries depend only on the data and the shard size, never on
the number of workers. A *lane* is the shards of one stretch that one worker writes. A *record* is a
small JSON file that describes a finished shard.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypedDict

from determined_llm.data.reading.rows import Row, RowOrText
from determined_llm.data.reading.sources import OpenSource
from determined_llm.data.tokens.accounts import Account
from determined_llm.data.tokens.digests import digest_of
from determined_llm.data.tokens.encoding import Encoder, EncodingConfig
from determined_llm.data.tokens.holdout import Candidate
from determined_llm.data.tokens.origins import Origin
from determined_llm.data.tokens.shards import WrittenShard, as_listed, open_shard, write_shard
from determined_llm.data.tokens.store import Part
from determined_llm.rendering.example import Example
from determined_llm.storage.checksums import read_stored, write_stored
from determined_llm.storage.interface import StoredPath
from determined_llm.utils.errors import Damage

RECORDS = "records"
"""The subfolder for what serves only the work: the record of each shard, and held-out pieces."""
_ROW_OVERHEAD = 256
"""Characters added for each row, so that a shard of very short rows is not too many to shuffle."""
_SHARDS_IN_A_HUB_FILE = 8.0
"""A guess, since the size of a streamed file is not known."""


@dataclasses.dataclass
class Stretch:
    """One large file of a source, or neighbouring small ones. It is read only from its start."""

    key: str
    """The source's key in the job config."""
    split: str
    number: int
    """The stretch's place among those of its source."""
    opened: OpenSource
    """The source, narrowed to this stretch's files."""
    size: float
    """The files' size in bytes, or a guess."""
    has_several_shards: bool
    """Whether the stretch is too large for one shard."""
    holds_out: bool
    """Whether validation rows are taken out of the source."""


def is_many_shards(opened: OpenSource, shard_bytes: int) -> bool:
    """Return whether a source's files exceed `shard_bytes`. It is true for any streamed source."""
    return bool(opened.hub) or sum(path.size() for path in opened.paths) > shard_bytes


def cut_into_stretches(
    opened: OpenSource, key: str, split: str, shard_bytes: int, holds_out: bool
) -> list[Stretch]:
    """Return a source's stretches in order. Neighbouring files share one, up to `shard_bytes`.

    `key`, `split` and `holds_out` are copied into each stretch.
    """
    if opened.hub:
        pieces = [dataclasses.replace(opened, hub=hub) for hub in opened.hub.pieces()]
        sizes = [_SHARDS_IN_A_HUB_FILE * shard_bytes for _ in pieces]
    else:
        groups: list[list[StoredPath]] = []
        sizes = []
        for path in opened.paths:
            file_size = path.size()
            if not groups or sizes[-1] + file_size > shard_bytes:
                groups.append([])
                sizes.append(0)
            groups[-1].append(path)
            sizes[-1] += file_size
        pieces = [dataclasses.replace(opened, paths=group) for group in groups]
    # Use a single stretch if the source is sampled, since sampling works on the whole source, or if
    # it is a downloaded Hub data set, which can only be read whole.
    if opened.source.fraction != 1 or opened.hub_dataset is not None:
        pieces = [opened]
        sizes = [sum(sizes)]
    return [
        Stretch(key, split, number, piece, max(size, 1), size > shard_bytes, holds_out)
        for number, (piece, size) in enumerate(zip(pieces, sizes, strict=True))
    ]


class Lane(NamedTuple):
    """One worker's share of a stretch: its shards `first`, `first + stride`, and so on.

    The worker reads past the other shards, which costs little beside tokenizing.
    """

    stretch: int
    """The stretch's index in `ShardWriter.stretches`."""
    first: int
    stride: int


class TokenizedShard(TypedDict):
    """The record of a shard before validation rows are taken out of it. It is stored as JSON."""

    written: WrittenShard
    account: Account
    candidates: list[Candidate]
    """The examples that the choice of validation rows tries first."""
    copies: list[tuple[int, int]]
    """The candidates' content keys, each with how many of the shard's examples have it."""
    is_last: bool
    """Whether the stretch ends with this shard."""


@dataclasses.dataclass(frozen=True)
class ShardWriter:
    """Writes the shards of some stretches into `folder`. Several processes may do so at once.

    Each shard is named by all that decides its content, and a small record of it is written after
    it. So any process finds what an earlier one has finished, and does not write it again.
    """

    folder: StoredPath
    cache: Path
    """The cache's folder, through which shards in object storage are read back."""
    recipe: EncodingConfig
    recipe_description: dict[str, Any]
    """The recipe as the manifest holds it."""
    shard_bytes: int
    holdout: float | None
    """The job's `data.holdout`."""
    stretches: list[Stretch]
    names: list[str]
    """For each stretch, a digest of all that decides its shards. Their names begin with it."""

    def lanes(self, workers: int) -> list[Lane]:
        """Divide the stretches into lanes for `workers` workers, and return them largest first.

        Each stretch gets at least one lane. `workers` affects only the speed, never the shards.
        """
        share = sum(stretch.size for stretch in self.stretches) / workers
        lanes = []
        for index, stretch in enumerate(self.stretches):
            count = max(math.ceil(stretch.size / max(share, self.shard_bytes) - 1e-9), 1)
            lanes += [Lane(index, first, stride=count) for first in range(count)]
        return sorted(lanes, key=self.size_of, reverse=True)

    def size_of(self, lane: Lane) -> float:
        """Return about how many bytes of its source a lane tokenizes."""
        return self.stretches[lane.stretch].size / lane.stride

    def tokenize(
        self, lane: Lane, check: Callable[[], None], count: Callable[[RowOrText], None]
    ) -> Iterator[tuple[TokenizedShard, bool]]:
        """Write a lane's shards. Yield each one's record, and whether it was finished before.

        `check` is called for every row, and raises to stop the work. `count` is called with each
        row or piece of text of the lane's own shards.
        """
        stretch = self.stretches[lane.stretch]
        cutter = None  # Nothing is read until a shard is missing.
        for number in itertools.count(lane.first, lane.stride):
            name = f"{self.names[lane.stretch]}-{number:05d}"
            record: TokenizedShard | None = self._read_record(name)
            was_finished = record is not None
            if record is None:
                encoder = self.recipe.build_encoder(stretch.opened.source)
                if cutter is None:
                    items = stretch.opened.read(encoder.layouts.is_header)
                    shard_characters = self.shard_bytes if stretch.has_several_shards else None
                    cutter = _ShardCutter(items, shard_characters, check, count)
                if not cutter.skip_to(number):
                    return
                record = self._tokenize_shard(stretch, name, encoder, cutter)
                self._write_record(name, record)
            yield record, was_finished
            if record["is_last"]:
                return

    def _tokenize_shard(
        self, stretch: Stretch, name: str, encoder: Encoder, cutter: "_ShardCutter"
    ) -> TokenizedShard:
        examples = encoder.encode(cutter.next_shard())
        written, store = write_shard(self.folder, f"{stretch.split}/{name}.arrow", examples)
        candidates = []
        copies = {}
        if stretch.holds_out:
            groups = Part(store).groups()
            candidates = groups.candidates(self.holdout)
            copies = groups.sizes([candidate[-1] for candidate in candidates])
        return {
            "written": written,
            "account": encoder.account(),
            "candidates": candidates,
            "copies": list(copies.items()),
            "is_last": cutter.is_over,
        }

    def open(self, written: WrittenShard) -> Part:
        """Return the examples of a shard that this or another process has written."""
        return Part(open_shard(self.folder, as_listed(written), self.cache))

    def hold_out(
        self, whole: WrittenShard, groups: Collection[int]
    ) -> tuple[WrittenShard, WrittenShard]:
        """Split a shard in two, and return the piece to train on and then the held-out piece.

        An example is held out if one of its prompt keys, or its content key, is in `groups`.
        """
        name = f"{PurePosixPath(whole['file']).stem}-{digest_of(sorted(groups))[:16]}"

        def examples(are_held: bool) -> Iterator[tuple[Origin, Example]]:
            part = self.open(whole)
            yield from part.select(part.groups().are_in(groups) == are_held).examples()

        kept = self._write_unless_finished("train", name, examples(are_held=False))
        held = self._write_unless_finished(RECORDS, f"{name}-held", examples(are_held=True))
        return kept, held

    def join(self, held_pieces: list[WrittenShard]) -> WrittenShard:
        """Write a source's held-out pieces as one validation shard."""

        def examples() -> Iterator[tuple[Origin, Example]]:
            for piece in held_pieces:
                yield from self.open(piece).examples()

        name = digest_of([piece["file"] for piece in held_pieces])
        return self._write_unless_finished("validation", name, examples())

    def _write_unless_finished(
        self, subfolder: str, name: str, examples: Iterable[tuple[Origin, Example]]
    ) -> WrittenShard:
        record = self._read_record(name)
        if record is not None:
            finished: WrittenShard = record["written"]
            return finished
        written, _ = write_shard(self.folder, f"{subfolder}/{name}.arrow", examples)
        self._write_record(name, {"written": written})
        return written

    def _read_record(self, name: str) -> Any:
        """Return a shard's record, or None if the record or the shard is missing or damaged."""
        path = self.folder / RECORDS / f"{name}.json"
        if not path.is_file():
            return None
        with contextlib.suppress(Damage):
            record = read_stored(path)
            written = record["written"]
            if (self.folder / written["file"]).is_intact(written["checksum"]):
                return record
        return None

    def _write_record(self, name: str, record: Any) -> None:
        with (self.folder / RECORDS / f"{name}.json").writing() as path:
            write_stored(path, record)


class _ShardCutter:
    """Hands out a stretch's items shard by shard. Without `shard_characters`, all are one shard.

    An item is None where the source's `fraction` leaves out a row.
    """

    def __init__(
        self,
        items: Iterator[RowOrText | None],
        shard_characters: int | None,
        check: Callable[[], None],
        count: Callable[[RowOrText], None],
    ) -> None:
        self._items = items
        self._shard_characters = shard_characters
        self._check = check
        self._count = count
        self._next_number = 0
        self._read_ahead: list[RowOrText] = []
        self.is_over = False

    def next_shard(self) -> Iterator[RowOrText | None]:
        """Yield the next shard's items. After the last shard's, `is_over` is true."""
        for item in self._next_items():
            if item is not None:
                self._count(item)
            yield item

    def _next_items(self) -> Iterator[RowOrText | None]:
        items = itertools.chain(self._read_ahead, self._items)
        self._read_ahead = []
        self._next_number += 1
        characters = 0
        for item in items:
            self._check()
            if item is not None and self._shard_characters is not None:
                if characters >= self._shard_characters:
                    self._read_ahead = [item]
                    return
                characters += _count_characters(item)
            yield item
        self.is_over = True

    def skip_to(self, number: int) -> bool:
        """Read past the shards before shard `number`, and return whether there is such a shard."""
        while self._next_number < number and not self.is_over:
            for _ in self._next_items():
                pass
        return not self.is_over


def _count_characters(item: RowOrText) -> int:
    if isinstance(item, Row):
        return _ROW_OVERHEAD + sum(map(_size_of_cell, item.fields.values()))
    return len(item.text)


def _size_of_cell(value: object) -> int:
    """Return a cell's length as text, or the bytes of its pictures, which are slow to spell."""
    if isinstance(value, str):
        return len(value)
    items = value if isinstance(value, list) else [value]
    contents = [item.get("bytes") for item in items if isinstance(item, dict)]
    return sum(len(each) for each in contents if isinstance(each, bytes)) or len(str(value))
