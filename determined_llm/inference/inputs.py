"""Turns the rows (records) of an input file into requests, and reports how they were read.

A *batch request* is a row in OpenAI's batch format, which holds a whole HTTP body. For other rows,
the prompt comes from the job's prompt template, or else from the row's *layout*: the columns that
`Layouts` recognizes as a prompt, a chat, raw text or token ids.
"""

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from determined_llm.config.data import Source
from determined_llm.config.inference import Generation
from determined_llm.data.reading import long_texts
from determined_llm.data.reading.columns import refuse_pictures
from determined_llm.data.reading.formats import format_of
from determined_llm.data.reading.layouts import ID_COLUMN, Layouts
from determined_llm.data.reading.prompts import PromptTemplate
from determined_llm.data.reading.rows import Row, normal_name
from determined_llm.data.reading.sources import OpenSource, open_source
from determined_llm.inference import batch_requests, outputs
from determined_llm.inference.batch_requests import is_batch_request
from determined_llm.inference.requests import Answer, Prompt, Request
from determined_llm.rendering.messages import Message, as_text, split_reasoning
from determined_llm.rendering.records import Chat, Pair, Record, Text, Tokens
from determined_llm.utils.errors import UserError

# An input is rejected if this many rows at its beginning are all unusable.
_ROWS_TO_TRY = 100
_MOST_COLUMNS_NAMED = 20
_UNUSABLE = "unusable"
_AS_RAW_TEXT = "as raw text"
_ID_COLUMN = re.compile(ID_COLUMN)
_SYSTEM_COLUMNS = ("system", "system_prompt")
_REJECTED_COLUMNS = {"rejected", "non_preferred_output"}


def template_of(settings: Generation) -> PromptTemplate | None:
    """Return `generation.prompt_template` as an object that can be filled, if the job has one."""
    text = settings.prompt_template
    return None if text is None else PromptTemplate(text, "generation.prompt_template")


@dataclasses.dataclass
class Reading:
    """How an input's rows were read, for the user to see before any work."""

    path: str
    rows: int = 0
    kinds: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    """How many rows were read in each way. The keys are phrases such as "as chats"."""
    unused_columns: list[str] = dataclasses.field(default_factory=list)
    first_unanswered: str | None = None
    """The file and line of the first usable row that holds no answer to compare with."""
    first_prompt: Prompt | None = None
    is_ambiguous: bool = False
    """Whether `text` may be meant as the prompt of a chat model, and not as text to continue."""

    def describe(self) -> str:
        """Return a line for the log, with the rows of each kind and the unused columns."""
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in self.kinds.most_common())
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
        reading.kinds[_kind_of_document(layouts.record(row))] += 1
    reading.unused_columns = sorted(layouts.unused_columns)
    sentences = [reading.describe()] if reading.rows else []
    if reading.unused_columns and reading.kinds[_AS_RAW_TEXT]:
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
        return _AS_RAW_TEXT
    if isinstance(record, Tokens):
        return "as tokens"
    if not isinstance(record, Chat):
        return _UNUSABLE
    replies = [turn for turn in record.messages if turn["role"] == "assistant"]
    has_reply = any(turn["content"] or turn.get("tool_calls") for turn in replies)
    return "as chats, whose replies are scored" if has_reply else "without a reply"


class _PromptAndReply(NamedTuple):
    prompt: Prompt
    reply: Mapping[str, Any]
    """The row's own reply, with `content` and `tool_calls`. It is empty if the row has none."""


