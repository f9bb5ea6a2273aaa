"""Finds out how a chat template writes tool calls, by rendering sample calls.

Every template writes a reply's calls in this order, where a *body* holds one call's arguments:

    first  BODY  between  BODY  end

A body is either a JSON object or a list of pairs. `CALLED` stands for the tool's name:

    first                              body                               end
    [TOOL_CALLS]CALLED[ARGS]           {"a": 1}
    <tool_call>                        {"name": "f", "arguments": {}}     </tool_call>
    <tool_call><function=CALLED>       <parameter=a>1</parameter>         </function></tool_call>
    <|tool_call_start|>[CALLED(        a=1, b='text'                      )]<|tool_call_end|>

`calls` reads replies with the result, and `inference/call_grammar.py` constrains them.
"""

import contextlib
import json
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from determined_llm.rendering.messages import Message, with_reasoning
from determined_llm.rendering.templates import CALLED

CALL_ID = "detllmId0"
"""The id of the sample calls, which some templates write."""
TAG = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")
"""A piece of markup, such as `<tool_call>` or `[ARGS]`."""

_PLACEHOLDER = re.compile(f"({CALLED}|{CALL_ID})")
_UNIT = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
# The keys are in alphabetical order, as some templates sort them.
_KEY = "detllmKeyA"
_NEXT_KEY = "detllmKeyB"
_STRING = "detllmValue"
_NUMBER = 2718281

AnswerWriter = Callable[[Message], str]
"""Returns what a template writes for a reply after its reasoning, or "" if it refuses the reply."""


class Envelope(NamedTuple):
    """A JSON object that holds both a call's name and its arguments."""

    name_key: str
    arguments_key: str
    before: str
    """The object's text up to the arguments, such as `{"name": "CALLED", "arguments": `."""
    after: str
    """The object's text after the arguments."""


class Pairs(NamedTuple):
    """The text around each argument, where the arguments are not written as one JSON object.

    A string is written as `key_open KEY string_open TEXT string_close value_close`, and any other
    value as `key_open KEY other_open VALUE value_close`.
    """

    key_open: str
    string_open: str
    string_close: str
    other_open: str
    value_close: str
    separator: str
    """What stands between two arguments."""
    escapes: bool
    """Whether strings have backslash escapes."""
    nested_quote: str
    """The quote around a string in a list or an object, if it is neither JSON's nor Python's."""

    @property
    def marks_strings(self) -> bool:
        """Whether the string "1" is written differently from the number 1."""
        return self.string_open != self.other_open


class CallSyntax(NamedTuple):
    """The text that one template writes around tool calls."""

    first: str
    """What precedes the first body, in a reply that has no text."""
    between: str | None
    """What stands between two bodies, or None if a reply holds only one call."""
    end: str
    """What follows the body of a lone call."""
    end_of_several: str
    """What follows the last of several bodies. It is nearly always the same as `end`."""
    after_reasoning: str
    """What stands between the tag that ends the reasoning and `first`."""
    envelope: Envelope | None = None
    pairs: Pairs | None = None
    """It is None if the body is a JSON object."""

    @property
    def markup(self) -> str:
        """All the texts of this syntax, joined, in which to look for a token."""
        texts = [*self, *(self.pairs or ())]
        return " ".join(text for text in texts if isinstance(text, str))


