"""Two decoders, which compute the next logits of each row (sequence) in a batch.

`PagedDecoder` runs all rows in one forward pass over a shared KV cache. `SequentialDecoder` is the
fallback, and runs one row at a time on transformers' own cache.

Both have the same interface. Call `start` for a new row, and pass the row to `logits` once as a
*prefilling* row, which computes its prompt. After appending each new token, pass it again as a
*decoding* row. Call `finish` at the end. A row may instead end in a *tree*, a trie of answers to
score (see `choices.py`). Such a row needs only the prefill.

A row is a `Context`, which holds its tokens and where they are cached. `row.trunk` is the number of
its tokens before the tree, or of all its tokens if it has no tree. A *span* is a run of contiguous
cache blocks that one row owns. The decode `table` describes each decoding row's newest token (see
`kv_cache.table_of`). `logits` raises `pictures.RowPictureError` for a picture that cannot be read,
and the decoder must then be reset.

Example:

    decoder.start(row, decoding=[], prefilling=[])
    row.tokens.append(int(decoder.logits([], [row]).argmax()))
    row.tokens.append(int(decoder.logits([row], []).argmax()))
    decoder.finish(row)
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from determined_llm.forward.attention_layers import AttentionSettings, Reach, correct_temperature
from determined_llm.inference.engines.local import fused_layers, pictures
from determined_llm.inference.engines.local.cpu import BlockCache, BlockPass
from determined_llm.inference.engines.local.cuda import SpanCache, SpanPass, TritonPass
from determined_llm.inference.engines.local.graphs import Graphs, power_of_two
from determined_llm.inference.engines.local.kv_cache import (
    STATE_SLOTS,
    TOKENS,
    Context,
    KVCache,
    table_of,
    upload,
)
from determined_llm.inference.engines.local.passes import Pass, PictureRuns
from determined_llm.inference.engines.local.recurrent import RecurrentStates
from determined_llm.inference.engines.local.upstream import without_stream_forks
from determined_llm.models import upstream
from determined_llm.models.configs import rotary_switches
from determined_llm.models.forwards import replacing_forwards
from determined_llm.models.loading import causal_lm_of
from determined_llm.models.traits import mixers_of

_ATTENTION_NAME = "detllm_blocks"
# A prefix that two rows share is copied in the cache only if it has at least this many tokens.
_LEAST_BORROWED_TOKENS = 4
# A pass rounds its longest row up to a power of two of at least this size. Each such bound needs
# its own CUDA graphs.
_LEAST_BOUND_ON_LENGTHS = 256
# The names under which transformers' models return their cache, and take it back.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
# transformers looks up attention functions by a registered name. The function registered as
# `_ATTENTION_NAME` forwards to the top entry of this stack.
_attention_functions: list[Callable[..., Tensor]] = []


def _attention(module: torch.nn.Module, *tensors: Tensor, **options: object) -> tuple[Tensor, None]:
    query, key, value = tensors[:3]
    return _attention_functions[-1](module, query, key, value, options), None


AttentionInterface.register(_ATTENTION_NAME, _attention)


class SequentialDecoder:
    """Runs one row at a time, on the model's own cache. It suits any model, and is slow.

    A row's tree must hold a single choice, since the model applies its usual causal mask.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._rotary_switches = rotary_switches(model.config)
        self._caches: dict[Context, dict[str, object]] = {}

    def has_room(self, row: Context) -> bool:
        """Return True, since each row has a cache of its own."""
        return True

    def start(
        self, row: Context, decoding: Sequence[Context], prefilling: Sequence[Context]
    ) -> None:
        """Begin a row with an empty cache. Nothing is shared with the other rows."""
        self._caches[row] = {}

    def finish(self, row: Context) -> None:
        """Free the row's cache."""
        del self._caches[row]

    def reset(self) -> None:
        """Free the caches of all rows."""
        self._caches.clear()

    def logits(self, decoding: Sequence[Context], prefilling: Sequence[Context]) -> Tensor:
        """Return the next logits of all the rows, as `PagedDecoder.logits` does."""
        return torch.cat([self._logits_of(row) for row in (*decoding, *prefilling)])

    def _logits_of(self, row: Context) -> Tensor:
        # When the row grows past the rotary switch, its cached keys are stale. Drop the cache, and
        # recompute the whole row.
        cache = {} if row.cached in self._rotary_switches else self._caches[row]
        new_tokens = row.tokens[row.cached :] if cache else row.tokens
        input_ids = torch.tensor([new_tokens], device=self._model.device)
        if not cache:
            pictures.forget_rotary_offset(causal_lm_of(self._model))
        further = cache or pictures.own_inputs(self._model, row)
        output = self._model(input_ids=input_ids, use_cache=True, **further)
        self._caches[row] = {name: output[name] for name in _CACHE_NAMES if name in output}
        row.cached = len(row.tokens)
        tree_tokens = len(row.tokens) - row.trunk
        return output.logits[0, -1 - tree_tokens :].float()


