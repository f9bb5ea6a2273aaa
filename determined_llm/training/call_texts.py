"""Finds the tool calls in a reply's text, as rendered by a chat template.

Tokenized data and sampled answers hold tool calls only as tokens. To check whether an answer made
the right tool calls, it is enough to find where they begin and compare the text from there on.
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
    """Return the tag with which the chat template opens a tool call, such as `<tool_call>`.

    The tag must not occur in a plain reply or in a reply with reasoning. Return None if the
    template has no such tag, or cannot render tool calls.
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
    """Return the text of `reply` that training would label, including its stop token.

    The reply is rendered after a dummy question. `where` identifies the data row in error messages.
    """
    text, spans = renderer.mark(Chat([QUESTION, reply], TOOLS), where).sequences[-1]
    return "".join(text[start:end] for start, end in spans)


def calls_in(reply: str, tag: str | None) -> Calls:
    """Return the tool calls in a reply's text, or None if `tag` is None or is not in the text.

    `tag` comes from `opening_tag`. The tool calls are not parsed. The result is a single
    pseudo-call whose name is all the text from the first tag on, without trailing whitespace. So
    two results are equal only if the replies wrote their tool calls identically.
    """
    if tag is None or tag not in reply:
        return None
    return [{"function": {"name": reply[reply.index(tag) :].rstrip()}}]
