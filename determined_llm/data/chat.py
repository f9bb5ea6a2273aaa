"""Renders a conversation with its chat template, and finds what the assistant says in it."""

import contextlib
import datetime
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path

import jinja2
from transformers import PreTrainedTokenizerBase

from determined_llm.data.layouts import Chat
from determined_llm.data.messages import Message
from determined_llm.utils.errors import UserError, first_line

# For base models. It needs no new tokens, and ends each reply with one that generation stops at.
_PLAIN_TEMPLATE = (
    "{%- for message in messages %}"
    "{{- '### ' ~ message['role'] | capitalize ~ ':\\n' ~ message['content'] }}"
    "{{- eos_token ~ '\\n\\n' if message['role'] == 'assistant' else '\\n\\n' }}"
    "{%- endfor %}"
    "{%- if add_generation_prompt %}{{- '### Assistant:\\n' }}{%- endif %}"
)

# Put before a template that would drop tools unseen. It rewrites them as text, inside the template,
# so that whoever later serves the model with `tools=` gets the prompts that it was trained on.
_TOOLS_AS_TEXT = """\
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
# Some templates print the date. With the real one, a resume on another day would find other data.
_TODAY = datetime.datetime(2026, 1, 1)
_MARK = "detllmMarkedReply"
_PROBE: list[Message] = [{"role": "user", "content": "q"}, {"role": "assistant", "content": _MARK}]

Span = tuple[int, int]


def uses_tools(chat: Chat) -> bool:
    return bool(chat.tools) or any(
        m.get("tool_calls") or m["role"] == "tool" for m in chat.messages
    )


def adds_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    bos = tokenizer.bos_token_id
    return bos is not None and tokenizer("a")["input_ids"][:1] == [bos]


class ChatFormat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, given: str | None) -> None:
        self._tokenizer = tokenizer
        self.template = self._choose(given)
        try:
            text = self._render(self.template, _PROBE)
        except jinja2.TemplateError as error:
            raise UserError(
                f"The chat template cannot render a question and an answer: {first_line(error)}. "
                "Correct or set hyperparameters.data.chat_template."
            ) from None
        if text.count(_MARK) != 1:
            raise UserError(
                "The chat template does not write the assistant's `content` exactly once. "
                "Correct or set hyperparameters.data.chat_template."
            )
        if adds_bos(tokenizer) and not text.startswith(tokenizer.bos_token):
            self.template = "{{- bos_token -}}" + self.template
        self._closing = text.partition(_MARK)[2]
        self.end_of_turn = self._first_added_token(self._closing)
        if self.end_of_turn:
            self._closing = "".join(self._closing.partition(self.end_of_turn)[:2])
        self.template_for_tools = self.template
        if not self._renders_tools():
            self.template_for_tools = _TOOLS_AS_TEXT + self.template

    def _choose(self, given: str | None) -> str:
        if given is None:
            own = self._tokenizer.chat_template
            return str(self._tokenizer.get_chat_template()) if own else _PLAIN_TEMPLATE
        if "{{" in given or "{%" in given:
            return given
        try:
            return Path(given).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError):
            raise UserError(
                f"hyperparameters.data.chat_template: {given!r} is neither Jinja text nor a "
                "readable UTF-8 file. Check the path."
            ) from None

    def _first_added_token(self, text: str) -> str | None:
        tokens = [token for token in self._tokenizer.get_added_vocab() if token.strip()]
        found = [token for token in tokens if token in text]
        return min(found, key=lambda token: (text.index(token), -len(token)), default=None)

    def _renders_tools(self) -> bool:
        function = {"name": "detllmCalled", "arguments": {}}
        call = {"id": "call00001", "type": "function", "function": function}
        parameters = {"type": "object", "properties": {}}
        schema = {"name": "detllmOffered", "description": "d", "parameters": parameters}
        turns = [_PROBE[0], {"role": "assistant", "content": "", "tool_calls": [call]}]
        try:
            text = self._render(self.template, turns, [{"type": "function", "function": schema}])
        except (jinja2.TemplateError, TypeError):
            return False
        return "detllmCalled" in text and "detllmOffered" in text

    def _render(
        self, template: str, turns: list[Message], tools: object = None, to_reply: bool = False
    ) -> str:
        return str(
            self._tokenizer.apply_chat_template(
                turns,
                tools=tools,
                chat_template=_with_fixed_date(template),
                add_generation_prompt=to_reply,
                tokenize=False,
            )
        )

    def _template_for(self, chat: Chat) -> str:
        return self.template_for_tools if uses_tools(chat) else self.template

    def prompt(self, chat: Chat, where: str) -> str:
        """The rendered text, up to where the assistant's next reply begins."""
        with _naming_row(where):
            return self._render(self._template_for(chat), chat.messages, chat.tools, to_reply=True)

    def replies(self, chat: Chat, where: str) -> tuple[str, list[Span]]:
        """The rendered text, and the spans of it that the model should learn to write."""
        with _naming_row(where):
            return self._replies(chat, where)

    def _replies(self, chat: Chat, where: str) -> tuple[str, list[Span]]:
        template = self._template_for(chat)
        turns = chat.messages

        def render(turns: list[Message], to_reply: bool = False) -> str:
            return self._render(template, turns, chat.tools, to_reply)

        text = render(turns)
        spans = []
        for index, turn in enumerate(turns):
            if turn["role"] in ("system", "user") and turn["content"].strip() not in text:
                self._refuse_if_dropped(render(_marked(turns, index)), turn, where)
            says_something = turn["content"].strip() or turn.get("tool_calls")
            if turn["role"] != "assistant" or turn.get("weight") == 0 or not says_something:
                continue
            if index == 0:
                continue  # No prompt leads to it.
            prompt = render(turns[:index], to_reply=True)
            through = text if index == len(turns) - 1 else render(turns[: index + 1])
            through = through[: self._end_of_reply(through, len(prompt))]
            if through.startswith(prompt) and text.startswith(through):
                spans.append((len(prompt), len(through)))
            else:  # The template writes a turn differently when it is the last.
                spans.append(self._by_difference(text, prompt, render(_marked(turns, index))))
        if spans and self.end_of_turn is None:
            # Without an end token of the template's own, the model would never learn to stop.
            start, end = spans[-1]
            text = text[:end] + self._tokenizer.eos_token
            spans[-1] = (start, len(text))
        return text, spans

    def _refuse_if_dropped(self, marked_text: str, turn: Message, where: str) -> None:
        if _MARK not in marked_text:
            raise UserError(
                f"{where}: the chat template leaves out the {turn['role']} turn. "
                "Remove the turn, or set `data.chat_template`."
            )

    def _end_of_reply(self, text: str, start: int) -> int:
        if self.end_of_turn is None:
            return len(text)
        found = text.rfind(self.end_of_turn, start)
        return found + len(self.end_of_turn) if found >= 0 else len(text.rstrip())

    def _by_difference(self, text: str, prompt: str, marked_text: str) -> Span:
        """The part of `text` that changes when the reply is replaced by a mark."""
        before, _, after = marked_text.partition(_MARK)
        start = len(prompt) if text.startswith(prompt) else _shared_length(before, text)
        after = after.removeprefix(self._closing)
        return start, len(text) - _shared_length(after[::-1], text[::-1])


@contextlib.contextmanager
def _naming_row(where: str) -> Iterator[None]:
    try:
        yield
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        if isinstance(error, UserError):
            raise
        raise UserError(
            f"{where}: the chat template refuses this conversation ({first_line(error)}). "
            "Correct the row, or set `data.chat_template`."
        ) from None


@functools.cache
def _with_fixed_date(template: str) -> str:
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda found: repr(_TODAY.strftime(found[2])), template)


def _marked(turns: list[Message], index: int) -> list[Message]:
    return [*turns[:index], {"role": turns[index]["role"], "content": _MARK}, *turns[index + 1 :]]


def _shared_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 - text, not paths
