"""The engine of a reward model, whose answer to a conversation is a score."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from determined_llm.forward import Forward
from determined_llm.forward.flat import FlatForward
from determined_llm.forward.flat_proof import make_flat
from determined_llm.forward.padded import PaddedForward
from determined_llm.forward.scores import score
from determined_llm.inference.engines.finite import NOT_FINITE
from determined_llm.inference.requests import Answer, Prompt, Request
from determined_llm.models.configs import position_limit
from determined_llm.plan import Plan
from determined_llm.rendering.chat import ChatFormat
from determined_llm.rendering.records import Chat
from determined_llm.utils.errors import UserError


class ScoreEngine:
    def __init__(
        self, plan: Plan, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
    ) -> None:
        self._tokenizer, self._chat = tokenizer, ChatFormat(tokenizer, None)
        self._padding = model.config.get_text_config().pad_token_id
        self._limit = position_limit(model.config) or 2**17
        self._rows, self._tokens = plan.job.engine.batch_size or 64, plan.batch.max_tokens
        reason, _ = make_flat(model, self._limit, together=plan.dims.splits_weights)
        self._forward: Forward = (PaddedForward if reason else FlatForward)(model, model.device)
        self.paths: dict[str, tuple[object, str | None]] = {
            "forward": ("padded" if reason else "flat", reason)
        }

    def _encode(self, prompt: Prompt, where: str) -> np.ndarray:
        if isinstance(prompt, Chat):
            prompt = self._chat.encode_whole(prompt, where)
        tokens = (
            self._tokenizer(prompt, verbose=False)["input_ids"]
            if isinstance(prompt, str)
            else prompt
        )
        if not 0 < len(tokens) < self._limit:
            raise UserError(
                f"{where}: it has {len(tokens):,} tokens, and the model takes 1 to "
                f"{self._limit - 1:,}. Shorten it."
            )
        return np.array(tokens)

    @torch.no_grad()
    def answers(self, requests: Iterator[Request]) -> Iterator[list[Answer]]:
        while first := next(requests, None):
            answers, rows = [], list[np.ndarray]()
            for request in itertools.chain([first], itertools.islice(requests, self._rows - 1)):
                answers.append(answer := Answer(request, error=request.problem))
                try:
                    prompts = (
                        []
                        if request.problem
                        else [request.prompt, *filter(None, [request.rejected])]
                    )
                    rows += [self._encode(prompt, request.where) for prompt in prompts]
                except UserError as error:
                    answer.error = str(error)
                if sum(map(len, rows)) >= self._tokens:
                    break
            scores = iter(score(self._forward, rows, self._padding).tolist() if rows else ())
            for answer in (answer for answer in answers if not answer.error):
                answer.scores = list(itertools.islice(scores, 2 if answer.request.rejected else 1))
                if not np.isfinite(answer.scores).all():
                    answer.scores, answer.error = None, f"{answer.request.where}: {NOT_FINITE}"
            yield answers
