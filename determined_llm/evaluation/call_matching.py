"""Compares the tool calls of an answer with those of its reference, and names each mistake.

A reference call from a chat must be equalled as a JSON value, in which 1.0 equals 1. One from a row
of the Berkeley leaderboard has the key `allowed`, and is compared by that leaderboard's rules.
"""

import collections
import json
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from determined_llm.evaluation import leaderboard_rules
from determined_llm.inference.schemas import comparable, parsed

Call = Mapping[str, Any]
"""A tool call in OpenAI's form. Its `arguments` are an object, or the JSON text of one."""
Calls = Sequence[Call] | None
"""The tool calls of one reply."""


class Mistake(NamedTuple):
    """One way in which an answer's calls differ from the reference's."""

    kind: str
    """A phrase such as "wrong value" or "missing call"."""
    tool: str = ""
    """The expected tool's name or, for a call that was not expected, the called tool's."""
    detail: str = ""
    """The argument's name or, for "wrong tool", the name of the tool that was called instead."""


class Comparison(NamedTuple):
    """The result of comparing one answer's calls with its reference's."""

    named: list[bool]
    """For each expected call, whether the answer has a call of that tool for it."""
    right: list[bool]
    """For each expected call, whether the answer has that call with the right arguments."""
    extra: list[str]
    """The tool of each call that stands for no expected call of that tool."""
    mistakes: list[Mistake]
    """Every difference. There is none if the calls are all right."""


def name_of(call: Call) -> str:
    """Return the name of the called tool, or "" if a server's call has none."""
    function = call.get("function") if isinstance(call, Mapping) else None
    return str(function.get("name") or "") if isinstance(function, Mapping) else ""


def arguments_of(call: Call, *, exactly: bool = True) -> dict[str, Any] | None:
    """Return a call's arguments, or None if they are no JSON object. See `parsed` for `exactly`."""
    try:
        arguments = call["function"].get("arguments") or {}
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, default=str)
        value = parsed(text, exactly=exactly)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def compare(calls: Calls, reference_calls: Calls) -> Comparison:
    """Pair an answer's calls with the expected ones, in any order, and list what is wrong."""
    expected = list(reference_calls or ())
    unpaired = list(calls or ())
    named = [False] * len(expected)
    right = [False] * len(expected)
    mistakes = []
    # Pair all right calls first, so that none is blamed for another call of the same tool. Each
    # expected call takes the first that fits, as on the leaderboard.
    for wants_right_call in (True, False):
        for index, wanted in enumerate(expected):
            closest = None if named[index] else _closest(unpaired, wanted)
            if closest is None or (wants_right_call and closest.mistakes):
                continue
            del unpaired[closest.position]
            named[index] = True
            right[index] = not closest.mistakes
            mistakes += closest.mistakes

    missing = [name_of(wanted) for wanted, found in zip(expected, named, strict=True) if not found]
    extra = [name_of(call) for call in unpaired]
    mistakes += [Mistake("wrong tool", *names) for names in zip(missing, extra, strict=False)]
    mistakes += [Mistake("missing call", name) for name in missing[len(extra) :]]
    mistakes += [Mistake("extra call", name) for name in extra[len(missing) :]]
    return Comparison(named, right, extra, mistakes)


class _NearCall(NamedTuple):
    position: int
    mistakes: list[Mistake]


def _closest(calls: list[Call], wanted: Call) -> _NearCall | None:
    """Return the first call of the wanted tool with the fewest mistakes, if that tool is called."""
    candidates = [
        _NearCall(position, _argument_mistakes(call, wanted))
        for position, call in enumerate(calls)
        if name_of(call) == name_of(wanted)
    ]
    return min(candidates, key=lambda candidate: len(candidate.mistakes), default=None)


def _argument_mistakes(call: Call, wanted: Call) -> list[Mistake]:
    tool = name_of(wanted)
    allowed = wanted.get("allowed")
    arguments = arguments_of(call, exactly=not allowed)
    if arguments is None:
        return [Mistake("malformed call", tool)]
    if allowed:
        faults = leaderboard_rules.faults(arguments, allowed["arguments"], allowed["parameters"])
    else:
        faults = _differences(arguments, arguments_of(wanted) or {})
    return [Mistake(kind, tool, argument) for argument, kind in faults.items()]


def _differences(arguments: dict[str, Any], wanted: dict[str, Any]) -> dict[str, str]:
    """Return the kind of mistake for each argument that differs from a chat's reference."""
    faults = {name: "missing argument" for name in wanted if name not in arguments}
    for name, value in arguments.items():
        if name not in wanted:
            faults[name] = "extra argument"
        elif comparable(value) != comparable(wanted[name]):
            faults[name] = "wrong value"
    return faults


def calls_key(calls: Calls, reference_calls: Calls) -> Hashable:
    """Return a value that is equal for two answers if they make the same calls, in any order.

    `reference_calls` only says by which rules values are compared. Its own values are not read.
    """
    schemas = {
        name_of(wanted): wanted["allowed"]["parameters"]
        for wanted in reference_calls or ()
        if "allowed" in wanted
    }
    counts: collections.Counter[Hashable] = collections.Counter()
    for call in calls or ():
        name = name_of(call)
        arguments = arguments_of(call, exactly=not schemas)
        if arguments is None:
            counts[name, None] += 1
        elif schemas:
            counts[name, leaderboard_rules.arguments_key(arguments, schemas.get(name, {}))] += 1
        else:
            counts[name, comparable(arguments)] += 1
    return frozenset(counts.items())


def as_text(calls: Calls) -> str:
    """Return calls for a person to read, one to a line, with any allowed values of a reference."""
    lines = []
    for call in calls or ():
        if "allowed" in call:
            arguments = call["allowed"]["arguments"]
        else:
            arguments = arguments_of(call, exactly=False)
        if arguments is None:
            lines.append(str(call))
        else:
            lines.append(f"{name_of(call)} {json.dumps(arguments, ensure_ascii=False)}")
    return "\n".join(lines)
