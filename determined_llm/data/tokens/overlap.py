"""Finds the rows of a test, or of a validation set, whose prompts were trained on."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from determined_llm.data.reading.layouts import Layouts, ReadRow
from determined_llm.data.reading.rows import Row
from determined_llm.data.reading.sources import OpenSource
from determined_llm.data.tokens.origins import Origin, PromptKeys, prompt_keys
from determined_llm.rendering.records import Text
from determined_llm.utils.errors import UserError

_NAMED_ROWS = 10


@dataclasses.dataclass(frozen=True)
class TrainedPrompts:
    """The prompts that a model has learned from, as hashes. `|` and `-` work as on sets."""

    keys: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, np.uint64))
    unlisted: frozenset[str] = frozenset()
    """The names of the sources whose prompts are not among the keys."""

    def __or__(self, other: "TrainedPrompts") -> "TrainedPrompts":
        return TrainedPrompts(np.union1d(self.keys, other.keys), self.unlisted | other.unlisted)

    def __sub__(self, other: "TrainedPrompts") -> "TrainedPrompts":
        return TrainedPrompts(np.setdiff1d(self.keys, other.keys), self.unlisted - other.unlisted)

    def __bool__(self) -> bool:
        return bool(len(self.keys) or self.unlisted)

    def include(self, keys: Iterable[int]) -> np.ndarray:
        """Return a boolean for each key, which says whether its prompt was trained on."""
        return np.isin(np.fromiter(keys, np.uint64), self.keys)


def find_trained(questions: list[PromptKeys], trained: TrainedPrompts) -> list[str]:
    """Return the places in their files of the rows that were trained on, each place once.

    A prompt's `loose` key covers only the user's words, and its `exact` key all its turns. The
    loose key decides, so another system prompt hides no row. But where several rows share those
    words, as in "Summarize this.", the rest of each prompt is what it asks, and only the exact key
    counts.
    """
    variants = collections.defaultdict(set)
    for question in questions:
        variants[question.loose].add(question.exact)
    words_decide = np.array([len(variants[each.loose]) == 1 for each in questions], bool)
    is_trained = trained.include(each.exact for each in questions)
    is_trained |= trained.include(each.loose for each in questions) & words_decide
    places = (question.place for question in itertools.compress(questions, is_trained))
    return list(dict.fromkeys(places))


def name_rows(places: list[str]) -> str:
    """Return the first ten places for a message, and how many more there are."""
    more = f" and {len(places) - _NAMED_ROWS:,} more" if len(places) > _NAMED_ROWS else ""
    return "; ".join(places[:_NAMED_ROWS]) + more


def read_origins(
    opened: OpenSource, layouts: Layouts, lines_are_prompts: bool = False
) -> Iterator[tuple[Origin, ReadRow | None]]:
    """Yield the prompt keys and place of each row or piece of text, without tokenizing anything.

    Each comes with the row as `layouts` reads it, or with None for a piece of text. A row that
    cannot be used gives an origin without keys, and None. With `lines_are_prompts`, each line of a
    text file is a row, as in inference.
    """

    def is_header(names: Iterable[str]) -> bool:
        return "custom_id" in names or layouts.is_header(tuple(names))

    items = opened.rows(is_header) if lines_are_prompts else opened.read(is_header, skip_bad=True)
    for item in filter(None, items):
        place = item.where.removeprefix(f"{opened.source.path}, ")
        if not isinstance(item, Row):
            yield Origin(content=0, prompts=prompt_keys(Text(item.text)), places=(place,)), None
            continue
        read = _try_reading(item, layouts)
        if read and read.record:
            keys = prompt_keys(read.record, read.bare_prompt)
            yield Origin(content=0, prompts=keys, places=(place,)), read
        else:
            yield Origin(content=0), None


def _try_reading(row: Row, layouts: Layouts) -> ReadRow | None:
    """Return None for a row that cannot be used, since the job's own reader reports that."""
    if "custom_id" in row.fields and isinstance(row.fields.get("body"), dict):
        row = row._replace(fields=row.fields["body"])  # It is one of OpenAI's batch requests.
    try:
        return layouts.read(row)
    except UserError:
        return None
