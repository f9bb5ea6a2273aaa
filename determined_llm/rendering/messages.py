"""One turn of a chat, in the form that chat templates expect, and helpers for its text."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any, TypedDict

from determined_llm.rendering.pictures import MARKER, WRITTEN_MARKER, Picture
from determined_llm.utils.errors import UserError
from determined_llm.utils.strict_json import TypedNumber

Tool = dict[str, Any]
"""A tool's definition: `{"type": "function", "function": {"name": ..., "parameters": {...}}}`."""
ToolCall = dict[str, Any]
"""`{"type": "function", "function": {"name": ..., "arguments": {...}}}`, perhaps with an `id`."""


class _RequiredKeys(TypedDict):
    role: str
    """One of "system", "user", "assistant" and "tool"."""
    content: str
    """The turn's text. It is empty in a reply that only calls tools."""


class Message(_RequiredKeys, total=False):
    """One turn of a chat. It is a plain dictionary, because a Jinja template reads it as one.

    Only `role` and `content` are always there, as in `{"role": "user", "content": "Hello"}`.
    """

    reasoning_content: str
    """What the assistant thought before it answered."""
    thinking: str
    """Another name for `reasoning_content`, which some rows and templates use."""
    reasoning: str
    """A third name for `reasoning_content`."""
    tool_calls: list[ToolCall]
    """The calls that the assistant makes in this turn."""
    name: str
    """The speaker's name, or in a tool's turn the tool's."""
    tool_call_id: str
    """In a tool's turn, the `id` of the call that it answers."""
    pictures: list[Picture]
    """The turn's pictures. Its content has one `pictures.MARKER` for each, in the same order."""
    weight: int
    """0 if this reply is not learned."""
    train: bool | str
    """False if the row marks this reply as not to be learned, or "partly" if only in part."""


REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""The keys of a message that may hold its reasoning. The first that is filled counts."""

_MOST_ARGUMENT_LEVELS = 64
_INLINE_REASONING = re.compile(r"(?:\s*<think>)?((?:(?!<think>).)*?)</think>\s*", re.DOTALL)


def as_text(value: object, where: str) -> str:
    """Return a cell's value as text. Lists, objects and bytes are refused, naming `where`."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, TypedNumber):  # It keeps the file's spelling, such as 1.50.
        return value.text
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, dict | list | bytes):
        raise UserError(
            f"{where}: expected text, got {value!r:.60}. Store it as a string, or name another "
            "column in `data.columns`."
        )
    return str(value)


def check_characters(text: str, where: str) -> None:
    """Refuse a text that holds a lone surrogate, which no tokenizer can encode."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{where}: {text[error.start]!r} is half a character, perhaps of an emoji. Remove it."
        ) from None


def with_reasoning(turn: Message, reasoning: str) -> Message:
    """Return a copy of the turn with the reasoning under every key that a template may read."""
    return turn | {"reasoning_content": reasoning, "thinking": reasoning, "reasoning": reasoning}


def split_reasoning(text: str) -> tuple[str | None, str]:
    """Split `<think>why</think>answer` into the reasoning, or None, and the answer.

    The text may lack the opening tag, because some templates put that into the prompt.
    """
    found = _INLINE_REASONING.match(text) if "</think>" in text else None
    if found is None:
        return None, text
    return found[1].strip() or None, text[found.end() :]


def split_generated(text: str) -> tuple[str | None, str]:
    """Split generated text into `(reasoning, answer)`, as `split_reasoning` does.

    In addition, if `<think>` is never closed, all the text is reasoning and the answer is empty.
    """
    if text.lstrip().startswith("<think>") and "</think>" not in text:
        return text.lstrip().removeprefix("<think>").strip() or None, ""
    return split_reasoning(text)


def pictures_in(turns: Iterable[Message]) -> list[Picture]:
    """Return the pictures of all the turns, in order."""
    return [picture for turn in turns for picture in turn.get("pictures", ())]


def with_pictures(turns: Iterable[Message], pictures: Iterable[Picture]) -> list[Message]:
    """Return the turns with these pictures, in order, in place of whatever `pictures` lists."""
    remaining = iter(pictures)
    replaced = []
    for turn in turns:
        if "pictures" in turn:
            turn = turn | {"pictures": [next(remaining) for _ in turn["pictures"]]}
        replaced.append(turn)
    return replaced


def content_parts(
    turn: Message, picture_part: Callable[[Picture], dict[str, Any]]
) -> list[dict[str, Any]]:
    """Return a turn's content as `{"type": "text", ...}` parts, and a part for each picture."""
    pictures = turn.get("pictures", [])
    texts = turn["content"].split(MARKER) if pictures else [turn["content"]]
    parts = []
    for index, text in enumerate(texts):
        if index:
            parts.append(picture_part(pictures[index - 1]))
        if text:
            parts.append({"type": "text", "text": text})
    return parts


