"""Input rows to requests, and answers to output rows."""

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import pydantic

from determined_llm.config.data_settings import Source
from determined_llm.config.inference_settings import Generation
from determined_llm.data import long_texts, messages
from determined_llm.data.layouts import ID_COLUMN, Chat, Layouts, Text, Tokens, normal_name
from determined_llm.data.rows import Row
from determined_llm.data.sources import OpenSource, format_of, open_source
from determined_llm.inference.requests import Answer, Prompt, Request
from determined_llm.utils.errors import UserError, near_match

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_ROWS_TO_TRY = 100
_UNUSABLE = "unusable"
_ID_COLUMN = re.compile(ID_COLUMN)
_OWN_FIELDS = ("completion", "finish_reason", "prompt_tokens", "completion_tokens", "error")
_SYSTEM_COLUMNS = ("system", "system_prompt")
_URLS = {"/v1/chat/completions": "messages", "/v1/completions": "prompt"}
_SETTINGS = {
    "max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens",
    "temperature": "temperature", "top_p": "top_p", "top_k": "top_k",
    "stop": "stop", "seed": "seed", "chat_template_kwargs": "template_arguments",
}  # fmt: skip
_WITHOUT_EFFECT = {
    "n": 1, "stream": False, "frequency_penalty": 0, "presence_penalty": 0, "logprobs": False,
    "tool_choice": "auto",
}  # fmt: skip
_READ_ELSEWHERE = ("model", "messages", "prompt", "tools", "user", "metadata", "store")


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


def describe_documents(opened: OpenSource, most: int | None) -> str:
    """How an input is read for perplexity, which scores what training would learn."""
    layouts, reading = (
        Layouts(opened.source.columns, prefer_text=False),
        Reading(opened.source.path),
    )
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
    """`chat` says whether a plain prompt is a user's turn. A server gets `whole_bodies`."""

    def __init__(
        self, source: Source, settings: Generation, chat: bool, whole_bodies: bool
    ) -> None:
        self.opened = open_source(source, "hyperparameters.input", "test")
        self._settings, self._chat, self._whole_bodies = settings, chat, whole_bodies
        self._layouts = Layouts(source.columns, prefer_text=False, for_prompts=True)
        self._named = set(filter(None, _PLACEHOLDER.findall(settings.prompt_template or "")))
        self._holds_requests = False
        self._unused: set[str] = set()
        self._has_bare_text = False
        if settings.prompt_template is not None:
            self._check_template(source)

    def _check_template(self, source: Source) -> None:
        if not self._named:
            raise UserError(
                "hyperparameters.generation.prompt_template: it names no column. Write {column}."
            )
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
            if request.reference is None and not request.problem:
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
            if is_batch_request(row.fields):
                self._read_body(request, row.where)
            elif not row.problem:
                request.prompt, reference = self._question(row)
                request.reference = messages.split_reasoning(reference or "")[1] or None
            if not self._whole_bodies:
                _check_length(request.prompt, row.where)
        except UserError as error:
            request.problem = str(error)
        return request

    def _question(self, row: Row) -> tuple[Prompt, str | None]:
        if self._named:
            return self._question_by_template(row)
        record = self._layouts.record(row)
        if isinstance(record, Tokens):
            return record.input_ids, None
        if isinstance(record, Text):
            others = (name for name in map(normal_name, row.fields) if name != "text")
            self._has_bare_text |= not all(map(_ID_COLUMN.fullmatch, others))
            as_turn = Chat([{"role": "user", "content": record.text}])
            return (as_turn if self._settings.chat else record.text), None
        turns = list(record.messages) if isinstance(record, Chat) else []
        reference = turns.pop()["content"] if turns and turns[-1]["role"] == "assistant" else None
        if not isinstance(record, Chat) or not any(turn["role"] != "system" for turn in turns):
            raise UserError(f"{row.where}: the row has no prompt.")
        return self._plain(Chat(turns, record.tools)), reference

    def _question_by_template(self, row: Row) -> tuple[Prompt, str | None]:
        turns = [{"role": "user", "content": self._filled(row)}]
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
        for name in set(others).difference(systems, self._unused):
            if self._layouts.completion(Row(row.where, {name: ""})) is None:
                self._unused.add(name)
        return self._plain(Chat(turns)), self._layouts.completion(row)

    def _plain(self, chat: Chat) -> Prompt:
        is_plain = len(chat.messages) == 1 and not chat.tools
        return str(chat.messages[0]["content"]) if is_plain and not self._chat else chat

    def _filled(self, row: Row) -> str:
        cells = {normal_name(name): value for name, value in row.fields.items()} | row.fields

        def fill(found: re.Match[str]) -> str:
            if found[1] is None:
                return found[0][0]
            name = found[1] if found[1] in cells else normal_name(found[1])
            if name not in cells:
                hint = near_match(found[1], row.fields)
                raise UserError(f"{row.where}: no column `{found[1]}` for the template.{hint}")
            return messages.as_text(cells[name], row.where)

        return _PLACEHOLDER.sub(fill, str(self._settings.prompt_template))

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
            request.prompt = Chat(turns, messages.tools(body.get("tools"), where))
        for key, value in body.items():
            applied = key in _SETTINGS or key in _READ_ELSEWHERE or self._whole_bodies
            if not applied and _WITHOUT_EFFECT.get(key) != value:
                raise UserError(
                    f"{where}: `{key}` cannot be applied here. Remove it, or use a server."
                )
        own = {_SETTINGS[key]: value for key, value in body.items() if key in _SETTINGS}
        try:
            request.settings = Generation.model_validate(
                self._settings.model_dump(exclude_unset=True) | own
            )
        except pydantic.ValidationError as error:
            found = error.errors()[0]
            raise UserError(f"{where}: {found['loc'][0]}: {found['msg']}.") from None

    def output_row(self, answer: Answer, model: str) -> dict[str, Any]:
        fields = answer.request.fields
        if is_batch_request(fields) or (self._holds_requests and not fields):
            return _batch_response(answer, model)
        own: dict[str, Any] = {"error": answer.error}
        if not answer.error:
            own = _list_extras(answer) | {
                "completion": answer.text,
                "finish_reason": answer.finish_reason,
                "prompt_tokens": answer.prompt_tokens,
                "completion_tokens": answer.completion_tokens,
            }
        row = {}
        for name, value in fields.items():
            if name in _OWN_FIELDS or name in own:
                while name in fields:
                    name = f"input_{name}"
            row[name] = _replace_nan(value)
        return row | own


