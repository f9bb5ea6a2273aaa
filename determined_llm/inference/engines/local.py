"""The in-process engine: a finished row's place goes to the next at once."""

import collections
import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import psutil
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from determined_llm.config.inference_settings import Generation
from determined_llm.data.chat import ChatFormat, check_characters
from determined_llm.data.layouts import Chat
from determined_llm.forward import probe
from determined_llm.inference.engines.decoders import PagedDecoder, SequentialDecoder, prove_paged
from determined_llm.inference.engines.kv_cache import Context
from determined_llm.inference.requests import Answer, Prompt, Request
from determined_llm.models.configs import position_limit
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError, is_out_of_memory

_ROWS = {"cpu": 64}
_ROWS_ELSEWHERE = 256
_PROMPT_TOKENS_IN_A_PASS = {"cpu": 1024}
_PROMPT_TOKENS_ELSEWHERE = 8192
_ROWS_SEPARATELY = 1
_NUCLEUS_GUESS = 512


@dataclasses.dataclass(eq=False)
class _Row(Context):
    request: Any = None
    prompt_length: int = 0
    end: int = 0
    generator: torch.Generator | None = None
    chat: ChatFormat | None = None


class LocalEngine:
    """With no `memory_share`, several ranks run this in step, and must decide all things alike."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        batch_size: int | None,
        memory_share: float | None,
    ) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._chats: dict[str, ChatFormat] = {}
        self._in_step = memory_share is None
        self._limit = position_limit(model.config) or 2**31
        stops = model.generation_config.eos_token_id
        stops = tokenizer.eos_token_id if stops is None else stops
        self._end_tokens = {stops} if isinstance(stops, int) else set(stops)
        self._special = {index: text for text, index in tokenizer.get_added_vocab().items()}
        self._vocabulary = model.config.get_text_config().vocab_size
        device = model.device.type
        paged = PagedDecoder(model)
        self.why_separately = probe.why_not(
            model, lambda: prove_paged(paged, model, self._limit), together=self._in_step
        )
        token_bytes = 0 if self.why_separately else paged.cache.bytes_per_token()
        self._decoder = (SequentialDecoder if self.why_separately else PagedDecoder)(model)
        usual = _ROWS_SEPARATELY if self.why_separately else _ROWS.get(device, _ROWS_ELSEWHERE)
        self._max_rows = self._asked_rows = batch_size or usual
        self._failed_alone: int | None = None
        self._max_prompt_tokens = _PROMPT_TOKENS_IN_A_PASS.get(device, _PROMPT_TOKENS_ELSEWHERE)
        self._max_tokens = float("inf")
        if device == "cpu" and memory_share and token_bytes:
            # A host that runs out kills the process, where a GPU raises an error.
            self._max_tokens = psutil.virtual_memory().available * memory_share / 3 / token_bytes

    @torch.no_grad()
    def answers(self, requests: Iterator[Request]) -> Iterator[list[Answer]]:
        again: collections.deque[Request] = collections.deque()
        rows: list[_Row] = []
        try:
            while True:
                starting, refused = self._admit(rows, requests, again)
                if not rows and not starting:
                    if not refused:
                        return
                    yield refused
                    continue
                everyone = [*rows, *starting]
                try:
                    chosen = self._choose(self._decoder.logits(rows, starting), everyone)
                except (MemoryError, RuntimeError) as error:
                    if self._in_step or not is_out_of_memory(error):
                        raise
                    chosen = None  # Outside this block, where the traceback holds no tensors.
                if chosen is None:
                    rows = []
                    yield refused + self._shrink(everyone, again)
                    continue
                ended = [
                    self._advance(row, token) for row, token in zip(everyone, chosen, strict=True)
                ]
                rows = [row for row, answer in zip(everyone, ended, strict=True) if not answer]
                yield refused + [answer for answer in ended if answer]
        finally:
            self._decoder.reset()

    def _admit(
        self, rows: list[_Row], requests: Iterator[Request], again: collections.deque[Request]
    ) -> tuple[list[_Row], list[Answer]]:
        starting: list[_Row] = []
        refused: list[Answer] = []
        new_tokens, reserved = 0, sum(row.end for row in rows)
        while (
            len(rows) + len(starting) < self._max_rows
            and len(refused) < self._max_rows
            and new_tokens < self._max_prompt_tokens
            and reserved < self._max_tokens
            and (request := again.popleft() if again else next(requests, None))
        ):
            if not request.body:  # A mistake in the job's own settings fails the job, not a row.
                self._chat_for(request)
            try:
                row = self._row(request)
            except UserError as error:
                refused.append(Answer(request, error=str(error)))
                continue
            self._decoder.start(row, [*rows, *starting])
            starting.append(row)
            new_tokens += len(row.tokens) - row.known
            reserved += row.end
        return starting, refused

    def _chat_for(self, request: Request) -> ChatFormat | None:
        settings = request.settings.template_arguments, request.settings.special_tokens
        if not request.wants_reply and not any(settings):
            return None
        key = json.dumps(settings, sort_keys=True)
        if key not in self._chats:
            self._chats[key] = ChatFormat(self._tokenizer, None, *settings, section="generation")
        return self._chats[key] if request.wants_reply else None

    def _row(self, request: Request) -> _Row:
        if request.problem:
            raise UserError(request.problem)
        chat, where = self._chat_for(request), f"row {request.number + 1}"
        tokens = self._tokens(request.prompt, chat, where)
        if not tokens:
            raise UserError(f"{where}: the prompt is empty.")
        if len(tokens) >= self._limit:
            raise UserError(
                f"{where}: the prompt has {len(tokens):,} tokens, and the model has "
                f"{self._limit:,} positions. Shorten it."
            )
        if not 0 <= min(tokens) <= max(tokens) < self._vocabulary:
            raise UserError(f"{where}: the prompt holds a token that the model does not have.")
        generator = None
        if request.settings.temperature:
            generator = torch.Generator(self._model.device).manual_seed(request.seed % 2**63)
        end = min(len(tokens) + request.settings.max_new_tokens, self._limit)
        return _Row(
            tokens,
            request=request,
            prompt_length=len(tokens),
            end=end,
            generator=generator,
            chat=chat,
        )

    def _tokens(self, prompt: Prompt, chat: ChatFormat | None, where: str) -> list[int]:
        if isinstance(prompt, list):
            return list(prompt)
        if isinstance(prompt, Chat):
            assert chat is not None
            return chat.encode_prompt(prompt, where)
        check_characters(prompt, where)
        return list(self._tokenizer(prompt, verbose=False)["input_ids"])

    def _choose(self, logits: torch.Tensor, rows: list[_Row]) -> list[int]:
        for scores, row in zip(logits, rows, strict=True):
            if row.generator:
                _perturb(scores, row.request.settings, row.generator)
        chosen = logits.argmax(1)
        if self._in_step and torch.distributed.is_initialized():
            torch.distributed.broadcast(chosen, 0)  # Ranks may round a near tie differently.
        return list(chosen.tolist())

    def _advance(self, row: _Row, token: int) -> Answer | None:
        row.tokens.append(token)
        stops = row.request.settings.stop
        end_texts = [*stops, *(row.chat.stop_tokens if row.chat else ())]
        is_end = token in self._end_tokens or self._special.get(token) in end_texts
        stopped = is_end or self._has_stop_text(row)
        if not stopped and len(row.tokens) < row.end:
            return None
        self._decoder.finish(row)
        new = row.tokens[row.prompt_length :]
        reasoning, text = self._read(row, new[:-1] if is_end else new, finished=is_end)
        text = text[: min((text.find(stop) for stop in stops if stop in text), default=None)]
        reason = "stop" if stopped else "length"
        return Answer(
            row.request, text, reason, row.prompt_length, len(new), tokens=new, reasoning=reasoning
        )

    def _has_stop_text(self, row: _Row) -> bool:
        if not (stops := row.request.settings.stop):
            return False
        new = row.tokens[row.prompt_length :]
        tail = self._text(new[-max(len(stop.encode()) for stop in stops) - 1 :])
        if not any(stop in tail for stop in stops):
            return False
        _, answer = self._read(row, new, finished=False)  # In the reasoning, it ends nothing.
        return any(stop in answer for stop in stops)

    def _read(self, row: _Row, said: list[int], finished: bool) -> tuple[str | None, str]:
        """Return the reasoning and the answer."""
        prompt = row.tokens[: row.prompt_length]
        if row.chat:
            return row.chat.reply_format.read(prompt, said, finished)
        # Some tokenizers drop the space before a text's first word, which a continuation needs.
        opening, text = self._text(prompt[-4:]), self._text(prompt[-4:] + said)
        return None, text.removeprefix(opening) if text.startswith(opening) else self._text(said)

    def _text(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def _shrink(self, rows: list[_Row], again: collections.deque[Request]) -> list[Answer]:
        """The rows start over, which gives the same answers, since each has its own seed."""
        self._decoder.reset()
        number = rows[0].request.number
        if len(rows) == 1 and self._failed_alone == number:  # Also with an empty cache.
            self._max_rows = self._asked_rows
            return [Answer(rows[0].request, error=f"row {number + 1}: out of memory, even alone.")]
        self._failed_alone = number if len(rows) == 1 else None
        again.extendleft(row.request for row in reversed(rows))
        self._max_rows = max(len(rows) // 2, 1)
        log.warning("Out of memory. Going on with %d rows at a time.", self._max_rows)
        return []


def _perturb(scores: torch.Tensor, settings: Generation, generator: torch.Generator) -> None:
    """Makes the largest score a sample. Rounding can then change a draw only at a near tie."""
    scores /= settings.temperature
    if settings.top_k:
        least = scores.topk(min(settings.top_k, len(scores))).values[-1]
        scores.masked_fill_(scores < least, -torch.inf)
    if settings.top_p < 1:
        shares = scores.softmax(0)
        best = shares.topk(min(_NUCLEUS_GUESS, len(scores))).values
        if best.sum() < settings.top_p:
            best = shares.sort(descending=True).values
        kept = int((best.cumsum(0) < settings.top_p).sum())
        scores.masked_fill_(shares < best[min(kept, len(best) - 1)], -torch.inf)
    scores -= torch.empty_like(scores).exponential_(generator=generator).log_()
