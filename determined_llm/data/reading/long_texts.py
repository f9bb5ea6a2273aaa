"""Limits how much text goes to the tokenizer in one call.

Tokenizing needs over 100 bytes of memory per character, so a huge text could run out of memory.
`shorten` truncates a row that is too long to train on anyway. `text_pieces` splits a long document
into pieces that are tokenized one by one.
"""

import re
from collections.abc import Callable, Iterator, Sized
from typing import TextIO

from determined_llm.data.reading import rows
from determined_llm.data.reading.rows import TextPiece
from determined_llm.utils.errors import UserError

MAX_TOKENIZED_CHARACTERS = 4 * 2**20
_PIECE_CHARACTERS = 8192
_FIRST_PREFIX_CHARACTERS = 2**17
# A prefix must exceed the token limit by this margin, because truncating a text may change the last
# few tokens before the truncation point.
_SPARE_TOKENS = 256
# These match up to the last safe split point: before a single space between two words, or after a
# single newline between two words. Tokenizers start a new token there, so splitting changes no
# token.
_LAST_WORD_BOUNDARY = re.compile(r".*\S(?= \S)", re.DOTALL)
_LAST_LINE_START = re.compile(r".*\S\n(?=\S)", re.DOTALL)


def shorten(text: str, max_tokens: int, tokenize: Callable[[str], Sized], where: str) -> str:
    """Return a prefix of `text` with more than `max_tokens` tokens, or else the whole text.

    This lets the caller see that a huge row is too long without tokenizing all of it. Prefixes of
    131,072 characters, then twice as many, and so on are tried with `tokenize`. A text that ends
    before a prefix is long enough is returned unchanged, and may still exceed `max_tokens`.

    Raise `UserError` if the text is longer than `MAX_TOKENIZED_CHARACTERS` and a prefix of that
    size still has too few tokens. `where` is the row's location, for that message.
    """
    size = _FIRST_PREFIX_CHARACTERS
    while size < len(text):
        if size > max_tokens and len(tokenize(text[:size])) > max_tokens + _SPARE_TOKENS:
            return text[:size]
        if size >= MAX_TOKENIZED_CHARACTERS:
            raise too_long_to_tokenize(where)
        size *= 2
    return text


def too_long_to_tokenize(where: str) -> UserError:
    """Build the error to raise for a text of over `MAX_TOKENIZED_CHARACTERS`."""
    return UserError(
        f"{where}: its text is longer than the {MAX_TOKENIZED_CHARACTERS:,} characters that are "
        "tokenized at once. Split the row."
    )


def text_pieces(stream: TextIO, name: str, size: int = _PIECE_CHARACTERS) -> Iterator[TextPiece]:
    """Read one document from `stream`, and yield it as `TextPiece`s of about `size` characters.

    Joined together, the pieces' texts are the whole document. Each piece has `name` as its `where`,
    and flags that say whether it is the first or the last piece.

    A piece ends before a space between two words, or failing that after a newline. Splitting there
    does not change the tokens. The exception is text with neither: once `16 * size` characters have
    accumulated, it is split at an arbitrary point, which may change the tokens there.

    Raise `UserError` if over `rows.MAX_ROW_CHARACTERS` characters pass without whitespace between
    words.
    """
    chunks = _read_chunks(stream, name, size)
    text = next(chunks, "")
    is_first = True
    while text:
        more = next(chunks, "")
        cut = len(text)
        if more:
            boundary = _LAST_WORD_BOUNDARY.match(text) or _LAST_LINE_START.match(text)
            if boundary:
                cut = boundary.end()
            elif len(text) < 16 * size:
                text += more
                continue
        yield TextPiece(name, text[:cut], first=is_first, last=not more)
        text = text[cut:] + more
        is_first = False


def _read_chunks(stream: TextIO, name: str, size: int) -> Iterator[str]:
    """Yield the stream in chunks of `size` characters.

    Chunks without whitespace between words are buffered until a chunk with such whitespace follows.
    A huge run without whitespace thus raises before any of it has been tokenized.
    """
    held = []
    while chunk := stream.read(size):
        held.append(chunk)
        if len(chunk.split(maxsplit=1)) > 1:
            yield from held
            held = []
        elif len(held) * size > rows.MAX_ROW_CHARACTERS:
            raise UserError(
                f"{name}: a line runs on for over {rows.MAX_ROW_CHARACTERS:,} characters without "
                "a gap between words. Check that the file is text, or break the line."
            )
    yield from held
