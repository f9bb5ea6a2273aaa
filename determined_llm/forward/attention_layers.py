"""What a model's attention layers compute. Training and decoding both build on this module.

`measure_attention` runs a model once to describe each layer as an `AttentionLayer`. During a
forward pass, `AttentionSettings` holds the options of one attention call. `plain_attention` is an
eager implementation, for layers that no faster kernel supports.

In shapes, "rows" is the batch size and "width" is the head dimension.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.utils.generic import maybe_autocast

from determined_llm.forward.probe import Unsuitable
from determined_llm.models import upstream
from determined_llm.models.traits import longest_unswitched

_MEASURING = "detllm_measuring"
# The tensor options that we support. A model that passes any other tensor to its attention function
# is rejected, because our kernels would ignore that tensor.
_KNOWN_TENSORS = {"s_aux", "position_ids", "cache_position"}

Positions = TypeVar("Positions", np.ndarray, Tensor)


class Reach(NamedTuple):
    """How far back a token attends: within a sliding window, within a chunk, or without limit.

    At most one field is nonzero. If both are 0, the layer has full causal attention.
    """

    window: int = 0
    """The sliding window: a token attends to this many tokens, itself included."""
    chunk: int = 0
    """The chunk size of chunked attention, in which a token attends only within its chunk."""

    def first_seen(self, positions: Positions) -> Positions:
        """Return the earliest position that a token at each of `positions` sees."""
        if self.window:
            return (positions + (1 - self.window)).clip(min=0)
        if self.chunk:
            return positions - positions % self.chunk
        return positions * 0


class AttentionLayer(NamedTuple):
    """The static properties of one attention layer, as observed by `measure_attention`."""

    reach: Reach
    heads: int
    key_heads: int
    """The number of key and value heads. Several query heads may share each."""
    width: int
    """The width of one query or key head."""
    value_width: int
    cap: float | None
    has_sinks: bool


class AttentionSettings(NamedTuple):
    """What one call of an attention layer asks for, besides its query, key and value."""

    scale: float
    """The factor that turns the product of a query and a key into a score."""
    reach: Reach
    cap: float | None = None
    """A soft cap, as in Gemma 2: tanh squeezes the scores to between `-cap` and `cap`."""
    sinks: Tensor | None = None
    """Attention sinks, `(heads,)`: an extra logit that enters only the softmax's denominator."""
    dropout: float = 0.0

    @classmethod
    def of(cls, reach: Reach, options: Mapping[str, Any], width: int) -> "AttentionSettings":
        """Read the keyword `options` that transformers passes to an attention function.

        `width` is that of one query head, from which the default scale follows.
        """
        return cls(
            scale=options.get("scaling") or width**-0.5,
            reach=reach,
            cap=options.get("softcap"),
            sinks=options.get("s_aux"),
            dropout=options.get("dropout") or 0.0,
        )

    @property
    def suits_sdpa(self) -> bool:
        """Whether there is neither a soft cap nor sinks, which torch's SDPA does not support."""
        return not self.cap and self.sinks is None

    def capped(self, scores: Tensor) -> Tensor:
        """Return `cap * tanh(scores / cap)`, which overwrites `scores`, or `scores` if no cap."""
        if not self.cap:
            return scores
        # The last product is not in place, because the gradient of tanh needs its result.
        return scores.div_(self.cap).tanh_() * self.cap


