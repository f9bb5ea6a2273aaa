"""Chooses a chat template, and adapts it to the job's settings and to tools.

Every change is written into the Jinja text. That text is saved with the model and names the cache's
entries, so whoever serves the model gets the prompts that it was trained on.
"""

import datetime
import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from determined_llm.rendering.messages import Message
from determined_llm.utils.errors import UserError, first_line, near_match

# For base models. It needs no new tokens, and ends each reply with one that generation stops at.
_PLAIN_TEMPLATE = (
    "{%- for message in messages %}"
    "{{- '### ' ~ message['role'] | capitalize ~ ':\\n' ~ message['content'] }}"
    "{{- eos_token ~ '\\n\\n' if message['role'] == 'assistant' else '\\n\\n' }}"
    "{%- endfor %}"
    "{%- if add_generation_prompt %}{{- '### Assistant:\\n' }}{%- endif %}"
)

# Put before a template that would drop tools unseen. It rewrites them as text.
TOOLS_AS_TEXT = """\
{%- set plain = namespace(messages=[], listing='', text='') %}
{%- if tools %}
  {%- set plain.listing = '<tools>\\n' ~ tools | map('tojson') | join('\\n')
      ~ '\\n</tools>\\n\\n' %}
{%- endif %}
{%- for message in messages %}
  {%- set plain.text = message['content'] or '' %}
  {%- for call in message['tool_calls'] or [] %}
    {%- set plain.text = plain.text ~ ('\\n' if plain.text else '')
        ~ '<tool_call>' ~ call['function'] | tojson ~ '</tool_call>' %}
  {%- endfor %}
  {%- if message['role'] == 'tool' %}
    {%- set plain.text = '<tool_response>' ~ plain.text ~ '</tool_response>' %}
  {%- elif message['role'] == 'user' %}
    {%- set plain.text = plain.listing ~ plain.text %}
    {%- set plain.listing = '' %}
  {%- endif %}
  {%- set role = 'user' if message['role'] == 'tool' else message['role'] %}
  {%- set plain.messages = plain.messages + [{'role': role, 'content': plain.text}] %}
{%- endfor %}
{%- set messages = plain.messages %}
"""
# Put after that for a template that wants roles to alternate, which several results would not.
_RESULTS_TOGETHER = """\
{%- set joined = namespace(messages=[]) %}
{%- for message in messages %}
  {%- if message['role'] == 'user' and not loop.first and loop.previtem['role'] == 'user' %}
    {%- set text = joined.messages[-1]['content'] ~ '\\n' ~ message['content'] %}
    {%- set joined.messages = joined.messages[:-1] + [dict(message, content=text)] %}
  {%- else %}
    {%- set joined.messages = joined.messages + [message] %}
  {%- endif %}
{%- endfor %}
{%- set messages = joined.messages %}
"""
# For a template that writes calls, but never says which tools there are.
_LISTING_AS_TEXT = """\
{%- set listed = namespace(messages=[], pending=tools) %}
{%- for message in messages %}
  {%- if listed.pending and message['role'] == 'user' %}
    {%- set listing = '<tools>\\n' ~ tools | map('tojson') | join('\\n') ~ '\\n</tools>\\n\\n' %}
    {%- set message = dict(message, content=listing ~ message['content']) %}
    {%- set listed.pending = none %}
  {%- endif %}
  {%- set listed.messages = listed.messages + [message] %}
{%- endfor %}
{%- set messages = listed.messages %}
"""
# DeepSeek's templates want a call's arguments as JSON text, and some want no content beside it.
_ARGUMENTS_AS_TEXT = """\
{%- set own = namespace(messages=[], calls=[]) %}
{%- for message in messages %}
  {%- set own.calls = [] %}
  {%- for call in message['tool_calls'] or [] %}
    {%- set given = call['function']['arguments'] %}
    {%- set text = given if given is string else given | tojson %}
    {%- set own.calls = own.calls + [dict(call, function=dict(call['function'], arguments=text))] %}
  {%- endfor %}
  {%- set message = dict(message, tool_calls=own.calls) if own.calls else message %}
  {%- set own.messages = own.messages + [message] %}
{%- endfor %}
{%- set messages = own.messages %}
"""
_CALLS_ALONE = _ARGUMENTS_AS_TEXT.replace("=own.calls)", "=own.calls, content=none)")
_PARSES_SPECIAL_TOKENS = "{#- special_tokens: parse #}{{- '' }}"
_DEFAULT = "{{%- set {name} = {name} if {name} is defined else {value} %}}{{{{- '' }}}}"
_DEFAULTS = re.compile(r"\{%- set (\w+) = \1 if \1 is defined else [^\n]*? %\}\{\{- '' \}\}")
_SYSTEM = (
    "{%- if messages[0]['role'] != 'system' %}{%- set messages = [{'role': 'system', 'content': ",
    "}] + messages %}{%- endif %}{{- '' }}",
)
_SAVED_SYSTEM = re.compile(r'("(?:[^"\\]|\\.)*")'.join(map(re.escape, _SYSTEM)))
_NOT_ARGUMENTS = ("messages", "tools", "add_generation_prompt")
# Some templates print the date. With the real one, a resume on another day would find other data.
_TODAY = datetime.datetime(2026, 1, 1)

