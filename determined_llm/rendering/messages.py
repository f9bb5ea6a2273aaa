"""One turn of a chat, in the form that chat templates expect."""

import json
import re
from typing import Any

from determined_llm.utils.errors import UserError
from determined_llm.utils.strict_json import TypedNumber

Message = dict[str, Any]
"""`role` and `content` always; `weight`, `tool_calls` and so on where the row has them."""


REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


_INLINE_REASONING = re.compile(r"(?:\s*<think>)?((?:(?!<think>).)*?)</think>\s*", re.DOTALL)


def as_text(value: object, where: str) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, TypedNumber):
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
    """Split `<think>why</think>answer` into its two parts. A prompt may hold the first tag."""
    found = _INLINE_REASONING.match(text) if "</think>" in text else None
    if found is None:
        return None, text
    return found[1].strip() or None, text[found.end() :]


def split_generated(text: str) -> tuple[str | None, str]:
    """As `split_reasoning`, but a model that stopped inside its reasoning gave no answer."""
    if text.lstrip().startswith("<think>") and "</think>" not in text:
        return text.lstrip().removeprefix("<think>").strip() or None, ""
    return split_reasoning(text)


def without_marks(turn: Message) -> Message:
    """Return a copy of the turn without the keys that say whether it is learned."""
    unmarked = turn.copy()
    unmarked.pop("weight", None)
    unmarked.pop("train", None)
    return unmarked


def as_openai(turn: Message) -> Message:
    """For a server, which wants a call's arguments as JSON text."""
    sent = {key: value for key, value in turn.items() if key not in ("weight", "train")}
    if "tool_calls" in turn:
        sent["tool_calls"] = list(map(_with_arguments_as_text, turn["tool_calls"]))
    return sent


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"])}}