def as_written(turn: Message) -> Message:
    """Return the turn for people or for JSON: without `pictures`, and with `<image>` for each."""
    if "pictures" not in turn:
        return turn
    written = turn | {"content": turn["content"].replace(MARKER, WRITTEN_MARKER)}
    del written["pictures"]
    return written


def without_marks(turn: Message) -> Message:
    """Return a copy of the turn without the loss-mask keys `weight` and `train`."""
    unmarked = turn.copy()
    unmarked.pop("weight", None)
    unmarked.pop("train", None)
    return unmarked


def as_openai(turn: Message) -> Message:
    """Return the turn in OpenAI's format: no loss-mask keys, and tool arguments as JSON text."""
    sent = without_marks(turn)
    if "thinking" in turn:  # Servers read only the other two keys for reasoning.
        sent.setdefault("reasoning_content", turn["thinking"])
    if "tool_calls" in turn:
        sent["tool_calls"] = [_with_arguments_as_text(call) for call in turn["tool_calls"]]
    return sent


def from_openai(turn: Message) -> Message:
    """Return a copy of a reply in OpenAI's format, with its tool arguments as dictionaries.

    Raises ValueError, LookupError or TypeError if a call has no name, or no object as arguments.
    """
    read = turn.copy()
    if "tool_calls" in turn:
        read["tool_calls"] = [_with_arguments_as_object(call) for call in turn["tool_calls"]]
    return read


def checked_call(name: object, arguments: object) -> ToolCall:
    """Return a generated call. Raise ValueError unless it has a name and a JSON object."""
    if not name or not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a call needs a name, and an object as its arguments")
    # Copying or rendering a value takes several Python frames for each of its levels.
    level: list[Any] = [arguments]
    for _ in range(_MOST_ARGUMENT_LEVELS):
        children = [each.values() if isinstance(each, dict) else each for each in level]
        level = [item for items in children for item in items if isinstance(item, dict | list)]
    if level:
        raise ValueError(f"a call's arguments nest deeper than {_MOST_ARGUMENT_LEVELS} levels")
    # Python reads NaN and half a character as JSON, but neither can be written to a file.
    json.dumps([name, arguments], ensure_ascii=False, allow_nan=False).encode()
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def with_call_ids(turns: list[Message]) -> list[Message]:
    """Return copies of a chat's turns, with the ids of tool calls that OpenAI's API requires.

    A call without an id gets one, and a result without one answers the earliest unanswered call.
    """
    copies = [turn.copy() for turn in turns]
    unanswered: list[str] = []
    for index, turn in enumerate(copies):
        if "tool_calls" in turn:
            # Mistral's templates demand ids of nine letters and digits.
            calls = enumerate(turn["tool_calls"])
            turn["tool_calls"] = [{"id": f"c{index:04}n{n:03}"} | call for n, call in calls]
            unanswered += [call["id"] for call in turn["tool_calls"]]
        elif turn["role"] == "tool" and unanswered:
            answered = turn.setdefault("tool_call_id", unanswered[0])
            unanswered = [call_id for call_id in unanswered if call_id != answered]
        else:
            unanswered = []
    return copies


def _with_arguments_as_text(call: ToolCall) -> ToolCall:
    function = call["function"]
    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    return call | {"function": function | {"arguments": arguments}}


def _with_arguments_as_object(call: ToolCall) -> ToolCall:
    function = call["function"]
    arguments = function["arguments"]
    if isinstance(arguments, str):  # Some servers give "" for a tool that takes no arguments.
        arguments = json.loads(arguments or "{}")
    return call | checked_call(function["name"], arguments)
