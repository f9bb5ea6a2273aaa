"""The in-process engine: a finished row's place goes to the next at once."""

import collections
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import psutil
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from determined_llm.forward.heads import entropy
from determined_llm.inference.engines.finite import NOT_FINITE
from determined_llm.inference.engines.local import probe, sampling
from determined_llm.inference.engines.local.choices import Tree, trees_of
from determined_llm.inference.engines.local.codec import Codec
from determined_llm.inference.engines.local.decoders import (
    PagedDecoder,
    SequentialDecoder,
    rotary_switch,
)
from determined_llm.inference.engines.local.questions import Question, Row
from determined_llm.inference.requests import Answer, Request
from determined_llm.inference.schemas import Matchers
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError, first_line, is_out_of_memory


class _Limits(NamedTuple):
    rows: int
    prompt_tokens: int
    """In one pass."""
    memory_share: float
    """Of what is free, for the cache."""


# A host that runs out kills the process, where a GPU raises an error.
_ON_CPU, _ELSEWHERE = _Limits(64, 1024, 1 / 3), _Limits(1024, 8192, 0.7)
_TOKENS_IN_A_TREE, _TREE_TOKENS_IN_A_PASS = 256, 1024  # Each has a line of logits.
# A pass with a prompt cannot be replayed, so prompts wait until this share of the places is free.
_FREE_BEFORE_PROMPTS = 1 / 8
_NO_TOKEN = -1


