"""Finds where a reply's tool calls begin, in the text that a chat template makes of them."""

import re

from determined_llm.inference.cases import Calls
from determined_llm.rendering.chat import ChatFormat
from determined_llm.rendering.records import Chat
from determined_llm.rendering.replies import with_reasoning
from determined_llm.rendering.templates import CALLED, QUESTION, REPLY, TOOLS, calling_turn
from determined_llm.utils.errors import UserError

_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")


def opening_tag(chat: ChatFormat) -> str | None:
    """Return the tag that stands before a call and in no other reply, such as `<tool_call>`."""

    def reply_text(turn: dict[str, object]) -> str:
        rendering = chat.render(Chat([QUESTION, turn], TOOLS), "", shorten=str)
        text, spans = rendering.sequences[-1]
        return "".join(text[start:end] for start, end in spans)

    try:
        plain = reply_text(REPLY) + reply_text(with_reasoning(REPLY, "Hm."))
        calling = reply_text(calling_turn(1))
    except UserError:  # The template cannot write calls, so the data has none.
        return None
    tags = _TAG.findall(calling.partition(CALLED)[0])
    return next((tag for tag in tags if tag not in plain), None)


def calls_in(reply: str, tag: str | None) -> Calls:
    """All of a reply's calls stand as one, which equals only the same text."""
    if tag is None or tag not in reply:
        return None
    return [{"function": {"name": reply[reply.index(tag) :].rstrip()}}]