def _check_length(prompt: Prompt, where: str) -> None:
    size = len(prompt) if isinstance(prompt, str) else 0
    if isinstance(prompt, Chat):
        size = sum(len(str(value)) for turn in prompt.messages for value in turn.values())
        size += len(str(prompt.tools))
    if size > long_texts.MAX_TOKENIZED_CHARACTERS:
        raise long_texts.too_long_to_tokenize(where)


def _replace_nan(value: object) -> object:
    """Parquet may hold NaN, and JSON may not."""
    if isinstance(value, dict):
        return {key: _replace_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_replace_nan, value))
    return None if isinstance(value, float) and math.isnan(value) else value


def _list_extras(answer: Answer) -> dict[str, Any]:
    """What only some answers have."""
    extras = {"reasoning": answer.reasoning, "tool_calls": answer.tool_calls or None}
    return {name: value for name, value in extras.items() if value is not None}


def _batch_response(answer: Answer, model: str) -> dict[str, Any]:
    request = answer.request
    row = {"id": f"batch_req_{request.number}", "custom_id": request.fields.get("custom_id")}
    response = {"status_code": answer.status or 200, "request_id": f"req_{request.number}"}
    if answer.error:
        return row | {
            "response": response | {"body": answer.raw} if answer.status else None,
            "error": {"code": "invalid_request", "message": answer.error},
        }
    choice: dict[str, Any] = {"index": 0, "finish_reason": answer.finish_reason}
    is_chat = isinstance(request.prompt, Chat)
    choice |= (
        {"message": {"role": "assistant", "content": answer.text} | _list_extras(answer)}
        if is_chat
        else {"text": answer.text}
    )
    body = answer.raw or {
        "id": f"cmpl-{request.number}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": 0,  # So that a resumed job's output equals an unbroken one's.
        "model": model,
        "choices": [choice],
        "usage": {
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": answer.completion_tokens,
            "total_tokens": answer.prompt_tokens + answer.completion_tokens,
        },
    }
    return row | {"response": response | {"body": body}, "error": None}
