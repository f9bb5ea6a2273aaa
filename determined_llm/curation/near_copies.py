"""Compares the rows that MinHash has put into one bucket, and says which are near copies."""

import functools
import pickle
import tempfile
from array import array

import numpy as np

from determined_llm.batch.parts import RowResult
from determined_llm.batch.sharing import Batches, Wanted
from determined_llm.curation import likeness
from determined_llm.curation.buckets import Buckets, Suspect
from determined_llm.curation.content import RowContent
from determined_llm.curation.likeness import Shingled
from determined_llm.curation.rows import CurateInput

ROWS_IN_BLOCK = 256
"""Rows are shared among the ranks, and their results are stored, in blocks of this many."""
_CACHED_ROWS = 128
_CACHED_TEMPLATES = 256


def compare_blocks(rows: CurateInput, buckets: Buckets, wanted: Wanted) -> Batches:
    """Do the work of `map_rows` on blocks of `buckets.rows`.

    A block's output lists `[row, earlier row]` for each near copy in it, by the input's numbers. A
    row's verdict depends on no other verdict, so blocks may be done in any order.
    """
    with tempfile.TemporaryFile() as file:
        # Any earlier row may be needed, so all wait on the disk, and not in memory.
        offsets = array("q")
        numbers = iter(buckets.rows)
        next_number = int(next(numbers))
        for number, row in enumerate(rows.rows()):
            if number % ROWS_IN_BLOCK == 0:
                yield []
            if number == next_number:
                offsets.append(file.tell())
                file.write(pickle.dumps(tuple(rows.content(rows.read(row)))))
                next_number = int(next(numbers, -1))

        @functools.lru_cache(_CACHED_ROWS)
        def shingled(row: int) -> Shingled:
            file.seek(offsets[row])
            return Shingled(RowContent(*pickle.load(file)))

        @functools.lru_cache(_CACHED_TEMPLATES)
        def template(peers: tuple[int, ...]) -> np.ndarray | None:
            if len(peers) < likeness.FEWEST_ROWS_OF_TEMPLATE:
                return None
            return likeness.template_of_rows([shingled(peer) for peer in peers])

        def original_of(suspect: Suspect) -> int | None:
            own = shingled(suspect.row)
            for candidate in suspect.candidates:
                if likeness.are_alike(own, shingled(candidate)):
                    shared = template(buckets.peers(suspect))
                    if shared is None or likeness.fill_alike(own, shingled(candidate), shared):
                        return candidate
            return None

        for block, start in enumerate(range(0, len(buckets.rows), ROWS_IN_BLOCK)):
            if not wanted(block):
                continue
            copies = []
            for suspect in buckets.suspects(start, start + ROWS_IN_BLOCK):
                original = original_of(suspect)
                if original is not None:
                    copies.append([int(buckets.rows[suspect.row]), int(buckets.rows[original])])
            yield [RowResult(block, [copies])]
