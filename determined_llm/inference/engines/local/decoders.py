"""Two ways to each row's next logits: all rows in one pass, or each on the model's own cache."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from determined_llm.forward import kernels
from determined_llm.forward.reach import Reach, correct_temperature
from determined_llm.inference.engines.local.attention import Kind
from determined_llm.inference.engines.local.cpu import BlockCache, BlockPass
from determined_llm.inference.engines.local.cuda import SpanCache, SpanPass
from determined_llm.inference.engines.local.graphs import Graphs, power_of_two
from determined_llm.inference.engines.local.kv_cache import Cache, Context, Pass, table_of, upload
from determined_llm.inference.engines.local.norms import fused_norms
from determined_llm.inference.engines.local.recurrent import States
from determined_llm.models import upstream
from determined_llm.models.loading import causal_lm_of
from determined_llm.models.traits import mixers_of

_NAME = "detllm_blocks"
_LEAST_SHARED = 4
_LEAST_BOUND = 256
_current: list[Callable[..., Tensor]] = []


def _attention(module: torch.nn.Module, *tensors: Tensor, **options: object) -> tuple[Tensor, None]:
    return _current[-1](module, tensors[0], tensors[1], tensors[2], options), None


AttentionInterface.register(_NAME, _attention)


def rotary_switch(model: PreTrainedModel) -> float:
    """The length past which the rotary embedding changes, for all tokens of a pass."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    is_long = rope.get("rope_type") == "longrope"
    return rope["original_max_position_embeddings"] if is_long else math.inf


class SequentialDecoder:
    """For any model. A tree must have a single path."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self._switch = model, rotary_switch(model)
        self._states: dict[Context, dict[str, object]] = {}

    def has_room(self, row: Context) -> bool:
        return True

    def start(
        self, row: Context, answering: Sequence[Context], starting: Sequence[Context]
    ) -> None:
        self._states[row] = {}

    def finish(self, row: Context) -> None:
        del self._states[row]

    def reset(self) -> None:
        self._states.clear()

    def logits(self, answering: Sequence[Context], starting: Sequence[Context]) -> Tensor:
        return torch.cat([self._next(row) for row in (*answering, *starting)])

    def _next(self, row: Context) -> Tensor:
        state = {} if row.known == self._switch else self._states[row]
        ids = torch.tensor([row.tokens[row.known if state else 0 :]], device=self._model.device)
        output = self._model(input_ids=ids, use_cache=True, **state)
        names = ("cache", "past_key_values", "cache_params")
        self._states[row] = {name: output[name] for name in names if name in output}
        row.known = len(row.tokens)
        return output.logits[0, row.trunk - 1 - len(row.tokens) :].float()


@dataclasses.dataclass(frozen=True)
class Speedups:
    spans: bool = False
    """Whether the cache is an accelerator's. The others need that."""
    flash: bool = False
    graphs: bool = False


class PagedDecoder:
    """For a model whose layers mix tokens only in ways that we can keep apart for each row."""

    def __init__(
        self, model: PreTrainedModel, reaches: Mapping[torch.nn.Module, Reach], speedups: Speedups
    ) -> None:
        self._model, self._causal_lm, self.speedups = model, causal_lm_of(model), speedups
        self._device, self.reaches, self.mixers = model.device, reaches, mixers_of(self._causal_lm)
        self._norms = fused_norms(self._causal_lm) if speedups.spans else {}
        self.reset()

    def reset(self) -> None:
        """Frees all memory, and keeps nothing that depends on the weights."""
        self.cache: Cache = (SpanCache if self.speedups.spans else BlockCache)(math.inf)
        self.states = States(self.mixers)
        self.last_pass: Pass | None = None
        self._lender: Context | None = None  # The newest row to finish, kept for its prefix.
        self._graphs: dict[tuple[int, int], Graphs] = {}

    def has_room(self, row: Context) -> bool:
        return self.cache.has_room(row)

    def start(
        self, row: Context, answering: Sequence[Context], starting: Sequence[Context]
    ) -> None:
        """Tokens that begin another row too are copied from it, not computed."""
        if not self.cache.has_room(row) and not answering and not starting:
            self._keep(None)
        equal = (other for other in starting if other.tokens == row.tokens and not other.tree)
        row.twin = None if row.tree else next(equal, None)
        if row.twin:
            row.known, row.borrowed = len(row.tokens), row.twin.sources(len(row.tokens))
        elif not self.mixers:  # Their state is known only at a row's end.
            self._borrow(row, [*answering, *starting, *filter(None, [self._lender])])
        self.cache.make_room(row)
        self.states.make_room(row)

    def _borrow(self, row: Context, others: Sequence[Context]) -> None:
        tokens, trunk, least = row.tokens, row.trunk, _LEAST_SHARED
        for other in others:  # There may be a thousand, and one token rules most of them out.
            if least >= trunk:
                return
            if len(other.tokens) > least and other.tokens[least - 1] == tokens[least - 1]:
                # A row that is answering has a last token that no pass has seen.
                most = min(trunk, other.trunk) - 1
                same = np.equal(tokens[:most], other.tokens[:most])
                if (shared := int(np.argmin(np.append(same, False)))) >= least:
                    row.known, row.borrowed, least = shared, other.sources(shared), shared + 1

    def finish(self, row: Context) -> None:
        self.states.release(row)
        self._keep(row)

    def _keep(self, lender: Context | None) -> None:
        if self._lender:
            self.cache.release(self._lender)
        self._lender = lender

    def logits(self, answering: Sequence[Context], starting: Sequence[Context]) -> Tensor:
        """In fp32: a line for each row, and one more for each token of its tree."""
        rows = [*answering, *starting]
        for row in answering:
            self.cache.make_room(row)
        table = table_of(answering)
        longest = power_of_two(max(_LEAST_BOUND, *(len(row.tokens) for row in rows)))
        step = functools.partial(self._step, answering, starting, longest)
        if self.speedups.graphs and not starting:
            if (sizes := (self.cache.capacity, self.states.capacity)) not in self._graphs:
                self._graphs = {sizes: Graphs(self._device)}
            logits = self._graphs[sizes].run(step, table, longest)
        else:
            logits = step(upload(table, self._device))
        for row in rows:
            row.known, row.borrowed, row.twin = len(row.tokens), None, None
        return logits.float()

    def _step(
        self, answering: Sequence[Context], starting: Sequence[Context], longest: int, table: Tensor
    ) -> Tensor:
        current: Pass
        if self.speedups.spans:
            current = SpanPass(self.cache, table, starting, longest, self.speedups.flash)
        else:
            current = BlockPass(self.cache, table, starting, answering)
        with self._attending(current), self.states.serving(current, table[3], starting):
            output = self._model(
                input_ids=current.input_ids,
                position_ids=current.position_ids,
                # Or the model would build one.
                attention_mask=torch.zeros(1, 1, 1, 1, device=self._device),
                logits_to_keep=current.wanted,
                use_cache=False,
            )
        self.last_pass = current
        return output.logits[0]

    @contextlib.contextmanager
    def _attending(self, current: Pass) -> Iterator[None]:
        def attend(
            layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Mapping
        ) -> Tensor:
            kind = Kind.of(self.reaches[layer], options, query.shape[3])
            return current(
                correct_temperature(layer, query, current.position_ids), key, value, kind
            )

        _current.append(attend)
        try:
            with upstream.attention_named(self._causal_lm, _NAME), kernels.using(self._norms):
                yield
        finally:
            _current.pop()
