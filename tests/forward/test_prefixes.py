"""Shared prefixes, against the unshared pass and against each model's own."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from determined_llm.forward.flat import FlatBatch, FlatForward, max_reuse_of
from determined_llm.forward.flat_proof import make_flat, share_prefixes
from determined_llm.forward.heads import cross_entropy, log_probabilities
from determined_llm.forward.prefixes import MAX_REUSE, RowSize
from determined_llm.rendering.example import Example
from determined_llm.training.micro_batches import Split, StepRunner, split_groups, split_step
from determined_llm.training.steps import Group, Step
from tests.forward.test_families import assert_same_loss_and_gradients, own_loss
from tests.forward.test_gpu_path import kernels_on_cpu, on_the_device, with_kernels  # noqa: F401
from tests.support import dispatch, families
from tests.support.passes import flat_loss

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
CPU = torch.device("cpu")
SEEDS = st.integers(0, 2**32)


def branching_examples(seed, count):
    """Rows that go on from any point of an earlier row, or from nothing, with labels anywhere."""
    rng = np.random.default_rng(seed)
    rows = [rng.integers(320, size=30)]
    while len(rows) < count:
        earlier = rows[rng.integers(len(rows))]
        kept = rng.choice([0, len(earlier), *rng.integers(len(earlier), size=3)])
        row = np.append(earlier[:kept], rng.integers(320, size=rng.choice([0, 1, 5, 25])))
        if len(row) > 1:
            rows.append(row[:100])
    examples = []
    for index in rng.permutation(count):
        is_labelled = rng.random(len(rows[index])) < rng.random()
        is_labelled[-1] = True
        examples.append(Example(rows[index], np.where(is_labelled, rows[index], -100)))
    return examples


def with_one_prefix(count, prefix=40, own=6, seed=0):
    rng = np.random.default_rng(seed)
    common = rng.integers(320, size=prefix)
    rows = [np.concatenate([common, [n], rng.integers(320, size=own - 1)]) for n in range(count)]
    return [Example(row, np.where(np.arange(len(row)) < prefix, -100, row)) for row in rows]


@given(SEEDS, st.integers(1, 12))
def test_each_token_is_computed_after_its_own_prefix_and_only_once(seed, count):
    examples = branching_examples(seed, count)
    batch = FlatBatch(examples, cross_entropy, CPU, shares_prefixes=True)
    contexts = [tuple(x.input_ids[: n + 1]) for x in examples for n in range(len(x.input_ids))]
    layout = batch.layout
    assert [contexts[index] for index in layout.kept[layout.sources]] == contexts
    assert batch.input_ids[0].tolist() == [contexts[index][-1] for index in layout.kept]

    # A trie has a node for each distinct context. Last tokens and short prefixes are not in it.
    nodes = {
        (*x.input_ids[: max(end, 8)], end) if len(x.input_ids) > 8 else (number, end)
        for number, x in enumerate(examples)
        for end in range(1, len(x.input_ids))
    }
    least = len(nodes) + count
    expected = least if len(contexts) - least >= len(contexts) / 32 else len(contexts)
    assert len(layout.kept) == RowSize.of(examples).computed == expected


@functools.cache
def flat_model(name):
    model = families.model(name).eval()
    assert make_flat(model, 256).reason is None
    assert share_prefixes(FlatForward(model, CPU)) is None
    return model


@pytest.mark.parametrize(
    "name",
    [
        "gemma3_text",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("llama4_text", "gpt_oss", "lfm2")),
    ],
)
@settings(max_examples=10)
@given(SEEDS, st.integers(2, 7))
def test_values_and_gradients_are_those_of_the_unshared_pass(name, seed, count):
    model = flat_model(name)
    examples = branching_examples(seed, count)
    results = []
    for shares in (True, False):
        forward = FlatForward(model, CPU, shares_prefixes=shares)
        values, _ = forward(examples, log_probabilities)
        weighted = values[:, 0] @ torch.linspace(-1, 2, len(values))
        loss = (weighted + 2 * forward(examples, cross_entropy)[0]) / len(values)
        results.append((values, loss, torch.autograd.grad(loss, list(model.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["gemma3_text", "deepseek_v3", "gpt_oss"])
@pytest.mark.slow
@pytest.mark.usefixtures("kernels_on_cpu")
def test_the_kernels_of_a_gpu_share_prefixes_within_checkpointed_blocks(name):
    model, used, _ = with_kernels(name)
    assert "per example" not in used
    model.train().activation_checkpointing_enable({"use_reentrant": False})
    reference = families.model(name)
    examples = with_one_prefix(5) + branching_examples(0, 3)
    losses = flat_loss(model, examples, shares_prefixes=True), own_loss(reference, examples)
    assert_same_loss_and_gradients(losses, (model, reference))


def test_operations_on_a_gpu_do_not_grow_with_the_examples_that_share():
    forward = FlatForward(on_the_device("llama"), dispatch.META, shares_prefixes=True)
    totals = []
    for count in (16, 128):  # With so many, attention also runs again in the backward pass.
        forward.model.zero_grad()
        with dispatch.watching() as operations:
            forward(with_one_prefix(count), cross_entropy)[0].backward()
        assert len(forward.skipped) == count - 1
        totals.append(operations.total())
    assert totals[0] == totals[1] > 100


@pytest.mark.parametrize(("name", "reuse"), [("llama", 4), ("gemma3_text", 2), ("lfm2", 1)])
def test_a_gpu_takes_fewer_repeated_tokens_where_they_take_more_memory(name, reuse):
    forward = FlatForward(on_the_device(name), dispatch.META, shares_prefixes=True)
    assert max_reuse_of(forward) == reuse


@pytest.mark.parametrize(("count", "prefix", "own"), [(10, 100, 4), (6, 31, 32), (4, 20, 40)])
def test_activations_are_those_of_the_computed_tokens(count, prefix, own):
    def kept_bytes(examples):
        storages = {}

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            flat_loss(flat_model("llama"), examples, shares_prefixes=True)
        return sum(storage.nbytes() for storage in storages.values())

    shared = kept_bytes(with_one_prefix(count, prefix, own))
    as_many_computed = with_one_prefix(1, prefix, own) + with_one_prefix(count - 1, 0, own)
    assert shared < 1.1 * kept_bytes(as_many_computed)


@given(
    SEEDS,
    st.integers(1, 20),
    st.integers(1, 2),
    st.builds(
        Split,
        rank=st.just(0),
        ranks=st.integers(1, 4),
        max_examples=st.integers(1, 12),
        max_tokens=st.integers(1, 300),
        padded=st.just(False),
        max_reuse=st.sampled_from([1, 2, MAX_REUSE]),
    ),
)
def test_a_deal_holds_each_group_once_within_the_limits(seed, count, size, split):
    examples = branching_examples(seed, count * size)
    groups = [Group(examples[n * size : (n + 1) * size], 1) for n in range(count)]

    def row(members):
        return RowSize.of([each for index in members for each in groups[index].sequences])

    def duration(ranks):
        return sum(max(row(each).computed for each in bins) for bins in zip(*ranks, strict=True))

    ranks = split_groups(groups, split)
    batches = [batch for rank in ranks for batch in rank]
    assert sorted(index for batch in batches for index in batch) == list(range(count))
    assert len(ranks) == split.ranks
    assert duration(ranks) <= duration(split_step([group.length for group in groups], split))
    for batch in batches:
        assert len(batch) <= split.max_examples
        if len(batch) > 1:
            assert row(batch).computed <= split.max_tokens
            assert row(batch).tokens <= split.max_tokens * split.max_reuse


def test_rows_with_one_prefix_meet_on_one_rank():
    mixed = zip(with_one_prefix(4, seed=0), with_one_prefix(4, seed=1), strict=True)
    groups = [Group([example], 1) for pair in mixed for example in pair]
    split = Split(0, ranks=2, max_examples=8, max_tokens=64, padded=False, max_reuse=MAX_REUSE)
    assert sorted(split_groups(groups, split)) == [[[0, 2, 4, 6]], [[1, 3, 5, 7]]]


def test_running_out_of_memory_halves_the_computed_tokens():
    split = Split(0, ranks=1, max_examples=99, max_tokens=140, padded=False, max_reuse=MAX_REUSE)
    limits = []
    runner = StepRunner(torch.nn.Identity(), None, split, split, lambda g, _: [g], limits.append)

    def work(batches):
        if len(batches) == 1:
            raise MemoryError
        return [len(batch.groups) for batch in batches]

    step = Step([Group([example], 1) for example in with_one_prefix(16)], is_training=True)
    assert runner.run(step, work) == [4] * 4
    assert limits == [(40 + 16 * 6) // 2]
