"""Replaces the dots in tools' names for servers that refuse them, as OpenAI's does."""

from typing import Any

from determined_llm.inference.requests import Request
from determined_llm.rendering.records import Chat
from determined_llm.rendering.tool_schemas import parameters_by_tool


def without_dots(request: Request, body: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a chat's body in which each offered tool has `_` for `.` in its name."""
    names = _sent_names(request)
    if not names or "tools" not in body:
        return body
    changed: dict[str, Any] = {
        "tools": [_renamed(tool, names) for tool in body["tools"]],
        "messages": [_renamed_in_turn(turn, names) for turn in body["messages"]],
    }
    if isinstance(body.get("tool_choice"), dict):
        changed["tool_choice"] = _renamed(body["tool_choice"], names)
    return body | changed


def with_dots(request: Request, reply: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the reply to such a body, in which the calls have the row's own names."""
    names = {sent: name for name, sent in _sent_names(request).items()}
    if not names or not isinstance(request.prompt, Chat):
        return reply
    choices = [
        choice | {"message": _renamed_in_turn(choice["message"] or {}, names)}
        for choice in reply["choices"]
    ]
    return reply | {"choices": choices}


def _sent_names(request: Request) -> dict[str, str]:
    """Return the name to send for each tool whose name has a dot.

    A batch request is sent as it is. So is a name that would become the same as another.
    """
    offered = [] if request.body else list(parameters_by_tool(request.offered_tools or []))
    sent = [name.replace(".", "_") for name in offered]
    pairs = zip(offered, sent, strict=True)
    return {name: new for name, new in pairs if new != name and sent.count(new) == 1}


def _renamed_in_turn(turn: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    if turn.get("tool_calls"):
        return turn | {"tool_calls": [_renamed(call, names) for call in turn["tool_calls"]]}
    if turn.get("role") == "tool" and turn.get("name") in names:
        return turn | {"name": names[turn["name"]]}
    return turn


def _renamed(holder: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    """Rename the `function` of a tool's definition, of a call, or of a `tool_choice`."""
    function = holder.get("function")
    if not isinstance(function, dict) or function.get("name") not in names:
        return holder
    return holder | {"function": function | {"name": names[function["name"]]}}