# What a template does is found by rendering these, and looking for their words.
ASKED, SAID, CALLED, OFFERED = "detllmAsked", "detllmMarkedReply", "detllmCalled", "detllmOffered"
QUESTION: Message = {"role": "user", "content": ASKED}
REPLY: Message = {"role": "assistant", "content": SAID}
_SCHEMA = {"name": OFFERED, "description": "d", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": _SCHEMA}]
TEMPLATE_ERRORS = (jinja2.TemplateError, TypeError, ValueError)

Tools = list[Any] | None


def calling_turn(calls: int) -> Message:
    function = {"name": CALLED, "arguments": {}}
    made = [{"id": f"call0000{n}", "type": "function", "function": function} for n in range(calls)]
    return {"role": "assistant", "content": "", "tool_calls": made}


def adds_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    bos = tokenizer.bos_token_id
    return bos is not None and tokenizer("a")["input_ids"][:1] == [bos]


def default_system(template: str) -> str | None:
    found = _SAVED_SYSTEM.search(template)
    return json.loads(found[1]) if found else None


def with_default_system(template: str, system: str) -> str:
    """For conversations that have no system turn."""
    return json.dumps(system, ensure_ascii=False).join(_SYSTEM) + _SAVED_SYSTEM.sub("", template)


class Template:
    """`text` renders rows without tools, and `text_for_tools` renders any row."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        given: str | None,
        arguments: Mapping[str, object],
        special_tokens: str | None,
        section: str,
        system: str | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self.changes: list[str] = []
        chosen = self._choose(given)
        system, chosen = system or default_system(chosen), _SAVED_SYSTEM.sub("", chosen)
        settings, body = _split_settings(chosen, arguments, special_tokens, section)
        probe = self._check(settings + body, section)
        if adds_bos(tokenizer) and not probe.startswith(tokenizer.bos_token):
            body = "{{- bos_token -}}" + body
            self.changes.append("it begins with the BOS token, which the tokenizer adds to text")
        if arguments:
            self.changes.append(f"it sets {', '.join(sorted(arguments))}")
        self.text = settings + body
        if system:
            self.text = with_default_system(self.text, system)
            if system.strip() not in self.try_render(self.text, [QUESTION, REPLY]):
                raise UserError(
                    f"hyperparameters.{section}.system: this chat template takes no system turn. "
                    "Put the text in `prompt_template`."
                )
        self.has_arguments = bool(_DEFAULTS.search(settings))
        self.parses_special_tokens = _PARSES_SPECIAL_TOKENS in settings
        self.text_for_tools, self.changes_for_tools = self._adapt_to_tools()

    def _choose(self, given: str | None) -> str:
        if given is None and not self._tokenizer.chat_template:
            self.changes.append("the model has none, so `### User:` headings are used")
            return _PLAIN_TEMPLATE
        if given is None:
            return str(self._tokenizer.get_chat_template())
        if "{{" in given or "{%" in given:
            return given
        try:
            return Path(given).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError):
            raise UserError(
                f"hyperparameters.data.chat_template: {given!r} is neither Jinja text nor a "
                "readable UTF-8 file. Check the path."
            ) from None

    def _check(self, text: str, section: str) -> str:
        remedy = (
            "Correct or set hyperparameters.data.chat_template, and check "
            f"`{section}.template_arguments`."
        )
        try:
            probe = self.render(text, [QUESTION, REPLY])
        except TEMPLATE_ERRORS as error:
            raise UserError(
                f"The chat template cannot render a question and an answer: {first_line(error)}. "
                + remedy
            ) from None
        if probe.count(SAID) != 1:
            raise UserError(
                f"The chat template does not write the assistant's `content` exactly once. {remedy}"
            )
        return probe

    def _adapt_to_tools(self) -> tuple[str, list[str]]:
        """Keep the template's own form of a call wherever it has one."""
        for prelude in ("", _ARGUMENTS_AS_TEXT, _CALLS_ALONE):
            probe = self.try_render(prelude + self.text, [QUESTION, calling_turn(1)], TOOLS)
            if CALLED not in probe:
                continue
            changes = ["it is given a call's arguments as JSON text"] if prelude else []
            if OFFERED not in probe:
                prelude += _LISTING_AS_TEXT
                changes.append("it lists the tools as text before the first prompt")
            return prelude + self.text, changes
        alternates = not self.try_render(self.text, [QUESTION, QUESTION, REPLY])
        prelude = TOOLS_AS_TEXT + (_RESULTS_TOGETHER if alternates else "")
        return prelude + self.text, ["it writes tools, calls and results as tagged text"]

    def render(
        self, text: str, turns: list[Message], tools: Tools = None, to_reply: bool = False
    ) -> str:
        return str(
            self._tokenizer.apply_chat_template(
                turns,
                tools=tools,
                chat_template=_with_fixed_date(text),
                add_generation_prompt=to_reply,
                tokenize=False,
            )
        )

    def try_render(
        self, text: str, turns: list[Message], tools: Tools = None, to_reply: bool = False
    ) -> str:
        """Return nothing where the template refuses these turns."""
        try:
            return self.render(text, turns, tools, to_reply)
        except TEMPLATE_ERRORS:
            return ""


def _split_settings(
    text: str, arguments: Mapping[str, object], special_tokens: str | None, section: str
) -> tuple[str, str]:
    """Return the Jinja that holds the settings, with those saved earlier, and the rest."""
    defaults = {found[1]: found[0] for found in _DEFAULTS.finditer(text)}
    parses = special_tokens == "parse" if special_tokens else _PARSES_SPECIAL_TOKENS in text
    body = _DEFAULTS.sub("", text).replace(_PARSES_SPECIAL_TOKENS, "")
    known = _variables(body) if arguments else set()
    for name, value in arguments.items():
        if name not in known:
            raise UserError(
                f"hyperparameters.{section}.template_arguments.{name}: the chat template has no "
                "such argument." + (near_match(name, known) or " Remove it.")
            )
        defaults[name] = _DEFAULT.format(name=name, value=repr(value))
    lines = [defaults[name] for name in sorted(defaults)]
    return "".join(lines) + (_PARSES_SPECIAL_TOKENS if parses else ""), body


def _variables(text: str) -> set[str]:
    """The names that the template reads, and that a caller may set."""
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    without_markers = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", text)
    try:
        names = environment.parse(without_markers).find_all(jinja2.nodes.Name)
    except jinja2.TemplateError as error:
        raise UserError(f"The chat template is not valid Jinja: {first_line(error)}.") from None
    return {node.name for node in names if node.ctx == "load"}.difference(_NOT_ARGUMENTS)


@functools.cache
def _with_fixed_date(template: str) -> str:
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda found: repr(_TODAY.strftime(found[2])), template)