class LocalEngine:
    """With no `memory_share`, several ranks run this in step, and must decide all things alike.

    Between calls of `answers` it holds no cache and no graph, so the weights may change.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        batch_size: int | None,
        memory_share: float | None,
    ) -> None:
        self._model, self._memory_share, self._in_step = model, memory_share, memory_share is None
        self._codec = Codec(model, tokenizer)
        self._matchers = Matchers(tokenizer, self._codec.vocabulary)
        self._paged_limit = min(self._codec.limit, rotary_switch(model))
        self._proved = probe.fastest_decoder(model, int(self._paged_limit), self._in_step)
        self._paged, self.paths = self._proved.decoder, self._proved.paths
        self._sequential = SequentialDecoder(model)
        self._limits = _ON_CPU if probe.device_kind(model) == "cpu" else _ELSEWHERE
        self._max_rows = self._asked_rows = batch_size or self._limits.rows
        self._max_blocks = math.inf
        self._failed_alone: Row | None = None
        self._is_filling = False  # The last pass started rows, and left places free.
        self._trees = functools.cache(self._make_trees)

    @property
    def why_separately(self) -> str | None:
        return self.paths["decoding"][1]

    @torch.no_grad()
    def answers(self, requests: Iterator[Request]) -> Iterator[list[Answer]]:
        waiting: collections.deque[Row] = collections.deque()
        rows: list[Row] = []
        torch.clear_autocast_cache()  # Its copies of the weights may be stale.
        self._size_to_free_memory()
        try:
            while True:
                starting, ended = self._admit(rows, requests, waiting)
                if not rows and not starting and not ended:
                    return
                if (everyone := [*rows, *starting]) and not self._try_pass(rows, starting):
                    ended += self._shrink(everyone, waiting)
                    everyone = []
                rows = [row for row in everyone if not self._settle(row, ended)]
                yield ended
        finally:
            self._reset()

    def _size_to_free_memory(self) -> None:
        self._max_rows, self._max_blocks = self._asked_rows, math.inf
        if self._memory_share:
            room = _free_bytes(self._model, self._memory_share) * self._limits.memory_share
            if row_bytes := self._proved.row_bytes:
                self._max_rows = max(min(self._max_rows, int(room / 4 / row_bytes)), 1)
                room -= 2 * self._max_rows * row_bytes  # Their pools grow by doubling.
            self._max_blocks = room / max(self._proved.block_bytes, 1)
        self._reset()

    def _reset(self) -> None:
        self._sequential.reset()
        if self._paged:
            self._paged.reset()
            self._paged.cache.max_blocks = self._max_blocks

    def _decoder_for(self, row: Row) -> PagedDecoder | SequentialDecoder:
        is_paged = row.end <= self._paged_limit or self._paged_limit == self._codec.limit
        if self._paged and is_paged and (not row.tree or self._scores_trees):
            return self._paged
        return self._sequential

    def _admit(
        self, rows: list[Row], requests: Iterator[Request], waiting: collections.deque[Row]
    ) -> tuple[list[Row], list[Answer]]:
        starting: list[Row] = []
        refused: list[Answer] = []
        replays = self._paged and self._paged.speedups.graphs and not self._is_filling
        if replays and len(rows) > self._max_rows * (1 - _FREE_BEFORE_PROMPTS):
            return starting, refused
        while len(rows) + len(starting) < self._max_rows and len(refused) < self._max_rows:
            if not waiting:
                if (request := next(requests, None)) is None:
                    break
                if not request.body:  # A mistake in the job's own settings fails the job.
                    self._check_settings(request)
                try:
                    waiting.extend(self._row(request).rows)
                except UserError as error:
                    refused.append(Answer(request, error=str(error)))
            elif waiting[0].question.has_failed:
                waiting.popleft()
            elif self._fits(waiting[0], rows, starting):
                self._decoder_for(row := waiting.popleft()).start(row, rows, starting)
                starting.append(row)
            else:
                break
        self._is_filling = bool(starting) and len(rows) + len(starting) < self._max_rows
        return starting, refused

    def _fits(self, row: Row, rows: list[Row], starting: list[Row]) -> bool:
        if not (other := next(iter(rows or starting), None)):
            return True
        decoder = self._decoder_for(row)
        if not (decoder is self._decoder_for(other) is self._paged and decoder.has_room(row)):
            return False
        if bool(row.tree) != bool(other.tree):
            return False
        if starting and starting[-1].tokens == row.tokens and not row.tree:
            return True  # A twin adds no token to the pass.
        return (
            sum(len(each.tokens) - each.known for each in starting) < self._limits.prompt_tokens
            and sum(len(each.tokens) - each.trunk for each in starting) < _TREE_TOKENS_IN_A_PASS
        )

    def _check_settings(self, request: Request) -> None:
        chat = self._codec.chat_for(request)
        if request.choices:
            self._codec.choice_tokens(request.choices, chat)

    def _row(self, request: Request) -> Question:
        if request.problem:
            raise UserError(request.problem)
        codec, settings = self._codec, request.settings
        chat = codec.chat_for(request)
        question = Question(request, codec.prompt_tokens(request, chat), chat, codec)
        if settings.choices:
            choices = tuple(map(tuple, codec.choice_tokens(request.choices, chat)))
            codec.check_length(request, question.prompt, max(map(len, choices)))
            too_long = len(question.prompt) + _TOKENS_IN_A_TREE > self._paged_limit
            shares = self._scores_trees and not (too_long and self._paged_limit < codec.limit)
            question.add_trees(self._trees(choices, _TOKENS_IN_A_TREE if shares else 0))
        else:
            codec.check_length(request, question.prompt, 1)
            schema = settings.json_schema
            matcher = None if schema is None else self._matchers(schema, question.end_tokens)
            question.add_samples(matcher)
        return question

    def _make_trees(self, choices: tuple[tuple[int, ...], ...], max_tokens: int) -> list[Tree]:
        return list(trees_of(choices, max_tokens))

    @functools.cached_property
    def _scores_trees(self) -> bool:
        reason = self.why_separately
        if self._paged and self._paged.mixers:
            reason = probe.why_no_trees(self._paged, self._model, self._in_step)
        self.paths["choices"] = "one by one" if reason else "in one pass", reason
        return not reason

    def _try_pass(self, rows: list[Row], starting: list[Row]) -> bool:
        """Returns whether memory sufficed. If not, no row has gained a token."""
        everyone = [*rows, *starting]
        try:
            logits = self._decoder_for(everyone[0]).logits(rows, starting)
            (self._score if everyone[0].tree else self._sample)(logits, everyone)
        except (MemoryError, RuntimeError) as error:
            if self._in_step or not is_out_of_memory(error):
                raise
            return False
        return True

    def _sample(self, logits: torch.Tensor, rows: list[Row]) -> None:
        request, entropies = rows[0].question.request, None
        if request.wants_entropy:  # Such requests come together, with one temperature.
            entropies = entropy((logits / request.settings.temperature).log_softmax(1))
        is_finite = logits.amax(1).isfinite()  # A model may bar some tokens with -inf.
        tokens, logprobs = sampling.choose(logits, [row.draw() for row in rows])
        tokens = torch.where(is_finite, tokens, _NO_TOKEN)
        if self._in_step and torch.distributed.is_initialized():
            torch.distributed.broadcast(tokens, 0)  # Ranks may round a near tie differently.
        chosen = tokens.tolist()  # A step's one wait for the device.
        values = [0.0] * len(rows) if logprobs is None else logprobs.tolist()
        for row, value in zip(rows, [] if entropies is None else entropies.tolist(), strict=False):
            row.entropy += value
        for row, token, logprob in zip(rows, chosen, values, strict=True):
            if token == _NO_TOKEN:
                row.problem = NOT_FINITE
            else:
                row.advance(token, logprob)

    def _score(self, logits: torch.Tensor, rows: list[Row]) -> None:
        trees = [row.tree for row in rows if row.tree]
        parts = logits.split([len(tree.ancestry) for tree in trees])
        scores = [tree.log_probabilities(part) for tree, part in zip(trees, parts, strict=True)]
        for row, values in zip(rows, scores, strict=True):
            row.scores, row.answer = values.tolist(), Answer(row.question.request)

    def _settle(self, row: Row, ended: list[Answer]) -> bool:
        """Returns whether the row has ended. Its request's answer joins `ended` when complete."""
        if row.problem:
            answer = row.question.fail(row.problem)
        elif row.matcher and row.matcher.is_error():
            problem = first_line(ValueError(row.matcher.get_error()))
            answer = row.question.fail(f"the schema cannot be followed: {problem:.200}")
        elif row.answer:
            answer = row.question.answer() if row.question.rows else None
        else:
            return False
        ended += filter(None, [answer])
        self._decoder_for(row).finish(row)
        return True

    def _shrink(self, rows: list[Row], waiting: collections.deque[Row]) -> list[Answer]:
        """The rows keep their tokens, and fewer at a time fill a smaller cache with them."""
        first = rows[0]
        if len(rows) == 1 and self._failed_alone is first:  # Also with an empty cache.
            self._reset()
            self._size_to_free_memory()
            return list(filter(None, [first.question.fail("out of memory, even alone.")]))
        self._failed_alone = first if len(rows) == 1 else None
        self._max_rows = max(len(rows) // 2, 1)
        self._max_blocks = min(self._max_blocks, sum(row.blocks_needed for row in rows))
        self._reset()
        for row in reversed(rows):
            row.set_aside()
            waiting.appendleft(row)
        log.warning("Out of memory. Going on with %d rows at a time.", self._max_rows)
        return []


def _free_bytes(model: PreTrainedModel, host_share: float) -> float:
    """A GPU is this rank's alone. torch may reuse what it has reserved."""
    if probe.device_kind(model) == "cuda":
        device = model.device
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    return float(psutil.virtual_memory().available * host_share)
