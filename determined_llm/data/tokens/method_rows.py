"""What some methods read from a row besides its conversation."""

import math

from determined_llm.data.reading.layouts import Layouts, ReadRow
from determined_llm.data.reading.rows import Row, normal_name
from determined_llm.data.reading.turns import first_speaker, is_conversation
from determined_llm.rendering.messages import as_text, split_reasoning
from determined_llm.rendering.records import Chat
from determined_llm.utils.errors import UserError

NEEDED_COLUMNS = {
    **dict.fromkeys(("pairs", "ranked"), "`chosen` and `rejected`"),
    "labelled": "a `prompt`, a `completion` and a `label`",
    "prompts": "a `prompt`",
}
_ARGUMENTS_OF_REWARDS = (
    "prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra",
)  # fmt: skip
_LABELS = {
    **dict.fromkeys(("true", "t", "1", "1.0", "yes", "y", "good", "desirable"), True),
    **dict.fromkeys(("false", "f", "0", "0.0", "no", "n", "bad", "undesirable"), False),
}


def method_fields(
    rows: str, layouts: Layouts, row: Row, read: ReadRow, chat: Chat
) -> dict[str, object] | None:
    """`row` is the row as the file has it, `read` its reading, and `chat` its conversation."""
    if rows == "labelled":
        return {"is_good": _label(layouts.extra(read, "label"), row.where)}
    if rows == "ranked" and (margin := _margin(layouts.extra(read, "margin"), row.where)):
        return {"margin": margin}
    return _for_rewards(layouts, row, read, chat) if rows == "prompts" else None


def _label(value: object, where: str) -> bool:
    if (label := _LABELS.get(str(value).strip().lower())) is None:
        found = "none" if value in (None, "") else f"{value!r:.40}"
        raise UserError(
            f"{where}: expected a `label` of true, 1 or yes, or of false, 0 or no, and found "
            f"{found}. Correct it, or name its column in `data.columns.label`."
        )
    return label


def _margin(value: object, where: str) -> float:
    try:
        if math.isfinite(margin := float(as_text(value, where).strip() or 0)):
            return margin
    except ValueError:
        pass
    raise UserError(f"{where}: `margin` is {value!r:.40}. Write a number, such as 0.5.")


def _for_rewards(layouts: Layouts, row: Row, read: ReadRow, chat: Chat) -> dict[str, object]:
    turns = [
        {key: value for key, value in turn.items() if key not in ("weight", "train")}
        for turn in without_reply(chat).messages
    ]
    prompt_columns = [*read.roles.get("prompt", ()), *read.roles.get("messages", ())]
    prompts = [read.row.fields[name] for name in prompt_columns]
    last = chat.messages[-1]
    reply = last if last["role"] == "assistant" and not read.is_cut else {"content": ""}
    columns = {name: value for name, value in row.fields.items() if normal_name(name) != "prompt"}
    # Rewards get every column, unless one of their own arguments has its name.
    layouts.unused_columns = {
        name
        for name in layouts.unused_columns
        if normal_name(name) == "prompt" or name in _ARGUMENTS_OF_REWARDS
    }
    fields = {
        "where": row.where.rpartition(", ")[2],  # Without the file's name, which may change.
        "turns": turns,
        "is_chat": any(is_conversation(value) or first_speaker(value) for value in prompts),
        "reference": split_reasoning(reply["content"])[1] or None,
        "columns": columns,
    }
    if chat.tools:
        fields["tools"] = chat.tools
    if calls := reply.get("tool_calls"):
        fields["reference_calls"] = calls
    return fields


def without_reply(chat: Chat) -> Chat:
    has_reply = chat.messages[-1]["role"] == "assistant"
    return Chat(chat.messages[: -1 if has_reply else None], chat.tools)


def last_reply_alone(chat: Chat) -> Chat:
    *earlier, last = chat.messages
    return Chat([*({**turn, "weight": 0} for turn in earlier), last], chat.tools)
