"""Keeps the spelling of a special token in a prompt as text, so that it cannot forge a turn.

A user's turn may hold the text `<|im_end|>`, which the tokenizer would read as the end of that
turn. To quote it is to put invisible characters between its letters. The tokenizer then no longer
recognises it, drops those characters, and encodes the letters as any other text.

The `sanitize_control_tokens` of transformers gives no offsets, which labels need.
"""

import functools
import json
import re
from collections.abc import Collection
from typing import Any

import tokenizers
from transformers import PreTrainedTokenizerBase

# Unicode reserves these for a program's own use. Put inside a spelling, they hide it from the
# tokenizer's search for added tokens, and its normalizer then takes them out.
QUOTE = "\ufdd0\ufdef"
_ESCAPED_QUOTE = QUOTE.encode("unicode_escape").decode()
# A score so low that a Unigram tokenizer never chooses the piece.
_NEVER_CHOSEN = -1e9


def build_backend(description: str) -> tokenizers.Tokenizer:
    """Return a tokenizer, from its JSON, that neither cuts nor pads a text and adds no tokens."""
    backend = tokenizers.Tokenizer.from_str(description)
    backend.no_truncation()
    backend.no_padding()
    backend.post_processor = None  # It may trim spaces from the offsets, by which labels are found.
    return backend


def any_of(tokens: Collection[str]) -> re.Pattern[str]:
    """Return a pattern for any of the tokens, which prefers the longest as a tokenizer does."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


class Quoter:
    """Quotes the spellings of `tokens` in texts, and has the tokenizer for quoted texts."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, tokens: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._tokens = {token for token in tokens if len(token) > 1}
        self._spelling = any_of(self._tokens)

    def quote(self, value: Any) -> Any:
        """Return a copy of a JSON value, with the tokens quoted in each of its strings."""
        if isinstance(value, str):
            return self._spelling.sub(lambda found: QUOTE.join(found[0]), value)
        if isinstance(value, list):
            return [self.quote(item) for item in value]
        if isinstance(value, dict):
            return {self.quote(key): self.quote(item) for key, item in value.items()}
        return value

    @staticmethod
    def restore(rendered: str) -> str:
        """Undo a template's escaping of the quotes, as by `tojson(ensure_ascii=true)`."""
        return rendered.replace(_ESCAPED_QUOTE, QUOTE)

    @functools.cached_property
    def backend(self) -> tokenizers.Tokenizer:
        """The tokenizer for quoted text. It takes the quotes out after looking for added tokens."""
        description = json.loads(self._tokenizer.backend_tokenizer.to_str())
        for token in description["added_tokens"]:
            if token["content"] in self._tokens:
                token["normalized"] = False  # Or it is looked for after the quotes are gone.
        if description["model"]["type"] == "Unigram":  # Its pieces include the special tokens.
            for piece in description["model"]["vocab"]:
                if piece[0] in self._tokens:
                    piece[1] = _NEVER_CHOSEN
        unquote = {"type": "Replace", "pattern": {"String": QUOTE}, "content": ""}
        steps = [unquote]
        if description["normalizer"]:
            steps.append(description["normalizer"])
        description["normalizer"] = {"type": "Sequence", "normalizers": steps}
        return build_backend(json.dumps(description))
