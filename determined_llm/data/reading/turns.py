"""Converts chat turns in OpenAI's or ShareGPT's format to the messages that templates expect.

    conversation([{"from": "human", "value": "Hi"}], where) == [{"role": "user", "content": "Hi"}]

Throughout, `where` is the place of the value in its file, with which error messages begin.
A turn's pictures are not read here: `pictures.rows.RowPictures` does that.
"""

import json
import re
from collections.abc import Sequence
from typing import Any, cast

from determined_llm.data.pictures import written
from determined_llm.data.reading import rows
from determined_llm.rendering.messages import REASONING_KEYS, Message, ToolCall, as_text
from determined_llm.rendering.pictures import MARKER, WRITTEN_MARKER, Picture
from determined_llm.utils.errors import UserError

_ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant",
    "model": "assistant", "ai": "assistant", "function_call": "assistant",
    "tool": "tool", "function": "tool", "observation": "tool", "ipython": "tool",
}  # fmt: skip
# The keys of a turn that go to the chat template as they are.
_PASSED_ON = ("name", "tool_call_id", *REASONING_KEYS)
# The loss-mask keys ("marks") that Axolotl, ms-swift, torchtune and others put on a turn. Each maps
# to the value that means "compute the loss on this turn".
_MARKS = {
    "train": True, "training": True, "trainable": True, "loss": True, "loss_mask": True,
    "step_loss_mask": True, "loss_weight": True, "masked": False, "mask": False,
}  # fmt: skip
_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_JSON_CHAT_START = re.compile(r"""\s*\[\s*\{\s*["'](?:role|from|content|value)["']\s*:""")
_JSON_SPEAKER = re.compile(r"""["'](?:role|from)["']\s*:\s*["'](\w+)["']""")


def decoded(value: object, kind: type, where: str) -> Any:
    """Return the value as a `kind`, which is `list` or `dict`, or raise `UserError`.

    A string is parsed as JSON first, because CSV files and OpenAI's format store such values as
    JSON text.
    """
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except RecursionError:
            raise rows.too_deep(where) from None
        except ValueError as error:
            raise UserError(f"{where}: not valid JSON ({error}). Correct the row.") from None
    if not isinstance(value, kind):
        name = "list" if kind is list else "object"
        raise UserError(f"{where}: expected a JSON {name}, got {value!r:.60}. Correct the row.")
    rows.check_nesting(value, where)
    return value


