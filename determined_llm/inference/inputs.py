"""Turns the rows (records) of an input file into requests.

A *batch request* is a row in OpenAI's batch format, which holds a whole HTTP body. For other rows,
the prompt comes from the job's prompt template, or else from the row's *layout*: the columns that
`Layouts` recognizes as a prompt, a chat, raw text or token ids.
"""

import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from determined_llm.config.data import Source
from determined_llm.config.inference import Generation
from determined_llm.data.pictures import written
from determined_llm.data.pictures.read_ahead import with_pictures_read
from determined_llm.data.reading import long_texts
from determined_llm.data.reading.layouts import ID_COLUMN, Layouts
from determined_llm.data.reading.prompts import PromptTemplate
from determined_llm.data.reading.rows import Row, normal_name
from determined_llm.data.reading.sources import open_source
from determined_llm.inference import batch_requests, outputs
from determined_llm.inference.batch_requests import is_batch_request
from determined_llm.inference.readings import AS_RAW_TEXT, UNUSABLE, Reading
from determined_llm.inference.requests import Answer, Prompt, Request
from determined_llm.rendering.messages import Message, as_text, split_reasoning
from determined_llm.rendering.records import Chat, Pair, Text, Tokens
from determined_llm.utils.errors import Outage, UserError

# An input is rejected if this many rows at its beginning are all unusable.
_ROWS_TO_TRY = 100
_ID_COLUMN = re.compile(ID_COLUMN)
_SYSTEM_COLUMNS = ("system", "system_prompt")
_REJECTED_COLUMNS = {"rejected", "non_preferred_output"}


