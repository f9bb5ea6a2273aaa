"""A request in progress. It has a row for each of its samples, or for each tree of its choices."""

import dataclasses
import math
from typing import TYPE_CHECKING

import numpy as np

from determined_llm.inference.engines.finite import NOT_FINITE
from determined_llm.inference.engines.local.choices import Tree
from determined_llm.inference.engines.local.codec import Codec
from determined_llm.inference.engines.local.kv_cache import Context
from determined_llm.inference.engines.local.sampling import Draw, random_key
from determined_llm.inference.requests import Answer, Request
from determined_llm.rendering.chat import ChatFormat

if TYPE_CHECKING:
    from llguidance import LLMatcher


@dataclasses.dataclass(eq=False)
class Question:
    request: Request
    prompt: list[int]
    chat: ChatFormat | None
    codec: Codec
    rows: "list[Row]" = dataclasses.field(default_factory=list)
    has_failed: bool = False

    def __post_init__(self) -> None:
        self.end_tokens = self.codec.end_tokens(self.request.settings.stop, self.chat)

    def add_samples(self, matcher: "LLMatcher | None") -> None:
        settings = self.request.settings
        end = min(len(self.prompt) + settings.max_new_tokens, self.codec.limit)
        for sample in range(settings.n):
            row = Row(list(self.prompt), end, question=self)
            row.key = random_key(self.request.row_seed, sample)
            row.seen = np.unique(self.prompt) if settings.repetition_penalty != 1 else None
            row.matcher = matcher and matcher.deep_copy()
            self.rows.append(row)

    def add_trees(self, trees: list[Tree]) -> None:
        for tree in trees:
            tokens = self.prompt + tree.tokens
            self.rows.append(Row(tokens, len(tokens), tree, question=self))

    def fail(self, problem: str) -> Answer | None:
        """Return the answer, unless another of its rows has failed before."""
        is_first, self.has_failed = not self.has_failed, True
        return Answer(self.request, error=f"{self.request.where}: {problem}") if is_first else None

    def answer(self) -> Answer | None:
        """Once all its rows have ended."""
        samples = [row.answer for row in self.rows if row.answer]
        if self.has_failed or len(samples) < len(self.rows):
            return None
        rows, self.rows = self.rows, []  # They refer to each other, which would keep their memory.
        if rows[0].tree:
            return self._likeliest(np.concatenate([row.scores for row in rows]))
        if len(samples) == 1:
            return samples[0]
        tokens = sum(sample.completion_tokens for sample in samples)
        return dataclasses.replace(samples[0], samples=samples, completion_tokens=tokens)

    def _likeliest(self, scores: np.ndarray) -> Answer:
        choices, best = self.request.choices, int(scores.argmax())
        if not np.isfinite(scores[best]):
            return Answer(self.request, error=f"{self.request.where}: {NOT_FINITE}")
        shares = np.exp(scores - np.logaddexp.reduce(scores)).tolist()
        tokens = self.codec.choice_tokens(choices, self.chat)[best]
        return Answer(
            self.request,
            choices[best],
            prompt_tokens=len(self.prompt),
            completion_tokens=len(tokens),
            tokens=tokens,
            logprob=float(scores[best]) if self.request.settings.logprobs else None,
            probabilities=dict(zip(choices, shares, strict=True)),
        )


@dataclasses.dataclass(eq=False, kw_only=True)
class Row(Context):
    question: Question
    key: int = 0
    seen: np.ndarray | None = None
    matcher: "LLMatcher | None" = None
    logprobs: list[float] = dataclasses.field(default_factory=list)
    entropy: float = 0.0
    scores: list[float] = dataclasses.field(default_factory=list)
    """The log-probabilities of its tree's choices."""
    answer: Answer | None = None
    problem: str | None = None
    """Why it cannot go on."""

    def set_aside(self) -> None:
        """It keeps its tokens, and loses its place in a cache."""
        self.known, self.blocks, self.slot, self.borrowed, self.twin = 0, [], 0, None, None

    def draw(self) -> Draw:
        question, allowed = self.question, self.matcher.compute_bitmask() if self.matcher else None
        step = len(self.tokens) - len(question.prompt)
        return Draw(question.request.settings, self.key, step, self.seen, allowed)

    def advance(self, token: int, logprob: float) -> None:
        """Sets `answer` if the token ends the row."""
        question, request = self.question, self.question.request
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if self.seen is not None:
            self.seen = np.append(self.seen, token)
        if self.matcher:
            self.matcher.consume_token(token)
        is_end = token in question.end_tokens
        stopped = is_end or self._has_stop_text()
        if not stopped and len(self.tokens) < self.end:
            if request.listener:
                request.listener(*self._read(is_end=False))
            return
        reasoning, text = self._read(is_end)
        stops = request.settings.stop
        text = text[: min((text.find(stop) for stop in stops if stop in text), default=None)]
        new = self.tokens[len(question.prompt) :]
        self.answer = Answer(
            request,
            text,
            finish_reason="stop" if stopped else "length",
            prompt_tokens=len(question.prompt),
            completion_tokens=len(new),
            tokens=new,
            reasoning=reasoning,
            entropy=self.entropy,
        )
        if request.settings.logprobs:
            texts = question.codec.tokenizer.batch_decode([[token] for token in new])
            self.answer.token_logprobs = list(zip(texts, self.logprobs, strict=True))
            self.answer.logprob = math.fsum(self.logprobs)

    def _has_stop_text(self) -> bool:
        if not (stops := self.question.request.settings.stop):
            return False
        new = self.tokens[len(self.question.prompt) :]
        tail = self.question.codec.text(new[-max(len(stop.encode()) for stop in stops) - 1 :])
        if not any(stop in tail for stop in stops):
            return False
        _, answer = self._read(is_end=False)  # In the reasoning, it ends nothing.
        return any(stop in answer for stop in stops)

    def _read(self, is_end: bool) -> tuple[str | None, str]:
        question = self.question
        said = self.tokens[len(question.prompt) : -1 if is_end else None]
        return question.codec.read(question.prompt, said, question.chat, finished=is_end)
