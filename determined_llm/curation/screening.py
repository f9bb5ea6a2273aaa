"""Decides which rows of a `curate` job's input are kept.

There are two steps, each on `map_rows`, so all ranks share them and a later launch resumes them:

1. Each row is judged by itself. It is dropped as unreadable, as a leak, as junk or by a filter, or
   else gets its *fingerprint*: a hash of its content, and its MinHash bands.
2. Exact copies are found by the hashes. The other rows that share a band are compared in full.

Copies are looked for last, so that a row is never dropped as the copy of one that a filter took.
"""

import base64
import collections
import dataclasses
import functools
import importlib.metadata
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from determined_llm.batch.ledger import Ledger
from determined_llm.batch.parts import RowResult
from determined_llm.batch.sharing import Batches, Wanted, Work, by_chief, map_rows
from determined_llm.config.job import Job
from determined_llm.curation import junk, reasons
from determined_llm.curation.buckets import Buckets
from determined_llm.curation.content import RowContent
from determined_llm.curation.filters import RowFilters
from determined_llm.curation.leaks import ExcludedSets
from determined_llm.curation.near_copies import ROWS_IN_BLOCK, compare_blocks
from determined_llm.curation.reasons import Objection
from determined_llm.curation.rows import SAMPLE_ROWS, CurateInput, InputSurvey
from determined_llm.curation.shingles import BANDS, bands_of
from determined_llm.data.reading.rows import Row
from determined_llm.data.tokens.digests import digest_of, source_identity
from determined_llm.runtime.output_store import OutputStore
from determined_llm.runtime.trial import Trial
from determined_llm.utils.console import log
from determined_llm.utils.errors import Outage, UserError

_RULES_VERSION = 3
"""Raise it when a row could get another verdict or fingerprint, so that no job mixes the two."""
_CHARACTERS_IN_BATCH = 2**16  # The arrays of so many stay in the processor's cache.
_BLOCKS_IN_MESSAGE = 128


