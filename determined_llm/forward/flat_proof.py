"""Enables the flat pass for a model, if a start-up test (a probe) shows that it is correct.

The flat pass concatenates the examples into one row without padding. The probe runs a few random
examples through both the flat pass and the model's ordinary pass, and compares the logits. It also
checks that changing one example does not change the results of the others.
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
_HUGE = 2.0**14  # Far above any soft cap, and still representable in fp16.


class Verdict(NamedTuple):
    """The outcome of `make_flat`."""

    reason: str | None
    """Why the model must keep its padded pass, or None if it now has the flat pass."""
    layers: dict[torch.nn.Module, AttentionLayer]
    """The description of each attention module, for choosing kernels. It is empty on failure."""


def make_flat(
    model: PreTrainedModel, max_length: int, sharded: bool = False, together: bool = True
) -> Verdict:
    """Patch a model so that `FlatForward` can run it, or report why the results would be wrong.

    In both cases, the model's ordinary forward pass keeps working.

    Args:
        model: The model, with or without an adapter.
        max_length: The length of the longest sequence that it will be given.
        sharded: Whether its weights are split over ranks, which must then make the same calls.
        together: If true, all ranks must call this function, and a failure on one rank is a failure
            on all.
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

    reason = probe.failure_reason(model, prove, together)
    if reason:
        upstream.name_attention(causal_lm, previous_attention)
        return Verdict(reason, {})
    assert flat is not None
    flat.install()
    return Verdict(None, layers)


def share_prefixes(flat: FlatForward, together: bool = True) -> str | None:
    """Make `flat` compute a prefix that several sequences share only once, if a probe passes.

    This sets `flat.shares_prefixes` and `flat.why_unshared`, and returns the latter. If `together`
    is true, all ranks must call it.
    """
    causal_lm = causal_lm_of(flat.model)
    prefix, *suffixes = probe_examples(causal_lm, (9, 3, 2, 10))
    rows = [np.append(prefix.input_ids, suffix.input_ids) for suffix in suffixes]
    examples = [Example(row, row) for row in rows]

    def prove() -> None:
        sharing = dataclasses.replace(flat, shares_prefixes=True)
        ours, _ = sharing(examples, projected)
        probe.check_against(causal_lm, ours, lambda: flat(examples, projected)[0])

    flat.shares_prefixes = False
    if flat.group:
        flat.why_unshared = "sequences are split over slots"
    elif flat.router_weight:
        flat.why_unshared = "a router loss counts every token"
    else:
        flat.why_unshared = probe.failure_reason(flat.model, prove, together)
    flat.shares_prefixes = not flat.why_unshared
    return flat.why_unshared


def probe_examples(model: PreTrainedModel, lengths: Sequence[int]) -> list[Example]:
    """Return fully labelled examples of these lengths, with random tokens from a fixed seed."""
    rows = np.split(probe.random_tokens(model, sum(lengths)), np.cumsum(lengths[:-1]))
    return [Example(row, row) for row in rows]


def _measure_logit_change(causal_lm: PreTrainedModel, max_length: int) -> LogitChange:
    """Measure the scale and soft cap that the model applies after its output layer.

    A hook replaces the layer's output with known values, which are then compared with the model's
    logits. Raise `Unsuitable` if the model changes them in any other way, or if its loss has a term
    other than the cross-entropy and the router loss.
    """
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
        return flat(FlatBatch(sequences, projected, device))["values"]

    def poison_first(_: object, __: object, embedded: torch.Tensor) -> torch.Tensor:
        return embedded.index_fill(1, torch.arange(lengths[0], device=device), math.nan)

    logits = flat_logits(examples)
    with_other_first = flat_logits([other_first, *examples[1:]])
    # Both passes have the same shapes and therefore the same rounding, so the tolerance can be
    # strict in any precision.
    leaks = probe.gap(with_other_first[after_first], logits[after_first]) > 1e-5
    # In a mixture of experts the shapes depend on the routing, so the difference may be rounding.
    # Test again: fill the first example with NaN, and see whether NaN reaches the others.
    if leaks and experts_of(causal_lm):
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


def projected(layer: OutputLayer, hidden: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    """A head that gives the output layer's result, before any scale or cap."""
    return layer.project(hidden)
