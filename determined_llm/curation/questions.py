"""Reads the rows whose prompts a model is to answer, for the engine and for the rewards."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from determined_llm.config.inference import Generation
from determined_llm.data.pictures.read_ahead import with_pictures_read
from determined_llm.data.reading.inferred import REPLY_PARTS
from determined_llm.data.reading.layouts import Layouts, ReadRow
from determined_llm.data.reading.matching import USUAL_COLUMNS
from determined_llm.data.reading.rows import Row, normal_name
from determined_llm.data.tokens.method_rows import fields_for_rewards
from determined_llm.inference.inputs import Input, template_of
from determined_llm.inference.requests import Request
from determined_llm.rendering.messages import without_marks
from determined_llm.rendering.records import Chat
from determined_llm.training.rollouts.rewards import StoredRow
from determined_llm.utils.errors import Outage, UserError

# Training would take a column of such a name for a part of the new row, or for a fact about its
# reply. So these columns are not carried over from the input.
_NOT_CARRIED = {
    *USUAL_COLUMNS, *REPLY_PARTS, "label", "margin", "error", "finish_reason", "prompt_tokens",
    "completion_tokens", "reward", "chosen_reward", "rejected_reward",
}  # fmt: skip


class Question(NamedTuple):
    """One input row, read as a prompt. Only `request` is filled in if it has a `problem`."""

    request: Request
    chat: Chat
    """The prompt as turns, even if the model gets it as plain text."""
    for_rewards: StoredRow
    """The row as GRPO gives it to rewards."""
    other_columns: dict[str, Any]
    """The columns that are no part of the prompt or of a reply, such as an id."""


class QuestionReader:
    """Reads the rows of `source` as questions. `settings` is the job's `generation` section."""

    def __init__(self, source: Input, settings: Generation) -> None:
        self.source = source
        columns = source.opened.source.columns
        self._layouts = Layouts(columns, for_prompts=True, template=template_of(settings))

    def questions(self, numbers: Sequence[int]) -> Iterator[Question]:
        """Read the input again, and yield the rows that have these numbers, which must rise."""
        rows = with_pictures_read(self._rows(numbers), self.source.opened.source.columns)
        for number, row in zip(numbers, rows, strict=True):
            yield self.question(number, row)

    def _rows(self, numbers: Iterable[int]) -> Iterator[Row]:
        numbered = enumerate(self.source.rows())
        for wanted in numbers:
            found = next((row for number, row in numbered if number == wanted), None)
            if found is None:
                path = self.source.opened.source.path
                raise UserError(f"{path} has changed while it was read. Run the job again.")
            yield found

    def question(self, number: int, row: Row) -> Question:
        """Return a row as a question. Its request has a `problem` if the row holds no prompt."""
        request = self.source.request(number, row)
        if not request.problem:
            try:
                return self._read(request, row)
            except Outage:
                raise
            except UserError as error:
                request = dataclasses.replace(request, problem=str(error))
        return Question(request, Chat([]), {}, {})

    def _read(self, request: Request, row: Row) -> Question:
        other_columns = {"custom_id": row.fields.get("custom_id")} if request.body else None
        if request.body:  # The row is a request in OpenAI's batch format.
            row = row._replace(fields=request.body)
        read = self._layouts.read(row)
        if isinstance(request.prompt, Chat):
            chat = request.prompt
        elif isinstance(read.record, Chat):  # A model without a chat template gets plain text.
            chat = Chat([{"role": "user", "content": str(request.prompt)}])
        else:
            raise UserError(
                f"{row.where}: plain text and tokens hold no prompt to answer. Name its column, "
                "as in `--column prompt=COLUMN` or `input.columns`."
            )
        with_reply = read.record if isinstance(read.record, Chat) else chat
        for_rewards = fields_for_rewards(row, read, self._layouts, with_reply)
        # Rewards see the job's system prompt too, as the model did.
        for_rewards["turns"] = [without_marks(turn) for turn in chat.messages]
        return Question(request, chat, for_rewards, other_columns or _carried(read))


def _carried(read: ReadRow) -> dict[str, Any]:
    names = [name for name in read.unused if normal_name(name) not in _NOT_CARRIED]
    return {name: read.row.fields[name] for name in names}