class Verdicts:
    """Says of each of `total` rows whether it is kept, and if not, why. It takes 12 bytes a row."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.steps = 0
        """The steps that screening has reported, which is `rows_before` for a later `map_rows`."""
        self._codes = np.zeros(total, np.int32)  # 0 means kept.
        self._originals = np.full(total, -1, np.int64)
        self._code_of: dict[Objection, int] = {}

    def drop(
        self, rows: int | np.ndarray, objection: Objection, originals: int | np.ndarray = -1
    ) -> None:
        """Drop one row or several. `originals` are the rows of which they are copies."""
        self._codes[rows] = self._code_of.setdefault(objection, len(self._code_of) + 1)
        self._originals[rows] = originals

    def is_kept(self, row: int) -> bool:
        """Return whether the row of this number is kept."""
        return not self._codes[row]

    def kept(self) -> np.ndarray:
        """Return the numbers of the kept rows, in order."""
        return np.flatnonzero(self._codes == 0)

    def dropped(self, wanted: Wanted) -> Iterator[RowResult]:
        """Yield the result of each wanted row that is dropped."""
        objections = list(self._code_of)
        for row in filter(wanted, map(int, np.flatnonzero(self._codes))):
            reason, like, detail = objections[self._codes[row] - 1]
            original = int(self._originals[row])
            yield RowResult(row, [], reason, like=like if original < 0 else original, detail=detail)


class Screen:
    """The checks of one job. Making it opens the input and the test sets, and imports the filters.

    Example, on every rank:

        screen = Screen(job)
        verdicts = screen.run(trial, store, "clean.jsonl")
        kept = [row for number, row in enumerate(screen.input.rows()) if verdicts.is_kept(number)]
    """

    def __init__(self, job: Job) -> None:
        self.input = CurateInput(job)
        self._duplicates = job.curate.duplicates
        self.excluded = ExcludedSets(job)
        self._filters = RowFilters(job.curate.filters)

    def identity(self) -> dict[str, Any]:
        """Return everything that the verdicts depend on, so that a resumed job notices a change."""
        return dict(self._identity)

    @functools.cached_property
    def _identity(self) -> dict[str, Any]:
        settings = {
            "duplicates": self._duplicates,
            "exclude": self.excluded.identity(),
            "filters": self._filters.identity(),
            "as prompts": self.input.holds_prompts,
            "prompt_template": self.input.template_text,
            "rules": _RULES_VERSION,
        }
        return {"input": source_identity(self.input.opened), "curate": settings}

    def rehearse(self) -> tuple[int, collections.Counter[str]]:
        """Judge the first rows by themselves, to raise the `UserError` that a run would.

        Return the number of those rows, and how many of them each reason drops.
        """
        survey = self.input.survey(SAMPLE_ROWS)
        rows = itertools.islice(self.input.rows(), SAMPLE_ROWS)
        verdicts = [self._judge(row, survey) for row in rows]
        objections = [verdict for verdict in verdicts if isinstance(verdict, Objection)]
        return survey.rows, collections.Counter(each.reason for each in objections)

    def run(self, trial: Trial, store: OutputStore, name: str) -> Verdicts:
        """Decide about every row. All ranks must call it, and all get the verdicts.

        The steps keep their results in `screening_folder(name)` of `store`, where `name` is the
        job's output. Remove that folder once the output is whole.
        """
        survey = by_chief(trial, self.input.survey)
        if trial.ranks.is_chief:
            log.info("%s", self.input.describe(survey))
        job = by_chief(trial, self.identity)
        if self._duplicates == "near":  # Another release of the library may give other signatures.
            job["rensa"] = importlib.metadata.version("rensa")
        # A changed job starts afresh in a folder of its own, as no output has been begun.
        folder = f"{screening_folder(name)}/{digest_of(job)[:12]}"
        steps = _ScreeningSteps(trial, store, folder, job)

        verdicts = Verdicts(survey.rows)
        blocks = steps.run("screened", survey.rows, lambda wanted: self._blocks(survey, wanted))
        keys, bands = self._gather(blocks, verdicts)
        if self._duplicates != "keep":
            numbers = verdicts.kept()
            _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
            originals = numbers[firsts[groups]]
            is_copy = originals != numbers
            verdicts.drop(numbers[is_copy], Objection(reasons.COPY), originals[is_copy])
        if self._duplicates == "near":
            bands = bands[~is_copy]
            buckets = Buckets(numbers[~is_copy], bands)
            del bands
            self._drop_near_copies(steps, buckets, verdicts)
        verdicts.steps = steps.reported
        return verdicts

    def _drop_near_copies(
        self, steps: "_ScreeningSteps", buckets: Buckets, verdicts: Verdicts
    ) -> None:
        def work(wanted: Wanted) -> Batches:
            return compare_blocks(self.input, buckets, wanted)

        for copies in steps.run("compared", len(buckets.rows), work):
            for row, original in copies:
                verdicts.drop(row, Objection(reasons.NEAR_COPY), original)

    def _judge(self, row: Row, survey: InputSurvey) -> Objection | RowContent:
        """Return why a row is dropped whatever the other rows are, or else its content."""
        try:
            read = self.input.read(row, needs_reply=survey.expects_reply)
            flaw = junk.flaw_in_row(read, survey)
            if flaw:
                return Objection(flaw)
            content = self.input.content(read)
        except Outage:
            raise
        except UserError as error:
            return Objection(reasons.UNREADABLE, detail=str(error))
        leaked = self.excluded.find(read)
        if leaked:
            return Objection(reasons.LEAK, like=leaked)
        rejecting = self._filters.first_to_reject(row, read.record)
        return Objection(reasons.FILTERED, detail=rejecting) if rejecting else content

    def _blocks(self, survey: InputSurvey, wanted: Wanted) -> Batches:
        """Do the work of `map_rows` on blocks of rows. A block's output is `_Block.as_json`."""
        numbered = enumerate(self.input.rows())
        for index, rows in itertools.groupby(numbered, lambda item: item[0] // ROWS_IN_BLOCK):
            if not wanted(index):
                yield []
                continue
            block = _Block(needs_bands=self._duplicates == "near")
            for number, row in rows:
                block.add(number, self._judge(row, survey))
                if number % 16 == 0:  # Pictures and filters may be slow, and a pause must be seen.
                    yield []
            yield [RowResult(index, [block.as_json()])]

    def _gather(self, blocks: Iterator[Any], verdicts: Verdicts) -> tuple[np.ndarray, np.ndarray]:
        """Drop the rows that the blocks object to, and return the others' keys and bands."""
        keys = bytearray()
        bands = bytearray()
        for block in blocks:
            for row, *objection in block["dropped"]:
                verdicts.drop(row, Objection(*objection))
            keys += base64.b64decode(block["keys"])
            bands += base64.b64decode(block["bands"])
        return np.frombuffer(keys, "<u8"), np.frombuffer(bands, "<u4").reshape(-1, BANDS)


def screening_folder(name: str) -> str:
    """Return the folder, beside the output `name`, that holds the steps' results."""
    return f"{name}.parts/screening"


class _Block:
    """Collects the objections to some consecutive rows, and the fingerprints of the others."""

    def __init__(self, needs_bands: bool) -> None:
        self._needs_bands = needs_bands
        self._dropped: list[list[object]] = []
        self._keys: list[int] = []
        self._bands = bytearray()
        self._waiting: list[RowContent] = []
        self._waiting_characters = 0

    def add(self, number: int, verdict: Objection | RowContent) -> None:
        if isinstance(verdict, Objection):
            self._dropped.append([number, *verdict])
            return
        self._keys.append(verdict.key())
        if self._needs_bands:
            self._waiting.append(verdict)
            self._waiting_characters += sum(map(len, verdict.parts))
            if self._waiting_characters >= _CHARACTERS_IN_BATCH:
                self._hash_waiting()

    def as_json(self) -> dict[str, object]:
        self._hash_waiting()
        keys = np.array(self._keys, "<u8").tobytes()
        return {
            "dropped": self._dropped,
            "keys": base64.b64encode(keys).decode(),
            "bands": base64.b64encode(self._bands).decode(),
        }

    def _hash_waiting(self) -> None:
        if self._waiting:
            self._bands += bands_of(self._waiting).astype("<u4").tobytes()
        self._waiting = []
        self._waiting_characters = 0


@dataclasses.dataclass
class _ScreeningSteps:
    """Runs the steps of one job, each with a ledger of its own in `folder`."""

    trial: Trial
    store: OutputStore
    folder: str
    job: dict[str, Any]
    reported: int = 0

    def run(self, name: str, rows: int, work: Work) -> Iterator[Any]:
        """Do the blocks of so many rows, and yield each block's output in order, on every rank."""
        blocks = math.ceil(rows / ROWS_IN_BLOCK)
        if not blocks:
            return
        ledger = Ledger(self.store, f"{self.folder}/{name}.jsonl", self.job)
        map_rows(self.trial, ledger, blocks, work, rows_before=self.reported, unit=f"blocks {name}")
        self.reported += blocks
        # Only the chief is sure to see the file that it has just written.
        outputs = ledger.stream_results()
        while some := by_chief(
            self.trial, lambda: list(itertools.islice(outputs, _BLOCKS_IN_MESSAGE))
        ):
            yield from some
