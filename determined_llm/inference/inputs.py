"""Input rows to requests, and answers to output rows."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import pydantic

from determined_llm.config.data_settings import Source
from determined_llm.config.inference_settings import Generation
from determined_llm.data.reading import long_texts
from determined_llm.data.reading import turns as messages
from determined_llm.data.reading.columns import refuse_pictures
from determined_llm.data.reading.layouts import ID_COLUMN, Layouts
from determined_llm.data.reading.prompts import PromptTemplate
from determined_llm.data.reading.rows import Row, normal_name
from determined_llm.data.reading.sources import OpenSource, format_of, open_source
from determined_llm.inference import outputs
from determined_llm.inference.cases import Case
from determined_llm.inference.requests import Answer, Prompt, Request
from determined_llm.inference.schemas import grammar_of, read_schema
from determined_llm.rendering.messages import split_reasoning
from determined_llm.rendering.records import Chat, Pair, Text, Tokens
from determined_llm.utils.errors import UserError

_ROWS_TO_TRY = 100
_UNUSABLE = "unusable"
_ID_COLUMN = re.compile(ID_COLUMN)
_SYSTEM_COLUMNS = ("system", "system_prompt")
_URLS = {"/v1/chat/completions": "messages", "/v1/completions": "prompt"}
_SETTINGS = {
    "max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens",
    "temperature": "temperature", "top_p": "top_p", "top_k": "top_k",
    "stop": "stop", "seed": "seed", "chat_template_kwargs": "template_arguments",
    "n": "n", "logprobs": "logprobs", "min_p": "min_p", "repetition_penalty": "repetition_penalty",
}  # fmt: skip
_WITHOUT_EFFECT = {
    "stream": False, "frequency_penalty": 0, "presence_penalty": 0, "top_logprobs": 0,
    "tool_choice": "auto",
}  # fmt: skip
_READ_ELSEWHERE = (
    "model", "messages", "prompt", "tools", "user", "metadata", "store", "response_format",
)  # fmt: skip


def template_of(settings: Generation) -> PromptTemplate | None:
    text = settings.prompt_template
    return None if text is None else PromptTemplate(text, "generation.prompt_template")


def is_batch_request(fields: Collection[str]) -> bool:
    return "custom_id" in fields and "body" in fields


@dataclasses.dataclass
class Reading:
    """How an input's rows were read, for the user to see before any work."""

    path: str
    rows: int = 0
    kinds: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    """How many rows were read in each way."""
    unused_columns: list[str] = dataclasses.field(default_factory=list)
    first_unanswered: str | None = None
    """The place of the first usable row that holds no answer of its own."""
    first_prompt: Prompt | None = None
    is_ambiguous: bool = False
    """Whether `text` may be meant as the prompt of a chat model, and not as text to continue."""

    def describe(self) -> str:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in self.kinds.most_common())
        return f"Read {self.rows:,} row(s) of {self.path}: {kinds}.{self._name_unused()}"

    def _name_unused(self) -> str:
        names = ", ".join(f"`{name:.40}`" for name in self.unused_columns[:20])
        return f" Unused columns: {names}." if names else ""

    def check(self, needs_answers: bool) -> None:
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


def describe_documents(opened: OpenSource, layouts: Layouts, most: int | None) -> str:
    """How an input is read for perplexity, which scores what training would learn."""
    reading = Reading(opened.source.path)
    for row in itertools.islice(opened.rows(layouts.is_header, texts=False), most):
        record = layouts.record(row)
        kind = {Text: "as raw text", Tokens: "as tokens"}.get(type(record), _UNUSABLE)
        if isinstance(record, Chat):
            replies = (turn for turn in record.messages if turn["role"] == "assistant")
            has_reply = any(turn["content"] or turn.get("tool_calls") for turn in replies)
            kind = "as chats, whose replies are scored" if has_reply else "without a reply"
        reading.rows += 1
        reading.kinds[kind] += 1
    reading.unused_columns = sorted(layouts.unused_columns)
    sentences = [reading.describe()] if reading.rows else []
    if reading.unused_columns and reading.kinds["as raw text"]:
        sentences.append(
            "To score answers, give `--column prompt=text --column completion=COLUMN`."
        )
    if files := sum(format_of(path) == "text" for path in opened.paths):
        sentences.append(f"Read {files:,} text file(s) of {reading.path}, each as one document.")
    return " ".join(sentences)


