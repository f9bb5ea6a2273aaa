"""Adapts the chat template that is saved with a model, so that a server renders our prompts.

A server such as vLLM does not hand a template the chat that it was sent. It may turn text into a
list of parts, reorder a call's keys, give a tool a null description, and drop the key `thinking`.
The Jinja here goes before the template, and undoes those changes. `Template` removes it again, so
it never affects our own tokens or the keys of prepared data.
"""

import re

from transformers import PreTrainedTokenizerBase

from determined_llm.rendering.messages import Message, with_reasoning
from determined_llm.rendering.replies import ReplyFormat
from determined_llm.rendering.templates import (
    CALLED,
    FOR_SERVERS,
    OFFERED,
    QUESTION,
    SAID,
    Template,
    calling_turn,
    with_fixed_date,
    without_server_prelude,
)
from determined_llm.utils.errors import UserError

# llama.cpp's Jinja has no `dict`, and so skips all of this. A turn with a picture keeps its parts.
_PRELUDE = """\
{%- if dict is defined %}
{%- set served = namespace(messages=[], calls=[], tools=[]) %}
{%- for message in messages %}
  {%- set parts = message['content'] %}
  {%- if parts is defined and parts is sequence and parts is not string and parts is not mapping
      and not (parts | rejectattr('type', 'equalto', 'text') | list) %}
    {%- set message = dict(message, content=parts | map(attribute='text') | join) %}
  {%- endif %}
  {%- set thought = message['reasoning_content'] or message['reasoning'] %}
INLINE_REASONING
  {%- if thought %}
    {%- set message = dict(message, reasoning_content=thought, reasoning=thought) %}
    {%- set message = dict(message, thinking=thought) %}
  {%- endif %}
  {%- set served.calls = [] %}
  {%- for call in message['tool_calls'] or [] %}
    {%- if call['function'] %}
      {%- set function = call['function'] %}
      {%- set function = {'name': function['name'], 'arguments': function['arguments']} %}
      {%- set call = dict(call, function=function) %}
    {%- endif %}
    {%- set served.calls = served.calls + [call] %}
  {%- endfor %}
  {%- set message = dict(message, tool_calls=served.calls) if served.calls else message %}
  {%- set served.messages = served.messages + [message] %}
{%- endfor %}
{%- set messages = served.messages %}
{%- for tool in tools or [] %}
  {%- if tool['function'] %}
    {%- set tool = dict(tool, function=dict(tool['function'].items() | rejectattr('1', 'none'))) %}
  {%- endif %}
  {%- set served.tools = served.tools + [tool] %}
{%- endfor %}
{%- set tools = served.tools or tools %}
{%- endif %}
"""
# For a template that reads reasoning only from its own key. It does what `split_reasoning` does.
_INLINE_REASONING = """\
  {%- if message['role'] == 'assistant' and not thought and message['content'] is string %}
    {%- set before, closer, after = message['content'].partition('</think>') %}
    {%- set before = before.strip().removeprefix('<think>') %}
    {%- if closer and '<think>' not in before %}
      {%- set thought = before.strip() %}
      {%- set message = dict(message, content=after.lstrip()) %}
    {%- endif %}
  {%- endif %}
"""
# vLLM sends parts to a template that loops over a turn's content. A needless match does no harm.
_READS_PARTS = re.compile(r"""\bfor\s+\w+\s+in\s[^%]*content|\.text\b|["']text["']""")


def prepare_for_servers(tokenizer: PreTrainedTokenizerBase) -> None:
    """Change the tokenizer's chat template, if a server would render other prompts than we do.

    A template that prints the date also gets the fixed one that it was trained with. A second call
    changes nothing, and neither does a call for a template that we cannot render.
    """
    if not isinstance(tokenizer.chat_template, str):
        return
    try:
        template = Template(tokenizer)
    except UserError:
        return
    text = with_fixed_date(without_server_prelude(tokenizer.chat_template))
    needs_field = ReplyFormat(tokenizer, template).needs_reasoning_field
    if needs_field or _READS_PARTS.search(text) or _notices_a_server(template, text):
        prelude = _PRELUDE.replace("INLINE_REASONING\n", _INLINE_REASONING if needs_field else "")
        start, end = FOR_SERVERS
        text = start + prelude + end + text
    tokenizer.chat_template = text


def _notices_a_server(template: Template, text: str) -> bool:
    """Return whether the Jinja in `text` renders a sample chat differently in vLLM's form."""
    ours = with_reasoning(calling_turn(1), SAID)
    theirs = ours.copy()
    del theirs["thinking"]
    reordered = {"function": {"arguments": {}, "name": CALLED}}
    theirs["tool_calls"] = [call | reordered for call in ours["tool_calls"]]

    def render(reply: Message, **unset: None) -> str:
        function = {"name": OFFERED, "parameters": {"type": "object", "properties": {}}, **unset}
        tools = [{"type": "function", "function": function}]
        return template.try_render(text, [QUESTION, reply], tools)

    return render(ours) != render(theirs, description=None)
