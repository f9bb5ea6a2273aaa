"""Examples on disk: an Arrow stream that is memory-mapped here and that `datasets` opens too."""

import bisect
import itertools
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from determined_llm.data.encoding import IGNORE, Example
from determined_llm.utils import files
from determined_llm.utils.errors import Damage

_DATA_FILE = "data-00000-of-00001.arrow"
_BATCH_TOKENS = 2**20
_SCHEMA = pa.schema(
    {
        "input_ids": pa.list_(pa.int32()),
        "labels": pa.list_(pa.int32()),  # Null where every token is its own label.
        "length": pa.int32(),
        "labelled": pa.int32(),
        "key": pa.uint64(),
    }
)


def write_examples(folder: Path, examples: Iterable[tuple[int, Example]]) -> str:
    """Write them in constant memory, and return a digest of their tokens and labels."""
    folder.mkdir(parents=True, exist_ok=True)
    digest = xxhash.xxh3_128()
    with pa.ipc.new_stream(str(folder / _DATA_FILE), _SCHEMA) as writer:
        batch, tokens = [], 0
        for key, example in examples:
            digest.update(example.input_ids.tobytes() + example.labels.tobytes() + b"|")
            batch.append((key, example))
            tokens += len(example.input_ids) + 64
            if tokens >= _BATCH_TOKENS:
                writer.write_batch(_record_batch(batch))
                batch, tokens = [], 0
        if batch:
            writer.write_batch(_record_batch(batch))
    # What `save_to_disk` would write. Calling it would copy all the tokens once more.
    files.write_json(folder / "dataset_info.json", {})
    state: dict[str, object] = {
        "_data_files": [{"filename": _DATA_FILE}],
        "_fingerprint": digest.hexdigest()[:16],
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": None,
    }
    files.write_json(folder / "state.json", state)
    return digest.hexdigest()


def _record_batch(batch: list[tuple[int, Example]]) -> pa.RecordBatch:
    examples = [example for _, example in batch]
    columns = [
        [example.input_ids for example in examples],
        [None if e.labels is e.input_ids else e.labels for e in examples],
        [len(example.input_ids) for example in examples],
        [np.count_nonzero(example.labels[1:] != IGNORE) for example in examples],
        [key for key, _ in batch],
    ]
    arrays = [pa.array(values, field.type) for values, field in zip(columns, _SCHEMA, strict=True)]
    return pa.RecordBatch.from_arrays(arrays, schema=_SCHEMA)


class Store:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        mapped = pa.memory_map(str(folder / _DATA_FILE))
        try:
            self._batches = list(pa.ipc.open_stream(mapped))
        except (OSError, pa.ArrowException):
            raise Damage(f"{folder / _DATA_FILE} is damaged. Prepare the data again.") from None
        self._starts = [0, *itertools.accumulate(len(batch) for batch in self._batches)]

    def __reduce__(self) -> tuple[type["Store"], tuple[Path]]:
        return Store, (self._folder,)  # A loader process maps the file, and copies nothing.

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Example:
        number = bisect.bisect_right(self._starts, index) - 1
        batch, row = self._batches[number], index - self._starts[number]
        input_ids = batch["input_ids"][row].values.to_numpy()
        labels = batch["labels"][row]
        return Example(input_ids, labels.values.to_numpy() if labels.is_valid else input_ids)

    def column(self, name: str) -> np.ndarray:
        parts = [batch[name] for batch in self._batches]
        return np.asarray(pa.chunked_array(parts, _SCHEMA.field(name).type).to_numpy())


class Part:
    """Some of a store's examples, in source order."""

    def __init__(self, store: Store, rows: np.ndarray | None = None) -> None:
        self.store = store
        self.rows = np.arange(len(store)) if rows is None else rows
        self.lengths = store.column("length")[self.rows]
        self.labelled = store.column("labelled")[self.rows]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        return self.store[int(self.rows[index])]

    def content_keys(self) -> np.ndarray:
        return np.asarray(self.store.column("key")[self.rows])

    def select(self, mask: np.ndarray) -> "Part":
        return Part(self.store, self.rows[mask])
