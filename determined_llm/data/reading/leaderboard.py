"""Reads the rows of the Berkeley Function Calling Leaderboard as chats with tools.

    {"question": [[{"role": "user", "content": "How warm is Oslo?"}]],
     "function": [{"name": "weather", "parameters": {"type": "dict", "properties": {...}}}],
     "ground_truth": [{"weather": {"city": ["Oslo"], "unit": ["celsius", ""]}}]}

`ground_truth` lists the expected calls, and is empty if no call is right. Each argument lists its
allowed values, and `""` among them says that it may be left out. The keys of an object list their
allowed values in the same way.
"""

import json
import re
from typing import Any

from determined_llm.data.reading import turns
from determined_llm.data.reading.rows import Row
from determined_llm.rendering.messages import Message, ToolCall
from determined_llm.rendering.records import Chat
from determined_llm.utils.errors import UserError

LAYOUT = "questions of the Berkeley leaderboard"
"""The name under which the log counts these rows."""
COLUMNS = {"messages": "question", "tools": "function", "completion": "ground_truth"}
"""The column that plays each role."""
OPTIONAL = ""
"""The allowed value which says that an argument may be left out."""

# The types that JSON Schema calls otherwise. The leaderboard expects a text for `any`.
_SCHEMA_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}
_OTHER_LANGUAGE_ID = re.compile(r"(simple_)?(java|javascript)_\d+")
_NESTED_LIST_AS_TEXT = re.compile(r"\s*\[\s*\[\s*\{")


def is_row(row: Row) -> bool:
    """Return whether the row has the leaderboard's form. Its `ground_truth` may be missing."""
    if "function" not in row.fields:
        return False
    question = row.fields.get("question")
    if isinstance(question, str):  # A CSV file holds it as JSON text.
        return bool(_NESTED_LIST_AS_TEXT.match(question))
    return isinstance(question, list) and bool(question) and turns.is_conversation(question[0])


def chat_of(row: Row, *, as_reference: bool) -> Chat:
    """Return the row's question and tools, and a reply that makes the expected calls.

    Each call has the first allowed value of each argument. With `as_reference`, it also has the key
    `allowed`, with the row's allowed values under `arguments` and the tool's schema under
    `parameters`. A row that expects no call then gets a reply whose `tool_calls` is empty.
    Otherwise such a row gets no reply, as it does not say what the model should write.
    """
    where = f"{row.where}, field `question`"
    rounds = turns.decoded(row.fields["question"], list, where)
    if len(rounds) > 1:
        raise UserError(
            f"{where}: it has {len(rounds)} rounds, and only the leaderboard's single-turn rows "
            "can be read. Remove the row."
        )
    messages = turns.conversation(rounds[0], where)
    tools = _tools(row)
    if row.fields.get("ground_truth") in (None, ""):
        return Chat(messages, tools)

    where = f"{row.where}, field `ground_truth`"
    if _OTHER_LANGUAGE_ID.fullmatch(str(row.fields.get("id"))):
        raise UserError(
            f"{where}: its arguments are source code of Java or JavaScript, which cannot be "
            "compared as values. Remove the row."
        )
    entries = turns.decoded(row.fields["ground_truth"], list, where)
    calls = [_expected_call(entry, tools or [], where) for entry in entries]
    if not as_reference:
        for call in calls:
            del call["allowed"]
    if calls or as_reference:
        reply: Message = {"role": "assistant", "content": "", "tool_calls": calls}
        messages.append(reply)
    return Chat(messages, tools)


def _tools(row: Row) -> list[Any] | None:
    tools = turns.tools(row.fields["function"], f"{row.where}, field `function`")
    if tools is None:
        return None
    converted = []
    for tool in tools:
        function = dict(turns.decoded(tool["function"], dict, f"{row.where}, field `function`"))
        if "parameters" in function:
            function["parameters"] = _as_json_schema(function["parameters"])
        converted.append(tool | {"function": function})
    return converted


def _as_json_schema(schema: Any) -> Any:
    """Return a copy of a schema with JSON Schema's names for its types."""
    if not isinstance(schema, dict):
        return schema
    converted = dict(schema)
    if isinstance(schema.get("type"), str):
        converted["type"] = _SCHEMA_TYPES.get(schema["type"], schema["type"])
    if "items" in schema:
        converted["items"] = _as_json_schema(schema["items"])
    if isinstance(schema.get("properties"), dict):
        properties = schema["properties"].items()
        converted["properties"] = {name: _as_json_schema(each) for name, each in properties}
    return converted


def _expected_call(entry: object, tools: list[Any], where: str) -> ToolCall:
    if not (isinstance(entry, dict) and len(entry) == 1 and all(map(lists_values, entry.values()))):
        raise UserError(
            f"{where}: expected {{TOOL: {{ARGUMENT: [allowed values]}}}}, got {entry!r:.60}. "
            "Correct the row."
        )
    # Go through JSON for plain floats, since the comparison goes by a value's exact type.
    ((name, allowed),) = json.loads(json.dumps(entry, default=str)).items()
    functions = [tool["function"] for tool in tools if tool["function"].get("name") == name]
    if not functions:
        raise UserError(f"{where}: it calls `{name:.60}`, which `function` lacks. Correct the row.")
    parameters = functions[0].get("parameters") or {}
    if not _is_object_schema(parameters):
        raise UserError(
            f"{where}: the `parameters` of `{name:.60}` are no schema of an object. Correct them."
        )
    return {
        "type": "function",
        "function": {"name": name, "arguments": _first_allowed(allowed)},
        "allowed": {"arguments": allowed, "parameters": parameters},
    }


def _is_object_schema(schema: object) -> bool:
    if not isinstance(schema, dict):
        return False
    properties = schema.get("properties", {})
    required = schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return False
    has_names = all(isinstance(name, str) for name in required)
    return has_names and all(isinstance(each, dict) for each in properties.values())


def lists_values(value: object) -> bool:
    """Return whether the value is an object in which each key has a list of allowed values."""
    return isinstance(value, dict) and all(isinstance(each, list) for each in value.values())


def _first_allowed(allowed: dict[str, list[Any]], depth: int = 0) -> dict[str, Any]:
    """Return an object with each key's first allowed value. A key that has none is left out.

    The arguments have the `depth` 0. Only they and the objects directly among them list values.
    """

    def chosen(value: Any) -> Any:
        return _first_allowed(value, depth + 1) if depth == 0 and lists_values(value) else value

    first = {}
    for key, values in allowed.items():
        given = [value for value in values if value != OPTIONAL]
        if given:
            is_list = isinstance(given[0], list)
            first[key] = list(map(chosen, given[0])) if is_list else chosen(given[0])
    return first
