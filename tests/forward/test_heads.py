"""The heads of a linear output layer, against autograd on all logits at once."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from determined_llm.forward import cpu_layers, heads, linear_loss
from determined_llm.forward.flat import FlatForward
from determined_llm.forward.heads import LogitChange, OutputLayer, log_probabilities
from determined_llm.training.methods.distill import _kl_divergence
from tests.forward.test_gpu_path import on_the_device
from tests.forward.test_prefixes import flat_model, with_one_prefix
from tests.support import dispatch
from tests.support.passes import random_examples

CPU = torch.device("cpu")


@settings(max_examples=100)
@given(
    tokens=st.sampled_from([0, 1, 9, 37]),
    vocabulary=st.sampled_from([50, linear_loss._TILE + 1, 2 * linear_loss._TILE + 500]),
    is_trained=st.booleans(),
    fused=st.sampled_from([None, heads.softmax_loss]),
    variant=st.just((LogitChange(), None, 1.0))
    | st.tuples(
        st.sampled_from([LogitChange(), LogitChange(0.5), LogitChange(2.0, 3.0)]),
        st.sampled_from([None, heads.entropy]),
        st.sampled_from([1.0, 0.7]),
    ),
)
def test_log_probabilities_and_gradients_are_autograds(
    tokens, vocabulary, is_trained, fused, variant
):
    change, statistic, temperature = variant
    torch.manual_seed(tokens)
    linear = torch.nn.Linear(6, vocabulary).requires_grad_(is_trained)
    hidden = (4 * torch.randn(tokens, 6)).requires_grad_()
    targets = torch.randint(vocabulary, (tokens,))
    targets[:1] = vocabulary - 1
    factors = torch.randn(tokens, 2 if statistic else 1)
    inputs = [hidden, *linear.parameters()] if is_trained else [hidden]

    scores = (change(linear(hidden)) / temperature).log_softmax(1)
    expected = scores.gather(1, targets[:, None])
    if statistic:
        expected = torch.cat([expected, -(scores.exp() * scores).sum(1, True).detach()], dim=1)
    layer = OutputLayer(linear, rows=8, linear=linear, change=change, fused_loss=fused)
    values = log_probabilities(layer, hidden, targets, statistic, temperature)
    torch.testing.assert_close(values, expected, rtol=1e-5, atol=1e-5)
    gradients = [torch.autograd.grad(each, inputs, factors) for each in (values, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=2e-5)
    with torch.no_grad():  # DPO's first margins are exactly zero only if this holds.
        assert log_probabilities(layer, hidden, targets, statistic, temperature).equal(values)


@pytest.mark.parametrize("is_onednn", [False, True])
def test_a_weights_gradient_is_summed_over_chunks_and_tiles_on_any_processor(
    monkeypatch, is_onednn
):
    monkeypatch.setattr(linear_loss, "prefers_onednn", lambda: is_onednn)
    torch.manual_seed(0)
    linear = torch.nn.Linear(6, 2 * linear_loss._TILE + 500)
    hidden, targets = torch.randn(37, 6), torch.randint(linear.out_features, (37,))
    ours = log_probabilities(OutputLayer(linear, rows=8, linear=linear), hidden, targets).sum()
    plain = -torch.nn.functional.cross_entropy(linear(hidden), targets, reduction="sum")
    gradients = [torch.autograd.grad(each, linear.weight) for each in (ours, plain)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("is_trained", "products"), [(False, 2), (True, 4)])
def test_a_frozen_output_layer_computes_its_logits_only_once(monkeypatch, is_trained, products):
    monkeypatch.setattr(cpu_layers, "prefers_onednn", lambda: False)  # torch cannot count those.
    linear = torch.nn.Linear(16, 100, bias=False).requires_grad_(is_trained)
    hidden = torch.randn(30, 16, requires_grad=True)
    with FlopCounterMode(display=False) as counted:
        layer = OutputLayer(linear, rows=8, linear=linear)
        log_probabilities(layer, hidden, torch.arange(30)).sum().backward()
    assert counted.get_total_flops() == products * 2 * 30 * 16 * 100


@pytest.mark.parametrize("statistic", [None, heads.entropy])
def test_on_a_gpu_a_chunk_takes_two_products_and_one_kernel(statistic):
    """The stand-in for the compiled kernel is one operation, as that is."""
    calls = []

    def kernel(logits, targets, change, statistic):
        calls.append(len(logits))
        return logits[:, : 2 if statistic else 1].float(), logits

    head = functools.partial(log_probabilities, statistic=statistic, temperature=0.7)
    linear = torch.nn.Linear(16, 100, bias=False, device=dispatch.META).requires_grad_(False)
    counts = []
    for chunks in (1, 11):
        hidden = torch.empty(8 * chunks, 16, device=dispatch.META, requires_grad=True)
        targets = torch.empty(8 * chunks, dtype=torch.int64, device=dispatch.META)
        layer = OutputLayer(linear, rows=8, linear=linear, fused_loss=kernel)
        with dispatch.watching() as operations:
            head(layer, hidden, targets).sum().backward()
        counts.append(operations)
    for_ten_chunks = counts[1] - counts[0]
    for view in ("slice", "t", "permute", "alias"):
        del for_ten_chunks[view]
    assert for_ten_chunks == {"mm": 20, "copy_": 10}
    assert calls == [8] * 12


def test_a_pass_on_a_gpu_does_not_grow_with_the_examples():
    forward = FlatForward(on_the_device("llama"), dispatch.META, fused_loss=heads.softmax_loss)
    totals = []
    for count in (1, 32):
        forward.model.zero_grad()
        with dispatch.watching() as operations:
            forward(random_examples((9, 30) * count), log_probabilities)[0].sum().backward()
        totals.append(operations.total())
        assert operations["logsumexp"] == 1
    assert totals[0] == totals[1]


@pytest.mark.parametrize("head", [heads.cross_entropy, log_probabilities])
def test_a_labelled_prefix_goes_through_the_output_layer_once(head):
    rows = []

    def counting(logits, *others):
        rows.append(len(logits))
        return heads.softmax_loss(logits, *others)

    examples = [each._replace(labels=each.input_ids) for each in with_one_prefix(4, 40, own=6)]
    model = flat_model("llama")
    values, _ = FlatForward(model, CPU, fused_loss=counting, shares_prefixes=True)(examples, head)
    assert rows == [39 + 4 * 6]
    torch.testing.assert_close(values, FlatForward(model, CPU)(examples, head)[0])


def test_entropy_and_divergence_keep_fp32_under_autocast():
    scores, others = torch.randn(2, 4, 1000).log_softmax(-1)
    expected = (heads.entropy(scores), _kl_divergence(scores, others))
    with torch.autocast("cpu", torch.bfloat16):
        found = (heads.entropy(scores), _kl_divergence(scores, others))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
