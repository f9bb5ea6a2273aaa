"""Writes and reads one file of tokenized examples, as a memory-mapped Arrow stream.

The `datasets` library can open these files too. Each example is stored with its `Origin`: the
hashes ("keys") of its content and prompts, and its location in the source file.
"""

import bisect
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from determined_llm.data.tokens.holdout import Groups
from determined_llm.data.tokens.origins import Origin
from determined_llm.rendering.example import Example, Media
from determined_llm.rendering.records import IGNORE
from determined_llm.utils.errors import Damage

_BATCH_TOKENS = 2**20
_SCHEMA = pa.schema(
    {
        "input_ids": pa.list_(pa.int32()),
        "labels": pa.list_(pa.int32()),  # Null where every token is its own label.
        "length": pa.int32(),
        "labelled": pa.int32(),
        "key": pa.uint64(),
        "fields": pa.string(),  # Format 1 may lack it.
        "prompts": pa.list_(pa.uint64()),  # Formats 1 and 2 lack these two.
        "places": pa.list_(pa.string()),
        "media": pa.string(),  # References to pictures, as JSON. Earlier files lack it.
    }
)


def write_arrow(path: Path, examples: Iterable[tuple[Origin, Example]]) -> str:
    """Write the examples in constant memory. Return a digest of all that is learned from them."""
    digest = xxhash.xxh3_128()
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, _SCHEMA) as writer:
        batch = []
        tokens = 0
        for origin, example in examples:
            fields = (example.fields or "").encode()
            media = example.media_key(0, len(example.input_ids))
            digest.update(example.input_ids.tobytes() + example.labels.tobytes())
            digest.update(fields + media + b"|")
            batch.append((origin, example))
            # The fields and the example itself take memory too, so they count as some tokens.
            tokens += len(example.input_ids) + len(fields) // 4 + 64
            if tokens >= _BATCH_TOKENS:
                writer.write_batch(_record_batch(batch))
                batch = []
                tokens = 0
        if batch:
            writer.write_batch(_record_batch(batch))
    return digest.hexdigest()


def _record_batch(batch: list[tuple[Origin, Example]]) -> pa.RecordBatch:
    origins = [origin for origin, _ in batch]
    examples = [example for _, example in batch]
    columns: dict[str, list[Any]] = {
        "input_ids": [each.input_ids for each in examples],
        "labels": [None if each.labels is each.input_ids else each.labels for each in examples],
        "length": [len(each.input_ids) for each in examples],
        "labelled": [np.count_nonzero(each.labels[1:] != IGNORE) for each in examples],
        "key": [origin.content for origin in origins],
        "fields": [each.fields for each in examples],
        "prompts": [origin.prompts for origin in origins],
        "places": [origin.places for origin in origins],
        "media": [_media_as_json(each.media) for each in examples],
    }
    arrays = [pa.array(columns[field.name], field.type) for field in _SCHEMA]
    return pa.RecordBatch.from_arrays(arrays, schema=_SCHEMA)


def _media_as_json(media: tuple[Media, ...]) -> str | None:
    assert all(item.content is None for item in media), "A shard holds no picture's bytes."
    return json.dumps([item._asdict() for item in media]) if media else None


def describe_sizes(lengths: Mapping[int, int], labelled: int) -> dict[str, Any]:
    """Return the numbers of examples and tokens, and the spread of the lengths, for a summary.

    `lengths` maps each length, in rising order, to how many examples have it. `labelled` is the
    number of tokens to learn.
    """
    values = list(lengths) or [0]
    examples_through = np.cumsum(list(lengths.values()) or [0])
    examples = int(examples_through[-1])

    def percentile(point: int) -> int:
        place = max(examples - 1, 0) * point / 100
        neighbours = [math.floor(place), math.ceil(place)]
        low, high = np.searchsorted(examples_through[:-1], neighbours, side="right")
        return int(values[low] + (values[high] - values[low]) * (place % 1))

    points = {"min": 0, "median": 50, "p95": 95, "max": 100}
    return {
        "examples": examples,
        "tokens": sum(length * count for length, count in lengths.items()),
        "labelled_tokens": labelled,
        "length": {name: percentile(point) for name, point in points.items()},
    }


