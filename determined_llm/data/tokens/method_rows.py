"""What KTO, reward modelling and GRPO read from a row besides its conversation."""

import math

from determined_llm.data.pictures import written
from determined_llm.data.reading.layouts import Layouts, ReadRow
from determined_llm.data.reading.rows import Row, normal_name
from determined_llm.data.reading.turns import first_speaker, is_conversation
from determined_llm.rendering.example import Example
from determined_llm.rendering.messages import (
    Message,
    as_text,
    split_reasoning,
    with_pictures,
    without_marks,
)
from determined_llm.rendering.records import Chat
from determined_llm.utils.errors import UserError

# What a reward function is always given. A column with one of these names cannot reach it.
_ARGUMENTS_OF_REWARDS = (
    "prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra",
)  # fmt: skip
_GOOD_LABELS = ("true", "t", "1", "1.0", "yes", "y", "good", "desirable")
_BAD_LABELS = ("false", "f", "0", "0.0", "no", "n", "bad", "undesirable")


def read_label(value: object, where: str) -> bool:
    """Parse KTO's `label` cell: True for a desirable reply, and False for an undesirable one.

    Any unrecognised value raises `UserError`. `where` is the row's location, for that message.
    """
    spelled = str(value).strip().lower()
    if spelled in _GOOD_LABELS:
        return True
    if spelled in _BAD_LABELS:
        return False
    found = "none" if value in (None, "") else f"{value!r:.40}"
    raise UserError(
        f"{where}: expected a `label` of true, 1 or yes, or of false, 0 or no, and found "
        f"{found}. Correct it, or name its column in `data.columns.label`."
    )


def read_margin(value: object, where: str) -> float:
    """Return by how much the chosen reply should outscore the rejected. An empty cell gives 0."""
    try:
        margin = float(as_text(value, where).strip() or 0)
    except ValueError:
        margin = math.nan
    if not math.isfinite(margin):
        raise UserError(f"{where}: `margin` is {value!r:.40}. Write a number, such as 0.5.")
    return margin


def fields_for_rewards(row: Row, read: ReadRow, layouts: Layouts, chat: Chat) -> dict[str, object]:
    """Return the data that GRPO stores with a prompt, to pass to the reward functions.

    `row` is the row as read from the file, `read` is the result of `layouts.read(row)`, and `chat`
    is its conversation. The keys are:

    - `where`: the row's line or row number.
    - `turns`: the prompt's messages. JSON loses their pictures, and `prompt_turns` restores them.
    - `is_chat`: whether the data gave the prompt as messages rather than as plain text.
    - `reference`: the row's own reply without reasoning, or None if it is missing or truncated.
    - `columns`: all of the row's columns except `prompt`, with None for a picture's bytes.
    - `tools` and `reference_calls`, if present: the tool schemas, and the reply's tool calls. An
      empty list of calls says that no call is the right answer.

    As a side effect, the columns that rewards can read are removed from `layouts.unused_columns`.
    """
    prompt_columns = [*read.roles.get("prompt", ()), *read.roles.get("messages", ())]
    prompts = [read.row.fields[name] for name in prompt_columns]
    has_turns = any(is_conversation(value) or first_speaker(value) for value in prompts)
    reply: Message = chat.messages[-1]
    if reply["role"] != "assistant" or read.is_truncated:
        reply = {"role": "assistant", "content": ""}
    _, reference = split_reasoning(reply["content"])
    cells = row.fields
    if chat.pictures:
        cells = written.changed_fields(row, layouts.columns, _without_bytes)
    columns = {name: value for name, value in cells.items() if normal_name(name) != "prompt"}
    # Rewards get every column, unless one of their own arguments has its name.
    layouts.unused_columns = {
        name
        for name in layouts.unused_columns
        if normal_name(name) == "prompt" or name in _ARGUMENTS_OF_REWARDS
    }
    fields: dict[str, object] = {
        "where": row.where.rpartition(", ")[2],  # Without the file's name, which may change.
        "turns": [without_marks(turn) for turn in without_reply(chat).messages],
        "is_chat": has_turns or read.is_from_leaderboard,
        "reference": reference or None,
        "columns": columns,
    }
    if chat.tools:
        fields["tools"] = chat.tools
    if "tool_calls" in reply:
        fields["reference_calls"] = reply["tool_calls"]
    return fields


def _without_bytes(value: str | bytes) -> object:
    return None if written.is_inline(value) else value


def prompt_turns(example: Example) -> list[Message]:
    """Return the `turns` that `fields_for_rewards` stored with a prompt, with their pictures."""
    return with_pictures(example.row_fields()["turns"], [item.picture for item in example.media])


def without_reply(chat: Chat) -> Chat:
    """Return the chat without its last turn, if that turn is the assistant's."""
    has_reply = chat.messages[-1]["role"] == "assistant"
    turns = chat.messages[:-1] if has_reply else list(chat.messages)
    return Chat(turns, chat.tools)
