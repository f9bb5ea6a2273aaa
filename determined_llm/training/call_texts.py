"""Finds a reply's tool calls in the text that a chat template makes of them.

Prepared data and sampled answers hold calls only as tokens. To tell whether an answer made the
right calls, it is enough to find where they begin and to compare the text from there on.
"""

import re

from determined_llm.evaluation.cases import Calls
from determined_llm.rendering.messages import Message, with_reasoning
from determined_llm.rendering.records import Chat
from determined_llm.rendering.renderer import Renderer
from determined_llm.rendering.templates import CALLED, QUESTION, REPLY, TOOLS, calling_turn
from determined_llm.utils.errors import UserError

_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")


def opening_tag(renderer: Renderer) -> str | None:
    """Return the tag that stands before a call and in no other reply, such as `<tool_call>`.

    Return None if the template has no such tag.
    """
    try:
        plain = reply_text(renderer, REPLY)
        reasoned = reply_text(renderer, with_reasoning(REPLY, "Hm."))
        calling = reply_text(renderer, calling_turn(1))
    except UserError:  # The template cannot write calls, so the data has none.
        return None
    tags_before_call = _TAG.findall(calling.partition(CALLED)[0])
    return next((tag for tag in tags_before_call if tag not in plain + reasoned), None)


def reply_text(renderer: Renderer, reply: Message, where: str = "") -> str:
    """Return the text that training would teach for this reply, with its stop token."""
    text, spans = renderer.mark(Chat([QUESTION, reply], TOOLS), where).sequences[-1]
    return "".join(text[start:end] for start, end in spans)


def calls_in(reply: str, tag: str | None) -> Calls:
    """Return the calls in a reply's text, or None if it has none. `tag` is from `opening_tag`.

    The calls are not parsed. The result is a single call whose name is all the text from the first
    tag on, so two results are equal only if the replies spell their calls alike.
    """
    if tag is None or tag not in reply:
        return None
    return [{"function": {"name": reply[reply.index(tag) :].rstrip()}}]
