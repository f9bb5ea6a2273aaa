"""Works out from the names of a row's columns which layout they make, and what each one means.

A *role* is what a column means, such as `prompt` or `completion`. A *layout* is a data set format:
a set of roles that together make a record.
"""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from determined_llm.data.pictures import written
from determined_llm.data.reading.prompts import PromptTemplate
from determined_llm.data.reading.roles import (
    LOSS_MASKS,
)
from determined_llm.data.reading.rows import normal_name

# The usual names of the columns that play each role.
USUAL_NAMES = {
    "input_ids": ("input_ids",),
    "labels": ("labels",),
    "attention_mask": ("attention_mask",),
    **{name: (name,) for name in LOSS_MASKS},
    "messages": ("messages", "conversations", "conversation", "input.messages"),
    "tools": ("tools", "functions", "input.tools"),
    "prompt": ("prompt", "instruction", "question"),
    "context": ("context", "input"),
    "completion": ("completion", "response", "output", "answer"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
    "text": ("text",),
}
USUAL_COLUMNS = frozenset([*itertools.chain(*USUAL_NAMES.values()), *written.USUAL_COLUMNS])
"""The names by which a column gets a role without the job's `columns`."""
# The roles that no column plays when a prompt template makes the prompt.
_REPLACED_BY_TEMPLATE = ("input_ids", "messages", "context", "text", "history", "tools")
_AROUND_PROMPT = ("context", "system", "history", "tools")
# Each layout's required and optional roles. The first that fits wins.
_LAYOUTS = {
    "tokenized": (("input_ids",), ("labels", "attention_mask", *LOSS_MASKS)),
    "preference": (("chosen", "rejected"), ("prompt", "messages", *_AROUND_PROMPT)),
    "messages": (("messages",), ("system", "tools", "completion")),
    "prompt and completion": (("prompt", "completion"), _AROUND_PROMPT),
    "input and output": (("context", "completion"), ("system",)),
    "text": (("text",), ()),
}
# For inference, a reply is optional.
_PROMPT_LAYOUTS = _LAYOUTS | {
    "prompt and completion": (("prompt",), ("completion", *_AROUND_PROMPT)),
    "input and output": (("context",), ("completion", "system")),
}
_MOST_REMEMBERED_MATCHES = 1000


class LayoutMatch(NamedTuple):
    """A layout's name, and how a row's columns fill it."""

    layout: str
    columns: dict[str, list[str]]
    """The columns that play each of the layout's roles."""


class LayoutMatcher:
    """Finds the layout of a source's columns. `layouts.Layouts` describes the arguments."""

    def __init__(
        self,
        columns: Mapping[Any, str],
        picture_column: str | None,
        template: PromptTemplate | None,
        *,
        for_prompts: bool,
        prefer_text: bool,
        prefer_prompt: bool,
    ) -> None:
        self._columns = columns
        self._picture_column = picture_column
        self._template = template
        self._prefer_prompt = prefer_prompt
        self._layouts = _PROMPT_LAYOUTS if for_prompts else _LAYOUTS
        self._order = list(_LAYOUTS)
        if prefer_text:
            self._order.remove("text")
            self._order.insert(0, "text")
        self._matches: dict[tuple[str, ...], LayoutMatch | None] = {}

    def match(self, names: tuple[str, ...]) -> LayoutMatch | None:
        """Return the first layout that columns of these names make, or None if they make none."""
        if names not in self._matches:
            if len(self._matches) > _MOST_REMEMBERED_MATCHES:
                self._matches.clear()
            self._matches[names] = self._find_layout(names)
        return self._matches[names]

    def _find_layout(self, names: tuple[str, ...]) -> LayoutMatch | None:
        if self._template and not self._template.columns <= set(map(normal_name, names)):
            return None
        found = self._find_roles(names)
        has_prompt = "prompt" in map(normal_name, found["prompt"])
        if self._prefer_prompt and has_prompt and "messages" not in self._columns:
            found["messages"] = []
        for layout in self._order:
            required, optional = self._layouts[layout]
            uses_mapped = self._columns.keys() <= {*required, *optional}
            if uses_mapped and all(found[role] for role in (*required, *self._columns)):
                columns = {role: found[role] for role in required + optional if found[role]}
                return LayoutMatch(layout, columns)
        return None

    def _find_roles(self, names: tuple[str, ...]) -> dict[str, list[str]]:
        """Return the columns that could play each role."""
        taken = {normal_name(column) for column in self._columns.values()}
        taken.update(map(normal_name, written.names_in(self._picture_column or "image")))
        found: dict[str, list[str]] = {}
        template = self._template
        if template:  # It is given all the columns that it names.
            taken |= template.columns
            found = {role: [] for role in _REPLACED_BY_TEMPLATE}
            found["prompt"] = [name for name in names if normal_name(name) in template.columns]
        for role, usual in USUAL_NAMES.items():
            if role in found:
                continue
            if self._columns.get(role) in names:
                found[role] = [self._columns[role]]
                continue
            accepted = set(usual) - taken
            if role in self._columns:
                accepted = {normal_name(self._columns[role])}
            found[role] = [name for name in names if normal_name(name) in accepted]
        return found
