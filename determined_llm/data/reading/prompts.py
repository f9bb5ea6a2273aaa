"""Prompt templates, and the settings of a prompt that are saved with a model."""

import dataclasses
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from determined_llm.data.pictures import written
from determined_llm.data.reading.rows import Row, normal_name
from determined_llm.rendering.messages import as_text
from determined_llm.utils.errors import UserError, near_match

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_KEY = "detllm_prompt"


class PromptTemplate:
    """Makes a prompt from a row's columns, by a text such as `Translate: {sentence}`.

    Doubled braces stand for plain ones, and braces in a cell stay as they are. `key` is the job's
    key that gave the text, for error messages.
    """

    def __init__(self, text: str, key: str) -> None:
        self.text = text
        found = [name for name in _PLACEHOLDER.findall(text) if name]
        self.names = list(dict.fromkeys(found))
        """The columns as the text spells them, in order and each once."""
        self.columns = {normal_name(name) for name in self.names}
        """The same columns in the form of `normal_name`, for comparing."""
        if not self.names:
            raise UserError(
                f"hyperparameters.{key}: it names no column. Write {{column}}, or {{image}} for "
                "the place of the row's picture."
            )

    def fill(self, row: Row) -> str:
        """Return the row's prompt. Raise `UserError` if the row lacks one of the columns."""
        return _fill(self.text, row)

    def bare(self, row: Row) -> str:
        """Return the cells that `fill` puts in, joined by spaces, without the template's words."""
        return _fill(" ".join(f"{{{name}}}" for name in self.names), row)

    def picture_names(self, column: str | None) -> list[str]:
        """Return those of `names` that stand for pictures, given the job's `columns.image`."""
        if column == written.NO_COLUMN:
            return []
        named = set(map(normal_name, written.names_in(column)))
        usual = [name for name in self.names if normal_name(name) in written.USUAL_COLUMNS]
        return [name for name in self.names if normal_name(name) in named] or usual[:1]

    def renamed(self, new_names: Mapping[str, str]) -> str:
        """Return the template's text with some of its `names` replaced.

        Example: `Translate: {sentence}` becomes `Translate: {prompt}` for `{"sentence": "prompt"}`.
        """

        def placeholder(found: re.Match[str]) -> str:
            return f"{{{new_names[found[1]]}}}" if found[1] in new_names else found[0]

        return _PLACEHOLDER.sub(placeholder, self.text)


def _fill(template: str, row: Row) -> str:
    cells = {normal_name(name): value for name, value in row.fields.items()} | row.fields

    def cell(found: re.Match[str]) -> str:
        if found[1] is None:  # A doubled brace.
            return found[0][0]
        name = found[1] if found[1] in cells else normal_name(found[1])
        if name not in cells:
            listed = ", ".join(f"`{column:.40}`" for column in row.fields)
            hint = near_match(found[1], row.fields) or f" Use one of {listed}."
            raise UserError(f"{row.where}: no column `{found[1]}` for the template.{hint}")
        return as_text(cells[name], row.where)

    return _PLACEHOLDER.sub(cell, template)


@dataclasses.dataclass
class SavedPrompt:
    """How a model's training made its prompts, so that inference can make them the same way.

    It is stored in `tokenizer_config.json`, and so goes wherever the model's tokenizer goes.
    """

    system: str | None = None
    """The system prompt of rows that have none."""
    prompt_template: str | None = None
    """The text of the `PromptTemplate` that training used."""
    columns: dict[str, str] | None = None
    """The column that training read for each role, where the job named it."""
    labels: list[str] | None = None
    """The distinct training replies, if they look like class labels: few, short and repeated."""
    labels_may_travel: bool | None = None
    """True if `labels` is known to contain no private answers, and may be shared with the model.

    That is the case if each label answered several prompts, or if the job trained a classifier. It
    is None for models from earlier releases, which checked neither.
    """

    @classmethod
    def of(cls, tokenizer: "PreTrainedTokenizerBase") -> "SavedPrompt":
        """Return the settings saved with this tokenizer. All fields are None if there are none."""
        saved = tokenizer.init_kwargs.get(_KEY) or {}
        return cls(**{field.name: saved.get(field.name) for field in dataclasses.fields(cls)})

    def store_in(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        """Store these settings in the tokenizer, replacing any, for `save_pretrained` to write."""
        tokenizer.init_kwargs.pop(_KEY, None)
        saved = {name: value for name, value in dataclasses.asdict(self).items() if value}
        if saved:
            tokenizer.init_kwargs[_KEY] = saved
