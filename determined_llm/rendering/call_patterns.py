"""Turns a template's `CallSyntax` into the response template that transformers' parser takes.

The patterns are for the module `regex`. In them, `\\G` is where the previous pattern ended, and
`\\K` leaves all that was matched so far to the field's content. They allow any white space between
the pieces of markup.
"""

import re
from typing import Any

from determined_llm.rendering.call_syntax import CALL_ID, TAG, CallSyntax, Pairs, units
from determined_llm.rendering.call_values import opener_pattern, quoted_pattern
from determined_llm.rendering.templates import CALLED

_NAME = r"[\w.:/-]++"
_KEY = r"""[^\s<>"'=:,(){}\[\]][^\n<>"'=:,(){}]*+"""
_JSON_OBJECT = r'(?P<object>\{(?:[^{}"]++|"(?:\\.|[^"\\])*+"|(?&object))*+\})'


def response_template(syntax: CallSyntax, header_end: str | None) -> dict[str, Any]:
    """Return a response template that reads the text after a reply's reasoning.

    The parser then gives the list `texts`, with all that stands outside of calls, and the list
    `tool_calls`. In a call whose arguments are pairs, each value is still text for `value_in`. The
    parser raises ValueError or KeyError for a call that is broken or left open.

    `header_end` is the tag that ends a message's header, if the template writes a reply's text and
    each of its calls as messages of their own.
    """
    first = _pattern(syntax.first) if header_end is None else _in_header(syntax.first, header_end)
    if not first:  # Llama writes a call as bare JSON, at times after a special token.
        first = rf"\A(?:\s|{TAG.pattern})*+(?=\{{)"
    end = f"{_pattern(syntax.end_of_several)}|{_pattern(syntax.end)}"
    opener = first
    if syntax.between is not None:
        opener = rf"\G{_pattern(syntax.between)}|{first}"
        end = f"(?={_pattern(syntax.between, _NAME)})|{end}"

    call: dict[str, Any] = {"content": "json"}
    body = rf"(?:\s*{_JSON_OBJECT})?"
    if syntax.pairs:
        pair = _pair_pattern(syntax.pairs, end)
        call = {"content": "xml-inline", "content_args": {"tag_pattern": pair}}
        body = f"(?:{pair})*+"
    function = {"name": "{name}", "arguments": "{content}"}
    if syntax.envelope:  # The reader takes the name and the arguments out of the content.
        del function["name"]
    call |= {
        "open_pattern": opener,
        "close_pattern": rf"\G{body}\K(?P<closed>{end})",
        "repeats": True,
        # The parser takes the end of the text for the end of a call, but then `closed` is missing.
        "transform": function | {"closed": "{closed}"},
    }
    texts = {"repeats": True, "content_args": {"strip": False}}
    # Only the reply is parsed, with an empty prefix, so the anchor is never looked for.
    return {"start_anchor_pattern": r"\A", "fields": {"texts": texts, "tool_calls": call}}


def _pattern(markup: str, name: str = f"(?P<name>{_NAME})") -> str:
    """Return a pattern for a piece of a template's text, with `name` in the place of the name."""
    patterns = []
    for unit in units(markup):
        if unit == CALLED:
            patterns.append(name)
        elif unit == CALL_ID or unit.isdigit():  # Some templates number the calls.
            patterns.append(_NAME)
        elif unit.strip():
            patterns.append(re.escape(unit))
    return "".join(rf"\s*+{pattern}" for pattern in patterns)


def _in_header(first: str, header_end: str) -> str:
    """Return a pattern for the start of a call that is a message, from its recipient on."""
    before, name, after = first.partition(CALLED)
    recipient = TAG.split(before)[-1] + name
    if not after.endswith(header_end):
        return _pattern(recipient + after)
    # gpt-oss writes the words of a header in another order than its template does.
    return f"{_pattern(recipient)}.*?{re.escape(header_end)}"


def _pair_pattern(pairs: Pairs, end: str) -> str:
    """Return a pattern for one argument, which another argument or the pattern `end` follows."""
    string_open = opener_pattern(pairs.string_open)
    other_open = opener_pattern(pairs.other_open)
    text = r"(?:\\.|[^\\])*?" if pairs.escapes else ".*?"
    value = f"{string_open}{text}{re.escape(pairs.string_close)}"
    quoted = f"(?>{quoted_pattern(pairs.nested_quote)})"
    # A list or an object ends with its own bracket, even if one of its strings holds markup.
    nested = rf"(?P<nested>[\[{{](?:{quoted}|(?&nested)|[^\[\]{{}}<])*+[\]}}])"
    if pairs.marks_strings:
        scalar = ".*?" if pairs.value_close.strip() else rf"(?:{quoted}|[\w.+-]++)"
        value += rf"|(?!{string_open}){other_open}\s*+(?:{nested}|{scalar})"
    else:
        value = f"{other_open}{nested}|{value}"
    # Of the white space before the closing tag, only what the template writes is not the value's.
    closing_tag = pairs.value_close.lstrip()
    spaces = pairs.value_close.removesuffix(closing_tag)
    close = f"(?:{re.escape(spaces)})?{re.escape(closing_tag)}"
    key_open = rf"{_pattern(pairs.key_open)}\s*+"
    separator = _pattern(pairs.separator)
    # A string may hold its own closing quote or tag, so what follows decides where it ends.
    follows = rf"{separator}{key_open}{_KEY}(?:{string_open}|{other_open})|{end}|\s*\Z"
    pair = f"(?:{separator})?{key_open}(?P<key>{_KEY})(?P<value>{value}){close}"
    return f"(?>{pair}(?={follows}))"
