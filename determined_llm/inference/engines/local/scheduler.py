"""The local engine's main loop, which does continuous batching.

A *row* is one sequence in the batch. Each `poll` runs one forward pass, in which newly admitted
rows *prefill* (compute their prompt) and all other rows *decode* one token. A request with
`choices` is not sampled: each of its rows ends in a *tree*, a trie of candidate answers, and is
scored in its prefill.

A request is first queued in `_submitted`. Once it is tokenized, its rows are `_waiting` for room in
the batch and the KV cache. After their prefill they are in `_decoding` until they end. If
a later turn may follow, they are then `_held` in the cache.
"""

import collections
import functools
import itertools
import math
from typing import NamedTuple

import psutil
import torch
from transformers import PreTrainedModel

from determined_llm.config.engines import EngineConfig
from determined_llm.forward.vision import vision_of
from determined_llm.inference.engines.local import probe, results
from determined_llm.inference.engines.local.abilities import Abilities
from determined_llm.inference.engines.local.choices import trees_of
from determined_llm.inference.engines.local.decoders import PagedDecoder, SequentialDecoder
from determined_llm.inference.engines.local.holds import HeldRows
from determined_llm.inference.engines.local.pictures import RowPictureError
from determined_llm.inference.engines.local.prompts import PromptEncoder
from determined_llm.inference.engines.local.rows import BatchRow, OpenRequest
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.requests import Answer, CacheHold, Request
from determined_llm.inference.schemas import Matchers
from determined_llm.models.configs import rotary_switch
from determined_llm.models.loading import ModelSpec
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError, is_out_of_memory


class _Limits(NamedTuple):
    """How much the engine takes on at a time, on one kind of device."""

    rows: int
    """The batch size, unless the job sets one."""
    prompt_tokens: int
    """No more prompts are added to a pass once it has this many prompt tokens."""
    memory_share: float
    """The share of the free memory that the cache may take."""


# Use a smaller share of memory on a CPU. Running out of host memory kills the process, whereas a
# GPU raises an error that the engine can recover from.
_ON_CPU = _Limits(rows=64, prompt_tokens=1024, memory_share=1 / 3)
_ELSEWHERE = _Limits(rows=1024, prompt_tokens=8192, memory_share=0.7)
# Limit the size of trees, because each of their tokens needs logits over the whole vocabulary.
_TOKENS_IN_A_TREE = 256
_TREE_TOKENS_IN_A_PASS = 1024
# A pass with a prefill cannot be replayed as a CUDA graph. So when graphs are in use, new rows are
# admitted only once this fraction of the batch is free.
_FREE_BEFORE_PROMPTS = 1 / 8
# The pictures of at most this many queued requests are offered to the threads that decode them.
_REQUESTS_READ_AHEAD = 64


