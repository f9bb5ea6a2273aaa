"""Escapes special tokens in prompts, so that user text cannot forge a chat turn.

A user turn may contain the string `<|im_end|>`, which the tokenizer would read as the end of that
turn. *Quoting* the string inserts the invisible marker `QUOTE` between its characters.
`Quoter.backend`, a modified copy of the tokenizer, then does not recognise the special token. It
removes the markers, and encodes the characters as ordinary text.

The `sanitize_control_tokens` of transformers is not used, because it gives no character offsets,
which are needed to compute labels.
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
    """Build a tokenizer from its JSON, with truncation, padding and post-processing turned off."""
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
    """Quotes (escapes) the strings `tokens` in texts, and provides the tokenizer for the result."""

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
        """Restore `QUOTE` markers that a template escaped, as `tojson(ensure_ascii=true)` does."""
        return rendered.replace(_ESCAPED_QUOTE, QUOTE)

    @functools.cached_property
    def backend(self) -> tokenizers.Tokenizer:
        """The tokenizer for quoted text. It removes the markers after matching added tokens."""
        description = json.loads(self._tokenizer.backend_tokenizer.to_str())
        for token in description["added_tokens"]:
            if token["content"] in self._tokens:
                # Match this token before normalization, while the `QUOTE` markers are still in the
                # text.
                token["normalized"] = False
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
