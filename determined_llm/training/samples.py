"""Generates answers to held-out prompts during training, for display and for scoring.

`Samples` shows a few answers before and after training, and `HeldOut.score` computes metrics on
more. The prompts come from the first validation set, or from the training data if there is none.
"""

import dataclasses
import functools
import itertools
import math
import textwrap
from pathlib import Path
from typing import Any

from determined_llm.config.inference import Generation
from determined_llm.config.job import Job
from determined_llm.data.pictures.thumbnails import Thumbnails
from determined_llm.data.reading.prompts import SavedPrompt
from determined_llm.data.tokens.prepared import PreparedData
from determined_llm.data.tokens.row_kinds import HeldOutQuestion, row_kind
from determined_llm.evaluation.cases import Case
from determined_llm.evaluation.metrics import MetricSet
from determined_llm.inference.episodes import Start, Trajectory
from determined_llm.inference.requests import Request
from determined_llm.inference.settings import with_files_read
from determined_llm.models.loading import ModelSpec
from determined_llm.records.run_folder import SAMPLES_FILE
from determined_llm.rendering.pictures import WRITTEN_MARKER
from determined_llm.rendering.renderer import Renderer
from determined_llm.storage import files
from determined_llm.training.policy import Policy
from determined_llm.utils.console import printable
from determined_llm.utils.errors import UserError

_SAMPLE_SETTINGS = Generation(max_new_tokens=64)
_SCORED_ROWS = 64
_EXPECTED_CHARACTERS = 256
_PROMPT_CHARACTERS = 200
_COLUMNS = 100


class HeldOut:
    """Splits tokenized examples into prompt and reply, and has the model answer the prompts."""

    def __init__(self, job: Job, spec: ModelSpec, data: PreparedData) -> None:
        self._job = job
        self._spec = spec
        self._part = (data.validation or data.train)[0].part
        self._uses_tools = data.uses_tools()

    @functools.cached_property
    def _renderer(self) -> Renderer | None:
        """The chat template's renderer. Plain text has none."""
        return None if self._job.data_task.reads_plain_text else self._spec.renderer()

    def questions(self, count: int) -> list[HeldOutQuestion]:
        """Return the first `count` prompts with their replies, skipping replies labelled bad."""
        kind = row_kind(self._job.rows)
        examples = (self._part[index] for index in range(len(self._part)))
        questions = (kind.question(example, self._spec.tokenizer) for example in examples)
        return list(itertools.islice((each for each in questions if each is not None), count))

    def prompt_text(self, question: HeldOutQuestion) -> str:
        """Return a question's prompt as text, without special tokens, and with `<image>` marks."""
        tokens = question.prompt.input_ids.tolist()
        texts = []
        start = 0
        for item in question.prompt.media:
            texts.append(self._decode(tokens[start : item.start]))
            start = item.end
        return WRITTEN_MARKER.join([*texts, self._decode(tokens[start:])])

    def expected_text(self, question: HeldOutQuestion) -> str:
        """Return the dataset's reply to a question, with any tool calls and without reasoning."""
        if self._renderer is None:
            return self._decode(question.reply)
        return str(self._renderer.parse(question.prompt, question.reply)["content"])

    def _decode(self, tokens: list[int]) -> str:
        return str(self._spec.tokenizer.decode(tokens, skip_special_tokens=True))

    def answer(
        self,
        policy: Policy,
        questions: list[HeldOutQuestion],
        settings: Generation,
        *,
        reads_calls: bool = False,
    ) -> list[Trajectory]:
        """Return the model's answer to each question. All ranks must call it.

        With `reads_calls`, an answer's tool calls are taken out of its text.
        """
        is_chat = self._renderer is not None
        starts = []
        for number, question in enumerate(questions):
            tools = self._tools(question) if reads_calls else None
            request = Request(number, question.prompt, settings, templated=is_chat, tools=tools)
            starts.append(Start(request))
        return [answers[0] for answers in policy.sample_held_out(starts)]

    def score(self, policy: Policy, metrics: MetricSet) -> dict[str, float]:
        """Answer held-out questions, and return the validation metrics of those answers.

        Each key starts with `eval_`. The result has each metric, the bounds of its confidence
        interval (`_low`, `_high`) if they are finite, and three counts: `rows`, `errors` (answers
        that failed or never finished reasoning) and `cut` (answers truncated at the token limit).

        It raises `UserError` if there is no usable question. All ranks must call it.
        """
        questions = self.questions(self._job.evaluation.rows or _SCORED_ROWS)
        if not questions:
            raise UserError(
                "hyperparameters.evaluation.metrics: the first validation set has no reply that is "
                "labelled good to compare with. Add some, or remove it."
            )
        unanswered = [self._case(number, question) for number, question in enumerate(questions)]
        metrics.check_references(unanswered)
        saved = SavedPrompt.of(self._spec.tokenizer)
        settings = with_files_read(self._job.generation, saved)
        answers = self.answer(policy, questions, settings, reads_calls=True)
        cases = [_answered(*pair) for pair in zip(unanswered, answers, strict=True)]

        metrics.labels = saved.labels or ()
        scored = metrics.score_cases(cases)
        scores = scored.as_dict() | {
            "rows": len(cases),
            "errors": sum(case.answer is None for case in cases),
            "cut": sum(case.is_truncated for case in cases),
        }
        for name, score in scored.scores.items():
            if math.isfinite(score.low):
                scores |= {f"{name}_low": score.low, f"{name}_high": score.high}
        return {f"eval_{name}": value for name, value in scores.items()}

    def _case(self, number: int, question: HeldOutQuestion) -> Case:
        # Prepared data has no line numbers, so the prompt's end helps to find the row.
        where = f"held-out row {number + 1} ({self.prompt_text(question)[-80:]!r})"
        if self._renderer is None:
            return Case(None, self.expected_text(question), where)
        reply = self._renderer.read(question.prompt, question.reply, self._tools(question)).message
        calls = question.fields.get("reference_calls", reply.get("tool_calls"))
        return Case(None, reply["content"], where, reference_calls=calls)

    def _tools(self, question: HeldOutQuestion) -> list[Any] | None:
        """Return the tools with which to read replies for calls, or None if the data uses none.

        Most examples hold their tools only as tokens. The list is then empty, and the answer and
        the reference are both read without the tools' schemas.
        """
        return question.fields.get("tools", [] if self._uses_tools else None)


