"""Tells the user how the rows (records) of an input were read, before any work is done."""

import collections
import dataclasses
import itertools

from determined_llm.data.reading.formats import format_of
from determined_llm.data.reading.layouts import Layouts
from determined_llm.data.reading.sources import OpenSource
from determined_llm.inference.requests import Prompt
from determined_llm.rendering.records import Chat, Record, Text, Tokens
from determined_llm.utils.errors import UserError

UNUSABLE = "unusable"
AS_RAW_TEXT = "as raw text"
_MOST_COLUMNS_NAMED = 20


@dataclasses.dataclass
class Reading:
    """How an input's rows were read, for the user to see before any work."""

    path: str
    rows: int = 0
    kinds: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    """How many rows were read in each way. The keys are phrases such as "as chats"."""
    pictures: int = 0
    """How many pictures the usable rows have."""
    unused_columns: list[str] = dataclasses.field(default_factory=list)
    first_unanswered: str | None = None
    """The file and line of the first usable row that holds no answer to compare with."""
    first_prompt: Prompt | None = None
    is_ambiguous: bool = False
    """Whether `text` may be meant as the prompt of a chat model, and not as text to continue."""

    def describe(self) -> str:
        """Return a line for the log, with the rows of each kind and the unused columns."""
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in self.kinds.most_common())
        if self.pictures:
            kinds += f"; {self.pictures:,} picture(s)"
        return f"Read {self.rows:,} row(s) of {self.path}: {kinds}.{self._name_unused()}"

    def check(self, needs_answers: bool) -> None:
        """Raise UserError if the input `is_ambiguous`.

        With `needs_answers`, also raise if a usable row has no reference answer.
        """
        if needs_answers and self.first_unanswered:
            raise UserError(
                f"{self.first_unanswered}: it holds no answer to compare with."
                f"{self._name_unused()} Add one, or name the columns, as in `--column "
                "prompt=COLUMN --column completion=COLUMN` or `input.columns`."
            )
        if self.is_ambiguous:
            raise UserError(
                f"{self.path}: `text` would be read as raw text, outside the model's chat "
                f"template.{self._name_unused()} If it is a prompt, give `--column prompt=text`, "
                "and `--column completion=COLUMN` for the answers. If it is raw text, give "
                "`--column text=text`. In a job, these go in `input.columns`."
            )

    def _name_unused(self) -> str:
        names = ", ".join(f"`{name:.40}`" for name in self.unused_columns[:_MOST_COLUMNS_NAMED])
        return f" Unused columns: {names}." if names else ""


def describe_documents(opened: OpenSource, layouts: Layouts, most: int | None) -> str:
    """Return a line for the log on how an input is read for perplexity, up to `most` rows.

    Perplexity scores what training would learn: all of a text, and only the replies of a chat.
    """
    reading = Reading(opened.source.path)
    for row in itertools.islice(opened.rows(layouts.is_header, texts=False), most):
        reading.rows += 1
        reading.kinds[_kind_of_document(layouts.record(row, opens=False))] += 1
    reading.unused_columns = sorted(layouts.unused_columns)
    sentences = [reading.describe()] if reading.rows else []
    if reading.unused_columns and reading.kinds[AS_RAW_TEXT]:
        sentences.append(
            "To score answers, give `--column prompt=text --column completion=COLUMN`."
        )
    text_files = sum(format_of(path) == "text" for path in opened.paths)
    if text_files:
        sentences.append(
            f"Read {text_files:,} text file(s) of {reading.path}, each as one document."
        )
    return " ".join(sentences)


def _kind_of_document(record: Record | None) -> str:
    if isinstance(record, Text):
        return AS_RAW_TEXT
    if isinstance(record, Tokens):
        return "as tokens"
    if not isinstance(record, Chat):
        return UNUSABLE
    replies = [turn for turn in record.messages if turn["role"] == "assistant"]
    has_reply = any(turn["content"] or turn.get("tool_calls") for turn in replies)
    return "as chats, whose replies are scored" if has_reply else "without a reply"
