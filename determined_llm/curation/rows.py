"""Reads the input of a `curate` job, as training would, and gives the rows to write."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from determined_llm.config.job import Job
from determined_llm.curation.content import RowContent, content_of
from determined_llm.curation.other_columns import content_digests, may_be_content
from determined_llm.curation.pictures import moved_picture, moved_spare_pictures
from determined_llm.data.pictures import written
from determined_llm.data.reading.layouts import Layouts, ReadRow
from determined_llm.data.reading.matching import USUAL_COLUMNS
from determined_llm.data.reading.rows import (
    MAX_ROW_CHARACTERS,
    Row,
    RowOrText,
    normal_name,
    too_large,
)
from determined_llm.data.reading.sources import open_source
from determined_llm.data.reading.tables import describe_joined_lines
from determined_llm.data.reading.turns import conversation
from determined_llm.inference.batch_requests import is_batch_request
from determined_llm.inference.inputs import template_of
from determined_llm.rendering.messages import Message
from determined_llm.rendering.records import Chat, Pair, Record
from determined_llm.storage.interface import StoredPath
from determined_llm.utils.errors import Outage, UserError

SAMPLE_ROWS = 300
"""This many rows, from the start, show what kind of rows the input holds."""


@dataclasses.dataclass
class InputSurvey:
    """What an input holds. Only `rows` covers more than its first `SAMPLE_ROWS` rows."""

    rows: int = 0
    readable: int = 0
    """The number of sampled rows that hold a record."""
    chats: int = 0
    """The number of sampled rows that are chats, pairs or prompts."""
    with_reply: int = 0
    """The number of those that end with a reply which is not empty."""
    roles: dict[str, str] = dataclasses.field(default_factory=dict)
    """The role of each column that has one in a sampled row."""
    other_columns: set[str] = dataclasses.field(default_factory=set)
    """The columns that have a value but no role in a sampled row."""

    @property
    def holds_only_prompts(self) -> bool:
        """Whether the sample has chats, and none of them has a reply."""
        return bool(self.chats) and not self.with_reply

    @property
    def expects_reply(self) -> bool:
        """Whether the sample has chats, and at least half of them have a reply."""
        return bool(self.chats) and 2 * self.with_reply >= self.chats


class CurateInput:
    """The rows of a job's `input`. A row's *number* is its index among them, from 0.

    Without a model, a row is read as training reads it, and a plain text file is one row. With a
    model, a row is read as `infer` reads it: as a prompt, without its last reply.
    """

    def __init__(self, job: Job) -> None:
        assert job.input is not None
        self.opened = open_source(job.input, "hyperparameters.input", "train")
        self.holds_prompts = job.model is not None
        """Whether a model will write the replies."""
        self._has_named_output = bool(job.output)
        self.template_text = job.generation.prompt_template
        self._template = template_of(job.generation)
        self._with_replies = Layouts(job.input.columns, template=self._template)
        self._as_prompts = Layouts(job.input.columns, for_prompts=True, template=self._template)
        # A job that names its `text` has said that the rows are documents and nothing more.
        self._is_text_alone = "text" in self._with_replies.columns

    def rows(self) -> Iterator[Row]:
        """Read the input from its start. An unreadable row is yielded too, with its `problem`."""
        if self.holds_prompts:
            yield from self.opened.rows(self._is_header)
            return
        items = filter(None, self.opened.read(self._is_header, skip_bad=True))
        for row in _with_whole_texts(items):
            if row.joins_lines and not self.opened.source.multiline:
                raise UserError(describe_joined_lines(row.where))
            yield row

    def number_in_source(self, number: int) -> int:
        """Return a row's index among all the source's rows, also those that `fraction` skips."""
        if self.opened.source.fraction == 1:
            return number
        return int(self._numbers_in_source[number])

    @functools.cached_property
    def _numbers_in_source(self) -> np.ndarray:
        if self.holds_prompts:
            items = self.opened.rows_with_gaps(self._is_header)
        else:
            items = self.opened.read(self._is_header, skip_bad=True)
        return np.fromiter((index for index, item in enumerate(items) if item), np.int64)

    def read(self, row: Row, needs_reply: bool = False) -> ReadRow:
        """Return a row with its record. Raise `UserError` if no task could use the row.

        The chat of a row that is only a prompt does not end with a turn of the assistant. With
        `needs_reply`, a reply that training cannot read is never taken for a prompt's reference.
        """
        if self.holds_prompts:
            return self._read_prompt(row)
        if not self._with_replies.is_header(row.fields):
            return self._read_prompt(row)
        try:
            read = self._with_replies.read(row)
            if "chosen" in read.roles:
                return self._with_replies.read(row, as_pair=True)
            return self._read_prompt(row) if _was_given_empty_reply(read) else read
        except Outage:
            raise
        except UserError:
            # The row may be a prompt for GRPO, with a list or an object for the rewards to read.
            read = self._read_prompt(row)
            if needs_reply or not self._has_structured_reference(read):
                raise
            return read

    def content(self, read: ReadRow) -> RowContent:
        """Return what counts of a row that has a record, when copies are looked for."""
        columns = {} if self._is_text_alone else content_digests(read)
        reference = self._reference_of(read) if self.holds_prompts else None
        return content_of(read, columns, reference)

    def describe(self, survey: InputSurvey) -> str:
        """Return a few sentences for the log that say how the columns are read."""
        roles = [f"`{name:.40}` as {role}" for name, role in survey.roles.items()]
        sentences = [f"Columns are read so: {', '.join(roles) or 'the first rows are empty'}."]
        counted = (
            set() if self._is_text_alone else set(filter(may_be_content, survey.other_columns))
        )
        if counted:
            sentences.append(f"Rows that differ in {_listed(counted)} are no copies.")
        if counted and survey.roles.get("text") == "text":
            sentences.append("To compare only the text, add `--column text=text`.")
        if ignored := survey.other_columns - counted:
            sentences.append(f"Not compared: {_listed(ignored)}.")
        return " ".join(sentences)

    def survey(self, most: int | None = None) -> InputSurvey:
        """Count the rows, up to `most`. Raise `UserError` if the first ones are all unusable."""
        found = InputSurvey()
        first_problem = None
        rows = itertools.islice(self.rows(), most)
        for row in itertools.islice(rows, SAMPLE_ROWS):
            found.rows += 1
            try:
                read = self.read(row)
            except Outage:
                raise
            except UserError as error:
                first_problem = first_problem or str(error)
                continue
            record = read.record
            found.roles |= {name: role for role, names in read.roles.items() for name in names}
            found.other_columns.update(read.unused)
            found.readable += record is not None
            found.chats += isinstance(record, Chat | Pair)
            found.with_reply += _has_reply(record)
        if not found.readable and (first_problem or found.rows < SAMPLE_ROWS):
            problem = first_problem or "It is empty."
            raise UserError(f"{self.opened.source.path} begins with no usable row. {problem}")
        found.rows += sum(1 for _ in rows)
        return found

    def to_write(self, row: Row, folder: StoredPath) -> dict[str, Any]:
        """Return a kept row's fields, as a file in `folder` must hold them."""
        # Without `output` the file lies in a run folder, which may move without the pictures.
        start = folder.on_disk if self._has_named_output else None
        move = functools.partial(moved_picture, rows_file=row.file, folder=start)
        columns = self._as_prompts.columns
        # `as_saved` also has a table's columns that have no heading.
        fields = (row.as_saved or {}) | written.changed_fields(row, columns, move)
        if written.picture_columns(row, columns.get("image")):
            named = written.named_columns(columns) + (
                self._template.names if self._template else []
            )
            fields |= moved_spare_pictures(row, {*USUAL_COLUMNS, *map(normal_name, named)}, start)
        fields.pop(written.ROOT_COLUMN, None)  # The paths no longer start there.
        return fields

    def _read_prompt(self, row: Row) -> ReadRow:
        body = row.fields.get("body")
        if self.holds_prompts and is_batch_request(row.fields) and isinstance(body, dict):
            row = row._replace(fields=body)
        read = self._as_prompts.read(row)
        chat = read.record
        if isinstance(chat, Chat) and chat.messages[-1]["role"] == "assistant":
            read.record = Chat(chat.messages[:-1], chat.tools)
        return read

    def _reference_of(self, read: ReadRow) -> Message | None:
        """Return the reply that `_read_prompt` has taken off a row, if it had one."""
        chat = self._as_prompts.record(read.row, opens=False)
        return chat.messages[-1] if isinstance(chat, Chat) and _has_reply(chat) else None

    def _has_structured_reference(self, read: ReadRow) -> bool:
        """Return whether a prompt has a list or an object as its `answer`, or in the job's column.

        The other usual names, such as `response`, say that the column is a reply to learn.
        """
        if "chosen" in read.roles:
            return False
        is_named = "completion" in self._as_prompts.columns
        return any(
            isinstance(read.row.fields[name], list | dict)
            for name in self._as_prompts.completion_columns(read.row)
            if name in read.unused and (is_named or normal_name(name) == "answer")
        )

    def _is_header(self, names: Collection[str]) -> bool:
        if self._template:
            return self._template.columns <= set(map(normal_name, names))
        return is_batch_request(names) or self._as_prompts.is_header(names)


