"""Gives a model the flat pass, if that equals its own."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from transformers import PreTrainedModel

from determined_llm.forward import attention, probe
from determined_llm.forward.attention_layers import AttentionLayer, measure_attention
from determined_llm.forward.flat import FlatBatch, FlatForward, FlatPass
from determined_llm.forward.heads import LogitChange, OutputLayer
from determined_llm.forward.mixers import separate_examples
from determined_llm.forward.probe import Unsuitable
from determined_llm.models import upstream
from determined_llm.models.loading import causal_lm_of, output_layer_of
from determined_llm.models.traits import ModelTraits, experts_of
from determined_llm.rendering.example import Example

_PROBE_LENGTHS = (7, 24, 5, 12)
_HUGE = 2.0**14  # Far past any cap, and still within fp16.


class Verdict(NamedTuple):
    reason: str | None
    """Why the model keeps its own pass."""
    layers: dict[torch.nn.Module, AttentionLayer]


def make_flat(
    model: PreTrainedModel, max_length: int, sharded: bool = False, together: bool = True
) -> Verdict:
    """With `together`, it is collective."""
    causal_lm, layers = causal_lm_of(model), {}
    own, passes = upstream.attention_name(causal_lm), []

    def prove() -> None:
        layers.update(measure_attention(causal_lm, max_length))
        row = torch.tensor(probe.random_tokens(causal_lm, min(7, max_length))[None])
        passes.append(FlatPass(causal_lm, _logit_change(causal_lm, row.to(model.device)), sharded))
        separate_examples(causal_lm, set(layers), one_batch=sharded)
        attention.use_flat_attention(causal_lm, layers)
        _compare(causal_lm, passes[0], max_length)

    if reason := probe.why_not(model, prove, together):
        upstream.name_attention(causal_lm, own)
        return Verdict(reason, {})
    passes[0].install()
    return Verdict(None, layers)


def share_prefixes(flat: FlatForward) -> str | None:
    """Or say why not. Collective."""
    if flat.group or flat.router_weight:
        return "sequences are split over slots, or a router loss counts every token"
    causal_lm = causal_lm_of(flat.model)
    opening, *endings = (each.input_ids for each in probe_examples(causal_lm, (11, 5, 3, 7)))
    examples = [Example(row, row) for row in (np.append(opening, ending) for ending in endings)]

    def prove() -> None:
        ours = dataclasses.replace(flat, shares_prefixes=True)(examples, _projected)[0]
        probe.check_against(causal_lm, ours, lambda: flat(examples, _projected)[0])

    reason = probe.why_not(flat.model, prove, together=True)
    flat.shares_prefixes = not reason
    return reason


def probe_examples(model: PreTrainedModel, lengths: tuple[int, ...]) -> list[Example]:
    tokens = np.split(probe.random_tokens(model, sum(lengths)), np.cumsum(lengths[:-1]))
    return [Example(row, row) for row in tokens]


def _logit_change(causal_lm: PreTrainedModel, row: torch.Tensor) -> LogitChange:
    """What the model does after its output layer, seen by putting values in that layer's place."""
    layer = causal_lm.get_output_embeddings()
    if layer is None:  # It gives scores.
        return LogitChange()
    output = causal_lm(input_ids=row, labels=row, use_cache=False)
    expected = F.cross_entropy(output.logits[0, :-1].float(), row[0, 1:])
    if (router_loss := output.get("aux_loss")) is not None:
        expected += ModelTraits.of(causal_lm).router_coefficient * router_loss
    if not torch.isclose(output.loss.float(), expected, rtol=1e-5):
        raise Unsuitable("the model adds an auxiliary loss")

    given = torch.linspace(-200, 200, output.logits.numel(), device=row.device)
    given[:2] = given.new_tensor([1 / _HUGE, _HUGE])
    with layer.register_forward_hook(lambda _, __, logits: given.view_as(logits).clone()):
        changed = causal_lm(input_ids=row, use_cache=False).logits.flatten().float()
    scale, largest = float(changed[0]) * _HUGE, float(changed[1])
    is_capped = not math.isclose(largest, scale * _HUGE, rel_tol=1e-4)
    change = LogitChange(scale, largest if is_capped else None)
    if not torch.allclose(change(given), changed, rtol=1e-5, atol=1e-5):
        raise Unsuitable("the model changes its logits by more than a scale and a cap")
    return change


def _compare(causal_lm: PreTrainedModel, flat: FlatPass, max_length: int) -> None:
    lengths = tuple(min(length, max_length) for length in (*_PROBE_LENGTHS, _PROBE_LENGTHS[0]))
    *examples, other_first = probe_examples(causal_lm, lengths)
    first, device = lengths[0], causal_lm.device

    def ours(sequences: list[Example]) -> torch.Tensor:
        return flat(FlatBatch(sequences, _projected, device))["values"]

    def own() -> torch.Tensor:
        seen: list[torch.Tensor] = []
        keep: Callable = lambda _, __, logits: seen.append(logits[0, :-1].clone())  # noqa: E731
        with output_layer_of(causal_lm).register_forward_hook(keep):
            for ids, *_ in examples:
                causal_lm(input_ids=torch.tensor(ids[None], device=device), use_cache=False)
        return torch.cat(seen)

    logits = ours(examples)
    # The same shapes give the same rounding, so this can be strict in any precision.
    leaks = probe.gap(ours([other_first, *examples[1:]])[first - 1 :], logits[first - 1 :]) > 1e-5
    if leaks and experts_of(causal_lm):  # Their shapes follow the tokens, so see where NaN gets to.
        places = torch.arange(first, device=device)
        embedding = causal_lm.get_input_embeddings()
        with embedding.register_forward_hook(lambda _, __, x: x.index_fill(1, places, math.nan)):
            leaks = bool(ours(examples)[first - 1 :].isnan().any())
    if leaks:
        raise Unsuitable("one example reaches into the next, as in recurrent layers")
    probe.check_against(causal_lm, logits, own)


def _projected(layer: OutputLayer, hidden: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    return layer.project(hidden)
