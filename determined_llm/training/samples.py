"""Held-out prompts, answered by the model in training: a few to read, and more to score."""

import dataclasses
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from determined_llm.config.job import Generation, Job
from determined_llm.data.encoding import IGNORE, Example, split_pair
from determined_llm.data.prepared import PreparedData
from determined_llm.inference.engines.local import LocalEngine
from determined_llm.inference.metrics import Metrics
from determined_llm.inference.requests import Request
from determined_llm.records.run_folder import SAMPLES_FILE
from determined_llm.runtime.trial import Trial
from determined_llm.utils import files

_SAMPLE_SETTINGS = Generation(max_new_tokens=64)
_TEXT_PROMPT_TOKENS = 24
_SCORED_ROWS = 64


@dataclasses.dataclass
class HeldOut:
    job: Job
    trial: Trial
    data: PreparedData
    tokenizer: PreTrainedTokenizerBase
    model: PreTrainedModel
    splits_weights: bool

    def questions(self, count: int) -> list[tuple[list[int], list[int]]]:
        """Prompts, with the replies that the data holds."""
        part = (self.data.validation or self.data.train)[0].part
        examples = (part[index] for index in range(min(count, len(part))))
        halves = (split_pair(e)[:2] if self.job.task == "dpo" else _last_reply(e) for e in examples)
        return [(prompt.tolist(), reply.tolist()) for prompt, reply in halves]

    def text(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    @torch.compiler.set_stance("force_eager")
    def answer(self, prompts: list[list[int]], settings: Generation) -> list[str]:
        """Collective."""
        ranks, was_training = self.trial.ranks, self.model.training
        requests = [Request(number, prompt, settings) for number, prompt in enumerate(prompts)]
        mine = requests if self.splits_weights else requests[ranks.rank :: ranks.size]
        self.model.eval()
        share = None if self.splits_weights else 1 / ranks.local_size
        batches = LocalEngine(self.model, self.tokenizer, None, share).answers(iter(mine))
        texts = {answer.request.number: answer.text for batch in batches for answer in batch}
        self.model.train(was_training)
        for others in self.trial.allgather(texts):
            texts |= others
        return [texts[number] for number in range(len(prompts))]

    def score(self, metrics: Metrics) -> dict[str, float]:
        """Collective."""
        prompts, replies = zip(
            *self.questions(self.job.evaluation.rows or _SCORED_ROWS), strict=True
        )
        answers = self.answer(list(prompts), self.job.generation)
        scores = metrics(answers, list(map(self.text, replies)))
        return {f"eval_{name}": value for name, value in scores.items()}


def _last_reply(example: Example) -> tuple[np.ndarray, np.ndarray]:
    """Plain text has no prompt, so its opening serves as one."""
    learned = np.flatnonzero(example.labels != IGNORE)
    start = learned[np.flatnonzero(np.diff(learned, prepend=-2) > 1)[-1]]
    start = start or min(_TEXT_PROMPT_TOKENS, len(learned) // 2)
    return example.input_ids[:start], example.input_ids[start : learned[-1] + 1]


class Samples:
    def __init__(self, held_out: HeldOut) -> None:
        self._held_out = held_out
        self._questions = held_out.questions(held_out.job.samples)
        most = _SAMPLE_SETTINGS.max_new_tokens
        self.rows = [
            {"prompt": held_out.text(prompt), "expected": held_out.text(reply[:most])}
            for prompt, reply in self._questions
        ]

    def answer(self, moment: str) -> None:
        """Collective."""
        if self.rows:
            prompts = [prompt for prompt, _ in self._questions]
            texts = self._held_out.answer(prompts, _SAMPLE_SETTINGS)
            for row, text in zip(self.rows, texts, strict=True):
                row[moment] = text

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
                print(f"{name + ':':<10}{shown}", flush=True)