class Input:
    """`chat` says whether a plain prompt is a user's turn. A server gets `whole_bodies`.

    For a reward model, `to_score` leaves the reply in the prompt.
    """

    def __init__(
        self,
        source: Source,
        settings: Generation,
        chat: bool,
        whole_bodies: bool,
        to_score: bool = False,
    ) -> None:
        self.opened = open_source(source, "hyperparameters.input", "test")
        self._settings, self._chat, self._whole_bodies = settings, chat, whole_bodies
        self._template, self._to_score = template_of(settings), to_score
        self._named = self._template.columns if self._template else set()
        self._layouts = Layouts(
            source.columns, False, True, template=self._template if to_score else None
        )
        self._holds_requests = False
        self._unused: set[str] = set()
        self._has_bare_text = False
        if self._template and not to_score:
            self._check_template(source)

    def _check_template(self, source: Source) -> None:
        if unused := sorted(set(source.columns or ()) - {"system", "completion"}):
            raise UserError(
                f"hyperparameters.input.columns.{unused[0]}: it has no effect beside "
                "generation.prompt_template. Remove it, and name the column in the template."
            )

    def survey(self, most: int | None = None) -> Reading:
        """Reads the whole input, so that a broken file or a wrong column fails before any work."""
        reading, first_problem = Reading(self.opened.source.path), None
        for number, row in enumerate(itertools.islice(self._rows(), most)):
            request = self._request(number, row)
            self._holds_requests |= is_batch_request(row.fields) and number < _ROWS_TO_TRY
            reading.rows += 1
            reading.kinds[self._name_kind(request)] += 1
            first_problem = first_problem or request.problem
            reading.first_prompt = reading.first_prompt or request.prompt
            if not (request.reference or request.reference_calls or request.problem):
                reading.first_unanswered = reading.first_unanswered or row.where
            if reading.rows == reading.kinds.get(_UNUSABLE) == _ROWS_TO_TRY:
                self._refuse_unless_requests(first_problem)
        if reading.rows == reading.kinds[_UNUSABLE]:
            self._refuse_unless_requests(first_problem)
        reading.unused_columns = sorted(self._unused | self._layouts.unused_columns)
        is_told = self._settings.chat is not None or bool(self.opened.source.columns)
        reading.is_ambiguous = self._chat and self._has_bare_text and not is_told
        return reading

    def _refuse_unless_requests(self, problem: str | None) -> None:
        if not self._holds_requests:  # Each of those gets a response, however bad it is.
            reason = problem or "It is empty."
            raise UserError(f"{self.opened.source.path} begins with no usable row. {reason}")

    def _name_kind(self, request: Request) -> str:
        if request.problem:
            return _UNUSABLE
        if request.body:
            return "as batch requests"
        filled = " from the prompt template" if self._named else ""
        if isinstance(request.prompt, Chat):
            return f"as chats{filled}"
        return f"as raw text{filled}" if isinstance(request.prompt, str) else "as tokens"

    def requests(self, wanted: Callable[[int], bool]) -> Iterator[Request]:
        return (self._request(n, row) for n, row in enumerate(self._rows()) if wanted(n))

    def _rows(self) -> Iterator[Row]:
        return self.opened.rows(self._is_header)

    def _is_header(self, names: Collection[str]) -> bool:
        if self._named:
            return set(map(normal_name, self._named)) <= set(map(normal_name, names))
        return is_batch_request(names) or self._layouts.is_header(names)

    def _request(self, number: int, row: Row) -> Request:
        fields = row.fields if is_batch_request(row.fields) else row.as_saved or row.fields
        request = Request(number, "", self._settings, fields, problem=row.problem)
        try:
            if self._to_score and not row.problem:
                self._read_to_score(request, row)
            elif is_batch_request(row.fields):
                self._read_body(request, row.where)
            elif not row.problem:
                request.prompt, reply = self._question(row)
                request.reference = split_reasoning(reply.get("content") or "")[1] or None
                request.reference_calls = reply.get("tool_calls")
            is_raw = not (isinstance(request.prompt, Chat) or row.problem)
            if is_raw and "system" in self._settings.model_fields_set:
                raise UserError(
                    f"{row.where}: raw text has no place for `generation.system`. Remove that, or "
                    "give `--column prompt=COLUMN`."
                )
            if not self._whole_bodies:
                _check_length(request.prompt, row.where)
        except UserError as error:
            request.problem = str(error)
        return request

    def _question(self, row: Row) -> tuple[Prompt, messages.Message]:
        """Return the prompt and the row's own reply, which is empty if it has none."""
        if self._template:
            prompt, reference = self._question_by_template(row, self._template)
            return prompt, {"content": reference}
        record = self._layouts.record(row)
        if isinstance(record, Tokens):
            return record.input_ids, {}
        if isinstance(record, Text):
            others = (name for name in map(normal_name, row.fields) if name != "text")
            self._has_bare_text |= not all(map(_ID_COLUMN.fullmatch, others))
            as_turn = Chat([{"role": "user", "content": record.text}])
            return (self._with_system(as_turn) if self._settings.chat else record.text), {}
        turns = list(record.messages) if isinstance(record, Chat) else []
        reply = turns.pop() if turns and turns[-1]["role"] == "assistant" else {}
        if not isinstance(record, Chat) or not any(turn["role"] != "system" for turn in turns):
            raise UserError(f"{row.where}: the row has no prompt.")
        return self._plain(Chat(turns, record.tools)), reply

    def _read_to_score(self, request: Request, row: Row) -> None:
        names = map(normal_name, [*row.fields, *(self.opened.source.columns or ())])
        is_pair = not {"rejected", "non_preferred_output"}.isdisjoint(names)
        record = self._layouts.record(row, as_pair=is_pair)
        if isinstance(record, Pair):
            request.rejected = record.rejected and self._with_system(record.rejected)
            record = record.chosen
        if isinstance(record, Text | Tokens):
            request.prompt = record.text if isinstance(record, Text) else record.input_ids
        elif (
            record and record.messages[-1]["role"] == "assistant" and record.messages[-1]["content"]
        ):
            request.prompt = self._with_system(record)
        else:
            raise UserError(f"{row.where}: a reward model scores a reply, and the row has none.")

    def _with_system(self, chat: Chat) -> Chat:
        if self._settings.system is None or chat.messages[0]["role"] == "system":
            return chat
        return Chat(
            [{"role": "system", "content": self._settings.system}, *chat.messages], chat.tools
        )

    def _question_by_template(
        self, row: Row, template: PromptTemplate
    ) -> tuple[Prompt, str | None]:
        turns = [{"role": "user", "content": template.fill(row)}]
        used = set(map(normal_name, self._named))
        others = [name for name in row.fields if normal_name(name) not in used]
        systems = [name for name in others if normal_name(name) in _SYSTEM_COLUMNS]
        if column := (self.opened.source.columns or {}).get("system"):
            systems = [name for name in row.fields if normal_name(name) == normal_name(column)]
            if not systems:
                raise UserError(f"{row.where}: no column `{column}`, which `columns.system` names.")
        texts = {messages.as_text(row.fields[name], row.where) for name in systems} - {""}
        if len(texts) > 1:
            raise UserError(f"{row.where}: {' and '.join(systems)} differ. Set `columns.system`.")
        turns[:0] = [{"role": "system", "content": text} for text in texts]
        unused = set(others).difference(systems, self._layouts.completion_columns(row))
        self._unused |= unused
        refuse_pictures(row, unused)
        return self._plain(Chat(turns)), self._layouts.completion(row)

    def _plain(self, chat: Chat) -> Prompt:
        chat = self._with_system(chat)
        is_plain = len(chat.messages) == 1 and not chat.tools
        return str(chat.messages[0]["content"]) if is_plain and not self._chat else chat

    def _read_body(self, request: Request, where: str) -> None:
        body = messages.decoded(request.fields["body"], dict, where)
        request.body = body = {key: value for key, value in body.items() if value is not None}
        if self._named:
            raise UserError(f"{where}: a batch request has its own prompt. Remove the template.")
        needed = _URLS.get(str(request.fields.get("url", "/v1/chat/completions")))
        if needed is None:
            raise UserError(f"{where}: `url` must be {' or '.join(_URLS)}.")
        if needed not in body:
            raise UserError(f"{where}: the body has no `{needed}`.")
        if needed == "prompt":
            request.prompt = messages.as_text(body["prompt"], where)
        else:
            turns = messages.conversation(body["messages"], where)
            request.prompt = self._with_system(
                Chat(turns, messages.tools(body.get("tools"), where))
            )
        for key, value in body.items():
            applied = key in _SETTINGS or key in _READ_ELSEWHERE or self._whole_bodies
            if not applied and _WITHOUT_EFFECT.get(key) != value:
                raise UserError(
                    f"{where}: `{key}` cannot be applied here. Remove it, or use a server."
                )
        own = {_SETTINGS[key]: value for key, value in body.items() if key in _SETTINGS}
        if type(count := own.get("logprobs")) is int and (count == 0 or self._whole_bodies):
            own["logprobs"] = True  # Beside a plain prompt, it counts the alternatives to list.
        if "response_format" in body and not self._whole_bodies:
            own["json_schema"] = _schema_in(body["response_format"], where)
        elif "response_format" in body:
            body["response_format"] = _for_server(body["response_format"], where)
        if self._settings.choices:
            raise UserError(f"{where}: a batch request has no `choices`. Remove them from the job.")
        try:
            request.settings = Generation.model_validate(
                self._settings.model_dump(exclude_unset=True) | own
            )
        except pydantic.ValidationError as error:
            found = error.errors()[0]
            raise UserError(f"{where}: {found['loc'][0]}: {found['msg']}.") from None

    def case_of(self, request: Request) -> Case:
        """Return what is known of a row to score before it is answered."""
        return Case(
            answer=None,
            reference=request.reference or "",
            where=request.where,
            reference_calls=request.reference_calls,
            fields=request.fields,
        )

    def output_row(self, answer: Answer, model: str) -> dict[str, Any]:
        fields = answer.request.fields
        if is_batch_request(fields) or (self._holds_requests and not fields):
            return outputs.batch_response(answer, model)
        return outputs.beside(fields, outputs.own_fields(answer))


