"""Decides whether two rows are near copies, from their whole texts.

MinHash only proposes pairs. Here their Jaccard similarity is computed exactly, and rows that are
alike for a harmless reason are told from copies. `shingles` explains tokens and shingles.
"""

import functools
import re
from collections.abc import Sequence

import numpy as np

from determined_llm.curation.content import RowContent
from determined_llm.curation.shingles import PADDING, SHINGLE_TOKENS, scrambled, shingles_of

_LEAST_SIMILARITY = 0.8
_LEAST_SIMILARITY_OF_REPLIES = 0.6
_MOST_NEW_SHARE_OF_PROMPT = 0.25
_SHORT_REPLY_CHARACTERS = 80
_SHORT_DOCUMENT_CHARACTERS = 1000
_QUESTION_CHARACTERS = 120
_QUESTION_MARKS = "?\N{FULLWIDTH QUESTION MARK}\N{ARABIC QUESTION MARK}"
_SENTENCE_END = re.compile(rf"(?<=[.!]) |(?<=[{_QUESTION_MARKS}\N{{IDEOGRAPHIC FULL STOP}}])")
_NUMBER = re.compile(r"-?\d+(?:[.,/]\d+)*")

FEWEST_ROWS_OF_TEMPLATE = 5
# A document that differs from the others in fewer tokens has a stamp, and fills no template.
_FEWEST_TOKENS_IN_SLOT = 4


class Shingled:
    """A row's content with its shingles."""

    def __init__(self, content: RowContent) -> None:
        self.content = content
        self._shingles = shingles_of(content.parts)
        self.parts = [self._shingles.of_text(index) for index in range(len(content.parts))]
        """The padded shingles of each part, in order."""
        whole = shingles_of([content.whole]) if content.replies else self._shingles
        self.distinct = np.unique(whole.unpadded().hashes)
        """The set of the whole row's shingles, sorted."""

    @functools.cached_property
    def distinct_padded(self) -> np.ndarray:
        """The set of all parts' padded shingles, sorted."""
        return np.unique(self._shingles.hashes)

    @functools.cached_property
    def numbers(self) -> list[list[str]]:
        """The numbers in each part, in order."""
        return [_NUMBER.findall(part) for part in self.content.parts]

    @functools.cached_property
    def question(self) -> np.ndarray:
        """The padded shingles of the sentences in a chat's prompt that may say what is asked."""
        turns = self.content.body.split("\n")
        return shingles_of([" ".join(map(_question_in, turns))]).hashes


def are_alike(one: Shingled, other: Shingled) -> bool:
    """Return whether two rows differ only by small edits that leave their point as it was."""
    if one.content.frame != other.content.frame:
        return False
    if _jaccard(one.distinct, other.distinct) < _LEAST_SIMILARITY:
        return False
    for shingles, text, other_text in zip(
        one.parts, one.content.parts, other.content.parts, strict=True
    ):
        if len(shingles) == PADDING and text != other_text:  # It is all punctuation, as Morse is.
            return False
    for reply, other_reply in zip(one.parts[1:], other.parts[1:], strict=True):
        if _jaccard(np.unique(reply), np.unique(other_reply)) < _LEAST_SIMILARITY_OF_REPLIES:
            return False
    if not one.content.is_document:
        if _changes_question(one, other):
            return False
        if _asks_something_else(one, other) or _asks_something_else(other, one):
            return False
    elif len(one.content.body) > _SHORT_DOCUMENT_CHARACTERS:
        return True
    return not any(map(_changes_number, one.numbers, other.numbers))


def template_of_rows(rows: Sequence[Shingled]) -> np.ndarray | None:
    """Return the sorted shingles of the template that these similar rows fill, or None.

    Edited copies of one text share most of it too. But their edits are scattered, so that wherever
    one row departs from the others, those go on alike. A template breaks off: there is a *slot*, a
    place that nearly all rows reach, and after which no third of them go on alike.
    """
    places = []
    continuations = []
    for row in rows:
        sequence = _with_starts_marked(row.parts)
        distinct, first = np.unique(sequence[:-SHINGLE_TOKENS], return_index=True)
        places.append(distinct)
        continuations.append(scrambled(distinct) + sequence[first + SHINGLE_TOKENS])
    all_places = np.concatenate(places)
    reached = all_places[_repeats(all_places) >= 0.8 * len(rows)]
    continued = all_places[_repeats(np.concatenate(continuations)) > len(rows) / 3]
    if np.isin(reached, continued).all():
        return None
    shingles = np.concatenate([row.distinct_padded for row in rows])
    distinct, counts = np.unique(shingles, return_counts=True)
    return distinct[counts > len(rows) / 2]