class ExampleStore:
    """The examples in a file that `write_arrow` wrote. Indexing one copies none of its tokens."""

    def __init__(self, path: Path) -> None:
        self._path = path
        mapped = pa.memory_map(str(path))
        try:
            reader = pa.ipc.open_stream(mapped)
            self._batches = list(reader)
        except (OSError, pa.ArrowException):
            raise Damage(f"{path} is damaged. Prepare the data again.") from None
        self._columns = set(reader.schema.names)
        self.knows_prompts = "prompts" in self._columns
        self._starts = [0, *itertools.accumulate(len(batch) for batch in self._batches)]

    def __reduce__(self) -> tuple[type["ExampleStore"], tuple[Path]]:
        return ExampleStore, (self._path,)  # A loader process maps the file, and copies nothing.

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Example:
        number = bisect.bisect_right(self._starts, index) - 1
        batch = self._batches[number]
        row = index - self._starts[number]
        input_ids = batch["input_ids"][row].values.to_numpy()
        stored_labels = batch["labels"][row]
        labels = stored_labels.values.to_numpy() if stored_labels.is_valid else input_ids
        fields = batch["fields"][row].as_py() if "fields" in self._columns else None
        stored_media = batch["media"][row].as_py() if "media" in self._columns else None
        media = tuple(Media(**item) for item in json.loads(stored_media)) if stored_media else ()
        return Example(input_ids, labels, fields, media)

    def column(self, name: str) -> np.ndarray:
        """Return a column of numbers, such as `length`, with one value for each example."""
        return np.asarray(self.arrow_column(name).to_numpy())

    def arrow_column(self, name: str) -> pa.ChunkedArray:
        """Return any column. One that a file of an earlier format lacks is all null."""
        kind = _SCHEMA.field(name).type
        if name not in self._columns:
            return pa.chunked_array([pa.nulls(len(self), kind)])
        return pa.chunked_array([batch[name] for batch in self._batches], kind)


class Part:
    """Some examples of one file, in their stored order: those at `rows`, or else all of them.

    `shards.ShardedPart` offers the same reading methods for examples in several files.
    """

    def __init__(self, store: ExampleStore, rows: np.ndarray | None = None) -> None:
        self.store = store
        self.rows = np.arange(len(store)) if rows is None else rows
        self.shard_sizes = [len(self.rows)]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        return self.store[int(self.rows[index])]

    def fetch(self, indices: Iterable[int], coming_shard: int) -> None:
        """Do nothing, as the one file is open already. A `ShardedPart` opens its shards here."""

    def parts(self) -> Iterator["Part"]:
        """Yield this part alone, where a `ShardedPart` yields one for each shard."""
        yield self

    def sizes(self) -> dict[str, Any]:
        """Return what `describe_sizes` says of these examples."""
        lengths, counts = np.unique(self.lengths, return_counts=True)
        labelled = int(self.store.column("labelled")[self.rows].sum())
        return describe_sizes(dict(zip(lengths.tolist(), counts.tolist(), strict=True)), labelled)

    @property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each example."""
        return np.asarray(self.store.column("length")[self.rows])

    def _take(self, name: str) -> pa.Array:
        return self.store.arrow_column(name).take(self.rows).combine_chunks()

    def origins(self) -> Iterator[Origin]:
        """Yield what is stored beside each example: its keys, and its place in its source."""
        columns = (self._take(name).to_pylist() for name in ("key", "prompts", "places"))
        for content, prompts, places in zip(*columns, strict=True):
            yield Origin(content, tuple(prompts or ()), tuple(places or ()))

    def examples(self) -> Iterator[tuple[Origin, Example]]:
        """Yield each example with its origin, as `write_arrow` takes them."""
        return ((origin, self[index]) for index, origin in enumerate(self.origins()))

    def prompt_keys(self) -> np.ndarray | None:
        """Return the hashes of all the examples' prompts, or None if the file's format has none."""
        if not self.store.knows_prompts:
            return None
        return np.asarray(pc.list_flatten(self._take("prompts")).to_numpy())

    def groups(self) -> Groups:
        """Return the examples' content and prompt hashes, by which the validation split is made."""
        prompts = self._take("prompts")
        owners = pc.list_parent_indices(prompts).to_numpy()
        # Ignore the prompt keys of pretraining blocks, whose stored labels are null. Blocks that
        # contain the same document thus need not land in the same split.
        has_prompt = self.store.arrow_column("labels").is_valid().to_numpy()[self.rows]
        is_tie = has_prompt[owners]
        keys = pc.list_flatten(prompts).to_numpy()
        return Groups(self.store.column("key")[self.rows], keys[is_tie], owners[is_tie])

    def select(self, mask: np.ndarray) -> "Part":
        """Return the examples for which `mask`, of one boolean for each example, is true."""
        return Part(self.store, self.rows[mask])