def plain_attention(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, settings: AttentionSettings
) -> Tensor:
    """Compute eager attention with soft cap, sinks and dropout, holding all scores in fp32.

    Args:
        query: `(rows, heads, queries, width)`.
        key: `(rows, key_heads, keys, width)`.
        value: `(rows, key_heads, keys, value_width)`. The weighted sum is taken in its type.
        visible: Whether each query sees each key. It must broadcast to
            `(rows, heads, queries, keys)`, and give every query at least one key.
        settings: The call's options. `settings.reach` is ignored, since `visible` expresses it.

    Returns:
        `(rows, heads, queries, value_width)`.
    """
    rows, heads, queries, width = query.shape
    key_heads, keys = key.shape[1:3]
    # The queries of heads that share a key head are stacked, so that no key is copied.
    stacked = query.reshape(rows, key_heads, -1, width)
    with maybe_autocast(query.device.type, enabled=False):
        scores = (stacked.float() @ key.float().mT).mul_(settings.scale)
    scores = settings.capped(scores).view(rows, heads, queries, keys)
    scores = torch.where(visible, scores, -torch.inf)
    # This comes before the softmax, so that only two tensors of the scores' size exist at once.
    log_totals = None if settings.sinks is None else scores.logsumexp(3)
    probabilities = F.dropout(scores.softmax(3), settings.dropout).to(value.dtype)
    output = (probabilities.view(rows, key_heads, -1, keys) @ value).view(rows, heads, queries, -1)
    if settings.sinks is None or log_totals is None:
        return output
    return apply_sinks(output, log_totals, settings.sinks)


def apply_sinks(output: Tensor, log_totals: Tensor, sinks: Tensor) -> Tensor:
    """Apply attention sinks to an output that was computed without them.

    The result is `output * sigmoid(log_totals - sinks)`. That factor is the probability that
    remains for the real keys once the sink has joined the softmax.

    Args:
        output: `(rows, heads, queries, value_width)`.
        log_totals: The logsumexp of each query's scores, `(rows, heads, queries)`.
        sinks: `(heads,)`.
    """
    share_of_keys = (log_totals - sinks[:, None]).sigmoid()
    return output * share_of_keys[..., None].to(output.dtype)


def measure_attention(
    causal_lm: PreTrainedModel, max_length: int
) -> dict[torch.nn.Module, AttentionLayer]:
    """Describe each attention module of a model, for sequences of up to `max_length` tokens.

    The model runs once on two tokens, with its mask builder and attention function replaced by
    recorders. Two tokens cannot reveal a sliding window. But transformers gives the mask builder a
    mask function, which can be evaluated at any position, so the `Reach` is derived from that. Our
    mask builder returns the reach as a fake mask, and the model passes it on to the right layers.

    Raises:
        Unsuitable: The model's attention does something that `AttentionLayer` cannot describe.
    """
    if not upstream.can_replace_attention(causal_lm):
        raise Unsuitable("the model's attention cannot be replaced")
    if max_length > longest_unswitched(causal_lm):
        raise Unsuitable("its rotary embedding depends on the longest row")
    layers = {}

    def describe(module: torch.nn.Module, tensors: list[Tensor], options: dict[str, Any]) -> None:
        query, key, value, mask = tensors
        layers[module] = _describe_call(query, key, value, mask, options)

    _run_with_recorders(causal_lm, lambda rule: _reach_of_rule(rule, max_length), describe, {})
    return layers


def layers_seeing_pictures(
    causal_lm: PreTrainedModel, type_names: Collection[str]
) -> set[torch.nn.Module]:
    """Return the attention modules in which a picture's token also attends to its later tokens.

    Those are all of Gemma 3's, and the sliding ones of some Gemma 4 models. A window still limits
    how far back such a token sees. `type_names` are the model's inputs that mark a picture's
    tokens, as `Vision.token_types` names them. `measure_attention` must have succeeded.
    """
    modules = set()
    zero, one = torch.arange(2, device=causal_lm.device)

    def sees_next(rule: Callable) -> tuple[int, int]:
        return int(rule(zero, zero, zero, one)), 0

    def note(module: torch.nn.Module, tensors: list[Tensor], _: object) -> None:
        if tensors[3].any():
            modules.add(module)

    both_marked = dict.fromkeys(type_names, one.repeat(1, 2))
    _run_with_recorders(causal_lm, sees_next, note, both_marked)
    return modules