def template_of(settings: Generation) -> PromptTemplate | None:
    """Return `generation.prompt_template` as an object that can be filled, if the job has one."""
    text = settings.prompt_template
    return None if text is None else PromptTemplate(text, "generation.prompt_template")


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
        why_no_pictures: The error for a row with a picture, if the model cannot be given any.
        split: The split to read, if the source has several and names none.
    """

    def __init__(
        self,
        source: Source,
        settings: Generation,
        chat: bool,
        whole_bodies: bool,
        to_score: bool = False,
        check: Callable[[Request], None] | None = None,
        why_no_pictures: str | None = None,
        split: str = "test",
    ) -> None:
        self.opened = open_source(source, "hyperparameters.input", split)
        self._why_no_pictures = why_no_pictures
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
        # These four are learned while the rows are read.
        self._has_pictures = False
        self._holds_batch_requests = False
        self._unused_beside_template: set[str] = set()
        self._has_text_beside_other_columns = False
        if self._template and not to_score:
            _refuse_columns_unused_by_template(source)

    def survey(self, most: int | None = None) -> Reading:
        """Read the whole input, or its first `most` rows, and return how the rows were read.

        Raises UserError if the file cannot be parsed or is empty. Unless it holds batch requests,
        this also raises if its first `_ROWS_TO_TRY` rows are all unusable. Of a whole input, only
        those rows' pictures are read, so a later one may still turn out to be bad.
        """
        reading = Reading(self.opened.source.path)
        first_problem = None
        for number, row in enumerate(itertools.islice(self.rows(), most)):
            request = self.request(number, row, opens=most is not None or number < _ROWS_TO_TRY)
            if number < _ROWS_TO_TRY and is_batch_request(row.fields):
                self._holds_batch_requests = True
            reading.rows += 1
            reading.kinds[self._kind_of(request)] += 1
            reading.pictures += 0 if request.problem else len(request.pictures)
            first_problem = first_problem or request.problem
            reading.first_prompt = reading.first_prompt or request.prompt
            has_reference = request.reference or request.reference_calls is not None
            if not (has_reference or request.problem):
                reading.first_unanswered = reading.first_unanswered or row.where
            if reading.rows == _ROWS_TO_TRY:
                self._refuse_if_unusable(reading, first_problem)
        self._refuse_if_unusable(reading, first_problem)
        self._has_pictures = bool(reading.pictures)
        reading.unused_columns = sorted(self._unused_beside_template | self._layouts.unused_columns)
        job_says_how = self._settings.chat is not None or bool(self.opened.source.columns)
        may_be_prompts = self._chat and self._has_text_beside_other_columns
        reading.is_ambiguous = may_be_prompts and not job_says_how
        return reading

    def requests(self, wanted: Callable[[int], bool]) -> Iterator[Request]:
        """Read the input again, and yield a request for each row whose index is `wanted`."""
        numbered: Iterator[tuple[int, Row]]
        numbered = ((number, row) for number, row in enumerate(self.rows()) if wanted(number))
        if self._has_pictures:  # Threads read those of the next rows.
            numbered, ahead = itertools.tee(numbered)
            rows = with_pictures_read((row for _, row in ahead), self.opened.source.columns)
            numbered = zip((number for number, _ in numbered), rows, strict=True)
        for number, row in numbered:
            yield self.request(number, row)

    def rows(self) -> Iterator[Row]:
        """Read the input again, and yield its rows as they are."""
        return self.opened.rows(self._is_header)

    def request(self, number: int, row: Row, *, opens: bool = True) -> Request:
        """Return the request for one of `rows`. `number` is the row's index.

        Without `opens`, its pictures are not read, and it cannot be answered.
        """
        opens = opens and not self._why_no_pictures
        fields = row.fields if is_batch_request(row.fields) else row.as_saved or row.fields
        request = Request(number, "", self._settings, fields, problem=row.problem)
        try:
            if self._to_score and not row.problem:
                self._fill_for_scoring(request, row, opens)
            elif is_batch_request(row.fields):
                self._fill_from_body(request, row, opens)
            elif not row.problem:
                self._fill_for_answering(request, row, opens)
            has_pictures = request.pictures or (request.rejected and request.rejected.pictures)
            if has_pictures and self._why_no_pictures:
                request.prompt = ""  # Its pictures were not read.
                raise UserError(f"{row.where}: it has a picture, and {self._why_no_pictures}")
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
        except Outage:  # The storage of a picture has failed, which is not the row's fault.
            raise
        except UserError as error:
            request.problem = str(error)
        if request.problem or request.pictures:  # A failed row may be run again from the output.
            request.picture_folder = self._picture_folder(row)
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
        if reading.kinds[UNUSABLE] == reading.rows and not self._holds_batch_requests:
            reason = first_problem or "It is empty."
            raise UserError(f"{reading.path} begins with no usable row. {reason}")

    def _kind_of(self, request: Request) -> str:
        """Return the phrase under which the log counts this row."""
        if request.problem:
            return UNUSABLE
        if request.body:
            return "as batch requests"
        origin = " from the prompt template" if self._template_columns else ""
        if isinstance(request.prompt, Chat):
            return f"as chats{origin}"
        return f"{AS_RAW_TEXT}{origin}" if isinstance(request.prompt, str) else "as tokens"

    def _is_header(self, names: Collection[str]) -> bool:
        """Return whether a table's line with these cells names the columns that we need."""
        if self._template_columns:
            return set(map(normal_name, self._template_columns)) <= set(map(normal_name, names))
        return is_batch_request(names) or self._layouts.is_header(names)

    def _picture_folder(self, row: Row) -> str | None:
        """Return the folder at which the row's relative paths of pictures start, if it has any."""
        if row.problem or not row.file:
            return None
        if written.with_absolute_paths(row, self.opened.source.columns) == row.fields:
            return None
        return row.file.rpartition("/")[0] or "/"

    def _fill_for_answering(self, request: Request, row: Row, opens: bool) -> None:
        """Give the request the row's prompt, and as its reference the reply that the row holds."""
        if self._template:
            prompt, reply = self._read_by_template(row, self._template, opens)
        else:
            prompt, reply = self._read_by_layout(row, opens)
        _, without_reasoning = split_reasoning(reply.get("content") or "")
        request.prompt = prompt
        request.reference = without_reasoning or None
        request.reference_calls = reply.get("tool_calls")

    def _read_by_layout(self, row: Row, opens: bool) -> _PromptAndReply:
        record = self._layouts.record(row, opens=opens)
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
        return _PromptAndReply(self._as_prompt(Chat(turns, record.tools), row.where), reply)

    def _read_by_template(self, row: Row, template: PromptTemplate, opens: bool) -> _PromptAndReply:
        in_template = set(map(normal_name, self._template_columns))
        others = [name for name in row.fields if normal_name(name) not in in_template]
        system_columns = self._system_columns(row, others)
        systems = {as_text(row.fields[name], row.where) for name in system_columns} - {""}
        if len(systems) > 1:
            names = " and ".join(system_columns)
            raise UserError(f"{row.where}: {names} differ. Set `columns.system`.")
        unread = set(others).difference(system_columns, self._layouts.completion_columns(row))
        unread.discard(written.ROOT_COLUMN)
        turn, unused = self._layouts.templated_turn(row, template, unread, opens)
        self._unused_beside_template.update(unused)
        turns = [turn]
        if systems:
            turns.insert(0, {"role": "system", "content": systems.pop()})
        prompt = self._as_prompt(Chat(turns), row.where)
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

    def _fill_for_scoring(self, request: Request, row: Row, opens: bool) -> None:
        """Give the request a whole conversation, and the rejected one if the row is a pair."""
        names = map(normal_name, [*row.fields, *(self.opened.source.columns or ())])
        as_pair = not _REJECTED_COLUMNS.isdisjoint(names)
        record = self._layouts.record(row, as_pair=as_pair, opens=opens)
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

    def _fill_from_body(self, request: Request, row: Row, opens: bool) -> None:
        """Give the request the prompt and the settings of the batch request that its row holds."""
        where = row.where
        request.body = batch_requests.body_in(request.fields, where)
        if self._template_columns:
            raise UserError(f"{where}: a batch request has its own prompt. Remove the template.")
        prompt = batch_requests.prompt_in(row, request.body, opens=opens)
        request.prompt = self._with_system(prompt) if isinstance(prompt, Chat) else prompt
        beside = written.picture_columns(row, (self.opened.source.columns or {}).get("image"))
        if not request.pictures and any(row.fields[name] for name in beside):
            raise UserError(
                f"{where}: the model would not see the picture in `{beside[0]}`. Move it into the "
                "body's messages. If the text stands alone, write `columns: {image: none}`."
            )
        if self._whole_bodies:
            request.body = batch_requests.with_bare_schema(request.body, where)
            overrides = batch_requests.server_overrides(request.body)
        else:
            overrides = batch_requests.local_overrides(request.body, where)
        request.settings = batch_requests.with_overrides(self._settings, overrides, where)

    def _as_prompt(self, chat: Chat, where: str) -> Prompt:
        """Add the job's system prompt. Without `chat`, turn a single message into plain text."""
        chat = self._with_system(chat)
        is_lone_turn = len(chat.messages) == 1 and not chat.tools
        if is_lone_turn and not self._chat:
            if not chat.pictures:
                return str(chat.messages[0]["content"])
            if not self._why_no_pictures:  # That error says more.
                raise UserError(
                    f"{where}: a picture needs a chat, and the prompt would be raw text. Remove "
                    "`generation.chat: false`, or name a model that has a chat template."
                )
        return chat

    def _with_system(self, chat: Chat) -> Chat:
        """Put `generation.system` before a chat that has no system turn."""
        if self._settings.system is None or chat.messages[0]["role"] == "system":
            return chat
        system: Message = {"role": "system", "content": self._settings.system}
        return Chat([system, *chat.messages], chat.tools)


def _refuse_columns_unused_by_template(source: Source) -> None:
    without_effect = set(source.columns or ()) - {"system", "completion", "image"}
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
