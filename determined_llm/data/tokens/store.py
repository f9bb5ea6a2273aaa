"""Examples on disk: an Arrow stream that is memory-mapped here and that `datasets` opens too."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from determined_llm.data.tokens.encoding import IGNORE
from determined_llm.data.tokens.holdout import Groups
from determined_llm.data.tokens.origins import Origin
from determined_llm.rendering.example import Example
from determined_llm.storage import files
from determined_llm.utils.errors import Damage

DATA_FILE = "data-00000-of-00001.arrow"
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
    }
)


def write_examples(folder: Path, examples: Iterable[tuple[Origin, Example]]) -> str:
    """As a folder of one file."""
    folder.mkdir(parents=True, exist_ok=True)
    digest = write_arrow(folder / DATA_FILE, examples)
    for name, content in dataset_files([DATA_FILE], digest).items():
        files.write_json(folder / name, content)
    return digest


def write_arrow(path: Path, examples: Iterable[tuple[Origin, Example]]) -> str:
    """Write them in constant memory, and return a digest of their tokens and labels."""
    digest = xxhash.xxh3_128()
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, _SCHEMA) as writer:
        batch, tokens = [], 0
        for origin, example in examples:
            fields = (example.fields or "").encode()
            digest.update(example.input_ids.tobytes() + example.labels.tobytes() + fields + b"|")
            batch.append((origin, example))
            tokens += len(example.input_ids) + len(fields) // 4 + 64
            if tokens >= _BATCH_TOKENS:
                writer.write_batch(_record_batch(batch))
                batch, tokens = [], 0
        if batch:
            writer.write_batch(_record_batch(batch))
    return digest.hexdigest()


def dataset_files(names: list[str], digest: str) -> dict[str, object]:
    """What `save_to_disk` would write beside them. Calling it would copy all the tokens."""
    state: dict[str, object] = {
        "_data_files": [{"filename": name} for name in names],
        "_fingerprint": digest[:16],
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": None,
    }
    return {"dataset_info.json": {}, "state.json": state}


def describe_sizes(lengths: Mapping[int, int], labelled: int) -> dict[str, Any]:
    """`lengths` says how many examples have each length, in rising order."""
    values, ends = [*lengths] or [0], np.cumsum([*lengths.values()] or [0])

    def percentile(point: int) -> int:
        place = max(ends[-1] - 1, 0) * point / 100
        low, high = np.searchsorted(ends[:-1], [math.floor(place), math.ceil(place)], side="right")
        return int(values[low] + (values[high] - values[low]) * (place % 1))

    points = {"min": 0, "median": 50, "p95": 95, "max": 100}
    return {
        "examples": int(ends[-1]),
        "tokens": sum(length * count for length, count in lengths.items()),
        "labelled_tokens": labelled,
        "length": {name: percentile(point) for name, point in points.items()},
    }


def _record_batch(batch: list[tuple[Origin, Example]]) -> pa.RecordBatch:
    examples = [example for _, example in batch]
    columns = [
        [example.input_ids for example in examples],
        [None if e.labels is e.input_ids else e.labels for e in examples],
        [len(example.input_ids) for example in examples],
        [np.count_nonzero(example.labels[1:] != IGNORE) for example in examples],
        [origin.content for origin, _ in batch],
        [example.fields for example in examples],
        [origin.prompts for origin, _ in batch],
        [origin.places for origin, _ in batch],
    ]
    arrays = [pa.array(values, field.type) for values, field in zip(columns, _SCHEMA, strict=True)]
    return pa.RecordBatch.from_arrays(arrays, schema=_SCHEMA)


class Store:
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

    def __reduce__(self) -> tuple[type["Store"], tuple[Path]]:
        return Store, (self._path,)  # A loader process maps the file, and copies nothing.

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Example:
        number = bisect.bisect_right(self._starts, index) - 1
        batch, row = self._batches[number], index - self._starts[number]
        input_ids = batch["input_ids"][row].values.to_numpy()
        labels = batch["labels"][row]
        fields = batch["fields"][row].as_py() if "fields" in self._columns else None
        return Example(
            input_ids, labels.values.to_numpy() if labels.is_valid else input_ids, fields
        )

    def column(self, name: str) -> np.ndarray:
        return np.asarray(self.arrow_column(name).to_numpy())

    def arrow_column(self, name: str) -> pa.ChunkedArray:
        """One that the file lacks is all null."""
        kind = _SCHEMA.field(name).type
        if name not in self._columns:
            return pa.chunked_array([pa.nulls(len(self), kind)])
        return pa.chunked_array([batch[name] for batch in self._batches], kind)


class Part:
    """Some of a store's examples, in source order."""

    def __init__(self, store: Store, rows: np.ndarray | None = None) -> None:
        self.store = store
        self.rows = np.arange(len(store)) if rows is None else rows
        self.shard_sizes = [len(self.rows)]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        return self.store[int(self.rows[index])]

    def fetch(self, indices: Iterable[int], coming_shard: int) -> None:
        """They are all here."""

    def sizes(self) -> dict[str, Any]:
        lengths, counts = np.unique(self.lengths, return_counts=True)
        labelled = int(self.store.column("labelled")[self.rows].sum())
        return describe_sizes(dict(zip(lengths.tolist(), counts.tolist(), strict=True)), labelled)

    @property
    def lengths(self) -> np.ndarray:
        return np.asarray(self.store.column("length")[self.rows])

    def _take(self, name: str) -> pa.Array:
        return self.store.arrow_column(name).take(self.rows).combine_chunks()

    def origins(self) -> Iterator[Origin]:
        columns = (self._take(name).to_pylist() for name in ("key", "prompts", "places"))
        for content, prompts, places in zip(*columns, strict=True):
            yield Origin(content, tuple(prompts or ()), tuple(places or ()))

    def examples(self) -> Iterator[tuple[Origin, Example]]:
        return ((origin, self[index]) for index, origin in enumerate(self.origins()))

    def prompt_keys(self) -> np.ndarray | None:
        """Return None if the file's format has none."""
        if not self.store.knows_prompts:
            return None
        return np.asarray(pc.list_flatten(self._take("prompts")).to_numpy())

    def groups(self) -> Groups:
        prompts = self._take("prompts")
        owners = pc.list_parent_indices(prompts).to_numpy()
        # Plain text has no prompt, so the documents in a block do not tie it to other blocks.
        has_prompt = self.store.arrow_column("labels").is_valid().to_numpy()[self.rows]
        is_tie = has_prompt[owners]
        keys = pc.list_flatten(prompts).to_numpy()
        return Groups(self.store.column("key")[self.rows], keys[is_tie], owners[is_tie])

    def select(self, mask: np.ndarray) -> "Part":
        return Part(self.store, self.rows[mask])
