"""Held-out prompts, answered by the model in training: a few to read, and more to score."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from determined_llm.config.inference_settings import Generation
from determined_llm.data.reading.prompts import SavedPrompt
from determined_llm.data.tokens.encoding import IGNORE, split_pair
from determined_llm.data.tokens.prepared import PreparedData
from determined_llm.evaluation.metrics import Metrics
from determined_llm.inference.cases import Calls, Case
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.requests import Answer, Request
from determined_llm.inference.settings import with_files_read
from determined_llm.records.run_folder import SAMPLES_FILE
from determined_llm.rendering.chat import ChatFormat
from determined_llm.rendering.example import Example
from determined_llm.storage import files
from determined_llm.training import call_texts
from determined_llm.utils.console import printable
from determined_llm.utils.errors import UserError

_SAMPLE_SETTINGS = Generation(max_new_tokens=64)
_TEXT_PROMPT_TOKENS = 24
_SCORED_ROWS = 64
_SHOWN_CHARACTERS = 256


class Generated(NamedTuple):
    """One answer of the model in training."""

    text: str | None
    """It has no reasoning, and is None if generation failed."""
    is_cut: bool
    tokens: list[int]

    @classmethod
    def of(cls, answer: Answer) -> "Generated":
        has_failed = answer.error or answer.is_cut_in_reasoning
        return cls(None if has_failed else answer.text, answer.is_cut, answer.tokens or [])


@dataclasses.dataclass
class HeldOut:
    model: InferenceModel
    data: PreparedData
    autocast: Callable[[], contextlib.AbstractContextManager[None]]

    def questions(self, count: int) -> list[tuple[list[int], list[int]]]:
        """Prompts, with the replies that the data holds."""
        part = (self.data.validation or self.data.train)[0].part
        examples = (part[index] for index in range(len(part)))
        good = (each for each in examples if json.loads(each.fields or "{}").get("is_good", True))
        halves = map(self._halves, itertools.islice(good, count))
        return [(prompt.tolist(), reply.tolist()) for prompt, reply in halves]

    def _halves(self, example: Example) -> tuple[np.ndarray, np.ndarray]:
        if self.model.job.rows == "prompts":
            reply = json.loads(str(example.fields))["reference"] or ""
            return example.input_ids, np.array(
                self.model.spec.tokenizer.encode(reply, add_special_tokens=False), int
            )
        return split_pair(example)[:2] if self.model.job.rows == "pairs" else _last_reply(example)

    def text(self, tokens: list[int]) -> str:
        return str(self.model.spec.tokenizer.decode(tokens, skip_special_tokens=True))

    @functools.cached_property
    def _chat(self) -> ChatFormat | None:
        is_text = self.model.job.rows == "text"
        return None if is_text else ChatFormat(self.model.spec.tokenizer, None)

    def expected(self, prompt: list[int], reply: list[int]) -> str:
        """The answer in a reply of the data, without its reasoning."""
        if self._chat is None:
            return self.text(reply)
        return self._chat.reply_format.read(prompt, self._without_end(reply), finished=True)[1]

    def _without_end(self, reply: list[int]) -> list[int]:
        stop_tokens = self._chat.stop_tokens if self._chat else []
        stops = self.model.spec.tokenizer.convert_tokens_to_ids(stop_tokens)
        return reply[:-1] if reply and reply[-1] in stops else reply

    @functools.cached_property
    def _call_tag(self) -> str | None:
        return call_texts.opening_tag(self._chat) if self._chat else None

    def _calls(self, reply: list[int]) -> Calls:
        """Prepared data holds a reply's calls only as tokens, and so does a local answer."""
        text = self.model.spec.tokenizer.decode(self._without_end(reply))
        return call_texts.calls_in(text, self._call_tag)

    @torch.compiler.set_stance("force_eager")
    def answer(self, prompts: list[list[int]], settings: Generation) -> list[Generated]:
        """Return the answer to each prompt. Collective."""
        trial, weights = self.model.trial, self.model.weights
        was_training = weights.training
        requests = [
            Request(number, prompt, settings, templated=self._chat is not None)
            for number, prompt in enumerate(prompts)
        ]
        if not self.model.plan.dims.splits_weights:
            requests = requests[trial.ranks.rank :: trial.ranks.size]
        weights.eval()
        with self.autocast():
            batches = self.model.open_engine().answers(iter(requests))
            texts = {
                answer.request.number: Generated.of(answer)
                for answer in itertools.chain.from_iterable(batches)
            }
        weights.train(was_training)
        for others in trial.allgather(texts):
            texts |= others
        return [texts[number] for number in range(len(prompts))]

    def score(self, metrics: Metrics) -> dict[str, float]:
        """Collective."""
        job = self.model.job
        if not (questions := self.questions(job.evaluation.rows or _SCORED_ROWS)):
            raise UserError(
                "hyperparameters.evaluation.metrics: the first validation set has no reply that is "
                "labelled good to compare with. Add some, or remove it."
            )
        unanswered = [self._case(number, *question) for number, question in enumerate(questions)]
        metrics.check_references(unanswered)
        saved = SavedPrompt.of(self.model.spec.tokenizer)
        prompts = [prompt for prompt, _ in questions]
        answers = self.answer(prompts, with_files_read(job.generation, saved))
        cases = [
            dataclasses.replace(
                case, answer=answer.text, calls=self._calls(answer.tokens), is_cut=answer.is_cut
            )
            for case, answer in zip(unanswered, answers, strict=True)
        ]
        metrics.labels = saved.labels or ()
        scored = metrics.score_cases(cases)
        scores = scored.values() | {
            "rows": len(cases),
            "errors": sum(case.answer is None for case in cases),
            "cut": sum(case.is_cut for case in cases),
        }
        for name, score in scored.scores.items():
            if math.isfinite(score.low):
                scores |= {f"{name}_low": score.low, f"{name}_high": score.high}
        return {f"eval_{name}": value for name, value in scores.items()}

    def _case(self, number: int, prompt: list[int], reply: list[int]) -> Case:
        # Prepared data has no line numbers, so the prompt's end helps to find the row.
        where = f"held-out row {number + 1} ({self.text(prompt)[-80:]!r})"
        return Case(None, self.expected(prompt, reply), where, reference_calls=self._calls(reply))