def _schema_in(wanted: Any, where: str) -> dict[str, Any] | None:
    kind = wanted.get("type") if isinstance(wanted, dict) else None
    if kind in ("text", "json_object"):
        return None if kind == "text" else {"type": "object"}
    named = wanted.get("json_schema") if kind == "json_schema" else None
    if not isinstance(schema := isinstance(named, dict) and named.get("schema"), dict):
        raise UserError(f"{where}: `response_format` needs `json_schema.schema`, or `json_object`.")
    schema = read_schema(schema, f"{where}, `response_format`")
    grammar_of(schema, f"{where}, `response_format`")
    return schema


def _for_server(wanted: Any, where: str) -> Any:
    """A server would take a wrapper in the schema's place for a schema that allows anything."""
    match wanted:
        case {"type": "json_schema", "json_schema": {"schema": dict(given)} as named}:
            schema = read_schema(given, f"{where}, `response_format`")
            return wanted | {"json_schema": named | {"schema": schema}}
    return wanted


def _check_length(prompt: Prompt, where: str) -> None:
    size = len(prompt) if isinstance(prompt, str) else 0
    if isinstance(prompt, Chat):
        size = sum(len(str(value)) for turn in prompt.messages for value in turn.values())
        size += len(str(prompt.tools))
    if size > long_texts.MAX_TOKENIZED_CHARACTERS:
        raise long_texts.too_long_to_tokenize(where)
