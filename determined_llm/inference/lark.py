"""Writes grammars in llguidance's dialect of Lark.

An *expression* is the text of a rule's right side. llguidance cuts the output into *terminals*,
each as long as possible, and never backs up. So free text and the markup that ends it must be one
terminal. Special tokens have no bytes that a terminal could match, and are named by their ids.
"""

import itertools
import json
import re
from collections.abc import Iterable, Mapping

from determined_llm.rendering.special_tokens import any_of

ANY_TEXT = "/(?s:.*)/"
NOTHING = '""'
# vLLM gives a grammar to another library if that can parse it, and it would ignore our options.
_ONLY_FOR_LLGUIDANCE = 'UNUSED: "a" & ~"b"'


class LarkWriter:
    """Collects the rules of one grammar.

    `added_tokens` maps a tokenizer's added tokens to their ids. Those that occur in `markup`, the
    template's own text, are written as tokens wherever a literal has them.
    """

    def __init__(self, added_tokens: Mapping[str, int], markup: str) -> None:
        self._added_tokens = added_tokens
        used = [token for token in added_tokens if token.strip() and token in markup]
        self._added_pattern = any_of(used)
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def grammar(self, start: str) -> str:
        """Return the whole grammar, in which the expression `start` is the output."""
        return "\n".join([f"start: {start}", *self._lines, _ONLY_FOR_LLGUIDANCE])

    def new_name(self) -> str:
        """Return a name for a rule that `define` fills in later, so that it can refer to itself."""
        return f"rule_{next(self._numbers)}"

    def define(self, name: str, expression: str) -> str:
        """Add a rule, and return its name."""
        self._lines.append(f"{name}: {expression}")
        return name

    def rule(self, expression: str) -> str:
        """Add a rule under a new name, and return the name."""
        return self.define(self.new_name(), expression)

    def terminal(self, expression: str) -> str:
        """Add a terminal, in which `&` and `~` may combine patterns, and return its name."""
        return self.define(f"TEXT_{next(self._numbers)}", expression)

    def literal(self, text: str) -> str:
        """Return an expression for exactly this text, with its added tokens as tokens."""
        return " ".join(self._pieces(text)) or NOTHING

    def until(self, pattern: str, closer: str) -> str:
        """Return an expression for text that matches `pattern`, followed by the text `closer`."""
        pieces = self._pieces(closer)
        leading = pieces.pop(0) if pieces and pieces[0].startswith('"') else ""
        return " ".join([self.terminal(f"({pattern}) {leading}"), *pieces])

    def json(self, schema: Mapping[str, object]) -> str:
        """Return an expression for JSON that follows the schema, on one line."""
        spacing = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': spacing})}")

    def _pieces(self, text: str) -> list[str]:
        pieces = []
        for index, piece in enumerate(re.split(f"({self._added_pattern.pattern})", text)):
            if index % 2:
                pieces.append(f"<[{self._added_tokens[piece]}]>")
            elif piece:
                pieces.append(quoted(piece))
        return pieces


def quoted(text: str) -> str:
    """Return a pattern for exactly this text."""
    return json.dumps(text, ensure_ascii=False)


def without(pattern: str, texts: Iterable[str]) -> str:
    """Return a pattern for what `pattern` matches, unless one of the texts occurs in it."""
    return f"({pattern}) & ~({ANY_TEXT} {either(map(quoted, texts))} {ANY_TEXT})"


def either(expressions: Iterable[str]) -> str:
    """Return an expression for any one of the expressions."""
    return "(" + " | ".join(expressions) + ")"