def _last_reply(example: Example) -> tuple[np.ndarray, np.ndarray]:
    """Plain text has no prompt, so its opening serves as one."""
    learned = np.flatnonzero(example.labels != IGNORE)
    start = learned[np.flatnonzero(np.diff(learned, prepend=-2) > 1)[-1]]
    start = start or min(_TEXT_PROMPT_TOKENS, len(learned) // 2)
    return example.input_ids[:start], example.input_ids[start : learned[-1] + 1]


class Samples:
    def __init__(self, held_out: HeldOut) -> None:
        self._held_out = held_out
        self._questions = held_out.questions(held_out.model.job.samples)
        self.rows = [
            {
                "prompt": held_out.text(prompt),
                "expected": held_out.expected(prompt, reply)[:_SHOWN_CHARACTERS],
            }
            for prompt, reply in self._questions
        ]

    def answer(self, moment: str) -> None:
        """Collective."""
        if self.rows:
            prompts = [prompt for prompt, _ in self._questions]
            answers = self._held_out.answer(prompts, _SAMPLE_SETTINGS)
            for row, answer in zip(self.rows, answers, strict=True):
                row[moment] = "(generation failed)" if answer.text is None else answer.text

    def restore(self, checkpoint: Path) -> None:
        """Take the answers from before training, which a resumed model cannot give."""
        if (path := checkpoint / SAMPLES_FILE).exists():
            for row, stored in zip(self.rows, files.read_json(path), strict=False):
                row["before"] = stored.get("before", "")

    def save(self, folder: Path) -> None:
        if self.rows:
            files.write_json(folder / SAMPLES_FILE, self.rows)

    def show(self) -> None:
        for row in self.rows:
            print()
            for name in ("prompt", "before", "after", "expected"):
                text = " ".join(row.get(name, "").split())
                shown = f"…{text[-200:]}" if name == "prompt" and len(text) > 200 else text
                print(f"{name + ':':<10}{printable(shown)}", flush=True)
