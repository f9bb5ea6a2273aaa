"""Prompt templates, and the settings of a prompt that are saved with a model."""

import dataclasses
import re
from typing import TYPE_CHECKING

from determined_llm.data.reading.rows import Row, normal_name
from determined_llm.rendering.messages import as_text
from determined_llm.utils.errors import UserError, near_match

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_KEY = "detllm_prompt"


class PromptTemplate:
    """Text with `{column}` in it. Doubled braces are plain ones, as are those in a cell."""

    def __init__(self, text: str, key: str) -> None:
        self.text, self.names = text, list(dict.fromkeys(filter(None, _PLACEHOLDER.findall(text))))
        self.columns = set(map(normal_name, self.names))
        if not self.names:
            raise UserError(f"hyperparameters.{key}: it names no column. Write {{column}}.")

    def fill(self, row: Row) -> str:
        return _fill(self.text, row)

    def bare(self, row: Row) -> str:
        """The row's own words, without the template's."""
        return _fill(" ".join(f"{{{name}}}" for name in self.names), row)

    def on_column(self, name: str) -> str:
        """Its text, with its only column under another name."""
        return _PLACEHOLDER.sub(lambda found: f"{{{name}}}" if found[1] else found[0], self.text)


def _fill(template: str, row: Row) -> str:
    cells = {normal_name(name): value for name, value in row.fields.items()} | row.fields

    def cell(found: re.Match[str]) -> str:
        if found[1] is None:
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
    """It lies in `tokenizer_config.json`, and so goes wherever the model's tokenizer goes."""

    system: str | None = None
    prompt_template: str | None = None
    columns: dict[str, str] | None = None
    labels: list[str] | None = None
    """The replies of the training rows, if they are few and recur."""
    labels_may_travel: bool | None = None
    """Each label recurs, or the job was a classifier. Earlier releases checked neither."""

    @classmethod
    def of(cls, tokenizer: "PreTrainedTokenizerBase") -> "SavedPrompt":
        saved = tokenizer.init_kwargs.get(_KEY) or {}
        return cls(*(saved.get(field.name) for field in dataclasses.fields(cls)))

    def keep_in(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        tokenizer.init_kwargs.pop(_KEY, None)
        if saved := {name: value for name, value in vars(self).items() if value}:
            tokenizer.init_kwargs[_KEY] = saved