@dataclasses.dataclass(frozen=True)
class Speedups:
    """The techniques for accelerators that a `PagedDecoder` uses. On a CPU, it uses none."""

    spans: bool = False
    """Whether to use a `SpanCache`. The others require this."""
    flash: bool = False
    """Whether to use flash attention in the layers that support it."""
    triton: bool = False
    """Whether to use our Triton kernels, for the decoding rows' attention and for small layers."""
    graphs: bool = False
    """Whether decode-only passes are replayed as CUDA graphs."""


class PagedDecoder:
    """Runs all rows in one pass, with our attention over a shared KV cache in blocks.

    It suits a model whose layers mix tokens only through attention and through *mixers*, the
    recurrent and convolution layers whose state we can keep for each row. `reaches` gives each
    attention module's sliding window or chunk size, if it has one.
    """

    def __init__(
        self, model: PreTrainedModel, reaches: Mapping[torch.nn.Module, Reach], speedups: Speedups
    ) -> None:
        self._model = model
        self._causal_lm = causal_lm_of(model)
        self._device = model.device
        self.reaches = reaches
        self.speedups = speedups
        self.mixers = mixers_of(self._causal_lm)
        self.layers_seeing_pictures: Collection[torch.nn.Module] = ()
        """The attention modules in which a picture's token also sees the picture's later tokens."""
        # On a CPU the gain is small, so half precision keeps the rounding of the model's own norm.
        fuses_norms = speedups.spans or model.dtype == torch.float32
        self._forwards = dict(fused_layers.fused_norms(self._causal_lm)) if fuses_norms else {}
        self._rotary_homes = []
        if speedups.triton:
            self._forwards |= fused_layers.fused_feed_forwards(self._causal_lm)
            self._rotary_homes = fused_layers.rotary_homes(self._causal_lm, reaches)
        self.reset()

    def reset(self) -> None:
        """Forget all rows, free all memory, and keep nothing that depends on the weights."""
        self.cache: KVCache = SpanCache(math.inf) if self.speedups.spans else BlockCache(math.inf)
        self.states = RecurrentStates(self.mixers)
        self.last_pass: Pass | None = None
        # The row that finished last. Its blocks are kept so that new rows can copy its prefix.
        self._lender: Context | None = None
        # Earlier turns that rows copy from in the coming pass. They are freed after it.
        self._continued: list[Context] = []
        # The rows and the logits of a pass that `decode_ahead` has launched.
        self._ahead: tuple[Sequence[Context], Tensor] | None = None
        self._graphs: Graphs | None = None
        self._capacities_of_graphs = (0, 0)

    def has_room(self, row: Context) -> bool:
        """Return whether the cache can take this new row, however long the row grows.

        `reset` builds the cache without a limit, but the scheduler then sets `cache.max_blocks`
        from the free memory. The result is False if the row, at its maximum length, would not fit
        within that limit beside the rows that hold blocks.
        """
        return self.cache.has_room(row)

    def start(
        self,
        row: Context,
        decoding: Sequence[Context],
        prefilling: Sequence[Context],
        earlier_turn: Context | None = None,
    ) -> None:
        """Allocate cache space for a new row, which must prefill in the next pass.

        `decoding` and `prefilling` are the rows already scheduled for that pass. If the new row is
        identical to a prefilling row, it becomes that row's *twin* and reuses all its results.
        Otherwise, in a model without mixers, it copies (*borrows*) the longest prefix that it
        shares with another row, instead of computing that prefix.

        `earlier_turn` is a row that has ended and is still cached. The new row can borrow from it
        even in a model with mixers, if it begins with all of it. The next pass then frees it.
        """
        if not decoding and not prefilling and not self.cache.has_room(row):
            self._replace_lender(None)
        twins = (other for other in prefilling if not other.tree and row.is_twin_of(other))
        row.twin = None if row.tree else next(twins, None)
        if row.twin:
            row.cached = len(row.tokens)
            row.borrowed = row.twin.sources(row.cached)
        elif not self.mixers:
            others = [earlier_turn, *decoding, *prefilling, self._lender]
            _borrow_longest_prefix(row, [other for other in others if other])
        elif earlier_turn and row.continues(earlier_turn):
            # Mixers keep no state for a prefix, only for a whole row.
            row.cached = earlier_turn.cached
            row.borrowed = earlier_turn.sources(row.cached)
            row.slot = earlier_turn.slot
            earlier_turn.slot = 0
        if earlier_turn:
            self.states.release(earlier_turn)
            self._continued.append(earlier_turn)
        self.cache.make_room(row)
        self.states.make_room(row)

    def finish(self, row: Context) -> None:
        """End a row. Its blocks stay allocated until the next row ends, for prefix reuse."""
        self.states.release(row)
        self._replace_lender(row)

    def free(self, row: Context) -> None:
        """Free the blocks and the state of a row that has ended, at once."""
        self.states.release(row)
        self.cache.release(row)

    def _replace_lender(self, lender: Context | None) -> None:
        if self._lender:
            self.cache.release(self._lender)
        self._lender = lender

    def logits(self, decoding: Sequence[Context], prefilling: Sequence[Context]) -> Tensor:
        """Run one forward pass, and return fp32 logits of shape (outputs, vocabulary).

        The decoding rows come first, then the prefilling rows. A row without a tree has one output,
        for its next token. A row with a tree has `1 + len(row.tree.tokens)` outputs: the logits
        after the prompt's last token, and then those after each of `row.tree.tokens`, in order.

        Afterwards, all tokens of every row count as `cached`.
        """
        logits = self._take_logits_ahead(decoding)
        if logits is None:
            logits = self._run(decoding, prefilling)
        elif prefilling:
            logits = torch.cat([logits, self._run([], prefilling)])
        for row in (*decoding, *prefilling):
            row.cached = len(row.tokens)
            row.borrowed = None
            row.twin = None
        while self._continued:
            self.cache.release(self._continued.pop())
        return logits.float()

    def decode_ahead(self, rows: Sequence[Context], tokens: Tensor) -> None:
        """Launch the rows' next pass before the host has seen their new tokens. It needs `graphs`.

        `tokens` is on the device, and has the shape (rows,). The caller then appends them to the
        rows, and the next call of `logits` gets this pass's results for the rows that go on. So
        the device works while the host reads replies, admits requests and writes answers.
        """
        table = upload(table_of(rows), self._device)
        table[TOKENS] = tokens
        for row in rows:
            row.cached += 1
        self._ahead = (rows, self._replay(table, _bound_on(row.cached for row in rows)))

    def _take_logits_ahead(self, decoding: Sequence[Context]) -> Tensor | None:
        """Return the decoding rows' logits if `decode_ahead` has computed them, or else None."""
        ahead = self._ahead
        self._ahead = None
        if not ahead or not decoding:
            return None
        rows, logits = ahead
        if rows == decoding:
            return logits
        index_of = {row: index for index, row in enumerate(rows)}
        return logits[upload([index_of[row] for row in decoding], self._device)]

    def _run(self, decoding: Sequence[Context], prefilling: Sequence[Context]) -> Tensor:
        for row in decoding:
            self.cache.make_room(row)
        table = upload(table_of(decoding), self._device)
        longest = _bound_on(len(row.tokens) for row in (*decoding, *prefilling))
        if self.speedups.graphs and not prefilling:
            return self._replay(table, longest)
        with pictures.showing_pictures(self._model, decoding, prefilling):
            return self._step(decoding, prefilling, longest, table)

    def _replay(self, table: Tensor, longest: int) -> Tensor:
        """Run a decode-only pass as a CUDA graph. Such a pass reads the table, and not the rows."""

        def step(padded_table: Tensor) -> Tensor:
            with without_stream_forks(self._model):
                return self._step([], [], longest, padded_table)

        # Our own attention does not read the bound, so one graph serves rows of any length.
        return self._current_graphs().run(step, table, 0 if self.speedups.triton else longest)

    def _current_graphs(self) -> Graphs:
        """Return the captured graphs. Discard them first if a cache tensor must be reallocated."""
        capacities = (self.cache.capacity, self.states.capacity)
        if self._graphs is None or capacities != self._capacities_of_graphs:
            self._graphs = Graphs(self._device)
            self._capacities_of_graphs = capacities
        return self._graphs

    def _step(
        self,
        decoding: Sequence[Context],
        prefilling: Sequence[Context],
        longest: int,
        table: Tensor,
    ) -> Tensor:
        """Call the model once. This is what a CUDA graph captures."""
        current: Pass
        if self.speedups.spans:
            kind = TritonPass if self.speedups.triton else SpanPass
            current = kind(self.cache, table, prefilling, longest, flash=self.speedups.flash)
        else:
            current = BlockPass(self.cache, table, prefilling, decoding)
        with self._attending(current), self.states.serving(current, table[STATE_SLOTS], prefilling):
            output = self._model(
                input_ids=current.input_ids,
                position_ids=current.position_ids,
                # Nothing reads this mask. Without it, the model would build one.
                attention_mask=torch.zeros(1, 1, 1, 1, device=self._device),
                logits_to_keep=current.logits_to_keep,
                use_cache=False,
            )
        self.last_pass = current
        return output.logits[0]

    @contextlib.contextmanager
    def _attending(self, current: Pass) -> Iterator[None]:
        """Within this block, the model's attention goes through `current`."""
        runs: PictureRuns = {}
        if self.layers_seeing_pictures:
            runs = {row: pictures.picture_runs(self._model, row) for row in current.prompts}

        def attend(
            layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Mapping
        ) -> Tensor:
            settings = AttentionSettings.of(self.reaches[layer], options, query.shape[3])
            query = correct_temperature(layer, query, current.position_ids)
            sees_pictures = layer in self.layers_seeing_pictures
            return current(query, key, value, settings, runs if sees_pictures else None)

        _attention_functions.append(attend)
        try:
            with (
                upstream.attention_named(self._causal_lm, _ATTENTION_NAME),
                replacing_forwards(self._forwards),
                fused_layers.fusing_rotary(self._rotary_homes),
            ):
                yield
        finally:
            _attention_functions.pop()


def _bound_on(lengths: Iterable[int]) -> int:
    """Return the upper bound that a pass assumes for rows of these lengths."""
    return power_of_two(max(_LEAST_BOUND_ON_LENGTHS, *lengths))


def _borrow_longest_prefix(row: Context, others: Sequence[Context]) -> None:
    """Set `row.cached` and `row.borrowed` to copy the longest prefix shared with another row."""
    tokens = row.tokens
    trunk = row.trunk
    # `to_beat` is the longest prefix so far. A better one has at least `to_beat + 1` tokens, so it
    # includes index `to_beat`. A prefix never includes this row's last trunk token, and seldom the
    # other's, so both rows must be longer than `to_beat + 1`.
    to_beat = _LEAST_BORROWED_TOKENS - 1
    for other in others:
        if to_beat + 1 >= trunk:
            return
        # Compare a single token first. There may be a thousand rows, and this rules out most.
        if len(other.tokens) > to_beat + 1 and other.tokens[to_beat] == tokens[to_beat]:
            shared = row.shared_length(other)
            if shared > to_beat:
                row.cached = shared
                row.borrowed = other.sources(shared)
                to_beat = shared
