"""Jinja that lets a chat template take both plain text and pictures.

Transformers gives a template a turn with pictures as a list of *parts*, such as
`[{"type": "image"}, {"type": "text", "text": "What is this?"}]`. Some templates read only parts,
and others only text. `templates.Template` puts the Jinja here before them.
"""

import json
from typing import Any

from determined_llm.rendering.messages import Message, content_parts

PICTURE_PART = {"type": "image"}

TEXT_AS_PARTS = """\
{%- set parted = namespace(messages=[]) %}
{%- for message in messages %}
  {%- if message['content'] is string %}
    {%- set message = dict(message, content=[{'type': 'text', 'text': message['content']}]) %}
  {%- endif %}
  {%- set parted.messages = parted.messages + [message] %}
{%- endfor %}
{%- set messages = parted.messages %}{{- '' }}"""
"""For a template that reads only parts, as those of SmolVLM and LLaVA do."""

_PARTS_AS_TEXT = """\
{%- set inline = namespace(messages=[], text='') %}
{%- for message in messages %}
  {%- if message['content'] and message['content'] is not string %}
    {%- set inline.text = '' %}
    {%- for part in message['content'] %}
      {%- set inline.text = inline.text ~ (part['text'] if part['type'] == 'text' else PICTURE) %}
    {%- endfor %}
    {%- set message = dict(message, content=inline.text) %}
  {%- endif %}
  {%- set inline.messages = inline.messages + [message] %}
{%- endfor %}
{%- set messages = inline.messages %}{{- '' }}"""


def parts_as_text(picture_text: str) -> str:
    """Return the Jinja for a template that reads only text. It writes each picture as this text."""
    return _PARTS_AS_TEXT.replace("PICTURE", json.dumps(picture_text, ensure_ascii=False))


def for_template(turn: Message) -> Any:
    """Return a turn as a template reads it, with its content as parts if it has pictures."""
    if "pictures" not in turn:
        return turn
    others = {key: value for key, value in turn.items() if key != "pictures"}
    return others | {"content": content_parts(turn, lambda _: PICTURE_PART)}
