"""Reads the value of one argument, for templates that write a call's arguments as pairs."""

import json
import re

from determined_llm.rendering.call_syntax import Pairs
from determined_llm.rendering.tool_schemas import type_of

_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f"} | {c: c for c in "\\'\"/"}
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def quoted_pattern(quote: str) -> str:
    """Return a regular expression for a string as in JSON or Python, or between two `quote`s."""
    patterns = [r'"(?:\\.|[^"\\])*"', r"'(?:\\.|[^'\\])*'"]
    if quote:
        patterns.insert(0, f"{re.escape(quote)}.*?{re.escape(quote)}")
    return "|".join(patterns)


def literal(text: str, quote: str = "") -> object:
    """Return the value that a text spells in JSON, in Python's notation, or in a mixture.

    If `quote` is given, strings may also stand between two of it, and keys may be bare. Raises
    ValueError if the text spells no value.
    """
    pattern = f"(?P<string>{quoted_pattern(quote)})|(?P<constant>True|False|None)"
    if quote:
        pattern = rf"(?<=[{{,])(?!{re.escape(quote)})(?P<key>[^,:{{}}\[\]\"']+)(?=:)|{pattern}"

    def as_json(found: re.Match[str]) -> str:
        if found.lastgroup == "constant":
            return _PYTHON_CONSTANTS[found[0]]
        if found.lastgroup == "key":
            return json.dumps(found[0].strip())
        if quote and found[0].startswith(quote):
            return json.dumps(found[0][len(quote) : -len(quote)])
        return json.dumps(unescaped(found[0][1:-1]))

    value = json.loads(re.sub(pattern, as_json, text, flags=re.DOTALL))
    json.dumps(value, allow_nan=False)  # It raises for NaN and infinity, which JSON does not have.
    return value


def unescaped(text: str) -> str:
    """Replace the backslash escapes of JSON and Python. Raise ValueError for half a character."""

    def character(found: re.Match[str]) -> str:
        if len(found[1]) > 1:
            return chr(int(found[1][1:], 16))
        return _ESCAPED.get(found[1], found[0])

    # JSON escapes an emoji as two surrogates, which the detour through UTF-16 joins.
    return _ESCAPE.sub(character, text).encode("utf-16", "surrogatepass").decode("utf-16")


def value_in(text: str, pairs: Pairs, types: set[str]) -> object:
    """Return the value of an argument. Raise ValueError if there is none.

    `text` is all that stands between the argument's key and `pairs.value_close`. `types` are those
    that the tool's schema allows. They decide only where the template writes "1" and 1 alike.
    """
    if not pairs.marks_strings:
        return _typed(_after(text, pairs.string_open), types)
    is_string = text.lstrip().startswith(pairs.string_open.strip())
    if not is_string:
        return literal(_after(text, pairs.other_open), pairs.nested_quote)
    string = _after(text, pairs.string_open).removesuffix(pairs.string_close)
    return unescaped(string) if pairs.escapes else string


def opener_pattern(opener: str) -> str:
    """Return a regular expression for the text before a value, which leaves the value's spaces."""
    words = r"\s*".join(map(re.escape, opener.split()))
    trailing = opener[len(opener.rstrip()) :]
    return rf"\s*{words}(?:{re.escape(trailing)})?"


def _after(text: str, opener: str) -> str:
    return re.sub(rf"\A{opener_pattern(opener)}", "", text)


def _typed(text: str, types: set[str]) -> object:
    """Return the value that the text spells, or the text itself if a string fits better."""
    try:
        value = literal(text)
    except ValueError:
        return text
    if "number" in types:
        types = types | {"integer"}
    if isinstance(value, str) or ("string" in types and type_of(value) not in types):
        return text
    return value
