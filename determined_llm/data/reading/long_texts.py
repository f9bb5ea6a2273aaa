"""Keeps long texts from the tokenizer, which needs over 100 bytes of memory for a character."""

import re
from collections.abc import Callable, Iterator, Sized
from typing import TextIO

from determined_llm.data.reading import rows
from determined_llm.data.reading.rows import TextPiece
from determined_llm.utils.errors import UserError

MAX_TOKENIZED_CHARACTERS = 4 * 2**20
_PIECE_CHARACTERS = 8192
_FIRST_OPENING_CHARACTERS = 2**17
# A cut may change the tokens just before it.
_SPARE_TOKENS = 256
# Tokenizers start a new token at such a space, so cutting there changes no token.
_LAST_WORD_GAP = re.compile(r".*\S(?= \S)", re.DOTALL)
_LAST_LINE_START = re.compile(r".*\S\n(?=\S)", re.DOTALL)


def shorten(text: str, max_tokens: int, tokenize: Callable[[str], Sized], where: str) -> str:
    """Return an opening of `text` that already has over `max_tokens` tokens, or else all of it.

    So a huge row is found to be overlong without being tokenized whole. `where` names the row.
    """
    size = _FIRST_OPENING_CHARACTERS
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
    """Yield one document in pieces of about `size` characters, cut where no token changes.

    A cut falls before a word, or else at a line's start. Text with neither is cut anywhere, once
    16 times `size` has gathered. `name` becomes each piece's `where`.
    """
    chunks = _read_chunks(stream, name, size)
    text = next(chunks, "")
    is_first = True
    while text:
        more = next(chunks, "")
        cut = len(text)
        if more:
            gap = _LAST_WORD_GAP.match(text) or _LAST_LINE_START.match(text)
            if gap:
                cut = gap.end()
            elif len(text) < 16 * size:
                text += more
                continue
        yield TextPiece(name, text[:cut], first=is_first, last=not more)
        text = text[cut:] + more
        is_first = False


def _read_chunks(stream: TextIO, name: str, size: int) -> Iterator[str]:
    """Hold back chunks that have no gap, so that an endless word is refused before any work."""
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