def _listed(columns: Iterable[str]) -> str:
    return ", ".join(f"`{name:.40}`" for name in sorted(columns))


def _has_reply(record: Record | None) -> bool:
    chat = record.chosen if isinstance(record, Pair) else record
    if not isinstance(chat, Chat) or not chat.messages:
        return False
    last = chat.messages[-1]
    return last["role"] == "assistant" and bool(last["content"].strip() or last.get("tool_calls"))


def _was_given_empty_reply(read: ReadRow) -> bool:
    """Return whether the row's `messages` end without a reply, so that reading added one."""
    columns = read.roles.get("messages")
    if not columns or read.is_from_leaderboard or "completion" in read.roles:
        return False
    if read.record is None or _has_reply(read.record):
        return False
    turns = conversation(read.row.fields[columns[0]], read.row.where)
    return bool(turns) and turns[-1]["role"] != "assistant"


def _with_whole_texts(items: Iterable[RowOrText]) -> Iterator[Row]:
    """Yield the rows as they are, and the pieces of each plain text file as one row."""
    pieces: list[str] = []
    characters = 0
    for item in items:
        if isinstance(item, Row):
            yield item
            continue
        pieces.append(item.text)
        characters += len(item.text)
        if characters > MAX_ROW_CHARACTERS:
            raise too_large(item.where)
        if item.last:
            yield Row(item.where, {"text": "".join(pieces)})
            pieces = []
            characters = 0