def sample_turn(*arguments: dict[str, Any]) -> Message:
    """Return a reply that calls the tool `CALLED` once with each set of arguments."""
    calls = [
        {"id": CALL_ID, "type": "function", "function": {"name": CALLED, "arguments": each}}
        for each in arguments
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def find_syntax(write: AnswerWriter) -> CallSyntax | None:
    """Return the syntax of the calls that `write` renders, or None if it has neither usual form."""
    turn = sample_turn({_KEY: _NUMBER})
    one = write(turn)
    if CALLED not in one or one.count(_KEY) != 1 or one.count(str(_NUMBER)) != 1:
        return None
    two = write(sample_turn({_KEY: _NUMBER}, {_KEY: _NUMBER}))
    syntax = _json_syntax(one, two) or _pairs_syntax(write, one, two)
    reasoned = write(with_reasoning(turn, "Hm."))
    after_reasoning, found, _ = reasoned.partition(syntax.first.strip() or one.strip())
    return syntax._replace(after_reasoning=after_reasoning if found else "")


def units(text: str) -> list[str]:
    """Split a template's text into placeholders, whole tags, words and other characters."""
    return [unit for piece in _PLACEHOLDER.split(text) for unit in _UNIT.findall(piece)]


class _Body(NamedTuple):
    start: int
    end: int
    envelope: Envelope | None


def _json_syntax(one: str, two: str) -> CallSyntax | None:
    """Return the syntax of a reply with one call and one with two, if their bodies are JSON."""
    bodies = _json_bodies(one)
    if not bodies:
        return None
    start, end, envelope = bodies[0]
    syntax = CallSyntax(one[:start], None, one[end:], one[end:], "", envelope)
    bodies = _json_bodies(two)
    if len(bodies) != 2:
        return syntax
    earlier, later = bodies
    return syntax._replace(between=two[earlier.end : later.start], end_of_several=two[later.end :])


def _json_bodies(text: str) -> list[_Body]:
    """Return the places of the sample arguments in a text, each with its envelope if it has one."""
    objects = []
    for brace in re.finditer(r"\{", text):
        with contextlib.suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
            objects.append((brace.start(), end, value))
    bodies = []
    for start, end, arguments in objects:
        if arguments != {_KEY: _NUMBER}:
            continue
        body = _Body(start, end, None)
        for outer_start, outer_end, outer in objects:
            name_keys = [key for key, value in outer.items() if value == CALLED]
            arguments_keys = [key for key, value in outer.items() if value == arguments]
            if outer_start < start < outer_end and name_keys and arguments_keys:
                around = text[outer_start:start], text[end:outer_end]
                envelope = Envelope(name_keys[0], arguments_keys[0], *around)
                body = _Body(outer_start, outer_end, envelope)
        bodies.append(body)
    return bodies


def _pairs_syntax(write: AnswerWriter, one: str, two: str) -> CallSyntax:
    """Return the syntax of a template that writes each argument by itself."""
    number = str(_NUMBER)
    before_key = one.partition(_KEY)[0]
    after_value = one.partition(number)[2]
    # What a call without arguments also has belongs to the call, and the rest to the argument.
    empty = write(sample_turn({}))
    end = _shared_end(after_value, empty)
    first = _shared_start(before_key, empty.removesuffix(end))
    key_open = before_key.removeprefix(first)
    value_close = after_value.removesuffix(end)

    numbers = write(sample_turn({_KEY: _NUMBER, _NEXT_KEY: 0}))
    strings = write(sample_turn({_KEY: _STRING, _NEXT_KEY: 0}))
    after_number = _between(numbers, number, _NEXT_KEY)
    string_close = _between(strings, _STRING, _NEXT_KEY).removesuffix(after_number)
    is_quote_unusual = string_close not in ('"', "'")
    nested = write(sample_turn({_KEY: [_STRING]}))
    nests_quote = f"{string_close}{_STRING}{string_close}]" in nested
    pairs = Pairs(
        key_open=key_open,
        string_open=_between(strings, _KEY, _STRING),
        string_close=string_close,
        other_open=_between(one, _KEY, number),
        value_close=value_close,
        separator=after_number.removeprefix(value_close).removesuffix(key_open),
        escapes=f"{_STRING}\\\\" in write(sample_turn({_KEY: f"{_STRING}\\"})),
        nested_quote=string_close if is_quote_unusual and nests_quote else "",
    )
    syntax = CallSyntax(first, None, end, end, "", pairs=pairs)
    if two.count(_KEY) != 2:
        return syntax
    return syntax._replace(
        between=_between(two, number, _KEY).removeprefix(value_close).removesuffix(key_open),
        end_of_several=two.rpartition(number)[2].removeprefix(value_close),
    )


def _between(text: str, earlier: str, later: str) -> str:
    return text.partition(earlier)[2].partition(later)[0]


def _shared_start(one: str, other: str) -> str:
    return "".join(os.path.commonprefix([units(one), units(other)]))  # noqa: RUF071 - not paths


def _shared_end(one: str, other: str) -> str:
    backwards = [units(one)[::-1], units(other)[::-1]]
    return "".join(reversed(os.path.commonprefix(backwards)))  # noqa: RUF071 - not paths