class Input:
    """An input file, whose rows become requests.

    An invalid row still becomes a request, with the error message in `Request.problem`.

    Args:
        source: The file and its columns.
        settings: The job's `generation` section.
        chat: Whether a plain prompt is sent as a user message, and not as text to continue.
        whole_bodies: Whether a server answers. The body of a batch request is then passed on with
            all its keys, and checking a prompt's length is left to the server.
        to_score: Whether a reward model answers. A row's reply then stays in the prompt.
        check: A further check of each usable request, which raises UserError for an invalid one.
    """

    def __init__(
        self,
        source: Source,
        settings: Generation,
        chat: bool,
        whole_bodies: bool,
        to_score: bool = False,
        check: Callable[[Request], None] | None = None,
    ) -> None:
        self.opened = open_source(source, "hyperparameters.input", "test")
        self._settings = settings
        self._chat = chat
        self._whole_bodies = whole_bodies
        self._to_score = to_score
        self._check = check
        self._template = template_of(settings)
        self._template_columns = self._template.columns if self._template else set()
        self._layouts = Layouts(
            source.columns, for_prompts=True, template=self._template if to_score else None
        )
        # These three are learned while the rows are read.
        self._holds_batch_requests = False
        self._unused_beside_template: set[str] = set()
        self._has_text_beside_other_columns = False
        if self._template and not to_score:
            _refuse_columns_unused_by_template(source)

    def survey(self, most: int | None = None) -> Reading:
        """Read the whole input, or its first `most` rows, and return how the rows were read.

        Raises UserError if the file cannot be parsed or is empty. Unless it holds batch requests,
        this also raises if its first `_ROWS_TO_TRY` rows are all unusable.
        """
        reading = Reading(self.opened.source.path)
        first_problem = None
        for number, row in enumerate(itertools.islice(self.rows(), most)):
            request = self.request(number, row)
            if number < _ROWS_TO_TRY and is_batch_request(row.fields):
                self._holds_batch_requests = True
            reading.rows += 1
            reading.kinds[self._kind_of(request)] += 1
            first_problem = first_problem or request.problem
            reading.first_prompt = reading.first_prompt or request.prompt
            has_reference = request.reference or request.reference_calls is not None
            if not (has_reference or request.problem):
                reading.first_unanswered = reading.first_unanswered or row.where
            if reading.rows == _ROWS_TO_TRY:
                self._refuse_if_unusable(reading, first_problem)
        self._refuse_if_unusable(reading, first_problem)
        reading.unused_columns = sorted(self._unused_beside_template | self._layouts.unused_columns)
        job_says_how = self._settings.chat is not None or bool(self.opened.source.columns)
        may_be_prompts = self._chat and self._has_text_beside_other_columns
        reading.is_ambiguous = may_be_prompts and not job_says_how
        return reading

    def requests(self, wanted: Callable[[int], bool]) -> Iterator[Request]:
        """Read the input again, and yield a request for each row whose index is `wanted`."""
        for number, row in enumerate(self.rows()):
            if wanted(number):
                yield self.request(number, row)

    def rows(self) -> Iterator[Row]:
        """Read the input again, and yield its rows as they are."""
        return self.opened.rows(self._is_header)

    def request(self, number: int, row: Row) -> Request:
        """Return the request for one of `rows`. `number` is the row's index."""
        fields = row.fields if is_batch_request(row.fields) else row.as_saved or row.fields
        request = Request(number, "", self._settings, fields, problem=row.problem)
        try:
            if self._to_score and not row.problem:
                self._fill_for_scoring(request, row)
            elif is_batch_request(row.fields):
                self._fill_from_body(request, row.where)
            elif not row.problem:
                self._fill_for_answering(request, row)
            is_raw = not isinstance(request.prompt, Chat) and not row.problem
            if is_raw and "system" in self._settings.model_fields_set:
                raise UserError(
                    f"{row.where}: raw text has no place for `generation.system`. Remove that, or "
                    "give `--column prompt=COLUMN`."
                )
            if not self._whole_bodies:
                refuse_huge(request.prompt, row.where)
            if self._check and not request.problem:
                self._check(request)
        except UserError as error:
            request.problem = str(error)
        return request

    def output_row(self, answer: Answer, model: str) -> dict[str, Any]:
        """Return the row to write for an answer. `model` is the name that a batch response gives.

        Call `survey` first, so that an unreadable line among batch requests gets a response too.
        """
        fields = answer.request.fields
        if is_batch_request(fields) or (self._holds_batch_requests and not fields):
            return outputs.batch_response(answer, model)
        return outputs.beside(fields, outputs.own_fields(answer))

    def _refuse_if_unusable(self, reading: Reading, first_problem: str | None) -> None:
        # Never reject a file of batch requests. Each invalid request gets an error response.
        if reading.kinds[_UNUSABLE] == reading.rows and not self._holds_batch_requests:
            reason = first_problem or "It is empty."
            raise UserError(f"{reading.path} begins with no usable row. {reason}")

    def _kind_of(self, request: Request) -> str:
        """Return the phrase under which the log counts this row."""
        if request.problem:
            return _UNUSABLE
        if request.body:
            return "as batch requests"
        origin = " from the prompt template" if self._template_columns else ""
        if isinstance(request.prompt, Chat):
            return f"as chats{origin}"
        return f"{_AS_RAW_TEXT}{origin}" if isinstance(request.prompt, str) else "as tokens"

    def _is_header(self, names: Collection[str]) -> bool:
        """Return whether a table's line with these cells names the columns that we need."""
        if self._template_columns:
            return set(map(normal_name, self._template_columns)) <= set(map(normal_name, names))
        return is_batch_request(names) or self._layouts.is_header(names)

    def _fill_for_answering(self, request: Request, row: Row) -> None:
        """Give the request the row's prompt, and as its reference the reply that the row holds."""
        if self._template:
            prompt, reply = self._read_by_template(row, self._template)
        else:
            prompt, reply = self._read_by_layout(row)
        _, without_reasoning = split_reasoning(reply.get("content") or "")
        request.prompt = prompt
        request.reference = without_reasoning or None
        request.reference_calls = reply.get("tool_calls")

    def _read_by_layout(self, row: Row) -> _PromptAndReply:
        record = self._layouts.record(row)
        if isinstance(record, Tokens):
            return _PromptAndReply(record.input_ids, {})
        if isinstance(record, Text):
            others = [name for name in map(normal_name, row.fields) if name != "text"]
            if not all(_ID_COLUMN.fullmatch(name) for name in others):
                self._has_text_beside_other_columns = True
            if self._settings.chat:
                as_turn = Chat([{"role": "user", "content": record.text}])
                return _PromptAndReply(self._with_system(as_turn), {})
            return _PromptAndReply(record.text, {})

        turns = list(record.messages) if isinstance(record, Chat) else []
        reply: Mapping[str, Any] = {}
        if turns and turns[-1]["role"] == "assistant":
            reply = turns.pop()
        if not isinstance(record, Chat) or all(turn["role"] == "system" for turn in turns):
            raise UserError(f"{row.where}: the row has no prompt.")
        return _PromptAndReply(self._as_prompt(Chat(turns, record.tools)), reply)

    def _read_by_template(self, row: Row, template: PromptTemplate) -> _PromptAndReply:
        turns: list[Message] = [{"role": "user", "content": template.fill(row)}]
        in_template = set(map(normal_name, self._template_columns))
        others = [name for name in row.fields if normal_name(name) not in in_template]
        system_columns = self._system_columns(row, others)
        systems = {as_text(row.fields[name], row.where) for name in system_columns} - {""}
        if len(systems) > 1:
            names = " and ".join(system_columns)
            raise UserError(f"{row.where}: {names} differ. Set `columns.system`.")
        if systems:
            turns.insert(0, {"role": "system", "content": systems.pop()})
        unused = set(others).difference(system_columns, self._layouts.completion_columns(row))
        self._unused_beside_template |= unused
        refuse_pictures(row, unused)
        prompt = self._as_prompt(Chat(turns))
        return _PromptAndReply(prompt, {"content": self._layouts.completion(row)})

    def _system_columns(self, row: Row, outside_template: list[str]) -> list[str]:
        """Return the column that the job names for the system turn, or those with a usual name."""
        named = (self.opened.source.columns or {}).get("system")
        if not named:
            return [name for name in outside_template if normal_name(name) in _SYSTEM_COLUMNS]
        found = [name for name in row.fields if normal_name(name) == normal_name(named)]
        if not found:
            raise UserError(f"{row.where}: no column `{named}`, which `columns.system` names.")
        return found

    def _fill_for_scoring(self, request: Request, row: Row) -> None:
        """Give the request a whole conversation, and the rejected one if the row is a pair."""
        names = map(normal_name, [*row.fields, *(self.opened.source.columns or ())])
        record = self._layouts.record(row, as_pair=not _REJECTED_COLUMNS.isdisjoint(names))
        if isinstance(record, Pair):
            request.rejected = self._with_system(record.rejected) if record.rejected else None
            record = record.chosen
        if isinstance(record, Text):
            request.prompt = record.text
        elif isinstance(record, Tokens):
            request.prompt = record.input_ids
        elif record and _ends_with_reply(record):
            request.prompt = self._with_system(record)
        else:
            raise UserError(f"{row.where}: a reward model scores a reply, and the row has none.")

    def _fill_from_body(self, request: Request, where: str) -> None:
        """Give the request the prompt and the settings of the batch request that its row holds."""
        request.body = batch_requests.body_in(request.fields, where)
        if self._template_columns:
            raise UserError(f"{where}: a batch request has its own prompt. Remove the template.")
        prompt = batch_requests.prompt_in(request.fields, request.body, where)
        request.prompt = self._with_system(prompt) if isinstance(prompt, Chat) else prompt
        if self._whole_bodies:
            request.body = batch_requests.with_bare_schema(request.body, where)
            overrides = batch_requests.server_overrides(request.body)
        else:
            overrides = batch_requests.local_overrides(request.body, where)
        request.settings = batch_requests.with_overrides(self._settings, overrides, where)

    def _as_prompt(self, chat: Chat) -> Prompt:
        """Add the job's system prompt. Without `chat`, turn a single message into plain text."""
        chat = self._with_system(chat)
        is_lone_turn = len(chat.messages) == 1 and not chat.tools
        if is_lone_turn and not self._chat:
            return str(chat.messages[0]["content"])
        return chat

    def _with_system(self, chat: Chat) -> Chat:
        """Put `generation.system` before a chat that has no system turn."""
        if self._settings.system is None or chat.messages[0]["role"] == "system":
            return chat
        system: Message = {"role": "system", "content": self._settings.system}
        return Chat([system, *chat.messages], chat.tools)


def _refuse_columns_unused_by_template(source: Source) -> None:
    without_effect = set(source.columns or ()) - {"system", "completion"}
    if without_effect:
        raise UserError(
            f"hyperparameters.input.columns.{min(without_effect)}: it has no effect beside "
            "generation.prompt_template. Remove it, and name the column in the template."
        )


def _ends_with_reply(chat: Chat) -> bool:
    last = chat.messages[-1]
    return last["role"] == "assistant" and bool(last["content"])


def refuse_huge(prompt: Prompt, where: str) -> None:
    """Raise UserError for a prompt that is too long even to tokenize."""
    characters = 0
    if isinstance(prompt, str):
        characters = len(prompt)
    elif isinstance(prompt, Chat):
        characters = len(str(prompt.tools))
        for turn in prompt.messages:
            characters += sum(len(str(value)) for value in turn.values())
    if characters > long_texts.MAX_TOKENIZED_CHARACTERS:
        raise long_texts.too_long_to_tokenize(where)