def fill_alike(one: Shingled, other: Shingled, template: np.ndarray) -> bool:
    """Return whether two rows that fill a template have put nearly the same text into it."""
    own = one.distinct_padded[~_is_in(one.distinct_padded, template)]
    others = other.distinct_padded[~_is_in(other.distinct_padded, template)]
    if one.content.is_document and max(len(own), len(others)) < _FEWEST_TOKENS_IN_SLOT + PADDING:
        return True
    # Divide by the smaller set, since an edit to the template's own words adds to the larger.
    smaller = min(len(own), len(others))
    return smaller > 0 and _is_in(own, others).sum() >= _LEAST_SIMILARITY * smaller


def _changes_question(one: Shingled, other: Shingled) -> bool:
    """Return whether two chats differ in a word that may turn the question, as "first" to "last".

    Only a long reply that stays the same shows that such a word does not matter.
    """
    if np.array_equal(one.parts[0], other.parts[0]):
        return False
    if not one.content.replies:
        return True
    is_reply_long = len(one.content.replies[0]) >= _SHORT_REPLY_CHARACTERS
    if is_reply_long and np.array_equal(one.parts[1], other.parts[1]):
        return False
    return not np.array_equal(one.question, other.question)


def _question_in(turn: str) -> str:
    """Return a turn's first sentence, those that end in a question mark, and its last.

    A long one is shortened, as a whole passage without full stops looks like one sentence.
    """
    sentences = [each for each in _SENTENCE_END.split(turn) if each] or [""]
    asked = [each for each in sentences[:-1] if each[-1] in _QUESTION_MARKS]
    endings = [each[-_QUESTION_CHARACTERS:] for each in [*asked, sentences[-1]]]
    return " ".join([sentences[0][:_QUESTION_CHARACTERS], *endings])


def _asks_something_else(one: Shingled, other: Shingled) -> bool:
    """Return whether a chat's prompt has too many tokens that the other chat's prompt lacks."""
    is_known = _is_in(one.parts[0], np.sort(other.parts[0]))
    if is_known.all():
        return False
    # A token is new if none of the five shingles that hold it is known.
    is_new = np.convolve(is_known, np.ones(SHINGLE_TOKENS, int), "valid") == 0
    if is_new.mean() > _MOST_NEW_SHARE_OF_PROMPT:
        return True
    # Two questions about one passage may well have the same short answer, such as "yes".
    reply = one.content.replies[0]
    return len(reply) < _SHORT_REPLY_CHARACTERS and bool((is_new[1:] & is_new[:-1]).any())


def _changes_number(numbers: list[str], others: list[str]) -> bool:
    """Return whether two lists of numbers differ by more than numbers that one leaves out."""
    shorter, longer = sorted((numbers, others), key=len)
    remaining = iter(longer)
    return not all(number in remaining for number in shorter)


def _with_starts_marked(parts: list[np.ndarray]) -> np.ndarray:
    """Join the parts' shingles, each after five of its own, so that a slot may open a part."""
    pieces = []
    for index, part in enumerate(parts):
        first = index * SHINGLE_TOKENS
        pieces += [np.arange(first, first + SHINGLE_TOKENS, dtype=np.uint64), part]
    return np.concatenate(pieces)


def _repeats(values: np.ndarray) -> np.ndarray:
    """Return for each value how often it occurs."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[inverse]


def _is_in(values: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    """Do what `np.isin` does, without sorting again."""
    if not len(sorted_values):
        return np.zeros(len(values), bool)
    return sorted_values.take(sorted_values.searchsorted(values), mode="clip") == values


def _jaccard(one: np.ndarray, other: np.ndarray) -> float:
    """Return the Jaccard similarity of two sorted sets."""
    shared = int(np.count_nonzero(_is_in(one, other)))
    return shared / (len(one) + len(other) - shared)
