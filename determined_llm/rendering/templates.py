"""Chooses a chat template, and adapts it to the job's settings and to tool calling.

Every change is written into the Jinja text. That text is saved with the model, so any server
renders the prompts that the model was trained on. The text is also part of the token cache's key.
"""

import ast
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
from determined_llm.rendering.picture_templates import PICTURE_PART, TEXT_AS_PARTS, for_template
from determined_llm.utils.errors import UserError, first_line, near_match

# For base models. It needs no new tokens, and ends each reply with one that generation stops at.
_PLAIN_TEMPLATE = (
    "{%- for message in messages %}"
    "{{- '### ' ~ message['role'] | capitalize ~ ':\\n' ~ message['content'] }}"
    "{{- eos_token ~ '\\n\\n' if message['role'] == 'assistant' else '\\n\\n' }}"
    "{%- endfor %}"
    "{%- if add_generation_prompt %}{{- '### Assistant:\\n' }}{%- endif %}"
)

# Prepended to a template that would silently ignore tools. It rewrites tool schemas, tool calls and
# tool results as plain text.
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
  {%- elif message['role'] == 'user' and plain.listing %}
    {%- set plain.text = plain.listing ~ plain.text if plain.text is string
        else [{'type': 'text', 'text': plain.listing}] + plain.text %}
    {%- set plain.listing = '' %}
  {%- endif %}
  {%- set role = 'user' if message['role'] == 'tool' else message['role'] %}
  {%- set plain.messages = plain.messages + [{'role': role, 'content': plain.text}] %}
{%- endfor %}
{%- set messages = plain.messages %}
"""
# Follows `TOOLS_AS_TEXT` if the template requires alternating roles. It merges consecutive user
# turns, which several tool results would otherwise produce.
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
    {%- set said = message['content'] %}
    {%- set said = listing ~ said if said is string
        else [{'type': 'text', 'text': listing}] + said %}
    {%- set message = dict(message, content=said) %}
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

# How settings are written into a template, and found there again.
_PARSES_SPECIAL_TOKENS = "{#- special_tokens: parse #}{{- '' }}"
_DEFAULT = "{{%- set {name} = {name} if {name} is defined else {value} %}}{{{{- '' }}}}"
_DEFAULTS = re.compile(r"\{%- set (\w+) = \1 if \1 is defined else ([^\n]*?) %\}\{\{- '' \}\}")
_SYSTEM = (
    "{%- if messages[0]['role'] != 'system' %}{%- set messages = [{'role': 'system', 'content': ",
    "}] + messages %}{%- endif %}{{- '' }}",
)
_SAVED_SYSTEM = re.compile(r'("(?:[^"\\]|\\.)*")'.join(map(re.escape, _SYSTEM)))
FOR_SERVERS = ("{#- for servers #}\n", "{#- end for servers #}{{- '' }}")
"""The marks around the Jinja that `serving` puts before a saved template."""
_SERVER_PRELUDE = re.compile(".*?".join(map(re.escape, FOR_SERVERS)), re.DOTALL)
# The variables that rendering itself sets.
_NOT_ARGUMENTS = ("messages", "tools", "add_generation_prompt")
# Templates that print the date get this fixed one. With the real date, a job that resumed on
# another day would get different tokens.
_TODAY = datetime.datetime(2026, 1, 1)

# What a template does is found by rendering sample turns, and looking for these words in the text.
ASKED = "detllmAsked"
SAID = "detllmMarkedReply"
CALLED = "detllmCalled"
OFFERED = "detllmOffered"
QUESTION: Message = {"role": "user", "content": ASKED}
REPLY: Message = {"role": "assistant", "content": SAID}
_SCHEMA = {"name": OFFERED, "description": "d", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": _SCHEMA}]

TEMPLATE_ERRORS = (jinja2.TemplateError, TypeError, ValueError)
"""What a template raises for a conversation that it cannot render."""

ToolSchemas = list[Any] | None


def calling_turn(calls: int) -> Message:
    """Return a sample assistant turn with this many calls to a tool named `CALLED`."""
    function = {"name": CALLED, "arguments": {}}
    made = [{"id": f"call0000{n}", "type": "function", "function": function} for n in range(calls)]
    return {"role": "assistant", "content": "", "tool_calls": made}


def adds_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return whether the tokenizer puts its beginning-of-text token before a plain text."""
    bos = tokenizer.bos_token_id
    return bos is not None and tokenizer("a")["input_ids"][:1] == [bos]


