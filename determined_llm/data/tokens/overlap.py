"""Detects contamination: test or validation rows whose prompts also occur in the training data."""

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
    """The names of training sources whose prompts are not in `keys`, such as large corpora."""

    def __or__(self, other: "TrainedPrompts") -> "TrainedPrompts":
        return TrainedPrompts(np.union1d(self.keys, other.keys), self.unlisted | other.unlisted)

    def __sub__(self, other: "TrainedPrompts") -> "TrainedPrompts":
        return TrainedPrompts(np.setdiff1d(self.keys, other.keys), self.unlisted - other.unlisted)

    def __bool__(self) -> bool:
        return bool(len(self.keys) or self.unlisted)

    def include(self, keys: Iterable[int]) -> np.ndarray:
        """Test membership: return a boolean array that says for each key if it was trained on."""
        return np.isin(np.fromiter(keys, np.uint64), self.keys)


def find_trained(questions: list[PromptKeys], trained: TrainedPrompts) -> list[str]:
    """Return the distinct file locations of those `questions` whose prompts were trained on.

    Each prompt has two hashes: `loose` covers only the user turns, and `exact` covers all turns. An
    exact match always counts. A loose match counts too, so that a different system prompt does not
    hide an overlap. The exception is a loose hash that several different `questions` share, such as
    "Summarize this." with the document in the system turn. The user turns do not identify such a
    question, so only an exact match counts.
    """
    telling = telling_keys(questions)
    is_trained = trained.include(key for key, _ in telling)
    return list(dict.fromkeys(place for _, place in itertools.compress(telling, is_trained)))


def telling_keys(questions: list[PromptKeys]) -> list[tuple[int, str]]:
    """Return each key by which `find_trained` knows one of the questions, with its place."""
    variants = collections.defaultdict(set)
    for question in questions:
        variants[question.loose].add(question.exact)
    telling = []
    for question in questions:
        telling.append((question.exact, question.place))
        if len(variants[question.loose]) == 1:
            telling.append((question.loose, question.place))
    return telling


def name_rows(places: list[str]) -> str:
    """Return the first ten places for a message, and how many more there are."""
    more = f" and {len(places) - _NAMED_ROWS:,} more" if len(places) > _NAMED_ROWS else ""
    return "; ".join(places[:_NAMED_ROWS]) + more


def read_origins(
    opened: OpenSource, layouts: Layouts, lines_are_prompts: bool = False
) -> Iterator[tuple[Origin, ReadRow | None]]:
    """Yield `(origin, read_row)` for each row or piece of text in a source, without tokenizing.

    The origin holds the prompt's hashes and the row's location. `read_row` is the result of
    `layouts.read`, or None for a piece of text. An unusable row gives an empty origin and None.
    With `lines_are_prompts`, each line of a text file is a row, as in inference.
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
