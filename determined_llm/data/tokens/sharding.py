"""Cuts a source into shards, and tokenizes them. The cuts depend on the data alone."""

import collections
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np

from determined_llm.data.reading.rows import Row, TextPiece
from determined_llm.data.reading.sources import OpenSource
from determined_llm.data.tokens.digests import content_digests, digest_of, source_settings
from determined_llm.data.tokens.encoding import EncodingConfig
from determined_llm.data.tokens.holdout import Candidate, Groups
from determined_llm.data.tokens.origins import Origin
from determined_llm.data.tokens.shards import Shard, open_shard
from determined_llm.data.tokens.store import Part, Store, write_arrow
from determined_llm.records.run_folder import read_stored, write_stored
from determined_llm.rendering.example import Example
from determined_llm.storage import checksums
from determined_llm.storage import paths as objects
from determined_llm.storage.paths import AnyPath
from determined_llm.utils.errors import Damage

RECORDS = "records"
_ROW_OVERHEAD = 256
"""Characters added for each row, so that a shard of very short rows is not too many to shuffle."""

Item = Row | TextPiece | None


class Written(TypedDict):
    """One file of examples."""

    file: str
    examples: int
    checksum: str
    digest: str
    labelled: int
    lengths: list[tuple[int, int]]
    """Each length, and how many examples have it."""


class Tokenized(TypedDict):
    written: Written
    account: dict[str, Any]
    candidates: list[Candidate]
    """The examples that the choice of validation rows asks first."""
    copies: list[tuple[int, int]]
    """Their content keys, each with how many of the shard's examples have it."""
    is_last: bool


@dataclasses.dataclass
class Stretch:
    """One large file, or neighbouring small ones. It is read from its start."""

    key: str
    """Its source's place in the job."""
    split: str
    number: int
    opened: OpenSource
    size: float
    """In bytes, or a guess."""
    is_cut: bool
    holds_out: bool


class Lane(NamedTuple):
    """Every `stride`th shard of a stretch. Reading the others costs little beside tokenizing."""

    stretch: int
    first: int
    stride: int


def stretches(
    opened: OpenSource, key: str, split: str, shard_bytes: int, holds_out: bool
) -> list[Stretch]:
    if opened.hub:
        pieces = [
            (dataclasses.replace(opened, hub=hub), 8.0 * shard_bytes) for hub in opened.hub.pieces()
        ]
    else:
        groups: list[list[AnyPath]] = []
        sizes: list[float] = []
        for path, size in zip(opened.paths, map(objects.size_of, opened.paths), strict=True):
            if not groups or sizes[-1] + size > shard_bytes:
                groups.append([])
                sizes.append(0)
            groups[-1].append(path)
            sizes[-1] += size
        opened_groups = (dataclasses.replace(opened, paths=paths) for paths in groups)
        pieces = list(zip(opened_groups, sizes, strict=True))
    # A fraction picks rows by their place in the whole source, and a download is read whole.
    if opened.source.fraction != 1 or opened.hub_dataset is not None:
        pieces = [(opened, sum(size for _, size in pieces))]
    return [
        Stretch(key, split, number, piece, max(size, 1), size > shard_bytes, holds_out)
        for number, (piece, size) in enumerate(pieces)
    ]


def is_many_shards(opened: OpenSource, shard_bytes: int) -> bool:
    return bool(opened.hub) or sum(map(objects.size_of, opened.paths)) > shard_bytes


def as_shard(written: Written) -> Shard:
    return Shard(written["file"], written["examples"], written["checksum"])


