"""Turns texts into hashes of their shingles, and those into the bands of a MinHash signature.

A *token* is a word or a symbol, or one letter of a script that has no spaces, such as Thai or
Chinese. Punctuation and spacing only separate tokens. A *shingle* is five tokens in a row. A *band*
is a hash of seven values of a signature. Two texts whose shingles have a Jaccard similarity of 0.8
share a band with a probability of 98.6%, and at 0.3 with one of 0.4%.

All texts of a batch go through numpy together, so no Python code runs for a word.
"""

import functools
import sys
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from determined_llm.curation.content import RowContent

SHINGLE_TOKENS = 5
PADDING = SHINGLE_TOKENS - 1
"""A text is padded with this many tokens at each end, so that every token is in five shingles."""
BANDS = 18
_VALUES_IN_BAND = 7
_PAD = "\0"

# The kinds of characters. A word runs on over letters and marks. A token that begins with a `_LONE`
# character takes only marks, such as Thai's vowel signs.
_UNKNOWN, _GAP, _MARK, _LETTER, _LONE = range(5)
_UNSPACED_SCRIPTS = (
    "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "TAI ", "NEW TAI", "JAVANESE", "BALINESE",
    "CJK", "HIRAGANA", "KATAKANA", "HALFWIDTH KATAKANA", "YI ",
)  # fmt: skip
_SIGNS_OF_FORMULAS = "*/%&[]{}"  # Unicode counts them as punctuation.
_PLACES_IN_TOKEN = 64


class Shingles(NamedTuple):
    """The shingles of several texts, end to end."""

    hashes: np.ndarray
    """One uint64 for each shingle, in the order of the texts' tokens."""
    offsets: np.ndarray
    """Text `i` has `hashes[offsets[i] : offsets[i + 1]]`."""

    def of_text(self, index: int) -> np.ndarray:
        """Return the hashes of one text."""
        return self.hashes[self.offsets[index] : self.offsets[index + 1]]

    def unpadded(self) -> "Shingles":
        """Leave out the shingles that hold padding, except in texts of under five tokens."""
        counts = np.diff(self.offsets)
        is_long = counts > 2 * PADDING
        steps = np.arange(PADDING)
        is_kept = np.ones(len(self.hashes), bool)
        is_kept[self.offsets[:-1][is_long, None] + steps] = False
        is_kept[self.offsets[1:][is_long, None] - 1 - steps] = False
        kept_counts = np.where(is_long, counts - 2 * PADDING, counts)
        return Shingles(self.hashes[is_kept], _offsets(kept_counts))


def shingles_of(texts: Sequence[str]) -> Shingles:
    """Return the shingles of the padded texts. A text of N tokens has N + 4."""
    padding = _PAD * PADDING
    joined = padding.join(["", *texts, ""])
    tokens, starts = _tokens_of(np.frombuffer(joined.encode("utf-32-le"), np.uint32))
    count = len(tokens) - PADDING
    hashes = tokens[:count].copy()
    for place in range(1, SHINGLE_TOKENS):
        hashes += tokens[place : place + count] * _weights()[place]
    paddings = _offsets([len(text) + PADDING for text in texts])
    return Shingles(scrambled(hashes), np.searchsorted(starts, paddings))


def bands_of(contents: Sequence[RowContent]) -> np.ndarray:
    """Return the rows' bands as uint32, of shape `(rows, BANDS)`. Other frames give other bands."""
    from rensa import RMinHash

    shingles = shingles_of([content.whole for content in contents]).unpadded()
    matrix = RMinHash.digest_matrix_from_flat_token_hashes(
        shingles.hashes, shingles.offsets.astype(np.uint64), BANDS * _VALUES_IN_BAND, 0
    )
    signatures = np.array(matrix.to_rows(), np.uint64).reshape(-1, BANDS, _VALUES_IN_BAND)
    frames = np.array([content.frame for content in contents], np.uint64)
    bands = signatures @ _weights()[:_VALUES_IN_BAND] + frames[:, None]
    return scrambled(bands).astype(np.uint32)


def scrambled(values: np.ndarray) -> np.ndarray:
    """Hash each uint64 of an array, with the finalizer of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _tokens_of(characters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the hash of each token in an array of code points, and the index where it starts."""
    kinds = _kinds_of(characters)
    in_token = kinds != _GAP
    # A mark never starts a token, and a letter does not after another letter or a mark.
    begins = kinds >= _LETTER
    follows_word = (kinds[:-1] == _LETTER) | (kinds[:-1] == _MARK)
    begins[1:] &= (kinds[1:] == _LONE) | ~follows_word
    starts = np.flatnonzero(begins)
    # A token's hash is the sum of its characters, each times a weight for its place. The gap that
    # follows the token adds zeros.
    lengths = np.diff(starts, append=len(characters))
    places = np.arange(len(characters)) - np.repeat(starts, lengths)
    places &= _PLACES_IN_TOKEN - 1
    terms = _weights().take(places)
    terms *= (characters + np.uint32(1)) * in_token
    return scrambled(np.add.reduceat(terms, starts)), starts


def _kinds_of(characters: np.ndarray) -> np.ndarray:
    """Return the kind of each code point. A kind is looked up when its character is first met."""
    table = _kind_table()
    kinds = table.take(characters)
    if not kinds.all():
        for code in np.unique(characters[kinds == _UNKNOWN]).tolist():
            table[code] = _kind_of(chr(code))
        kinds = table.take(characters)
    return kinds


def _kind_of(character: str) -> int:
    category = unicodedata.category(character)
    if character == _PAD or category[0] == "S" or character in _SIGNS_OF_FORMULAS:
        return _LONE
    if category[0] == "M":
        return _MARK
    if category[0] == "N":
        return _LETTER
    if category[0] != "L":
        return _GAP
    return _LONE if unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS) else _LETTER


@functools.cache
def _kind_table() -> np.ndarray:
    return np.full(sys.maxunicode + 1, _UNKNOWN, np.uint8)


@functools.cache
def _weights() -> np.ndarray:
    """Return fixed odd numbers that look random."""
    return scrambled(np.arange(1, _PLACES_IN_TOKEN + 1, dtype=np.uint64)) | np.uint64(1)


def _offsets(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return where each of some consecutive spans starts, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths)])
