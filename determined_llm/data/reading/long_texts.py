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
    """Return an opening of `text` that already has over `max_tokens` tokens, or else all of it."""
    size = _FIRST_OPENING_CHARACTERS
    while size < len(text):
        if size > max_tokens and len(tokenize(text[:size])) > max_tokens + _SPARE_TOKENS:
            return text[:size]
        if size >= MAX_TOKENIZED_CHARACTERS:
            raise too_long_to_tokenize(where)
        size *= 2
    return text


def too_long_to_tokenize(where: str) -> UserError:
    return UserError(
        f"{where}: its text is longer than the {MAX_TOKENIZED_CHARACTERS:,} characters that are "
        "tokenized at once. Split the row."
    )


def text_pieces(stream: TextIO, name: str, size: int = _PIECE_CHARACTERS) -> Iterator[TextPiece]:
    """Cut one document where that changes no token."""
    chunks = _read_chunks(stream, name, size)
    text, first = next(chunks, ""), True
    while text:
        more = next(chunks, "")
        cut = len(text)
        if more:
            gap = _LAST_WORD_GAP.match(text) or _LAST_LINE_START.match(text)
            if gap is None and len(text) < 16 * size:
                text += more
                continue
            cut = gap.end() if gap else cut
        yield TextPiece(name, text[:cut], first, last=not more)
        text, first = text[cut:] + more, False


def _read_chunks(stream: TextIO, name: str, size: int) -> Iterator[str]:
    """A run without words is held back, so that an endless one is refused before any work."""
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