def default_system(template: str) -> str | None:
    """Return the system prompt that `with_default_system` wrote into this Jinja text, if any."""
    found = _SAVED_SYSTEM.search(template)
    return json.loads(found[1]) if found else None


def with_default_system(template: str, system: str) -> str:
    """Return Jinja text that puts this system turn before any conversation that has none."""
    before, after = _SYSTEM
    return before + json.dumps(system, ensure_ascii=False) + after + _SAVED_SYSTEM.sub("", template)


def without_server_prelude(template: str) -> str:
    """Return this Jinja text without what `serving.prepare_for_servers` put before it."""
    return _SERVER_PRELUDE.sub("", template)


def shared_settings(trained: str, other: str) -> tuple[dict[str, object], bool]:
    """Return the settings that training wrote into the Jinja text `trained`, for use with `other`.

    They are the template arguments that `other` reads too, and whether special tokens are parsed.
    """
    readable = _variables(other)
    arguments = {
        found[1]: ast.literal_eval(found[2])
        for found in _DEFAULTS.finditer(trained)
        if found[1] in readable
    }
    return arguments, _PARSES_SPECIAL_TOKENS in trained


class Template:
    """A chat template with the job's settings written into its Jinja text.

    `given` is Jinja text or a file's path, to use in place of the tokenizer's template. `arguments`
    are values for the template's switches. `special_tokens` is "text" or "parse". `system` is the
    system turn of chats that have none. A setting that is left out stays as an earlier job wrote
    it into the template. `section` is the part of the job that error messages name.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        *,
        given: str | None = None,
        arguments: Mapping[str, object] | None = None,
        special_tokens: str | None = None,
        system: str | None = None,
        section: str = "data",
    ) -> None:
        self._tokenizer = tokenizer
        self.changes: list[str] = []
        """A phrase for the log about each way in which `text` differs from the original."""
        chosen = without_server_prelude(self._choose(given))
        system = system or default_system(chosen)
        chosen = _SAVED_SYSTEM.sub("", chosen)
        settings, body = _split_settings(chosen, arguments or {}, special_tokens, section)
        if self._reads_only_parts(settings, body):
            body = TEXT_AS_PARTS + body
        sample = self._render_sample(settings + body, section)
        if adds_bos(tokenizer) and not sample.startswith(tokenizer.bos_token):
            body = "{{- bos_token -}}" + body
            self.changes.append("it begins with the BOS token, which the tokenizer adds to text")
        if arguments:
            self.changes.append(f"it sets {', '.join(sorted(arguments))}")
        self.text = settings + body
        """The Jinja text for chats without tools."""
        if system:
            self.text = with_default_system(self.text, system)
            if system.strip() not in self.try_render(self.text, [QUESTION, REPLY]):
                raise UserError(
                    f"hyperparameters.{section}.system: this chat template takes no system turn. "
                    "Put the text in `prompt_template`."
                )
        self.has_arguments = bool(_DEFAULTS.search(settings))
        """Whether this job or an earlier one set any of the template's switches."""
        self.parses_special_tokens = _PARSES_SPECIAL_TOKENS in settings
        """Whether a special token's string in a prompt is tokenized as that token."""
        prelude, changes_for_tools = self._prelude_for_tools()
        self.text_for_tools = prelude + self.text
        """The Jinja text for any chat, with tools or without."""
        self.changes_for_tools = changes_for_tools
        """A phrase for the log about each way in which `text_for_tools` differs from `text`."""

    def render(
        self, text: str, turns: list[Message], tools: ToolSchemas = None, *, to_reply: bool = False
    ) -> str:
        """Render the turns with the Jinja in `text`. `to_reply` is `add_generation_prompt`."""
        return str(
            self._tokenizer.apply_chat_template(
                [for_template(turn) for turn in turns],
                tools=tools,
                chat_template=with_fixed_date(text),
                add_generation_prompt=to_reply,
                tokenize=False,
            )
        )

    def try_render(
        self, text: str, turns: list[Message], tools: ToolSchemas = None, *, to_reply: bool = False
    ) -> str:
        """Render as `render` does, but return an empty text if the template refuses the turns."""
        try:
            return self.render(text, turns, tools, to_reply=to_reply)
        except TEMPLATE_ERRORS:
            return ""

    @functools.cached_property
    def writes_pictures(self) -> bool:
        """Whether the template writes something for a picture among a turn's parts."""
        question = {"type": "text", "text": ASKED}
        samples = []
        for parts in ([question], [PICTURE_PART, question]):
            turn: Any = {"role": "user", "content": parts}
            samples.append(self.try_render(self.text, [turn]))
        without, with_picture = samples
        prints_the_list = repr(question) in with_picture
        return ASKED in with_picture and with_picture != without and not prints_the_list

    def _reads_only_parts(self, settings: str, body: str) -> bool:
        """Return whether the template writes a sample chat only if its texts are given as parts."""

        def writes_sample(text: str) -> bool:
            sample = self.try_render(settings + text, [QUESTION, REPLY])
            return ASKED in sample and SAID in sample

        if writes_sample(body) or not writes_sample(TEXT_AS_PARTS + body):
            return False
        return "'type'" not in self.try_render(settings + TEXT_AS_PARTS + body, [QUESTION])

    def _choose(self, given: str | None) -> str:
        """Return the Jinja text to start from."""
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

    def _render_sample(self, text: str, section: str) -> str:
        """Return a sample question and answer as rendered, and refuse a template that cannot."""
        remedy = (
            "Correct or set hyperparameters.data.chat_template, and check "
            f"`{section}.template_arguments`."
        )
        try:
            sample = self.render(text, [QUESTION, REPLY])
        except TEMPLATE_ERRORS as error:
            raise UserError(
                f"The chat template cannot render a question and an answer: {first_line(error)}. "
                + remedy
            ) from None
        if sample.count(SAID) != 1:
            raise UserError(
                f"The chat template does not write the assistant's `content` exactly once. {remedy}"
            )
        return sample

    def _prelude_for_tools(self) -> tuple[str, list[str]]:
        """Return the Jinja to put first so that tools are written, and phrases on what it changes.

        The template's own form of a call is kept wherever it has one.
        """
        for prelude in ("", _ARGUMENTS_AS_TEXT, _CALLS_ALONE):
            sample = self.try_render(prelude + self.text, [QUESTION, calling_turn(1)], TOOLS)
            if CALLED not in sample:
                continue
            changes = ["it is given a call's arguments as JSON text"] if prelude else []
            if OFFERED not in sample:
                prelude += _LISTING_AS_TEXT
                changes.append("it lists the tools as text before the first prompt")
            return prelude, changes
        roles_must_alternate = not self.try_render(self.text, [QUESTION, QUESTION, REPLY])
        prelude = TOOLS_AS_TEXT + (_RESULTS_TOGETHER if roles_must_alternate else "")
        return prelude, ["it writes tools, calls and results as tagged text"]


def _split_settings(
    text: str, arguments: Mapping[str, object], special_tokens: str | None, section: str
) -> tuple[str, str]:
    """Return `(settings, body)`: Jinja that applies the settings, and the rest of the template.

    The given settings are merged over those that an earlier job wrote into `text`.
    """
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
    """Return the names that the template reads, and that a caller may set."""
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    without_markers = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", text)
    try:
        names = environment.parse(without_markers).find_all(jinja2.nodes.Name)
    except jinja2.TemplateError as error:
        raise UserError(f"The chat template is not valid Jinja: {first_line(error)}.") from None
    return {node.name for node in names if node.ctx == "load"}.difference(_NOT_ARGUMENTS)


@functools.cache
def with_fixed_date(template: str) -> str:
    """Replace each call of `strftime_now` by the text that it would give on `_TODAY`."""
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda found: repr(_TODAY.strftime(found[2])), template)