def _run_with_recorders(
    causal_lm: PreTrainedModel,
    summarize: Callable[[Callable], tuple[int, int]],
    observe: Callable[[torch.nn.Module, list[Tensor], dict[str, Any]], None],
    inputs: Mapping[str, Tensor],
) -> None:
    """Run a model on two tokens and further `inputs`, without computing any attention.

    `summarize` turns each of transformers' mask functions into two numbers, which travel as a fake
    mask. `observe` gets each attention module, its query, key, value and mask, and its options.
    """

    def build_mask(mask_function: Callable, **_: object) -> Tensor:
        return torch.tensor(summarize(mask_function), device="cpu").view(1, 1, 1, 2)

    def record(module: torch.nn.Module, *tensors: Tensor, **options: Any) -> tuple[Tensor, None]:
        query, key, value, *rest = tensors
        mask = rest[0] if rest else options.pop("attention_mask")
        observe(module, [query, key, value, mask], options)
        return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None

    AttentionInterface.register(_MEASURING, record)
    AttentionMaskInterface.register(_MEASURING, build_mask)
    row = torch.arange(5, 7, device=causal_lm.device)[None]
    with upstream.attention_named(causal_lm, _MEASURING):
        causal_lm(input_ids=row, attention_mask=torch.ones_like(row), use_cache=False, **inputs)


def _describe_call(
    query: Tensor, key: Tensor, value: Tensor, mask: object, options: Mapping[str, Any]
) -> AttentionLayer:
    """Describe a layer from its call in `measure_attention`, where the mask holds the reach."""
    if not isinstance(mask, Tensor) or mask.dtype != torch.int64 or mask.numel() != 2:
        raise Unsuitable("the model changes the mask on the way to its attention")
    for name in options.keys() - _KNOWN_TENSORS:
        if isinstance(options[name], Tensor):
            raise Unsuitable(f"its attention takes `{name}`")
    return AttentionLayer(
        reach=Reach(*mask.flatten().tolist()),
        heads=query.shape[1],
        key_heads=key.shape[1],
        width=query.shape[3],
        value_width=value.shape[3],
        cap=options.get("softcap"),
        has_sinks=options.get("s_aux") is not None,
    )


def _reach_of_rule(rule: Callable, length: int) -> Reach:
    """Derive a `Reach` from transformers' mask function `rule(batch, head, query, key)`.

    Raise `Unsuitable` if the mask is not causal with at most a sliding window or chunks.
    """
    keys = torch.arange(length, device="cpu")
    zero = torch.tensor(0, device="cpu")

    def seen_by(query: int) -> np.ndarray:
        return np.flatnonzero(rule(zero, zero, keys[query], keys).cpu().expand(length))

    first = int(seen_by(length - 1)[0])
    if first == 0:
        reach = Reach()
    elif len(seen_by(first)) == 1:  # That token sees only itself, so it begins a chunk.
        reach = Reach(chunk=len(seen_by(first - 1)))
    else:
        reach = Reach(window=length - first)
    queries = np.linspace(0, length - 1, 7).astype(int)
    for query, start in zip(queries, reach.first_seen(queries), strict=True):
        if not np.array_equal(seen_by(query), np.arange(start, query + 1)):
            raise Unsuitable("its attention is not causal with a plain window or chunks")
    return reach


def correct_temperature(module: Any, query: Tensor, positions: Tensor) -> Tensor:
    """Rescale Llama 4's queries by their true `positions`, and return other models' unchanged.

    Llama 4's attention temperature tuning scales a query by a function of its index in the row.
    When sequences are concatenated, that index differs from the token's position in its own
    sequence. This function divides by the wrong factor and multiplies by the correct one.

    Args:
        module: The attention module that made the query.
        query: `(1, heads, tokens, width)`.
        positions: `(1, tokens)`.
    """
    if not getattr(module, "attn_temperature_tuning", False) or module.use_rope:
        return query

    def temperature(at: Tensor) -> Tensor:
        return ((at + 1) // module.floor_scale).log1p() * module.attn_scale + 1

    correct = temperature(positions.flatten())
    applied = temperature(torch.arange(query.shape[2], device=query.device))
    return (query * (correct / applied)[:, None]).to(query.dtype)