def is_conversation(value: object) -> bool:
    """Return whether the value is a list that begins with an object, as a list of turns does."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def first_speaker(value: object) -> str | None:
    """Return the role of the first turn, if the value is a string that looks like a JSON chat.

    Return None for any other value, including a chat that is a list already, or an unknown role.
    """
    if not (isinstance(value, str) and _JSON_CHAT_START.match(value)):
        return None
    speaker = _JSON_SPEAKER.search(value)
    return _ROLES.get(speaker[1].lower()) if speaker else None


def conversation(value: object, where: str) -> list[Message]:
    """Return a list of turns, or the JSON text of one, as messages. Faulty turns are refused."""
    turns = decoded(value, list, where)
    return [_message(turn, f"{where}, turn {number}") for number, turn in enumerate(turns, 1)]


def tools(value: object, where: str) -> list[Any] | None:
    """Return a row's tool schemas in OpenAI's form, or None if it offers no tools."""
    if value is None or value == "":
        return None
    schemas = []
    for tool in decoded(value, list, where):
        schema = decoded(tool, dict, where)
        if "function" not in schema:
            schema = {"type": "function", "function": schema}
        schemas.append(schema)
    return schemas or None


def _message(turn: object, where: str) -> Message:
    if not isinstance(turn, dict):
        raise UserError(f"{where}: expected an object with `role` and `content`, got {turn!r:.60}.")
    given = {key.strip().lower(): value for key, value in turn.items()}
    fields = {key: value for key, value in given.items() if value is not None}
    speaker = str(fields.get("role", fields.get("from", ""))).strip().lower()
    if speaker not in _ROLES:
        raise UserError(f"{where}: unknown role `{speaker}`. Use system, user, assistant or tool.")
    content = fields.get("content", fields.get("value"))
    calls = fields.get("tool_calls") or []
    if speaker == "function_call":  # In ShareGPT, such a turn's content is the call.
        is_list = isinstance(content, list) or str(content).lstrip().startswith("[")
        calls = content if is_list else [content]
        content = ""
    elif "function_call" in fields:
        calls = [fields["function_call"]]
    if not calls and not given.keys() & {"content", "value"}:
        raise UserError(f"{where}: no `content` among {', '.join(given)}. Add or rename it.")

    text, pictures = _content(content, where)
    beside = written.from_cell(fields.get("images") or fields.get("image"), where)
    if beside and fields.get("image") and written.from_cell(fields["image"], where) != beside:
        raise UserError(f"{where}: `image` and `images` hold different pictures. Keep one list.")
    if beside:
        text, pictures = _with_pictures_beside(text, pictures, beside, where)
    message: Message = {"role": _ROLES[speaker], "content": text}
    if pictures:
        if message["role"] == "assistant":
            raise UserError(f"{where}: a reply cannot hold a picture. Move it to a user's turn.")
        message["pictures"] = pictures
    if calls:
        message["tool_calls"] = [_tool_call(call, where) for call in decoded(calls, list, where)]
    weight = fields.get("weight", 1)
    if weight not in (0, 1, "0", "1"):
        raise UserError(f"{where}: `weight` is {weight!r}. Use 1 to learn a turn, or 0 not to.")
    if not int(weight):
        message["weight"] = 0
    train = _train_mark(fields, content)
    if train is not True:
        message["train"] = train
    passed_on = {key: fields[key] for key in _PASSED_ON if key in fields}
    return cast(Message, {**message, **passed_on})


def _train_mark(fields: dict[str, Any], content: object) -> bool | str:
    """Return True to train on the turn, False to mask it, or "partly" for mixed or unclear marks.

    Marks may stand on the turn, on the parts of its content, or on the spans of `train_detail`.
    """
    # Mask a truncated reply, which would otherwise be learned as if it were complete.
    if fields.get("finish_reason") == "length":
        return False
    verdicts = _verdicts(fields, _MARKS)
    if False in verdicts:
        return False
    parts = content if isinstance(content, list) else []
    spans = fields.get("train_detail")
    pieces = parts + spans if isinstance(spans, list) else parts
    learned = [_is_piece_learned(piece) for piece in pieces]
    if parts and not any(learned):
        return False
    return True if all(verdicts) and all(learned) else "partly"


def _is_piece_learned(piece: object) -> bool:
    return not isinstance(piece, dict) or all(_verdicts(piece, _MARKS | {"weight": True}))


def _verdicts(fields: dict[str, Any], marks: dict[str, bool]) -> list[bool | None]:
    """Return for each mark whether it says to learn, or None if it is neither true nor false."""
    verdicts = []
    for key in marks.keys() & fields.keys():
        if fields[key] is not None:
            value = _TRUTHS.get(str(fields[key]).strip().lower())
            verdicts.append(None if value is None else value == marks[key])
    return verdicts


def _content(value: object, where: str) -> tuple[str, list[Picture]]:
    """Return a turn's text and pictures, which may be given as a list of parts."""
    if not isinstance(value, list):
        return as_text(value, where), []
    pictures: list[Picture] = []
    texts = [""]  # The text before each picture, and after the last.
    for part in value:
        if written.is_part(part):
            pictures.append(written.from_part(part, where))
            own_text = as_text(part.get("text"), where)
            texts.append(own_text.replace(WRITTEN_MARKER, "", 1))
        else:
            texts[-1] += _text_of_part(part, where)
    if not pictures:
        return texts[0], []
    return MARKER.join(text.replace(MARKER, "") for text in texts), pictures


def _text_of_part(part: object, where: str) -> str:
    if not isinstance(part, dict):
        return as_text(part, where)
    text = part.get("text")
    if text is None and part.get("type", "text") == "text":
        text = part.get("value")
    is_text = str(part.get("type", "text")).endswith("text")
    if text is None or not (text or is_text):
        raise UserError(
            f"{where}: a content part of type `{part.get('type')}` has no text. "
            "Only text and pictures can be used; remove the part or the row."
        )
    return as_text(text, where)


def _with_pictures_beside(
    text: str, in_parts: list[Picture], beside: Sequence[Picture], where: str
) -> tuple[str, list[Picture]]:
    """Place the pictures under a turn's own `images`, as Ollama has them, at markers or first."""
    if in_parts:
        raise UserError(f"{where}: it has pictures in `content` and beside it. Keep one form.")
    text = text.replace(MARKER, "").replace(WRITTEN_MARKER, MARKER)
    markers = text.count(MARKER)
    if markers not in (0, len(beside)):
        raise UserError(
            f"{where}: it has {len(beside)} picture(s) and {markers} `<image>` marker(s). Give "
            "each picture one marker."
        )
    return text if markers else MARKER * len(beside) + text, list(beside)


def _tool_call(value: object, where: str) -> ToolCall:
    call = decoded(value, dict, where)
    function = decoded(call.get("function") or call, dict, where)
    if not function.get("name"):
        raise UserError(f"{where}: a tool call has no `name`. Add it.")
    # Templates encode the arguments themselves, so JSON text would be quoted twice.
    arguments = decoded(function.get("arguments") or {}, dict, f"{where}, `arguments`")
    identity = {"id": call["id"]} if call.get("id") else {}
    function = {"name": function["name"], "arguments": arguments}
    return {**identity, "type": "function", "function": function}