class Scheduler:
    """An `Engine` that generates with the given weights, at most `batch_size` rows at a time.

    `spec` provides the tokenizer and the renderers. `memory_share` is the fraction of the host's
    free memory that belongs to this process. Pass None if the weights are sharded over several
    ranks, which run this scheduler in lockstep. All ranks must then make the same decisions, so
    free memory is ignored and running out of memory is fatal.

    Whenever all requests are answered and each `CacheHold` is released, the scheduler holds no KV
    cache and no CUDA graph, and the caller may change the weights. The same sequence of calls gives
    the same results to the last bit, unless free memory limits the batch.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        spec: ModelSpec,
        batch_size: int | None,
        memory_share: float | None,
    ) -> None:
        self._model = model
        self._takes_pictures = spec.pictures is not None
        self._memory_share = memory_share
        self._in_step = memory_share is None
        self._encoder = PromptEncoder(spec, model.config, model.generation_config.eos_token_id)
        self._matchers = Matchers(spec.tokenizer, self._encoder.vocabulary)
        self._trees_of = functools.cache(trees_of)

        # Rows longer than this use the sequential decoder. They need a different rotary embedding
        # (LongRoPE), and so cannot share a pass with shorter rows.
        self._longest_paged = min(self._encoder.position_limit, rotary_switch(model.config))
        self._proved = probe.fastest_decoder(model, int(self._longest_paged), self._in_step)
        self._paged = self._proved.decoder
        self._abilities = Abilities(self._proved, model, self._in_step)
        self._sequential = SequentialDecoder(model)
        self.optimizations = self._proved.optimizations

        self._limits = _ON_CPU if probe.device_kind(model) == "cpu" else _ELSEWHERE
        self._batch_size = batch_size or self._limits.rows
        self._max_rows = self._batch_size  # This is lowered when memory is short.
        self._max_blocks = math.inf
        self._max_states = math.inf  # This counts held rows too.

        self._submitted: collections.deque[Request] = collections.deque()
        # Later turns of held rows. They go first, before the rows' memory is wanted for others.
        self._later_turns: collections.deque[Request] = collections.deque()
        self._held = HeldRows(self._paged)
        self._waiting: collections.deque[BatchRow] = collections.deque()
        self._decoding: list[BatchRow] = []
        self._unanswered = 0
        self._is_idle = True
        # Whether the last admission added rows but still left room in the batch.
        self._is_filling = False
        # The row, if any, that was alone in the last pass that ran out of memory.
        self._failed_alone: BatchRow | None = None

    def has_room(self) -> bool:
        """Return whether the next pass could use more requests than are queued.

        The queue must be long enough for one pass to fill the batch, reject another full batch of
        invalid requests, and look at one more request.
        """
        queued = len(self._submitted) + len(self._later_turns)
        return queued + len(self._decoding) <= 2 * self._batch_size

    def submit(self, request: Request) -> None:
        """Queue a request. It is tokenized once the batch has room for it."""
        queue = self._later_turns if request.hold in self._held else self._submitted
        queue.append(request)
        self._unanswered += 1

    @torch.no_grad()
    def poll(self) -> list[Answer]:
        """Make one forward pass, and return the answers that it completed."""
        if not self._unanswered:
            return []
        if self._is_idle:
            self._is_idle = False
            torch.clear_autocast_cache()  # Autocast's copies of the weights may be stale.
            self._size_to_free_memory()
        prefilling, finished = self._admit()
        rows = [*self._decoding, *prefilling]
        try:
            if rows and not self._try_pass(prefilling):
                finished += self._shrink(rows)
                rows = []
        except RowPictureError as error:
            finished += self._restart_without(error, rows)
            rows = []
        self._decoding = []
        for row in rows:
            if row.problem or row.has_ended:
                finished += self._retire(row)
            else:
                self._decoding.append(row)
        self._unanswered -= len(finished)
        self._reset_if_unused()
        return finished

    def close(self) -> None:
        """Drop all unanswered requests, and free the cache."""
        self.reset()

    def _release(self, hold: CacheHold) -> None:
        self._held.release(hold)
        self._reset_if_unused()

    def _reset_if_unused(self) -> None:
        if not self._unanswered and not self._held.count:
            self.reset()

    def reset(self) -> None:
        """Drop all requests, rows and caches, even held ones. The engine can be used again."""
        self._submitted.clear()
        self._later_turns.clear()
        self._waiting.clear()
        self._decoding = []
        self._unanswered = 0
        self._is_idle = True
        self._is_filling = False
        self._empty_caches()

    def _size_to_free_memory(self) -> None:
        """Set how many rows, and how many blocks of the cache, the free memory allows."""
        self._max_rows = self._batch_size
        self._max_blocks = math.inf
        self._max_states = math.inf
        if self._memory_share:
            room = _free_bytes(self._model, self._memory_share) * self._limits.memory_share
            row_bytes = self._proved.row_bytes
            # Recurrent layers keep a state for each row. Limit the states to a quarter of the
            # memory, and to a batch of running rows and one of held rows.
            if row_bytes:
                states = max(min(2 * self._max_rows, int(room / 4 / row_bytes)), 1)
                self._max_states = states
                self._max_rows = min(self._max_rows, states)
                # Reserve twice their size, because the tensors that hold them grow by doubling.
                room -= 2 * states * row_bytes
            self._max_blocks = room / max(self._proved.block_bytes, 1)
        self._empty_caches()

    def _empty_caches(self) -> None:
        self._held = HeldRows(self._paged)
        self._sequential.reset()
        if self._paged:
            self._paged.reset()
            self._paged.cache.max_blocks = self._max_blocks

    def _decoder_for(self, row: BatchRow) -> PagedDecoder | SequentialDecoder:
        if row.tree and not self._abilities.scores_trees:
            return self._sequential
        if row.media and not self._abilities.batches_pictures:
            return self._sequential
        if self._paged and self._is_short_enough(row.max_length):
            return self._paged
        return self._sequential

    def _is_short_enough(self, length: int) -> bool:
        """Return whether a row of this length uses the same rotary embedding as the paged rows."""
        never_switches = self._longest_paged == self._encoder.position_limit
        return never_switches or length <= self._longest_paged

    def _admit(self) -> tuple[list[BatchRow], list[Answer]]:
        """Admit as many new rows as fit. Return them, and error answers for invalid requests."""
        prefilling: list[BatchRow] = []
        refused: list[Answer] = []
        if self._prompts_must_wait():
            return prefilling, refused
        free_rows = self._max_rows - len(self._decoding)
        while len(prefilling) < free_rows and len(refused) < self._max_rows:
            if not self._waiting:
                queue = self._later_turns or self._submitted
                if not queue:
                    break
                request = queue.popleft()
                # Without a body of its own, a request has the job's settings. Check those outside
                # the `try`, so that a mistake in them fails the job and not just this request.
                if not request.body:
                    self._check_settings(request)
                if self._takes_pictures and request.pictures:
                    _ = self._abilities.batches_pictures  # It refuses a model that fails the probe.
                try:
                    self._waiting.extend(self._open(request).rows)
                except UserError as error:
                    refused.append(Answer(request, error=str(error)))
            elif self._waiting[0].owner.has_failed:
                self._waiting.popleft()
            elif self._fits(self._waiting[0], prefilling):
                row = self._waiting.popleft()
                self._start(row, prefilling)
                prefilling.append(row)
            else:
                break
        self._is_filling = 0 < len(prefilling) < free_rows
        return prefilling, refused

    def _start(self, row: BatchRow, prefilling: list[BatchRow]) -> None:
        decoder = self._decoder_for(row)
        hold = row.owner.request.hold
        if hold and isinstance(decoder, PagedDecoder) and not row.tree:
            earlier_turn = self._held.take_earlier_turn(hold, row)
            decoder.start(row, self._decoding, prefilling, earlier_turn)
        else:
            decoder.start(row, self._decoding, prefilling)

    def _prompts_must_wait(self) -> bool:
        """Return whether to delay prefills, so that a nearly full batch keeps its CUDA graph."""
        replays = self._paged is not None and self._paged.speedups.graphs
        is_nearly_full = len(self._decoding) > self._max_rows * (1 - _FREE_BEFORE_PROMPTS)
        return replays and is_nearly_full and not self._is_filling

    def _fits(self, row: BatchRow, prefilling: list[BatchRow]) -> bool:
        """Return whether a waiting row may join the next pass. An empty pass takes any row.

        Held rows are evicted to make room, but only while they take over half of the cache or if
        nothing else could run. Otherwise each new request would evict the reply that just ended.
        """
        others = self._decoding or prefilling
        if others and not self._suits_pass(row, others[0], prefilling):
            return False
        held = self._held
        while not self._has_memory_for(row, prefilling):
            is_crowded = held.blocks > self._max_blocks / 2 or held.count > self._max_states / 2
            if not held.count or (others and not is_crowded):
                return not others
            held.evict(wanted=row.owner.request.hold)
        return True

    def _has_memory_for(self, row: BatchRow, prefilling: list[BatchRow]) -> bool:
        states = len(self._decoding) + len(prefilling) + self._held.count
        return states < self._max_states and self._decoder_for(row).has_room(row)

    def _suits_pass(self, row: BatchRow, other: BatchRow, prefilling: list[BatchRow]) -> bool:
        """Return whether a row can run beside `other`, and keeps the pass within its limits."""
        if not all(self._decoder_for(each) is self._paged for each in (row, other)):
            return False
        if bool(row.tree) != bool(other.tree):  # A pass either samples or scores choices.
            return False
        if prefilling and not row.tree and row.is_twin_of(prefilling[-1]):
            return True  # It reuses an identical row's prefill, and adds no token to the pass.
        prompt_tokens = sum(len(each.tokens) - each.cached for each in prefilling)
        tree_tokens = sum(len(each.tokens) - each.trunk for each in prefilling)
        return prompt_tokens < self._limits.prompt_tokens and tree_tokens < _TREE_TOKENS_IN_A_PASS

    def _check_settings(self, request: Request) -> None:
        """Raise UserError if the chat template or the tokenizer cannot follow the settings."""
        renderer = self._encoder.renderer_for(request)
        if request.choices:
            renderer.choice_tokens(request.choices)

    def _open(self, request: Request) -> OpenRequest:
        """Tokenize a request and make its rows. Raise UserError if it cannot be answered."""
        if request.problem:
            raise UserError(request.problem)
        encoder = self._encoder
        renderer = encoder.renderer_for(request)
        opened = OpenRequest(request, encoder.encode(request), renderer, encoder.end_tokens)
        if request.choices:
            choices = tuple(tuple(tokens) for tokens in renderer.choice_tokens(request.choices))
            encoder.check_room(request, opened.prompt, max(map(len, choices)))
            longest = opened.prompt_length + _TOKENS_IN_A_TREE
            can_share = self._abilities.scores_trees and self._is_short_enough(longest)
            opened.add_tree_rows(self._trees_of(choices, _TOKENS_IN_A_TREE if can_share else 0))
        else:
            encoder.check_room(request, opened.prompt, 1)
            grammar = encoder.grammar(request, opened.prompt)
            matcher = self._matchers.for_grammar(grammar, opened.end_tokens) if grammar else None
            opened.add_sample_rows(encoder.position_limit, matcher)
        return opened

    def _read_pictures_ahead(self, prefilling: list[BatchRow]) -> None:
        """Have threads decode the pictures of this pass, and then those of the next requests."""
        if not any(row.media for row in prefilling) or not self._abilities.batches_pictures:
            return
        rows = [*prefilling, *self._waiting]
        pictures = [item.picture for row in rows for item in row.media if item.end > row.cached]
        for request in itertools.islice(self._submitted, _REQUESTS_READ_AHEAD):
            pictures += request.pictures
        vision_of(self._model).expect(pictures)

    def _try_pass(self, prefilling: list[BatchRow]) -> bool:
        """Run one pass. Return False if it ran out of memory, in which case no row has advanced."""
        rows = [*self._decoding, *prefilling]
        decoder = self._decoder_for(rows[0])
        # While the batch fills, the decoding rows ride along with the next prompts. A pass of their
        # own would capture a graph for each size that the batch and the cache pass through.
        replays = isinstance(decoder, PagedDecoder) and decoder.speedups.graphs
        ahead = self._paged if replays and not self._is_filling else None
        self._read_pictures_ahead(prefilling)
        try:
            logits = decoder.logits(self._decoding, prefilling)
            if rows[0].tree:
                results.score_choices(logits, rows)
            else:
                results.sample_tokens(logits, rows, in_step=self._in_step, ahead=ahead)
        except (MemoryError, RuntimeError) as error:
            if self._in_step or not is_out_of_memory(error):
                raise
            return False
        return True

    def _retire(self, row: BatchRow) -> list[Answer]:
        """Release a row that has ended or failed. Return its request's answer if it is ready."""
        answer = row.owner.fail(row.problem) if row.problem else row.owner.take_answer()
        decoder = self._decoder_for(row)
        hold = row.owner.request.hold
        may_go_on = hold and not hold.is_released and row.sample and not row.owner.has_failed
        if hold and may_go_on and self._abilities.holds_rows and decoder is self._paged:
            self._held.add(hold, row)
            hold.on_release(functools.partial(self._release, hold))
        else:
            decoder.finish(row)
        return [answer] if answer else []

    def _shrink(self, rows: list[BatchRow]) -> list[Answer]:
        """Recover from a pass over `rows` that ran out of memory.

        Empty the cache, halve the number of rows per pass, and requeue the rows with their tokens
        so far. The result is then empty. If the same row runs out of memory alone twice, fail its
        request instead, and return the error answer.
        """
        is_alone = len(rows) == 1
        if is_alone and self._failed_alone is rows[0]:  # It failed even with an empty cache.
            self._empty_caches()
            self._size_to_free_memory()
            answer = rows[0].owner.fail("out of memory, even alone.")
            return [answer] if answer else []
        self._failed_alone = rows[0] if is_alone else None
        self._max_rows = max(len(rows) // 2, 1)
        self._max_blocks = min(self._max_blocks, sum(row.blocks_needed for row in rows))
        self._requeue(rows)
        log.warning("Out of memory. Going on with %d rows at a time.", self._max_rows)
        return []

    def _restart_without(self, error: RowPictureError, rows: list[BatchRow]) -> list[Answer]:
        """Fail the request whose picture ended a pass over `rows`, and requeue the others.

        This is rare, since reading a row checks its pictures.
        """
        self._requeue(rows)
        answer = next(row for row in rows if row is error.row).owner.fail(str(error))
        return [answer] if answer else []

    def _requeue(self, rows: list[BatchRow]) -> None:
        """Empty the cache, and let the rows prefill again with their tokens so far."""
        self._empty_caches()
        for row in reversed(rows):
            row.leave_cache()
            self._waiting.appendleft(row)


class LocalEngine(Scheduler):
    """The `Engine` that generates in this process: a `Scheduler` on a job's model."""

    def __init__(self, settings: EngineConfig, model: InferenceModel) -> None:
        memory_share = None if model.runs_in_step else 1 / model.ranks.local_size
        super().__init__(model.weights, model.spec, settings.batch_size, memory_share)


def _free_bytes(model: PreTrainedModel, host_share: float) -> float:
    """Return the memory that this process may yet take on the model's device.

    On a GPU, which no other rank uses, this is the free memory plus what torch has reserved but not
    allocated. On other devices, it is `host_share` of the host's available memory.
    """
    if probe.device_kind(model) == "cuda":
        device = model.device
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    return float(psutil.virtual_memory().available * host_share)