def _answered(case: Case, answer: Trajectory) -> Case:
    """Return a copy of an unanswered case that holds the model's answer."""
    if answer.error:
        return case
    sample = answer.samples[-1]
    return dataclasses.replace(
        case,
        answer=_text_of(answer),
        calls=sample.tool_calls,
        is_truncated=sample.is_truncated,
        has_malformed_call=sample.has_malformed_call or sample.has_unfinished_call,
    )


def _text_of(answer: Trajectory) -> str | None:
    """Return an answer without its reasoning, or None if it failed or never got past reasoning."""
    if answer.error or answer.samples[-1].is_truncated_in_reasoning:
        return None
    return answer.samples[-1].text


class Samples:
    """A few held-out prompts for the user to read, answered before and after training."""

    def __init__(self, held_out: HeldOut, count: int) -> None:
        self._held_out = held_out
        self._questions = held_out.questions(count)
        self._rows: list[dict[str, Any]] = []
        thumbnails = Thumbnails()
        for question in self._questions:
            texts = {
                "prompt": held_out.prompt_text(question),
                "expected": held_out.expected_text(question)[:_EXPECTED_CHARACTERS],
            }
            pictures = [item.picture for item in question.prompt.media]
            self._rows.append({**texts, **thumbnails.field(pictures)})

    def lacks(self, moment: str) -> bool:
        """Return whether the answers for `moment`, "before" or "after" training, are missing."""
        return any(moment not in row for row in self._rows)

    def answer(self, policy: Policy, moment: str) -> None:
        """Generate and store answers for `moment`, "before" or "after". All ranks must call it."""
        if not self._rows:
            return
        answers = self._held_out.answer(policy, self._questions, _SAMPLE_SETTINGS)
        for row, answer in zip(self._rows, answers, strict=True):
            text = _text_of(answer)
            row[moment] = "(generation failed)" if text is None else text

    def restore(self, checkpoint: Path) -> None:
        """Load the "before" answers from a checkpoint, as a resumed run cannot regenerate them."""
        if (path := checkpoint / SAMPLES_FILE).exists():
            for row, stored in zip(self._rows, files.read_json(path), strict=False):
                row["before"] = stored.get("before", "")

    def save(self, folder: Path) -> None:
        """Write the prompts and their answers into `folder`, if there are any."""
        if self._rows:
            files.write_json(folder / SAMPLES_FILE, self._rows)

    def show(self) -> None:
        """Print each prompt's end, both answers, and the reply that the data holds."""
        for row in self._rows:
            print()
            for name in ("prompt", "before", "after", "expected"):
                text = " ".join(row.get(name, "").split())
                if name == "prompt" and len(text) > _PROMPT_CHARACTERS:
                    text = f"…{text[-_PROMPT_CHARACTERS:]}"
                line = f"{name + ':':<10}{printable(text)}"
                print(textwrap.fill(line, _COLUMNS, subsequent_indent=" " * 10), flush=True)
