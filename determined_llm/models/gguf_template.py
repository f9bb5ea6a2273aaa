"""Writes the chat template of a GGUF file, so that `llama-server --jinja` prompts as `infer` does.

The model's own template would not do. llama.cpp has a Jinja interpreter of its own, which lacks
some functions. Its server also sets variables that transformers leaves undefined, such as the date.
"""

import json
import re

from transformers import PreTrainedTokenizerBase

from determined_llm.rendering.templates import QUESTION, SAID, Template, default_system

_JSON_LINES = """\
{%- macro json_lines(items) %}
  {%- for item in items %}{{ item | tojson }}{{ '' if loop.last else '\\n' }}{% endfor %}
{%- endmacro %}
"""
_REASONING = ", ".join(
    f"'{key}': message['{key}']" for key in ("reasoning_content", "thinking", "reasoning")
)
# The expressions of our Jinja for tools that llama.cpp cannot evaluate, each with one that it can.
# They are replaced here and not where they are written, because trained models have them stored.
_EQUIVALENTS = {
    "tools | map('tojson') | join('\\n')": "json_lines(tools)",
    "dict(message, content=text)": "{'role': 'user', 'content': text}",
    "dict(message, content=said)": "{'role': 'user', 'content': said}",
    "dict(message, content=listing ~ message['content'])": (
        "{'role': 'user', 'content': listing ~ message['content']}"
    ),
    "dict(call, function=dict(call['function'], arguments=text))": (
        "{'id': call['id'], 'type': 'function', "
        "'function': {'name': call['function']['name'], 'arguments': text} }"
    ),
    "dict(message, tool_calls=own.calls)": (
        "{'role': 'assistant', 'content': message['content'], 'tool_calls': own.calls, "
        + _REASONING
        + "}"
    ),
    "dict(message, tool_calls=own.calls, content=none)": (
        "{'role': 'assistant', 'content': none, 'tool_calls': own.calls, " + _REASONING + "}"
    ),
}
_IF_CHAT_USES_TOOLS = """\
{%- set chat = namespace(uses_tools=tools) %}
{%- for message in messages %}
  {%- if message['role'] == 'tool' or message['tool_calls'] %}
    {%- set chat.uses_tools = true %}
  {%- endif %}
{%- endfor %}
{%- if chat.uses_tools %}
"""
# The server takes a template to support a system turn if it reads that turn's content, and does
# not start if the template then refuses one. So refuse it before our Jinja for tools reads it.
_REFUSE_SYSTEM = """\
{%- if messages[0]['role'] == 'system' %}
  {{- raise_exception('System role not supported') }}
{%- endif %}
"""
# The server sets `enable_thinking` unless it is told not to, which a template cannot tell from a
# request for thinking. So such a request needs a variable that the server does not set.
_THINK_ONLY_IF_ASKED = "{%- set enable_thinking = force_thinking %}\n"
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["']).*?\1\s*\)""")
# The server puts today's date in these variables.
_DATE_VARIABLES = ("date_string", "datetime")


def gguf_template(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return Jinja text with which llama.cpp renders any chat as this tokenizer's `Renderer` does.

    The tokenizer must have a chat template.
    """
    template = Template(tokenizer)
    text = _settings(tokenizer, template)
    for_tools = template.text_for_tools.removesuffix(template.text)
    if for_tools:
        text += _IF_CHAT_USES_TOOLS + for_tools + "{%- endif %}\n"
    if "reasoning_content" in template.text:
        text += template.text
    else:  # The server passes on a turn's reasoning under this key alone.
        text += template.text.replace("message.thinking", "message.reasoning_content")

    for expression, equivalent in _EQUIVALENTS.items():
        text = text.replace(expression, equivalent)
    if "json_lines(" in text:
        text = _JSON_LINES + text
    system = default_system(text)
    if system:
        text = text.replace(json.dumps(system, ensure_ascii=False), _literal(system))

    def fixed_date(call: re.Match[str]) -> str:
        return _literal(template.render("{{ " + call[0] + " }}", [QUESTION]))

    return _DATE_CALL.sub(fixed_date, text)


def _settings(tokenizer: PreTrainedTokenizerBase, template: Template) -> str:
    """Return the Jinja that gives the variables that the server sets their values in `infer`."""
    text = "{%- set tools = tools if tools else none %}\n"
    # The server takes these from the GGUF file, whose end token is the one that ends a reply.
    for name in ("bos_token", "eos_token"):
        if name in template.text:
            text += f"{{%- set {name} = {_literal(getattr(tokenizer, name) or '')} %}}\n"
    for name in _DATE_VARIABLES:
        if name in template.text:
            text += f"{{%- set {name} = never_defined %}}\n"

    prompt = template.try_render(template.text, [QUESTION], to_reply=True)
    thinking = "{%- set enable_thinking = true %}\n" + template.text
    if template.try_render(thinking, [QUESTION], to_reply=True) != prompt:
        text += _THINK_ONLY_IF_ASKED
    if not template.try_render(template.text, [{"role": "system", "content": SAID}, QUESTION]):
        text += _REFUSE_SYSTEM
    return text


def _literal(text: str) -> str:
    """Return a Jinja string literal without numeric escapes, which llama.cpp cannot read."""
    escapes = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"}
    return '"' + text.translate(str.maketrans(escapes)) + '"'