@dataclasses.dataclass
class ShardWriter:
    """Each file is named by all that decides its content, and its record is written after it.

    So any process finds what an earlier one has finished.
    """

    folder: AnyPath
    cache: Path
    recipe: EncodingConfig
    recipe_description: dict[str, Any]
    shard_bytes: int
    holdout: float | None
    stretches: list[Stretch]
    names: list[str] = dataclasses.field(default_factory=list)
    """Of the stretches. The caller sets them, as that may read every file."""

    def name_stretch(self, number: int) -> str:
        stretch = self.stretches[number]
        settings = source_settings(stretch.opened.source)
        content = content_digests(stretch.opened, self.cache)
        rules = [self.recipe.version, self.recipe_description, self.shard_bytes]
        place = [stretch.key, stretch.number, stretch.holds_out and [self.holdout]]
        return digest_of([content, settings, rules, place])

    def lanes(self, workers: int) -> list[Lane]:
        """The largest first. Only the speed depends on how many there are."""
        share = sum(stretch.size for stretch in self.stretches) / workers
        lanes = []
        for number, stretch in enumerate(self.stretches):
            count = math.ceil(stretch.size / max(share, self.shard_bytes) - 1e-9)
            lanes += [Lane(number, index, max(count, 1)) for index in range(max(count, 1))]
        return sorted(lanes, key=lambda lane: -self.size_of(lane))

    def size_of(self, lane: Lane) -> float:
        return self.stretches[lane.stretch].size / lane.stride

    def tokenize(self, lane: Lane, check: Callable[[], None]) -> Iterator[tuple[Tokenized, bool]]:
        """Yields the lane's shards, and whether each was there already. `check` may raise."""
        stretch, name = self.stretches[lane.stretch], self.names[lane.stretch]
        cuts = _Cuts(self._items(stretch, check), self.shard_bytes if stretch.is_cut else math.inf)
        for number in itertools.count(lane.first, lane.stride):
            shard = f"{name}-{number:05d}"
            found: Tokenized | None = self._finished(shard)
            if found is None and not cuts.skip_to(number):
                return
            record = found or self._note(shard, self._tokenize(stretch, shard, cuts))
            yield record, found is not None
            if record["is_last"]:
                return

    def _items(self, stretch: Stretch, check: Callable[[], None]) -> Iterator[Item]:
        is_header = self.recipe.build_encoder(stretch.opened.source).layouts.is_header
        for item in stretch.opened.read(is_header):
            check()
            yield item

    def _tokenize(self, stretch: Stretch, name: str, cuts: "_Cuts") -> Tokenized:
        encoder = self.recipe.build_encoder(stretch.opened.source)
        written, groups = self._write(f"{stretch.split}/{name}.arrow", encoder.encode(cuts.take()))
        candidates = groups.candidates(self.holdout) if stretch.holds_out else []
        return {
            "written": written,
            "account": encoder.account(),
            "candidates": candidates,
            "copies": list(groups.sizes([candidate[-1] for candidate in candidates]).items()),
            "is_last": cuts.is_over,
        }

    def open(self, written: Written) -> Part:
        return Part(open_shard(self.folder, as_shard(written), self.cache))

    def hold_out(self, whole: Written, groups: Collection[int]) -> tuple[Written, Written]:
        """Write a shard's examples that are in none of these groups, and its others."""
        name = f"{Path(whole['file']).stem}-{digest_of(sorted(groups))[:16]}"

        def examples(are_held: bool) -> Iterator[tuple[Origin, Example]]:
            part = self.open(whole)
            yield from part.select(part.groups().are_in(groups) == are_held).examples()

        kept = self._once("train", name, examples(are_held=False))
        return kept, self._once(RECORDS, f"{name}-held", examples(are_held=True))

    def join(self, pieces: list[Written]) -> Written:
        name = digest_of([piece["file"] for piece in pieces])
        examples = (example for piece in pieces for example in self.open(piece).examples())
        return self._once("validation", name, examples)

    def _once(self, split: str, name: str, examples: Iterable[tuple[Origin, Example]]) -> Written:
        record = self._finished(name)
        if record is None:
            record = self._note(
                name, {"written": self._write(f"{split}/{name}.arrow", examples)[0]}
            )
        written: Written = record["written"]
        return written

    def _write(
        self, file: str, examples: Iterable[tuple[Origin, Example]]
    ) -> tuple[Written, Groups]:
        with objects.writing(self.folder / file) as path:
            digest, store = write_arrow(path, examples), Store(path)
            lengths, counts = np.unique(store.column("length"), return_counts=True)
            written: Written = {
                "file": file,
                "examples": len(store),
                "checksum": checksums.hash_file(path),
                "digest": digest,
                "labelled": int(store.column("labelled").sum()),
                "lengths": list(zip(lengths.tolist(), counts.tolist(), strict=True)),
            }
            return written, Part(store).groups()

    def _finished(self, name: str) -> Any:
        path = self.folder / RECORDS / f"{name}.json"
        with contextlib.suppress(Damage):
            if path.is_file() and self._is_whole((record := read_stored(path))["written"]):
                return record
        return None

    def _is_whole(self, written: Written) -> bool:
        """Object storage checks its own files, and reading them back would cost a download."""
        path = self.folder / written["file"]
        if not path.is_file():
            return False
        return not isinstance(path, Path) or checksums.hash_file(path) == written["checksum"]

    def _note(self, name: str, record: Any) -> Any:
        with objects.writing(self.folder / RECORDS / f"{name}.json") as path:
            write_stored(path, record)
        return record


class _Cuts:
    """Hands out items shard by shard. It reads nothing until a shard is asked for."""

    def __init__(self, items: Iterator[Item], characters: float) -> None:
        self._items, self._characters = items, characters
        self._number = 0
        self._ahead: list[Item] = []
        self.is_over = False

    def take(self) -> Iterator[Item]:
        size, ahead, self._ahead = 0, self._ahead, []
        self._number += 1
        for item in itertools.chain(ahead, self._items):
            if item is not None and size >= self._characters:
                self._ahead = [item]
                return
            size += _size(item)
            yield item
        self.is_over = True

    def skip_to(self, number: int) -> bool:
        """Returns whether there is such a shard."""
        while self._number < number and not self.is_over:
            collections.deque(self.take(), maxlen=0)
        return not self.is_over


def _size(item: Item) -> int:
    if isinstance(item, Row):
        return _ROW_OVERHEAD + sum(len(str(value)) for value in item.fields.values())
    return len(item.text) if item else 0
