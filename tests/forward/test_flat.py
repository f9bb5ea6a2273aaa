"""The flat pass, its heads and its probe, against each model's own pass."""

import os

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from determined_llm.forward import probe
from determined_llm.forward.flat import FlatBatch, FlatForward
from determined_llm.forward.flat_proof import make_flat
from determined_llm.forward.heads import OutputLayer, cross_entropy, log_probabilities
from determined_llm.forward.padded import PaddedForward, padded_inputs
from determined_llm.models.traits import ModelTraits
from determined_llm.rendering.example import Example, Media
from tests.support import tiny
from tests.support.passes import flat_loss, random_examples
from tests.support.processes import start_ranks

LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}


@pytest.mark.parametrize("lengths", [(30, 2, 17), (20, 20)])
@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        *((name, {}) for name in ("llama", "qwen2", "qwen3", "gpt2", "gptj", "gpt_neox", "falcon")),
        ("mistral", {"sliding_window": 14}),
        ("llama", {"tie_word_embeddings": True}),
    ],
)
def test_flat_forward_equals_the_models_own(architecture, options, lengths):
    model, reference = (tiny.model(architecture, **options) for _ in range(2))
    assert ModelTraits.of(model).flat_length >= 256 and make_flat(model, 256).reason is None
    examples = random_examples(lengths)
    losses = [flat_loss(model, examples), reference(**padded_inputs(examples)).loss]
    torch.testing.assert_close(*losses, rtol=0, atol=1e-5)
    gradients = [
        torch.autograd.grad(loss, list(each.parameters()))
        for loss, each in zip(losses, (model, reference), strict=True)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-6)
    prompt = torch.tensor([[5, 6, 7]])
    assert model.generate(prompt, max_new_tokens=20).equal(
        reference.generate(prompt, max_new_tokens=20)
    )


@pytest.mark.parametrize(
    ("architecture", "options", "reason"),
    [
        ("mpt", {}, "cannot be replaced"),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64}, "rotary"),
    ],
)
def test_unsuitable_models_fall_back_and_say_so(architecture, options, reason):
    model = tiny.model(architecture, **options)
    attention = model.config._attn_implementation
    assert ModelTraits.of(model).flat_length < 256  # What the memory estimate expects of the probe.
    assert reason in make_flat(model, 256).reason
    assert model.config._attn_implementation == attention and model.training


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("kind", ["linear", "frozen", "subclass"])
def test_chunked_loss_equals_cross_entropy(kind, mixed):
    torch.manual_seed(0)
    head = (type("Head", (torch.nn.Linear,), {}) if kind == "subclass" else torch.nn.Linear)(
        8, 70_000
    )
    head.requires_grad_(kind != "frozen")
    hidden, targets = torch.randn(300, 8, requires_grad=True), torch.randint(70_000, (300,))
    inputs = [hidden, *(p for p in head.parameters() if p.requires_grad)]
    with torch.autocast("cpu", enabled=mixed):
        ours = (
            cross_entropy(
                OutputLayer(head, 128, None if kind == "subclass" else head), hidden, targets
            )
            / 300
        )
    plain = F.cross_entropy(head(hidden), targets)
    close = {"rtol": 0.03, "atol": 2e-4} if mixed else {"rtol": 1e-5, "atol": 1e-6}
    torch.testing.assert_close(ours, plain, **close)
    torch.testing.assert_close(
        torch.autograd.grad(ours, inputs), torch.autograd.grad(plain, inputs), **close
    )


@pytest.mark.parametrize("kind", [FlatForward, PaddedForward])
def test_log_probabilities_are_those_of_the_models_logits(kind):
    model, examples = tiny.model(initializer_range=0.2), random_examples((30, 2, 17))
    expected = []
    for example in examples:
        ids, labels = example.input_ids, example.labels
        scores = model(torch.tensor(ids[None])).logits[0, :-1].log_softmax(1)
        expected.append(scores[range(len(ids) - 1), ids[1:]][labels[1:] != -100])
    assert make_flat(model, 256).reason is None
    values, _ = kind(model, torch.device("cpu"))(examples, log_probabilities)
    torch.testing.assert_close(values[:, 0], torch.cat(expected))


@pytest.mark.parametrize(
    ("second_media", "shared"),
    [
        ((Media("moved.png", "cat", 10, 14),), 20),
        ((Media("a.png", "cat", 10, 14), Media("b.png", "dog", 21, 23)), 20),
        ((Media("a.png", "dog", 10, 14),), 10),
        ((), 10),
    ],
    ids=["the same picture", "another after the prefix", "another picture", "no picture"],
)
def test_a_prefix_is_shared_only_up_to_a_picture_that_differs(second_media, shared):
    rows = [np.append(np.arange(20), [ending] * 4) for ending in (50, 60)]
    first = Example(rows[0], rows[0], media=(Media("a.png", "cat", 10, 14),))
    second = Example(rows[1], rows[1], media=second_media)
    batch = FlatBatch([first, second], cross_entropy, torch.device("cpu"), shares_prefixes=True)
    first_holds_it = [*rows[0], *rows[1][shared:]]
    second_holds_it = [*rows[0][shared:], *rows[1]]
    assert batch.input_ids[0].tolist() in (first_holds_it, second_holds_it)


def test_running_out_of_memory_is_no_reason_to_fall_back():
    model = tiny.model()
    model.model.norm.register_forward_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match="allocate memory"):
        make_flat(model, 256)


def probe_with_a_fault_on_rank_1():
    dist.init_process_group("gloo")
    if os.environ["RANK"] == "1":
        probe.gap = lambda *_: 1.0
    model = tiny.model()
    print(make_flat(model, 256).reason, model.config._attn_implementation)


def test_all_ranks_fall_back_if_one_must():
    verdicts = {rank.wait().ok().stdout for rank in start_ranks(2, probe_with_a_fault_on_rank_1)}
    assert verdicts == {"one example reaches into the next, as in recurrent layers sdpa\n"}
