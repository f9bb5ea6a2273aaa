"""Two ways to each row's next logits: all rows in one pass, or each on the model's own cache."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from transformers import AttentionInterface, PreTrainedModel

from determined_llm.forward import probe
from determined_llm.inference.engines.kv_cache import Cache, Context, Pass
from determined_llm.models import upstream
from determined_llm.models.loading import causal_lm_of

_NAME = "detllm_blocks"
_LEAST_SHARED = 4
_current: list[Pass] = []


def _attention(_: object, *tensors: torch.Tensor, **options: object) -> tuple[torch.Tensor, None]:
    return _current[-1](tensors[0], tensors[1], tensors[2], **options), None


AttentionInterface.register(_NAME, _attention)


class SequentialDecoder:
    """For any model."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._states: dict[Context, dict[str, object]] = {}

    def start(self, row: Context, others: Sequence[Context]) -> None:
        self._states[row] = {}

    def finish(self, row: Context) -> None:
        del self._states[row]

    def reset(self) -> None:
        self._states.clear()

    def logits(self, answering: Sequence[Context], starting: Sequence[Context]) -> torch.Tensor:
        return torch.stack([self._next(row) for row in (*answering, *starting)])

    def _next(self, row: Context) -> torch.Tensor:
        state = self._states[row]
        ids = torch.tensor([row.tokens[row.known if state else 0 :]], device=self._model.device)
        output = self._model(input_ids=ids, use_cache=True, **state)
        names = ("past_key_values", "cache_params")
        self._states[row] = {name: output[name] for name in names if name in output}
        row.known = len(row.tokens)
        return output.logits[0, -1].float()


class PagedDecoder:
    """For a model whose layers mix tokens only through attention that we can replace."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self.reset()

    def reset(self) -> None:
        self.cache = Cache()
        self._lender: Context | None = None  # The newest row to finish, kept for its prefix.
        self.calls: list[dict[str, object]] = []

    def start(self, row: Context, others: Sequence[Context]) -> None:
        """Tokens that begin another row too are copied from it, not computed."""
        opening = row.tokens[:_LEAST_SHARED]
        for other in (*others, *filter(None, [self._lender])):
            if other.tokens[:_LEAST_SHARED] == opening:
                # A row that is answering has a last token that no pass has seen.
                most = min(len(row.tokens), len(other.tokens)) - 1
                same = np.equal(row.tokens[:most], other.tokens[:most])
                if (shared := int(np.argmin(np.append(same, False)))) > row.known:
                    row.known, row.borrowed = shared, other.sources(shared)
        self.cache.make_room(row)

    def finish(self, row: Context) -> None:
        if self._lender:
            self.cache.release(self._lender)
        self._lender = row

    def logits(self, answering: Sequence[Context], starting: Sequence[Context]) -> torch.Tensor:
        current = Pass(self.cache, answering, starting, self._model.device)
        with self._attending(current):
            output = self._model(
                input_ids=current.input_ids,
                position_ids=current.position_ids,
                attention_mask=torch.zeros(1, 1, 1, 1),  # Or the model would build one.
                logits_to_keep=current.last,
                use_cache=False,
            )
        self.calls = current.calls
        for row in (*answering, *starting):
            row.known, row.borrowed = len(row.tokens), None
        return output.logits[0].float()

    @contextlib.contextmanager
    def _attending(self, current: Pass) -> Iterator[None]:
        _current.append(current)
        try:
            with upstream.attention_named(causal_lm_of(self._model), _NAME):
                yield
        finally:
            _current.pop()


def prove_paged(decoder: PagedDecoder, model: PreTrainedModel, max_length: int) -> None:
    causal_lm = causal_lm_of(model)
    probe.check_attention_is_replaceable(causal_lm)
    tokens = probe.random_tokens(causal_lm, 20).tolist()
    first, second = Context(tokens[:7]), Context(tokens[:5] + tokens[10:])
    decoder.start(first, [])
    decoder.logits([], [first])
    probe.check_attention_calls(causal_lm.config, decoder.calls, max_length)
    first.tokens.append(tokens[7])
    decoder.start(second, [first])
    ours = decoder.logits([first], [second])
    rows = (torch.tensor([row.tokens], device=model.device) for row in (first, second))
    own = torch.stack([model(input_ids=row, use_cache=False).logits[0, -1] for row in rows])
    probe.check_logits(causal_lm, ours, own)
