"""Gives a model the flat pass, if a probe shows that it equals the model's own pass.

The flat pass lays the examples end to end in one row. The probe runs a few random examples both
ways, and also checks that changing one example leaves the results of the others alone.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from transformers import PreTrainedModel

from determined_llm.forward import probe
from determined_llm.forward.attention import use_flat_attention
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
    """The outcome of `make_flat`."""

    reason: str | None
    """Why the model must keep its padded pass, or None if it now has the flat pass."""
    layers: dict[torch.nn.Module, AttentionLayer]
    """The description of each attention module, for choosing kernels. It is empty on failure."""


def make_flat(
    model: PreTrainedModel, max_length: int, sharded: bool = False, together: bool = True
) -> Verdict:
    """Change a model so that `FlatForward` can run it, or say why that would give wrong results.

    Either way, the model's ordinary passes work as before.

    Args:
        model: The model, with or without an adapter.
        max_length: The length of the longest sequence that it will be given.
        sharded: Whether its weights are split over ranks, which must then make the same calls.
        together: Whether all ranks call this function, and all fall back if any of them must.
    """
    causal_lm = causal_lm_of(model)
    previous_attention = upstream.attention_name(causal_lm)
    layers: dict[torch.nn.Module, AttentionLayer] = {}
    flat: FlatPass | None = None

    def prove() -> None:
        nonlocal layers, flat
        layers = measure_attention(causal_lm, max_length)
        flat = FlatPass(causal_lm, _measure_logit_change(causal_lm, max_length), sharded)
        separate_examples(causal_lm, set(layers), one_batch=sharded)
        use_flat_attention(causal_lm, layers)
        _compare(causal_lm, flat, max_length)

    reason = probe.why_not(model, prove, together)
    if reason:
        upstream.name_attention(causal_lm, previous_attention)
        return Verdict(reason, {})
    assert flat is not None
    flat.install()
    return Verdict(None, layers)


def share_prefixes(flat: FlatForward) -> str | None:
    """Make `flat` compute the common opening of consecutive sequences once, if a probe allows it.

    Return None on success, and otherwise the reason why not. All ranks must call it.
    """
    if flat.group or flat.router_weight:
        return "sequences are split over slots, or a router loss counts every token"
    causal_lm = causal_lm_of(flat.model)
    opening, *endings = probe_examples(causal_lm, (11, 5, 3, 7))
    rows = [np.append(opening.input_ids, ending.input_ids) for ending in endings]
    examples = [Example(row, row) for row in rows]

    def prove() -> None:
        sharing = dataclasses.replace(flat, shares_prefixes=True)
        ours, _ = sharing(examples, _projected)
        probe.check_against(causal_lm, ours, lambda: flat(examples, _projected)[0])

    reason = probe.why_not(flat.model, prove, together=True)
    flat.shares_prefixes = not reason
    return reason


def probe_examples(model: PreTrainedModel, lengths: Sequence[int]) -> list[Example]:
    """Return fully labelled examples of these lengths, whose random tokens are always the same."""
    rows = np.split(probe.random_tokens(model, sum(lengths)), np.cumsum(lengths[:-1]))
    return [Example(row, row) for row in rows]


def _measure_logit_change(causal_lm: PreTrainedModel, max_length: int) -> LogitChange:
    """Find what the model does after its output layer, by putting known values in that place."""
    layer = causal_lm.get_output_embeddings()
    if layer is None:  # A reward model.
        return LogitChange()
    tokens = probe.random_tokens(causal_lm, min(7, max_length))
    row = torch.tensor(tokens[None]).to(causal_lm.device)
    output = causal_lm(input_ids=row, labels=row, use_cache=False)
    expected = F.cross_entropy(output.logits[0, :-1].float(), row[0, 1:])
    if output.get("aux_loss") is not None:
        expected += ModelTraits.of(causal_lm).router_coefficient * output["aux_loss"]
    if not torch.isclose(output.loss.float(), expected, rtol=1e-5):
        raise Unsuitable("the model adds an auxiliary loss")

    # The tiny first value shows the scale, the huge second one the cap, and the rest check both.
    given = torch.linspace(-200, 200, output.logits.numel(), device=row.device)
    given[:2] = given.new_tensor([1 / _HUGE, _HUGE])
    with layer.register_forward_hook(lambda _, __, logits: given.view_as(logits).clone()):
        changed = causal_lm(input_ids=row, use_cache=False).logits.flatten().float()
    scale = float(changed[0]) * _HUGE
    largest = float(changed[1])
    is_capped = not math.isclose(largest, scale * _HUGE, rel_tol=1e-4)
    change = LogitChange(scale, largest if is_capped else None)
    if not torch.allclose(change(given), changed, rtol=1e-5, atol=1e-5):
        raise Unsuitable("the model changes its logits by more than a scale and a cap")
    return change


def _compare(causal_lm: PreTrainedModel, flat: FlatPass, max_length: int) -> None:
    """Raise `Unsuitable` unless `flat` keeps examples apart and gives the model's own logits."""
    lengths = [min(length, max_length) for length in (*_PROBE_LENGTHS, _PROBE_LENGTHS[0])]
    *examples, other_first = probe_examples(causal_lm, lengths)
    device = causal_lm.device
    after_first = slice(lengths[0] - 1, None)  # An example's last token has no logits.

    def flat_logits(sequences: list[Example]) -> torch.Tensor:
        return flat(FlatBatch(sequences, _projected, device))["values"]

    def poison_first(_: object, __: object, embedded: torch.Tensor) -> torch.Tensor:
        return embedded.index_fill(1, torch.arange(lengths[0], device=device), math.nan)

    logits = flat_logits(examples)
    with_other_first = flat_logits([other_first, *examples[1:]])
    # The same shapes give the same rounding, so this can be strict in any precision.
    leaks = probe.gap(with_other_first[after_first], logits[after_first]) > 1e-5
    if leaks and experts_of(causal_lm):  # Their shapes follow the tokens, so see where NaN gets to.
        with causal_lm.get_input_embeddings().register_forward_hook(poison_first):
            leaks = bool(flat_logits(examples)[after_first].isnan().any())
    if leaks:
        raise Unsuitable("one example reaches into the next, as in recurrent layers")
    probe.check_against(causal_lm, logits, lambda: _own_logits(causal_lm, examples))


def _own_logits(causal_lm: PreTrainedModel, examples: Sequence[Example]) -> torch.Tensor:
    """Return the output layer's results in the model's own pass, run on one example at a time."""
    seen = []

    def keep(_: object, __: object, logits: torch.Tensor) -> None:
        seen.append(logits[0, :-1].clone())

    with output_layer_of(causal_lm).register_forward_hook(keep):
        for example in examples:
            ids = torch.tensor(example.input_ids[None], device=causal_lm.device)
            causal_lm(input_ids=ids, use_cache=False)
    return torch.cat(seen)


def _projected(layer: OutputLayer, hidden: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    """A head that gives the output layer's result, before any scale or cap."""
    return layer.project(hidden)
