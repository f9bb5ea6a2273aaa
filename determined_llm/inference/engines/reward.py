"""The engine of a reward model, whose answer to a conversation is a score."""

import collections

import numpy as np
import torch

from determined_llm.config.engines import EngineConfig
from determined_llm.forward import score
from determined_llm.forward.flat import max_reuse_of
from determined_llm.forward.padded import PaddedForward
from determined_llm.forward.prefixes import RowSize
from determined_llm.inference.engines import Optimization
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.requests import NOT_FINITE, Answer, Prompt, Request
from determined_llm.inference.scoring_pass import open_scoring_pass
from determined_llm.models.configs import position_limit
from determined_llm.rendering.example import Example
from determined_llm.rendering.records import Chat
from determined_llm.utils.errors import UserError

_REQUESTS_IN_A_PASS = 64
_LIMIT_IF_NONE_IS_STATED = 2**17


class ScoreEngine:
    """An `Engine` that scores the oldest requests in one forward pass at each poll."""

    def __init__(self, settings: EngineConfig, model: InferenceModel) -> None:
        weights = model.weights
        self._renderer = model.spec.renderer()
        self._pad_token = weights.config.get_text_config().pad_token_id
        self._position_limit = position_limit(weights.config) or _LIMIT_IF_NONE_IS_STATED
        self._max_requests = settings.batch_size or _REQUESTS_IN_A_PASS
        self._max_tokens = model.plan.batch.max_tokens
        self._submitted: collections.deque[Request] = collections.deque()

        self._forward, why_padded = open_scoring_pass(model, self._position_limit)
        self._max_reuse = max_reuse_of(self._forward)
        taken = "padded" if isinstance(self._forward, PaddedForward) else "flat"
        self.optimizations = {"forward": Optimization(taken, why_padded)}

    def has_room(self) -> bool:
        """Return whether fewer requests are waiting than one pass may take."""
        return len(self._submitted) < self._max_requests

    def submit(self, request: Request) -> None:
        """Queue a request for a later poll."""
        self._submitted.append(request)

    @torch.no_grad()
    def poll(self) -> list[Answer]:
        """Score the oldest requests, as many as fit one pass, and return their answers."""
        answers, sequences = self._next_batch()
        if not sequences:
            return answers
        rows = [sequence.input_ids for sequence in sequences]
        scores = iter(score(self._forward, rows, self._pad_token).tolist())
        for answer in answers:
            if answer.error:
                continue
            own_scores = [next(scores) for _ in _sides(answer.request)]
            if np.isfinite(own_scores).all():
                answer.scores = own_scores
            else:
                answer.error = f"{answer.request.where}: {NOT_FINITE}"
        return answers

    def close(self) -> None:
        """Drop the requests that are still waiting."""
        self._submitted.clear()

    def _next_batch(self) -> tuple[list[Answer], list[Example]]:
        """Take the next requests off the queue, and return their answers and token sequences.

        The answers have no scores yet. Each answer without an error has one sequence, or two for a
        (chosen, rejected) pair, in the same order.
        """
        answers: list[Answer] = []
        sequences: list[Example] = []
        size = RowSize()
        while self._submitted and len(answers) < self._max_requests:
            request = self._submitted.popleft()
            error = request.problem
            sides = []
            if not error:
                try:
                    sides = [self._encode(side, request.where) for side in _sides(request)]
                except UserError as refusal:
                    error = str(refusal)
            for side in sides:
                size = size.extended(side, sequences[-1] if sequences else None)
                sequences.append(side)
            answers.append(Answer(request, error=error))
            if size.load(self._max_reuse) >= self._max_tokens:
                break
        return answers, sequences

    def _encode(self, prompt: Prompt, where: str) -> Example:
        if isinstance(prompt, Chat):
            prompt = self._renderer.scored(prompt, where)
        elif isinstance(prompt, str):
            prompt = self._renderer.text_prompt(prompt, where)
        tokens = prompt.input_ids.tolist() if isinstance(prompt, Example) else prompt
        if not 0 < len(tokens) < self._position_limit:
            raise UserError(
                f"{where}: it has {len(tokens):,} tokens, and the model takes 1 to "
                f"{self._position_limit - 1:,}. Shorten it."
            )
        return Example.of_prompt(tokens)


def _sides(request: Request) -> list[Prompt]:
    """Return what is to be scored: the prompt, and the rejected side if the row is a pair."""
    return [request.prompt, request.rejected] if request.rejected else [request.prompt]
